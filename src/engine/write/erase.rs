//! Finding the stored rows of chosen keys, and leaving them out.

use std::collections::HashSet;

use arrow::array::ArrayRef;

use crate::columnar::{Batches, Span};
use crate::engine::compiled_rules::inputs;
use crate::engine::key::EncodedKeys;
use crate::engine::{CompiledRules, KeyNote};
use crate::model::{Micros, Result};
use crate::table::DataFile;

pub struct KeyFilter<'a> {
    compiled: &'a CompiledRules,
    keys: HashSet<Vec<u8>>,
}

impl<'a> KeyFilter<'a> {
    /// Each key is one value for each of its parts, in the plan's types.
    pub fn new<'k>(compiled: &'a CompiledRules, values: impl Iterator<Item = &'k [ArrayRef]>) -> Result<Self> {
        let mut buffer = EncodedKeys::default();
        let keys = values.map(|parts| buffer.fill(parts).map(|()| buffer.get(0).to_vec()));
        Ok(Self { compiled, keys: keys.collect::<Result<_>>()? })
    }

    pub fn notes(&self, erased_at: Micros, clock: Micros) -> impl Iterator<Item = KeyNote> {
        self.keys.iter().map(move |key| KeyNote {
            digest: self.compiled.key_digest(key),
            time: erased_at,
            shown: clock,
        })
    }

    /// Starts to fetch what [`Self::rows`] will read of a file.
    pub fn prefetch(&self, file: &DataFile) {
        let columns = inputs(&self.compiled.key, &self.compiled.layout.schema);
        file.spans.iter().for_each(|span| file.prefetch(span, &columns, false));
    }

    /// The offsets of the span's rows that have one of the keys, masked or not.
    pub fn rows(&self, file: &DataFile, span: &Span) -> Result<Vec<u32>> {
        let mut keys = EncodedKeys::default();
        let mut found = Vec::new();
        let mut first = 0;
        for batch in file.read(span, &inputs(&self.compiled.key, &self.compiled.layout.schema), None)? {
            let batch = batch?;
            self.compiled.keys(&batch, &mut keys)?;
            found.extend(
                (0..batch.num_rows()).filter(|row| self.keys.contains(keys.get(*row))).map(|row| (first + row) as u32),
            );
            first += batch.num_rows();
        }
        Ok(found)
    }

    /// The span's versions of all other keys.
    pub fn others(&self, file: &DataFile, span: &Span) -> Result<Batches<'static>> {
        let erased = self.rows(file, span)?;
        let mut rows = file.remaining_rows(span).unwrap_or_else(|| (0..span.rows.len() as u32).collect());
        rows.retain(|row| erased.binary_search(row).is_err());
        file.read(span, &self.compiled.layout.all_columns(), Some(&rows))
    }
}
