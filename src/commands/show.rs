//! `show`: a source table as it was, from its snapshot.

use std::sync::Arc;

use crate::context::Context;
use crate::history::Rows;
use crate::history::keys::KeyParts;
use crate::history::version_scan::{Filter, LATEST, Versions};
use crate::model::{ExtractKind, Location, Micros, Result, time};
use crate::table::Table;

/// The rows that were live at `as_of`, or else those that are live now, in the columns that the source had then.
pub fn run(table: &Location, as_of: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let Table { place, contents, .. } = Table::require(&ctx.stores.place(table)?)?;
    let layout = contents.layout()?;
    let contents = Arc::new(contents);
    let moment = as_of.unwrap_or(LATEST);
    let state = &contents.state;
    if let Some((asked, last)) = as_of.zip(state.as_of).filter(|(asked, last)| asked - last > time::DAY) {
        ctx.warn(format!("the last extract is of {}, well before {}", time::text(last), time::text(asked)));
    }
    let mut columns = layout.data.clone();
    // A partial extract that lacks a column does not say that the source does.
    if state.rules.extract == ExtractKind::Full {
        let applied = state.applied(&place)?;
        let so_far = &applied[..applied.partition_point(|entry| entry.as_of <= moment).max(1).min(applied.len())];
        if let Some(entry) = so_far.iter().rfind(|entry| !entry.columns.is_empty()) {
            columns.retain(|column| entry.columns.contains(layout.schema.field(*column).name()));
        }
    }
    let versions = Versions::scan(&contents, Filter::ValidAt(moment), &columns, &ctx.scratch())?;
    let order_by = KeyParts::new(&state.rules, versions.schema()).map(|key| key.columns().to_vec());
    Ok(Rows { order_by: order_by.unwrap_or_default(), ..Rows::all_of(versions, ctx) })
}
