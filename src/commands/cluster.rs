//! `cluster`, and the choice of where a job runs. A build without the feature says here how to get it.
#![cfg_attr(not(feature = "cluster"), expect(dead_code, unused_variables))]

use std::net::SocketAddr;

use crate::context::Context;
use crate::engine::{self, Job, JobResult, distributed};
use crate::model::{Endpoint, Error, Result, Tls};
use crate::storage::StorePath;
use crate::table::UncommittedFiles;

pub enum Role {
    Scheduler { tls: Tls },
    Executor { scheduler: Endpoint, advertise: Option<String> },
}

pub fn require_feature() -> Result<()> {
    let lacking = Error::config("this build of lakesnap has no cluster support")
        .hint("use a release package, or build with `cargo install --features cluster`");
    if cfg!(feature = "cluster") { Ok(()) } else { Err(lacking) }
}

/// Runs until the process is stopped.
pub fn serve(role: Role, bind: SocketAddr, ctx: &Context, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    #[cfg(feature = "cluster")]
    match role {
        Role::Scheduler { tls } => crate::cluster::serve_scheduler(bind, &tls, on_listening)?,
        Role::Executor { scheduler, advertise } => {
            let (_guard, folder) = ctx.temporary_folder()?;
            let executor = crate::cluster::Executor { scheduler, bind, advertise, folder };
            crate::cluster::serve_executor(executor, ctx.stores.clone(), ctx.budget.clone(), on_listening)?;
        }
    }
    require_feature()
}

/// Whether jobs run as a cluster's tasks, which read them from the table's folder.
pub fn is_distributed(scheduler: Option<&Endpoint>, ctx: &Context) -> bool {
    scheduler.is_some() || ctx.tuning.distributed
}

/// Runs a job of the `table` on the `scheduler`'s cluster, or here.
pub fn run(
    scheduler: Option<&Endpoint>,
    job: &Job,
    output: Option<&UncommittedFiles>,
    table: &StorePath,
    ctx: &Context,
) -> Result<JobResult> {
    let workspace = UncommittedFiles::new(table, 0);
    #[cfg(feature = "cluster")]
    if let Some(scheduler) = scheduler {
        return crate::cluster::run(scheduler, job, output, &workspace);
    }
    if ctx.tuning.distributed {
        let transport = |dispatch: &_| distributed::transport_in_process(dispatch, &ctx.stores, job.scratch);
        return distributed::run(job, output, &workspace, &transport);
    }
    engine::run(job, output)
}
