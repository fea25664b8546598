//! The things that a project defines.

use std::sync::OnceLock;

use super::config_keys;
use super::data_tests::GenericTest;
use super::files::{At, Text};
use super::jinja::Handle;
use super::yaml::Yaml;
use super::yaml_validation::Keys;
use crate::model::{Error, Relation, Result, Template};

/// What a node is, by dbt's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// One table of a source.
    Source,
    /// A CSV file in a dbt project.
    Seed,
    /// A SELECT that is evaluated wherever it is referred to.
    Model,
    /// A table of history.
    Snapshot,
    /// A SELECT that nothing refers to.
    Analysis,
    /// A SELECT that should find no rows.
    Test,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Source, Self::Seed, Self::Model, Self::Snapshot, Self::Analysis, Self::Test];

    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The key of its list in YAML files and of its defaults in `dbt_project.yml`.
    pub(super) fn plural(self) -> &'static str {
        self.facts().1
    }

    pub(super) fn config_keys(self) -> &'static Keys {
        self.facts().2
    }

    fn facts(self) -> (&'static str, &'static str, &'static Keys) {
        match self {
            Self::Source => ("source", "sources", &config_keys::SOURCE_CONFIG),
            Self::Seed => ("seed", "seeds", &config_keys::SEED_CONFIG),
            Self::Model => ("model", "models", &config_keys::MODEL_CONFIG),
            Self::Snapshot => ("snapshot", "snapshots", &config_keys::SNAPSHOT_CONFIG),
            Self::Analysis => ("analysis", "analyses", &config_keys::MODEL_CONFIG),
            Self::Test => ("test", "data_tests", &config_keys::TEST_CONFIG),
        }
    }
}

/// One source table, seed, model, snapshot, analysis or test.
pub struct Node {
    pub kind: Kind,
    /// For a source table, `source.table`.
    pub name: String,
    /// dbt's `unique_id`, such as `snapshot.shop.orders`.
    pub id: String,
    /// The project, the folders below the kind's own, and the name.
    pub fqn: Vec<String>,
    /// Its position among the project's nodes.
    pub index: usize,
    pub(super) at: At,
    pub(super) handle: Handle,
    /// Its entry in a YAML file, which is empty if it has none.
    pub(super) entry: Yaml,
    pub(super) body: Body,
    /// What is wrong with its file or its entry, which matters only once something needs it.
    pub(super) fault: Option<Error>,
    pub(super) compiled: OnceLock<Compiled>,
    /// What SQL that names it reads.
    pub(super) relation: OnceLock<Result<Relation>>,
}

pub(super) enum Body {
    Sql(Text),
    /// A source table, with the entry of its source, or a model that is read from an export.
    Table(Yaml),
    /// A seed's file, or the location that a snapshot has for its `relation`.
    Files(String),
    Test(Box<GenericTest>),
}

/// What rendering a node's Jinja tells. After a failure it holds what was learnt until then.
pub(super) struct Compiled {
    pub sql: String,
    pub template: Option<Template>,
    /// With every level of defaults laid under it.
    pub config: Yaml,
    pub parents: Vec<usize>,
    pub error: Option<Error>,
}

impl Node {
    /// The file that defines it, relative to the project's folder.
    pub fn path(&self) -> &str {
        &self.at.file
    }

    pub fn description(&self) -> Option<&str> {
        self.entry.text("description")
    }
}

impl std::fmt::Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} `{}`", self.kind.name(), self.name)
    }
}
