//! What a table says about itself, in `lakesnap.*` table properties that change in the same commit as its data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Applied, Journal, SourceTypes};
use crate::model::{Error, Micros, Result, Rules};
use crate::storage::Place;

/// Holds the journals. Delta readers and their vacuums pass over folders that start with `_`.
pub const STATE_FOLDER: &str = "_lakesnap";

/// Ends the name of a file there that describes a job to the executors of a cluster, for as long as it runs.
pub const JOB_ENDING: &str = ".job";

const PREFIX: &str = "lakesnap.";
const FORMAT_KEY: &str = "lakesnap.format";
const FORMAT: u32 = 1;

/// Each field is one property, as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    pub identity: String,
    /// A hash of its files' names, sizes and modification times.
    pub outline: String,
    /// The strategy, `updated_at` or the zone has changed since the first extract.
    pub has_mixed_times: bool,
    /// The table's columns that the last extract lacked.
    pub absent_columns: Vec<String>,
    #[serde(skip_serializing_if = "SourceTypes::is_empty")]
    pub source_types: SourceTypes,
    /// `backfill --from` passed over the extracts before this time, so they are not late.
    pub skipped_before: Option<Micros>,
    /// A vacuum has given up the versions before this one.
    pub vacuumed_before: Option<u64>,
    /// The latest time of the history that `import` took over.
    pub imported_to: Option<Micros>,
    /// The version that the latest `erase` made. No rollback goes behind it.
    pub erased_in: Option<u64>,
    /// The bytes of data files that commits have removed since the last vacuum.
    pub dead_bytes: u64,
    /// One line for each applied extract.
    pub ledger: Journal,
    /// The files of a change log that have been applied.
    pub applied_files: Journal,
    /// Events of a change log whose time no version shows.
    pub hidden_events: Journal,
    pub erased_keys: Journal,
}

impl State {
    /// The applied extracts, oldest first.
    pub fn applied(&self, table: &Place) -> Result<Vec<Applied>> {
        let lines = self.ledger.read(table)?;
        let entries = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
        entries.map_err(|error| Error::refused(format!("the ledger of {table} cannot be read: {error}")))
    }

    pub fn record(&mut self, applied: &Applied) -> Result<()> {
        self.ledger.append(&serde_json::to_vec(applied).map_err(Error::internal)?);
        self.ledger.append(b"\n");
        Ok(())
    }

    pub(super) fn journals(&mut self) -> [&mut Journal; 4] {
        [&mut self.ledger, &mut self.applied_files, &mut self.hidden_events, &mut self.erased_keys]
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
        if format.parse() != Ok(FORMAT) {
            return Err(Error::refused(format!(
                "the table has `{FORMAT_KEY}` {format}, and this release reads {FORMAT}"
            ))
            .hint("upgrade lakesnap"));
        }
        let damaged = |error| Error::refused(format!("the table's `{PREFIX}*` properties are damaged: {error}"));
        let (mut fields, mut others) = (serde_json::Map::new(), BTreeMap::new());
        for (key, value) in all {
            match key.strip_prefix(PREFIX) {
                Some(name) => _ = fields.insert(name.to_owned(), serde_json::from_str(value).map_err(damaged)?),
                None => _ = others.insert(key.clone(), value.clone()),
            }
        }
        Ok((serde_json::from_value(fields.into()).map_err(damaged)?, others))
    }
}
