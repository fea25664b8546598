//! The files that a command writes, from their creation until they are committed or given up.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use deltalake::kernel::Add;
use parking_lot::Mutex;

use super::{FileEntry, FileStatistics};
use crate::columnar::FileWriter;
use crate::model::{Error, ErrorKind, Micros, Result};
use crate::parallel::for_each_request;
use crate::storage::{Budget, StorePath, SyncHandle};

/// Deletes its files when it is dropped, unless [`Self::hand_over`] has given them to a commit.
pub struct UncommittedFiles {
    folder: StorePath,
    now: Micros,
    created: Mutex<Vec<StorePath>>,
    pending: Mutex<Vec<PendingWrite>>,
}

/// A write that goes on in the background, and that many may wait for.
#[derive(Clone, Debug)]
pub(super) struct PendingWrite(Arc<LazyLock<Result<()>, SyncHandle>>);

impl PendingWrite {
    pub fn wait(&self) -> Result<()> {
        LazyLock::force(&self.0).clone()
    }
}

pub struct NewFile {
    pub writer: FileWriter,
    pub name: String,
    schema: SchemaRef,
}

impl UncommittedFiles {
    pub fn new(folder: &StorePath, now: Micros) -> Self {
        Self { folder: folder.clone(), now, created: Mutex::default(), pending: Mutex::default() }
    }

    pub fn folder(&self) -> &StorePath {
        &self.folder
    }

    /// Starts a data file. Its `tail_columns` are those that a later run can change cheaply.
    pub fn create(&self, schema: Schema, tail_columns: &[usize], budget: &Budget) -> Result<NewFile> {
        self.create_at(FileEntry::new_name(), schema, tail_columns, budget)
    }

    /// Like [`Self::create`], under a new `name` of the caller's choice.
    pub fn create_at(&self, name: String, schema: Schema, tail_columns: &[usize], budget: &Budget) -> Result<NewFile> {
        let writer = FileWriter::create(&self.track(&name), &schema, tail_columns, budget)?;
        Ok(NewFile { writer, name, schema: schema.into() })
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
        file.writer.sync().map(|handle| _ = self.add_pending(handle))
    }

    fn add_pending(&self, handle: SyncHandle) -> PendingWrite {
        let pending = PendingWrite(Arc::new(LazyLock::new(handle)));
        self.pending.lock().push(pending.clone());
        pending
    }

    pub fn finish(&self, file: NewFile) -> Result<FileEntry> {
        let written = file.writer.finish()?;
        let pending = self.add_pending(written.durable);
        let add = Add {
            path: file.name,
            size: written.size as i64,
            modification_time: self.now / 1000,
            stats: Some(FileStatistics::from_footer(&written.footer, &file.schema)?.to_json()),
            ..Add::default()
        };
        let mut entry = FileEntry::new(&self.folder, add);
        entry.upload = (!self.folder.is_local()).then_some(pending);
        Ok(entry)
    }

    /// Waits until the finished files are in their object store, if they go to one.
    pub fn wait_for_uploads(&self) -> Result<()> {
        if self.folder.is_local() { Ok(()) } else { self.wait_until_durable() }
    }

    /// Waits for every write even if one fails, so that no file appears after it was deleted.
    fn wait_until_durable(&self) -> Result<()> {
        let pending = self.pending.lock().clone();
        let outcomes: Vec<_> = pending.iter().map(PendingWrite::wait).collect();
        outcomes.into_iter().collect()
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
        let is_needless = |place: &mut StorePath| !is_state(place) && !needed.contains(place.name());
        let needless: Vec<_> = self.created.lock().extract_if(.., is_needless).collect();
        if needless.is_empty() {
            return;
        }
        // The commit reports an upload that failed.
        _ = self.wait_for_uploads();
        _ = for_each_request(needless.into_iter(), !self.folder.is_local(), |place| {
            place.delete().unwrap_or_else(|_| self.created.lock().push(place));
            Ok(())
        });
    }

    /// Makes the files durable and calls `commit`. They are deleted after it only if it certainly did not land.
    pub fn hand_over<T>(&self, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        self.wait_until_durable()?;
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
        _ = self.wait_for_uploads();
        // A first run's marker must outlast its other files, so the oldest goes last. If the store is down, one failed
        // try is enough: `vacuum` removes what is left.
        _ = self.created.get_mut().iter().rev().try_for_each(StorePath::delete);
    }
}
