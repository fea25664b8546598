//! What the scan hands to the match, whichever prefilter it went through, and running the match over all its partitions.
//!
//! A prefilter may leave out any row that cannot change the result, provided that it counts the row here. So the match
//! sees only a part of the table, and relies on this: for each key that it hears of, it has the open version, and every
//! closed version that ends after the earliest time at which the key could start.

use std::collections::HashSet;

use bytes::Bytes;
use itertools::Itertools;

use super::job_size::spans;
use super::match_result::{MatchResult, Notes};
use super::matching::{self, Partition};
use super::row_cache::RowCache;
use super::row_changes::Changes;
use super::scan::{self, ScannedPart, StoredScan, StoredScanStats};
use super::shuffle::ShuffleBlock;
use super::write::Stored;
use super::{Job, refusal, skew};
use crate::columnar::Span;
use crate::model::{Event, Micros, Result};
use crate::parallel::in_parallel;
use crate::table::DataFile;

pub struct MatchInput<'a> {
    job: &'a Job<'a>,
    pub partitions: usize,
    /// One for each part: those of the extracts, and then those of the `files`.
    pub records: Vec<ShuffleBlock>,
    /// One for each extract that has been added.
    steps: Vec<StepInput>,
    /// No record can open a version that starts before this.
    pub earliest: Micros,
    /// One for each part of the extracts.
    pub row_caches: Vec<Option<RowCache>>,
    pub files: Vec<Stored>,
    /// Live keys that the match does not hear of.
    skipped_live: u64,
}

/// One extract after the prefilter.
#[derive(Default)]
pub struct FilteredExtract {
    /// In order, each with the rows that were kept for the write.
    pub parts: Vec<(ScannedPart, Option<RowCache>)>,
    /// The live keys that it lacks. `None` if those are the keys that have no record.
    pub absent_keys: Option<Vec<ShuffleBlock>>,
    /// How many of its rows were left out as unchanged.
    pub skipped_rows: u64,
}

struct StepInput {
    scopes: HashSet<u64>,
    absent_keys: Option<Vec<ShuffleBlock>>,
    skipped_rows: u64,
}

/// What the match gives for all partitions together.
pub struct MatchOutput {
    pub changes: Changes,
    pub result: MatchResult,
    pub notes: Vec<Notes>,
}

type ScannedSpan = (ShuffleBlock, StoredScanStats);
/// Scans one span of a data file.
pub type SpanScan<'a> = &'a (dyn Fn(&DataFile, &Span, StoredScan) -> Result<ScannedSpan> + Sync);

impl<'a> MatchInput<'a> {
    pub fn new(job: &'a Job<'a>, partitions: usize) -> Self {
        Self {
            job,
            partitions,
            records: Vec::new(),
            steps: Vec::new(),
            earliest: Micros::MAX,
            row_caches: Vec::new(),
            files: Vec::new(),
            skipped_live: 0,
        }
    }

    /// Adds the job's next extract, unless one of its rows is refused. All extracts come before any file.
    pub fn add_extract(&mut self, extract: FilteredExtract) -> Result<()> {
        let step = &self.job.steps[self.steps.len()];
        let stats = || extract.parts.iter().map(|(part, _)| &part.scan_stats);
        refusal::check_rows(self.job, step, stats())?;
        self.earliest = stats().filter_map(|stats| stats.earliest).fold(self.earliest.min(step.as_of), Micros::min);
        let scopes = stats().flat_map(|stats| &stats.scopes).copied().collect();
        self.steps.push(StepInput { scopes, absent_keys: extract.absent_keys, skipped_rows: extract.skipped_rows });
        for (part, row_cache) in extract.parts {
            self.records.push(part.records);
            self.row_caches.push(row_cache);
        }
        Ok(())
    }

    /// Adds every row of all the job's extracts.
    pub fn add_whole_extracts(&mut self) -> Result<()> {
        for step in self.job.steps {
            let parts = 0..step.extract.parts().len();
            let scanned = scan::extract_parts(self.job, step, parts, self.partitions, |_| scan::AllRows)?;
            let parts = scanned.into_iter().map(|(part, ())| (part, None)).collect();
            self.add_extract(FilteredExtract { parts, ..FilteredExtract::default() })?;
        }
        Ok(())
    }

    /// Adds stored files. `each` is given a span and its position among those of the `files`, and says what to scan of it.
    pub fn add_files(
        &mut self,
        files: &[DataFile],
        each: impl Fn(usize, &DataFile, &Span, SpanScan) -> Result<ScannedSpan> + Sync,
    ) -> Result<()> {
        let job = self.job;
        let partitions = self.partitions;
        let scan_span = |file: &DataFile, span: &Span, wanted: StoredScan| {
            let (buckets, stats) = scan::stored_part(job.compiled, job.stored_layout, file, span, wanted, partitions)?;
            (job.observer)(Event::Advanced(span.rows.len() as u64));
            Ok((buckets.finish(job.scratch)?, stats))
        };
        let scanned =
            in_parallel(spans(files).enumerate(), |(index, (file, span))| each(index, file, span, &scan_span))?;
        let mut scanned = scanned.into_iter();
        for file in files {
            let (records, stats): (Vec<_>, Vec<_>) = scanned.by_ref().take(file.spans.len()).unzip();
            self.skipped_live += stats.iter().map(|stats| stats.skipped_live).sum::<u64>();
            self.files.push(Stored::new(file.clone(), self.records.len(), &stats));
            self.records.extend(records);
        }
        Ok(())
    }

    pub fn match_all(&self) -> Result<MatchOutput> {
        let matched = in_parallel(0..self.partitions, |partition| self.match_partition(partition))?;
        let (changes, results, notes): (Vec<_>, Vec<_>, Vec<_>) = matched.into_iter().multiunzip();
        let mut result = results.into_iter().fold(MatchResult::default(), MatchResult::merge);
        for (step, input) in result.steps.iter_mut().zip(&self.steps) {
            step.live_before += self.skipped_live;
            step.counts.live += self.skipped_live;
            step.counts.unchanged += input.skipped_rows;
        }
        Ok(MatchOutput { changes: Changes(changes), result, notes })
    }

    fn match_partition(&self, partition: usize) -> Result<(ShuffleBlock, MatchResult, Notes)> {
        let job = self.job;
        let _permit = job.scratch.budget().admit(skew::match_bytes(job, self.records.iter(), partition)?);
        let lists = self.records.iter().zip(0..).map(|(block, part)| Ok((part, block.read(partition)?)));
        let lists: Vec<(u32, Bytes)> = lists.collect::<Result<_>>()?;
        let mut input = Partition::of(job, &lists, self.steps.iter().map(|step| &step.scopes));
        for (observed, step) in input.steps.iter_mut().zip(&self.steps) {
            let read = |blocks: &Vec<ShuffleBlock>| blocks.iter().map(|block| block.read(partition)).try_collect();
            observed.absent = step.absent_keys.as_ref().map(read).transpose()?;
        }
        let (changes, mut result) = matching::partition(job, &input, lists.len())?;
        let notes = result.keep_notes(job.scratch)?;
        Ok((changes.finish(job.scratch)?, result, notes))
    }

    /// Frees what only the match needs.
    pub fn drop_records(&mut self) {
        self.records.clear();
        self.steps.clear();
    }
}
