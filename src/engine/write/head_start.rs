//! Starting splices before the match has said that they are needed.
//!
//! A daily run first keeps the cores busy with its scan, and then the disk with its copies. So while the scan runs, one
//! thread already copies the files that are likely to be spliced, all but their end times. A copy that turns out not
//! to be needed is deleted with the rest of the [`Output`]'s leftovers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Output;
use super::splice::Splice;
use crate::engine::Job;
use crate::engine::plan::inputs;
use crate::model::{Error, HardDeletes, Result};
use crate::storage::Pending;
use crate::table::DataFile;

/// Each copy keeps a file open.
const MOST_FILES: usize = 64;

#[derive(Default)]
pub struct HeadStart {
    /// By the path of the stored file. Locked while one is being copied.
    splices: Mutex<HashMap<String, Splice>>,
    is_over: AtomicBool,
}

impl HeadStart {
    /// Copies `files` until `work` asks for the copies, or ends.
    pub fn during<T>(
        job: &Job,
        files: &[&DataFile],
        output: &Output,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let head_start = Self::default();
        std::thread::scope(|scope| {
            let copier = scope.spawn(|| head_start.copy_all(job, files, output));
            let done = work(&head_start);
            head_start.end();
            // A failed sync is reported only once, so the sync at the file's end might not tell of it.
            let synced = copier.join().unwrap_or_else(|_| Err(Error::internal("a copy panicked")));
            done.and_then(|done| synced.map(|()| done))
        })
    }

    /// Stops copying, and gives what was copied.
    pub(super) fn end(&self) -> HashMap<String, Splice> {
        self.is_over.store(true, Relaxed);
        std::mem::take(&mut self.splices.lock())
    }

    /// Stays one file ahead of the disk, so that little is wasted if no copy is needed.
    fn copy_all(&self, job: &Job, files: &[&DataFile], output: &Output) -> Result<()> {
        let mut syncing: Option<Pending> = None;
        for file in files.iter().take(MOST_FILES) {
            let mut splices = self.splices.lock();
            // If a file that fails here is needed, its own splice fails too, and reports it.
            let Ok(Some(mut splice)) = self.copy(job, file, output) else { break };
            let previous = syncing.replace(splice.sync()?);
            splices.insert(file.entry.add.path.clone(), splice);
            drop(splices);
            previous.map(|wait| wait()).transpose()?;
        }
        syncing.map_or(Ok(()), |wait| wait())
    }

    fn copy(&self, job: &Job, file: &DataFile, output: &Output) -> Result<Option<Splice>> {
        let (mut splice, done_with) = (None, only_copied(job));
        for span in file.spans.iter().take_while(|_| !self.is_over.load(Relaxed)) {
            let _turn = job.scratch.budget().admit(file.parquet.stored_bytes(span));
            let begun = splice.take().map_or_else(|| Splice::new(job, file, output), Ok)?;
            splice.insert(begun).copy_ahead(file, span)?;
            file.parquet.forget(span.row_group, done_with.iter().filter_map(|column| file.position(*column)));
        }
        Ok(splice)
    }
}

/// The columns that a job seldom reads again. A tombstone needs them all.
fn only_copied(job: &Job) -> Vec<usize> {
    let layout = &job.plan.layout;
    let scanned = inputs(job.plan.key.iter().chain(&job.plan.scope), &layout.schema);
    let columns = layout.data.iter().copied().chain([layout.scd_id]);
    columns.filter(|column| job.policy.hard_deletes != HardDeletes::NewRecord && !scanned.contains(column)).collect()
}
