//! The types that a table can hold: which one stores a foreign type, which holds two others, and their SQL names.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use itertools::Itertools;

use super::json_text::is_variant;
use crate::model::{Error, Result, nearest, same_name};

/// How deep lists, structs and maps may nest.
pub const MAX_NESTING: usize = 32;
/// The most digits that a Delta decimal has.
pub const MAX_DIGITS: u8 = 38;

pub fn instant() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

pub fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

/// A member of a nested type. Only top-level text and bytes are views.
fn member(name: &str, data_type: DataType) -> Field {
    let data_type = match data_type {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        other => other,
    };
    Field::new(name, data_type, true)
}

/// How many Parquet columns a type takes.
pub fn leaves(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        DataType::List(inner) | DataType::Map(inner, _) => leaves(inner.data_type()),
        _ => 1,
    }
}

pub fn list_of(element: DataType) -> DataType {
    DataType::List(Arc::new(member("element", element)))
}

pub fn struct_of<'a>(fields: impl IntoIterator<Item = (&'a str, DataType)>) -> DataType {
    DataType::Struct(fields.into_iter().map(|(name, data_type)| member(name, data_type)).collect())
}

fn map_of(key: DataType, value: DataType) -> DataType {
    let pair = Fields::from(vec![member("key", key).with_nullable(false), member("value", value)]);
    DataType::Map(Arc::new(Field::new("key_value", DataType::Struct(pair), false)), false)
}

/// The key and value fields of a map's entries.
pub(super) fn pair_of(entries: &FieldRef) -> Option<(&FieldRef, &FieldRef)> {
    let DataType::Struct(fields) = entries.data_type() else { return None };
    fields.iter().collect_tuple()
}

/// The in-memory form of the Delta type that holds `found` losslessly. What Delta has no type for becomes text.
pub fn storable(found: &DataType) -> Result<DataType> {
    storable_within(found, MAX_NESTING, Origin::Extract)
}

/// Like [`storable`], for a type that is not an extract's: a time without a zone stays without one.
pub fn as_stored(found: &DataType) -> Result<DataType> {
    storable_within(found, MAX_NESTING, Origin::Table)
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Extract,
    Table,
}

fn storable_within(found: &DataType, levels: usize, origin: Origin) -> Result<DataType> {
    use DataType::*;
    let inner = |field: &FieldRef| match levels {
        0 => Err(Error::refused(format!("its type nests more than {MAX_NESTING} levels deep"))),
        _ => storable_within(field.data_type(), levels - 1, origin),
    };
    let unsupported = || Error::refused(format!("Delta has no type for `{found}`"));
    Ok(match found {
        Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 | Date32 => found.clone(),
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Date64 => Date32,
        Timestamp(_, None) if origin == Origin::Table => Timestamp(TimeUnit::Microsecond, None),
        Timestamp(..) => instant(),
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => {
            digits(found).and_then(|(whole, scale)| decimal(whole, scale)).unwrap_or(Utf8View)
        }
        Null | Utf8 | LargeUtf8 | Utf8View | Time32(_) | Time64(_) | Duration(_) | Interval(_) => Utf8View,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => BinaryView,
        Dictionary(_, values) => storable_within(values, levels, origin)?,
        RunEndEncoded(_, values) => storable_within(values.data_type(), levels, origin)?,
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
            list_of(inner(item)?)
        }
        Struct(fields) if fields.is_empty() => Utf8View,
        Struct(_) if origin == Origin::Extract && is_variant(found) => Utf8View,
        Struct(fields) => {
            if let Some([a, b]) = fields.iter().array_combinations().find(|[a, b]| same_name(a.name(), b.name())) {
                let a = a.name();
                let b = b.name();
                return Err(Error::refused(format!("Delta cannot tell its fields `{a}` and `{b}` apart")));
            }
            let types: Vec<_> = fields.iter().map(inner).try_collect()?;
            struct_of(fields.iter().map(|field| field.name().as_str()).zip(types))
        }
        Map(entries, _) => {
            let (key, value) = pair_of(entries).ok_or_else(unsupported)?;
            map_of(inner(key)?, inner(value)?)
        }
        Union(..) => Utf8View,
    })
}

/// The digits that an exact numeric type has before and after its point.
fn digits(data_type: &DataType) -> Option<(u32, u32)> {
    use DataType::*;
    Some(match *data_type {
        Int8 => (3, 0),
        Int16 => (5, 0),
        Int32 => (10, 0),
        Int64 => (19, 0),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => {
            ((i32::from(precision) - i32::from(scale)).max(0) as u32, scale.max(0) as u32)
        }
        _ => return None,
    })
}

/// The decimal with this many digits before and after its point, if Delta has one.
pub fn decimal(whole: u32, scale: u32) -> Option<DataType> {
    let precision = u8::try_from(whole.saturating_add(scale)).ok().filter(|digits| *digits <= MAX_DIGITS)?;
    Some(DataType::Decimal128(precision.max(1), scale as i8))
}

/// A type that holds every value of two storable types. It is `stored` whenever that will do.
pub fn widen(stored: &DataType, found: &DataType) -> Option<DataType> {
    use DataType::*;
    let inner = |a: &FieldRef, b: &FieldRef| widen(a.data_type(), b.data_type());
    match (stored, found) {
        _ if stored == found => Some(stored.clone()),
        (Timestamp(..), Date32 | Timestamp(..)) => Some(stored.clone()),
        (Date32, Timestamp(..)) => Some(found.clone()),
        (Float32 | Float64, Float32 | Float64 | Int32) | (Int8 | Int16 | Int32, Float32 | Float64) => Some(Float64),
        (Float32 | Float64, Int8 | Int16) => Some(stored.clone()),
        (List(a), List(b)) => inner(a, b).map(list_of),
        (Map(a, _), Map(b, _)) => {
            let a = pair_of(a)?;
            let b = pair_of(b)?;
            Some(map_of(inner(a.0, b.0)?, inner(a.1, b.1)?))
        }
        (Struct(old), Struct(new)) => {
            let mut fields = Vec::new();
            for field in old {
                let widened = find_field(new, field.name()).map(|other| inner(field, &new[other]));
                fields.push((field.name().as_str(), widened.unwrap_or_else(|| Some(field.data_type().clone()))?));
            }
            let added = new.iter().filter(|field| find_field(old, field.name()).is_none());
            fields.extend(added.map(|field| (field.name().as_str(), field.data_type().clone())));
            Some(struct_of(fields))
        }
        _ => {
            let a = digits(stored)?;
            let b = digits(found)?;
            match (stored.is_integer(), found.is_integer()) {
                (true, true) => Some(if a >= b { stored } else { found }.clone()),
                (true, false) if b.1 == 0 && b.0 < a.0 => Some(stored.clone()),
                _ => decimal(a.0.max(b.0), a.1.max(b.1)),
            }
        }
    }
}

/// The position of the field with this name, in any letter case.
pub fn find_field(fields: &Fields, name: &str) -> Option<usize> {
    let position = |same: fn(&str, &str) -> bool| fields.iter().position(|field| same(field.name(), name));
    position(|a, b| a == b).or_else(|| position(same_name))
}

/// Each field's position by its exact name. A search for every column of a wide table would take quadratic time.
pub fn positions(fields: &Fields) -> hashbrown::HashMap<&str, usize> {
    fields.iter().enumerate().rev().map(|(position, field)| (field.name().as_str(), position)).collect()
}

/// Reads a SQL type name, as Delta, DuckDB, Postgres, Snowflake or BigQuery spells it.
pub fn parse_type(text: &str) -> Result<DataType> {
    const USUAL: [&str; 10] =
        ["string", "bigint", "int", "decimal", "double", "boolean", "date", "timestamp", "timestamp_ntz", "binary"];
    let shallow = text.matches(['<', '[', '(']).count() <= 1000;
    shallow.then(|| named_type(text)).flatten().ok_or_else(|| {
        let error = Error::config(format!("`{text}` is not a type that Delta can store"));
        match nearest(text, USUAL).filter(|name| !text.to_lowercase().starts_with(name)) {
            Some(name) => error.hint(format!("did you mean `{name}`?")),
            None => error.hint(format!(
                "use one of `{}`, `array<...>`, `struct<name: ...>` or `map<..., ...>`; \
                 a decimal has at most {MAX_DIGITS} digits, as in `decimal(12,2)`",
                USUAL.join("`, `")
            )),
        }
    })
}

/// Whether a SQL type name says that the text is JSON.
pub fn names_json(text: &str) -> bool {
    ["json", "jsonb", "variant"].iter().any(|name| same_name(name, text))
}

/// Whether a SQL type name says that a timestamp has a zone, or that it has none. `timestamp` says neither.
pub fn names_zone(text: &str) -> Option<bool> {
    let text = text.to_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if has_any(&["ntz", "without", "datetime"]) { Some(false) } else { has_any(&["tz", "zone"]).then_some(true) }
}

fn named_type(text: &str) -> Option<DataType> {
    use DataType::*;
    let text = text.trim();
    if let Some(element) = text.strip_suffix("[]") {
        return named_type(element).map(list_of);
    }
    let (name, arguments) = match text.find(['(', '<']) {
        Some(open) => {
            let close = text.rfind([')', '>']).filter(|close| *close > open)?;
            (format!("{} {}", &text[..open], &text[close + 1..]), arguments_of(&text[open + 1..close]))
        }
        None => (text.to_owned(), Vec::new()),
    };
    Some(match (name.to_lowercase().split_whitespace().join(" ").as_str(), arguments.as_slice()) {
        ("string" | "text" | "varchar" | "nvarchar" | "varchar2" | "char" | "character" | "character varying", _)
        | ("uuid" | "json" | "jsonb" | "variant" | "time" | "interval", _) => Utf8View,
        ("boolean" | "bool", []) => Boolean,
        ("tinyint" | "byte", _) => Int8,
        ("smallint" | "short" | "int2", _) => Int16,
        ("int" | "integer" | "int4", _) => Int32,
        ("bigint" | "long" | "int8" | "int64", _) => Int64,
        ("real" | "float4", []) => Float32,
        ("double" | "double precision" | "float" | "float8" | "float64", _) => Float64,
        ("number" | "hugeint", []) => Decimal128(MAX_DIGITS, 0),
        ("decimal" | "numeric", []) => Decimal128(MAX_DIGITS, 9),
        ("decimal" | "numeric" | "number", [precision, scale @ ..]) if scale.len() <= 1 => {
            let scale: u32 = scale.first().map_or(Ok(0), |scale| scale.parse()).ok()?;
            decimal(precision.parse::<u32>().ok()?.checked_sub(scale)?, scale)?
        }
        ("date", []) => Date32,
        ("timestamp" | "timestamptz" | "timestamp_tz" | "timestamp_ltz" | "datetime", _)
        | ("timestamp with time zone" | "timestamp without time zone", _) => instant(),
        ("timestamp_ntz", _) => Timestamp(TimeUnit::Microsecond, None),
        ("binary" | "varbinary" | "bytes" | "bytea" | "blob", _) => BinaryView,
        ("array" | "list", [element]) => list_of(named_type(element)?),
        ("map", [key, value]) => map_of(named_type(key)?, named_type(value)?),
        ("struct", fields @ [_, ..]) => {
            let fields = fields.iter().map(|field| {
                let (name, data_type) = field.split_once([':', ' '])?;
                Some((name.trim_matches(['`', '"']), named_type(data_type.trim_start_matches([':', ' ']))?))
            });
            struct_of(fields.collect::<Option<Vec<_>>>()?)
        }
        _ => return None,
    })
}

/// Splits at the commas that are outside brackets.
fn arguments_of(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let outer_comma = |c: char| {
        depth += i32::from(matches!(c, '(' | '<')) - i32::from(matches!(c, ')' | '>'));
        c == ',' && depth == 0
    };
    text.split(outer_comma).map(str::trim).collect()
}

/// The name that [`parse_type`] reads back.
pub fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    let inner = |field: &FieldRef| type_name(field.data_type());
    match data_type {
        Utf8 | LargeUtf8 | Utf8View => "string".into(),
        Binary | LargeBinary | BinaryView => "binary".into(),
        Int8 => "tinyint".into(),
        Int16 => "smallint".into(),
        Int32 => "int".into(),
        Int64 => "bigint".into(),
        Float32 => "real".into(),
        Float64 => "double".into(),
        Date32 => "date".into(),
        Timestamp(_, Some(_)) => "timestamp".into(),
        Timestamp(_, None) => "timestamp_ntz".into(),
        Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        List(item) => format!("array<{}>", inner(item)),
        Struct(fields) => {
            format!("struct<{}>", fields.iter().map(|f| format!("{}: {}", f.name(), inner(f))).join(", "))
        }
        Map(entries, _) if let Some((key, value)) = pair_of(entries) => {
            format!("map<{}, {}>", inner(key), inner(value))
        }
        other => other.to_string().to_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for name in ["string", "real", "decimal(12,2)", "timestamp_ntz", "map<string, array<struct<a: int, B: date>>>"]
        {
            assert_eq!(type_name(&parse_type(name).unwrap()), name);
        }
        for (text_format, name) in
            [("NUMBER(10)", "decimal(10,0)"), ("timestamp(3) with time zone", "timestamp"), ("int[]", "array<int>")]
        {
            assert_eq!(type_name(&parse_type(text_format).unwrap()), name);
        }
        for wrong in ["decimal(39,0)", "decimal(2,3)", "array<", "struct<>", ""] {
            assert!(parse_type(wrong).is_err(), "{wrong}");
        }
        assert_eq!(parse_type("bigitn").unwrap_err().hint.unwrap(), "did you mean `bigint`?");
    }

    #[test]
    fn widening_loses_nothing() {
        for (stored, found, expected) in [
            ("int", "bigint", Some("bigint")),
            ("bigint", "decimal(5,0)", Some("bigint")),
            ("bigint", "decimal(5,2)", Some("decimal(21,2)")),
            ("decimal(12,2)", "decimal(6,4)", Some("decimal(14,4)")),
            ("decimal(38,0)", "decimal(6,4)", None),
            ("bigint", "double", None),
            ("date", "timestamp", Some("timestamp")),
            ("string", "int", None),
            ("struct<a: int, b: string>", "struct<c: date, A: bigint>", Some("struct<a: bigint, b: string, c: date>")),
        ] {
            let widened = widen(&parse_type(stored).unwrap(), &parse_type(found).unwrap());
            assert_eq!(widened.as_ref().map(type_name).as_deref(), expected, "{stored} and {found}");
        }
    }
}
