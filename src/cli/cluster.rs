//! `lakesnap cluster`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Status;
use super::session::Session;
use crate::commands::cluster::{self, Role};
use crate::model::{Endpoint, Result, Tls};

#[derive(Args)]
pub struct CallerTls {
    /// The certificate of the authority that signed those of the cluster's servers, as PEM
    #[arg(long, value_name = "FILE", env = "LAKESNAP_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Do without TLS in a cluster, on a network that encrypts by itself
    #[arg(long, conflicts_with = "tls_ca")]
    no_tls: bool,
}

impl CallerTls {
    pub fn settings(&self) -> Tls {
        Tls { ca: self.tls_ca.clone(), is_off: self.no_tls, ..Tls::default() }
    }
}

#[derive(Args)]
pub struct ServerTls {
    /// This server's certificate, as PEM. It must name the host by which the others reach it
    #[arg(long, value_name = "FILE", conflicts_with = "no_tls")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key, as PEM
    #[arg(long, value_name = "FILE", conflicts_with = "no_tls")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    caller: CallerTls,
}

impl ServerTls {
    fn settings(self) -> Tls {
        Tls { cert: self.tls_cert, key: self.tls_key, ..self.caller.settings() }
    }
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Hand out the tasks of jobs that are run with --cluster
    #[command(
        after_help = "Example:\n  lakesnap cluster scheduler --bind 10.0.0.5:50050 --tls-cert a.pem --tls-key a.key"
    )]
    Scheduler {
        /// Where to listen. Any address but loopback needs LAKESNAP_CLUSTER_TOKEN, and TLS
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050")]
        bind: SocketAddr,
        #[command(flatten)]
        tls: ServerTls,
    },
    /// Run a scheduler's tasks, with the storage credentials of this process's environment
    #[command(
        after_help = "Example:\n  lakesnap cluster executor --scheduler 10.0.0.5:50050 --bind 10.0.0.6:50051 --tls-cert b.pem --tls-key b.key --tls-ca ca.pem"
    )]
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
        #[command(flatten)]
        tls: ServerTls,
    },
}

impl ClusterCommand {
    pub fn run(self, session: &Session) -> Result<Status> {
        let (name, bind, role) = match self {
            Self::Scheduler { bind, tls } => ("scheduler", bind, Role::Scheduler { tls: tls.settings() }),
            Self::Executor { scheduler, bind, advertise, tls } => {
                ("executor", bind, Role::Executor { scheduler: scheduler.with_tls(tls.settings()), advertise })
            }
        };
        let on_listening = |address| session.console.say(format!("{name} listening on {address}"));
        cluster::serve(role, bind, &session.context, on_listening).map(|()| Status::Success)
    }
}
