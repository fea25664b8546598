//! `vacuum`: delete the files that no retained version needs.
//!
//! It lists, commits, and only then deletes. A running job may have written a listed file, but the commit makes that
//! job start again with new files, so none of the listed ones can ever enter the table.

use std::collections::HashSet;

use serde::Serialize;

use super::{conflict_retry, expiry};
use crate::context::Context;
use crate::model::time::DAY;
use crate::model::{Micros, Result};
use crate::storage::{Object, StorePath};
use crate::table::{self, ErasureFile, FileEntry, Operation, Purge, STATE_FOLDER, Table, Transaction};

const LEAST_DEFAULT_RETENTION: Micros = 7 * DAY;

#[derive(Debug, Serialize)]
pub struct Vacuumed {
    /// Relative to the table.
    pub files: Vec<String>,
    pub bytes: u64,
    /// The oldest version that can still be read or rolled back to.
    pub oldest_version: u64,
    /// How many versions `keep_history` removed.
    pub expired: u64,
    /// The time up to which it removes them.
    #[serde(skip)]
    pub horizon: Option<Micros>,
}

/// Keeps every version that was the latest at some time in the last `retain`. The default is a week, or the table's
/// `delta.deletedFileRetentionDuration` if that is longer. Before that, it removes the versions that ended more than
/// `keep_history` ago.
pub fn run(
    place: &StorePath,
    retain: Option<Micros>,
    keep_history: Option<Micros>,
    dry_run: bool,
    ctx: &Context,
) -> Result<Vacuumed> {
    let horizon = keep_history.map(|keep| expiry::horizon(keep, ctx));
    let expired = horizon.map_or(Ok(0), |horizon| expiry::run(place, horizon, dry_run, ctx))?;
    conflict_retry::on_table(place, |table| {
        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        if !dry_run {
            Purge::finish_all(place, &table.contents.state, table.version, &ctx.scratch())?;
        }
        let retain = retain.unwrap_or_else(|| table.contents.retention().files.max(LEAST_DEFAULT_RETENTION));
        let is_expired = |written: Micros| written <= ctx.now.saturating_sub(retain) || retain == 0;
        let listed = table::stored_files(place)?;
        let versions = table::versions(place)?;
        let last_expired = versions.iter().take_while(|(_, written)| is_expired(*written)).last().or(versions.first());
        let first = last_expired
            .map_or(0, |(version, _)| *version)
            .max(table.contents.state.vacuumed_before.unwrap_or(0))
            .min(table.version);
        let needed = table::references_since(&table, first)?;
        let oldest = versions.first().map_or(first, |(version, _)| *version);
        let mut dead = other_engines_files(&table, &listed, oldest, first)?;
        dead.extend(listed);
        dead.retain(|file| {
            ErasureFile::of(file).is_none_or(|(_, of)| of > table.version || ErasureFile::is_expired(file, first))
        });
        dead.retain(|file| !needed.contains(file.place.relative_to(place)));
        // A journal is written just before its commit, so a new one that no commit names suggests that one was lost.
        let may_lack_commit = dead.iter().any(|file| table::is_journal(file) && !is_expired(file.version.modified));
        dead.retain(|file| {
            let path = file.place.relative_to(place);
            // Our commit does not stop another engine's, so its files must be old too.
            let is_ours = FileEntry::is_own_name(file.place.name()) || path.starts_with(STATE_FOLDER);
            is_ours && !may_lack_commit || is_expired(file.version.modified)
        });
        let files = dead.iter().map(|file| file.place.relative_to(place).to_owned()).collect();
        let bytes = dead.iter().map(Object::size).sum();
        if !dry_run && !dead.is_empty() {
            transaction.contents.state.dead_bytes = 0;
            transaction.contents.state.vacuumed_before = Some(first);
            transaction.delete_afterwards(dead);
            transaction.commit(Operation::Vacuum)?;
        }
        Ok(Vacuumed { files, bytes, oldest_version: first, expired, horizon })
    })
}

/// The files that commits up to `last` removed, and that have a name or a folder which lakesnap would not give one.
fn other_engines_files(table: &Table, usual: &[Object], oldest: u64, last: u64) -> Result<Vec<Object>> {
    let place = &table.place;
    let usual: HashSet<_> = usual.iter().map(|file| file.place.to_string()).collect();
    let mut others = place.list()?;
    others.retain(|file| {
        !file.place.relative_to(place).starts_with(['_', '.']) && !usual.contains(&file.place.to_string())
    });
    let removed = if others.is_empty() { HashSet::new() } else { table::removed_up_to(place, oldest, last)? };
    others.retain(|file| removed.contains(file.place.relative_to(place)));
    Ok(others)
}
