//! Ballista runs any query that it is sent. These make its scheduler and executors refuse all but lakesnap's jobs.

use std::sync::Arc;

use ballista_core::JobId;
use ballista_core::execution_plans::{ShuffleReaderExec, ShuffleWriterExec, SortShuffleWriterExec};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use bytes::BufMut;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::{DataFusionError, Result as Planned};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::prelude::SessionConfig;
use datafusion_proto::logical_plan::{AsLogicalPlan, LogicalExtensionCodec};
use datafusion_proto::physical_plan::{AsExecutionPlan, PhysicalExtensionCodec};
use datafusion_proto::protobuf::PhysicalPlanNode;

use super::datafusion_operator::StageExec;

fn foreign(what: &str) -> DataFusionError {
    DataFusionError::Plan(format!("this cluster runs only lakesnap's jobs, and no {what}"))
}

/// Refuses a plan that has anything but stages, the messages that start them, and operators that `pass_messages`.
fn check(plan: &Arc<dyn ExecutionPlan>, passes_messages: fn(&dyn ExecutionPlan) -> bool) -> Planned<()> {
    let is_start = |node: &dyn ExecutionPlan| {
        node.downcast_ref::<DataSourceExec>().is_some_and(|scan| scan.data_source().is::<MemorySourceConfig>())
    };
    let refuse_foreign = |node: &Arc<dyn ExecutionPlan>| match node.is::<StageExec>() {
        false if !is_start(&**node) && !passes_messages(&**node) => Err(foreign(node.name())),
        _ => Ok(false),
    };
    plan.exists(refuse_foreign).map(drop)
}

/// The scheduler's encoding of a physical plan.
#[derive(Clone, Debug)]
pub struct OwnPlan(PhysicalPlanNode);

impl AsExecutionPlan for OwnPlan {
    fn try_decode(bytes: &[u8]) -> Planned<Self> {
        PhysicalPlanNode::try_decode(bytes).map(Self)
    }

    fn try_encode<B: BufMut>(&self, bytes: &mut B) -> Planned<()> {
        self.0.try_encode(bytes)
    }

    fn try_into_physical_plan(
        &self,
        context: &TaskContext,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let plan = self.0.try_into_physical_plan(context, codec)?;
        check(&plan, |node| node.is::<RepartitionExec>()).map(|()| plan)
    }

    fn try_from_physical_plan(plan: Arc<dyn ExecutionPlan>, codec: &dyn PhysicalExtensionCodec) -> Planned<Self> {
        PhysicalPlanNode::try_from_physical_plan(plan, codec).map(Self)
    }
}

/// The scheduler's encoding of a logical plan, of which there is none. Even decoding one could read a file.
#[derive(Clone, Debug)]
pub enum NoLogicalPlan {}

impl AsLogicalPlan for NoLogicalPlan {
    fn try_decode(_: &[u8]) -> Planned<Self> {
        Err(foreign("logical plan"))
    }

    fn try_encode<B: BufMut>(&self, _: &mut B) -> Planned<()> {
        match *self {}
    }

    fn try_into_logical_plan(&self, _: &TaskContext, _: &dyn LogicalExtensionCodec) -> Planned<LogicalPlan> {
        match *self {}
    }

    fn try_from_logical_plan(_: &LogicalPlan, _: &dyn LogicalExtensionCodec) -> Planned<Self> {
        Err(foreign("logical plan"))
    }
}

/// An executor checks each task for itself, whatever its scheduler has let through.
pub struct OwnTasks(pub DefaultExecutionEngine);

impl ExecutionEngine for OwnTasks {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        folder: &str,
        config: &SessionConfig,
    ) -> Planned<Arc<dyn QueryStageExecutor>> {
        check(&plan, |node| {
            node.is::<ShuffleReaderExec>() || node.is::<ShuffleWriterExec>() || node.is::<SortShuffleWriterExec>()
        })?;
        self.0.create_query_stage_exec(job, stage, task, partitions, plan, folder, config)
    }
}
