//! Running a job's three stages in this process.

use std::collections::HashSet;

use bytes::Bytes;
use hashbrown::HashTable;
use itertools::Itertools;

use super::changes::Changes;
use super::findings::Findings;
use super::matching::{self, Observed, Partition};
use super::record::Record;
use super::scan::{self, ScannedPart, SiftedSpan, StoredNotes, Wanted};
use super::shuffle::Sealed;
use super::sieve::Turn;
use super::sifting::{self, Passed, PassedRows};
use super::survey::{Survey, partition_count, spans};
use super::suspects::Suspects;
use super::write::{self, HeadStart, OnChange, Stored};
use super::{Job, KeyNote, Outcome, Step, first_load, key, refusal, skew};
use crate::columnar::in_parallel;
use crate::model::{Event, Micros, Result};
use crate::storage::Kept;
use crate::table::{DataFile, Output};

/// The keys of this many rows fit a core's cache.
const FEW_ROWS: usize = 200_000;
/// Partitions are sized for one key in this many to pass the sieve.
const USUAL_RARITY: usize = 8;

/// What the scan has produced so far.
struct Scanned<'a> {
    job: &'a Job<'a>,
    partitions: usize,
    /// One for each part of the extracts.
    extract_records: Vec<Sealed>,
    suspects: Vec<Option<Suspects>>,
    /// One for each part of the stored files.
    stored_records: Vec<Sealed>,
    /// For each step.
    scopes: Vec<HashSet<u64>>,
    /// For each step that was sifted: the keys that it lacks, and how many of its rows were held back.
    sifted: Vec<(Vec<Sealed>, u64)>,
    /// No record can open a version that starts before this.
    earliest: Micros,
    stored: Vec<Stored>,
    /// The hashes of the only keys that can change, where those are few.
    only_keys: Option<HashTable<u64>>,
    /// Live keys that the match does not hear of.
    bystanders: u64,
}

/// What the match gives for all partitions together.
struct Matched {
    changes: Changes,
    findings: Findings,
    hidden_events: Vec<Kept>,
}

/// Without an `output`, only counts what would change.
pub fn run(job: &Job, output: Option<&Output>) -> Result<Outcome> {
    let survey = Survey::of(job)?;
    let Some(output) = output else {
        let (_, matched) = judge(job, &survey, &|_| {})?;
        return Ok(matched.findings.into_outcome(job.files.to_vec(), Vec::new()));
    };
    if let Some(outcome) = first_load::run(job, output)? {
        return Ok(outcome);
    }
    let ((Scanned { stored, suspects, .. }, matched), head_start) =
        HeadStart::during(job, &survey, output, |on_change| judge(job, &survey, on_change))?;
    let files = write::all(job, &stored, &suspects, &matched.changes, survey.keys, output, head_start)?;
    Ok(matched.findings.into_outcome(files, matched.hidden_events))
}

/// The first two stages.
fn judge<'a>(job: &'a Job<'a>, survey: &Survey, on_change: OnChange) -> Result<(Scanned<'a>, Matched)> {
    let mut scanned = scan(job, survey, on_change)?;
    let mut matched = scanned.match_all()?;
    if let Some(earliest) = matched.findings.needs_history(survey.end_of_history(job)) {
        drop(matched);
        scanned.add_stored(&survey.history_after(job, earliest)?, Wanted::of_history(job, earliest), None)?;
        matched = scanned.match_all()?;
    }
    refusal::check_keys(job, &matched.findings)?;
    Ok((Scanned { extract_records: Vec::new(), stored_records: Vec::new(), ..scanned }, matched))
}

/// Scans in the quickest way that the job allows.
fn scan<'a>(job: &'a Job<'a>, survey: &Survey, on_change: OnChange) -> Result<Scanned<'a>> {
    let start = |keys| {
        job.announce(2 * survey.rows as u64);
        Scanned::new(job, partition_count(keys, survey.rows, job.scratch.budget().per_task()))
    };
    if !job.deletes_absent_keys() && survey.rows - survey.stored_rows <= FEW_ROWS.min(survey.stored_rows / 2) {
        return start(survey.keys / USUAL_RARITY).few(&survey.current);
    }
    if let Some(turns) = Turn::plan(job, survey)
        && let Some(scanned) = start(survey.keys / USUAL_RARITY).through(turns, &survey.current, on_change)?
    {
        return Ok(scanned);
    }
    start(survey.keys).all(&survey.current)
}

impl<'a> Scanned<'a> {
    fn new(job: &'a Job<'a>, partitions: usize) -> Self {
        Self {
            job,
            partitions,
            extract_records: Vec::new(),
            suspects: Vec::new(),
            stored_records: Vec::new(),
            scopes: Vec::new(),
            sifted: Vec::new(),
            earliest: Micros::MAX,
            stored: Vec::new(),
            only_keys: None,
            bystanders: 0,
        }
    }

    /// Takes every row of the table and of the extracts.
    fn all(mut self, files: &[DataFile]) -> Result<Self> {
        self.add_stored(files, Wanted::by(self.job), None)?;
        self.add_whole_extracts()?;
        Ok(self)
    }

    /// Scans small extracts first, and then takes from the table only the versions of their keys.
    fn few(mut self, files: &[DataFile]) -> Result<Self> {
        self.add_whole_extracts()?;
        let mut keys = HashTable::new();
        for (sealed, partition) in self.extract_records.iter().cartesian_product(0..self.partitions) {
            for hash in Record::read_all(&sealed.read(partition)?).map(|record| key::hash(record.key)) {
                keys.entry(hash, |known| *known == hash, |known| *known).or_insert(hash);
            }
        }
        self.only_keys = Some(keys);
        self.add_stored(files, Wanted::by(self.job), None)?;
        Ok(self)
    }

    /// Takes the rows that pass the sieve, and the stored versions that it names. `None` if it was spoilt.
    fn through(mut self, turns: Vec<Turn>, files: &[DataFile], on_change: OnChange) -> Result<Option<Self>> {
        let Some(Passed { steps, spans, _memory }) = sifting::run(self.job, turns, files, self.partitions, on_change)?
        else {
            return Ok(None);
        };
        for (step, PassedRows { parts, absent, unchanged }) in self.job.steps.iter().zip(steps) {
            self.add_extract(step, parts.into_values().collect())?;
            self.sifted.push((absent, unchanged));
        }
        let wanted = Wanted { ended_after: self.earliest, ..Wanted::by(self.job) };
        self.add_stored(files, wanted, Some(&spans))?;
        Ok(Some(self))
    }

    fn add_whole_extracts(&mut self) -> Result<()> {
        for (number, step) in self.job.steps.iter().enumerate() {
            let parts = scan::extract_parts(self.job, number, 0..step.extract.parts().len(), None, self.partitions)?;
            self.add_extract(step, parts)?;
        }
        Ok(())
    }

    fn add_extract(&mut self, step: &Step, parts: Vec<ScannedPart<Sealed>>) -> Result<()> {
        refusal::check_rows(self.job, step, parts.iter().map(|part| &part.notes))?;
        let times = parts.iter().filter_map(|part| part.notes.earliest);
        self.earliest = times.fold(self.earliest.min(step.as_of), Micros::min);
        self.scopes.push(parts.iter().flat_map(|part| &part.notes.scopes).copied().collect());
        for ScannedPart { records, suspects, .. } in parts {
            self.extract_records.push(records);
            self.suspects.push(suspects);
        }
        Ok(())
    }

    /// `sifted` says for each span which of its rows the match needs.
    fn add_stored(&mut self, files: &[DataFile], wanted: Wanted, sifted: Option<&[SiftedSpan]>) -> Result<()> {
        let job = self.job;
        let scanned = in_parallel(spans(files).enumerate(), |(index, (file, span))| {
            let sifted = sifted.map(|sifted| &sifted[index]);
            let rows = sifted.map(|sifted| sifted.needed(wanted.ended_after));
            let wanted = Wanted { keys: self.only_keys.as_ref(), rows: rows.as_deref(), ..wanted };
            let (buckets, notes) = scan::stored_part(job.plan, job.stored_layout, file, span, wanted, self.partitions)?;
            (job.observer)(Event::Advanced(span.rows.len() as u64));
            Ok((buckets.seal(job.scratch)?, sifted.map_or(notes, |sifted| sifted.complete(notes))))
        })?;
        let mut scanned = scanned.into_iter();
        for file in files {
            let (records, notes): (Vec<_>, Vec<StoredNotes>) = scanned.by_ref().take(file.spans.len()).unzip();
            self.bystanders += notes.iter().map(|notes| notes.bystanders).sum::<u64>();
            self.stored.push(Stored::new(file.clone(), job.extract_parts() + self.stored_records.len(), &notes));
            self.stored_records.extend(records);
        }
        Ok(())
    }

    fn match_all(&self) -> Result<Matched> {
        let matched = in_parallel(0..self.partitions, |partition| {
            let sealed = self.extract_records.iter().chain(&self.stored_records);
            let _turn = self.job.scratch.budget().admit(skew::match_bytes(self.job, sealed.clone(), partition)?);
            let lists = sealed.zip(0..).map(|(sealed, part)| Ok((part, sealed.read(partition)?)));
            let lists: Vec<(u32, Bytes)> = lists.collect::<Result<_>>()?;
            let mut input = Partition::of(self.job, &lists, &self.scopes);
            for (Observed { absent, .. }, (sealed, _)) in input.steps.iter_mut().zip(&self.sifted) {
                *absent = Some(sealed.iter().map(|sealed| sealed.read(partition)).try_collect()?);
            }
            let (changes, mut findings) = matching::partition(self.job, &input, lists.len())?;
            let notes = KeyNote::keep_all(&std::mem::take(&mut findings.hidden_events), self.job.scratch)?;
            Ok((changes.seal(self.job.scratch)?, findings, notes))
        })?;
        let (changes, findings, hidden_events): (Vec<_>, Vec<_>, Vec<_>) = matched.into_iter().multiunzip();
        let mut findings = findings.into_iter().fold(Findings::default(), Findings::merge);
        for (step, tally) in findings.tallies.iter_mut().enumerate() {
            tally.live_before += self.bystanders;
            tally.counts.live += self.bystanders;
            tally.counts.unchanged += self.sifted.get(step).map_or(0, |(_, unchanged)| *unchanged);
        }
        Ok(Matched { changes: Changes(changes), findings, hidden_events })
    }
}
