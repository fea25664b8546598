//! What the match finds beside its changes. The results of all partitions add up to the job's.

use serde::{Deserialize, Serialize};

use super::hidden_events::NewNotes;
use super::refusal::Examples;
use super::returning_keys::ReturningKeys;
use super::{EditNote, EventTimes, JobResult};
use crate::model::{Micros, Result};
use crate::storage::{Kept, Scratch};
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
    pub edit_notes: Vec<EditNote>,
    /// How many erased keys it brought back.
    pub returned_keys: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct MatchResult {
    /// One for each extract.
    pub steps: Vec<StepResult>,
    pub returning_keys: ReturningKeys,
    pub hidden_events: NewNotes,
    pub events: EventTimes,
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
            sum.returned_keys += step_result.returned_keys;
            sum.lost.merge_least(step_result.lost);
            sum.changed.merge(step_result.changed);
            sum.duplicates.merge_least(step_result.duplicates);
            sum.edit_notes.extend(step_result.edit_notes);
        }
        self.returning_keys.merge(&other.returning_keys);
        self.latest_time = self.latest_time.max(other.latest_time);
        self.events.merge(&other.events);
        self.hidden_events.merge(other.hidden_events);
        self.doubly_open.merge_least(other.doubly_open);
        self
    }

    /// Whether the job will be refused, whatever the other partitions find.
    pub fn has_faults(&self) -> bool {
        self.doubly_open.count > 0 || self.steps.iter().any(|step_result| step_result.duplicates.count > 0)
    }

    /// Moves the notes to scratch space, since there can be one for every change.
    pub fn keep_notes(&mut self, scratch: &Scratch) -> Result<Notes> {
        let edits =
            self.steps.iter_mut().map(|step| EditNote::keep_all(&std::mem::take(&mut step.edit_notes), scratch));
        Ok(Notes {
            edits: edits.collect::<Result<_>>()?,
            hidden_events: std::mem::take(&mut self.hidden_events).keep(scratch)?,
        })
    }

    pub fn into_job_result(self, files: Vec<FileEntry>, notes: Vec<Notes>) -> JobResult {
        let counts: Vec<_> = self.steps.iter().map(|step_result| step_result.counts).collect();
        let edit_notes = counts.iter().map(|_| Vec::new()).collect();
        let returned_keys = self.steps.iter().map(|step_result| step_result.returned_keys).collect();
        let mut result =
            JobResult { counts, files, hidden_events: Vec::new(), edit_notes, events: self.events, returned_keys };
        for Notes { edits, hidden_events } in notes {
            result.hidden_events.push(hidden_events);
            result.edit_notes.iter_mut().zip(edits).for_each(|(of_step, more)| of_step.push(more));
        }
        result
    }
}

/// What some partitions add to the table's journals.
pub struct Notes {
    /// One for each extract.
    edits: Vec<Kept>,
    hidden_events: NewNotes<Kept>,
}
