//! Applies extracts to a table's files: one [`Job`] in, one [`JobResult`] out.
//!
//! Three stages run on all cores and pass only small records, through scratch space that spills past the memory limit:
//!
//! 1. [`scan`] reads keys, times and fingerprints from each *part* (a row group or the like) of the extracts and the table.
//! 2. [`matching`] folds them through the rules, one *partition* of the keys at a time, into changes to rows.
//! 3. [`write`] fetches the rows that become versions, and splices new end times into the files of closed ones.
//!
//! [`local`] runs the stages in this process, and [`distributed`] as tasks on other machines. For a local run,
//! [`execution_plan`] chooses a [`prefilter`] that keeps needless rows out of the match, or a [`first_load`] with no match.
//!
//! Parts are numbered through the whole job: the extracts' in order, then the table's.

mod compiled_rules;
pub mod distributed;
mod edit_notes;
mod erased_keys;
pub mod erasure;
mod event_times;
mod execution_plan;
mod first_load;
mod hidden_events;
mod history_check;
mod history_comparison;
mod job_size;
mod key;
mod key_journal;
mod key_notes;
mod local;
mod log_events;
mod log_markers;
mod match_input;
mod match_result;
mod matching;
mod overwrite;
mod prefilter;
mod refusal;
mod respelt_keys;
mod returning_keys;
mod row_cache;
mod row_changes;
mod scan;
mod sequence;
mod shuffle;
mod shuffle_record;
mod skew;
mod tuning;
mod unchanged_values;
mod undo;
mod write;

pub use compiled_rules::CompiledRules;
pub use edit_notes::{EditNote, EditNotes, NOTE_BYTES};
pub use erased_keys::{ErasedKeys, hash_keys, upgrade_erased_keys};
pub use event_times::EventTimes;
pub use hidden_events::HiddenEvents;
pub use history_check::{Audit, audit};
pub use history_comparison::{History, Moments, compare};
pub use local::run;
pub use log_markers::LogMarkers;
pub use overwrite::{Differences, Totals};
pub use refusal::Effect;
pub use respelt_keys::find_respelt;
pub use tuning::Tuning;
pub use unchanged_values::UnchangedValues;
pub use undo::{RestorePoint, Undo};
pub use write::write_versions;

use crate::extract::Extract;
use crate::model::{Event, ExtractKind, HardDeletes, Micros, Observer, Result, Rules};
use crate::scd::Policy;
use crate::storage::{Kept, Scratch};
use crate::table::{Counts, FileEntry, Layout};

/// Decoding and encoding rows takes about this many times the bytes in which Parquet stores them.
const EXPANSION: usize = 3;

/// One extract to apply.
pub struct Step<'a> {
    pub extract: &'a Extract,
    pub label: &'a str,
    pub as_of: Micros,
    /// When its newest file was written.
    pub written: Micros,
    /// For a change log, the time of the events that have none, by part. Empty if that is `as_of`.
    pub dates: &'a [Micros],
    /// The time of the extract before it. A change log's edits need no notes, and it has none.
    pub previous: Option<Micros>,
    /// A change log's earlier events have been applied before, and are passed over.
    pub events_from: Micros,
    pub markers: &'a LogMarkers,
}

impl Step<'_> {
    /// Whether the time of one of its edits would be taken for another extract's.
    #[inline]
    fn needs_note(&self, time: Micros) -> bool {
        self.previous.is_some_and(|previous| time <= previous || time > self.as_of)
    }
}

/// Extracts that give the table the same columns, to be applied in order.
pub struct Job<'a> {
    pub rules: &'a Rules,
    pub policy: Policy,
    pub compiled: &'a CompiledRules,
    /// The strategy or `updated_at` has changed at some time, so a version's `dbt_updated_at` may be another kind of time.
    pub has_mixed_times: bool,
    pub steps: &'a [Step<'a>],
    pub files: &'a [FileEntry],
    /// The compiled rules' layout, with the `dbt_valid_to_current` that the files were written under.
    pub stored_layout: &'a Layout,
    /// Types or meta columns change, so no file can stay as it is.
    pub rewrites_all: bool,
    /// Deletion vectors are turned off, so no file may keep one.
    pub drops_deletion_vectors: bool,
    pub uses_deletion_vectors: bool,
    /// Sees what each extract would do to the keys that were live, and may refuse it.
    pub check_effect: &'a (dyn Fn(&Effect) -> Result<()> + Sync),
    pub erased_keys: &'a ErasedKeys,
    pub hidden_events: &'a HiddenEvents,
    pub tuning: &'a Tuning,
    pub scratch: &'a Scratch,
    pub observer: &'a Observer,
}

impl Job<'_> {
    /// The parts of the extracts, in the order of their numbers.
    fn parts(&self) -> impl Iterator<Item = (&Step<'_>, usize)> + Send {
        self.steps.iter().flat_map(|step| (0..step.extract.parts().len()).map(move |part| (step, part)))
    }

    /// Tells the observer that `total` units of work begin.
    fn announce(&self, total: u64) {
        let task = self.steps.last().map(|step| step.label.to_owned()).unwrap_or_default();
        (self.observer)(Event::Started { task, total });
    }

    /// Whether a live key can end because an extract lacks it.
    fn deletes_absent_keys(&self) -> bool {
        let is_telling = self.rules.extract == ExtractKind::Full || !self.compiled.scope.is_empty();
        is_telling && self.policy.hard_deletes != HardDeletes::Ignore
    }

    /// Whether a key that no extract mentions can change.
    fn reaches_every_key(&self) -> bool {
        self.deletes_absent_keys() || self.steps.iter().any(|step| step.markers.reach_every_key())
    }

    /// Whether a key has one row in an extract, whose fate depends on no other row. The first load, and skipping unchanged
    /// rows, both need that.
    fn rows_stand_alone(&self) -> bool {
        !self.policy.is_log && self.compiled.order.is_empty() && self.compiled.scope.is_empty()
    }

    /// A first load has nothing to compare with.
    fn needs_fingerprints(&self) -> bool {
        self.policy.is_log || (self.policy.compares_values && (!self.files.is_empty() || self.steps.len() > 1))
    }
}

#[derive(Default)]
pub struct JobResult {
    /// One for each step.
    pub counts: Vec<Counts>,
    /// All the files of the table afterwards.
    pub files: Vec<FileEntry>,
    /// The notes to add to their journal.
    pub hidden_events: Vec<hidden_events::NewNotes<Kept>>,
    /// For each step, the notes of its edits.
    pub edit_notes: Vec<Vec<Kept>>,
    pub events: EventTimes,
    /// For each step, how many erased keys it brought back.
    pub returned_keys: Vec<u64>,
}
