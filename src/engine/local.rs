//! Running a job's three stages in this process.

use std::collections::HashSet;

use bytes::Bytes;
use hashbrown::HashTable;
use itertools::Itertools;

use super::changes::Changes;
use super::matching::{self, Findings, Partition};
use super::record::Record;
use super::scan::{self, ExtractNotes, StoredNotes, Wanted};
use super::shuffle::{Sealed, in_parallel};
use super::suspects::{Familiar, Suspects};
use super::write::{self, Output, Stored};
use super::{Job, Outcome, Step, key, refusal};
use crate::model::{Event, ExtractKind, Micros, Result};
use crate::storage::Budget;
use crate::table::{DataFile, FileEntry};

/// A partition of this many keys is matched within a core's cache.
const PARTITION_KEYS: usize = 1 << 14;
/// With more partitions than this, sorting records into them costs more than the cache saves.
const MOST_CACHED_PARTITIONS: usize = 256;
/// The keys of this many rows fit a core's cache.
const FEW_ROWS: usize = 200_000;
/// What the match holds for one record, with room for long keys.
const MATCH_BYTES_PER_RECORD: usize = 300;

pub(super) fn partition_count(keys: usize, records: usize, budget: &Budget) -> usize {
    let for_cache = keys.div_ceil(PARTITION_KEYS).clamp(1, MOST_CACHED_PARTITIONS);
    for_cache.max((records * MATCH_BYTES_PER_RECORD).div_ceil(budget.per_task()))
}

/// What the scan has produced so far.
struct Scanned<'a> {
    job: &'a Job<'a>,
    partitions: usize,
    expected_keys: usize,
    /// One for each part of the extracts.
    extract_records: Vec<Sealed>,
    suspects: Vec<Option<Suspects>>,
    /// One for each part of the stored files.
    stored_records: Vec<Sealed>,
    /// For each step.
    scopes: Vec<HashSet<u64>>,
    stored: Vec<Stored>,
    only_keys: Option<HashTable<u64>>,
    /// Live keys that are not among those.
    bystanders: u64,
}

/// Without an `output`, only counts what would change.
pub fn run(job: &Job, output: Option<&Output>) -> Result<Outcome> {
    let (current, history): (Vec<_>, Vec<_>) = job.files.iter().partition(|file| file.may_hold_open(job.stored_layout));
    let current = open(job, current)?;
    let step_rows =
        job.steps.iter().map(|step| step.extract.parts().iter().map(|part| part.rows).sum::<usize>()).collect_vec();
    let stored_rows = current.iter().map(|file| file.rows() as usize).sum::<usize>();
    let (keys, records) =
        (step_rows.iter().fold(stored_rows, |a, b| a.max(*b)), stored_rows + step_rows.iter().sum::<usize>());
    let task = job.steps.iter().map(|step| step.label).next_back().unwrap_or_default().to_owned();
    (job.observer)(Event::Started { task, total: 2 * records as u64 });

    let partitions = partition_count(keys, records, job.scratch.budget());
    let expected_keys = keys / partitions * 9 / 8;
    let mut scanned = Scanned {
        job,
        partitions,
        expected_keys,
        extract_records: Vec::new(),
        suspects: Vec::new(),
        stored_records: Vec::new(),
        scopes: Vec::new(),
        stored: Vec::new(),
        only_keys: None,
        bystanders: 0,
    };
    let extract_rows = records - stored_rows;
    let absence_counts = job.rules.extract == ExtractKind::Full || !job.plan.scope.is_empty();
    if !absence_counts && extract_rows <= FEW_ROWS.min(stored_rows / 2) {
        scanned.add_few(current)?;
    } else {
        scanned.add_all(current, &step_rows, output.is_some())?;
    }
    let (mut changes, mut findings) = scanned.match_all()?;

    // Files of closed versions matter only to a key that would start before one of them ended.
    if let Some(earliest) = findings.earliest_return {
        let may_forbid = |file: &&FileEntry| file.latest_end(job.stored_layout).is_none_or(|end| end > earliest);
        let relevant = open(job, history.into_iter().filter(may_forbid).collect())?;
        if !relevant.is_empty() {
            changes.clear();
            scanned.add_stored(relevant, earliest, None)?;
            (changes, findings) = scanned.match_all()?;
        }
    }
    refusal::check_keys(job, &findings)?;

    let Scanned { stored, suspects, extract_records, stored_records, .. } = scanned;
    drop((extract_records, stored_records));
    let counts = findings.tallies.iter().map(|tally| tally.counts).collect_vec();
    let files = match output {
        Some(output) => write::all(job, &stored, &suspects, &Changes(changes), keys, output)?,
        None => job.files.to_vec(),
    };
    Ok(Outcome { counts, files, hidden_events: findings.hidden_events })
}

fn open(job: &Job, files: Vec<&FileEntry>) -> Result<Vec<DataFile>> {
    in_parallel(files, |file| job.plan.open(file, job.scratch))
}

impl Scanned<'_> {
    /// Scans the table and then each extract, which keeps its suspects if they are to be `written`.
    fn add_all(&mut self, files: Vec<DataFile>, step_rows: &[usize], written: bool) -> Result<()> {
        let job = self.job;
        let familiar_to = |step: usize, rows: usize| {
            let is_of_use = written && job.steps.get(step).is_some_and(|step| scan::sees_whole_rows(job, step));
            (is_of_use && rows > 0).then(|| Familiar::new(rows, job.scratch.budget())).flatten()
        };
        let mut before = familiar_to(0, files.iter().map(|file| file.rows() as usize).sum());
        self.add_stored(files, Micros::MIN, before.as_ref())?;
        for (index, step) in job.steps.iter().enumerate() {
            let after = familiar_to(index + 1, step_rows[index]);
            self.add_extract(step, [before.as_ref(), after.as_ref()])?;
            before = after;
        }
        Ok(())
    }

    /// Scans small extracts first, and then takes from the table only the versions of their keys.
    fn add_few(&mut self, files: Vec<DataFile>) -> Result<()> {
        self.job.steps.iter().try_for_each(|step| self.add_extract(step, [None, None]))?;
        let mut keys = HashTable::new();
        for (sealed, partition) in self.extract_records.iter().cartesian_product(0..self.partitions) {
            for hash in Record::read_all(&sealed.read(partition)?).map(|record| key::hash(record.key)) {
                keys.entry(hash, |known| *known == hash, |known| *known).or_insert(hash);
            }
        }
        (self.expected_keys, self.only_keys) = (keys.len() / self.partitions, Some(keys));
        self.add_stored(files, Micros::MIN, None)
    }

    fn add_extract(&mut self, step: &Step, familiar: [Option<&Familiar>; 2]) -> Result<()> {
        let job = self.job;
        let scanned = in_parallel(0..step.extract.parts().len(), |part| {
            let (buckets, notes, suspects) = scan::extract_part(job, (step, part), familiar, self.partitions)?;
            (job.observer)(Event::Advanced(step.extract.parts()[part].rows as u64));
            Ok((buckets.seal(job.scratch)?, notes, suspects))
        })?;
        let (records, notes, suspects): (Vec<_>, Vec<ExtractNotes>, Vec<_>) = scanned.into_iter().multiunzip();
        refusal::check_rows(job, step, &notes)?;
        self.extract_records.extend(records);
        self.suspects.extend(suspects);
        self.scopes.push(notes.into_iter().flat_map(|notes| notes.scopes).collect());
        Ok(())
    }

    fn add_stored(&mut self, files: Vec<DataFile>, ended_after: Micros, familiar: Option<&Familiar>) -> Result<()> {
        let job = self.job;
        let wanted = Wanted { familiar, keys: self.only_keys.as_ref(), ..Wanted::by(job, ended_after) };
        let parts = files.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span)));
        let scanned = in_parallel(parts, |part| {
            let (buckets, notes) = scan::stored_part(job.plan, job.stored_layout, part, wanted, self.partitions)?;
            (job.observer)(Event::Advanced(part.1.rows.len() as u64));
            Ok((buckets.seal(job.scratch)?, notes))
        })?;
        let mut scanned = scanned.into_iter();
        let extract_parts: usize = job.steps.iter().map(|step| step.extract.parts().len()).sum();
        for file in files {
            let (records, notes): (Vec<_>, Vec<StoredNotes>) = scanned.by_ref().take(file.spans.len()).unzip();
            self.bystanders += notes.iter().map(|notes| notes.bystanders).sum::<u64>();
            self.stored.push(Stored::new(file, extract_parts + self.stored_records.len(), &notes));
            self.stored_records.extend(records);
        }
        Ok(())
    }

    fn match_all(&self) -> Result<(Vec<Sealed>, Findings)> {
        let matched = in_parallel(0..self.partitions, |partition| {
            let lists = self
                .extract_records
                .iter()
                .chain(&self.stored_records)
                .zip(0..)
                .map(|(sealed, part)| Ok((part, sealed.read(partition)?)));
            let lists: Vec<(u32, Bytes)> = lists.collect::<Result<_>>()?;
            let mut stored = lists.as_slice();
            let steps =
                self.job.steps.iter().map(|step| stored.split_off(..step.extract.parts().len()).unwrap_or_default());
            let steps = steps.zip(&self.scopes).collect();
            let input = Partition { steps, stored, expected_keys: self.expected_keys };
            let (changes, findings) = matching::partition(self.job, &input, lists.len());
            Ok((changes.seal(self.job.scratch)?, findings))
        })?;
        let (changes, findings): (Vec<_>, Vec<_>) = matched.into_iter().unzip();
        let mut findings = findings.into_iter().fold(Findings::default(), Findings::merge);
        for tally in &mut findings.tallies {
            tally.live_before += self.bystanders;
            tally.counts.live += self.bystanders;
        }
        Ok((changes, findings))
    }
}
