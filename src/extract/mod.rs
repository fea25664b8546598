//! Finding extracts, and reading them as Arrow batches in the table's names and types.
//!
//! [`discover`] lists a source as [`Listed`] extracts without reading any data. [`open`] hands each file to its
//! reader in `formats`, which makes [`Part`]s of it: Parquet stays where it is, and everything else is parsed once
//! and staged in scratch space. `resolve` then settles one type for each column over all the parts, and checks that
//! every value fits it. The resulting [`Extract`] converts only the rows and columns that are asked for.

mod column_conversion;
mod column_names;
mod column_type;
mod find;
mod formats;
mod masks;
mod part;
mod read_context;
mod resolve_types;
mod serialized_extract;
mod staged_array;
mod stored_values;
mod text;
mod type_inference;

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Schema, SchemaRef};

pub use find::{Completeness, Listed, discover, discover_with_near_misses};
pub use formats::open_footers;
pub use part::Part;
pub use serialized_extract::ExtractSpec;
pub use staged_array::Staged;
pub use stored_values::{Arrays, StoredValues};

use crate::columnar::{Batches, ParquetFile};
use crate::model::{ColumnSpec, Error, Observer, Result, Source, StoredMasks, same_name};
use crate::storage::{Need, Scratch};
use crate::values::calendar;
use crate::values::leaves::any_leaf;
use column_conversion::ColumnConversion;
use read_context::ReadContext;

/// The most columns that an extract may have.
const MAX_COLUMNS: usize = 10_000;

/// What reading an extract needs besides its source.
pub struct Reading<'a> {
    /// The table's data columns so far; empty at first.
    pub known: &'a Schema,
    pub scratch: &'a Scratch,
    pub observer: &'a Observer,
    /// The entries of `unique_key`. A column that they name is never guessed to be a fraction.
    pub keys: &'a [String],
    pub stored: Option<StoredValues<'a>>,
    /// The table's masks, if the rows go into one.
    pub masks: Option<&'a StoredMasks>,
    /// No message may quote a value, since SQL may make a masked column of it.
    pub hides_values: bool,
    /// Every column is read as text.
    pub is_all_text: bool,
}

impl<'a> Reading<'a> {
    /// For rows that go into no table.
    pub fn new(known: &'a Schema, scratch: &'a Scratch, observer: &'a Observer) -> Self {
        Self { known, scratch, observer, keys: &[], stored: None, masks: None, hides_values: false, is_all_text: false }
    }

    fn is_key(&self, column: &str) -> bool {
        let words = self.keys.iter().flat_map(|key| key.split(|c: char| !c.is_alphanumeric() && c != '_'));
        words.chain(self.keys.iter().map(String::as_str)).any(|word| same_name(word, column))
    }
}

/// An open extract, every value of which is known to fit [`Self::schema`].
pub struct Extract {
    schema: SchemaRef,
    targets: Vec<ColumnConversion>,
    parts: Vec<Part>,
    unterminated: Vec<Unterminated>,
    absent_masks: Vec<String>,
}

/// A text file that does not end with a line end.
pub struct Unterminated {
    pub file: String,
    /// The column of its last field, if that could have been cut short without showing it.
    pub last_column: Option<String>,
}

pub fn open(source: &Source, listed: &Listed, reading: &Reading) -> Result<Extract> {
    listed.require_complete()?;
    let context = ReadContext::new(source, reading)?;
    let parts = match listed.is_delta() {
        true => formats::delta::read(listed, &context),
        false => formats::read(listed, &context),
    };
    let hides_values = reading.hides_values || source.masked_columns().next().is_some();
    let parts = parts.map_err(|error| if hides_values { Error::without_excerpt(error) } else { error })?;
    resolve_types::extract(parts, &context).map_err(|error| {
        let unterminated = context.unterminated.lock();
        let at_fault =
            unterminated.iter().find(|text| text.last_column.is_some() && error.message.starts_with(&text.file));
        let doubt = at_fault
            .map(|text| format!("{} has no final line end, so check first that it is not cut short", text.file));
        listed.placed(error).details(doubt)
    })
}

/// Makes an extract of rows that come from SQL, of which some columns may be `masked`.
pub fn stage(
    label: &str,
    schema: SchemaRef,
    batches: Batches,
    masked: &[ColumnSpec],
    reading: &Reading,
) -> Result<Extract> {
    let source = Source { columns: masked.to_vec(), ..Source::default() };
    let context = ReadContext::new(&source, reading)?;
    resolve_types::extract(context.batches(&context.origin(label), schema, batches)?, &context)
}

impl Extract {
    /// The extract's own columns. One that the table has takes its name, and its type or a widening of it.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The units of parallel work, in file and row order. None is empty.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    pub fn unterminated(&self) -> &[Unterminated] {
        &self.unterminated
    }

    /// The columns with a mask that is new to the table, and that no file has.
    pub fn absent_masks(&self) -> &[String] {
        &self.absent_masks
    }

    pub fn is_hashed(&self, name: &str) -> bool {
        self.targets.iter().any(|target| target.mask_key.is_some() && target.name == name)
    }

    pub fn has_zone(&self, column: usize) -> Option<bool> {
        self.targets.get(column)?.has_zone
    }

    pub fn is_parquet(&self) -> bool {
        self.parts.iter().any(|part| part.parquet.is_some())
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.targets.len()).collect()
    }

    /// Starts to fetch `columns` of a part from an object store. A failure is left for [`Self::read`] to report.
    pub fn prefetch(&self, part: usize, columns: &[usize]) {
        let targets = columns.iter().map(|column| &self.targets[*column]);
        if let Some((file, ranges)) = self.parts[part].remote_ranges(targets) {
            file.prefetch(ranges, Need::Later);
        }
    }

    /// Frees what was fetched of a part that will not be read again, unless other parts share it.
    pub fn forget(&self, part: usize) {
        let part = &self.parts[part];
        if let Some((file, ranges)) = part.remote_ranges(self.targets.iter()).filter(|_| part.is_row_group()) {
            file.forget(ranges);
        }
    }

    /// Reads `columns` of a whole part, or of its ascending `rows`.
    pub fn read(&self, part: usize, columns: &[usize], rows: Option<&[u32]>) -> Result<Batches<'_>> {
        let targets = columns.iter().map(|column| &self.targets[*column]).collect();
        self.parts[part].read(self.schema.project(columns)?.into(), targets, rows)
    }

    /// Gives a column of a part other values, which have the extract's type.
    pub fn replace(&mut self, part: usize, column: usize, values: &ArrayRef, scratch: &Scratch) -> Result<()> {
        let values = staged_array::Staged::new(&read_context::compact([values].into_iter())?, scratch)?;
        let key = &self.targets[column].key;
        if let Some(column) = self.parts[part].columns.iter_mut().find(|column| column.expected.key == *key) {
            column.values = part::Values::Staged(values);
            column.is_converted = true;
        }
        Ok(())
    }

    /// Has a column of a part read as NULL in some ascending `rows`.
    pub fn void(&mut self, part: usize, column: usize, rows: Vec<u32>) {
        let key = &self.targets[column].key;
        if let Some(column) = self.parts[part].columns.iter_mut().find(|column| column.expected.key == *key) {
            column.void_rows = rows;
        }
    }

    pub fn file_of(&self, part: usize) -> &str {
        &self.parts[part].origin.name
    }

    /// `part-0.parquet row 17`, `a.csv line 5`.
    pub fn locate(&self, part: usize, row: u32) -> String {
        self.parts[part].locate(row as usize)
    }

    /// The bounds that a part's file states for an integer column. They may be wrong.
    pub fn stated_bounds(&self, part: usize, column: usize) -> Option<RangeInclusive<i64>> {
        let part = &self.parts[part];
        let (file, span) = part.parquet.as_ref()?;
        let part::Values::Parquet(index, _) = part.unaltered(&self.targets[column])?.values else { return None };
        file.stated_bounds(span.row_group, index)
    }

    /// The file, row group and file column whose chunk decodes to exactly what [`Self::read`] gives for a part.
    pub fn verbatim(&self, part: usize, column: usize) -> Option<(&ParquetFile, usize, usize)> {
        let part = &self.parts[part];
        let target = &self.targets[column];
        let (file, span) = part.parquet.as_ref()?;
        let part::Values::Parquet(index, found) = &part.unaltered(target)?.values else { return None };
        let same = match (found, &target.data_type) {
            (DataType::Timestamp(unit, None), DataType::Timestamp(wanted, Some(_))) => {
                unit == wanted && part.origin.text_format.zone == chrono_tz::UTC
            }
            (found, wanted) => found == wanted,
        };
        let int96 = file.has_int96(*index);
        let keeps_times = !any_leaf(found, calendar::is_time)
            || part.origin.legacy_calendar.is_none() && file.has_usual_times(span.row_group, *index);
        (same && part.is_row_group() && !int96 && keeps_times).then_some((file, span.row_group, *index))
    }
}
