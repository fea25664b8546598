//! Closing versions in a stored file by decoding them: masking them, or taking the file apart.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use itertools::Itertools;

use super::compaction::Stored;
use super::file_sink::{Sinks, stored_end};
use super::new_versions::{self, instants};
use crate::columnar::Span;
use crate::engine::Job;
use crate::engine::row_changes::Changes;
use crate::engine::shuffle_record::Change;
use crate::model::{Micros, Result};
use crate::table::{DataFile, FileEntry, deleted_flag, write_deletion_vector};

/// Opens the span's tombstones, and gives the rows that it closes with their end times, in row order.
pub fn closes(job: &Job, stored: &Stored, span: usize, changes: &Changes, sinks: &Sinks) -> Result<Vec<(u32, Micros)>> {
    let Some(first_part) = stored.first_part else { return Ok(Vec::new()) };
    let (closes, tombstones): (Vec<_>, Vec<_>) =
        changes.of(first_part + span)?.into_iter().partition_map(|change| match change {
            (row, Change::Close { end }) => itertools::Either::Left((row, end)),
            tombstone => itertools::Either::Right(tombstone),
        });
    let file = &stored.file;
    let layout = &job.compiled.layout;
    let columns = [layout.data.as_slice(), &[layout.scd_id]].concat();
    new_versions::from_rows(job.compiled, &tombstones, sinks, |rows| {
        file.read(&file.spans[span], &columns, Some(rows))
    })?;
    Ok(closes)
}

/// The new `dbt_valid_to` of stored `rows`, using up the `closes` among them.
fn new_ends(
    job: &Job,
    starts: &TimestampMicrosecondArray,
    ends: &TimestampMicrosecondArray,
    rows: impl Iterator<Item = u32>,
    closes: &mut &[(u32, Micros)],
) -> Result<ArrayRef> {
    let mut new = Vec::with_capacity(ends.len());
    for (index, (end, row)) in ends.iter().zip(rows).enumerate() {
        let close = closes.first().filter(|(closed, _)| *closed == row).and_then(|_| closes.split_off_first());
        let end = close.map(|(_, end)| *end).or(job.stored_layout.end(end));
        new.push(stored_end(&job.compiled.layout, starts.value(index), end)?);
    }
    Ok(instants(new))
}

/// Masks the closed versions with a deletion vector, and writes them again with their end times.
pub fn write_deletion_vector_for(
    job: &Job,
    stored: &Stored,
    changes: &Changes,
    sinks: &Sinks,
) -> Result<Option<FileEntry>> {
    let file = &stored.file;
    let mut removed_rows = file.removed_rows.clone();
    for (index, span) in file.spans.iter().enumerate() {
        let closes = closes(job, stored, index, changes, sinks)?;
        let rows = closes.iter().map(|(row, _)| *row).collect_vec();
        removed_rows.extend(rows.iter().map(|row| span.first_row + u64::from(*row)));
        copy(job, file, span, &rows, &closes, sinks)?;
    }
    if removed_rows.len() == file.rows() {
        return Ok(None);
    }
    write_deletion_vector(&file.entry, &removed_rows, file.rows(), sinks.output()).map(Some)
}

/// Sends all the versions of one span to new files.
pub fn rewrite(job: &Job, stored: &Stored, index: usize, changes: &Changes, sinks: &Sinks) -> Result<()> {
    let file = &stored.file;
    let span = &stored.file.spans[index];
    let rows = file.remaining_rows(span).unwrap_or_else(|| (0..span.rows.len() as u32).collect());
    copy(job, file, span, &rows, &closes(job, stored, index, changes, sinks)?, sinks)
}

fn copy(
    job: &Job,
    file: &DataFile,
    span: &Span,
    rows: &[u32],
    mut closes: &[(u32, Micros)],
    sinks: &Sinks,
) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let layout = &job.compiled.layout;
    let mut offsets = rows.iter().copied();
    for batch in file.read(span, &layout.all_columns(), Some(rows))? {
        let mut columns = batch?.columns().to_vec();
        let starts = columns[layout.valid_from].as_primitive();
        let ends = columns[layout.valid_to].as_primitive();
        columns[layout.valid_to] = new_ends(job, starts, ends, &mut offsets, &mut closes)?;
        if let Some(column) = layout.is_deleted.filter(|column| columns[*column].null_count() > 0) {
            let flags = columns[column].as_string_view().iter().map(|flag| flag.unwrap_or(deleted_flag(false)));
            columns[column] = Arc::new(StringViewArray::from_iter_values(flags));
        }
        sinks.push(&RecordBatch::try_new(layout.schema.clone(), columns)?)?;
    }
    Ok(())
}
