//! Passing a job's stored keys and extracts through the [sieve](super::sieve), turn by turn.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};

use super::record::Record;
use super::scan::{self, ScannedPart, SiftedSpan};
use super::shuffle::{Buckets, Sealed};
use super::sieve::{Sieve, Turn};
use super::survey::spans;
use super::write::OnChange;
use super::{Job, key};
use crate::columnar::in_parallel;
use crate::model::{Error, Result};
use crate::storage::Reservation;
use crate::table::DataFile;

/// What the sieve leaves for the match.
pub struct Passed {
    pub steps: Vec<PassedRows>,
    /// One for each span of the current files.
    pub spans: Vec<SiftedSpan>,
    pub _memory: Reservation,
}

/// What it leaves of one extract.
#[derive(Default)]
pub struct PassedRows {
    /// By their numbers in the extract.
    pub parts: BTreeMap<usize, ScannedPart<Sealed>>,
    /// For each turn, the live keys that the extract lacks.
    pub absent: Vec<Sealed>,
    /// How many rows were held back.
    pub unchanged: u64,
}

/// `None` if the sieve was spoilt.
pub fn run(
    job: &Job,
    turns: Vec<Turn>,
    files: &[DataFile],
    partitions: usize,
    on_change: OnChange,
) -> Result<Option<Passed>> {
    let stored = spans(files).collect_vec();
    let bitmap_bytes = stored.iter().map(|(_, span)| span.rows.len() / 4).sum();
    let Some(_memory) = job.scratch.budget().reserve(bitmap_bytes) else { return Ok(None) };
    let mut sifted_spans = BTreeMap::new();
    let mut steps = job.steps.iter().map(|_| PassedRows::default()).collect_vec();
    let on_change = |span: usize| on_change(stored[span].0);
    for turn in turns {
        let mut sieve = Sieve::new(job, &turn, &on_change);
        let unspoilt = turn.spans.iter().take_while(|_| !sieve.is_spoilt());
        let live = in_parallel(unspoilt, |span| scan::live_rows(job, stored[*span].0, stored[*span].1, &sieve))?;
        let (segments, entered, sifted): (Vec<_>, Vec<_>, Vec<_>) = live.into_iter().multiunzip();
        sieve.add_stored(turn.spans.iter().copied().zip(segments));

        for (step, passed) in steps.iter_mut().enumerate() {
            let numbers = turn.parts.clone().unwrap_or_else(|| (0..job.steps[step].extract.parts().len()).collect());
            let mut parts = scan::extract_parts(job, step, numbers.iter().copied(), Some(&sieve), partitions)?;
            let batches = parts.iter_mut().flat_map(|part| std::mem::take(&mut part.sifted)).collect();
            let mut absent = Buckets::new(partitions, 0);
            passed.unchanged += sieve.settle(batches, step + 1 == job.steps.len(), |key| {
                Record { key, ..Record::default() }.write(absent.of_hash(key::hash(key)));
            });
            if sieve.is_spoilt() {
                return Ok(None);
            }
            passed.absent.push(absent.seal(job.scratch)?);
            passed.parts.extend(numbers.into_iter().zip(parts));
        }

        let mut touched = sieve.into_touched();
        for (span, entered, sifted) in izip!(turn.spans, entered, sifted) {
            sifted_spans.entry(span).or_insert(sifted).add_touched(&entered, &mut touched);
        }
    }
    if sifted_spans.len() < stored.len() {
        return Err(Error::internal("a span was in no turn of the sieve"));
    }
    Ok(Some(Passed { steps, spans: sifted_spans.into_values().collect(), _memory }))
}
