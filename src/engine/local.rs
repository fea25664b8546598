//! Running a job in this process, by its execution plan.

use super::execution_plan::{ExecutionPlan, PlanKind};
use super::job_size::JobSize;
use super::match_input::{MatchInput, MatchOutput};
use super::prefilter::Prefilter;
use super::scan::StoredScan;
use super::write::{self, OnChange, SpeculativeCopies};
use super::{Job, JobResult, first_load, refusal};
use crate::model::Result;
use crate::table::UncommittedFiles;

/// Without an `output`, only counts what would change.
pub fn run(job: &Job, output: Option<&UncommittedFiles>) -> Result<JobResult> {
    let size = JobSize::of(job)?;
    let prefilter = match ExecutionPlan::choose(job, &size, output.is_some()) {
        ExecutionPlan::Match(prefilter) => prefilter,
        ExecutionPlan::FirstLoad => match output.map(|output| first_load::run(job, output)).transpose()?.flatten() {
            Some(result) => return Ok(result),
            None => {
                PlanKind::FullScan.report(job, "the first load met a key twice, or a row that may be refused");
                Prefilter::None
            }
        },
    };
    let Some(output) = output else {
        let (_, matched) = scan_and_match(job, &size, prefilter, &|_| {})?;
        return Ok(matched.result.into_job_result(job.files.to_vec(), Vec::new()));
    };
    let ((input, matched), copies) =
        SpeculativeCopies::during(job, &size, output, |on_change| scan_and_match(job, &size, prefilter, on_change))?;
    let files = write::all(job, &input.files, &input.row_caches, &matched.changes, size.keys, output, copies)?;
    Ok(matched.result.into_job_result(files, matched.hidden_events))
}

/// The first two stages. The input comes back without its records.
fn scan_and_match<'a>(
    job: &'a Job<'a>,
    size: &JobSize,
    prefilter: Prefilter,
    on_change: OnChange,
) -> Result<(MatchInput<'a>, MatchOutput)> {
    let mut input = prefilter.scan(job, size, on_change)?;
    let mut matched = input.match_all()?;
    // Files that hold only closed versions were not scanned. A key that starts before one of those ended needs them.
    if let Some(earliest) = matched.result.needs_history(size.end_of_history(job)) {
        drop(matched);
        let history = size.history_after(job, earliest)?;
        input.add_files(&history, |_, file, span, scan| scan(file, span, StoredScan::of_history(job, earliest)))?;
        matched = input.match_all()?;
    }
    refusal::check_keys(job, &matched.result)?;
    input.drop_records();
    Ok((input, matched))
}
