//! The record of one applied extract.

use serde::{Deserialize, Serialize};

use super::Provenance;
use crate::model::Micros;
use crate::scd::CLOCK_TOLERANCE;

/// What one extract did. In a change log the first four count events; elsewhere, keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Keys that were not live before.
    pub new: u64,
    /// Live keys that got a new version.
    pub changed: u64,
    /// Live keys that were deleted.
    pub deleted: u64,
    /// Rows that changed nothing.
    pub unchanged: u64,
    /// Those of the unchanged rows that were older than the stored version.
    pub stale: u64,
    /// Those of the unchanged rows whose `overwrite_cols` were updated.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub overwritten: u64,
    /// The keys that were live afterwards.
    pub live: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.new += other.new;
        self.changed += other.changed;
        self.deleted += other.deleted;
        self.unchanged += other.unchanged;
        self.stale += other.stale;
        self.overwritten += other.overwritten;
        self.live += other.live;
    }
}

/// One thing that was read, as it was then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputVersion {
    /// Its path or URL.
    pub label: String,
    /// A hash of its files' paths, sizes and ETags.
    #[serde(rename = "identity")]
    pub etag_hash: String,
}

/// One extract that a table has taken in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    /// The moment that the extract describes, in microseconds since 1970.
    pub as_of: Micros,
    /// Where it was read.
    pub extract: String,
    /// A hash of its files' names, sizes and modification times.
    #[serde(rename = "outline")]
    pub listing_hash: String,
    /// How many files it had.
    #[serde(default)]
    pub files: usize,
    /// When the newest of them was written, in microseconds since 1970.
    #[serde(default)]
    pub written: Micros,
    /// Whether they were files of a change log.
    #[serde(default)]
    pub is_log: bool,
    /// A hash of the config and SQL that it was applied with. Format 1 did not record it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub definition: String,
    /// The extract of each source, and each snapshot's table, that was read for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<InputVersion>,
    /// The commit that applied it.
    pub version: u64,
    /// The clock when it was applied, in microseconds since 1970.
    pub applied_at: Micros,
    /// What it did.
    pub counts: Counts,
    /// Columns that it added, dropped or widened, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schema_changes: Vec<String>,
    /// Its columns, where they are not those of the extract before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// What it takes to undo it.
    #[doc(hidden)]
    #[serde(default)]
    pub provenance: Provenance,
}

impl Applied {
    /// Whether it stands for the history that `import` took over.
    pub fn is_import(&self) -> bool {
        self.listing_hash.is_empty()
    }

    /// No event that it took from a change log is later. Format 1 did not record that, but believed none far past the clock.
    pub(crate) fn latest_event(&self) -> Micros {
        let unrecorded = self.definition.is_empty().then(|| self.as_of.max(self.applied_at) + CLOCK_TOLERANCE);
        self.provenance.latest_event.or(unrecorded).unwrap_or(Micros::MIN)
    }
}
