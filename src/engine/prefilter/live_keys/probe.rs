//! Finding the entry of each row in a batch: by following the stored order where the extract keeps it, else by hash.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use itertools::Itertools;

use super::entries::{Entries, have_same_key, key_hash};
use super::hash_index::{FEW, Index};
use super::{ALWAYS_CHECK, LiveKeys, Probed, Segment};
use crate::columnar::BATCH_ROWS;

/// After this many rows that were not where the order led, the next one is looked up to find the trail again.
const PATIENCE: usize = 4;
/// How many entries ahead a row may be, since deleted keys can lie in between.
const LOOKAHEAD: usize = 3;

struct Batch<'a> {
    live_keys: &'a LiveKeys<'a>,
    index: &'a Index,
    rows: &'a Entries,
    passed: Vec<u32>,
    changed: Vec<(u32, u64)>,
}

impl LiveKeys<'_> {
    /// The ascending offsets of the rows that pass.
    pub fn probe(&self, rows: &Entries) -> (Vec<u32>, Probed) {
        // A row out of its range shows that its file's statistics were wrong.
        let Some(index) = self.require(self.index.as_ref().filter(|_| self.out_of_range(rows).is_none())) else {
            return (Vec::new(), Probed { known: 0, changed: Vec::new(), new: rows.take(0..0) });
        };
        let mut batch = Batch { live_keys: self, index, rows, passed: Vec::new(), changed: Vec::new() };
        let unplaced = batch.follow_order();
        let new = batch.look_up(&unplaced);
        let Batch { mut passed, changed, .. } = batch;
        let spans = changed.iter().filter_map(|(number, _)| self.spans.get(*number as usize / BATCH_ROWS));
        spans.copied().dedup().for_each(self.on_change);
        passed.extend(new.iter().map(|row| *row as u32));
        passed.sort_unstable();
        (passed, Probed { known: rows.len() - new.len(), changed, new: rows.take(new.into_iter()) })
    }
}

impl Batch<'_> {
    /// A row has met its entry. The change tokens are the row's and the entry's.
    #[inline(always)]
    fn meet(&mut self, row: usize, number: u32, seen: &AtomicBool, [token, known]: [u64; 2]) {
        seen.store(true, Relaxed);
        if token != known || token == ALWAYS_CHECK {
            self.passed.push(row as u32);
            self.changed.push((number, token));
        }
    }

    fn find(&self, row: usize, hash: u64) -> Option<u32> {
        self.index.find(hash, |number| have_same_key(self.live_keys.entry(number), self.rows.get(row)))
    }

    /// Gives the rows that it could not place.
    fn follow_order(&mut self) -> Vec<usize> {
        let mut unplaced = Vec::new();
        let mut row = 0;
        let mut next = 0;
        let mut misses = PATIENCE;
        let count = self.rows.len();
        while row < count && !self.live_keys.segments.is_empty() {
            let is_lost = misses >= PATIENCE;
            if is_lost {
                next = self.find(row, key_hash(self.rows.get(row))).unwrap_or(next);
            }
            let met = self.follow_run(row, &mut next);
            row += met;
            if met > 1 {
                misses = 0;
            } else if is_lost || met == 0 {
                // In a shuffled extract every lookup leads nowhere, so ever more rows are given up between two.
                let given_up = if is_lost { misses } else { 1 }.min(count - row);
                unplaced.extend(row..row + given_up);
                row += given_up;
                misses += given_up;
            }
        }
        unplaced.extend(row..count);
        unplaced
    }

    /// Meets rows from `first` on with the entries from about `next` on, while their keys agree. Gives their number.
    #[inline(always)]
    fn follow_run(&mut self, first: usize, next: &mut u32) -> usize {
        let (Segment { entries, seen, .. }, offset) = self.live_keys.locate(*next);
        let rows = self.rows;
        let fits = |offset: &usize| have_same_key(entries.get(*offset), rows.get(first));
        let Some(start) = (offset..seen.len().min(offset + LOOKAHEAD)).find(fits) else { return 0 };
        let number = *next + (start - offset) as u32;
        let mut met = 0;
        let known = entries.words[start * entries.width..].chunks_exact(entries.width).zip(&seen[start..]);
        for ((known, seen), found) in known.zip(rows.words[first * rows.width..].chunks_exact(rows.width)) {
            if !have_same_key(known, found) {
                break;
            }
            self.meet(first + met, number + met as u32, seen, [found[0], known[0]]);
            met += 1;
        }
        // The entry after a segment's last has no number, so the trail is lost there.
        *next = number + met as u32 - u32::from(start + met == seen.len());
        met
    }

    /// Gives the rows whose keys are new.
    ///
    /// Each takes two trips to memory, for its slot and then its entry. So while one group of rows is compared, the
    /// next one's entries and a third one's slots are on their way.
    fn look_up(&mut self, unplaced: &[usize]) -> Vec<usize> {
        let live_keys = self.live_keys;
        let rows = self.rows;
        let mut new = Vec::new();
        let hashes: Vec<_> = unplaced.iter().map(|row| key_hash(rows.get(*row))).collect();
        let mut likely = vec![None; unplaced.len()];
        for step in 0..unplaced.len().div_ceil(FEW) + 2 {
            let group = |behind: usize| {
                let edge = |step: usize| (step.saturating_sub(behind) * FEW).min(unplaced.len());
                edge(step)..edge(step + 1)
            };
            self.index.prefetch(&hashes[group(0)]);
            for at in group(1) {
                likely[at] = self.index.find(hashes[at], |_| true).inspect(|number| live_keys.prefetch(*number));
            }
            for at in group(2) {
                let row = unplaced[at];
                let is_it = |number: &u32| have_same_key(live_keys.entry(*number), rows.get(row));
                match likely[at].and_then(|likely| Some(likely).filter(is_it).or_else(|| self.find(row, hashes[at]))) {
                    Some(number) => {
                        let (Segment { entries, seen, .. }, offset) = live_keys.locate(number);
                        self.meet(row, number, &seen[offset], [rows.get(row)[0], entries.get(offset)[0]]);
                    }
                    None => new.push(row),
                }
            }
        }
        new
    }
}
