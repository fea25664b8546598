//! What decides the meaning of a project's SQL.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::normal_name;

/// The warehouse whose syntax and values SQL has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    Snowflake,
    Bigquery,
    Postgres,
    Redshift,
    Spark,
    Databricks,
    Duckdb,
    #[default]
    Datafusion,
    /// Only the SQL on which all warehouses agree, for a dbt project that does not say which is its own.
    #[schemars(skip)]
    Common,
}

impl Dialect {
    /// The dialect of this name, which is also the `type` of its dbt adapter.
    pub fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    pub fn is_spark(self) -> bool {
        matches!(self, Self::Spark | Self::Databricks)
    }

    /// A name as its SQL writes it.
    pub fn quote(self, name: &str) -> String {
        match self {
            Self::Spark | Self::Databricks | Self::Bigquery => format!("`{}`", name.replace('`', "``")),
            _ => format!("\"{}\"", name.replace('"', "\"\"")),
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SqlSettings {
    pub dialect: Dialect,
    /// By normal name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub functions: BTreeMap<String, SqlFunction>,
}

/// One entry of a project's `functions`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SqlFunction {
    pub arguments: Vec<String>,
    pub expression: String,
}

impl SqlSettings {
    pub fn of(dialect: Dialect) -> Self {
        Self { dialect, functions: BTreeMap::new() }
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Leaves out the functions that `texts` do not mention, so that changing one redefines only its users.
    pub fn used_by<'a>(&'a self, texts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut used = Self::of(self.dialect);
        let mut texts: Vec<_> = texts.into_iter().filter(|_| !self.functions.is_empty()).collect();
        while let Some(text) = texts.pop() {
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            for (name, function) in words.filter_map(|word| self.functions.get_key_value(&normal_name(word))) {
                if used.functions.insert(name.clone(), function.clone()).is_none() {
                    texts.push(&function.expression);
                }
            }
        }
        used
    }
}
