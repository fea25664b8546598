//! Where extracts are, and how to read them.

use std::collections::BTreeMap;
use std::fmt;

use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

/// An absolute path or a URL, with the options that open its store.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub url: String,
    /// These may hold credentials, so they are never serialised or printed.
    #[serde(skip)]
    pub storage_options: BTreeMap<String, String>,
}

impl Location {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), storage_options: BTreeMap::new() }
    }
}

impl fmt::Display for Location {
    /// Leaves out a URL's `user:password@` and its `?name=value` query, where credentials can hide.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((scheme, rest)) = self.url.split_once("://") else { return f.write_str(&self.url) };
        let rest = match rest.split_once('@') {
            Some((user, after)) if user.split('/').next().is_some_and(|name| name.contains(':')) => after,
            _ => rest,
        };
        let rest = rest.split_once('?').filter(|(_, query)| query.contains('=')).map_or(rest, |(path, _)| path);
        write!(f, "{scheme}://{rest}")
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One source table, with everything that it inherits filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// A file, folder, glob or Delta table. `{as_of}` in it makes it a series.
    pub location: Location,
    pub options: ReadOptions,
    pub columns: Vec<ColumnSpec>,
    /// Its columns get the types that dbt gives a seed's.
    #[serde(skip)]
    pub is_dbt_seed: bool,
}

impl Source {
    pub fn is_series(&self) -> bool {
        self.location.url.contains("{as_of")
    }

    pub fn masked_columns(&self) -> impl Iterator<Item = &ColumnSpec> {
        self.columns.iter().filter(|column| column.mask.is_some())
    }
}

/// The options of `external:`. What is not set is worked out from the files.
///
/// Its JSON is hashed, so a new field must be left out while it has its default, or every table would seem redefined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReadOptions {
    pub file_format: Option<FileFormat>,
    pub timezone: Option<Tz>,
    pub ready_marker: Option<String>,
    pub manifest: Option<String>,
    pub skip: Vec<String>,
    /// How old an extract's newest file must be before it is applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settle: Option<std::time::Duration>,
    pub delimiter: Option<String>,
    pub quote: Option<String>,
    pub escape: Option<String>,
    pub header: Option<bool>,
    pub skip_rows: Option<usize>,
    pub ragged_rows: RaggedRows,
    pub null_values: Option<Vec<String>>,
    pub encoding: Option<String>,
    pub date_format: Option<String>,
    pub timestamp_format: Option<String>,
    pub decimal_separator: Option<char>,
    pub records_path: Option<String>,
    pub sheet: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileFormat {
    Parquet,
    Csv,
    Tsv,
    #[serde(alias = "jsonl", alias = "ndjson")]
    Json,
    Avro,
    Arrow,
    Xlsx,
    Delta,
    Dms,
    Debezium,
}

/// The columns that `file_format: debezium` puts beside a row's own.
pub mod debezium {
    pub const OPERATION: &str = "__op";
    pub const TIME: &str = "__source_time";
    pub const POSITION: &str = "__source_position";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RaggedRows {
    #[default]
    Refuse,
    Pad,
}

/// One entry of a source's `columns:`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnSpec {
    pub name: String,
    /// A SQL type name, as the user wrote it.
    pub data_type: Option<String>,
    /// Other names that the column has had.
    pub aliases: Vec<String>,
    /// A new mask is applied to the stored history too, so it is no part of what is hashed as a snapshot's definition.
    #[serde(skip)]
    pub mask: Option<Mask>,
}

impl ColumnSpec {
    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &String> + Clone {
        std::iter::once(&self.name).chain(&self.aliases)
    }

    /// What a table has recorded of its mask.
    pub fn stored_mask<'a>(&self, masks: &'a StoredMasks) -> Option<&'a StoredMask> {
        self.names().find_map(|name| masks.get(&super::normal_name(name)))
    }
}

/// How a column's values are kept out of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    Drop,
    Hmac,
}

/// The masks that a table's whole history is under, by the columns' normal names.
pub type StoredMasks = BTreeMap<String, StoredMask>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredMask {
    pub mask: Mask,
    /// The type that values are read as before they are hashed. Without one, text is hashed as it is spelt.
    pub data_type: Option<String>,
}
