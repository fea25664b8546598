//! The first stage: each row of the extracts and of the table becomes a [`Record`] in its key's partition.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, Rows, SortField};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use super::key::{self, Keys};
use super::plan::{Plan, evaluate_all, inputs};
use super::record::Record;
use super::refusal::Examples;
use super::shuffle::Buckets;
use super::suspects::{Familiar, Gatherer, Suspects};
use super::{Job, Step};
use crate::columnar::{Span, cast, types};
use crate::model::{Error, Micros, Result, Strategy};
use crate::table::{DataFile, Layout};

/// About what a record with a short key takes.
const RECORD_BYTES: usize = 28;

/// What the scan of an extract's part saw beside its records. The examples are rows.
#[derive(Default, Serialize, Deserialize)]
pub struct ExtractNotes {
    pub null_keys: Examples<u32>,
    pub null_times: Examples<(Vec<u8>, u32)>,
    pub times_past_current: Examples<(Vec<u8>, u32)>,
    pub scopes: HashSet<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StoredNotes {
    pub closed: u64,
    /// Live versions that were left out, as no extract has their key.
    pub bystanders: u64,
    /// The stored fingerprints were missing, damaged or of another definition.
    pub lacked_fingerprints: bool,
}

fn extract_columns(job: &Job, step: &Step) -> Vec<usize> {
    let checked = job.plan.checked.iter().filter(|_| job.needs_fingerprints());
    inputs(job.plan.on_extract().chain(checked), step.extract.schema())
}

/// Whether the scan has whole rows and their fingerprints in hand, and so can keep the suspects.
pub fn sees_whole_rows(job: &Job, step: &Step) -> bool {
    job.needs_fingerprints()
        && !job.policy.is_log
        && extract_columns(job, step).len() == step.extract.schema().fields().len()
}

/// Keeps the rows that are not familiar from `before`, and makes all rows familiar to the extract `after`.
pub fn extract_part(
    job: &Job,
    (step, part): (&Step, usize),
    [before, after]: [Option<&Familiar>; 2],
    partitions: usize,
) -> Result<(Buckets, ExtractNotes, Option<Suspects>)> {
    let (plan, extract, columns) = (job.plan, step.extract, extract_columns(job, step));
    let mut gatherer = before.map(|familiar| Gatherer::new(familiar, extract.parts()[part].rows));
    let sort_fields =
        plan.order.iter().map(|(term, options)| SortField::new_with_options(term.data_type.clone(), *options));
    let sorter = RowConverter::new(sort_fields.collect())?;
    let needs_time = job.rules.strategy == Strategy::Timestamp || job.policy.is_log;
    let current = plan.layout.valid_to_current.unwrap_or(Micros::MAX);

    let mut buckets = Buckets::new(partitions, extract.parts()[part].rows * RECORD_BYTES);
    let (mut notes, mut keys, mut fingerprints, mut first) = (ExtractNotes::default(), Keys::default(), Vec::new(), 0);
    for batch in extract.read(part, &columns, None)? {
        let batch = batch?;
        let convert = |setting: &str, values: ArrayRef, to: &DataType, wanted: &str| {
            cast::lossless(&values, to, plan.zone).map_err(|misfit| {
                Error::refused(format!("`{setting}` gives `{}`, which is not {wanted}", misfit.value))
                    .details([extract.locate(part, first + misfit.row as u32)])
                    .hint("nothing was written; correct the value, or convert it in a SQL expression")
            })
        };
        let times =
            plan.updated_at.as_ref().map(|e| convert("updated_at", e.evaluate(&batch)?, &types::instant(), "a time"));
        let times: Option<TimestampMicrosecondArray> = times.transpose()?.map(|times| times.as_primitive().clone());
        let deletes = plan
            .deleted_when
            .as_ref()
            .map(|e| convert("deleted_when", e.evaluate(&batch)?, &DataType::Boolean, "true or false"));
        let deletes = deletes.transpose()?.map(|deletes| deletes.as_boolean().clone());
        let orders = orders(plan, &sorter, &batch)?;
        let scopes = scopes(plan, &batch, &mut keys)?;
        plan.keys(&batch, &mut keys)?;
        fingerprints.clear();
        if job.needs_fingerprints() {
            plan.fingerprints(&batch, &mut fingerprints)?;
            after.inspect(|familiar| familiar.add(&fingerprints));
            gatherer =
                gatherer.map_or(Ok(None), |kept| kept.add(&batch, first, &fingerprints, job.scratch.budget()))?;
        }

        for index in 0..batch.num_rows() {
            let order = orders.as_ref().map(|orders| orders.row(index));
            let record = Record {
                key: keys.get(index),
                row: first + index as u32,
                is_deleted: deletes.as_ref().is_some_and(|deletes| deletes.is_valid(index) && deletes.value(index)),
                updated_at: times.as_ref().and_then(|times| time_at(times, index)),
                fingerprint: fingerprints.get(index).copied(),
                scope: scopes.get(index).copied(),
                order: order.as_ref().map_or(&[], |order| order.data()),
                ..Record::default()
            };
            match record.updated_at {
                _ if key::is_null(record.key) => notes.null_keys.add(|| record.row),
                None if needs_time && !record.is_deleted => notes.null_times.add(|| (record.key.to_vec(), record.row)),
                Some(time) if time >= current => notes.times_past_current.add(|| (record.key.to_vec(), record.row)),
                _ => record.write(buckets.of_hash(key::hash(record.key))),
            }
            // A delete that carries only its key says nothing about scopes.
            if let Some(scope) = record.scope.filter(|scope| !record.is_deleted || *scope != NULL_SCOPE) {
                notes.scopes.insert(scope);
            }
        }
        first += batch.num_rows() as u32;
    }
    Ok((buckets, notes, gatherer.map_or(Ok(None), Gatherer::finish)?))
}

/// Which facts about stored versions a scan gathers.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub fingerprints: bool,
    /// Takes the fingerprints of live versions.
    pub familiar: Option<&'a Familiar>,
    pub updated_at: bool,
    /// Takes `updated_at` from a version's own values, where they give one.
    pub recomputed_updated_at: bool,
    pub closed_starts: bool,
    /// The hashes of the only keys that can change.
    pub keys: Option<&'a HashTable<u64>>,
    /// Closed versions that ended no later than this are left out.
    pub ended_after: Micros,
}

impl Wanted<'_> {
    /// What a job needs of its current files, or with `ended_after`, of its history files.
    pub fn by(job: &Job, ended_after: Micros) -> Self {
        Self {
            fingerprints: job.needs_fingerprints() && ended_after == Micros::MIN,
            updated_at: !job.policy.compares_values || job.policy.is_log,
            recomputed_updated_at: job.has_mixed_times && !job.policy.compares_values,
            familiar: None,
            closed_starts: false,
            keys: None,
            ended_after,
        }
    }
}

/// `layout` is the one that the file was written under.
pub fn stored_part(
    plan: &Plan,
    layout: &Layout,
    (file, span): (&DataFile, &Span),
    wanted: Wanted,
    partitions: usize,
) -> Result<(Buckets, StoredNotes)> {
    let stored = if wanted.fingerprints { stored_fingerprints(plan, file, span)? } else { None };
    let mut notes =
        StoredNotes { lacked_fingerprints: wanted.fingerprints && stored.is_none(), ..StoredNotes::default() };
    let checked = plan.checked.iter().filter(|_| notes.lacked_fingerprints);
    let recomputed = plan
        .updated_at
        .as_ref()
        .filter(|e| wanted.recomputed_updated_at && !e.inputs.fields().is_empty() && !e.reads_clock);
    let mut columns =
        vec![layout.valid_from, layout.valid_to, if wanted.updated_at { layout.updated_at } else { layout.valid_from }];
    columns.extend(layout.is_deleted);
    columns.extend(inputs(plan.key.iter().chain(&plan.scope).chain(checked).chain(recomputed), &layout.schema));

    let mut buckets = Buckets::new(partitions, span.rows.len() * RECORD_BYTES);
    let (mut keys, mut fingerprints, mut first) = (Keys::default(), stored.unwrap_or_default(), 0);
    let (mut live, has_mask) = (Vec::new(), !file.masked.is_empty());
    for batch in file.read(span, &columns, None)? {
        let batch = batch?;
        let [starts, ends, updates] = [0, 1, 2].map(|column| batch.column(column).as_primitive());
        let own_times =
            recomputed.and_then(|e| cast::lossless(&e.evaluate(&batch).ok()?, &types::instant(), plan.zone).ok());
        let own_times = own_times.as_ref().map(|times| times.as_primitive());
        let deletes = layout.is_deleted.map(|_| batch.column(3).as_string_view());
        let scopes = scopes(plan, &batch, &mut keys)?;
        plan.keys(&batch, &mut keys)?;
        if notes.lacked_fingerprints {
            plan.fingerprints(&batch, &mut fingerprints)?;
        }

        for index in 0..batch.num_rows() {
            let (key, row) = (keys.get(index), first + index);
            if has_mask && file.masked.contains(span.first_row + row as u64) {
                continue;
            }
            let mut record =
                Record { key, row: row as u32, end: layout.end(time_at(ends, index)), ..Record::default() };
            if let Some(end) = record.end {
                notes.closed += 1;
                if end <= wanted.ended_after {
                    continue;
                }
                record.start = time_at(starts, index).filter(|_| wanted.closed_starts);
            } else {
                record.start = time_at(starts, index);
                let updated_at = own_times.and_then(|times| time_at(times, index)).or_else(|| time_at(updates, index));
                record.updated_at = updated_at.filter(|time| Some(*time) != record.start);
                record.is_deleted =
                    deletes.is_some_and(|deletes| deletes.is_valid(index) && deletes.value(index) == "True");
                record.fingerprint = fingerprints.get(row).copied();
                record.scope = scopes.get(index).copied();
                live.extend(record.fingerprint.filter(|_| !record.is_deleted));
            }
            let hash = key::hash(key);
            if wanted.keys.is_none_or(|keys| keys.find(hash, |known| *known == hash).is_some()) {
                record.write(buckets.of_hash(hash));
            } else {
                notes.bystanders += u64::from(record.end.is_none() && !record.is_deleted);
            }
        }
        first += batch.num_rows();
        wanted.familiar.inspect(|familiar| familiar.add(&live));
        live.clear();
    }
    Ok((buckets, notes))
}

pub fn stored_fingerprints(plan: &Plan, file: &DataFile, span: &Span) -> Result<Option<Vec<u64>>> {
    let Some(seals) = &file.seals else { return Ok(None) };
    seals.fingerprints(&file.parquet, span.row_group, plan.fingerprint_definition(Some(file)))
}

#[inline(always)]
fn time_at(times: &TimestampMicrosecondArray, index: usize) -> Option<Micros> {
    times.is_valid(index).then(|| times.value(index))
}

const NULL_SCOPE: u64 = 0;

/// A hash of each row's `delete_scope`, or nothing where there is none.
fn scopes(plan: &Plan, batch: &RecordBatch, buffer: &mut Keys) -> Result<Vec<u64>> {
    if plan.scope.is_empty() {
        return Ok(Vec::new());
    }
    buffer.fill(&evaluate_all(&plan.scope, batch)?)?;
    let scopes = (0..batch.num_rows()).map(|row| buffer.get(row));
    Ok(scopes.map(|scope| if key::is_null(scope) { NULL_SCOPE } else { key::hash(scope) }).collect())
}

fn orders(plan: &Plan, sorter: &RowConverter, batch: &RecordBatch) -> Result<Option<Rows>> {
    let terms = plan.order.iter().map(|(term, _)| term.evaluate(batch)).collect::<Result<Vec<_>>>()?;
    Ok((!terms.is_empty()).then(|| sorter.convert_columns(&terms)).transpose()?)
}
