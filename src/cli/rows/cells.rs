//! One column's values as text, or as JSON.

use std::io::Write;
use std::sync::LazyLock;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Date32Type, FieldRef, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::model::{Result, time};

/// Appends the value of a row that is not NULL.
pub type Cells<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) + 'a>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Times {
    /// `2026-01-31 09:30:00`.
    Plain,
    /// `2026-01-31T09:30:00Z`.
    Iso,
}

/// Nested values are written as JSON.
pub fn text<'a>(field: &'a FieldRef, column: &'a ArrayRef, times: Times) -> Result<Cells<'a>> {
    Ok(match column.data_type() {
        DataType::Utf8View => {
            let texts = column.as_string_view();
            Box::new(|row, out| out.extend_from_slice(texts.value(row).as_bytes()))
        }
        DataType::Int64 => integers(column.as_primitive::<Int64Type>().values()),
        DataType::Int32 => integers(column.as_primitive::<Int32Type>().values()),
        DataType::Date32 => {
            let days = column.as_primitive::<Date32Type>();
            Box::new(|row, out| time::write_date(out, days.value(row).into()))
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) if zone.as_deref().is_none_or(|zone| zone == "UTC") => {
            let instants = column.as_primitive::<TimestampMicrosecondType>();
            Box::new(move |row, out| {
                time::write(out, instants.value(row));
                if times == Times::Iso {
                    out.iter_mut().rfind(|byte| **byte == b' ').into_iter().for_each(|space| *space = b'T');
                    out.extend(zone.as_ref().map(|_| b'Z'));
                }
            })
        }
        nested if nested.is_nested() => json(field, column)?,
        _ => {
            let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
            Box::new(move |row, out| _ = write!(out, "{}", formatter.value(row)))
        }
    })
}

fn integers<T: itoa::Integer>(values: &[T]) -> Cells<'_> {
    Box::new(|row, out| out.extend_from_slice(itoa::Buffer::new().format(values[row]).as_bytes()))
}

pub fn json<'a>(field: &'a FieldRef, column: &'a ArrayRef) -> Result<Cells<'a>> {
    static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| EncoderOptions::default().with_explicit_nulls(true));
    if matches!(column.data_type(), DataType::Date32 | DataType::Timestamp(..)) {
        let mut text = text(field, column, Times::Iso)?;
        return Ok(Box::new(move |row, out| {
            out.push(b'"');
            text(row, out);
            out.push(b'"');
        }));
    }
    // JSON has no form for a map whose keys are not text, so such a value becomes text itself.
    let Ok(mut encoder) = make_encoder(field, column, &OPTIONS) else {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
        return Ok(Box::new(move |row, out| _ = serde_json::to_writer(out, &formatter.value(row).to_string())));
    };
    Ok(Box::new(move |row, out| encoder.encode(row, out)))
}
