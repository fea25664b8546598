//! The vocabulary that every other folder shares: resolved definitions, times, errors and progress events.

mod endpoint;
mod error;
mod event;
mod names;
mod snapshot;
mod source;
pub mod time;

pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Observer};
pub use names::{counted, nearest, normal_name, same_name};
pub use snapshot::{
    ExtractKind, HardDeletes, Input, KeyLimit, MetaColumns, OnLateData, OnSchemaChange, Query, Relation, Rules,
    Snapshot, Strategy,
};
pub use source::{ColumnSpec, FileFormat, Location, RaggedRows, ReadOptions, Source, debezium};
pub use time::Micros;
