//! `dbt snapshot` for the lakehouse.

mod cli;
mod columnar;
mod extract;
mod model;
mod ops;
mod project;
mod sql;
mod scd;
mod storage;
mod table;

pub use cli::run_command_line;
