//! `lakesnap snapshot`, `lakesnap backfill` and `lakesnap replay`.

use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::Status;
use super::args::{check_order, instant};
use super::nodes::Selecting;
use super::session::Session;
use super::text::seconds;
use crate::commands;
use crate::commands::snapshot::{Masked, Options, Replayed, Report, Summary};
use crate::context::Context;
use crate::dbt::runner::{Outcome, Verdict};
use crate::history::relations::Pick;
use crate::model::{Endpoint, Micros, Result, counted, time};
use crate::project::{Kind, Node};
use crate::table::{Applied, Counts};

/// The flags of every command that applies extracts.
#[derive(Args)]
pub struct Applying {
    /// The moment that a single extract describes [default: now]; in a series, where to stop
    #[arg(long, value_name = "TIME", value_parser = instant)]
    as_of: Option<Micros>,
    /// Count what would change, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Accept more deletes than max_deletes does, and a rebuild or replay that loses history
    #[arg(long)]
    allow_deletes: bool,
    /// Accept more changes than max_changes does
    #[arg(long)]
    allow_changes: bool,
    /// Accept an extract that looks half uploaded
    #[arg(long)]
    allow_incomplete: bool,
    /// Fail if no extract is new
    #[arg(long)]
    require_new: bool,
    /// Run on the executors of this scheduler
    #[arg(long, value_name = "df://HOST:PORT", env = "LAKESNAP_CLUSTER")]
    cluster: Option<Endpoint>,
    #[command(flatten)]
    tls: super::cluster::CallerTls,
}

impl Applying {
    pub fn options(&self) -> Options {
        Options {
            as_of: self.as_of,
            dry_run: self.dry_run,
            allow_deletes: self.allow_deletes,
            allow_changes: self.allow_changes,
            allow_incomplete: self.allow_incomplete,
            require_new: self.require_new,
            cluster: self.cluster.clone().map(|scheduler| scheduler.with_tls(self.tls.settings())),
            ..Options::default()
        }
    }
}

#[derive(Args)]
pub struct Snapshot {
    #[command(flatten)]
    applying: Applying,
    #[command(flatten)]
    selecting: Selecting,
}

impl Snapshot {
    pub fn run(self, session: &Session) -> Result<Status> {
        apply_selected(session, "snapshot", &self.selecting, &self.applying.options())
    }
}

#[derive(Args)]
pub struct Backfill {
    /// Pass over the extracts before this moment
    #[arg(long, value_name = "TIME", value_parser = instant)]
    from: Option<Micros>,
    /// Stop after the extracts up to this moment
    #[arg(long, value_name = "TIME", value_parser = instant, conflicts_with = "as_of")]
    to: Option<Micros>,
    /// Replay the whole series, and replace the table in one commit
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    applying: Applying,
    #[command(flatten)]
    selecting: Selecting,
}

impl Backfill {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Self { from, to, rebuild, applying, selecting } = self;
        let options = Options { backfill: true, from, rebuild, as_of: to.or(applying.as_of), ..applying.options() };
        check_order(from, options.as_of)?;
        apply_selected(session, "backfill", &selecting, &options)
    }
}

#[derive(Args)]
pub struct Replay {
    /// The time of the first extract to undo; in a change log, of the first event
    #[arg(long, value_name = "TIME", value_parser = instant)]
    from: Micros,
    #[command(flatten)]
    applying: Applying,
    #[command(flatten)]
    selecting: Selecting,
}

impl Replay {
    pub fn run(self, session: &Session) -> Result<Status> {
        let options = Options { replay_from: Some(self.from), ..self.applying.options() };
        apply_selected(session, "replay", &self.selecting, &options)
    }
}

fn apply_selected(session: &Session, command: &str, selecting: &Selecting, options: &Options) -> Result<Status> {
    let selected = selecting.pick(session, session.project()?, &[Kind::Snapshot])?;
    let results = selected.run(|node, ctx| apply(session, node, options, ctx, &|_| Ok(())), |_, _| {});
    if !options.dry_run {
        selected.record(command, &results);
    }
    Ok(selected.conclude(&results))
}

/// A snapshot's part of the JSON document.
#[derive(Serialize)]
pub struct Account {
    table: String,
    dry_run: bool,
    /// The table's version afterwards, where it is known.
    version: Option<u64>,
    extracts: Vec<Json>,
    waiting: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replayed: Option<Replayed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    masked: Option<Masked>,
}

/// Runs one snapshot, and prints a line as each extract is applied. Those before a failure stay in its account.
pub fn apply(
    session: &Session,
    node: &Node,
    options: &Options,
    ctx: &Context,
    gate: &dyn Fn(&Pick) -> Result<()>,
) -> Result<Outcome<Account>> {
    let console = &session.console;
    let name = &node.name;
    let mut reports = Vec::new();
    let snapshot = commands::snapshot::define(session.project()?, name, ctx)?;
    let result = commands::snapshot::run(&snapshot, options, ctx, gate, &mut |report: &Report| {
        let Applied { as_of, counts, version, schema_changes, .. } = &report.applied;
        let commit = if options.dry_run { "dry run".to_owned() } else { format!("commit {version}") };
        let as_of = time::text(as_of - as_of % time::SECOND);
        let took = seconds(Duration::from_secs_f64(report.seconds));
        console.say(format!("{name}  {as_of}  {}  {commit}  {took}", in_words(counts)));
        schema_changes.iter().for_each(|change| console.say(format!("  {change}")));
        reports.push(report.clone());
    });

    let Summary { version, waiting, hint, replayed, masked, .. } = result.clone().unwrap_or_default();
    if let Some(Masked { columns, versions, has_new_ids }) = &masked {
        let verb = if options.dry_run { "would mask" } else { "masked" };
        let ids = if *has_new_ids { ", each with a new id" } else { "" };
        console.say(format!("{name}  {verb} {} in {}{ids}", columns.join(", "), counted(*versions, "stored version")));
    }
    let mut total = Counts::default();
    reports.iter().for_each(|report| total += report.applied.counts);
    let message = match reports.len() {
        0 => waiting.as_ref().map_or_else(|| "up to date".to_owned(), |cause| format!("waiting: {cause}")),
        count => format!("{}: {}", counted(count, "extract"), in_words(&total)),
    };
    match &waiting {
        Some(cause) => console.say(format!("{name}  waiting: {cause}")),
        None if reports.is_empty() && replayed.is_none() && result.is_ok() => console.say(format!("{name}  {message}")),
        None => {}
    }
    if let Some(Replayed { added, retimed, corrected, withdrawn }) = replayed {
        let verb = if options.dry_run { "would be" } else { "were" };
        console.say(format!("{name}  versions that {verb} added: {added}, retimed: {retimed}, corrected: {corrected}, withdrawn: {withdrawn}"));
        if withdrawn > 0
            && !options.dry_run
            && let Some(before) = version.and_then(|version| version.checked_sub(1))
        {
            console.hint(&format!(
                "facts may hold the withdrawn ids; `lakesnap changes {name} --since {before}` lists them as deletes"
            ));
        }
    }
    hint.iter().for_each(|hint| console.hint(&format!("{node}: {hint}")));

    let committed = reports.last().filter(|_| !options.dry_run).map(|report| report.applied.version);
    let described = |report: &Report| {
        let mut entry = described(&report.applied);
        entry["version"] = json!(committed.map(|_| report.applied.version));
        entry["seconds"] = json!(report.seconds);
        entry
    };
    let account = Account {
        table: snapshot.table.to_string(),
        dry_run: options.dry_run,
        version: version.or(committed),
        extracts: reports.iter().map(described).collect(),
        waiting,
        replayed,
        masked,
    };
    let rows_affected = Some(total.new + total.changed + total.deleted);
    let outcome = Outcome { rows_affected, ..Outcome::new(Verdict::Success, message, account) };
    Ok(match result {
        Ok(_) => outcome,
        Err(error) => outcome.failed(error),
    })
}

pub fn in_words(Counts { new, changed, deleted, unchanged, overwritten, .. }: &Counts) -> String {
    let overwritten = if *overwritten > 0 { format!(" ({overwritten} overwritten)") } else { String::new() };
    format!("{new} new, {changed} changed, {deleted} deleted, {unchanged} unchanged{overwritten}")
}

/// An applied extract in a JSON document.
pub fn described(applied: &Applied) -> Json {
    let Counts { new, changed, deleted, unchanged, stale, overwritten, live } = applied.counts;
    json!({
        "as_of": time::iso(applied.as_of),
        "extract": applied.extract,
        "new": new,
        "changed": changed,
        "deleted": deleted,
        "unchanged": unchanged,
        "stale": stale,
        "overwritten": overwritten,
        "live": live,
        "schema_changes": applied.schema_changes,
        "version": applied.version,
    })
}
