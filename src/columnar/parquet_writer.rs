//! Assembling a Parquet file from encoded chunks, with its [checksums](super::checksums).

use std::io::{BufWriter, Write};
use std::sync::Arc;

use arrow::datatypes::{Schema, ToByteSlice};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::file::properties::DEFAULT_CREATED_BY;
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};

use super::checksums::{FOOTER_KEY, RowGroupChecksums, footer_checksum};
use super::column_chunk::{Chunk, parquet_schema};
use crate::model::{Error, Result};
use crate::storage::{StorePath, SyncHandle, Upload};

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

/// A row group whose first chunks have been written. Other row groups' chunks may come before its last ones.
#[derive(Default)]
pub struct PartialRowGroup {
    chunks: Vec<ColumnChunkMetaData>,
    checksums: Vec<u64>,
}

impl PartialRowGroup {
    /// How many chunks it has so far.
    pub fn leaves(&self) -> usize {
        self.chunks.len()
    }
}

pub struct FileWriter {
    upload: BufWriter<Box<dyn Upload>>,
    bytes: usize,
    schema: SchemaDescPtr,
    row_groups: Vec<RowGroupMetaData>,
    checksums: Vec<RowGroupChecksums>,
}

pub struct WrittenFile {
    pub footer: ParquetMetaData,
    pub size: u64,
    pub durable: SyncHandle,
}

impl FileWriter {
    pub fn create(place: &StorePath, schema: &Schema) -> Result<Self> {
        let mut writer = Self {
            upload: BufWriter::with_capacity(WRITE_BYTES, place.create()?),
            bytes: 0,
            schema: Arc::new(parquet_schema(schema)?),
            row_groups: Vec::new(),
            checksums: Vec::new(),
        };
        writer.write(b"PAR1").map(|()| writer)
    }

    pub fn rows(&self) -> usize {
        self.row_groups.iter().map(|group| group.num_rows() as usize).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len();
        Ok(self.upload.write_all(bytes).map_err(ParquetError::from)?)
    }

    pub fn append(&mut self, group: RowGroup) -> Result<()> {
        self.complete(PartialRowGroup::default(), group)
    }

    /// Writes the next chunk of a row group.
    pub fn extend(&mut self, group: &mut PartialRowGroup, chunk: &Chunk) -> Result<()> {
        group.chunks.push(relabel(&chunk.metadata, self.schema.column(group.chunks.len()), self.bytes)?);
        group.checksums.push(chunk.checksum);
        self.write(&chunk.pages)
    }

    /// Adds a row group to the file. `rest` has the chunks after those that it was `begun` with.
    pub fn complete(&mut self, mut begun: PartialRowGroup, rest: RowGroup) -> Result<()> {
        rest.chunks.iter().try_for_each(|chunk| self.extend(&mut begun, chunk))?;
        let PartialRowGroup { chunks, checksums } = begun;
        let mut stored = RowGroupChecksums::new(checksums);
        if let Some(Fingerprints { definition, values }) = rest.fingerprints {
            stored.block = Some(self.bytes as u64);
            self.write(stored.block_header(values.to_byte_slice(), definition).as_flattened())?;
            self.write(values.to_byte_slice())?;
        }
        let group = RowGroupMetaData::builder(self.schema.clone())
            .set_ordinal(self.row_groups.len().try_into().map_err(Error::internal)?)
            .set_num_rows(rest.rows as i64)
            .set_file_offset(chunks.first().map_or(0, |chunk| chunk.byte_range().0 as i64))
            .set_total_byte_size(chunks.iter().map(ColumnChunkMetaData::uncompressed_size).sum())
            .set_column_metadata(chunks);
        self.row_groups.push(group.build()?);
        self.checksums.push(stored);
        Ok(())
    }

    /// Starts to make what has been written so far durable, which leaves less to wait for at the end.
    pub fn sync(&mut self) -> Result<SyncHandle> {
        self.upload.get_mut().sync()
    }

    pub fn finish(mut self) -> Result<WrittenFile> {
        let checksums =
            KeyValue::new(FOOTER_KEY.to_owned(), serde_json::to_string(&self.checksums).map_err(Error::internal)?);
        let rows = self.rows() as i64;
        let writer = Some(DEFAULT_CREATED_BY.to_owned());
        let file = FileMetaData::new(1, rows, writer, Some(vec![checksums]), self.schema.clone(), None);
        let footer = ParquetMetaData::new(file, std::mem::take(&mut self.row_groups));
        let mut encoded = Vec::new();
        ParquetMetaDataWriter::new(&mut encoded, &footer).finish()?;
        self.write(&footer_checksum(&encoded))?;
        self.write(&encoded)?;
        self.upload.flush().map_err(ParquetError::from)?;
        Ok(WrittenFile { footer, size: self.bytes as u64, durable: self.upload.get_mut().finish()? })
    }
}

/// Describes a chunk as one of `column` that starts at `offset`. What pointed into its own file, such as an index, is dropped.
fn relabel(chunk: &ColumnChunkMetaData, column: ColumnDescPtr, offset: usize) -> Result<ColumnChunkMetaData> {
    let shift = offset as i64 - chunk.byte_range().0 as i64;
    let mut metadata = ColumnChunkMetaData::builder(column)
        .set_compression_codec(chunk.compression_codec())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset() + shift)
        .set_dictionary_page_offset(chunk.dictionary_page_offset().map(|offset| offset + shift));
    if let Some(statistics) = chunk.statistics() {
        metadata = metadata.set_statistics(statistics.clone());
    }
    if let Some(pages) = chunk.page_encoding_stats() {
        metadata = metadata.set_page_encoding_stats(pages.clone());
    }
    Ok(metadata.build()?)
}
