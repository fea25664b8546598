//! The vocabulary that every other folder shares: resolved definitions, times, errors and progress events.

mod catalog;
mod dialect;
mod endpoint;
mod error;
mod event;
mod names;
pub mod secrets;
mod snapshot;
mod source;
mod template;
pub mod time;

pub use catalog::{Catalog, Descriptions, Listing};
pub use dialect::{Dialect, SqlFunction, SqlSettings};
pub use endpoint::{CLUSTER_TOKEN_VARIABLE, Endpoint, Tls};
pub use error::{Error, ErrorKind, HIDDEN, Result};
pub use event::{Event, Observer};
pub use names::{counted, nearest, normal_name, same_name};
pub use snapshot::{
    ExtractKind, HardDeletes, Input, KeyLimit, MetaColumns, OnLateData, OnSchemaChange, OverwriteCols, Query, Relation,
    Rules, Snapshot, Strategy,
};
pub use source::{
    ColumnSpec, FileFormat, Location, Mask, RaggedRows, ReadOptions, Source, StoredMask, StoredMasks, debezium,
};
pub use template::{Answer, Answerer, Question, Template};
pub use time::Micros;
