//! Noticing that another engine has rewritten data files with their times in milliseconds, as Trino's OPTIMIZE does.
//!
//! From then on a table's times are compared to the millisecond, or every unchanged row would open a version.

use arrow::array::AsArray;
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;

use super::{Contents, DataFile};
use crate::model::Result;
use crate::storage::Scratch;
use crate::values::types;

/// Whether the table has, or has had, a file of another engine with no time finer than a millisecond.
pub fn has_cut_times(contents: &Contents, scratch: &Scratch) -> Result<bool> {
    if contents.state.has_cut_times {
        return Ok(true);
    }
    let columns =
        contents.schema.fields().iter().positions(|field| *field.data_type() == types::instant()).collect_vec();
    for entry in contents.files.iter().filter(|file| !file.is_own()) {
        if is_cut(&DataFile::open(entry, &contents.schema, scratch)?, &columns)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_cut(file: &DataFile, columns: &[usize]) -> Result<bool> {
    for span in &file.spans {
        for batch in file.read(span, columns, None)? {
            let batch = batch?;
            let mut times = batch.columns().iter().flat_map(|times| times.as_primitive::<TimestampMicrosecondType>());
            if times.any(|time| time.is_some_and(|time| time % 1000 != 0)) {
                return Ok(false);
            }
        }
    }
    Ok(file.rows() > 0)
}
