//! Rows as CSV and as JSON.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::DataType;

use super::cells::{self, Times};
use super::in_pieces;
use crate::cli::output_file::Output;
use crate::cli::text::harmless_lines;
use crate::history::Rows;
use crate::model::Result;
use crate::storage::Budget;

const PIECE_ROWS: usize = 16_384;

/// As Postgres writes it: a header, NULL as nothing, and the empty string as `""`.
pub fn csv(rows: Rows, is_terminal: bool, budget: &Budget, output: &mut Output) -> Result<()> {
    let mut header = Vec::new();
    for field in rows.schema.fields() {
        let start = header.len();
        header.extend_from_slice(field.name().as_bytes());
        quote_from(start, &mut header);
        header.push(b',');
    }
    end_line(&mut header);
    output.put(&shown(header, is_terminal))?;
    in_pieces(rows.batches, PIECE_ROWS, budget, encoder(csv_lines, is_terminal), |lines| output.put(&lines))
}

fn csv_lines(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut columns = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let kind = column.data_type();
        let is_plain = kind.is_numeric() || kind.is_temporal() || *kind == DataType::Boolean;
        columns.push((cells::text(field, column, Times::Iso)?, column.logical_nulls(), is_plain));
    }
    for row in 0..batch.num_rows() {
        for (cells, nulls, is_plain) in &mut columns {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                let start = out.len();
                cells(row, out);
                if !*is_plain {
                    quote_from(start, out);
                }
            }
            out.push(b',');
        }
        end_line(out);
    }
    Ok(())
}

/// Quotes the value that runs from `start` to the end, if it needs that.
fn quote_from(start: usize, out: &mut Vec<u8>) {
    let is_special = out[start..].iter().fold(false, |found, byte| found | matches!(byte, b',' | b'"' | b'\n' | b'\r'));
    if is_special || start == out.len() {
        let value = out.split_off(start);
        out.push(b'"');
        out.extend(value.into_iter().flat_map(|byte| std::iter::repeat_n(byte, if byte == b'"' { 2 } else { 1 })));
        out.push(b'"');
    }
}

fn end_line(out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(b'\n');
}

/// One object a line, which `as_array` makes into one document.
pub fn json(rows: Rows, as_array: bool, is_terminal: bool, budget: &Budget, output: &mut Output) -> Result<()> {
    let (open, separator, close, empty) = if as_array { ("[\n", ",\n", "\n]\n", "[]\n") } else { ("", "\n", "\n", "") };
    let mut is_first = true;
    let encode = encoder(|batch, out| json_objects(batch, separator, out), is_terminal);
    in_pieces(rows.batches, PIECE_ROWS, budget, encode, |objects| {
        if std::mem::take(&mut is_first) {
            output.put(open.as_bytes())?;
            return output.put(&objects[separator.len()..]);
        }
        output.put(&objects)
    })?;
    output.put(if is_first { empty } else { close }.as_bytes())
}

/// Each object comes after a `separator`.
fn json_objects(batch: &RecordBatch, separator: &str, out: &mut Vec<u8>) -> Result<()> {
    let mut columns = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let comma = if columns.is_empty() { "" } else { "," };
        let label = format!("{comma}{}:", serde_json::Value::from(field.name().as_str()));
        columns.push((label, cells::json(field, column)?, column.logical_nulls()));
    }
    for row in 0..batch.num_rows() {
        out.extend_from_slice(separator.as_bytes());
        out.push(b'{');
        for (label, cells, nulls) in &mut columns {
            out.extend_from_slice(label.as_bytes());
            match nulls {
                Some(nulls) if nulls.is_null(row) => out.extend_from_slice(b"null"),
                _ => cells(row, out),
            }
        }
        out.push(b'}');
    }
    Ok(())
}

fn encoder(
    append: impl Fn(&RecordBatch, &mut Vec<u8>) -> Result<()> + Sync,
    is_terminal: bool,
) -> impl Fn(Vec<RecordBatch>) -> Result<Vec<u8>> + Sync {
    move |piece| {
        let mut out = Vec::new();
        piece.iter().try_for_each(|batch| append(batch, &mut out))?;
        Ok(shown(out, is_terminal))
    }
}

/// Files and pipes get the data exactly.
fn shown(text: Vec<u8>, is_terminal: bool) -> Vec<u8> {
    if is_terminal { harmless_lines(&String::from_utf8_lossy(&text), "").into_bytes() } else { text }
}
