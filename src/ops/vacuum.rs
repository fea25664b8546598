//! `vacuum`: delete the files that no retained version needs.
//!
//! It lists, commits, and only then deletes. A running job may have written a listed file, but the commit makes that
//! job start again with new files, so none of the listed ones can ever enter the table.

use serde::Serialize;

use super::{Context, retry};
use crate::columnar::in_parallel;
use crate::model::time::DAY;
use crate::model::{Micros, Result};
use crate::storage::{Object, Place};
use crate::table::{self, FileEntry, JOB_ENDING, STATE_FOLDER};

pub const DEFAULT_RETENTION: Micros = 7 * DAY;

#[derive(Debug, Serialize)]
pub struct Vacuumed {
    /// Relative to the table.
    pub files: Vec<String>,
    pub bytes: u64,
    /// The oldest version that can still be read or rolled back to.
    pub oldest_version: u64,
}

/// Keeps every version that was the latest at some time in the last `retain`.
pub fn run(place: &Place, retain: Micros, dry_run: bool, ctx: &Context) -> Result<Vacuumed> {
    let cutoff = ctx.now.saturating_sub(retain);
    retry::on_table(place, |table| {
        let listed = table_files(place)?;
        let versions = table::versions(place)?;
        let expired =
            versions.iter().take_while(|(_, written)| *written <= cutoff || retain == 0).last().or(versions.first());
        let first = expired
            .map_or(0, |(version, _)| *version)
            .max(table.contents.state.vacuumed_before.unwrap_or(0))
            .min(table.version);
        let needed = table::references_since(&table, first)?;
        let is_dead = |file: &Object| {
            let path = file.place.relative_to(place);
            // Our commit does not stop another engine's, so its files must be old too.
            let is_ours = FileEntry::is_own_name(path) || path.starts_with(STATE_FOLDER);
            !needed.contains(path) && (is_ours || file.version.modified <= cutoff || retain == 0)
        };
        let dead: Vec<_> = listed.into_iter().filter(is_dead).collect();
        if !dry_run && !dead.is_empty() {
            let mut contents = table.contents.clone();
            (contents.state.dead_bytes, contents.state.vacuumed_before) = (0, Some(first));
            table::commit(place, Some(&table), contents, "VACUUM", ctx.now)?;
            in_parallel(&dead, |file| file.place.delete())?;
        }
        let files = dead.iter().map(|file| file.place.relative_to(place).to_owned()).collect();
        Ok(Vacuumed { files, bytes: dead.iter().map(Object::size).sum(), oldest_version: first })
    })
}

/// The data files, deletion vectors and journals of a table, live or dead. Other files and folders are not ours to delete.
pub(super) fn table_files(place: &Place) -> Result<Vec<Object>> {
    let is_data = |name: &str| {
        !name.starts_with(['_', '.'])
            && (name.ends_with(".parquet") || name.starts_with("deletion_vector_") && name.ends_with(".bin"))
    };
    let data = place.children()?.1.into_iter().filter(|file| is_data(file.place.name()));
    let is_state = |file: &Object| [".journal", JOB_ENDING].iter().any(|ending| file.place.name().ends_with(ending));
    let journals = place.join(STATE_FOLDER).children()?.1.into_iter().filter(is_state);
    Ok(data.chain(journals).collect())
}
