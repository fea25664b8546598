//! Finding the stored rows of chosen keys, and leaving them out.

use std::collections::HashSet;

use arrow::array::ArrayRef;

use crate::columnar::{Batches, Span};
use crate::engine::key::Keys;
use crate::engine::plan::inputs;
use crate::engine::{KeyNote, Plan};
use crate::model::{Micros, Result};
use crate::table::DataFile;

pub struct KeyFilter<'a> {
    plan: &'a Plan,
    keys: HashSet<Vec<u8>>,
}

impl<'a> KeyFilter<'a> {
    /// `parts` has one column for each part of the key, in the plan's types, and one row for each key.
    pub fn new(plan: &'a Plan, parts: &[ArrayRef]) -> Result<Self> {
        let mut keys = Keys::default();
        keys.fill(parts)?;
        let count = parts.first().map_or(0, |part| part.len());
        Ok(Self { plan, keys: (0..count).map(|row| keys.get(row).to_vec()).collect() })
    }

    pub fn notes(&self, erased_at: Micros) -> impl Iterator<Item = KeyNote> {
        self.keys.iter().map(move |key| KeyNote::erased(key, erased_at))
    }

    /// The offsets of the span's rows that have one of the keys, masked or not.
    pub fn rows(&self, file: &DataFile, span: &Span) -> Result<Vec<u32>> {
        let (mut keys, mut found, mut first) = (Keys::default(), Vec::new(), 0);
        for batch in file.read(span, &inputs(&self.plan.key, &self.plan.layout.schema), None)? {
            let batch = batch?;
            self.plan.keys(&batch, &mut keys)?;
            found.extend(
                (0..batch.num_rows()).filter(|row| self.keys.contains(keys.get(*row))).map(|row| (first + row) as u32),
            );
            first += batch.num_rows();
        }
        Ok(found)
    }

    /// The span's versions of all other keys.
    pub fn others(&self, file: &DataFile, span: &Span) -> Result<Batches<'static>> {
        file.checked_chunks(span)?;
        let erased = self.rows(file, span)?;
        let mut rows = file.unmasked(span).unwrap_or_else(|| (0..span.rows.len() as u32).collect());
        rows.retain(|row| erased.binary_search(row).is_err());
        file.read(span, &self.plan.layout.all_columns(), Some(&rows))
    }
}
