//! The Delta table properties that lakesnap honours. A config that sets any other `delta.*` property is refused.

use std::collections::BTreeMap;

use arrow::datatypes::Schema;
use delta_kernel::table_properties::{DataSkippingNumIndexedCols, TableProperties};

use super::clean_up::Retention;
use super::{Contents, FileEntry, change_feed, protocol};
use crate::model::time::DAY;
use crate::model::{Error, Micros, Result, Snapshot, same_name};

pub(super) const DELETION_VECTORS: &str = "delta.enableDeletionVectors";
pub(super) const IN_COMMIT_TIMESTAMPS: &str = "delta.enableInCommitTimestamps";
/// Spark sets it when it drops a feature. The log before this commit may only be deleted all at once.
const PROTECTED_BEFORE: &str = "delta.requireCheckpointProtectionBeforeVersion";
pub(super) const DEFAULT_CHECKPOINT_INTERVAL: u64 = 10;

const DEFAULT_FILE_RETENTION: Micros = 7 * DAY;
const DEFAULT_LOG_RETENTION: Micros = 30 * DAY;

/// These say what becomes of commits, and so belong to none of them.
const UPKEEP: [&str; 8] = [
    IN_COMMIT_TIMESTAMPS,
    "delta.inCommitTimestampEnablementTimestamp",
    "delta.inCommitTimestampEnablementVersion",
    PROTECTED_BEFORE,
    change_feed::PROPERTY,
    "delta.deletedFileRetentionDuration",
    "delta.enableExpiredLogCleanup",
    "delta.logRetentionDuration",
];

/// Each takes any valid value.
const HONOURED: [&str; 7] = [
    change_feed::PROPERTY,
    "delta.checkpointInterval",
    "delta.dataSkippingNumIndexedCols",
    "delta.dataSkippingStatsColumns",
    "delta.deletedFileRetentionDuration",
    "delta.enableExpiredLogCleanup",
    "delta.logRetentionDuration",
];

/// Refuses `table_properties` that lakesnap would store and then ignore.
pub fn check_properties(properties: &BTreeMap<String, String>) -> Result<()> {
    let refusal = |cause: String, fix: &str| Err(Error::config(cause).hint(format_args!("nothing was written; {fix}")));
    for (key, value) in properties {
        let lowercase = key.to_lowercase();
        if !lowercase.starts_with("delta.") && !lowercase.starts_with(super::state::PREFIX) {
            continue;
        }
        if key.eq_ignore_ascii_case(DELETION_VECTORS) {
            return refusal(format!("`table_properties` cannot set `{key}`"), "set `deletion_vectors` instead");
        }
        match HONOURED.iter().find(|name| name.eq_ignore_ascii_case(key)) {
            Some(name) if name != key => {
                return refusal(format!("`{key}` is not a table property"), &format!("spell it `{name}`"));
            }
            Some(name) if !is_valid(name, value) => {
                let fix = "write a count as `100`, and a duration as `interval 30 days`";
                return refusal(format!("`{value}` is not a value of the table property `{key}`"), fix);
            }
            Some(_) => {}
            None if is_off(&lowercase, &value.to_lowercase()) => {}
            None => {
                let cause = format!("lakesnap cannot honour the table property `{key}`");
                return refusal(cause, "take it out of `table_properties`");
            }
        }
    }
    Ok(())
}

fn is_valid(name: &str, value: &str) -> bool {
    // The Delta kernel's arithmetic overflows on a very long duration.
    let is_too_long = name.ends_with("Duration") && value.matches(|letter: char| letter.is_ascii_digit()).count() > 9;
    !is_too_long && TableProperties::from([(name, value)]).unknown_properties.is_empty()
}

/// Whether a property only says that a feature is not used.
fn is_off(key: &str, value: &str) -> bool {
    match key {
        "delta.columnmapping.mode" => value == "none",
        "delta.checkpointpolicy" => value == "classic",
        _ => {
            let switches = ["delta.enable", "delta.appendonly", "delta.autooptimize.", "delta.compatibility."];
            value == "false" && switches.iter().any(|switch| key.starts_with(switch))
        }
    }
}

/// Sets the properties that a snapshot's config asks for. Those that other engines have set stay.
pub(super) fn configure(contents: &mut Contents, snapshot: &Snapshot) -> Result<()> {
    check_properties(&snapshot.table_properties)?;
    contents.properties.extend(snapshot.table_properties.clone());
    if snapshot.deletion_vectors || contents.state.deletion_vectors {
        contents.properties.insert(DELETION_VECTORS.to_owned(), snapshot.deletion_vectors.to_string());
    }
    contents.state.deletion_vectors = snapshot.deletion_vectors;
    Ok(())
}

/// Trino and Daft ignore deletion vectors unless the property is on, and would show the masked rows.
pub(super) fn cover_deletion_vectors(contents: &mut Contents) {
    if contents.files.iter().any(FileEntry::has_deletion_vector) && !contents.allows_deletion_vectors() {
        contents.properties.insert(DELETION_VECTORS.to_owned(), true.to_string());
        // This makes the next snapshot turn it off properly, if its config says so.
        contents.state.deletion_vectors = true;
    }
}

impl Contents {
    pub fn allows_deletion_vectors(&self) -> bool {
        protocol::is_on(&self.properties, DELETION_VECTORS)
    }

    /// What the table's properties say, or else Delta's defaults.
    pub fn retention(&self) -> Retention {
        let properties = TableProperties::from(&self.properties);
        let micros = |duration: std::time::Duration| duration.as_micros().try_into().unwrap_or(Micros::MAX);
        let log = properties.log_retention_duration.map_or(DEFAULT_LOG_RETENTION, micros);
        Retention {
            files: properties.deleted_file_retention_duration.map_or(DEFAULT_FILE_RETENTION, micros),
            log: (properties.enable_expired_log_cleanup != Some(false)).then_some(log),
        }
    }

    /// Whether runs delete what the [retention](Self::retention) no longer covers.
    pub fn cleans_up(&self) -> bool {
        let properties = TableProperties::from(&self.properties);
        self.state.cleans_up
            || properties.deleted_file_retention_duration.or(properties.log_retention_duration).is_some()
    }

    /// For the contents of an earlier commit, which are about to follow the `latest`.
    pub fn keep_upkeep_properties_of(&mut self, latest: &Self) {
        self.properties.retain(|key, _| !UPKEEP.contains(&key.as_str()));
        self.properties
            .extend(UPKEEP.iter().filter_map(|key| Some(((*key).to_owned(), latest.properties.get(*key)?.clone()))));
    }

    pub(super) fn protected_before(&self) -> u64 {
        self.properties.get(PROTECTED_BEFORE).and_then(|version| version.parse().ok()).unwrap_or(0)
    }

    pub(super) fn checkpoint_interval(&self) -> u64 {
        TableProperties::from(&self.properties).checkpoint_interval.map_or(DEFAULT_CHECKPOINT_INTERVAL, Into::into)
    }

    /// The columns that may have statistics in the log, or `None` for all. Runs need those of the two times.
    pub(super) fn indexed_columns(&self) -> Option<Schema> {
        let properties = TableProperties::from(&self.properties);
        let fields = self.schema.fields();
        let mut names = match (properties.data_skipping_stats_columns, properties.data_skipping_num_indexed_cols) {
            (Some(columns), _) => columns.iter().filter_map(|column| column.first().cloned()).collect(),
            (None, Some(DataSkippingNumIndexedCols::NumColumns(count))) => {
                fields.iter().take(count as usize).map(|field| field.name().clone()).collect::<Vec<_>>()
            }
            (None, _) => return None,
        };
        let meta = &self.state.rules.meta;
        names.extend([meta.valid_from.clone(), meta.valid_to.clone()]);
        let indexed = fields.iter().filter(|field| names.iter().any(|name| same_name(name, field.name())));
        Some(Schema::new(indexed.cloned().collect::<Vec<_>>()))
    }
}
