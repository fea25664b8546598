//! Scanning one span of a data file for its versions.

use arrow::array::{Array, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray, UInt32Array};
use arrow::compute::take_record_batch;
use hashbrown::HashSet;
use serde::{Deserialize, Serialize};

use super::{RECORD_BYTES, scopes, time_at};
use crate::columnar::Span;
use crate::engine::Job;
use crate::engine::compiled_rules::{CompiledRules, inputs};
use crate::engine::key::{self, EncodedKeys};
use crate::engine::sequence::Sequences;
use crate::engine::shuffle::Buckets;
use crate::engine::shuffle_record::Record;
use crate::model::{Micros, Result};
use crate::scd::Policy;
use crate::scd::change_token::ALWAYS_CHECK;
use crate::sql::Expression;
use crate::table::{DataFile, Layout, is_tombstone};
use crate::values::{cast, types};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StoredScanStats {
    pub closed: u64,
    /// Live versions that were left out, as no extract can change them.
    pub skipped_live: u64,
    /// The stored fingerprints were missing, damaged or of another definition.
    pub lacked_fingerprints: bool,
}

/// Which facts about stored versions a scan gathers.
#[derive(Clone, Copy)]
pub struct StoredScan<'a> {
    pub fingerprints: bool,
    pub updated_at: bool,
    /// Takes `updated_at` from a version's own values, where they give one.
    pub recomputed_updated_at: bool,
    pub closed_starts: bool,
    /// The open versions' places in their change log.
    pub sequences: bool,
    /// The hashes of the only keys that can change.
    pub keys: Option<&'a HashSet<u64>>,
    /// The offsets of the only rows that matter.
    pub rows: Option<&'a [u32]>,
    /// Closed versions that ended no later than this are left out.
    pub ended_after: Micros,
}

impl StoredScan<'_> {
    /// What a job needs of its current files.
    pub fn by(job: &Job) -> Self {
        Self {
            fingerprints: job.needs_fingerprints(),
            updated_at: !job.policy.compares_values || job.policy.is_log || job.policy.has_early_starts,
            recomputed_updated_at: job.has_mixed_times && !job.policy.compares_values,
            closed_starts: false,
            sequences: job.policy.is_log,
            keys: None,
            rows: None,
            ended_after: Micros::MIN,
        }
    }

    /// What it needs of its history files, for keys that would start as early as `earliest`.
    pub fn of_history(job: &Job, earliest: Micros) -> Self {
        Self { fingerprints: false, sequences: false, ended_after: earliest, ..Self::by(job) }
    }
}

/// One batch of stored versions.
pub struct Versions<'a> {
    pub batch: &'a RecordBatch,
    /// How many rows were read before it.
    pub first: usize,
    pub ends: &'a TimestampMicrosecondArray,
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

    pub fn change_tokens(&self, policy: &Policy) -> Vec<u64> {
        let rows = self.batch.num_rows();
        match self.updates {
            Some(times) if times.null_count() > 0 || self.own_times.is_some() => {
                let times: Vec<_> =
                    (0..rows).map(|row| self.updated_at(row).unwrap_or(ALWAYS_CHECK as Micros)).collect();
                policy.change_tokens(rows, Some(&times), self.fingerprints)
            }
            times => policy.change_tokens(rows, times.map(|times| times.values().as_ref()), self.fingerprints),
        }
    }

    #[inline(always)]
    pub fn is_tombstone(&self, index: usize) -> bool {
        is_tombstone(self.deletes, index)
    }
}

fn recomputed_updated_at<'a>(compiled: &'a CompiledRules, wanted: StoredScan) -> Option<&'a Expression> {
    let is_usable = |expression: &&Expression| !expression.inputs.fields().is_empty() && !expression.reads_clock;
    compiled.updated_at.as_ref().filter(|_| wanted.recomputed_updated_at).filter(is_usable)
}

/// Where a scan finds the ends, the starts, the `updated_at` and the tombstone flags that it needs.
fn meta_columns(
    layout: &Layout,
    file: &DataFile,
    span: &Span,
    wanted: StoredScan,
    with_starts: bool,
) -> [Option<usize>; 4] {
    // Under `timestamp`, nearly every version starts at its `updated_at`, so one column serves for both.
    let are_same = with_starts && wanted.updated_at && file.are_equal(span, [layout.valid_from, layout.updated_at]);
    [
        Some(layout.valid_to),
        with_starts.then_some(if are_same { layout.updated_at } else { layout.valid_from }),
        wanted.updated_at.then_some(layout.updated_at),
        layout.is_deleted,
    ]
}

fn data_columns(compiled: &CompiledRules, layout: &Layout, wanted: StoredScan, lacks_fingerprints: bool) -> Vec<usize> {
    let checked = compiled.checked.iter().filter(|_| lacks_fingerprints);
    let order = compiled.order.iter().filter(|_| wanted.sequences).map(|(term, _)| term);
    let expressions = compiled.key.iter().chain(&compiled.scope).chain(checked).chain(order);
    inputs(expressions.chain(recomputed_updated_at(compiled, wanted)), &layout.schema)
}

/// Starts to fetch what a scan of a span will read.
pub fn prefetch_span(compiled: &CompiledRules, layout: &Layout, file: &DataFile, span: &Span, wanted: StoredScan) {
    let lacks_fingerprints = wanted.fingerprints && file.checksums.is_none();
    let mut columns = data_columns(compiled, layout, wanted, lacks_fingerprints);
    columns.extend(meta_columns(layout, file, span, wanted, true).into_iter().flatten());
    file.prefetch(span, &columns, wanted.fingerprints);
}

/// Visits the wanted rows, whether or not a deletion vector has removed them, and says whether their fingerprints had to be computed.
pub fn read_versions(
    compiled: &CompiledRules,
    layout: &Layout,
    file: &DataFile,
    span: &Span,
    wanted: StoredScan,
    with_starts: bool,
    mut visit: impl FnMut(&Versions) -> Result<()>,
) -> Result<bool> {
    let stored = if wanted.fingerprints { stored_fingerprints(compiled, file, span)? } else { None };
    let is_lacking = wanted.fingerprints && stored.is_none();
    let recomputed = recomputed_updated_at(compiled, wanted);
    let meta = meta_columns(layout, file, span, wanted, with_starts);
    let mut columns = meta.map(|column| column.unwrap_or(layout.valid_to)).to_vec();
    columns.extend(data_columns(compiled, layout, wanted, is_lacking));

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
            compiled.fingerprints(batch, &mut fingerprints)?;
        }
        let own_times =
            recomputed.and_then(|e| cast::lossless(&e.evaluate(batch).ok()?, &types::instant(), compiled.zone).ok());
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

pub fn stored_fingerprints(compiled: &CompiledRules, file: &DataFile, span: &Span) -> Result<Option<Vec<u64>>> {
    let Some(checksums) = &file.checksums else { return Ok(None) };
    checksums.fingerprints(&file.parquet, span.row_group, compiled.fingerprint_definition(Some(file)))
}

/// `layout` is the one that the file was written under.
pub fn stored_part(
    compiled: &CompiledRules,
    layout: &Layout,
    file: &DataFile,
    span: &Span,
    wanted: StoredScan,
    partitions: usize,
) -> Result<(Buckets, StoredScanStats)> {
    let mut buckets = Buckets::new(partitions, wanted.rows.map_or(span.rows.len(), <[u32]>::len) * RECORD_BYTES);
    let mut scan_stats = StoredScanStats::default();
    let mut keys = EncodedKeys::default();
    let has_removed_rows = !file.removed_rows.is_empty();
    scan_stats.lacked_fingerprints = read_versions(compiled, layout, file, span, wanted, true, |versions| {
        let scopes = scopes(compiled, versions.batch, &mut keys)?;
        compiled.keys(versions.batch, &mut keys)?;
        let mut matched = Vec::new();
        for index in 0..versions.batch.num_rows() {
            let row = wanted.rows.map_or((versions.first + index) as u32, |rows| rows[versions.first + index]);
            if has_removed_rows && file.removed_rows.contains(span.first_row + u64::from(row)) {
                continue;
            }
            let key = keys.get(index);
            let start = versions.starts.and_then(|starts| time_at(starts, index));
            let mut record = Record { key, row, end: layout.end(time_at(versions.ends, index)), ..Record::default() };
            if let Some(end) = record.end {
                scan_stats.closed += 1;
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
            if wanted.keys.is_none_or(|keys| keys.contains(&hash)) {
                match wanted.sequences && !compiled.order.is_empty() && record.end.is_none() {
                    true => matched.push((index as u32, hash, record)),
                    false => record.write(buckets.of_hash(hash)),
                }
            } else {
                scan_stats.skipped_live += u64::from(record.end.is_none() && !record.is_deleted);
            }
        }
        // A log mostly touches few keys, and only those need their sequences.
        if !matched.is_empty() {
            let rows = UInt32Array::from_iter_values(matched.iter().map(|(index, ..)| *index));
            let sequences = Sequences::of(compiled, &take_record_batch(versions.batch, &rows)?)?;
            for (index, (_, hash, record)) in matched.into_iter().enumerate() {
                Record { order: sequences.get(index), ..record }.write(buckets.of_hash(hash));
            }
        }
        Ok(())
    })?;
    Ok((buckets, scan_stats))
}
