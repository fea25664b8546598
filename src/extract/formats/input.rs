//! A file's bytes, decompressed: as a stream, or at any offset.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};

use bytes::Bytes;

use super::{cut_off, damaged};
use crate::model::{Error, Result};
use crate::runtime::{IoTask, spawn_io};
use crate::storage::Object;

/// A file up to this size is fetched once, whole.
pub const HEAD_BYTES: u64 = 1 << 20;
/// How much of a local file is read at a time: little enough to stay in cache.
const LOCAL_BYTES: u64 = 256 << 10;
/// How many requests for a remote stream are under way at a time.
const REQUESTS_AHEAD: usize = 4;
/// How much decompressed data shows a file's format.
const START_BYTES: u64 = 512;

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Zstd,
    Bzip2,
}

pub fn without_compression(name: &str) -> &str {
    let is_compression = |ending: &str| ["gz", "gzip", "zst", "zstd", "bz2"].contains(&ending.to_lowercase().as_str());
    name.rsplit_once('.').filter(|(_, ending)| is_compression(ending)).map_or(name, |(stem, _)| stem)
}

pub struct Input<'a> {
    pub name: &'a str,
    object: &'a Object,
    head: Bytes,
    request_bytes: u64,
    compression: Option<Compression>,
    start: Vec<u8>,
}

impl<'a> Input<'a> {
    pub fn open(name: &'a str, object: &'a Object, request_bytes: u64) -> Result<Self> {
        let head = object.read(0..object.size().min(HEAD_BYTES))?;
        let compression = match *head {
            [0x1f, 0x8b, ..] => Some(Compression::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Compression::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, 0x41 | 0x72, ..] => Some(Compression::Bzip2),
            // Even nothing compresses to a few bytes.
            _ if head.len() < 6 && without_compression(name) != name => {
                return Err(cut_off(name, "it is too short to be compressed"));
            }
            _ => None,
        };
        let mut input = Self { name, object, head, request_bytes, compression, start: Vec::new() };
        let mut start = Vec::new();
        input.stream()?.take(START_BYTES).read_to_end(&mut start).map_err(|error| damaged(name, &error))?;
        input.start = start;
        Ok(input)
    }

    /// The first bytes of [`Self::stream`].
    pub fn start(&self) -> &[u8] {
        &self.start
    }

    pub fn stream(&self) -> Result<Box<dyn BufRead + Send>> {
        let stored = Stored { ahead: (!self.object.place.is_local()).then(VecDeque::new), ..self.stored() };
        Ok(match self.compression {
            None => Box::new(stored),
            Some(Compression::Gzip) => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(stored))),
            Some(Compression::Bzip2) => Box::new(BufReader::new(bzip2::bufread::MultiBzDecoder::new(stored))),
            Some(Compression::Zstd) => Box::new(BufReader::new(
                zstd::Decoder::with_buffer(stored).map_err(|error| damaged(self.name, &error))?,
            )),
        })
    }

    /// The object, for a format that must jump about in it.
    pub fn seekable(&self) -> Result<&Object> {
        self.compression.map_or(Ok(self.object), |_| {
            Err(Error::refused(format!(
                "{} is compressed as a whole, and its format cannot be read that way",
                self.name
            ))
            .hint("decompress it; the format compresses its own contents"))
        })
    }

    /// The bytes as they are stored.
    pub fn stored(&self) -> Stored {
        let step = if self.object.place.is_local() { LOCAL_BYTES } else { self.request_bytes };
        Stored { object: self.object.clone(), step, offset: 0, block: Cursor::new(self.head.clone()), ahead: None }
    }
}

/// Reads an object a block at a time, from anywhere.
pub struct Stored {
    object: Object,
    step: u64,
    /// Where `block` starts.
    offset: u64,
    block: Cursor<Bytes>,
    /// The requests for the blocks that follow, where it is read only forwards.
    ahead: Option<VecDeque<IoTask<Result<Bytes>>>>,
}

impl Stored {
    fn fetch(&mut self, start: u64) -> io::Result<Bytes> {
        let size = self.object.size();
        let range = |start: u64| start.min(size)..start.saturating_add(self.step).min(size);
        let Some(ahead) = &mut self.ahead else { return Ok(self.object.read(range(start))?) };
        let next = (ahead.len()..REQUESTS_AHEAD).map(|block| range(start + block as u64 * self.step));
        for range in next.filter(|range| !range.is_empty()) {
            let object = self.object.clone();
            ahead.push_back(spawn_io(move || object.read(range)));
        }
        let Some(request) = ahead.pop_front() else { return Ok(Bytes::new()) };
        Ok(request.wait()??)
    }
}

impl BufRead for Stored {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.block.fill_buf()?.is_empty() {
            let start = self.offset + self.block.position();
            self.block = Cursor::new(self.fetch(start)?);
            self.offset = start;
        }
        self.block.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.block.consume(amount);
    }
}

impl Read for Stored {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.block.read(out)
    }
}

impl Seek for Stored {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.object.size().checked_add_signed(by),
            SeekFrom::Current(by) => (self.offset + self.block.position()).checked_add_signed(by),
        };
        let position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        match position.checked_sub(self.offset) {
            Some(within) => self.block.set_position(within),
            None => {
                self.offset = position;
                self.block = Cursor::default();
            }
        }
        Ok(position)
    }
}

/// Remembers the last bytes that passed through it, by which some formats show that they are whole.
pub struct Tail<R> {
    inner: R,
    pub last: Vec<u8>,
}

impl<R: Read> Tail<R> {
    const KEPT: usize = 16;

    pub fn new(inner: R) -> Self {
        Self { inner, last: Vec::new() }
    }
}

impl<R: Read> Read for Tail<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(out)?;
        self.last.extend_from_slice(&out[count.saturating_sub(Self::KEPT)..count]);
        self.last.drain(..self.last.len().saturating_sub(Self::KEPT));
        Ok(count)
    }
}
