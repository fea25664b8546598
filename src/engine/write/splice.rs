//! Closing versions by copying their files' encoded chunks, and encoding only `dbt_valid_to` anew.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder, TimestampMicrosecondArray};

use super::compaction::Stored;
use super::file_sink::{Sinks, encoder, stored_end};
use super::rewrite::closes;
use crate::columnar::{Chunk, Fingerprints, PartialRowGroup, RowGroup, Span};
use crate::engine::compiled_rules::inputs;
use crate::engine::row_changes::Changes;
use crate::engine::{Job, scan};
use crate::model::{Error, Micros, Result};
use crate::table::{DataFile, FileEntry, NewFile, UncommittedFiles};

/// A new file that takes the place of one or more with the same columns.
pub struct Splice {
    new: NewFile,
    /// The leaf column of `dbt_valid_to`.
    leaf: usize,
    /// The first row groups of the first file, where they were copied ahead.
    begun: VecDeque<PartialRowGroup>,
}

impl Splice {
    pub fn new(job: &Job, first: &DataFile, output: &UncommittedFiles) -> Result<Self> {
        let fit = first.position(job.compiled.layout.valid_to).zip(first.stored_schema());
        let (position, schema) =
            fit.ok_or_else(|| Error::internal("a file that cannot be spliced was chosen for it"))?;
        let leaf = (0..position).map(|column| first.parquet.chunks(0, column).count()).sum();
        Ok(Self { new: output.create(schema)?, leaf, begun: VecDeque::new() })
    }

    /// Copies all that comes before `dbt_valid_to` in the first file's next span, which no change can affect.
    pub fn copy_ahead(&mut self, file: &DataFile, span: &Span) -> Result<()> {
        self.begin(file, span).map(|begun| self.begun.push_back(begun))
    }

    fn begin(&mut self, file: &DataFile, span: &Span) -> Result<PartialRowGroup> {
        let mut begun = PartialRowGroup::default();
        for chunk in file.checked_chunks(span, 0).take(self.leaf) {
            self.new.writer.extend(&mut begun, &chunk?)?;
        }
        Ok(begun)
    }

    pub fn sync(&mut self, output: &UncommittedFiles) -> Result<()> {
        output.sync(&mut self.new)
    }

    pub fn finish(mut self, job: &Job, files: &[&Stored], changes: &Changes, sinks: &Sinks) -> Result<FileEntry> {
        for stored @ Stored { file, .. } in files {
            for (index, span) in file.spans.iter().enumerate() {
                let begun = self.begun.pop_front().map_or_else(|| self.begin(file, span), Ok)?;
                let mut chunks = file.checked_chunks(span, begun.leaves()).collect::<Result<Vec<_>>>()?;
                let closes = closes(job, stored, index, changes, sinks)?;
                if !closes.is_empty() {
                    chunks.splice(..1, encode_ends(job, file, span, &closes)?);
                }
                let has_fingerprints = job.compiled.stores_fingerprints && stored.holds_open();
                let fingerprints = has_fingerprints.then(|| fingerprints(job, file, span)).transpose()?;
                self.new.writer.complete(begun, RowGroup { rows: span.rows.len(), chunks, fingerprints })?;
            }
            file.entry.place().forget(0..file.entry.size());
        }
        sinks.output().finish(self.new)
    }
}

/// The span's `dbt_valid_to`, with the `closes` laid over it.
fn encode_ends(job: &Job, file: &DataFile, span: &Span, mut closes: &[(u32, Micros)]) -> Result<Vec<Chunk>> {
    let layout = &job.compiled.layout;
    let mut encoder = encoder(layout, layout.valid_to);
    let mut first = 0;
    for batch in file.read(span, &[layout.valid_to], None)? {
        let batch = batch?;
        let ends: &TimestampMicrosecondArray = batch.column(0).as_primitive();
        let mut times = ends.values().to_vec();
        let mut is_set = BooleanBufferBuilder::new(ends.len());
        match ends.nulls() {
            Some(nulls) => is_set.append_buffer(nulls.inner()),
            None => is_set.append_n(ends.len(), true),
        }
        let count = closes.partition_point(|(row, _)| (*row as usize) < first + ends.len());
        for (row, end) in closes.split_off(..count).unwrap_or_default() {
            stored_end(layout, Micros::MIN, Some(*end))?;
            times[*row as usize - first] = *end;
            is_set.set_bit(*row as usize - first, true);
        }
        let new = TimestampMicrosecondArray::new(times.into(), Some(is_set.finish().into())).with_timezone("UTC");
        encoder.push(&(Arc::new(new) as ArrayRef))?;
        first += ends.len();
    }
    encoder.finish()
}

fn fingerprints(job: &Job, file: &DataFile, span: &Span) -> Result<Fingerprints> {
    let compiled = job.compiled;
    let mut values = scan::stored_fingerprints(compiled, file, span)?.unwrap_or_default();
    if values.is_empty() {
        for batch in file.read(span, &inputs(&compiled.checked, &compiled.layout.schema), None)? {
            compiled.fingerprints(&batch?, &mut values)?;
        }
    }
    Ok(Fingerprints { definition: compiled.fingerprint_definition(Some(file)), values })
}
