//! Rows as one Parquet file.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowWriterOptions, compute_leaves};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::in_pieces;
use crate::cli::output_file::Output;
use crate::history::Rows;
use crate::model::{Error, Result};
use crate::storage::Budget;

const ROW_GROUP_ROWS: usize = 1 << 17;
/// A column with many distinct values gives up its dictionary at this size, before it has cost much time.
const DICTIONARY_BYTES: usize = 64 << 10;

pub fn write(rows: Rows, budget: &Budget, output: &mut Output) -> Result<()> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let writer = ArrowWriter::try_new_with_options(output, Arc::clone(&rows.schema), options).map_err(unfit)?;
    let (mut file, row_groups) = writer.into_serialized_writer()?;
    let encode = |piece: Vec<RecordBatch>| {
        // The number of the row group matters only to encryption.
        let mut writers = row_groups.create_column_writers(0)?;
        for batch in piece {
            let mut writers = writers.iter_mut();
            for (field, column) in rows.schema.fields().iter().zip(batch.columns()) {
                let leaves = compute_leaves(field, column).map_err(unfit)?;
                leaves.iter().zip(&mut writers).try_for_each(|(leaf, writer)| writer.write(leaf)).map_err(unfit)?;
            }
        }
        Ok(writers.into_iter().map(|writer| writer.close()).collect::<Result<Vec<_>, _>>()?)
    };
    in_pieces(rows.batches, ROW_GROUP_ROWS, budget, encode, |chunks| {
        let mut row_group = file.next_row_group()?;
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
        Ok(row_group.close().map(drop)?)
    })?;
    Ok(file.close().map(drop)?)
}

fn unfit(error: ParquetError) -> Error {
    Error::refused(format!("a column cannot be written as Parquet: {error}")).hint("cast it to text")
}
