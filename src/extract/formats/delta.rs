//! A Delta table as a source.
//!
//! Files that hold the table's rows just as they are get read in place, like any Parquet extract. Other tables go through
//! the kernel's scan, which applies deletion vectors, column mapping, partitions and changes of type.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, TimeUnit};
use delta_kernel::Snapshot;
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::scan::state::ScanFile;
use deltalake::logstore::{StorageConfig, default_logstore};

use crate::columnar::ParquetFile;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::{ErrorKind, Result};
use crate::parallel::{for_each_request, in_parallel};
use crate::runtime::{block_on, check_cancelled};
use crate::storage::{LibraryStore, ObjectVersion, StorePath};

/// About the memory that each column of each file takes while it is read in place.
const COLUMN_BYTES: usize = 4 << 10;

pub fn read(table: &StorePath, version: u64, context: &ReadContext) -> Result<Vec<Part>> {
    let store = LibraryStore::new(table)?;
    let failed = |error: delta_kernel::Error| store.failure(format_args!("the Delta table {table}"), &error);
    let log = default_logstore(store.root.clone(), store.root.clone(), &store.url, &StorageConfig::default());
    // The engine runs its requests on the runtime in which it is made.
    let engine = block_on(async { log.engine(None) });
    let snapshot = Snapshot::builder_for(log.config().location().clone()).at_version(version).build(engine.as_ref());
    let scan = snapshot.and_then(|snapshot| snapshot.scan_builder().build()).map_err(failed)?;
    let schema: Schema = scan.logical_schema().as_ref().try_into_arrow()?;
    let mut files = Vec::new();
    for metadata in scan.scan_metadata(engine.as_ref()).map_err(failed)? {
        files = metadata.and_then(|found| found.visit_scan_files(files, Vec::push)).map_err(failed)?;
    }
    if let Some(opened) = open_in_place(table, &files, &schema, context)? {
        let name = |file: &ParquetFile| file.object().place.relative_to(&table.parent()).to_owned();
        let parts = in_parallel(opened, |file| super::parquet::read(&name(&file), file, context))?;
        return Ok(parts.into_iter().flatten().collect());
    }
    let batches = scan
        .execute(engine)
        .map_err(failed)?
        .map(|data| check_cancelled().and(data.and_then(|data| data.try_into_record_batch()).map_err(failed)));
    context.batches(&context.origin(table.name()), Arc::new(schema), batches)
}

/// `None` unless every file has all the table's columns, and nothing of the log changes its rows.
fn open_in_place(
    table: &StorePath,
    files: &[ScanFile],
    schema: &Schema,
    context: &ReadContext,
) -> Result<Option<Vec<ParquetFile>>> {
    let scratch = context.reading.scratch;
    // A path is a URL, which need not be relative and may be escaped.
    let is_plain = |file: &ScanFile| {
        file.transform.is_none()
            && !file.dv_info.has_vector()
            && !file.path.contains([':', '%'])
            && !file.path.starts_with(['/', '.'])
    };
    let fits_memory = files.len() * schema.fields().len() * COLUMN_BYTES <= scratch.budget().for_tasks() / 4;
    if files.is_empty() || !fits_memory || !files.iter().all(is_plain) {
        return Ok(None);
    }
    let opened = for_each_request(files.iter(), !table.is_local(), |file| {
        ParquetFile::open(table.join(&file.path).pinned(ObjectVersion::of_size(file.size as u64)), scratch)
    });
    match opened {
        Err(error) if error.kind == ErrorKind::Refused => Ok(None),
        opened => Ok(Some(opened?).filter(|opened| opened.iter().all(|file| has_columns(file, schema)))),
    }
}

fn has_columns(file: &ParquetFile, table: &Schema) -> bool {
    use DataType::{Binary, BinaryView, Timestamp, Utf8, Utf8View};
    let is_same = |stored: &DataType, wanted: &DataType| match (stored, wanted) {
        (Utf8View, Utf8) | (BinaryView, Binary) => true,
        (Timestamp(TimeUnit::Microsecond, stored), Timestamp(_, wanted)) => stored.is_some() == wanted.is_some(),
        _ => stored == wanted && !wanted.is_nested(),
    };
    let stored = file.schema().fields();
    let mut pairs = stored.iter().zip(table.fields());
    stored.len() == table.fields().len()
        && pairs.all(|(a, b)| a.name() == b.name() && is_same(a.data_type(), b.data_type()))
}
