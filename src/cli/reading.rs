//! The commands that print rows: `show`, `history`, `diff`, `changes`, `log` and `query`.

use std::io::Read;

use clap::Args;

use super::Status;
use super::args::{Target, check_order, instant};
use super::rows::RowFlags;
use super::session::Session;
use crate::commands;
use crate::model::{self, Error, Location, Micros, Relation, Result, same_name};
use crate::project::Kind;

#[derive(Args)]
pub struct Show {
    /// A snapshot, model, analysis or source.table of the project, or a table's path or URL
    name: String,
    /// The moment to show [default: the latest state]
    #[arg(long, value_name = "TIME", value_parser = instant)]
    as_of: Option<Micros>,
    /// Stop after this many rows
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    rows: RowFlags,
}

impl Show {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Self { name, as_of, limit, rows } = self;
        rows.print(session, || {
            let project = session.project_naming(&name)?;
            let has_node = |kinds: &[Kind]| project.filter(|project| project.find(kinds, &name).is_some());
            let others = [Kind::Model, Kind::Analysis, Kind::Source, Kind::Seed];
            let rows = match has_node(&others).filter(|_| has_node(&[Kind::Snapshot]).is_none()) {
                Some(project) => commands::query::run(&project.query_of(&name)?, as_of, &session.context)?,
                None => commands::show::run(&session.table(&name)?, as_of, &session.context)?,
            };
            Ok(rows.first(limit.unwrap_or(usize::MAX)))
        })
    }
}

#[derive(Args)]
pub struct History {
    #[command(flatten)]
    target: Target,
    /// A value of the key; a composite one is written col=value,col=value
    #[arg(value_name = "KEY", required = true, allow_negative_numbers = true)]
    keys: Vec<String>,
    #[command(flatten)]
    rows: RowFlags,
}

impl History {
    pub fn run(self, session: &Session) -> Result<Status> {
        self.rows
            .print(session, || commands::history::run(&session.table(&self.target.name)?, &self.keys, &session.context))
    }
}

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    target: Target,
    /// The earlier moment
    #[arg(long, value_name = "TIME", value_parser = instant)]
    from: Micros,
    /// The later moment [default: the latest state]
    #[arg(long, value_name = "TIME", value_parser = instant)]
    to: Option<Micros>,
    #[command(flatten)]
    rows: RowFlags,
}

impl Diff {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Self { target, from, to, rows } = self;
        check_order(Some(from), to)?;
        rows.print(session, || commands::diff::run(&session.table(&target.name)?, from, to, &session.context))
    }
}

#[derive(Args)]
pub struct Changes {
    #[command(flatten)]
    target: Target,
    /// The commit that the copy equals, as the last call named it
    #[arg(long, value_name = "COMMIT")]
    since: u64,
    #[command(flatten)]
    rows: RowFlags,
}

impl Changes {
    pub fn run(self, session: &Session) -> Result<Status> {
        let mut next = self.since;
        let status = self.rows.print(session, || {
            let changes = commands::changes::run(&session.table(&self.target.name)?, self.since, &session.context)?;
            next = changes.version;
            Ok(changes.rows)
        })?;
        session.console.next_commit(next);
        Ok(status)
    }
}

#[derive(Args)]
pub struct Log {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    rows: RowFlags,
}

impl Log {
    pub fn run(self, session: &Session) -> Result<Status> {
        self.rows.print(session, || commands::log::run(&session.table(&self.target.name)?, &session.context))
    }
}

#[derive(Args)]
pub struct Query {
    /// A SELECT, or - to read it from stdin. as_of(SNAPSHOT, TIME) is a snapshot's rows at a moment
    sql: String,
    /// Let NAME stand for the table at a path or URL; then no project file is needed
    #[arg(long = "table", value_name = "NAME=LOCATION", value_parser = named_table)]
    tables: Vec<(String, String)>,
    #[command(flatten)]
    rows: RowFlags,
}

fn named_table(text: &str) -> Result<(String, String), &'static str> {
    let (name, location) =
        text.split_once('=').ok_or("write a name and a location, such as `orders=s3://lake/orders`")?;
    Ok((name.to_owned(), location.to_owned()))
}

impl Query {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Self { mut sql, tables, rows } = self;
        if sql == "-" {
            sql.clear();
            let read = std::io::stdin().read_to_string(&mut sql);
            read.map_err(|error| Error::config(format!("cannot read the SQL from stdin: {error}")))?;
        }
        rows.print(session, || {
            let mut query = match tables.is_empty() || session.global.config.exists() {
                true => session.project()?.adhoc(&sql)?,
                false => model::Query { sql, ..Default::default() },
            };
            for (name, url) in tables {
                query.relations.retain(|known, _| !same_name(known, &name));
                query.relations.insert(name, Relation::Snapshot(Location::new(url)));
            }
            commands::query::run(&query, None, &session.context)
        })
    }
}
