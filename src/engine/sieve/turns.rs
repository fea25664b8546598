//! Whether a job can be sifted, and in how many turns.
//!
//! Large tables are often exported in the order of an integer id. A part of such an extract needs only the stored keys in
//! its own range, so the sieve can take one range at a time, with the spans whose statistics reach into it.

use std::ops::RangeInclusive;

use itertools::Itertools;

use crate::engine::Job;
use crate::engine::survey::{Survey, spans};
use crate::storage::Budget;

/// The least that a key takes.
const KEY_BYTES: usize = 26;
/// The turns' share of scratch memory. The rest is for what they pass on.
const MEMORY_PERCENT: usize = 60;
/// How full a turn is planned to be. The table may have more keys in its range than the extract.
const FILL_PERCENT: usize = 75;

/// One filling of the sieve.
pub struct Turn {
    /// `None` in a job's only turn. Otherwise every key is in exactly one turn's range.
    pub(super) keys: Option<RangeInclusive<i64>>,
    pub(super) budget: Budget,
    /// The parts of the job's one extract. `None` for all the parts of all its extracts.
    pub parts: Option<Vec<usize>>,
    /// Positions among the spans of the current files.
    pub spans: Vec<usize>,
}

impl Turn {
    /// `None` where there is nothing to compare with, a row's fate depends on more than its key and its mark, or the
    /// keys cannot be made to fit.
    pub fn plan(job: &Job, survey: &Survey) -> Option<Vec<Self>> {
        let is_plain = !job.policy.is_log && job.plan.order.is_empty() && job.plan.scope.is_empty();
        let budget = job.scratch.budget();
        if !is_plain || (survey.stored_rows == 0 && job.steps.len() == 1) {
            None
        } else if survey.stored_rows * KEY_BYTES <= budget.spare() {
            let spans = (0..spans(&survey.current).count()).collect();
            Some(vec![Self { keys: None, budget: budget.clone(), parts: None, spans }])
        } else {
            Self::by_range(job, survey, budget.allot(budget.spare() / 100 * MEMORY_PERCENT)?)
        }
    }

    fn by_range(job: &Job, survey: &Survey, budget: Budget) -> Option<Vec<Self>> {
        let ([key], [step]) = (job.plan.key.as_slice(), job.steps) else { return None };
        if !key.is_column() || !key.data_type.is_signed_integer() {
            return None;
        }
        let (extract, stored) = (step.extract, job.plan.layout.schema.index_of(&key.name).ok()?);
        let column = extract.schema().index_of(&key.name).ok()?;
        let parts = extract.parts().iter().enumerate();
        let parts = parts.map(|(number, part)| Some((extract.stated_bounds(number, column)?, part.rows)));
        let ranges = divide(&parts.collect::<Option<Vec<_>>>()?, budget.spare() / KEY_BYTES * FILL_PERCENT / 100)?;
        let turns = ranges.into_iter().map(|(keys, parts)| {
            let spans = spans(&survey.current).positions(|(file, span)| {
                let bounds = file.bounds(span, stored);
                bounds.is_none_or(|bounds| bounds.start() <= keys.end() && keys.start() <= bounds.end())
            });
            Self { spans: spans.collect(), keys: Some(keys), budget: budget.clone(), parts: Some(parts) }
        });
        Some(turns.collect())
    }
}

/// Divides all keys into ranges that each hold whole parts, of at most `most_rows` together. A part is its bounds and
/// its number of rows.
fn divide(parts: &[(RangeInclusive<i64>, usize)], most_rows: usize) -> Option<Vec<(RangeInclusive<i64>, Vec<usize>)>> {
    // Parts that overlap cannot be parted.
    let by_start = parts.iter().zip(0..).sorted_by_key(|((bounds, _), _)| *bounds.start());
    let singly = by_start.map(|((bounds, rows), part)| (*bounds.start(), *bounds.end(), *rows, vec![part]));
    let join = |a: (i64, i64, usize, Vec<usize>), b: (i64, i64, usize, Vec<usize>)| {
        (a.0, a.1.max(b.1), a.2 + b.2, [a.3, b.3].concat())
    };
    let groups = singly
        .coalesce(|a, b| if b.0 <= a.1.max(a.0) { Ok(join(a, b)) } else { Err((a, b)) })
        .coalesce(|a, b| if a.2 + b.2 <= most_rows { Ok(join(a, b)) } else { Err((a, b)) })
        .collect_vec();
    let cuts = groups.iter().skip(1).map(|(start, ..)| *start).collect_vec();
    let (starts, ends) = ([i64::MIN].into_iter().chain(cuts.clone()), cuts.iter().map(|cut| cut - 1).chain([i64::MAX]));
    let ranges = starts
        .zip(ends)
        .zip(groups)
        .map(|((start, end), (.., rows, parts))| (rows <= most_rows).then_some((start..=end, parts)));
    ranges.collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty())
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
