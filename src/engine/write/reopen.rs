//! Writing what an [`Undo`] leaves of a table's files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;

use super::file_sink::{Sink, Sinks};
use crate::columnar::Span;
use crate::engine::CompiledRules;
use crate::engine::undo::{Undo, UndoneRows};
use crate::model::Result;
use crate::parallel::in_parallel;
use crate::storage::Scratch;
use crate::table::{DataFile, FileEntry, Layout, UncommittedFiles, open_each};

enum Task<'a> {
    /// A file in which versions are only reopened.
    Splice(&'a DataFile, &'a [UndoneRows]),
    Rewrite(&'a DataFile, &'a Span, Option<&'a UndoneRows>),
}

impl Undo {
    /// Gives all of the table's `files` afterwards, in the columns of `compiled`. If `has_other_columns`, those are not the
    /// ones that the files were read in.
    pub fn write(
        &self,
        compiled: &CompiledRules,
        has_other_columns: bool,
        files: &[FileEntry],
        file_rows: usize,
        output: &UncommittedFiles,
        scratch: &Scratch,
    ) -> Result<Vec<FileEntry>> {
        let undone: HashMap<_, _> =
            self.files.iter().map(|(file, rows)| (&file.entry.add.path, rows.as_slice())).collect();
        let changing = match has_other_columns {
            false => self.files.iter().map(|(file, _)| file.clone()).collect(),
            true => open_each(files, |file| compiled.open(file, scratch))?,
        };
        let mut kept: HashMap<_, _> = files.iter().map(|file| (&file.add.path, file)).collect();
        let mut tasks = Vec::new();
        for file in &changing {
            let rows = undone.get(&file.entry.add.path).copied();
            match rows {
                None if file.stored_schema().is_some() => continue,
                Some(rows) if file.can_be_copied() && rows.iter().all(|rows| rows.withdrawn.is_empty()) => {
                    tasks.push(Task::Splice(file, rows));
                }
                _ => {
                    for (index, span) in file.spans.iter().enumerate() {
                        let rows = rows.map(|rows| &rows[index]);
                        if rows.is_none_or(|rows| rows.withdrawn.len() < span.rows.len()) {
                            file.prefetch(span, &compiled.layout.all_columns(), false);
                            tasks.push(Task::Rewrite(file, span, rows));
                        }
                    }
                }
            }
            kept.remove(&file.entry.add.path);
        }

        let sinks = Sinks::new(compiled, output, file_rows, scratch.budget());
        let spliced = in_parallel(tasks, |task| match task {
            Task::Splice(file, rows) => splice(&compiled.layout, file, rows, &sinks, scratch).map(Some),
            Task::Rewrite(file, span, rows) => rewrite(&compiled.layout, file, span, rows, &sinks).map(|()| None),
        })?;
        let kept = files.iter().filter(|file| kept.contains_key(&file.add.path)).cloned();
        let files = kept.chain(spliced.into_iter().flatten()).chain(sinks.finish()?).collect();
        // The executors of a cluster may be the next to read them.
        output.wait_for_uploads().map(|()| files)
    }
}

fn splice(
    layout: &Layout,
    file: &DataFile,
    rows: &[UndoneRows],
    sinks: &Sinks,
    scratch: &Scratch,
) -> Result<FileEntry> {
    let mut new = Sink::create_like(sinks.output(), file, layout, scratch.budget())?;
    file.append_to(&mut new.writer)?;
    for (span, rows) in file.spans.iter().zip(rows).filter(|(_, rows)| !rows.reopened.is_empty()) {
        let mut offsets = 0..;
        let mut reopened = rows.reopened.as_slice();
        let tail = sinks.open.tail(file, span, |ends| Ok(without_ends(layout, ends, &mut offsets, &mut reopened)))?;
        new.writer.set_tail(span.row_group, tail);
    }
    sinks.output().finish(new)
}

fn rewrite(layout: &Layout, file: &DataFile, span: &Span, undone: Option<&UndoneRows>, sinks: &Sinks) -> Result<()> {
    let mut rows = file.remaining_rows(span).unwrap_or_else(|| (0..span.rows.len() as u32).collect_vec());
    rows.retain(|row| undone.is_none_or(|undone| undone.withdrawn.binary_search(row).is_err()));
    if rows.is_empty() {
        return Ok(());
    }
    let mut offsets = rows.iter().copied();
    let mut reopened = undone.map_or(&[][..], |undone| &undone.reopened);
    for batch in file.read(span, &layout.all_columns(), Some(&rows))? {
        let mut columns = batch?.columns().to_vec();
        columns[layout.valid_to] = without_ends(layout, &columns[layout.valid_to], &mut offsets, &mut reopened);
        sinks.push(&RecordBatch::try_new(layout.schema.clone(), columns)?)?;
    }
    Ok(())
}

/// The `dbt_valid_to` of stored `rows`, using up the `reopened` among them.
fn without_ends(layout: &Layout, ends: &ArrayRef, rows: impl Iterator<Item = u32>, reopened: &mut &[u32]) -> ArrayRef {
    let ends = ends.as_primitive::<TimestampMicrosecondType>().iter().zip(rows).map(|(end, row)| {
        let is_reopened = reopened.first() == Some(&row) && reopened.split_off_first().is_some();
        if is_reopened { layout.valid_to_current } else { end }
    });
    Arc::new(ends.collect::<TimestampMicrosecondArray>().with_timezone("UTC"))
}
