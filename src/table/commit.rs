//! Making new contents the table's next version, in one conditional write.
//!
//! Any commit in between is a conflict, however harmless it looks: what we computed may rest on what it changed.

use std::collections::HashSet;

use bytes::Bytes;
use itertools::Itertools;
use serde_json::{Value, json};

use super::log::{self, Metadata};
use super::{Contents, FileEntry, STATE_FOLDER, Table, schema};
use crate::model::{Error, ErrorKind, Micros, Result};
use crate::storage::{Place, block_on};

const CHECKPOINT_INTERVAL: u64 = 10;

/// Commits `contents` on top of `base`, or as a new table. Their new files must already be durable.
///
/// After a [`ErrorKind::Conflict`] the commit has certainly not landed. After any other error it may have.
pub fn commit(
    place: &Place,
    base: Option<&Table>,
    mut contents: Contents,
    operation: &str,
    now: Micros,
) -> Result<Table> {
    if !base.is_some_and(|base| base.is_own_commit) {
        check_conditional_writes(place)?;
    }
    let version = base.map_or(0, |base| base.version + 1);
    let millis = now / 1000;
    let before = base.map_or(&[][..], |base| &base.contents.files);
    let (removed, added) = (only_in(before, &contents.files), only_in(&contents.files, before));
    let kept_paths: HashSet<_> = contents.files.iter().map(|file| &file.add.path).collect();
    contents.state.dead_bytes +=
        removed.iter().filter(|f| !kept_paths.contains(&f.add.path)).map(|f| f.size()).sum::<u64>();
    contents.state.journals().into_iter().try_for_each(|journal| journal.save(place))?;

    let new_table = || {
        let fields = [("id", json!(uuid::Uuid::new_v4())), ("format", json!({"provider": "parquet", "options": {}}))];
        fields.into_iter().chain([("createdTime", json!(millis))]).map(|(key, value)| (key.to_owned(), value)).collect()
    };
    let metadata = Metadata {
        schema_string: schema::to_delta(&contents.schema)?,
        partition_columns: Vec::new(),
        configuration: contents.properties.clone().into_iter().chain(contents.state.to_properties()?).collect(),
        rest: base.map_or_else(new_table, |base| base.metadata.rest.clone()),
    };
    let protocol = base.map(|base| base.protocol.clone()).unwrap_or_default().covering(&metadata);

    // The run id makes these bytes ours alone, so that reading them back says who won.
    let mut actions = vec![json!({"commitInfo": {
        "timestamp": millis,
        "operation": operation,
        "operationParameters": {},
        "engineInfo": concat!("lakesnap/", env!("CARGO_PKG_VERSION")),
        "txnId": uuid::Uuid::new_v4(),
    }})];
    if base.is_none_or(|base| base.protocol != protocol) {
        actions.push(json!({"protocol": protocol}));
    }
    actions.push(json!({"metaData": metadata}));
    actions.extend(removed.iter().map(|file| {
        let changes =
            json!({"deletionTimestamp": millis, "extendedFileMetadata": true, "stats": null, "modificationTime": null});
        json!({"remove": file_action(file, changes)})
    }));
    actions.extend(added.iter().map(|file| json!({"add": file_action(file, json!({}))})));

    if !added.is_empty() {
        place.sync_folder()?;
    }
    put_once(&log::commit_file(place, version), (actions.iter().join("\n") + "\n").into())?;
    if version > 0 && version.is_multiple_of(CHECKPOINT_INTERVAL) {
        // A checkpoint only saves readers time, and the next one makes up for this one's failure.
        _ = log::replay(place, version).map(|table| block_on(deltalake::checkpoints::create_checkpoint(&table, None)));
    }
    Ok(Table { place: place.clone(), version, contents, protocol, metadata, is_own_commit: true })
}

fn only_in<'a>(these: &'a [FileEntry], those: &[FileEntry]) -> Vec<&'a FileEntry> {
    let those: HashSet<_> = those.iter().map(FileEntry::id).collect();
    these.iter().filter(|file| !those.contains(&file.id())).collect()
}

/// A file's `add` fields, with `changes` laid over them and without nulls.
fn file_action(file: &FileEntry, changes: Value) -> serde_json::Map<String, Value> {
    let layers = [json!(file.add), json!({"dataChange": true}), changes];
    let mut fields: serde_json::Map<_, _> = layers.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
    fields.retain(|_, value| !value.is_null());
    fields
}

/// A failure or an "already there" can follow a write that landed, when its reply was lost.
fn put_once(file: &Place, bytes: Bytes) -> Result<()> {
    let put = file.put_new(bytes.clone());
    if put == Ok(true) {
        return Ok(());
    }
    match file.read() {
        Ok(Some(found)) if found == bytes => file.parent().sync_folder(),
        Ok(Some(_)) => Err(Error::new(ErrorKind::Conflict, format!("another writer made the commit {file} first"))
            .hint("nothing was written; run again")),
        unknown => {
            let cause = put
                .err()
                .or(unknown.err())
                .unwrap_or_else(|| Error::storage(format!("the store would not take {file}")));
            Err(cause.hint("the commit may or may not have landed; running again is safe either way"))
        }
    }
}

/// Some S3 clones ignore `If-None-Match`, and would let one commit silently replace another.
fn check_conditional_writes(table: &Place) -> Result<()> {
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
