//! Starting splices before the match has said which versions end.
//!
//! A daily run first keeps the cores busy with its scan, and then the disk with its copies. So once the scan has met a
//! change in a file, one thread already copies it, all but its end times. A copy that turns out not to be needed is
//! deleted with the rest of the [`UncommittedFiles`]'s leftovers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;

use super::compaction::is_worth_copying_early;
use super::splice::Splice;
use crate::engine::Job;
use crate::engine::compiled_rules::inputs;
use crate::engine::job_size::JobSize;
use crate::model::{HardDeletes, Result};
use crate::parallel::alongside;
use crate::table::{DataFile, UncommittedFiles};

/// Each copy keeps a file open.
const MOST_FILES: usize = 64;

/// Hears of a stored file in which a version will probably end.
pub type OnChange<'a> = &'a (dyn Fn(&DataFile) + Sync);

/// The splices that have begun, by the path of their stored file.
#[derive(Default)]
pub struct SpeculativeCopies(pub(super) HashMap<String, Splice>);

impl SpeculativeCopies {
    /// Copies the files that `scan` tells of, until it ends.
    pub fn during<T>(
        job: &Job,
        size: &JobSize,
        output: &UncommittedFiles,
        scan: impl FnOnce(OnChange) -> Result<T>,
    ) -> Result<(T, Self)> {
        let worthy = size.current.iter().filter(|file| is_worth_copying_early(job, file, size.keys));
        let worthy: HashMap<_, _> = worthy.map(|file| (&file.entry.add.path, (file, AtomicBool::new(false)))).collect();
        if worthy.is_empty() {
            return Ok((scan(&|_| {})?, Self::default()));
        }
        let (sender, receiver) = channel();
        let is_over = AtomicBool::new(false);
        let copy = || Self::copy(job, receiver.into_iter().take(MOST_FILES), output, &is_over);
        let queue = move |changed: &DataFile| {
            if let Some((file, is_queued)) = worthy.get(&changed.entry.add.path)
                && !is_queued.swap(true, Relaxed)
            {
                _ = sender.send(*file);
            }
        };
        let (copied, scanned) = alongside(copy, || {
            let scanned = scan(&queue);
            is_over.store(true, Relaxed);
            // The copier waits for more until the sender is gone.
            drop(queue);
            scanned
        });
        // A copy that failed may not be needed. If it is, it is made again, and fails then.
        Ok((scanned?, copied.unwrap_or_default()))
    }

    fn copy<'a>(
        job: &Job,
        files: impl Iterator<Item = &'a DataFile>,
        output: &UncommittedFiles,
        is_over: &AtomicBool,
    ) -> Result<Self> {
        let mut begun = HashMap::new();
        let done_with = only_copied(job);
        for file in files.take_while(|_| !is_over.load(Relaxed)) {
            let mut splice = Splice::new(job, file, output)?;
            for span in file.spans.iter().take_while(|_| !is_over.load(Relaxed)) {
                let _permit = job.scratch.budget().admit(file.parquet.stored_bytes(span));
                splice.copy_ahead(file, span)?;
                file.parquet.forget(span.row_group, done_with.iter().filter_map(|column| file.position(*column)));
            }
            splice.sync(output)?;
            begun.insert(file.entry.add.path.clone(), splice);
        }
        Ok(Self(begun))
    }
}

/// The columns that a job seldom reads again. A tombstone needs them all.
fn only_copied(job: &Job) -> Vec<usize> {
    let layout = &job.compiled.layout;
    let scanned = inputs(&job.compiled.key, &layout.schema);
    let columns = layout.data.iter().copied().chain([layout.scd_id]);
    columns.filter(|column| job.policy.hard_deletes != HardDeletes::NewRecord && !scanned.contains(column)).collect()
}
