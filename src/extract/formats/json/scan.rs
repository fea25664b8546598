//! Splitting JSON objects into cells, in place. Nested values stay JSON, to be read only if a column needs it.
//!
//! With a `serde_json` visitor over borrowed `RawValue`s, a daily run of a million JSON lines takes 1.6 times as
//! long.

use serde::de::IgnoredAny;

use crate::extract::text::{Cell, find};
use crate::values::types::MAX_NESTING;

/// What was expected where the scanner stands, or what is wrong there.
pub type Fault = std::borrow::Cow<'static, str>;

/// The length of the well-formed value at the start of `text`, or `None` if it goes on past the end.
pub fn value_length(text: &[u8]) -> Result<Option<usize>, Fault> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => Ok(Some(values.byte_offset())),
        Some(Err(error)) if !error.is_eof() => Err(cause_of(&error)),
        _ => Ok(None),
    }
}

/// Leaves out the position, which counts from the value and not from the file.
fn cause_of(error: &serde_json::Error) -> Fault {
    error.to_string().split(" at line ").next().unwrap_or_default().to_owned().into()
}

pub fn fault_of(error: &serde_json::Error) -> Fault {
    if error.is_eof() { CUT_OFF.into() } else { cause_of(error) }
}

pub const CUT_OFF: &str = "the file ends in the middle of a value";

/// What kind of value a cell holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Bare,
    Text,
    Nested,
}

pub struct Scanner<'a> {
    pub text: &'a mut [u8],
    pub at: usize,
    /// How many lines are behind.
    pub line: u32,
}

impl Scanner<'_> {
    /// The next byte that is not white space.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                byte @ (b' ' | b'\t' | b'\r' | b'\n') => {
                    self.at += 1;
                    self.line += u32::from(byte == b'\n');
                }
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    pub fn take(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    #[inline(always)]
    pub fn expect(&mut self, byte: u8, fault: &'static str) -> Result<(), Fault> {
        if self.take(byte) { Ok(()) } else { Err(if self.peek().is_none() { CUT_OFF } else { fault }.into()) }
    }

    /// Passes over exactly these bytes, if they are next.
    #[inline(always)]
    pub fn take_all(&mut self, bytes: &[u8]) -> bool {
        let is_next = self.text[self.at..].starts_with(bytes);
        self.at += if is_next { bytes.len() } else { 0 };
        is_next
    }

    #[inline(always)]
    pub fn value(&mut self) -> Result<(Cell, Kind), Fault> {
        match self.peek().ok_or(CUT_OFF)? {
            b'"' => Ok((self.string()?, Kind::Text)),
            b'{' | b'[' => Ok((self.nested()?, Kind::Nested)),
            _ => Ok((self.bare()?, Kind::Bare)),
        }
    }

    /// The string whose opening quote is next.
    #[inline(always)]
    pub fn string(&mut self) -> Result<Cell, Fault> {
        let start = self.at + 1;
        let end = find(self.text, start, *b"\"\\\n");
        if self.text.get(end) != Some(&b'"') {
            return self.escaped_string();
        }
        self.at = end + 1;
        Ok(Cell::new(start, end))
    }

    fn escaped_string(&mut self) -> Result<Cell, Fault> {
        let mut strings = serde_json::Deserializer::from_slice(&self.text[self.at..]).into_iter::<String>();
        let string = strings.next().ok_or(CUT_OFF)?.map_err(|error| fault_of(&error))?;
        let start = self.at;
        self.at += strings.byte_offset();
        self.text[start..start + string.len()].copy_from_slice(string.as_bytes());
        Ok(Cell::new(start, start + string.len()))
    }

    #[inline(always)]
    fn bare(&mut self) -> Result<Cell, Fault> {
        let start = self.at;
        let end = find(self.text, start, *b",}\n");
        let word = self.text[start..end].trim_ascii_end();
        let is_number = |word: &[u8]| {
            word.last().is_some_and(u8::is_ascii_digit)
                && word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'))
        };
        self.at = start + word.len();
        match word {
            b"null" => Ok(Cell::NULL),
            // Python writes the last three, though JSON has no such values.
            b"true" | b"false" | b"NaN" | b"Infinity" | b"-Infinity" => Ok(Cell::new(start, self.at)),
            [b'0'..=b'9' | b'-', ..] if is_number(word) => Ok(Cell::new(start, self.at)),
            _ => {
                self.at = start;
                Err(if end == self.text.len() { CUT_OFF } else { "expected a value, then `,` or `}`" }.into())
            }
        }
    }

    /// An object or an array, with the white space between its tokens squeezed out.
    fn nested(&mut self) -> Result<Cell, Fault> {
        let start = self.at;
        let end = start + value_length(&self.text[start..])?.ok_or(CUT_OFF)?;
        let mut to = start;
        let mut depth = 0;
        let mut in_string = false;
        let mut escaped = false;
        for from in start..end {
            let byte = self.text[from];
            match byte {
                _ if in_string => {
                    in_string = escaped || byte != b'"';
                    escaped = !escaped && byte == b'\\';
                }
                b'"' => in_string = true,
                b'{' | b'[' if depth == MAX_NESTING => {
                    return Err(format!("values nest more than {MAX_NESTING} levels deep, which is the limit").into());
                }
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b' ' | b'\t' | b'\r' | b'\n' => {
                    self.line += u32::from(byte == b'\n');
                    continue;
                }
                _ => {}
            }
            self.text[to] = byte;
            to += 1;
        }
        self.at = end;
        Ok(Cell::new(start, to))
    }
}
