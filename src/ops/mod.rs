//! One file per command, each told with the parts below.

pub mod artifacts;
pub mod compile;
mod context;
pub mod runner;

pub use context::Context;
