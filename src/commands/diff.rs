//! `diff`: what was added, changed and deleted between two moments.

use std::iter::{empty, once, repeat_n};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

use crate::context::Context;
use crate::history::Rows;
use crate::history::key_join::{Paired, Pairing, differences, extra_field, name_lists};
use crate::history::keys::KeyParts;
use crate::history::version_scan::{Filter, LATEST, Versions};
use crate::model::{Location, Micros, Result};
use crate::parallel::in_order;
use crate::table::Table;

/// A row for each key that was `added` or `deleted`, and a `before` row followed by an `after` row for each whose
/// values differ. Without `to`, it compares with the latest state.
pub fn run(table: &Location, from: Micros, to: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let to = to.unwrap_or(LATEST);
    let contents = Arc::new(Table::require(&ctx.stores.place(table)?)?.contents);
    let layout = contents.layout()?;
    let scratch = ctx.scratch();
    // A version that is valid at both moments is no difference, so most rows are never decoded.
    let before = Versions::scan(&contents, Filter::ValidOnlyAt(from, to), &layout.data, &scratch)?;
    let after = Versions::scan(&contents, Filter::ValidOnlyAt(to, from), &layout.data, &scratch)?;
    let key = KeyParts::new(&contents.state.rules, before.schema())?;
    let schema = alone("", RecordBatch::new_empty(before.schema().clone()))?.schema();
    let order_by = key.columns().iter().map(|column| column + 1).collect();

    let context = ctx.clone();
    let batches = in_order(1, &ctx.budget, move |_, emit| {
        let key_of = |batch: &RecordBatch| key.of(batch);
        let pairing = Pairing { key: &key_of, work: &described, scratch: &scratch };
        let [before, after] = [&before, &after].map(|side| Rows::all_of(side.clone(), &context).batches);
        pairing.run(before, after, &mut |batch| emit(batch))
    });
    Ok(Rows { changed_columns: Some(schema.fields().len() - 1), order_by, schema, batches: Box::new(batches) })
}

fn described(paired: Paired) -> Result<RecordBatch> {
    let (before, after) = match paired {
        Paired::OnlyBefore(rows) => return alone("deleted", rows),
        Paired::OnlyAfter(rows) => return alone("added", rows),
        Paired::Both(before, after) => (before, after),
    };
    let differs = differences(before.columns(), after.columns())?;
    let names = |row: usize| {
        let columns = after.schema_ref().fields().iter().zip(&differs);
        columns.filter(move |(_, differs)| differs[row]).map(|(field, _)| field.name().as_str())
    };
    // A key may have changed and changed back.
    let changed = (0..after.num_rows()).filter(|row| names(*row).next().is_some());
    let rows = changed.flat_map(|row| [(0, row), (1, row)]).collect_vec();
    let changes = rows.iter().map(|(side, _)| ["before", "after"][*side]);
    let lists = name_lists(rows.iter().map(|(_, row)| names(*row)));
    labelled(changes, interleave_record_batch(&[&before, &after], &rows)?, lists)
}

fn alone(change: &str, rows: RecordBatch) -> Result<RecordBatch> {
    let count = rows.num_rows();
    labelled(repeat_n(change, count), rows, name_lists(repeat_n(empty(), count)))
}

fn labelled<'a>(changes: impl Iterator<Item = &'a str>, rows: RecordBatch, lists: ArrayRef) -> Result<RecordBatch> {
    let changes: ArrayRef = Arc::new(StringViewArray::from_iter_values(changes));
    let (data, columns, _) = rows.into_parts();
    let fields = once(extra_field("change", &changes, &data)).chain(data.fields().iter().cloned());
    let schema: SchemaRef =
        Schema::new(fields.chain([extra_field("changed_columns", &lists, &data)]).collect_vec()).into();
    Ok(RecordBatch::try_new(schema, once(changes).chain(columns).chain([lists]).collect())?)
}
