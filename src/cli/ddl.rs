//! `ddl`.

use clap::Args;
use itertools::Itertools;
use serde_json::json;

use super::Status;
use super::nodes::Selecting;
use super::session::Session;
use crate::catalog::ddl::{Engine, statements};
use crate::model::Result;
use crate::project::Kind;
use crate::table::Table;

#[derive(Args)]
pub struct Ddl {
    /// The engine that will run the statements
    #[arg(long, value_name = "ENGINE")]
    dialect: Engine,
    /// In Trino, the catalog of the Delta Lake connector
    #[arg(long, value_name = "NAME", default_value = "delta")]
    catalog: String,
    #[command(flatten)]
    selecting: Selecting,
}

impl Ddl {
    pub fn run(self, session: &Session) -> Result<Status> {
        let project = session.project()?;
        let mut all = Vec::new();
        for node in self.selecting.pick(session, project, &[Kind::Snapshot])?.nodes {
            let location = session.table(&node.name)?;
            match Table::open(&session.context.stores.place(&location)?)? {
                Some(table) => {
                    let layout = table.contents.layout()?;
                    all.extend(statements(self.dialect, &self.catalog, &project.listing(node)?, &location, &layout));
                }
                None => session.console.warn(&format!("{node} has no table yet, and is left out")),
            }
        }
        let all = all.into_iter().unique().collect_vec();
        all.iter()
            .flat_map(|statement| format!("{statement};").lines().map(str::to_owned).collect_vec())
            .for_each(|line| session.console.say(line));
        session.console.document(&json!({"statements": all}));
        Ok(Status::Success)
    }
}
