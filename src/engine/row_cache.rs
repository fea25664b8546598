//! Keeping the rows that pass the prefilter while the scan has them decoded, so that the write need not decode them again.
//!
//! This is only a cache. The match decides what changed, and a row that was not kept is read again.
//!
//! Without it, a daily run under `check` takes 1.2 to 1.4 times as long. Under `timestamp`, whose scan reads few
//! columns, it gains nothing.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use itertools::Itertools;

use crate::columnar::{Batches, compact};
use crate::extract::Extract;
use crate::model::Result;
use crate::storage::{Budget, Reservation};

/// When more than one row in this many passes, reading the part again costs little in comparison.
const LEAST_RARITY: usize = 4;

/// Gathers the rows of one part that pass, for as long as they are few and the budget has room.
pub struct RowCacheBuilder {
    most: usize,
    rows: Vec<u32>,
    batches: Vec<RecordBatch>,
    memory: Vec<Reservation>,
}

impl RowCacheBuilder {
    pub fn new(part_rows: usize) -> Self {
        Self { most: part_rows / LEAST_RARITY, rows: Vec::new(), batches: Vec::new(), memory: Vec::new() }
    }

    /// `rows` are the offsets of the batch's rows in their part.
    pub fn add(
        mut self,
        batch: &RecordBatch,
        rows: impl Iterator<Item = u32>,
        budget: &Budget,
    ) -> Result<Option<Self>> {
        self.rows.extend(rows);
        if self.rows.len() > self.most {
            return Ok(None);
        }
        let kept = compact(batch)?;
        let Some(memory) = budget.reserve(kept.get_array_memory_size()) else { return Ok(None) };
        self.batches.push(kept);
        self.memory.push(memory);
        Ok(Some(self))
    }

    /// `columns` are those of the extract that the batches had.
    pub fn finish(self, columns: Vec<usize>) -> Result<Option<RowCache>> {
        let batch = self.batches.first().map(|first| concat_batches(first.schema_ref(), &self.batches)).transpose()?;
        Ok(batch.map(|batch| RowCache { rows: self.rows, columns, batch, _memory: self.memory }))
    }
}

/// Some rows of one part, in the columns that the scan read.
pub struct RowCache {
    rows: Vec<u32>,
    columns: Vec<usize>,
    batch: RecordBatch,
    _memory: Vec<Reservation>,
}

/// Starts to fetch what [`read_rows`] will need of a part, or frees the part if the `row_cache` has it all.
pub fn prefetch_rows(extract: &Extract, part: usize, row_cache: Option<&RowCache>) {
    let columns = extract.all_columns();
    match row_cache {
        Some(row_cache) if row_cache.columns.len() == columns.len() => extract.forget(part),
        _ => extract.prefetch(part, &columns),
    }
}

/// Reads all the columns of a part's `rows`, and of those only the ones that the `row_cache` lacks.
pub fn read_rows<'a>(
    extract: &'a Extract,
    part: usize,
    rows: &[u32],
    row_cache: Option<&'a RowCache>,
) -> Result<Batches<'a>> {
    let all = 0..extract.schema().fields().len();
    let positions = |row_cache: &RowCache| {
        let positions = rows.iter().map(|row| row_cache.rows.binary_search(row).ok().map(|position| position as u32));
        positions.collect::<Option<Vec<_>>>().map(UInt32Array::from)
    };
    let Some((row_cache, positions)) = row_cache.zip(row_cache.and_then(positions)) else {
        return extract.read(part, &all.collect_vec(), Some(rows));
    };
    let lacking = all.clone().filter(|column| !row_cache.columns.contains(column)).collect_vec();
    let mut done = 0;
    Ok(Box::new(extract.read(part, &lacking, Some(rows))?.map(move |read| {
        let read = read?;
        let kept = take_record_batch(&row_cache.batch, &positions.slice(done, read.num_rows()))?;
        done += read.num_rows();
        let columns =
            row_cache.columns.iter().zip(kept.columns()).merge_by(lacking.iter().zip(read.columns()), |a, b| a.0 < b.0);
        Ok(RecordBatch::try_new(extract.schema().clone(), columns.map(|(_, values)| values.clone()).collect())?)
    })))
}
