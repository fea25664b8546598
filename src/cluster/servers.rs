//! Ballista's scheduler and executor, taught our operator.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use super::datafusion_operator::{RELEASE, Site, codec};
use super::{MESSAGE_BYTES, cause};
use crate::model::{Endpoint, Error, Result};
use crate::runtime::{self, block_on};
use crate::storage::{Budget, StorePath, Stores};

/// Executors ask for work, so each needs one port, and finds a restarted scheduler by itself.
const SCHEDULING: TaskSchedulingPolicy = TaskSchedulingPolicy::PullStaged;
/// A busy executor calls every 5 seconds. One that is silent for this long has its tasks run elsewhere.
const SILENCE_SECONDS: u64 = 20;
/// How long a job waits for a new executor after losing the last.
const GRACE_SECONDS: u64 = 60;

fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = bound.map_err(|error| {
        Error::config(format!("cannot listen on {address}: {error}")).hint("choose another address with `--bind`")
    })?;
    Ok((listener, address))
}

/// Serves until the process is stopped. `on_listening` hears the address, whose port may have been left to the system.
pub fn serve_scheduler(address: SocketAddr, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    let (listener, address) = listen(address)?;
    let config = SchedulerConfig {
        bind_host: address.ip().to_string(),
        bind_port: address.port(),
        scheduling_policy: SCHEDULING,
        executor_timeout_seconds: SILENCE_SECONDS,
        expire_dead_executor_interval_seconds: 1,
        no_executors_grace_period_seconds: GRACE_SECONDS,
        grpc_server_max_decoding_message_size: MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MESSAGE_BYTES,
        override_physical_codec: Some(codec(None)),
        ..SchedulerConfig::default()
    };
    let serve = async {
        let cluster = BallistaCluster::new_from_config(&config).await?;
        let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
        listener.set_nonblocking(true)?;
        on_listening(address);
        start_grpc_service_with_listener(tokio::net::TcpListener::from_std(listener)?, scheduler).await
    };
    block_on(serve).map_err(|error| Error::storage(format!("the scheduler has stopped: {}", cause(&error))))
}

pub struct Executor {
    pub scheduler: Endpoint,
    /// Where it serves what it has shuffled. Port 0 is any free one.
    pub bind: SocketAddr,
    /// The host by which the others reach it, where that is not the address that the scheduler sees.
    pub advertise: Option<String>,
    /// Holds what it shuffles.
    pub folder: StorePath,
}

/// Works until the process is told to stop.
pub fn serve_executor(
    executor: Executor,
    stores: Stores,
    budget: Budget,
    on_listening: impl FnOnce(SocketAddr),
) -> Result<()> {
    // Ballista takes a port's number, not a listener.
    let (_, address) = listen(executor.bind)?;
    let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
    let config = ExecutorProcessConfig {
        external_host: executor.advertise.or((!address.ip().is_unspecified()).then(|| host.clone())),
        bind_host: host,
        port: address.port(),
        scheduler_host: executor.scheduler.host.clone(),
        scheduler_port: executor.scheduler.port,
        vcores: runtime::threads(),
        task_scheduling_policy: SCHEDULING,
        work_dir: Some(executor.folder.to_string()),
        // A job whose scheduler died is never cleaned up otherwise.
        job_data_clean_up_interval_seconds: 3600,
        job_data_ttl_seconds: 24 * 3600,
        memory_pool_size: Some(0),
        grpc_max_decoding_message_size: MESSAGE_BYTES,
        grpc_max_encoding_message_size: MESSAGE_BYTES,
        override_physical_codec: Some(codec(Some(Site { release: RELEASE, stores, budget }))),
        ..ExecutorProcessConfig::default()
    };
    super::client::has_executors(&executor.scheduler)?;
    on_listening(address);
    block_on(start_executor_process(Arc::new(config)))
        .map_err(|error| Error::storage(format!("the executor has stopped: {}", cause(&error))))
}
