//! From a translated syntax tree to DataFusion's logical plan.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::{DFSchema, DFSchemaRef, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result as Planned;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::planner::{NullOrdering, ParserOptions, PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

use super::dialect::coercion::coerce;
use super::dialect::{Translation, correct, keep_hours};
use super::microseconds::expression_in_micros;
use super::names::AS_OF;
use super::session::session;
use crate::model::{Dialect, Error, Micros, Result};

/// The operator that gives the column on its left if there is one, and else the expression on its right.
pub const OR_ALIAS: &str = "or_alias";

static QUERIES: LazyLock<SessionState> = LazyLock::new(|| session(0, SessionStateBuilder::new()));
/// For the expressions of a snapshot's config, whose stored values were computed under DataFusion's defaults.
static DEFAULTS: LazyLock<SessionState> = LazyLock::new(|| SessionStateBuilder::new().with_default_features().build());

pub fn is_aggregate_or_window(name: &str) -> bool {
    QUERIES.aggregate_functions().contains_key(name) || QUERIES.window_functions().contains_key(name)
}

/// DataFusion's own functions.
pub fn function_names() -> impl Iterator<Item = &'static str> {
    let state = &*QUERIES;
    let plain = state.scalar_functions().keys().chain(state.higher_order_functions().keys());
    plain.chain(state.aggregate_functions().keys()).chain(state.window_functions().keys()).map(String::as_str)
}

type AsOf<'a> = &'a dyn Fn(&[Expr]) -> Result<Arc<dyn TableSource>>;

pub struct Planner<'a> {
    state: &'static SessionState,
    translation: &'a Translation,
    /// The dialect of the tree's literals and orders.
    dialect: Dialect,
    planners: Vec<Arc<dyn ExprPlanner>>,
    tables: HashMap<String, Arc<dyn TableSource>>,
    as_of: Option<AsOf<'a>>,
    now: Micros,
}

impl<'a> Planner<'a> {
    fn new(state: &'static SessionState, translation: &'a Translation, dialect: Dialect) -> Self {
        let ours: Arc<dyn ExprPlanner> = Arc::new(Operators(dialect));
        let planners = std::iter::once(ours).chain(state.expr_planners().iter().cloned()).collect();
        Self { state, translation, dialect, planners, tables: HashMap::new(), as_of: None, now: 0 }
    }

    pub fn for_query(
        translation: &'a Translation,
        tables: HashMap<String, Arc<dyn TableSource>>,
        as_of: AsOf<'a>,
        now: Micros,
    ) -> Self {
        Self { tables, as_of: Some(as_of), now, ..Self::new(&QUERIES, translation, translation.dialect) }
    }

    pub fn for_config(translation: &'a Translation) -> Self {
        Self::new(&DEFAULTS, translation, translation.dialect)
    }

    pub fn for_definitions(translation: &'a Translation) -> Self {
        Self::new(&QUERIES, translation, Dialect::Datafusion)
    }

    fn sql_to_rel(&self) -> SqlToRel<'_, Self> {
        let null_order = match self.dialect {
            Dialect::Bigquery | Dialect::Spark | Dialect::Databricks => NullOrdering::NullsMin,
            Dialect::Duckdb => NullOrdering::NullsLast,
            _ => NullOrdering::NullsMax,
        };
        let options = ParserOptions::from(&self.options().sql_parser)
            .with_parse_float_as_decimal(!matches!(self.dialect, Dialect::Datafusion | Dialect::Bigquery))
            .with_default_null_ordering(null_order);
        SqlToRel::new_with_options(self, options)
    }

    pub fn query(&self, statement: ast::Statement) -> Result<LogicalPlan> {
        Ok(self.sql_to_rel().sql_statement_to_plan(statement)?)
    }

    pub fn expression(&self, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        Ok(self.sql_to_rel().sql_to_expr(expr, schema, &mut PlannerContext::new())?)
    }
}

fn simplifier(schema: &DFSchemaRef, now: Micros) -> ExprSimplifier {
    let now = chrono::DateTime::from_timestamp_micros(now);
    ExprSimplifier::new(
        SimplifyContext::builder().with_schema(schema.clone()).with_query_execution_start_time(now).build(),
    )
}

fn simplified(expr: Expr, schema: &DFSchemaRef, now: Micros) -> Planned<Expr> {
    let simplifier = simplifier(schema, now);
    let coerced = expression_in_micros(simplifier.coerce(expr, schema)?, schema)?;
    simplifier.simplify(correct(simplifier.coerce(coerced, schema)?, schema)?)
}

/// Compiles a lone expression to run on batches.
pub fn physical(expr: Expr, schema: &DFSchemaRef, now: Micros) -> Result<Arc<dyn PhysicalExpr>> {
    Ok(DEFAULTS.create_physical_expr(simplified(expr, schema, now)?, schema)?)
}

#[derive(Debug)]
struct Operators(Dialect);

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, mut raw: RawBinaryExpr, schema: &DFSchema) -> Planned<PlannerResult<RawBinaryExpr>> {
        match &raw.op {
            BinaryOperator::Custom(name) if name == OR_ALIAS => {
                let is_missing =
                    |column: &datafusion::common::Column| !schema.has_column_with_unqualified_name(&column.name);
                let is_alias = raw.left.try_as_col().is_some_and(is_missing);
                return Ok(PlannerResult::Planned(if is_alias { raw.right } else { raw.left }));
            }
            BinaryOperator::Plus | BinaryOperator::Minus => {
                keep_hours(&mut raw.left, &raw.right, schema)?;
                keep_hours(&mut raw.right, &raw.left, schema)?;
            }
            // DataFusion would refuse `is_deleted = 'false'` before the dialect's own casts are made.
            BinaryOperator::Eq | BinaryOperator::NotEq if self.0 != Dialect::Datafusion => {
                let is_boolean = |side: &Expr| side.get_type(schema).is_ok_and(|found| found == DataType::Boolean);
                if is_boolean(&raw.left) != is_boolean(&raw.right) {
                    let compare = if raw.op == BinaryOperator::Eq { Expr::eq } else { Expr::not_eq };
                    return Ok(PlannerResult::Planned(coerce(compare(raw.left, raw.right), schema, self.0)?));
                }
            }
            _ => {}
        }
        Ok(PlannerResult::Original(raw))
    }
}

impl ContextProvider for Planner<'_> {
    fn get_table_source(&self, name: TableReference) -> Planned<Arc<dyn TableSource>> {
        let found = self.tables.get(name.table()).filter(|_| name.schema().is_none());
        Ok(found.cloned().ok_or_else(|| {
            Error::config(format!("the SQL reads `{name}`, and there is no such table"))
                .hint("`lakesnap list` shows the project's; in a model, name one with `ref()` or `source()`")
        })?)
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> Planned<Arc<dyn TableSource>> {
        let nothing = Arc::new(DFSchema::empty());
        let constant = |argument| {
            simplifier(&nothing, self.now).simplify(simplifier(&nothing, self.now).coerce(argument, &nothing)?)
        };
        let arguments = arguments.into_iter().map(constant).collect::<Planned<Vec<_>>>()?;
        match (self.state.table_functions().get(name), self.as_of) {
            (_, Some(as_of)) if name == AS_OF => Ok(as_of(&arguments)?),
            (Some(function), _) => function
                .create_table_provider_with_args(TableFunctionArgs::new(&arguments, self.state))
                .map(provider_as_source),
            _ => Err(Error::config(format!("the SQL is not valid: there is no table function `{name}`")).into()),
        }
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Planned<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.translation.function(name).or_else(|| self.state.scalar_functions().get(name).cloned())
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.state.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state.window_functions().keys().cloned().collect()
    }
}
