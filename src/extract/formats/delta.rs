//! A Delta table as a source, through the kernel's scan, which applies deletion vectors, column mapping and partitions.

use std::sync::Arc;

use arrow::datatypes::Schema;
use delta_kernel::Snapshot;
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use deltalake::logstore::{StorageConfig, default_logstore};

use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::Result;
use crate::runtime::{block_on, check_cancelled};
use crate::storage::{LibraryStore, StorePath};

pub fn read(table: &StorePath, version: u64, context: &ReadContext) -> Result<Vec<Part>> {
    let store = LibraryStore::new(table)?;
    let failed = |error: delta_kernel::Error| store.failure(format_args!("the Delta table {table}"), &error);
    let log = default_logstore(store.root.clone(), store.root.clone(), &store.url, &StorageConfig::default());
    // The engine runs its requests on the runtime in which it is made.
    let engine = block_on(async { log.engine(None) });
    let snapshot = Snapshot::builder_for(log.config().location().clone()).at_version(version).build(engine.as_ref());
    let scan = snapshot.and_then(|snapshot| snapshot.scan_builder().build()).map_err(failed)?;
    let schema: Schema = scan.logical_schema().as_ref().try_into_arrow()?;
    let batches = scan
        .execute(engine)
        .map_err(failed)?
        .map(|data| check_cancelled().and(data.and_then(|data| data.try_into_record_batch()).map_err(failed)));
    context.batches(&context.origin(table.name()), Arc::new(schema), batches)
}
