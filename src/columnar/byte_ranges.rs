//! An object's byte ranges, as the Parquet decoder asks for them.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::model::{Error, Result};
use crate::storage::{Kept, Object, Scratch};

/// The most that one request fetches.
const REQUEST_BYTES: u64 = 8 << 20;
/// Up to this size, reading what lies between the pages of a local file costs less than a call for each page.
const WINDOW_BYTES: u64 = 256 << 10;
/// Enough for a page header.
const HEADER_BYTES: u64 = 1024;

/// A local file is read in place. What is fetched of a remote one is kept, so that no range is fetched twice.
#[derive(Clone)]
pub struct Ranges(Arc<Shared>, Option<Window>);

/// Some bytes of a local file that were read in one call, and their offset.
type Window = (u64, Bytes);

struct Shared {
    object: Object,
    scratch: Scratch,
    /// Disjoint pieces, by their offset.
    pieces: Mutex<BTreeMap<u64, Arc<Piece>>>,
    /// The decoder turns errors into text, so the real one waits here.
    failure: Mutex<Option<Error>>,
}

struct Piece {
    range: Range<u64>,
    bytes: Mutex<Option<Kept>>,
}

impl Ranges {
    pub fn new(object: Object, scratch: &Scratch) -> Self {
        Self(
            Arc::new(Shared { object, scratch: scratch.clone(), pieces: Mutex::default(), failure: Mutex::default() }),
            None,
        )
    }

    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// The storage error behind a decoder's failure, if there was one.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure.lock().clone()
    }

    /// Announces a range that will be read in small steps, so that it is fetched in large ones.
    pub fn expect(&self, range: Range<u64>) {
        if !self.object().place.is_local() {
            self.cover(range.start..range.end.min(self.len()));
        }
    }

    /// The same object, for a reader that will take small steps within `range`.
    pub fn within(&self, range: Range<u64>) -> Result<Self> {
        let is_worth_it = self.object().place.is_local() && range.end.saturating_sub(range.start) <= WINDOW_BYTES;
        let window = is_worth_it.then(|| self.read(range.clone())).transpose()?;
        Ok(Self(self.0.clone(), window.map(|bytes| (range.start, bytes))))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if let Some((start, bytes)) = &self.1
            && *start <= range.start
            && range.end - start <= bytes.len() as u64
        {
            return Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize));
        }
        if range.end > self.len() {
            return Err(super::parquet_reader::damaged(self.object(), "it ends before its footer says that it does"));
        }
        let read = if self.object().place.is_local() { self.object().read(range) } else { self.read_remote(range) };
        read.inspect_err(|error| *self.0.failure.lock() = Some(error.clone()))
    }

    fn read_remote(&self, range: Range<u64>) -> Result<Bytes> {
        let mut slices = Vec::new();
        for piece in self.cover(range.clone()) {
            let mut bytes = piece.bytes.lock();
            let kept = match &mut *bytes {
                Some(kept) => kept,
                none => none.insert(self.0.scratch.keep(self.object().read(piece.range.clone())?)?),
            };
            let within = |offset: u64| (offset.clamp(piece.range.start, piece.range.end) - piece.range.start) as usize;
            slices.push(kept.read(within(range.start)..within(range.end))?);
        }
        Ok(if slices.len() == 1 { slices.remove(0) } else { slices.concat().into() })
    }

    /// The pieces that hold `range`, with new ones for its gaps.
    fn cover(&self, range: Range<u64>) -> Vec<Arc<Piece>> {
        let mut pieces = self.0.pieces.lock();
        let mut at = range.start;
        let mut covering = Vec::new();
        while at < range.end {
            let known =
                pieces.range(..=at).next_back().map(|(_, piece)| piece.clone()).filter(|piece| piece.range.end > at);
            let piece = known.unwrap_or_else(|| {
                let next = pieces.range(at..).next().map_or(range.end, |(start, _)| *start);
                let piece = Piece { range: at..range.end.min(next).min(at + REQUEST_BYTES), bytes: Mutex::default() };
                pieces.entry(at).or_insert(Arc::new(piece)).clone()
            });
            at = piece.range.end;
            covering.push(piece);
        }
        covering
    }

    /// Where a read of unknown length from `start` should stop.
    fn step_end(&self, start: u64) -> u64 {
        let pieces = self.0.pieces.lock();
        let piece_end = pieces.range(..=start).next_back().map(|(_, piece)| piece.range.end).filter(|end| *end > start);
        let window_end = self.1.as_ref().map(|(first, bytes)| first + bytes.len() as u64).filter(|end| *end > start);
        piece_end.or(window_end).unwrap_or(self.len()).min(start + HEADER_BYTES)
    }
}

impl Length for Ranges {
    fn len(&self) -> u64 {
        self.object().size()
    }
}

impl ChunkReader for Ranges {
    type T = Cursor;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Cursor> {
        Ok(Cursor { ranges: self.clone(), at: start, buffer: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.read(start..start.saturating_add(length as u64)).map_err(|error| ParquetError::External(Box::new(error)))
    }
}

pub struct Cursor {
    ranges: Ranges,
    at: u64,
    buffer: Bytes,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.buffer.is_empty() && self.at < self.ranges.len() {
            self.buffer = self.ranges.read(self.at..self.ranges.step_end(self.at))?;
            self.at += self.buffer.len() as u64;
        }
        let count = out.len().min(self.buffer.len());
        self.buffer.copy_to_slice(&mut out[..count]);
        Ok(count)
    }
}
