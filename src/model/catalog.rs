//! How a table is known to other engines: its name, its descriptions, and the catalog that lists it.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub schema: Option<String>,
    pub name: String,
    pub descriptions: Descriptions,
    pub catalog: Option<Catalog>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Descriptions {
    pub table: Option<String>,
    /// By the column's normal name.
    pub columns: BTreeMap<String, String>,
}

impl Descriptions {
    /// These, and the `others` where these have none.
    pub fn or(mut self, others: Self) -> Self {
        let mut columns = others.columns;
        columns.append(&mut self.columns);
        Self { table: self.table.or(others.table), columns }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Catalog {
    Glue { url: Option<String>, region: Option<String>, catalog_id: Option<String> },
    Unity { url: String, catalog: String, token: Option<String> },
}

/// Leaves out the token.
impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Glue { .. }) { "Glue" } else { "Unity Catalog" })
    }
}
