//! `history`: the versions of a few keys, in order, with what each one changed.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use arrow::datatypes::{Schema, TimestampMicrosecondType};
use itertools::Itertools;

use crate::context::Context;
use crate::history::Rows;
use crate::history::key_join::{differences, extra_field, name_lists};
use crate::history::keys::{KeyParts, SelectedKeys};
use crate::history::version_scan::{Filter, Versions};
use crate::model::{Location, Result};
use crate::table::{Layout, Table, is_tombstone};

/// The data columns and the interval of each version, then `opened_by`, `closed_by` and `changed_columns`.
pub fn run(table: &Location, keys: &[String], ctx: &Context) -> Result<Rows> {
    let contents = Arc::new(Table::require(&ctx.stores.place(table)?)?.contents);
    let layout = contents.layout()?;
    let keys = Arc::new(SelectedKeys::parse(keys, &contents)?);
    let versions = Versions::scan(&contents, Filter::Of(keys.clone()), &layout.all_columns(), &ctx.scratch())?;
    let found = concat_batches(&layout.schema, &Rows::all_of(versions, ctx).batches.collect::<Result<Vec<_>>>()?)?;
    for key in keys.absent_from(&found)? {
        ctx.warn(format!("the table has no version of the key `{key}`"));
    }
    let timeline = timeline(&found, keys.parts(), &layout)?;
    Ok(Rows { changed_columns: Some(timeline.num_columns() - 1), ..timeline.into() })
}

fn timeline(versions: &RecordBatch, key: &KeyParts, layout: &Layout) -> Result<RecordBatch> {
    let order = key.of(versions)?.into_iter().chain([versions.column(layout.valid_from).clone()]);
    let order = lexsort_to_indices(&order.map(|values| SortColumn { values, options: None }).collect_vec(), None)?;
    let versions = take_record_batch(versions, &order)?;
    let rows = 0..versions.num_rows();
    let earlier = UInt32Array::from_iter_values(rows.clone().map(|row| row.saturating_sub(1) as u32));
    let previous = take_record_batch(&versions, &earlier)?;

    let key_differs = differences(&key.of(&previous)?, &key.of(&versions)?)?;
    let is_first = |row: usize| row == 0 || key_differs.iter().any(|differs| differs[row]);
    let times = |column: usize| versions.column(column).as_primitive::<TimestampMicrosecondType>().iter().collect_vec();
    let starts = times(layout.valid_from);
    let ends = times(layout.valid_to);
    let follows_on = |row: usize| row < rows.end && !is_first(row) && starts[row] == ends[row - 1];
    let flags = layout.is_deleted.map(|column| versions.column(column).as_string_view());
    let opened_by = |row: usize| match row {
        _ if is_tombstone(flags, row) => "delete",
        _ if is_first(row) => "insert",
        _ if follows_on(row) && !is_tombstone(flags, row - 1) => "update",
        _ => "return",
    };
    let closed_by =
        |row: usize| layout.end(ends[row]).map(|_| if follows_on(row + 1) { opened_by(row + 1) } else { "delete" });

    let differs = differences(previous.columns(), versions.columns())?;
    let names = |row: usize| {
        let differs = &differs;
        let is_first = is_first(row);
        let changed = layout.data.iter().filter(move |column| differs[**column][row] && !is_first);
        changed.map(|column| layout.schema.field(*column).name().as_str())
    };
    let extras: [(&str, ArrayRef); 3] = [
        ("opened_by", Arc::new(StringViewArray::from_iter_values(rows.clone().map(opened_by)))),
        ("closed_by", Arc::new(rows.clone().map(closed_by).collect::<StringViewArray>())),
        ("changed_columns", name_lists(rows.clone().map(names))),
    ];
    let shown = versions.project(&[layout.data.as_slice(), &[layout.valid_from, layout.valid_to]].concat())?;
    let mut fields = shown.schema().fields().to_vec();
    let mut columns = shown.columns().to_vec();
    for (name, values) in extras {
        fields.push(extra_field(name, &values, &layout.schema));
        columns.push(values);
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
