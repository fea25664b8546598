//! Parquet column chunks on their way into a file: freshly encoded, or copied as they are.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{concat, max, max_string_view, min, min_string_view};
use arrow::datatypes::{DataType, FieldRef, Int32Type, Int64Type, Schema, TimeUnit};
use bytes::Bytes;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, Type as PhysicalType};
use parquet::data_type::ByteArray;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::statistics::Statistics;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;
use xxhash_rust::xxh3::xxh3_64;

use super::{ParquetFile, fingerprint};
use crate::model::Result;
use crate::values::leaves::any_leaf;

/// This many values, or a batch this large, show which encoding suits a column.
const SAMPLE_ROWS: usize = 2048;
const SAMPLE_BYTES: usize = 256 << 10;
/// Longer bounds are left out.
const MAX_BOUND_BYTES: usize = 64;

pub struct Chunk {
    pub(super) pages: Bytes,
    /// As it stood in the file that the pages come from.
    pub(super) metadata: ColumnChunkMetaData,
    pub(super) checksum: u64,
}

impl Chunk {
    pub(super) fn new(pages: Bytes, metadata: ColumnChunkMetaData) -> Self {
        Self { checksum: xxh3_64(&pages), pages, metadata }
    }
}

pub(super) fn parquet_schema(schema: &Schema) -> Result<SchemaDescriptor> {
    Ok(ArrowSchemaConverter::new().convert(schema)?)
}

/// Encodes one column of one row group.
pub struct Encoder {
    field: FieldRef,
    compression: Compression,
    /// The first values, until there are enough to show what suits the column.
    sample: Vec<ArrayRef>,
    /// From then on: a file in memory, and a writer for each leaf.
    writers: Option<(SerializedFileWriter<Vec<u8>>, Vec<ArrowColumnWriter>)>,
    /// The number of NULLs so far, if that is all that its statistics have.
    nulls: Option<u64>,
}

impl Encoder {
    pub fn new(field: &FieldRef, compression: Compression) -> Self {
        // Parquet's bounds ignore NaN, which engines take to be above every number. They would skip its row group.
        let nulls = field.data_type().is_floating().then_some(0);
        Self { field: field.clone(), compression, sample: Vec::new(), writers: None, nulls }
    }

    /// For text, finding the bounds takes longer than the rest of encoding it. A copied chunk has none either.
    pub fn without_text_bounds(self) -> Self {
        Self { nulls: (*self.field.data_type() == DataType::Utf8View).then_some(0).or(self.nulls), ..self }
    }

    pub fn push(&mut self, values: &ArrayRef) -> Result<()> {
        let Some((_, leaves)) = &mut self.writers else {
            self.sample.push(values.clone());
            let rows = self.sample.iter().map(|values| values.len()).sum::<usize>();
            let is_enough = rows >= SAMPLE_ROWS || values.get_array_memory_size() >= SAMPLE_BYTES;
            return if is_enough { self.start() } else { Ok(()) };
        };
        self.nulls = self.nulls.map(|nulls| nulls + values.null_count() as u64);
        for (writer, leaf) in leaves.iter_mut().zip(compute_leaves(&self.field, values)?) {
            writer.write(&leaf)?;
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        let values = concat(&std::mem::take(&mut self.sample).iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        let sample = values.slice(0, values.len().min(SAMPLE_ROWS));
        let repeats = repeats(&sample)?;
        let is_plain = self.compression == Compression::SNAPPY && !repeats && is_random_text(&sample);
        let properties = WriterProperties::builder()
            .set_compression(if is_plain { Compression::UNCOMPRESSED } else { self.compression })
            .set_dictionary_enabled(repeats)
            .set_statistics_enabled(
                if self.nulls.is_some() || any_leaf(self.field.data_type(), DataType::is_floating) {
                    EnabledStatistics::None
                } else {
                    EnabledStatistics::Chunk
                },
            )
            .set_offset_index_disabled(true);
        let schema = Arc::new(Schema::new([self.field.clone()]));
        let root = parquet_schema(&schema)?.root_schema_ptr();
        let file = SerializedFileWriter::new(Vec::new(), root, Arc::new(properties.build()))?;
        let leaves = ArrowRowGroupWriterFactory::new(&file, schema).create_column_writers(0)?;
        self.writers = Some((file, leaves));
        self.push(&values)
    }

    /// One chunk for each leaf.
    pub fn finish(mut self) -> Result<Vec<Chunk>> {
        if !self.sample.is_empty() {
            self.start()?;
        }
        let Some((mut file, leaves)) = self.writers else { return Ok(Vec::new()) };
        let closed = leaves.into_iter().map(ArrowColumnWriter::close).collect::<Result<Vec<_>, _>>()?;
        file.inner_mut().reserve(closed.iter().map(|chunk| chunk.close().bytes_written as usize + 1024).sum());
        let mut group = file.next_row_group()?;
        closed.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        let group = group.close()?;
        let bytes = Bytes::from(file.into_inner()?);
        let chunk = |metadata: &ColumnChunkMetaData| {
            let (start, length) = metadata.byte_range();
            let mut described = metadata.clone().into_builder();
            if let Some(nulls) = self.nulls {
                described = described.set_statistics(statistics(metadata.column_type(), nulls, None, None));
            }
            Ok(Chunk::new(bytes.slice(start as usize..(start + length) as usize), described.build()?))
        };
        group.columns().iter().map(chunk).collect()
    }
}

/// Building a dictionary of values that hardly repeat costs more than all the rest of encoding them.
fn repeats(values: &ArrayRef) -> Result<bool> {
    if values.data_type().is_nested() {
        return Ok(true);
    }
    let mut hashes = vec![0; values.len()];
    fingerprint::add(&mut hashes, values, 0)?;
    Ok(hashes.iter().collect::<HashSet<_>>().len() * 100 <= hashes.len() * 95)
}

/// On text such as UUIDs, Snappy saves next to nothing, and is at its slowest to read.
fn is_random_text(values: &ArrayRef) -> bool {
    let Some(values) = values.as_string_view_opt() else { return false };
    let text = values.iter().flatten().flat_map(str::bytes).take(SAMPLE_BYTES).collect::<Vec<_>>();
    let packed = snap::raw::Encoder::new().compress_vec(&text);
    packed.is_ok_and(|packed| hardly_shrinks(text.len() as i64, packed.len() as i64))
}

fn hardly_shrinks(before: i64, after: i64) -> bool {
    after > before / 6 * 5
}

/// Another writer's chunk, kept as it is stored. Its statistics are not believed, but taken from its decoded values.
pub struct CopiedChunk {
    metadata: ColumnChunkMetaData,
    nulls: u64,
    bounds: Bounds,
}

enum Bounds {
    NotKept,
    Integers(Option<(i64, i64)>),
    Text(Option<(String, String)>),
}

impl CopiedChunk {
    /// `None` unless every Delta reader would take the chunk's pages for the values of `field`. Every run reads a key, so
    /// one that was compressed in vain is not kept either.
    pub fn new(chunk: &ColumnChunkMetaData, field: &FieldRef, is_key: bool) -> Result<Option<Self>> {
        let ours = parquet_schema(&Schema::new([field.clone()]))?.column(0);
        let theirs = chunk.column_descr();
        let shape = |c: &parquet::schema::types::ColumnDescriptor| {
            let length = (c.physical_type() == PhysicalType::FIXED_LEN_BYTE_ARRAY).then(|| c.type_length());
            (c.physical_type(), length, c.max_def_level(), c.max_rep_level())
        };
        let is_plain = |encoding| {
            matches!(encoding, Encoding::PLAIN | Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY | Encoding::RLE)
                || encoding.to_string() == "BIT_PACKED"
        };
        let fits = !field.data_type().is_nested()
            && shape(&ours) == shape(theirs)
            && chunk.encodings().all(is_plain)
            && chunk.dictionary_page_offset().is_none_or(|offset| offset > 0 && offset < chunk.data_page_offset())
            && matches!(chunk.compression(), Compression::SNAPPY | Compression::ZSTD(_) | Compression::GZIP(_));
        let bounds = match field.data_type() {
            DataType::Int32 | DataType::Int64 | DataType::Date32 => Bounds::Integers(None),
            DataType::Timestamp(TimeUnit::Microsecond, _) => Bounds::Integers(None),
            DataType::Utf8View if is_key => Bounds::Text(None),
            _ => Bounds::NotKept,
        };
        let is_slow_key = matches!(bounds, Bounds::Text(_))
            && hardly_shrinks(chunk.uncompressed_size(), chunk.compressed_size())
            && chunk.dictionary_page_offset().is_none();
        Ok((fits && !is_slow_key).then(|| Self { metadata: chunk.clone(), nulls: 0, bounds }))
    }

    pub fn has_unused_entries(&self, file: &ParquetFile) -> Result<bool> {
        file.has_unused_entries(&self.metadata)
    }

    /// The chunk as it is stored, with statistics that must not be used.
    pub fn unobserved(&self, file: &ParquetFile) -> Result<Chunk> {
        file.copy_chunk(self.metadata.clone())
    }

    pub fn observe(&mut self, values: &ArrayRef) -> Result<()> {
        self.nulls += values.null_count() as u64;
        match &mut self.bounds {
            Bounds::NotKept => {}
            Bounds::Integers(bounds) if self.metadata.column_type() == PhysicalType::INT32 => {
                let values = arrow::compute::cast(values, &DataType::Int32)?;
                let values = values.as_primitive::<Int32Type>();
                extend(bounds, min(values).map(i64::from).zip(max(values).map(i64::from)));
            }
            Bounds::Integers(bounds) => {
                let values = arrow::compute::cast(values, &DataType::Int64)?;
                let values = values.as_primitive::<Int64Type>();
                extend(bounds, min(values).zip(max(values)));
            }
            Bounds::Text(bounds) => {
                let values = values.as_string_view();
                extend(
                    bounds,
                    min_string_view(values).map(str::to_owned).zip(max_string_view(values).map(str::to_owned)),
                );
            }
        }
        Ok(())
    }

    pub fn finish(self, file: &ParquetFile) -> Result<Chunk> {
        let (numbers, texts) = match self.bounds {
            Bounds::Integers(bounds) => (bounds, None),
            Bounds::Text(bounds) => (None, bounds.filter(|(low, high)| low.len().max(high.len()) <= MAX_BOUND_BYTES)),
            Bounds::NotKept => (None, None),
        };
        let statistics = statistics(self.metadata.column_type(), self.nulls, numbers, texts);
        file.copy_chunk(self.metadata.into_builder().set_statistics(statistics).build()?)
    }
}

/// With the bounds of integers or of text, where the column has such.
pub(super) fn statistics(
    physical_type: PhysicalType,
    nulls: u64,
    integers: Option<(i64, i64)>,
    texts: Option<(String, String)>,
) -> Statistics {
    let nulls = Some(nulls);
    let (low, high) = integers.unzip();
    let (first, last) =
        texts.map(|(low, high)| (ByteArray::from(low.as_str()), ByteArray::from(high.as_str()))).unzip();
    match physical_type {
        PhysicalType::INT32 => Statistics::int32(low.map(|v| v as i32), high.map(|v| v as i32), None, nulls, false),
        PhysicalType::INT64 => Statistics::int64(low, high, None, nulls, false),
        PhysicalType::BYTE_ARRAY => Statistics::byte_array(first, last, None, nulls, false),
        PhysicalType::BOOLEAN => Statistics::boolean(None, None, None, nulls, false),
        PhysicalType::FLOAT => Statistics::float(None, None, None, nulls, false),
        PhysicalType::DOUBLE => Statistics::double(None, None, None, nulls, false),
        PhysicalType::INT96 => Statistics::int96(None, None, None, nulls, false),
        PhysicalType::FIXED_LEN_BYTE_ARRAY => Statistics::fixed_len_byte_array(None, None, None, nulls, false),
    }
}

fn extend<T: Ord>(bounds: &mut Option<(T, T)>, more: Option<(T, T)>) {
    *bounds = bounds.take().into_iter().chain(more).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
}

#[cfg(test)]
mod tests {
    use arrow::array::StringViewArray;
    use arrow::datatypes::Field;

    use super::*;

    #[test]
    fn a_short_first_batch_does_not_choose_the_encoding() {
        let encode = |text: fn(u64) -> String| {
            let mut encoder = Encoder::new(&Arc::new(Field::new("a", DataType::Utf8View, true)), Compression::SNAPPY);
            for rows in [0..1, 1..5000] {
                encoder.push(&(Arc::new(StringViewArray::from_iter_values(rows.map(text))) as ArrayRef)).unwrap();
            }
            let Chunk { metadata, .. } = encoder.finish().unwrap().remove(0);
            (metadata.compression(), metadata.dictionary_page_offset().is_some(), metadata.num_values())
        };
        assert_eq!(encode(|row| format!("https://example.com/{row}")), (Compression::SNAPPY, false, 5000));
        assert_eq!(encode(|row| format!("kind {}", row % 3)), (Compression::SNAPPY, true, 5000));
        assert_eq!(encode(|_| uuid::Uuid::new_v4().to_string()), (Compression::UNCOMPRESSED, false, 5000));
    }
}
