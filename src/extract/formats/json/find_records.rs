//! Finding the records in a JSON array, or under `records_path`, a block at a time.
//!
//! Everything around the records is overwritten with spaces, which leaves text that reads like JSON Lines.

use super::scan::{CUT_OFF, Fault, value_length};
use crate::extract::text::find;

/// A container on the way to the records that is open at the end of the last block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Open {
    Object { found: bool },
    Array,
}

/// What may come next inside the innermost container.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    EntryOrEnd,
    Entry,
    CommaOrEnd,
    /// The value of a key that is on the path, or of one that is not.
    Value {
        on_path: bool,
    },
}

pub struct Framer<'a> {
    path: Vec<&'a str>,
    open: Vec<Open>,
    next: Next,
}

impl<'a> Framer<'a> {
    /// `path` is keys joined by dots, as in `data.items` or `$.data.items[*]`.
    pub fn new(path: &'a str) -> Self {
        let keys =
            path.trim_start_matches('$').split('.').map(|key| key.trim_end_matches("[*]").trim_end_matches("[]"));
        Self { path: keys.filter(|key| !key.is_empty()).collect(), open: Vec::new(), next: Next::Entry }
    }

    /// Frames as much of `text` as is whole and returns its length, or a fault and its position.
    pub fn frame(&mut self, text: &mut [u8], is_last: bool) -> Result<usize, (usize, Fault)> {
        let mut at = 0;
        loop {
            at += text[at..].iter().take_while(|byte| byte.is_ascii_whitespace()).count();
            let step = if at < text.len() { self.step(&text[at..]).map_err(|fault| (at, fault))? } else { None };
            let Some((length, is_record)) = step else {
                let is_whole = at == text.len() && self.open.is_empty();
                return if is_last && !is_whole { Err((at, CUT_OFF.into())) } else { Ok(at) };
            };
            if !is_record {
                text[at..at + length].iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
            }
            at += length;
        }
    }

    /// Passes one token or value, and says how long it is and whether it is a record. `None` if it is not all there.
    fn step(&mut self, text: &[u8]) -> Result<Option<(usize, bool)>, Fault> {
        let depth = self.open.iter().filter(|open| **open != Open::Array).count();
        let inside = self.open.last().copied();
        let first = text[0];
        let (length, is_record, next) = match (inside, self.next, first) {
            (Some(Open::Object { found: false }), Next::EntryOrEnd | Next::CommaOrEnd, b'}') => {
                return Err(format!("an object has no `{}`, which `records_path` names", self.path[depth - 1]).into());
            }
            (Some(Open::Object { .. }), Next::EntryOrEnd | Next::CommaOrEnd, b'}')
            | (Some(Open::Array), Next::EntryOrEnd | Next::CommaOrEnd, b']') => {
                self.open.pop();
                (1, false, Next::CommaOrEnd)
            }
            (Some(_), Next::CommaOrEnd, b',') => (1, false, Next::Entry),
            (Some(_), Next::CommaOrEnd, _) => return Err("expected `,` or a closing bracket".into()),
            (Some(Open::Object { found }), Next::EntryOrEnd | Next::Entry, _) => {
                let Some(length) = value_length(text)? else { return Ok(None) };
                let key: String = serde_json::from_slice(&text[..length]).or(Err("expected a key in double quotes"))?;
                let Some(colon) = (length..text.len()).find(|at| !text[*at].is_ascii_whitespace()) else {
                    return Ok(None);
                };
                if text[colon] != b':' {
                    return Err("expected `:`".into());
                }
                let on_path = key == self.path[depth - 1];
                self.open.pop();
                self.open.push(Open::Object { found: found || on_path });
                (colon + 1, false, Next::Value { on_path })
            }
            (_, Next::Value { on_path: false }, _) => match value_length(text) {
                // A number at the very end may go on in the next block.
                Ok(Some(length)) if length < text.len() => (length, false, Next::CommaOrEnd),
                Err(fault) if text.iter().any(|byte| b",}".contains(byte)) => return Err(fault),
                _ => return Ok(None),
            },
            (_, _, b'{') if depth == self.path.len() => {
                let Some(length) = record_length(text) else { return Ok(None) };
                (length, true, Next::CommaOrEnd)
            }
            (_, _, b'{') => {
                self.open.push(Open::Object { found: false });
                (1, false, Next::EntryOrEnd)
            }
            (_, _, b'[') if inside != Some(Open::Array) => {
                self.open.push(Open::Array);
                (1, false, Next::EntryOrEnd)
            }
            _ => return Err("expected a record, which is an object in `{}`".into()),
        };
        self.next = next;
        Ok(Some((length, is_record)))
    }
}

/// Matches brackets and no more: the record is checked when it is parsed, on another core.
fn record_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    let mut depth = 0;
    loop {
        at = find(text, at, *br#""{}"#);
        match text.get(at)? {
            b'{' => depth += 1,
            b'}' if depth == 1 => return Some(at + 1),
            b'}' => depth -= 1,
            _ => loop {
                at = find(text, at + 1, *br#""\"#);
                match text.get(at)? {
                    b'"' => break,
                    _ => at += 1,
                }
            },
        }
        at += 1;
    }
}
