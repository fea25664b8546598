//! What an erasure does after its commit: deleting files, and scrubbing the change data feed and the log in place.
//!
//! The list is saved before the commit, and deleted last. It holds no key, so any later command can finish it.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::nullif;
use arrow::datatypes::Schema;
use itertools::Itertools;
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::{CHANGE_TYPE, Erasure, ErasureFile, STATE_FOLDER, State, UncommittedFiles, log_scrub, row_set};
use crate::columnar::{ParquetFile, padded_file};
use crate::model::{Error, ErrorKind, Result, same_name};
use crate::parallel::{for_each_request, in_parallel};
use crate::storage::{Object, Scratch, StorePath};

/// A file of changes is scrubbed in memory. lakesnap's own are a quarter of this.
const MOST_CHANGE_FILE_BYTES: u64 = 64 << 20;

/// Paths are relative to the table.
#[derive(Default, Serialize, Deserialize)]
pub struct Purge {
    pub deleted: Vec<String>,
    /// Readers of the feed need its files, so those stay.
    pub scrubbed: Vec<ChangeRows>,
    /// The columns in which the scrubbed rows keep their values.
    pub kept_columns: Vec<String>,
    /// The columns whose bounds stay in the log, though their files are gone.
    pub kept_bounds: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ChangeRows {
    pub path: String,
    #[serde(with = "row_set")]
    pub rows: RoaringTreemap,
}

impl Purge {
    pub fn save(&self, erasure: &Erasure, output: &UncommittedFiles) -> Result<()> {
        output.put(&erasure.path_of(ErasureFile::Purge), serde_json::to_vec(self).map_err(Error::internal)?.into())
    }

    /// Carries out those of the committed erasures that are not done, and deletes the lists of those that never landed.
    pub fn finish_all(table: &StorePath, state: &State, version: u64, scratch: &Scratch) -> Result<()> {
        let (_, mut lists) = table.join(STATE_FOLDER).children()?;
        lists
            .retain(|file| ErasureFile::of(file).is_some_and(|(kind, of)| kind == ErasureFile::Purge && of <= version));
        let erasures = if lists.is_empty() { Vec::new() } else { state.erasures(table)? };
        for Object { place, .. } in lists {
            if erasures.iter().any(|erasure| erasure.path_of(ErasureFile::Purge) == place.relative_to(table))
                && let Some(bytes) = place.read()?
            {
                let damaged =
                    |error| Error::refused(format!("{place} is damaged: {error}")).hint("delete it, and erase again");
                let purge: Self = serde_json::from_slice(&bytes).map_err(damaged)?;
                purge.carry_out(table, scratch).map_err(|error| {
                    error.hint("the erasure is committed, and old files still hold its values; run the command again")
                })?;
            }
            place.delete()?;
        }
        Ok(())
    }

    fn carry_out(&self, table: &StorePath, scratch: &Scratch) -> Result<()> {
        for_each_request(self.deleted.iter(), true, |path| table.join(path).delete())?;
        in_parallel(&self.scrubbed, |ChangeRows { path, rows }| {
            let place = table.join(path);
            match place.edit(|file| self.scrub(file, rows, scratch).map(Some)) {
                Err(error) if error.kind == ErrorKind::Refused => place.delete(),
                edited => edited,
            }
        })?;
        // A power cut must not bring a file back once the list is gone.
        let folders = self.deleted.iter().map(|path| table.join(path).parent()).unique_by(StorePath::to_string);
        folders.into_iter().try_for_each(|folder| folder.sync_folder())?;
        log_scrub::run(table, &self.kept_bounds, scratch)
    }

    /// The log has the file's size, so the result must have that too.
    fn scrub(&self, object: &Object, rows: &RoaringTreemap, scratch: &Scratch) -> Result<Vec<u8>> {
        let unfit = || Error::refused(format!("{} cannot be scrubbed in place", object.place));
        if object.size() > MOST_CHANGE_FILE_BYTES {
            return Err(unfit());
        }
        let file = ParquetFile::open(object.clone(), scratch)?;
        let stored = file.schema().fields();
        let schema =
            Arc::new(Schema::new(stored.iter().map(|field| field.as_ref().clone().with_nullable(true)).collect_vec()));
        let is_kept = |name: &str| name == CHANGE_TYPE || self.kept_columns.iter().any(|kept| same_name(kept, name));
        let is_kept = stored.iter().map(|field| is_kept(field.name())).collect_vec();
        let mut numbers = 0..;
        let batches = file.read_all().map(|batch| {
            let batch = batch?;
            let is_erased: BooleanArray =
                numbers.by_ref().take(batch.num_rows()).map(|row| Some(rows.contains(row))).collect();
            let columns = batch.columns().iter().zip(&is_kept).map(|(values, is_kept)| match is_kept {
                true => Ok(values.clone()),
                false => nullif(values, &is_erased),
            });
            Ok(RecordBatch::try_new(schema.clone(), columns.try_collect()?)?)
        });
        let bytes = padded_file(schema.clone(), batches, object.size() as usize)?;
        if bytes.len() as u64 == object.size() { Ok(bytes) } else { Err(unfit()) }
    }
}
