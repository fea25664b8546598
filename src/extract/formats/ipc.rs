//! Arrow IPC, as a file (Feather) or as a stream.

use arrow::ipc::reader::{FileReader, StreamReader};

use super::input::{Input, Tail};
use super::{cut_off, damaged};
use crate::extract::intake::Intake;
use crate::extract::part::Part;
use crate::model::Result;

const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

pub fn read(input: &Input, intake: &Intake) -> Result<Vec<Part>> {
    let (origin, failed) = (intake.origin(input.name), |error| damaged(input.name, &error));
    if input.start().starts_with(b"ARROW1") {
        input.seekable()?;
        let reader = FileReader::try_new(input.stored(), None).map_err(failed)?;
        return intake.batches(&origin, reader.schema(), reader.map(|batch| batch.map_err(failed)));
    }
    if !input.start().starts_with(&END_OF_STREAM[..4]) {
        return Err(cut_off(input.name, "it does not start as Arrow does"));
    }
    let mut bytes = Tail::new(input.stream()?);
    let reader = StreamReader::try_new(&mut bytes, None).map_err(failed)?;
    let parts = intake.batches(&origin, reader.schema(), reader.map(|batch| batch.map_err(failed)))?;
    if !bytes.last.ends_with(&END_OF_STREAM) {
        return Err(cut_off(input.name, "its stream has no end marker"));
    }
    Ok(parts)
}
