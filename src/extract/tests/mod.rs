//! Extracts on disk, opened and printed whole.

mod batch_sizes;
mod delimited;
mod finding;
mod json;
mod typing;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use itertools::Itertools;
use tempfile::TempDir;

use super::{Extract, Listed, Reading, discover, open};
use crate::model::{ColumnSpec, Location, Observer, Result, Source};
use crate::storage::{Budget, Scratch, Stores};
use crate::values::column_notes::is_untyped;
use crate::values::types::{parse_type, type_name};

struct Folder {
    root: TempDir,
    source: Source,
    known: Schema,
}

fn file(name: &str, content: impl AsRef<[u8]>) -> Folder {
    let root = TempDir::with_prefix("extract-").unwrap();
    Folder { root, source: Source::default(), known: Schema::empty() }.at("").file(name, content)
}

fn csv(content: impl AsRef<[u8]>) -> Folder {
    file("a.csv", content)
}

impl Folder {
    fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
        self
    }

    fn at(mut self, location: &str) -> Self {
        self.source.location = Location::new(format!("{}/{location}", self.root.path().display()));
        self
    }

    /// The inside of a YAML flow mapping.
    fn options(mut self, options: &str) -> Self {
        self.source.options = serde_yaml::from_str(&format!("{{{options}}}")).unwrap();
        self
    }

    fn column(mut self, name: &str, data_type: Option<&str>, aliases: &[&str]) -> Self {
        let aliases = aliases.iter().map(|alias| (*alias).into()).collect();
        self.source.columns.push(ColumnSpec {
            name: name.into(),
            data_type: data_type.map(Into::into),
            aliases,
            mask: None,
        });
        self
    }

    /// The table's columns, as in the first line of [`Self::table`].
    fn known(mut self, columns: &str) -> Self {
        let columns = columns.split('|').map(|column| column.split_once(' ').unwrap());
        let fields = columns.map(|(name, data_type)| Field::new(name, parse_type(data_type).unwrap(), true));
        self.known = Schema::new(fields.collect_vec());
        self
    }

    fn listed(&self) -> Result<Vec<Listed>> {
        discover(&self.source, &Stores::default())
    }

    /// With so little memory that blocks are as small as they get, and most are spilled.
    fn open(&self) -> Result<Extract> {
        let scratch = Scratch::new(&Budget::new(1 << 20));
        let observer: Observer = Arc::new(drop);
        open(&self.source, &self.listed()?[0], &Reading::new(&self.known, &scratch, &observer))
    }

    /// Names and types, then each row, with `~` for NULL.
    #[track_caller]
    fn table(&self) -> Vec<String> {
        let extract = self.open().map_err(|error| error.to_string()).unwrap();
        let fields = extract.schema().fields();
        let type_of = |field: &Field| if is_untyped(field) { "untyped".into() } else { type_name(field.data_type()) };
        let header = fields.iter().map(|field| format!("{} {}", field.name(), type_of(field))).join("|");
        let columns = (0..fields.len()).collect_vec();
        let rows = (0..extract.parts().len()).flat_map(|part| printed(&extract, part, &columns, None));
        std::iter::once(header).chain(rows).collect()
    }

    #[track_caller]
    fn refuses(&self, phrases: &[&str]) {
        let error = self.open().err().unwrap_or_else(|| panic!("it was read as {:?}", self.table())).to_string();
        phrases.iter().for_each(|phrase| assert!(error.contains(phrase), "no {phrase:?} in: {error}"));
    }
}

fn printed(extract: &Extract, part: usize, columns: &[usize], rows: Option<&[u32]>) -> Vec<String> {
    let mut lines = Vec::new();
    let options = FormatOptions::new().with_null("~");
    for batch in extract.read(part, columns, rows).unwrap().map(Result::unwrap) {
        let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap());
        let columns = columns.collect_vec();
        lines.extend((0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row)).join("|")));
    }
    lines
}
