//! What the match finds beside its changes. The results of all partitions add up to the job's.

use serde::{Deserialize, Serialize};

use super::JobResult;
use super::key_notes::KeyNote;
use super::refusal::Examples;
use super::returning_keys::ReturningKeys;
use crate::model::Micros;
use crate::storage::Kept;
use crate::table::{Counts, FileEntry};

/// A row, by its part's number in the job and its offset there.
pub type Position = (u32, u32);

/// What one extract did to the keys of one partition, or of all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepResult {
    pub counts: Counts,
    pub live_before: u64,
    /// Keys that were live before the extract and are not after it.
    pub lost: Examples<Vec<u8>>,
    /// Keys that were live before the extract and have another version after it.
    pub changed: Examples<Vec<u8>>,
    pub duplicates: Examples<(Vec<u8>, Vec<Position>)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct MatchResult {
    /// One for each extract.
    pub steps: Vec<StepResult>,
    pub returning_keys: ReturningKeys,
    pub hidden_events: Vec<KeyNote>,
    /// The latest time at which a version starts or ends.
    pub latest_time: Option<Micros>,
    /// Keys that the table holds open twice.
    pub doubly_open: Examples<Vec<u8>>,
}

impl MatchResult {
    pub fn merge(mut self, other: Self) -> Self {
        self.steps.resize_with(self.steps.len().max(other.steps.len()), StepResult::default);
        for (sum, step_result) in self.steps.iter_mut().zip(other.steps) {
            sum.counts += step_result.counts;
            sum.live_before += step_result.live_before;
            sum.lost.merge_least(step_result.lost);
            sum.changed.merge(step_result.changed);
            sum.duplicates.merge_least(step_result.duplicates);
        }
        self.returning_keys.merge(&other.returning_keys);
        self.latest_time = self.latest_time.max(other.latest_time);
        self.hidden_events.extend(other.hidden_events);
        self.doubly_open.merge_least(other.doubly_open);
        self
    }

    /// Whether the job will be refused, whatever the other partitions find.
    pub fn has_faults(&self) -> bool {
        self.doubly_open.count > 0 || self.steps.iter().any(|step_result| step_result.duplicates.count > 0)
    }

    pub fn into_job_result(self, files: Vec<FileEntry>, hidden_events: Vec<Kept>) -> JobResult {
        let counts = self.steps.iter().map(|step_result| step_result.counts).collect();
        JobResult { counts, files, hidden_events }
    }
}
