//! Reading a data file as rows of its table, whatever columns and types the table had when it was written.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions, TimestampMicrosecondArray, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef, TimestampMicrosecondType};
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::Xxh3Default;

use super::uncommitted_files::PendingWrite;
use super::{FileEntry, Layout, deletion_vector};
use crate::columnar::{Batches, Chunk, FileChecksums, FileWriter, ParquetFile, Span};
use crate::model::{Error, Micros, Result};
use crate::parallel::for_each_request;
use crate::storage::{Need, Scratch};
use crate::values::text_format::TextFormat;
use crate::values::{cast, types};

/// Other writers' row groups can be of any size.
const FOREIGN_SPAN_ROWS: usize = 1 << 17;

#[derive(Clone)]
pub struct DataFile {
    pub entry: FileEntry,
    pub parquet: ParquetFile,
    /// In a file of our own, one for each row group.
    pub spans: Vec<Span>,
    /// Present in files of our own.
    pub checksums: Option<FileChecksums>,
    /// The rows that a deletion vector has taken out of the table.
    pub removed_rows: RoaringTreemap,
    /// Where stored dates and zoneless times are, if the table now wants instants of them.
    pub zone: chrono_tz::Tz,
    schema: SchemaRef,
    /// For each of the table's columns, where the file has it.
    positions: Vec<Option<usize>>,
    reopened: Option<Arc<Reopened>>,
}

/// Rows that read as open, whatever end they are stored with.
struct Reopened {
    rows: RoaringTreemap,
    /// The name of the column of ends, and its value in an open version.
    column: String,
    mark: Option<Micros>,
}

impl Reopened {
    /// `numbers` gives those of the batch's rows.
    fn apply(&self, batch: RecordBatch, numbers: &mut impl Iterator<Item = u64>) -> Result<RecordBatch> {
        let Ok(column) = batch.schema_ref().index_of(&self.column) else { return Ok(batch) };
        let (schema, mut columns, _) = batch.into_parts();
        let ends = columns[column].as_primitive::<TimestampMicrosecondType>().iter().zip(numbers);
        let ends = ends.map(|(end, row)| if self.rows.contains(row) { self.mark } else { end });
        columns[column] = Arc::new(ends.collect::<TimestampMicrosecondArray>().with_timezone("UTC"));
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

impl DataFile {
    pub fn open(entry: &FileEntry, schema: &SchemaRef, scratch: &Scratch) -> Result<Self> {
        entry.upload.iter().try_for_each(PendingWrite::wait)?;
        let parquet = ParquetFile::open(entry.object(), scratch).map_err(|error| unreadable(entry, error))?;
        let checksums = entry
            .is_own()
            .then(|| FileChecksums::of(&parquet))
            .transpose()
            .map_err(|error| unreadable(entry, error))?;
        let spans = parquet.spans(if entry.is_own() { usize::MAX } else { FOREIGN_SPAN_ROWS }, usize::MAX);
        let stored = &parquet.schema().fields().clone();
        let exact = types::positions(stored);
        let find = |name: &str| exact.get(name).copied().or_else(|| types::find_field(stored, name));
        let positions = schema.fields().iter().map(|field| find(field.name())).collect();
        let removed_rows = deletion_vector::read_deletion_vector(entry)?;
        Ok(Self {
            entry: entry.clone(),
            parquet,
            spans,
            checksums,
            removed_rows,
            zone: chrono_tz::UTC,
            schema: schema.clone(),
            positions,
            reopened: None,
        })
    }

    /// The same file with all but these `rows` masked, and without the spans that have none.
    pub(super) fn restricted_to(mut self, rows: &RoaringTreemap) -> Self {
        self.removed_rows.insert_range(0..self.rows());
        self.removed_rows -= rows;
        let spans = self.spans.iter().filter(|span| self.removed_in(span).count() < span.rows.len());
        self.spans = spans.cloned().collect();
        self
    }

    /// The same file, in which these `rows` read as open.
    pub(super) fn reopening(mut self, rows: RoaringTreemap, layout: &Layout) -> Self {
        let column = layout.schema.field(layout.valid_to).name().clone();
        self.reopened = (!rows.is_empty()).then(|| Arc::new(Reopened { rows, column, mark: layout.valid_to_current }));
        self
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
    pub fn removed_in(&self, span: &Span) -> impl Iterator<Item = u32> {
        let mut removed_rows = self.removed_rows.iter();
        let rows = span.first_row..span.first_row + span.rows.len() as u64;
        removed_rows.advance_to(rows.start);
        removed_rows.take_while(move |row| *row < rows.end).map(move |row| (row - rows.start) as u32)
    }

    /// The offsets of a span's rows that are in the table, or `None` for all of them.
    pub fn remaining_rows(&self, span: &Span) -> Option<Vec<u32>> {
        let mut removed_rows = self.removed_in(span).peekable();
        removed_rows.peek()?;
        Some((0..span.rows.len() as u32).filter(|row| removed_rows.next_if_eq(row).is_none()).collect())
    }

    /// Reads the table's `columns` for a span's rows that are in the table.
    pub fn read_remaining(&self, span: &Span, columns: &[usize]) -> Result<Batches<'static>> {
        self.read(span, columns, self.remaining_rows(span).as_deref())
    }

    /// Reads the table's `columns` for `rows` of a span, or for all its rows, masked or not. They must fit their checksums.
    pub fn read(&self, span: &Span, columns: &[usize], rows: Option<&[u32]>) -> Result<Batches<'static>> {
        let batches = self.read_stored(span, columns, rows)?;
        let Some(reopened) = self.reopened.clone() else { return Ok(batches) };
        let offsets = rows.map_or_else(|| (0..span.rows.len() as u32).collect(), <[u32]>::to_vec);
        let first_row = span.first_row;
        let mut numbers = offsets.into_iter().map(move |offset| first_row + u64::from(offset));
        Ok(Box::new(batches.map(move |batch| reopened.apply(batch?, &mut numbers))))
    }

    fn read_stored(&self, span: &Span, columns: &[usize], rows: Option<&[u32]>) -> Result<Batches<'static>> {
        let schema = Arc::new(self.schema.project(columns)?);
        let positions: Vec<_> = columns.iter().map(|column| self.positions[*column]).collect();
        let stored: Vec<usize> = positions.iter().flatten().copied().collect();
        self.check_columns(span, &stored)?;
        let entry = self.entry.clone();
        // Stored text is converted only where its column was given a type.
        let text_format = TextFormat { declared: true, ..TextFormat::in_zone(self.zone) };
        let batches = self.parquet.read(span, &stored, rows).map_err(|error| unreadable(&entry, error))?;
        Ok(Box::new(batches.map(move |batch| {
            let batch = batch.map_err(|error| unreadable(&entry, error))?;
            let mut stored = batch.columns().iter();
            let columns = schema.fields().iter().zip(&positions).map(|(field, position)| {
                match position.and_then(|_| stored.next()) {
                    Some(values) => cast::spelled(values, field.data_type(), &text_format).map_err(|cast_error| {
                        let name = field.name();
                        let kind = types::type_name(field.data_type());
                        Error::refused(format!(
                            "the stored value `{}` of column `{name}` is not a {kind}",
                            cast_error.value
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

    /// Fails unless a whole span fits its checksums. Another writer's file has none.
    pub fn check(&self, span: &Span) -> Result<()> {
        self.check_columns(span, &(0..self.parquet.schema().fields().len()).collect::<Vec<_>>())
    }

    /// `stored` are positions in the file.
    fn check_columns(&self, span: &Span, stored: &[usize]) -> Result<()> {
        let Some(checksums) = &self.checksums else { return Ok(()) };
        let checked = checksums.check(&self.parquet, span.row_group, self.parquet.leaves(stored));
        checked.map_err(|error| unreadable(&self.entry, error))
    }

    /// Starts to fetch a span's `columns`, and perhaps its fingerprints, from an object store.
    pub fn prefetch(&self, span: &Span, columns: &[usize], with_fingerprints: bool) {
        if self.entry.folder.is_local() {
            return;
        }
        let stored: Vec<_> = columns.iter().filter_map(|column| self.positions[*column]).collect();
        let checksums = self.checksums.as_ref().filter(|_| with_fingerprints);
        let block = checksums.and_then(|checksums| checksums.block_range(&self.parquet, span.row_group));
        self.parquet
            .prefetch(self.parquet.column_ranges(span.row_group, &stored).into_iter().chain(block), Need::Later);
    }

    /// Frees what was fetched of a span of our own. Another writer's spans may share a row group.
    pub fn forget_span(&self, span: &Span) {
        if let Some(checksums) = self.checksums.as_ref().filter(|_| !self.entry.folder.is_local()) {
            let columns: Vec<_> = (0..self.parquet.schema().fields().len()).collect();
            self.parquet.forget(self.parquet.column_ranges(span.row_group, &columns));
            checksums.forget(span.row_group);
        }
    }

    /// Frees what is cached of the file, which will not be read again soon.
    pub fn forget(&self) {
        self.parquet.forget(Some(0..self.entry.size()));
        self.entry.place().forget();
    }

    /// Whether two of the table's columns, of one type, are known to hold the same values in a span.
    pub fn are_equal(&self, span: &Span, columns: [usize; 2]) -> bool {
        let leaf = |column| {
            let position = self.position(column).filter(|_| self.stores_as_is(column))?;
            self.parquet.leaves(&[position]).pop()
        };
        let (Some(checksums), [Some(first), Some(second)]) = (&self.checksums, columns.map(leaf)) else { return false };
        checksums.are_equal(span.row_group, [first, second])
    }

    /// Equal for two spans that hold the same rows in the same order, but for the table's columns in `tail`.
    pub fn body_id(&self, span: &Span, tail: &[usize]) -> u128 {
        let mut hasher = Xxh3Default::new();
        let tail = self.parquet.leaves(&tail.iter().filter_map(|column| self.position(*column)).collect::<Vec<_>>());
        match self.checksums.as_ref().filter(|checksums| checksums.cover_each_chunk()) {
            Some(checksums) => {
                let leaves = self.parquet.footer().file_metadata().schema_descr().columns().iter();
                for (leaf, (column, checksum)) in leaves.zip(checksums.of_chunks(span.row_group)).enumerate() {
                    hasher.update(column.path().string().as_bytes());
                    hasher.update(&if tail.contains(&leaf) { 0 } else { *checksum }.to_le_bytes());
                }
            }
            None => hasher.update(format!("{} {}", self.entry.add.path, span.first_row).as_bytes()),
        }
        hasher.digest128()
    }

    pub fn is_of_format_1(&self) -> bool {
        self.checksums.as_ref().is_some_and(|checksums| !checksums.cover_each_chunk())
    }

    /// Whether [`Self::append_to`] can copy it.
    pub fn can_be_copied(&self) -> bool {
        let has_checksums = self.checksums.as_ref().is_some_and(FileChecksums::cover_each_chunk);
        has_checksums && self.removed_rows.is_empty() && self.stored_schema().is_some()
    }

    /// Adds its row groups to a new file of its [stored schema](Self::stored_schema).
    pub fn append_to(&self, writer: &mut FileWriter) -> Result<()> {
        let checksums = self.checksums.as_ref().ok_or_else(|| Error::internal("another writer's file was copied"))?;
        writer.append_file(&self.parquet, checksums).map_err(|error| unreadable(&self.entry, error))
    }

    /// The checked chunk of one of the table's columns, if it could stand in another file of the table as it is.
    pub fn chunk(&self, span: &Span, column: usize) -> Result<Option<Chunk>> {
        let checksums = self.checksums.as_ref().filter(|checksums| checksums.cover_each_chunk());
        let is_plain = self.stores_as_is(column) && !self.schema.field(column).data_type().is_nested();
        let leaf = self.parquet.leaves(self.position(column).filter(|_| is_plain).as_slice()).pop();
        let chunk =
            checksums.zip(leaf).map(|(checksums, leaf)| checksums.checked_chunk(&self.parquet, span.row_group, leaf));
        chunk.transpose().map_err(|error| unreadable(&self.entry, error))
    }

    /// Whether the file stores one of the table's columns in the table's type.
    pub fn stores_as_is(&self, column: usize) -> bool {
        let stored = self.position(column).map(|position| self.parquet.schema().field(position).data_type());
        stored.is_some_and(|stored| types::as_stored(stored).as_ref() == Ok(self.schema.field(column).data_type()))
    }

    /// The table's columns that the file stores, in the file's order, provided that they need no conversion.
    pub fn stored_schema(&self) -> Option<Schema> {
        let in_table = types::positions(self.schema.fields());
        let fields = self.parquet.schema().fields().iter().map(|stored| {
            let field = self.schema.field(*in_table.get(stored.name().as_str())?);
            let is_same = types::as_stored(stored.data_type()).is_ok_and(|stored| stored == *field.data_type());
            is_same.then(|| Field::new(field.name(), field.data_type().clone(), true))
        });
        fields.collect::<Option<Vec<_>>>().map(Schema::new)
    }
}

/// Opens some of a table's files, or does other work that starts so, on many at a time.
pub fn open_each<'a, R: Send>(
    entries: impl IntoIterator<Item = &'a FileEntry>,
    open: impl Fn(&'a FileEntry) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let entries: Vec<_> = entries.into_iter().collect();
    let is_remote = entries.iter().any(|entry| !entry.folder.is_local());
    for_each_request(entries.into_iter(), is_remote, open)
}

/// The advice for a bad extract does not fit a bad data file.
fn unreadable(entry: &FileEntry, error: Error) -> Error {
    if error.kind != crate::model::ErrorKind::Refused {
        return error;
    }
    Error::refused(format!("the table's data file {} is missing or damaged", entry.place()))
        .details([error.message])
        .hint("nothing was written; restore the file from a backup, or return to a commit without it with the `rollback` command")
}
