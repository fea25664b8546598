//! Scanning one span of a data file for its versions.

use arrow::array::{Array, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use super::{RECORD_BYTES, scopes, time_at};
use crate::columnar::{Span, cast, types};
use crate::engine::Job;
use crate::engine::key::{self, Keys};
use crate::engine::plan::{Plan, inputs};
use crate::engine::record::Record;
use crate::engine::shuffle::Buckets;
use crate::engine::sieve::{self, DOUBTFUL};
use crate::model::{Micros, Result};
use crate::table::{DataFile, Layout};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StoredNotes {
    pub closed: u64,
    /// Live versions that were left out, as no extract can change them.
    pub bystanders: u64,
    /// The stored fingerprints were missing, damaged or of another definition.
    pub lacked_fingerprints: bool,
}

/// Which facts about stored versions a scan gathers.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub fingerprints: bool,
    pub updated_at: bool,
    /// Takes `updated_at` from a version's own values, where they give one.
    pub recomputed_updated_at: bool,
    pub closed_starts: bool,
    /// The hashes of the only keys that can change.
    pub keys: Option<&'a HashTable<u64>>,
    /// The offsets of the only rows that matter.
    pub rows: Option<&'a [u32]>,
    /// Closed versions that ended no later than this are left out.
    pub ended_after: Micros,
}

impl Wanted<'_> {
    /// What a job needs of its current files.
    pub fn by(job: &Job) -> Self {
        Self {
            fingerprints: job.needs_fingerprints(),
            updated_at: !job.policy.compares_values || job.policy.is_log,
            recomputed_updated_at: job.has_mixed_times && !job.policy.compares_values,
            closed_starts: false,
            keys: None,
            rows: None,
            ended_after: Micros::MIN,
        }
    }

    /// What it needs of its history files, for keys that would start as early as `earliest`.
    pub fn of_history(job: &Job, earliest: Micros) -> Self {
        Self { fingerprints: false, ended_after: earliest, ..Self::by(job) }
    }
}

/// One batch of stored versions.
pub(super) struct Versions<'a> {
    pub(super) batch: &'a RecordBatch,
    /// How many rows were read before it.
    pub(super) first: usize,
    pub(super) ends: &'a TimestampMicrosecondArray,
    starts: Option<&'a TimestampMicrosecondArray>,
    updates: Option<&'a TimestampMicrosecondArray>,
    own_times: Option<&'a TimestampMicrosecondArray>,
    deletes: Option<&'a StringViewArray>,
    fingerprints: &'a [u64],
}

impl Versions<'_> {
    #[inline(always)]
    fn updated_at(&self, index: usize) -> Option<Micros> {
        let at = |times: Option<_>| time_at(times?, index);
        at(self.own_times).or_else(|| at(self.updates))
    }

    /// What the sieve compares: the `updated_at` where that was read, else the fingerprint.
    pub(super) fn marks(&self) -> Vec<u64> {
        match self.updates {
            None => self.fingerprints.iter().map(|fingerprint| sieve::mark(*fingerprint)).collect(),
            Some(times) if times.null_count() == 0 && self.own_times.is_none() => {
                times.values().iter().map(|time| sieve::mark(*time as u64)).collect()
            }
            Some(times) => (0..times.len())
                .map(|row| self.updated_at(row).map_or(DOUBTFUL, |time| sieve::mark(time as u64)))
                .collect(),
        }
    }

    #[inline(always)]
    pub(super) fn is_tombstone(&self, index: usize) -> bool {
        self.deletes.is_some_and(|deletes| deletes.is_valid(index) && deletes.value(index) == "True")
    }
}

/// Visits the wanted rows, masked or not, and says whether their fingerprints had to be computed.
pub(super) fn read(
    plan: &Plan,
    layout: &Layout,
    file: &DataFile,
    span: &Span,
    wanted: Wanted,
    with_starts: bool,
    mut visit: impl FnMut(&Versions) -> Result<()>,
) -> Result<bool> {
    let stored = if wanted.fingerprints { stored_fingerprints(plan, file, span)? } else { None };
    let is_lacking = wanted.fingerprints && stored.is_none();
    let checked = plan.checked.iter().filter(|_| is_lacking);
    let recomputed = plan
        .updated_at
        .as_ref()
        .filter(|e| wanted.recomputed_updated_at && !e.inputs.fields().is_empty() && !e.reads_clock);
    let meta = [
        Some(layout.valid_to),
        with_starts.then_some(layout.valid_from),
        wanted.updated_at.then_some(layout.updated_at),
        layout.is_deleted,
    ];
    let mut columns = meta.map(|column| column.unwrap_or(layout.valid_to)).to_vec();
    columns.extend(inputs(plan.key.iter().chain(&plan.scope).chain(checked).chain(recomputed), &layout.schema));

    let mut fingerprints = stored.unwrap_or_default();
    let mut first = 0;
    if let Some(rows) = wanted.rows.filter(|_| !fingerprints.is_empty()) {
        fingerprints = rows.iter().map(|row| fingerprints[*row as usize]).collect();
    }
    if wanted.rows.is_some_and(<[u32]>::is_empty) {
        return Ok(is_lacking);
    }
    for batch in file.read(span, &columns, wanted.rows)? {
        let batch = &batch?;
        if is_lacking {
            plan.fingerprints(batch, &mut fingerprints)?;
        }
        let own_times =
            recomputed.and_then(|e| cast::lossless(&e.evaluate(batch).ok()?, &types::instant(), plan.zone).ok());
        visit(&Versions {
            batch,
            first,
            ends: batch.column(0).as_primitive(),
            starts: meta[1].map(|_| batch.column(1).as_primitive()),
            updates: meta[2].map(|_| batch.column(2).as_primitive()),
            own_times: own_times.as_ref().map(|times| times.as_primitive()),
            deletes: meta[3].map(|_| batch.column(3).as_string_view()),
            fingerprints: fingerprints.get(first..first + batch.num_rows()).unwrap_or_default(),
        })?;
        first += batch.num_rows();
    }
    Ok(is_lacking)
}

pub fn stored_fingerprints(plan: &Plan, file: &DataFile, span: &Span) -> Result<Option<Vec<u64>>> {
    let Some(seals) = &file.seals else { return Ok(None) };
    seals.fingerprints(&file.parquet, span.row_group, plan.fingerprint_definition(Some(file)))
}

/// `layout` is the one that the file was written under.
pub fn stored_part(
    plan: &Plan,
    layout: &Layout,
    file: &DataFile,
    span: &Span,
    wanted: Wanted,
    partitions: usize,
) -> Result<(Buckets, StoredNotes)> {
    let mut buckets = Buckets::new(partitions, wanted.rows.map_or(span.rows.len(), <[u32]>::len) * RECORD_BYTES);
    let mut notes = StoredNotes::default();
    let mut keys = Keys::default();
    let has_mask = !file.masked.is_empty();
    notes.lacked_fingerprints = read(plan, layout, file, span, wanted, true, |versions| {
        let scopes = scopes(plan, versions.batch, &mut keys)?;
        plan.keys(versions.batch, &mut keys)?;
        for index in 0..versions.batch.num_rows() {
            let row = wanted.rows.map_or((versions.first + index) as u32, |rows| rows[versions.first + index]);
            if has_mask && file.masked.contains(span.first_row + u64::from(row)) {
                continue;
            }
            let key = keys.get(index);
            let start = versions.starts.and_then(|starts| time_at(starts, index));
            let mut record = Record { key, row, end: layout.end(time_at(versions.ends, index)), ..Record::default() };
            if let Some(end) = record.end {
                notes.closed += 1;
                if end <= wanted.ended_after {
                    continue;
                }
                record.start = start.filter(|_| wanted.closed_starts);
            } else {
                record.start = start;
                record.updated_at = versions.updated_at(index).filter(|time| Some(*time) != start);
                record.is_deleted = versions.is_tombstone(index);
                record.fingerprint = versions.fingerprints.get(index).copied();
                record.scope = scopes.get(index).copied();
            }
            let hash = key::hash(key);
            if wanted.keys.is_none_or(|keys| keys.find(hash, |known| *known == hash).is_some()) {
                record.write(buckets.of_hash(hash));
            } else {
                notes.bystanders += u64::from(record.end.is_none() && !record.is_deleted);
            }
        }
        Ok(())
    })?;
    Ok((buckets, notes))
}
