//! `log`: the extracts that a table has taken in.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};

use crate::context::Context;
use crate::history::Rows;
use crate::model::{Location, Micros, Result, time};
use crate::table::{Applied, Table};

/// One row for each applied extract, oldest first.
pub fn run(table: &Location, ctx: &Context) -> Result<Rows> {
    let table = Table::require(&ctx.stores.place(table)?)?;
    let applied = table.contents.state.applied(&table.place)?;
    let times = |of: fn(&Applied) -> Micros| -> ArrayRef {
        Arc::new(TimestampMicrosecondArray::from_iter_values(applied.iter().map(of)).with_timezone("UTC"))
    };
    let numbers = |of: fn(&Applied) -> u64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(applied.iter().map(|entry| of(entry) as i64)))
    };
    let texts = |of: fn(&Applied) -> Option<String>| -> ArrayRef {
        Arc::new(applied.iter().map(of).collect::<StringViewArray>())
    };
    let batch = RecordBatch::try_from_iter([
        ("as_of", times(|entry| entry.as_of)),
        ("new", numbers(|entry| entry.counts.new)),
        ("changed", numbers(|entry| entry.counts.changed)),
        ("deleted", numbers(|entry| entry.counts.deleted)),
        ("unchanged", numbers(|entry| entry.counts.unchanged)),
        ("live", numbers(|entry| entry.counts.live)),
        ("version", numbers(|entry| entry.version)),
        ("applied_at", times(|entry| entry.applied_at - entry.applied_at.rem_euclid(time::SECOND))),
        ("extract", texts(|entry| Some(entry.extract.clone()))),
        ("schema_changes", texts(|entry| Some(entry.schema_changes.join("; ")).filter(|text| !text.is_empty()))),
    ])?;
    Ok(batch.into())
}
