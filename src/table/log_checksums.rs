//! Checksums of what the Delta log says, so that a damaged commit or checkpoint is not believed.
//!
//! Each commit stores them in a table property. They cover the version as a reader sees it, however it got there.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::delta_log::Metadata;
use super::{Contents, FileEntry};

pub(super) const PROPERTY: &str = "lakesnap.checksums";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksums {
    /// Another engine's commit may change the files and their statistics, so those checksums hold for this version only.
    pub version: u64,
    /// Of the table's id, which a clone does not share.
    pub table: u64,
    pub state: u64,
    /// Of the columns' names and the list of files.
    pub files: u64,
    pub statistics: u64,
}

impl Checksums {
    pub fn of(version: u64, contents: &Contents, metadata: &Metadata) -> Self {
        let files = contents.files.iter().sorted_by_key(|file| &file.add.path).collect_vec();
        let columns = contents.schema.fields().iter().map(|field| field.name()).collect_vec();
        let entries = files.iter().map(|file| (file.id(), file.size())).collect_vec();
        Self {
            version,
            table: checksum(&metadata.rest.get("id")),
            state: of_state(&metadata.configuration),
            files: checksum(&(columns, entries)),
            statistics: checksum(&files.into_iter().map(FileEntry::statistics).collect_vec()),
        }
    }

    pub fn stored_in(properties: &BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(properties.get(PROPERTY)?).ok()
    }
}

pub(super) fn of_state(properties: &BTreeMap<String, String>) -> u64 {
    checksum(
        &properties.iter().filter(|(key, _)| key.starts_with(super::state::PREFIX) && *key != PROPERTY).collect_vec(),
    )
}

fn checksum(value: &impl Serialize) -> u64 {
    xxh3_64(&serde_json::to_vec(value).unwrap_or_default())
}
