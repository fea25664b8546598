//! Turning a block of JSON objects into parts, with a column for each key.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use itertools::Itertools;

use super::scan::{CUT_OFF, Fault, Kind, Scanner};
use crate::extract::MAX_COLUMNS;
use crate::extract::column_names::Expected;
use crate::extract::formats::cut_off;
use crate::extract::part::{Origin, Part};
use crate::extract::read_context::{ReadContext, too_many_columns};
use crate::extract::text::{Block, Cell, Cells, numbering, quoted};
use crate::model::{Error, Result};
use crate::values::numbers::{Number, non_finite};
use crate::values::text_format::TextFormat;

type Expect<'a> = &'a dyn Fn(&str) -> Arc<Expected>;

pub fn parse(block: Block, origin: &Arc<Origin>, context: &ReadContext) -> Result<Vec<Part>> {
    parse_as(block, &|name| context.names.expected(name, 0), origin, context)
}

/// `expect` gives the column of a key.
pub fn parse_as(mut block: Block, expect: Expect, origin: &Arc<Origin>, context: &ReadContext) -> Result<Vec<Part>> {
    let likely_rows = memchr::memchr_iter(b'\n', &block.text).count().min(block.text.len() / 128) + 1;
    let mut found =
        Members { context, expect, members: Vec::new(), by_key: HashMap::new(), first: usize::MAX, likely_rows };
    let mut scanner = Scanner { text: &mut block.text, at: 0, line: 0 };
    let mut parts = Vec::new();
    let most_cells = context.part_cells();
    while scanner.peek().is_some() {
        let mut lines = Vec::new();
        while scanner.peek().is_some() && found.members.len() * lines.len() < most_cells {
            // Kafka's sinks write a tombstone so.
            if scanner.take_all(b"null") {
                continue;
            }
            lines.push(scanner.line);
            let record = found.record(&mut scanner, lines.len() - 1);
            if found.members.len() > MAX_COLUMNS {
                return Err(too_many_columns().within(&origin.name));
            }
            record.map_err(|fault| {
                invalid(&origin.name, block.line + u64::from(scanner.line), &scanner.text[scanner.at..], &fault)
            })?;
        }
        let rows = lines.len();
        if rows == 0 {
            break;
        }
        let columns = found.members.iter_mut().filter(|member| !member.cells.is_empty()).map(|member| {
            let mut cells = std::mem::take(&mut member.cells);
            cells.resize(rows, Cell::NULL);
            let has_quoted_fraction = std::mem::take(&mut member.has_quoted_fraction);
            let cells = Cells { text: scanner.text, cells: &cells, json: member.json, has_quoted_fraction };
            context.cells(&member.expected, cells, origin)
        });
        let columns = columns.try_collect()?;
        let numbering = numbering("line", block.line, lines, context.reading.scratch)?;
        parts.push(Part { rows, origin: origin.clone(), numbering, parquet: None, columns });
    }
    Ok(parts)
}

pub fn invalid(name: &str, line: u64, rest: &[u8], fault: &str) -> Error {
    if fault == CUT_OFF {
        return cut_off(&format!("{name} line {line}"), fault);
    }
    let near = String::from_utf8_lossy(&rest[..rest.len().min(40)]);
    let near = quoted(near.lines().next().unwrap_or_default());
    Error::refused(format!("{name} line {line}: {fault}, at {near}")).quoting(&near).hint(
        "nothing was written; lakesnap reads JSON Lines, an array of objects, or the objects under `records_path`",
    )
}

/// The cells of one key in one block.
struct Member {
    expected: Arc<Expected>,
    /// Shorter than the block if the last records lack the key.
    cells: Vec<Cell>,
    json: bool,
    /// Its type is yet to be guessed, or is an integer, and no string has shown that it is neither.
    may_be_number: bool,
    has_quoted_fraction: bool,
    /// `"key":`, as it was last written.
    written: Vec<u8>,
    /// The member that came after it last time.
    follower: usize,
}

impl Member {
    fn look_at_string(&mut self, text: &[u8]) {
        match Number::parse(text.trim_ascii(), &TextFormat::default()) {
            Some(number) => self.has_quoted_fraction |= number.size().1 > 0,
            None => self.may_be_number = text.trim_ascii().is_empty() || non_finite(text).is_some(),
        }
    }
}

/// The columns of a block so far.
struct Members<'a> {
    context: &'a ReadContext<'a>,
    expect: Expect<'a>,
    members: Vec<Member>,
    by_key: HashMap<Vec<u8>, usize>,
    first: usize,
    likely_rows: usize,
}

impl Members<'_> {
    /// Reads a key and its colon. Records mostly keep their order, so `guess` is tried before any look-up.
    #[inline(always)]
    fn key(&mut self, scanner: &mut Scanner, guess: usize) -> Result<usize, Fault> {
        if scanner.peek().ok_or(CUT_OFF)? != b'"' {
            return Err("expected a key in double quotes".into());
        }
        if self.members.get(guess).is_some_and(|member| scanner.take_all(&member.written)) {
            return Ok(guess);
        }
        let key = scanner.string()?;
        scanner.expect(b':', "expected `:`")?;
        let key = key.of(scanner.text).unwrap_or_default();
        Ok(self.by_key.get(key).copied().unwrap_or_else(|| self.add(key)))
    }

    fn add(&mut self, key: &[u8]) -> usize {
        let name = String::from_utf8_lossy(key);
        let expected = (self.expect)(&name);
        let index = self.members.iter().position(|member| member.expected.key == expected.key).unwrap_or_else(|| {
            let written = format!("{}:", serde_json::Value::from(name)).into_bytes();
            let cells = Vec::with_capacity(if self.members.len() < 100 { self.likely_rows } else { 0 });
            let may_be_number = expected.data_type().is_none_or(DataType::is_integer);
            self.members.push(Member {
                expected,
                cells,
                json: false,
                may_be_number,
                has_quoted_fraction: false,
                written,
                follower: usize::MAX,
            });
            self.members.len() - 1
        });
        self.by_key.insert(key.to_vec(), index);
        index
    }

    #[inline(always)]
    fn record(&mut self, scanner: &mut Scanner, row: usize) -> Result<(), Fault> {
        scanner.expect(b'{', "expected a record, which is an object in `{}`")?;
        if scanner.take(b'}') {
            return Ok(());
        }
        let nulls = self.context.options.null_values.as_deref().unwrap_or_default();
        let mut index = self.key(scanner, self.first)?;
        self.first = index;
        loop {
            let (mut cell, kind) = scanner.value()?;
            if kind != Kind::Nested && nulls.iter().any(|null| cell.of(scanner.text) == Some(null.as_bytes())) {
                cell = Cell::NULL;
            }
            let member = &mut self.members[index];
            if member.cells.len() > row {
                return Err(format!("a record has `{}` twice", member.expected.name).into());
            }
            member.cells.resize(row, Cell::NULL);
            member.cells.push(cell);
            member.json |= kind == Kind::Nested;
            if member.may_be_number && kind == Kind::Text {
                member.look_at_string(cell.of(scanner.text).unwrap_or_default());
            }
            let guess = member.follower;
            if !scanner.take(b',') || self.members.len() > MAX_COLUMNS {
                return scanner.expect(b'}', "expected `,` or `}`");
            }
            let next = self.key(scanner, guess)?;
            self.members[index].follower = next;
            index = next;
        }
    }
}
