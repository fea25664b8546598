//! A journal in which the last note of each key counts, sorted into scratch space so that it stays within the memory limit.
//!
//! A note starts with its key's digest and a time.

use bytes::Bytes;
use itertools::Itertools;

use super::shuffle::{Buckets, ShuffleBlock};
use crate::model::{Micros, Result};
use crate::storage::{Kept, Scratch, StorePath};
use crate::table::{JOURNAL_BLOCK_BYTES, Journal, UncommittedFiles};

/// The digest and the time.
pub const HEAD_BYTES: usize = 24;
/// How many notes one look-up reads.
const PAGE_NOTES: usize = 64;

/// The length of the note that some bytes start with, if they show it.
pub type NoteSize = fn(&[u8]) -> Option<usize>;

pub struct KeyJournal {
    /// Where the notes were read from.
    pub journal: Journal,
    size: NoteSize,
    /// Each holds one range of digests.
    ranges: Vec<Sorted>,
}

struct Sorted {
    notes: Kept,
    /// The first digest of each page, and where that starts.
    pages: Vec<(u128, usize)>,
}

fn digest_of(note: &[u8]) -> u128 {
    note.first_chunk().copied().map_or(0, u128::from_le_bytes)
}

pub fn time_of(note: &[u8]) -> Micros {
    note[16..].first_chunk().copied().map_or(0, Micros::from_le_bytes)
}

/// The whole notes that `bytes` start with.
fn notes(mut bytes: &[u8], size: NoteSize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..size(bytes)?))
}

/// Visits runs of whole notes. One may lie across two of the journal's blocks.
fn read_notes(
    journal: &Journal,
    size: NoteSize,
    table: &StorePath,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut pending = Vec::new();
    journal.read_blocks(table, |block| {
        pending.extend_from_slice(&block);
        let whole = notes(&pending, size).map(<[u8]>::len).sum();
        visit(&pending[..whole])?;
        pending.drain(..whole);
        Ok(())
    })
}

pub fn visit_digests(journal: &Journal, size: NoteSize, table: &StorePath, mut visit: impl FnMut(u128)) -> Result<()> {
    read_notes(journal, size, table, |bytes| {
        notes(bytes, size).map(digest_of).for_each(&mut visit);
        Ok(())
    })
}

/// The journal in which each note has the digest that `fate` gives for its own and its time, or is left out.
pub fn rewritten(
    journal: &Journal,
    size: NoteSize,
    fate: impl Fn(u128, Micros) -> Option<u128>,
    table: &StorePath,
    output: &UncommittedFiles,
) -> Result<Journal> {
    let mut rewritten = Journal::default();
    read_notes(journal, size, table, |bytes| {
        let mut kept = Vec::new();
        for note in notes(bytes, size) {
            if let Some(digest) = fate(digest_of(note), time_of(note)) {
                kept.extend(digest.to_le_bytes().iter().chain(&note[size_of::<u128>()..]));
            }
        }
        rewritten.append_large(&kept, output)
    })?;
    Ok(rewritten)
}

impl KeyJournal {
    pub fn empty(size: NoteSize) -> Self {
        Self { journal: Journal::default(), size, ranges: Vec::new() }
    }

    pub fn read(journal: &Journal, size: NoteSize, table: &StorePath, scratch: &Scratch) -> Result<Self> {
        let mut sorter = Sorter::new(journal.size(), size, scratch);
        read_notes(journal, size, table, |bytes| sorter.add(bytes))?;
        Ok(Self { journal: journal.clone(), size, ranges: sorter.finish()? })
    }

    pub fn get(&self, digest: u128) -> Result<Option<Bytes>> {
        let Some(Sorted { notes: all, pages }) = self.ranges.get(range_of(digest, self.ranges.len())) else {
            return Ok(None);
        };
        let Some(page) = pages.partition_point(|(first, _)| *first <= digest).checked_sub(1) else { return Ok(None) };
        let end = pages.get(page + 1).map_or(all.size(), |(_, start)| *start);
        let page = all.read(pages[page].1..end)?;
        Ok(notes(&page, self.size).find(|note| digest_of(note) == digest).map(|note| page.slice_ref(note)))
    }

    /// The journal with `new` notes added. It is written afresh once a third of it may be superseded.
    pub fn extended(&self, new: &[&Kept], output: &UncommittedFiles, scratch: &Scratch) -> Result<Journal> {
        let known = self.ranges.iter().map(|range| &range.notes);
        let distinct: usize = known.clone().map(Kept::size).sum();
        let total = self.journal.size() + new.iter().copied().map(Kept::size).sum::<usize>();
        if distinct == 0 || total <= distinct + distinct / 2 {
            return append(self.journal.clone(), new.iter().copied(), output);
        }
        let mut sorter = Sorter::new(total, self.size, scratch);
        for notes in known.chain(new.iter().copied()) {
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
    notes: impl Iterator<Item = &'a Kept>,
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
    size: NoteSize,
    dealt: Vec<ShuffleBlock>,
    scratch: &'a Scratch,
}

impl<'a> Sorter<'a> {
    fn new(bytes: usize, size: NoteSize, scratch: &'a Scratch) -> Self {
        Self { ranges: bytes.div_ceil(JOURNAL_BLOCK_BYTES / 2), size, dealt: Vec::new(), scratch }
    }

    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        let mut buckets = Buckets::new(self.ranges, bytes.len());
        for note in notes(bytes, self.size) {
            buckets.0[range_of(digest_of(note), self.ranges)].extend_from_slice(note);
        }
        self.dealt.push(buckets.finish(self.scratch)?);
        Ok(())
    }

    /// Of a key's notes, the one that was added last stays.
    fn finish(self) -> Result<Vec<Sorted>> {
        let sort = |range: usize| {
            let blocks: Vec<_> = self.dealt.iter().map(|block| block.read(range)).try_collect()?;
            let mut found = blocks.iter().flat_map(|block| notes(block, self.size)).collect_vec();
            found.reverse();
            found.sort_by_key(|note| digest_of(note));
            found.dedup_by_key(|note| digest_of(note));
            let mut bytes = Vec::new();
            let mut pages = Vec::new();
            for page in found.chunks(PAGE_NOTES) {
                pages.push((digest_of(page[0]), bytes.len()));
                page.iter().for_each(|note| bytes.extend_from_slice(note));
            }
            Ok(Sorted { notes: self.scratch.keep(bytes.into())?, pages })
        };
        (0..self.ranges).map(sort).collect()
    }
}
