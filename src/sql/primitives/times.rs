//! Calendar arithmetic on timestamps. The session's time zone is UTC.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray};
use arrow::datatypes::{
    DataType, Date32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit, TimestampMicrosecondType,
};
use chrono::{DateTime, Datelike, Days, MappedLocalTime, Months, NaiveDate, NaiveDateTime, Offset, TimeZone, Timelike};
use chrono_tz::Tz;

use super::cast::exactly;
use super::{Arguments, Last, Outcome, failed};
use crate::model::time::{self, DAY, SECOND};
use crate::model::{Dialect, Error, Micros, Result};
use crate::sql::dialect::{differs, unsure};
use crate::values::times::wall_of;

/// From the year 1 to the end of 9999.
const RANGE: std::ops::Range<Micros> = -719_162 * DAY..2_932_897 * DAY;

pub fn in_range(time: Option<Micros>) -> Result<Micros> {
    time.filter(|time| RANGE.contains(time)).ok_or_else(|| failed("a time is outside the years 1 to 9999"))
}

pub fn civil(time: Micros) -> Result<NaiveDateTime> {
    Ok(DateTime::from_timestamp_micros(in_range(Some(time))?).unwrap_or_default().naive_utc())
}

fn midnight(date: Option<NaiveDate>) -> Result<Micros> {
    in_range(date.map(|date| NaiveDateTime::from(date).and_utc().timestamp_micros()))
}

/// Microseconds as dates or timestamps.
pub fn typed(micros: Int64Array, data_type: &DataType) -> Outcome {
    Ok(match data_type {
        DataType::Timestamp(_, zone) => {
            Arc::new(micros.reinterpret_cast::<TimestampMicrosecondType>().with_timezone_opt(zone.clone()))
        }
        _ => Arc::new(micros.unary::<_, Date32Type>(|time| time.div_euclid(DAY) as i32)),
    })
}

/// Between dates and timestamps. One that is shown in a zone keeps the time on that zone's clocks if it loses the zone.
pub fn convert(array: &ArrayRef, to: &DataType) -> Outcome {
    let zone = if let DataType::Timestamp(_, zone) = array.data_type() { zone.clone() } else { None };
    let micros =
        exactly(&exactly(array, &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?, &DataType::Int64)?;
    let micros = micros.as_primitive::<Int64Type>();
    let zone = zone.and_then(|zone| zone.parse::<Tz>().ok()).filter(|_| !matches!(to, DataType::Timestamp(_, Some(_))));
    typed(zone.map_or_else(|| micros.clone(), |zone| micros.unary_opt(|time| wall_of(time, zone))), to)
}

pub fn in_zone(array: &ArrayRef, zone: Option<&str>) -> Outcome {
    convert(array, &DataType::Timestamp(TimeUnit::Microsecond, zone.map(Arc::from)))
}

#[derive(Clone, Copy)]
enum Unit {
    Months(i64),
    Micros(i64),
}

fn unit(arguments: &Arguments, position: usize) -> Result<Unit> {
    Ok(match arguments.constant(position)?.as_str() {
        "year" => Unit::Months(12),
        "quarter" => Unit::Months(3),
        "month" => Unit::Months(1),
        "week" | "sunday_week" => Unit::Micros(7 * DAY),
        "day" => Unit::Micros(DAY),
        "hour" => Unit::Micros(3600 * SECOND),
        "minute" => Unit::Micros(60 * SECOND),
        "second" => Unit::Micros(SECOND),
        "millisecond" => Unit::Micros(1000),
        "microsecond" => Unit::Micros(1),
        other => return Err(differs(arguments.dialect, format!("`{other}` as a unit of time"))),
    })
}

fn shifted(time: Micros, count: i64, unit: Unit) -> Result<Micros> {
    match unit {
        Unit::Micros(length) => in_range(count.checked_mul(length).and_then(|shift| shift.checked_add(time))),
        Unit::Months(length) => {
            let date = civil(time)?.date();
            let months = Months::new(count.saturating_mul(length).unsigned_abs().try_into().unwrap_or(u32::MAX));
            let date = if count < 0 { date.checked_sub_months(months) } else { date.checked_add_months(months) };
            Ok(midnight(date)? + time.rem_euclid(DAY))
        }
    }
}

/// `_shift(timestamp, count, unit)`. A day that the month lacks becomes its last.
pub fn shift(arguments: &Arguments) -> Outcome {
    let times = arguments.integers(0)?;
    let counts = arguments.integers(1)?;
    let unit = unit(arguments, 2)?;
    typed(arguments.each(|row| shifted(times.value(row), counts.value(row), unit).map(Some))?, arguments.data_type(0))
}

/// Cuts time into periods of a unit, and numbers them.
struct Periods {
    unit: Unit,
    origin: Micros,
}

impl Periods {
    fn new(arguments: &Arguments, position: usize) -> Result<Self> {
        // 1970 began on a Thursday.
        let days = match arguments.constant(position)?.as_str() {
            "week" => 4,
            "sunday_week" => 3,
            _ => 0,
        };
        Ok(Self { unit: unit(arguments, position)?, origin: days * DAY })
    }

    fn number(&self, time: Micros) -> Result<i64> {
        let civil = civil(time)?;
        Ok(match self.unit {
            Unit::Months(length) => {
                (i64::from(civil.year() - 1970) * 12 + i64::from(civil.month0())).div_euclid(length)
            }
            Unit::Micros(length) => (time - self.origin).div_euclid(length),
        })
    }
}

/// `_truncate(timestamp, unit)`.
pub fn truncate(arguments: &Arguments) -> Outcome {
    let times = arguments.integers(0)?;
    let periods = Periods::new(arguments, 1)?;
    let start = |row| shifted(periods.origin, periods.number(times.value(row))?, periods.unit).map(Some);
    typed(arguments.each(start)?, arguments.data_type(0))
}

/// `_boundaries(from, to, unit)` counts the starts of a unit that are crossed.
pub fn boundaries(arguments: &Arguments) -> Outcome {
    let from = arguments.integers(0)?;
    let to = arguments.integers(1)?;
    let periods = Periods::new(arguments, 2)?;
    arguments.each_integer(|row| Ok(periods.number(to.value(row))? - periods.number(from.value(row))?))
}

/// `_whole_units(from, to, unit)` counts the units that have passed in full.
pub fn whole_units(arguments: &Arguments) -> Outcome {
    let from = arguments.integers(0)?;
    let to = arguments.integers(1)?;
    let unit = unit(arguments, 2)?;
    // A month of 32 days orders the moments within any month.
    let position = |time| {
        let civil = civil(time)?;
        let days = (i64::from(civil.year()) * 12 + i64::from(civil.month0())) * 32 + i64::from(civil.day());
        Ok::<_, Error>(days * DAY + time.rem_euclid(DAY))
    };
    arguments.each_integer(|row| match unit {
        Unit::Micros(length) => Ok((to.value(row) - from.value(row)) / length),
        Unit::Months(length) => Ok((position(to.value(row))? - position(from.value(row))?) / (32 * DAY) / length),
    })
}

/// `_part(timestamp or interval, part)`.
pub fn part(arguments: &Arguments) -> Outcome {
    let part = arguments.constant(1)?;
    let unknown = || differs(arguments.dialect, format!("the part `{part}` of such a value"));
    if let Some(intervals) = arguments.arrays[0].as_primitive_opt::<IntervalMonthDayNanoType>() {
        let of: fn(IntervalMonthDayNano) -> i64 = match part.as_str() {
            "day" => |interval| interval.days.into(),
            "hour" => |interval| interval.nanoseconds / 3_600_000_000_000,
            "minute" => |interval| interval.nanoseconds / 60_000_000_000 % 60,
            _ => return Err(unknown()),
        };
        return arguments.each_integer(|row| Ok(of(intervals.value(row))));
    }
    let of: fn(NaiveDateTime) -> u32 = match part.as_str() {
        "year" => |time| time.year() as u32,
        "isoyear" => |time| time.iso_week().year() as u32,
        "quarter" => |time| time.quarter(),
        "month" => |time| time.month(),
        "week" => |time| time.iso_week().week(),
        "sunday_week" => |time| (time.ordinal0() + 7 - time.weekday().num_days_from_sunday()) / 7,
        "day" => |time| time.day(),
        "dow" => |time| time.weekday().num_days_from_sunday(),
        "isodow" => |time| time.weekday().number_from_monday(),
        "doy" => |time| time.ordinal(),
        "hour" => |time| time.hour(),
        "minute" => |time| time.minute(),
        "second" => |time| time.second(),
        _ => return Err(unknown()),
    };
    let times = arguments.integers(0)?;
    arguments.each_integer(|row| Ok(of(civil(times.value(row))?).into()))
}

/// `_between(from, to)`, as an interval of days and a time.
pub fn between(arguments: &Arguments) -> Outcome {
    let from = arguments.integers(0)?;
    let to = arguments.integers(1)?;
    Ok(Arc::new(arguments.each::<_, IntervalMonthDayNanoArray>(|row| {
        let length = to.value(row) - from.value(row);
        Ok(Some(IntervalMonthDayNano::new(0, (length / DAY) as i32, length % DAY * 1000)))
    })?))
}

/// `_scale_interval(interval, integer)`.
pub fn scale_interval(arguments: &Arguments) -> Outcome {
    let intervals = arguments.arrays[0].as_primitive::<IntervalMonthDayNanoType>();
    let factors = arguments.integers(1)?;
    Ok(Arc::new(arguments.each::<_, IntervalMonthDayNanoArray>(|row| {
        let IntervalMonthDayNano { months, days, nanoseconds } = intervals.value(row);
        let factor = factors.value(row);
        let scaled = |count: i32| i32::try_from(factor.checked_mul(count.into())?).ok();
        let parts = scaled(months).zip(scaled(days)).zip(nanoseconds.checked_mul(factor));
        let ((months, days), nanoseconds) = parts.ok_or_else(|| failed("an interval is too long"))?;
        Ok(Some(IntervalMonthDayNano::new(months, days, nanoseconds)))
    })?))
}

/// The microseconds of a timestamp since 1970, or of an interval that has no months.
pub fn micros(arguments: &Arguments) -> Outcome {
    let Some(intervals) = arguments.arrays[0].as_primitive_opt::<IntervalMonthDayNanoType>() else {
        return Ok(Arc::new(arguments.integers(0)?));
    };
    arguments.each_integer(|row| match intervals.value(row) {
        IntervalMonthDayNano { months: 0, days, nanoseconds } => {
            Ok(i64::from(days).saturating_mul(DAY).saturating_add(nanoseconds / 1000))
        }
        _ => Err(unsure(arguments.dialect, "the length of an interval of months")),
    })
}

/// `_from_micros(count, microseconds in each)` is a timestamp without a zone.
pub fn from_micros(arguments: &Arguments) -> Outcome {
    let counts = arguments.integers(0)?;
    let lengths = arguments.integers(1)?;
    let times = arguments.each(|row| in_range(counts.value(row).checked_mul(lengths.value(row))).map(Some))?;
    typed(times, &DataType::Timestamp(TimeUnit::Microsecond, None))
}

/// Warehouses read abbreviations and offsets in their own ways, and names such as `Europe/Paris` alike.
fn zone(name: &str, dialect: Dialect) -> Result<Tz> {
    let is_clear = name.contains('/') || ["utc", "gmt", "z"].contains(&name.to_lowercase().as_str());
    let found = chrono_tz::TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name));
    found.copied().filter(|_| is_clear).ok_or_else(|| {
        unsure(dialect, format!("the time zone `{name}`")).hint("write a name such as `Europe/Paris` or `UTC`")
    })
}

/// `_shown_in(instant, zone)` is the same instant, whose date and clock time are that zone's.
pub fn shown_in(arguments: &Arguments) -> Outcome {
    in_zone(&arguments.arrays[0], Some(zone(&arguments.constant(1)?, arguments.dialect)?.name()))
}

fn by_zone(arguments: &Arguments, convert: impl Fn(Micros, Tz) -> Result<Micros>) -> Result<Int64Array> {
    let times = arguments.integers(0)?;
    let zones = arguments.text(1)?;
    let mut last = Last(None);
    arguments.each(|row| {
        let zone = last.get(zones.value(row), |name| zone(name, arguments.dialect))?;
        convert(times.value(row), *zone).map(Some)
    })
}

/// `_wall_in(instant, zone)` is the time on that zone's clocks.
pub fn wall_in(arguments: &Arguments) -> Outcome {
    let walls = by_zone(arguments, |time, zone| in_range(wall_of(time, zone)))?;
    typed(walls, &DataType::Timestamp(TimeUnit::Microsecond, None))
}

/// `_instant_of(timestamp, zone)` is when that zone's clocks showed the time.
pub fn instant_of(arguments: &Arguments) -> Outcome {
    let dialect = arguments.dialect;
    let is_known = dialect.is_spark() || matches!(dialect, Dialect::Postgres | Dialect::Duckdb);
    let instants = by_zone(arguments, |wall, zone| {
        let civil = civil(wall)?;
        let offset = match zone.offset_from_local_datetime(&civil) {
            MappedLocalTime::Single(offset) => offset,
            _ if !is_known => {
                let text = time::text(wall);
                return Err(unsure(dialect, format!("{text} in {zone}, when its clocks change,")).quoting(&text));
            }
            MappedLocalTime::Ambiguous(first, _) if dialect.is_spark() => first,
            MappedLocalTime::Ambiguous(_, second) => second,
            MappedLocalTime::None => zone.offset_from_utc_datetime(&(civil - Days::new(1))),
        };
        Ok(wall - i64::from(offset.fix().local_minus_utc()) * SECOND)
    })?;
    typed(instants, &crate::values::types::instant())
}
