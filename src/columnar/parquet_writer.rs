//! Assembling a Parquet file from encoded chunks, with its [checksums](super::checksums).
//!
//! A file is a *body* that never changes, and a *tail*. The tail holds the chunks of the columns that can change, for all
//! row groups, and the footer. So a file with other values in those columns is one copy of a range, and a new tail.

use std::io::{BufWriter, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, ToByteSlice};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::file::properties::DEFAULT_CREATED_BY;
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};
use xxhash_rust::xxh3::xxh3_64;

use super::checksums::{FOOTER_KEY, RowGroupChecksums, footer_checksum};
use super::column_chunk::{Chunk, parquet_schema};
use super::parquet_reader::chunk_range;
use super::{FileChecksums, ParquetFile};
use crate::model::{Error, Result};
use crate::storage::{Budget, Need, StorePath, SyncHandle, Upload};

const WRITE_BYTES: usize = 256 << 10;
const MAGIC: &[u8] = b"PAR1";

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

/// A row group whose body has been written.
struct Started {
    rows: usize,
    chunks: Vec<Placement>,
    checksums: RowGroupChecksums,
}

enum Placement {
    InBody(ColumnChunkMetaData),
    ForTail(Chunk),
}

pub struct FileWriter {
    upload: BufWriter<Box<dyn Upload>>,
    bytes: u64,
    schema: SchemaDescPtr,
    /// The leaf columns that go to the tail.
    tail: Vec<usize>,
    row_groups: Vec<Started>,
    /// The offsets and checksums of the next row group's first chunks, which were written ahead of it.
    ahead: Vec<(u64, u64)>,
}

pub struct WrittenFile {
    pub footer: ParquetMetaData,
    pub size: u64,
    pub durable: SyncHandle,
}

impl FileWriter {
    /// The `tail_columns` must not include the first: Spark finds a row group by the offset of that one's chunk.
    pub fn create(place: &StorePath, schema: &Schema, tail_columns: &[usize], budget: &Budget) -> Result<Self> {
        if tail_columns.contains(&0) {
            return Err(Error::internal("a file's first column was put in its tail"));
        }
        let schema = Arc::new(parquet_schema(schema)?);
        let is_in_tail = |leaf: &usize| tail_columns.contains(&schema.get_column_root_idx(*leaf));
        Ok(Self {
            upload: BufWriter::with_capacity(WRITE_BYTES, place.create(budget)?),
            bytes: 0,
            tail: (0..schema.num_columns()).filter(is_in_tail).collect(),
            schema,
            row_groups: Vec::new(),
            ahead: Vec::new(),
        })
    }

    pub fn rows(&self) -> usize {
        self.row_groups.iter().map(|group| group.rows).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        Ok(self.upload.write_all(bytes).map_err(ParquetError::from)?)
    }

    /// A file that starts with a copy has the magic number of its source.
    fn write_magic_once(&mut self) -> Result<()> {
        if self.bytes == 0 { self.write(MAGIC) } else { Ok(()) }
    }

    fn write_chunk(&mut self, chunk: &Chunk, leaf: usize) -> Result<ColumnChunkMetaData> {
        let metadata = relabel(&chunk.metadata, self.schema.column(leaf), self.bytes)?;
        self.write(&chunk.pages).map(|()| metadata)
    }

    /// Writes the next of the first chunks of a row group, which must be the next one to be appended.
    pub fn write_ahead(&mut self, chunk: &Chunk) -> Result<()> {
        self.write_magic_once()?;
        self.ahead.push((self.bytes, chunk.checksum));
        self.write(&chunk.pages)
    }

    pub fn append(&mut self, group: RowGroup) -> Result<()> {
        self.write_magic_once()?;
        let of_all = group.chunks.iter().map(|chunk| chunk.checksum).collect();
        let mut of_body = Vec::new();
        let mut chunks = Vec::new();
        let ahead = std::mem::take(&mut self.ahead);
        for (leaf, chunk) in group.chunks.into_iter().enumerate() {
            if self.tail.contains(&leaf) {
                chunks.push(Placement::ForTail(chunk));
                continue;
            }
            of_body.push(chunk.checksum);
            chunks.push(Placement::InBody(match ahead.get(leaf) {
                None => self.write_chunk(&chunk, leaf)?,
                Some((offset, checksum)) if *checksum == chunk.checksum => {
                    relabel(&chunk.metadata, self.schema.column(leaf), *offset)?
                }
                Some(_) => return Err(Error::internal("another chunk was written ahead in this one's place")),
            }));
        }
        let checksums = RowGroupChecksums { checksum: xxh3_64(of_body.to_byte_slice()), block: None, chunks: of_all };
        self.row_groups.push(Started { rows: group.rows, chunks, checksums });
        group.fingerprints.map_or(Ok(()), |values| self.set_fingerprints(self.row_groups.len() - 1, &values))
    }

    /// Adds all the row groups of a file with the same columns. Its body is copied unread, along with its checksums.
    pub fn append_file(&mut self, file: &ParquetFile, checksums: &FileChecksums) -> Result<()> {
        let groups = file.footer().row_groups();
        let chunks = groups.iter().flat_map(|group| group.columns().iter().enumerate());
        let fixed = chunks.filter(|(leaf, _)| !self.tail.contains(leaf)).map(|(_, chunk)| chunk_range(chunk));
        let blocks = (0..groups.len()).filter_map(|row_group| checksums.block_range(file, row_group));
        let start = if self.bytes == 0 { 0 } else { MAGIC.len() as u64 };
        let body = start..fixed.chain(blocks).map(|range| range.end).fold(start, u64::max);
        let moved_to = self.bytes;
        let moved = |offset: u64| offset - start + moved_to;
        for (row_group, (group, stored)) in groups.iter().zip(checksums.row_groups.iter()).enumerate() {
            let place = |(leaf, chunk): (usize, &ColumnChunkMetaData)| match chunk_range(chunk) {
                range if range.end > body.end => checksums.checked_chunk(file, row_group, leaf).map(Placement::ForTail),
                range => relabel(chunk, self.schema.column(leaf), moved(range.start)).map(Placement::InBody),
            };
            self.row_groups.push(Started {
                rows: group.num_rows() as usize,
                chunks: group.columns().iter().enumerate().map(place).collect::<Result<_>>()?,
                checksums: RowGroupChecksums { block: stored.block.map(moved), ..stored.clone() },
            });
        }
        self.copy(file, body)
    }

    /// The store copies what it can of a range, and the rest passes through here.
    fn copy(&mut self, file: &ParquetFile, range: Range<u64>) -> Result<()> {
        self.upload.flush().map_err(ParquetError::from)?;
        let middle = range.start + self.upload.get_ref().bytes_before_copy(file.object(), range.end - range.start);
        file.prefetch(Some(range.start..middle), Need::Now);
        for start in (range.start..middle).step_by(WRITE_BYTES) {
            self.write(&file.bytes(start..middle.min(start + WRITE_BYTES as u64))?)?;
        }
        if middle < range.end {
            self.upload.flush().map_err(ParquetError::from)?;
            self.upload.get_mut().copy(file.object(), middle..range.end)?;
            self.bytes += range.end - middle;
        }
        Ok(())
    }

    /// Gives a row group other values in the columns of the tail: one chunk for each of their leaves.
    pub fn set_tail(&mut self, row_group: usize, chunks: Vec<Chunk>) {
        let group = &mut self.row_groups[row_group];
        for (leaf, chunk) in itertools::zip_eq(&self.tail, chunks) {
            group.checksums.chunks[*leaf] = chunk.checksum;
            group.chunks[*leaf] = Placement::ForTail(chunk);
        }
    }

    /// Gives a row group a new block of fingerprints.
    pub fn set_fingerprints(&mut self, row_group: usize, fingerprints: &Fingerprints) -> Result<()> {
        let values = fingerprints.values.to_byte_slice();
        let checksums = &mut self.row_groups[row_group].checksums;
        checksums.block = Some(self.bytes);
        let header = checksums.block_header(values, fingerprints.definition);
        self.write(header.as_flattened())?;
        self.write(values)
    }

    /// Starts to make what has been written so far durable, which leaves less to wait for at the end.
    pub fn sync(&mut self) -> Result<SyncHandle> {
        self.upload.get_mut().sync()
    }

    /// Writes a row group's share of the tail.
    fn complete(&mut self, group: Started, ordinal: usize) -> Result<(RowGroupMetaData, RowGroupChecksums)> {
        let place = |(leaf, placement)| match placement {
            Placement::InBody(metadata) => Ok(metadata),
            Placement::ForTail(chunk) => self.write_chunk(&chunk, leaf),
        };
        let chunks = group.chunks.into_iter().enumerate().map(place).collect::<Result<Vec<_>>>()?;
        let metadata = RowGroupMetaData::builder(self.schema.clone())
            .set_ordinal(ordinal.try_into().map_err(Error::internal)?)
            .set_num_rows(group.rows as i64)
            .set_file_offset(chunks.first().map_or(0, |chunk| chunk.byte_range().0 as i64))
            .set_total_byte_size(chunks.iter().map(ColumnChunkMetaData::uncompressed_size).sum())
            .set_column_metadata(chunks);
        Ok((metadata.build()?, group.checksums))
    }

    pub fn finish(mut self) -> Result<WrittenFile> {
        self.write_magic_once()?;
        let rows = self.rows() as i64;
        let started = std::mem::take(&mut self.row_groups).into_iter().enumerate();
        let (row_groups, checksums): (Vec<_>, Vec<_>) =
            started.map(|(ordinal, group)| self.complete(group, ordinal)).collect::<Result<_>>()?;
        let checksums =
            KeyValue::new(FOOTER_KEY.to_owned(), serde_json::to_string(&checksums).map_err(Error::internal)?);
        let writer = Some(DEFAULT_CREATED_BY.to_owned());
        // Spark 3 refuses dates before 1582 unless this says that they are in the proleptic calendar.
        let calendar = KeyValue::new("org.apache.spark.version".to_owned(), "3.5.0".to_owned());
        let file = FileMetaData::new(1, rows, writer, Some(vec![checksums, calendar]), self.schema.clone(), None);
        let footer = ParquetMetaData::new(file, row_groups);
        let mut encoded = Vec::new();
        ParquetMetaDataWriter::new(&mut encoded, &footer).finish()?;
        self.write(&footer_checksum(&encoded))?;
        self.write(&encoded)?;
        self.upload.flush().map_err(ParquetError::from)?;
        Ok(WrittenFile { footer, size: self.bytes, durable: self.upload.get_mut().finish()? })
    }
}

/// Describes a chunk as one of `column` that starts at `offset`. What pointed into its own file, such as an index, is dropped.
pub(super) fn relabel(chunk: &ColumnChunkMetaData, column: ColumnDescPtr, offset: u64) -> Result<ColumnChunkMetaData> {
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
