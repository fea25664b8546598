//! Whether a column's stored values allow its type to give way to one that is no plain widening of it.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;

use super::Reading;
use crate::model::Result;
use crate::values::cast;
use crate::values::numbers::CURRENCIES;
use crate::values::text_format::TextFormat;
use crate::values::types::is_text;

pub type Arrays = Box<dyn Iterator<Item = Result<ArrayRef>>>;
/// Reads every stored value of the column with a name. One that the table lacks has none.
pub type StoredValues<'a> = &'a (dyn Fn(&str) -> Result<Arrays> + Sync);

/// Whether every stored number is the same once it is a float.
pub fn survive_as(float: &DataType, column: &str, reading: &Reading) -> Result<bool> {
    for values in reading.stored_values(column)? {
        let values = values?;
        if values.data_type().is_numeric() && cast::lossless(&values, float, chrono_tz::UTC).is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// How stored text compares with the type that a typed file gives its column.
#[derive(PartialEq, Eq)]
pub enum TextAs {
    /// The typed values print as the stored ones are spelt, so the column can stay text.
    SameSpelling,
    /// Each has a value of that type, and some would seem changed if the column stayed text.
    OtherSpelling,
    /// This one has no such value, or would lose something.
    Misfit(String),
}

pub fn text_as(data_type: &DataType, column: &str, text_format: &TextFormat, reading: &Reading) -> Result<TextAs> {
    let text_format = TextFormat { declared: true, ..text_format.clone() };
    let mut found = TextAs::SameSpelling;
    let mut currencies = HashSet::new();
    for values in reading.stored_values(column)? {
        let values = values?;
        if !is_text(values.data_type()) {
            return Ok(found);
        }
        for text in values.as_string_view().iter().flatten().filter(|_| data_type.is_numeric()) {
            currencies.extend(text.matches(CURRENCIES).filter_map(|sign| sign.chars().next()));
            if currencies.len() > 1 || matches!(text.as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..]) {
                return Ok(TextAs::Misfit(text.to_owned()));
            }
        }
        let typed = match cast::spelled(&values, data_type, &text_format) {
            Ok(typed) => typed,
            Err(misfit) => return Ok(TextAs::Misfit(misfit.value)),
        };
        if !cast::spelled(&typed, values.data_type(), &text_format).is_ok_and(|printed| *printed == *values) {
            found = TextAs::OtherSpelling;
        }
    }
    Ok(found)
}

impl Reading<'_> {
    fn stored_values(&self, column: &str) -> Result<Arrays> {
        self.stored.map_or_else(|| Ok(Box::new(std::iter::empty()) as Arrays), |read| read(column))
    }
}
