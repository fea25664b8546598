//! Deleting what a table's retention no longer covers: the files that old commits removed, and old entries of its log.
//!
//! Only files that the log itself names are deleted, so this lists no data and cannot take a running job's. The commit that
//! comes before the deletes raises `vacuumed_before`, which stops a rollback from bringing the files back.

use std::collections::HashMap;

use itertools::Itertools;

use super::delta_log::{self, Commit, LOG_FOLDER};
use super::{Contents, ErasureFile, STATE_FOLDER, Table};
use crate::model::{Micros, Result};
use crate::parallel::{REQUESTS_AT_ONCE, for_each_request};
use crate::storage::{Object, StorePath};

/// One run reads no more of the log than this. The next goes on from there.
const MOST_COMMITS: usize = 1000;

#[derive(Default)]
pub struct CleanUp {
    /// The oldest commit whose files all stay, if files are given up.
    first_kept: Option<u64>,
    files: Vec<StorePath>,
    bytes: u64,
    /// Oldest first.
    log_entries: Vec<StorePath>,
}

/// How long a table keeps each kind of thing.
#[derive(Clone, Copy)]
pub struct Retention {
    pub files: Micros,
    /// `None` keeps the log for ever.
    pub log: Option<Micros>,
}

impl CleanUp {
    pub fn plan(table: &Table, retention: Retention, now: Micros) -> Result<Self> {
        let place = &table.place;
        let (_, log) = place.join(LOG_FOLDER).children()?;
        let oldest = delta_log::versions_among(place, &log)?.first().map_or(table.version, |(version, _)| *version);
        let start = oldest.max(table.contents.state.vacuumed_before.unwrap_or(0)).min(table.version);
        let expired = expired_commits(place, start, table.version, now.saturating_sub(retention.files))?;
        let first_kept = start + expired.len().saturating_sub(1) as u64;
        let mut clean_up = Self::default();
        if first_kept > start {
            clean_up.give_up_files(table, &expired, first_kept)?;
        }
        if let Some(retention) = retention.log {
            clean_up.log_entries =
                expired_entries(&log, table.contents.protected_before()..=first_kept, now.saturating_sub(retention));
        }
        Ok(clean_up)
    }

    fn give_up_files(&mut self, table: &Table, expired: &[Commit], first_kept: u64) -> Result<()> {
        let needed = delta_log::references_since(table, first_kept)?;
        let mut dead: HashMap<_, _> = expired.iter().flat_map(|commit| commit.removed.iter().cloned()).collect();
        dead.extend(expired.iter().flat_map(|commit| &commit.own_files).map(|path| (path.clone(), 0)));
        let is_inside =
            |path: &str| !path.contains("://") && !path.starts_with('/') && !path.split('/').contains(&"..");
        dead.retain(|path, _| is_inside(path) && !needed.contains(path));
        self.first_kept = Some(first_kept);
        self.bytes = dead.values().sum();
        self.files = dead.keys().map(|path| table.place.join(path)).collect();
        if table.contents.state.erased_in.is_some() {
            let (_, state) = table.place.join(STATE_FOLDER).children()?;
            self.files.extend(
                state.into_iter().filter(|file| ErasureFile::is_expired(file, first_kept)).map(|file| file.place),
            );
        }
        Ok(())
    }

    /// Records in the next commit's `contents` what is given up.
    pub(super) fn announce(&self, contents: &mut Contents) {
        contents.state.vacuumed_before = contents.state.vacuumed_before.max(self.first_kept);
        contents.state.dead_bytes = contents.state.dead_bytes.saturating_sub(self.bytes);
    }

    /// Deletes, once that commit has landed. `vacuum` finds the files that this fails to delete.
    pub(super) fn carry_out(&self) -> Result<()> {
        let delete = |places: &[StorePath]| for_each_request(places.iter(), true, StorePath::delete).map(drop);
        delete(&self.files)?;
        // In order, so that what is left of the log has no gap.
        self.log_entries.chunks(REQUESTS_AT_ONCE).try_for_each(delete)
    }
}

/// The commits from `start` on that were made before `cutoff`. The first is given whatever its age.
fn expired_commits(table: &StorePath, start: u64, latest: u64, cutoff: Micros) -> Result<Vec<Commit>> {
    let mut commits = Vec::new();
    let mut next = start;
    // A daily run finds that one more commit has expired.
    let mut step = 3;
    while next <= latest && commits.len() < MOST_COMMITS {
        let end = (next + step).min(latest + 1);
        commits.extend(delta_log::read_commits(table, next..end)?);
        if commits.iter().skip(1).any(|commit| commit.time >= Some(cutoff)) {
            break;
        }
        next = end;
        step = REQUESTS_AT_ONCE as u64;
    }
    // Another engine's commit need not say when it was made.
    let older = commits.iter().skip(1).take_while(|commit| commit.time < Some(cutoff));
    let expired = older.positions(|commit| commit.time.is_some()).last().map_or(0, |last| last + 1);
    commits.truncate(1 + expired);
    Ok(commits)
}

/// The entries before the newest checkpoint that is among the `bases`, and whose commit is older than `cutoff`.
fn expired_entries(log: &[Object], bases: std::ops::RangeInclusive<u64>, cutoff: Micros) -> Vec<StorePath> {
    let entries = log.iter().filter_map(|file| Some((delta_log::entry_name(file)?, file))).collect_vec();
    let commits = entries.iter().filter(|((_, kind), _)| *kind == "json");
    let last_expired =
        commits.take_while(|(_, file)| file.version.modified < cutoff).last().map(|((version, _), _)| *version);
    let checkpoints =
        entries.iter().filter(|((_, kind), _)| *kind == "checkpoint.parquet").map(|((version, _), _)| *version);
    let base = checkpoints.filter(|version| bases.contains(version) && Some(*version) <= last_expired).max();
    entries.iter().filter(|((version, _), _)| Some(*version) < base).map(|(_, file)| file.place.clone()).collect()
}
