//! Planning a query and the models that it reads, each of them once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableSource, cast};
use itertools::Itertools;

use super::dialect::coercion::{coerce_plan, convert};
use super::dialect::translate;
use super::dialect::types::{JSON, UNTYPED, result_type, timestamp, zoneless};
use super::names::{self, Spellings};
use super::planner::Planner;
use super::scan::{Provider, Scan};
use super::select::{Select, Table};
use super::stored_rows::StoredRows;
use crate::model::{Dialect, Error, Micros, Result, nearest, same_name, time};
use crate::storage::Budget;
use crate::values::column_notes::{ColumnNotes, is_untyped};
use crate::values::types::{instant, is_text};

pub struct Models<'a> {
    now: Micros,
    budget: &'a Budget,
    /// Every table that a plan reads, each after those that it reads itself.
    tables: RefCell<Vec<LogicalPlan>>,
    /// Each model's position among them.
    planned: RefCell<HashMap<*const Select, usize>>,
}

/// Stands for one of [`Models::tables`] until all are planned. DataFusion would copy a view's plan into each reader.
#[derive(Debug)]
struct Placeholder {
    position: usize,
    schema: SchemaRef,
}

impl TableSource for Placeholder {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

fn placeholder(plan: &LogicalPlan) -> Option<&Placeholder> {
    if let LogicalPlan::TableScan(scan) = plan { scan.source.downcast_ref() } else { None }
}

impl<'a> Models<'a> {
    pub fn new(now: Micros, budget: &'a Budget) -> Self {
        Self { now, budget, tables: RefCell::default(), planned: RefCell::default() }
    }

    /// A plan that DataFusion can run. Models that several others read have been computed by then.
    pub fn plan_to_run(self, query: &Select) -> Result<LogicalPlan> {
        let plan = with_result_types(self.plan(query)?, query.settings.dialect)?;
        let tables = self.tables.take();
        // A table that only filters and computes columns is as cheap to read again as a copy would be.
        let is_simple = tables.iter().map(is_simple).collect::<Result<Vec<_>>>()?;
        let mut reads = vec![0usize; tables.len()];
        count_reads(&plan, 1, &mut reads)?;
        for (position, table) in tables.iter().enumerate().rev() {
            count_reads(table, if is_simple[position] { reads[position] } else { reads[position].min(1) }, &mut reads)?;
        }
        let mut resolved: Vec<LogicalPlan> = Vec::new();
        for (position, table) in tables.into_iter().enumerate() {
            let table = if reads[position] == 0 { table } else { resolve(table, &resolved)? };
            resolved.push(match reads[position] > 1 && !is_simple[position] {
                true => {
                    self.scan(Arc::new(StoredRows::compute(&table, self.now, self.budget)?), Dialect::Datafusion)?
                }
                false => table,
            });
        }
        resolve(plan, &resolved)
    }

    /// A plan in which each table is a placeholder.
    pub fn plan(&self, query: &Select) -> Result<LogicalPlan> {
        let dialect = query.settings.dialect;
        let position_of = |(name, table): (&String, &Table)| match table {
            Table::Scan(scan) => Ok(self.add(self.scan(scan.clone(), dialect)?)),
            Table::View(model) => self.model(name, model),
        };
        let positions = query.tables.iter().map(position_of).collect::<Result<Vec<_>>>()?;
        let names = query.tables.keys().map(String::as_str).collect_vec();
        let columns: Fields =
            positions.iter().flat_map(|at| self.tables.borrow()[*at].schema().fields().to_vec()).collect();
        let (mut statement, spellings) = names::parse(&query.sql, dialect, &names, &columns)?;
        let translation = translate(&mut statement, &query.settings)?;

        let mut tables = HashMap::new();
        // Names that differ only in case are one table.
        for (name, position) in names.iter().zip(positions).rev() {
            tables.insert(spellings.of(name).to_owned(), self.respelled(position, &spellings)?);
        }
        let as_of = |arguments: &[Expr]| {
            self.respelled(self.add(self.scan(rows_as_of(arguments, query)?, dialect)?), &spellings)
        };
        let plan = Planner::for_query(&translation, tables, &as_of, self.now).query(statement)?;
        let only_reads = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        only_reads.verify_plan(&plan).map_err(|_| names::not_a_query())?;
        if dialect == Dialect::Datafusion { Ok(plan) } else { coerce_plan(plan, dialect) }
    }

    fn model(&self, name: &str, model: &Arc<Select>) -> Result<usize> {
        if let Some(position) = self.planned.borrow().get(&Arc::as_ptr(model)) {
            return Ok(*position);
        }
        let in_model =
            |error: Error| match name.strip_prefix("models.").filter(|_| !error.message.starts_with("model `")) {
                Some(name) => error.within(format_args!("model `{name}`")),
                None => error,
            };
        let position = self.add(self.plan(model).map_err(in_model)?);
        self.planned.borrow_mut().insert(Arc::as_ptr(model), position);
        Ok(position)
    }

    fn add(&self, plan: LogicalPlan) -> usize {
        self.tables.borrow_mut().push(plan);
        self.tables.borrow().len() - 1
    }

    fn scan(&self, scan: Arc<dyn Scan>, dialect: Dialect) -> Result<LogicalPlan> {
        let rows = LogicalPlanBuilder::scan(
            "scan",
            provider_as_source(Arc::new(Provider::new(scan.clone(), self.budget))),
            None,
        )?;
        let columns = rows.schema().columns().into_iter().zip(scan.schema().fields()).enumerate();
        let columns = columns.map(|(position, (column, field))| {
            column_in_dialect(Expr::Column(column), field, scan.has_zone(position), dialect).alias(field.name())
        });
        let columns = columns.collect_vec();
        Ok(if dialect == Dialect::Datafusion { rows } else { rows.project(columns)? }.build()?)
    }

    /// A table, with its columns spelled as the query spells them.
    fn respelled(&self, position: usize, spellings: &Spellings) -> Result<Arc<dyn TableSource>> {
        let table = &self.tables.borrow()[position];
        let respell = |field: &Arc<Field>| field.as_ref().clone().with_name(spellings.of(field.name()));
        let schema = arrow::datatypes::Schema::new(table.schema().fields().iter().map(respell).collect_vec());
        Ok(Arc::new(Placeholder { position, schema: Arc::new(schema) }))
    }
}

/// A table's column in the type that it has in the warehouse.
pub fn column_in_dialect(column: Expr, field: &Field, has_zone: Option<bool>, dialect: Dialect) -> Expr {
    let to = match field.data_type() {
        _ if dialect == Dialect::Datafusion => return column,
        found if is_text(found) && ColumnNotes::of(field).is_json => JSON,
        found if is_text(found) && is_untyped(field) => UNTYPED,
        DataType::Timestamp(_, Some(_)) => match has_zone {
            Some(true) => instant(),
            Some(false) => zoneless(),
            None => timestamp(dialect),
        },
        _ => return column,
    };
    cast(column, to)
}

fn with_result_types(plan: LogicalPlan, dialect: Dialect) -> Result<LogicalPlan> {
    if dialect == Dialect::Datafusion {
        return Ok(plan);
    }
    let schema = plan.schema().clone();
    let columns = schema.iter().map(|(table, field)| {
        let to = result_type(field.data_type(), dialect)
            .map_err(|error| error.within(format_args!("`{}`", field.name())))?;
        let column = convert(Expr::Column((table, field).into()), &to, &schema, dialect)?;
        Ok(column.alias_qualified(table.cloned(), field.name()))
    });
    Ok(LogicalPlanBuilder::new(plan).project(columns.collect::<Result<Vec<_>>>()?)?.build()?)
}

fn is_simple(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::{Filter, Projection, SubqueryAlias, TableScan};
    let walked = plan.apply_with_subqueries(|node| match node {
        Filter(_) | Projection(_) | SubqueryAlias(_) | TableScan(_) => Ok(TreeNodeRecursion::Continue),
        _ => Ok(TreeNodeRecursion::Stop),
    });
    Ok(walked? == TreeNodeRecursion::Continue)
}

fn count_reads(plan: &LogicalPlan, runs: usize, reads: &mut [usize]) -> Result<()> {
    let walked = plan.apply_with_subqueries(|node| {
        placeholder(node).inspect(|read| reads[read.position] += runs);
        Ok(TreeNodeRecursion::Continue)
    });
    Ok(walked.map(drop)?)
}

/// Puts each table's plan in the place of its placeholder.
fn resolve(plan: LogicalPlan, tables: &[LogicalPlan]) -> Result<LogicalPlan> {
    let resolved = plan.transform_up_with_subqueries(|node| {
        let (Some(read), LogicalPlan::TableScan(scan)) = (placeholder(&node), &node) else {
            return Ok(Transformed::no(node));
        };
        let table = &tables[read.position];
        let columns = table.schema().columns().into_iter().zip(read.schema.fields());
        let columns = columns.map(|(column, field)| Expr::Column(column).alias(field.name()));
        LogicalPlanBuilder::new(table.clone())
            .project(columns)?
            .alias(scan.table_name.clone())?
            .build()
            .map(Transformed::yes)
    });
    Ok(resolved?.data)
}

/// `as_of(snapshot, time)`.
fn rows_as_of(arguments: &[Expr], query: &Select) -> Result<Arc<dyn Scan>> {
    let usage = |problem: String| Error::config(problem).hint("write `as_of(orders_snapshot, '2026-01-31')`");
    let [Expr::Literal(name, _), Expr::Literal(moment, _)] = arguments else {
        return Err(usage("`as_of` takes a snapshot and a constant time".into()));
    };
    let time = match (moment.try_as_str(), moment.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, None))) {
        (Some(text), _) => text.and_then(time::parse),
        (None, Ok(ScalarValue::TimestampMicrosecond(time, _))) if moment.data_type().is_temporal() => time,
        _ => None,
    };
    let time = time.ok_or_else(|| usage(format!("`{moment}` is not a date or a time")))?;
    let name = name.to_string();
    let rows = match query.tables.iter().find(|(known, _)| same_name(known, &name)) {
        Some((_, Table::Scan(scan))) => scan.as_of(time)?,
        _ => None,
    };
    rows.ok_or_else(|| {
        let error = usage(format!("`{name}` is not a snapshot"));
        match nearest(&name, query.tables.keys().map(String::as_str)).filter(|near| !same_name(near, &name)) {
            Some(near) => error.hint(format!("did you mean `{near}`?")),
            None => error,
        }
    })
}
