//! The third stage: turning changes into data files.
//!
//! [`upkeep`] decides what happens to each stored file. [`versions`] makes new versions of rows, [`stored`] splices,
//! masks or rewrites files, and both hand their rows to a [`sink`], which fills new files in the [`Output`].

mod erase;
mod ids;
mod output;
mod sink;
mod stored;
mod upkeep;
mod versions;

use std::collections::HashSet;

pub use erase::KeyFilter;
pub use output::Output;
pub use upkeep::{Stored, file_rows};

use self::sink::Sinks;
use self::upkeep::Treatment;
use super::changes::Changes;
use super::suspects::Suspects;
use super::{Job, Step};
use crate::columnar::in_parallel;
use crate::model::{Error, Event, Result};
use crate::table::FileEntry;

enum Task<'a> {
    /// An extract's part, and its number in the job.
    Open(&'a Step<'a>, usize, usize),
    Splice(&'a Stored),
    Mask(&'a Stored),
    /// One span of a file that is taken apart.
    Rewrite(&'a Stored, usize),
}

/// Gives all the files of the table afterwards. `keys` is about how many it holds.
pub(super) fn all(
    job: &Job,
    scanned: &[Stored],
    suspects: &[Option<Suspects>],
    changes: &Changes,
    keys: usize,
    output: &Output,
) -> Result<Vec<FileEntry>> {
    let file_rows = file_rows(keys);
    let mut treatments = upkeep::choose(job, scanned, changes, file_rows);
    let opened = in_parallel(&treatments.unscanned, |file| Ok(Stored::unscanned(job.plan.open(file, job.scratch)?)))?;
    treatments.scanned.extend(opened.iter().map(|file| (file, Treatment::Rewrite)));

    let mut tasks = Vec::new();
    for (file, treatment) in &treatments.scanned {
        match treatment {
            Treatment::Splice => tasks.push(Task::Splice(file)),
            Treatment::Mask => tasks.push(Task::Mask(file)),
            Treatment::Rewrite => tasks.extend((0..file.file.spans.len()).map(|span| Task::Rewrite(file, span))),
        }
    }
    tasks.extend(job.parts().zip(0..).map(|((step, part), number)| Task::Open(step, part, number)));

    let sinks = Sinks::new(job.plan, output, file_rows, job.scratch.budget());
    let run = |task| {
        let (rows, replacement) = match task {
            Task::Open(step, part, number) => {
                versions::from_extract(
                    job.plan,
                    (step.extract, part),
                    suspects.get(number).and_then(Option::as_ref),
                    &changes.of(number)?,
                    &sinks,
                )?;
                (step.extract.parts()[part].rows as u64, None)
            }
            Task::Splice(file) => (file.file.rows(), Some(stored::splice(job, file, changes, &sinks)?)),
            Task::Mask(file) => (file.file.rows(), stored::mask(job, file, changes, &sinks)?),
            Task::Rewrite(file, span) => {
                stored::rewrite(job, file, span, changes, &sinks)?;
                (file.file.spans[span].rows.len() as u64, None)
            }
        };
        (job.observer)(Event::Advanced(rows));
        Ok(replacement)
    };
    // Splicing mostly waits for the store, so it gets threads of its own while the cores decode.
    let (splices, others): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| matches!(task, Task::Splice(_)));
    let copiers = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads().min(splices.len()).max(1));
    let mut spliced = Ok(Vec::new());
    let others = copiers.build().map_err(Error::internal)?.in_place_scope(|scope| {
        scope.spawn(|_| spliced = in_parallel(splices, run));
        in_parallel(others, run)
    });
    let replacements = spliced?.into_iter().chain(others?);

    let replaced: HashSet<_> = treatments.scanned.iter().map(|(file, _)| &file.file.entry.add.path).collect();
    let kept = job.files.iter().filter(|file| !replaced.contains(&file.add.path)).cloned();
    Ok(kept.chain(replacements.flatten()).chain(sinks.finish()?).collect())
}
