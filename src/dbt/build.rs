//! `build`: which tests stand between a source and a snapshot.
//!
//! A test of what a snapshot reads runs first, and its failure skips the snapshot. Where they read the same series,
//! the newest extract says nothing of the others, so the test is a *gate* instead: it runs on each pending extract.

use std::collections::HashMap;

use itertools::Itertools;

use super::data_tests::Tester;
use super::runner::Verdict;
use crate::context::Context;
use crate::history::relations::Pick;
use crate::model::{Error, Result, counted};
use crate::project::{Kind, Node, Project};

pub struct Guards<'a> {
    project: &'a Project,
    /// Each snapshot's tests, with whether each is a gate.
    tests: HashMap<usize, Vec<(&'a Node, bool)>>,
    warn_error: bool,
}

impl<'a> Guards<'a> {
    pub fn new(project: &'a Project, selected: &[&'a Node], warn_error: bool) -> Self {
        let of_kind = |kind| selected.iter().copied().filter(move |node| node.kind == kind);
        let tests = of_kind(Kind::Snapshot).map(|snapshot| {
            let upstream = project.upstream(snapshot);
            let series = project.series_read_by(snapshot);
            let is_upstream = |test: &&Node| {
                project.parents(test).next().is_some()
                    && project.parents(test).all(|parent| upstream.contains(&parent.index))
            };
            let is_gate = |test| !project.series_read_by(test).is_disjoint(&series);
            (snapshot.index, of_kind(Kind::Test).filter(is_upstream).map(|test| (test, is_gate(test))).collect())
        });
        Self { project, tests: tests.collect(), warn_error }
    }

    fn of(&self, snapshot: &Node, gates: bool) -> impl Iterator<Item = &'a Node> {
        let tests = self.tests.get(&snapshot.index).into_iter().flatten();
        tests.filter(move |(_, is_gate)| *is_gate == gates).map(|(test, _)| *test)
    }

    /// Whether `node` may run only once `test` has passed.
    pub fn waits_for(&self, node: &Node, test: &Node) -> bool {
        self.of(node, false).any(|guard| guard.index == test.index)
    }

    /// Runs a snapshot's gates on one pending extract.
    pub fn check(&self, snapshot: &Node, pick: &Pick, ctx: &Context) -> Result<()> {
        let tester = Tester::new(self.project, pick.clone());
        let dated = pick.extracts.iter().filter(|(source, _)| source.is_series());
        let label = dated.map(|(_, listed)| &listed.label).join(" and ");
        for test in self.of(snapshot, true) {
            let outcome = tester.run(test, ctx).map_err(|error| error.within(test))?;
            let Some(tested) = outcome.value.filter(|_| outcome.verdict != Verdict::Pass) else { continue };
            let finding = format!("{test} finds {} in {label}", counted(tested.failures, "failure"));
            if outcome.verdict == Verdict::Fail || self.warn_error {
                return Err(Error::refused(finding)
                    .details(tested.example_lines())
                    .hint("it was not applied, and later extracts wait; correct it, or list it under `skip`"));
            }
            ctx.warn(finding);
        }
        Ok(())
    }
}
