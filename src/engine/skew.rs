//! Keeping the match within the memory limit when one key has a great many rows, which no partitioning can spread.

use super::Job;
use super::scan::RECORD_BYTES;
use super::shuffle::ShuffleBlock;
use super::shuffle_record::Record;
use crate::model::{Error, Result};

/// What the match holds for each event of a change log, beside its record.
const EVENT_BYTES: usize = 230;
/// No key is refused for needing less than this.
const LEAST_LIMIT: usize = 64 << 20;

/// About how much memory matching a partition takes. Refuses one in which a single key needs more than there is.
pub fn match_bytes<'a>(
    job: &Job,
    parts: impl Iterator<Item = &'a ShuffleBlock> + Clone,
    partition: usize,
) -> Result<usize> {
    let per_record = if job.policy.is_log { EVENT_BYTES } else { 0 };
    let bytes: usize = parts.clone().map(|part| part.size(partition)).sum();
    let estimate = bytes + bytes / RECORD_BYTES * per_record;
    let budget = job.scratch.budget();
    let limit = (budget.for_tasks() + budget.spare()).max(LEAST_LIMIT);
    if estimate <= limit {
        return Ok(estimate);
    }
    let each_key = |visit: &mut dyn FnMut(&[u8])| -> Result<()> {
        for part in parts.clone() {
            Record::read_all(&part.read(partition)?).for_each(|record| visit(record.key));
        }
        Ok(())
    };
    // Boyer and Moore's vote finds a key that has most of the records.
    let mut leader = Vec::new();
    let mut lead = 0_usize;
    each_key(&mut |key| {
        if lead == 0 {
            key.clone_into(&mut leader);
        }
        lead = if key == leader { lead + 1 } else { lead - 1 };
    })?;
    let mut all = 0;
    let mut rows = 0;
    each_key(&mut |key| {
        all += 1;
        rows += usize::from(key == leader);
    })?;
    let needed = rows * (bytes / all + per_record);
    if needed <= limit {
        return Ok(estimate);
    }
    let key = job.compiled.describe_key(&leader);
    Err(Error::refused(format!("the key {key} has {rows} rows in one run, which is more than the memory limit holds"))
        .hint(format_args!(
            "nothing was written; check `unique_key`, or raise `--memory-limit` to {}MB",
            budget.limit_for_task(needed).div_ceil(1_000_000)
        )))
}
