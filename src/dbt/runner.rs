//! Running selected nodes: several at once, each after those that it reads, and none after a failure upstream.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use serde::Serialize;

use crate::context::Context;
use crate::model::{Error, Event, Micros, Result, counted};
use crate::project::{Kind, Node, Project};
use crate::runtime::spawn_scoped;

/// How a node ended, in dbt's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Success,
    Pass,
    Warn,
    Fail,
    Error,
    #[serde(rename = "runtime error")]
    RuntimeError,
    Skipped,
}

impl Verdict {
    pub fn is_failure(self) -> bool {
        self >= Self::Fail
    }
}

/// What the work on one node came to.
pub struct Outcome<T> {
    pub verdict: Verdict,
    /// One line for `run_results.json`.
    pub message: Option<String>,
    pub failures: Option<u64>,
    pub rows_affected: Option<u64>,
    pub error: Option<Error>,
    /// The command's own account, which a node that was skipped or could not run lacks.
    pub value: Option<T>,
}

impl<T> Outcome<T> {
    fn bare(verdict: Verdict, message: Option<String>) -> Self {
        Self { verdict, message, failures: None, rows_affected: None, error: None, value: None }
    }

    pub fn new(verdict: Verdict, message: impl Into<String>, value: T) -> Self {
        Self { value: Some(value), ..Self::bare(verdict, Some(message.into())) }
    }

    /// The same account, of work that then failed.
    pub fn failed(self, error: Error) -> Self {
        Self { verdict: Verdict::Error, message: Some(error.message.clone()), error: Some(error), ..self }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Outcome<U> {
        let Self { verdict, message, failures, rows_affected, error, value } = self;
        Outcome { verdict, message, failures, rows_affected, error, value: value.map(convert) }
    }
}

pub struct Finished<'a, T> {
    pub node: &'a Node,
    pub outcome: Outcome<T>,
    pub warnings: Vec<String>,
    pub started: Micros,
    pub ended: Micros,
    /// From 1.
    pub thread: usize,
}

impl<T> Finished<'_, T> {
    pub fn seconds(&self) -> f64 {
        (self.ended - self.started) as f64 / 1e6
    }
}

pub struct Runner<'a> {
    pub project: &'a Project,
    pub context: &'a Context,
    /// The most nodes to run at once. They share the memory limit equally.
    pub threads: usize,
    /// Whether a warning fails its node.
    pub warn_error: bool,
    pub clock: fn() -> Micros,
}

impl<'a> Runner<'a> {
    /// Does `work` on each node, and tells `report` of each as it ends. The results are in the order of `nodes`.
    ///
    /// A node waits for the snapshots upstream of it, and for any other of `nodes` that `also_needs` says it does.
    pub fn run<T: Send>(
        &self,
        nodes: &[&'a Node],
        also_needs: impl Fn(&Node, &Node) -> bool,
        work: impl Fn(&Node, &Context) -> Result<Outcome<T>> + Sync,
        mut report: impl FnMut(&Finished<'a, T>),
    ) -> Vec<Finished<'a, T>> {
        let needs: Vec<_> = nodes.iter().map(|node| self.needs(node, nodes, &also_needs)).collect();
        let (threads, share) = self.context.budget.shared_by(self.threads.min(nodes.len()));
        let context = self.context;
        let mut results: Vec<Option<Finished<T>>> = nodes.iter().map(|_| None).collect();
        let mut waiting: BTreeSet<_> = (0..nodes.len()).collect();
        let mut idle: BTreeSet<_> = (1..=threads).collect();
        let (sender, ended) = mpsc::channel();
        std::thread::scope(|scope| {
            for done in 0..nodes.len() {
                while let Some(&thread) = idle.first()
                    && let Some(&at) = waiting.iter().find(|at| needs[**at].iter().all(|need| results[*need].is_some()))
                {
                    waiting.remove(&at);
                    idle.remove(&thread);
                    let mut upstream = needs[at].iter().flat_map(|need| &results[*need]);
                    let cause = upstream.find(|result| result.outcome.verdict.is_failure()).map(why_skipped);
                    let sender = sender.clone();
                    let context = context.clone().with_memory_limit(share);
                    let work = &work;
                    let task = move || {
                        let work = |context: &Context| match cause {
                            Some(cause) => Ok(Outcome::bare(Verdict::Skipped, Some(cause))),
                            None => work(nodes[at], context),
                        };
                        _ = sender.send((at, self.run_one(nodes[at], &context, thread, threads > 1, work)));
                    };
                    spawn_scoped(scope, task);
                }
                if threads > 1 {
                    (context.observer)(Event::Started {
                        task: format!("{done} of {} nodes are done", nodes.len()),
                        total: nodes.len() as u64,
                    });
                    (context.observer)(Event::Advanced(done as u64));
                }
                let (at, finished) = ended.recv().expect("this thread holds a sender");
                idle.insert(finished.thread);
                report(&finished);
                results[at] = Some(finished);
            }
        });
        results.into_iter().flatten().collect()
    }

    /// Positions in `nodes`. One in a cycle waits for nothing, since it will fail to compile.
    fn needs(&self, node: &Node, nodes: &[&Node], also_needs: impl Fn(&Node, &Node) -> bool) -> Vec<usize> {
        let upstream = self.project.upstream(node);
        let is_needed =
            |other: &Node| other.kind == Kind::Snapshot && upstream.contains(&other.index) || also_needs(node, other);
        (0..nodes.len()).filter(|at| !upstream.contains(&node.index) && is_needed(nodes[*at])).collect()
    }

    fn run_one<T>(
        &self,
        node: &'a Node,
        context: &Context,
        thread: usize,
        has_company: bool,
        work: impl FnOnce(&Context) -> Result<Outcome<T>>,
    ) -> Finished<'a, T> {
        let warnings = Arc::new(Mutex::new(Vec::new()));
        let outer = context.observer.clone();
        let name = node.to_string();
        let seen = warnings.clone();
        let context = context.clone().with_observer(Arc::new(move |event| match event {
            Event::Warning(message) => {
                outer(Event::Warning(about(&name, &message)));
                seen.lock().push(message);
            }
            Event::Note(message) => outer(Event::Note(about(&name, &message))),
            // One bar cannot show several nodes' progress, so it counts nodes instead.
            Event::Started { task, .. } if has_company => outer(Event::Note(about(&name, &task))),
            Event::Advanced(_) if has_company => {}
            progress => outer(progress),
        }));
        let started = (self.clock)();
        self.project.warnings_of(node).into_iter().for_each(|warning| context.warn(warning));
        let result = catch_unwind(AssertUnwindSafe(|| work(&context))).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Error::internal(message.unwrap_or("a task panicked")))
        });
        let mut outcome = result.unwrap_or_else(|error| {
            let verdict = if node.kind == Kind::Source { Verdict::RuntimeError } else { Verdict::Error };
            Outcome { verdict, ..Outcome::bare(verdict, None).failed(error) }
        });
        let warnings = std::mem::take(&mut *warnings.lock());
        match outcome.verdict {
            Verdict::Warn if self.warn_error && node.kind == Kind::Test => outcome.verdict = Verdict::Fail,
            Verdict::Warn if self.warn_error => outcome.verdict = Verdict::Error,
            Verdict::Success | Verdict::Pass if self.warn_error && !warnings.is_empty() => {
                let error = Error::refused(format!("{} under `--warn-error`", counted(warnings.len(), "warning")));
                outcome = outcome.failed(error.hint("its work was done all the same"));
            }
            _ => {}
        }
        outcome.error.iter_mut().for_each(|error| error.message = about(&node.to_string(), &error.message));
        Finished { node, outcome, warnings, started, ended: (self.clock)(), thread }
    }
}

fn about(name: &str, message: &str) -> String {
    if message.starts_with(name) { message.to_owned() } else { format!("{name}: {message}") }
}

fn why_skipped<T>(upstream: &Finished<T>) -> String {
    match (upstream.outcome.verdict, &upstream.outcome.message) {
        (Verdict::Skipped, Some(first_cause)) => first_cause.clone(),
        _ => format!("{} failed", upstream.node),
    }
}
