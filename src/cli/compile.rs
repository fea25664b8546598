//! `lakesnap compile`.

use clap::Args;

use super::Status;
use super::nodes::Selecting;
use super::session::Session;
use crate::dbt;
use crate::model::Result;
use crate::project::Kind;

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    selecting: Selecting,
}

impl Compile {
    pub fn run(self, session: &Session) -> Result<Status> {
        let project = session.project()?;
        let selected =
            self.selecting.pick(session, project, &[Kind::Model, Kind::Snapshot, Kind::Analysis, Kind::Test])?;
        let results = selected.run(
            |node, ctx| dbt::compile::run(project, node, ctx),
            |finished, compiled| {
                // Tests come along with what they test, and would bury the SQL that was asked for.
                let is_bystander =
                    finished.node.kind == Kind::Test && selected.nodes.iter().any(|node| node.kind != Kind::Test);
                if let Some(sql) = compiled.compiled_code.as_ref().filter(|_| !is_bystander) {
                    session.console.say(format!("-- {}\n{}\n", finished.node, sql.replace('\t', "    ")));
                }
            },
        );
        selected.record("compile", &results);
        Ok(selected.conclude(&results))
    }
}
