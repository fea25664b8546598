//! Putting the stored history under masks that were added later, as if it had been made with them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::TimestampMicrosecondType;
use hashbrown::HashMap;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::{KeyNotes, Redaction, RowChange, all_rows};
use crate::columnar::Span;
use crate::engine::CompiledRules;
use crate::engine::compiled_rules::inputs;
use crate::engine::key::EncodedKeys;
use crate::engine::write::ids;
use crate::model::{Micros, Result};
use crate::table::{DataFile, is_tombstone};
use crate::values::mask::MaskKey;
use crate::values::types;

pub struct Masking<'a> {
    before: &'a CompiledRules,
    /// It lacks the columns that are dropped.
    after: &'a CompiledRules,
    /// Every name that the masked columns have had.
    names: Vec<String>,
    /// The columns that are hashed, by their positions before.
    hashed: Option<(MaskKey, Vec<usize>)>,
    /// The start of the version that each tombstone follows, by the digest of its key and its own start.
    predecessors: HashMap<(u128, Micros), Micros>,
}

impl<'a> Masking<'a> {
    pub fn new(
        [before, after]: [&'a CompiledRules; 2],
        names: Vec<String>,
        hashed: Option<(MaskKey, Vec<usize>)>,
    ) -> Self {
        Self { before, after, names, hashed, predecessors: HashMap::new() }
    }

    /// Ids and the journals' notes are made from the key, and would give it away. This finds what making them anew takes.
    pub fn follow_keys(&mut self, files: &[DataFile], notes: &mut KeyNotes) -> Result<()> {
        let layout = &self.before.layout;
        let meta = [layout.valid_from, layout.valid_to].into_iter().chain(layout.is_deleted);
        let columns = meta.chain(inputs(&self.before.key, &layout.schema)).collect_vec();
        let batches = || {
            let spans = files.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span)));
            spans.map(|(file, span)| file.read_remaining(span, &columns)).flatten_ok().map(Result::flatten)
        };
        let mut old = EncodedKeys::default();
        let mut new = EncodedKeys::default();
        let mut predecessors = HashMap::new();
        for batch in batches().take_while(|_| layout.is_deleted.is_some()) {
            let batch = batch?;
            self.before.keys(&batch, &mut old)?;
            let tombstones =
                (0..batch.num_rows()).filter(|row| is_tombstone(Some(batch.column(2).as_string_view()), *row));
            let start = |row: usize| times(&batch, 0).value(row);
            predecessors.extend(tombstones.map(|row| ((self.before.key_digest(old.get(row)), start(row)), start(row))));
        }
        for batch in batches() {
            let batch = batch?;
            self.before.keys(&batch, &mut old)?;
            self.after.keys(&self.masked(&batch)?, &mut new)?;
            for (row, end) in times(&batch, 1).iter().enumerate() {
                let digest = self.before.key_digest(old.get(row));
                notes.rename(digest, || self.after.key_digest(new.get(row)));
                if let Some(start) = end.and_then(|end| predecessors.get_mut(&(digest, end))) {
                    *start = times(&batch, 0).value(row);
                }
            }
        }
        self.predecessors = predecessors;
        Ok(())
    }

    /// Those of the batch's columns that stay.
    fn masked(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let stays = types::positions(self.after.layout.schema.fields());
        let mut columns = Vec::new();
        for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let is_it = |column: &usize| self.before.layout.schema.field(*column).name() == field.name();
            match &self.hashed {
                Some((key, hashed)) if hashed.iter().any(is_it) => columns.push((field.name(), key.hash(values)?)),
                _ if stays.contains_key(field.name().as_str()) => columns.push((field.name(), values.clone())),
                _ => {}
            }
        }
        Ok(RecordBatch::try_from_iter(columns)?)
    }

    fn new_ids(&self, before: &RecordBatch, after: &RecordBatch) -> Result<ArrayRef> {
        let layout = &self.before.layout;
        let mut old = EncodedKeys::default();
        let mut new = EncodedKeys::default();
        self.before.keys(before, &mut old)?;
        self.after.keys(after, &mut new)?;
        let starts = times(before, layout.valid_from).values();
        let flags = layout.is_deleted.map(|column| before.column(column).as_string_view());
        let tombstones = (0..before.num_rows()).filter(|row| is_tombstone(flags, *row));
        let followed = ids(tombstones.map(|row| {
            let start = self.predecessors.get(&(self.before.key_digest(old.get(row)), starts[row]));
            (new.get(row), start.copied().unwrap_or(starts[row]))
        }))?;
        let mut followed = followed.bytes_iter();
        let stems = (0..before.num_rows()).map(|row| match is_tombstone(flags, row) {
            true => followed.next().unwrap_or_default(),
            false => new.get(row),
        });
        Ok(Arc::new(ids(stems.zip(starts.iter().copied()))?))
    }
}

fn times(batch: &RecordBatch, column: usize) -> &TimestampMicrosecondArray {
    batch.column(column).as_primitive::<TimestampMicrosecondType>()
}

impl Redaction for Masking<'_> {
    fn columns(&self) -> Vec<usize> {
        Vec::new()
    }

    fn rows(&self, file: &DataFile, span: &Span, _: bool) -> Result<RoaringTreemap> {
        let has_one = self.names.iter().any(|name| types::find_field(file.parquet.schema().fields(), name).is_some());
        Ok(if has_one { all_rows(span) } else { RoaringTreemap::new() })
    }

    fn change(&self) -> Option<&dyn RowChange> {
        Some(self)
    }
}

impl RowChange for Masking<'_> {
    fn apply(&self, rows: &RecordBatch, _: &BooleanArray) -> Result<RecordBatch> {
        let masked = self.masked(rows)?;
        let mut columns = masked.columns().to_vec();
        if self.changes_ids() {
            columns[self.after.layout.scd_id] = self.new_ids(rows, &masked)?;
        }
        Ok(RecordBatch::try_new(self.after.layout.schema.clone(), columns)?)
    }

    fn changes(&self, name: &str) -> bool {
        let layout = &self.before.layout;
        let hashed = self.hashed.iter().flat_map(|(_, hashed)| hashed);
        hashed
            .chain(self.changes_ids().then_some(&layout.scd_id))
            .any(|column| layout.schema.field(*column).name() == name)
    }

    fn changes_ids(&self) -> bool {
        let key = inputs(&self.before.key, &self.before.layout.schema);
        self.hashed.iter().flat_map(|(_, hashed)| hashed).any(|column| key.contains(column))
    }
}
