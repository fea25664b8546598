//! `lakesnap erase`.

use arrow::array::RecordBatch;
use clap::Args;
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::Status;
use super::maintenance::{DryRunFlag, commit, document, on_tables, selected_tables};
use super::nodes::Selecting;
use super::session::Session;
use crate::commands::erase::{self, Erased, Request};
use crate::model::{Error, Location, Result, counted, normal_name};
use crate::storage::StorePath;
use crate::table::Table;

/// So many files are named in a warning.
const EXAMPLES: usize = 3;

#[derive(Args)]
pub struct Erase {
    /// A snapshot's name, or a table's path or URL. Left out with --select
    #[arg(required_unless_present_any = ["select", "selector"], allow_negative_numbers = true)]
    name: Option<String>,
    /// A value of the key; a composite one is written col=value,col=value
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    /// A CSV file whose header names the key's columns, or other columns to look for; - for stdin
    #[arg(long, value_name = "FILE")]
    keys_from: Option<String>,
    /// Erase the keys of which any version meets this condition
    #[arg(long = "where", value_name = "SQL", conflicts_with_all = ["keys", "keys_from"])]
    condition: Option<String>,
    /// Set only these columns to NULL, in every version and in all later extracts
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    columns: Vec<String>,
    /// Keep the keys out of all later extracts too
    #[arg(long)]
    forever: bool,
    #[command(flatten)]
    flag: DryRunFlag,
    #[command(flatten)]
    selecting: Selecting,
}

impl Erase {
    pub fn run(mut self, session: &Session) -> Result<Status> {
        if self.selecting.is_given() {
            self.keys.extend(self.name.take());
        }
        if self.keys.is_empty() && self.keys_from.is_none() && self.condition.is_none() {
            return Err(Error::config("no key is given")
                .hint("give keys as arguments, ahead of any `--select`, or with `--keys-from` or `--where`"));
        }
        if !self.keys.is_empty() && self.condition.is_some() {
            return Err(Error::config("`--where` cannot be used with a key, nor `--select` with a name"));
        }
        let request = Request {
            keys: self.keys.clone(),
            key_file: self.keys_from.as_deref().map(|name| read_keys(name, session)).transpose()?,
            condition: self.condition.clone(),
            columns: self.columns.clone(),
            is_forever: self.forever,
            dry_run: self.flag.dry_run,
        };
        let mut remaining = Vec::new();
        let mut erase = |name: &str, place: &StorePath| -> Result<Json> {
            let done = erase::run(place, &request, &session.context).map_err(|error| error.within(name))?;
            self.report(session, name, &done);
            remaining.clone_from(&done.remaining);
            let mut account = json!(done);
            account["dry_run"] = json!(request.dry_run);
            Ok(account)
        };
        let status = match &self.name {
            Some(name) => {
                let place = session.context.stores.place(&session.table(name)?)?;
                let account = erase(name, &place)?;
                session.console.document(&document(place, &[account]));
                Status::Success
            }
            None => {
                let tables = selected_tables(session, &self.selecting)?;
                self.check_selected(session, &tables)?;
                on_tables(session, tables, true, |name, place| Ok((erase(name, place)?, None)))?
            }
        };
        if !remaining.is_empty() {
            session.console.say("copies may remain in:");
            remaining.iter().for_each(|copy| session.console.say(format!("  {copy}")));
        }
        Ok(status)
    }

    /// Customer 42 is not order 42.
    fn check_selected(&self, session: &Session, tables: &[(String, Location)]) -> Result<()> {
        if tables.is_empty() {
            return Err(Error::config("`--select` matches no snapshot, so nothing was erased"));
        }
        let mut keys = Vec::new();
        for (name, table) in tables.iter().filter(|_| !self.keys.is_empty()) {
            let table = Table::open(&session.context.stores.place(table)?)?;
            keys.extend(table.map(|table| (name, table.contents.state.rules.unique_key.join(", "))));
        }
        if keys.iter().map(|(_, key)| normal_name(key)).all_equal() {
            return Ok(());
        }
        Err(Error::config("the selected tables have different keys, so a key's value does not say whose it is")
            .details(keys.iter().map(|(name, key)| format!("{name}: {key}")))
            .hint("nothing was erased; name the column, with `--where` or in the header of `--keys-from`"))
    }

    fn report(&self, Session { console, .. }: &Session, name: &str, done: &Erased) {
        match done {
            Erased { keys: 0, .. } => {
                console.warn(&format!("`{name}` has no version that matches, so no key is erased"))
            }
            Erased { keys_found: 0, .. } => console.warn(&format!("`{name}` has no version of any of these keys")),
            _ => {}
        }
        if !done.not_searched.is_empty() {
            let files = counted(done.not_searched.len(), "file");
            let examples = done.not_searched.iter().take(EXAMPLES).join(", ");
            console.warn(&format!(
                "the folder of `{name}` has {files} from outside the table, which stay as they are: {examples}"
            ));
        }
        let versions = counted(done.versions, "version");
        let files = counted(done.files.len(), "file");
        let verb = self.flag.verb("erased", "erase");
        let what = match done.columns.as_slice() {
            [] => format!("{versions} and the {files} that held any"),
            columns => format!("{} in {versions}, and the {files} that held any", columns.join(", ")),
        };
        console.say(format!("{name}: {verb} {what}{}", commit(done.version)));
    }
}

fn read_keys(name: &str, session: &Session) -> Result<RecordBatch> {
    let context = &session.context;
    if name == "-" {
        return erase::read_key_stream("stdin", std::io::stdin(), context);
    }
    // A shell gives `<(command)` as a pipe.
    if std::fs::metadata(name).is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        let pipe = std::fs::File::open(name).map_err(|error| Error::storage(format!("cannot read {name}: {error}")))?;
        return erase::read_key_stream(name, pipe, context);
    }
    erase::read_key_file(Location::new(name), context)
}
