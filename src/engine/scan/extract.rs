//! Scanning the parts of an extract.

use std::collections::HashSet;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};

use super::{NULL_SCOPE, RECORD_BYTES, RowValues, scopes};
use crate::engine::compiled_rules::{CompiledRules, inputs};
use crate::engine::key::{self, EncodedKeys};
use crate::engine::refusal::Examples;
use crate::engine::sequence::Sequences;
use crate::engine::shuffle::{Buckets, ShuffleBlock};
use crate::engine::shuffle_record::Record;
use crate::engine::{EXPANSION, Job, Step};
use crate::model::{Event, Micros, Result};
use crate::parallel::in_parallel;

/// What the scan of an extract's part saw beside its records. The examples are rows.
#[derive(Default, Serialize, Deserialize)]
pub struct ExtractScanStats {
    /// What ended the scan: a value of the wrong kind, and its row.
    pub cast_error: Option<(String, u32)>,
    pub null_keys: Examples<u32>,
    pub null_times: Examples<(Vec<u8>, u32)>,
    pub times_past_current: Examples<(Vec<u8>, u32)>,
    pub scopes: HashSet<u64>,
    /// The earliest `updated_at` of the records.
    pub earliest: Option<Micros>,
}

impl ExtractScanStats {
    pub fn has_faults(&self) -> bool {
        self.cast_error.is_some() || self.null_keys.count + self.null_times.count + self.times_past_current.count > 0
    }
}

pub struct ScannedPart<Records = ShuffleBlock> {
    pub records: Records,
    pub scan_stats: ExtractScanStats,
}

/// Chooses the rows of one part that become records.
pub trait RowFilter {
    /// Whether most rows pass, which sizes the buffers.
    const PASSES_MOST: bool;
    type Output: Send;

    /// `first_row` is the batch's offset in its part. `None` ends the scan of the part.
    fn select(&mut self, batch: RecordBatch, values: &RowValues, first_row: u32) -> Result<Option<Selection>>;

    /// `columns` are those of the extract that the batches had.
    fn finish(self, columns: Vec<usize>) -> Result<Self::Output>;
}

pub struct Selection {
    /// The rows that pass.
    pub batch: RecordBatch,
    /// Where they were in the whole batch, unless all passed.
    pub offsets: Option<UInt32Array>,
}

pub struct AllRows;

impl RowFilter for AllRows {
    const PASSES_MOST: bool = true;
    type Output = ();

    fn select(&mut self, batch: RecordBatch, _: &RowValues, _: u32) -> Result<Option<Selection>> {
        Ok(Some(Selection { batch, offsets: None }))
    }

    fn finish(self, _: Vec<usize>) -> Result<()> {
        Ok(())
    }
}

/// The columns that the scan reads.
fn extract_columns(job: &Job, step: &Step) -> Vec<usize> {
    let checked = job.compiled.checked.iter().filter(|_| job.needs_fingerprints());
    inputs(job.compiled.on_extract().chain(checked), step.extract.schema())
}

/// Starts to fetch what the scan of some `parts` will read.
pub fn prefetch_parts(job: &Job, step: &Step, parts: impl Iterator<Item = usize>) {
    let columns = extract_columns(job, step);
    parts.for_each(|part| step.extract.prefetch(part, &columns));
}

/// Scans some `parts` of one of the job's extracts on all cores.
pub fn extract_parts<F: RowFilter>(
    job: &Job,
    step: &Step,
    parts: impl Iterator<Item = usize> + Send,
    partitions: usize,
    new_filter: impl Fn(usize) -> F + Sync,
) -> Result<Vec<(ScannedPart, F::Output)>> {
    in_parallel(parts, |part| {
        let (scanned, output) = extract_part(job, step, part, new_filter(part), partitions)?;
        (job.observer)(Event::Advanced(step.extract.parts()[part].rows as u64));
        Ok((ScannedPart { records: scanned.records.finish(job.scratch)?, scan_stats: scanned.scan_stats }, output))
    })
}

/// Makes records of the rows that pass the `filter`.
pub fn extract_part<F: RowFilter>(
    job: &Job,
    step: &Step,
    part: usize,
    mut filter: F,
    partitions: usize,
) -> Result<(ScannedPart<Buckets>, F::Output)> {
    let compiled = job.compiled;
    let rows = step.extract.parts()[part].rows;
    let columns = extract_columns(job, step);
    let read_bytes =
        step.extract.parts()[part].stored_bytes() * columns.len() / step.extract.schema().fields().len().max(1);
    let _permit = job.scratch.budget().admit(read_bytes * EXPANSION);
    let sort_fields =
        compiled.order.iter().map(|(term, options)| SortField::new_with_options(term.data_type.clone(), *options));
    let sorter = (!job.policy.is_log).then(|| RowConverter::new(sort_fields.collect())).transpose()?;
    let mut records = Buckets::new(partitions, if F::PASSES_MOST { rows * RECORD_BYTES } else { rows });
    let mut scan_stats = ExtractScanStats::default();
    let mut keys = EncodedKeys::default();
    let mut first = 0;
    for batch in step.extract.read(part, &columns, None)? {
        let batch = batch?;
        let count = batch.num_rows() as u32;
        let values = match RowValues::of(job, &batch)? {
            Ok(values) => values,
            Err((cause, row)) => {
                scan_stats.cast_error = Some((cause, first + row));
                break;
            }
        };
        let Some(Selection { batch, offsets: passed }) = filter.select(batch, &values, first)? else { break };
        let orders = sorter.as_ref().map(|sorter| orders(compiled, sorter, &batch)).transpose()?.flatten();
        let sequences = if job.policy.is_log { Sequences::of(compiled, &batch)? } else { Sequences::default() };
        let scopes = scopes(compiled, &batch, &mut keys)?;
        compiled.keys(&batch, &mut keys)?;
        for index in 0..batch.num_rows() {
            let offset = passed.as_ref().map_or(index, |passed| passed.value(index) as usize);
            let order = orders.as_ref().map(|orders| orders.row(index));
            let record = Record {
                key: keys.get(index),
                row: first + offset as u32,
                is_deleted: values.is_deleted(offset),
                updated_at: values.updated_at(offset),
                start: values.first_valid_from(offset),
                fingerprint: values.fingerprints.get(offset).copied(),
                rounded_fingerprint: values.rounded_fingerprints.get(offset).copied(),
                scope: scopes.get(index).copied(),
                order: order.as_ref().map_or(sequences.get(index), |order| order.data()),
                ..Record::default()
            };
            match record.updated_at {
                _ if step.markers.is_truncate((part as u32, record.row)) => {}
                _ if key::is_null(record.key) => scan_stats.null_keys.add(|| record.row),
                None if values.needs_time && !record.is_deleted => {
                    scan_stats.null_times.add(|| (record.key.to_vec(), record.row));
                }
                Some(time) if time >= values.current => {
                    scan_stats.times_past_current.add(|| (record.key.to_vec(), record.row));
                }
                _ => record.write(records.of_hash(key::hash(record.key))),
            }
            // Whether a version may start early depends on all of its key's closed ones.
            let time = record.start.map(|_| Micros::MIN).or(record.updated_at);
            scan_stats.earliest = scan_stats.earliest.into_iter().chain(time).min();
            // A delete that carries only its key says nothing about scopes.
            if let Some(scope) = record.scope.filter(|scope| !record.is_deleted || *scope != NULL_SCOPE) {
                scan_stats.scopes.insert(scope);
            }
        }
        first += count;
    }
    Ok((ScannedPart { records, scan_stats }, filter.finish(columns)?))
}

fn orders(compiled: &CompiledRules, sorter: &RowConverter, batch: &RecordBatch) -> Result<Option<Rows>> {
    let terms = compiled.order.iter().map(|(term, _)| term.evaluate(batch)).collect::<Result<Vec<_>>>()?;
    Ok((!terms.is_empty()).then(|| sorter.convert_columns(&terms)).transpose()?)
}
