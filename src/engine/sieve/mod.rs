//! The fast path: keeping unchanged rows away from the match.
//!
//! A [`Sieve`] holds each live key with its *mark*: the `updated_at` or the fingerprint that its open version has. A
//! row with the same mark changes nothing under any rule. All other rows pass, and the match decides about them. The
//! sieve also names the keys that an extract lacks, and the stored versions that the match will need.
//!
//! It decides nothing else. Given a duplicate key, or too little memory, it is *spoilt*, and the job starts again
//! without it.

mod entries;
mod index;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;
use rayon::prelude::*;

pub use self::entries::Entries;
use self::entries::{have_same_key, key_hash};
use self::index::{FEW, Index};
use super::Job;
use crate::columnar::BATCH_ROWS;
use crate::model::{ExtractKind, HardDeletes};
use crate::storage::Reservation;

/// The mark of a row that must pass, and of a key whose rows must.
pub const DOUBTFUL: u64 = 1 << 63;
/// The mark of a key that has been deleted.
const GONE: u64 = DOUBTFUL + 1;
/// The least that a key takes.
const KEY_BYTES: usize = 26;
/// After this many rows in a row that were not where the last one was, the next is looked up.
const PATIENCE: usize = 4;

#[inline(always)]
pub fn mark(value: u64) -> u64 {
    if value == GONE { DOUBTFUL } else { value }
}

/// The live keys of one batch. An entry's number is its segment's times [`BATCH_ROWS`], plus its offset.
pub struct Segment {
    entries: Entries,
    /// Whether the current extract has the key.
    seen: Vec<AtomicBool>,
    /// Whether the match hears of the key.
    touched: Vec<bool>,
    _memory: Reservation,
}

/// What the sieve made of one batch of an extract.
pub struct Sifted {
    /// The rows that had a known key.
    known: usize,
    /// The entries of those that passed, with the rows' marks.
    changed: Vec<(u32, u64)>,
    new: Entries,
}

pub struct Sieve<'a> {
    job: &'a Job<'a>,
    segments: Vec<Segment>,
    index: Option<Index>,
    is_spoilt: AtomicBool,
}

impl<'a> Sieve<'a> {
    /// `None` where there is nothing to compare with, or a row's fate depends on more than its key and its mark.
    pub fn for_job(job: &'a Job<'a>, stored_rows: usize) -> Option<Self> {
        let is_plain = !job.policy.is_log && job.plan.order.is_empty() && job.plan.scope.is_empty();
        let fits = job.scratch.budget().reserve(stored_rows * KEY_BYTES).is_some();
        let is_of_use = is_plain && fits && (stored_rows > 0 || job.steps.len() > 1);
        is_of_use.then(|| Self { job, segments: Vec::new(), index: None, is_spoilt: AtomicBool::new(false) })
    }

    pub fn is_spoilt(&self) -> bool {
        self.is_spoilt.load(Relaxed)
    }

    /// What the sieve cannot do without.
    pub fn require<T>(&self, needed: Option<T>) -> Option<T> {
        self.is_spoilt.fetch_or(needed.is_none(), Relaxed);
        needed
    }

    /// The `live` ones of a batch's rows, or all of them.
    pub fn segment(&self, mut entries: Entries, live: Option<&BooleanBuffer>) -> Option<Segment> {
        if let Some(live) = live.filter(|live| live.count_set_bits() < live.len()) {
            entries = entries.take(live.set_indices().collect::<Vec<_>>().into_iter());
        }
        let count = entries.len();
        let memory = self.job.scratch.budget().reserve(size_of_val(entries.words.as_slice()) + 2 * count);
        let _memory = self.require(memory.filter(|_| count <= BATCH_ROWS))?;
        let seen = std::iter::repeat_with(AtomicBool::default).take(count).collect();
        Some(Segment { entries, seen, touched: vec![false; count], _memory })
    }

    pub fn add(&mut self, segments: impl IntoIterator<Item = Segment>) {
        let mut first = self.segments.len();
        self.segments.extend(segments);
        let entries = self.segments.iter().map(|segment| segment.seen.len()).sum();
        let numbers = self.segments.len() * BATCH_ROWS;
        if !self.index.as_ref().is_some_and(|index| index.has_room_for(entries, numbers)) {
            (self.index, first) = (None, 0);
            let room_to_grow = if self.job.steps.len() > 1 { 4 } else { 1 };
            self.index = self.require(Index::new(entries, numbers * room_to_grow, self.job.scratch.budget()));
        }
        let Some(index) = &self.index else { return };
        let are_unique = self.segments.par_iter().enumerate().skip(first).all(|(position, Segment { entries, .. })| {
            let hashes: Vec<_> = entries.words.chunks_exact(entries.width).map(key_hash).collect();
            hashes.chunks(FEW).zip((0..).step_by(FEW)).all(|(hashes, start)| {
                index.prefetch(hashes);
                hashes.iter().zip(start..).all(|(hash, offset)| {
                    let is_same = |other| have_same_key(self.entry(other), entries.get(offset));
                    index.insert(*hash, (position * BATCH_ROWS + offset) as u32, is_same)
                })
            })
        });
        self.require(are_unique.then_some(()));
    }

    #[inline(always)]
    fn locate(&self, number: u32) -> (&Segment, usize) {
        (&self.segments[number as usize / BATCH_ROWS], number as usize % BATCH_ROWS)
    }

    #[inline(always)]
    fn entry(&self, number: u32) -> &[u64] {
        let (segment, offset) = self.locate(number);
        segment.entries.get(offset)
    }

    /// The ascending offsets of the rows that pass.
    pub fn sift(&self, rows: &Entries) -> (Vec<u32>, Sifted) {
        let (mut passed, mut changed, mut new) = (Vec::new(), Vec::new(), Vec::new());
        let mut meet = |row: usize, number: u32, seen: &AtomicBool, known: u64, mark: u64| {
            seen.store(true, Relaxed);
            if mark != known || mark == DOUBTFUL {
                passed.push(row as u32);
                changed.push((number, mark));
            }
        };
        let Some(index) = &self.index else { return (passed, Sifted { known: 0, changed, new: rows.take(0..0) }) };
        let find = |row, hash| index.find(hash, |number| have_same_key(self.entry(number), rows.get(row)));

        // Extracts tend to keep their order, so each row is first tried against the entry after the last one met.
        let (mut strays, mut row, mut next, mut misses, count) = (Vec::new(), 0, 0, PATIENCE, rows.len());
        while row < count && !self.segments.is_empty() {
            if misses >= PATIENCE {
                next = find(row, key_hash(rows.get(row))).unwrap_or(next);
            }
            let (Segment { entries, seen, .. }, offset) = self.locate(next);
            // A deleted key or two may lie in between.
            let fits = |offset: &usize| have_same_key(entries.get(*offset), rows.get(row));
            let Some(start) = (offset..seen.len().min(offset + 3)).find(fits) else {
                let given_up = if misses < PATIENCE { 1 } else { misses.min(count - row) };
                strays.extend(row..row + given_up);
                (row, misses) = (row + given_up, misses + given_up);
                continue;
            };
            let (first_row, mut number) = (row, next + (start - offset) as u32);
            let known = entries.words[start * entries.width..].chunks_exact(entries.width).zip(&seen[start..]);
            for ((known, seen), found) in known.zip(rows.words[row * rows.width..].chunks_exact(rows.width)) {
                if !have_same_key(known, found) {
                    break;
                }
                meet(row, number, seen, known[0], found[0]);
                (row, number) = (row + 1, number + 1);
            }
            let is_at_end = start + row - first_row == seen.len();
            next = if is_at_end { next } else { number };
            if row - first_row > 1 {
                misses = if is_at_end { PATIENCE } else { 0 };
            } else if misses >= PATIENCE {
                // The lookup led nowhere, as it does all through a shuffled extract.
                let given_up = misses.min(count - row);
                strays.extend(row..row + given_up);
                (row, misses) = (row + given_up, misses + given_up);
            }
        }
        strays.extend(row..count);

        for strays in strays.chunks(FEW) {
            let mut hashes = [0; FEW];
            hashes.iter_mut().zip(strays).for_each(|(hash, row)| *hash = key_hash(rows.get(*row)));
            index.prefetch(&hashes[..strays.len()]);
            let mut likely = [None; FEW];
            likely
                .iter_mut()
                .zip(&hashes[..strays.len()])
                .for_each(|(number, hash)| *number = index.find(*hash, |_| true));
            let ends = |number: &u32| self.entry(*number)[0] ^ self.entry(*number).last().unwrap_or(&0);
            std::hint::black_box(likely.iter().flatten().fold(0, |sum, number| sum ^ ends(number)));
            for ((row, hash), likely) in strays.iter().zip(hashes).zip(likely) {
                let is_it = |number: &u32| have_same_key(self.entry(*number), rows.get(*row));
                match likely.and_then(|likely| Some(likely).filter(is_it).or_else(|| find(*row, hash))) {
                    Some(number) => {
                        let (segment, offset) = self.locate(number);
                        meet(*row, number, &segment.seen[offset], segment.entries.get(offset)[0], rows.get(*row)[0]);
                    }
                    None => new.push(*row),
                }
            }
        }
        passed.extend(new.iter().map(|row| *row as u32));
        passed.sort_unstable();
        (passed, Sifted { known: count - new.len(), changed, new: rows.take(new.into_iter()) })
    }

    /// Ends an extract: tells of each live key that it deletes by its absence, and learns the marks that follow.
    /// Gives the number of rows that did not pass.
    pub fn settle(&mut self, sifted: Vec<Sifted>, is_last: bool, mut on_absent: impl FnMut(&[u8])) -> u64 {
        let job = self.job;
        // A row of an erased key may open no version.
        let first_mark = |mark| if job.erased_keys.is_empty() { mark } else { DOUBTFUL };
        for (number, mark) in sifted.iter().flat_map(|sifted| &sifted.changed) {
            let (segment, offset) = (&mut self.segments[*number as usize / BATCH_ROWS], *number as usize % BATCH_ROWS);
            let known = &mut segment.entries.words[offset * segment.entries.width];
            *known = match *known {
                GONE => first_mark(*mark),
                DOUBTFUL => DOUBTFUL,
                _ if job.policy.compares_values || *mark as i64 > *known as i64 => *mark,
                _ => DOUBTFUL,
            };
            segment.touched[offset] = true;
        }

        let absence_counts = job.rules.extract == ExtractKind::Full && job.policy.hard_deletes != HardDeletes::Ignore;
        let sweep = |Segment { entries, seen, touched, .. }: &mut Segment| {
            let (mut present, mut absent) = (seen.len(), Vec::new());
            for (offset, seen) in seen.iter_mut().enumerate() {
                if !std::mem::take(seen.get_mut()) {
                    present -= 1;
                    if absence_counts && std::mem::replace(&mut entries.words[offset * entries.width], GONE) != GONE {
                        touched[offset] = true;
                        absent.push(entries.key_text(offset));
                    }
                }
            }
            (present, absent)
        };
        let mut present = 0;
        for segments in self.segments.chunks_mut(64) {
            for (count, absent) in segments.par_iter_mut().map(sweep).collect::<Vec<_>>() {
                present += count;
                absent.iter().for_each(|key| on_absent(key));
            }
        }
        // Two rows of one key leave fewer keys seen than rows met.
        self.require((present == sifted.iter().map(|sifted| sifted.known).sum::<usize>()).then_some(()));

        let unchanged = sifted.iter().map(|sifted| (sifted.known - sifted.changed.len()) as u64).sum();
        if !is_last {
            let newcomers = sifted.into_iter().map(|sifted| sifted.new).filter(|new| new.len() > 0).map(|mut new| {
                new.words.iter_mut().step_by(new.width).for_each(|mark| *mark = first_mark(*mark));
                self.segment(new, None)
            });
            self.add(newcomers.flatten().collect::<Vec<_>>());
        }
        unchanged
    }

    /// For each segment, in the order in which they were added, the entries that the match hears of.
    pub fn into_touched(self) -> impl Iterator<Item = Vec<bool>> {
        self.segments.into_iter().map(|segment| segment.touched)
    }
}
