//! Pairing the rows of two sets of versions by key, and finding the values that differ.
//!
//! The earlier set is held in memory while the later one streams past. If it does not fit, both are first partitioned
//! into buckets by key.
//!
//! As a full join in DataFusion, a `diff` of one day on 5 million keys takes 2.4 times as long.

use std::collections::HashMap;
use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{ArrayRef, BooleanArray, ListBuilder, RecordBatch, StringBuilder, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, concat_batches, filter_record_batch, interleave_record_batch, take_record_batch};
use arrow::datatypes::Field;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::row::{RowConverter, SortField};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::columnar::{Batches, compact, fingerprint};
use crate::model::Result;
use crate::parallel::in_parallel;
use crate::runtime;
use crate::storage::{Kept, Scratch};

const BUCKETS: usize = 32;
/// Buckets of buckets end here, since rows of one key can never be parted.
const MOST_LEVELS: u64 = 3;
/// Fewer rows than this are never worth partitioning.
const LEAST_HELD_BYTES: usize = 1 << 20;
/// What the index costs for each row that is held.
const INDEX_BYTES: usize = 96;

/// Gives the values that rows are paired by.
pub type KeyOf<'a> = &'a (dyn Fn(&RecordBatch) -> Result<Vec<ArrayRef>> + Sync);

pub enum Paired {
    OnlyBefore(RecordBatch),
    OnlyAfter(RecordBatch),
    /// Row for row.
    Both(RecordBatch, RecordBatch),
}

impl Paired {
    pub fn rows(&self) -> usize {
        let (Self::OnlyBefore(rows) | Self::OnlyAfter(rows) | Self::Both(rows, _)) = self;
        rows.num_rows()
    }
}

pub struct Pairing<'a, T> {
    pub key: KeyOf<'a>,
    /// Runs on all cores.
    pub work: &'a (dyn Fn(Paired) -> Result<T> + Sync),
    pub scratch: &'a Scratch,
}

impl<T: Send> Pairing<'_, T> {
    /// Hands `sink` the result of `work` on every row of both sets.
    pub fn run(&self, before: Batches, after: Batches, sink: &mut dyn FnMut(T) -> Result<()>) -> Result<()> {
        self.run_level(before, after, 0, sink)
    }

    fn run_level(
        &self,
        mut before: Batches,
        after: Batches,
        level: u64,
        sink: &mut dyn FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let mut held = Vec::new();
        let mut bytes = 0;
        while bytes < LEAST_HELD_BYTES.max(self.scratch.budget().for_tasks() / 4) || level == MOST_LEVELS {
            let Some(batch) = before.next().transpose()? else { return self.probe(&held, after, sink) };
            bytes += batch.get_array_memory_size() + batch.num_rows() * INDEX_BYTES;
            held.push(batch);
        }
        let before = self.partition(Box::new(held.into_iter().map(Ok).chain(before)), level)?;
        let after = self.partition(after, level)?;
        before.into_iter().zip(after).try_for_each(|(a, b)| self.run_level(restored(a), restored(b), level + 1, sink))
    }

    fn probe(&self, held: &[RecordBatch], after: Batches, sink: &mut dyn FnMut(T) -> Result<()>) -> Result<()> {
        let keys = in_parallel(held, |batch| encoded(self.key, batch))?;
        let mut index = HashMap::with_capacity(held.iter().map(RecordBatch::num_rows).sum());
        for (batch, keys) in keys.iter().enumerate() {
            index.extend(keys.iter().enumerate().map(|(row, key)| (key.data(), (batch as u32, row as u32))));
        }
        let flags = |batch: &RecordBatch| (0..batch.num_rows()).map(|_| AtomicBool::new(false)).collect_vec();
        let is_paired = held.iter().map(flags).collect_vec();
        let sources = held.iter().collect_vec();

        let pair = |after: RecordBatch| -> Result<Vec<T>> {
            let found = encoded(self.key, &after)?.iter().map(|key| index.get(key.data())).collect_vec();
            let rows = |paired| found.iter().map(|at| Some(at.is_some() == paired)).collect::<BooleanArray>();
            let mut results = vec![(self.work)(Paired::OnlyAfter(filter_record_batch(&after, &rows(false))?))?];
            let partners = found.iter().flatten().map(|(batch, row)| (*batch as usize, *row as usize)).collect_vec();
            partners.iter().for_each(|(batch, row)| is_paired[*batch][*row].store(true, Ordering::Relaxed));
            if !partners.is_empty() {
                let before = interleave_record_batch(&sources, &partners)?;
                results.push((self.work)(Paired::Both(before, filter_record_batch(&after, &rows(true))?))?);
            }
            Ok(results)
        };
        for batches in &after.chunks(runtime::threads()) {
            let results = in_parallel(batches.collect_vec(), |batch| pair(batch?))?;
            results.into_iter().flatten().try_for_each(&mut *sink)?;
        }
        for (batch, is_paired) in held.iter().zip(&is_paired) {
            let is_alone: BooleanArray = is_paired.iter().map(|flag| Some(!flag.load(Ordering::Relaxed))).collect();
            sink((self.work)(Paired::OnlyBefore(filter_record_batch(batch, &is_alone)?))?)?;
        }
        Ok(())
    }

    fn partition(&self, batches: Batches, seed: u64) -> Result<Vec<Vec<Kept>>> {
        let mut buckets = (0..BUCKETS).map(|_| Vec::new()).collect_vec();
        let mut batches = batches.peekable();
        while batches.peek().is_some() {
            // Enough rows at a time that each bucket's part is worth a batch of its own.
            let mut group = Vec::new();
            let mut bytes = 0;
            while let Some(batch) = batches.next_if(|_| bytes < (self.scratch.budget().for_tasks() / 8).min(64 << 20)) {
                bytes += batch.as_ref().map_or(0, RecordBatch::get_array_memory_size);
                group.push(batch?);
            }
            let batch = concat_batches(group[0].schema_ref(), &group)?;
            let mut rows = vec![Vec::new(); BUCKETS];
            for (row, key) in encoded(self.key, &batch)?.iter().enumerate() {
                rows[xxh3_64_with_seed(key.data(), seed) as usize % BUCKETS].push(row as u32);
            }
            in_parallel(buckets.iter_mut().zip(rows), |(bucket, rows)| {
                bucket.push(keep(&take_record_batch(&batch, &UInt32Array::from(rows))?, self.scratch)?);
                Ok(())
            })?;
        }
        Ok(buckets)
    }
}

/// Puts rows aside in scratch space, until they are [`restored`].
pub fn keep(batch: &RecordBatch, scratch: &Scratch) -> Result<Kept> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(&compact(batch)?)?;
    scratch.keep(writer.into_inner()?.into_boxed_slice().into())
}

pub fn restored(bucket: Vec<Kept>) -> Batches<'static> {
    let read = |kept: Kept| -> Result<Vec<RecordBatch>> {
        let reader = StreamReader::try_new(Cursor::new(kept.read(0..kept.size())?), None)?;
        // Each array counts the whole message as its own memory until it is copied out.
        reader.map(|batch| batch.map_err(Into::into).and_then(|batch| owned(&batch))).collect()
    };
    Box::new(bucket.into_iter().map(read).flatten_ok())
}

fn owned(batch: &RecordBatch) -> Result<RecordBatch> {
    compact(&take_record_batch(batch, &UInt32Array::from_iter_values(0..batch.num_rows() as u32))?)
}

/// Bytes that are equal exactly when the keys are.
fn encoded(key: KeyOf, batch: &RecordBatch) -> Result<arrow::row::Rows> {
    let parts = key(batch)?;
    let fields = parts.iter().map(|part| SortField::new(part.data_type().clone())).collect();
    Ok(RowConverter::new(fields)?.convert_columns(&parts)?)
}

/// For each column, whether it differs in each row of two batches. As in the rules, NULL equals NULL, every NaN is one
/// value, and so are the two zeros.
pub fn differences(before: &[ArrayRef], after: &[ArrayRef]) -> Result<Vec<Vec<bool>>> {
    let differs = |(before, after): (&ArrayRef, &ArrayRef)| {
        let compare = make_comparator(before, after, SortOptions::default())?;
        let mut differs = (0..after.len()).map(|row| compare(row, row).is_ne()).collect_vec();
        // The comparator goes by a float's bits, and by the order of a map's entries. Fingerprints do not.
        if after.data_type().is_floating() || after.data_type().is_nested() {
            let mut hashes = [vec![0; after.len()], vec![0; after.len()]];
            fingerprint::add(&mut hashes[0], before, 1)?;
            fingerprint::add(&mut hashes[1], after, 1)?;
            differs.iter_mut().enumerate().for_each(|(row, differs)| *differs &= hashes[0][row] != hashes[1][row]);
        }
        Ok(differs)
    };
    before.iter().zip(after).map(differs).collect()
}

/// The column that lists, for each row, the names of its changed columns.
pub fn name_lists<'a>(rows: impl Iterator<Item = impl Iterator<Item = &'a str>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    rows.for_each(|names| lists.append_value(names.map(Some)));
    Arc::new(lists.finish())
}

/// A column for `values`, whose name gains underscores while one of the table's columns has it.
pub fn extra_field(name: &str, values: &ArrayRef, table: &arrow::datatypes::Schema) -> Arc<Field> {
    let mut name = name.to_owned();
    while crate::values::types::find_field(table.fields(), &name).is_some() {
        name.insert(0, '_');
    }
    Arc::new(Field::new(name, values.data_type().clone(), true))
}
