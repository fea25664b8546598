//! One file per command, each told with the parts below.

pub mod artifacts;
pub mod compile;
mod context;
pub mod diff;
pub mod history;
pub mod init;
mod keys;
pub mod log;
mod pairs;
pub mod query;
pub mod relations;
pub mod report;
mod rows;
pub mod runner;
pub mod show;
mod versions;

pub use context::Context;
pub use rows::Rows;
