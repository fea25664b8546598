//! The third stage: turning changes into data files.
//!
//! [`compaction`] decides what happens to each stored file. Most are [`splice`]d, some of them as
//! [`early_splices`]. [`rewrite`] decodes the others, or gives them a deletion vector. [`new_versions`] makes versions of
//! rows. Decoded rows go to a [`file_sink`], which fills new files.

mod compaction;
mod early_splices;
mod file_sink;
mod md5;
mod new_versions;
mod reopen;
mod rewrite;
mod scd_ids;
mod splice;

use std::collections::HashSet;

use itertools::Itertools;

pub use compaction::Stored;
pub use early_splices::{EarlySplices, OnChange};
pub use file_sink::{Sink, Sinks, past_current, write_versions};
pub use new_versions::every_row;
pub use scd_ids::ids;

use self::compaction::{Compaction, FileAction};
use self::splice::Splice;
use super::row_cache::{self, RowCache};
use super::row_changes::Changes;
use super::shuffle_record::Change;
use super::{EXPANSION, Job, Step};
use crate::model::{Error, Event, HardDeletes, Result};
use crate::parallel::{alongside, in_parallel, while_waiting};
use crate::runtime;
use crate::table::{DataFile, FileEntry, UncommittedFiles, open_each};

enum Task<'a> {
    /// An extract's part, and its number in the job.
    Open(&'a Step<'a>, usize, usize),
    /// Files that become one, and the splice of the first, if it has begun.
    Splice(Vec<&'a Stored>, Option<Box<Splice>>),
    DeletionVector(&'a Stored),
    /// One span of a file that is taken apart.
    Rewrite(&'a Stored, usize),
}

impl Task<'_> {
    /// About how much memory it needs.
    fn bytes(&self) -> usize {
        let largest =
            |Stored { file, .. }: &Stored| file.spans.iter().map(|span| file.parquet.stored_bytes(span)).max();
        match self {
            Self::Open(step, part, _) => step.extract.parts()[*part].stored_bytes() * EXPANSION,
            Self::Splice(files, _) => files.iter().filter_map(|file| largest(file)).max().unwrap_or(0),
            Self::DeletionVector(file) | Self::Rewrite(file, _) => largest(file).unwrap_or(0) * EXPANSION,
        }
    }

    /// Starts to fetch the rows that it will decode.
    fn prefetch(&self, job: &Job, changes: &Changes, row_cache: &[Option<RowCache>]) -> Result<()> {
        let whole = |file: &DataFile, span| file.prefetch(&file.spans[span], &job.compiled.layout.all_columns(), false);
        match self {
            Self::Open(step, part, number) if changes.touch(*number) => {
                row_cache::prefetch_rows(step.extract, *part, row_cache.get(*number).and_then(Option::as_ref));
            }
            Self::Splice(files, _) if job.policy.hard_deletes == HardDeletes::NewRecord => {
                for stored in files.iter().filter(|stored| !stored.file.entry.folder.is_local()) {
                    for (span, part) in stored.parts() {
                        if changes.of(part)?.iter().any(|(_, change)| matches!(change, Change::Tombstone { .. })) {
                            whole(&stored.file, span);
                        }
                    }
                }
            }
            Self::DeletionVector(stored) => {
                stored.parts().filter(|(_, part)| changes.touch(*part)).for_each(|(span, _)| whole(&stored.file, span));
            }
            Self::Rewrite(stored, span) => whole(&stored.file, *span),
            Self::Open(..) | Self::Splice(..) => {}
        }
        Ok(())
    }
}

/// Gives all the files of the table afterwards. `keys` is about how many it holds.
pub(super) fn all(
    job: &Job,
    scanned: &[Stored],
    row_cache: &[Option<RowCache>],
    changes: &Changes,
    keys: usize,
    output: &UncommittedFiles,
    EarlySplices(mut begun): EarlySplices,
) -> Result<Vec<FileEntry>> {
    let file_rows = job.tuning.file_rows(keys);
    let compaction = Compaction::new(job, scanned, file_rows);
    let unscanned = compaction.unscanned(job, scanned);
    let opened = open_each(unscanned, |file| Ok(Stored::unscanned(job.compiled.open(file, job.scratch)?)))?;
    let actions =
        scanned.iter().chain(&opened).filter_map(|file| Some((file, compaction.action_for(job, file, changes)?)));

    let mut tasks = Vec::new();
    let mut spliced = Vec::new();
    let mut replaced = HashSet::new();
    for (file, action) in actions {
        replaced.insert(&file.file.entry.add.path);
        match action {
            FileAction::Splice => spliced.push(file),
            FileAction::DeletionVector => tasks.push(Task::DeletionVector(file)),
            FileAction::Rewrite => tasks.extend((0..file.file.spans.len()).map(|span| Task::Rewrite(file, span))),
        }
    }
    tasks.extend(job.parts().zip(0..).map(|((step, part), number)| Task::Open(step, part, number)));
    let splices = compaction::join(spliced, file_rows).into_iter().map(|mut files| {
        files.sort_by_key(|stored| !begun.contains_key(&stored.file.entry.add.path));
        let begun = begun.remove(&files[0].file.entry.add.path);
        Task::Splice(files, begun.map(Box::new))
    });
    // Those with most to copy go first, which keeps the disk at work.
    let splices = splices.sorted_by_key(|task| matches!(task, Task::Splice(_, Some(_))));
    splices.as_slice().iter().chain(&tasks).try_for_each(|task| task.prefetch(job, changes, row_cache))?;

    let sinks = Sinks::new(job.compiled, output, file_rows, job.scratch.budget());
    let run = |task: Task| {
        let _permit = job.scratch.budget().admit(task.bytes());
        let (rows, replacement) = match task {
            Task::Open(step, part, number) => {
                new_versions::from_extract(
                    job,
                    step.extract,
                    part,
                    row_cache.get(number).and_then(Option::as_ref),
                    &changes.of(number)?,
                    &sinks,
                )?;
                step.extract.forget(part);
                (step.extract.parts()[part].rows as u64, None)
            }
            Task::Splice(files, begun) => {
                let splice = begun.map_or_else(|| Splice::begin(job, &files[0].file, output), |begun| Ok(*begun))?;
                (files.iter().map(|file| file.file.rows()).sum(), Some(splice.finish(job, &files, changes, &sinks)?))
            }
            Task::DeletionVector(file) => {
                (file.file.rows(), rewrite::write_deletion_vector_for(job, file, changes, &sinks)?)
            }
            Task::Rewrite(file, span) => {
                rewrite::rewrite(job, file, span, changes, &sinks)?;
                (file.file.spans[span].rows.len() as u64, None)
            }
        };
        (job.observer)(Event::Advanced(rows));
        Ok(replacement)
    };
    // Splicing mostly waits for the store, so it gets threads of its own while the cores decode.
    let splice = || while_waiting(splices, runtime::threads(), run);
    let (spliced, others) = alongside(splice, || {
        let replacements = in_parallel(tasks, run)?;
        // Only tombstones come from splices to the sinks.
        if job.policy.hard_deletes != HardDeletes::NewRecord {
            sinks.flush()?;
        }
        Ok::<_, Error>(replacements)
    });
    let replacements = spliced?.into_iter().chain(others?);
    let kept = job.files.iter().filter(|file| !replaced.contains(&file.add.path)).cloned();
    Ok(kept.chain(replacements.flatten()).chain(sinks.finish()?).collect())
}
