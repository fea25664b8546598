//! Running a job's three stages on other machines, whatever carries their messages.
//!
//! The driver writes an [`order`] beside the table, which describes the job and divides it into tasks. Each task of a
//! [`Stage`] reads the order and the [`Message`]s addressed to it, and sends messages on. The last ones are reports,
//! from which the driver reaches the verdict of a local run. A task changes nothing but files that it names afresh, so
//! it can be run again, and only one run's report counts.

mod mail;
mod order;
mod tasks;

use itertools::Itertools;

use self::mail::Report;
pub use self::mail::{Mailbox, Message, Stage};
use self::order::{Order, Preparation};
pub use self::tasks::work;
use super::findings::Findings;
use super::survey::Survey;
use super::{Job, KeyNote, Outcome, refusal};
use crate::model::{Error, Event, Micros, Result};
use crate::table::{FileEntry, Output};

/// What a carrier needs to know of a job.
pub struct Dispatch {
    /// The URL of the order.
    pub order: String,
    /// How many tasks each stage has. Each scan task is started by an empty message.
    pub tasks: [usize; 3],
}

/// Runs all the stages, and gives the messages that are addressed to the driver.
pub type Carrier<'a> = &'a dyn Fn(&Dispatch) -> Result<Vec<Message>>;

/// Like [`super::run`]. `workspace` holds what the tasks must read and is not yet where they can.
pub fn run(job: &Job, output: Option<&Output>, workspace: &Output, carry: Carrier) -> Result<Outcome> {
    let survey = Survey::of(job)?;
    let preparation = Preparation::new(job, &survey, workspace)?;
    let attempt = |history: &[_], earliest| {
        job.announce(Stage::WORKING.len() as u64);
        let order = preparation.order(history, earliest, output.is_some());
        let dispatch = Dispatch { order: order.save(workspace)?, tasks: order.task_counts() };
        let reports = carry(&dispatch)?.iter().map(Message::report).try_collect()?;
        Results::of(job, &order, reports, output)
    };
    let mut results = attempt(&[], Micros::MAX)?;
    if let Some(earliest) = results.findings.needs_history(survey.end_of_history(job)) {
        results = attempt(&survey.history_after(job, earliest)?, earliest)?;
    }
    refusal::check_keys(job, &results.findings)?;
    let files = if output.is_some() { results.files? } else { job.files.to_vec() };
    let hidden_events = KeyNote::keep_all(&results.findings.hidden_events, job.scratch)?;
    Ok(results.findings.into_outcome(files, vec![hidden_events]))
}

struct Results {
    findings: Findings,
    /// A refusal by the findings comes before a failure to write.
    files: Result<Vec<FileEntry>>,
}

impl Results {
    fn of(job: &Job, order: &Order, mut reports: Vec<Report>, output: Option<&Output>) -> Result<Self> {
        reports.sort_by_key(|report| (report.stage, report.task));
        let known = job.files.iter().flat_map(FileEntry::paths).collect();
        let adds = output.iter().cartesian_product(reports.iter().flat_map(|report| &report.files));
        let files = adds.map(|(output, add)| output.adopt(add.clone(), &known)).collect();
        let of = |stage| reports.iter().filter(move |report| report.stage == stage);
        let [sent, received] = [|report: &Report| report.bytes_sent, |report: &Report| report.bytes_received];
        let is_whole = |stage: Stage| {
            if let Some(error) = of(stage).find_map(|report| report.failure.clone()) {
                return Err(error);
            }
            let sender = reports.iter().filter(|report| report.stage.next() == stage);
            let is_complete = of(stage).map(|report| report.task as usize).eq(0..order.task_counts()[stage as usize]);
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
        let written = is_whole(Stage::Write);
        let shuffled = reports.iter().map(sent).sum::<u64>();
        (job.observer)(Event::Note(format!("the cluster shuffled {shuffled} bytes")));
        let findings = reports.into_iter().map(|report| report.findings).fold(Findings::default(), Findings::merge);
        Ok(Self { findings, files: written.map(|()| files) })
    }
}
