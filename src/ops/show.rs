//! `show`: a source table as it was, from its snapshot.

use std::sync::Arc;

use super::keys::KeyParts;
use super::versions::{Filter, LATEST, Versions};
use super::{Context, Rows};
use crate::model::{Location, Micros, Result, time};
use crate::table::Table;

/// The rows that were live at `as_of`, or else those that are live now, without the meta columns.
pub fn run(table: &Location, as_of: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let contents = Arc::new(Table::require(&ctx.stores.place(table)?)?.contents);
    if let Some((asked, last)) = as_of.zip(contents.state.as_of).filter(|(asked, last)| asked - last > time::DAY) {
        ctx.warn(format!("the last extract is of {}, well before {}", time::text(last), time::text(asked)));
    }
    let layout = contents.layout()?;
    let versions = Versions::scan(&contents, Filter::ValidAt(as_of.unwrap_or(LATEST)), &layout.data, &ctx.scratch())?;
    let order_by = KeyParts::new(&contents.state.rules, versions.schema())?.columns().to_vec();
    Ok(Rows { order_by, ..Rows::all_of(versions, ctx) })
}
