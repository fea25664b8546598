//! Opening the sources, models and snapshots that a query names, and running it over them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::concat_batches;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};

use super::version_scan::{Filter, Versions};
use super::{Rows, seeds};
use crate::columnar::Batches;
use crate::context::Context;
use crate::extract::{self, Completeness, Extract, Listed, Reading, StoredValues};
use crate::model::{Answer, Error, Micros, Query, Question, Relation, Result, Source, StoredMasks, time};
use crate::sql::{self, Scan, Select, mentions};
use crate::table::{SourceTypes, Table, latest_in_log};

/// The most rows that a query may give to a template.
const MAX_TEMPLATE_ROWS: usize = 50_000;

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

type SourceOpener<'a> = &'a dyn Fn(&str, &Relation) -> Result<sql::Table>;

/// Opens each source and snapshot once, however many queries name it, so that they all see the same rows.
pub struct Opener<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    opened: Vec<(Relation, Arc<dyn Scan>)>,
    models: HashMap<*const Query, Arc<Select>>,
    /// Opens sources in its place, for a caller that keeps them open between queries.
    pub shared_sources: Option<SourceOpener<'a>>,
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
            models: HashMap::new(),
            shared_sources: None,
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

    /// The query with its template rendered, over open tables.
    pub fn select(&mut self, query: &Query) -> Result<Select> {
        let sql = self.rendered(query)?;
        self.bind(sql, query)
    }

    pub fn rendered(&mut self, query: &Query) -> Result<String> {
        match &query.template {
            Some(template) => template.0(&mut |question| self.answer(question, query)),
            None => Ok(query.sql.clone()),
        }
    }

    /// Opens the relations of `query` that `sql` reads. A template's own are known only once it is rendered.
    fn bind(&mut self, sql: String, query: &Query) -> Result<Select> {
        let is_read = |name: &String| {
            let (schema, table) = name.split_once('.').unwrap_or_default();
            let dialect = query.settings.dialect;
            query.template.is_none()
                || mentions(&sql, &format!("{}.{}", dialect.quote(schema), dialect.quote(table)))
                || sql.contains(name.as_str())
                || table.is_empty()
        };
        let read = query.relations.iter().filter(|(name, _)| is_read(name));
        let tables =
            read.map(|(name, relation)| Ok((name.clone(), self.table(name, relation)?))).collect::<Result<_>>()?;
        Ok(Select { sql, settings: query.settings.clone(), tables })
    }

    fn answer(&mut self, question: &Question, query: &Query) -> Result<Answer> {
        let now = self.pick.as_of.unwrap_or(self.ctx.now);
        let asked = |error: Error| error.within("a query of the template");
        Ok(match question {
            Question::Now => Answer::Now(now),
            Question::Exists(name) => Answer::Exists(match query.relations.get(name) {
                Some(Relation::Snapshot(location)) => latest_in_log(&self.ctx.stores.place(location)?)?.is_some(),
                found => found.is_some(),
            }),
            Question::Columns(sql) => {
                let schema = sql::columns(&self.bind(sql.clone(), query)?, now, &self.ctx.budget).map_err(asked)?;
                let type_of = |field: &FieldRef| sql::warehouse_name(field.data_type(), query.settings.dialect);
                Answer::Columns(schema.fields().iter().map(|field| (field.name().clone(), type_of(field))).collect())
            }
            Question::Rows(sql) => {
                let (schema, batches) =
                    sql::select(&self.bind(sql.clone(), query)?, now, &self.ctx.budget).map_err(asked)?;
                let first =
                    Rows::new(schema.clone(), batches).first(MAX_TEMPLATE_ROWS + 1).batches.collect::<Result<Vec<_>>>();
                let rows = concat_batches(&schema, &first.map_err(asked)?)?;
                if rows.num_rows() > MAX_TEMPLATE_ROWS {
                    return Err(asked(Error::refused(format!(
                        "it gives more than {MAX_TEMPLATE_ROWS} rows, which is the limit"
                    ))));
                }
                Answer::Rows(rows)
            }
        })
    }

    /// `name` is the one that the SQL knows it by.
    pub fn table(&mut self, name: &str, relation: &Relation) -> Result<sql::Table> {
        if let Some((_, scan)) = self.opened.iter().find(|(opened, _)| opened == relation) {
            return Ok(sql::Table::Scan(scan.clone()));
        }
        let scan: Arc<dyn Scan> = match relation {
            Relation::Model(query) => {
                let known = self.models.get(&Arc::as_ptr(query)).cloned();
                let model = known.map_or_else(|| self.select(query).map(Arc::new), Ok)?;
                self.models.insert(Arc::as_ptr(query), model.clone());
                return Ok(sql::Table::View(model));
            }
            Relation::Source(_) if let Some(shared) = self.shared_sources => return shared(name, relation),
            Relation::Source(source) => {
                let listed = self.pick.listed(source, self.ctx)?;
                let seed = source.is_dbt_seed.then(|| seeds::typed(source, &listed, self.ctx)).transpose()?;
                let known = self.types.of(name)?;
                let scratch = self.ctx.scratch();
                let reading = Reading::new(&known, &scratch, &self.ctx.observer);
                let Self { keys, stored, masks, hides_values, .. } = *self;
                let extract = extract::open(
                    seed.as_ref().unwrap_or(source),
                    &listed,
                    &Reading { keys, stored, masks, hides_values, ..reading },
                )?;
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

    fn has_zone(&self, column: usize) -> Option<bool> {
        Self::has_zone(self, column)
    }

    fn prefetch(&self, part: usize, columns: &[usize]) {
        Self::prefetch(self, part, columns);
    }

    fn forget(&self, part: usize) {
        Self::forget(self, part);
    }
}
