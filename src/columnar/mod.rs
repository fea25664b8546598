//! Arrow and Parquet with no knowledge of snapshots: reading, splicing, casts and fingerprints.

mod ordered;
pub mod cast;
pub mod numbers;
pub mod spelling;
pub mod times;
pub mod types;
mod chunk;
pub mod fingerprint;
mod ranges;
mod writer;
mod reader;

use arrow::array::RecordBatch;

pub use ordered::in_order;
pub use chunk::{Adopted, Chunk, Encoder};
pub use writer::{FileWriter, Fingerprints, RowGroup, Seals};
pub use reader::{ParquetFile, Span};

use crate::model::Result;

/// Rows per batch: small enough to stay in cache, large enough that per-batch work does not show.
pub const BATCH_ROWS: usize = 8192;

pub type Batches<'a> = Box<dyn Iterator<Item = Result<RecordBatch>> + Send + 'a>;
