//! `lakesnap test`.

use clap::Args;

use super::Status;
use super::nodes::{Selecting, show_check};
use super::session::Session;
use super::text::harmless;
use crate::dbt::data_tests::{Tested, Tester};
use crate::dbt::runner::Finished;
use crate::history::relations::Pick;
use crate::model::Result;
use crate::project::Kind;

#[derive(Args)]
pub struct Test {
    #[command(flatten)]
    selecting: Selecting,
}

impl Test {
    pub fn run(self, session: &Session) -> Result<Status> {
        let project = session.project()?;
        let selected = self.selecting.pick(session, project, &[Kind::Test])?;
        let tester = Tester::new(project, Pick::default());
        let results =
            selected.run(|node, context| tester.run(node, context), |finished, tested| show(session, finished, tested));
        selected.record("test", &results);
        Ok(selected.conclude(&results))
    }
}

pub fn show<T>(session: &Session, finished: &Finished<T>, tested: &Tested) {
    let examples: String = tested.example_lines().map(|line| format!("\n  {}", harmless(&line))).collect();
    let count = finished.outcome.message.as_deref().filter(|_| tested.failures > 0);
    show_check(session, finished, count.map(|count| format!("{count}{examples}")));
}
