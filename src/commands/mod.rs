//! The commands on one snapshot or table, a module for each. `dbt` has those that run a project's graph.

pub mod changes;
pub mod cluster;
mod commit;
mod conflict_retry;
pub mod diff;
pub mod erase;
mod expiry;
pub mod history;
pub mod import;
pub mod init;
pub mod log;
pub mod query;
pub mod repair;
pub mod report;
mod rewind;
pub mod rollback;
pub mod show;
pub mod snapshot;
#[cfg(test)]
mod tests;
pub mod vacuum;
pub mod verify;
