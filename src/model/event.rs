//! What a running command tells whoever is watching.

/// Something that happened while a command ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Something that the user should know, which does not stop the command.
    Warning(String),
    /// A detail for `--verbose`.
    Note(String),
    /// A stretch of work has begun.
    Started {
        /// What is being done.
        task: String,
        /// Its size, in the units of [`Event::Advanced`].
        total: u64,
    },
    /// This much more of the current stretch is done.
    Advanced(u64),
}

/// Receives events, from any thread.
pub type Observer = std::sync::Arc<dyn Fn(Event) + Send + Sync>;
