//! Reading chosen files of one version of a Delta table.
//!
//! Files that hold the table's rows just as they are get read in place, like any Parquet extract. Others go through the
//! kernel, which applies column mapping, partitions and changes of type.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{concat, filter_record_batch};
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::engine::arrow_data::{ArrowEngineData, EngineDataArrowExt};
use delta_kernel::scan::Scan;
use delta_kernel::scan::state::{ScanFile, transform_to_logical};
use delta_kernel::{Engine, FileMeta, Snapshot};
use deltalake::logstore::{StorageConfig, default_logstore};
use itertools::Itertools;

use crate::columnar::ParquetFile;
use crate::extract::formats::{cut_off, parquet};
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::{Error, Result};
use crate::parallel::{for_each_request, in_parallel};
use crate::runtime::{block_on, check_cancelled};
use crate::storage::{LibraryStore, ObjectVersion, StorePath};
use crate::values::cast;
use crate::values::leaves::any_leaf;

/// About the memory that each column of each file takes while it is read in place.
const COLUMN_BYTES: usize = 4 << 10;

pub struct TableScan<'a> {
    table: &'a StorePath,
    store: LibraryStore,
    engine: Arc<dyn Engine>,
    scan: Scan,
    schema: SchemaRef,
    pub files: Vec<ScanFile>,
}

impl<'a> TableScan<'a> {
    pub fn new(table: &'a StorePath, version: u64) -> Result<Self> {
        let store = LibraryStore::new(table)?;
        let failed = |error: delta_kernel::Error| store.failure(format_args!("the Delta table {table}"), &error);
        let log = default_logstore(store.root.clone(), store.root.clone(), &store.url, &StorageConfig::default());
        // The engine runs its requests on the runtime in which it is made.
        let engine = block_on(async { log.engine(None) });
        let snapshot =
            Snapshot::builder_for(log.config().location().clone()).at_version(version).build(engine.as_ref());
        let scan = snapshot.and_then(|snapshot| snapshot.scan_builder().build()).map_err(failed)?;
        let schema = Arc::new(scan.logical_schema().as_ref().try_into_arrow()?);
        let mut files = Vec::new();
        for metadata in scan.scan_metadata(engine.as_ref()).map_err(failed)? {
            files = metadata.and_then(|found| found.visit_scan_files(files, Vec::push)).map_err(failed)?;
        }
        Ok(Self { table, store, engine, scan, schema, files })
    }

    fn failed(&self, error: delta_kernel::Error) -> Error {
        self.store.failure(format_args!("the Delta table {}", self.table), &error)
    }

    /// A file's path is a URL, which need not be relative and may be escaped.
    pub fn place_of(&self, file: &ScanFile) -> Result<StorePath> {
        let root = self.scan.table_root();
        let relative = root.join(&file.path).ok().and_then(|url| root.make_relative(&url));
        let relative = relative
            .ok_or_else(|| Error::refused(format!("the Delta table {} has a file in another store", self.table)))?;
        let relative = percent_encoding::percent_decode_str(&relative).decode_utf8_lossy();
        let step = |place: StorePath, name| if name == ".." { place.parent() } else { place.join(name) };
        Ok(relative.split('/').fold(self.table.clone(), step))
    }

    fn open(&self, file: &ScanFile, context: &ReadContext) -> Result<ParquetFile> {
        ParquetFile::open(
            self.place_of(file)?.pinned(ObjectVersion::of_size(file.size as u64)),
            context.reading.scratch,
        )
    }

    pub fn read(&self, context: &ReadContext) -> Result<Vec<Part>> {
        if let Some(opened) = self.open_in_place(context)? {
            let name = |file: &ParquetFile| file.object().place.relative_to(&self.table.parent()).to_owned();
            let parts = in_parallel(opened, |file| parquet::read(&name(&file), file, context))?;
            return Ok(parts.into_iter().flatten().collect());
        }
        let batches = self.files.iter().map(|file| self.batches(file, context)).flatten_ok().map(Result::flatten);
        context.batches(&context.origin(self.table.name()), self.schema.clone(), batches)
    }

    /// `None` unless every file has all the table's columns, and nothing of the log changes its rows.
    fn open_in_place(&self, context: &ReadContext) -> Result<Option<Vec<ParquetFile>>> {
        let files = &self.files;
        let is_plain = |file: &ScanFile| file.transform.is_none() && !file.dv_info.has_vector();
        let memory = context.reading.scratch.budget().for_tasks() / 4;
        if files.is_empty()
            || files.len() * self.schema.fields().len() * COLUMN_BYTES > memory
            || !files.iter().all(is_plain)
        {
            return Ok(None);
        }
        let opened = for_each_request(files.iter(), !self.table.is_local(), |file| self.open(file, context))?;
        Ok(opened.iter().all(|file| has_columns(file, &self.schema)).then_some(opened))
    }

    fn batches(
        &self,
        file: &ScanFile,
        context: &ReadContext,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<'_, 'a>> {
        let engine = self.engine.as_ref();
        let root = self.scan.table_root();
        let physical = self.scan.physical_schema();
        let failed = |error| self.failed(error);
        let kept = file.dv_info.get_selection_vector(engine, root).map_err(failed)?.unwrap_or_default();
        let has_times = self.schema.fields().iter().any(|field| any_leaf(field.data_type(), DataType::is_temporal));
        let times = has_times.then(|| Times::read(self.open(file, context)?)).transpose()?;
        let location = root.join(&file.path).map_err(|error| failed(error.into()))?;
        let meta = FileMeta { location, last_modified: 0, size: file.size as u64 };
        let read = engine.parquet_handler().read_parquet_files(&[meta], physical.clone(), None).map_err(failed)?;
        let transform = file.transform.clone();
        let mut first = 0;
        Ok(read.map(move |data| {
            check_cancelled()?;
            let mut batch = data.and_then(|data| data.try_into_record_batch()).map_err(failed)?;
            let rows = first..first + batch.num_rows();
            first = rows.end;
            if let Some(times) = &times {
                batch = times.correct(&batch, rows.start)?;
            }
            let data = Box::new(ArrowEngineData::new(batch));
            let logical = transform_to_logical(engine, data, physical, self.scan.logical_schema(), transform.clone());
            let batch = logical.and_then(|data| data.try_into_record_batch()).map_err(failed)?;
            let is_kept: BooleanArray = rows.map(|row| Some(kept.get(row) != Some(&false))).collect();
            Ok(filter_record_batch(&batch, &is_kept)?)
        }))
    }
}

/// The kernel reads INT96 as nanoseconds, which wrap after the year 2262, and knows no other calendar than today's.
struct Times {
    file: ParquetFile,
    /// The columns that have INT96 in them, by name.
    int96: Vec<(String, ArrayRef)>,
}

impl Times {
    fn read(file: ParquetFile) -> Result<Self> {
        let whole = |column: usize| -> Result<_> {
            let spans = file.spans(usize::MAX, usize::MAX);
            let batches = spans.iter().map(|span| file.read(span, &[column], None)).flatten_ok();
            let batches: Vec<_> = batches.map(Result::flatten).try_collect()?;
            let pieces = batches.iter().map(|batch| batch.column(0).as_ref()).collect_vec();
            let name = file.schema().field(column).name().clone();
            Ok((!pieces.is_empty()).then(|| concat(&pieces)).transpose()?.map(|values| (name, values)))
        };
        let columns = (0..file.schema().fields().len()).filter(|column| file.has_int96(*column));
        let int96 = columns.map(whole).flatten_ok().try_collect()?;
        Ok(Self { file, int96 })
    }

    /// The `batch` starts at the file's row `first`.
    fn correct(&self, batch: &RecordBatch, first: usize) -> Result<RecordBatch> {
        let calendar = self.file.legacy_calendar();
        if calendar.is_none() && self.int96.is_empty() || batch.num_columns() == 0 {
            return Ok(batch.clone());
        }
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, values)| {
            let own = self.int96.iter().find(|(name, _)| name == field.name());
            let own =
                own.map(|(_, all)| cast::lossless(&all.slice(first, values.len()), field.data_type(), chrono_tz::UTC));
            let own = own.transpose().map_err(|misfit| cut_off(&self.file.object().place.to_string(), misfit.value))?;
            let values = own.as_ref().unwrap_or(values);
            Ok(calendar.map_or_else(|| values.clone(), |calendar| calendar.rebase(values)))
        });
        Ok(RecordBatch::try_new(batch.schema(), columns.collect::<Result<_>>()?)?)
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
