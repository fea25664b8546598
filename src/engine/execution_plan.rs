//! Choosing how a job runs. Every plan gives the same table, and all but the full scan may give up, which falls back to it.

use serde::{Deserialize, Serialize};

use super::Job;
use super::job_size::JobSize;
use super::prefilter::{KeyRange, Prefilter};
use crate::model::Event;

/// The keys of this many rows fit a core's cache.
const KEY_SET_ROWS: usize = 200_000;
/// How often key ranges may read a stored row on average: where all keys would fit in memory at once, and where not.
const MOST_READS_BY_CHOICE: usize = 2;
const MOST_READS_BY_NEED: usize = 8;

pub enum ExecutionPlan {
    /// Writes an empty table's first extract as it is read, with no match.
    FirstLoad,
    /// Matches the rows that pass a prefilter.
    Match(Prefilter),
}

/// The name of a plan, by which it is reported and forced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanKind {
    FirstLoad,
    FullScan,
    KeySet,
    SkipUnchanged,
    KeyRanges,
}

impl PlanKind {
    /// Tells the observer, and so `--verbose`, that a job takes this plan.
    pub fn report(self, job: &Job, reason: &str) {
        let name = serde_json::json!(self);
        (job.observer)(Event::Note(format!("plan {}: {reason}", name.as_str().unwrap_or_default())));
    }
}

impl ExecutionPlan {
    /// `writes` is false where the job only counts.
    pub fn choose(job: &Job, size: &JobSize, writes: bool) -> Self {
        let (plan, reason) = match job.tuning.plan {
            None => Self::best(job, size, writes),
            Some(kind) => match Self::forced(kind, job, size, writes) {
                Some(plan) => (plan, "it is forced"),
                None => (Self::Match(Prefilter::None), "the forced plan does not suit this job"),
            },
        };
        plan.kind().report(job, reason);
        plan
    }

    fn best(job: &Job, size: &JobSize, writes: bool) -> (Self, &'static str) {
        let full_scan = |reason| (Self::Match(Prefilter::None), reason);
        let in_ranges = |ranges, reason| (Self::Match(Prefilter::SkipUnchanged(ranges)), reason);
        if writes && allows_first_load(job) {
            return (Self::FirstLoad, "the table is empty");
        }
        let extract_rows = size.rows - size.stored_rows;
        if !job.reaches_every_key() && extract_rows <= KEY_SET_ROWS.min(size.stored_rows / 2) {
            return (
                Self::Match(Prefilter::KeySet),
                "the extract has few of the table's keys, and cannot delete the others",
            );
        }
        if !job.rows_stand_alone() {
            return full_scan("what a row does depends on other rows");
        }
        if !has_earlier_rows(job, size) {
            return full_scan("there are no stored rows to compare with");
        }
        if !KeyRange::all_keys_fit(job, size) {
            return match KeyRange::within_memory(job, size, MOST_READS_BY_NEED) {
                Some(ranges) => {
                    in_ranges(ranges, "the live keys do not fit in memory, and the extract is in key order")
                }
                None => full_scan("the live keys do not fit in memory, and cannot be taken in ranges"),
            };
        }
        match KeyRange::for_speed(job, size, MOST_READS_BY_CHOICE) {
            Some(ranges) => in_ranges(ranges, "the extract is large, and in key order"),
            None => in_ranges(vec![KeyRange::all(job, size)], "the live keys fit in memory"),
        }
    }

    /// `None` where the plan would give a wrong result, or cannot be made.
    fn forced(kind: PlanKind, job: &Job, size: &JobSize, writes: bool) -> Option<Self> {
        let prefilter = match kind {
            PlanKind::FirstLoad => return (writes && allows_first_load(job)).then_some(Self::FirstLoad),
            PlanKind::FullScan => Prefilter::None,
            PlanKind::KeySet if job.reaches_every_key() => return None,
            PlanKind::KeySet => Prefilter::KeySet,
            _ if !job.rows_stand_alone() || !has_earlier_rows(job, size) => return None,
            PlanKind::SkipUnchanged => Prefilter::SkipUnchanged(vec![KeyRange::all(job, size)]),
            PlanKind::KeyRanges => Prefilter::SkipUnchanged(KeyRange::for_speed(job, size, usize::MAX)?),
        };
        Some(Self::Match(prefilter))
    }

    fn kind(&self) -> PlanKind {
        match self {
            Self::FirstLoad => PlanKind::FirstLoad,
            Self::Match(Prefilter::None) => PlanKind::FullScan,
            Self::Match(Prefilter::KeySet) => PlanKind::KeySet,
            Self::Match(Prefilter::SkipUnchanged(ranges)) if ranges.len() == 1 => PlanKind::SkipUnchanged,
            Self::Match(Prefilter::SkipUnchanged(_)) => PlanKind::KeyRanges,
        }
    }
}

/// Whether a row can equal an earlier one. If not, the job computes no change tokens to compare.
fn has_earlier_rows(job: &Job, size: &JobSize) -> bool {
    size.stored_rows > 0 || job.steps.len() > 1
}

/// Whether every row of the job opens a version, whatever the other rows are.
fn allows_first_load(job: &Job) -> bool {
    job.steps.len() == 1
        && job.files.is_empty()
        && job.rows_stand_alone()
        && job.compiled.deleted_when.is_none()
        && job.erased_keys.is_empty()
}
