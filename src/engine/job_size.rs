//! What a job takes on, as far as footers and statistics show it.

use super::Job;
use super::returning_keys::NeededHistory;
use crate::columnar::Span;
use crate::model::{Micros, Result};
use crate::table::{DataFile, FileEntry, open_each};

/// A partition of this many keys is matched within a core's cache.
const PARTITION_KEYS: usize = 1 << 14;
/// With more partitions than this, sorting records into them costs more than the cache saves.
const MOST_CACHED_PARTITIONS: usize = 256;
/// What the match holds for one record, with room for long keys.
const MATCH_BYTES_PER_RECORD: usize = 300;

/// Into how many partitions the keys go, so that matching one takes at most `task_bytes`.
pub fn partition_count(keys: usize, records: usize, task_bytes: usize) -> usize {
    let for_cache = keys.div_ceil(PARTITION_KEYS).clamp(1, MOST_CACHED_PARTITIONS);
    for_cache.max((records * MATCH_BYTES_PER_RECORD).div_ceil(task_bytes))
}

pub struct JobSize<'a> {
    /// The files that may hold open versions.
    pub current: Vec<DataFile>,
    history: Vec<&'a FileEntry>,
    /// Of the current files.
    pub stored_rows: usize,
    /// Of the current files and all the extracts.
    pub rows: usize,
    /// About how many the table will hold.
    pub keys: usize,
}

impl<'a> JobSize<'a> {
    pub fn of(job: &Job<'a>) -> Result<Self> {
        let (current, history): (Vec<_>, _) = job.files.iter().partition(|file| file.may_hold_open(job.stored_layout));
        let current = open_each(current, |file| job.compiled.open(file, job.scratch))?;
        let stored_rows = current.iter().map(|file| file.rows() as usize).sum();
        let step_rows = || job.steps.iter().map(|step| step.extract.rows());
        let rows = stored_rows + step_rows().sum::<usize>();
        let keys = step_rows().fold(stored_rows, usize::max);
        Ok(Self { current, history, stored_rows, rows, keys })
    }

    /// No version in a history file ends later.
    pub fn end_of_history(&self, job: &Job) -> Micros {
        self.history.iter().map(|file| end_of(file, job)).max().unwrap_or(Micros::MIN)
    }

    /// The history files whose statistics allow a version of a returning key that ended after its return.
    pub fn open_history(&self, job: &Job, needed: &NeededHistory) -> Result<Vec<DataFile>> {
        let integers = integer_keys(job, needed);
        let may_hold_a_key = |file: &FileEntry| {
            let (column, keys) = integers.as_ref()?;
            let bounds = file.statistics()?.integer_bounds(column)?;
            Some(keys.iter().any(|key| bounds.contains(key)))
        };
        let is_relevant =
            |file: &&FileEntry| end_of(file, job) > needed.earliest && may_hold_a_key(file) != Some(false);
        open_each(self.history.iter().copied().filter(is_relevant), |file| job.compiled.open(file, job.scratch))
    }
}

/// The key's column and the needed keys' values, if the key is one integer column.
fn integer_keys<'a>(job: &Job<'a>, needed: &NeededHistory) -> Option<(&'a str, Vec<i64>)> {
    let [part] = job.compiled.key.as_slice() else { return None };
    let keys = needed.keys.as_ref().filter(|_| part.is_column() && part.data_type.is_signed_integer())?;
    Some((&part.name, keys.iter().map(|key| str::from_utf8(key).ok()?.parse().ok()).collect::<Option<_>>()?))
}

pub fn spans(files: &[DataFile]) -> impl Iterator<Item = (&DataFile, &Span)> + Send {
    files.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span)))
}

fn end_of(file: &FileEntry, job: &Job) -> Micros {
    file.latest_end(job.stored_layout).unwrap_or(Micros::MAX)
}
