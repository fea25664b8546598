//! Making versions and tombstones from rows: the extract's, or stored ones.
//!
//! Copying a Parquet extract's chunks makes a first load 1.9 times as fast for 13 columns, and about 3 times for 100.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringViewArray, TimestampMicrosecondArray, UInt32Array,
    new_null_array,
};
use arrow::compute::take_record_batch;
use itertools::Itertools;

use super::file_sink::{Sinks, stored_end};
use super::scd_ids::ids;
use crate::columnar::{Batches, Chunk, CopiedChunk, Encoder, ParquetFile};
use crate::engine::key::EncodedKeys;
use crate::engine::row_cache::{RowCache, read_rows};
use crate::engine::shuffle_record::Change;
use crate::engine::{CompiledRules, Job};
use crate::extract::Extract;
use crate::model::{Error, Micros, Result};
use crate::table::{NewFile, deleted_flag};
use crate::values::placeholder::{PLACEHOLDER, placeholders};
use crate::values::types;

/// While a part of this size is downloaded and decoded, an upload should not lie idle. Smaller ones are written whole,
/// which keeps a file's row groups closer in the extract's order.
const WRITE_AHEAD_BYTES: usize = 8 << 20;

/// `changes` are in row order.
pub fn from_extract(
    job: &Job,
    extract: &Extract,
    part: usize,
    row_cache: Option<&RowCache>,
    changes: &[(u32, Change)],
    sinks: &Sinks,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let opens_its_row = |(index, (row, change)): (usize, &(u32, Change))| {
        *row as usize == index && matches!(change, Change::Version { end: None, .. })
    };
    if changes.len() == extract.parts()[part].rows && changes.iter().enumerate().all(opens_its_row) {
        let mut changes = changes.iter().map(|(_, change)| *change);
        let next_changes =
            |rows: &RecordBatch, _: &EncodedKeys| Ok(Some(changes.by_ref().take(rows.num_rows()).collect()));
        return every_row(job, extract, part, sinks, next_changes).map(drop);
    }
    from_rows(job.compiled, changes, sinks, |rows| read_rows(extract, part, rows, row_cache))
}

/// `read` gives the rows at the offsets that it is passed. Stored rows come with their ids.
pub fn from_rows<'a>(
    compiled: &CompiledRules,
    mut changes: &[(u32, Change)],
    sinks: &Sinks,
    read: impl FnOnce(&[u32]) -> Result<Batches<'a>>,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let rows = changes.iter().map(|(row, _)| *row).dedup().collect_vec();
    let mut unread = rows.as_slice();
    let mut keys = EncodedKeys::default();
    for batch in read(&rows)? {
        let mut batch = batch?;
        let these = unread.split_off(..batch.num_rows()).unwrap_or_default();
        let count = changes.partition_point(|(row, _)| Some(row) <= these.last());
        let changes = changes.split_off(..count).unwrap_or_default();
        if changes.len() > these.len() {
            // A row that became a version and was deleted in the same job is also its tombstone.
            let copies = changes.iter().map(|(row, _)| these.partition_point(|known| known < row) as u32);
            batch = take_record_batch(&batch, &UInt32Array::from_iter_values(copies))?;
        }
        compiled.keys(&batch, &mut keys)?;
        sinks.push(&versions(compiled, &batch, &keys, &changes.iter().map(|(_, change)| *change).collect_vec())?)?;
    }
    Ok(())
}

/// Makes an open version of every row of a part. `changes` gives those of each batch, from its rows and their keys.
///
/// Stops, and gives false, once `changes` gives none.
pub fn every_row(
    job: &Job,
    extract: &Extract,
    part: usize,
    sinks: &Sinks,
    mut changes: impl FnMut(&RecordBatch, &EncodedKeys) -> Result<Option<Vec<Change>>>,
) -> Result<bool> {
    let is_large = sinks.open.is_worth_a_group(extract.parts()[part].rows);
    let mut row_group = is_large.then(|| PartRowGroup::new(job, extract, part, sinks)).transpose()?;
    let mut keys = EncodedKeys::default();
    for rows in extract.read(part, &extract.all_columns(), None)? {
        let rows = rows?;
        job.compiled.keys(&rows, &mut keys)?;
        let Some(changes) = changes(&rows, &keys)? else { return Ok(false) };
        let versions = versions(job.compiled, &rows, &keys, &changes)?;
        match &mut row_group {
            Some(row_group) => row_group.push(&versions, sinks)?,
            None => sinks.push(&versions)?,
        }
    }
    row_group.map_or(Ok(()), |row_group| row_group.finish(sinks)).map(|()| true)
}

/// The row group that a whole part becomes. It copies the part's stored chunks where it can. They are still decoded, since
/// a page that does not decompress must never reach a commit.
struct PartRowGroup<'a> {
    rows: usize,
    columns: Vec<Column<'a>>,
    fingerprints: Vec<u64>,
    /// The file that its first chunks were written ahead to.
    file: Option<NewFile>,
}

enum Column<'a> {
    Copied(Box<CopiedChunk>, &'a ParquetFile),
    Encoded(Box<Encoder>),
    Finished(Vec<Chunk>),
}

impl<'a> PartRowGroup<'a> {
    fn new(job: &Job, extract: &'a Extract, part: usize, sinks: &Sinks) -> Result<Self> {
        let layout = &job.compiled.layout;
        let positions = types::positions(extract.schema().fields());
        let choose = |column: usize| {
            let field = &layout.schema.fields()[column];
            let is_key = job.compiled.is_key(field.name());
            let may_copy = job.tuning.chunk_copy && !sinks.open.has_own_codec(column);
            let in_extract = positions.get(field.name().as_str()).copied().filter(|_| may_copy);
            if let Some((file, row_group, column)) = in_extract.and_then(|column| extract.verbatim(part, column))
                && let Some(chunk) = file.chunks(row_group, column).next()
                && let Some(copied) = CopiedChunk::new(chunk, field, is_key)?
            {
                return Ok(Column::Copied(Box::new(copied), file));
            }
            Ok(Column::Encoded(sinks.open.encoder(column).into()))
        };
        let columns = layout.all_columns().into_iter().map(choose).collect::<Result<_>>()?;
        let mut group = Self { rows: extract.parts()[part].rows, columns, fingerprints: Vec::new(), file: None };
        let mut writes_ahead =
            extract.parts()[part].stored_bytes() >= WRITE_AHEAD_BYTES && !sinks.output().folder().is_local();
        group.file = writes_ahead.then(|| sinks.open.take_file()).transpose()?;
        for column in layout.all_columns() {
            if let Column::Copied(copied, file) = &group.columns[column]
                && copied.has_unused_entries(file)?
            {
                group.columns[column] = Column::Encoded(sinks.open.encoder(column).into());
            }
            writes_ahead = writes_ahead && group.write_ahead(column, job, extract, part, sinks)?;
        }
        Ok(group)
    }

    /// Uploads the next column as it arrives. Gives false for one that is neither copied nor the key.
    fn write_ahead(&mut self, column: usize, job: &Job, extract: &Extract, part: usize, sinks: &Sinks) -> Result<bool> {
        let Some(NewFile { writer, .. }) = &mut self.file else { return Ok(false) };
        let name = job.compiled.layout.schema.field(column).name();
        match &self.columns[column] {
            Column::Copied(copied, file) => writer.write_ahead(&copied.unobserved(file)?)?,
            _ if job.compiled.is_key(name) => {
                let in_extract = extract.schema().index_of(name)?;
                let mut encoder = sinks.open.encoder(column);
                extract.read(part, &[in_extract], None)?.try_for_each(|rows| encoder.push(rows?.column(0)))?;
                let chunks = encoder.finish()?;
                chunks.iter().try_for_each(|chunk| writer.write_ahead(chunk))?;
                self.columns[column] = Column::Finished(chunks);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn push(&mut self, versions: &RecordBatch, sinks: &Sinks) -> Result<()> {
        sinks.open.add_fingerprints(versions, &mut self.fingerprints)?;
        self.columns.iter_mut().zip(versions.columns()).try_for_each(|(column, values)| match column {
            Column::Copied(copied, _) => copied.observe(values),
            Column::Encoded(encoder) => encoder.push(values),
            Column::Finished(_) => Ok(()),
        })
    }

    fn finish(self, sinks: &Sinks) -> Result<()> {
        let chunks = self.columns.into_iter().map(|column| match column {
            Column::Copied(copied, file) => Ok(vec![copied.finish(file)?]),
            Column::Encoded(encoder) => encoder.finish(),
            Column::Finished(chunks) => Ok(chunks),
        });
        let chunks = chunks.flatten_ok().collect::<Result<_>>()?;
        let file = self.file.map_or_else(|| sinks.open.take_file(), Ok)?;
        sinks.open.append(file, self.rows, chunks, self.fingerprints)
    }
}

/// Puts the meta columns around rows, one for each change.
fn versions(
    compiled: &CompiledRules,
    rows: &RecordBatch,
    keys: &EncodedKeys,
    changes: &[Change],
) -> Result<RecordBatch> {
    let layout = &compiled.layout;
    // An imported version's id need not be the one that we would make.
    let stored_ids = rows.column_by_name(layout.schema.field(layout.scd_id).name()).map(|ids| ids.as_string_view());
    if stored_ids.is_none() {
        check_placeholders(rows)?;
    }
    let ended = changes.iter().enumerate().filter_map(|(index, change)| match change {
        Change::Tombstone { follows, .. } => Some((keys.get(index), *follows)),
        _ => None,
    });
    let made_ids = ids(ended)?;
    let mut made_ids = made_ids.bytes_iter();

    let mut hashed = Vec::new();
    let mut updates = Vec::new();
    let mut starts = Vec::new();
    let mut ends = Vec::new();
    for (index, change) in changes.iter().enumerate() {
        let (stem, updated_at, start, end) = match *change {
            Change::Version { updated_at, start, end } => (keys.get(index), updated_at, start, end),
            Change::Tombstone { start, end, .. } => {
                let made = made_ids.next().unwrap_or_default();
                (stored_ids.map_or(made, |stored| stored.value(index).as_bytes()), start, start, end)
            }
            Change::Close { .. } => return Err(Error::internal("a close was taken for a new version")),
        };
        hashed.push((stem, start));
        updates.push(updated_at);
        starts.push(start);
        ends.push(stored_end(layout, start, end)?);
    }

    let positions = types::positions(rows.schema_ref().fields());
    let data = |name: &str, kind| match positions.get(name) {
        Some(position) => rows.column(*position).clone(),
        None => new_null_array(kind, changes.len()),
    };
    let mut columns = layout.schema.fields().iter().map(|field| data(field.name(), field.data_type())).collect_vec();
    columns[layout.scd_id] = Arc::new(ids(hashed.into_iter())?);
    columns[layout.updated_at] = instants(updates);
    columns[layout.valid_from] = instants(starts);
    columns[layout.valid_to] = instants(ends);
    if let Some(column) = layout.is_deleted {
        let flags = changes.iter().map(|change| deleted_flag(matches!(change, Change::Tombstone { .. })));
        columns[column] = Arc::new(StringViewArray::from_iter_values(flags));
    }
    layout.with_current_flags(&RecordBatch::try_new_with_options(
        layout.schema.clone(),
        columns,
        &RecordBatchOptions::new(),
    )?)
}

/// Those of a change log have been filled in by now.
fn check_placeholders(rows: &RecordBatch) -> Result<()> {
    let Some(column) = rows.columns().iter().position(|values| !placeholders(values).is_empty()) else { return Ok(()) };
    let name = rows.schema_ref().field(column).name();
    Err(Error::refused(format!(
        "column `{name}` holds `{PLACEHOLDER}`, which stands for a value that Debezium left out"
    ))
    .hint(
        "nothing was written; read Debezium's events with `extract: changes`, which keeps the stored value, or set \
         `REPLICA IDENTITY FULL` on the source table and export it again",
    ))
}

pub fn instants<T>(times: Vec<T>) -> ArrayRef
where
    TimestampMicrosecondArray: From<Vec<T>>,
    T: Into<Option<Micros>>,
{
    Arc::new(TimestampMicrosecondArray::from(times).with_timezone("UTC"))
}
