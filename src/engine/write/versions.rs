//! Making versions and tombstones from rows: the extract's, or stored ones.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringViewArray, TimestampMicrosecondArray, UInt32Array,
    new_null_array,
};
use arrow::compute::take_record_batch;
use itertools::Itertools;

use super::ids::ids;
use super::sink::{Sinks, encoder, stored_end};
use crate::columnar::{Adopted, Batches, Encoder, ParquetFile};
use crate::engine::Plan;
use crate::engine::key::Keys;
use crate::engine::record::Change;
use crate::engine::suspects::{Suspects, read_rows};
use crate::extract::Extract;
use crate::model::{Error, Micros, Result};

/// `changes` are in row order.
pub fn from_extract(
    plan: &Plan,
    extract: &Extract,
    part: usize,
    suspects: Option<&Suspects>,
    changes: &[(u32, Change)],
    sinks: &Sinks,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let opens_its_row = |(index, change): (usize, &(u32, Change))| matches!(change, (row, Change::Version { end: None, .. }) if *row as usize == index);
    if changes.len() == extract.parts()[part].rows && changes.iter().enumerate().all(opens_its_row) {
        let mut changes = changes.iter().map(|(_, change)| *change);
        return every_row(plan, extract, part, sinks, |rows, _| Ok(changes.by_ref().take(rows.num_rows()).collect()));
    }
    from_rows(plan, changes, sinks, |rows| read_rows(extract, part, rows, suspects))
}

/// `read` gives the rows at the offsets that it is passed. Stored rows come with their ids.
pub fn from_rows<'a>(
    plan: &Plan,
    mut changes: &[(u32, Change)],
    sinks: &Sinks,
    read: impl FnOnce(&[u32]) -> Result<Batches<'a>>,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let rows = changes.iter().map(|(row, _)| *row).dedup().collect_vec();
    let mut unread = rows.as_slice();
    let mut keys = Keys::default();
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
        plan.keys(&batch, &mut keys)?;
        sinks.push(&versions(plan, &batch, &keys, &changes.iter().map(|(_, change)| *change).collect_vec())?)?;
    }
    Ok(())
}

/// Makes an open version of every row of a part. `changes` gives those of each batch, from its rows and their keys.
pub fn every_row(
    plan: &Plan,
    extract: &Extract,
    part: usize,
    sinks: &Sinks,
    mut changes: impl FnMut(&RecordBatch, &Keys) -> Result<Vec<Change>>,
) -> Result<()> {
    let mut keys = Keys::default();
    let mut batches = extract.read(part, &(0..extract.schema().fields().len()).collect_vec(), None)?.map(|rows| {
        let rows = rows?;
        plan.keys(&rows, &mut keys)?;
        versions(plan, &rows, &keys, &changes(&rows, &keys)?)
    });
    match sinks.open.is_worth_a_group(extract.parts()[part].rows) {
        true => own_group(plan, extract, part, batches, sinks),
        false => batches.try_for_each(|batch| sinks.push(&batch?)),
    }
}

/// Makes a row group of a part's `versions`, copying its stored chunks where it can. They have still been decoded, since
/// a page that does not decompress must never reach a commit.
fn own_group(
    plan: &Plan,
    extract: &Extract,
    part: usize,
    versions: impl Iterator<Item = Result<RecordBatch>>,
    sinks: &Sinks,
) -> Result<()> {
    enum Column<'a> {
        Copied(Box<Adopted>, &'a ParquetFile),
        Encoded(Box<Encoder>),
    }
    let layout = &plan.layout;
    let rows = extract.parts()[part].rows;
    let choose = |column: usize| {
        let field = &layout.schema.fields()[column];
        let stored = extract.schema().index_of(field.name()).ok().and_then(|column| extract.verbatim(part, column));
        if let Some((file, row_group, column)) = stored
            && let Some(chunk) = file.chunks(row_group, column).next()
            && let Some(adopted) = Adopted::new(chunk, field, plan.key.iter().any(|part| part.name == *field.name()))?
        {
            return Ok(Column::Copied(Box::new(adopted), file));
        }
        Ok(Column::Encoded(encoder(layout, column).into()))
    };
    let mut columns: Vec<_> = layout.all_columns().into_iter().map(choose).collect::<Result<_>>()?;
    let mut fingerprints = Vec::new();
    for batch in versions {
        let batch = batch?;
        sinks.open.add_fingerprints(&batch, &mut fingerprints)?;
        for (column, values) in columns.iter_mut().zip(batch.columns()) {
            match column {
                Column::Copied(adopted, _) => adopted.observe(values)?,
                Column::Encoded(encoder) => encoder.push(values)?,
            }
        }
    }
    let chunks = columns.into_iter().map(|column| match column {
        Column::Copied(adopted, file) => Ok(vec![adopted.finish(file)?]),
        Column::Encoded(encoder) => encoder.finish(),
    });
    sinks.open.append(rows, chunks.flatten_ok().collect::<Result<_>>()?, fingerprints)
}

/// Puts the meta columns around rows, one for each change.
fn versions(plan: &Plan, rows: &RecordBatch, keys: &Keys, changes: &[Change]) -> Result<RecordBatch> {
    let layout = &plan.layout;
    // An imported version's id need not be the one that we would make.
    let stored_ids = rows.column_by_name(layout.schema.field(layout.scd_id).name()).map(|ids| ids.as_string_view());
    let buried = changes.iter().enumerate().filter_map(|(index, change)| match change {
        Change::Tombstone { follows, .. } => Some((keys.get(index), *follows)),
        _ => None,
    });
    let made_ids = ids(buried)?;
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

    let data =
        |name: &str, kind| rows.column_by_name(name).cloned().unwrap_or_else(|| new_null_array(kind, changes.len()));
    let mut columns = layout.schema.fields().iter().map(|field| data(field.name(), field.data_type())).collect_vec();
    columns[layout.scd_id] = Arc::new(ids(hashed.into_iter())?);
    columns[layout.updated_at] = instants(updates);
    columns[layout.valid_from] = instants(starts);
    columns[layout.valid_to] = instants(ends);
    if let Some(column) = layout.is_deleted {
        let flags =
            changes.iter().map(|change| if matches!(change, Change::Tombstone { .. }) { "True" } else { "False" });
        columns[column] = Arc::new(StringViewArray::from_iter_values(flags));
    }
    Ok(RecordBatch::try_new_with_options(layout.schema.clone(), columns, &RecordBatchOptions::new())?)
}

pub fn instants<T>(times: Vec<T>) -> ArrayRef
where
    TimestampMicrosecondArray: From<Vec<T>>,
    T: Into<Option<Micros>>,
{
    Arc::new(TimestampMicrosecondArray::from(times).with_timezone("UTC"))
}
