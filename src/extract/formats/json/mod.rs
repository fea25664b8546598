//! JSON Lines, a JSON array of objects, and records inside a larger document.

mod find_records;
mod records;
mod scan;

use arrow::array::AsArray;
use itertools::Itertools;

use crate::extract::part::{Numbering, Part, Values};
use crate::extract::read_context::ReadContext;
use crate::extract::text::{Block, Blocks};
use crate::model::{Error, Event, Result};
use find_records::Framer;
pub use records::{invalid, parse_as};
pub use scan::fault_of;

/// Whether text of no known format starts like JSON records, and not like a header such as `[id],[name]`.
pub fn starts(text: &[u8]) -> bool {
    let mut marks =
        text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(marks.next_tuple(), Some((b'{', b'"' | b'}') | (b'[', b'{' | b']')))
}

pub fn read(name: &str, blocks: Blocks, context: &ReadContext) -> Result<Vec<Part>> {
    let origin = context.origin(name);
    let path = context.options.records_path.as_deref();
    let parse = if context.is_debezium() { super::debezium::parse } else { records::parse };
    let parse = |block| parse(block, &origin, context);
    let (Block { text, .. }, is_all) = blocks.peek();
    let is_lines = starts_record(text) && (is_all || whole_objects(text) > 0);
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
        suggest_path(part, context);
    }
    if parts.iter().any(|part| part.columns.is_empty()) {
        return Err(Error::refused(format!("{name} holds records with no keys")).hint("check `records_path`"));
    }
    fill_omitted(&mut parts, context);
    Ok(parts)
}

/// Writers leave out NULLs, so a listed column that no record has is still there. So is Airbyte's mark of a delete.
fn fill_omitted(parts: &mut [Part], context: &ReadContext) {
    context.source.columns.iter().for_each(|column| context.fill(parts, &column.name, None, usize::MAX));
    if parts.iter().flat_map(|part| &part.columns).any(|column| column.expected.key == "_ab_cdc_updated_at") {
        context.fill(parts, "_ab_cdc_deleted_at", None, usize::MAX);
    }
}

/// In delimited text, `records_path` names a column that holds each row as a JSON object, as Airbyte's `_airbyte_data` does.
pub fn within_column(rows: Vec<Part>, context: &ReadContext) -> Result<Vec<Part>> {
    let Some(path) = &context.options.records_path else { return Ok(rows) };
    let key = &context.names.expected(path, 0).key;
    let mut parts = Vec::new();
    for part in &rows {
        let column = part.columns.iter().find(|column| column.expected.key == *key);
        let Some(Values::Staged(cells)) = column.map(|column| &column.values) else { return Ok(rows) };
        let cells = arrow::compute::cast(&cells.load()?, &arrow::datatypes::DataType::Utf8)?;
        let text = cells.as_string::<i32>().iter().map(Option::unwrap_or_default).join("\n").into_bytes();
        let (Numbering::Consecutive(_, line) | Numbering::Listed(_, line, _)) = part.numbering;
        parts.extend(records::parse(Block { text, line }, &context.origin(&part.origin.name), context)?);
    }
    fill_omitted(&mut parts, context);
    Ok(parts)
}

/// One record that holds a list of objects is most likely an envelope.
fn suggest_path(part: &Part, context: &ReadContext) {
    use arrow::datatypes::DataType::{List, Struct};
    let holds_records = |found| matches!(found, List(item) if matches!(item.data_type(), Struct(_)));
    let mut columns = part.columns.iter().filter(|_| part.rows == 1);
    if let Some(column) = columns.find(|column| column.inference.as_ref().is_some_and(|e| holds_records(e.data_type())))
    {
        let file = &part.origin.name;
        let key = &column.expected.name;
        let warning =
            format!("{file} holds one record; if its rows are those under `{key}`, set `records_path: {key}`");
        (context.reading.observer)(Event::Warning(warning));
    }
}

/// A tombstone is `null`.
fn starts_record(text: &[u8]) -> bool {
    [&b"{"[..], b"null"].iter().any(|start| text.trim_ascii_start().starts_with(start))
}

/// The length of the whole top-level objects at the start of `text`. No string holds a line end, and only at the
/// top level can one object follow another without a comma.
fn whole_objects(text: &[u8]) -> usize {
    let between = |at: &usize| text[..*at].trim_ascii_end().ends_with(b"}") && starts_record(&text[*at..]);
    // Asking once for each run of blank lines keeps this linear.
    let line_ends =
        memchr::memrchr_iter(b'\n', text).filter(|at| text.get(at + 1).is_some_and(|next| !b"\r\n".contains(next)));
    line_ends.map(|at| at + 1).find(between).unwrap_or(0)
}
