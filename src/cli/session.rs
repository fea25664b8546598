//! What every command starts from: the global flags, resolved.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use super::args::Global;
use super::console::Console;
use crate::model::{Error, Result};
use crate::ops::Context;
use crate::project::Project;

pub struct Session {
    pub global: Global,
    pub console: Console,
    /// Its observer is the console.
    pub context: Context,
    project: OnceLock<Result<Project>>,
}

impl Session {
    pub fn new(global: Global, console: Console) -> Result<Self> {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let threads = global.threads.map_or(cores, |threads| threads.min(cores));
        rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global().map_err(Error::internal)?;

        let observer = console.clone();
        let mut context = Context::new(chrono::Utc::now().timestamp_micros())
            .with_observer(Arc::new(move |event| observer.observe(event)));
        if let Some(bytes) = global.memory_limit {
            context = context.with_memory_limit(bytes);
        }
        Ok(Self { global, console, context, project: OnceLock::new() })
    }

    /// The project, which is loaded when a command first asks for it.
    pub fn project(&self) -> Result<&Project> {
        let load = || Project::load(&self.global.config, self.global.vars.as_deref());
        self.project.get_or_init(load).as_ref().map_err(Error::clone)
    }
}
