//! Loading one extract into an empty table in a single pass.
//!
//! With no stored heads, each row's change follows from the row alone, provided that no other row has its key. So the
//! rows are written as they are read, and their keys are checked afterwards: different hashes prove different keys.
//! Anything else, from a delete to two equal hashes, is left to the three stages, which also name what they refuse.

use arrow::array::RecordBatch;
use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::key::{self, Keys};
use super::record::Change;
use super::scan::Facts;
use super::shuffle::{Buckets, Sealed};
use super::survey::partition_count;
use super::write::{self, Sinks, file_rows};
use super::{EXPANSION, Job, Outcome, Step};
use crate::columnar::in_parallel;
use crate::model::{Error, Event, Result};
use crate::scd::{Edit, Head, Observation};
use crate::table::{Counts, Output};

/// A hash takes this many times less room than a record does in the match.
const HASHES_PER_RECORD: usize = 8;

/// `None` if the job is not such a load.
pub fn run(job: &Job, output: &Output) -> Result<Option<Outcome>> {
    let [step] = job.steps else { return Ok(None) };
    if !job.rows_stand_alone()
        || job.plan.deleted_when.is_some()
        || !job.files.is_empty()
        || !job.erased_keys.is_empty()
    {
        return Ok(None);
    }
    match load(job, step, output) {
        Err(error) if error == doubt() => Ok(None),
        loaded => loaded.map(Some),
    }
}

/// Ends the load, and is never shown.
fn doubt() -> Error {
    Error::internal("the extract needs a match")
}

fn load(job: &Job, step: &Step, output: &Output) -> Result<Outcome> {
    let extract = step.extract;
    let budget = job.scratch.budget();
    let rows = step.extract.rows();
    let partitions = partition_count(rows / HASHES_PER_RECORD, rows / HASHES_PER_RECORD, budget.per_task());
    let sinks = Sinks::new(job.plan, output, file_rows(rows), budget);
    job.announce(rows as u64);
    let hashes = in_parallel(extract.parts().iter().enumerate(), |(number, part)| {
        let _turn = budget.admit(part.stored_bytes() * EXPANSION);
        let mut hashes = Buckets::new(partitions, part.rows * size_of::<u64>());
        write::every_row(job.plan, extract, number, &sinks, |rows, keys| open(job, step, rows, keys, &mut hashes))?;
        let hashes = hashes.seal(job.scratch)?;
        // A `unique_key` that is not one mostly shows at once, before much is written in vain.
        if number == 0 {
            (0..partitions).try_for_each(|partition| require_distinct([&hashes], partition))?;
        }
        (job.observer)(Event::Advanced(part.rows as u64));
        Ok(hashes)
    })?;
    let files = sinks.finish()?;
    in_parallel(0..partitions, |partition| require_distinct(&hashes, partition))?;
    let counts = Counts { new: rows as u64, live: rows as u64, ..Counts::default() };
    Ok(Outcome { counts: vec![counts], files, hidden_events: Vec::new() })
}

/// The versions that the rows open. Their keys go to `hashes`.
fn open(job: &Job, step: &Step, rows: &RecordBatch, keys: &Keys, hashes: &mut Buckets) -> Result<Vec<Change>> {
    let facts = Facts::of(job, rows)?.map_err(|_| doubt())?;
    let mut changes = Vec::with_capacity(rows.num_rows());
    for row in 0..rows.num_rows() {
        let key = keys.get(row);
        let seen = Observation::Row { updated_at: facts.updated_at(row), fingerprint: 0 };
        match job.policy.step(Head::None, seen, step.as_of) {
            (_, Edit::Open { updated_at, start }) if !facts.is_doubtful(row) && !key::is_null(key) => {
                changes.push(Change::Version { updated_at, start, end: None });
            }
            _ => return Err(doubt()),
        }
        let hash = key::hash(key);
        hashes.of_hash(hash).extend_from_slice(&hash.to_le_bytes());
    }
    Ok(changes)
}

fn require_distinct<'a>(parts: impl IntoIterator<Item = &'a Sealed>, partition: usize) -> Result<()> {
    let lists = parts.into_iter().map(|part| part.read(partition)).collect::<Result<Vec<Bytes>>>()?;
    let mut known = HashTable::with_capacity(lists.iter().map(|list| list.len() / size_of::<u64>()).sum());
    for hash in lists.iter().flat_map(|list| list.as_chunks().0).map(|bytes| u64::from_le_bytes(*bytes)) {
        let Entry::Vacant(entry) = known.entry(hash, |other| *other == hash, |other| *other) else {
            return Err(doubt());
        };
        entry.insert(hash);
    }
    Ok(())
}
