//! A snapshot's Delta table: its state, its files and its commits.
//!
//! A [`Table`] is one version. Its [`Contents`] are a plain value: a command derives new contents from them in a
//! [`Transaction`], in as many steps as it likes, and the commit records the difference in one conditional write.

mod change_feed;
mod clean_up;
mod commit;
mod data_file;
mod deletion_vector;
mod delta_log;
mod erasures;
mod file_entry;
mod folder;
mod journal;
mod ledger;
mod log_checksums;
mod log_scrub;
mod log_segment;
mod millisecond_rewrites;
mod properties;
mod protocol;
mod provenance;
mod purge;
mod row_set;
mod schema;
mod stand_ins;
mod state;
mod statistics;
mod transaction;
mod uncommitted_files;

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{Schema, SchemaRef};

pub use change_feed::{CHANGE_FOLDER, CHANGE_TYPE, COMMIT_VERSION, ChangeFile, ChangeWriter, check_change_columns};
pub use clean_up::CleanUp;
pub use data_file::{DataFile, open_each};
pub use deletion_vector::write_deletion_vector;
pub use delta_log::{LOG_FOLDER, latest_in_log, latest_version, peek, references_since, removed_up_to, versions};
pub use erasures::{Erasure, ErasureFile, ErasureKind, KeyHashes};
pub use file_entry::FileEntry;
pub use folder::JOB_ENDING;
pub use folder::{STATE_FOLDER, is_deletion_vector, is_journal, is_parquet, stored_files};
pub use journal::{JOURNAL_BLOCK_BYTES, Journal};
pub use ledger::{Applied, Counts, InputVersion};
pub use millisecond_rewrites::has_cut_times;
pub use properties::check_properties;
pub use provenance::{Provenance, Shape};
pub use purge::{ChangeRows, Purge};
pub use schema::{Layout, SourceTypes, deleted_flag, delta_field, is_tombstone};
pub use stand_ins::{Destination, MovedSpan, StandIns};
pub use state::{Delivery, SourceDelivery, State};
pub use statistics::FileStatistics;
pub use transaction::{Operation, Transaction};
pub use uncommitted_files::{NewFile, UncommittedFiles};

use crate::model::{Error, Result};
use crate::storage::StorePath;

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

    /// A table with no history, and what a table keeps when its history is made anew.
    pub fn emptied(&self) -> Self {
        let State { dead_bytes, vacuumed_before, deletion_vectors, cleans_up, .. } = self.state;
        let mut state = State { dead_bytes, vacuumed_before, deletion_vectors, cleans_up, ..State::default() };
        state.keep_erasures_of(&self.state);
        Self { state, properties: self.properties.clone(), ..Self::empty() }
    }

    /// Its files that the `other` lacks, or has with another deletion vector.
    pub fn files_not_in(&self, other: &Self) -> Vec<&FileEntry> {
        commit::only_in(&self.files, &other.files)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let files = |contents: &Self| contents.files.iter().flat_map(FileEntry::paths).collect::<BTreeSet<_>>();
        self.state == other.state
            && self.schema == other.schema
            && self.properties == other.properties
            && files(self) == files(other)
    }

    pub fn layout(&self) -> Result<Layout> {
        Layout::of(&self.schema, &self.state.rules)
    }
}

/// One committed version of a table.
#[derive(Clone, Debug)]
pub struct Table {
    pub place: StorePath,
    pub version: u64,
    pub contents: Contents,
    protocol: protocol::Protocol,
    metadata: delta_log::Metadata,
    /// This process made it, and so has already tried the store.
    is_own_commit: bool,
}

impl Table {
    /// The latest version, or `None` if the store says that there is no table here.
    pub fn open(place: &StorePath) -> Result<Option<Self>> {
        latest_version(place)?.map(|version| Self::open_at(place, version)).transpose()
    }

    /// The latest version of a table that has to exist.
    pub fn require(place: &StorePath) -> Result<Self> {
        Self::open(place)?.ok_or_else(|| Self::missing(place))
    }

    pub fn missing(place: &StorePath) -> Error {
        let none = || Error::refused(format!("there is no table at {place}")).hint("`lakesnap snapshot` creates it");
        // It may only have lost its log.
        latest_version(place).err().unwrap_or_else(none)
    }

    pub fn open_at(place: &StorePath, version: u64) -> Result<Self> {
        match Self::open_unchecked(place, version)? {
            (table, None) => Ok(table),
            (_, Some(damage)) => Err(damage),
        }
    }

    /// Opens a version whose list of files may fail its checksum, and gives that failure beside it.
    pub fn open_unchecked(place: &StorePath, version: u64) -> Result<(Self, Option<Error>)> {
        delta_log::load(place, version)
    }
}
