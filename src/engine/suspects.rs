//! Keeping the rows that have probably changed while the scan has them decoded, so that the write need not decode the
//! extract again.
//!
//! This is only a cache. The match decides what changed, and a row that was not kept is read again.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use arrow::array::{BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};

use crate::columnar::compact;
use crate::model::Result;
use crate::storage::{Budget, Reservation};

const PROBES: usize = 8;
/// When more than one row in this many is a suspect, reading the part again costs little in comparison.
const LEAST_RARITY: usize = 4;

/// Roughly, the set of the fingerprints that the table or the extract before holds.
pub struct Familiar {
    tags: Vec<AtomicU32>,
    _memory: Reservation,
}

impl Familiar {
    /// `None` if the budget has no room for this many.
    pub fn new(count: usize, budget: &Budget) -> Option<Self> {
        let slots = count * 2 + PROBES + 1;
        let _memory = budget.reserve(slots * size_of::<u32>())?;
        Some(Self { tags: std::iter::repeat_with(AtomicU32::default).take(slots).collect(), _memory })
    }

    /// The first slot that is empty or holds the fingerprint, and its tag.
    #[inline(always)]
    fn find(&self, fingerprint: u64) -> (Option<&AtomicU32>, u32) {
        let (home, tag) = (self.home(fingerprint), fingerprint as u32 | 1);
        (self.tags[home..home + PROBES].iter().find(|slot| [0, tag].contains(&slot.load(Relaxed))), tag)
    }

    #[inline(always)]
    fn home(&self, fingerprint: u64) -> usize {
        (((fingerprint >> 32) * (self.tags.len() - PROBES) as u64) >> 32) as usize
    }

    /// Visits fingerprints a few at a time, after a loop with no branches has asked memory for all their slots at once.
    fn for_each(&self, fingerprints: &[u64], mut visit: impl FnMut(Option<&AtomicU32>, u32)) {
        for few in fingerprints.chunks(64) {
            std::hint::black_box(
                few.iter().fold(0, |sum, fingerprint| sum ^ self.tags[self.home(*fingerprint)].load(Relaxed)),
            );
            few.iter().map(|fingerprint| self.find(*fingerprint)).for_each(|(slot, tag)| visit(slot, tag));
        }
    }

    /// Threads may overwrite each other's tags, which only makes a row a suspect without cause.
    pub fn add(&self, fingerprints: &[u64]) {
        self.for_each(fingerprints, |slot, tag| slot.into_iter().for_each(|slot| slot.store(tag, Relaxed)));
    }
}

/// Gathers one part's suspects, for as long as they are few and the budget has room.
pub struct Gatherer<'a> {
    familiar: &'a Familiar,
    most: usize,
    rows: Vec<u32>,
    batches: Vec<RecordBatch>,
    memory: Vec<Reservation>,
}

impl<'a> Gatherer<'a> {
    pub fn new(familiar: &'a Familiar, part_rows: usize) -> Self {
        Self { familiar, most: part_rows / LEAST_RARITY, rows: Vec::new(), batches: Vec::new(), memory: Vec::new() }
    }

    /// `first` is the offset of the batch in its part.
    pub fn add(
        mut self,
        batch: &RecordBatch,
        first: u32,
        fingerprints: &[u64],
        budget: &Budget,
    ) -> Result<Option<Self>> {
        let mut is_suspect = Vec::with_capacity(fingerprints.len());
        self.familiar
            .for_each(fingerprints, |slot, tag| is_suspect.push(slot.is_none_or(|slot| slot.load(Relaxed) != tag)));
        let is_suspect = BooleanArray::from(is_suspect);
        self.rows.extend(is_suspect.values().set_indices().map(|row| first + row as u32));
        if self.rows.len() > self.most {
            return Ok(None);
        }
        let kept = compact(&filter_record_batch(batch, &is_suspect)?)?;
        let Some(memory) = budget.reserve(kept.get_array_memory_size()) else { return Ok(None) };
        self.batches.push(kept);
        self.memory.push(memory);
        Ok(Some(self))
    }

    pub fn finish(self) -> Result<Option<Suspects>> {
        let batch = self.batches.first().map(|first| concat_batches(first.schema_ref(), &self.batches)).transpose()?;
        Ok(batch.map(|batch| Suspects { rows: self.rows, batch, _memory: self.memory }))
    }
}

/// Some rows of one part, in all the extract's columns.
pub struct Suspects {
    rows: Vec<u32>,
    batch: RecordBatch,
    _memory: Vec<Reservation>,
}

impl Suspects {
    /// The part's `rows`, if all of them are here.
    pub fn get(&self, rows: &[u32]) -> Option<Result<RecordBatch>> {
        let positions = rows.iter().map(|row| self.rows.binary_search(row).ok().map(|position| position as u32));
        let positions = UInt32Array::from(positions.collect::<Option<Vec<_>>>()?);
        Some(take_record_batch(&self.batch, &positions).map_err(Into::into))
    }
}
