//! Loading one extract into an empty table in a single pass.
//!
//! With no stored heads, each row's change follows from the row alone, provided that no other row has its key. So the
//! rows are written as they are read, and their keys are checked afterwards: different hashes prove different keys.
//! Anything else, from a delete to two equal hashes, is left to the three stages, which also name what they refuse.
//!
//! Through the match, a load of 5 million narrow rows takes 1.2 times as long.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::job_size::partition_count;
use super::key::{self, EncodedKeys};
use super::scan::RowValues;
use super::shuffle::{Buckets, ShuffleBlock};
use super::shuffle_record::Change;
use super::write::{self, Sinks};
use super::{EXPANSION, EditNote, Job, JobResult, Step};
use crate::model::{Event, Result};
use crate::parallel::in_parallel;
use crate::scd::{Edit, Head, Observation};
use crate::table::{Counts, UncommittedFiles};

/// A hash takes this many times less room than a record does in the match.
const HASHES_PER_RECORD: usize = 8;

/// `None` if the job needs a match after all. It must have one extract, and a table with no files.
pub fn run(job: &Job, output: &UncommittedFiles) -> Result<Option<JobResult>> {
    let step = &job.steps[0];
    let extract = step.extract;
    let budget = job.scratch.budget();
    let rows = extract.rows();
    let partitions = partition_count(rows / HASHES_PER_RECORD, rows / HASHES_PER_RECORD, budget.per_task());
    let sinks = Sinks::new(job.compiled, output, job.tuning.file_rows(rows), budget);
    job.announce(rows as u64);
    (0..extract.parts().len()).for_each(|part| extract.prefetch(part, &extract.all_columns()));
    let needs_match = AtomicBool::new(false);
    let parts = extract.parts().iter().enumerate().take_while(|_| !needs_match.load(Relaxed));
    let loaded = in_parallel(parts, |(number, part)| {
        let _permit = budget.admit(part.stored_bytes() * EXPANSION);
        let mut hashes = Buckets::new(partitions, part.rows * size_of::<u64>());
        let mut notes = Vec::new();
        let changes = |rows: &RecordBatch, keys: &EncodedKeys| open(job, step, rows, keys, &mut hashes, &mut notes);
        let mut is_sound = write::every_row(job, extract, number, &sinks, changes)?;
        extract.forget(number);
        let hashes = hashes.finish(job.scratch)?;
        // A `unique_key` that is not one mostly shows at once, before much is written in vain.
        for partition in (0..partitions).filter(|_| number == 0) {
            is_sound = is_sound && are_distinct([&hashes], partition)?;
        }
        needs_match.fetch_or(!is_sound, Relaxed);
        (job.observer)(Event::Advanced(part.rows as u64));
        Ok((hashes, EditNote::keep_all(&notes, job.scratch)?))
    })?;
    let (hashes, notes): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
    if needs_match.load(Relaxed) {
        return Ok(None);
    }
    let files = sinks.finish()?;
    let distinct = in_parallel(0..partitions, |partition| are_distinct(&hashes, partition))?;
    let counts = Counts { new: rows as u64, live: rows as u64, ..Counts::default() };
    let result = JobResult {
        counts: vec![counts],
        files,
        edit_notes: vec![notes],
        returned_keys: vec![0],
        ..JobResult::default()
    };
    Ok((!distinct.contains(&false)).then_some(result))
}

/// The versions that the rows open, or `None` if a row may be refused. Their keys go to `hashes`.
fn open(
    job: &Job,
    step: &Step,
    rows: &RecordBatch,
    keys: &EncodedKeys,
    hashes: &mut Buckets,
    notes: &mut Vec<EditNote>,
) -> Result<Option<Vec<Change>>> {
    let Ok(values) = RowValues::of(job, rows)? else { return Ok(None) };
    let mut changes = Vec::with_capacity(rows.num_rows());
    for row in 0..rows.num_rows() {
        let key = keys.get(row);
        let seen = Observation::Row { updated_at: values.updated_at(row), fingerprint: 0, rounded_fingerprint: None };
        match job.policy.step(Head::None, seen, step.as_of) {
            (_, Edit::Open { updated_at, start }) if !values.needs_match(row) && !key::is_null(key) => {
                let start = values.first_valid_from(row).map_or(start, |early| early.min(start));
                changes.push(Change::Version { updated_at, start, end: None });
                if step.needs_note(start) {
                    notes.push(EditNote::new(job.compiled.key_digest(key), start, true, false));
                }
            }
            _ => return Ok(None),
        }
        let hash = key::hash(key);
        hashes.of_hash(hash).extend_from_slice(&hash.to_le_bytes());
    }
    Ok(Some(changes))
}

fn are_distinct<'a>(parts: impl IntoIterator<Item = &'a ShuffleBlock>, partition: usize) -> Result<bool> {
    let lists = parts.into_iter().map(|part| part.read(partition)).collect::<Result<Vec<Bytes>>>()?;
    let mut known = HashTable::with_capacity(lists.iter().map(|list| list.len() / size_of::<u64>()).sum());
    for hash in lists.iter().flat_map(|list| list.as_chunks().0).map(|bytes| u64::from_le_bytes(*bytes)) {
        let Entry::Vacant(entry) = known.entry(hash, |other| *other == hash, |other| *other) else { return Ok(false) };
        entry.insert(hash);
    }
    Ok(true)
}
