//! Running a query over the tables that it is handed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Fields, SchemaRef, TimeUnit};
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::error::DataFusionError;
use datafusion::execution::context::SQLOptions;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;

use super::memory::runtime;
use super::microseconds::analyzer_rules;
use super::names::{self, AS_OF, Spellings};
use super::scan::{Provider, Scan};
use crate::columnar::{BATCH_ROWS, Batches};
use crate::model::{Error, Micros, Result, nearest, same_name, time};
use crate::runtime::{self, block_on};
use crate::storage::Budget;

/// With less memory than this to each, parallel sorts cannot hold the batches that they must merge.
const PARTITION_BYTES: usize = 48 << 20;

/// A query, and what each table name in it stands for.
#[derive(Clone)]
pub struct Select {
    pub sql: String,
    pub tables: BTreeMap<String, Table>,
}

#[derive(Clone)]
pub enum Table {
    Scan(Arc<dyn Scan>),
    View(Select),
}

/// Streams the rows of `query`, in which `now()` is `now`. A query that only filters and computes columns keeps its
/// table's row order. Sorts, joins and groups spill to temporary files rather than pass the budget.
pub fn select(query: &Select, now: Micros, budget: &Budget) -> Result<(SchemaRef, Batches<'static>)> {
    let plan = logical_plan(query, now, budget)?;
    // Hash joins are the fast ones but cannot spill. They take their memory before they give any rows.
    let (first, mut stream) = match block_on(start(&plan, true, now, budget)) {
        Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
            block_on(start(&plan, false, now, budget))?
        }
        started => started?,
    };
    let schema = stream.schema();
    let has_rows = first.is_some();
    let rest = std::iter::from_fn(move || has_rows.then(|| block_on(stream.try_next()).transpose())?);
    Ok((schema, Box::new(first.map(Ok).into_iter().chain(rest).map(|batch| batch.map_err(Error::from)))))
}

async fn start(
    plan: &LogicalPlan,
    hash_joins: bool,
    now: Micros,
    budget: &Budget,
) -> Result<(Option<RecordBatch>, SendableRecordBatchStream), DataFusionError> {
    use LogicalPlan::{Filter, Limit, Projection, SubqueryAlias, TableScan};
    // The rest of the tasks' memory is for reading ahead.
    let memory = budget.for_tasks() / 3 * 2;
    let mut state = session(now, SessionStateBuilder::new().with_runtime_env(runtime(memory)?));
    let optimized = state.optimize(plan)?;
    let is_heavy = optimized
        .exists(|node| Ok(!matches!(node, Filter(_) | Limit(_) | Projection(_) | SubqueryAlias(_) | TableScan(_))))?;
    let options = state.config_mut().options_mut();
    let partitions = if is_heavy { (memory / PARTITION_BYTES).clamp(1, runtime::threads()) } else { 1 };
    // DataFusion plans a sort-merge join only over several partitions.
    let partitions = partitions.max(if hash_joins { 1 } else { 2 });
    options.execution.target_partitions = partitions;
    options.execution.sort_spill_reservation_bytes = (memory / 16 / partitions).min(10 << 20);
    options.optimizer.prefer_hash_join = hash_joins;
    let physical = state.query_planner().create_physical_plan(&optimized, &state).await?;
    let mut stream = datafusion::physical_plan::execute_stream(physical, state.task_ctx())?;
    Ok((stream.try_next().await?, stream))
}

fn session(now: Micros, builder: SessionStateBuilder) -> SessionState {
    let mut config = SessionConfig::new().with_batch_size(BATCH_ROWS);
    config.options_mut().sql_parser.enable_ident_normalization = false;
    // It gives a struct column two names when a field of it is taken through a view, and the scan gains nothing by it.
    config.options_mut().optimizer.enable_leaf_expression_pushdown = false;
    config.options_mut().execution.time_zone = Some("UTC".into());
    let mut state = builder.with_config(config).with_default_features().with_analyzer_rules(analyzer_rules()).build();
    state.mark_start_execution();
    state.execution_props_mut().query_execution_start_time = chrono::DateTime::from_timestamp_micros(now);
    state
}

fn logical_plan(query: &Select, now: Micros, budget: &Budget) -> Result<LogicalPlan> {
    let plan_of = |table: &Table| match table {
        Table::Scan(scan) => scan_plan(scan.clone(), budget),
        Table::View(view) => logical_plan(view, now, budget),
    };
    let plans = query.tables.values().map(plan_of).collect::<Result<Vec<_>>>()?;
    let names: Vec<&str> = query.tables.keys().map(String::as_str).collect();
    let columns: Fields = plans.iter().flat_map(|plan| plan.schema().fields()).cloned().collect();
    let (statement, spellings) = names::parse(&query.sql, &names, &columns)?;

    let context = SessionContext::new_with_state(session(now, SessionStateBuilder::new()));
    for (name, plan) in names.iter().zip(plans) {
        let name = TableReference::bare(spellings.of(name));
        // Names that differ only in case are one table.
        if !context.table_exist(name.clone())? {
            context.register_table(name, view(plan, &spellings)?)?;
        }
    }
    context.register_udtf(AS_OF, Arc::new(AsOf { tables: query.tables.clone(), spellings, budget: budget.clone() }));
    let mut state = context.state();
    state.execution_props_mut().query_execution_start_time = chrono::DateTime::from_timestamp_micros(now);
    // These leave out the names that the query itself defines.
    let mut unknown = state.resolve_table_references(&statement)?;
    unknown.retain(|name| !context.table_exist(name.clone()).unwrap_or(false));
    let read = names::tables_read(&statement);
    let unknown = read.iter().find_map(|read| unknown.iter().find(|name| name.table() == read));
    // Planning waits for nothing, and outside the runtime `as_of` may read from storage.
    let plan = futures::FutureExt::now_or_never(state.statement_to_plan(statement));
    let plan = plan.ok_or_else(|| Error::internal("planning SQL had to wait"))?.map_err(|error| {
        match unknown.filter(|_| matches!(error.find_root(), DataFusionError::Plan(_))) {
            Some(name) => Error::config(format!("the SQL reads `{name}`, and there is no such table"))
                .hint("`lakesnap list` shows the project's; in a model, name one with `ref()` or `source()`"),
            None => error.into(),
        }
    })?;
    let only_reads = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    only_reads.verify_plan(&plan).map_err(|_| names::not_a_query())?;
    Ok(plan)
}

fn scan_plan(scan: Arc<dyn Scan>, budget: &Budget) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan("scan", provider_as_source(Arc::new(Provider::new(scan, budget))), None)?.build()?)
}

/// `plan`, with its columns spelled as the query spells them.
fn view(plan: LogicalPlan, spellings: &Spellings) -> Result<Arc<dyn TableProvider>> {
    let respelled = plan.schema().columns().into_iter().map(|column| {
        let name = spellings.of(&column.name).to_owned();
        Expr::Column(column).alias(name)
    });
    let respelled: Vec<_> = respelled.collect();
    Ok(Arc::new(ViewTable::new(LogicalPlanBuilder::new(plan).project(respelled)?.build()?, None)))
}

/// `as_of(snapshot, time)`.
struct AsOf {
    tables: BTreeMap<String, Table>,
    spellings: Spellings,
    budget: Budget,
}

impl AsOf {
    fn table(&self, arguments: &[Expr]) -> Result<Arc<dyn TableProvider>> {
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
        let rows = match self.tables.iter().find(|(known, _)| same_name(known, &name)) {
            Some((_, Table::Scan(scan))) => scan.as_of(time)?,
            _ => None,
        };
        let rows = rows.ok_or_else(|| {
            let error = usage(format!("`{name}` is not a snapshot"));
            match nearest(&name, self.tables.keys().map(String::as_str)).filter(|near| !same_name(near, &name)) {
                Some(near) => error.hint(format!("did you mean `{near}`?")),
                None => error,
            }
        })?;
        view(scan_plan(rows, &self.budget)?, &self.spellings)
    }
}

impl TableFunctionImpl for AsOf {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>, DataFusionError> {
        Ok(self.table(args.exprs())?)
    }
}

impl fmt::Debug for AsOf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(AS_OF)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, StringViewArray, TimestampMicrosecondArray};
    use arrow::util::display::array_value_to_string;
    use itertools::Itertools;

    use super::*;
    use crate::model::ErrorKind;

    /// `parts` parts of `rows` rows, numbered on from one part to the next. Every `Until` is 9999-12-31.
    struct Numbered {
        parts: usize,
        rows: i64,
        schema: SchemaRef,
    }

    fn numbered_batch(ids: std::ops::Range<i64>) -> RecordBatch {
        let until =
            TimestampMicrosecondArray::from_iter_values(ids.clone().map(|_| time::parse("9999-12-31").unwrap()));
        let names = StringViewArray::from_iter_values(ids.clone().map(|id| format!("the name of number {id}")));
        let columns: [(&str, ArrayRef); 3] = [
            ("ID", Arc::new(Int64Array::from_iter_values(ids))),
            ("Full Name", Arc::new(names)),
            ("Until", Arc::new(until.with_timezone("UTC"))),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    }

    impl Scan for Numbered {
        fn schema(&self) -> &SchemaRef {
            &self.schema
        }

        fn parts(&self) -> usize {
            self.parts
        }

        fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>> {
            let first = part as i64 * self.rows;
            Ok(Box::new([Ok(numbered_batch(first..first + self.rows).project(columns)?)].into_iter()))
        }

        /// As many parts as days have passed since 1970.
        fn as_of(&self, time: Micros) -> Result<Option<Arc<dyn Scan>>> {
            Ok(Some(numbered((time / time::DAY) as usize, self.rows)))
        }
    }

    fn numbered(parts: usize, rows: i64) -> Arc<dyn Scan> {
        Arc::new(Numbered { parts, rows, schema: numbered_batch(0..0).schema() })
    }

    fn run_on(scan: Arc<dyn Scan>, memory: usize, sql: &str) -> Result<String> {
        let mut tables = BTreeMap::from(["People", "crm.people"].map(|name| (name.into(), Table::Scan(scan.clone()))));
        let odd = Select { sql: "select id as Odd_Id from people where id % 2 = 1".into(), tables: tables.clone() };
        tables.insert("odd".into(), Table::View(odd));
        let (schema, batches) = select(&Select { sql: sql.into(), tables }, 2 * time::DAY, &Budget::new(memory))?;
        let mut lines = vec![schema.fields().iter().map(|field| field.name()).join(",")];
        for batch in batches {
            let batch = batch?;
            let line = |row| batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()).join(",");
            lines.extend((0..batch.num_rows()).map(line));
        }
        Ok(lines.join(" "))
    }

    fn run(sql: &str) -> String {
        run_on(numbered(3, 2), 1 << 30, sql).unwrap()
    }

    #[test]
    fn names_match_in_any_case_and_keep_their_spelling() {
        assert_eq!(
            run(r#"select id, "full name" from PEOPLE p where P.Id = 1"#),
            "ID,Full Name 1,the name of number 1"
        );
        assert_eq!(run("with X as (select ID as id from CRM.People) select * from x where ID > 3"), "id 4 5");
        assert_eq!(run("select ODD_ID from odd"), "Odd_Id 1 3 5");
        assert_eq!(run("select COUNT(*) as N from crm.people join odd on people.id = odd_id"), "N 3");
    }

    #[test]
    fn the_year_9999_compares_with_text_dates_and_now() {
        let conditions =
            ["= '9999-12-31'", "= date '9999-12-31'", "= timestamp '9999-12-31'", "> now()", "> current_date + 1"];
        for condition in conditions {
            assert_eq!(run(&format!("select count(*) as n from people where until {condition}")), "n 6", "{condition}");
        }
        let united = "select until from people union select timestamp '9999-12-30' union select now() order by 1";
        assert_eq!(run(united), "Until 1970-01-03T00:00:00Z 9999-12-30T00:00:00Z 9999-12-31T00:00:00Z");
        let listed =
            "select count(*) as n from people, (values (timestamp '9999-12-31'), (now())) v(t) where t < until";
        assert_eq!(run(listed), "n 6");
        let either = "select max(case when id = 1 then until else now() end) as t from people";
        assert_eq!(run(either), "t 9999-12-31T00:00:00Z");
    }

    #[test]
    fn now_is_the_time_that_was_handed_in() {
        assert_eq!(run("select now() as t, current_date as d"), "t,d 1970-01-03T00:00:00Z,1970-01-03");
    }

    #[test]
    fn as_of_takes_a_name_and_any_constant_time() {
        assert_eq!(run("select people.id from as_of(people, '1970-01-02')"), "ID 0 1");
        assert_eq!(run("select count(*) as n from AS_OF('People', now() - interval '1 day')"), "n 2");
        let error = run_on(numbered(1, 1), 1 << 30, "select * from as_of(odd, '1970-01-02')").unwrap_err();
        assert_eq!(error.message, "`odd` is not a snapshot");
    }

    #[test]
    fn only_one_query_is_allowed() {
        let statements =
            ["copy people to 'x.csv'", "create table t as select 1", "select 1; select 2", "select 1 into t", ""];
        for sql in statements {
            assert_eq!(run_on(numbered(1, 1), 1 << 30, sql), Err(names::not_a_query()), "{sql}");
        }
        assert_eq!(run_on(numbered(1, 1), 1 << 30, "select nope from people").unwrap_err().kind, ErrorKind::Config);
    }

    #[test]
    fn a_join_past_the_budget_spills() {
        let sql = r#"select count(*) as n from people a join people b on a."full name" = b."full name""#;
        assert_eq!(run_on(numbered(100, 8000), 128_000_000, sql).unwrap(), "n 800000");
    }
}
