//! Fetching the files that one commit is replayed from, all at once. deltalake would take five round trips to find them.

use std::sync::Arc;

use bytes::Bytes;
use deltalake::DeltaTable;
use deltalake::logstore::{StorageConfig, default_logstore};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::delta_log::LOG_FOLDER;
use super::properties::DEFAULT_CHECKPOINT_INTERVAL;
use crate::model::Result;
use crate::parallel::for_each_request;
use crate::runtime::block_on;
use crate::storage::StorePath;

/// Replays a commit from the checkpoint that lakesnap would have written before it. `None` if the log is laid out in
/// another way or does not replay, which is left for deltalake to work out or report.
pub fn replay(table: &StorePath, version: u64) -> Result<Option<DeltaTable>> {
    let first = version - version % DEFAULT_CHECKPOINT_INTERVAL;
    let checkpoint = (first > 0).then(|| format!("{LOG_FOLDER}/{first:020}.checkpoint.parquet"));
    let commits = (first..=version).map(|version| format!("{LOG_FOLDER}/{version:020}.json"));
    let names: Vec<_> = checkpoint.into_iter().chain(commits).collect();
    let files = for_each_request(names.iter(), true, |name| Ok(table.join(name).read()?.map(|bytes| (name, bytes))))?;
    Ok(files.into_iter().collect::<Option<_>>().and_then(|files| block_on(in_memory(files, version))))
}

async fn in_memory(files: Vec<(&String, Bytes)>, version: u64) -> Option<DeltaTable> {
    let store = Arc::new(InMemory::new());
    for (name, bytes) in files {
        store.put(&name.as_str().into(), bytes.into()).await.ok()?;
    }
    let url = url::Url::parse("memory:///").ok()?;
    let mut table = DeltaTable::new(default_logstore(store.clone(), store, &url, &StorageConfig::default()));
    table.load_version(version).await.ok().map(|()| table)
}
