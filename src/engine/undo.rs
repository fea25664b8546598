//! Finding the edits that came after some point of a history: the versions that they opened, and those that they closed.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;

use super::CompiledRules;
use super::compiled_rules::inputs;
use super::edit_notes::{Bound, EditNotes};
use super::job_size::spans;
use super::key::EncodedKeys;
use crate::columnar::Span;
use crate::model::{Micros, Result};
use crate::parallel::in_parallel;
use crate::storage::Scratch;
use crate::table::{DataFile, FileEntry, is_tombstone, open_each};

/// The point that a history is taken back to.
pub struct RestorePoint {
    /// Edits of a later time are undone, and the others stay.
    pub time: Micros,
    /// The edits for which it is the other way round, with the rules whose key they are noted by.
    pub exceptions: Vec<(CompiledRules, EditNotes)>,
    /// In a change log with early starts: a version was opened at its `updated_at`, unless that is past this time.
    pub opened_at_updates_to: Option<Micros>,
}

/// What is undone in a table's files.
#[derive(Default)]
pub struct Undo {
    /// Only those that change, each with its spans' rows.
    pub(super) files: Vec<(DataFile, Vec<UndoneRows>)>,
    /// How many of the withdrawn versions are no tombstones.
    pub opened: u64,
    /// How many versions that are no tombstones the undone edits had closed.
    pub closed: u64,
    /// In a change log, the earliest event up to the restore point whose edit may have been pushed past it.
    pub pushed_event: Option<Micros>,
}

/// Ascending offsets in one span.
#[derive(Default)]
pub(super) struct UndoneRows {
    pub withdrawn: Vec<u32>,
    pub reopened: Vec<u32>,
}

/// What decides a stored version's fate. Its times are exact where a note has them.
struct Version {
    row: u32,
    is_tombstone: bool,
    is_start_undone: bool,
    is_end_undone: bool,
    start: Micros,
    end: Option<Micros>,
}

impl Undo {
    pub fn find(
        compiled: &CompiledRules,
        files: &[FileEntry],
        point: &RestorePoint,
        scratch: &Scratch,
    ) -> Result<Self> {
        let layout = &compiled.layout;
        let noted = point.exceptions.iter().filter_map(|(_, notes)| notes.earliest());
        // A time that was cut to the millisecond may lie before its note's.
        let untouched_to = noted.map(|time| time.saturating_sub(1000)).fold(point.time, Micros::min);
        let is_older = |file: &FileEntry| {
            let statistics = file.statistics().filter(|_| point.opened_at_updates_to.is_none())?;
            let starts = statistics.time_bounds(layout.schema.field(layout.valid_from).name())?;
            let has_no_ends = file.null_ends(layout)? == statistics.num_records;
            Some(starts.1 <= untouched_to && (has_no_ends || file.latest_end(layout)? <= untouched_to))
        };
        let files =
            open_each(files.iter().filter(|file| is_older(file) != Some(true)), |file| compiled.open(file, scratch))?;
        let columns =
            [layout.valid_from, layout.valid_to, layout.updated_at, layout.is_deleted.unwrap_or(layout.valid_to)];
        spans(&files).for_each(|(file, span)| file.prefetch(span, &columns, false));
        let found = in_parallel(spans(&files), |(file, span)| Self::of_span(compiled, file, span, &columns, point))?;

        let mut undo = Self::default();
        let mut found = found.into_iter();
        for file in files {
            let (rows, totals): (Vec<_>, Vec<_>) = found.by_ref().take(file.spans.len()).unzip();
            for totals in totals {
                undo.opened += totals.opened;
                undo.closed += totals.closed;
                undo.pushed_event = undo.pushed_event.into_iter().chain(totals.pushed_event).min();
            }
            if rows.iter().any(|rows| rows.withdrawn.len() + rows.reopened.len() > 0) {
                undo.files.push((file, rows));
            }
        }
        Ok(undo)
    }

    /// The span's undone rows, and its share of the totals.
    fn of_span(
        compiled: &CompiledRules,
        file: &DataFile,
        span: &Span,
        columns: &[usize; 4],
        point: &RestorePoint,
    ) -> Result<(UndoneRows, Self)> {
        let layout = &compiled.layout;
        let may_be_noted = |time: Micros| point.exceptions.iter().any(|(_, notes)| notes.has_time(time));
        let remaining = file.remaining_rows(span);
        let mut totals = Self::default();
        let mut versions = Vec::new();
        let mut first = 0;
        for batch in file.read(span, columns, remaining.as_deref())? {
            let batch = batch?;
            let [starts, ends, updates] =
                [0, 1, 2].map(|at| batch.column(at).as_primitive::<TimestampMicrosecondType>());
            let flags = layout.is_deleted.map(|_| batch.column(3).as_string_view());
            for (index, (start, end)) in starts.values().iter().copied().zip(ends).enumerate() {
                let end = layout.end(end);
                let own_time = updates.is_valid(index).then(|| updates.value(index));
                let start = own_time
                    .filter(|time| Some(*time) <= point.opened_at_updates_to)
                    .map_or(start, |time| time.max(start));
                let is_start_undone = start > point.time;
                let is_end_undone = end.is_some_and(|end| end > point.time);
                if !is_start_undone && !is_end_undone && !may_be_noted(start) && !end.is_some_and(may_be_noted) {
                    continue;
                }
                // An event takes effect a microsecond after the version before it, if its own time is no later.
                let is_pushed_end = start == point.time && end == Some(start + 1);
                let pushed = own_time.filter(|time| *time <= point.time && (is_start_undone || is_pushed_end));
                totals.pushed_event = totals.pushed_event.into_iter().chain(pushed).min();
                let row = remaining.as_ref().map_or((first + index) as u32, |rows| rows[first + index]);
                let is_tombstone = is_tombstone(flags, index);
                versions.push(Version { row, is_tombstone, is_start_undone, is_end_undone, start, end });
            }
            first += batch.num_rows();
        }
        for (rules, notes) in &point.exceptions {
            apply_exceptions(rules, notes, point.time, file, span, &mut versions)?;
        }

        let mut rows = UndoneRows::default();
        for version in versions {
            if version.is_start_undone {
                rows.withdrawn.push(version.row);
            } else if version.is_end_undone {
                rows.reopened.push(version.row);
            }
            totals.opened += u64::from(version.is_start_undone && !version.is_tombstone);
            totals.closed += u64::from(version.is_end_undone && !version.is_tombstone);
        }
        Ok((rows, totals))
    }
}

/// Reads the keys of only those `versions` that have a time of some note.
fn apply_exceptions(
    rules: &CompiledRules,
    notes: &EditNotes,
    restore_time: Micros,
    file: &DataFile,
    span: &Span,
    versions: &mut [Version],
) -> Result<()> {
    let has_noted_time =
        |version: &&mut Version| notes.has_time(version.start) || version.end.is_some_and(|end| notes.has_time(end));
    let mut candidates = versions.iter_mut().filter(has_noted_time).collect_vec();
    if candidates.is_empty() {
        return Ok(());
    }
    let rows = candidates.iter().map(|version| version.row).collect_vec();
    let mut candidates = candidates.iter_mut();
    let mut keys = EncodedKeys::default();
    for batch in file.read(span, &inputs(&rules.key, &rules.layout.schema), Some(&rows))? {
        let batch: RecordBatch = batch?;
        rules.keys(&batch, &mut keys)?;
        for (index, version) in candidates.by_ref().take(batch.num_rows()).enumerate() {
            let digest = rules.key_digest(keys.get(index));
            if let Some(time) = notes.find(digest, Bound::Start, version.start) {
                version.is_start_undone = time <= restore_time;
            }
            if let Some(time) = version.end.and_then(|end| notes.find(digest, Bound::End, end)) {
                version.is_end_undone = time <= restore_time;
            }
        }
    }
    Ok(())
}
