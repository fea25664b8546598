//! Evaluating a snapshot's settings on an extract's rows.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::DataType;

use super::time_at;
use crate::engine::Job;
use crate::model::{Micros, Result, Strategy};
use crate::sql::Expression;
use crate::values::{calendar, cast, types};

/// What the rules ask about each row of a batch.
pub struct RowValues {
    pub rows: usize,
    pub times: Option<TimestampMicrosecondArray>,
    first_starts: Option<TimestampMicrosecondArray>,
    deletes: Option<BooleanArray>,
    pub fingerprints: Vec<u64>,
    /// Where the table has times in milliseconds: the fingerprints with times rounded to them, and not cut.
    pub rounded_fingerprints: Vec<u64>,
    pub needs_time: bool,
    /// No time may reach this.
    pub current: Micros,
}

impl RowValues {
    /// The inner error is a value of the wrong kind, and its row.
    pub fn of(job: &Job, batch: &RecordBatch) -> Result<Result<Self, (String, u32)>> {
        let compiled = job.compiled;
        let convert = |setting: &str, expression: &Option<Expression>, to: &DataType, wanted: &str| -> Result<_> {
            let values = expression.as_ref().map(|expression| expression.evaluate(batch)).transpose()?;
            Ok(values.map(|values| cast::lossless(&values, to, compiled.zone)).transpose().map_err(|cast_error| {
                (format!("`{setting}` gives `{}`, which is not {wanted}", cast_error.value), cast_error.row as u32)
            }))
        };
        let times = convert("updated_at", &compiled.updated_at, &types::instant(), "a time")?;
        let first_starts = convert("first_valid_from", &compiled.first_valid_from, &types::instant(), "a time")?;
        let deletes = convert("deleted_when", &compiled.deleted_when, &DataType::Boolean, "true or false")?;
        let mut fingerprints = Vec::new();
        let mut rounded_fingerprints = Vec::new();
        if job.needs_fingerprints() {
            compiled.fingerprints(batch, &mut fingerprints)?;
            compiled.rounded_fingerprints(batch, &mut rounded_fingerprints)?;
        }
        Ok(times.and_then(|times| {
            Ok(Self {
                rows: batch.num_rows(),
                times: times.map(|times| times.as_primitive().clone()),
                first_starts: first_starts?.map(|starts| starts.as_primitive().clone()),
                deletes: deletes?.map(|deletes| deletes.as_boolean().clone()),
                fingerprints,
                rounded_fingerprints,
                needs_time: job.rules.strategy == Strategy::Timestamp || job.policy.is_log,
                current: compiled.layout.valid_to_current.unwrap_or(calendar::LAST_INSTANT),
            })
        }))
    }

    #[inline(always)]
    pub fn is_deleted(&self, row: usize) -> bool {
        self.deletes.as_ref().is_some_and(|deletes| deletes.is_valid(row) && deletes.value(row))
    }

    #[inline(always)]
    pub fn updated_at(&self, row: usize) -> Option<Micros> {
        self.times.as_ref().and_then(|times| time_at(times, row))
    }

    #[inline(always)]
    pub fn first_valid_from(&self, row: usize) -> Option<Micros> {
        self.first_starts.as_ref().and_then(|starts| time_at(starts, row))
    }

    /// Whether a row is a delete, or will be refused.
    #[inline(always)]
    pub fn needs_match(&self, row: usize) -> bool {
        self.is_deleted(row) || self.updated_at(row).map_or(self.needs_time, |time| time >= self.current)
    }

    /// False if no row [needs the match](Self::needs_match) for certain, which is quicker to tell.
    pub fn any_may_need_match(&self) -> bool {
        let is_odd = |times: &TimestampMicrosecondArray| {
            times.null_count() > 0 || times.values().iter().any(|time| *time >= self.current)
        };
        self.deletes.is_some() || self.times.as_ref().is_some_and(is_odd)
    }
}
