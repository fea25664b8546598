//! What every command is handed: stores, memory, threads, the clock and an observer.

use std::num::NonZeroUsize;

use crate::engine::Tuning;
use crate::model::{Error, Event, Location, Micros, Observer, Result};
use crate::runtime::Runtime;
use crate::storage::{Budget, Scratch, StorePath, Stores};

/// What a machine is taken to have if it does not say.
const ASSUMED_MEMORY: u64 = 2 << 30;

fn total_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return ASSUMED_MEMORY };
    system.refresh_memory();
    system.total_memory().min(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory))
}

/// The surroundings of one command. Clones share its threads and connections.
#[derive(Clone)]
pub struct Context {
    pub(crate) stores: Stores,
    pub(crate) budget: Budget,
    pub(crate) runtime: Runtime,
    /// The clock, read once per command.
    pub(crate) now: Micros,
    pub(crate) observer: Observer,
    pub(crate) tuning: Tuning,
}

impl Context {
    /// A context at the time `now`, with no observer, all cores, and half of the machine's or the container's memory.
    pub fn new(now: Micros) -> Self {
        Self {
            stores: Stores::default(),
            budget: Budget::new((total_memory() / 2) as usize),
            runtime: Runtime::default(),
            now,
            observer: std::sync::Arc::new(drop),
            tuning: Tuning::default(),
        }
    }

    /// Keeps the process within this many bytes of memory.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// Computes on this many threads.
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { runtime: Runtime::new(threads.get()), stores: Stores::default(), ..self }
    }

    /// Stops every command that runs with this context or a clone of it, now or later. What was committed stays.
    pub fn cancel(&self) {
        self.runtime.cancel();
    }

    /// Sends warnings and progress to `observer`.
    pub fn with_observer(self, observer: Observer) -> Self {
        Self { observer, ..self }
    }

    pub(crate) fn scratch(&self) -> Scratch {
        Scratch::new(&self.budget)
    }

    /// A folder that is deleted when its guard is dropped.
    pub(crate) fn temporary_folder(&self) -> Result<(tempfile::TempDir, StorePath)> {
        // It holds rows, and other users of the machine share its parent.
        let mut private = tempfile::Builder::new();
        private.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let guard =
            private.tempdir().map_err(|error| Error::storage(format!("cannot make a temporary folder: {error}")))?;
        let place = self.stores.place(&Location::new(guard.path().to_string_lossy()))?;
        Ok((guard, place))
    }

    pub(crate) fn warn(&self, message: impl Into<String>) {
        (self.observer)(Event::Warning(message.into()));
    }
}
