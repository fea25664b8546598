//! `lakesnap build`.

use clap::Args;
use serde::Serialize;

use super::Status;
use super::nodes::Selecting;
use super::session::Session;
use super::snapshot::{self, Account, Applying};
use crate::dbt::build::Guards;
use crate::dbt::data_tests::{Tested, Tester};
use crate::history::relations::Pick;
use crate::model::Result;
use crate::project::Kind;

#[derive(Args)]
pub struct Build {
    #[command(flatten)]
    applying: Applying,
    #[command(flatten)]
    selecting: Selecting,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Built {
    Snapshot(Account),
    Test(Tested),
}

impl Build {
    pub fn run(self, session: &Session) -> Result<Status> {
        let project = session.project()?;
        let options = self.applying.options();
        let selected = self.selecting.pick(session, project, &[Kind::Snapshot, Kind::Test])?;
        let guards = Guards::new(project, &selected.nodes, self.selecting.warn_error);
        let tester = Tester::new(project, Pick { as_of: options.as_of, ..Pick::default() });
        let results = selected.run_after(
            |node, test| guards.waits_for(node, test),
            |node, ctx| {
                if node.kind == Kind::Test {
                    return Ok(tester.run(node, ctx)?.map(Built::Test));
                }
                tester.close_sources();
                let gate = |pick: &Pick| guards.check(node, pick, ctx);
                Ok(snapshot::apply(session, node, &options, ctx, &gate)?.map(Built::Snapshot))
            },
            |finished, built| {
                if let Built::Test(tested) = built {
                    super::test::show(session, finished, tested);
                }
            },
        );
        if !options.dry_run {
            selected.record("build", &results);
        }
        Ok(selected.conclude(&results))
    }
}
