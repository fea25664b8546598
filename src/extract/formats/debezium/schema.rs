//! What an event's schema says of its values, in Kafka Connect's words or in Avro's, and decoding them by it.

use std::collections::HashMap;
use std::io::Write;

use arrow::datatypes::{DataType, i256};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::time::{self, DAY};
use crate::values::calendar::{self, within_years};
use crate::values::text_format::{json_cell, json_items, json_members};
use crate::values::types::{MAX_DIGITS, MAX_NESTING, decimal, instant, list_of};

#[derive(Clone, Debug)]
pub enum Kind {
    /// JSON holds it as it is.
    Plain(DataType),
    /// In base64.
    Bytes,
    /// The bytes of a whole number of units of its last digit.
    Decimal {
        precision: u32,
        scale: u32,
    },
    /// The same, with the scale beside each value.
    VariableDecimal,
    /// Days since 1970.
    Date,
    /// On a clock of no zone, since 1970.
    Timestamp(Unit),
    /// Since midnight.
    Time(Unit),
    Array(Box<Kind>),
    Struct(IndexMap<String, Kind>),
    Other,
}

/// In nanoseconds.
type Unit = i128;
const MILLIS: Unit = 1_000_000;
const MICROS: Unit = 1000;
const NANOS: Unit = 1;

impl Kind {
    pub fn of_connect(schema: &Value) -> Self {
        let named = schema["name"].as_str().and_then(|name| Self::named(name, &schema["parameters"]));
        named.unwrap_or_else(|| match schema["type"].as_str().unwrap_or_default() {
            "array" => Self::Array(Self::of_connect(&schema["items"]).into()),
            "struct" => Self::fields(schema, "field", Self::of_connect),
            other => Self::primitive(other),
        })
    }

    /// `records` are those that have been defined so far, which a schema refers to by name.
    pub fn of_avro(schema: &Value, records: &mut HashMap<String, Self>, depth: usize) -> Self {
        let short_name = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
        let kind = match schema {
            _ if depth > 2 * MAX_NESTING => Self::Other,
            Value::String(name) => records.get(&short_name(name)).cloned().unwrap_or_else(|| Self::primitive(name)),
            Value::Array(union) => {
                let kind = union.iter().find(|kind| *kind != "null");
                kind.map_or(Self::Other, |kind| Self::of_avro(kind, records, depth + 1))
            }
            _ if let Some(kind) =
                schema["connect.name"].as_str().and_then(|name| Self::named(name, &schema["connect.parameters"])) =>
            {
                kind
            }
            _ if schema["logicalType"].is_string() => Self::Other,
            _ => match schema["type"].as_str() {
                Some("array") => Self::Array(Self::of_avro(&schema["items"], records, depth + 1).into()),
                Some("record") => {
                    Self::fields(schema, "name", |field| Self::of_avro(&field["type"], records, depth + 1))
                }
                _ => Self::of_avro(&schema["type"], records, depth + 1),
            },
        };
        records.extend(schema["name"].as_str().map(|name| (short_name(name), kind.clone())));
        kind
    }

    fn fields(schema: &Value, name: &str, mut kind_of: impl FnMut(&Value) -> Self) -> Self {
        let fields = schema["fields"].as_array().into_iter().flatten();
        Self::Struct(
            fields.map(|field| (field[name].as_str().unwrap_or_default().to_owned(), kind_of(field))).collect(),
        )
    }

    fn named(name: &str, parameters: &Value) -> Option<Self> {
        let parameter = |name: &str| parameters[name].as_str()?.parse().ok();
        let prefixes = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        Some(match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))? {
            "Decimal" => Self::Decimal {
                precision: parameter("connect.decimal.precision").unwrap_or(MAX_DIGITS.into()),
                scale: parameter("scale")?,
            },
            "VariableScaleDecimal" => Self::VariableDecimal,
            "Date" => Self::Date,
            "Timestamp" => Self::Timestamp(MILLIS),
            "MicroTimestamp" => Self::Timestamp(MICROS),
            "NanoTimestamp" => Self::Timestamp(NANOS),
            "ZonedTimestamp" | "IsoTimestamp" => Self::Plain(instant()),
            "Time" => Self::Time(MILLIS),
            "MicroTime" => Self::Time(MICROS),
            "NanoTime" => Self::Time(NANOS),
            _ => return None,
        })
    }

    fn primitive(name: &str) -> Self {
        Self::Plain(match name {
            "boolean" => DataType::Boolean,
            "int8" | "int16" | "int32" | "int" => DataType::Int32,
            "int64" | "long" => DataType::Int64,
            "float" | "float32" => DataType::Float32,
            "double" | "float64" => DataType::Float64,
            "string" | "enum" => DataType::Utf8View,
            "bytes" | "fixed" => return Self::Bytes,
            _ => return Self::Other,
        })
    }

    pub fn field(&self, name: &str) -> &Self {
        match self {
            Self::Struct(fields) => fields.get(name).unwrap_or(&Self::Other),
            _ => &Self::Other,
        }
    }

    /// That of the row in an envelope, or else this one.
    pub fn of_row(&self) -> &Self {
        match (self.field("op"), self.field("after")) {
            (Self::Plain(_), row @ Self::Struct(_)) => row,
            _ => self,
        }
    }

    /// Notes the type of each of the row's columns that it settles.
    pub fn add_column_types(&self, types: &mut HashMap<String, DataType>) {
        if let Self::Struct(fields) = self.of_row() {
            for (name, data_type) in fields.iter().filter_map(|(name, kind)| Some((name, kind.data_type()?))) {
                types.entry(name.clone()).or_insert(data_type);
            }
        }
    }

    fn data_type(&self) -> Option<DataType> {
        Some(match self {
            Self::Plain(data_type) => data_type.clone(),
            Self::Bytes => DataType::BinaryView,
            Self::Decimal { precision, scale } => {
                decimal(precision.saturating_sub(*scale), *scale).unwrap_or(DataType::Utf8View)
            }
            Self::Date => DataType::Date32,
            Self::Timestamp(_) => instant(),
            Self::Time(_) => DataType::Utf8View,
            Self::Array(item) => list_of(item.data_type()?),
            Self::VariableDecimal | Self::Struct(_) | Self::Other => return None,
        })
    }

    /// Writes a value as JSON that reads as its type. One that Avro's reader has decoded already stays as it is.
    pub fn write(&self, value: &RawValue, out: &mut Vec<u8>) -> Option<()> {
        let text = value.get();
        let is_string = text.starts_with('"');
        let bytes = |value: &RawValue| BASE64_STANDARD.decode(json_cell(value)?.as_bytes()).ok();
        let micros = |unit: &Unit| {
            Some(
                (text.parse::<i128>().ok()?.checked_mul(*unit)?.div_euclid(MICROS))
                    .clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            )
        };
        match self {
            _ if text == "null" => out.extend_from_slice(b"null"),
            Self::Bytes if is_string => write!(out, r#""\\x{}""#, hex::encode(bytes(value)?)).ok()?,
            Self::Decimal { scale, .. } if is_string => write_decimal(&bytes(value)?, *scale as i32, out)?,
            Self::VariableDecimal => {
                let members = json_members(text.as_bytes())?;
                write_decimal(&bytes(members.get("value")?)?, members.get("scale")?.get().parse().ok()?, out)?;
            }
            Self::Date if !is_string => {
                let day = within_years(text.parse::<i64>().ok()?.saturating_mul(DAY))?;
                write!(out, r#""{}""#, &time::text(day)[..10]).ok()?;
            }
            Self::Timestamp(unit) if !is_string => match micros(unit)? {
                end if calendar::is_infinite(end) => {
                    write!(out, r#""{}infinity""#, if end < 0 { "-" } else { "" }).ok()?
                }
                wall => write!(out, r#""{}""#, time::text(within_years(wall)?)).ok()?,
            },
            Self::Time(unit) if !is_string => {
                let time = micros(unit)?;
                // MySQL's times are durations, and Postgres has 24:00:00.
                let hours = time.unsigned_abs() / 3_600_000_000;
                let rest = time::text((time.unsigned_abs() % 3_600_000_000) as i64);
                write!(out, r#""{}{hours:02}{}""#, if time < 0 { "-" } else { "" }, &rest[13..]).ok()?;
            }
            Self::Array(item) => {
                out.push(b'[');
                for value in json_items(text.as_bytes())? {
                    item.write(value, out)?;
                    out.push(b',');
                }
                out.pop_if(|last| *last == b',');
                out.push(b']');
            }
            Self::Struct(_) => {
                out.push(b'{');
                for (name, value) in json_members(text.as_bytes())? {
                    serde_json::to_writer(&mut *out, &name).ok()?;
                    out.push(b':');
                    self.field(&name).write(value, out)?;
                    out.push(b',');
                }
                out.pop_if(|last| *last == b',');
                out.push(b'}');
            }
            _ => out.extend_from_slice(text.as_bytes()),
        }
        Some(())
    }
}

/// `bytes` are a two's complement number, with its highest byte first.
fn write_decimal(bytes: &[u8], scale: i32, out: &mut Vec<u8>) -> Option<()> {
    let mut wide = [if *bytes.first()? >= 0x80 { 0xff } else { 0 }; 32];
    wide[32usize.checked_sub(bytes.len())?..].copy_from_slice(bytes);
    let units = i256::from_be_bytes(wide).to_string();
    let (sign, digits) = units.split_at(usize::from(units.starts_with('-')));
    let places = usize::from(u8::try_from(scale.unsigned_abs()).ok()?);
    match scale {
        ..=0 => write!(out, "{sign}{digits}{}", "0".repeat(if digits == "0" { 0 } else { places })).ok(),
        _ => {
            let padded = format!("{digits:0>width$}", width = places + 1);
            let (whole, fraction) = padded.split_at(padded.len() - places);
            write!(out, "{sign}{whole}.{fraction}").ok()
        }
    }
}
