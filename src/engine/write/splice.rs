//! Closing versions by having the store copy their file's body, and writing only a new tail with `dbt_valid_to`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder, TimestampMicrosecondArray};

use super::compaction::Stored;
use super::file_sink::{Sink, Sinks, stored_end};
use super::rewrite::closes;
use crate::columnar::{Chunk, Fingerprints, Span};
use crate::engine::compiled_rules::inputs;
use crate::engine::row_changes::Changes;
use crate::engine::{Job, scan};
use crate::model::{Micros, Result};
use crate::table::{DataFile, FileEntry, NewFile, UncommittedFiles};

/// A new file that takes the place of one or more with the same columns.
pub struct Splice(NewFile);

impl Splice {
    /// Starts the copy of the `first` file, which no change can affect.
    pub fn begin(job: &Job, first: &DataFile, output: &UncommittedFiles) -> Result<Self> {
        let mut new = Sink::create_like(output, first, &job.compiled.layout, job.scratch.budget())?;
        first.append_to(&mut new.writer)?;
        output.sync(&mut new)?;
        Ok(Self(new))
    }

    /// The `files` start with the one that it began with.
    pub fn finish(self, job: &Job, files: &[&Stored], changes: &Changes, sinks: &Sinks) -> Result<FileEntry> {
        let Self(mut new) = self;
        files[1..].iter().try_for_each(|stored| stored.file.append_to(&mut new.writer))?;
        let mut row_group = 0;
        for stored @ Stored { file, .. } in files {
            for (index, span) in file.spans.iter().enumerate() {
                let closes = closes(job, stored, index, changes, sinks)?;
                if !closes.is_empty() {
                    new.writer.set_tail(row_group, encode_ends(job, file, span, &closes, sinks)?);
                }
                if stored.wants_fingerprints(job) {
                    new.writer.set_fingerprints(row_group, &fingerprints(job, file, span)?)?;
                }
                row_group += 1;
            }
            file.forget();
        }
        sinks.output().finish(new)
    }
}

/// The span's `dbt_valid_to`, with the `closes` laid over it.
fn encode_ends(
    job: &Job,
    file: &DataFile,
    span: &Span,
    mut closes: &[(u32, Micros)],
    sinks: &Sinks,
) -> Result<Vec<Chunk>> {
    let layout = &job.compiled.layout;
    let mut first = 0;
    sinks.open.tail(file, span, |ends| {
        let ends: &TimestampMicrosecondArray = ends.as_primitive();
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
        first += ends.len();
        Ok(Arc::new(new) as ArrayRef)
    })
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
