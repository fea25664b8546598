//! Arrow and Parquet with no knowledge of snapshots: reading, splicing, casts and fingerprints.

pub mod cast;
mod chunk;
pub mod fingerprint;
pub mod md5;
pub mod numbers;
mod ordered;
mod ranges;
mod reader;
pub mod spelling;
pub mod times;
pub mod types;
mod writer;

use arrow::array::RecordBatch;

pub use chunk::{Adopted, Chunk, Encoder};
pub use ordered::{ITEM_BYTES, in_order};
pub use reader::{ParquetFile, Span};
pub use writer::{FileWriter, Fingerprints, RowGroup, Seals};

use crate::model::Result;

/// Rows per batch: small enough to stay in cache, large enough that per-batch work does not show.
pub const BATCH_ROWS: usize = 8192;

pub type Batches<'a> = Box<dyn Iterator<Item = Result<RecordBatch>> + Send + 'a>;
