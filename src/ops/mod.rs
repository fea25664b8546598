//! One file per command, each told with the parts below.

pub mod artifacts;
pub mod build;
pub mod cluster;
pub mod compile;
mod context;
pub mod diff;
pub mod erase;
pub mod freshness;
pub mod history;
pub mod import;
pub mod init;
mod keys;
pub mod log;
mod pairs;
pub mod query;
pub mod relations;
pub mod repair;
pub mod report;
mod retry;
pub mod rollback;
mod rows;
pub mod runner;
pub mod show;
pub mod snapshot;
pub mod test;
#[cfg(test)]
mod tests;
pub mod vacuum;
pub mod verify;
mod versions;

pub use context::Context;
pub use rows::Rows;
