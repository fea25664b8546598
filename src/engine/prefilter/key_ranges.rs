//! Dividing a job's keys into ranges, so that the prefilter holds the live keys of only one at a time.
//!
//! Large tables are often exported in the order of an integer id. A part of such an extract needs only the stored keys in
//! its own range, which lie in the spans whose statistics reach into it. That takes far less memory, and no more time
//! unless the stored spans are so mixed that many ranges read each.
//!
//! Under `256MB`, a daily run of 5 million rows takes 1.9 times as long without ranges. With memory to spare, they
//! save about 30% of it.

use std::ops::RangeInclusive;

use itertools::Itertools;

use crate::engine::job_size::{JobSize, spans};
use crate::engine::{Job, Step};
use crate::runtime;
use crate::storage::Budget;

/// The least that a key takes.
const KEY_BYTES: usize = 27;
/// The live keys' share of scratch memory. The rest is for what they pass on.
const MEMORY_PERCENT: usize = 60;
/// How full a range's memory is planned to be. The table may have more keys in its range than the extract.
const FILL_PERCENT: usize = 75;

/// The keys that the prefilter holds at one time.
pub struct KeyRange {
    /// `None` for a job's only range. Otherwise every key is in exactly one.
    pub(super) keys: Option<RangeInclusive<i64>>,
    pub(super) budget: Budget,
    /// The parts of the job's one extract. `None` for all the parts of all its extracts.
    pub parts: Option<Vec<usize>>,
    /// Positions among the spans of the current files.
    pub spans: Vec<usize>,
}

impl KeyRange {
    /// The one range that has every key.
    pub fn all(job: &Job, size: &JobSize) -> Self {
        let spans = (0..spans(&size.current).count()).collect();
        Self { keys: None, budget: job.scratch.budget().clone(), parts: None, spans }
    }

    /// The numbers of its parts in one of the job's extracts.
    pub fn parts_of(&self, step: &Step) -> Vec<usize> {
        self.parts.clone().unwrap_or_else(|| (0..step.extract.parts().len()).collect())
    }

    pub fn all_keys_fit(job: &Job, size: &JobSize) -> bool {
        size.stored_rows * KEY_BYTES <= job.scratch.budget().spare()
    }

    /// Ranges that each fit in memory, if they read a stored row no more than `most_reads` times on average.
    pub fn within_memory(job: &Job, size: &JobSize, most_reads: usize) -> Option<Vec<Self>> {
        let budget = job.scratch.budget();
        let budget = budget.allot(budget.spare() / 100 * MEMORY_PERCENT)?;
        Self::by_range(job, size, budget.spare() / KEY_BYTES * FILL_PERCENT / 100, most_reads, &budget)
    }

    /// Ranges that are short enough to be quick, on the same condition.
    pub fn for_speed(job: &Job, size: &JobSize, most_reads: usize) -> Option<Vec<Self>> {
        let rows = job.tuning.key_range_rows * runtime::threads();
        Self::by_range(job, size, rows, most_reads, job.scratch.budget())
    }

    fn by_range(job: &Job, size: &JobSize, most_rows: usize, most_reads: usize, budget: &Budget) -> Option<Vec<Self>> {
        let ([key], [step]) = (job.compiled.key.as_slice(), job.steps) else { return None };
        if !key.is_column() || !key.data_type.is_signed_integer() {
            return None;
        }
        let extract = step.extract;
        let stored = job.compiled.layout.schema.index_of(&key.name).ok()?;
        let column = extract.schema().index_of(&key.name).ok()?;
        let parts = extract.parts().iter().enumerate();
        let parts = parts.map(|(number, part)| Some((extract.stated_bounds(number, column)?, part.rows)));
        let ranges = divide(&parts.collect::<Option<Vec<_>>>()?, most_rows)?;
        let stored =
            spans(&size.current).map(|(file, span)| (file.bounds(span, stored), span.rows.len())).collect_vec();
        let ranges = ranges.into_iter().map(|(keys, parts)| {
            let reaches = |bounds: &RangeInclusive<i64>| bounds.start() <= keys.end() && keys.start() <= bounds.end();
            let spans = stored.iter().positions(|(bounds, _)| bounds.as_ref().is_none_or(reaches)).collect();
            Self { spans, keys: Some(keys), budget: budget.clone(), parts: Some(parts) }
        });
        let ranges = ranges.collect_vec();
        let rows_read = ranges.iter().flat_map(|range| &range.spans).map(|span| stored[*span].1).sum::<usize>();
        (ranges.len() > 1 && rows_read <= most_reads.saturating_mul(size.stored_rows)).then_some(ranges)
    }
}

/// Parts of an extract, and the bounds of their keys.
struct Group {
    low: i64,
    high: i64,
    rows: usize,
    parts: Vec<usize>,
}

impl Group {
    /// The `next` one starts no earlier.
    fn join_if(self, next: Self, joins: impl Fn(&Self, &Self) -> bool) -> Result<Self, (Self, Self)> {
        if !joins(&self, &next) {
            return Err((self, next));
        }
        let Self { low, high, rows, mut parts } = self;
        parts.extend(next.parts);
        Ok(Self { low, high: high.max(next.high), rows: rows + next.rows, parts })
    }
}

/// Divides all keys into ranges that each hold whole parts, of at most `most_rows` together. A part is given as its
/// bounds and its number of rows.
fn divide(parts: &[(RangeInclusive<i64>, usize)], most_rows: usize) -> Option<Vec<(RangeInclusive<i64>, Vec<usize>)>> {
    let groups = parts.iter().zip(0..).map(|((bounds, rows), part)| Group {
        low: *bounds.start(),
        high: *bounds.end().max(bounds.start()),
        rows: *rows,
        parts: vec![part],
    });
    let groups = groups
        .sorted_by_key(|group| group.low)
        .coalesce(|a, b| a.join_if(b, |a, b| b.low <= a.high))
        .coalesce(|a, b| a.join_if(b, |a, b| a.rows + b.rows <= most_rows))
        .collect_vec();
    if groups.iter().map(|group| group.rows).max()? > most_rows {
        return None;
    }
    let cuts = groups[1..].iter().map(|group| group.low).collect_vec();
    let starts = std::iter::once(i64::MIN).chain(cuts.iter().copied());
    let ends = cuts.iter().map(|cut| cut - 1).chain([i64::MAX]);
    Some(starts.zip(ends).zip(groups).map(|((start, end), group)| (start..=end, group.parts)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_every_key_and_keep_overlapping_parts_together() {
        let parts = [(50..=59, 4), (0..=9, 4), (20..=35, 4), (35..=40, 4), (10..=19, 4)];
        let expected = [(i64::MIN..=19, vec![1, 4]), (20..=49, vec![2, 3]), (50..=i64::MAX, vec![0])];
        assert_eq!(divide(&parts, 8), Some(expected.into()));
        assert_eq!(divide(&parts, 7), None);
        assert_eq!(divide(&[], 7), None);
    }
}
