//! Running the engine's stages on Apache DataFusion Ballista, which schedules, shuffles and retries their tasks.
//!
//! A job is one physical plan: an [`datafusion_operator`] for each stage, with a hash repartition of their messages in between.
//! The [`client`] submits it, and [`servers`] embeds Ballista's scheduler and executor. [`access`] keeps strangers
//! out of those, and [`own_plans`] other queries.

mod access;
mod client;
mod datafusion_operator;
mod own_plans;
mod servers;
mod token;

pub use servers::{Executor, serve_executor, serve_scheduler};

use self::access::Access;
use crate::engine::{Job, JobResult, distributed};
use crate::model::{Endpoint, Error, Result};
use crate::table::UncommittedFiles;

/// Reports can be large, and a message is read only from a caller that has the token.
const MESSAGE_BYTES: u32 = 1 << 30;

/// Where a scheduler says whether it has executors.
const READY_PATH: &str = "/readyz";

/// Like [`crate::engine::run`]. The `workspace` is in the table's folder.
pub fn run(
    scheduler: &Endpoint,
    job: &Job,
    output: Option<&UncommittedFiles>,
    workspace: &UncommittedFiles,
) -> Result<JobResult> {
    let access = Access::new(&scheduler.tls, None, Some(scheduler))?;
    // A scheduler without executors would take the job, and keep it waiting for ever.
    if !client::has_executors(scheduler, &access)? {
        return Err(Error::storage(format!("the scheduler at {scheduler} has no executors")).hint(format!(
            "nothing was written; start some with `lakesnap cluster executor --scheduler {scheduler}`"
        )));
    }
    distributed::run(job, output, workspace, &|dispatch| client::carry(scheduler, &access, dispatch, job.observer))
}

/// The innermost cause of a library's error, which is the one that a person can act on.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}
