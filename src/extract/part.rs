//! A run of rows from one file: where its values are, how they become batches, and how to point at one.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{nullif, take};
use arrow::datatypes::{DataType, SchemaRef, UInt32Type};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::column_conversion::ColumnConversion;
use super::column_names::Expected;
use super::staged_array::Staged;
use super::type_inference::TypeInference;
use crate::columnar::{Batches, ParquetFile, Span, batch_rows};
use crate::model::{Error, Result};
use crate::values::calendar::{self, LegacyCalendar};
use crate::values::leaves::any_leaf;
use crate::values::seen::Seen;
use crate::values::text_format::TextFormat;
use crate::values::{cast, types};

/// A unit of parallel work.
pub struct Part {
    pub rows: usize,
    pub(super) origin: Arc<Origin>,
    pub(super) numbering: Numbering,
    pub(super) parquet: Option<(ParquetFile, Span)>,
    /// In the file's order until the extract is resolved, and from then on by key.
    pub(super) columns: Vec<Column>,
}

/// The file or query that parts come from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Origin {
    pub name: String,
    pub text_format: TextFormat,
    /// Whether a delimited file's numbers show its decimal separator, where either was possible.
    pub shows_separator: bool,
    pub legacy_calendar: Option<LegacyCalendar>,
}

impl Origin {
    pub fn new(name: &str, text_format: TextFormat) -> Self {
        Self { name: name.to_owned(), text_format, shows_separator: false, legacy_calendar: None }
    }
}

pub(super) enum Numbering {
    /// What a row is called, and the number of the first, from 1.
    Consecutive(&'static str, u64),
    /// What a row is called, a base, and each row's distance from it.
    Listed(&'static str, u64, Staged),
}

pub(super) struct Column {
    pub expected: Arc<Expected>,
    pub values: Values,
    /// For cells of a text format that are still text: what they could be read as.
    pub inference: Option<TypeInference>,
    /// For cells of a text format: whether the first is a time that says how far it is from UTC.
    pub shows_offset: Option<bool>,
    /// Whether it is there only if it holds a value somewhere, as after a trailing delimiter.
    pub optional: bool,
    /// Its values are those that the table gets, and so are not hashed again.
    pub is_converted: bool,
    /// The rows, ascending, in which it has been erased.
    pub void_rows: Vec<u32>,
}

pub(super) enum Values {
    Staged(Staged),
    /// One value for every row.
    Constant(ArrayRef),
    /// A column of the part's Parquet file.
    Parquet(usize, DataType),
}

impl Column {
    pub fn new(expected: Arc<Expected>, values: Values) -> Self {
        Self {
            expected,
            values,
            inference: None,
            shows_offset: None,
            optional: false,
            is_converted: false,
            void_rows: Vec::new(),
        }
    }

    pub fn data_type(&self) -> &DataType {
        match &self.values {
            Values::Staged(staged) => staged.data_type(),
            Values::Constant(value) => value.data_type(),
            Values::Parquet(_, data_type) => data_type,
        }
    }
}

/// Where one requested column's batches come from.
enum Feed<'a> {
    Whole(ArrayRef),
    Constant(&'a ArrayRef),
    Decoded(usize),
}

impl Part {
    /// About how many bytes of a Parquet file it takes. A staged part is small.
    pub fn stored_bytes(&self) -> usize {
        self.parquet.as_ref().map_or(0, |(file, span)| file.stored_bytes(span))
    }

    /// About how much memory it takes to know its file and the file's columns, apart from any values.
    pub(super) fn file_overhead(&self) -> usize {
        const FILE_BYTES: usize = 3 << 10;
        const COLUMN_BYTES: usize = 900;
        let footer = self.parquet.as_ref().map_or(0, |(file, _)| file.footer().memory_size());
        FILE_BYTES + self.columns.len() * COLUMN_BYTES + footer
    }

    pub(super) fn column(&self, key: &str) -> Option<&Column> {
        self.columns.binary_search_by(|column| column.expected.key.as_str().cmp(key)).ok().map(|at| &self.columns[at])
    }

    /// The column, unless a mask or an erasure gives it other values than its file has.
    pub(super) fn unaltered(&self, target: &ColumnConversion) -> Option<&Column> {
        self.column(&target.key).filter(|column| target.mask_key.is_none() && column.void_rows.is_empty())
    }

    pub(super) fn locate(&self, row: usize) -> String {
        let name = &self.origin.name;
        match &self.numbering {
            Numbering::Consecutive(noun, first) => format!("{name} {noun} {}", first + row as u64),
            Numbering::Listed(noun, base, distances) => distances.load().map_or(name.clone(), |distances| {
                format!("{name} {noun} {}", base + u64::from(distances.as_primitive::<UInt32Type>().value(row)))
            }),
        }
    }

    /// Its file and where the `targets` are in that, if it is read from an object store.
    pub(super) fn remote_ranges<'a>(
        &self,
        targets: impl Iterator<Item = &'a ColumnConversion>,
    ) -> Option<(&ParquetFile, Vec<Range<u64>>)> {
        let (file, span) = self.parquet.as_ref().filter(|(file, _)| !file.object().place.is_local())?;
        let in_file = targets.filter_map(|target| match self.column(&target.key)?.values {
            Values::Parquet(index, _) => Some(index),
            _ => None,
        });
        Some((file, file.column_ranges(span.row_group, &in_file.collect_vec())))
    }

    /// Whether it is a whole row group of a Parquet file.
    pub(super) fn is_row_group(&self) -> bool {
        let rows_of = |(file, span): &(ParquetFile, Span)| file.footer().row_group(span.row_group).num_rows();
        self.parquet.as_ref().map(rows_of) == Some(self.rows as i64)
    }

    pub(super) fn read<'a>(
        &'a self,
        schema: SchemaRef,
        targets: Vec<&'a ColumnConversion>,
        rows: Option<&[u32]>,
    ) -> Result<Batches<'a>> {
        let mut feeds = Vec::new();
        let mut in_file = Vec::new();
        for target in &targets {
            let Some(column) = self.column(&target.key) else {
                feeds.push(None);
                continue;
            };
            let feed = match &column.values {
                Values::Staged(staged) => Feed::Whole(staged.load()?),
                Values::Constant(value) => Feed::Constant(value),
                Values::Parquet(index, _) => {
                    in_file.push(*index);
                    Feed::Decoded(in_file.len() - 1)
                }
            };
            feeds.push(Some((column, feed)));
        }
        let total = rows.map_or(self.rows, <[u32]>::len);
        let decoded: Batches = match &self.parquet {
            Some((file, span)) if !in_file.is_empty() && total > 0 => file.read(span, &in_file, rows)?,
            _ => {
                let step = batch_rows(targets.iter().map(|target| types::leaves(&target.data_type)).sum(), 0);
                Box::new((0..total).step_by(step).map(move |start| {
                    batch_of(Arc::new(arrow::datatypes::Schema::empty()), Vec::new(), step.min(total - start))
                }))
            }
        };
        let chosen = rows.filter(|_| total < self.rows).map(|rows| UInt32Array::from(rows.to_vec()));
        let mut done = 0;
        Ok(Box::new(decoded.map(move |decoded| {
            let decoded = decoded?;
            let start = done;
            let count = decoded.num_rows();
            done += count;
            let row_of = |at: usize| chosen.as_ref().map_or(start + at, |rows| rows.value(start + at) as usize);
            let columns = feeds.iter().zip(&targets).map(|(feed, target)| {
                let Some((column, feed)) = feed else { return Ok(new_null_array(target.stored_type(), count)) };
                let convert = |array: &ArrayRef| match column.is_converted {
                    true => Ok(arrow::compute::cast(array, target.stored_type())?),
                    false => self.convert(array, target, row_of),
                };
                let values = match (feed, &chosen) {
                    (Feed::Whole(array), None) => convert(&array.slice(start, count))?,
                    (Feed::Whole(array), Some(rows)) => convert(&take(array, &rows.slice(start, count), None)?)?,
                    (Feed::Constant(value), _) => take(&convert(value)?, &UInt32Array::from(vec![0; count]), None)?,
                    (Feed::Decoded(index), _) => convert(decoded.column(*index))?,
                };
                if column.void_rows.is_empty() {
                    return Ok(values);
                }
                let is_void = |at: usize| column.void_rows.binary_search(&(row_of(at) as u32)).is_ok();
                Ok(nullif(&values, &BooleanBuffer::collect_bool(count, is_void).into())?)
            });
            batch_of(schema.clone(), columns.try_collect::<_, _, Error>()?, count)
        })))
    }

    fn convert(
        &self,
        array: &ArrayRef,
        target: &ColumnConversion,
        row_of: impl Fn(usize) -> usize,
    ) -> Result<ArrayRef> {
        let mut text_format = Cow::Borrowed(&self.origin.text_format);
        if target.declared || target.date_order.is_some() {
            let text_format = text_format.to_mut();
            text_format.declared = target.declared;
            text_format.date_order = target.date_order;
        }
        let refusal = |value: &str, row| target.refusal(value, &self.locate(row_of(row)), &text_format);
        let rebased = self.origin.legacy_calendar.map(|calendar| calendar.rebase(array));
        let array = rebased.as_ref().unwrap_or(array);
        // A hash is of the text that a value has in its own type, unless the column has another.
        let own_type = target.mask_key.as_ref().filter(|_| types::is_text(&target.data_type));
        let own_type = own_type.and_then(|_| types::storable(array.data_type()).ok());
        let data_type = own_type.as_ref().unwrap_or(&target.data_type);
        let converted = cast::spelled(array, data_type, &text_format);
        let mut converted = converted.map_err(|misfit| refusal(&misfit.value, misfit.row))?;
        if any_leaf(data_type, calendar::is_time) {
            converted = calendar::all_within_years(&converted)
                .map_err(|row| target.outside_years(&self.locate(row_of(row))))?;
        }
        target.mask_key.as_ref().map_or_else(|| Ok(converted.clone()), |key| key.hash(&converted))
    }

    /// Which parts of one of its columns hold values.
    pub(super) fn seen(&self, column: &Column) -> Result<Seen> {
        Ok(match (&column.inference, &column.values, &self.parquet) {
            (Some(inference), ..) => inference.seen(),
            (_, Values::Staged(staged), _) => Seen::of_array(&staged.load()?),
            (_, Values::Parquet(index, _), Some((file, span))) => file.seen(span.row_group, *index),
            _ => Seen::all_of(column.data_type()),
        })
    }
}

fn batch_of(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(rows)))?)
}
