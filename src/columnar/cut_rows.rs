//! Taking a few rows out of a column chunk of plain pages, without decoding the others.
//!
//! This makes an erasure of keys that are spread over a table about half as fast again.

use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use itertools::Itertools;
use parquet::basic::{Compression, Encoding, Type as PhysicalType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::Chunk;
use super::column_chunk::statistics;
use super::parquet_writer::relabel;
use crate::model::{Error, Result};

impl Chunk {
    /// The chunk of a column that is not nested, without some ascending `rows`. Only integers have bounds afterwards.
    ///
    /// `None` unless all its pages are of the first version, and hold values of whole bytes.
    pub fn without_rows(&self, mut rows: &[u32]) -> Result<Option<Self>> {
        let column = self.metadata.column_descr_ptr();
        let width = match column.physical_type() {
            PhysicalType::INT32 | PhysicalType::FLOAT => Some(4),
            PhysicalType::INT64 | PhysicalType::DOUBLE => Some(8),
            PhysicalType::FIXED_LEN_BYTE_ARRAY => Some(column.type_length() as usize),
            PhysicalType::BYTE_ARRAY => None,
            PhysicalType::BOOLEAN | PhysicalType::INT96 => return Ok(None),
        };
        let is_plain = self.metadata.encodings().all(|encoding| matches!(encoding, Encoding::PLAIN | Encoding::RLE));
        if !is_plain || (column.max_def_level(), column.max_rep_level()) != (1, 0) {
            return Ok(None);
        }
        let mut sink = TrackedWrite::new(Vec::with_capacity(self.pages.len()));
        let mut writer = SerializedPageWriter::new(&mut sink);
        let mut first = 0;
        let mut kept = 0;
        let mut nulls = 0;
        let mut bounds = None;
        let mut uncompressed = 0;
        let at_start = relabel(&self.metadata, column.clone(), 0)?;
        for page in SerializedPageReader::new(Arc::new(self.pages.clone()), &at_start, 0, None)? {
            let Page::DataPage {
                buf, num_values, encoding: Encoding::PLAIN, def_level_encoding: Encoding::RLE, ..
            } = page?
            else {
                return Ok(None);
            };
            let of_page = rows.split_off(..rows.partition_point(|row| *row < first + num_values)).unwrap_or_default();
            let of_page = of_page.iter().map(|row| (row - first) as usize).collect_vec();
            first += num_values;
            let Some(cut) = cut_page(&buf, num_values as usize, width, &of_page) else { return Ok(None) };
            let Some(compressed) = compress(&cut.bytes, self.metadata.compression())? else { return Ok(None) };
            if cut.rows == 0 {
                continue;
            }
            let integers = integer_bounds(&cut.bytes[cut.values_start..], cut.rows - cut.nulls, column.physical_type());
            bounds = bounds.into_iter().chain(integers).reduce(|a: (i64, i64), b| (a.0.min(b.0), a.1.max(b.1)));
            kept += cut.rows;
            nulls += cut.nulls;
            let page = Page::DataPage {
                buf: compressed.into(),
                num_values: cut.rows as u32,
                encoding: Encoding::PLAIN,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            };
            uncompressed += writer.write_page(CompressedPage::new(page, cut.bytes.len()))?.uncompressed_size;
        }
        let pages = sink.into_inner()?;
        let metadata = ColumnChunkMetaData::builder(column.clone())
            .set_compression(self.metadata.compression())
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
            .set_num_values(kept as i64)
            .set_data_page_offset(0)
            .set_total_compressed_size(pages.len() as i64)
            .set_total_uncompressed_size(uncompressed as i64)
            .set_statistics(statistics(column.physical_type(), nulls as u64, bounds, None));
        Ok(Some(Self::new(pages.into(), metadata.build()?)))
    }
}

struct CutPage {
    bytes: Vec<u8>,
    values_start: usize,
    rows: usize,
    nulls: usize,
}

/// A page has the length of its definition levels, those levels, and then the values that are not NULL.
fn cut_page(page: &[u8], count: usize, width: Option<usize>, rows: &[usize]) -> Option<CutPage> {
    let (length, rest) = page.split_first_chunk()?;
    let (levels, mut values) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let is_valid = read_levels(levels, count)?;
    let starts = std::iter::once(0).chain(rows.iter().map(|row| row + 1));
    let runs = starts.zip(rows.iter().copied().chain([count])).collect_vec();

    let mut kept = BooleanBufferBuilder::new(count);
    runs.iter().for_each(|(start, end)| kept.append_buffer(&is_valid.slice(*start, end - start)));
    let kept = kept.finish();
    let levels = write_levels(&kept);
    let mut bytes = Vec::with_capacity(page.len() + levels.len());
    bytes.extend((levels.len() as u32).to_le_bytes());
    bytes.extend(levels);
    let values_start = bytes.len();
    for (start, end) in runs {
        bytes.extend_from_slice(take_values(&mut values, is_valid.slice(start, end - start).count_set_bits(), width)?);
        take_values(&mut values, usize::from(end < count && is_valid.value(end)), width)?;
    }
    Some(CutPage { bytes, values_start, rows: kept.len(), nulls: kept.len() - kept.count_set_bits() })
}

/// Values that have no fixed `width` each start with their length.
fn take_values<'a>(values: &mut &'a [u8], count: usize, width: Option<usize>) -> Option<&'a [u8]> {
    let after = |start: usize, _| Some(start + 4 + u32::from_le_bytes(*values.get(start..)?.first_chunk()?) as usize);
    let length = width.map_or_else(|| (0..count).try_fold(0, after), |width| Some(width * count))?;
    values.split_off(..length)
}

/// Levels of one bit come in runs, whose header is a varint: a repeated bit, or if its lowest bit is set, whole bytes of them.
fn read_levels(mut bytes: &[u8], count: usize) -> Option<BooleanBuffer> {
    let mut levels = BooleanBufferBuilder::new(count);
    while levels.len() < count {
        let header = bytes.split_off(..=bytes.iter().take(5).position(|byte| *byte < 0x80)?)?;
        let header = header.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f));
        let wanted = count - levels.len();
        match header & 1 {
            0 => levels.append_n(wanted.min(header >> 1), *bytes.split_off_first()? == 1),
            _ => levels.append_packed_range(0..wanted.min((header >> 1) * 8), bytes.split_off(..header >> 1)?),
        }
    }
    Some(levels.finish())
}

/// Some readers keep the length of a run of bytes in a byte.
fn write_levels(levels: &BooleanBuffer) -> Vec<u8> {
    const MOST_BYTES: usize = 63;
    if levels.count_set_bits() < levels.len() {
        let runs = levels.values()[..levels.len().div_ceil(8)].chunks(MOST_BYTES);
        return runs.flat_map(|run| std::iter::once((run.len() << 1 | 1) as u8).chain(run.iter().copied())).collect();
    }
    let mut bytes = Vec::new();
    let mut header = levels.len() << 1;
    while header >= 0x80 {
        bytes.push(header as u8 | 0x80);
        header >>= 7;
    }
    bytes.extend([header as u8, 1]);
    bytes
}

fn integer_bounds(values: &[u8], count: usize, physical_type: PhysicalType) -> Option<(i64, i64)> {
    let widen = |(low, high): (i64, i64), value: i64| (low.min(value), high.max(value));
    let none = (i64::MAX, i64::MIN);
    let bounds = match physical_type {
        PhysicalType::INT32 => {
            values.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes).into()).fold(none, widen)
        }
        PhysicalType::INT64 => values.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).fold(none, widen),
        _ => return None,
    };
    (count > 0).then_some(bounds)
}

fn compress(page: &[u8], codec: Compression) -> Result<Option<Vec<u8>>> {
    Ok(Some(match codec {
        Compression::UNCOMPRESSED => page.to_vec(),
        Compression::SNAPPY => snap::raw::Encoder::new().compress_vec(page).map_err(Error::internal)?,
        Compression::ZSTD(_) => zstd::bulk::compress(page, 1).map_err(Error::internal)?,
        _ => return Ok(None),
    }))
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, BooleanArray, Int64Array};
    use arrow::compute::{cast, concat, filter, max, min};
    use arrow::datatypes::{Field, Schema};
    use parquet::file::statistics::Statistics;

    use super::*;
    use crate::columnar::{Encoder, FileWriter, ParquetFile, RowGroup};
    use crate::context::Context;
    use crate::values::types::parse_type;

    #[test]
    fn a_cut_chunk_has_the_other_rows() {
        let ctx = Context::new(0);
        let (_guard, folder) = ctx.temporary_folder().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let types = ["bigint", "int", "double", "decimal(30,2)", "string", "binary"];
        let codecs = [Compression::SNAPPY, Compression::ZSTD(Default::default()), Compression::UNCOMPRESSED];
        for (case, ((name, null_share), cut_share)) in
            types.iter().cartesian_product([0, 30]).cartesian_product([1, 900]).enumerate()
        {
            // Several pages, of which the second loses every row. Too many NULLs at the start would call for a dictionary.
            let numbers: Int64Array = (0..45_000)
                .map(|row| (row < 3000 || rng.u8(..100) >= null_share).then(|| rng.i32(..).into()))
                .collect();
            let is_kept: BooleanArray =
                (0..45_000).map(|row| Some(row / 21_000 != 1 && rng.u16(..1000) >= cut_share)).collect();
            let data_type = parse_type(name).unwrap();
            let texts = cast(&numbers, &parse_type("string").unwrap()).unwrap();
            let values: ArrayRef = cast(&texts, &data_type).unwrap();
            let field = Arc::new(Field::new("a", data_type, true));
            let mut encoder = Encoder::new(&field, codecs[case % 3]);
            encoder.push(&values).unwrap();
            let rows = (0..45_000).filter(|row| !is_kept.value(*row as usize)).collect_vec();
            let chunk = encoder.finish().unwrap()[0].without_rows(&rows).unwrap().expect(name);

            let expected = filter(&values, &is_kept).unwrap();
            let known = chunk.metadata.statistics().unwrap().clone();
            assert_eq!(known.null_count_opt(), Some(expected.null_count() as u64));
            if let Statistics::Int64(known) = known {
                let left = expected.as_any().downcast_ref::<Int64Array>().unwrap();
                assert_eq!([known.min_opt().copied(), known.max_opt().copied()], [min(left), max(left)]);
            }
            let place = folder.join(&case.to_string());
            let mut writer = FileWriter::create(&place, &Schema::new([field]), &[], &ctx.budget).unwrap();
            writer.append(RowGroup { rows: expected.len(), chunks: vec![chunk], fingerprints: None }).unwrap();
            (writer.finish().unwrap().durable)().unwrap();
            let file = ParquetFile::open(place.head().unwrap().unwrap(), &ctx.scratch()).unwrap();
            let batches: Vec<_> = file.read_all().try_collect().unwrap();
            assert_eq!(
                &concat(&batches.iter().map(|batch| batch.column(0).as_ref()).collect_vec()).unwrap(),
                &expected
            );
        }
    }
}
