//! The events of a change log that left no version, at one note for each key.
//!
//! A late event must not undo a later one that changed no checked column, so the later one's time is kept in a journal.
//! A run sorts the journal's notes into scratch space, which keeps them within the memory limit.

use bytes::Bytes;
use itertools::Itertools;

use super::key_notes::{KeyNote, NOTE_BYTES};
use super::shuffle::{Buckets, ShuffleBlock};
use crate::model::{Micros, Result};
use crate::storage::{Kept, Scratch, StorePath};
use crate::table::{JOURNAL_BLOCK_BYTES, Journal, UncommittedFiles};

/// How many notes one look-up reads.
const PAGE_NOTES: usize = 64;

/// The latest note of each key, in the order of the keys' digests.
#[derive(Default)]
pub struct HiddenEvents {
    /// Where they were read from.
    pub(super) journal: Journal,
    /// Each holds one range of digests.
    ranges: Vec<Sorted>,
}

struct Sorted {
    notes: Kept,
    /// The first digest of each page.
    firsts: Vec<u128>,
}

impl HiddenEvents {
    pub fn read(journal: &Journal, table: &StorePath, scratch: &Scratch) -> Result<Self> {
        let mut sorter = Sorter::new(journal.size(), scratch);
        journal.read_blocks(table, |block| sorter.add(&block))?;
        Ok(Self { journal: journal.clone(), ranges: sorter.finish()? })
    }

    /// The journal without the events from `time` on.
    pub fn before(journal: &Journal, time: Micros, table: &StorePath, output: &UncommittedFiles) -> Result<Journal> {
        let mut earlier = Journal::default();
        journal.read_blocks(table, |block| {
            let notes = KeyNote::read_all(&block).filter(|note| note.time < time).map(KeyNote::to_bytes);
            earlier.append_large(notes.collect_vec().as_flattened(), output)
        })?;
        Ok(earlier)
    }

    pub fn get(&self, digest: u128) -> Result<Option<KeyNote>> {
        let Some(Sorted { notes, firsts }) = self.ranges.get(range_of(digest, self.ranges.len())) else {
            return Ok(None);
        };
        let Some(page) = firsts.partition_point(|first| *first <= digest).checked_sub(1) else { return Ok(None) };
        let start = page * PAGE_NOTES * NOTE_BYTES;
        let page = notes.read(start..notes.size().min(start + PAGE_NOTES * NOTE_BYTES))?;
        Ok(KeyNote::read_all(&page).find(|note| note.digest == digest))
    }

    /// The journal with `new` notes added. It is written afresh once a third of it may be superseded.
    pub fn extended(&self, new: &[Kept], output: &UncommittedFiles, scratch: &Scratch) -> Result<Journal> {
        let size = |notes: &Kept| notes.size();
        let known = self.ranges.iter().map(|range| &range.notes);
        let distinct: usize = known.clone().map(size).sum();
        let total = self.journal.size() + new.iter().map(size).sum::<usize>();
        if distinct == 0 || total <= distinct + distinct / 2 {
            return append(self.journal.clone(), new, output);
        }
        let mut sorter = Sorter::new(total, scratch);
        for notes in known.chain(new) {
            sorter.add(&whole(notes)?)?;
        }
        append(Journal::default(), sorter.finish()?.iter().map(|range| &range.notes), output)
    }
}

fn whole(notes: &Kept) -> Result<Bytes> {
    notes.read(0..notes.size())
}

fn append<'a>(
    mut journal: Journal,
    notes: impl IntoIterator<Item = &'a Kept>,
    output: &UncommittedFiles,
) -> Result<Journal> {
    for notes in notes {
        journal.append_large(&whole(notes)?, output)?;
    }
    Ok(journal)
}

fn range_of(digest: u128, ranges: usize) -> usize {
    (((digest >> 64) * ranges as u128) >> 64) as usize
}

/// Deals notes into ranges of digests that are small enough to be sorted in memory.
struct Sorter<'a> {
    ranges: usize,
    dealt: Vec<ShuffleBlock>,
    scratch: &'a Scratch,
}

impl<'a> Sorter<'a> {
    fn new(bytes: usize, scratch: &'a Scratch) -> Self {
        Self { ranges: bytes.div_ceil(JOURNAL_BLOCK_BYTES / 2), dealt: Vec::new(), scratch }
    }

    fn add(&mut self, notes: &[u8]) -> Result<()> {
        let mut buckets = Buckets::new(self.ranges, notes.len());
        for note in KeyNote::read_all(notes) {
            buckets.0[range_of(note.digest, self.ranges)].extend(note.to_bytes());
        }
        self.dealt.push(buckets.finish(self.scratch)?);
        Ok(())
    }

    /// Of a key's notes, the one that was added last stays.
    fn finish(self) -> Result<Vec<Sorted>> {
        let sort = |range: usize| {
            let mut notes = Vec::new();
            for block in &self.dealt {
                notes.extend(KeyNote::read_all(&block.read(range)?));
            }
            notes.reverse();
            notes.sort_by_key(|note| note.digest);
            notes.dedup_by_key(|note| note.digest);
            let firsts = notes.iter().step_by(PAGE_NOTES).map(|note| note.digest).collect_vec();
            Ok(Sorted { notes: KeyNote::keep_all(&notes, self.scratch)?, firsts })
        };
        (0..self.ranges).map(sort).collect()
    }
}
