//! DataFusion: compiling expressions, and running SELECTs over the tables that it is handed.

mod check;
mod dialect;
mod errors;
mod expression;
mod memory;
mod microseconds;
mod models;
mod names;
mod planner;
mod primitives;
mod scan;
mod select;
mod session;
mod stored_rows;

pub use check::check;
pub use dialect::types::warehouse_name;
pub use expression::{Expression, constant_time, no_column};
pub use names::{computes_with, mentions, one_query};
pub use scan::Scan;
pub use select::{Select, Table, columns, select};
