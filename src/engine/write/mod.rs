//! The third stage: turning changes into data files.
//!
//! [`upkeep`] decides what happens to each stored file. Most are [`splice`]d, with a [`head_start`]; [`stored`] masks
//! or rewrites the others. [`versions`] makes new versions of rows. Decoded rows go to a [`sink`], which fills new files
//! in the [`Output`].

mod erase;
mod head_start;
mod ids;
mod sink;
mod splice;
mod stored;
mod upkeep;
mod versions;

use std::collections::HashSet;

use itertools::Itertools;

pub use erase::KeyFilter;
pub use head_start::{HeadStart, OnChange};
pub use sink::{Sinks, past_current, write_versions};
pub use upkeep::{Stored, file_rows};
pub use versions::every_row;

use self::splice::Splice;
use self::upkeep::{Treatment, Upkeep};
use super::changes::Changes;
use super::suspects::Suspects;
use super::{EXPANSION, Job, Step};
use crate::columnar::in_parallel;
use crate::model::{Error, Event, HardDeletes, Result};
use crate::table::{FileEntry, Output};

enum Task<'a> {
    /// An extract's part, and its number in the job.
    Open(&'a Step<'a>, usize, usize),
    /// Files that become one, and the head start of the first.
    Splice(Vec<&'a Stored>, Option<Box<Splice>>),
    Mask(&'a Stored),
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
            Self::Mask(file) | Self::Rewrite(file, _) => largest(file).unwrap_or(0) * EXPANSION,
        }
    }
}

/// Gives all the files of the table afterwards. `keys` is about how many it holds.
pub(super) fn all(
    job: &Job,
    scanned: &[Stored],
    suspects: &[Option<Suspects>],
    changes: &Changes,
    keys: usize,
    output: &Output,
    HeadStart(mut begun): HeadStart,
) -> Result<Vec<FileEntry>> {
    let file_rows = file_rows(keys);
    let upkeep = Upkeep::plan(job, scanned, file_rows);
    let unscanned = upkeep.unscanned(job, scanned);
    let opened = in_parallel(unscanned, |file| Ok(Stored::unscanned(job.plan.open(file, job.scratch)?)))?;
    let treated = scanned.iter().chain(&opened).filter_map(|file| Some((file, upkeep.treat(job, file, changes)?)));

    let mut tasks = Vec::new();
    let mut spliced = Vec::new();
    let mut replaced = HashSet::new();
    for (file, treatment) in treated {
        replaced.insert(&file.file.entry.add.path);
        match treatment {
            Treatment::Splice => spliced.push(file),
            Treatment::Mask => tasks.push(Task::Mask(file)),
            Treatment::Rewrite => tasks.extend((0..file.file.spans.len()).map(|span| Task::Rewrite(file, span))),
        }
    }
    tasks.extend(job.parts().zip(0..).map(|((step, part), number)| Task::Open(step, part, number)));
    let splices = upkeep::join(spliced, file_rows).into_iter().map(|mut files| {
        files.sort_by_key(|stored| !begun.contains_key(&stored.file.entry.add.path));
        let begun = begun.remove(&files[0].file.entry.add.path);
        Task::Splice(files, begun.map(Box::new))
    });
    // Those with most to copy go first, which keeps the disk at work.
    let splices = splices.sorted_by_key(|task| matches!(task, Task::Splice(_, Some(_))));

    let sinks = Sinks::new(job.plan, output, file_rows, job.scratch.budget());
    let run = |task: Task| {
        let _turn = job.scratch.budget().admit(task.bytes());
        let (rows, replacement) = match task {
            Task::Open(step, part, number) => {
                versions::from_extract(
                    job.plan,
                    step.extract,
                    part,
                    suspects.get(number).and_then(Option::as_ref),
                    &changes.of(number)?,
                    &sinks,
                )?;
                (step.extract.parts()[part].rows as u64, None)
            }
            Task::Splice(files, begun) => {
                let splice = begun.map_or_else(|| Splice::new(job, &files[0].file, output), |begun| Ok(*begun))?;
                (files.iter().map(|file| file.file.rows()).sum(), Some(splice.finish(job, &files, changes, &sinks)?))
            }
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
    let mut spliced = Ok(Vec::new());
    let copiers = rayon::current_num_threads().clamp(1, splices.len().max(1));
    let copiers = rayon::ThreadPoolBuilder::new().num_threads(copiers).build().map_err(Error::internal)?;
    let others = copiers.in_place_scope(|scope| {
        scope.spawn(|_| spliced = in_parallel(splices, run));
        let masked = in_parallel(tasks, run)?;
        // Only tombstones come from splices to the sinks.
        if job.policy.hard_deletes != HardDeletes::NewRecord {
            sinks.flush()?;
        }
        Ok::<_, Error>(masked)
    });
    let replacements = spliced?.into_iter().chain(others?);
    let kept = job.files.iter().filter(|file| !replaced.contains(&file.add.path)).cloned();
    Ok(kept.chain(replacements.flatten()).chain(sinks.finish()?).collect())
}
