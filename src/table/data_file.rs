//! Reading a data file as rows of its table, whatever columns and types the table had when it was written.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use roaring::RoaringTreemap;

use super::{FileEntry, mask};
use crate::columnar::{Batches, Begun, Chunk, FileWriter, ParquetFile, Seals, Span, cast, types};
use crate::model::{Error, Result};
use crate::storage::{Scratch, with_reconnects};

/// Other writers' row groups can be of any size.
const FOREIGN_SPAN_ROWS: usize = 1 << 17;

#[derive(Clone)]
pub struct DataFile {
    pub entry: FileEntry,
    pub parquet: ParquetFile,
    /// In a file of our own, one for each row group.
    pub spans: Vec<Span>,
    /// Present in files of our own.
    pub seals: Option<Seals>,
    /// The rows that a deletion vector has taken out of the table.
    pub masked: RoaringTreemap,
    /// Where stored dates and zoneless times are, if the table now wants instants of them.
    pub zone: chrono_tz::Tz,
    schema: SchemaRef,
    /// For each of the table's columns, where the file has it.
    positions: Vec<Option<usize>>,
}

impl DataFile {
    pub fn open(entry: &FileEntry, schema: &SchemaRef, scratch: &Scratch) -> Result<Self> {
        let parquet = ParquetFile::open(entry.object(), scratch).map_err(|error| unreadable(entry, error))?;
        let seals =
            entry.is_own().then(|| Seals::of(&parquet)).transpose().map_err(|error| unreadable(entry, error))?;
        let spans = parquet.spans(if entry.is_own() { usize::MAX } else { FOREIGN_SPAN_ROWS }, usize::MAX);
        let stored = parquet.schema().fields();
        let positions = schema.fields().iter().map(|field| types::namesake(stored, field.name())).collect();
        let masked = with_reconnects(|| mask::read_mask(entry))?;
        Ok(Self {
            entry: entry.clone(),
            parquet,
            spans,
            seals,
            masked,
            zone: chrono_tz::UTC,
            schema: schema.clone(),
            positions,
        })
    }

    /// Counts masked rows too.
    pub fn rows(&self) -> u64 {
        self.spans.iter().map(|span| span.rows.len() as u64).sum()
    }

    /// Where the file stores one of the table's columns. One that was added later reads as NULL.
    pub fn position(&self, column: usize) -> Option<usize> {
        self.positions[column]
    }

    /// The least and greatest value of an integer column in a span. Another writer's statistics are not believed.
    pub fn bounds(&self, span: &Span, column: usize) -> Option<RangeInclusive<i64>> {
        self.parquet.stated_bounds(span.row_group, self.position(column).filter(|_| self.entry.is_own())?)
    }

    /// The offsets of a span's masked rows, ascending.
    pub fn masked_in(&self, span: &Span) -> impl Iterator<Item = u32> {
        let (mut masked, rows) = (self.masked.iter(), span.first_row..span.first_row + span.rows.len() as u64);
        masked.advance_to(rows.start);
        masked.take_while(move |row| *row < rows.end).map(move |row| (row - rows.start) as u32)
    }

    /// The offsets of a span's rows that are in the table, or `None` for all of them.
    pub fn unmasked(&self, span: &Span) -> Option<Vec<u32>> {
        let mut masked = self.masked_in(span).peekable();
        masked.peek()?;
        Some((0..span.rows.len() as u32).filter(|row| masked.next_if_eq(row).is_none()).collect())
    }

    /// Reads the table's `columns` for a span's rows that are in the table.
    pub fn read_unmasked(&self, span: &Span, columns: &[usize]) -> Result<Batches<'static>> {
        self.read(span, columns, self.unmasked(span).as_deref())
    }

    /// Reads the table's `columns` for `rows` of a span, or for all its rows, masked or not.
    pub fn read(&self, span: &Span, columns: &[usize], rows: Option<&[u32]>) -> Result<Batches<'static>> {
        let schema = Arc::new(self.schema.project(columns)?);
        let positions: Vec<_> = columns.iter().map(|column| self.positions[*column]).collect();
        let stored: Vec<usize> = positions.iter().flatten().copied().collect();
        let (entry, zone) = (self.entry.clone(), self.zone);
        let batches = self.parquet.read(span, &stored, rows).map_err(|error| unreadable(&entry, error))?;
        Ok(Box::new(batches.map(move |batch| {
            let batch = batch.map_err(|error| unreadable(&entry, error))?;
            let mut stored = batch.columns().iter();
            let columns = schema.fields().iter().zip(&positions).map(|(field, position)| {
                match position.and_then(|_| stored.next()) {
                    Some(values) => cast::lossless(values, field.data_type(), zone).map_err(|misfit| {
                        let (name, kind) = (field.name(), types::type_name(field.data_type()));
                        Error::refused(format!(
                            "the stored value `{}` of column `{name}` is not a {kind}",
                            misfit.value
                        ))
                        .details([entry.place().to_string()])
                        .hint("nothing was written; choose a `data_type` that holds every stored value")
                    }),
                    None => Ok(new_null_array(field.data_type(), batch.num_rows())),
                }
            });
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &options)?)
        })))
    }

    /// Fails unless a span fits its checksum. Another writer's file has none.
    pub fn check(&self, span: &Span) -> Result<()> {
        let checked = self.seals.as_ref().map_or(Ok(()), |seals| seals.check(&self.parquet, span.row_group));
        checked.map_err(|error| unreadable(&self.entry, error))
    }

    /// Copies a span's first `leaves` chunks.
    pub fn begin_copy(&self, span: &Span, leaves: usize, to: &mut FileWriter) -> Result<Begun> {
        to.begin_copy(&self.parquet, span.row_group, leaves).map_err(|error| unreadable(&self.entry, error))
    }

    /// The span's other chunks, provided that it fits its checksum.
    pub fn checked_rest(&self, span: &Span, begun: &Begun) -> Result<Vec<Chunk>> {
        let seals = self.seals.as_ref().ok_or_else(|| Error::internal("another writer's file was copied"))?;
        begun.checked_rest(&self.parquet, seals, span.row_group).map_err(|error| unreadable(&self.entry, error))
    }

    /// The table's columns that the file stores, in the file's order, provided that they need no conversion.
    pub fn stored_schema(&self) -> Option<Schema> {
        let fields = self.parquet.schema().fields().iter().map(|stored| {
            let field = self.schema.field_with_name(stored.name()).ok()?;
            let is_same = types::as_stored(stored.data_type()).is_ok_and(|stored| stored == *field.data_type());
            is_same.then(|| Field::new(field.name(), field.data_type().clone(), true))
        });
        fields.collect::<Option<Vec<_>>>().map(Schema::new)
    }
}

/// The advice for a bad extract does not fit a bad data file.
fn unreadable(entry: &FileEntry, error: Error) -> Error {
    if error.kind != crate::model::ErrorKind::Refused {
        return error;
    }
    Error::refused(format!("the table's data file {} is missing or damaged", entry.place()))
        .details([error.message])
        .hint("nothing was written; restore the file from a backup, or `lakesnap rollback` to a version without it")
}
