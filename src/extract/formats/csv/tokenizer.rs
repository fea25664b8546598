//! Splitting delimited text into cells, in place.
//!
//! The `csv` crates do not say whether a field was quoted, which is what tells Postgres's `""` from NULL, and they
//! accept a quote that never closes, which is what a cut-off file looks like.

use memchr::{memchr, memchr2, memrchr2};

use crate::extract::text::{Cell, find};

/// How a file separates and protects its fields.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub delimiter: Vec<u8>,
    pub quote: Option<u8>,
    /// With a quote, it works inside quoted fields. Without one it works everywhere, and `\t` is a tab.
    pub escape: Option<u8>,
    /// The unquoted fields that are NULL, besides the empty one.
    pub nulls: Vec<Vec<u8>>,
    pub line_end: u8,
}

/// Why a record cannot be split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    UnclosedQuote,
    TextAfterQuote,
}

impl Dialect {
    /// The length of the whole records at the start of `text`.
    pub fn whole_records(&self, text: &[u8]) -> usize {
        let last_line_end = |from: usize, to: usize| memrchr2(b'\n', b'\r', &text[from..to]).map(|at| from + at + 1);
        // A final `\r` may be the first half of a line end.
        let length = text.len() - usize::from(text.ends_with(b"\r"));
        let Some(quote) = self.quote else {
            let mut end = length;
            while let Some(after) = last_line_end(0, end) {
                end = after - 1;
                if text[..end].iter().rev().take_while(|byte| Some(**byte) == self.escape).count() % 2 == 0 {
                    return after;
                }
            }
            return 0;
        };
        let mut at = 0;
        let mut whole = 0;
        loop {
            let next = memchr(quote, &text[at..length]).map_or(length, |found| at + found);
            if next > at + 1 || text.get(at).is_some_and(|byte| matches!(byte, b'\n' | b'\r')) {
                whole = last_line_end(at, next).unwrap_or(whole);
            }
            if next == length {
                return whole;
            }
            let opens = next == whole || text[..next].ends_with(&self.delimiter);
            match if opens { self.closing_quote(&text[..length], next + 1, quote) } else { Some((next, false)) } {
                Some((close, _)) => at = close + 1,
                None => return whole,
            }
        }
    }

    /// Where a quoted field ends, and whether anything in it is escaped.
    #[inline]
    fn closing_quote(&self, text: &[u8], mut at: usize, quote: u8) -> Option<(usize, bool)> {
        let mut escaped = false;
        loop {
            at = find(text, at, [quote, self.escape.unwrap_or(quote)]);
            if *text.get(at)? == quote && text.get(at + 1) != Some(&quote) {
                return Some((at, escaped));
            }
            at += 2;
            escaped = true;
        }
    }
}

/// A position in some text, at the start of a record.
pub struct Splitter<'a> {
    dialect: &'a Dialect,
    pub text: &'a mut [u8],
    pub at: usize,
    /// How many lines are behind.
    pub line: u32,
    /// Which first bytes a NULL can have.
    starts_null: [bool; 256],
    quoted_empty_is_null: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(dialect: &'a Dialect, text: &'a mut [u8]) -> Self {
        let mut starts_null = [false; 256];
        dialect.nulls.iter().filter_map(|null| null.first()).for_each(|byte| starts_null[usize::from(*byte)] = true);
        Self {
            dialect,
            text,
            at: 0,
            line: 0,
            starts_null,
            quoted_empty_is_null: dialect.nulls.iter().any(Vec::is_empty),
        }
    }

    pub fn is_done(&self) -> bool {
        self.at >= self.text.len()
    }

    /// Replaces `cells` with those of the next record, of which it keeps at most `limit`, and returns their number.
    #[inline]
    pub fn record(&mut self, cells: &mut Vec<Cell>, limit: usize) -> Result<usize, Fault> {
        cells.clear();
        let delimiter = self.dialect.delimiter.as_slice();
        let quote = self.dialect.quote;
        let mut count = 0;
        loop {
            let cell = match (quote, self.dialect.escape) {
                (Some(quote), _) if self.text.get(self.at) == Some(&quote) => self.quoted(quote)?,
                (None, Some(escape)) => self.escaped(escape),
                _ => self.plain(),
            };
            count += 1;
            if count <= limit {
                cells.push(cell);
            }
            match self.text.get(self.at) {
                Some(byte) if *byte == delimiter[0] && self.is_delimiter(self.at) => self.at += delimiter.len(),
                Some(byte @ (b'\n' | b'\r')) => {
                    let length = 1 + usize::from(*byte == b'\r' && self.text.get(self.at + 1) == Some(&b'\n'));
                    self.at += length;
                    self.line += u32::from(self.text[self.at - 1] == self.dialect.line_end);
                    return Ok(count);
                }
                None => return Ok(count),
                Some(_) => return Err(Fault::TextAfterQuote),
            }
        }
    }

    /// Given that the first byte of one is there.
    #[inline]
    fn is_delimiter(&self, at: usize) -> bool {
        self.dialect.delimiter.len() == 1 || self.text[at..].starts_with(&self.dialect.delimiter)
    }

    #[inline]
    fn is_null(&self, start: usize, end: usize) -> bool {
        self.starts_null[usize::from(self.text[start])]
            && self.dialect.nulls.iter().any(|null| *null == self.text[start..end])
    }

    #[inline(always)]
    fn plain(&mut self) -> Cell {
        let start = self.at;
        let first = self.dialect.delimiter[0];
        let mut end = find(self.text, start, [first, b'\n', b'\r']);
        while self.dialect.delimiter.len() > 1 && self.text.get(end) == Some(&first) && !self.is_delimiter(end) {
            end = find(self.text, end + 1, [first, b'\n', b'\r']);
        }
        self.at = end;
        if start == end || self.is_null(start, end) { Cell::NULL } else { Cell::new(start, end) }
    }

    fn quoted(&mut self, quote: u8) -> Result<Cell, Fault> {
        let start = self.at + 1;
        let (mut end, escaped) = self.dialect.closing_quote(self.text, start, quote).ok_or(Fault::UnclosedQuote)?;
        self.at = end + 1;
        self.count_lines(start, end);
        if escaped {
            let escape = self.dialect.escape.unwrap_or(quote);
            end = self.unescape(start, end, [quote, escape], |next| (next == quote || next == escape).then_some(next));
        }
        Ok(if start == end && self.quoted_empty_is_null { Cell::NULL } else { Cell::new(start, end) })
    }

    /// A field of Postgres's and MySQL's text format, where the empty field is the empty string.
    fn escaped(&mut self, escape: u8) -> Cell {
        let start = self.at;
        let first = self.dialect.delimiter[0];
        loop {
            self.at = find(self.text, self.at, [first, b'\n', b'\r', escape]);
            match self.text.get(self.at) {
                Some(byte) if *byte == escape => self.at = self.text.len().min(self.at + 2),
                Some(byte) if *byte == first && !self.is_delimiter(self.at) => self.at += 1,
                _ => break,
            }
        }
        if if start == self.at { self.quoted_empty_is_null } else { self.is_null(start, self.at) } {
            return Cell::NULL;
        }
        self.count_lines(start, self.at);
        let control = |next| b"tnrbfv0".iter().position(|letter| *letter == next).map(|at| b"\t\n\r\x08\x0c\x0b\0"[at]);
        Cell::new(start, self.unescape(start, self.at, [escape; 2], |next| control(next).or(Some(next))))
    }

    #[inline]
    fn count_lines(&mut self, start: usize, end: usize) {
        self.line += self.text[start..end].iter().filter(|byte| **byte == self.dialect.line_end).count() as u32;
    }

    /// Replaces each of `marks`, together with the byte after it, by that byte's `meaning`. Returns the new end.
    fn unescape(&mut self, start: usize, end: usize, marks: [u8; 2], meaning: impl Fn(u8) -> Option<u8>) -> usize {
        let Some(first) = memchr2(marks[0], marks[1], &self.text[start..end]) else { return end };
        let mut from = start + first;
        let mut to = start + first;
        while from < end {
            let byte = self.text[from];
            let meant = (marks.contains(&byte) && from + 1 < end).then(|| meaning(self.text[from + 1])).flatten();
            self.text[to] = meant.unwrap_or(byte);
            from = from + 1 + usize::from(meant.is_some());
            to += 1;
        }
        to
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where each record ends, up to the first fault.
    fn ends(dialect: &Dialect, text: &[u8]) -> Vec<usize> {
        let mut copy = text.to_vec();
        let mut splitter = Splitter::new(dialect, &mut copy);
        std::iter::from_fn(|| {
            (!splitter.is_done() && splitter.record(&mut Vec::new(), 9).is_ok()).then_some(splitter.at)
        })
        .collect()
    }

    #[test]
    fn blocks_end_where_records_do() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let dialect = Dialect {
                delimiter: [",", ",a"][random.usize(..2)].into(),
                quote: random.bool().then_some(b'"'),
                escape: random.bool().then_some(b'\\'),
                nulls: Vec::new(),
                line_end: b'\n',
            };
            let text: Vec<u8> = (0..24).map(|_| b"aaa,,\"\"\\\n\n\r"[random.usize(..11)]).collect();
            let ends = ends(&dialect, &text);
            let Some(&valid) = ends.last() else { continue };
            let seen = random.usize(..valid);
            let cut = dialect.whole_records(&text[..seen]);
            let shown = String::from_utf8_lossy(&text[..seen]);
            assert!(cut == 0 || ends.contains(&cut), "{shown:?} is cut at {cut} in {dialect:?}");
            assert!(ends.iter().all(|end| *end <= cut || *end >= seen), "{shown:?} is cut early in {dialect:?}");
        }
    }
}
