//! From YAML, SQL and Jinja files to definitions.
//!
//! Loading a [`Project`] reads its files into [`Node`]s and checks their keys, but renders no SQL. A node is
//! compiled the first time that a selection or a definition needs it, so a broken one fails only what depends on it.

mod compile;
mod config_keys;
mod data_tests;
mod dialect;
mod files;
mod freshness;
mod graph;
mod jinja;
mod json_schema;
mod listing;
mod load;
mod names;
mod node;
mod nodes;
mod privacy;
mod properties;
mod query;
mod rules;
mod select;
mod selectors;
mod snapshots;
mod sources;
mod yaml;
mod yaml_validation;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

pub use data_tests::DataTest;
pub use freshness::{Freshness, LoadedAt, Threshold};
pub use json_schema::json_schema;
pub use node::{Kind, Node};
pub use select::Selection;

use crate::model::{Dialect, Error, Location, Result};

/// The release of dbt that templates are told of, and whose schemas the artifacts follow.
pub const DBT_VERSION: &str = "1.11.0";
pub static INVOCATION_ID: LazyLock<String> = LazyLock::new(|| uuid::Uuid::new_v4().to_string());
pub const RUN_RESULTS_FILE: &str = "run_results.json";
pub const SOURCES_FILE: &str = "sources.json";

/// A project file, with the dbt files beside it.
pub struct Project {
    root: PathBuf,
    config: PathBuf,
    given_vars: Option<String>,
    /// By [`Dialect`]'s position, of which `Common` is the last.
    in_other_dialects: Box<[OnceLock<Result<Project>>; Dialect::Common as usize + 1]>,
    /// The project file's own top-level keys.
    settings: yaml::Yaml,
    /// `dbt_project.yml`, which is empty if there is none.
    dbt: yaml::Yaml,
    jinja: jinja::Jinja,
    /// `selectors.yml`, which is empty if there is none.
    selectors: Result<yaml::Yaml>,
    nodes: Vec<Node>,
    by_name: HashMap<(Kind, String), usize>,
    /// What is wrong with the YAML of dbt's files, until it is given to the nodes.
    faults: Vec<properties::Fault>,
    warnings: Vec<String>,
    /// Each snapshot whose table is known, with that table.
    tables: OnceLock<Vec<(usize, Location)>>,
    /// The text of each `{% docs %}` block.
    doc_blocks: OnceLock<HashMap<String, String>>,
}

impl Project {
    pub fn name(&self) -> &str {
        &self.jinja.project
    }

    fn is_dbt_project(&self) -> bool {
        self.dbt.entries().next().is_some()
    }

    /// What loading found odd.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Where compiled SQL and the results of commands go.
    pub fn target_folder(&self) -> PathBuf {
        self.root.join(self.dbt.text("target-path").unwrap_or("target"))
    }

    /// The enabled nodes of one kind, in the order of their definitions.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.kind == kind && self.is_enabled(node))
    }

    /// The node of this name among some kinds. A source table's name is `source.table`.
    pub fn find(&self, kinds: &[Kind], name: &str) -> Option<&Node> {
        kinds.iter().find_map(|kind| self.by_name.get(&(*kind, name.to_owned()))).map(|index| &self.nodes[*index])
    }

    fn require(&self, kinds: &[Kind], name: &str, noun: &str) -> Result<&Node> {
        self.find(kinds, name).ok_or_else(|| {
            let names = self.nodes.iter().filter(|node| kinds.contains(&node.kind)).map(|node| node.name.as_str());
            let error = Error::config(format!("the project has no {noun} `{name}`"));
            yaml_validation::suggest(error, name, names, "`lakesnap list` shows what it has")
        })
    }
}
