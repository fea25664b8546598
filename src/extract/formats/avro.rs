//! Avro object container files.

use std::io::BufReader;

use arrow_avro::reader::ReaderBuilder;

use super::input::{Input, Tail};
use super::{cut_off, damaged};
use crate::columnar::batch_rows;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::Result;

/// How many records show their size.
const PROBE_ROWS: usize = 16;

pub fn read(input: &Input, context: &ReadContext) -> Result<Vec<Part>> {
    let failed = |error| damaged(input.name, &error);
    let probe = ReaderBuilder::new().with_batch_size(PROBE_ROWS).build(input.stream()?).map_err(failed)?.next();
    let rows = probe.transpose().map_err(failed)?.map_or(PROBE_ROWS, |batch| {
        let bytes = batch.columns().iter().filter_map(|values| values.to_data().get_slice_memory_size().ok());
        batch_rows(batch.num_columns(), bytes.sum::<usize>() / batch.num_rows().max(1))
    });
    let mut bytes = Tail::new(input.stream()?);
    let reader = ReaderBuilder::new().with_batch_size(rows).build(BufReader::new(&mut bytes)).map_err(failed)?;
    let schema = reader.schema();
    let marker = reader.avro_header().sync();
    let parts = context.batches(&context.origin(input.name), schema, reader.map(|batch| batch.map_err(failed)))?;
    // The reader passes over half a block in silence.
    if bytes.last != marker {
        return Err(cut_off(input.name, "it ends in the middle of a block"));
    }
    Ok(parts)
}
