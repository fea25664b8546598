//! Opening the sources, models and snapshots that a query names, and running it over them.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};

use super::version_scan::{Filter, Versions};
use crate::columnar::Batches;
use crate::context::Context;
use crate::extract::{self, Completeness, Extract, Listed, Reading, StoredValues};
use crate::model::{Error, Micros, Query, Relation, Result, Source, StoredMasks, time};
use crate::sql::{self, Scan, Select};
use crate::table::{SourceTypes, Table};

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

/// Opens each source and snapshot once, however many queries name it, so that they all see the same rows.
pub struct Opener<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    opened: Vec<(Relation, Arc<dyn Scan>)>,
    /// The extract of each source that has been opened.
    pub extracts: Vec<(Source, Arc<Extract>)>,
    /// The types that text sources have had so far. Guessing anew could give the same text another value.
    pub types: SourceTypes,
    /// For a snapshot's SQL: its key and its table, whose columns are taken to be the sources' of the same names.
    pub keys: &'a [String],
    pub stored: Option<StoredValues<'a>>,
    pub masks: Option<&'a StoredMasks>,
    /// The SQL has masked columns, so no message may quote a source's values.
    pub hides_values: bool,
}

impl<'a> Opener<'a> {
    pub fn new(ctx: &'a Context, pick: &'a Pick) -> Self {
        Self {
            ctx,
            pick,
            opened: Vec::new(),
            extracts: Vec::new(),
            types: SourceTypes::default(),
            keys: &[],
            stored: None,
            masks: None,
            hides_values: false,
        }
    }

    pub fn run(&mut self, query: &Query) -> Result<(SchemaRef, Batches<'static>)> {
        sql::select(&self.select(query)?, self.pick.as_of.unwrap_or(self.ctx.now), &self.ctx.budget)
    }

    pub fn select(&mut self, query: &Query) -> Result<Select> {
        let tables = query.relations.iter().map(|(name, relation)| Ok((name.clone(), self.table(name, relation)?)));
        Ok(Select { sql: query.sql.clone(), tables: tables.collect::<Result<_>>()? })
    }

    /// `name` is the one that the SQL knows it by.
    pub fn table(&mut self, name: &str, relation: &Relation) -> Result<sql::Table> {
        if let Some((_, scan)) = self.opened.iter().find(|(opened, _)| opened == relation) {
            return Ok(sql::Table::Scan(scan.clone()));
        }
        let scan: Arc<dyn Scan> = match relation {
            Relation::Model(query) => return self.select(query).map(sql::Table::View),
            Relation::Source(source) => {
                let listed = self.pick.listed(source, self.ctx)?;
                let known = self.types.of(name)?;
                let scratch = self.ctx.scratch();
                let reading = Reading::new(&known, &scratch, &self.ctx.observer);
                let Self { keys, stored, masks, hides_values, .. } = *self;
                let extract =
                    extract::open(source, &listed, &Reading { keys, stored, masks, hides_values, ..reading })?;
                if !extract.is_parquet() || !known.fields().is_empty() {
                    self.types.learn(name, extract.schema())?;
                }
                let extract = Arc::new(extract);
                self.extracts.push((Source::clone(source), extract.clone()));
                extract
            }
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
    Ok(Arc::new(extract::open(source, listed, &Reading::new(&Schema::empty(), &ctx.scratch(), &ctx.observer))?))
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

    fn prefetch(&self, part: usize, columns: &[usize]) {
        Self::prefetch(self, part, columns);
    }

    fn forget(&self, part: usize) {
        Self::forget(self, part);
    }
}
