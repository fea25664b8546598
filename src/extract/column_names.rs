//! What the table and the source's `columns:` expect of a column, under any of its names.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;

use super::Reading;
use crate::model::{Error, Mask, Result, Source, StoredMask, normal_name};
use crate::values::column_notes::{ColumnNotes, is_untyped};
use crate::values::types::{names_json, parse_type};

/// A column as the table has it, or will.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    pub name: String,
    /// What all of its spellings and aliases have in common.
    pub key: String,
    /// The table's type, unless the column is new or has never held a value.
    pub known: Option<DataType>,
    /// The table's type, even if the column has never held a value.
    pub stored: Option<DataType>,
    pub declared: Option<DataType>,
    pub notes: ColumnNotes,
    pub mask: Option<Mask>,
}

impl Expected {
    fn named(name: &str) -> Self {
        Self { name: name.trim().to_owned(), key: normal_name(name), ..Self::default() }
    }

    /// The table has no clear values to go by, so the type is the one that it recorded with the mask, or else text.
    fn masked(&mut self, stored: Option<&StoredMask>) -> Result<()> {
        let recorded = stored.and_then(|stored| stored.data_type.as_deref()).filter(|_| self.mask == Some(Mask::Hmac));
        self.known = recorded.map(parse_type).transpose()?;
        self.notes.seen = None;
        if self.stored.is_some() && self.known.is_some() {
            self.stored.clone_from(&self.known);
        }
        if self.known.is_none() && self.declared.is_none() {
            self.declared = Some(DataType::Utf8View);
        }
        Ok(())
    }

    /// The same, with the type that a file states for a new column.
    pub fn or_typed(&self, data_type: DataType) -> Arc<Self> {
        Arc::new(Self { known: self.known.clone().or(Some(data_type)), ..self.clone() })
    }

    /// Delta has no UUID, and the same value from a text format is text, so a new column of them is text.
    pub fn as_uuid(&self) -> Arc<Self> {
        self.or_typed(DataType::Utf8View)
    }

    pub fn noting(&self, note: impl FnOnce(&mut ColumnNotes)) -> Arc<Self> {
        let mut noted = self.clone();
        note(&mut noted.notes);
        noted.into()
    }

    /// Whether text may spell its values in all the ways that a named type allows.
    pub fn is_lenient(&self) -> bool {
        self.declared.is_some() || self.notes.was_text
    }

    pub fn data_type(&self) -> Option<&DataType> {
        self.declared.as_ref().or(self.known.as_ref())
    }
}

/// Finds [`Expected`] columns by normal name.
pub struct Names {
    by_name: HashMap<String, Arc<Expected>>,
    is_all_text: bool,
}

impl Names {
    pub fn new(source: &Source, reading: &Reading) -> Result<Self> {
        let stored = reading.known.fields().iter().map(|field| {
            let known = (!is_untyped(field)).then(|| field.data_type().clone());
            let expected = Expected {
                name: field.name().clone(),
                known,
                stored: Some(field.data_type().clone()),
                notes: ColumnNotes::of(field),
                ..Expected::named(field.name())
            };
            (normal_name(field.name()), Arc::new(expected))
        });
        let stored: HashMap<_, _> = stored.collect();
        let mut declared: HashMap<String, Arc<Expected>> = HashMap::new();
        for column in &source.columns {
            let within = |error: Error| error.within(format_args!("column `{}`", column.name));
            let names = || column.names().map(|name| normal_name(name));
            let stored = names().find_map(|name| stored.get(&name));
            let mut expected = stored.map_or_else(|| Expected::named(&column.name), |stored| Expected::clone(stored));
            expected.name = expected.name.trim().to_owned();
            expected.declared = column.data_type.as_deref().map(parse_type).transpose().map_err(within)?;
            expected.notes.is_json |= column.data_type.as_deref().is_some_and(names_json);
            expected.mask = column.mask;
            if column.mask.is_some() {
                expected.masked(reading.masks.and_then(|masks| column.stored_mask(masks)))?;
            }
            let expected = Arc::new(expected);
            for name in names() {
                if declared.insert(name.clone(), expected.clone()).is_some_and(|old| !Arc::ptr_eq(&old, &expected)) {
                    let error = Error::config(format!("`{name}` names two entries of `columns`"));
                    return Err(error.hint("list each column once, and each alias under one column"));
                }
            }
        }
        Ok(Self { by_name: stored.into_iter().chain(declared).collect(), is_all_text: reading.is_all_text })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Expected>> {
        self.by_name.get(&normal_name(name))
    }

    /// A column without a name is called after its position, from 1.
    pub fn expected(&self, name: &str, position: usize) -> Arc<Expected> {
        if name.trim().is_empty() {
            return self.expected(&format!("column_{}", position + 1), position);
        }
        let new = || Expected { declared: self.is_all_text.then_some(DataType::Utf8View), ..Expected::named(name) };
        self.get(name).cloned().unwrap_or_else(|| Arc::new(new()))
    }
}
