//! `init`: a first project file, from a look at an extract.

mod key;
mod series;

use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use arrow::datatypes::{DataType, Field};
use itertools::Itertools;
use regex::Regex;
use serde::Serialize;

use crate::context::Context;
use crate::history::relations::{self, Pick};
use crate::model::{Error, Location, Result, Source, Strategy, normal_name};
use crate::values::column_notes::ColumnNotes;
use crate::values::types;

/// Columns that loaders stamp on every row of every export.
static LOADER_COLUMN: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^_(airbyte|sdc|dlt)_|^_fivetran_synced$|^_?(etl_)?(loaded|extracted|exported|synced)_at$")
});
static UPDATE_TIME: LazyLock<Regex> = LazyLock::new(|| pattern(r"updat|modif|modstamp|chang|edited"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// What was found, and written down.
#[derive(Serialize)]
pub struct Draft {
    pub snapshot: String,
    pub location: String,
    /// The extract that was looked at.
    pub extract: String,
    pub rows: u64,
    pub unique_key: Vec<String>,
    pub strategy: Strategy,
    pub updated_at: Option<String>,
    pub check_exclude_cols: Vec<String>,
    /// Names and types.
    pub columns: Vec<(String, String)>,
}

/// Writes the project file at `config`, which must not exist. An empty `unique_key` is searched for.
pub fn run(location: &str, unique_key: &[String], config: &Path, ctx: &Context) -> Result<Draft> {
    let exists = || {
        Error::config(format!("`{}` exists already", config.display()))
            .hint("nothing was written; pass another name with `--config`")
    };
    if config.symlink_metadata().is_ok() {
        return Err(exists());
    }
    let mut location = series::pattern_of(location, ctx)?;
    // The project file's paths are relative to its own folder.
    if config.parent().is_some_and(|folder| !folder.as_os_str().is_empty()) && !location.contains("://") {
        location = ctx.stores.place(&Location::new(&location))?.to_string();
    }
    let draft = look(location, unique_key, ctx)?;
    let written = std::fs::File::create_new(config).and_then(|mut file| file.write_all(draft.yaml().as_bytes()));
    written.map(|()| draft).map_err(|error| match error.kind() {
        std::io::ErrorKind::AlreadyExists => exists(),
        _ => Error::config(format!("cannot write `{}`: {error}", config.display())),
    })
}

fn look(location: String, unique_key: &[String], ctx: &Context) -> Result<Draft> {
    let source = Source { location: Location::new(&location), ..Source::default() };
    let listed = Pick::default().listed(&source, ctx)?;
    let extract = relations::open(&source, &listed, ctx)?;
    let fields = extract.schema().fields();
    let snapshot = series::name_in(&location);

    let (rows, filled) = key::count_values(&extract, ctx)?;
    let is_full = |column: &usize| filled[*column] == rows;
    let is_stamp = |field: &Field| LOADER_COLUMN.is_match(&normal_name(field.name()));
    let tells_updates = |field: &Field| UPDATE_TIME.is_match(&normal_name(field.name())) && !is_stamp(field);
    // A date is not enough: a second change on the same day would be missed.
    let is_time = |column: &usize| matches!(fields[*column].data_type(), DataType::Timestamp(..));
    let clocks = (0..fields.len()).filter(is_full).filter(is_time).filter(|column| tells_updates(&fields[*column]));
    // `password_changed_at` is about one value, and `updated_at` about the row.
    let updated_at = clocks.map(|column| fields[column].name().clone()).find(|name| is_about_the_row(name));

    let may_be_key = |column: &usize| {
        !ColumnNotes::of(&fields[*column]).is_unchecked
            && !is_stamp(&fields[*column])
            && !tells_updates(&fields[*column])
    };
    let candidates = (0..fields.len()).filter(is_full).filter(may_be_key).collect_vec();
    let unique_key = match unique_key {
        [] => key::find(&extract, &candidates, &snapshot, ctx),
        given => key::confirm(&extract, given, ctx),
    };
    Ok(Draft {
        unique_key: unique_key.map_err(|error| error.within(&listed.label))?,
        snapshot,
        location,
        extract: listed.label,
        rows,
        strategy: if updated_at.is_some() { Strategy::Timestamp } else { Strategy::Check },
        updated_at,
        check_exclude_cols: fields.iter().filter(|field| is_stamp(field)).map(|field| field.name().clone()).collect(),
        columns: fields.iter().map(|field| (field.name().clone(), types::type_name(field.data_type()))).collect(),
    })
}

fn is_about_the_row(name: &str) -> bool {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^([\W_]|last|row|record|sys|system|date|time|stamp|timestamp|ts|dt|at|on|utc|updated?|modified|modification|modstamp|changed?|edited)+$",
        )
    });
    WORDS.is_match(&normal_name(name))
}

impl Draft {
    fn yaml(&self) -> String {
        let list = |names: &[String]| format!("[{}]", names.iter().map(|name| scalar(name)).join(", "));
        let name = scalar(&self.snapshot);
        let location = scalar(&self.location);
        let about_location = match self.location.contains("{as_of") {
            true => "Each date is one whole export of the table. They are applied in order, once each.",
            false => "Read whenever it has changed. With {as_of} in place of a date, it would be a series.",
        };
        let key = if let [column] = self.unique_key.as_slice() { scalar(column) } else { list(&self.unique_key) };
        let columns = self.columns.iter().map(|(name, kind)| {
            format!("          - name: {}\n            # data_type: {}\n", scalar(name), scalar(kind))
        });
        let strategy = match (&self.updated_at, self.check_exclude_cols.as_slice()) {
            (Some(column), _) => format!(
                "# A row has changed when this time has moved on. If it can change while the time stands still,
      # use `strategy: check` and `check_cols: all`, which compare the values.
      strategy: timestamp
      updated_at: {}",
                scalar(column)
            ),
            (None, excluded) => {
                let excluded =
                    (!excluded.is_empty()).then(|| format!("\n      check_exclude_cols: {}", list(excluded)));
                let comment = "# A row has changed when any of its values has.";
                format!("{comment}\n      strategy: check\n      check_cols: all{}", excluded.unwrap_or_default())
            }
        };
        format!(
            "# `lakesnap snapshot` applies new extracts, and `lakesnap show {table}` reads the history.

# Where the Delta tables go: a folder, or a URL such as s3://lake/history.
warehouse: warehouse

sources:
  - name: raw
    tables:
      - name: {name}
        external:
          # {about_location}
          location: {location}
        # Types are found from the data, and widen when it needs that. Take a `#` away to pin one.
        columns:
{columns}
snapshots:
  - name: {name}
    relation: source('raw', '{table}')
    config:
      # What identifies a row, for as long as it exists.
      unique_key: {key}
      {strategy}
      # A key that is missing from an extract is closed. `new_record` also adds a row that marks the delete.
      hard_deletes: invalidate
",
            table = self.snapshot,
            columns = columns.format(""),
        )
    }
}

/// Text as a YAML value that reads back the same, and that Jinja leaves alone.
fn scalar(text: &str) -> String {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[A-Za-z_][A-Za-z0-9_]*$"));
    static JINJA: LazyLock<Regex> = LazyLock::new(|| pattern(r"\{[{%#]"));
    // YAML 1.2 also spells null in these ways, which `yaml_rust2` does not know.
    let is_string = yaml_rust2::Yaml::from_str(text).as_str().is_some() && !["Null", "NULL"].contains(&text);
    if PLAIN.is_match(text) && is_string {
        return text.to_owned();
    }
    serde_json::Value::from(JINJA.replace_all(text, "{{ '$0' }}")).to_string()
}
