//! What the readers of all formats share: expected columns, and the staging of cells and of typed batches.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Fields, SchemaRef};
use itertools::Itertools;
use parking_lot::Mutex;

use super::column_names::{Expected, Names};
use super::part::{Column, Numbering, Origin, Part, Values};
use super::staged_array::Staged;
use super::text::Cells;
use super::type_inference::TypeInference;
use super::{MAX_COLUMNS, Reading, Unterminated};
use crate::columnar::BATCH_ROWS;
use crate::model::{Error, Event, FileFormat, Mask, ReadOptions, Result, Source};
use crate::values::column_notes::ColumnNotes;
use crate::values::json_text::is_variant;
use crate::values::mask::MaskKey;
use crate::values::seen::Seen;
use crate::values::text_format::{self, TextFormat};
use crate::values::times::Moment;
use crate::values::types::{is_text, leaves};

/// The most rows in a part that is made of batches.
pub const PART_ROWS: usize = 8 * BATCH_ROWS;

/// A struct with more fields is mostly NULLs, and stays text until a batch of it is read.
const EAGER_LEAVES: usize = 32;

/// One opening of one extract.
pub struct ReadContext<'a> {
    pub source: &'a Source,
    pub options: &'a ReadOptions,
    pub reading: &'a Reading<'a>,
    pub names: Names,
    pub mask_key: Option<Arc<MaskKey>>,
    pub unterminated: Mutex<Vec<Unterminated>>,
    text_format: TextFormat,
}

impl<'a> ReadContext<'a> {
    pub fn new(source: &'a Source, reading: &'a Reading<'a>) -> Result<Self> {
        let options = &source.options;
        for format in options.date_format.iter().chain(&options.timestamp_format) {
            if !format.contains('%') || chrono::format::StrftimeItems::new(format).parse().is_err() {
                return Err(Error::config(format!("`{format}` is not a layout of dates or times"))
                    .hint("write it as `strftime` does, such as `%d/%m/%Y` or `%m/%d/%Y %H:%M:%S`"));
            }
        }
        let text_format = TextFormat {
            date_format: options.date_format.clone(),
            // Python's `.%f` is a fraction of a second; chrono's would be a count of nanoseconds.
            timestamp_format: options.timestamp_format.as_ref().map(|format| format.replace(".%f", "%.f")),
            decimal_separator: match options.decimal_separator {
                None | Some('.') => b'.',
                Some(',') => b',',
                Some(other) => return Err(Error::config(format!("`decimal_separator` is `.` or `,`, not `{other}`"))),
            },
            grouped: options.decimal_separator.is_some(),
            ..TextFormat::in_zone(options.timezone.unwrap_or(chrono_tz::UTC))
        };
        let names = Names::new(source, reading)?;
        let hashes = source.columns.iter().any(|column| column.mask == Some(Mask::Hmac));
        let mask_key = hashes.then(MaskKey::from_environment).transpose()?.map(Arc::new);
        Ok(Self { source, options, reading, names, mask_key, unterminated: Mutex::default(), text_format })
    }

    pub fn origin(&self, name: &str) -> Arc<Origin> {
        Arc::new(Origin::new(name, self.text_format.clone()))
    }

    pub fn is_debezium(&self) -> bool {
        self.options.file_format == Some(FileFormat::Debezium)
    }

    pub fn warn(&self, warning: String) {
        (self.reading.observer)(Event::Warning(warning));
    }

    pub fn text_format(&self) -> &TextFormat {
        &self.text_format
    }

    /// How much input a task takes at a time. Its cells and arrays take a few times as much.
    pub fn block_bytes(&self) -> usize {
        (self.reading.scratch.budget().per_task() / 8).clamp(256 << 10, 4 << 20)
    }

    /// How many cells one part may have. Sparse records spread into far more cells than they have bytes.
    pub fn part_cells(&self) -> usize {
        self.block_bytes() / 2
    }

    /// The columns that a file names, which must all differ.
    pub fn header<'n>(&self, origin: &Origin, names: impl IntoIterator<Item = &'n str>) -> Result<Vec<Arc<Expected>>> {
        let names: Vec<_> = names.into_iter().take(MAX_COLUMNS + 1).collect();
        if names.len() > MAX_COLUMNS {
            return Err(too_many_columns().within(&origin.name));
        }
        let columns: Vec<_> = names.iter().enumerate().map(|(at, name)| self.names.expected(name, at)).collect();
        if let Some(key) = columns.iter().map(|column| &column.key).duplicates().next() {
            let twins = names.iter().zip(&columns).filter(|(_, column)| column.key == *key).map(|(name, _)| name);
            return Err(Error::refused(format!("{} has one column twice: `{}`", origin.name, twins.format("` and `")))
                .hint(
                    "names match in any letter case and through `aliases`; rename one in the export, or drop the alias",
                ));
        }
        Ok(columns)
    }

    /// The columns of a file that has types, with what its fields say of their meaning.
    pub fn typed_header(&self, origin: &Origin, fields: &Fields) -> Result<Vec<Arc<Expected>>> {
        let mut header = self.header(origin, fields.iter().map(|field| field.name().as_str()))?;
        for (expected, field) in header.iter_mut().zip(fields) {
            let is_marked = |names: &[&str]| field.metadata().values().any(|name| names.contains(&name.as_str()));
            if is_marked(&["uuid", "arrow.uuid"]) {
                *expected = expected.as_uuid();
            }
            let mut meaning = ColumnNotes::of(field);
            meaning.is_json |= is_marked(&["arrow.json"]) || is_variant(field.data_type());
            // This is how pandas names an index that has no name, and so only numbers the rows.
            meaning.is_unchecked |= field.name().starts_with("__index_level_") && field.data_type().is_integer();
            if meaning.is_json || meaning.is_unchecked {
                *expected = expected.noting(|notes| notes.add_meaning(&meaning));
            }
        }
        Ok(header)
    }

    /// Stages cells in the expected type if they all fit it, and otherwise as text, with what they could be.
    pub fn cells(&self, expected: &Arc<Expected>, cells: Cells, origin: &Origin) -> Result<Column> {
        let staged = |array: &dyn Array| Staged::new(array, self.reading.scratch).map(Values::Staged);
        let noted = (cells.json && !expected.notes.is_json).then(|| expected.noting(|notes| notes.is_json = true));
        let expected = noted.as_ref().unwrap_or(expected);
        let text_format = TextFormat { declared: expected.is_lenient(), ..origin.text_format.clone() };
        // A part that has held no value is text for now, and so would take any.
        let seen = expected.notes.seen.as_ref().filter(|_| expected.declared.is_none() && expected.known.is_some());
        let is_settled = |typed: &ArrayRef| seen.is_none_or(|seen| seen.clone().or(&Seen::of_array(typed)) == *seen);
        let has_codes = cells.has_quoted_fraction && expected.declared.is_none();
        let first =
            cells.iter().flatten().find(|cell| !cell.is_empty()).and_then(|cell| Moment::parse(cell, &text_format));
        let shows_offset = Some(first.is_some_and(|moment| moment.offset.is_some()));
        let inference = match expected.data_type() {
            Some(to) if is_text(to) && seen.is_none() => None,
            Some(to)
                if leaves(to) <= EAGER_LEAVES
                    && !has_codes
                    && let Ok(typed) = text_format::parse(cells.iter(), to, &text_format)
                    && is_settled(&typed) =>
            {
                return Ok(Column { shows_offset, ..Column::new(expected.clone(), staged(&typed)?) });
            }
            to => {
                let json = cells.json || to.is_some_and(DataType::is_nested);
                let inference = TypeInference::of(cells.iter(), json, &text_format);
                Some(if has_codes { inference.into_spelt() } else { inference })
            }
        };
        Ok(Column { inference, shows_offset, ..Column::new(expected.clone(), staged(&cells.to_array()?)?) })
    }

    /// Gives every part that lacks the column `name` this one cell in all its rows, at `position` or at the end.
    pub fn fill(&self, parts: &mut [Part], name: &str, cell: Option<&str>, position: usize) {
        let expected = self.names.expected(name, 0);
        for part in parts.iter_mut().filter(|part| part.columns.iter().all(|c| c.expected.key != expected.key)) {
            let inference = Some(TypeInference::of([cell.map(str::as_bytes)].into_iter(), false, &self.text_format));
            let values = Values::Constant(Arc::new(StringArray::from(vec![cell])));
            let column = Column { inference, ..Column::new(expected.clone(), values) };
            part.columns.insert(position.min(part.columns.len()), column);
        }
    }

    /// Stages typed rows. The last part may be empty, so that the columns are known even if there are no rows.
    pub fn batches(
        &self,
        origin: &Arc<Origin>,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Vec<Part>> {
        let header = self.typed_header(origin, schema.fields())?;
        let mut parts = Vec::new();
        let mut first_row = 1;
        let mut flush = |pieces: Vec<RecordBatch>| -> Result<()> {
            let mut columns = Vec::new();
            for (index, expected) in header.iter().enumerate() {
                let array = compact(pieces.iter().map(|piece| piece.column(index)))?;
                columns.push(Column::new(expected.clone(), Values::Staged(Staged::new(&array, self.reading.scratch)?)));
            }
            let rows = pieces.iter().map(RecordBatch::num_rows).sum();
            let numbering = Numbering::Consecutive("row", first_row);
            parts.push(Part { rows, origin: origin.clone(), numbering, parquet: None, columns });
            first_row += rows as u64;
            Ok(())
        };
        let mut pieces = Vec::new();
        let mut rows = 0;
        let mut bytes = 0;
        for batch in batches {
            let batch = batch?;
            let row_bytes = batch.get_array_memory_size() / batch.num_rows().max(1);
            for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
                if rows >= PART_ROWS || bytes >= 2 * self.block_bytes() {
                    flush(std::mem::take(&mut pieces))?;
                    rows = 0;
                    bytes = 0;
                }
                let count = BATCH_ROWS.min(batch.num_rows() - start);
                pieces.push(batch.slice(start, count));
                rows += count;
                bytes += count * row_bytes;
            }
        }
        flush(if pieces.is_empty() { vec![RecordBatch::new_empty(schema)] } else { pieces })?;
        Ok(parts)
    }
}

pub fn too_many_columns() -> Error {
    Error::refused(format!("it has more than {MAX_COLUMNS} columns, which is the limit"))
        .hint("if that is not so, check `delimiter` or `records_path`")
}

/// Joins arrays into one whose buffers hold nothing else.
pub fn compact<'a>(pieces: impl Iterator<Item = &'a ArrayRef>) -> Result<ArrayRef> {
    let plain = pieces.map(|piece| match piece.data_type() {
        DataType::Dictionary(_, values) => cast(piece, values),
        _ => Ok(piece.clone()),
    });
    let mut pieces: Vec<_> = plain.try_collect()?;
    // Given one array, `concat` would hand it back uncopied.
    pieces.push(pieces[0].slice(0, 0));
    let joined = concat(&pieces.iter().map(AsRef::as_ref).collect_vec())?;
    Ok(match joined.data_type() {
        DataType::Utf8View => Arc::new(joined.as_string_view().gc()),
        DataType::BinaryView => Arc::new(joined.as_binary_view().gc()),
        _ => joined,
    })
}
