//! JSON Lines, a JSON array of objects, and records inside a larger document.

mod frame;
mod scan;

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use crate::extract::MAX_COLUMNS;
use crate::extract::intake::{Intake, too_many_columns};
use crate::extract::names::Expected;
use crate::extract::part::{Numbering, Origin, Part};
use crate::extract::text::{Block, Blocks, Cell, Cells, numbering, quoted};
use crate::model::{Error, Event, Result};
use frame::Framer;
use scan::{CUT_OFF, Fault, Kind, Scanner};

/// The most cells that one block may spread into. Only records whose keys are data come near it.
const MAX_CELLS: usize = 64 << 20;

/// Whether text of no known format starts like JSON records, and not like a header such as `[id],[name]`.
pub fn starts(text: &[u8]) -> bool {
    let mut marks =
        text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(marks.next_tuple(), Some((b'{', b'"' | b'}') | (b'[', b'{' | b']')))
}

pub fn read(name: &str, blocks: Blocks, intake: &Intake) -> Result<Vec<Part>> {
    let (origin, path) = (intake.origin(name), intake.options.records_path.as_deref());
    let parse = |block| parse(block, &origin, intake);
    let (Block { text, .. }, is_all) = blocks.peek();
    let is_lines = text.trim_ascii_start().starts_with(b"{") && (is_all || whole_objects(text) > 0);
    let mut parts = if path.is_none() && is_lines {
        blocks.parse(|block, _| Ok(whole_objects(&block.text)), parse)?
    } else {
        let mut framer = Framer::new(path.unwrap_or_default());
        let cut = |block: &mut Block, is_last| {
            framer.frame(&mut block.text, is_last).map_err(|(at, fault)| {
                let line = block.line + memchr::memchr_iter(b'\n', &block.text[..at]).count() as u64;
                invalid(name, line, &block.text[at..], &fault)
            })
        };
        let mut parts = blocks.parse(cut, parse)?;
        // A whole array is often on one line.
        parts.iter_mut().fold(1, |first, part| {
            part.numbering = Numbering::Consecutive("record", first);
            first + part.rows as u64
        });
        parts
    };
    if let ([part], None) = (parts.as_slice(), path) {
        suggest_path(part, intake);
    }
    if parts.iter().any(|part| part.rows > 0 && part.columns.is_empty()) {
        return Err(Error::refused(format!("{name} holds records with no keys")).hint("check `records_path`"));
    }
    // Writers leave out NULLs, so a declared column that no record has is still there.
    parts.retain(|part| part.rows > 0);
    intake.source.columns.iter().for_each(|column| intake.fill(&mut parts, &column.name, None, usize::MAX));
    Ok(parts)
}

/// One record that holds a list of objects is most likely an envelope.
fn suggest_path(part: &Part, intake: &Intake) {
    use arrow::datatypes::DataType::{List, Struct};
    let holds_records = |found| matches!(found, List(item) if matches!(item.data_type(), Struct(_)));
    let mut columns = part.columns.iter().filter(|_| part.rows == 1);
    if let Some(column) = columns.find(|column| column.evidence.as_ref().is_some_and(|e| holds_records(e.data_type())))
    {
        let (file, key) = (&part.origin.name, &column.expected.name);
        let warning =
            format!("{file} holds one record; if its rows are those under `{key}`, set `records_path: {key}`");
        (intake.reading.observer)(Event::Warning(warning));
    }
}

/// The length of the whole top-level objects at the start of `text`. No string holds a line end, and only at the
/// top level can one object follow another without a comma.
fn whole_objects(text: &[u8]) -> usize {
    let between =
        |at: &usize| text[..*at].trim_ascii_end().ends_with(b"}") && text[*at..].trim_ascii_start().starts_with(b"{");
    // Asking once for each run of blank lines keeps this linear.
    let line_ends =
        memchr::memrchr_iter(b'\n', text).filter(|at| text.get(at + 1).is_some_and(|next| !b"\r\n".contains(next)));
    line_ends.map(|at| at + 1).find(between).unwrap_or(0)
}

fn invalid(name: &str, line: u64, rest: &[u8], fault: &str) -> Error {
    if fault == CUT_OFF {
        return super::cut_off(&format!("{name} line {line}"), fault);
    }
    let near = String::from_utf8_lossy(&rest[..rest.len().min(40)]);
    Error::refused(format!("{name} line {line}: {fault}, at {}", quoted(near.lines().next().unwrap_or_default()))).hint(
        "nothing was written; lakesnap reads JSON Lines, an array of objects, or the objects under `records_path`",
    )
}

/// The cells of one key in one block.
struct Member {
    expected: Arc<Expected>,
    /// Shorter than the block if the last records lack the key.
    cells: Vec<Cell>,
    json: bool,
    /// `"key":`, as it was last written.
    written: Vec<u8>,
    /// The member that came after it last time.
    follower: usize,
}

/// The columns of a block so far.
struct Members<'a> {
    intake: &'a Intake<'a>,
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
        let expected = self.intake.names.expected(&name, 0);
        let index = self.members.iter().position(|member| member.expected.key == expected.key).unwrap_or_else(|| {
            let written = format!("{}:", serde_json::Value::from(name)).into_bytes();
            let cells = Vec::with_capacity(if self.members.len() < 100 { self.likely_rows } else { 0 });
            self.members.push(Member { expected, cells, json: false, written, follower: usize::MAX });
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
        let nulls = self.intake.options.null_values.as_deref().unwrap_or_default();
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
            let guess = member.follower;
            if !scanner.take(b',') || self.members.len() > MAX_COLUMNS {
                return scanner.expect(b'}', "expected `,` or `}`");
            }
            let next = self.key(scanner, guess)?;
            (self.members[index].follower, index) = (next, next);
        }
    }
}

fn parse(mut block: Block, origin: &Arc<Origin>, intake: &Intake) -> Result<Part> {
    let likely_rows = memchr::memchr_iter(b'\n', &block.text).count().min(block.text.len() / 32) + 1;
    let mut found = Members { intake, members: Vec::new(), by_key: HashMap::new(), first: usize::MAX, likely_rows };
    let (mut scanner, mut lines) = (Scanner { text: &mut block.text, at: 0, line: 0 }, Vec::new());
    while scanner.peek().is_some() {
        lines.push(scanner.line);
        let record = found.record(&mut scanner, lines.len() - 1);
        if found.members.len() > MAX_COLUMNS || found.members.len() * lines.len() > MAX_CELLS {
            return Err(too_many_columns().within(&origin.name));
        }
        record.map_err(|fault| {
            invalid(&origin.name, block.line + u64::from(scanner.line), &scanner.text[scanner.at..], &fault)
        })?;
    }
    let rows = lines.len();
    let columns = found.members.into_iter().map(|mut member| {
        member.cells.resize(rows, Cell::NULL);
        intake.cells(&member.expected, Cells { text: &block.text, cells: &member.cells, json: member.json }, origin)
    });
    let (columns, numbering) = (columns.try_collect()?, numbering("line", block.line, lines, intake.reading.scratch)?);
    Ok(Part { rows, origin: origin.clone(), numbering, parquet: None, columns })
}
