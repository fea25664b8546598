//! What every command starts from: the global flags, resolved.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::args::Global;
use super::console::Console;
use crate::context::Context;
use crate::model::{Error, Location, Result};
use crate::project::{Kind, Project};

pub struct Session {
    pub global: Global,
    pub console: Console,
    /// Its observer is the console.
    pub context: Context,
    project: OnceLock<Result<Project>>,
}

impl Session {
    pub fn new(global: Global, console: Console) -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let threads = global.threads.map_or(cores, |threads| threads.min(cores));
        let observer = console.clone();
        let mut context = Context::new(chrono::Utc::now().timestamp_micros())
            .with_threads(threads)
            .with_observer(Arc::new(move |event| observer.observe(event)));
        if let Some(bytes) = global.memory_limit {
            context = context.with_memory_limit(bytes);
        }
        context.runtime.make_default();
        context.tuning = global.tuning.clone().unwrap_or_default();
        Self { global, console, context, project: OnceLock::new() }
    }

    /// The project, which is loaded when a command first asks for it.
    pub fn project(&self) -> Result<&Project> {
        let load = || Project::load(&self.global.config, self.global.vars.as_deref());
        self.project.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// The project that `name` would be a node of. A path or a URL needs none, nor does a folder with none beside it.
    pub fn project_naming(&self, name: &str) -> Result<Option<&Project>> {
        let is_place = name.contains('/') || !self.global.config.exists() && Path::new(name).is_dir();
        (!is_place).then(|| self.project()).transpose()
    }

    /// The table that `NAME` stands for: a snapshot's, or the one at a path or URL.
    pub fn table(&self, name: &str) -> Result<Location> {
        let Some(project) = self.project_naming(name)? else { return Ok(Location::new(name)) };
        match project.table_of(name)? {
            Some(table) => Ok(table),
            None if Path::new(name).is_dir() => Ok(Location::new(name)),
            None => project.snapshot(name).map(|snapshot| snapshot.table),
        }
    }

    /// The tables of `names`, each with its name, or those of all the project's snapshots.
    pub fn tables(&self, names: &[String]) -> Result<Vec<(String, Location)>> {
        let mut names = names.to_vec();
        if names.is_empty() {
            names.extend(self.project()?.all(Kind::Snapshot).map(|node| node.name.clone()));
        }
        names.iter().map(|name| Ok((Location::new(name).to_string(), self.table(name)?))).collect()
    }
}
