//! Turning what the scan and the match found into refusals that name the cause, the keys and the fix.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::match_result::MatchResult;
use super::scan::ExtractScanStats;
use super::{Job, Step, write};
use crate::model::{Error, Result, counted, time};
use crate::sql::Expression;
use crate::table::Counts;

const EXAMPLES: usize = 5;

/// A count of faults, and the first few.
#[derive(Clone, Serialize, Deserialize)]
pub struct Examples<T> {
    pub count: u64,
    pub first: Vec<T>,
}

impl<T> Default for Examples<T> {
    fn default() -> Self {
        Self { count: 0, first: Vec::new() }
    }
}

impl<T> Examples<T> {
    #[cold]
    pub fn add(&mut self, example: impl FnOnce() -> T) {
        self.count += 1;
        if self.first.len() < EXAMPLES {
            self.first.push(example());
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.first.extend(other.first);
        self.first.truncate(EXAMPLES);
    }

    pub fn map<U>(&self, describe: impl Fn(&T) -> U) -> Examples<U> {
        Examples { count: self.count, first: self.first.iter().map(describe).collect() }
    }
}

/// The least examples are the same however the keys were partitioned.
impl<T: Ord> Examples<T> {
    pub fn add_least(&mut self, example: T) {
        self.count += 1;
        self.first.insert(self.first.partition_point(|known| *known < example), example);
        self.first.truncate(EXAMPLES);
    }

    pub fn merge_least(&mut self, other: Self) {
        self.count += other.count;
        self.first = std::mem::take(&mut self.first).into_iter().merge(other.first).take(EXAMPLES).collect();
    }
}

impl Examples<String> {
    /// The examples, and how many more there are.
    pub fn lines(self) -> impl Iterator<Item = String> {
        let more = self.count - self.first.len() as u64;
        self.first.into_iter().chain((more > 0).then(|| format!("and {more} more")))
    }

    fn refuse(self, cause: impl FnOnce(u64) -> String, fix: &str) -> Result<()> {
        match self.count {
            0 => Ok(()),
            count => {
                Err(Error::refused(cause(count)).details(self.lines()).hint(format_args!("nothing was written; {fix}")))
            }
        }
    }
}

/// `scan_stats` are those of the extract's parts, in order.
pub fn check_rows<'a>(
    job: &Job,
    step: &Step,
    scan_stats: impl IntoIterator<Item = &'a ExtractScanStats>,
) -> Result<()> {
    let [mut null_keys, mut null_times, mut past_current] = [(); 3].map(|()| Examples::default());
    for (part, scan_stats) in scan_stats.into_iter().enumerate() {
        if let Some((cause, row)) = &scan_stats.cast_error {
            return Err(Error::refused(cause)
                .details([step.extract.locate(part, *row)])
                .hint("nothing was written; correct the value, or convert it in a SQL expression"));
        }
        let keyed = |(key, row): &(Vec<u8>, u32)| {
            format!("{}  {}", job.compiled.describe_key(key), step.extract.locate(part, *row))
        };
        null_keys.merge(scan_stats.null_keys.map(|row| step.extract.locate(part, *row)));
        null_times.merge(scan_stats.null_times.map(keyed));
        past_current.merge(scan_stats.times_past_current.map(keyed));
    }
    let rows = |count, what: &str| format!("{what} in {} of {}", counted(count, "row"), step.label);
    null_keys.refuse(
        |count| rows(count, "NULL key"),
        "fix the rows at their source, or leave them out with a SQL snapshot's `where`",
    )?;
    let time = job.rules.updated_at.as_deref().unwrap_or("updated_at");
    let or_check = if job.policy.is_log { "" } else { ", or use `strategy: check`" };
    null_times.refuse(
        |count| rows(count, "NULL `updated_at`"),
        &format!("give every row a time, as with `updated_at: coalesce({time}, created_at)`{or_check}"),
    )?;
    let Some(current) = job.compiled.layout.valid_to_current.map(time::text) else {
        return past_current.refuse(
            |count| rows(count, "infinite `updated_at`"),
            "give those rows a real time at their source, or in an expression for `updated_at`",
        );
    };
    past_current.refuse(
        |count| rows(count, &format!("`updated_at` is at or past `dbt_valid_to_current` ({current})")),
        "correct the rows, or set a later `dbt_valid_to_current`",
    )
}

pub fn check_keys(job: &Job, match_result: &MatchResult) -> Result<()> {
    match_result.doubly_open.map(|key| job.compiled.describe_key(key)).refuse(
        |count| format!("the table holds more than one open version of {}", counted(count, "key")),
        "another program has changed the table; see `lakesnap verify`, and undo it with `lakesnap rollback`",
    )?;
    let mut first_part = 0;
    for (index, (step, step_result)) in job.steps.iter().zip(&match_result.steps).enumerate() {
        let duplicates = step_result.duplicates.map(|(key, rows)| {
            let mut rows = rows.iter().map(|(part, row)| step.extract.locate(*part as usize - first_part, *row));
            format!("{}  {}", job.compiled.describe_key(key), rows.join(", "))
        });
        let file_of = |(part, _): &(u32, u32)| step.extract.file_of(*part as usize - first_part);
        let spans_files = step_result.duplicates.first.iter().any(|(_, rows)| !rows.iter().map(file_of).all_equal());
        let series = if spans_files {
            "if the files are dumps of different days, put `{as_of}` in the location; else "
        } else {
            ""
        };
        let has_fraction =
            |part: &&Expression| part.is_column() && part.data_type.is_numeric() && !part.data_type.is_integer();
        let as_text = job.compiled.key.iter().find(has_fraction).map(|part| {
            format!("if `3.1` and `3.10` are two keys, give `{}` the `data_type` `string` and run `lakesnap backfill --rebuild`; else ", part.name)
        });
        let series = format!("{series}{}", as_text.unwrap_or_default());
        let verb = |count| if count == 1 { "appears" } else { "appear" };
        let order = job.rules.updated_at.as_deref().unwrap_or("updated_at");
        duplicates.refuse(
            |count| {
                format!("duplicate keys: {} {} more than once in {}", counted(count, "key"), verb(count), step.label)
            },
            &format!(
                "{series}correct `unique_key`, or set `deduplicate_by: {order} desc` to keep the latest row of each key"
            ),
        )?;
        (job.check_effect)(&Effect {
            step,
            index,
            counts: step_result.counts,
            live_before: step_result.live_before,
            lost: step_result.lost.map(|key| job.compiled.describe_key(key)),
            changed: step_result.changed.map(|key| job.compiled.describe_key(key)),
        })?;
        first_part += step.extract.parts().len();
    }
    match match_result.latest_time.zip(job.compiled.layout.valid_to_current) {
        Some((latest, current)) if latest >= current => Err(write::past_current(latest, current)),
        _ => Ok(()),
    }
}

/// What one extract would do to the keys that were live before it.
pub struct Effect<'a> {
    pub step: &'a Step<'a>,
    /// Its position among the job's steps.
    pub index: usize,
    pub counts: Counts,
    pub live_before: u64,
    pub lost: Examples<String>,
    pub changed: Examples<String>,
}
