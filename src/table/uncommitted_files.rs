//! The files that a command writes, from their creation until they are committed or given up.

use std::collections::HashSet;

use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use deltalake::kernel::Add;
use parking_lot::Mutex;

use super::{FileEntry, FileStatistics};
use crate::columnar::FileWriter;
use crate::model::{Error, ErrorKind, Micros, Result};
use crate::storage::{StorePath, SyncHandle};

/// Deletes its files when it is dropped, unless [`Self::hand_over`] has given them to a commit.
pub struct UncommittedFiles {
    folder: StorePath,
    now: Micros,
    created: Mutex<Vec<StorePath>>,
    syncs: Mutex<Vec<SyncHandle>>,
}

pub struct NewFile {
    pub writer: FileWriter,
    name: String,
    schema: SchemaRef,
}

impl UncommittedFiles {
    pub fn new(folder: &StorePath, now: Micros) -> Self {
        Self { folder: folder.clone(), now, created: Mutex::default(), syncs: Mutex::default() }
    }

    pub fn folder(&self) -> &StorePath {
        &self.folder
    }

    pub fn create(&self, schema: Schema) -> Result<NewFile> {
        let name = FileEntry::new_name();
        Ok(NewFile { writer: FileWriter::create(&self.track(&name), &schema)?, name, schema: schema.into() })
    }

    /// Takes charge of the file at `path` in its folder.
    pub fn track(&self, path: &str) -> StorePath {
        let place = self.folder.join(path);
        self.created.lock().push(place.clone());
        place
    }

    /// Takes charge of what another machine has written for an entry. The table already has the `known` paths.
    pub fn adopt(&self, mut add: Add, known: &HashSet<String>) -> FileEntry {
        if !known.contains(&add.path) {
            add.modification_time = self.now / 1000;
        }
        let entry = FileEntry::new(&self.folder, add);
        entry.paths().filter(|path| !known.contains(path)).for_each(|path| _ = self.track(&path));
        entry
    }

    /// Starts to make durable what an unfinished file has so far.
    pub fn sync(&self, file: &mut NewFile) -> Result<()> {
        file.writer.sync().map(|pending| self.syncs.lock().push(pending))
    }

    pub fn finish(&self, file: NewFile) -> Result<FileEntry> {
        let written = file.writer.finish()?;
        self.syncs.lock().push(written.durable);
        let add = Add {
            path: file.name,
            size: written.size as i64,
            modification_time: self.now / 1000,
            stats: Some(FileStatistics::from_footer(&written.footer, &file.schema)?.to_json()),
            ..Add::default()
        };
        Ok(FileEntry::new(&self.folder, add))
    }

    /// Writes a small file whole. `path` must be new.
    pub fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let place = self.track(path);
        match place.put_once(bytes)? {
            true => Ok(()),
            false => Err(Error::storage(format!("{place} does not hold what was written to it"))),
        }
    }

    /// Deletes the data files written so far that are not among `files`: those that no job needed, or a later one replaced.
    pub(super) fn prune(&self, files: &[FileEntry]) {
        let needed: HashSet<_> = files.iter().flat_map(FileEntry::paths).collect();
        let is_state = |place: &StorePath| place.relative_to(&self.folder).starts_with(super::STATE_FOLDER);
        self.created.lock().retain(|place| is_state(place) || needed.contains(place.name()) || place.delete().is_err());
    }

    /// Makes the files durable and calls `commit`. They are deleted after it only if it certainly did not land.
    pub fn hand_over<T>(&self, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        std::mem::take(&mut *self.syncs.lock()).into_iter().try_for_each(|wait| wait())?;
        let created = std::mem::take(&mut *self.created.lock());
        commit().inspect_err(|error| {
            if error.kind == ErrorKind::Conflict {
                *self.created.lock() = created;
            }
        })
    }
}

impl Drop for UncommittedFiles {
    fn drop(&mut self) {
        // A first run's marker must outlast its other files, so the oldest goes last. If the store is down, one failed
        // try is enough: `vacuum` removes what is left.
        _ = self.created.get_mut().iter().rev().try_for_each(StorePath::delete);
    }
}
