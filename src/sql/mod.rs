//! DataFusion: compiling expressions, and running SELECTs over the tables that it is handed.

mod errors;
mod expression;
mod memory;
mod microseconds;
mod names;
mod scan;
mod select;

pub use expression::{Expression, constant_time, no_column};
pub use names::computes_with;
pub use scan::Scan;
pub use select::{Select, Table, select};
