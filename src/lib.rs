//! `dbt snapshot` for the lakehouse.

mod cli;
mod columnar;
mod engine;
mod extract;
mod model;
mod ops;
mod project;
mod scd;
mod sql;
mod storage;
mod table;

pub use cli::run_command_line;
