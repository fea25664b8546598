//! `dbt snapshot` for the lakehouse: merges source extracts into Delta Lake tables that keep their history.
//!
//! Most people use the `lakesnap` command. The library does its main job from Rust: load a [`Project`], run a
//! snapshot, and read the [`Summary`]. It prints nothing, and takes the time of day from its [`Context`].
//!
//! Calls block, and run on their context's threads. From async code, make them on a thread that may block.
//!
//! ```
//! use lakesnap::{Context, Options, Project};
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! std::fs::write(folder.join("prices_2026-01-01.csv"), "sku,price\nA,10\nB,20\n")?;
//! std::fs::write(folder.join("prices_2026-01-02.csv"), "sku,price\nA,12\nB,20\n")?;
//! let config = "
//! snapshots:
//!   - name: prices
//!     relation: prices_{as_of}.csv
//!     config: {unique_key: sku, strategy: check, check_cols: all}";
//! std::fs::write(folder.join("snapshots.yml"), config)?;
//!
//! let project = Project::load(folder.join("snapshots.yml"), None)?;
//! let context = Context::new(chrono::Utc::now().timestamp_micros());
//! let summary = project.snapshot("prices", &Options::default(), &context)?;
//!
//! let counts = summary.extracts[1].applied.counts;
//! assert_eq!((counts.changed, counts.unchanged), (1, 1));
//! assert_eq!(summary.version, Some(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod catalog;
mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod columnar;
mod commands;
mod context;
mod dbt;
mod engine;
mod extract;
#[cfg(test)]
mod fuzz;
mod history;
mod model;
mod parallel;
mod project;
mod runtime;
mod scd;
mod sql;
mod storage;
mod table;
mod values;

pub use cli::run_command_line;
pub use commands::snapshot::{Masked, Options, Replayed, Report, Summary};
pub use context::Context;
pub use model::{Endpoint, Error, ErrorKind, Event, Micros, Observer, Result, Tls};
pub use table::{Applied, Counts, InputVersion, Provenance};

/// A project file, with the dbt files beside it.
pub struct Project(project::Project);

impl Project {
    /// Reads the project file at `config`. `vars` holds the values of `var()`, as a YAML or JSON mapping.
    pub fn load(config: impl AsRef<std::path::Path>, vars: Option<&str>) -> Result<Self> {
        project::Project::load(config.as_ref(), vars).map(Self)
    }

    /// The names of its enabled snapshots, each after the snapshots that it reads.
    pub fn snapshots(&self, context: &Context) -> Result<Vec<String>> {
        let nodes = self.0.select(&project::Selection::default(), &[project::Kind::Snapshot], &context.observer)?;
        Ok(nodes.into_iter().map(|node| node.name.clone()).collect())
    }

    /// Applies a snapshot's pending extracts, oldest first. After an error, those before it stay applied.
    pub fn snapshot(&self, name: &str, options: &Options, context: &Context) -> Result<Summary> {
        let snapshot = context.runtime.enter(|| commands::snapshot::define(&self.0, name, context))?;
        context.runtime.enter(|| commands::snapshot::run(&snapshot, options, context, &|_| Ok(()), &mut |_| {}))
    }
}
