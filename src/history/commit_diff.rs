//! The rows that differ between two commits of a table, whichever commands or engines came in between.
//!
//! Files that both commits have are never read. Row groups that a splice has copied are known by their checksums, and
//! compared by their end times alone. All other rows are joined by id.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{concat, filter_record_batch};
use itertools::Itertools;

use super::key_join::{Paired, Pairing, differences};
use super::keys::KeyParts;
use crate::columnar::{Batches, Span, compact};
use crate::model::{Error, Result};
use crate::parallel::in_parallel;
use crate::runtime;
use crate::storage::Scratch;
use crate::table::{Contents, DataFile, Layout, StandIns, open_each};
use crate::values::{cast, types};

/// The files in which two commits differ.
pub struct CommitDiff {
    earlier: Vec<DataFile>,
    later: Vec<DataFile>,
    layouts: [Layout; 2],
    key: KeyParts,
    zone: chrono_tz::Tz,
    scratch: Scratch,
}

/// Some rows of a span, by their ascending offsets.
type Rows<'a> = (&'a DataFile, &'a Span, Vec<u32>);

/// A span, its copy, and the rows that end at other times in the two.
type Retimed<'a> = ((&'a DataFile, &'a Span), (&'a DataFile, &'a Span), Vec<u32>);

impl CommitDiff {
    /// The `stand_ins` are for the files that erasures have deleted since.
    pub fn open(earlier: &Contents, later: &Contents, stand_ins: &StandIns, scratch: &Scratch) -> Result<Self> {
        let layout = later.layout()?;
        // A new table has no columns before its first commit.
        let earlier_layout = if earlier.files.is_empty() { layout.clone() } else { earlier.layout()? };
        let open = |files, layout| open_each(files, |file| stand_ins.open(file, layout, scratch));
        Ok(Self {
            earlier: open(earlier.files_not_in(later), &earlier_layout)?.concat(),
            later: open(later.files_not_in(earlier), &layout)?.concat(),
            key: KeyParts::new(&later.state.rules, &later.schema)?,
            layouts: [earlier_layout, layout],
            zone: later.state.timezone.unwrap_or(chrono_tz::UTC),
            scratch: scratch.clone(),
        })
    }

    /// The columns of the later commit, which all rows are given in.
    pub fn layout(&self) -> &Layout {
        &self.layouts[1]
    }

    /// Hands `sink` the rows that only one commit has, and the pairs that differ. No batch is empty.
    pub fn run(&self, sink: &mut dyn FnMut(Paired) -> Result<()>) -> Result<()> {
        let retimed = self.join(sink)?;
        for (_, (file, span), _) in &retimed {
            file.prefetch(span, &self.layout().all_columns(), false);
        }
        for some in retimed.chunks(runtime::threads()) {
            let pairs = in_parallel(some, |(earlier, later, rows)| self.read_retimed(*earlier, *later, rows))?;
            pairs.into_iter().flatten().try_for_each(&mut *sink)?;
        }
        Ok(())
    }

    /// Like [`Self::run`], but only counts the rows to which a splice gave another end, which spares decoding them.
    pub fn count_retimed(&self, sink: &mut dyn FnMut(Paired) -> Result<()>) -> Result<u64> {
        Ok(self.join(sink)?.iter().map(|(.., rows)| rows.len() as u64).sum())
    }

    /// Gives back the rows to which a splice gave another end, and hands all other differences to `sink`.
    fn join(&self, sink: &mut dyn FnMut(Paired) -> Result<()>) -> Result<Vec<Retimed<'_>>> {
        let mut sink = |paired: Paired| if paired.rows() > 0 { sink(paired) } else { Ok(()) };
        let mut by_body = HashMap::new();
        let mut unpaired = [Vec::new(), Vec::new()];
        for (file, span) in spans(&self.earlier) {
            let twin = by_body.insert(file.body_id(span, &self.layouts[0].tail()), (file, span));
            unpaired[0].extend(twin.map(all_rows));
        }
        let mut copies = Vec::new();
        for (file, span) in spans(&self.later) {
            match by_body.remove(&file.body_id(span, &self.layout().tail())) {
                Some(original) => copies.push([original, (file, span)]),
                None => unpaired[1].push(all_rows((file, span))),
            }
        }
        unpaired[0].extend(by_body.into_values().map(all_rows));

        let compared = in_parallel(&copies, |pair| self.compare_ends(*pair))?;
        let mut retimed = Vec::new();
        for ([earlier, later], [only_earlier, only_later, other_ends]) in copies.iter().zip(compared) {
            unpaired[0].push((earlier.0, earlier.1, only_earlier));
            unpaired[1].push((later.0, later.1, only_later));
            retimed.extend((!other_ends.is_empty()).then_some((*earlier, *later, other_ends)));
        }

        let [earlier, later] = unpaired;
        let key = |batch: &RecordBatch| self.identity(batch);
        let pairing = Pairing { key: &key, work: &only_differing, scratch: &self.scratch };
        pairing.run(self.read(0, earlier), self.read(1, later), &mut sink)?;
        Ok(retimed)
    }

    /// Two keys can have one id, since `|` may stand in a key and NULL is written as nothing.
    fn identity(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let meta = [self.layout().scd_id, self.layout().valid_from].map(|column| batch.column(column).clone());
        Ok([self.key.of(batch)?, meta.into()].concat())
    }

    /// Of a span and its copy: the rows that only the first shows, that only the second does, and that end at other times.
    fn compare_ends(&self, pair: [(&DataFile, &Span); 2]) -> Result<[Vec<u32>; 3]> {
        let ends = |side: usize| self.read_ends(side, pair[side], None);
        let differs = differences(&[ends(0)?], &[ends(1)?])?.remove(0);
        let [masked_earlier, masked_later] = pair.map(|(file, span)| {
            let mut is_masked = vec![false; span.rows.len()];
            file.removed_in(span).for_each(|row| is_masked[row as usize] = true);
            is_masked
        });
        let rows = |is_wanted: &dyn Fn(usize) -> bool| {
            (0..differs.len()).filter(|row| is_wanted(*row)).map(|row| row as u32).collect()
        };
        Ok([
            rows(&|row| !masked_earlier[row] && masked_later[row]),
            rows(&|row| masked_earlier[row] && !masked_later[row]),
            rows(&|row| !masked_earlier[row] && !masked_later[row] && differs[row]),
        ])
    }

    fn read_ends(&self, side: usize, (file, span): (&DataFile, &Span), rows: Option<&[u32]>) -> Result<ArrayRef> {
        let batches: Vec<_> = file.read(span, &[self.layouts[side].valid_to], rows)?.try_collect()?;
        Ok(concat(&batches.iter().map(|batch| batch.column(0).as_ref()).collect_vec())?)
    }

    fn read_retimed(
        &self,
        earlier: (&DataFile, &Span),
        later: (&DataFile, &Span),
        rows: &[u32],
    ) -> Result<Vec<Paired>> {
        let layout = self.layout();
        let ends = self.read_ends(0, earlier, Some(rows))?;
        let mut done = 0;
        let (file, span) = later;
        let pairs = file.read(span, &layout.all_columns(), Some(rows))?.map(|after| {
            let after = compact(&after?)?;
            let mut columns = after.columns().to_vec();
            columns[layout.valid_to] = ends.slice(done, after.num_rows());
            done += after.num_rows();
            Ok(Paired::Both(layout.with_current_flags(&RecordBatch::try_new(after.schema(), columns)?)?, after))
        });
        pairs.collect::<Result<_>>().inspect(|_| file.forget_span(span))
    }

    fn read<'a>(&'a self, side: usize, mut parts: Vec<Rows<'a>>) -> Batches<'a> {
        let columns = self.layouts[side].all_columns();
        parts.retain(|(.., rows)| !rows.is_empty());
        parts.iter().for_each(|(file, span, _)| file.prefetch(span, &columns, false));
        let batches = parts.into_iter().map(move |(file, span, rows)| file.read(span, &columns, Some(&rows)));
        Box::new(
            batches
                .flatten_ok()
                .map(move |batch| compact(&self.conform(self.layouts[side].with_current_flags(&batch??)?)?)),
        )
    }

    /// A value that the later commit's type cannot hold is of a withdrawn row, and becomes NULL.
    fn conform(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let schema = &self.layout().schema;
        if batch.schema_ref().fields() == schema.fields() {
            return Ok(batch);
        }
        let positions = types::positions(batch.schema_ref().fields());
        let columns = schema.fields().iter().map(|field| match positions.get(field.name().as_str()) {
            Some(position) => cast::lossless_or_null(batch.column(*position), field.data_type(), self.zone, drop),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        });
        RecordBatch::try_new(Arc::clone(schema), columns.try_collect()?).map_err(Error::from)
    }
}

fn spans(files: &[DataFile]) -> impl Iterator<Item = (&DataFile, &Span)> {
    files
        .iter()
        .flat_map(|file| file.spans.iter().map(move |span| (file, span)))
        .filter(|(_, span)| !span.rows.is_empty())
}

fn all_rows<'a>((file, span): (&'a DataFile, &'a Span)) -> Rows<'a> {
    (file, span, file.remaining_rows(span).unwrap_or_else(|| (0..span.rows.len() as u32).collect()))
}

fn only_differing(paired: Paired) -> Result<Paired> {
    let Paired::Both(before, after) = paired else { return Ok(paired) };
    let differs = differences(before.columns(), after.columns())?;
    let rows: BooleanArray = (0..after.num_rows()).map(|row| Some(differs.iter().any(|column| column[row]))).collect();
    Ok(Paired::Both(filter_record_batch(&before, &rows)?, filter_record_batch(&after, &rows)?))
}
