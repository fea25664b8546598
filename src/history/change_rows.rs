//! Differing rows in the form of Delta's change data feed: a table's columns, and then `_change_type`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use itertools::Itertools;

use super::key_join::Paired;
use crate::model::Result;
use crate::table::CHANGE_TYPE;

pub fn schema(table: &Schema) -> SchemaRef {
    let change_type = Arc::new(Field::new(CHANGE_TYPE, DataType::Utf8View, true));
    Schema::new(table.fields().iter().cloned().chain([change_type]).collect_vec()).into()
}

/// Each `update_preimage` is followed by its `update_postimage`.
pub fn labelled(paired: Paired) -> Result<RecordBatch> {
    let (rows, kinds) = match paired {
        Paired::OnlyBefore(rows) => (rows, &["delete"][..]),
        Paired::OnlyAfter(rows) => (rows, &["insert"][..]),
        Paired::Both(before, after) => {
            let rows = (0..after.num_rows()).flat_map(|row| [(0, row), (1, row)]).collect_vec();
            (interleave_record_batch(&[&before, &after], &rows)?, &["update_preimage", "update_postimage"][..])
        }
    };
    let kinds = (0..rows.num_rows()).map(|row| kinds[row % kinds.len()]);
    let kinds: ArrayRef = Arc::new(StringViewArray::from_iter_values(kinds));
    Ok(RecordBatch::try_new(schema(rows.schema_ref()), [rows.columns(), &[kinds]].concat())?)
}
