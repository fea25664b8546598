//! Opening the sources, models and snapshots that a query names, and running it over them.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

use super::Context;
use super::versions::{Filter, Versions};
use crate::columnar::Batches;
use crate::extract::{self, Completeness, Extract, Listed, Reading};
use crate::model::{Error, Micros, Query, Relation, Result, Source, time};
use crate::sql::{self, Scan, Select};
use crate::table::Table;

/// Which extract each source stands for, and what time it is. By default: the newest complete one, and the clock.
#[derive(Clone, Default)]
pub struct Pick {
    /// `now()`, and the moment after which the extracts of a series are passed over.
    pub as_of: Option<Micros>,
    /// Extracts that have been chosen already.
    pub extracts: Vec<(Source, Listed)>,
}

impl Pick {
    pub fn listed(&self, source: &Source, ctx: &Context) -> Result<Listed> {
        if let Some((_, listed)) = self.extracts.iter().find(|(chosen, _)| chosen == source) {
            return Ok(listed.clone());
        }
        let mut found = extract::discover(source, &ctx.stores)?;
        found.retain(|listed| listed.as_of.zip(self.as_of).is_none_or(|(time, last)| time <= last));
        if let Some(newest) = found.iter().rposition(|listed| matches!(listed.completeness, Completeness::Complete)) {
            return Ok(found.swap_remove(newest));
        }
        Err(match found.pop().map(|listed| listed.completeness) {
            Some(Completeness::Waiting(cause) | Completeness::Incomplete(cause)) => cause,
            _ => {
                let until = self.as_of.map(|last| format!(" up to {}", time::text(last))).unwrap_or_default();
                Error::refused(format!("there is no extract at {}{until}", source.location))
            }
        })
    }
}

pub fn run(query: &Query, ctx: &Context, pick: &Pick) -> Result<(SchemaRef, Batches<'static>)> {
    let select = Opener::new(ctx, pick).select(query)?;
    sql::select(&select, pick.as_of.unwrap_or(ctx.now), &ctx.budget)
}

/// Opens each source and snapshot once, however many queries name it, so that they all see the same rows.
pub struct Opener<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    opened: Vec<(Relation, Arc<dyn Scan>)>,
}

impl<'a> Opener<'a> {
    pub fn new(ctx: &'a Context, pick: &'a Pick) -> Self {
        Self { ctx, pick, opened: Vec::new() }
    }

    pub fn select(&mut self, query: &Query) -> Result<Select> {
        let tables = query.relations.iter().map(|(name, relation)| self.table(relation).map(|t| (name.clone(), t)));
        Ok(Select { sql: query.sql.clone(), tables: tables.try_collect()? })
    }

    pub fn table(&mut self, relation: &Relation) -> Result<sql::Table> {
        if let Some((_, scan)) = self.opened.iter().find(|(opened, _)| opened == relation) {
            return Ok(sql::Table::Scan(scan.clone()));
        }
        let scan = match relation {
            Relation::Model(query) => return self.select(query).map(sql::Table::View),
            Relation::Source(source) => open(source, &self.pick.listed(source, self.ctx)?, self.ctx)?,
            Relation::Snapshot(location) => {
                let contents = Arc::new(Table::require(&self.ctx.stores.place(location)?)?.contents);
                Versions::scan(&contents, Filter::All, &contents.layout()?.all_columns(), &self.ctx.scratch())?
            }
        };
        self.opened.push((relation.clone(), scan.clone()));
        Ok(sql::Table::Scan(scan))
    }
}

/// An extract, with the types that its own values suggest.
pub fn open(source: &Source, listed: &Listed, ctx: &Context) -> Result<Arc<dyn Scan>> {
    let reading = Reading { known: &Schema::empty(), scratch: &ctx.scratch(), observer: &ctx.observer };
    Ok(Arc::new(extract::open(source, listed, &reading)?))
}

impl Scan for Extract {
    fn schema(&self) -> &SchemaRef {
        Self::schema(self)
    }

    fn parts(&self) -> usize {
        Self::parts(self).len()
    }

    fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>> {
        Self::read(self, part, columns, None)
    }
}
