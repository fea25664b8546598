//! Passing a job's stored keys and extracts through the [sieve](super::sieve), turn by turn.

use itertools::Itertools;

use super::record::Record;
use super::scan::{self, ScannedPart, SiftedSpan};
use super::shuffle::{Buckets, Sealed};
use super::sieve::{Sieve, Turn};
use super::survey::spans;
use super::{Job, key};
use crate::columnar::in_parallel;
use crate::model::Result;
use crate::table::DataFile;

/// What the sieve leaves for the match.
pub struct Passed {
    pub steps: Vec<PassedRows>,
    /// One for each span of the current files.
    pub spans: Vec<SiftedSpan>,
}

/// What it leaves of one extract.
pub struct PassedRows {
    pub parts: Vec<ScannedPart<Sealed>>,
    /// For each turn, the live keys that the extract lacks.
    pub absent: Vec<Sealed>,
    /// How many rows were held back.
    pub unchanged: u64,
}

/// `None` if the sieve was spoilt.
pub fn run(job: &Job, turns: Vec<Turn>, files: &[DataFile], partitions: usize) -> Result<Option<Passed>> {
    let stored = spans(files).collect_vec();
    let mut sifted_spans: Vec<Option<SiftedSpan>> = stored.iter().map(|_| None).collect();
    let mut steps = job.steps.iter().map(|_| (Vec::new(), Vec::new(), 0)).collect_vec();
    for turn in turns {
        let mut sieve = Sieve::new(job, &turn);
        let spans = turn.spans.iter().take_while(|_| !sieve.is_spoilt());
        let (segments, spans): (Vec<_>, Vec<_>) =
            in_parallel(spans, |span| scan::live_rows(job, stored[*span], &sieve))?.into_iter().unzip();
        sieve.add(segments.into_iter().flatten());

        for (step, (parts, absent, unchanged)) in steps.iter_mut().enumerate() {
            let numbers = turn.parts.clone().unwrap_or_else(|| (0..job.steps[step].extract.parts().len()).collect());
            let mut scanned = scan::extract_parts(job, step, numbers.iter().copied(), Some(&sieve), partitions)?;
            let sifted = scanned.iter_mut().flat_map(|part| std::mem::take(&mut part.sifted)).collect();
            let mut lacked = Buckets::new(partitions, 0);
            *unchanged += sieve.settle(sifted, step + 1 == job.steps.len(), |key| {
                Record { key, ..Record::default() }.write(lacked.of_hash(key::hash(key)));
            });
            if sieve.is_spoilt() {
                return Ok(None);
            }
            absent.push(lacked.seal(job.scratch)?);
            parts.extend(numbers.into_iter().zip(scanned));
        }

        let mut touched = sieve.into_touched();
        for (position, span) in turn.spans.iter().zip(spans) {
            sifted_spans[*position] = Some(span.with_touched(&mut touched, sifted_spans[*position].as_ref()));
        }
    }
    let steps = steps.into_iter().map(|(parts, absent, unchanged)| {
        let parts = parts.into_iter().sorted_by_key(|(number, _)| *number).map(|(_, part)| part).collect();
        PassedRows { parts, absent, unchanged }
    });
    Ok(sifted_spans.into_iter().collect::<Option<_>>().map(|spans| Passed { steps: steps.collect(), spans }))
}
