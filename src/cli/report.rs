//! `lakesnap report`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::Status;
use super::output_file::Output;
use super::session::Session;
use crate::commands;
use crate::model::{Result, secrets};

#[derive(Args)]
pub struct Report {
    /// Snapshots' names, or tables' paths or URLs [default: every snapshot of the project]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The page to write
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

impl Report {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Session { console, context, .. } = session;
        let tables = session.tables(&self.names)?;
        let project = match self.names.first() {
            Some(name) => session.project_naming(name)?,
            None => Some(session.project()?),
        };
        let title = project.map_or("lakesnap", |project| project.name());
        let mut output = Output::open(Some(&self.output), console)?;
        let report =
            commands::report::run(title, &tables, project.map(|project| project.target_folder()).as_deref(), context)?;
        let written = output.put(secrets::scrub(&report.html).as_bytes());
        output.finish(written)?;
        report.failures.iter().for_each(|error| console.error(error));
        console.say(format!("wrote {}", self.output.display()));
        console.document(&json!({"output": self.output.to_string_lossy(), "errors": report.failures}));
        Ok(report.failures.iter().map(Status::from).max().unwrap_or_default())
    }
}
