//! Arguments, printing, progress and exit codes. Nothing else prints or reads the clock.
//!
//! [`args`] declares the commands. Each has a file that holds its flags and turns the result of its function in `commands`
//! into text or JSON, using the [`Session`] that it is handed.

mod args;
mod build;
mod cluster;
mod compile;
mod console;
mod ddl;
mod erase;
mod freshness;
mod init;
mod list;
mod maintenance;
mod nodes;
mod output_file;
mod reading;
mod report;
mod rows;
mod session;
mod snapshot;
mod test;
mod text;

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use parking_lot::Mutex;

use self::args::{Cli, Command};
use self::console::Console;
use self::session::Session;
use crate::model::{Error, ErrorKind, Result};
use crate::storage::without_secrets;

/// How a command ended, as its exit code. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    #[default]
    Success = 0,
    /// A snapshot, a test or a check failed.
    Failed = 1,
    /// The arguments or the project files are wrong.
    Usage = 2,
    /// Trying again may help.
    Retry = 3,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        match error.kind {
            ErrorKind::Refused | ErrorKind::Internal => Self::Failed,
            ErrorKind::Config => Self::Usage,
            ErrorKind::Storage | ErrorKind::Conflict | ErrorKind::Cancelled => Self::Retry,
        }
    }
}

/// Does what the process's arguments ask, as the `lakesnap` binary does. It takes over the panic hook.
pub fn run_command_line() -> ExitCode {
    let Cli { global, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        // A usage error repeats the argument at fault, which may be a URL with a password.
        Err(error) if without_secrets(&error.to_string()) != error.to_string() => {
            eprint!("{}", without_secrets(&error.to_string()));
            return ExitCode::from(Status::Usage as u8);
        }
        Err(error) => error.exit(),
    };
    let console = Console::new(&global);
    let result = catching_panics(|| dispatch(command, &Session::new(global, console.clone())));
    let status = result.and_then(|status| console.finish().map(|()| status)).unwrap_or_else(|error| {
        console.fatal(&error);
        Status::from(&error)
    });
    ExitCode::from(status as u8)
}

fn dispatch(command: Command, session: &Session) -> Result<Status> {
    match command {
        Command::Snapshot(command) => command.run(session),
        Command::Backfill(command) => command.run(session),
        Command::Replay(command) => command.run(session),
        Command::Build(command) => command.run(session),
        Command::Source(command) => command.run(session),
        Command::Test(command) => command.run(session),
        Command::Compile(command) => command.run(session),
        Command::List(command) => command.run(session),
        Command::Show(command) => command.run(session),
        Command::History(command) => command.run(session),
        Command::Diff(command) => command.run(session),
        Command::Changes(command) => command.run(session),
        Command::Log(command) => command.run(session),
        Command::Query(command) => command.run(session),
        Command::Report(command) => command.run(session),
        Command::Verify(command) => command.run(session),
        Command::Repair(command) => command.run(session),
        Command::Rollback(command) => command.run(session),
        Command::Erase(command) => command.run(session),
        Command::Vacuum(command) => command.run(session),
        Command::Import(command) => command.run(session),
        Command::Ddl(command) => command.run(session),
        Command::Init(command) => command.run(session),
        Command::Cluster(command) => command.run(session),
        Command::Schema => {
            session.console.line(format!("{:#}", crate::project::json_schema()));
            Ok(Status::Success)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lakesnap", &mut script);
            session.console.print(&script);
            Ok(Status::Success)
        }
    }
}

/// The hook prints nothing, since the Parquet reader turns a decoder's panic on a damaged file into an error.
fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    panic::set_hook(Box::new(|panic| *LAST_PANIC.lock() = panic.to_string().replace('\n', " ")));
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::internal(LAST_PANIC.lock())))
}
