//! Avro object container files.

use std::io::{BufReader, Cursor, Read};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Decimal256Type};
use arrow_avro::reader::ReaderBuilder;

use super::input::{HEAD_BYTES, Input, Tail};
use super::{cut_off, damaged, debezium};
use crate::columnar::batch_rows;
use crate::extract::part::{Origin, Part};
use crate::extract::read_context::ReadContext;
use crate::model::{Error, Result};
use crate::values::calendar::LegacyCalendar;
use crate::values::leaves::map_leaves;

/// How many records show their size.
const PROBE_ROWS: usize = 16;

pub fn read(input: &Input, context: &ReadContext) -> Result<Vec<Part>> {
    let failed = |error| damaged(input.name, &error);
    let probe =
        ReaderBuilder::new().with_batch_size(PROBE_ROWS).build(BufReader::new(stream(input)?)).map_err(failed)?.next();
    let rows = probe.transpose().map_err(failed)?.map_or(PROBE_ROWS, |batch| {
        let bytes = batch.columns().iter().filter_map(|values| values.to_data().get_slice_memory_size().ok());
        batch_rows(batch.num_columns(), bytes.sum::<usize>() / batch.num_rows().max(1))
    });
    let mut bytes = Tail::new(stream(input)?);
    let reader = ReaderBuilder::new().with_batch_size(rows).build(BufReader::new(&mut bytes)).map_err(failed)?;
    let schema = reader.schema();
    let header = reader.avro_header().clone();
    let metadata = |key: &str| str::from_utf8(header.get(key)?).ok();
    let batches = reader.map(|batch| check_digits(input.name, batch.map_err(failed)?));
    let parts = if context.is_debezium() {
        debezium::read_batches(input.name, metadata("avro.schema"), batches, context)?
    } else {
        let origin = Origin {
            legacy_calendar: LegacyCalendar::of(metadata, false),
            ..Origin::clone(&context.origin(input.name))
        };
        context.batches(&Arc::new(origin), schema, batches)?
    };
    // The reader passes over half a block in silence.
    if bytes.last != header.sync() {
        return Err(cut_off(input.name, "it ends in the middle of a block"));
    }
    Ok(parts)
}

/// BigQuery gives BIGNUMERIC 77 digits, of which Arrow takes 76. Only its very largest values use the last.
fn stream<'a>(input: &'a Input) -> Result<impl Read + 'a> {
    static PRECISION: std::sync::LazyLock<regex::bytes::Regex> = std::sync::LazyLock::new(|| {
        regex::bytes::Regex::new(r#"("precision"\s*:\s*)77\b"#).expect("the pattern is valid")
    });
    let mut rest = input.stream()?;
    let mut start = Vec::new();
    rest.by_ref().take(HEAD_BYTES).read_to_end(&mut start).map_err(|error| damaged(input.name, &error))?;
    let header = arrow_avro::reader::read_header_info(start.as_slice()).map_or(0, |info| info.header_len() as usize);
    let narrowed = PRECISION.replace_all(&start[..header], b"${1}76").into_owned();
    start[..header].copy_from_slice(&narrowed);
    Ok(Cursor::new(start).chain(rest))
}

fn check_digits(name: &str, batch: RecordBatch) -> Result<RecordBatch> {
    use arrow::array::AsArray;
    for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let check = |leaf: &arrow::array::ArrayRef| match leaf.data_type() {
            DataType::Decimal256(digits, _) => {
                leaf.as_primitive::<Decimal256Type>().validate_decimal_precision(*digits).map(|()| leaf.clone())
            }
            _ => Ok(leaf.clone()),
        };
        map_leaves(values, &check).map_err(|_| {
            Error::refused(format!("{name}: column `{}` has a number with more digits than can be read", field.name()))
                .hint("nothing was written; export that column as a string")
        })?;
    }
    Ok(batch)
}
