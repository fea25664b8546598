//! `query`, and `show` of a model: SQL over a project's snapshots, sources and models.

use super::relations::{self, Pick};
use super::{Context, Rows};
use crate::model::{Micros, Query, Result};

/// With `as_of`, each series stands for its newest extract up to then, and `now()` is that moment.
pub fn run(query: &Query, as_of: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let (schema, batches) = relations::run(query, ctx, &Pick { as_of, ..Pick::default() })?;
    Ok(Rows::new(schema, batches))
}
