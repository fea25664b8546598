//! Finding dictionaries with entries that no row uses.
//!
//! A writer of categorical columns puts all the categories in every row group. A copy of such a chunk would keep a value in
//! a file that has no row with it, where no erasure looks.

use std::sync::Arc;

use arrow::datatypes::ToByteSlice;
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type as PhysicalType};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int32Type;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescriptor, Type};

use super::parquet_reader::chunk_range;
use super::parquet_writer::relabel;
use super::{BATCH_ROWS, ParquetFile};
use crate::model::Result;

impl ParquetFile {
    /// Whether a chunk of a column that is not nested has such a dictionary, or cannot be shown not to.
    pub fn has_unused_entries(&self, chunk: &ColumnChunkMetaData) -> Result<bool> {
        let is_indexed = |encoding| matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY);
        if chunk.dictionary_page_offset().is_none() && !chunk.encodings().any(is_indexed) {
            return Ok(false);
        }
        let pages = self.bytes(chunk_range(chunk))?;
        Ok(uses_every_entry(pages, &relabel(chunk, chunk.column_descr_ptr(), 0)?).ok() != Some(true))
    }
}

/// The library decodes the indexes if the dictionary is replaced by one of its own positions.
fn uses_every_entry(bytes: Bytes, chunk: &ColumnChunkMetaData) -> ParquetResult<bool> {
    let bytes = Arc::new(bytes);
    let open = |chunk: &ColumnChunkMetaData| SerializedPageReader::new(bytes.clone(), chunk, 0, None);
    // Without a codec, the header is read and the page is not decompressed.
    let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
    let Some(Page::DictionaryPage { num_values, .. }) = open(&as_stored)?.get_next_page()? else { return Ok(false) };
    if i64::from(num_values) > chunk.num_values() {
        return Ok(false);
    }
    let mut pages = open(chunk)?;
    pages.skip_next_page()?;
    let positions: Vec<_> = (0..num_values).collect();
    let buf = Bytes::copy_from_slice(positions.to_byte_slice());
    let dictionary = Some(Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false });
    let column = chunk.column_descr();
    let integers = Arc::new(Type::primitive_type_builder("index", PhysicalType::INT32).build()?);
    let column = ColumnDescriptor::new(integers, column.max_def_level(), 0, column.path().clone());
    let mut reader = ColumnReaderImpl::<Int32Type>::new(column.into(), Box::new(IndexPages { dictionary, pages }));

    let mut is_used = vec![false; num_values as usize];
    let mut unused = is_used.len();
    let mut levels = Vec::new();
    let mut indexes = Vec::new();
    while unused > 0 && reader.read_records(BATCH_ROWS, Some(&mut levels), None, &mut indexes)?.0 > 0 {
        for index in indexes.drain(..) {
            unused -= usize::from(!std::mem::replace(&mut is_used[index as usize], true));
        }
        levels.clear();
    }
    Ok(unused == 0)
}

/// A dictionary, and then a chunk's pages up to the first that holds values in place of indexes.
struct IndexPages {
    dictionary: Option<Page>,
    pages: SerializedPageReader<Bytes>,
}

impl PageReader for IndexPages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        if self.dictionary.is_some() {
            return Ok(self.dictionary.take());
        }
        Ok(self.pages.get_next_page()?.filter(|page| page.encoding() != Encoding::PLAIN))
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.pages.skip_next_page()
    }
}

impl Iterator for IndexPages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
