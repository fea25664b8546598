//! What stands in for a data file that an erasure deleted, so that the changes since an earlier commit can still be told.
//!
//! A scrubbed copy has the same rows in the same order, and those of the erased keys hold nothing but their ids.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use xxhash_rust::xxh3::xxh3_128;

use super::{DataFile, FileEntry, STATE_FOLDER};
use crate::model::Result;
use crate::storage::{Object, Scratch, StorePath};

pub(super) const ENDING: &str = ".scrubbed";

/// The first part of a copy's name, by which it is found from the path of its data file.
pub fn stem_for(path: &str) -> String {
    format!("{:032x}", xxh3_128(path.as_bytes()))
}

/// `None` for any other file.
pub fn stem_of(file: &Object) -> Option<&str> {
    Some(file.place.name().strip_suffix(ENDING)?.split_once('-')?.0)
}

/// Where an erasure that makes the commit `version` puts a copy, relative to the table.
pub fn new_path(stem: &str, version: u64) -> String {
    let random = uuid::Uuid::new_v4().as_fields().0;
    format!("{STATE_FOLDER}/{stem}-{version:010}-{random:08x}{ENDING}")
}

/// A table's copies, oldest first.
pub fn list(table: &StorePath) -> Result<Vec<Object>> {
    let (_, mut files) = table.join(STATE_FOLDER).children()?;
    files.retain(|file| stem_of(file).is_some());
    Ok(files)
}

/// The newest copy of each data file.
#[derive(Default)]
pub struct ScrubbedCopies(HashMap<String, Object>);

impl ScrubbedCopies {
    pub fn of(table: &StorePath) -> Result<Self> {
        Ok(Self(list(table)?.into_iter().filter_map(|file| Some((stem_of(&file)?.to_owned(), file))).collect()))
    }

    /// Opens a data file, or its copy if it is gone. An erasure that failed may have left a copy of one that is still there.
    pub fn open(&self, entry: &FileEntry, schema: &SchemaRef, scratch: &Scratch) -> Result<DataFile> {
        match self.0.get(&stem_for(&entry.add.path)) {
            Some(copy) if entry.place().head()?.is_none() => {
                let mut stand_in = FileEntry::stray(&entry.folder, copy);
                stand_in.add.deletion_vector.clone_from(&entry.add.deletion_vector);
                DataFile::open(&stand_in, schema, scratch)
            }
            _ => DataFile::open(entry, schema, scratch),
        }
    }
}
