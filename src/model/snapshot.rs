//! A snapshot's definition: what it reads, where its table is, and the rules of its history.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ColumnSpec, Listing, Location, Micros, Source, SqlSettings, Template};

#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub name: String,
    pub table: Location,
    pub input: Input,
    /// The masked columns of a SELECT. A source has its own.
    pub masked_columns: Vec<ColumnSpec>,
    pub rules: Rules,
    pub max_deletes: KeyLimit,
    pub max_changes: Option<KeyLimit>,
    pub on_schema_change: OnSchemaChange,
    pub on_late_data: OnLateData,
    pub deletion_vectors: bool,
    pub table_properties: BTreeMap<String, String>,
    pub listing: Listing,
}

/// Where a snapshot's rows come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// All the rows and columns of one source, which need no SQL.
    Source(Box<Source>),
    Query(Query),
}

/// A SELECT with its Jinja rendered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    /// Its node, as messages give it.
    pub label: String,
    pub sql: String,
    /// Gives the SQL to run in place of `sql`, where that depends on the data or on the time.
    pub template: Option<Template>,
    pub settings: SqlSettings,
    /// What each table name in the SQL stands for.
    pub relations: BTreeMap<String, Relation>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Relation {
    Source(Box<Source>),
    /// Queries that read one model share the pointer.
    Model(Arc<Query>),
    /// A snapshot's table, with all its history.
    Snapshot(Location),
}

/// The part of a snapshot's config that gives its history a meaning. A table stores it, and so describes itself.
///
/// Its JSON is hashed, so a new field must be left out while it has its default, or every table would seem redefined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// Columns or SQL expressions.
    pub unique_key: Vec<String>,
    pub strategy: Strategy,
    pub updated_at: Option<String>,
    /// Columns or SQL expressions. `None` is every column but `check_exclude_cols`.
    pub check_cols: Option<Vec<String>>,
    pub check_exclude_cols: Vec<String>,
    pub hard_deletes: HardDeletes,
    /// The end time of open versions, where it is not NULL.
    pub valid_to_current: Option<Micros>,
    pub meta: MetaColumns,
    pub deduplicate_by: Option<String>,
    pub extract: ExtractKind,
    pub delete_scope: Vec<String>,
    pub deleted_when: Option<String>,
    /// Columns or SQL expressions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sequence_by: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overwrite_cols: Option<OverwriteCols>,
    /// A column or SQL expression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_valid_from: Option<String>,
    /// The dialect of the snapshot's SQL, and the functions that the expressions here call.
    #[serde(skip_serializing_if = "SqlSettings::is_default")]
    pub sql: SqlSettings,
}

/// The columns that are updated in the open version, and open no new one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverwriteCols {
    /// Every column that does not decide a change.
    All,
    Listed(Vec<String>),
}

impl Rules {
    /// Every setting that may be a SQL expression.
    pub fn expressions(&self) -> impl Iterator<Item = &str> {
        let lists = [&self.unique_key, &self.delete_scope, &self.sequence_by].into_iter().chain(&self.check_cols);
        lists
            .flatten()
            .chain(&self.updated_at)
            .chain(&self.deleted_when)
            .chain(&self.deduplicate_by)
            .chain(&self.first_valid_from)
            .map(String::as_str)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    Timestamp,
    #[default]
    Check,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HardDeletes {
    #[default]
    Ignore,
    Invalidate,
    NewRecord,
}

/// How much of the source table an extract holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExtractKind {
    #[default]
    Full,
    Partial,
    Changes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    #[default]
    AppendNewColumns,
    Fail,
}

/// What a run does about an extract or an event that is older than what the table already has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnLateData {
    #[default]
    Warn,
    Replay,
    Fail,
}

/// How many of the live keys one extract may delete, or change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyLimit {
    Percent(f64),
    Count(u64),
}

impl KeyLimit {
    pub const DEFAULT_DELETES: Self = Self::Percent(20.0);
}

/// The names of the columns that lakesnap adds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetaColumns {
    pub scd_id: String,
    pub updated_at: String,
    pub valid_from: String,
    pub valid_to: String,
    pub is_deleted: String,
    /// There is no such column unless it is named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_current: Option<String>,
}

impl MetaColumns {
    pub fn all(&self) -> impl Iterator<Item = &str> {
        let always = [&self.scd_id, &self.updated_at, &self.valid_from, &self.valid_to, &self.is_deleted];
        always.into_iter().chain(&self.is_current).map(String::as_str)
    }
}

impl Default for MetaColumns {
    fn default() -> Self {
        Self {
            scd_id: "dbt_scd_id".into(),
            updated_at: "dbt_updated_at".into(),
            valid_from: "dbt_valid_from".into(),
            valid_to: "dbt_valid_to".into(),
            is_deleted: "dbt_is_deleted".into(),
            is_current: None,
        }
    }
}
