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
use crate::storage::{StorePath, block_on, library_failure};

pub fn read(table: &StorePath, version: u64, context: &ReadContext) -> Result<Vec<Part>> {
    let failed = |error: delta_kernel::Error| library_failure(format_args!("the Delta table {table}"), &error);
    let (store, url) = table.for_library()?;
    let log = default_logstore(store.clone(), store, &url, &StorageConfig::default());
    // The engine runs its requests on the runtime in which it is made.
    let engine = block_on(async { log.engine(None) });
    let snapshot = Snapshot::builder_for(log.config().location().clone()).at_version(version).build(engine.as_ref());
    let scan = snapshot.and_then(|snapshot| snapshot.scan_builder().build()).map_err(failed)?;
    let schema: Schema = scan.logical_schema().as_ref().try_into_arrow()?;
    let batches = scan
        .execute(engine)
        .map_err(failed)?
        .map(|data| data.and_then(|data| data.try_into_record_batch()).map_err(failed));
    context.batches(&context.origin(table.name()), Arc::new(schema), batches)
}
