//! Beginning a file's splice as soon as the scan meets a change in it, so that the store copies while the extract is read.
//!
//! A splice that turns out not to be needed is aborted, or deleted with the rest of the [`UncommittedFiles`]'s leftovers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;

use super::compaction::is_worth_splicing_early;
use super::splice::Splice;
use crate::engine::Job;
use crate::engine::job_size::JobSize;
use crate::model::Result;
use crate::parallel::alongside;
use crate::table::{DataFile, UncommittedFiles};

/// Each splice keeps a file open, or a part of an upload in memory.
const MOST_FILES: usize = 64;

/// Hears of a stored file in which a version will probably end.
pub type OnChange<'a> = &'a (dyn Fn(&DataFile) + Sync);

/// The splices that have begun, by the path of their stored file.
#[derive(Default)]
pub struct EarlySplices(pub(super) HashMap<String, Splice>);

impl EarlySplices {
    /// Begins those of the files that `scan` tells of, until it ends.
    pub fn during<T>(
        job: &Job,
        size: &JobSize,
        output: &UncommittedFiles,
        scan: impl FnOnce(OnChange) -> Result<T>,
    ) -> Result<(T, Self)> {
        let worthy = size.current.iter().filter(|file| is_worth_splicing_early(job, file, size.keys));
        let worthy: HashMap<_, _> = worthy.map(|file| (&file.entry.add.path, (file, AtomicBool::new(false)))).collect();
        if worthy.is_empty() {
            return Ok((scan(&|_| {})?, Self::default()));
        }
        let (sender, receiver) = channel::<&DataFile>();
        let is_over = AtomicBool::new(false);
        let begin = || {
            let files = receiver.into_iter().take(MOST_FILES).take_while(|_| !is_over.load(Relaxed));
            files
                .map(|file| Ok((file.entry.add.path.clone(), Splice::begin(job, file, output)?)))
                .collect::<Result<_>>()
        };
        let queue = move |changed: &DataFile| {
            if let Some((file, is_queued)) = worthy.get(&changed.entry.add.path)
                && !is_queued.swap(true, Relaxed)
            {
                _ = sender.send(*file);
            }
        };
        let (begun, scanned) = alongside(begin, || {
            let scanned = scan(&queue);
            is_over.store(true, Relaxed);
            // The other thread waits for more until the sender is gone.
            drop(queue);
            scanned
        });
        // A splice that failed may not be needed. If it is, it begins again, and fails then.
        Ok((scanned?, Self(begun.unwrap_or_default())))
    }
}
