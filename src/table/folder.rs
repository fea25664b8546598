//! What a table's folder holds beside its Delta log, and what a folder without a log may hold.

use super::{CHANGE_FOLDER, ErasureFile, FileEntry};
use crate::model::{Error, Result};
use crate::storage::{Object, StorePath};

/// Holds lakesnap's own files. It lies in the log's folder, the only one that every engine's vacuum spares.
pub const STATE_FOLDER: &str = "_delta_log/_lakesnap";
/// Where format 1 kept them.
pub(super) const FORMAT_1_STATE_FOLDER: &str = "_lakesnap";

pub(super) const JOURNAL_ENDING: &str = ".journal";
/// A file that describes a job to the executors of a cluster, for as long as it runs.
pub const JOB_ENDING: &str = ".job";
/// A file that says that a first run is, or was, writing data files which no commit names yet.
const MARKER_ENDING: &str = ".first-run";

pub(super) fn new_marker() -> String {
    format!("{STATE_FOLDER}/{}{MARKER_ENDING}", uuid::Uuid::new_v4())
}

pub(super) fn markers(table: &StorePath) -> Result<Vec<Object>> {
    let (_, mut files) = table.join(STATE_FOLDER).children()?;
    files.retain(|file| file.place.name().ends_with(MARKER_ENDING));
    Ok(files)
}

/// Whether a folder with no commit holds data files that no first run accounts for.
pub(super) fn has_orphans(table: &StorePath) -> Result<bool> {
    let (_, files) = table.children()?;
    let Some(orphan) = files.iter().find(|file| FileEntry::is_own_name(file.place.name())) else { return Ok(false) };
    // A first run that gives up deletes its data files before its marker, hence the second look.
    Ok(markers(table)?.is_empty() && orphan.place.head()?.is_some())
}

/// `vacuum` would take any Parquet file in a table's folder for a dead one.
pub(super) fn check_vacant(place: &StorePath) -> Result<()> {
    let is_ours = |name: &str| name.starts_with(['_', '.']) || FileEntry::is_own_name(name);
    let files = place.list()?;
    if files.iter().any(|file| FileEntry::is_own_name(file.place.name())) {
        // This fails if they have lost their log.
        super::latest_version(place)?;
    }
    let Some(name) = files.iter().map(|file| file.place.relative_to(place)).find(|name| !is_ours(name)) else {
        return Ok(());
    };
    Err(Error::refused(format!("{place} is not a lakesnap table, and is not empty: it holds `{name}`")).hint(
        "nothing was written; give the table a folder of its own, or take over dbt's history with `lakesnap import`",
    ))
}

pub fn is_journal(file: &Object) -> bool {
    file.place.name().ends_with(JOURNAL_ENDING)
}

pub fn is_parquet(file: &Object) -> bool {
    file.place.name().ends_with(".parquet")
}

pub fn is_deletion_vector(file: &Object) -> bool {
    file.place.name().starts_with("deletion_vector_") && file.place.name().ends_with(".bin")
}

/// The data files, deletion vectors, files of changes and state files of a table, live or dead. Other files are not ours to delete.
pub fn stored_files(table: &StorePath) -> Result<Vec<Object>> {
    let (_, mut files) = table.children()?;
    files.retain(|file| !file.place.name().starts_with(['_', '.']) && (is_parquet(file) || is_deletion_vector(file)));
    files.extend(table.join(CHANGE_FOLDER).children()?.1.into_iter().filter(is_parquet));
    let endings = [JOURNAL_ENDING, JOB_ENDING, MARKER_ENDING];
    let is_state = |file: &Object| {
        ErasureFile::of(file).is_some() || endings.iter().any(|ending| file.place.name().ends_with(ending))
    };
    for folder in [STATE_FOLDER, FORMAT_1_STATE_FOLDER] {
        let (_, state) = table.join(folder).children()?;
        files.extend(state.into_iter().filter(is_state));
    }
    Ok(files)
}
