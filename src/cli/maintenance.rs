//! The commands that look after a table: `verify`, `repair`, `rollback`, `vacuum` and `import`.

use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::Status;
use super::args::instant;
use super::nodes::Selecting;
use super::session::Session;
use super::snapshot::{described, in_words};
use crate::commands::{self, rollback};
use crate::model::{Error, Location, Micros, Result, counted, time};
use crate::project::Kind;
use crate::storage::StorePath;

#[derive(Args)]
pub struct DryRunFlag {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl DryRunFlag {
    /// `rolled back`, or in a dry run `would roll back`.
    pub fn verb(&self, done: &str, to_do: &str) -> String {
        if self.dry_run { format!("would {to_do}") } else { done.to_owned() }
    }
}

pub fn commit(version: Option<u64>) -> String {
    version.map(|version| format!(", in commit {version}")).unwrap_or_default()
}

/// A command's JSON: the table, and the fields of `parts`.
pub fn document(table: impl ToString, parts: &[Json]) -> Json {
    let fields = parts.iter().filter_map(Json::as_object).flatten().map(|(key, value)| (key.clone(), value.clone()));
    std::iter::once(("table".to_owned(), json!(table.to_string()))).chain(fields).collect()
}

/// Does `work` on each named table, or on every snapshot's that exists. A failure does not stop the others.
fn on_each_table(
    session: &Session,
    names: &[String],
    work: impl Fn(&str, &StorePath) -> Result<(Json, Option<Error>)>,
) -> Result<Status> {
    on_tables(session, session.tables(names)?, names.is_empty(), work)
}

pub fn selected_tables(session: &Session, selecting: &Selecting) -> Result<Vec<(String, Location)>> {
    let selected = selecting.pick(session, session.project()?, &[Kind::Snapshot])?;
    let names = selected.nodes.iter().map(|node| node.name.clone()).collect_vec();
    if names.is_empty() { Ok(Vec::new()) } else { session.tables(&names) }
}

pub fn on_tables(
    session: &Session,
    tables: Vec<(String, Location)>,
    may_be_missing: bool,
    mut work: impl FnMut(&str, &StorePath) -> Result<(Json, Option<Error>)>,
) -> Result<Status> {
    let mut results = Vec::new();
    let mut status = Status::Success;
    for (name, table) in tables {
        let done = session.context.stores.place(&table).and_then(|place| {
            if may_be_missing && crate::table::latest_version(&place)?.is_none() {
                session.console.say(format!("{name}: no table yet"));
                return Ok((Json::Null, None));
            }
            work(&name, &place)
        });
        let (account, error) = done.unwrap_or_else(|error| (Json::Null, Some(error)));
        if let Some(error) = &error {
            session.console.error(error);
            status = status.max(Status::from(error));
        }
        results.push(document(table, &[json!({"name": name, "error": error}), account]));
    }
    session.console.document(&json!({ "results": results }));
    Ok(status)
}

#[derive(Args)]
pub struct Verify {
    /// Snapshots' names, or tables' paths or URLs [default: every snapshot of the project]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Decode every column to check its statistics, where checksums would otherwise vouch for them
    #[arg(long)]
    deep: bool,
    /// Also compare the live rows with the last applied extract, and count the differences by column
    #[arg(long)]
    against_source: bool,
}

impl Verify {
    pub fn run(self, session: &Session) -> Result<Status> {
        on_each_table(session, &self.names, |name, place| {
            let found = commands::verify::run(place, self.deep, &session.context)?;
            if found.problems.is_empty() {
                let versions = counted(found.versions, "version");
                let keys = counted(found.keys, "key");
                let live = found.live;
                let files = counted(found.files, "file");
                session.console.say(format!("{name}: sound, with {versions} of {keys} ({live} live) in {files}"));
            }
            let error = (!found.problems.is_empty()).then(|| {
                Error::refused(format!("`{name}` is not sound"))
                    .details(found.problems.clone())
                    .hint(match found.has_damaged_journal {
                    true => format!(
                        "restore the journal from a backup, or run `lakesnap repair {name}`, which keeps every row"
                    ),
                    false => {
                        "restore what is damaged from a backup, or return to a sound commit with the `rollback` command"
                            .to_owned()
                    }
                })
            });
            let mut account = json!(found);
            if error.is_some() || !self.against_source {
                return Ok((account, error));
            }
            let snapshot = commands::snapshot::define(session.project()?, name, &session.context)?;
            let compared = commands::snapshot::against_source(&snapshot, place, &session.context)?;
            account["against_source"] = json!(compared);
            let extract = &compared.extract;
            if compared.problems().is_empty() {
                session.console.say(format!("{name}: its live rows equal {extract}"));
                return Ok((account, None));
            }
            let error =
                Error::refused(format!("the live rows of `{name}` differ from {extract}")).details(compared.problems());
            Ok((
                account,
                Some(error.hint(
                    "to keep a column that changes without a new version up to date, list it under `overwrite_cols`",
                )),
            ))
        })
    }
}

#[derive(Args)]
pub struct Repair {
    /// Snapshots' names, or tables' paths or URLs [default: every snapshot of the project]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    flag: DryRunFlag,
}

impl Repair {
    pub fn run(self, session: &Session) -> Result<Status> {
        let dry_run = self.flag.dry_run;
        on_each_table(session, &self.names, |name, place| {
            let done = commands::repair::run(place, dry_run, &session.context)?;
            if done.lost.is_empty() {
                session.console.say(format!("{name}: every journal is whole"));
            } else {
                let verb = self.flag.verb("kept every row and gave up", "keep every row and give up");
                session.console.say(format!("{name}: {verb} what is damaged{}", commit(done.version)));
            }
            done.lost.iter().for_each(|lost| session.console.say(format!("  {lost}")));
            let mut account = json!(done);
            account["dry_run"] = json!(dry_run);
            Ok((account, None))
        })
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("destination").required(true)))]
pub struct Rollback {
    /// A snapshot's name, or a table's path or URL
    #[arg(required_unless_present_any = ["select", "selector"], conflicts_with_all = ["select", "selector", "exclude"])]
    name: Option<String>,
    /// The commit to return to, as `log` lists them
    #[arg(long, value_name = "VERSION", group = "destination", conflicts_with_all = ["select", "selector"])]
    to_version: Option<u64>,
    /// Keep the extracts up to this moment, or a change log's events, and undo the rest
    #[arg(long, value_name = "TIME", value_parser = instant, group = "destination")]
    to: Option<Micros>,
    #[command(flatten)]
    flag: DryRunFlag,
    #[command(flatten)]
    selecting: Selecting,
}

impl Rollback {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Some(name) = &self.name else {
            let tables = selected_tables(session, &self.selecting)?;
            return on_tables(session, tables, true, |name, place| Ok((self.roll_back(session, name, place)?, None)));
        };
        let place = session.context.stores.place(&session.table(name)?)?;
        let account = self.roll_back(session, name, &place)?;
        session.console.document(&document(place, &[account]));
        Ok(Status::Success)
    }

    fn roll_back(&self, session: &Session, name: &str, place: &StorePath) -> Result<Json> {
        let Session { console, context, .. } = session;
        let dry_run = self.flag.dry_run;
        let target = self.to_version.map(rollback::Target::Version).or(self.to.map(rollback::Target::Time));
        let done = rollback::run(place, target.expect("clap requires one of the two"), dry_run, context)?;
        let is_idle = done.version.is_none() && done.undone.is_empty() && done.events_from.is_none();
        if is_idle && (!dry_run || self.to.is_some()) {
            console.say(format!("{name}: nothing to undo"));
        } else {
            let verb = self.flag.verb("rolled back", "roll back");
            let time = done.events_from.map(|from| from - 1).or(self.to).map(time::text);
            let to = done.to_version.map(|version| format!("commit {version}")).or(time).unwrap_or_default();
            let undone = match done.undone.len() {
                0 => String::new(),
                count => format!(", undoing {}", counted(count, "extract")),
            };
            console.say(format!("{name}: {verb} to {to}{undone}{}", commit(done.version)));
        }
        for applied in &done.undone {
            console.say(format!("  {}  {}", time::text(applied.as_of), in_words(&applied.counts)));
        }
        done.hint.iter().for_each(|hint| console.hint(hint));
        let mut account = json!(done);
        account["undone"] = done.undone.iter().map(described).collect();
        account["dry_run"] = json!(dry_run);
        Ok(account)
    }
}

#[derive(Args)]
pub struct Vacuum {
    /// Snapshots' names, or tables' paths or URLs [default: every snapshot of the project]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Keep the commits of this last stretch of time, such as 36h, for rollback and running readers [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    retain: Option<Duration>,
    #[command(flatten)]
    flag: DryRunFlag,
}

impl Vacuum {
    pub fn run(self, session: &Session) -> Result<Status> {
        let micros = |retain: Duration| Micros::try_from(retain.as_micros()).unwrap_or(Micros::MAX);
        let retain = self.retain.map(micros);
        let dry_run = self.flag.dry_run;
        on_each_table(session, &self.names, |name, place| {
            let keep_history = session.project_naming(name)?.map(|project| project.keep_history(name)).transpose()?;
            let done = commands::vacuum::run(place, retain, keep_history.flatten(), dry_run, &session.context)?;
            if let Some(horizon) = done.horizon {
                let verb = self.flag.verb("removed", "remove");
                let versions = counted(done.expired, "version");
                session.console.say(format!("{name}: {verb} {versions} that ended by {}", time::text(horizon)));
            }
            done.files.iter().for_each(|file| session.console.note(&place.join(file).to_string()));
            let verb = self.flag.verb("deleted", "delete");
            let files = counted(done.files.len(), "file");
            let size = ByteSize(done.bytes).display().si();
            let oldest = done.oldest_version;
            session.console.say(format!("{name}: {verb} {files} ({size}), keeping commits from {oldest} on"));
            let mut account = json!(done);
            account["horizon"] = json!(done.horizon.map(time::iso));
            account["dry_run"] = json!(dry_run);
            Ok((account, None))
        })
    }
}

#[derive(Args)]
pub struct Import {
    /// The snapshot that takes the history over
    name: String,
    /// The history, as Delta, Parquet or CSV: a path or a URL
    #[arg(long, value_name = "LOCATION")]
    from: String,
    /// Each end is the last day or moment of its version, such as the day before the next one starts
    #[arg(long)]
    inclusive_ends: bool,
    #[command(flatten)]
    flag: DryRunFlag,
}

impl Import {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Session { console, context, .. } = session;
        let dry_run = self.flag.dry_run;
        let snapshot = commands::snapshot::define(session.project()?, &self.name, &session.context)?;
        let done = commands::import::run(
            &snapshot,
            &self.from,
            commands::import::Options { inclusive_ends: self.inclusive_ends, dry_run },
            context,
        )?;
        let versions = counted(done.versions, "version");
        let keys = counted(done.keys, "key");
        let verb = self.flag.verb("imported", "import");
        console.say(format!("{}: {verb} {versions} of {keys} ({} live){}", self.name, done.live, commit(done.version)));
        done.latest.iter().for_each(|latest| console.say(format!("extracts after {} come next", time::text(*latest))));
        let readable = json!({"latest": done.latest.map(time::iso), "dry_run": dry_run});
        console.document(&document(snapshot.table, &[json!(done), readable]));
        Ok(Status::Success)
    }
}
