//! Parquet, which is read where it lies: opening it reads only its footer.
//!
//! The exception is a row group whose pages are too large to be held for all its columns at once. It is staged, a
//! column at a time.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Fields};
use itertools::Itertools;
use parquet::basic::LogicalType;

use crate::columnar::{ParquetFile, Span};
use crate::extract::column_names::Expected;
use crate::extract::part::{Column, Numbering, Origin, Part, Values};
use crate::extract::read_context::{PART_ROWS, ReadContext, compact};
use crate::extract::staged_array::Staged;
use crate::model::Result;

/// A row group of up to this many rows stays one part, so that its chunks can be copied as they are.
const MAX_PART_ROWS: usize = 1_100_000;
/// Cutting a row group of this size saves little memory, since every part needs much the same pages.
const SMALL_GROUP_BYTES: usize = 48 << 20;

pub fn read(name: &str, file: ParquetFile, context: &ReadContext) -> Result<Vec<Part>> {
    if context.is_debezium() {
        let columns = (0..file.schema().fields().len()).collect_vec();
        let spans = file.spans(PART_ROWS, usize::MAX);
        let batches = spans.iter().map(|span| file.read(span, &columns, None)).flatten_ok().map(Result::flatten);
        return super::debezium::read_batches(name, file.footer_value("parquet.avro.schema"), batches, context);
    }
    let budget = context.reading.scratch.budget();
    let origin = Arc::new(Origin { legacy_calendar: file.legacy_calendar(), ..Origin::clone(&context.origin(name)) });
    let fields = file.schema().fields();
    let mut header = context.typed_header(&origin, &with_listed_names(fields, context))?;
    for (expected, stored) in header.iter_mut().zip(file.footer().file_metadata().schema().get_fields()) {
        match stored.get_basic_info().logical_type_ref() {
            Some(LogicalType::Uuid) => *expected = expected.as_uuid(),
            Some(LogicalType::Json) => *expected = expected.noting(|notes| notes.is_json = true),
            _ => {}
        }
    }
    let part = |span: &Span, columns, parquet| {
        let numbering = Numbering::Consecutive("row", span.first_row + 1);
        Part { rows: span.rows.len(), origin: origin.clone(), numbering, columns, parquet }
    };
    let part_bytes = (budget.per_task() / 3).max(SMALL_GROUP_BYTES.min(budget.for_tasks() / 2)).max(1);
    if file.has_pages_over(budget.per_task().max(SMALL_GROUP_BYTES))? {
        let _permit = budget.admit(usize::MAX);
        let mut parts = Vec::new();
        for (_, spans) in &file.spans(PART_ROWS, part_bytes / 4 + 1).into_iter().chunk_by(|span| span.row_group) {
            let spans = spans.collect_vec();
            let staged = stage(&file, &spans, &header, context)?;
            parts.extend(spans.iter().zip(staged).map(|(span, columns)| part(span, columns, None)));
        }
        return Ok(parts);
    }
    let mut spans = file.spans(MAX_PART_ROWS, part_bytes);
    if spans.is_empty() {
        spans.push(Span { row_group: 0, rows: 0..0, first_row: 0 });
    }
    let in_place = |span: Span| {
        let columns = header.iter().zip(fields).enumerate();
        let columns = columns.map(|(index, (expected, field))| {
            Column::new(expected.clone(), Values::Parquet(index, field.data_type().clone()))
        });
        part(&span, columns.collect(), Some((file.clone(), span.clone())))
    };
    Ok(spans.into_iter().map(in_place).collect())
}

/// Without `HEADER = TRUE`, Snowflake numbers the columns. They then take their names from `columns`, in order.
fn with_listed_names(fields: &Fields, context: &ReadContext) -> Fields {
    let listed = &context.source.columns;
    let is_numbered = |(position, field): (usize, &FieldRef)| {
        *field.name() == format!("_COL_{position}") && context.names.get(field.name()).is_none()
    };
    if listed.len() != fields.len() || !fields.iter().enumerate().all(is_numbered) {
        return fields.clone();
    }
    fields.iter().zip(listed).map(|(field, listed)| field.as_ref().clone().with_name(&listed.name)).collect()
}

/// The columns of each of the `spans` that make up one row group.
fn stage(
    file: &ParquetFile,
    spans: &[Span],
    header: &[Arc<Expected>],
    context: &ReadContext,
) -> Result<Vec<Vec<Column>>> {
    let whole = Span { rows: 0..spans.iter().map(|span| span.rows.len()).sum(), ..spans[0].clone() };
    let mut staged = spans.iter().map(|_| Vec::new()).collect_vec();
    for (column, expected) in header.iter().enumerate() {
        let mut parts = spans.iter().zip(&mut staged).peekable();
        let mut pieces = Vec::new();
        let mut row = 0;
        for batch in file.read(&whole, &[column], None)? {
            let mut rest = batch?.column(0).clone();
            while let Some((span, columns)) = parts.next_if(|(span, _)| span.rows.end <= row + rest.len()) {
                let count = span.rows.end - row;
                pieces.push(rest.slice(0, count));
                rest = rest.slice(count, rest.len() - count);
                row = span.rows.end;
                let values = Staged::new(&compact(std::mem::take(&mut pieces).iter())?, context.reading.scratch)?;
                columns.push(Column::new(expected.clone(), Values::Staged(values)));
            }
            row += rest.len();
            pieces.push(rest);
        }
    }
    Ok(staged)
}
