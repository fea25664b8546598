//! A hash table of a table's live keys, each with its [change token](crate::scd::change_token).
//!
//! An extract's rows are probed against it. Those with an unknown key or another token pass, and the match decides about
//! them. It also names the keys that an extract lacks, and the stored versions that the match will need.
//!
//! It decides nothing else. Given a duplicate key, or too little memory, it is *abandoned*, and the job starts again
//! without it.

mod entries;
mod hash_index;
mod probe;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;
use prefetch_index::prefetch_index;
use rayon::prelude::*;

pub use self::entries::Entries;
use self::entries::{have_same_key, key_hash};
use self::hash_index::{FEW, Index};
use super::KeyRange;
use crate::columnar::BATCH_ROWS;
use crate::engine::Job;
use crate::runtime::on_cpu_pool;
use crate::scd::change_token::{ALWAYS_CHECK, DELETED};
use crate::storage::{Budget, Reservation};

/// The live keys of one batch. An entry's number is its segment's times [`BATCH_ROWS`], plus its offset.
pub struct Segment {
    entries: Entries,
    /// Whether the current extract has the key.
    seen: Vec<AtomicBool>,
    /// Whether the match hears of the key.
    touched: Vec<bool>,
    _memory: Reservation,
}

/// What a probe found for one batch of an extract.
pub struct Probed {
    /// The rows that had a known key.
    known: usize,
    /// The entries of those that passed, with the rows' change tokens.
    changed: Vec<(u32, u64)>,
    new: Entries,
}

pub struct LiveKeys<'a> {
    job: &'a Job<'a>,
    /// The only keys that it takes, unless it takes all.
    keys: Option<RangeInclusive<i64>>,
    budget: Budget,
    segments: Vec<Segment>,
    /// The stored span of each of the first segments. The others' keys came from extracts.
    spans: Vec<usize>,
    on_change: &'a (dyn Fn(usize) + Sync),
    index: Option<Index>,
    is_abandoned: AtomicBool,
}

impl<'a> LiveKeys<'a> {
    /// `on_change` hears, as soon as a row passes, of the stored span that has its key.
    pub fn new(job: &'a Job<'a>, range: &KeyRange, on_change: &'a (dyn Fn(usize) + Sync)) -> Self {
        let keys = range.keys.clone();
        let budget = range.budget.clone();
        Self {
            job,
            keys,
            budget,
            segments: Vec::new(),
            spans: Vec::new(),
            on_change,
            index: None,
            is_abandoned: AtomicBool::new(false),
        }
    }

    /// The rows whose keys belong to another range, if there are any.
    pub fn out_of_range(&self, rows: &Entries) -> Option<BooleanBuffer> {
        let (low, high) = self.keys.clone()?.into_inner();
        let others = BooleanBuffer::collect_bool(rows.len(), |row| !(low..=high).contains(&(rows.get(row)[1] as i64)));
        (others.count_set_bits() > 0).then_some(others)
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// Abandons the prefilter if something that it cannot do without is missing.
    pub fn require<T>(&self, needed: Option<T>) -> Option<T> {
        self.is_abandoned.fetch_or(needed.is_none(), Relaxed);
        needed
    }

    /// The `live` ones of a batch's rows, or all of them.
    pub fn segment(&self, mut entries: Entries, live: Option<&BooleanBuffer>) -> Option<Segment> {
        if let Some(live) = live.filter(|live| live.count_set_bits() < live.len()) {
            entries = entries.take(live.set_indices().collect::<Vec<_>>().into_iter());
        }
        let count = entries.len();
        let memory = self.budget.reserve(size_of_val(entries.words.as_slice()) + 2 * count);
        let _memory = self.require(memory.filter(|_| count <= BATCH_ROWS))?;
        let seen = std::iter::repeat_with(AtomicBool::default).take(count).collect();
        Some(Segment { entries, seen, touched: vec![false; count], _memory })
    }

    /// Fills the empty table with the segments of each stored span.
    pub fn add_stored(&mut self, spans: impl Iterator<Item = (usize, Vec<Segment>)>) {
        let segments: Vec<_>;
        (self.spans, segments) = spans.flat_map(|(span, segments)| std::iter::repeat(span).zip(segments)).unzip();
        self.add(segments);
    }

    fn add(&mut self, segments: impl IntoIterator<Item = Segment>) {
        let mut first = self.segments.len();
        self.segments.extend(segments);
        let entries = self.segments.iter().map(|segment| segment.seen.len()).sum();
        let numbers = self.segments.len() * BATCH_ROWS;
        if !self.index.as_ref().is_some_and(|index| index.has_room_for(entries, numbers)) {
            self.index = None;
            first = 0;
            let room_to_grow = if self.job.steps.len() > 1 { 4 } else { 1 };
            self.index = self.require(Index::new(entries, numbers * room_to_grow, &self.budget));
        }
        let Some(index) = &self.index else { return };
        let insert_all = |(position, Segment { entries, .. }): (usize, &Segment)| {
            let hashes: Vec<_> = entries.words.chunks_exact(entries.width).map(key_hash).collect();
            hashes.iter().enumerate().all(|(offset, hash)| {
                index.prefetch(hashes.get(offset + FEW..=offset + FEW).unwrap_or_default());
                let is_same = |other| have_same_key(self.entry(other), entries.get(offset));
                index.insert(*hash, (position * BATCH_ROWS + offset) as u32, is_same)
            })
        };
        let are_unique = on_cpu_pool(|| self.segments.par_iter().enumerate().skip(first).all(insert_all));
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

    #[inline(always)]
    fn prefetch(&self, number: u32) {
        let (Segment { entries, seen, .. }, offset) = self.locate(number);
        prefetch_index(&entries.words, offset * entries.width);
        prefetch_index(&entries.words, (offset + 1) * entries.width - 1);
        prefetch_index(seen, offset);
    }

    /// Ends an extract: tells of each live key that it deletes by its absence, and takes on the new change tokens.
    /// Gives the number of rows that did not pass.
    pub fn end_extract(&mut self, probed: Vec<Probed>, is_last: bool, mut on_absent: impl FnMut(&[u8])) -> u64 {
        let job = self.job;
        // A row of an erased key may open no version.
        let first_token =
            |token| if job.erased_keys.is_empty() && !job.policy.has_cut_times { token } else { ALWAYS_CHECK };
        for (number, token) in probed.iter().flat_map(|probed| &probed.changed) {
            let segment = &mut self.segments[*number as usize / BATCH_ROWS];
            let offset = *number as usize % BATCH_ROWS;
            let known = &mut segment.entries.words[offset * segment.entries.width];
            *known = match *known {
                DELETED => first_token(*token),
                known => job.policy.token_after(known, *token),
            };
            segment.touched[offset] = true;
        }

        let absence_counts = job.deletes_absent_keys();
        let sweep = |Segment { entries, seen, touched, .. }: &mut Segment| {
            let mut present = seen.len();
            let mut absent = Vec::new();
            for (offset, seen) in seen.iter_mut().enumerate() {
                if !std::mem::take(seen.get_mut()) {
                    present -= 1;
                    if absence_counts
                        && std::mem::replace(&mut entries.words[offset * entries.width], DELETED) != DELETED
                    {
                        touched[offset] = true;
                        absent.push(entries.key_text(offset));
                    }
                }
            }
            (present, absent)
        };
        let mut present = 0;
        for segments in self.segments.chunks_mut(64) {
            for (count, absent) in on_cpu_pool(|| segments.par_iter_mut().map(sweep).collect::<Vec<_>>()) {
                present += count;
                absent.iter().for_each(|key| on_absent(key));
            }
        }
        // Two rows of one key leave fewer keys seen than rows met.
        self.require((present == probed.iter().map(|probed| probed.known).sum::<usize>()).then_some(()));

        let unchanged = probed.iter().map(|probed| (probed.known - probed.changed.len()) as u64).sum();
        if !is_last {
            let newcomers = probed.into_iter().map(|probed| probed.new).filter(|new| new.len() > 0).map(|mut new| {
                new.words.iter_mut().step_by(new.width).for_each(|token| *token = first_token(*token));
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
