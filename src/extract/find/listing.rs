//! An extract that has been found but not read.

use std::collections::BTreeSet;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::extract::formats::{Footers, dms};
use crate::model::time::SECOND;
use crate::model::{Error, Micros, Result};
use crate::storage::{Object, StorePath};

/// An extract's files, each pinned to the version that was listed.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Its path or URL, for messages.
    pub label: String,
    /// Its time, if it is one of a series.
    pub as_of: Option<Micros>,
    /// In log order. Of a Delta table, only its latest commit.
    pub files: Vec<Object>,
    pub completeness: Completeness,
    /// Its folder holds the `_SUCCESS` that Spark and Hadoop write last.
    pub has_success_file: bool,
    /// It fits its manifest, or has a `ready_marker` that was written after all its files.
    pub is_vouched_for: bool,
    /// Says so if the files' names state a total that is not there.
    pub missing_parts: Option<String>,
    /// The part of the location before any pattern.
    pub(super) root: StorePath,
    pub(super) folder: StorePath,
    /// The keys of `key=value` folders that date the extract.
    pub(super) not_columns: BTreeSet<String>,
    pub(in crate::extract) delta: Option<DeltaLog>,
    /// Its files are those of AWS DMS.
    pub(super) is_dms: bool,
    /// It is waiting for no other reason than that some files, which are left out, are still being written.
    pub(super) awaits_only_files: bool,
    pub(in crate::extract) footers: Footers,
}

/// The commits that a Delta table's log has.
#[derive(Clone, Debug)]
pub(in crate::extract) struct DeltaLog {
    /// Oldest first.
    pub commits: Arc<[Object]>,
    /// The table is read as a change log, whose files are its commits.
    pub is_log: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Completeness {
    Complete,
    /// Its writer has not yet said that it is done.
    Waiting(Error),
    Incomplete(Error),
}

impl Listed {
    /// Equal for two listings only if their files have the same paths, sizes and ETags.
    pub fn etag_hash(&self) -> String {
        self.hash(|file| format!("{}\0{}\0{}\0", file.place, file.size(), file.version.etag))
    }

    /// Like [`Self::etag_hash`], but the same for a copy that kept its modification times.
    pub fn listing_hash(&self) -> String {
        self.hash(|file| format!("{}\0{}\0{}\0", self.name_of(file), file.size(), file.version.modified / SECOND))
    }

    /// The same for a copy, wherever and whenever it was made.
    pub fn names_hash(&self) -> String {
        self.hash(|file| format!("{}\0{}\0", self.name_of(file), file.size()))
    }

    /// The same for files that were written again with the same bytes. An object store's ETags stand for those.
    pub fn content_hash(&self) -> Result<String> {
        let mut hash = Xxh3::new();
        for file in &self.files {
            match file.place.is_local() {
                true => file.for_each_block(|block| hash.update(block))?,
                false => hash.update(file.version.etag.as_bytes()),
            }
        }
        Ok(format!("{:032x}", hash.digest128()))
    }

    fn hash(&self, describe: impl Fn(&Object) -> String) -> String {
        let mut hash = Xxh3::new();
        self.files.iter().for_each(|file| hash.update(describe(file).as_bytes()));
        format!("{:032x}", hash.digest128())
    }

    pub fn modified(&self) -> Option<Micros> {
        self.files.iter().map(|file| file.version.modified).max()
    }

    pub fn retain_files(&self, keep: impl Fn(&Object) -> bool) -> Self {
        let files: Vec<_> = self.files.iter().filter(|file| keep(file)).cloned().collect();
        Self {
            footers: self.footers.clone(),
            label: self.label.clone(),
            completeness: self.completeness.clone(),
            missing_parts: self.missing_parts.clone(),
            root: self.root.clone(),
            folder: self.folder.clone(),
            not_columns: self.not_columns.clone(),
            delta: self.delta.clone(),
            files,
            ..*self
        }
    }

    /// The same files as a change log, in the order in which they were written.
    pub fn into_log(mut self) -> Self {
        // A log is never whole, so it need not wait for the files that are on their way.
        if self.awaits_only_files && !self.files.is_empty() {
            self.completeness = Completeness::Complete;
        }
        if let Some(delta) = &mut self.delta {
            delta.is_log = true;
            self.files = delta.commits.to_vec();
            return self;
        }
        let mut files = std::mem::take(&mut self.files);
        // Writers number their parts without leading zeros.
        files.sort_by(|a, b| {
            let by_name = || alphanumeric_sort::compare_str(self.name_of(a), self.name_of(b));
            self.is_load(b).cmp(&self.is_load(a)).then_with(by_name)
        });
        Self { files, ..self }
    }

    /// Whether a file is one of a full load that a change log starts from.
    pub fn is_load(&self, file: &Object) -> bool {
        self.is_dms && dms::is_load(file)
    }

    pub fn load_files(&self) -> impl Iterator<Item = &Object> {
        self.files.iter().filter(|file| self.is_load(file))
    }

    /// The extracts of a series as one log, which ends at the time of the last.
    pub fn join(series: Vec<Self>) -> Result<Option<Self>> {
        series.iter().try_for_each(Self::require_complete)?;
        Ok(series.into_iter().reduce(|mut log, next| {
            // Climbs to the folder that holds both.
            while !log.folder.name().is_empty() && !next.folder.is_within(&log.folder) {
                log.folder = log.folder.parent();
            }
            log.files.extend(next.files);
            log.not_columns.extend(next.not_columns);
            Self { label: log.folder.to_string(), as_of: next.as_of, ..log }
        }))
    }

    pub fn require_complete(&self) -> Result<()> {
        match &self.completeness {
            Completeness::Complete => Ok(()),
            Completeness::Waiting(error) | Completeness::Incomplete(error) => Err(error.clone()),
        }
    }

    /// A file's path within the extract.
    pub fn name_of<'a>(&self, file: &'a Object) -> &'a str {
        file.place.relative_to(&self.folder)
    }

    /// The names of the folders between the fixed part of the source's location and a file.
    pub fn folders_of<'a>(&self, file: &'a Object) -> impl Iterator<Item = &'a str> {
        let path = file.place.is_within(&self.root).then(|| file.place.relative_to(&self.root));
        path.and_then(|path| path.rsplit_once('/')).into_iter().flat_map(|(folders, _)| folders.split('/'))
    }

    /// Gives the whole path of the file that an error starts with, or else names the extract.
    pub fn placed(&self, error: Error) -> Error {
        match self.files.iter().find_map(|file| Some((file, error.message.strip_prefix(self.name_of(file))?))) {
            Some((file, rest)) => Error { message: format!("{}{rest}", file.place), ..error },
            None if error.message.contains(&self.folder.to_string()) => error,
            None => error.within(&self.label),
        }
    }

    pub fn folder(&self) -> &StorePath {
        &self.folder
    }

    pub fn is_delta(&self) -> bool {
        self.delta.is_some()
    }

    /// The names and values of the Hive folders between the extract's own and a file.
    pub fn partition_of(&self, file: &Object) -> Vec<(String, Option<String>)> {
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let folders = self.name_of(file).rsplit_once('/').map_or("", |(folders, _)| folders);
        let pairs = folders.split('/').filter_map(|folder| folder.split_once('='));
        pairs
            .filter(|(key, _)| !key.is_empty() && !self.not_columns.contains(*key))
            .map(|(key, value)| {
                (decode(key), (!["", "__HIVE_DEFAULT_PARTITION__"].contains(&value)).then(|| decode(value)))
            })
            .collect()
    }
}
