//! An object's byte ranges, as the Parquet decoder asks for them.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::model::{Error, Result};
use crate::runtime::spawn_io;
use crate::storage::{Kept, Need, Object, Scratch, Slot, Unused};

/// The most that one request fetches.
const REQUEST_BYTES: u64 = 2 << 20;
/// A remote file up to this size is fetched in one request; of a larger one, this much of the end is.
const END_BYTES: u64 = 256 << 10;
/// Up to this size, reading what lies between the pages of a local file costs less than a call for each page.
const WINDOW_BYTES: u64 = 256 << 10;
/// Enough for a page header.
const HEADER_BYTES: u64 = 1024;

/// A local file is read in place. What is fetched of a remote one is kept until it is forgotten, so that no range is
/// fetched twice.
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

/// What one request fetches.
struct Piece {
    range: Range<u64>,
    is_requested: AtomicBool,
    /// Locked while its request is under way.
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    bytes: Option<Result<Kept>>,
    unused: Option<Unused>,
}

impl Shared {
    fn fetch(&self, piece: &Piece, slot: Option<Slot>) -> Result<Kept> {
        piece.is_requested.store(true, Relaxed);
        self.scratch.keep(self.object.read_in(piece.range.clone(), slot)?)
    }
}

impl Ranges {
    /// A remote object that has no ETag yet is pinned by fetching its end.
    pub fn open(mut object: Object, scratch: &Scratch) -> Result<Self> {
        let end = object.size().saturating_sub(END_BYTES)..object.size();
        let mut pieces = BTreeMap::new();
        if !object.place.is_local() {
            let needs_pin = object.version.etag.is_empty();
            let bytes = needs_pin.then(|| object.read_and_pin(end.clone())).transpose()?;
            let contents = Mutex::new(Contents { bytes: bytes.map(|bytes| scratch.keep(bytes)), unused: None });
            pieces.insert(end.start, Arc::new(Piece { range: end, is_requested: true.into(), contents }));
        }
        let shared = Shared { object, scratch: scratch.clone(), pieces: pieces.into(), failure: Mutex::default() };
        Ok(Self(Arc::new(shared), None))
    }

    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// The storage error behind a decoder's failure, if there was one.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure.lock().clone()
    }

    /// Starts to fetch a range of a remote object in the background. A failure is reported when the range is read.
    pub fn prefetch(&self, range: Range<u64>, need: Need) {
        if self.object().place.is_local() {
            return;
        }
        let pieces = self.cover(range.start..range.end.min(self.len()));
        for piece in pieces.iter().filter(|piece| !piece.is_requested.load(Relaxed)) {
            let bytes = (piece.range.end - piece.range.start) as usize;
            // A file that is closed before its turn comes fetches nothing.
            let shared = Arc::downgrade(&self.0);
            let piece = Arc::downgrade(piece);
            self.0.scratch.budget().downloads().enqueue(bytes, need, move |slot, unused| {
                let piece = piece.upgrade().filter(|piece| !piece.is_requested.swap(true, Relaxed));
                let Some((shared, piece)) = shared.upgrade().zip(piece) else { return };
                spawn_io(move || {
                    let mut contents = piece.contents.lock();
                    if contents.bytes.is_none() {
                        *contents = Contents { bytes: Some(shared.fetch(&piece, Some(slot))), unused: Some(unused) };
                    }
                });
            });
        }
    }

    /// Frees what was fetched within a range.
    pub fn forget(&self, range: Range<u64>) {
        let is_within = |_: &u64, piece: &mut Arc<Piece>| piece.range.end <= range.end;
        let forgotten: Vec<_> = self.0.pieces.lock().extract_if(range.clone(), is_within).collect();
        drop(forgotten);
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
            let mut contents = piece.contents.lock();
            contents.unused = None;
            let kept =
                contents.bytes.get_or_insert_with(|| self.0.fetch(&piece, None)).as_ref().map_err(Error::clone)?;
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
                let gap = range.end.min(next) - at;
                let range = at..at + gap.div_ceil(gap.div_ceil(REQUEST_BYTES));
                let piece = Piece { range, is_requested: false.into(), contents: Mutex::default() };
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
