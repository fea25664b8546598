//! One file per command, each told with the parts below.

mod context;

pub use context::Context;
