//! Casts that keep every value or name the first one that they cannot keep.
//!
//! The one loss is by design: times are kept to the microsecond.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StringArray, StructArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast_with_options, concat, is_null, nullif};
use arrow::datatypes::{DataType, Date32Type, Field, Fields, Int64Type, TimeUnit, TimestampMicrosecondType};
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions, array_value_to_string};
use chrono_tz::Tz;

use super::calendar::is_infinite;
use super::json_text::{is_variant, variant_to_json};
use super::text_format::{self, TextFormat};
use super::times::{day_of, instant_of, wall_of};
use super::types::{find_field, is_text, pair_of, storable, widen};
use crate::model::Micros;
use crate::model::time::{DAY, SECOND};

/// A value that the wanted type cannot hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CastError {
    pub row: usize,
    pub value: String,
}

/// An array, or the first row that does not fit.
type Cast = Result<ArrayRef, usize>;

/// Casts to a storable type. Dates, and times without a zone, are in `zone`.
pub fn lossless(array: &ArrayRef, to: &DataType, zone: Tz) -> Result<ArrayRef, CastError> {
    spelled(array, to, &TextFormat::in_zone(zone))
}

/// Like [`lossless`], but a value that does not fit becomes NULL, and `on_misfit` is told its row.
pub fn lossless_or_null(
    array: &ArrayRef,
    to: &DataType,
    zone: Tz,
    mut on_misfit: impl FnMut(usize),
) -> Result<ArrayRef, arrow::error::ArrowError> {
    if let Ok(all) = lossless(array, to, zone) {
        return Ok(all);
    }
    let convert = |row| lossless(&array.slice(row, 1), to, zone).inspect_err(|_| on_misfit(row));
    let each: Vec<_> = (0..array.len())
        .map(convert)
        .map(|value| value.unwrap_or_else(|_| arrow::array::new_null_array(to, 1)))
        .collect();
    arrow::compute::concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())
}

/// Like [`lossless`], for a source that has its own way of writing numbers and times.
pub fn spelled(array: &ArrayRef, to: &DataType, text_format: &TextFormat) -> Result<ArrayRef, CastError> {
    cast(array, to, text_format)
        .map_err(|row| CastError { row, value: array_value_to_string(array, row).unwrap_or_default() })
}

fn cast(array: &ArrayRef, to: &DataType, text_format: &TextFormat) -> Cast {
    use DataType::*;
    let from = array.data_type();
    let by_way_of = |step: &DataType| cast(&by_arrow(array, step)?, to, text_format);
    match (from, to) {
        _ if from == to => Ok(array.clone()),
        _ if array.logical_null_count() == array.len() => Ok(new_null_array(to, array.len())),
        (Dictionary(_, values), _) => by_way_of(values),
        (RunEndEncoded(_, values), _) => by_way_of(values.data_type()),
        _ if is_text(from) && is_text(to) => by_arrow(array, to),
        (Utf8, _) => text_format::parse(array.as_string::<i32>().iter().map(|c| c.map(str::as_bytes)), to, text_format),
        (Utf8View, _) => {
            text_format::parse(array.as_string_view().iter().map(|c| c.map(str::as_bytes)), to, text_format)
        }
        (Union(..), _) => {
            let values = (0..array.len()).map(|row| cast(&array.as_union().value(row), to, text_format).or(Err(row)));
            let values: Vec<_> = values.collect::<Result<_, _>>()?;
            concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>()).or(Err(0))
        }
        (LargeUtf8, _) => by_way_of(&Utf8View),
        (FixedSizeBinary(_), Binary | BinaryView) => by_way_of(&LargeBinary),
        (Binary | LargeBinary | BinaryView, Binary | BinaryView) => by_arrow(array, to),
        (Date32 | Date64 | Timestamp(..), Date32 | Timestamp(..)) => time(array, to, text_format.zone),
        (Struct(_), Struct(fields)) => Ok(Arc::new(members(array.as_struct(), fields, text_format)?)),
        (LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _), List(_)) => {
            by_way_of(&List(item.clone()))
        }
        (List(_), List(item)) => {
            let list = array.as_list::<i32>();
            let (offsets, values) = items(list.offsets(), list.values(), item.data_type(), text_format)?;
            Ok(Arc::new(ListArray::new(item.clone(), offsets, values, list.nulls().cloned())))
        }
        (Map(..), Map(entries, sorted)) if let Some((key, value)) = pair_of(entries) => {
            let map = array.as_map();
            let (offsets, keys) = items(map.offsets(), map.keys(), key.data_type(), text_format)?;
            let (_, values) = items(map.offsets(), map.values(), value.data_type(), text_format)?;
            let pair = StructArray::try_new(Fields::from([key.clone(), value.clone()]), vec![keys, values], None);
            Ok(Arc::new(MapArray::new(entries.clone(), offsets, pair.or(Err(0usize))?, map.nulls().cloned(), *sorted)))
        }
        _ if to.is_numeric() && always_fits(from, to) => by_arrow(array, to),
        // Text holds any value exactly, and reading it back refuses whatever would be rounded.
        _ => cast(&text(array)?, to, &TextFormat::in_zone(text_format.zone)),
    }
}

/// Whether the types alone show that [`lossless`] keeps every value.
pub fn always_fits(from: &DataType, to: &DataType) -> bool {
    let textual =
        is_text(to) && (from.is_primitive() || matches!(from, DataType::Boolean | DataType::FixedSizeBinary(16)));
    let widens = || storable(from).ok().and_then(|from| widen(to, &from)).as_ref() == Some(to);
    from == to || from.is_null() || textual || widens()
}

fn by_arrow(array: &ArrayRef, to: &DataType) -> Cast {
    let strict = |array: &dyn Array| cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() });
    strict(array).map_err(|_| (0..array.len()).find(|row| strict(&array.slice(*row, 1)).is_err()).unwrap_or(0))
}

fn time(array: &ArrayRef, to: &DataType, zone: Tz) -> Cast {
    let (times, per) = match array.data_type() {
        DataType::Date32 => (DAY, 1),
        DataType::Timestamp(TimeUnit::Second, _) => (SECOND, 1),
        DataType::Timestamp(TimeUnit::Microsecond, _) => (1, 1),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => (1, 1000),
        _ => (1000, 1),
    };
    let is_instant = |data_type: &DataType| matches!(data_type, DataType::Timestamp(_, Some(_)));
    let shift: Option<fn(Micros, Tz) -> Option<Micros>> = match (is_instant(array.data_type()), is_instant(to)) {
        (false, true) if zone != Tz::UTC => Some(instant_of),
        (true, false) if zone != Tz::UTC => Some(wall_of),
        _ => None,
    };
    let ticks = by_arrow(array, &DataType::Int64)?;
    let ticks = ticks.as_primitive::<Int64Type>();
    let micros = |tick: i64| {
        let micros = tick.saturating_mul(times).div_euclid(per);
        shift.filter(|_| !is_infinite(micros)).map_or(Some(micros), |shift| shift(micros, zone))
    };
    let cast: ArrayRef = match to {
        DataType::Date32 => Arc::new(ticks.unary_opt::<_, Date32Type>(|tick| day_of(micros(tick)?))),
        _ if times == per && shift.is_none() => {
            Arc::new(ticks.reinterpret_cast::<TimestampMicrosecondType>().with_data_type(to.clone()))
        }
        _ => Arc::new(ticks.unary_opt::<_, TimestampMicrosecondType>(micros).with_data_type(to.clone())),
    };
    if cast.null_count() == array.null_count() {
        return Ok(cast);
    }
    Err((0..array.len()).find(|row| cast.is_null(*row) && array.is_valid(*row)).unwrap_or(0))
}

fn members(array: &StructArray, fields: &Fields, text_format: &TextFormat) -> Result<StructArray, usize> {
    let mut columns: Vec<_> = fields.iter().map(|field| new_null_array(field.data_type(), array.len())).collect();
    let absent = is_null(array).or(Err(0usize))?;
    for (field, values) in array.fields().iter().zip(array.columns()).filter(|(field, _)| !field.data_type().is_null())
    {
        // What lies under a NULL struct is no value, and need not fit.
        let is_hidden = array.null_count() > 0 && !matches!(field.data_type(), DataType::Union(..));
        let values = &if is_hidden { nullif(values, &absent).or(Err(0usize))? } else { values.clone() };
        if let Some(index) = find_field(fields, field.name()) {
            columns[index] = cast(values, fields[index].data_type(), text_format)?;
        } else if values.logical_null_count() < values.len() {
            return Err((0..values.len()).find(|row| values.is_valid(*row)).unwrap_or(0));
        }
    }
    StructArray::try_new(fields.clone(), columns, array.nulls().cloned()).or(Err(0))
}

/// Casts the items that `offsets` cover, which in a sliced list are not all of `values`.
fn items(
    offsets: &OffsetBuffer<i32>,
    values: &ArrayRef,
    to: &DataType,
    text_format: &TextFormat,
) -> Result<(OffsetBuffer<i32>, ArrayRef), usize> {
    let start = offsets[0] as usize;
    let end = offsets[offsets.len() - 1] as usize;
    let owner = |item: usize| offsets.partition_point(|offset| *offset as usize <= start + item) - 1;
    let values = cast(&values.slice(start, end - start), to, text_format).map_err(owner)?;
    Ok((OffsetBuffer::from_lengths(offsets.lengths()), values))
}

/// Nested values become JSON, and 16 fixed bytes a UUID.
fn text(array: &ArrayRef) -> Cast {
    let each = |write: &mut dyn FnMut(usize) -> Option<String>| -> Cast {
        let cells = (0..array.len()).map(|row| array.is_valid(row).then(|| write(row).ok_or(row)).transpose());
        Ok(Arc::new(cells.collect::<Result<StringArray, usize>>()?))
    };
    match array.data_type() {
        DataType::FixedSizeBinary(16) => {
            each(&mut |row| Some(uuid::Uuid::from_slice(array.as_fixed_size_binary().value(row)).ok()?.to_string()))
        }
        DataType::FixedSizeBinary(_) => by_arrow(&by_arrow(array, &DataType::Binary)?, &DataType::Utf8),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => by_arrow(array, &DataType::Utf8View),
        variant if is_variant(variant) => variant_to_json(array),
        nested if nested.is_nested() => {
            let field = Arc::new(Field::new("", nested.clone(), true));
            let options = EncoderOptions::default();
            let options = options.with_explicit_nulls(true);
            let mut encoder = make_encoder(&field, array, &options).or(Err(0usize))?;
            each(&mut |row| {
                let mut json = Vec::new();
                encoder.encode(row, &mut json);
                String::from_utf8(json).ok()
            })
        }
        _ => {
            let formatter = ArrayFormatter::try_new(array, &FormatOptions::new()).or(Err(0usize))?;
            each(&mut |row| formatter.value(row).try_to_string().ok())
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{TimestampNanosecondArray, UInt64Array};

    use super::super::types::parse_type;
    use super::*;

    /// Reads `values` as one type, casts them to another in Berlin, and prints them.
    fn recast(values: &[&str], from: &str, to: &str) -> Result<Vec<String>, usize> {
        let text: ArrayRef = Arc::new(StringArray::from(values.to_vec()));
        printed(&lossless(&text, &parse_type(from).unwrap(), Tz::UTC).unwrap(), to)
    }

    fn printed(array: &ArrayRef, to: &str) -> Result<Vec<String>, usize> {
        let to = parse_type(to).unwrap();
        let cast = lossless(array, &to, Tz::Europe__Berlin).map_err(|cast_error| cast_error.row)?;
        assert_eq!(cast.data_type(), &to);
        Ok((0..cast.len()).map(|row| array_value_to_string(&cast, row).unwrap()).collect())
    }

    #[test]
    fn numbers_are_never_rounded() {
        assert_eq!(recast(&["1", "", "-3"], "double", "int").unwrap(), ["1", "", "-3"]);
        assert_eq!(recast(&["7"], "bigint", "decimal(21,2)").unwrap(), ["7.00"]);
        assert_eq!(recast(&["1", "1.5"], "double", "bigint"), Err(1));
        assert_eq!(recast(&["1.25", "1.255"], "decimal(9,3)", "decimal(9,2)"), Err(1));
        assert_eq!(recast(&["9007199254740993"], "bigint", "double"), Err(0));
        assert_eq!(recast(&["7", "007"], "string", "int"), Err(1));
        let unsigned: ArrayRef = Arc::new(UInt64Array::from(vec![u64::MAX]));
        assert_eq!(printed(&unsigned, "decimal(20,0)").unwrap(), [u64::MAX.to_string()]);
    }

    #[test]
    fn wall_clock_times_are_in_the_zone() {
        assert_eq!(recast(&["2026-01-31"], "date", "timestamp").unwrap(), ["2026-01-30T23:00:00Z"]);
        assert_eq!(recast(&["2026-01-30 23:00:00", "2026-01-31 00:00:00"], "timestamp", "date"), Err(1));
        let nanos: ArrayRef = Arc::new(TimestampNanosecondArray::from(vec![-1]));
        assert_eq!(printed(&nanos, "timestamp_ntz").unwrap(), ["1969-12-31T23:59:59.999999"]);
    }

    #[test]
    fn members_without_one_type_become_text() {
        use arrow::array::{Int32Array, NullArray, UnionArray};
        let kinds = [Field::new("int", DataType::Int32, true), Field::new("text", DataType::Utf8, true)];
        let values: Vec<ArrayRef> =
            vec![Arc::new(Int32Array::from(vec![5; 3])), Arc::new(StringArray::from(vec!["x"; 3]))];
        let either =
            UnionArray::try_new((0..).zip(kinds.map(Arc::new)).collect(), vec![0, 1, 0].into(), None, values).unwrap();
        let members: Vec<ArrayRef> = vec![Arc::new(NullArray::new(3)), Arc::new(either)];
        let fields = ["none", "either"]
            .iter()
            .zip(&members)
            .map(|(name, member)| Field::new(*name, member.data_type().clone(), true));
        let array: ArrayRef =
            Arc::new(StructArray::new(fields.collect(), members, Some(vec![true, true, false].into())));
        let stored = super::super::types::type_name(&storable(array.data_type()).unwrap());
        assert_eq!(stored, "struct<none: string, either: string>");
        assert_eq!(printed(&array, &stored).unwrap(), ["{none: , either: 5}", "{none: , either: x}", ""]);
    }

    #[test]
    fn nested_values_match_by_name() {
        let rows = [r#"[{"a":1}]"#, "", r#"[{"a":2},{"a":300,"b":"x"}]"#];
        let from = "array<struct<a: int, b: string>>";
        let wider = recast(&rows, from, "array<struct<B: string, c: date, a: bigint>>").unwrap();
        assert_eq!(wider[2], "[{B: , c: , a: 2}, {B: x, c: , a: 300}]");
        assert_eq!(recast(&rows, from, "array<struct<a: int>>"), Err(2));
        assert_eq!(recast(&rows, from, "array<struct<a: tinyint, b: string>>"), Err(2));
        assert_eq!(recast(&[r#"{"k":1}"#], "map<string, int>", "string").unwrap(), [r#"{"k":1}"#]);
    }
}
