//! Parquet, which is read where it lies: opening it reads only its footer.

use parquet::basic::LogicalType;

use crate::columnar::{ParquetFile, Span};
use crate::extract::intake::Intake;
use crate::extract::part::{Column, Numbering, Part, Values};
use crate::model::Result;

/// A row group of up to this many rows stays one part, so that its chunks can be copied as they are.
const MAX_PART_ROWS: usize = 1_100_000;

pub fn read(name: &str, file: ParquetFile, intake: &Intake) -> Result<Vec<Part>> {
    let scratch = intake.reading.scratch;
    let origin = intake.origin(name);
    let fields = file.schema().fields();
    let mut header = intake.header(&origin, fields.iter().map(|field| field.name().as_str()))?;
    for (expected, stored) in header.iter_mut().zip(file.footer().file_metadata().schema().get_fields()) {
        if stored.get_basic_info().logical_type_ref() == Some(&LogicalType::Uuid) {
            *expected = expected.as_uuid();
        }
    }
    let mut spans = file.spans(MAX_PART_ROWS, (scratch.budget().per_task() / 3).max(1));
    if spans.is_empty() {
        spans.push(Span { row_group: 0, rows: 0..0, first_row: 0 });
    }
    let part = |span: Span| {
        let columns = header.iter().zip(fields).enumerate();
        let columns = columns.map(|(index, (expected, field))| {
            Column::new(expected.clone(), Values::Parquet(index, field.data_type().clone()))
        });
        Part {
            rows: span.rows.len(),
            origin: origin.clone(),
            numbering: Numbering::Consecutive("row", span.first_row + 1),
            columns: columns.collect(),
            parquet: Some((file.clone(), span)),
        }
    };
    Ok(spans.into_iter().map(part).collect())
}
