//! Taking values out of data files for good.
//!
//! A [`Redaction`] says which rows hold such values, and what becomes of them. A [`Search`] finds the files that have such
//! rows, and [`rewrite`] writes what takes their place.

mod expiry;
mod keys;
mod masks;
mod notes;
mod rewrite;
mod search;
mod spans;

use arrow::array::{BooleanArray, RecordBatch, new_null_array};
use roaring::RoaringTreemap;

pub use expiry::Expiry;
pub use keys::{ColumnErasure, KeyErasure, KeySet, void_columns};
pub use masks::Masking;
pub use notes::KeyNotes;
pub use rewrite::Rewrite;
pub use search::{Holder, Search};

use crate::columnar::Span;
use crate::model::Result;
use crate::table::{DataFile, Layout};

pub trait Redaction: Sync {
    /// The table's columns that [`Self::rows`] reads.
    fn columns(&self) -> Vec<usize>;

    /// The offsets of the span's rows that are affected, masked or not. A refusal says that the file cannot be searched.
    ///
    /// Unless the file `is_live`, the answer must not depend on the versions' ends: it is taken for all spliced copies.
    fn rows(&self, file: &DataFile, span: &Span, is_live: bool) -> Result<RoaringTreemap>;

    /// `None` if affected rows are removed.
    fn change(&self) -> Option<&dyn RowChange> {
        None
    }
}

pub trait RowChange: Sync {
    /// Gives the same rows, in the table's columns afterwards.
    fn apply(&self, rows: &RecordBatch, is_affected: &BooleanArray) -> Result<RecordBatch>;

    /// Whether any row may get another value in this column.
    fn changes(&self, name: &str) -> bool;

    fn changes_ids(&self) -> bool {
        false
    }
}

/// The offsets of the span's rows that pass a `test`, which is given some of the table's `columns`.
fn rows_where(
    file: &DataFile,
    span: &Span,
    columns: &[usize],
    mut test: impl FnMut(&RecordBatch) -> Result<Vec<usize>>,
) -> Result<RoaringTreemap> {
    let mut found = RoaringTreemap::new();
    let mut first = 0;
    for batch in file.read(span, columns, None)? {
        let batch = batch?;
        found.extend(test(&batch)?.into_iter().map(|row| (first + row) as u64));
        first += batch.num_rows();
    }
    Ok(found)
}

fn offsets(rows: &RoaringTreemap) -> Vec<u32> {
    rows.iter().map(|row| row as u32).collect()
}

fn all_rows(span: &Span) -> RoaringTreemap {
    let mut rows = RoaringTreemap::new();
    rows.insert_range(0..span.rows.len() as u64);
    rows
}

/// Rows in the columns of the `layout`, with nothing but the ids that these have.
fn only_ids(rows: &RecordBatch, layout: &Layout) -> Result<RecordBatch> {
    let fields = layout.schema.fields();
    let mut columns: Vec<_> = fields.iter().map(|field| new_null_array(field.data_type(), rows.num_rows())).collect();
    columns[layout.scd_id] = rows.column(rows.schema_ref().index_of(fields[layout.scd_id].name())?).clone();
    Ok(RecordBatch::try_new(layout.schema.clone(), columns)?)
}
