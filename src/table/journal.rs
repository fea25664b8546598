//! State that grows: a byte string that is only appended to, kept in immutable files that a property names.
//!
//! Each save merges the newest files while they are no more than twice its size. So there are few files, and a byte is
//! rewritten only a logarithmic number of times.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::UncommittedFiles;
use super::folder::{FORMAT_1_STATE_FOLDER, JOURNAL_ENDING, STATE_FOLDER};
use crate::model::{Error, ErrorKind, Result};
use crate::parallel::for_each_request;
use crate::storage::{ObjectVersion, StorePath};

/// The most that is read at a time, or merged into one file.
pub const JOURNAL_BLOCK_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Journal {
    segments: Vec<Segment>,
    /// Appended since the last commit.
    #[serde(skip)]
    unsaved: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Segment {
    id: uuid::Uuid,
    size: usize,
    checksum: String,
    /// It lies in the folder of that format, until the next commit moves it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_format_1: bool,
}

/// A segment is the same wherever it lies.
impl PartialEq for Segment {
    fn eq(&self, other: &Self) -> bool {
        self.size == other.size && self.checksum == other.checksum
    }
}

fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

impl Segment {
    fn write(bytes: Bytes, output: &UncommittedFiles) -> Result<Self> {
        let checksum = hex(xxh3_64(&bytes));
        let segment = Self { id: uuid::Uuid::new_v4(), size: bytes.len(), checksum, is_format_1: false };
        output.put(&segment.path(), bytes)?;
        Ok(segment)
    }

    fn path(&self) -> String {
        let folder = if self.is_format_1 { FORMAT_1_STATE_FOLDER } else { STATE_FOLDER };
        format!("{folder}/{}{JOURNAL_ENDING}", self.id)
    }

    /// Damage may show only after `visit` has seen some blocks.
    fn read_blocks(&self, table: &StorePath, visit: &mut dyn FnMut(Bytes) -> Result<()>) -> Result<()> {
        let size = self.size as u64;
        let object = table.join(&self.path()).pinned(ObjectVersion::of_size(size));
        let damaged = || {
            Error::refused(format!("the table's journal {} is missing or damaged", object.place)).hint(format_args!(
                "nothing was written; restore the file from a backup, or run `lakesnap repair {table}`, which keeps every row"
            ))
        };
        let mut hasher = Xxh3Default::new();
        for start in (0..size).step_by(JOURNAL_BLOCK_BYTES) {
            let block = object.read(start..size.min(start + JOURNAL_BLOCK_BYTES as u64));
            let block = block.map_err(|error| if error.kind == ErrorKind::Refused { damaged() } else { error })?;
            hasher.update(&block);
            visit(block)?;
        }
        if hex(hasher.digest()) == self.checksum { Ok(()) } else { Err(damaged()) }
    }
}

impl Journal {
    pub fn read(&self, table: &StorePath) -> Result<Vec<u8>> {
        let segments = for_each_request(self.segments.iter(), !table.is_local(), |segment| {
            let mut bytes = Vec::new();
            segment.read_blocks(table, &mut |block| {
                bytes.extend_from_slice(&block);
                Ok(())
            })?;
            Ok(bytes)
        })?;
        Ok(segments.into_iter().flatten().chain(self.unsaved.iter().copied()).collect())
    }

    /// Reads it a block at a time. What `visit` has seen can be believed only if this succeeds.
    pub fn read_blocks(&self, table: &StorePath, mut visit: impl FnMut(Bytes) -> Result<()>) -> Result<()> {
        for segment in &self.segments {
            segment.read_blocks(table, &mut visit)?;
        }
        visit(self.unsaved.clone().into())
    }

    /// Like [`Self::read_blocks`], without its first `start` bytes.
    pub fn read_from(&self, start: usize, table: &StorePath, mut visit: impl FnMut(Bytes) -> Result<()>) -> Result<()> {
        let mut rest = self.clone();
        let mut to_skip = start - rest.take_segments_within(start).size();
        rest.read_blocks(table, |block| {
            let skipped = to_skip.min(block.len());
            to_skip -= skipped;
            visit(block.slice(skipped..))
        })
    }

    /// Keeps only its first `size` bytes.
    pub fn truncate(&mut self, size: usize, table: &StorePath) -> Result<()> {
        if size >= self.size() {
            return Ok(());
        }
        let mut kept = self.take_segments_within(size);
        self.segments.truncate(1);
        let rest = size - kept.size();
        if rest > 0 {
            kept.append(&self.read(table)?[..rest]);
        }
        *self = kept;
        Ok(())
    }

    /// Splits off the files that lie wholly within the first `size` bytes.
    fn take_segments_within(&mut self, size: usize) -> Self {
        let ends = self.segments.iter().scan(0, |end, segment| {
            *end += segment.size;
            Some(*end)
        });
        let count = ends.take_while(|end| *end <= size).count();
        Self { segments: self.segments.drain(..count).collect(), unsaved: Vec::new() }
    }

    pub fn size(&self) -> usize {
        self.segments.iter().map(|segment| segment.size).sum::<usize>() + self.unsaved.len()
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.unsaved.extend_from_slice(bytes);
    }

    /// Like [`Self::append`], but writes a file whenever a block has gathered, so that little stays in memory.
    pub fn append_large(&mut self, bytes: &[u8], output: &UncommittedFiles) -> Result<()> {
        self.append(bytes);
        if self.unsaved.len() >= JOURNAL_BLOCK_BYTES {
            let full = std::mem::take(&mut self.unsaved);
            self.segments.push(Segment::write(full.into(), output)?);
        }
        Ok(())
    }

    /// Drops the files that are missing or damaged, and says whether there were any.
    pub fn drop_damaged(&mut self, table: &StorePath) -> Result<bool> {
        let count = self.segments.len();
        for segment in std::mem::take(&mut self.segments) {
            match segment.read_blocks(table, &mut |_| Ok(())) {
                Ok(()) => self.segments.push(segment),
                Err(error) if error.kind == ErrorKind::Refused => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self.segments.len() < count)
    }

    pub(super) fn files(&self) -> Vec<String> {
        self.segments.iter().map(Segment::path).collect()
    }

    pub(super) fn mark_as_format_1(&mut self) {
        self.segments.iter_mut().for_each(|segment| segment.is_format_1 = true);
    }

    pub(super) fn needs_saving(&self) -> bool {
        !self.unsaved.is_empty() || self.segments.iter().any(|segment| segment.is_format_1)
    }

    /// Writes what has been appended, and moves the files of format 1.
    pub(super) fn save(&mut self, output: &UncommittedFiles) -> Result<()> {
        let table = output.folder();
        for segment in std::mem::take(&mut self.segments) {
            if segment.is_format_1 {
                segment.read_blocks(table, &mut |block| {
                    self.segments.push(Segment::write(block, output)?);
                    Ok(())
                })?;
            } else {
                self.segments.push(segment);
            }
        }
        if self.unsaved.is_empty() {
            return Ok(());
        }
        let mut newest = Self { segments: Vec::new(), unsaved: std::mem::take(&mut self.unsaved) };
        let is_worth_merging =
            |last: &Segment, size: usize| last.size <= 2 * size && last.size + size <= JOURNAL_BLOCK_BYTES;
        while let Some(last) = self.segments.pop_if(|last| is_worth_merging(last, newest.size())) {
            newest.segments.insert(0, last);
        }
        self.segments.push(Segment::write(newest.read(table)?.into(), output)?);
        Ok(())
    }
}
