//! Running a job's three stages on other machines, whatever carries their messages.
//!
//! The driver writes an [`job_spec`] beside the table, which describes the job and divides it into tasks. Each task of a
//! [`Stage`] reads the order and the [`Message`]s addressed to it, and sends messages on. The last ones are reports,
//! from which the driver reaches the verdict of a local run. A task changes nothing but files that it names afresh, so
//! it can be run again, and only one run's report counts.

mod in_process;
mod job_spec;
mod messages;
mod tasks;

use itertools::Itertools;

pub use self::in_process::transport_in_process;
use self::job_spec::{JobSpec, Preparation};
use self::messages::TaskReport;
pub use self::messages::{Inbox, Message, Stage};
pub use self::tasks::work;
use super::job_size::JobSize;
use super::match_result::MatchResult;
use super::{Job, JobResult, refusal};
use crate::model::{Error, Event, Micros, Result};
use crate::table::{FileEntry, UncommittedFiles};

/// What a transport needs to know of a job.
pub struct Dispatch {
    /// The URL of the order.
    pub spec: String,
    /// How many tasks each stage has. Each scan task is started by an empty message.
    pub tasks: [usize; 3],
}

/// Runs all the stages, and gives the messages that are addressed to the driver.
pub type Transport<'a> = &'a dyn Fn(&Dispatch) -> Result<Vec<Message>>;

/// Like [`super::run`]. `workspace` holds what the tasks must read and is not yet where they can.
pub fn run(
    job: &Job,
    output: Option<&UncommittedFiles>,
    workspace: &UncommittedFiles,
    transport: Transport,
) -> Result<JobResult> {
    let size = JobSize::of(job)?;
    let preparation = Preparation::new(job, &size, workspace)?;
    let attempt = |history: &[_], earliest| {
        job.announce(Stage::WORKING.len() as u64);
        let spec = preparation.spec(history, earliest, output.is_some());
        let dispatch = Dispatch { spec: spec.save(workspace)?, tasks: spec.task_counts() };
        let reports = transport(&dispatch)?.iter().map(Message::report).try_collect()?;
        Results::of(job, &spec, reports, output)
    };
    let mut results = attempt(&[], Micros::MAX)?;
    if let Some(needed) = results.match_result.returning_keys.needed_history(size.end_of_history(job)) {
        results = attempt(&size.open_history(job, &needed)?, needed.earliest)?;
    }
    refusal::check_keys(job, &results.match_result)?;
    let files = if output.is_some() { results.files? } else { job.files.to_vec() };
    let notes = results.match_result.keep_notes(job.scratch)?;
    Ok(results.match_result.into_job_result(files, vec![notes]))
}

struct Results {
    match_result: MatchResult,
    /// A refusal by the match comes before a failure to write.
    files: Result<Vec<FileEntry>>,
}

impl Results {
    fn of(job: &Job, spec: &JobSpec, mut reports: Vec<TaskReport>, output: Option<&UncommittedFiles>) -> Result<Self> {
        reports.sort_by_key(|report| (report.stage, report.task));
        let known = job.files.iter().flat_map(FileEntry::paths).collect();
        let adds = output.iter().cartesian_product(reports.iter().flat_map(|report| &report.files));
        let files = adds.map(|(output, add)| output.adopt(add.clone(), &known)).collect();
        let of = |stage| reports.iter().filter(move |report| report.stage == stage);
        let [sent, received] = [|report: &TaskReport| report.bytes_sent, |report: &TaskReport| report.bytes_received];
        let is_whole = |stage: Stage| {
            if let Some(error) = of(stage).find_map(|report| report.failure.clone()) {
                return Err(error);
            }
            let sender = reports.iter().filter(|report| report.stage.next() == stage);
            let is_complete = of(stage).map(|report| report.task as usize).eq(0..spec.task_counts()[stage as usize]);
            match is_complete && sender.map(sent).sum::<u64>() == of(stage).map(received).sum::<u64>() {
                true => Ok(()),
                false => Err(Error::storage("the cluster lost or repeated some of the job's messages")
                    .hint("nothing was committed; run again")),
            }
        };

        is_whole(Stage::Scan)?;
        let mut notes = of(Stage::Scan).flat_map(|report| &report.notes);
        for step in job.steps {
            refusal::check_rows(job, step, notes.by_ref().take(step.extract.parts().len()))?;
        }
        is_whole(Stage::Match)?;
        let mut written = is_whole(Stage::Write);
        if of(Stage::Write).any(|report| report.was_halted) {
            // The caller finds the reason in the results first: a refusal, or a need for history files.
            written = Err(Error::internal("a write task was halted without a reason"));
        }
        let shuffled = reports.iter().map(sent).sum::<u64>();
        (job.observer)(Event::Note(format!("the cluster shuffled {shuffled} bytes")));
        let match_result =
            reports.into_iter().map(|report| report.match_result).fold(MatchResult::default(), MatchResult::merge);
        Ok(Self { match_result, files: written.map(|()| files) })
    }
}
