//! Reading from JSON text, and from the structs and lists that a JSON extract is read as.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, UInt32Array, new_null_array};
use arrow::datatypes::DataType;
use indexmap::IndexMap;
use itertools::Itertools;
use regex::Regex;
use serde_json::value::RawValue;

use super::cast::{Unread, exactly, implicitly};
use super::numbers::float_text;
use super::{Arguments, Outcome};
use crate::model::{Dialect, Result};
use crate::sql::dialect::types::{JSON, describe};
use crate::sql::dialect::{differs, unsure};
use crate::values::types::{find_field, is_text};

enum Step {
    Key(String),
    /// From 0.
    Index(usize),
}

/// `_member(value, key or index)`.
pub fn member(arguments: &Arguments) -> Outcome {
    let written = arguments.constant(1)?;
    let step = match written.parse().ok() {
        _ if is_text(arguments.data_type(1)) => Step::Key(written),
        index => Step::Index(index.ok_or_else(|| differs(arguments.dialect, "a negative index into JSON"))?),
    };
    take(&arguments.arrays[0], &step, arguments.dialect)
}

/// `_json_path(value, path)`, for a path such as `$.a[0].b`, or Postgres' `{a,b}`.
pub fn path(arguments: &Arguments) -> Outcome {
    static STEP: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^(?:\.([\w -]+)|\."([^"]+)"|\['([^']+)'\]|\[([0-9]+)\])"#).expect("the pattern is valid")
    });
    let written = arguments.constant(1)?;
    let unknown = || unsure(arguments.dialect, format!("the JSON path `{written}`"));
    let path = match written.strip_prefix('{').and_then(|keys| keys.strip_suffix('}')) {
        Some(keys) if keys.split(',').any(|key| key.trim().parse::<i64>().is_ok()) => return Err(unknown()),
        Some(keys) => keys.split(',').map(|key| format!(".{}", key.trim())).collect(),
        None => written.strip_prefix('$').ok_or_else(unknown)?.to_owned(),
    };
    let mut rest = path.as_str();
    let mut value = arguments.arrays[0].clone();
    while !rest.is_empty() {
        let found = STEP.captures(rest).ok_or_else(unknown)?;
        let step = match found.iter().skip(1).take(3).flatten().next() {
            Some(key) => Step::Key(key.as_str().to_owned()),
            None => Step::Index(found[4].parse().map_err(|_| unknown())?),
        };
        value = take(&value, &step, arguments.dialect)?;
        rest = &rest[found[0].len()..];
    }
    Ok(value)
}

fn take(array: &ArrayRef, step: &Step, dialect: Dialect) -> Outcome {
    let rows = 0..array.len();
    let picked = |values: &dyn Array, positions: UInt32Array| Ok(arrow::compute::take(values, &positions, None)?);
    match (array.data_type(), step) {
        (DataType::Struct(fields), Step::Key(key)) => {
            // Keys of JSON differ by their letter case, and fields of a struct do not.
            let is_json = matches!(dialect, Dialect::Snowflake | Dialect::Postgres | Dialect::Redshift);
            let found = find_field(fields, key).filter(|found| !is_json || fields[*found].name() == key);
            let Some(found) = found else { return Ok(new_null_array(&JSON, array.len())) };
            picked(array.as_struct().column(found), rows.map(|row| array.is_valid(row).then_some(row as u32)).collect())
        }
        (DataType::List(_), Step::Index(index)) => {
            let lists = array.as_list::<i32>();
            let has_it = |row: &usize| lists.is_valid(*row) && *index < lists.value_length(*row) as usize;
            let position = |row| Some(row).filter(has_it).map(|row| lists.value_offsets()[row] as u32 + *index as u32);
            picked(lists.values(), rows.map(position).collect())
        }
        (from, _) if is_text(from) => {
            let texts = exactly(array, &JSON)?;
            let member = |text| match step {
                Step::Key(key) => serde_json::from_str::<IndexMap<String, &RawValue>>(text).ok()?.get(key).copied(),
                Step::Index(index) => serde_json::from_str::<Vec<&RawValue>>(text).ok()?.get(*index).copied(),
            };
            let members = texts.as_string::<i64>().iter().map(|text| member(text?).map(RawValue::get));
            Ok(Arc::new(members.collect::<LargeStringArray>()))
        }
        (DataType::Map(..), _) => Err(differs(dialect, "a JSON path into a map")),
        _ => Ok(new_null_array(&JSON, array.len())),
    }
}

/// `_json_text(value, 'scalar' or 'any')` is a string without its quotes, and another value as it is printed.
pub fn text(arguments: &Arguments) -> Outcome {
    let array = &arguments.arrays[0];
    let dialect = arguments.dialect;
    let takes_any = arguments.constant(1)? == "any";
    match array.data_type() {
        from if *from == JSON => scalars(arguments, takes_any),
        // How the extract spelt a time is not known, so it stays one.
        from if from.is_temporal() => Ok(array.clone()),
        from if from.is_nested() && !takes_any => Ok(new_null_array(&DataType::Utf8View, array.len())),
        from if from.is_nested() => Err(unsure(dialect, format!("the JSON text of a {}", describe(from)))
            .hint("give the source's column `data_type: json`, which keeps it as text")),
        _ => implicitly(array, &DataType::Utf8View, dialect),
    }
}

/// The text from which a cast to a number, a time or a boolean reads.
pub fn unquoted(arguments: &Arguments) -> Outcome {
    scalars(arguments, true)
}

/// What a cast to text gives.
pub fn as_text(arguments: &Arguments) -> Outcome {
    match arguments.dialect {
        Dialect::Postgres | Dialect::Duckdb => exactly(&arguments.arrays[0], &DataType::Utf8View),
        Dialect::Snowflake => scalars(arguments, true),
        dialect => Err(differs(dialect, "a cast from JSON to text")),
    }
}

fn scalars(arguments: &Arguments, takes_any: bool) -> Outcome {
    let texts = arguments.text(0)?;
    let dialect = arguments.dialect;
    arguments.each_text(|row| {
        let text = texts.value(row).trim_ascii();
        match text.as_bytes().first() {
            Some(b'"') => Ok(serde_json::from_str::<String>(text).ok()),
            Some(b'n') => Ok(None),
            Some(b'{' | b'[') if !takes_any => Ok(None),
            _ if matches!(dialect, Dialect::Postgres | Dialect::Redshift) => Ok(Some(text.to_owned())),
            _ => respelt(text, dialect, 0)
                .map(Some)
                .ok_or_else(|| unsure(dialect, format!("the text of the JSON `{text}`")).quoting(text)),
        }
    })
}

/// Checks that text is JSON.
pub fn parse(text: &str, is_jsonb: bool, dialect: Dialect) -> Result<String, Unread> {
    match serde_json::from_str::<&RawValue>(text) {
        Ok(value) if is_jsonb => respelt(value.get(), dialect, 0).ok_or(Unread::Unsure),
        Ok(_) => Ok(text.to_owned()),
        // Snowflake also reads single quotes, bare keys and empty text.
        Err(_) if dialect == Dialect::Snowflake && text.trim().starts_with(['{', '[', '\'']) => Err(Unread::Unsure),
        Err(_) => Err(Unread::Invalid),
    }
}

/// JSON as the warehouse prints it once it has parsed it. In Postgres that is `jsonb`.
fn respelt(text: &str, dialect: Dialect, depth: usize) -> Option<String> {
    const MAX_DEPTH: usize = 64;
    let (comma, colon) = if dialect == Dialect::Postgres { (", ", ": ") } else { (",", ":") };
    let inner = |value: &RawValue| respelt(value.get(), dialect, depth + 1).filter(|_| depth < MAX_DEPTH);
    match text.as_bytes().first().filter(|_| depth < MAX_DEPTH)? {
        b'{' => {
            let mut members: IndexMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            match dialect {
                Dialect::Postgres => members.sort_by(|a, _, b, _| (a.len(), a).cmp(&(b.len(), b))),
                Dialect::Snowflake => members.sort_keys(),
                _ => {}
            }
            let member = |(key, value): (&String, &&RawValue)| {
                Some(format!("{}{colon}{}", serde_json::json!(key), inner(value)?))
            };
            Some(format!("{{{}}}", members.iter().map(member).collect::<Option<Vec<_>>>()?.iter().join(comma)))
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            Some(format!("[{}]", items.into_iter().map(inner).collect::<Option<Vec<_>>>()?.join(comma)))
        }
        b'"' => Some(serde_json::from_str::<serde_json::Value>(text).ok()?.to_string()),
        b't' | b'f' | b'n' => Some(text.to_owned()),
        _ if text.contains(['e', 'E']) => None,
        _ if !text.contains('.') => Some(text.to_owned()),
        _ => match dialect {
            Dialect::Snowflake => Some(text.trim_end_matches('0').trim_end_matches('.').to_owned()),
            Dialect::Postgres | Dialect::Bigquery => Some(text.to_owned()),
            Dialect::Duckdb => float_text(text.parse().ok()?, false, dialect).filter(|text| !text.contains('e')),
            _ => float_text(text.parse().ok()?, false, dialect),
        },
    }
}
