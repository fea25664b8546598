//! Reading the Delta log. deltalake replays it; single commits are plain JSON lines.

use std::collections::{BTreeMap, HashSet};

use deltalake::DeltaTable;
use deltalake::kernel::Add;
use deltalake::logstore::{LogStoreRef, StorageConfig, default_logstore};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use serde::{Deserialize, Serialize};

use super::{Contents, FileEntry, State, Table, features, schema};
use crate::model::{Error, Micros, Result};
use crate::storage::{Place, block_on, library_failure};

pub const LOG_FOLDER: &str = "_delta_log";

/// Delta's `metaData` action.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub configuration: BTreeMap<String, String>,
    /// The id, the format and whatever else another engine has set.
    #[serde(flatten)]
    pub rest: serde_json::Map<String, serde_json::Value>,
}

/// The actions that are read without replaying the log.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    meta_data: Option<Metadata>,
    add: Option<Add>,
}

pub(super) fn commit_file(table: &Place, version: u64) -> Place {
    table.join(&format!("{LOG_FOLDER}/{version:020}.json"))
}

fn read_commit(table: &Place, version: u64) -> Result<Vec<Action>> {
    let place = commit_file(table, version);
    let bytes = place.read()?.ok_or_else(|| Error::refused(format!("the commit {place} is missing")))?;
    let actions = serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<_, _>>();
    actions.map_err(|error| Error::refused(format!("the commit {place} is damaged: {error}")))
}

/// The commits in the log, oldest first, with the times at which they were written.
pub fn versions(table: &Place) -> Result<Vec<(u64, Micros)>> {
    let (_, files) = table.join(LOG_FOLDER).children()?;
    let commits = files.iter().filter_map(|file| {
        let version = file.place.name().strip_suffix(".json").filter(|digits| digits.len() == 20)?.parse().ok()?;
        Some((version, file.version.modified))
    });
    let commits: Vec<_> = commits.collect();
    if commits.is_empty() && files.iter().any(|file| file.place.name().contains("checkpoint")) {
        return Err(Error::refused(format!("the log of {table} has a checkpoint but no commit")));
    }
    Ok(commits)
}

/// `None` only when a listing succeeded and showed no commit.
pub fn latest_version(table: &Place) -> Result<Option<u64>> {
    Ok(versions(table)?.last().map(|(version, _)| *version))
}

/// The state, if the latest commit alone shows it, as lakesnap's own do. Much quicker than opening the table.
pub fn peek(table: &Place, version: u64) -> Result<Option<State>> {
    let metadata = read_commit(table, version)?.into_iter().find_map(|action| action.meta_data);
    Ok(metadata.and_then(|metadata| State::from_properties(&metadata.configuration).ok()).map(|(state, _)| state))
}

/// The files, relative to the table, that any version from `first` to `table`'s own needs.
pub fn references_since(table: &Table, first: u64) -> Result<HashSet<String>> {
    let of = |contents: &Contents| -> Vec<String> {
        contents.files.iter().flat_map(FileEntry::paths).chain(contents.state.journal_files()).collect()
    };
    let mut needed: HashSet<_> = of(&table.contents).into_iter().collect();
    if first < table.version {
        needed.extend(of(&Table::open_at(&table.place, first)?.contents));
    }
    for version in first + 1..table.version {
        for Action { meta_data, add } in read_commit(&table.place, version)? {
            needed
                .extend(add.into_iter().flat_map(|add| FileEntry::new(&table.place, add).paths().collect::<Vec<_>>()));
            let state = meta_data.and_then(|metadata| State::from_properties(&metadata.configuration).ok());
            needed.extend(state.into_iter().flat_map(|(state, _)| state.journal_files()));
        }
    }
    Ok(needed)
}

pub(super) fn log_store(table: &Place) -> Result<(LogStoreRef, url::Url)> {
    let (root, url) = table.for_library()?;
    let prefix = Path::from_url_path(url.path()).map_err(|error| Error::config(format!("{table}: {error}")))?;
    let prefixed = std::sync::Arc::new(PrefixStore::new(root.clone(), prefix));
    Ok((default_logstore(prefixed, root, &url, &StorageConfig::default()), url))
}

pub(super) fn replay(place: &Place, version: u64) -> Result<DeltaTable> {
    let mut table = DeltaTable::new(log_store(place)?.0);
    block_on(table.load_version(version))
        .map_err(|error| library_failure(format_args!("the Delta log of {place}"), &error))?;
    Ok(table)
}

pub(super) fn load(place: &Place, version: u64) -> Result<Table> {
    fn convert<T: serde::de::DeserializeOwned>(action: impl Serialize) -> Result<T> {
        serde_json::to_value(action).and_then(serde_json::from_value).map_err(Error::internal)
    }
    let replayed = replay(place, version)?;
    let snapshot = replayed.snapshot().map_err(Error::internal)?;
    let metadata: Metadata = convert(snapshot.metadata())?;
    let contents = || {
        let (state, properties) = State::from_properties(&metadata.configuration)?;
        features::check_readable(&metadata)?;
        #[expect(deprecated, reason = "commits are made of these actions")]
        let adds = snapshot.log_data().into_iter().map(|file| file.add_action());
        let mut files: Vec<_> = adds.map(|add| FileEntry::new(place, add)).collect();
        files.sort_by(|a, b| (a.add.modification_time, &a.add.path).cmp(&(b.add.modification_time, &b.add.path)));
        Ok(Contents { schema: schema::from_delta(&metadata.schema_string)?, state, files, properties })
    };
    let contents = contents().map_err(|error: Error| error.within(place))?;
    Ok(Table {
        place: place.clone(),
        version,
        contents,
        protocol: convert(snapshot.protocol())?,
        metadata,
        is_own_commit: false,
    })
}
