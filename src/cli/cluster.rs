//! `lakesnap cluster`.

use std::net::SocketAddr;

use clap::Subcommand;

use super::Status;
use super::session::Session;
use crate::commands::cluster::{self, Role};
use crate::model::{Endpoint, Result};

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Hand out the tasks of jobs that are run with --cluster
    #[command(after_help = "Example:\n  lakesnap cluster scheduler --bind 10.0.0.5:50050")]
    Scheduler {
        /// Where to listen. Whoever reaches this port can use the executors' credentials
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050")]
        bind: SocketAddr,
    },
    /// Run a scheduler's tasks, with the storage credentials of this process's environment
    #[command(after_help = "Example:\n  lakesnap cluster executor --scheduler 10.0.0.5:50050 --bind 10.0.0.6:50051")]
    Executor {
        /// The scheduler's host and port
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050")]
        scheduler: Endpoint,
        /// Where to serve shuffled keys to the other executors; port 0 is any free one
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
        bind: SocketAddr,
        /// The host by which the others reach this executor [default: that of --bind]
        #[arg(long, value_name = "HOST")]
        advertise: Option<String>,
    },
}

impl ClusterCommand {
    pub fn run(self, session: &Session) -> Result<Status> {
        let (name, bind, role) = match self {
            Self::Scheduler { bind } => ("scheduler", bind, Role::Scheduler),
            Self::Executor { scheduler, bind, advertise } => {
                ("executor", bind, Role::Executor { scheduler, advertise })
            }
        };
        let on_listening = |address| session.console.say(format!("{name} listening on {address}"));
        cluster::serve(role, bind, &session.context, on_listening).map(|()| Status::Success)
    }
}
