//! Avro object container files.

use std::io::BufReader;

use arrow_avro::reader::ReaderBuilder;

use super::input::{Input, Tail};
use super::{cut_off, damaged};
use crate::columnar::BATCH_ROWS;
use crate::extract::intake::Intake;
use crate::extract::part::Part;
use crate::model::Result;

pub fn read(input: &Input, intake: &Intake) -> Result<Vec<Part>> {
    let failed = |error| damaged(input.name, &error);
    let mut bytes = Tail::new(input.stream()?);
    let reader = ReaderBuilder::new().with_batch_size(BATCH_ROWS).build(BufReader::new(&mut bytes)).map_err(failed)?;
    let (schema, marker) = (reader.schema(), reader.avro_header().sync());
    let parts = intake.batches(&intake.origin(input.name), schema, reader.map(|batch| batch.map_err(failed)))?;
    // The reader passes over half a block in silence.
    if bytes.last != marker {
        return Err(cut_off(input.name, "it ends in the middle of a block"));
    }
    Ok(parts)
}
