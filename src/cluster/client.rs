//! Submitting a job, following it, and fetching its reports.
//!
//! Ballista's `execute_physical_plan` does all three, but keeps the job's id to itself, without which there is no
//! progress to show and no way to delete the shuffled keys afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::client::BallistaClient;
use ballista_core::config as settings;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CleanJobDataParams, ExecuteQueryParams, GetJobMetricsParams, GetJobStatusParams, KeyValuePair, PartitionLocation,
    execute_query_result, job_status,
};
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_endpoint};
use datafusion_proto::physical_plan::AsExecutionPlan;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::TryStreamExt;
use http::StatusCode;
use tonic::codegen::Service;
use tonic::transport::Channel;

use super::datafusion_operator::{self, OTHER_RELEASE};
use super::{Access, MESSAGE_BYTES, READY_PATH, cause};
use crate::engine::distributed::{Dispatch, Message};
use crate::model::{CLUSTER_TOKEN_VARIABLE, Endpoint, Error, Event, Observer, Result};
use crate::runtime::block_on;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const ANSWER_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// An executor can die between the end of a job and the fetching of its reports.
const ATTEMPTS: usize = 3;

/// Nothing of the project's, since settings reach the scheduler.
const SETTINGS: [(&str, &str); 8] = [
    (settings::BALLISTA_JOB_NAME, "lakesnap"),
    // The stages are what they are, and each task is worth an executor's slot.
    (settings::BALLISTA_ADAPTIVE_PLANNER_ENABLED, "false"),
    (settings::BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, "1"),
    // A row is a message of up to a megabyte, and what Ballista holds comes out of the executor's memory limit.
    (settings::BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, "32"),
    (settings::BALLISTA_SHUFFLE_SORT_BASED_MEMORY_LIMIT_PER_TASK_BYTES, "33554432"),
    (settings::BALLISTA_SHUFFLE_READER_MAX_BYTES_IN_FLIGHT, "16777216"),
    (settings::BALLISTA_SHUFFLE_COMPRESSION_CODEC, "none"),
    (settings::BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, "500"),
];

fn unreachable(scheduler: &Endpoint, error: &(dyn std::error::Error + 'static)) -> Error {
    Error::storage(format!("cannot reach the scheduler at {scheduler}: {}", cause(error)))
        .hint("check the address, and that `lakesnap cluster scheduler` runs there; pass `--tls-ca` if it has TLS, and only then")
}

async fn connect(scheduler: &Endpoint, access: &Access) -> Result<Channel> {
    let connect = async {
        let plain = create_grpc_client_endpoint(format!("http://{scheduler}"), Some(&GrpcClientConfig::default()))?;
        Ok::<_, Failure>(access.securing()(plain)?.connect().await?)
    };
    connect.await.map_err(|error| unreachable(scheduler, &*error))
}

/// Fails unless a scheduler answers, and accepts the token.
pub fn has_executors(scheduler: &Endpoint, access: &Access) -> Result<bool> {
    let ask = async {
        let mut channel = connect(scheduler, access).await?;
        let request = http::Request::get(READY_PATH).body(tonic::body::Body::empty()).map_err(Error::internal)?;
        let ready = std::future::poll_fn(|context| channel.poll_ready(context)).await;
        ready.map_err(|error| unreachable(scheduler, &error))?;
        channel.call(request).await.map(|reply| reply.status()).map_err(|error| unreachable(scheduler, &error))
    };
    let status = block_on(async { tokio::time::timeout(ANSWER_TIME, ask).await });
    match status.map_err(|error| unreachable(scheduler, &error))?? {
        StatusCode::OK => Ok(true),
        StatusCode::SERVICE_UNAVAILABLE => Ok(false),
        StatusCode::UNAUTHORIZED => Err(Error::config(format!("the scheduler at {scheduler} refuses this token"))
            .hint(format_args!("give every process of the cluster the same `{CLUSTER_TOKEN_VARIABLE}`"))),
        _ => Err(Error::config(format!("what answers at {scheduler} is not a scheduler"))
            .hint("give the address that `lakesnap cluster scheduler` prints")),
    }
}

/// Runs the job, and gives the messages that come out of it.
pub fn carry(scheduler: &Endpoint, access: &Access, dispatch: &Dispatch, observer: &Observer) -> Result<Vec<Message>> {
    let mut plan = Vec::new();
    PhysicalPlanNode::try_from_physical_plan(datafusion_operator::plan(dispatch)?, &*datafusion_operator::codec(None))?
        .try_encode(&mut plan)?;
    let mut lost = None;
    for _ in 0..ATTEMPTS {
        match block_on(attempt(scheduler, access, plan.clone(), observer))? {
            Ok(messages) => return Ok(messages),
            Err(error) => lost = Some(error),
        }
    }
    Err(Error::storage(format!("cannot fetch the job's reports from an executor: {}", lost.unwrap_or_default()))
        .hint("nothing was committed; this machine must reach each executor at its `--advertise` address"))
}

/// The inner error is a failure to fetch the result of a job that succeeded.
async fn attempt(
    scheduler: &Endpoint,
    access: &Access,
    plan: Vec<u8>,
    observer: &Observer,
) -> Result<Result<Vec<Message>, String>> {
    let mut client = SchedulerGrpcClient::new(connect(scheduler, access).await?)
        .max_encoding_message_size(MESSAGE_BYTES as usize)
        .max_decoding_message_size(MESSAGE_BYTES as usize);
    let settings = SETTINGS.map(|(key, value)| KeyValuePair { key: key.into(), value: Some(value.into()) }).to_vec();
    let id = uuid::Uuid::new_v4().to_string();
    let query = Some(Query::PhysicalPlan(plan));
    let mut request =
        tonic::Request::new(ExecuteQueryParams { query, settings, session_id: id.clone(), operation_id: id });
    ballista_core::version::insert_version_header(request.metadata_mut());
    let job_id = match client.execute_query(request).await.map(|reply| reply.into_inner().result) {
        Ok(Some(execute_query_result::Result::Success(job))) => job.job_id,
        Ok(refusal) => return Err(failed(&format!("{refusal:?}"))),
        Err(status) => return Err(failed(status.message())),
    };

    let mut stages_done = 0;
    let mut last_heard = Instant::now();
    let locations = loop {
        let reply = client.get_job_status(GetJobStatusParams { job_id: job_id.clone() }).await;
        match reply.map_err(|error| unreachable(scheduler, &error))?.into_inner().status.and_then(|job| job.status) {
            Some(job_status::Status::Successful(job)) => break job.partition_location,
            Some(job_status::Status::Failed(job)) => return Err(failed(&job.error)),
            Some(_) => last_heard = Instant::now(),
            // The scheduler hands out a job's id a moment before it knows the job.
            None if last_heard.elapsed() < ANSWER_TIME => {}
            None => return Err(failed("the scheduler has forgotten it, as after a restart")),
        }
        let metrics = client.get_job_metrics(GetJobMetricsParams { job_id: job_id.clone() }).await;
        let finished = metrics.map_or(0, |metrics| metrics.into_inner().stages.len());
        while stages_done < finished {
            stages_done += 1;
            observer(Event::Note(format!("the cluster has finished stage {stages_done} of 3")));
            observer(Event::Advanced(1));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    let fetched = futures::future::try_join_all(locations.into_iter().map(|location| fetch(location, access))).await;
    _ = client.clean_job_data(CleanJobDataParams { job_id, remove_stage_ids: Vec::new() }).await;
    Ok(fetched.map(|messages| messages.into_iter().flatten().collect()).map_err(|error| cause(&*error)))
}

async fn fetch(location: PartitionLocation, access: &Access) -> Result<Vec<Message>, Failure> {
    let layout = location.layout();
    let (executor, partition) = location.executor_meta.zip(location.partition_id).ok_or("the scheduler names none")?;
    let port = executor.port as u16;
    let bytes = MESSAGE_BYTES as usize;
    let securing = Some(Arc::new(BallistaConfigGrpcEndpoint::new(access.securing())));
    let mut client = BallistaClient::try_new(&executor.host, port, bytes, false, securing, 1, 0, 0, 0).await?;
    let batches = client.fetch_partition(&executor.id, &partition.into(), location.file_id, layout, false).await?;
    Ok(batches.try_collect::<Vec<_>>().await?.iter().flat_map(datafusion_operator::messages).collect())
}

fn failed(why: &str) -> Error {
    // Ballista wraps a task's error in several layers of debug output.
    match why.find(OTHER_RELEASE).and_then(|start| why[start..].split(['"', '\\', '\n']).next()) {
        Some(mismatch) => Error::config(mismatch).hint("nothing was committed; run one release on every machine"),
        None => Error::storage(format!("the cluster failed the job: {}", why.trim()))
            .hint("nothing was committed; run again"),
    }
}
