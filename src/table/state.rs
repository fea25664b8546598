//! What a table says about itself, in `lakesnap.*` table properties that change in the same commit as its data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::log_checksums::{self, Checksums};
use super::{Applied, Journal, SourceTypes};
use crate::model::{Error, Micros, Result, Rules, StoredMasks, secrets};
use crate::storage::StorePath;

pub(super) const PREFIX: &str = "lakesnap.";
const FORMAT_KEY: &str = "lakesnap.format";
/// What commits write. A table of an earlier format is read as it is, and upgraded by its next commit.
const FORMAT: u32 = 2;

/// Each field is one property, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub rules: Rules,
    /// The zone in which the source's zoneless times were read.
    pub timezone: Option<chrono_tz::Tz>,
    /// A hash of the config and SQL that the last extract was applied with.
    pub definition: String,
    /// The time of the last extract, or the latest time of an imported history.
    pub as_of: Option<Micros>,
    /// A hash of the last extract's paths, sizes and ETags.
    #[serde(rename = "identity")]
    pub etag_hash: String,
    /// A hash of its files' names, sizes and modification times.
    #[serde(rename = "outline")]
    pub listing_hash: String,
    /// The strategy, `updated_at` or the zone has changed since the first extract.
    pub has_mixed_times: bool,
    /// Some first versions start before their `updated_at`, which then does not show that it lay in the future.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_early_starts: bool,
    /// Another engine has rewritten data files with times cut to milliseconds.
    pub has_cut_times: bool,
    /// The config turned deletion vectors on, and so may turn them off.
    pub deletion_vectors: bool,
    /// Unknown in a table of format 1, and after a rollback by time.
    pub delivery: Option<Delivery>,
    /// The table's columns that the last extract lacked.
    pub absent_columns: Vec<String>,
    /// Pairs of a column that has gone and a newer one, whose values have yet to show whether it is a rename.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub possible_renames: Vec<(String, String)>,
    #[serde(skip_serializing_if = "SourceTypes::is_empty")]
    pub source_types: SourceTypes,
    /// `backfill --from` passed over the extracts before this time, so they are not late.
    pub skipped_before: Option<Micros>,
    /// No edit of an import or of format 1 is later. Each edit since then has a note, or a time that shows its extract.
    pub noted_after: Option<Micros>,
    /// A rollback has undone a change log's events from this time on, so the next run reads them again.
    pub events_from: Option<Micros>,
    /// The earliest of the late events that `on_late_data: replay` has yet to put in their place.
    pub late_events_from: Option<Micros>,
    /// The time of the last row of a change log's latest full load.
    pub loaded_until: Option<Micros>,
    /// A reload has overwritten the files of a full load that ended no later than this.
    pub reloaded_after: Option<Micros>,
    /// Each run deletes expired files, even if no table property asks for it. The owner of a format 1 table may rely on them.
    pub cleans_up: bool,
    /// A vacuum or a clean-up has given up the commits before this one.
    pub vacuumed_before: Option<u64>,
    /// The latest time of the history that `import` took over.
    pub imported_to: Option<Micros>,
    /// The commit of the latest erasure that found something. No commit before it is restored.
    pub erased_in: Option<u64>,
    /// Salts the hashes of erased keys.
    pub erasure_salt: Option<uuid::Uuid>,
    #[serde(skip_serializing_if = "StoredMasks::is_empty")]
    pub masks: StoredMasks,
    /// A fingerprint of the key of `mask: hmac`.
    pub mask_key: Option<String>,
    /// `keep_history` has removed the versions that ended up to this time.
    pub horizon: Option<Micros>,
    /// The latest end among those.
    pub expired_to: Option<Micros>,
    /// `repair` gave up entries of the ledger, or other records that a rebuild relies on, up to this time.
    pub repaired_to: Option<Micros>,
    /// When the newest applied file was written.
    pub written: Option<Micros>,
    /// `repair` gave up the record of applied files. Those written up to this time count as applied.
    pub applied_files_lost_to: Option<Micros>,
    /// The bytes of data files that commits have removed since the last vacuum.
    pub dead_bytes: u64,
    /// One line for each applied extract.
    pub ledger: Journal,
    /// The files of a change log that have been applied.
    pub applied_files: Journal,
    /// When each of them was applied, and the time of its latest event, in that order.
    pub applied_file_times: Journal,
    /// Events of a change log whose time no version shows.
    pub hidden_events: Journal,
    /// And those whose sequence no version shows.
    pub hidden_sequences: Journal,
    /// Format 1's unsalted hashes of erased keys, until a run or an erasure moves them to `erasures`.
    pub erased_keys: Journal,
    /// One line for each erasure.
    pub erasures: Journal,
    /// The edits whose times do not show their extract, in the order of the ledger.
    pub edit_notes: Journal,
    /// Properties that a later release has added, which are passed on as they are.
    #[serde(flatten)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
}

/// How the last applied extract arrived. A half-uploaded one is recognised by how it differs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Delivery {
    /// One for each source that the snapshot reads.
    pub sources: Vec<SourceDelivery>,
    pub keys: u64,
    /// How many keys each of the last few extracts lacked, oldest first.
    pub lacked: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceDelivery {
    pub files: usize,
    /// Every file was 0 bytes long.
    pub is_empty: bool,
    pub has_success_file: bool,
    /// The files' names stated a total, as `-of-00010` does, that was not there.
    pub lacks_stated_parts: bool,
    /// How many text files did not end with a line end.
    pub unterminated_files: usize,
}

impl State {
    /// The applied extracts, oldest first.
    pub fn applied(&self, table: &StorePath) -> Result<Vec<Applied>> {
        let lines = self.ledger.read(table)?;
        let entries = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
        entries.map_err(|error| Error::refused(format!("the ledger of {table} cannot be read: {error}")))
    }

    pub fn record(&mut self, applied: &Applied) -> Result<()> {
        // A location may be made of a secret.
        let mut applied = applied.clone();
        for label in applied.inputs.iter_mut().map(|input| &mut input.label).chain([&mut applied.extract]) {
            *label = secrets::scrub(label).into_owned();
        }
        self.ledger.append(&serde_json::to_vec(&applied).map_err(Error::internal)?);
        self.ledger.append(b"\n");
        Ok(())
    }

    pub fn replace_ledger(&mut self, entries: &[Applied]) -> Result<()> {
        self.ledger = Journal::default();
        entries.iter().try_for_each(|applied| self.record(applied))
    }

    pub fn journals(&mut self) -> [&mut Journal; 8] {
        [
            &mut self.ledger,
            &mut self.applied_files,
            &mut self.applied_file_times,
            &mut self.hidden_events,
            &mut self.hidden_sequences,
            &mut self.erased_keys,
            &mut self.erasures,
            &mut self.edit_notes,
        ]
    }

    /// The files that the journals are in, relative to the table.
    pub fn journal_files(&self) -> Vec<String> {
        self.clone().journals().into_iter().flat_map(|journal| journal.files()).collect()
    }

    pub(super) fn to_properties(&self) -> Result<BTreeMap<String, String>> {
        let fields = serde_json::to_value(self).map_err(Error::internal)?;
        let fields = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let properties = fields.map(|(name, value)| (format!("{PREFIX}{name}"), value.to_string()));
        Ok(properties.chain([(FORMAT_KEY.to_owned(), FORMAT.to_string())]).collect())
    }

    /// Parts a table's properties into the state and the rest.
    pub(super) fn from_properties(all: &BTreeMap<String, String>) -> Result<(Self, BTreeMap<String, String>)> {
        let Some(format) = all.get(FORMAT_KEY) else {
            return Err(Error::refused("this Delta table was not made by lakesnap")
                .hint("nothing was written; choose another location, or take its history over into one with `lakesnap import`"));
        };
        let Some(format) = format.parse().ok().filter(|format| (1..=FORMAT).contains(format)) else {
            let cause = format!("the table has `{FORMAT_KEY}` {format}, and this release reads 1 to {FORMAT}");
            return Err(Error::refused(cause).hint("upgrade lakesnap"));
        };
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::refused(format!("the table's `{PREFIX}*` properties are damaged: {cause}")).hint(
                "nothing was written; restore `_delta_log` from a backup, or undo the change that was made to them",
            )
        };
        if format > 1 && Checksums::stored_in(all).is_none_or(|stored| stored.state != log_checksums::of_state(all)) {
            return Err(damaged(&"they fail their checksum"));
        }
        let mut fields = serde_json::Map::new();
        let mut others = BTreeMap::new();
        for (key, value) in all.iter().filter(|(key, _)| ![FORMAT_KEY, log_checksums::PROPERTY].contains(&key.as_str()))
        {
            match key.strip_prefix(PREFIX) {
                Some(name) => _ = fields.insert(name.to_owned(), serde_json::from_str(value).map_err(|e| damaged(&e))?),
                None => _ = others.insert(key.clone(), value.clone()),
            }
        }
        let mut state: Self = serde_json::from_value(fields.into()).map_err(|error| damaged(&error))?;
        if format == 1 {
            state.journals().into_iter().for_each(Journal::mark_as_format_1);
            // Format 1 set the property in every commit, so it is the config's.
            state.deletion_vectors = super::protocol::is_on(all, super::properties::DELETION_VECTORS);
        }
        Ok((state, others))
    }
}
