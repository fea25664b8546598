//! Gathering versions from all tasks into row groups and files. Open and closed versions never share a new file.

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not};
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;
use parking_lot::Mutex;
use parquet::basic::{Compression, ZstdLevel};

use crate::columnar::{Batches, Chunk, Encoder, Fingerprints, RowGroup, Span, compact};
use crate::engine::CompiledRules;
use crate::model::{Error, Micros, Result, time};
use crate::parallel::{in_parallel, join};
use crate::storage::Budget;
use crate::table::{DataFile, FileEntry, Layout, NewFile, UncommittedFiles};

pub const FILE_BYTES: usize = 256 << 20;
const GROUP_ROWS: usize = 1 << 17;
const GROUP_BYTES: usize = 64 << 20;

/// Writes whole versions, `file_rows` to a file, that each task reads in the table's columns.
pub fn write_versions<'a, T: Send>(
    compiled: &CompiledRules,
    output: &UncommittedFiles,
    file_rows: usize,
    budget: &Budget,
    tasks: Vec<T>,
    read: impl Fn(T) -> Result<Batches<'a>> + Sync,
) -> Result<Vec<FileEntry>> {
    let sinks = Sinks::new(compiled, output, file_rows, budget);
    in_parallel(tasks, |task| read(task)?.try_for_each(|batch| sinks.push(&batch?)))?;
    let files = sinks.finish()?;
    // The executors of a cluster may be the next to read them.
    output.wait_for_uploads().map(|()| files)
}

pub struct Sinks<'a> {
    pub open: Sink<'a>,
    pub history: Sink<'a>,
}

impl<'a> Sinks<'a> {
    pub fn new(compiled: &'a CompiledRules, output: &'a UncommittedFiles, file_rows: usize, budget: &Budget) -> Self {
        let sink = |is_open| Sink {
            compiled,
            output,
            budget: budget.clone(),
            is_open,
            file_rows,
            group_bytes: GROUP_BYTES.min(budget.per_task() / 6),
            waiting: Mutex::default(),
            idle: Mutex::default(),
            finished: Mutex::default(),
        };
        Self { open: sink(true), history: sink(false) }
    }

    pub fn output(&self) -> &UncommittedFiles {
        self.open.output
    }

    /// Takes versions in the table's columns.
    pub fn push(&self, batch: &RecordBatch) -> Result<()> {
        let layout = &self.open.compiled.layout;
        let batch = &layout.with_current_flags(batch)?;
        let ends = batch.column(layout.valid_to).as_primitive::<TimestampMicrosecondType>();
        let is_open: BooleanArray = ends.iter().map(|end| Some(layout.end(end).is_none())).collect();
        self.open.push(filter_record_batch(batch, &is_open)?)?;
        self.history.push(filter_record_batch(batch, &not(&is_open)?)?)
    }

    /// Ends the files that are under way. No task may be adding to them.
    pub fn flush(&self) -> Result<()> {
        let (open, history) = join(|| self.open.flush(), || self.history.flush());
        open.and(history)
    }

    pub fn finish(self) -> Result<Vec<FileEntry>> {
        self.flush()?;
        Ok([self.open, self.history].into_iter().flat_map(|sink| sink.finished.into_inner()).collect())
    }
}

/// The stored `dbt_valid_to` of a version. A real time must never be taken for the mark of an open one.
#[inline]
pub fn stored_end(layout: &Layout, start: Micros, end: Option<Micros>) -> Result<Option<Micros>> {
    match layout.valid_to_current {
        Some(current) if end.unwrap_or(start) >= current => Err(past_current(end.unwrap_or(start), current)),
        current => Ok(end.or(current)),
    }
}

#[cold]
pub fn past_current(found: Micros, current: Micros) -> Error {
    Error::refused(format!(
        "the time {} is at or past `dbt_valid_to_current` ({})",
        time::text(found),
        time::text(current)
    ))
    .hint("nothing was written; set a later `dbt_valid_to_current`")
}

pub struct Sink<'a> {
    compiled: &'a CompiledRules,
    output: &'a UncommittedFiles,
    budget: Budget,
    /// Whether it takes the open versions, or the closed ones.
    is_open: bool,
    file_rows: usize,
    group_bytes: usize,
    waiting: Mutex<Waiting>,
    /// Unfinished files that no task is writing to.
    idle: Mutex<Vec<NewFile>>,
    finished: Mutex<Vec<FileEntry>>,
}

#[derive(Default)]
struct Waiting {
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

impl Sink<'_> {
    /// Whether a column is better encoded anew than copied from an extract.
    pub fn has_own_codec(&self, column: usize) -> bool {
        self.codec(column) != Compression::SNAPPY
    }

    pub fn encoder(&self, column: usize) -> Encoder {
        Encoder::new(&self.compiled.layout.schema.fields()[column], self.codec(column))
    }

    fn codec(&self, column: usize) -> Compression {
        let layout = &self.compiled.layout;
        let zstd = Compression::ZSTD(ZstdLevel::default());
        let is_remote = !self.output.folder().is_local();
        let is_start = column == layout.updated_at || column == layout.valid_from;
        match column {
            // Snappy gains nothing on hex digits, and zstd's entropy coder halves them.
            _ if column == layout.scd_id => zstd,
            // Every run reads the keys and the starts. From an object store, it waits for the link and not for the codec.
            _ if is_remote && (is_start || self.compiled.is_key(layout.schema.field(column).name())) => zstd,
            _ if is_start => Compression::UNCOMPRESSED,
            _ => Compression::SNAPPY,
        }
    }

    /// Starts a file that will take the body of the stored one as it is.
    pub fn create_like(
        output: &UncommittedFiles,
        file: &DataFile,
        layout: &Layout,
        budget: &Budget,
    ) -> Result<NewFile> {
        let tail: Option<Vec<_>> = layout.tail().into_iter().map(|column| file.position(column)).collect();
        let fit = tail.zip(file.stored_schema());
        let (tail, schema) = fit.ok_or_else(|| Error::internal("a file that cannot be spliced was chosen for it"))?;
        output.create(schema, &tail, budget)
    }

    /// The chunks of a span's tail. `change` gives each batch of its `dbt_valid_to` anew.
    pub fn tail(
        &self,
        file: &DataFile,
        span: &Span,
        mut change: impl FnMut(&ArrayRef) -> Result<ArrayRef>,
    ) -> Result<Vec<Chunk>> {
        let layout = &self.compiled.layout;
        let mut ends_encoder = self.encoder(layout.valid_to);
        let mut flags_encoder = layout.is_current.map(|column| self.encoder(column));
        let columns: Vec<_> =
            std::iter::once(layout.valid_to).chain(layout.is_current.and(layout.is_deleted)).collect();
        for batch in file.read(span, &columns, None)? {
            let batch = batch?;
            let ends = change(batch.column(0))?;
            ends_encoder.push(&ends)?;
            if let Some(encoder) = &mut flags_encoder {
                encoder.push(&layout.current_flags(&ends, batch.columns().get(1)))?;
            }
        }
        std::iter::once(ends_encoder).chain(flags_encoder).map(Encoder::finish).flatten_ok().collect()
    }

    /// Whether this many rows are worth a row group of their own.
    pub fn is_worth_a_group(&self, rows: usize) -> bool {
        rows >= GROUP_ROWS.min(self.file_rows) / 4
    }

    fn push(&self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let batch = compact(&batch)?;
        let full = {
            let mut waiting = self.waiting.lock();
            waiting.rows += batch.num_rows();
            waiting.bytes += batch.get_array_memory_size();
            waiting.batches.push(batch);
            (waiting.rows >= GROUP_ROWS.min(self.file_rows) || waiting.bytes >= self.group_bytes)
                .then(|| std::mem::take(&mut *waiting))
        };
        // On this thread alone: the task has been admitted, and so must not wait for others.
        full.map_or(Ok(()), |full| self.encode(&full, false))
    }

    fn encode(&self, group: &Waiting, on_all_cores: bool) -> Result<()> {
        let layout = &self.compiled.layout;
        let encode = |column: usize| {
            let mut encoder = self.encoder(column);
            group.batches.iter().try_for_each(|batch| encoder.push(batch.column(column)))?;
            encoder.finish()
        };
        let mut fingerprints = Vec::new();
        let mut hash = || group.batches.iter().try_for_each(|batch| self.add_fingerprints(batch, &mut fingerprints));
        let (chunks, hashed) = match on_all_cores {
            true => join(|| in_parallel(layout.all_columns(), encode), hash),
            false => (layout.all_columns().into_iter().map(encode).collect(), hash()),
        };
        hashed?;
        let chunks = chunks?.into_iter().flatten().collect();
        self.append(self.take_file()?, group.rows, chunks, fingerprints)
    }

    pub fn defined(&self, values: Vec<u64>) -> Option<Fingerprints> {
        self.has_fingerprints().then(|| Fingerprints { definition: self.compiled.fingerprint_definition(None), values })
    }

    pub fn has_fingerprints(&self) -> bool {
        self.is_open && self.compiled.stores_fingerprints
    }

    /// An unfinished file or a new one, which [`Self::append`] takes back.
    pub fn take_file(&self) -> Result<NewFile> {
        if let Some(file) = self.idle.lock().pop() {
            return Ok(file);
        }
        let layout = &self.compiled.layout;
        // A closed version never changes.
        let tail_columns = if self.is_open { layout.tail() } else { Vec::new() };
        self.output.create(layout.schema.as_ref().clone(), &tail_columns, &self.budget)
    }

    pub fn add_fingerprints(&self, batch: &RecordBatch, out: &mut Vec<u64>) -> Result<()> {
        if self.has_fingerprints() { self.compiled.fingerprints(batch, out) } else { Ok(()) }
    }

    pub fn append(&self, mut file: NewFile, rows: usize, chunks: Vec<Chunk>, values: Vec<u64>) -> Result<()> {
        file.writer.append(RowGroup { rows, chunks, fingerprints: self.defined(values) })?;
        if file.writer.rows() < self.file_rows && file.writer.bytes() < FILE_BYTES {
            self.idle.lock().push(file);
        } else {
            let entry = self.output.finish(file)?;
            self.finished.lock().push(entry);
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        let rest = std::mem::take(&mut *self.waiting.lock());
        if rest.rows > 0 {
            self.encode(&rest, true)?;
        }
        let unfinished = std::mem::take(&mut *self.idle.lock());
        let entries = unfinished.into_iter().map(|file| self.output.finish(file)).collect::<Result<Vec<_>>>()?;
        self.finished.lock().extend(entries);
        Ok(())
    }
}
