//! Running a job's three stages in this process.

use std::collections::HashSet;

use bytes::Bytes;
use hashbrown::HashTable;
use itertools::Itertools;

use super::changes::Changes;
use super::findings::Findings;
use super::matching::{self, Observed, Partition};
use super::record::Record;
use super::scan::{self, LiveRows, ScannedPart, StoredNotes, Wanted};
use super::shuffle::{Buckets, Sealed};
use super::sieve::{Sieve, Sifted};
use super::survey::{Survey, partition_count};
use super::suspects::Suspects;
use super::write::{self, Output, Stored};
use super::{Job, Outcome, key, refusal};
use crate::columnar::{Span, in_parallel};
use crate::model::{Event, Micros, Result};
use crate::table::DataFile;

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
    sifted: Vec<(Sealed, u64)>,
    stored: Vec<Stored>,
    only_keys: Option<HashTable<u64>>,
    /// Live keys that the match does not hear of.
    bystanders: u64,
}

/// Without an `output`, only counts what would change.
pub fn run(job: &Job, output: Option<&Output>) -> Result<Outcome> {
    let survey = Survey::of(job)?;
    let mut scanned = scan(job, &survey)?;
    let (mut changes, mut findings) = scanned.match_all()?;
    if let Some(earliest) = findings.needs_history(survey.end_of_history(job)) {
        changes.clear();
        scanned.add_stored(&survey.history_after(job, earliest)?, earliest, None)?;
        (changes, findings) = scanned.match_all()?;
    }
    refusal::check_keys(job, &findings)?;

    let Scanned { stored, suspects, extract_records, stored_records, .. } = scanned;
    drop((extract_records, stored_records));
    let files = match output {
        Some(output) => write::all(job, &stored, &suspects, &Changes(changes), survey.keys, output)?,
        None => job.files.to_vec(),
    };
    Ok(findings.into_outcome(files))
}

/// Scans in the quickest way that the job allows.
fn scan<'a>(job: &'a Job<'a>, survey: &Survey) -> Result<Scanned<'a>> {
    let start = |keys| {
        job.announce(2 * survey.rows as u64);
        Scanned::new(job, partition_count(keys, survey.rows, job.scratch.budget().per_task()))
    };
    if !job.deletes_absent_keys() && survey.rows - survey.stored_rows <= FEW_ROWS.min(survey.stored_rows / 2) {
        return start(survey.keys / USUAL_RARITY).few(&survey.current);
    }
    if let Some(sieve) = Sieve::for_job(job, survey.stored_rows)
        && let Some(scanned) = start(survey.keys / USUAL_RARITY).through(sieve, &survey.current)?
    {
        return Ok(scanned);
    }
    start(survey.keys).all(&survey.current)
}

fn spans(files: &[DataFile]) -> impl Iterator<Item = (&DataFile, &Span)> + Send {
    files.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span)))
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
            stored: Vec::new(),
            only_keys: None,
            bystanders: 0,
        }
    }

    /// Takes every row of the table and of the extracts.
    fn all(mut self, files: &[DataFile]) -> Result<Self> {
        self.add_stored(files, Micros::MIN, None)?;
        (0..self.job.steps.len()).try_for_each(|step| self.add_extract(step, None).map(drop))?;
        Ok(self)
    }

    /// Scans small extracts first, and then takes from the table only the versions of their keys.
    fn few(mut self, files: &[DataFile]) -> Result<Self> {
        (0..self.job.steps.len()).try_for_each(|step| self.add_extract(step, None).map(drop))?;
        let mut keys = HashTable::new();
        for (sealed, partition) in self.extract_records.iter().cartesian_product(0..self.partitions) {
            for hash in Record::read_all(&sealed.read(partition)?).map(|record| key::hash(record.key)) {
                keys.entry(hash, |known| *known == hash, |known| *known).or_insert(hash);
            }
        }
        self.only_keys = Some(keys);
        self.add_stored(files, Micros::MIN, None)?;
        Ok(self)
    }

    /// Takes the rows that pass the sieve, and the stored versions that it names. `None` if it was spoilt.
    fn through(mut self, mut sieve: Sieve, files: &[DataFile]) -> Result<Option<Self>> {
        let job = self.job;
        let live = in_parallel(spans(files).take_while(|_| !sieve.is_spoilt()), |part| {
            (job.observer)(Event::Advanced(part.1.rows.len() as u64));
            scan::live_rows(job, part, &sieve)
        })?;
        let (segments, mut live): (Vec<_>, Vec<LiveRows>) = live.into_iter().unzip();
        sieve.add(segments.into_iter().flatten());
        for step in 0..job.steps.len() {
            let sifted = self.add_extract(step, Some(&sieve))?;
            if sieve.is_spoilt() {
                return Ok(None);
            }
            let mut absent = Buckets::new(self.partitions, 0);
            let unchanged = sieve.settle(sifted, step + 1 == job.steps.len(), |key| {
                Record { key, ..Record::default() }.write(absent.of_hash(key::hash(key)));
            });
            self.sifted.push((absent.seal(job.scratch)?, unchanged));
        }
        if sieve.is_spoilt() {
            return Ok(None);
        }
        let mut touched = sieve.into_touched();
        live.iter_mut().for_each(|live| live.take_touched(&mut touched));
        self.add_stored(files, Micros::MIN, Some(&live))?;
        Ok(Some(self))
    }

    fn add_extract(&mut self, number: usize, sieve: Option<&Sieve>) -> Result<Vec<Sifted>> {
        let (job, step) = (self.job, &self.job.steps[number]);
        let is_futile = || sieve.is_some_and(Sieve::is_spoilt);
        let scan = |part| {
            let ScannedPart { records, notes, sifted, suspects } =
                scan::extract_part(job, (step, part), sieve, self.partitions)?;
            (job.observer)(Event::Advanced(step.extract.parts()[part].rows as u64));
            Ok((records.seal(job.scratch)?, notes, sifted, suspects))
        };
        let scanned = std::thread::scope(|scope| {
            if let Some(next) = job.steps.get(number + 1).filter(|next| next.extract.is_remote()) {
                scope.spawn(|| next.extract.prefetch(&scan::extract_columns(job, next)));
            }
            in_parallel((0..step.extract.parts().len()).take_while(|_| !is_futile()), scan)
        })?;
        let (records, notes, sifted, suspects): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = scanned.into_iter().multiunzip();
        if !is_futile() {
            refusal::check_rows(job, step, &notes)?;
        }
        self.extract_records.extend(records);
        self.suspects.extend(suspects);
        self.scopes.push(notes.into_iter().flat_map(|notes| notes.scopes).collect());
        Ok(sifted.into_iter().flatten().collect())
    }

    /// `sifted` says for each span which of its rows the match needs.
    fn add_stored(&mut self, files: &[DataFile], ended_after: Micros, sifted: Option<&[LiveRows]>) -> Result<()> {
        let job = self.job;
        let scanned = in_parallel(spans(files).enumerate(), |(index, part)| {
            let (rows, bystanders) = sifted.map(|sifted| sifted[index].needed()).unzip();
            let wanted =
                Wanted { keys: self.only_keys.as_ref(), rows: rows.as_deref(), ..Wanted::by(job, ended_after) };
            let (buckets, mut notes) = scan::stored_part(job.plan, job.stored_layout, part, wanted, self.partitions)?;
            match bystanders {
                Some(bystanders) => notes.bystanders += bystanders,
                None => (job.observer)(Event::Advanced(part.1.rows.len() as u64)),
            }
            Ok((buckets.seal(job.scratch)?, notes))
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

    fn match_all(&self) -> Result<(Vec<Sealed>, Findings)> {
        let matched = in_parallel(0..self.partitions, |partition| {
            let sealed = self.extract_records.iter().chain(&self.stored_records);
            let lists = sealed.zip(0..).map(|(sealed, part)| Ok((part, sealed.read(partition)?)));
            let lists: Vec<(u32, Bytes)> = lists.collect::<Result<_>>()?;
            let mut input = Partition::of(self.job, &lists, &self.scopes);
            for (Observed { absent, .. }, (sealed, _)) in input.steps.iter_mut().zip(&self.sifted) {
                *absent = Some(sealed.read(partition)?);
            }
            let (changes, findings) = matching::partition(self.job, &input, lists.len());
            Ok((changes.seal(self.job.scratch)?, findings))
        })?;
        let (changes, findings): (Vec<_>, Vec<_>) = matched.into_iter().unzip();
        let mut findings = findings.into_iter().fold(Findings::default(), Findings::merge);
        for (step, tally) in findings.tallies.iter_mut().enumerate() {
            tally.live_before += self.bystanders;
            tally.counts.live += self.bystanders;
            tally.counts.unchanged += self.sifted.get(step).map_or(0, |(_, unchanged)| *unchanged);
        }
        Ok((changes, findings))
    }
}
