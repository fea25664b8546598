//! Reading chosen versions of a table.
//!
//! Statistics rule out files and then row groups. In the rest, the filter's columns are read first, and the other
//! columns only for the rows that pass.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;

use super::keys::SelectedKeys;
use crate::columnar::{Batches, Span, compact};
use crate::model::{Micros, Result};
use crate::sql::Scan;
use crate::storage::Scratch;
use crate::table::{Contents, DataFile, FileEntry, Layout, is_tombstone, open_each};
use crate::values::cast;

/// The moment at which exactly the open versions are valid.
pub const LATEST: Micros = Micros::MAX;

/// Which versions to read. All but the first two leave tombstones out.
#[derive(Clone)]
pub enum Filter {
    All,
    Of(Arc<SelectedKeys>),
    ValidAt(Micros),
    /// Valid at the first moment, and not at the second.
    ValidOnlyAt(Micros, Micros),
    Closed,
    StartedSince(Micros),
}

/// Some columns of the versions that pass a filter.
pub struct Versions {
    contents: Arc<Contents>,
    layout: Layout,
    filter: Filter,
    /// Positions in the table.
    columns: Vec<usize>,
    schema: SchemaRef,
    parts: Vec<(Arc<DataFile>, Span)>,
    scratch: Scratch,
}

impl Versions {
    pub fn scan(
        contents: &Arc<Contents>,
        filter: Filter,
        columns: &[usize],
        scratch: &Scratch,
    ) -> Result<Arc<dyn Scan>> {
        let layout = contents.layout()?;
        match filter {
            Filter::ValidAt(time) => contents.state.check_horizon(time)?,
            Filter::ValidOnlyAt(time, other) => contents.state.check_horizon(time.min(other))?,
            _ => {}
        }
        let files = contents.files.iter().filter(|entry| filter.may_pass(&layout, &Statistics::File(entry)));
        let files = open_each(files, |entry| DataFile::open(entry, &contents.schema, scratch).map(Arc::new))?;
        let mut parts = Vec::new();
        for file in files {
            let may_pass = |span: &&Span| filter.may_pass(&layout, &Statistics::RowGroup(&file, span.row_group));
            parts.extend(file.spans.iter().filter(may_pass).map(|span| (file.clone(), span.clone())));
        }
        let schema = Arc::new(contents.schema.project(columns)?);
        let columns = columns.to_vec();
        Ok(Arc::new(Self {
            contents: contents.clone(),
            layout,
            filter,
            columns,
            schema,
            parts,
            scratch: scratch.clone(),
        }))
    }

    /// The table's columns that the filter reads.
    fn filter_columns(&self) -> Vec<usize> {
        let Layout { valid_from, valid_to, is_deleted, .. } = self.layout;
        match &self.filter {
            Filter::All => Vec::new(),
            Filter::Of(keys) => keys.columns().to_vec(),
            _ => [valid_from, valid_to].into_iter().chain(is_deleted).collect(),
        }
    }

    /// The rows of a span that pass, or `None` for all of them.
    fn passing(&self, file: &DataFile, span: &Span) -> Result<Option<Vec<u32>>> {
        if matches!(self.filter, Filter::All) {
            return Ok(file.remaining_rows(span));
        }
        let mut rows = Vec::new();
        let mut first = 0;
        for batch in file.read(span, &self.filter_columns(), None)? {
            let batch = batch?;
            self.filter.select(&self.layout, &batch, |row| rows.push(first + row as u32))?;
            first += batch.num_rows() as u32;
        }
        if !file.removed_rows.is_empty() {
            rows.retain(|row| !file.removed_rows.contains(span.first_row + u64::from(*row)));
        }
        Ok(Some(rows))
    }
}

impl Scan for Versions {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn parts(&self) -> usize {
        self.parts.len()
    }

    fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>> {
        let (file, span) = &self.parts[part];
        let columns: Vec<_> = columns.iter().map(|column| self.columns[*column]).collect();
        match self.passing(file, span)? {
            Some(rows) if rows.is_empty() => Ok(Box::new(std::iter::empty())),
            Some(rows) if rows.len() < span.rows.len() / 2 && !columns.is_empty() => {
                Ok(Box::new(file.read(span, &columns, Some(&rows))?.map(|batch| compact(&batch?))))
            }
            rows => file.read(span, &columns, rows.as_deref()),
        }
    }

    fn prefetch(&self, part: usize, columns: &[usize]) {
        let (file, span) = &self.parts[part];
        let mut needed = self.filter_columns();
        // A span whose statistics fit a time mostly has such a version. One whose statistics fit a key seldom has.
        if !matches!(self.filter, Filter::Of(_)) {
            needed.extend(columns.iter().map(|column| self.columns[*column]));
        }
        file.prefetch(span, &needed, false);
    }

    fn forget(&self, part: usize) {
        let (file, span) = &self.parts[part];
        file.forget_span(span);
    }

    fn as_of(&self, time: Micros) -> Result<Option<Arc<dyn Scan>>> {
        Self::scan(&self.contents, Filter::ValidAt(time), &self.layout.data, &self.scratch).map(Some)
    }
}

impl Filter {
    /// Calls `keep` with each row that passes. `batch` has the columns that [`Versions::passing`] reads.
    fn select(&self, layout: &Layout, batch: &RecordBatch, mut keep: impl FnMut(usize)) -> Result<()> {
        if let Self::Of(keys) = self {
            return keys.matches(batch).map(|matches| matches.set_indices().for_each(keep));
        }
        let times = |column: usize| batch.column(column).as_primitive::<TimestampMicrosecondType>();
        let flags = batch.columns().get(2).map(AsArray::as_string_view);
        for (row, (start, end)) in times(0).values().iter().zip(times(1)).enumerate() {
            let end = layout.end(end);
            let is_valid_at = |time: Micros| *start <= time && end.is_none_or(|end| time < end);
            let passes = match *self {
                Self::ValidAt(time) => is_valid_at(time),
                Self::ValidOnlyAt(time, other) => is_valid_at(time) && !is_valid_at(other),
                Self::Closed => end.is_some(),
                Self::StartedSince(time) => *start >= time,
                Self::All | Self::Of(_) => true,
            };
            if passes && !is_tombstone(flags, row) {
                keep(row);
            }
        }
        Ok(())
    }

    /// False only when the statistics show that no row passes.
    fn may_pass(&self, layout: &Layout, statistics: &Statistics) -> bool {
        let times = |column| {
            let bounds = statistics.bounds(layout, column);
            let bounds = bounds.as_ref().map(|bounds| bounds.as_primitive::<TimestampMicrosecondType>().values());
            bounds.map_or((Micros::MIN, Micros::MAX), |bounds| (bounds[0], bounds[1]))
        };
        let (first_start, last_start) = times(layout.valid_from);
        let (first_end, last_end) = times(layout.valid_to);
        let nulls = statistics.nulls(layout, layout.valid_to);
        let may_be_open = nulls.is_none_or(|(nulls, _)| nulls > 0)
            || layout.valid_to_current.is_some_and(|current| current <= last_end)
            || layout.end(Some(last_end)).is_none();
        let may_be_closed = nulls.is_none_or(|(nulls, rows)| nulls < rows) && layout.end(Some(first_end)).is_some();
        let may_be_valid_at = |time| first_start <= time && (may_be_open || time < last_end);
        match *self {
            Self::All => true,
            Self::Of(ref keys) => keys.may_lie_within(|column| statistics.bounds(layout, column)),
            Self::ValidAt(time) => may_be_valid_at(time),
            Self::ValidOnlyAt(time, other) => {
                may_be_valid_at(time) && (other < last_start || may_be_closed && first_end <= other)
            }
            Self::Closed => may_be_closed,
            Self::StartedSince(time) => time <= last_start,
        }
    }
}

/// What is known of some rows without reading them. Another writer's statistics are not believed.
enum Statistics<'a> {
    File(&'a FileEntry),
    RowGroup(&'a DataFile, usize),
}

impl Statistics<'_> {
    /// Two values of the column's type, between which all of its values lie.
    fn bounds(&self, layout: &Layout, column: usize) -> Option<ArrayRef> {
        let field = layout.schema.field(column);
        let bounds: ArrayRef = match self {
            Self::File(entry) => {
                let known = entry.statistics()?;
                let bounds = [known.min_values.get(field.name())?, known.max_values.get(field.name())?];
                let text = |bound: &serde_json::Value| bound.as_str().map_or_else(|| bound.to_string(), str::to_owned);
                Arc::new(StringViewArray::from_iter_values(bounds.map(text)))
            }
            Self::RowGroup(file, row_group) => {
                let converter = converter(file, column)?;
                let group = [file.parquet.footer().row_group(*row_group)];
                let low = converter.row_group_mins(group).ok()?;
                let high = converter.row_group_maxes(group).ok()?;
                let is_as_stored = low.data_type() == field.data_type();
                arrow::compute::concat(&[&low, &high]).ok().filter(|_| is_as_stored)?
            }
        };
        let bounds = cast::lossless(&bounds, field.data_type(), chrono_tz::UTC).ok()?;
        // Bounds of floats leave NaN out.
        (bounds.null_count() == 0 && !field.data_type().is_floating()).then_some(bounds)
    }

    /// How many of the column's values are NULL, and how many there are.
    fn nulls(&self, layout: &Layout, column: usize) -> Option<(u64, u64)> {
        match self {
            Self::File(entry) => {
                let known = entry.statistics()?;
                Some((known.nulls(layout.schema.field(column).name())?, known.num_records))
            }
            Self::RowGroup(file, row_group) => {
                let group = file.parquet.footer().row_group(*row_group);
                let nulls = converter(file, column)?.row_group_null_counts([group]).ok()?.iter().next()??;
                Some((nulls, group.num_rows() as u64))
            }
        }
    }
}

fn converter(file: &DataFile, column: usize) -> Option<StatisticsConverter<'_>> {
    let schema = file.parquet.schema();
    let stored = file.parquet.footer().file_metadata().schema_descr();
    let name = schema.field(file.position(column).filter(|_| file.entry.is_own())?).name();
    Some(StatisticsConverter::try_new(name, schema, stored).ok()?.with_missing_null_counts_as_zero(false))
}
