//! Ballista's scheduler and executor, taught our operator.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::error::BallistaError;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_core::utils::{GrpcServerConfig, create_grpc_server, default_config_producer};
use ballista_executor::ArrowFlightServerProvider;
use ballista_executor::execution_engine::DefaultExecutionEngine;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::flight_service::BallistaFlightService;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::create_scheduler;
use ballista_scheduler::scheduler_server::SchedulerServer;
use http::StatusCode;
use parking_lot::Mutex;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

use super::datafusion_operator::{RELEASE, Site, codec};
use super::own_plans::{NoLogicalPlan, OwnPlan, OwnTasks};
use super::{Access, MESSAGE_BYTES, READY_PATH, cause};
use crate::model::{Endpoint, Error, Result, Tls};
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

fn incoming(listener: TcpListener) -> std::io::Result<TcpIncoming> {
    listener.set_nonblocking(true)?;
    Ok(TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true)))
}

/// Serves until the process is stopped. `on_listening` hears the address, whose port may have been left to the system.
pub fn serve_scheduler(address: SocketAddr, tls: &Tls, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    let access = Access::new(tls, Some(address), None)?;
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
    let stopped = |error: BallistaError| Error::storage(format!("the scheduler has stopped: {}", cause(&error)));
    let create =
        async { create_scheduler(BallistaCluster::new_from_config(&config).await?, Arc::new(config.clone())).await };
    let routes = scheduler_routes(block_on(create).map_err(stopped)?);
    let server = access.guard(create_grpc_server(&GrpcServerConfig::default()).accept_http1(true), routes)?;
    on_listening(address);
    block_on(async { server.serve_with_incoming(incoming(listener)?).await.map_err(BallistaError::from) })
        .map_err(stopped)
}

/// Ballista's own server cannot be guarded, and would also pass calls on to the executors.
fn scheduler_routes(scheduler: SchedulerServer<NoLogicalPlan, OwnPlan>) -> axum::Router {
    let calls = SchedulerGrpcServer::new(scheduler.clone())
        .max_encoding_message_size(MESSAGE_BYTES as usize)
        .max_decoding_message_size(MESSAGE_BYTES as usize);
    let ready = async move || {
        let executors = scheduler.state.executor_manager.get_executors_state().await.unwrap_or_default();
        let status = if scheduler.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, format!("executors: {}\n", executors.len()))
    };
    Routes::new(calls).into_axum_router().route(READY_PATH, axum::routing::get(ready))
}

/// Serves the shuffled keys in an executor's `folder`, in place of Ballista's unguarded server.
fn shuffle_server(listener: TcpListener, folder: String, access: &Access) -> Result<Arc<ArrowFlightServerProvider>> {
    let reads = FlightServiceServer::new(BallistaFlightService::new(folder))
        .max_encoding_message_size(MESSAGE_BYTES as usize)
        .max_decoding_message_size(MESSAGE_BYTES as usize);
    let server =
        access.guard(create_grpc_server(&GrpcServerConfig::default()), Routes::new(reads).into_axum_router())?;
    let unstarted = Mutex::new(Some((server, listener)));
    Ok(Arc::new(move |_, _, mut shutdown, _| {
        let unstarted = unstarted.lock().take();
        tokio::spawn(async move {
            let (server, listener) = unstarted.ok_or_else(|| BallistaError::Internal("started twice".into()))?;
            Ok(server.serve_with_incoming_shutdown(incoming(listener)?, shutdown.recv()).await?)
        })
    }))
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
    let access = Access::new(&executor.scheduler.tls, Some(executor.bind), Some(&executor.scheduler))?;
    let (listener, address) = listen(executor.bind)?;
    let securing = access.securing();
    let session =
        move || default_config_producer().with_ballista_override_create_grpc_client_endpoint(securing.clone());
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
        override_execution_engine: Some(Arc::new(OwnTasks(DefaultExecutionEngine::new()))),
        override_arrow_flight_service: Some(shuffle_server(listener, executor.folder.to_string(), &access)?),
        override_create_grpc_client_endpoint: Some(access.securing()),
        override_config_producer: Some(Arc::new(session)),
        ..ExecutorProcessConfig::default()
    };
    super::client::has_executors(&executor.scheduler, &access)?;
    on_listening(address);
    block_on(start_executor_process(Arc::new(config)))
        .map_err(|error| Error::storage(format!("the executor has stopped: {}", cause(&error))))
}
