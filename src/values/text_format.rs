//! Turning text into typed arrays. A value that would lose something does not fit; a blank one is NULL.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BinaryViewArray, BooleanArray, ListArray, MapArray, NullBufferBuilder, PrimitiveArray,
    StringArray, StringViewArray, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Fields, Float32Type, Float64Type, Int8Type, Int16Type,
    Int32Type, Int64Type, TimestampMicrosecondType,
};
use chrono_tz::Tz;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::calendar::within_years;
use super::numbers::{Number, non_finite};
use super::postgres;
use super::times::{DateOrder, Moment, day_of};
use super::types::{find_field, pair_of};
use crate::model::time::DAY;

/// How a source writes its numbers and times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextFormat {
    /// The zone of times that name none.
    pub zone: Tz,
    pub date_format: Option<String>,
    pub timestamp_format: Option<String>,
    pub date_order: Option<DateOrder>,
    pub decimal_separator: u8,
    /// Whether the other of `.` and `,` may separate thousands.
    pub grouped: bool,
    /// Whether the user named the type, so that `007` is meant as 7.
    pub declared: bool,
}

impl TextFormat {
    pub fn in_zone(zone: Tz) -> Self {
        Self {
            zone,
            date_format: None,
            timestamp_format: None,
            date_order: None,
            decimal_separator: b'.',
            grouped: false,
            declared: false,
        }
    }
}

impl Default for TextFormat {
    fn default() -> Self {
        Self::in_zone(Tz::UTC)
    }
}

/// An array, or the first row that does not fit.
type Parsed = Result<ArrayRef, usize>;

/// Reads UTF-8 `cells` as the storable type `to`. Nested types are read from JSON, and lists also from Postgres's arrays.
pub fn parse<'a>(cells: impl Iterator<Item = Option<&'a [u8]>>, to: &DataType, text_format: &TextFormat) -> Parsed {
    let number = |text: &[u8]| Number::parse(text, text_format);
    let moment = |text: &[u8]| Moment::parse(text, text_format);
    let zone = text_format.zone;
    match to {
        DataType::Int8 => primitive::<Int8Type>(cells, to, |text| number(text)?.integer()),
        DataType::Int16 => primitive::<Int16Type>(cells, to, |text| number(text)?.integer()),
        DataType::Int32 => primitive::<Int32Type>(cells, to, |text| number(text)?.integer()),
        DataType::Int64 => primitive::<Int64Type>(cells, to, |text| number(text)?.integer()),
        DataType::Decimal128(precision, scale) => {
            primitive::<Decimal128Type>(cells, to, |text| number(text)?.decimal(*precision, *scale))
        }
        DataType::Float32 => primitive::<Float32Type>(cells, to, |text| {
            number(text).map_or_else(|| non_finite(text).map(|value| value as f32), Number::float)
        }),
        DataType::Float64 => {
            primitive::<Float64Type>(cells, to, |text| number(text).map_or_else(|| non_finite(text), Number::double))
        }
        DataType::Date32 => primitive::<Date32Type>(cells, to, |text| match moment(text) {
            Some(moment) => day_of(moment.wall_in(zone)?),
            None => Some((postgres::infinity(text)? / DAY) as i32),
        }),
        DataType::Timestamp(_, Some(_)) => primitive::<TimestampMicrosecondType>(cells, to, |text| {
            moment(text).map_or_else(|| postgres::infinity(text), |moment| within_years(moment.instant(zone)?))
        }),
        DataType::Timestamp(_, None) => primitive::<TimestampMicrosecondType>(cells, to, |text| {
            moment(text).map_or_else(|| postgres::infinity(text), |moment| within_years(moment.wall_in(zone)?))
        }),
        DataType::Boolean => {
            let (values, mut valid) = each(cells, boolean)?;
            Ok(Arc::new(BooleanArray::new(values.into(), valid.finish())))
        }
        DataType::Utf8 => Ok(Arc::new(cells.map(|cell| cell.map(String::from_utf8_lossy)).collect::<StringArray>())),
        DataType::Utf8View => {
            Ok(Arc::new(cells.map(|cell| cell.map(String::from_utf8_lossy)).collect::<StringViewArray>()))
        }
        DataType::Binary => Ok(Arc::new(cells.map(|cell| cell.map(postgres::bytea)).collect::<BinaryArray>())),
        DataType::BinaryView => Ok(Arc::new(cells.map(|cell| cell.map(postgres::bytea)).collect::<BinaryViewArray>())),
        _ => nested(&cells.collect::<Vec<_>>(), to, text_format),
    }
}

#[inline]
fn each<'a, T: Default>(
    cells: impl Iterator<Item = Option<&'a [u8]>>,
    read: impl Fn(&'a [u8]) -> Option<T>,
) -> Result<(Vec<T>, NullBufferBuilder), usize> {
    let rows = cells.size_hint().0;
    let mut values = Vec::with_capacity(rows);
    let mut valid = NullBufferBuilder::new(rows);
    for cell in cells {
        let text = cell.unwrap_or_default().trim_ascii();
        valid.append(!text.is_empty());
        values.push(if text.is_empty() { T::default() } else { read(text).ok_or(values.len())? });
    }
    Ok((values, valid))
}

fn primitive<'a, T: ArrowPrimitiveType>(
    cells: impl Iterator<Item = Option<&'a [u8]>>,
    to: &DataType,
    read: impl Fn(&[u8]) -> Option<T::Native>,
) -> Parsed {
    let (values, mut valid) = each(cells, read)?;
    Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), valid.finish()).with_data_type(to.clone())))
}

#[inline]
fn boolean(text: &[u8]) -> Option<bool> {
    let among = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
    if among(["true", "t", "1", "yes", "y"]) {
        Some(true)
    } else {
        among(["false", "f", "0", "no", "n"]).then_some(false)
    }
}

/// The members of a JSON object, each still as JSON.
pub fn json_members(text: &[u8]) -> Option<IndexMap<String, &RawValue>> {
    serde_json::from_slice(text).ok()
}

/// The items of a JSON array, each still as JSON.
pub fn json_items(text: &[u8]) -> Option<Vec<&RawValue>> {
    serde_json::from_slice(text).ok()
}

/// A JSON value as a cell: a string without its quotes, and anything else as it was written.
pub fn json_cell(value: &RawValue) -> Option<Cow<'_, str>> {
    match value.get() {
        "null" => None,
        text if !text.starts_with('"') => Some(text.into()),
        text if !text.contains('\\') => Some(text[1..text.len() - 1].into()),
        text => Some(serde_json::from_str::<String>(text).map_or(text.into(), Cow::Owned)),
    }
}

fn nested(cells: &[Option<&[u8]>], to: &DataType, text_format: &TextFormat) -> Parsed {
    let child = |values: Vec<Option<Cow<str>>>, to: &DataType| {
        let cells: Vec<_> = values.iter().map(|value| value.as_deref().map(str::as_bytes)).collect();
        parse(cells.into_iter(), to, text_format)
    };
    let owner = |offsets: &OffsetBuffer<i32>, item: usize| offsets.partition_point(|start| *start as usize <= item) - 1;
    let cells = cells.iter().copied();
    match to {
        DataType::List(item) => {
            let of_json = |text| Some(json_items(text)?.into_iter().map(json_cell).collect());
            let (rows, mut valid) = each(cells, |text| of_json(text).or_else(|| postgres::array_items(text)))?;
            let offsets = OffsetBuffer::from_lengths(rows.iter().map(Vec::len));
            let values = child(rows.into_iter().flatten().collect(), item.data_type());
            let values = values.map_err(|item| owner(&offsets, item))?;
            Ok(Arc::new(ListArray::new(item.clone(), offsets, values, valid.finish())))
        }
        DataType::Struct(fields) => {
            let (rows, mut valid) = each(cells, json_members)?;
            let mut columns = vec![vec![None; rows.len()]; fields.len()];
            for (row, members) in rows.iter().enumerate() {
                for (name, value) in members.iter().filter(|(_, value)| value.get() != "null") {
                    let slot = &mut columns[find_field(fields, name).ok_or(row)?][row];
                    std::mem::replace(slot, json_cell(value)).map_or(Ok(()), |_| Err(row))?;
                }
            }
            let columns = columns.into_iter().zip(fields).map(|(values, field)| child(values, field.data_type()));
            Ok(Arc::new(StructArray::new(fields.clone(), columns.collect::<Result<_, _>>()?, valid.finish())))
        }
        DataType::Map(entries, sorted) if let Some((key, value)) = pair_of(entries) => {
            let (rows, mut valid) = each(cells, json_members)?;
            let offsets = OffsetBuffer::from_lengths(rows.iter().map(IndexMap::len));
            let (keys, values) = rows.iter().flatten().map(|(k, v)| (Some(k.as_str().into()), json_cell(v))).unzip();
            let pair = [child(keys, key.data_type()), child(values, value.data_type())];
            let pair = pair.into_iter().collect::<Result<_, _>>().map_err(|item| owner(&offsets, item))?;
            let pair = StructArray::try_new(Fields::from([key.clone(), value.clone()]), pair, None).or(Err(0usize))?;
            Ok(Arc::new(MapArray::new(entries.clone(), offsets, pair, valid.finish(), *sorted)))
        }
        _ => Err(0),
    }
}
