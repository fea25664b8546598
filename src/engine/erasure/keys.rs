//! Erasing chosen keys, or some of their columns.

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::nullif;
use arrow::datatypes::DataType;
use hashbrown::{HashMap, HashSet};
use itertools::Itertools;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::{Redaction, RowChange, rows_where};
use crate::columnar::Span;
use crate::engine::compiled_rules::inputs;
use crate::engine::key::EncodedKeys;
use crate::engine::{CompiledRules, ErasedKeys};
use crate::extract::Extract;
use crate::model::{Error, Result};
use crate::parallel::in_parallel;
use crate::table::{CHANGE_TYPE, DataFile};
use crate::values::types;

/// Rows of values, compared as keys are.
#[derive(Default)]
pub struct KeySet(HashSet<Vec<u8>>);

impl KeySet {
    /// `parts` has a column for each part of the keys.
    pub fn add(&mut self, parts: &[ArrayRef]) -> Result<()> {
        let mut keys = EncodedKeys::default();
        keys.fill(parts)?;
        self.0.extend((0..parts.first().map_or(0, Array::len)).map(|row| keys.get(row).to_vec()));
        Ok(())
    }

    pub fn contains(&self, parts: &[ArrayRef]) -> Result<BooleanArray> {
        let mut keys = EncodedKeys::default();
        keys.fill(parts)?;
        Ok((0..parts.first().map_or(0, Array::len)).map(|row| Some(self.0.contains(keys.get(row)))).collect())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.0.iter().map(Vec::as_slice)
    }
}

pub struct KeyErasure<'a> {
    compiled: &'a CompiledRules,
    keys: &'a KeySet,
    /// Those of the keys that have a row in a file of the table.
    found: Mutex<HashSet<&'a [u8]>>,
}

impl<'a> KeyErasure<'a> {
    pub fn new(compiled: &'a CompiledRules, keys: &'a KeySet) -> Self {
        Self { compiled, keys, found: Mutex::default() }
    }

    pub fn keys_found(&self) -> usize {
        self.found.lock().len()
    }

    /// Whether a file has the key's columns, with values that are spelt as the table's would be.
    fn finds_key_in(&self, file: &DataFile) -> bool {
        self.columns().into_iter().all(|column| {
            let Some(position) = file.position(column) else { return false };
            let stored = file.parquet.schema().field(position).data_type();
            let is_text = *self.compiled.layout.schema.field(column).data_type() == DataType::Utf8View;
            !is_text || types::is_text(stored) || stored.is_integer()
        })
    }
}

impl Redaction for KeyErasure<'_> {
    fn columns(&self) -> Vec<usize> {
        inputs(&self.compiled.key, &self.compiled.layout.schema)
    }

    fn rows(&self, file: &DataFile, span: &Span, is_live: bool) -> Result<RoaringTreemap> {
        if !is_live && !self.finds_key_in(file) {
            return Err(Error::refused("it was written under another key"));
        }
        let mut keys = EncodedKeys::default();
        rows_where(file, span, &self.columns(), |batch| {
            self.compiled.keys(batch, &mut keys)?;
            let rows = (0..batch.num_rows()).filter(|row| self.keys.0.contains(keys.get(*row))).collect_vec();
            if is_live {
                self.found
                    .lock()
                    .extend(rows.iter().filter_map(|row| self.keys.0.get(keys.get(*row))).map(Vec::as_slice));
            }
            Ok(rows)
        })
    }
}

pub struct ColumnErasure<'a, 'k> {
    pub keys: &'a KeyErasure<'k>,
    pub columns: &'a [usize],
}

impl Redaction for ColumnErasure<'_, '_> {
    fn columns(&self) -> Vec<usize> {
        self.keys.columns()
    }

    fn rows(&self, file: &DataFile, span: &Span, is_live: bool) -> Result<RoaringTreemap> {
        let of_keys = self.keys.rows(file, span, is_live)?;
        // A column that the table no longer has may be one of these under an earlier name.
        let table = self.keys.compiled.layout.schema.fields();
        let is_known = |name: &str| name == CHANGE_TYPE || types::find_field(table, name).is_some();
        if of_keys.is_empty() || !file.parquet.schema().fields().iter().all(|field| is_known(field.name())) {
            return Ok(of_keys);
        }
        let mut holds_value = Vec::new();
        for batch in file.read(span, self.columns, Some(&super::offsets(&of_keys)))? {
            let batch = batch?;
            holds_value
                .extend((0..batch.num_rows()).map(|row| batch.columns().iter().any(|values| values.is_valid(row))));
        }
        Ok(of_keys.iter().zip(holds_value).filter_map(|(row, holds_value)| holds_value.then_some(row)).collect())
    }

    fn change(&self) -> Option<&dyn RowChange> {
        Some(self)
    }
}

impl RowChange for ColumnErasure<'_, '_> {
    fn apply(&self, rows: &RecordBatch, is_affected: &BooleanArray) -> Result<RecordBatch> {
        let mut columns = rows.columns().to_vec();
        for column in self.columns {
            columns[*column] = nullif(&columns[*column], is_affected)?;
        }
        Ok(RecordBatch::try_new(rows.schema(), columns)?)
    }

    fn changes(&self, name: &str) -> bool {
        self.columns.iter().any(|column| self.keys.compiled.layout.schema.field(*column).name() == name)
    }
}

/// Has an extract give NULL for the columns that were erased for its keys. `position_of` finds one by its name then.
pub fn void_columns(
    extract: &mut Extract,
    compiled: &CompiledRules,
    erased: &ErasedKeys,
    position_of: impl Fn(&str) -> Option<usize> + Sync,
) -> Result<()> {
    let columns = inputs(&compiled.key, extract.schema());
    let parts = 0..extract.parts().len();
    parts.clone().for_each(|part| extract.prefetch(part, &columns));
    let found = in_parallel(parts, |part| {
        let mut voided: HashMap<usize, Vec<u32>> = HashMap::new();
        let mut keys = EncodedKeys::default();
        let mut first = 0;
        for batch in extract.read(part, &columns, None)? {
            let batch = batch?;
            compiled.keys(&batch, &mut keys)?;
            for row in 0..batch.num_rows() {
                let lasting = erased.of(compiled, keys.get(row)).into_iter().filter(|(_, is_lasting)| *is_lasting);
                for column in lasting.flat_map(|(scope, _)| &scope.columns).filter_map(|name| position_of(name)) {
                    voided.entry(column).or_default().push((first + row) as u32);
                }
            }
            first += batch.num_rows();
        }
        Ok(voided)
    })?;
    for (part, voided) in found.into_iter().enumerate() {
        voided.into_iter().for_each(|(column, rows)| extract.void(part, column, rows));
    }
    Ok(())
}
