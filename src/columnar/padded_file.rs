//! Writing a Parquet file in memory that takes the place of another, whose size is on record.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::model::Result;

const GROUP_BYTES: usize = 16 << 20;

/// The result has `size` bytes, unless the rows need more.
pub fn padded_file(
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    size: usize,
) -> Result<Vec<u8>> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema, options)?;
    for batch in batches {
        writer.write(&batch?)?;
        if writer.in_progress_size() >= GROUP_BYTES {
            writer.flush()?;
        }
    }
    let mut bytes = writer.into_inner()?;
    // A Parquet file ends with its footer, the footer's length, and a magic number. Nothing points past its pages.
    let footer_bytes = u32::from_le_bytes(bytes[bytes.len() - 8..].as_chunks().0[0]) as usize + 8;
    let footer = bytes.split_off(bytes.len() - footer_bytes);
    bytes.resize(bytes.len().max(size.saturating_sub(footer_bytes)), 0);
    bytes.extend(footer);
    Ok(bytes)
}
