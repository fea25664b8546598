//! The first stage: rows of the [`extract`] parts and of the [`stored`] ones become records in their keys' partitions.

mod extract;
mod row_values;
mod stored;

use arrow::array::{Array, RecordBatch, TimestampMicrosecondArray};

pub use self::extract::{
    AllRows, ExtractScanStats, RowFilter, ScannedPart, Selection, extract_part, extract_parts, prefetch_parts,
};
pub use self::row_values::RowValues;
pub use self::stored::{StoredScan, StoredScanStats, prefetch_span, read_versions, stored_fingerprints, stored_part};
use super::compiled_rules::{CompiledRules, evaluate_all};
use super::key::{self, EncodedKeys};
use crate::model::{Micros, Result};

/// About what a record with a short key takes.
pub const RECORD_BYTES: usize = 28;
const NULL_SCOPE: u64 = 0;

#[inline(always)]
fn time_at(times: &TimestampMicrosecondArray, index: usize) -> Option<Micros> {
    times.is_valid(index).then(|| times.value(index))
}

/// A hash of each row's `delete_scope`, or nothing where there is none.
fn scopes(compiled: &CompiledRules, batch: &RecordBatch, buffer: &mut EncodedKeys) -> Result<Vec<u64>> {
    if compiled.scope.is_empty() {
        return Ok(Vec::new());
    }
    buffer.fill(&evaluate_all(&compiled.scope, batch)?)?;
    let scopes = (0..batch.num_rows()).map(|row| buffer.get(row));
    Ok(scopes.map(|scope| if key::is_null(scope) { NULL_SCOPE } else { key::hash(scope) }).collect())
}
