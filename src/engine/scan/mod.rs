//! The first stage: rows of the [`extracted`] parts and of the [`stored`] ones become records in their keys' partitions.

mod extracted;
mod facts;
mod live;
mod stored;

use arrow::array::{Array, RecordBatch, TimestampMicrosecondArray};

#[cfg(feature = "cluster")]
pub use self::extracted::extract_part;
pub use self::extracted::{ExtractNotes, ScannedPart, extract_parts};
pub use self::facts::Facts;
pub use self::live::{SiftedSpan, live_rows};
pub use self::stored::{StoredNotes, Wanted, stored_fingerprints, stored_part};
use super::key::{self, Keys};
use super::plan::{Plan, evaluate_all};
use crate::model::{Micros, Result};

/// About what a record with a short key takes.
pub const RECORD_BYTES: usize = 28;
const NULL_SCOPE: u64 = 0;

#[inline(always)]
fn time_at(times: &TimestampMicrosecondArray, index: usize) -> Option<Micros> {
    times.is_valid(index).then(|| times.value(index))
}

/// A hash of each row's `delete_scope`, or nothing where there is none.
fn scopes(plan: &Plan, batch: &RecordBatch, buffer: &mut Keys) -> Result<Vec<u64>> {
    if plan.scope.is_empty() {
        return Ok(Vec::new());
    }
    buffer.fill(&evaluate_all(&plan.scope, batch)?)?;
    let scopes = (0..batch.num_rows()).map(|row| buffer.get(row));
    Ok(scopes.map(|scope| if key::is_null(scope) { NULL_SCOPE } else { key::hash(scope) }).collect())
}
