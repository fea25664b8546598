//! The files that a command writes, from their creation until they are committed or given up.

use std::collections::HashSet;

use arrow::datatypes::{Schema, SchemaRef};
use deltalake::kernel::Add;
use parking_lot::Mutex;

use super::sink::Sinks;
use super::upkeep;
use crate::columnar::{Batches, FileWriter, in_parallel};
use crate::engine::Plan;
use crate::model::{Micros, Result};
use crate::storage::{Budget, Pending, Place};
use crate::table::{FileEntry, FileStatistics};

/// Deletes its files when it is dropped, unless [`Self::hand_over`] has given them to a commit.
pub struct Output {
    folder: Place,
    now: Micros,
    created: Mutex<Vec<Place>>,
    syncs: Mutex<Vec<Pending>>,
}

pub(super) struct NewFile {
    pub writer: FileWriter,
    name: String,
    schema: SchemaRef,
}

impl Output {
    pub fn new(folder: &Place, now: Micros) -> Self {
        Self { folder: folder.clone(), now, created: Mutex::default(), syncs: Mutex::default() }
    }

    #[cfg(feature = "cluster")]
    pub(in crate::engine) fn folder(&self) -> &Place {
        &self.folder
    }

    pub(super) fn create(&self, schema: Schema) -> Result<NewFile> {
        let name = FileEntry::new_name();
        Ok(NewFile { writer: FileWriter::create(&self.track(&name), &schema)?, name, schema: schema.into() })
    }

    /// Takes charge of the file at `path` in its folder.
    pub(in crate::engine) fn track(&self, path: &str) -> Place {
        let place = self.folder.join(path);
        self.created.lock().push(place.clone());
        place
    }

    /// Takes charge of what another machine has written for an entry. The table already has the `known` paths.
    #[cfg(feature = "cluster")]
    pub(in crate::engine) fn adopt(&self, mut add: Add, known: &HashSet<String>) -> FileEntry {
        if !known.contains(&add.path) {
            add.modification_time = self.now / 1000;
        }
        let entry = FileEntry::new(&self.folder, add);
        entry.paths().filter(|path| !known.contains(path)).for_each(|path| _ = self.track(&path));
        entry
    }

    /// Starts to make durable what an unfinished file has so far.
    pub(super) fn sync(&self, file: &mut NewFile) -> Result<()> {
        file.writer.sync().map(|pending| self.syncs.lock().push(pending))
    }

    pub(super) fn finish(&self, file: NewFile) -> Result<FileEntry> {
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

    /// Writes whole versions, about `rows` of them, that each task reads in the table's columns.
    pub fn write_versions<'a, T: Send>(
        &self,
        plan: &Plan,
        (rows, budget): (usize, &Budget),
        tasks: Vec<T>,
        read: impl Fn(T) -> Result<Batches<'a>> + Sync,
    ) -> Result<Vec<FileEntry>> {
        let sinks = Sinks::new(plan, self, upkeep::file_rows(rows), budget);
        in_parallel(tasks, |task| read(task)?.try_for_each(|batch| sinks.push(&batch?)))?;
        sinks.finish()
    }

    /// Deletes the files written so far that are not among `files`: those that no job needed, or a later one replaced.
    pub fn prune(&self, files: &[FileEntry]) {
        let needed: HashSet<_> = files.iter().flat_map(FileEntry::paths).collect();
        self.created.lock().retain(|place| needed.contains(place.name()) || place.delete().is_err());
    }

    /// Makes the files durable and calls `commit`. They are deleted after it only if it certainly did not land.
    pub fn hand_over<T>(self, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        std::mem::take(&mut *self.syncs.lock()).into_iter().try_for_each(|wait| wait())?;
        let created = std::mem::take(&mut *self.created.lock());
        commit().inspect_err(|error| {
            if error.kind == crate::model::ErrorKind::Conflict {
                *self.created.lock() = created;
            }
        })
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // If the store is down, one failed try is enough. `vacuum` removes what is left.
        _ = self.created.get_mut().iter().try_for_each(Place::delete);
    }
}
