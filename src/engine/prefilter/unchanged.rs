//! The prefilter that skips unchanged rows: for each range of keys, load the live keys, and probe them with each extract.
//!
//! Without it, a daily run of 2 million narrow rows takes 1.2 times as long under `timestamp`, and 1.5 times under
//! `check`.

use std::collections::BTreeMap;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use itertools::{Itertools, izip};

use super::KeyRange;
use super::live_keys::{Entries, LiveKeys, Probed};
use super::load_live_keys::{self, FilteredSpan};
use crate::engine::compiled_rules::evaluate_all;
use crate::engine::job_size::spans;
use crate::engine::key::EncodedKeys;
use crate::engine::match_input::{FilteredExtract, MatchInput};
use crate::engine::row_cache::{self, RowCache, RowCacheBuilder};
use crate::engine::scan::{self, RowFilter, RowValues, Selection, StoredScan};
use crate::engine::shuffle::Buckets;
use crate::engine::shuffle_record::Record;
use crate::engine::write::OnChange;
use crate::engine::{Job, key};
use crate::extract::Extract;
use crate::model::{Error, Result};
use crate::parallel::in_parallel;
use crate::scd::change_token::ALWAYS_CHECK;
use crate::storage::Reservation;
use crate::table::DataFile;

/// What is left for the match.
pub struct Filtered {
    extracts: Vec<FilteredExtract>,
    /// One for each span of the files.
    spans: Vec<FilteredSpan>,
    _memory: Reservation,
}

impl Filtered {
    pub fn add_to(self, job: &Job, files: &[DataFile], input: &mut MatchInput) -> Result<()> {
        self.extracts.into_iter().try_for_each(|extract| input.add_extract(extract))?;
        let ended_after = input.earliest;
        input.add_files(files, |index, file, span, scan| {
            let filtered = &self.spans[index];
            let rows = filtered.needed(ended_after);
            let (records, stats) =
                scan(file, span, StoredScan { rows: Some(&rows), ended_after, ..StoredScan::by(job) })?;
            Ok((records, filtered.complete(stats)))
        })
    }
}

/// `None` if the prefilter was abandoned.
pub fn filter(
    job: &Job,
    ranges: Vec<KeyRange>,
    files: &[DataFile],
    partitions: usize,
    on_change: OnChange,
) -> Result<Option<Filtered>> {
    let stored = spans(files).collect_vec();
    let bitmap_bytes = stored.iter().map(|(_, span)| span.rows.len() / 4).sum();
    let Some(_memory) = job.scratch.budget().reserve(bitmap_bytes) else { return Ok(None) };
    let mut filtered_spans = BTreeMap::new();
    let mut extracts = job.steps.iter().map(|_| FilteredExtract::default()).collect_vec();
    // Key ranges need not come in the order of the parts.
    let mut parts_by_number = job.steps.iter().map(|_| BTreeMap::new()).collect_vec();
    let on_change = |span: usize| on_change(stored[span].0);
    for range in ranges {
        let mut live_keys = LiveKeys::new(job, &range, &on_change);
        let loaded = in_parallel(range.spans.iter().take_while(|_| !live_keys.is_abandoned()), |index| {
            let (file, span) = stored[*index];
            load_live_keys::live_rows(job, file, span, &live_keys)
        })?;
        let (segments, entered, filtered): (Vec<_>, Vec<_>, Vec<_>) = loaded.into_iter().multiunzip();
        live_keys.add_stored(range.spans.iter().copied().zip(segments));

        for (step, extract) in extracts.iter_mut().enumerate() {
            let numbers = range.parts_of(&job.steps[step]);
            let remaining = numbers.iter().copied().take_while(|_| !live_keys.is_abandoned());
            let new_filter = |part: usize| ChangedRows::new(job, &live_keys, job.steps[step].extract, part);
            let scanned = scan::extract_parts(job, &job.steps[step], remaining, partitions, new_filter)?;
            let mut batches = Vec::new();
            for (number, (part, (probed, row_cache))) in numbers.into_iter().zip(scanned) {
                batches.extend(probed);
                parts_by_number[step].insert(number, (part, row_cache));
            }
            let mut absent = Buckets::new(partitions, 0);
            extract.skipped_rows += live_keys.end_extract(batches, step + 1 == job.steps.len(), |key| {
                Record { key, ..Record::default() }.write(absent.of_hash(key::hash(key)));
            });
            if live_keys.is_abandoned() {
                return Ok(None);
            }
            extract.absent_keys.get_or_insert_default().push(absent.finish(job.scratch)?);
        }

        let mut touched = live_keys.into_touched();
        for (span, entered, filtered) in izip!(range.spans, entered, filtered) {
            filtered_spans.entry(span).or_insert(filtered).add_touched(&entered, &mut touched);
        }
    }
    if filtered_spans.len() < stored.len() {
        return Err(Error::internal("a span was in no key range"));
    }
    for (extract, parts) in extracts.iter_mut().zip(parts_by_number) {
        extract.parts = parts.into_values().collect();
    }
    Ok(Some(Filtered { extracts, spans: filtered_spans.into_values().collect(), _memory }))
}

/// Lets through the rows of one part whose keys are new, or whose change tokens differ from the live keys'.
struct ChangedRows<'a> {
    job: &'a Job<'a>,
    live_keys: &'a LiveKeys<'a>,
    extract: &'a Extract,
    part: usize,
    keys: EncodedKeys,
    has_passed_any: bool,
    probed: Vec<Probed>,
    row_cache: Option<RowCacheBuilder>,
}

impl<'a> ChangedRows<'a> {
    fn new(job: &'a Job<'a>, live_keys: &'a LiveKeys<'a>, extract: &'a Extract, part: usize) -> Self {
        Self {
            job,
            live_keys,
            extract,
            part,
            keys: EncodedKeys::default(),
            has_passed_any: false,
            probed: Vec::new(),
            row_cache: job.tuning.row_cache.then(|| RowCacheBuilder::new(extract.parts()[part].rows)),
        }
    }

    fn tokens(&self, values: &RowValues) -> Vec<u64> {
        let times = values.times.as_ref().map(|times| times.values().as_ref());
        let mut tokens = self.job.policy.change_tokens(values.rows, times, &values.fingerprints);
        if values.any_may_need_match() {
            let rows = tokens.iter_mut().enumerate().filter(|(row, _)| values.needs_match(*row));
            rows.for_each(|(_, token)| *token = ALWAYS_CHECK);
        }
        tokens
    }
}

impl RowFilter for ChangedRows<'_> {
    const PASSES_MOST: bool = false;
    type Output = (Vec<Probed>, Option<RowCache>);

    fn select(&mut self, mut batch: RecordBatch, values: &RowValues, first_row: u32) -> Result<Option<Selection>> {
        let key = evaluate_all(&self.job.compiled.key, &batch)?;
        let entries = Entries::new(&key, &self.tokens(values), &mut self.keys)?;
        let Some(entries) = self.live_keys.require(entries) else { return Ok(None) };
        let (offsets, probed) = self.live_keys.probe(&entries);
        self.probed.push(probed);
        self.has_passed_any |= !offsets.is_empty();
        let offsets = UInt32Array::from(offsets);
        if offsets.len() < batch.num_rows() {
            batch = take_record_batch(&batch, &offsets)?;
        }
        if let Some(row_cache) = self.row_cache.take() {
            let rows = offsets.values().iter().map(|offset| first_row + offset);
            self.row_cache = row_cache.add(&batch, rows, self.job.scratch.budget())?;
        }
        Ok(Some(Selection { batch, offsets: Some(offsets) }))
    }

    fn finish(self, columns: Vec<usize>) -> Result<Self::Output> {
        let row_cache = self.row_cache.map_or(Ok(None), |row_cache| row_cache.finish(columns))?;
        // What the write will need arrives while the other parts are scanned and matched.
        match self.has_passed_any {
            true => row_cache::prefetch_rows(self.extract, self.part, row_cache.as_ref()),
            false => self.extract.forget(self.part),
        }
        Ok((self.probed, row_cache))
    }
}
