//! A stage of the engine as a DataFusion operator, whose rows are messages.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, UInt8Array, UInt32Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt8Type, UInt32Type};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use bytes::Bytes;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result as Planned};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::col;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::distributed::{self, Dispatch, Inbox, Message, Stage};
use crate::model::{Error, Result};
use crate::storage::{Budget, Scratch, Stores};

/// Every release reads this much of an operator's encoding, so that it can refuse the work of another.
pub const RELEASE: &str = concat!("lakesnap release ", env!("CARGO_PKG_VERSION"));
/// Messages are sent on once they add up to this.
const BATCH_BYTES: usize = 1 << 20;

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let fields = [("stage", DataType::UInt8), ("task", DataType::UInt32), ("body", DataType::Binary)];
    Arc::new(Schema::new(fields.map(|(name, kind)| Field::new(name, kind, false)).to_vec()))
});

fn to_batch(messages: &[Message]) -> Result<RecordBatch> {
    let columns: [ArrayRef; 3] = [
        Arc::new(UInt8Array::from_iter_values(messages.iter().map(|message| message.stage as u8))),
        Arc::new(UInt32Array::from_iter_values(messages.iter().map(|message| message.task))),
        Arc::new(BinaryArray::from_iter_values(messages.iter().map(|message| &message.body))),
    ];
    Ok(RecordBatch::try_new(SCHEMA.clone(), columns.to_vec())?)
}

pub fn messages(batch: &RecordBatch) -> impl Iterator<Item = Message> {
    (0..batch.num_rows()).map(|row| Message {
        stage: Stage::numbered(batch.column(0).as_primitive::<UInt8Type>().value(row)),
        task: batch.column(1).as_primitive::<UInt32Type>().value(row),
        body: Bytes::copy_from_slice(batch.column(2).as_binary::<i32>().value(row)),
    })
}

/// The whole job. Ballista cuts it into stages at each repartition.
pub fn plan(dispatch: &Dispatch) -> Planned<Arc<dyn ExecutionPlan>> {
    let [scans, partitions, writes] = dispatch.tasks;
    let start = |task| Ok(vec![to_batch(&[Message { stage: Stage::Scan, task, body: Bytes::new() }])?]);
    let starts = (0..scans as u32).map(start).collect::<Result<Vec<_>>>()?;
    let mut plan: Arc<dyn ExecutionPlan> = MemorySourceConfig::try_new_exec(&starts, SCHEMA.clone(), None)?;
    // Tasks are spread by their numbers' hashes, so the few large write tasks get room to land apart.
    for (stage, slots) in Stage::WORKING.into_iter().zip([None, Some(partitions.min(scans)), Some(2 * writes)]) {
        if let Some(slots) = slots {
            let by_task = Partitioning::Hash(vec![col("task", &SCHEMA)?], slots.max(1));
            plan = Arc::new(RepartitionExec::try_new(plan, by_task)?);
        }
        let step = Step { release: RELEASE.to_owned(), spec: dispatch.spec.clone(), stage: stage as u8 };
        plan = StageExec::over(plan, step, None);
    }
    Ok(plan)
}

/// What an executor works with.
#[derive(Clone)]
pub struct Site {
    pub release: &'static str,
    pub stores: Stores,
    pub budget: Budget,
}

#[derive(Clone, Serialize, Deserialize)]
struct Step {
    release: String,
    #[serde(rename = "order")]
    spec: String,
    stage: u8,
}

#[derive(Clone)]
pub struct StageExec {
    input: Arc<dyn ExecutionPlan>,
    step: Step,
    /// Present on an executor.
    site: Option<Site>,
    properties: Arc<PlanProperties>,
}

impl StageExec {
    fn over(input: Arc<dyn ExecutionPlan>, step: Step, site: Option<Site>) -> Arc<dyn ExecutionPlan> {
        let partitioning = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
        let equivalences = EquivalenceProperties::new(SCHEMA.clone());
        let properties = PlanProperties::new(equivalences, partitioning, EmissionType::Both, Boundedness::Bounded);
        Arc::new(Self { input, step, site, properties: properties.into() })
    }
}

impl ExecutionPlan for StageExec {
    fn name(&self) -> &str {
        "LakesnapStage"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    /// A task's messages must stay together.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Planned<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children[0].clone(), self.step.clone(), self.site.clone()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        let Step { release, spec, stage } = self.step.clone();
        let Site { release: ours, stores, budget } =
            self.site.clone().ok_or_else(|| Error::internal("not an executor"))?;
        if release != ours {
            return Err(DataFusionError::Execution(format!("{OTHER_RELEASE} {ours}, and the job is from {release}")));
        }
        let mut input = self.input.execute(partition, context)?;
        let stage = Stage::numbered(stage);
        let mut output = RecordBatchReceiverStream::builder(SCHEMA.clone(), 2);
        let sender = output.tx();
        let runtime = tokio::runtime::Handle::current();
        output.spawn_blocking(move || {
            let waiting = Mutex::new((Vec::new(), 0));
            let flush = |(messages, _): (Vec<_>, usize)| {
                sender.blocking_send(Ok(to_batch(&messages)?)).map_err(|_| Error::storage("the task was cancelled"))
            };
            let send = |message: Message| {
                let mut waiting = waiting.lock();
                waiting.1 += message.body.len();
                waiting.0.push(message);
                if waiting.1 < BATCH_BYTES { Ok(()) } else { flush(std::mem::take(&mut *waiting)) }
            };
            let mut inbox = Inbox::new(&Scratch::new(&budget));
            // Ballista must see its own errors as they are, to know that it should redo a lost executor's work.
            while let Some(batch) = runtime.block_on(input.try_next())? {
                for message in messages(&batch) {
                    if message.stage == stage { inbox.put(&message)? } else { send(message)? }
                }
            }
            distributed::work(&spec, stage, inbox, &stores, &send)?;
            Ok(flush(waiting.into_inner())?)
        });
        Ok(output.build())
    }
}

/// How the failure of a task on an executor of another release begins.
pub const OTHER_RELEASE: &str = "an executor runs";

impl DisplayAs for StageExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Debug for StageExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {:?}", self.name(), Stage::numbered(self.step.stage))
    }
}

/// Encodes our operator and Ballista's own.
pub fn codec(site: Option<Site>) -> Arc<dyn PhysicalExtensionCodec> {
    let ballista = Arc::new(BallistaPhysicalExtensionCodec::default());
    Arc::new(ComposedPhysicalExtensionCodec::new(vec![Arc::new(StageCodec(site)), ballista]))
}

struct StageCodec(Option<Site>);

impl PhysicalExtensionCodec for StageCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let input = inputs.first().ok_or_else(|| Error::internal("a stage has no input"))?;
        Ok(StageExec::over(input.clone(), serde_json::from_slice(bytes).map_err(Error::internal)?, self.0.clone()))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<()> {
        let stage = node.downcast_ref::<StageExec>().ok_or_else(|| Error::internal("not a stage"))?;
        Ok(serde_json::to_writer(bytes, &stage.step).map_err(Error::internal)?)
    }
}

impl fmt::Debug for StageCodec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("StageCodec")
    }
}
