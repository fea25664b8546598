//! Noticing that a text file without its final line end was cut inside its last field, from the values that are stored.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use itertools::Itertools;

use crate::context::Context;
use crate::extract::{Extract, Unterminated};
use crate::history::Rows;
use crate::history::keys::{KeyParts, SelectedKeys, is_hashed};
use crate::history::version_scan::{Filter, LATEST, Versions};
use crate::model::{ExtractKind, Result};
use crate::table::Contents;
use crate::values::{cast, types};

/// So many rows of a SQL snapshot are looked up at most, for one last field.
const MOST_LOOK_UPS: usize = 50;
/// So many longer keys are looked for at most.
const MOST_LONGER_KEYS: usize = 100_000;

pub struct TruncatedFieldCheck<'a> {
    /// The rows that would be applied: the source's own, or those that SQL makes of them.
    pub applied: &'a Extract,
    /// The table, in the columns that it would have afterwards.
    pub stored: &'a Arc<Contents>,
    pub ctx: &'a Context,
}

impl TruncatedFieldCheck<'_> {
    /// Says so if a last field in the `source` is a shortened form of a stored value.
    pub fn evidence(&self, source: &Extract) -> Result<Option<String>> {
        for Unterminated { file, last_column } in source.unterminated() {
            let part = (0..source.parts().len()).rfind(|part| source.file_of(*part) == file);
            let Some((part, name)) = part.zip(last_column.as_ref()) else { continue };
            let last_row = source.parts()[part].rows as u32 - 1;
            let row = source.read(part, &all_columns(source), Some(&[last_row]))?.next().transpose()?;
            let Some((row, value)) = row.as_ref().and_then(|row| Some((row, row.column_by_name(name)?))) else {
                continue;
            };
            let is_cut = match std::ptr::eq(source, self.applied) {
                true => self.is_cut_value(row, name)? || self.is_cut_key(name, value)?,
                false => self.is_cut_somewhere(value)?,
            };
            if is_cut {
                let place = source.locate(part, last_row);
                return Ok(Some(format!(
                    "{place} has no line end, and its `{name}` is a shortened form of a stored value"
                )));
            }
        }
        Ok(None)
    }

    fn zone(&self) -> chrono_tz::Tz {
        self.stored.state.timezone.unwrap_or(chrono_tz::UTC)
    }

    /// Whether a column of one applied `row` is the start of what its key's open version has there.
    fn is_cut_value(&self, row: &RecordBatch, name: &str) -> Result<bool> {
        let column = types::find_field(self.stored.schema.fields(), name);
        let (Some(key), Some(column), Some(value)) =
            (SelectedKeys::of_row(row, self.stored), column, row.column_by_name(name))
        else {
            return Ok(false);
        };
        let layout = self.stored.layout()?;
        let versions =
            Versions::scan(self.stored, Filter::Of(key.into()), &[column, layout.valid_to], &self.ctx.scratch())?;
        for batch in Rows::all_of(versions, self.ctx).batches {
            let batch = batch?;
            let mut ends = batch.column(1).as_primitive::<TimestampMicrosecondType>().iter();
            if let Some(open) = ends.position(|end| layout.end(end).is_none()) {
                let stored = batch.column(0).slice(open, 1);
                // A hash does not show whether its value is a shortened form.
                let is_other_hash = is_hashed(self.stored, name) && stored.is_valid(0) && *stored != **value;
                return Ok(is_other_hash || self.is_shortened(value, &stored));
            }
        }
        Ok(false)
    }

    /// SQL may rename, so every applied row that holds the `value` in any column may come from the last line.
    fn is_cut_somewhere(&self, value: &ArrayRef) -> Result<bool> {
        let Some(value) = self.texts(value) else { return Ok(false) };
        let mut look_ups = 0;
        for part in (0..self.applied.parts().len()).rev() {
            for batch in self.applied.read(part, &all_columns(self.applied), None)? {
                let batch = batch?;
                for (field, values) in batch.schema().fields().iter().zip(batch.columns()) {
                    let Some(texts) = self.texts(values) else { continue };
                    let rows = texts.iter().positions(|text| Some(text) == value.iter().next()).rev();
                    for row in rows.take(MOST_LOOK_UPS - look_ups) {
                        look_ups += 1;
                        if self.is_cut_value(&batch.slice(row, 1), field.name())? {
                            return Ok(true);
                        }
                    }
                }
            }
        }
        Ok(false)
    }

    /// Whether the last field is a key's, and the start of a live key that a full extract lacks.
    fn is_cut_key(&self, name: &str, value: &ArrayRef) -> Result<bool> {
        let rules = &self.stored.state.rules;
        let column = self.stored.schema.index_of(name)?;
        let is_key = KeyParts::new(rules, &self.stored.schema)?.columns().contains(&column);
        let Some(start) = self.texts(value).filter(|_| is_key && rules.extract == ExtractKind::Full) else {
            return Ok(false);
        };
        let is_hash = is_hashed(self.stored, name);
        let mut longer = HashSet::new();
        let live = Versions::scan(self.stored, Filter::ValidAt(LATEST), &[column], &self.ctx.scratch())?;
        for batch in Rows::all_of(live, self.ctx).batches {
            let Some(texts) = self.texts(batch?.column(0)) else { continue };
            let found = texts.iter().flatten().filter(|text| is_hash || text.starts_with(start.value(0)));
            longer.extend(found.take(MOST_LONGER_KEYS - longer.len()).map(str::to_owned));
        }
        let column = self.applied.schema().index_of(name)?;
        for part in 0..self.applied.parts().len() {
            for batch in self.applied.read(part, &[column], None)? {
                self.texts(batch?.column(0)).iter().flatten().flatten().for_each(|text| _ = longer.remove(text));
            }
        }
        Ok(!longer.is_empty())
    }

    fn texts(&self, values: &ArrayRef) -> Option<StringViewArray> {
        Some(cast::lossless(values, &DataType::Utf8View, self.zone()).ok()?.as_string_view().clone())
    }

    /// Each holds one value.
    fn is_shortened(&self, value: &ArrayRef, stored: &ArrayRef) -> bool {
        let is_same = cast::lossless(value, stored.data_type(), self.zone()).is_ok_and(|value| *value == **stored);
        let text = |values: &ArrayRef| {
            let text = self.texts(values)?.iter().next()?.unwrap_or_default().to_owned();
            // A fraction that was cut has been filled with zeros.
            let is_fraction = values.data_type().is_numeric() && text.contains('.');
            Some(if is_fraction { text.trim_end_matches('0').to_owned() } else { text })
        };
        let is_start = || text(value).zip(text(stored)).is_some_and(|(value, stored)| stored.starts_with(&value));
        // A date or time that is cut may read as any other, as `2026-01-1` and one without its offset do.
        !is_same && stored.is_valid(0) && (stored.data_type().is_temporal() || is_start())
    }
}

fn all_columns(extract: &Extract) -> Vec<usize> {
    (0..extract.schema().fields().len()).collect()
}
