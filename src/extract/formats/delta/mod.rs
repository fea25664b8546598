//! A Delta table as a source: its latest version or, as a change log, the rows that each new commit adds.

mod commits;
mod scan;

use self::commits::Additions;
use self::scan::TableScan;
use crate::extract::Listed;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::Result;
use crate::parallel::for_each_request;
use crate::storage::{Object, StorePath};

/// `None` for a file that is no commit.
pub fn version_of(commit: &Object) -> Option<u64> {
    commit.place.name().strip_suffix(".json")?.parse().ok()
}

pub fn read(listed: &Listed, context: &ReadContext) -> Result<Vec<Part>> {
    let table = listed.folder();
    let mut commits = listed.files.clone();
    commits.sort_by_key(version_of);
    let Some((log, latest)) = listed.delta.as_ref().zip(commits.last().and_then(version_of)) else {
        return Ok(Vec::new());
    };
    if !log.is_log {
        return TableScan::new(table, latest)?.read(context);
    }
    // A commit before one that has been applied has been applied too, as part of that version.
    let is_next = |a: &Object, b: &Object| version_of(a).map(|version| version + 1) == version_of(b);
    let commits = commits.chunk_by(is_next).last().unwrap_or_default();
    let additions = Additions::of(commits)?;
    let first = commits.first().and_then(version_of);
    let lacks_earlier_commits = first > Some(0) && first == log.commits.first().and_then(version_of);
    if !lacks_earlier_commits && let Some(parts) = read_added(table, &additions, context)? {
        return Ok(parts);
    }
    let mut scan = TableScan::new(table, latest)?;
    scan.files.sort_by_key(|file| (additions.files.get(&file.path).copied(), file.modification_time));
    scan.read(context)
}

/// `None` if a vacuum has deleted one of the files, whose rows are then only among older ones.
fn read_added(table: &StorePath, additions: &Additions, context: &ReadContext) -> Result<Option<Vec<Part>>> {
    let mut unread = additions.files.clone();
    let mut parts = Vec::new();
    for version in &additions.versions {
        let mut scan = TableScan::new(table, *version)?;
        scan.files.retain(|file| unread.remove(&file.path).is_some());
        scan.files.sort_by_key(|file| additions.files[&file.path]);
        let found = for_each_request(scan.files.iter(), !table.is_local(), |file| scan.place_of(file)?.head())?;
        if found.iter().any(Option::is_none) {
            return Ok(None);
        }
        parts.extend(scan.read(context)?);
    }
    Ok(Some(parts))
}
