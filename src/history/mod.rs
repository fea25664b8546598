//! Reading a stored history: its versions by key or by time, as rows or as the relations of a query.

pub mod change_rows;
pub mod commit_diff;
pub mod key_join;
pub mod keys;
pub mod relations;
mod rows;
mod seeds;
pub mod version_scan;

pub use rows::Rows;
