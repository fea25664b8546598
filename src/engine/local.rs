//! Running a job in this process, by its execution plan.

use super::execution_plan::{ExecutionPlan, PlanKind};
use super::job_size::{JobSize, spans};
use super::match_input::{MatchInput, MatchOutput};
use super::prefilter::Prefilter;
use super::scan::{self, StoredScan};
use super::write::{self, EarlySplices, OnChange};
use super::{Job, JobResult, first_load, key, refusal};
use crate::model::Result;
use crate::table::UncommittedFiles;

/// So much of the extract is fetched before there is a plan.
const FIRST_BYTES: usize = 16 << 20;

/// Without an `output`, only counts what would change.
pub fn run(job: &Job, output: Option<&UncommittedFiles>) -> Result<JobResult> {
    // The link would lie idle while the table's footers arrive.
    if let Some(step) = job.steps.first() {
        let parts = step.extract.parts().iter();
        let bytes = parts.scan(0, |before, part| Some(std::mem::replace(before, *before + part.stored_bytes())));
        scan::prefetch_parts(job, step, 0..bytes.take_while(|before| *before < FIRST_BYTES).count());
    }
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
    let ((input, matched), begun) =
        EarlySplices::during(job, &size, output, |on_change| scan_and_match(job, &size, prefilter, on_change))?;
    let files = write::all(job, &input.files, &input.row_caches, &matched.changes, size.keys, output, begun)?;
    Ok(matched.result.into_job_result(files, matched.notes))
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
    if let Some(needed) = matched.result.returning_keys.needed_history(size.end_of_history(job)) {
        drop(matched);
        let history = size.open_history(job, &needed)?;
        let hashes = needed.keys.as_ref().map(|keys| keys.iter().map(|key| key::hash(key)).collect());
        let wanted = StoredScan { keys: hashes.as_ref(), ..StoredScan::of_history(job, needed.earliest) };
        spans(&history)
            .for_each(|(file, span)| scan::prefetch_span(job.compiled, job.stored_layout, file, span, wanted));
        input.add_files(&history, |_, file, span, scan| scan(file, span, wanted))?;
        matched = input.match_all()?;
    }
    refusal::check_keys(job, &matched.result)?;
    input.drop_records();
    Ok((input, matched))
}
