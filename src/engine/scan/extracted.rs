//! Scanning the parts of an extract.

use std::collections::HashSet;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};

use super::{Facts, NULL_SCOPE, RECORD_BYTES, scopes};
use crate::columnar::in_parallel;
use crate::engine::key::{self, Keys};
use crate::engine::plan::{Plan, evaluate_all, inputs};
use crate::engine::record::Record;
use crate::engine::refusal::Examples;
use crate::engine::shuffle::{Buckets, Sealed};
use crate::engine::sieve::{Entries, Sieve, Sifted};
use crate::engine::suspects::{Gatherer, Suspects};
use crate::engine::{EXPANSION, Job, Step};
use crate::model::{Event, Micros, Result};

/// What the scan of an extract's part saw beside its records. The examples are rows.
#[derive(Default, Serialize, Deserialize)]
pub struct ExtractNotes {
    /// What ended the scan: a value of the wrong kind, and its row.
    pub misfit: Option<(String, u32)>,
    pub null_keys: Examples<u32>,
    pub null_times: Examples<(Vec<u8>, u32)>,
    pub times_past_current: Examples<(Vec<u8>, u32)>,
    pub scopes: HashSet<u64>,
    /// The earliest `updated_at` of the records.
    pub earliest: Option<Micros>,
}

#[cfg(feature = "cluster")]
impl ExtractNotes {
    pub fn has_faults(&self) -> bool {
        self.misfit.is_some() || self.null_keys.count + self.null_times.count + self.times_past_current.count > 0
    }
}

pub struct ScannedPart<Records> {
    pub records: Records,
    pub notes: ExtractNotes,
    pub sifted: Vec<Sifted>,
    pub suspects: Option<Suspects>,
}

/// The columns that the scan reads.
fn extract_columns(job: &Job, step: &Step) -> Vec<usize> {
    let checked = job.plan.checked.iter().filter(|_| job.needs_fingerprints());
    inputs(job.plan.on_extract().chain(checked), step.extract.schema())
}

/// Scans some `parts` of one of the job's extracts on all cores, and meanwhile fetches the next extract. It stops short
/// if the sieve is spoilt.
pub fn extract_parts(
    job: &Job,
    step: usize,
    parts: impl Iterator<Item = usize> + Send,
    sieve: Option<&Sieve>,
    partitions: usize,
) -> Result<Vec<ScannedPart<Sealed>>> {
    let next = job.steps.get(step + 1);
    let step = &job.steps[step];
    std::thread::scope(|scope| {
        if let Some(next) = next.filter(|next| next.extract.is_remote()) {
            scope.spawn(|| next.extract.prefetch(&extract_columns(job, next)));
        }
        in_parallel(parts.take_while(|_| !sieve.is_some_and(Sieve::is_spoilt)), |part| {
            let ScannedPart { records, notes, sifted, suspects } = extract_part(job, step, part, sieve, partitions)?;
            (job.observer)(Event::Advanced(step.extract.parts()[part].rows as u64));
            Ok(ScannedPart { records: records.seal(job.scratch)?, notes, sifted, suspects })
        })
    })
}

/// Makes records of the rows that pass the `sieve`, or of all.
pub fn extract_part(
    job: &Job,
    step: &Step,
    part: usize,
    sieve: Option<&Sieve>,
    partitions: usize,
) -> Result<ScannedPart<Buckets>> {
    let plan = job.plan;
    let rows = step.extract.parts()[part].rows;
    let columns = extract_columns(job, step);
    let read_bytes =
        step.extract.parts()[part].stored_bytes() * columns.len() / step.extract.schema().fields().len().max(1);
    let _turn = job.scratch.budget().admit(read_bytes * EXPANSION);
    let sort_fields =
        plan.order.iter().map(|(term, options)| SortField::new_with_options(term.data_type.clone(), *options));
    let sorter = RowConverter::new(sort_fields.collect())?;
    let mut records = Buckets::new(partitions, if sieve.is_some() { rows } else { rows * RECORD_BYTES });
    let mut notes = ExtractNotes::default();
    let mut sifted = Vec::new();
    let mut keys = Keys::default();
    let mut gatherer = sieve.map(|_| Gatherer::new(rows));
    let mut first = 0;
    for batch in step.extract.read(part, &columns, None)? {
        let mut batch = batch?;
        let count = batch.num_rows() as u32;
        let facts = match Facts::of(job, &batch)? {
            Ok(facts) => facts,
            Err((cause, row)) => {
                notes.misfit = Some((cause, first + row));
                break;
            }
        };
        let mut passed = None;
        if let Some(sieve) = sieve {
            let entries = Entries::new(&evaluate_all(&plan.key, &batch)?, &facts.marks(job), &mut keys)?;
            let Some(entries) = sieve.require(entries) else { break };
            let (offsets, outcome) = sieve.sift(&entries);
            let offsets = UInt32Array::from(offsets);
            if offsets.len() < batch.num_rows() {
                batch = take_record_batch(&batch, &offsets)?;
            }
            let in_part = offsets.values().iter().map(|offset| first + offset);
            gatherer = gatherer.map_or(Ok(None), |kept| kept.add(&batch, in_part, job.scratch.budget()))?;
            sifted.push(outcome);
            passed = Some(offsets);
        }

        let orders = orders(plan, &sorter, &batch)?;
        let scopes = scopes(plan, &batch, &mut keys)?;
        plan.keys(&batch, &mut keys)?;
        for index in 0..batch.num_rows() {
            let offset = passed.as_ref().map_or(index, |passed| passed.value(index) as usize);
            let order = orders.as_ref().map(|orders| orders.row(index));
            let record = Record {
                key: keys.get(index),
                row: first + offset as u32,
                is_deleted: facts.is_deleted(offset),
                updated_at: facts.updated_at(offset),
                fingerprint: facts.fingerprints.get(offset).copied(),
                scope: scopes.get(index).copied(),
                order: order.as_ref().map_or(&[], |order| order.data()),
                ..Record::default()
            };
            match record.updated_at {
                _ if key::is_null(record.key) => notes.null_keys.add(|| record.row),
                None if facts.needs_time && !record.is_deleted => {
                    notes.null_times.add(|| (record.key.to_vec(), record.row));
                }
                Some(time) if time >= facts.current => {
                    notes.times_past_current.add(|| (record.key.to_vec(), record.row));
                }
                _ => record.write(records.of_hash(key::hash(record.key))),
            }
            notes.earliest = notes.earliest.into_iter().chain(record.updated_at).min();
            // A delete that carries only its key says nothing about scopes.
            if let Some(scope) = record.scope.filter(|scope| !record.is_deleted || *scope != NULL_SCOPE) {
                notes.scopes.insert(scope);
            }
        }
        first += count;
    }
    let suspects = gatherer.map_or(Ok(None), |gatherer| gatherer.finish(columns))?;
    Ok(ScannedPart { records, notes, sifted, suspects })
}

fn orders(plan: &Plan, sorter: &RowConverter, batch: &RecordBatch) -> Result<Option<Rows>> {
    let terms = plan.order.iter().map(|(term, _)| term.evaluate(batch)).collect::<Result<Vec<_>>>()?;
    Ok((!terms.is_empty()).then(|| sorter.convert_columns(&terms)).transpose()?)
}
