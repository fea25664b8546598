//! What the commands that take several nodes share: dbt's selection flags, the run, and its summary.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::Status;
use super::session::Session;
use crate::context::Context;
use crate::dbt::artifacts;
use crate::dbt::runner::{Finished, Outcome, Runner, Verdict};
use crate::model::{Error, Event, Micros, Observer, Result, secrets};
use crate::project::{Kind, Node, Project, RUN_RESULTS_FILE, Selection};
use crate::runtime;

/// Each node already works on every core, so more at once would mostly divide the memory.
const DEFAULT_NODES_AT_ONCE: usize = 4;

#[derive(Args)]
#[command(next_help_heading = "Selection")]
pub struct Selecting {
    /// The nodes to take, in dbt's syntax: orders, tag:nightly, source:shop+, +orders, result:error
    #[arg(long, short, value_name = "SELECTOR", num_args = 1..)]
    select: Vec<String>,
    /// The nodes to leave out
    #[arg(long, value_name = "SELECTOR", num_args = 1..)]
    exclude: Vec<String>,
    /// The nodes that a selector of selectors.yml picks
    #[arg(long, value_name = "NAME", conflicts_with = "select")]
    selector: Option<String>,
    /// A copy of an earlier run's target folder, for result: and source_status:
    #[arg(long, value_name = "FOLDER")]
    state: Option<PathBuf>,
    /// Fail on a warning
    #[arg(long)]
    pub warn_error: bool,
}

/// The selected nodes of one command.
pub struct Selected<'a> {
    pub session: &'a Session,
    pub project: &'a Project,
    pub nodes: Vec<&'a Node>,
    flags: &'a Selecting,
}

impl Selecting {
    pub fn is_given(&self) -> bool {
        !self.select.is_empty() || self.selector.is_some()
    }

    pub fn pick<'a>(&'a self, session: &'a Session, project: &'a Project, kinds: &[Kind]) -> Result<Selected<'a>> {
        let selection = Selection {
            select: self.select.clone(),
            exclude: self.exclude.clone(),
            selector: self.selector.clone(),
            state: self.state.clone(),
        };
        let (sender, events) = std::sync::mpsc::channel();
        let observer: Observer = std::sync::Arc::new(move |event| _ = sender.send(event));
        let nodes = project.select(&selection, kinds, &observer)?;
        let unmatched =
            events.try_iter().filter_map(|event| if let Event::Warning(text) = event { Some(text) } else { None });
        for warning in project.warnings().iter().cloned().chain(unmatched) {
            if self.warn_error {
                return Err(Error::config(warning).hint("this is an error because of `--warn-error`"));
            }
            session.console.warn(&warning);
        }
        Ok(Selected { session, project, nodes, flags: self })
    }
}

pub fn clock() -> Micros {
    chrono::Utc::now().timestamp_micros()
}

impl<'a> Selected<'a> {
    /// Does `work` on each node, after the snapshots that it reads. `show` prints the account of each that has one.
    pub fn run<T: Send>(
        &self,
        work: impl Fn(&Node, &Context) -> Result<Outcome<T>> + Sync,
        show: impl Fn(&Finished<T>, &T),
    ) -> Vec<Finished<'a, T>> {
        self.run_after(|_, _| false, work, show)
    }

    /// Like [`Self::run`], where a node `also_needs` some others to succeed first.
    pub fn run_after<T: Send>(
        &self,
        also_needs: impl Fn(&Node, &Node) -> bool,
        work: impl Fn(&Node, &Context) -> Result<Outcome<T>> + Sync,
        show: impl Fn(&Finished<T>, &T),
    ) -> Vec<Finished<'a, T>> {
        let Session { global, console, context, .. } = self.session;
        let threads = global.threads.map_or(runtime::threads().min(DEFAULT_NODES_AT_ONCE), NonZeroUsize::get);
        let runner = Runner { project: self.project, context, threads, warn_error: self.flags.warn_error, clock };
        runner.run(&self.nodes, also_needs, work, |finished| {
            let Outcome { verdict, message, error, value, .. } = &finished.outcome;
            value.iter().for_each(|value| show(finished, value));
            error.iter().for_each(|error| console.error(error));
            if let (Verdict::Skipped, Some(cause)) = (verdict, message) {
                console.say(format!("{}: skipped, since {cause}", finished.node.name));
            }
        })
    }

    /// Writes `target/run_results.json`. The vars stay out of it, since they may hold secrets.
    pub fn record<T>(&self, command: &str, results: &[Finished<T>]) {
        let results = results.iter().map(|finished| artifacts::run_result(self.project, finished)).collect();
        let mut document = artifacts::document("run-results/v6", results, self.session.context.now, clock());
        document["args"] = json!({"which": command, "select": self.flags.select, "exclude": self.flags.exclude});
        self.write(&self.project.target_folder().join(RUN_RESULTS_FILE), &document);
    }

    /// The work is done by now, so a folder that cannot be written draws only a warning.
    pub fn write(&self, path: &Path, artifact: &Json) {
        if let Err(error) = artifacts::write(path, &format!("{:#}\n", secrets::scrub_json(artifact.clone()))) {
            self.session.console.warn(&error.message);
        }
    }

    /// Prints the totals or the JSON document, in which each result also has the fields of its account.
    pub fn conclude<T: Serialize>(&self, results: &[Finished<T>]) -> Status {
        let console = &self.session.console;
        console.document(&json!({"results": results.iter().map(described).collect_vec()}));
        let totals = results.iter().map(|finished| finished.outcome.verdict).sorted().dedup_with_count();
        let totals = totals.map(|(count, verdict)| format!("{count} {}", past_tense(verdict))).join(", ");
        match results.len() {
            0 => console.say("nothing to do"),
            1 => {}
            _ => console.say(format!("done: {totals}")),
        }
        let status = |finished: &Finished<T>| match &finished.outcome {
            Outcome { error: Some(error), .. } => Status::from(error),
            outcome if outcome.verdict.is_failure() => Status::Failed,
            _ => Status::Success,
        };
        results.iter().map(status).max().unwrap_or_default()
    }
}

/// Prints a test's or a freshness check's verdict. `--quiet` keeps those that failed.
pub fn show_check<T>(session: &Session, finished: &Finished<T>, detail: Option<String>) {
    let verdict = finished.outcome.verdict;
    let detail = detail.map(|text| format!(", {text}")).unwrap_or_default();
    let line = format!("{}: {}{detail}", finished.node.name, json!(verdict).as_str().unwrap_or_default());
    if verdict.is_failure() && !session.global.json { session.console.line(line) } else { session.console.say(line) }
}

fn described<T: Serialize>(finished: &Finished<T>) -> Json {
    let node = finished.node;
    let outcome = &finished.outcome;
    let mut entry = json!({
        "name": node.name,
        "unique_id": node.id,
        "resource_type": node.kind,
        "status": outcome.verdict,
        "message": outcome.message,
        "seconds": finished.seconds(),
        "warnings": finished.warnings,
        "error": outcome.error,
    });
    if let (Json::Object(entry), Json::Object(account)) = (&mut entry, json!(outcome.value)) {
        account.into_iter().for_each(|(key, value)| _ = entry.entry(key).or_insert(value));
    }
    entry
}

fn past_tense(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Success => "succeeded",
        Verdict::Pass => "passed",
        Verdict::Warn => "warned",
        Verdict::Fail => "failed",
        Verdict::Error => "in error",
        Verdict::RuntimeError => "unreadable",
        Verdict::Skipped => "skipped",
    }
}
