//! `vacuum`: delete the files that no retained version needs.
//!
//! It lists, commits, and only then deletes. A running job may have written a listed file, but the commit makes that
//! job start again with new files, so none of the listed ones can ever enter the table.

use std::collections::HashSet;

use serde::Serialize;

use super::conflict_retry;
use crate::context::Context;
use crate::model::time::DAY;
use crate::model::{Micros, Result};
use crate::storage::{Object, StorePath};
use crate::table::{self, FileEntry, Operation, STATE_FOLDER, Transaction, scrubbed_copies};

const LEAST_DEFAULT_RETENTION: Micros = 7 * DAY;

#[derive(Debug, Serialize)]
pub struct Vacuumed {
    /// Relative to the table.
    pub files: Vec<String>,
    pub bytes: u64,
    /// The oldest version that can still be read or rolled back to.
    pub oldest_version: u64,
}

/// Keeps every version that was the latest at some time in the last `retain`. The default is a week, or the table's
/// `delta.deletedFileRetentionDuration` if that is longer.
pub fn run(place: &StorePath, retain: Option<Micros>, dry_run: bool, ctx: &Context) -> Result<Vacuumed> {
    conflict_retry::on_table(place, |table| {
        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        let retain = retain.unwrap_or_else(|| table.contents.retention().files.max(LEAST_DEFAULT_RETENTION));
        let is_expired = |written: Micros| written <= ctx.now.saturating_sub(retain) || retain == 0;
        let listed = table::stored_files(place)?;
        let versions = table::versions(place)?;
        let expired = versions.iter().take_while(|(_, written)| is_expired(*written)).last().or(versions.first());
        let first = expired
            .map_or(0, |(version, _)| *version)
            .max(table.contents.state.vacuumed_before.unwrap_or(0))
            .min(table.version);
        let needed = table::references_since(&table, first)?;
        let scrubbed: HashSet<_> = needed.iter().map(|path| scrubbed_copies::stem_for(path)).collect();
        let mut dead = listed;
        dead.retain(|file| scrubbed_copies::stem_of(file).is_none_or(|stem| !scrubbed.contains(stem)));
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
        Ok(Vacuumed { files, bytes, oldest_version: first })
    })
}
