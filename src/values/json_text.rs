//! JSON as text: one spelling of each value to compare by, and VARIANT as JSON.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StringViewArray};
use arrow::datatypes::DataType;
use parquet_variant::Variant;
use parquet_variant_json::VariantToJson;
use serde_json::value::RawValue;

use super::leaves::map_leaves;
use super::types::MAX_NESTING;

/// Gives every JSON object and array in the text sorted keys and no spaces. Numbers keep their digits.
pub fn canonical(array: &ArrayRef) -> ArrayRef {
    let Ok(respelt) = map_leaves(array, &|leaf: &ArrayRef| {
        Ok::<ArrayRef, Infallible>(match leaf.data_type() {
            DataType::Utf8 => Arc::new(leaf.as_string::<i32>().iter().map(respell).collect::<StringArray>()),
            DataType::Utf8View => Arc::new(leaf.as_string_view().iter().map(respell).collect::<StringViewArray>()),
            _ => leaf.clone(),
        })
    });
    respelt
}

fn respell(text: Option<&str>) -> Option<std::borrow::Cow<'_, str>> {
    let text = text?;
    if !text.starts_with(['{', '[']) {
        return Some(text.into());
    }
    let mut out = String::with_capacity(text.len());
    Some(if write(text, MAX_NESTING, &mut out).is_some() { out.into() } else { text.into() })
}

fn write(json: &str, levels: usize, out: &mut String) -> Option<()> {
    match json.as_bytes().first()? {
        b'{' => {
            out.push('{');
            for (key, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok()? {
                out.push_str(&serde_json::to_string(&key).ok()?);
                out.push(':');
                write(value.get(), levels.checked_sub(1)?, out)?;
                out.push(',');
            }
            out.push('}');
        }
        b'[' => {
            out.push('[');
            for item in serde_json::from_str::<Vec<&RawValue>>(json).ok()? {
                write(item.get(), levels.checked_sub(1)?, out)?;
                out.push(',');
            }
            out.push(']');
        }
        b'"' if json.contains('\\') => {
            out.push_str(&serde_json::to_string(&serde_json::from_str::<String>(json).ok()?).ok()?);
        }
        _ => out.push_str(json),
    }
    Some(())
}

/// Spark writes a VARIANT as this struct, and not always with an annotation.
pub fn is_variant(data_type: &DataType) -> bool {
    let DataType::Struct(fields) = data_type else { return false };
    let has_bytes = |name| fields.find(name).is_some_and(|(_, field)| field.data_type().is_binary());
    fields.len() == 2 && has_bytes("metadata") && has_bytes("value")
}

/// The error is the row that is no VARIANT.
pub fn variant_to_json(array: &ArrayRef) -> Result<ArrayRef, usize> {
    let bytes = |name| arrow::compute::cast(array.as_struct().column_by_name(name)?, &DataType::BinaryView).ok();
    let (metadata, values) = bytes("metadata").zip(bytes("value")).ok_or(0usize)?;
    let json = |row| {
        let variant = Variant::try_new(metadata.as_binary_view().value(row), values.as_binary_view().value(row));
        variant.and_then(|variant| variant.to_json_string()).or(Err(row))
    };
    let rows = (0..array.len()).map(|row| array.is_valid(row).then(|| json(row)).transpose());
    Ok(Arc::new(rows.collect::<Result<StringArray, usize>>()?))
}
