//! Which data files some commits of a Delta table add, when the table is read as a change log.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use super::version_of;
use crate::extract::formats::cut_off;
use crate::model::Result;
use crate::parallel::for_each_request;
use crate::storage::Object;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    add: Option<FileAction>,
    remove: Option<FileAction>,
    commit_info: Option<CommitInfo>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileAction {
    path: String,
    #[serde(default)]
    data_change: bool,
}

#[derive(Deserialize)]
struct CommitInfo {
    operation: Option<String>,
}

pub struct Additions {
    /// The files with new rows, each with its place in the order in which they were added.
    pub files: HashMap<String, usize>,
    /// The versions of the table that have all those files between them, ascending. A compaction removes some on the way.
    pub versions: Vec<u64>,
}

impl Additions {
    /// The `commits` are consecutive.
    pub fn of(commits: &[Object]) -> Result<Self> {
        let read = |commit: &Object| {
            let text = commit.read(0..commit.size())?;
            let actions = serde_json::Deserializer::from_slice(&text).into_iter().collect::<Result<Vec<Action>, _>>();
            actions.map_err(|error| cut_off(&commit.place.to_string(), error))
        };
        let is_remote = commits.iter().any(|commit| !commit.place.is_local());
        let mut found = Self { files: HashMap::new(), versions: Vec::new() };
        let mut unread = HashSet::new();
        for (commit, actions) in commits.iter().zip(for_each_request(commits.iter(), is_remote, read)?) {
            let removed: HashSet<_> = actions.iter().filter_map(|action| Some(&action.remove.as_ref()?.path)).collect();
            if removed.iter().any(|path| unread.contains(*path)) {
                found.versions.extend(version_of(commit).and_then(|version| version.checked_sub(1)));
                unread.clear();
            }
            // A delete writes again the rows that it leaves, or adds their file again with a deletion vector.
            let mut operations = actions.iter().filter_map(|action| action.commit_info.as_ref()?.operation.as_deref());
            let is_delete = operations.any(|operation| operation == "DELETE");
            let added = actions.iter().filter_map(|action| action.add.as_ref());
            for add in added.filter(|add| add.data_change && !is_delete && !removed.contains(&add.path)) {
                found.files.insert(add.path.clone(), found.files.len());
                unread.insert(add.path.clone());
            }
        }
        found.versions.extend(commits.last().and_then(version_of).filter(|_| !unread.is_empty()));
        Ok(found)
    }
}
