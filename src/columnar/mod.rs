//! Arrow and Parquet with no knowledge of snapshots: reading, splicing, checksums and fingerprints.

mod byte_ranges;
mod checksums;
mod column_chunk;
mod cut_rows;
mod dictionary;
pub mod fingerprint;
mod padded_file;
mod parquet_reader;
mod parquet_writer;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;

pub use checksums::FileChecksums;
pub use column_chunk::{Chunk, CopiedChunk, Encoder};
pub use padded_file::padded_file;
pub use parquet_reader::{ParquetFile, Span};
pub use parquet_writer::{FileWriter, Fingerprints, RowGroup};

use crate::model::Result;

/// Rows per batch: small enough to stay in cache, large enough that per-batch work does not show.
pub const BATCH_ROWS: usize = 8192;

/// Roughly the most that one batch of wide rows should decode to.
const BATCH_BYTES: usize = 4 << 20;
/// What a decoded value takes, even if it is NULL.
const CELL_BYTES: usize = 12;

/// How many rows make a batch, if they have this many leaf columns and are known to take at least `row_bytes` each.
pub fn batch_rows(leaves: usize, row_bytes: usize) -> usize {
    (BATCH_BYTES / row_bytes.max(leaves * CELL_BYTES).max(1)).clamp(1, BATCH_ROWS)
}

pub type Batches<'a> = Box<dyn Iterator<Item = Result<RecordBatch>> + Send + 'a>;

/// A few views keep alive the whole pages that they point into, so rows that are to be kept have their bytes copied out.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(|values| match values.data_type() {
        DataType::Utf8View => Arc::new(values.as_string_view().gc()) as ArrayRef,
        DataType::BinaryView => Arc::new(values.as_binary_view().gc()),
        _ => values.clone(),
    });
    Ok(RecordBatch::try_new(batch.schema(), columns.collect())?)
}
