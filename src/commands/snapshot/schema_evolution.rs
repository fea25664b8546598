//! How an extract changes a table's columns.

use arrow::datatypes::{FieldRef, Schema};
use itertools::Itertools;

use crate::values::column_notes::is_untyped;
use crate::values::types::{positions, type_name};

/// A table's data columns after an extract. None is ever dropped: one that the extract lacks reads as NULL.
pub struct Evolution {
    pub fields: Vec<FieldRef>,
    /// The table's columns that the extract lacks.
    pub absent: Vec<String>,
    pub added: Vec<String>,
    /// Those of the absent columns that the extract before still had.
    pub dropped: Vec<String>,
    /// The extract's columns, where they are not those of the extract before.
    pub present: Vec<String>,
    retyped: Vec<String>,
}

impl Evolution {
    /// The extract's columns already have the table's names, and types that hold the stored values.
    pub fn new(known: &Schema, absent_before: &[String], extract: &Schema) -> Self {
        let in_table = positions(known.fields());
        let of_extract = positions(extract.fields());
        let in_extract = |name: &str| of_extract.get(name).map(|position| extract.fields()[*position].clone());
        let is_new = |field: &&FieldRef| !in_table.contains_key(field.name().as_str());
        let added = extract.fields().iter().filter(is_new).cloned().collect_vec();
        let absent = known
            .fields()
            .iter()
            .map(|field| field.name().clone())
            .filter(|name| in_extract(name).is_none())
            .collect_vec();
        let retyped = known.fields().iter().filter(|field| !is_untyped(field)).filter_map(|old| {
            let new = in_extract(old.name()).filter(|new| new.data_type() != old.data_type())?;
            Some(format!(
                "changed `{}` from {} to {}",
                old.name(),
                type_name(old.data_type()),
                type_name(new.data_type())
            ))
        });
        let kept = known.fields().iter().map(|field| in_extract(field.name()).unwrap_or_else(|| field.clone()));
        let differs = !added.is_empty() || absent != absent_before;
        Self {
            present: extract.fields().iter().filter(|_| differs).map(|field| field.name().clone()).collect(),
            fields: kept.chain(added.iter().cloned()).collect(),
            added: added.iter().filter(|_| !known.fields().is_empty()).map(|field| field.name().clone()).collect(),
            dropped: absent.iter().filter(|name| !absent_before.contains(name)).cloned().collect(),
            retyped: retyped.collect(),
            absent,
        }
    }

    pub fn in_words(&self) -> Vec<String> {
        let added = self.added.iter().map(|name| format!("added `{name}`"));
        added.chain(self.dropped.iter().map(|name| format!("dropped `{name}`"))).chain(self.retyped.clone()).collect()
    }
}
