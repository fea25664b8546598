//! Cutting a stream of text into blocks of whole records. One thread reads and cuts while the others parse.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

use crate::extract::Unterminated;
use crate::extract::formats::damaged;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::{Error, Result};
use crate::parallel::in_parallel;

/// Whole records, in UTF-8.
pub struct Block {
    pub text: Vec<u8>,
    /// The number of its first line, from 1.
    pub line: u64,
}

pub struct Blocks<'a> {
    name: &'a str,
    reader: Box<dyn Read + Send + 'a>,
    /// The encoding that the text was converted from.
    converted: Option<&'static Encoding>,
    block_bytes: usize,
    longest_record: usize,
    /// What has been read and not yet handed out.
    next: Block,
    line_end: u8,
    ended: bool,
    unterminated: &'a Mutex<Vec<Unterminated>>,
    /// In delimited text, the name of the column that a line ends with.
    pub last_column: Option<String>,
}

impl<'a> Blocks<'a> {
    /// `size` is about how long the text is.
    pub fn new(
        name: &'a str,
        bytes: impl Read + Send + 'a,
        size: u64,
        encoding: Option<&str>,
        context: &'a ReadContext,
    ) -> Result<Self> {
        let named = |label: &str| {
            let spellings = [label.to_owned(), label.replace("-sig", ""), label.replace(['-', '_'], "")];
            spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes())).ok_or_else(|| {
                Error::config(format!("`{label}` is not an encoding"))
                    .hint("use a name such as `utf-8`, `utf-16le`, `windows-1252` or `shift_jis`")
            })
        };
        let converted = encoding.map(named).transpose()?.filter(|encoding| *encoding != UTF_8);
        let mut decoder = DecodeReaderBytesBuilder::new();
        let reader =
            Box::new(decoder.encoding(converted).utf8_passthru(true).strip_bom(true).bom_override(true).build(bytes));
        let block_bytes = context.block_bytes();
        let next = Block { text: Vec::with_capacity(block_bytes.min(size as usize) + 1), line: 1 };
        let mut blocks = Self {
            name,
            reader,
            converted,
            block_bytes,
            longest_record: context.reading.scratch.budget().longest_record(),
            next,
            line_end: b'\n',
            ended: false,
            unterminated: &context.unterminated,
            last_column: None,
        };
        blocks.read_to(block_bytes)?;
        if !blocks.next.text.contains(&b'\n') && blocks.next.text.contains(&b'\r') {
            blocks.line_end = b'\r';
        }
        Ok(blocks)
    }

    fn read_to(&mut self, length: usize) -> Result<()> {
        let wanted = length.saturating_sub(self.next.text.len());
        if !self.ended {
            let read = self.reader.by_ref().take(wanted as u64).read_to_end(&mut self.next.text);
            self.ended = read.map_err(|error| damaged(self.name, &error))? < wanted;
        }
        Ok(())
    }

    /// Doubles what has been read, because it holds no whole record.
    pub fn read_more(&mut self) -> Result<()> {
        if self.next.text.len() >= self.longest_record {
            let place = format!("{} line {}", self.name, self.next.line);
            let limit = self.longest_record >> 20;
            return Err(Error::refused(format!("{place}: a record is longer than the limit of {limit} MiB")).hint(
                "look for a quote that is never closed; if JSON records are inside an object, set `records_path`; the \
                 limit is a sixtieth of `--memory-limit`, from 4 to 64 MiB",
            ));
        }
        self.read_to((2 * self.next.text.len()).clamp(self.block_bytes, self.longest_record))
    }

    /// The text that comes next, and whether it is all that is left.
    pub fn peek(&self) -> (&Block, bool) {
        (&self.next, self.ended)
    }

    /// The byte by which lines are counted.
    pub fn line_end(&self) -> u8 {
        self.line_end
    }

    /// Passes over the start of what [`Self::peek`] gives.
    pub fn skip(&mut self, bytes: usize) {
        self.next.line += self.lines_in(&self.next.text[..bytes]);
        self.next.text.drain(..bytes);
    }

    fn lines_in(&self, text: &[u8]) -> u64 {
        memchr::memchr_iter(self.line_end, text).count() as u64
    }

    /// Parses the rest. `cut` says how much of some text is whole records, given whether it is the last.
    pub fn parse(
        mut self,
        mut cut: impl FnMut(&mut Block, bool) -> Result<usize> + Send,
        parse: impl Fn(Block) -> Result<Vec<Part>> + Sync,
    ) -> Result<Vec<Part>> {
        let name = self.name;
        let converted = self.converted;
        let line_end = self.line_end;
        let mut finished = false;
        let is_small = self.ended;
        let blocks = std::iter::from_fn(|| {
            if finished {
                return None;
            }
            let block = self.next_block(&mut cut);
            finished = self.ended || block.is_err();
            Some(block)
        });
        let run = |block: Result<Block>| {
            let block = block?;
            check_encoding(name, &block, converted, line_end)?;
            parse(block)
        };
        let parts = if is_small { blocks.map(run).collect() } else { in_parallel(blocks, run) }?;
        Ok(parts.into_iter().flatten().collect())
    }

    fn next_block(&mut self, cut: &mut impl FnMut(&mut Block, bool) -> Result<usize>) -> Result<Block> {
        self.read_to(self.block_bytes)?;
        let length = loop {
            match cut(&mut self.next, self.ended)? {
                _ if self.ended => break self.next.text.len(),
                0 => self.read_more()?,
                length => break length,
            }
        };
        if let Some(last) = self.next.text.last().filter(|last| self.ended && !b"\r\n".contains(last)) {
            let last_column = self.last_column.take().filter(|_| *last != b'"');
            self.unterminated.lock().push(Unterminated { file: self.name.to_owned(), last_column });
        }
        let mut rest = Vec::with_capacity(if self.ended { 0 } else { self.block_bytes });
        rest.extend_from_slice(&self.next.text[length..]);
        self.next.text.truncate(length);
        let line = self.next.line + self.lines_in(&self.next.text);
        Ok(std::mem::replace(&mut self.next, Block { text: rest, line }))
    }
}

fn check_encoding(name: &str, block: &Block, converted: Option<&'static Encoding>, line_end: u8) -> Result<()> {
    let fault = match converted {
        Some(_) => memchr::memmem::find(&block.text, "\u{fffd}".as_bytes()),
        None => simdutf8::compat::from_utf8(&block.text).err().map(|error| error.valid_up_to()),
    };
    let Some(at) = fault else { return Ok(()) };
    let line = block.line + memchr::memchr_iter(line_end, &block.text[..at]).count() as u64;
    let start = memchr::memrchr(line_end, &block.text[..at]).map_or(0, |end| end + 1).max(at.saturating_sub(30));
    let near = super::quoted(&String::from_utf8_lossy(&block.text[start..=at]));
    Err(not_text(format_args!("{name} line {line}"), converted.unwrap_or(UTF_8).name(), &near))
}

pub fn not_text(place: impl std::fmt::Display, encoding: &str, near: &str) -> Error {
    Error::refused(format!("{place}: the text is not valid {encoding}, at {near}")).quoting(near).hint(
        "nothing was written; name its `encoding`, such as `windows-1252` or `utf-16le`, under the source's `external`",
    )
}
