//! Assembling a Parquet file from chunks, with a checksum and a block of fingerprints for each row group.
//!
//! A block follows its row group, where other readers never look. The footer says where the blocks are, and
//! its own checksum stands just before it.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use arrow::datatypes::{Schema, ToByteSlice};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, ParquetMetaData};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnDescPtr;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use super::chunk::{Chunk, parquet_schema};
use super::{ParquetFile, reader};
use crate::model::Result;
use crate::storage::{Pending, Place, Upload};

const FOOTER_KEY: &str = "lakesnap.row_groups";
const BLOCK_MAGIC: &[u8; 8] = b"LSNAPFP1";
/// The magic number and the checksum.
const BLOCK_HEADER_BYTES: usize = 16;
const WRITE_BYTES: usize = 256 << 10;

pub struct RowGroup {
    pub rows: usize,
    /// One for each leaf column of the file.
    pub chunks: Vec<Chunk>,
    pub fingerprints: Option<Fingerprints>,
}

pub struct Fingerprints {
    /// Identifies what was hashed.
    pub definition: u64,
    pub values: Vec<u64>,
}

/// What the footer holds for each row group.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Seal {
    checksum: u64,
    block: Option<u64>,
}

/// The checksum covers the definition and the row group, so a block never passes for another's.
fn block_checksum(values: &[u8], definition: u64, group_checksum: u64) -> [u8; 8] {
    xxh3_64_with_seed(values, definition ^ group_checksum).to_le_bytes()
}

struct Checksummed {
    upload: BufWriter<Box<dyn Upload>>,
    hasher: Xxh3Default,
    /// Holds the footer back until its checksum has been written.
    footer: Option<Vec<u8>>,
}

impl Write for Checksummed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        match &mut self.footer {
            Some(footer) => footer.write(bytes),
            None => self.upload.write_all(bytes).map(|()| bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct FileWriter {
    writer: SerializedFileWriter<Checksummed>,
    seals: Vec<Seal>,
}

pub struct WrittenFile {
    pub footer: ParquetMetaData,
    pub size: u64,
    pub durable: Pending,
}

impl FileWriter {
    pub fn create(place: &Place, schema: &Schema) -> Result<Self> {
        let output = Checksummed {
            upload: BufWriter::with_capacity(WRITE_BYTES, place.create()?),
            hasher: Xxh3Default::new(),
            footer: None,
        };
        let properties =
            WriterProperties::builder().set_statistics_enabled(parquet::file::properties::EnabledStatistics::Chunk);
        let properties = Arc::new(properties.set_offset_index_disabled(true).build());
        let writer = SerializedFileWriter::new(output, parquet_schema(schema)?.root_schema_ptr(), properties)?;
        Ok(Self { writer, seals: Vec::new() })
    }

    pub fn rows(&self) -> usize {
        self.writer.flushed_row_groups().iter().map(|group| group.num_rows() as usize).sum()
    }

    pub fn bytes(&self) -> usize {
        self.writer.bytes_written()
    }

    /// The checksum of what was written since the last call.
    fn take_checksum(&mut self) -> Result<u64> {
        self.writer.flush().map_err(parquet::errors::ParquetError::from)?;
        Ok(std::mem::take(&mut self.writer.inner_mut().hasher).digest())
    }

    pub fn append(&mut self, group: RowGroup) -> Result<()> {
        self.take_checksum()?;
        let columns = self.writer.schema_descr().columns().to_vec();
        let mut writer = self.writer.next_row_group()?;
        for (chunk, column) in group.chunks.into_iter().zip(columns) {
            match chunk {
                Chunk::Encoded(chunk) => chunk.append_to_row_group(&mut writer)?,
                Chunk::Copied(bytes, metadata) => {
                    writer.append_column(&bytes, relabel(&metadata, column, group.rows)?)?
                }
            }
        }
        writer.close()?;
        let mut seal = Seal { checksum: self.take_checksum()?, block: None };
        if let Some(Fingerprints { definition, values }) = group.fingerprints {
            seal.block = Some(self.writer.bytes_written() as u64);
            let values = values.to_byte_slice();
            for bytes in [BLOCK_MAGIC, &block_checksum(values, definition, seal.checksum), values] {
                self.writer.write_all(bytes).map_err(parquet::errors::ParquetError::from)?;
            }
        }
        self.seals.push(seal);
        Ok(())
    }

    pub fn finish(mut self) -> Result<WrittenFile> {
        let seals = serde_json::to_string(&self.seals).map_err(crate::model::Error::internal)?;
        self.writer.append_key_value_metadata(KeyValue::new(FOOTER_KEY.to_owned(), seals));
        self.take_checksum()?;
        self.writer.inner_mut().footer = Some(Vec::new());
        let footer = self.writer.finish()?;
        let size = self.writer.bytes_written() as u64 + 8;
        let Checksummed { upload, hasher, footer: encoded } = self.writer.inner_mut();
        let tail = [&hasher.digest().to_le_bytes(), encoded.as_deref().unwrap_or_default()].concat();
        upload.write_all(&tail).and_then(|()| upload.flush()).map_err(parquet::errors::ParquetError::from)?;
        Ok(WrittenFile { footer, size, durable: upload.get_mut().finish()? })
    }
}

/// Describes copied bytes as a chunk of `column` that starts at offset 0.
fn relabel(chunk: &ColumnChunkMetaData, column: ColumnDescPtr, rows: usize) -> Result<ColumnCloseResult> {
    let start = chunk.byte_range().0 as i64;
    let mut metadata = ColumnChunkMetaData::builder(column)
        .set_compression_codec(chunk.compression_codec())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset() - start)
        .set_dictionary_page_offset(chunk.dictionary_page_offset().map(|offset| offset - start));
    if let Some(statistics) = chunk.statistics() {
        metadata = metadata.set_statistics(statistics.clone());
    }
    Ok(ColumnCloseResult {
        bytes_written: chunk.compressed_size() as u64,
        rows_written: rows as u64,
        metadata: metadata.build()?,
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    })
}

/// The checksums and fingerprint blocks of a file that [`FileWriter`] wrote.
#[derive(Clone)]
pub struct Seals(Vec<Seal>);

impl Seals {
    pub fn of(file: &ParquetFile) -> Result<Self> {
        // A file ends with its footer, the footer's length, and a magic number.
        let size = file.object().size();
        let length = u32::from_le_bytes(file.bytes(size - 8..size)?.as_chunks().0[0]);
        let tail = file.bytes(size.saturating_sub(u64::from(length) + 16)..size)?;
        if tail[..8] != xxh3_64(&tail[8..]).to_le_bytes() {
            return Err(reader::damaged(file.object(), "its footer fails its checksum"));
        }
        let seals = file.footer_value(FOOTER_KEY).and_then(|text| serde_json::from_str::<Vec<Seal>>(text).ok());
        let seals = seals.filter(|seals| seals.len() == file.footer().num_row_groups());
        seals.map(Self).ok_or_else(|| reader::damaged(file.object(), "its footer has lost its checksums"))
    }

    /// A row group's stored chunks, checked against its checksum.
    pub fn chunks(&self, file: &ParquetFile, row_group: usize) -> Result<Vec<Chunk>> {
        file.expect_row_group(row_group);
        let mut hasher = Xxh3Default::new();
        let mut chunks = Vec::new();
        for metadata in file.footer().row_group(row_group).columns() {
            let bytes = file.chunk_bytes(metadata)?;
            hasher.update(&bytes);
            chunks.push(Chunk::Copied(bytes, Box::new(metadata.clone())));
        }
        if hasher.digest() != self.0[row_group].checksum {
            return Err(reader::damaged(file.object(), format!("row group {row_group} fails its checksum")));
        }
        Ok(chunks)
    }

    /// `None` if the block is missing, damaged, or of another definition.
    pub fn fingerprints(&self, file: &ParquetFile, row_group: usize, definition: u64) -> Result<Option<Vec<u64>>> {
        let (seal, rows) = (self.0[row_group], file.footer().row_group(row_group).num_rows() as u64);
        let range =
            seal.block.map(|start| start..start.saturating_add(BLOCK_HEADER_BYTES as u64 + rows.saturating_mul(8)));
        let Some(range) = range.filter(|range| range.end <= file.object().size()) else { return Ok(None) };
        let block = file.bytes(range)?;
        let (header, values) = block.split_at(BLOCK_HEADER_BYTES);
        let is_intact = header == [*BLOCK_MAGIC, block_checksum(values, definition, seal.checksum)].as_flattened();
        Ok(is_intact.then(|| values.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect()))
    }
}
