//! The commands, the flags that all of them take, and the parsers of flag values.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::model::{Error, Micros, time};

const LEAST_MEMORY: ByteSize = ByteSize::mb(256);

/// dbt snapshot for the lakehouse: keeps the history of source extracts in Delta Lake tables
#[derive(Parser)]
#[command(name = "lakesnap", bin_name = "lakesnap", version, max_term_width = 120)]
#[command(after_help = "Example:
  lakesnap init 'exports/orders/'
  lakesnap snapshot
  lakesnap history orders 1042

Exit codes: 0 success, 1 a snapshot or check failed, 2 bad usage or config, 3 storage failed and a retry may help")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Subcommand)]
pub enum Command {
    /// Apply each pending extract to its snapshot, oldest first, in a commit of its own
    #[command(after_help = "Example:\n  lakesnap snapshot --dry-run\n  lakesnap snapshot --select orders_snapshot")]
    Snapshot(super::snapshot::Snapshot),
    /// Apply a long series of extracts in few commits, with the same history as snapshot gives
    #[command(after_help = "Example:\n  lakesnap backfill --to 2026-01-03\n  lakesnap backfill --rebuild")]
    Backfill(super::snapshot::Backfill),
    /// Undo the extracts from a time on, and apply them again as they are now, in one commit
    #[command(
        after_help = "Example:\n  lakesnap replay --from 2026-01-02 --dry-run\n  lakesnap replay --from 2026-01-02 --select source:shop+"
    )]
    Replay(super::snapshot::Replay),
    /// Run tests and snapshots in order, applying only extracts that pass their tests
    #[command(after_help = "Example:\n  lakesnap build --select +customers_snapshot")]
    Build(super::build::Build),
    /// Check sources
    #[command(subcommand, after_help = "Example:\n  lakesnap source freshness")]
    Source(super::freshness::SourceCommand),
    /// Run the tests of sources, models and snapshots
    #[command(after_help = "Example:\n  lakesnap test --select source:shop")]
    Test(super::test::Test),
    /// Render the Jinja of snapshots, models, analyses and tests into target/compiled
    #[command(after_help = "Example:\n  lakesnap compile --select orders_snapshot")]
    Compile(super::compile::Compile),
    /// List the project's nodes, or those that a selection picks
    #[command(alias = "ls", after_help = "Example:\n  lakesnap list --select source:shop+ --resource-type snapshot")]
    List(super::list::List),
    /// Print a source table as it was at a moment, or the rows of a model
    #[command(after_help = "Example:\n  lakesnap show customers_snapshot --as-of 2026-01-02")]
    Show(super::reading::Show),
    /// Print the versions of a key, and what each one changed
    #[command(after_help = "Example:\n  lakesnap history customers_snapshot 2")]
    History(super::reading::History),
    /// Print what was added, changed and deleted between two moments
    #[command(after_help = "Example:\n  lakesnap diff customers_snapshot --from 2026-01-01 --to 2026-01-03")]
    Diff(super::reading::Diff),
    /// Print the rows that a copy of the table from an earlier commit must insert, update and delete
    #[command(after_help = "Example:\n  lakesnap changes customers_snapshot --since 1")]
    Changes(super::reading::Changes),
    /// Print the extracts that a snapshot has taken in, with their counts
    #[command(after_help = "Example:\n  lakesnap log customers_snapshot")]
    Log(super::reading::Log),
    /// Run SQL over snapshots, sources and models
    #[command(after_help = "Example:
  lakesnap query \"select plan, count(*) from as_of(customers_snapshot, '2026-01-02') group by plan\"")]
    Query(super::reading::Query),
    /// Write one HTML page on how the snapshots have changed
    #[command(after_help = "Example:\n  lakesnap report --output report.html")]
    Report(super::report::Report),
    /// Check that tables keep their promises: one open version a key, no overlaps, sound files
    #[command(after_help = "Example:\n  lakesnap verify customers_snapshot")]
    Verify(super::maintenance::Verify),
    /// Give up the journals that are lost or damaged, so that runs go on; no row changes
    #[command(after_help = "Example:\n  lakesnap repair customers_snapshot")]
    Repair(super::maintenance::Repair),
    /// Undo later extracts, in a new commit
    #[command(after_help = "Example:\n  lakesnap rollback customers_snapshot --to 2026-01-02")]
    Rollback(super::maintenance::Rollback),
    /// Remove some keys, or some of their columns, from every version and every file for good
    #[command(
        after_help = "Example:\n  lakesnap erase customers_snapshot 3 --dry-run\n  lakesnap erase customers_snapshot --where \"city = 'York'\" --columns name --dry-run"
    )]
    Erase(super::erase::Erase),
    /// Delete the files that no recent commit needs, and the versions past keep_history
    #[command(after_help = "Example:\n  lakesnap vacuum --retain 30d")]
    Vacuum(super::maintenance::Vacuum),
    /// Take over a history that dbt or another tool made
    #[command(after_help = "Example:\n  lakesnap import orders_snapshot --from exports/orders_snapshot.parquet")]
    Import(super::maintenance::Import),
    /// Print the statements that register the tables in an engine, each with a view of its current rows
    #[command(after_help = "Example:\n  lakesnap ddl --dialect duckdb")]
    Ddl(super::ddl::Ddl),
    /// Write a project file from a look at an extract
    #[command(after_help = "Example:\n  lakesnap init data/orders/ --config orders.yml")]
    Init(super::init::Init),
    /// Run a process of a cluster, for tables that outgrow one machine
    #[command(subcommand, after_help = "Example:\n  lakesnap cluster scheduler\n  lakesnap cluster executor")]
    Cluster(super::cluster::ClusterCommand),
    /// Print the JSON Schema of the project file, for editors
    #[command(after_help = "Example:\n  lakesnap schema > snapshots.schema.json")]
    Schema,
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  lakesnap completions bash > ~/.local/share/bash-completion/completions/lakesnap"
    )]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The project file
    #[arg(long, global = true, value_name = "FILE", default_value = "snapshots.yml", env = "LAKESNAP_CONFIG")]
    pub config: PathBuf,
    /// Values for var(), as a YAML or JSON mapping
    #[arg(long, global = true, value_name = "YAML")]
    pub vars: Option<String>,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    /// Print only errors, and the rows or documents that were asked for
    #[arg(long, short, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Also print each step as it happens
    #[arg(long, short, global = true)]
    pub verbose: bool,
    /// How to write warnings, errors and steps to stderr
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", env = "LAKESNAP_LOG_FORMAT")]
    pub log_format: LogFormat,
    /// Memory to stay within, such as 2GB; the rest goes to temporary files [default: half of the machine's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = memory_limit, env = "LAKESNAP_MEMORY_LIMIT")]
    pub memory_limit: Option<usize>,
    /// The most nodes to run at once, and the most cores to use [default: every core, and up to 4 nodes]
    #[arg(long, global = true, value_name = "COUNT", env = "LAKESNAP_THREADS")]
    pub threads: Option<NonZeroUsize>,
    /// Overrides the engine's choices, for benchmarks
    #[arg(long, global = true, hide = true, value_name = "JSON", env = "LAKESNAP_TUNING")]
    pub tuning: Option<crate::engine::Tuning>,
}

#[derive(Args)]
pub struct Target {
    /// A snapshot's name, or a table's path or URL
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn memory_limit(text: &str) -> Result<usize, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= LEAST_MEMORY => Ok(usize::try_from(size.as_u64()).unwrap_or(usize::MAX)),
        Ok(_) => Err("lakesnap needs at least `256MB`".into()),
        Err(_) => Err("write a size such as `512MB` or `4GiB`".into()),
    }
}

/// Parses the value of a flag such as `--as-of`.
pub fn instant(text: &str) -> Result<Micros, String> {
    time::parse(text).ok_or_else(|| "write a date or a time such as `2026-01-31` or `2026-01-31T09:30:00Z`".into())
}

/// Refuses a `--from` that is later than `--to`.
pub fn check_order(from: Option<Micros>, to: Option<Micros>) -> Result<(), Error> {
    match from.zip(to).filter(|(from, to)| to < from).map(|times| [times.0, times.1].map(time::text)) {
        Some([from, to]) => Err(Error::config(format!("`--from` {from} is later than `--to` {to}")).hint("swap them")),
        None => Ok(()),
    }
}
