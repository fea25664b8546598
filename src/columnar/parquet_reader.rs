//! Reading chosen rows and columns of a Parquet file.

use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, GenericByteViewArray, MAX_INLINE_VIEW_LEN, RecordBatch};
use arrow::datatypes::{ByteViewType, DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use bytes::Bytes;
use itertools::Itertools;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::column::page::PageReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;
use parquet::schema::types::ColumnDescPtr;
use serde::{Deserialize, Serialize};

use super::byte_ranges::Ranges;
use super::{BATCH_BYTES, Batches, Chunk, batch_rows};
use crate::model::time::DAY;
use crate::model::{Error, Result};
use crate::storage::{Need, Object, Scratch};
use crate::values::calendar::{FIRST_INSTANT, LAST_INSTANT, LegacyCalendar};
use crate::values::seen::Seen;

/// Offsets within a row group are 32-bit numbers.
const MOST_GROUP_ROWS: i64 = i32::MAX as i64;
/// More than runs of equal values can achieve.
const MOST_ROWS_PER_BYTE: i64 = 1 << 20;
/// How many rows show the width of values whose encoding hides it.
const PROBE_ROWS: usize = 16;
/// The fewest chosen rows that are worth a batch.
const LEAST_CHOSEN_ROWS: usize = 256;

/// Consecutive rows of one row group: the unit of parallel work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub row_group: usize,
    /// Counted within the row group.
    pub rows: Range<usize>,
    /// The number of its first row in the file, from 0.
    pub first_row: u64,
}

/// An open Parquet file. Clones share the footer and what was fetched.
#[derive(Clone)]
pub struct ParquetFile {
    ranges: Ranges,
    metadata: ArrowReaderMetadata,
}

pub(super) fn damaged(object: &Object, cause: impl Display) -> Error {
    Error::refused(format!("{} is damaged, cut off or not Parquet: {cause}", object.place))
        .hint("nothing was written; replace the file with a whole copy")
}

/// Runs the decoder, which reports bad bytes as an error or a panic, and storage failures as text.
fn decode<T, E: Display>(ranges: &Ranges, step: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(step)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its pages do not decode".to_owned(),
    };
    Err(ranges.failure().unwrap_or_else(|| damaged(ranges.object(), cause)))
}

impl ParquetFile {
    pub fn open(object: Object, scratch: &Scratch) -> Result<Self> {
        Self::open_and_prefetch(object, 0, scratch)
    }

    /// Starts to fetch so many of the first bytes of a remote file too, without waiting for its footer.
    pub fn open_and_prefetch(object: Object, first_bytes: u64, scratch: &Scratch) -> Result<Self> {
        let size = object.size();
        let ranges = Ranges::open(object, scratch)?;
        ranges.prefetch(0..first_bytes, Need::Later);
        let metadata = decode(&ranges, || {
            let footer = Arc::new(regular(ParquetMetaDataReader::new().parse_and_finish(&ranges)?)?);
            let plain = ArrowReaderMetadata::try_new(footer.clone(), ArrowReaderOptions::new())?;
            let leaves = &mut footer.file_metadata().schema_descr().columns().iter();
            let fields: Vec<_> = plain.schema().fields().iter().map(|field| preferred(field, true, leaves)).collect();
            ArrowReaderMetadata::try_new(
                footer.clone(),
                ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields))),
            )
        })?;
        let most_rows = MOST_GROUP_ROWS.min((size as i64).saturating_mul(MOST_ROWS_PER_BYTE));
        if let Some(group) = metadata.metadata().row_groups().iter().find(|group| group.num_rows() > most_rows) {
            return Err(damaged(ranges.object(), format!("a row group claims {} rows", group.num_rows())));
        }
        Ok(Self { ranges, metadata })
    }

    pub fn object(&self) -> &Object {
        self.ranges.object()
    }

    /// The file's own types, except that top-level text and bytes are views and INT96 is UTC microseconds.
    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    pub fn footer(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    pub fn footer_value(&self, key: &str) -> Option<&str> {
        let pair = self.footer().file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?;
        Some(pair.value.as_deref().unwrap_or_default())
    }

    /// Every row, with each row group cut evenly into as few spans as hold at most this many rows and stored bytes.
    pub fn spans(&self, max_rows: usize, max_bytes: usize) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut first_row = 0;
        for (row_group, group) in self.footer().row_groups().iter().enumerate() {
            let rows = group.num_rows().max(0) as usize;
            let count = rows.div_ceil(max_rows).max((group.compressed_size().max(0) as usize).div_ceil(max_bytes));
            let step = rows.div_ceil(count.max(1)).max(1);
            spans.extend((0..rows).step_by(step).map(|start| Span {
                row_group,
                rows: start..rows.min(start + step),
                first_row: first_row + start as u64,
            }));
            first_row += rows as u64;
        }
        spans
    }

    /// About how many bytes of the file a span takes.
    pub fn stored_bytes(&self, span: &Span) -> usize {
        let Some(group) = self.footer().row_groups().get(span.row_group) else { return 0 };
        (group.compressed_size().max(0) as f64 * span.rows.len() as f64 / group.num_rows().max(1) as f64) as usize
    }

    /// Whether one page of each column comes to more than `bytes`, judging by the first pages of the largest row group.
    pub fn has_pages_over(&self, bytes: usize) -> Result<bool> {
        let size = |chunk: &ColumnChunkMetaData| chunk.uncompressed_size().max(0) as f64;
        let total = |group: &&RowGroupMetaData| group.columns().iter().map(size).sum::<f64>() as usize;
        let largest = self.footer().row_groups().iter().max_by_key(total);
        let Some(group) = largest.filter(|group| total(group) > bytes && group.num_rows() > 0) else {
            return Ok(false);
        };
        let page_bytes = |chunk: &ColumnChunkMetaData| {
            let mut pages =
                SerializedPageReader::new(self.ranges.clone().into(), chunk, group.num_rows() as usize, None)?;
            if pages.peek_next_page()?.is_some_and(|page| page.is_dict) {
                pages.skip_next_page()?;
            }
            let values = pages.peek_next_page()?.and_then(|page| page.num_levels).unwrap_or(0);
            Ok::<_, ParquetError>(size(chunk) * values as f64 / chunk.num_values().max(1) as f64)
        };
        Ok(decode(&self.ranges, || group.columns().iter().map(page_bytes).sum::<Result<f64, _>>())? > bytes as f64)
    }

    /// The chunks that store one top-level column in a row group: one, unless it is nested.
    pub fn chunks(&self, row_group: usize, column: usize) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let schema = self.metadata.parquet_schema();
        let chunks = self.footer().row_group(row_group).columns();
        // Unless some column is nested, a column's number is that of its leaf.
        let is_flat = schema.columns().get(column).is_some_and(|leaf| leaf.path().parts().len() == 1)
            && schema.get_column_root_idx(column) == column;
        let leaves = (if is_flat { column } else { 0 }..chunks.len())
            .skip_while(move |leaf| schema.get_column_root_idx(*leaf) < column);
        leaves.take_while(move |leaf| schema.get_column_root_idx(*leaf) == column).map(|leaf| &chunks[leaf])
    }

    pub fn bytes(&self, range: Range<u64>) -> Result<Bytes> {
        self.ranges.read(range)
    }

    pub(super) fn copy_chunk(&self, metadata: ColumnChunkMetaData) -> Result<Chunk> {
        let range = decode(&self.ranges, || Ok::<_, Error>(chunk_range(&metadata)))?;
        Ok(Chunk::new(self.bytes(range)?, metadata))
    }

    /// The numbers of the leaf columns that store some top-level columns, ascending.
    pub fn leaves(&self, columns: &[usize]) -> Vec<usize> {
        let schema = self.metadata.parquet_schema();
        let mask = ProjectionMask::roots(schema, columns.iter().copied());
        (0..schema.num_columns()).filter(|leaf| mask.leaf_included(*leaf)).collect()
    }

    /// The least and greatest value of a signed integer column in a row group, as the file's writer states them.
    pub fn stated_bounds(&self, row_group: usize, column: usize) -> Option<RangeInclusive<i64>> {
        let chunk = self.chunks(row_group, column).next();
        match chunk.filter(|_| self.schema().field(column).data_type().is_signed_integer())?.statistics()? {
            Statistics::Int32(stated) => Some(i64::from(*stated.min_opt()?)..=i64::from(*stated.max_opt()?)),
            Statistics::Int64(stated) => Some(*stated.min_opt()?..=*stated.max_opt()?),
            _ => None,
        }
    }

    /// Whether the statistics show that a column of dates or microseconds stays within the years 1 to 9999.
    pub fn has_usual_times(&self, row_group: usize, column: usize) -> bool {
        let usual = |least: Option<i64>, greatest: Option<i64>| {
            least.is_some_and(|time| time >= FIRST_INSTANT) && greatest.is_some_and(|time| time <= LAST_INSTANT)
        };
        let of_day = |day: Option<&i32>| Some(i64::from(*day?).saturating_mul(DAY));
        self.chunks(row_group, column).all(|chunk| match chunk.statistics() {
            _ if !has_values(chunk) => true,
            Some(Statistics::Int32(days)) => usual(of_day(days.min_opt()), of_day(days.max_opt())),
            Some(Statistics::Int64(times)) => usual(times.min_opt().copied(), times.max_opt().copied()),
            _ => false,
        })
    }

    /// Which parts of a column hold values in a row group, as far as the statistics show.
    pub fn seen(&self, row_group: usize, column: usize) -> Seen {
        if !self.chunks(row_group, column).any(has_values) {
            return Seen::Nothing;
        }
        let mut chunks = self.chunks(row_group, column);
        Seen::of_leaves(self.schema().field(column).data_type(), &mut || chunks.next().is_none_or(has_values))
    }

    pub fn legacy_calendar(&self) -> Option<LegacyCalendar> {
        let has_int96 =
            self.metadata.parquet_schema().columns().iter().any(|leaf| leaf.physical_type() == PhysicalType::INT96);
        LegacyCalendar::of(|key| self.footer_value(key), has_int96)
    }

    pub fn has_int96(&self, column: usize) -> bool {
        self.footer().num_row_groups() > 0 && self.chunks(0, column).any(|c| c.column_type() == PhysicalType::INT96)
    }

    /// Where some top-level columns of a row group are. Offsets that make no sense are left for a read to report.
    pub fn column_ranges(&self, row_group: usize, columns: &[usize]) -> Vec<Range<u64>> {
        let chunks = self.footer().row_group(row_group).columns();
        let ranges = || self.leaves(columns).into_iter().map(|leaf| chunk_range(&chunks[leaf])).collect();
        decode(&self.ranges, || Ok::<_, Error>(ranges())).unwrap_or_default()
    }

    /// Starts to fetch ranges of a remote file, to be kept for when they are read.
    pub fn prefetch(&self, ranges: impl IntoIterator<Item = Range<u64>>, need: Need) {
        if !self.object().place.is_local() {
            joined(ranges).for_each(|range| self.ranges.prefetch(range, need));
        }
    }

    /// Frees what was fetched of these ranges, since they will not be read again.
    pub fn forget(&self, ranges: impl IntoIterator<Item = Range<u64>>) {
        if !self.object().place.is_local() {
            joined(ranges).for_each(|range| self.ranges.forget(range));
        }
    }

    /// Decodes the whole file.
    pub fn read_all(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        let columns: Vec<_> = (0..self.schema().fields().len()).collect();
        let spans = self.spans(usize::MAX, usize::MAX).into_iter();
        spans.map(move |span| self.read(&span, &columns, None)).flatten_ok().map(Result::flatten)
    }

    /// Decodes `columns`, in that order, for the whole span or for `rows`: ascending offsets within it.
    pub fn read(&self, span: &Span, columns: &[usize], rows: Option<&[u32]>) -> Result<Batches<'static>> {
        let group = self.footer().row_group(span.row_group);
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        let chunks =
            || group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf)).map(|(_, chunk)| chunk);
        let total = group.num_rows() as usize;
        let reader = decode(&self.ranges, || {
            self.prefetch(chunks().map(chunk_range), Need::Now);
            let batch_rows = batch_rows(chunks().count(), self.row_bytes(span.row_group, &mask)?);
            // The decoder holds the rows between the chosen ones too, until a batch is full.
            let chosen_rows = rows.map_or(batch_rows, |rows| 2 * batch_rows * rows.len() / span.rows.len().max(1));
            let extent = chunks().map(chunk_range).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            let ranges = self.ranges.within(extent.unwrap_or_default()).map_err(std::io::Error::from)?;
            let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(ranges, self.metadata.clone())
                .with_row_groups(vec![span.row_group])
                .with_projection(mask.clone())
                .with_batch_size(chosen_rows.max(LEAST_CHOSEN_ROWS).min(batch_rows));
            if let Some(rows) = rows.filter(|rows| rows.len() < span.rows.len()) {
                let ranges = rows.iter().map(|row| span.rows.start + *row as usize).map(|row| row..row + 1);
                builder = builder.with_row_selection(RowSelection::from_consecutive_ranges(ranges, total));
            } else if span.rows.len() < total {
                builder = builder
                    .with_row_selection(RowSelection::from_consecutive_ranges([span.rows.clone()].into_iter(), total));
            }
            builder.build()
        })?;

        let mut in_file = columns.to_vec();
        in_file.sort_unstable();
        in_file.dedup();
        let order: Vec<usize> = columns.iter().map(|column| in_file.partition_point(|c| c < column)).collect();
        let ranges = self.ranges.clone();
        let mut reader = Some(reader);
        let mut missing = rows.map_or(span.rows.len(), <[u32]>::len);
        let batches = std::iter::from_fn(move || {
            let mut current = reader.take()?;
            let miscounted = || Some(Err(damaged(ranges.object(), "a row group's pages and its row count disagree")));
            match decode(&ranges, || current.next().transpose()) {
                Ok(Some(batch)) if batch.num_rows() <= missing => {
                    missing -= batch.num_rows();
                    reader = Some(current);
                    Some(batch.project(&order).map_err(Error::from))
                }
                Ok(None) if missing == 0 => None,
                Ok(_) => miscounted(),
                Err(error) => Some(Err(error)),
            }
        });
        Ok(Box::new(batches.map_ok(in_slices).flatten_ok()))
    }

    /// About how many bytes a row of some columns decodes to.
    fn row_bytes(&self, row_group: usize, mask: &ProjectionMask) -> Result<usize, ParquetError> {
        let group = self.footer().row_group(row_group);
        let chunks =
            || group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf)).map(|(_, chunk)| chunk);
        let size = |chunk: &ColumnChunkMetaData| {
            chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0))
        };
        let stated = (chunks().map(size).fold(0, i64::saturating_add) / group.num_rows().max(1)).max(0) as usize;
        // This encoding stores only how each value differs from the one before.
        if !chunks().any(|chunk| chunk.encodings().any(|encoding| encoding == Encoding::DELTA_BYTE_ARRAY)) {
            return Ok(stated);
        }
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.ranges.clone(), self.metadata.clone());
        let mut probe = builder
            .with_row_groups(vec![row_group])
            .with_projection(mask.clone())
            .with_batch_size(PROBE_ROWS)
            .build()?;
        let first = probe.next().transpose()?;
        Ok(stated.max(first.map_or(0, |batch| viewed_bytes(&batch) / batch.num_rows().max(1))))
    }
}

/// About the length of a batch's long texts and byte strings, counting one that a dictionary shares each time.
fn viewed_bytes(batch: &RecordBatch) -> usize {
    /// No value is longer than its buffer. Below this size, those that a sample misses cannot add up to much.
    const SMALL_BUFFER_BYTES: usize = 256 << 10;
    const SAMPLE_STEP: usize = 17;
    fn of<T: ByteViewType>(values: &GenericByteViewArray<T>) -> usize {
        if values.data_buffers().iter().any(|buffer| buffer.len() > SMALL_BUFFER_BYTES) {
            return values.total_buffer_bytes_used();
        }
        // A view's low 32 bits are its value's length.
        let lengths = values.views().iter().step_by(SAMPLE_STEP).map(|view| *view as u32);
        let samples = lengths.len().max(1);
        lengths.filter(|length| *length > MAX_INLINE_VIEW_LEN).map(|length| length as usize).sum::<usize>()
            * values.len()
            / samples
    }
    let of_column = |values: &ArrayRef| match values.data_type() {
        DataType::Utf8View => of(values.as_string_view()),
        DataType::BinaryView => of(values.as_binary_view()),
        _ => 0,
    };
    batch.columns().iter().map(of_column).sum()
}

/// Rows that share a dictionary's long value decode to little, but each takes its full length once it is copied.
fn in_slices(batch: RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let rows = batch.num_rows();
    let step = rows.div_ceil((viewed_bytes(&batch) / BATCH_BYTES).max(1)).max(1);
    (0..rows)
        .step_by(step)
        .map(move |start| if step == rows { batch.clone() } else { batch.slice(start, step.min(rows - start)) })
}

/// Some writers leave the file's count of rows at 0, or give a chunk without a dictionary one at offset 0.
fn regular(footer: ParquetMetaData) -> Result<ParquetMetaData, ParquetError> {
    let has_false_offset = |chunk: &ColumnChunkMetaData| chunk.dictionary_page_offset() == Some(0);
    let file = footer.file_metadata();
    let rows = footer.row_groups().iter().map(RowGroupMetaData::num_rows).fold(0, i64::saturating_add);
    let lacks_count = file.num_rows() == 0 && rows > 0;
    if !lacks_count && !footer.row_groups().iter().flat_map(RowGroupMetaData::columns).any(has_false_offset) {
        return Ok(footer);
    }
    let mut groups = footer.row_groups().to_vec();
    for chunk in groups.iter_mut().flat_map(RowGroupMetaData::columns_mut).filter(|chunk| has_false_offset(chunk)) {
        *chunk = chunk.clone().into_builder().set_dictionary_page_offset(None).build()?;
    }
    let created_by = file.created_by().map(str::to_owned);
    let pairs = file.key_value_metadata().cloned();
    let file = FileMetaData::new(
        file.version(),
        rows,
        created_by,
        pairs,
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    Ok(ParquetMetaData::new(file, groups))
}

fn has_values(chunk: &ColumnChunkMetaData) -> bool {
    chunk.statistics().and_then(Statistics::null_count_opt) != Some(chunk.num_values() as u64)
}

/// Panics on negative offsets, so it belongs inside [`decode`].
pub(super) fn chunk_range(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let (start, length) = chunk.byte_range();
    start..start + length
}

fn joined(ranges: impl IntoIterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
    let join = |a: Range<u64>, b: Range<u64>| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) };
    ranges.into_iter().sorted_by_key(|range| range.start).coalesce(join)
}

/// Views spare a copy of every string. INT96 read as nanoseconds, the default, would wrap after the year 2262.
fn preferred<'a>(field: &Field, top_level: bool, leaves: &mut impl Iterator<Item = &'a ColumnDescPtr>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|child| preferred(child, false, leaves)).collect())
        }
        DataType::List(item) => DataType::List(preferred(item, false, leaves)),
        DataType::LargeList(item) => DataType::LargeList(preferred(item, false, leaves)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(preferred(item, false, leaves), *size),
        DataType::Map(entries, sorted) => DataType::Map(preferred(entries, false, leaves), *sorted),
        leaf => match (leaf, leaves.next().map(|column| column.physical_type())) {
            (_, Some(PhysicalType::INT96)) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            (DataType::Utf8 | DataType::LargeUtf8, _) if top_level => DataType::Utf8View,
            (DataType::Binary | DataType::LargeBinary, _) if top_level => DataType::BinaryView,
            _ => leaf.clone(),
        },
    };
    Arc::new(field.clone().with_data_type(data_type))
}
