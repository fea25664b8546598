//! DataFusion's settings, and running a logical plan within the memory budget.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;

use super::memory::runtime;
use super::microseconds::analyzer_rules;
use crate::columnar::{BATCH_ROWS, Batches};
use crate::model::{Error, Micros, Result};
use crate::runtime::{self, block_on};
use crate::storage::Budget;

/// With less memory than this to each, parallel sorts cannot hold the batches that they must merge.
const PARTITION_BYTES: usize = 48 << 20;

pub fn execute(plan: &LogicalPlan, now: Micros, budget: &Budget) -> Result<(SchemaRef, Batches<'static>)> {
    // Hash joins are the fast ones but cannot spill. They take their memory before they give any rows.
    let (first, mut stream) = match block_on(start(plan, true, now, budget)) {
        Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
            block_on(start(plan, false, now, budget))?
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

pub fn session(now: Micros, builder: SessionStateBuilder) -> SessionState {
    let mut config = SessionConfig::new().with_batch_size(BATCH_ROWS);
    config.options_mut().sql_parser.enable_ident_normalization = false;
    // It gives a struct column two names when a field of it is taken through a view, and the scan gains nothing by it.
    config.options_mut().optimizer.enable_leaf_expression_pushdown = false;
    config.options_mut().execution.time_zone = Some("UTC".into());
    // This rule computes a SELECT's columns before its WHERE, and so fails on the rows that were to be left out.
    let mut rules = PhysicalOptimizer::new().rules;
    rules.retain(|rule| rule.name() != "ProjectionPushdown");
    let builder = builder.with_physical_optimizer_rules(rules);
    let mut state = builder.with_config(config).with_default_features().with_analyzer_rules(analyzer_rules()).build();
    state.mark_start_execution();
    state.execution_props_mut().query_execution_start_time = chrono::DateTime::from_timestamp_micros(now);
    state
}
