//! Scanning a job through a prefilter, which keeps the rows that cannot change anything away from the match.

mod key_ranges;
mod key_set;
mod live_keys;
mod load_live_keys;
mod unchanged;

pub use self::key_ranges::KeyRange;
use super::Job;
use super::execution_plan::PlanKind;
use super::job_size::{JobSize, partition_count, spans};
use super::match_input::MatchInput;
use super::scan::{self, StoredScan};
use super::write::OnChange;
use crate::model::Result;

/// Partitions are sized for one key in this many to pass a prefilter.
const USUAL_RARITY: usize = 8;

pub enum Prefilter {
    /// Every row of the extracts and of the table passes.
    None,
    /// Of the table, only the versions of the extracts' keys pass.
    KeySet,
    /// Only new, changed and absent keys pass. The live keys are held in memory, one range of them at a time.
    SkipUnchanged(Vec<KeyRange>),
}

impl Prefilter {
    /// Scans the job's extracts, and its files that may hold open versions.
    pub fn scan<'a>(self, job: &'a Job<'a>, size: &JobSize, on_change: OnChange) -> Result<MatchInput<'a>> {
        job.announce(2 * size.rows as u64);
        self.prefetch(job, size);
        let keys = if matches!(self, Self::None) { size.keys } else { size.keys / USUAL_RARITY };
        let mut input = MatchInput::new(job, partition_count(keys, size.rows, job.scratch.budget().per_task()));
        match self {
            Self::None => {
                input.add_whole_extracts()?;
                input.add_files(&size.current, |_, file, span, scan| scan(file, span, StoredScan::by(job)))?;
            }
            Self::KeySet => key_set::scan(job, &size.current, &mut input, on_change)?,
            Self::SkipUnchanged(ranges) => {
                let Some(filtered) = unchanged::filter(job, ranges, &size.current, input.partitions, on_change)? else {
                    PlanKind::FullScan
                        .report(job, "the prefilter met a key twice, out of its range, or beyond its memory");
                    return Self::None.scan(job, size, on_change);
                };
                filtered.add_to(job, &size.current, &mut input)?;
            }
        }
        Ok(input)
    }

    /// Starts to fetch all that the scan will read, in the order in which it will.
    fn prefetch(&self, job: &Job, size: &JobSize) {
        let stored: Vec<_> = spans(&size.current).collect();
        let of_span = |&(file, span): &(_, _)| {
            scan::prefetch_span(job.compiled, job.stored_layout, file, span, StoredScan::by(job))
        };
        let Self::SkipUnchanged(ranges) = self else {
            job.steps.iter().for_each(|step| scan::prefetch_parts(job, step, 0..step.extract.parts().len()));
            return stored.iter().for_each(of_span);
        };
        for range in ranges {
            range.spans.iter().for_each(|span| of_span(&stored[*span]));
            job.steps.iter().for_each(|step| scan::prefetch_parts(job, step, range.parts_of(step).into_iter()));
        }
    }
}
