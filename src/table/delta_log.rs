//! Reading the Delta log. deltalake replays it; single commits are plain JSON lines.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use deltalake::DeltaTable;
use deltalake::kernel::{Add, Remove};
use deltalake::logstore::{LogStoreRef, StorageConfig, default_logstore};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use serde::{Deserialize, Serialize};

use super::log_checksums::Checksums;
use super::{
    ChangeFile, Contents, DataFile, FileEntry, FileStatistics, State, Table, folder, log_segment, protocol, schema,
};
use crate::model::{Error, ErrorKind, Micros, Result};
use crate::parallel::for_each_request;
use crate::runtime::block_on;
use crate::storage::{Budget, LibraryStore, Object, Scratch, StorePath};

pub const LOG_FOLDER: &str = "_delta_log";
/// Room for the footers that are open at one time.
const FOOTERS_MEMORY: usize = 128 << 20;
const DAMAGED_LOG_HINT: &str = "nothing was written; restore `_delta_log` from a backup. If only a checkpoint is damaged or \
    missing, deleting it and `_last_checkpoint` is enough, provided that the commits before it are there";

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
    remove: Option<Remove>,
    cdc: Option<ChangeFile>,
    commit_info: Option<serde_json::Value>,
}

pub(super) fn commit_file(table: &StorePath, version: u64) -> StorePath {
    table.join(&format!("{LOG_FOLDER}/{version:020}.json"))
}

fn read_commit(table: &StorePath, version: u64) -> Result<Vec<Action>> {
    let place = commit_file(table, version);
    let bytes = place.read()?.ok_or_else(|| Error::refused(format!("the commit {place} is missing")))?;
    let actions = serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<_, _>>();
    actions.map_err(|error| Error::refused(format!("the commit {place} is damaged: {error}")).hint(DAMAGED_LOG_HINT))
}

/// The files that one commit names, relative to the table.
#[derive(Default)]
pub(super) struct Commit {
    /// When it was made, by its writer's clock.
    pub time: Option<Micros>,
    added: Vec<String>,
    /// With their sizes. That of a deletion vector's file is not known.
    pub removed: Vec<(String, u64)>,
    /// Its journals and its files of changes.
    pub own_files: Vec<String>,
}

pub(super) fn read_commits(table: &StorePath, versions: Range<u64>) -> Result<Vec<Commit>> {
    let versions: Vec<_> = versions.collect();
    for_each_request(versions.into_iter(), !table.is_local(), |version| {
        let mut commit = Commit::default();
        for Action { meta_data, add, remove, cdc, commit_info } in read_commit(table, version)? {
            let made = commit_info.and_then(|info| info.get("timestamp")?.as_i64());
            let millis = made.max(remove.as_ref().and_then(|remove| remove.deletion_timestamp));
            commit.time = commit.time.max(millis.map(|millis| millis.saturating_mul(1000)));
            commit
                .added
                .extend(add.iter().flat_map(|add| FileEntry::new(table, add.clone()).paths().collect::<Vec<_>>()));
            if let Some(Remove { path, deletion_vector, size, .. }) = remove {
                let sizes = [size.unwrap_or(0) as u64, 0];
                commit
                    .removed
                    .extend(FileEntry::new(table, Add { path, deletion_vector, ..Add::default() }).paths().zip(sizes));
            }
            let state = meta_data.and_then(|metadata| State::from_properties(&metadata.configuration).ok());
            commit.own_files.extend(state.into_iter().flat_map(|(state, _)| state.journal_files()));
            commit.own_files.extend(cdc.map(|file| file.path));
        }
        Ok(commit)
    })
}

/// The version in the name of a file of the log, and the rest of that name, such as `json`.
pub(super) fn entry_name(file: &Object) -> Option<(u64, &str)> {
    let (digits, kind) = file.place.name().split_once('.').filter(|(digits, _)| digits.len() == 20)?;
    Some((digits.parse().ok()?, kind))
}

/// The versions that can be replayed, oldest first, with the times at which they were written.
pub fn versions(table: &StorePath) -> Result<Vec<(u64, Micros)>> {
    versions_among(table, &table.join(LOG_FOLDER).children()?.1)
}

pub(super) fn versions_among(table: &StorePath, log: &[Object]) -> Result<Vec<(u64, Micros)>> {
    let numbered =
        log.iter().filter_map(|file| entry_name(file).map(|(version, kind)| (version, kind, file.version.modified)));
    let commits = numbered.clone().filter(|(_, kind, _)| *kind == "json");
    let mut commits: Vec<_> = commits.map(|(version, _, written)| (version, written)).collect();
    let checkpoint = numbered.clone().find(|(_, kind, _)| kind.starts_with("checkpoint")).map(|(version, ..)| version);
    // Spark cleans the log by age, which can leave commits from before the oldest checkpoint.
    if let (Some((1.., _)), Some(checkpoint)) = (commits.first().copied(), checkpoint) {
        commits.retain(|(version, _)| *version >= checkpoint);
    }
    if commits.is_empty() && checkpoint.is_some() { Err(lost_log(table)) } else { Ok(commits) }
}

/// `None` only when a listing succeeded, and showed neither a commit nor the files of a table that has lost its log.
pub fn latest_version(table: &StorePath) -> Result<Option<u64>> {
    match latest_in_log(table)? {
        // A first run may have committed, and removed its marker, since the log was listed.
        None if folder::has_orphans(table)? => latest_in_log(table)?.map(Some).ok_or_else(|| lost_log(table)),
        version => Ok(version),
    }
}

/// Like [`latest_version`], with one request less: it does not tell a table that has lost its log from none.
pub fn latest_in_log(table: &StorePath) -> Result<Option<u64>> {
    Ok(versions(table)?.last().map(|(version, _)| *version))
}

fn lost_log(table: &StorePath) -> Error {
    Error::refused(format!("{table} holds a table's files, but the commits in its `{LOG_FOLDER}` are gone")).hint(
        "nothing was written; restore the log from a backup (copying programs may skip names that start with `_`), or \
         move the folder away to start a new history",
    )
}

/// The state, if the latest commit alone shows it, as lakesnap's own do. Much quicker than opening the table.
pub fn peek(table: &StorePath, version: u64) -> Result<Option<State>> {
    let metadata = read_commit(table, version)?.into_iter().find_map(|action| action.meta_data);
    Ok(metadata.and_then(|metadata| State::from_properties(&metadata.configuration).ok()).map(|(state, _)| state))
}

pub(super) fn in_commit_timestamp(table: &StorePath, version: u64) -> Result<Option<i64>> {
    Ok(read_commit(table, version)?
        .into_iter()
        .find_map(|action| action.commit_info?.get("inCommitTimestamp")?.as_i64()))
}

/// The files, relative to the table, that the commits in this range removed.
pub fn removed_up_to(table: &StorePath, oldest: u64, last: u64) -> Result<HashSet<String>> {
    let commits = read_commits(table, oldest..last + 1)?;
    Ok(commits.into_iter().flat_map(|commit| commit.removed).map(|(path, _)| path).collect())
}

/// The files, relative to the table, that any version from `first` to `table`'s own needs.
pub fn references_since(table: &Table, first: u64) -> Result<HashSet<String>> {
    let of = |contents: &Contents| -> Vec<String> {
        contents.files.iter().flat_map(FileEntry::paths).chain(contents.state.journal_files()).collect()
    };
    let mut needed: HashSet<_> = of(&table.contents).into_iter().collect();
    if first < table.version {
        needed.extend(of(&Table::open_unchecked(&table.place, first)?.0.contents));
    }
    for commit in read_commits(&table.place, first..table.version + 1)? {
        needed.extend(commit.added.into_iter().chain(commit.own_files));
    }
    Ok(needed)
}

pub(super) fn log_store(table: &LibraryStore) -> Result<LogStoreRef> {
    let prefix = Path::from_url_path(table.url.path()).map_err(Error::config)?;
    let prefixed = std::sync::Arc::new(PrefixStore::new(table.root.clone(), prefix));
    Ok(default_logstore(prefixed, table.root.clone(), &table.url, &StorageConfig::default()))
}

pub(super) fn replay(place: &StorePath, version: u64) -> Result<DeltaTable> {
    let store = LibraryStore::new(place)?;
    let mut table = DeltaTable::new(log_store(&store).map_err(|error| error.within(place))?);
    block_on(table.load_version(version)).map_err(|error| {
        let error = store.failure(format_args!("the Delta log of {place}"), &error);
        if error.kind == ErrorKind::Refused { error.hint(DAMAGED_LOG_HINT) } else { error }
    })?;
    Ok(table)
}

/// Also gives the error to report if the list of files fails its checksum.
pub(super) fn load(place: &StorePath, version: u64) -> Result<(Table, Option<Error>)> {
    fn convert<T: serde::de::DeserializeOwned>(action: impl Serialize) -> Result<T> {
        serde_json::to_value(action).and_then(serde_json::from_value).map_err(Error::internal)
    }
    let fetched = if place.is_local() { None } else { log_segment::replay(place, version)? };
    let replayed = fetched.map_or_else(|| replay(place, version), Ok)?;
    let snapshot = replayed.snapshot().map_err(Error::internal)?;
    let metadata: Metadata = convert(snapshot.metadata())?;
    let contents = || {
        let (state, properties) = State::from_properties(&metadata.configuration)?;
        protocol::check_readable(&metadata)?;
        #[expect(deprecated, reason = "commits are made of these actions")]
        let adds = snapshot.log_data().into_iter().map(|file| file.add_action());
        let mut files: Vec<_> = adds.map(|add| FileEntry::new(place, add)).collect();
        files.sort_by(|a, b| (a.add.modification_time, &a.add.path).cmp(&(b.add.modification_time, &b.add.path)));
        Ok(Contents { schema: schema::from_delta(&metadata.schema_string)?, state, files, properties })
    };
    let mut contents = contents().map_err(|error: Error| error.within(place))?;

    let found = Checksums::of(version, &contents, &metadata);
    let stored = Checksums::stored_in(&metadata.configuration).filter(|stored| stored.table == found.table);
    let current = stored.filter(|stored| stored.version == version);
    if current.is_none_or(|current| current.statistics != found.statistics) {
        recompute_statistics(&mut contents)?;
    }
    let damage = match current {
        Some(current) if current.files == found.files => None,
        Some(_) => Some(damaged_log(place, version, "its list of data files and columns fails its checksum")),
        None => damage_before(place, version, stored.map(|stored| stored.version))?,
    };
    let protocol = convert(snapshot.protocol())?;
    Ok((Table { place: place.clone(), version, contents, protocol, metadata, is_own_commit: false }, damage))
}

fn damaged_log(place: &StorePath, version: u64, cause: &str) -> Error {
    Error::refused(format!("the Delta log of {place} is damaged at or before commit {version}: {cause}")).hint(
        "nothing was written; restore `_delta_log` from a backup, or return to a commit from before the damage with \
         the `rollback` command",
    )
}

/// Checks a commit that has no checksums of its own: the commits since `checked`, the last that has, and that one.
fn damage_before(place: &StorePath, version: u64, checked: Option<u64>) -> Result<Option<Error>> {
    let checked = checked.filter(|checked| *checked < version);
    let unless_cleaned_up = |error: Error| if error.kind == ErrorKind::Refused { Ok(None) } else { Err(error) };
    for later in (checked.map_or(version, |checked| checked + 1)..=version).rev() {
        let actions = match read_commit(place, later) {
            Ok(actions) => actions,
            Err(error) => return unless_cleaned_up(error),
        };
        // Every commit of ours has the table's metadata, on the line after the one that names us.
        let engine = actions.first().and_then(|action| action.commit_info.as_ref()?.get("engineInfo")?.as_str());
        let is_ours = engine.is_some_and(|engine| engine.starts_with("lakesnap/"));
        if actions.is_empty() || is_ours && actions.iter().all(|action| action.meta_data.is_none()) {
            return Ok(Some(damaged_log(place, later, "that commit is cut short")));
        }
    }
    checked.map_or(Ok(None), |checked| load(place, checked).map(|(_, damage)| damage).or_else(unless_cleaned_up))
}

/// Runs skip files by their statistics. Where no checksum vouches for the log's, they are taken from the files' footers.
fn recompute_statistics(contents: &mut Contents) -> Result<()> {
    let scratch = Scratch::new(&Budget::new(FOOTERS_MEMORY));
    let indexed = contents.indexed_columns();
    let from_footer = |entry: &FileEntry| -> Result<Option<FileStatistics>> {
        let file = match DataFile::open(entry, &contents.schema, &scratch) {
            // Without statistics it is not skipped, so whatever needs the file reports its damage.
            Err(error) if error.kind == ErrorKind::Refused => return Ok(None),
            file => file?,
        };
        let Some(schema) = file.stored_schema() else { return Ok(None) };
        let mut statistics = FileStatistics::from_footer(file.parquet.footer(), &schema)?;
        statistics.tight_bounds = entry.has_deletion_vector().then_some(false);
        indexed.iter().for_each(|columns| statistics.keep_only(columns));
        Ok(Some(statistics))
    };
    let own: Vec<_> = contents.files.iter_mut().filter(|file| file.is_own()).collect();
    let is_remote = own.iter().any(|file| !file.folder.is_local());
    for_each_request(own.into_iter(), is_remote, |file| {
        file.believe(from_footer(file)?);
        Ok(())
    })?;
    Ok(())
}
