//! `show`: a source table as it was, from its snapshot.

use std::sync::Arc;

use super::keys::KeyParts;
use super::versions::{Filter, LATEST, Versions};
use super::{Context, Rows};
use crate::model::{ExtractKind, Location, Micros, Result, time};
use crate::table::{Applied, State, Table};

/// The rows that were live at `as_of`, or else those that are live now, in the columns that the source had then.
pub fn run(table: &Location, as_of: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let Table { place, contents, .. } = Table::require(&ctx.stores.place(table)?)?;
    let (layout, contents, moment) = (contents.layout()?, Arc::new(contents), as_of.unwrap_or(LATEST));
    let state = &contents.state;
    if let Some((asked, last)) = as_of.zip(state.as_of).filter(|(asked, last)| asked - last > time::DAY) {
        ctx.warn(format!("the last extract is of {}, well before {}", time::text(last), time::text(asked)));
    }
    let mut columns = layout.data.clone();
    // A partial extract that lacks a column does not say that the source does.
    if state.rules.extract == ExtractKind::Full {
        let applied = state.applied(&place)?;
        columns.retain(|column| !was_absent(layout.schema.field(*column).name(), moment, &applied, state));
    }
    let versions = Versions::scan(&contents, Filter::ValidAt(moment), &columns, &ctx.scratch())?;
    let order_by = KeyParts::new(&state.rules, versions.schema()).map(|key| key.columns().to_vec());
    Ok(Rows { order_by: order_by.unwrap_or_default(), ..Rows::all_of(versions, ctx) })
}

/// Whether the ledger shows that a column had yet to be added at `moment`, or had been dropped for good.
fn was_absent(column: &str, moment: Micros, applied: &[Applied], state: &State) -> bool {
    let last_time = |verb: &str| {
        let change = format!("{verb} `{column}`");
        applied.iter().rfind(|entry| entry.schema_changes.contains(&change)).map(|entry| entry.as_of)
    };
    let is_still_absent = state.absent_columns.iter().any(|absent| absent == column);
    last_time("added").is_some_and(|added| moment < added)
        || is_still_absent && last_time("dropped").is_some_and(|dropped| dropped <= moment)
}
