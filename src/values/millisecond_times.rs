//! What times become in an engine that holds only milliseconds. Trino rounds them, and others cut them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, make_array};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use itertools::Itertools;

use crate::model::{Micros, Result};

pub fn cut(batch: &RecordBatch) -> Result<RecordBatch> {
    shifted_and_cut(batch, 0)
}

pub fn rounded(batch: &RecordBatch) -> Result<RecordBatch> {
    shifted_and_cut(batch, 500)
}

fn shifted_and_cut(batch: &RecordBatch, shift: Micros) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(|values| convert(values, shift)).try_collect()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
}

/// Times without a zone stay as they are, as they do in Trino.
fn convert(values: &ArrayRef, shift: Micros) -> Result<ArrayRef> {
    match values.data_type() {
        DataType::Timestamp(_, Some(_)) if let Some(times) = values.as_primitive_opt::<TimestampMicrosecondType>() => {
            let whole = |time: Micros| time.saturating_add(shift).div_euclid(1000).saturating_mul(1000);
            Ok(Arc::new(times.unary::<_, TimestampMicrosecondType>(whole).with_data_type(values.data_type().clone())))
        }
        nested if nested.is_nested() => {
            let data = values.to_data();
            let children = data.child_data().iter().map(|child| convert(&make_array(child.clone()), shift));
            let children = children.map_ok(|child| child.to_data()).try_collect()?;
            Ok(make_array(data.into_builder().child_data(children).build()?))
        }
        _ => Ok(values.clone()),
    }
}
