//! Writing the table's files without the affected rows or values, and [stand-ins](crate::table::StandIns) for the old ones.
//!
//! Each span becomes one row group with its rows in order, so a stand-in needs only to say which rows went where.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::{Holder, Redaction, all_rows, offsets, only_ids};
use crate::columnar::RowGroup;
use crate::engine::write::Sinks;
use crate::engine::{CompiledRules, EXPANSION};
use crate::model::{ErrorKind, Result};
use crate::parallel::in_parallel;
use crate::storage::Budget;
use crate::table::{Destination, Erasure, ErasureFile, FileEntry, MovedSpan, NewFile, StandIns, UncommittedFiles};

pub struct Rewrite<'a> {
    pub redaction: &'a dyn Redaction,
    /// The rules in the table's columns before and after.
    pub before: &'a CompiledRules,
    pub after: &'a CompiledRules,
    pub live: &'a [Holder],
    /// The files of earlier commits that need a stand-in, newest first.
    pub dead: &'a [Holder],
    pub erasure: &'a Erasure,
    pub file_rows: usize,
    pub output: &'a UncommittedFiles,
    pub budget: &'a Budget,
}

pub struct Rewritten {
    /// What takes the place of the live files.
    pub files: Vec<FileEntry>,
    pub stand_ins: StandIns,
}

/// A span, by the number of its file among the live and then the dead ones, and its own.
type SpanId = (usize, usize);

/// The files that one task writes. Each is begun when it is first needed.
#[derive(Default)]
struct Outputs {
    in_table: Option<NewFile>,
    aside: Option<NewFile>,
}

impl Rewrite<'_> {
    pub fn run(&self) -> Result<Rewritten> {
        let holders = self.live.iter().chain(self.dead).collect_vec();
        let ids = holders
            .iter()
            .enumerate()
            .flat_map(|(file, holder)| (0..holder.file.spans.len()).map(move |span| (file, span)));
        let copies = self.find_copies(&holders, ids.clone())?;
        let mut tasks = Vec::new();
        for (file, spans) in &ids.clone().filter(|id| !copies.contains_key(id)).chunk_by(|(file, _)| *file) {
            let data = &holders[file].file;
            // Another engine's file can be of any size.
            let most = if data.entry.is_own() { usize::MAX } else { self.file_rows / data.spans[0].rows.len().max(1) };
            tasks.extend(spans.collect_vec().chunks(most.max(1)).map(<[_]>::to_vec));
        }
        for (file, span) in tasks.iter().flatten() {
            let file = &holders[*file].file;
            file.prefetch(&file.spans[*span], &self.before.layout.all_columns(), false);
        }

        let sinks =
            [self.before, self.after].map(|compiled| Sinks::new(compiled, self.output, self.file_rows, self.budget));
        let done = in_parallel(tasks, |task| {
            let mut outputs = Outputs::default();
            let write = |id: SpanId| Ok((id, self.write_span(holders[id.0], id, &sinks, &mut outputs)?));
            let moved: Vec<_> = task.into_iter().map(write).collect::<Result<_>>()?;
            outputs.aside.map(|file| self.output.finish(file)).transpose()?;
            Ok((moved, outputs.in_table.map(|file| self.output.finish(file)).transpose()?))
        })?;
        let (moved, files): (Vec<_>, Vec<_>) = done.into_iter().unzip();
        let moved: HashMap<_, _> = moved.into_iter().flatten().collect();

        let mut stand_ins = StandIns::default();
        for (number, Holder { file, .. }) in holders.iter().enumerate() {
            let spans = file.spans.iter().enumerate().map(|(index, span)| {
                let id = (number, index);
                let (original, open) = copies.get(&id).cloned().unwrap_or((id, RoaringTreemap::new()));
                Some(MovedSpan { first_row: span.first_row, open, ..moved[&original].clone()? })
            });
            stand_ins.0.extend(spans.collect::<Option<_>>().map(|spans| (file.entry.add.path.clone(), spans)));
        }
        Ok(Rewritten { files: files.into_iter().flatten().collect(), stand_ins })
    }

    /// The dead spans that differ from an earlier span in this list only by having some versions still open: for each, that span
    /// and those versions.
    fn find_copies(
        &self,
        holders: &[&Holder],
        ids: impl Iterator<Item = SpanId>,
    ) -> Result<HashMap<SpanId, (SpanId, RoaringTreemap)>> {
        let layout = &self.before.layout;
        let at = |(file, span): SpanId| (&holders[file].file, &holders[file].file.spans[span]);
        let searched = ids.filter(|id| holders[id.0].rows.is_some() && !at(*id).1.rows.is_empty());
        let alike = searched.into_group_map_by(|id| at(*id).0.body_id(at(*id).1, &layout.tail()));
        let alike = alike.into_values().filter(|ids| ids.len() > 1).collect_vec();
        alike
            .iter()
            .flatten()
            .map(|id| at(*id))
            .for_each(|(file, span)| file.prefetch(span, &[layout.valid_to], false));
        let ends = |id: SpanId| -> Result<ArrayRef> {
            let (file, span) = at(id);
            let batches: Vec<_> = file.read(span, &[layout.valid_to], None)?.try_collect()?;
            Ok(concat(&batches.iter().map(|batch| batch.column(0).as_ref()).collect_vec())?)
        };
        let found = in_parallel(&alike, |ids| {
            let mut copies = Vec::new();
            let Some(original) = unless_refused(ends(ids[0]))? else { return Ok(copies) };
            for id in ids[1..].iter().filter(|(file, _)| *file >= self.live.len()) {
                let Some(ends) = unless_refused(ends(*id))? else { continue };
                let times = ends.as_primitive::<TimestampMicrosecondType>();
                let if_open = |row: usize| {
                    layout.end(times.is_valid(row).then(|| times.value(row))).is_none().then_some(row as u64)
                };
                let open = distinct(&ends, &original)?.values().set_indices().map(if_open).collect::<Option<_>>();
                copies.extend(open.map(|open| (*id, (ids[0], open))));
            }
            Ok(copies)
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    /// `None` for a dead span that cannot be read, whose file then has no stand-in.
    fn write_span(
        &self,
        Holder { file, rows }: &Holder,
        (number, index): SpanId,
        [sinks_before, sinks_after]: &[Sinks; 2],
        outputs: &mut Outputs,
    ) -> Result<Option<MovedSpan>> {
        let span = &file.spans[index];
        let _permit = self.budget.admit(file.parquet.stored_bytes(span) * EXPANSION);
        let is_live = number < self.live.len();
        let mut moved = MovedSpan { rows: span.rows.len() as u64, dropped: all_rows(span), ..MovedSpan::default() };
        moved.erased = rows.as_ref().map_or_else(|| all_rows(span), |rows| rows[index].clone());
        if is_live {
            file.check(span)?;
            moved.dropped = file.removed_in(span).map(u64::from).collect();
            if self.redaction.change().is_none() {
                moved.dropped |= &moved.erased;
            }
        }
        if moved.dropped.len() < moved.rows {
            let sink =
                if file.entry.may_hold_open(&self.before.layout) { &sinks_after.open } else { &sinks_after.history };
            let group = self.row_group_in_table(file, span, &moved, sink)?;
            moved.in_table = Some(append(&mut outputs.in_table, group, || sink.take_file())?);
        }

        let encode_aside = |moved: &MovedSpan| self.row_group_aside(file, span, moved, &sinks_before.history);
        let group = match encode_aside(&moved) {
            // Its values may not fit the table's types. A consumer is then told to delete the rows, and to insert them anew.
            Err(error) if error.kind == ErrorKind::Refused => {
                moved.erased |= &moved.dropped;
                let Some(group) = unless_refused(encode_aside(&moved))? else { return Ok(None) };
                group
            }
            group => group?,
        };
        if group.rows > 0 {
            let schema = self.before.layout.schema.as_ref().clone();
            let create = || self.output.create_at(self.erasure.path_of(ErasureFile::Rows), schema, &[], self.budget);
            moved.aside = Some(append(&mut outputs.aside, group, create)?);
        }
        file.forget_span(span);
        Ok(Some(moved))
    }

    /// Hands `sink` the table's affected rows with only their ids, and those that stay as they are afterwards.
    pub fn changes(&self, mut sink: impl FnMut(RecordBatch, Option<RecordBatch>) -> Result<()>) -> Result<()> {
        let layout = &self.before.layout;
        let change = self.redaction.change();
        let columns = if change.is_some() { layout.all_columns() } else { vec![layout.scd_id] };
        for Holder { file, rows } in self.live {
            for (span, rows) in file.spans.iter().zip(rows.iter().flatten()) {
                let rows = offsets(&(rows - file.removed_in(span).map(u64::from).collect::<RoaringTreemap>()));
                if rows.is_empty() {
                    continue;
                }
                for batch in file.read(span, &columns, Some(&rows))? {
                    let batch = batch?;
                    let all = BooleanArray::from(BooleanBuffer::new_set(batch.num_rows()));
                    sink(
                        only_ids(&batch, &self.after.layout)?,
                        change.map(|change| change.apply(&batch, &all)).transpose()?,
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn append(
    file: &mut Option<NewFile>,
    group: RowGroup,
    create: impl FnOnce() -> Result<NewFile>,
) -> Result<Destination> {
    let file = match file {
        Some(file) => file,
        none => none.insert(create()?),
    };
    let destination = Destination { path: file.name.clone(), first_row: file.writer.rows() as u64 };
    file.writer.append(group).map(|()| destination)
}

fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::Refused => Ok(None),
        result => result.map(Some),
    }
}
