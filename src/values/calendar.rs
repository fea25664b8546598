//! Dates and times at the far ends: the years that every reader can load, and the calendar of Spark's older files.

use std::convert::Infallible;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Date32Type, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType};
use chrono::{DateTime, NaiveDate, TimeZone};
use chrono_tz::{OffsetComponents, Tz};
use serde::{Deserialize, Serialize};

use super::leaves::map_leaves;
use super::times::instant_of;
use crate::model::Micros;
use crate::model::time::{DAY, SECOND};

/// The start of year 1.
pub const FIRST_INSTANT: Micros = -719_162 * DAY;
/// The end of year 9999.
pub const LAST_INSTANT: Micros = 2_932_897 * DAY - 1;
/// Drivers write infinity as a number near the end of its range, which is further from 1970 than this.
const INFINITE: Micros = 200_000 * 365 * DAY;
/// 15 October 1582.
const FIRST_GREGORIAN_DAY: i32 = -141_427;
/// Before 1900, Java's older calendar knows only a zone's present standard offset.
const YEAR_1900: Micros = -25_567 * DAY;

pub fn is_infinite(time: Micros) -> bool {
    !(-INFINITE..=INFINITE).contains(&time)
}

/// Infinity, and a time that only its zone puts outside the years 1 to 9999, become the nearest within them. No other has a place.
#[inline]
pub fn within_years(time: Micros) -> Option<Micros> {
    let nearest = time.clamp(FIRST_INSTANT, LAST_INSTANT);
    (time.abs_diff(nearest) <= DAY as u64 || is_infinite(time)).then_some(nearest)
}

pub fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Date32 | DataType::Timestamp(..))
}

/// Applies [`within_years`] to an array of a storable type. The error is the position of a value that has no place.
pub fn all_within_years(array: &ArrayRef) -> Result<ArrayRef, usize> {
    let bounded = map_leaves(array, &|leaf: &ArrayRef| {
        let bounded: ArrayRef = match leaf.data_type() {
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                let times = leaf.as_primitive::<TimestampMicrosecondType>();
                // Without an early exit, this is a few vector instructions.
                let is_inside = |time: &Micros| (FIRST_INSTANT..=LAST_INSTANT).contains(time);
                if times.values().iter().fold(true, |all, time| all & is_inside(time)) {
                    return Ok(leaf.clone());
                }
                Arc::new(
                    times
                        .unary_opt::<_, TimestampMicrosecondType>(within_years)
                        .with_data_type(leaf.data_type().clone()),
                )
            }
            DataType::Date32 => {
                let days = leaf.as_primitive::<Date32Type>();
                let is_inside = |day: &i32| (FIRST_INSTANT / DAY..=LAST_INSTANT / DAY).contains(&i64::from(*day));
                if days.values().iter().fold(true, |all, day| all & is_inside(day)) {
                    return Ok(leaf.clone());
                }
                let bound = |day: i32| Some((within_years(i64::from(day).saturating_mul(DAY))? / DAY) as i32);
                Arc::new(days.unary_opt::<_, Date32Type>(bound))
            }
            _ => return Ok(leaf.clone()),
        };
        (0..leaf.len()).find(|row| leaf.is_valid(*row) && bounded.is_null(*row)).map_or(Ok(bounded), Err)
    });
    bounded.map_err(|row| if array.data_type().is_nested() { 0 } else { row })
}

/// A file that counts days before 1582 in the Julian calendar, as Spark 2 and Spark's `LEGACY` rebase mode do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LegacyCalendar {
    dates: bool,
    timestamps: bool,
    /// The writer's.
    zone: Tz,
}

impl LegacyCalendar {
    /// `metadata` looks a key up in the file's own.
    pub fn of<'a>(metadata: impl Fn(&str) -> Option<&'a str>, has_int96: bool) -> Option<Self> {
        let mut numbers = metadata("org.apache.spark.version")?.split('.').map(str::parse::<u32>);
        let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        let dates = version < (3, 0) || metadata("org.apache.spark.legacyDateTime").is_some();
        let int96 = version < (3, 1) || metadata("org.apache.spark.legacyINT96").is_some();
        let timestamps = if has_int96 { int96 } else { dates };
        let zone = metadata("org.apache.spark.timeZone").and_then(|name| name.parse().ok()).unwrap_or(Tz::UTC);
        (dates || timestamps).then_some(Self { dates, timestamps, zone })
    }

    /// Gives each date and time the count that shows the same in today's calendar.
    pub fn rebase(&self, array: &ArrayRef) -> ArrayRef {
        let Ok(rebased) = map_leaves(array, &|leaf: &ArrayRef| {
            let kind = leaf.data_type().clone();
            Ok::<ArrayRef, Infallible>(match kind {
                DataType::Date32 if self.dates => {
                    Arc::new(leaf.as_primitive::<Date32Type>().unary::<_, Date32Type>(rebase_day))
                }
                DataType::Timestamp(TimeUnit::Microsecond, Some(_)) if self.timestamps => {
                    let times = leaf.as_primitive::<TimestampMicrosecondType>();
                    Arc::new(
                        times.unary::<_, TimestampMicrosecondType>(|time| self.rebase_time(time)).with_data_type(kind),
                    )
                }
                DataType::Timestamp(TimeUnit::Millisecond, Some(_)) if self.timestamps => {
                    let rebase = |time: i64| self.rebase_time(time.saturating_mul(1000)) / 1000;
                    let times = leaf.as_primitive::<TimestampMillisecondType>();
                    Arc::new(times.unary::<_, TimestampMillisecondType>(rebase).with_data_type(kind))
                }
                _ => leaf.clone(),
            })
        });
        rebased
    }

    fn rebase_time(&self, time: Micros) -> Micros {
        const YEAR_2030: Micros = 21_915 * DAY;
        if time >= YEAR_1900 || is_infinite(time) {
            return time;
        }
        let today = DateTime::from_timestamp_micros(YEAR_2030).unwrap_or_default().naive_utc();
        let wall = time + self.zone.offset_from_utc_datetime(&today).base_utc_offset().num_seconds() * SECOND;
        let day = rebase_day(wall.div_euclid(DAY) as i32);
        instant_of(i64::from(day) * DAY + wall.rem_euclid(DAY), self.zone).unwrap_or(time)
    }
}

fn rebase_day(day: i32) -> i32 {
    /// 1 March of year 0 in the Julian calendar. Counting from a March puts the leap day at the end of its year.
    const MARCH_OF_YEAR_0: i64 = -719_470;
    if day >= FIRST_GREGORIAN_DAY {
        return day;
    }
    let days = i64::from(day) - MARCH_OF_YEAR_0;
    let year = (4 * days + 3).div_euclid(1461);
    let since_march = days - (1461 * year).div_euclid(4);
    let march = NaiveDate::from_ymd_opt(year as i32, 3, 1);
    march.map_or(day, |march| march.to_epoch_days() + since_march as i32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time;

    #[test]
    fn the_ends_are_those_of_the_years() {
        assert_eq!(time::text(FIRST_INSTANT), "0001-01-01 00:00:00");
        assert_eq!(time::text(LAST_INSTANT), "9999-12-31 23:59:59.999999");
        assert_eq!(
            [i64::MAX, LAST_INSTANT + DAY, LAST_INSTANT + 2 * DAY].map(within_years),
            [Some(LAST_INSTANT), Some(LAST_INSTANT), None]
        );
    }

    #[test]
    fn julian_days_keep_their_dates() {
        let date = |day| time::text(i64::from(rebase_day(day)) * DAY)[..10].to_owned();
        assert_eq!([-719_164, -141_428, -141_427].map(date), ["0001-01-01", "1582-10-04", "1582-10-15"]);
    }
}
