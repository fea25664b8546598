//! A snapshot's Delta table: its state, its files and its commits.
//!
//! A [`Table`] is one version. Its [`Contents`] are a plain value: a command derives new contents from them, in as
//! many steps as it likes, and [`commit`] records the difference in one conditional write.

mod commit;
mod data_file;
mod features;
mod file_entry;
mod journal;
mod ledger;
mod log;
mod mask;
mod schema;
mod state;
mod statistics;

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{Schema, SchemaRef};

pub use commit::commit;
pub use data_file::DataFile;
pub use features::check_properties;
pub use file_entry::FileEntry;
pub use journal::Journal;
pub use ledger::{Applied, Counts};
pub use log::{LOG_FOLDER, latest_version, peek, references_since, versions};
pub use mask::write_mask;
pub use schema::{Layout, SourceTypes};
pub use state::{JOB_ENDING, STATE_FOLDER, State};
pub use statistics::FileStatistics;

use crate::model::{Error, Result, Snapshot};
use crate::storage::{Place, with_reconnects};

/// Everything that a version of a table holds.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The data columns, then the meta columns.
    pub schema: SchemaRef,
    pub state: State,
    pub files: Vec<FileEntry>,
    /// The table properties other than lakesnap's own.
    pub properties: BTreeMap<String, String>,
}

impl Contents {
    pub fn empty() -> Self {
        Self { schema: Schema::empty().into(), state: State::default(), files: Vec::new(), properties: BTreeMap::new() }
    }

    /// Sets the properties that a snapshot's config asks for. Those that other engines have set stay.
    pub fn set_properties(&mut self, snapshot: &Snapshot) {
        let key = features::DELETION_VECTORS_PROPERTY;
        if snapshot.deletion_vectors || self.properties.contains_key(key) {
            self.properties.insert(key.to_owned(), snapshot.deletion_vectors.to_string());
        }
        self.properties.extend(snapshot.table_properties.clone());
    }

    pub fn is_same_as(&self, other: &Self) -> Result<bool> {
        let files = |contents: &Self| contents.files.iter().flat_map(FileEntry::paths).collect::<BTreeSet<_>>();
        let is_same_state = self.state.to_properties()? == other.state.to_properties()?;
        Ok(is_same_state
            && self.schema == other.schema
            && self.properties == other.properties
            && files(self) == files(other))
    }

    pub fn layout(&self) -> Result<Layout> {
        Layout::of(&self.schema, &self.state.rules)
    }
}

/// One committed version of a table.
#[derive(Clone, Debug)]
pub struct Table {
    pub place: Place,
    pub version: u64,
    pub contents: Contents,
    protocol: features::Protocol,
    metadata: log::Metadata,
    /// This process made it, and so has already tried the store.
    is_own_commit: bool,
}

impl Table {
    /// The latest version, or `None` if the store says that there is no table here.
    pub fn open(place: &Place) -> Result<Option<Self>> {
        latest_version(place)?.map(|version| Self::open_at(place, version)).transpose()
    }

    /// The latest version of a table that has to exist.
    pub fn require(place: &Place) -> Result<Self> {
        Self::open(place)?.ok_or_else(|| {
            Error::refused(format!("there is no table at {place}")).hint("`lakesnap snapshot` creates it")
        })
    }

    pub fn open_at(place: &Place, version: u64) -> Result<Self> {
        with_reconnects(|| log::load(place, version))
    }

    /// Refuses a table whose Delta features a commit of ours would break.
    pub fn check_writable(&self) -> Result<()> {
        features::check_writable(&self.protocol, &self.metadata).map_err(|error| error.within(&self.place))
    }
}
