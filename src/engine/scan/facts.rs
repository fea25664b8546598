//! Evaluating a snapshot's settings on an extract's rows.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::DataType;

use super::time_at;
use crate::columnar::{cast, types};
use crate::engine::Job;
use crate::engine::sieve::{self, DOUBTFUL};
use crate::model::{Micros, Result, Strategy};
use crate::sql::Expression;

/// What the rules ask about each row of a batch.
pub struct Facts {
    rows: usize,
    times: Option<TimestampMicrosecondArray>,
    deletes: Option<BooleanArray>,
    pub fingerprints: Vec<u64>,
    pub needs_time: bool,
    /// No time may reach this.
    pub current: Micros,
}

impl Facts {
    /// The inner error is a value of the wrong kind, and its row.
    pub fn of(job: &Job, batch: &RecordBatch) -> Result<Result<Self, (String, u32)>> {
        let plan = job.plan;
        let convert = |setting: &str, expression: &Option<Expression>, to: &DataType, wanted: &str| -> Result<_> {
            let values = expression.as_ref().map(|expression| expression.evaluate(batch)).transpose()?;
            Ok(values.map(|values| cast::lossless(&values, to, plan.zone)).transpose().map_err(|misfit| {
                (format!("`{setting}` gives `{}`, which is not {wanted}", misfit.value), misfit.row as u32)
            }))
        };
        let times = convert("updated_at", &plan.updated_at, &types::instant(), "a time")?;
        let deletes = convert("deleted_when", &plan.deleted_when, &DataType::Boolean, "true or false")?;
        let mut fingerprints = Vec::new();
        if job.needs_fingerprints() {
            plan.fingerprints(batch, &mut fingerprints)?;
        }
        Ok(times.and_then(|times| {
            Ok(Self {
                rows: batch.num_rows(),
                times: times.map(|times| times.as_primitive().clone()),
                deletes: deletes?.map(|deletes| deletes.as_boolean().clone()),
                fingerprints,
                needs_time: job.rules.strategy == Strategy::Timestamp || job.policy.is_log,
                current: plan.layout.valid_to_current.unwrap_or(Micros::MAX),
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

    /// Whether a row is a delete, or will be refused.
    #[inline(always)]
    pub fn is_doubtful(&self, row: usize) -> bool {
        self.is_deleted(row) || self.updated_at(row).map_or(self.needs_time, |time| time >= self.current)
    }

    pub fn marks(&self, job: &Job) -> Vec<u64> {
        let mut marks: Vec<_> = match &self.times {
            _ if job.policy.compares_values => self.fingerprints.iter().map(|value| sieve::mark(*value)).collect(),
            Some(times) => times.values().iter().map(|time| sieve::mark(*time as u64)).collect(),
            None => vec![DOUBTFUL; self.rows],
        };
        let has_nulls = self.times.as_ref().is_some_and(|times| times.null_count() > 0);
        let is_late = |times: &TimestampMicrosecondArray| times.values().iter().any(|time| *time >= self.current);
        if self.deletes.is_some() || has_nulls || self.times.as_ref().is_some_and(is_late) {
            for (row, mark) in marks.iter_mut().enumerate() {
                if self.is_doubtful(row) {
                    *mark = DOUBTFUL;
                }
            }
        }
        marks
    }
}
