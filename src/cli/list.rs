//! `lakesnap list`.

use clap::{Args, ValueEnum};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::Status;
use super::nodes::Selecting;
use super::session::Session;
use crate::model::Result;
use crate::project::{Kind, Node, Project};

#[derive(Args)]
pub struct List {
    /// Only nodes of these types [default: all but analyses]
    #[arg(long = "resource-type", alias = "resource-types", value_name = "TYPE", num_args = 1..)]
    kinds: Vec<Kind>,
    /// What to print of each node
    #[arg(long, value_name = "FORM", default_value = "selector")]
    output: Form,
    #[command(flatten)]
    selecting: Selecting,
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    /// A selector that picks it
    Selector,
    Name,
    /// The file that defines it
    Path,
    /// One JSON object a line
    Json,
}

impl List {
    pub fn run(self, session: &Session) -> Result<Status> {
        let project = session.project()?;
        let usual = Kind::ALL.into_iter().filter(|kind| *kind != Kind::Analysis).collect_vec();
        let mut nodes =
            self.selecting.pick(session, project, if self.kinds.is_empty() { &usual } else { &self.kinds })?.nodes;
        nodes.sort_by_key(|node| &node.id);
        for (node, error) in nodes.iter().filter_map(|node| Some((node, project.fault(node)?))) {
            session.console.warn(&format!("{node} does not compile: {}", error.message));
        }
        if session.global.json {
            session.console.document(&json!({"nodes": nodes.iter().map(|node| describe(project, node)).collect_vec()}));
            return Ok(Status::Success);
        }
        for node in nodes {
            session.console.line(match self.output {
                Form::Selector if node.kind == Kind::Source => format!("source:{}.{}", project.name(), node.name),
                Form::Selector => node.fqn.join("."),
                Form::Name => node.name.clone(),
                Form::Path => node.path().to_owned(),
                Form::Json => describe(project, node).to_string(),
            });
        }
        Ok(Status::Success)
    }
}

fn describe(project: &Project, node: &Node) -> Json {
    let location = match node.kind {
        Kind::Snapshot => project.table_of(&node.name).ok().flatten(),
        Kind::Source | Kind::Seed => project.source(node).ok().map(|source| source.location),
        _ => None,
    };
    json!({
        "name": node.name,
        "resource_type": node.kind,
        "unique_id": node.id,
        "original_file_path": node.path(),
        "description": node.description(),
        "tags": project.tags(node),
        "depends_on": {"nodes": project.parents(node).map(|parent| &parent.id).collect_vec()},
        "location": location.map(|location| location.to_string()),
    })
}
