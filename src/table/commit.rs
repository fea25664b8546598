//! Making new contents the table's next version, in one conditional write.
//!
//! Any commit in between is a conflict, however harmless it looks: what we computed may rest on what it changed.

use std::collections::HashSet;

use bytes::Bytes;
use itertools::Itertools;
use serde_json::{Value, json};

use super::delta_log::{self, Metadata};
use super::log_checksums::{self, Checksums};
use super::properties::IN_COMMIT_TIMESTAMPS;
use super::{Applied, ChangeFile, Contents, Counts, FileEntry, Operation, STATE_FOLDER, Table, protocol, schema};
use crate::model::time::{self, DAY};
use crate::model::{Descriptions, Error, ErrorKind, Micros, Result};
use crate::runtime::block_on;
use crate::storage::StorePath;

/// A commit that has passed every check.
pub(super) struct Prepared {
    /// The version that it makes.
    table: Table,
    actions: Vec<Value>,
    adds_files: bool,
}

/// What a commit tells the people who read the table with other engines.
#[derive(Default)]
pub(super) struct Account {
    /// Those that it applies.
    pub extracts: Vec<Applied>,
    /// Those that another engine has set stay, unless these replace them.
    pub descriptions: Descriptions,
}

impl Account {
    /// The `operationParameters` and the `operationMetrics`, whose values Spark wants as text.
    fn parameters_and_metrics(&self) -> (Value, Value) {
        let Some(last) = self.extracts.last() else { return (json!({}), json!({})) };
        let mut total = Counts::default();
        self.extracts.iter().for_each(|applied| total += applied.counts);
        let parameters = json!({"extract": last.extract, "asOf": time::iso(last.as_of), "extracts": self.extracts.len().to_string()});
        let Counts { new, changed, deleted, unchanged, .. } = total;
        let counts = [
            ("new", new),
            ("changed", changed),
            ("deleted", deleted),
            ("unchanged", unchanged),
            ("live", last.counts.live),
        ];
        (parameters, counts.into_iter().map(|(name, count)| (name, count.to_string())).collect())
    }
}

/// Describes `contents` as a change to `base`, or as a new table. The `change_files` hold its changed rows, if that is known.
pub(super) fn prepare(
    place: &StorePath,
    base: Option<&Table>,
    mut contents: Contents,
    change_files: Option<&[ChangeFile]>,
    operation: Operation,
    account: &Account,
    now: Micros,
) -> Result<Prepared> {
    let version = base.map_or(0, |base| base.version + 1);
    let millis = now / 1000;
    let before = base.map_or(&[][..], |base| &base.contents.files);
    if let Some(indexed) = contents.indexed_columns() {
        let known: HashSet<_> = before.iter().map(FileEntry::id).collect();
        let added = contents.files.iter_mut().filter(|file| !known.contains(&file.id()));
        added.for_each(|file| file.keep_statistics_of(&indexed));
    }
    let removed = only_in(before, &contents.files);
    let added = only_in(&contents.files, before);

    let metadata = metadata(&contents, base, &account.descriptions, version, millis)?;
    let protocol = base.map(|base| base.protocol.clone()).unwrap_or_default().covering(&metadata, &contents.schema);
    protocol::check_writable(&protocol, &metadata)?;

    let (parameters, metrics) = account.parameters_and_metrics();
    // The id makes these bytes ours alone, so that reading them back says who won.
    let mut actions = vec![json!({"commitInfo": {
        "timestamp": millis,
        "operation": format!("{operation:?}").to_uppercase(),
        "operationParameters": parameters,
        "operationMetrics": metrics,
        "engineInfo": concat!("lakesnap/", env!("CARGO_PKG_VERSION")),
        "txnId": uuid::Uuid::new_v4(),
    }})];
    if let Some(base) = base.filter(|_| protocol::is_on(&contents.properties, IN_COMMIT_TIMESTAMPS)) {
        let earliest = delta_log::in_commit_timestamp(place, base.version)?.map(|before| before + 1);
        actions[0]["commitInfo"]["inCommitTimestamp"] = json!(earliest.max(Some(millis)));
    }
    if base.is_none_or(|base| base.protocol != protocol) {
        actions.push(json!({"protocol": protocol}));
    }
    actions.push(json!({"metaData": metadata}));
    let changes_rows = change_files.is_none_or(|files| !files.is_empty());
    actions.extend(removed.iter().map(|file| {
        let changes =
            json!({"deletionTimestamp": millis, "extendedFileMetadata": true, "stats": null, "modificationTime": null});
        json!({"remove": file_action(file, changes_rows, changes)})
    }));
    actions.extend(added.iter().map(|file| json!({"add": file_action(file, changes_rows, json!({}))})));
    actions.extend(change_files.into_iter().flatten().map(|ChangeFile { path, size }| {
        json!({"cdc": {"path": path, "size": size, "partitionValues": {}, "dataChange": false}})
    }));

    let adds_files = !added.is_empty();
    let table = Table { place: place.clone(), version, contents, protocol, metadata, is_own_commit: true };
    Ok(Prepared { table, actions, adds_files })
}

fn metadata(
    contents: &Contents,
    base: Option<&Table>,
    descriptions: &Descriptions,
    version: u64,
    millis: i64,
) -> Result<Metadata> {
    let descriptions = descriptions.clone().or(base.map(Table::descriptions).unwrap_or_default());
    let mut configuration = contents.properties.clone();
    configuration.extend(contents.state.to_properties()?);
    let new_table = || {
        serde_json::Map::from_iter([
            ("id".to_owned(), json!(uuid::Uuid::new_v4())),
            ("format".to_owned(), json!({"provider": "parquet", "options": {}})),
            ("createdTime".to_owned(), json!(millis)),
        ])
    };
    let mut metadata = Metadata {
        schema_string: schema::to_delta(&schema::with_comments(&contents.schema, &descriptions))?,
        partition_columns: Vec::new(),
        configuration,
        rest: base.map_or_else(new_table, |base| base.metadata.rest.clone()),
    };
    metadata.rest.extend(descriptions.table.map(|text| ("description".to_owned(), json!(text))));
    let sums = Checksums::of(version, contents, &metadata);
    metadata.configuration.insert(log_checksums::PROPERTY.to_owned(), json!(sums).to_string());
    Ok(metadata)
}

impl Prepared {
    /// The new files must already be durable.
    pub fn write(self) -> Result<Table> {
        let Table { place, version, contents, .. } = &self.table;
        if self.adds_files {
            place.sync_folder()?;
        }
        let file = delta_log::commit_file(place, *version);
        let is_ours = file
            .put_once((self.actions.iter().join("\n") + "\n").into())
            .map_err(|error| error.hint("the commit may or may not have landed; running again is safe either way"))?;
        if !is_ours {
            return Err(Error::new(ErrorKind::Conflict, format!("another writer made the commit {file} first"))
                .hint("nothing was written; run again"));
        }
        // A clean-up frees the numbers of old commits. With a short retention, a slow writer could take one.
        let is_log_short = contents.retention().log.is_some_and(|retention| retention < DAY);
        if is_log_short && *version > 0 && delta_log::commit_file(place, version - 1).head()?.is_none() {
            return Err(Error::storage(format!(
                "the log of {place} was cleaned up past the commit that this one builds on"
            ))
            .hint("the commit may or may not have landed; running again is safe either way"));
        }
        if *version > 0 && version.is_multiple_of(contents.checkpoint_interval()) {
            // A checkpoint only saves readers time, and the next one makes up for this one's failure.
            let replayed = delta_log::replay(place, *version);
            _ = replayed.map(|table| block_on(deltalake::checkpoints::create_checkpoint(&table, None)));
        }
        Ok(self.table)
    }
}

pub(super) fn only_in<'a>(these: &'a [FileEntry], those: &[FileEntry]) -> Vec<&'a FileEntry> {
    let those: HashSet<_> = those.iter().map(FileEntry::id).collect();
    these.iter().filter(|file| !those.contains(&file.id())).collect()
}

/// A file's `add` fields, with `changes` laid over them and without nulls.
fn file_action(file: &FileEntry, changes_rows: bool, changes: Value) -> serde_json::Map<String, Value> {
    let layers = [json!(file.add), json!({"dataChange": changes_rows}), changes];
    let mut fields: serde_json::Map<_, _> = layers.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
    fields.retain(|_, value| !value.is_null());
    fields
}

/// Some S3 clones ignore `If-None-Match`, and would let one commit silently replace another.
pub(super) fn check_conditional_writes(table: &StorePath) -> Result<()> {
    let probe = table.join(&format!("{STATE_FOLDER}/conditional-put"));
    let overwrites = || probe.put_new(Bytes::from_static(b"lakesnap"));
    if !table.is_local() && overwrites()? && overwrites()? {
        return Err(Error::refused(format!(
            "the store of {table} ignores conditional PUT, so commits could overwrite each other"
        ))
        .hint("nothing was committed; keep the table on a store that honours `If-None-Match`, such as S3 or MinIO"));
    }
    Ok(())
}
