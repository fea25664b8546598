//! `lakesnap source freshness`.

use std::path::PathBuf;

use clap::Subcommand;

use super::Status;
use super::nodes::{Selecting, clock, show_check};
use super::session::Session;
use crate::dbt::{artifacts, freshness};
use crate::model::Result;
use crate::project::{Kind, SOURCES_FILE};

#[derive(Subcommand)]
pub enum SourceCommand {
    /// Check that each source table was loaded recently enough, and write target/sources.json
    #[command(alias = "snapshot-freshness", after_help = "Example:\n  lakesnap source freshness --select source:shop")]
    Freshness {
        /// Where to write the results [default: target/sources.json]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        selecting: Selecting,
    },
}

impl SourceCommand {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Self::Freshness { output, selecting } = self;
        let project = session.project()?;
        let mut selected = selecting.pick(session, project, &[Kind::Source])?;
        selected.nodes.retain(|node| project.freshness(node).is_some() || project.fault(node).is_some());
        let results = selected.run(
            |node, context| freshness::run(project, node, project.freshness(node).unwrap_or_default(), context),
            |finished, _| show_check(session, finished, finished.outcome.message.clone()),
        );
        let entries = results.iter().map(freshness::result).collect();
        let document = artifacts::document("sources/v3", entries, session.context.now, clock());
        selected.write(&output.unwrap_or_else(|| project.target_folder().join(SOURCES_FILE)), &document);
        Ok(selected.conclude(&results))
    }
}
