//! What a table remembers about a column beside its type. It is kept in the field's metadata, and so in the Delta schema.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field};
use serde::{Deserialize, Serialize};

use super::seen::Seen;
use super::times::DateOrder;

/// Marks a column that has never held a value, and so may still take any type.
const UNTYPED: &str = "lakesnap.untyped";
const NOTES: &str = "lakesnap.notes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnNotes {
    /// Which of its parts have held a value. `None` if all have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<Seen>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date_order: Option<DateOrder>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal_separator: Option<char>,
    /// Its text is compared as JSON, whatever the order of the keys.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_json: bool,
    /// It tells of the export and not of the row, so `check_cols: all` leaves it out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_unchecked: bool,
    /// It was text until a typed file gave it a type, so it is read from text as a declared column is.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_text: bool,
    /// The type that its stored text was found not to need, or not to fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stays_text_beside: Option<String>,
}

impl ColumnNotes {
    pub fn of(field: &Field) -> Self {
        let notes: Option<Self> = field.metadata().get(NOTES).and_then(|notes| serde_json::from_str(notes).ok());
        let notes = notes.unwrap_or_default();
        if is_untyped(field) { Self { seen: Some(Seen::Nothing), ..notes } } else { notes }
    }

    pub fn into_field(mut self, name: &str, data_type: DataType) -> Field {
        let mut metadata = HashMap::new();
        if self.seen.take_if(|seen| *seen == Seen::Nothing).is_some() {
            metadata.insert(UNTYPED.to_owned(), true.to_string());
        }
        if self != Self::default() {
            metadata.insert(NOTES.to_owned(), serde_json::json!(self).to_string());
        }
        Field::new(name, data_type, true).with_metadata(metadata)
    }

    /// Adds what a file says of the column's meaning.
    pub fn add_meaning(&mut self, other: &Self) {
        self.is_json |= other.is_json;
        self.is_unchecked |= other.is_unchecked;
    }
}

pub fn is_untyped(field: &Field) -> bool {
    field.metadata().get(UNTYPED).is_some_and(|value| value == "true")
}
