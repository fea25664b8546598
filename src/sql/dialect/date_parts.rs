//! Each warehouse's words for the parts of a date.

use crate::model::Dialect;

/// The name that the primitives know a part by. `week` starts on a Monday.
pub fn canonical(word: &str, dialect: Dialect) -> Option<&'static str> {
    let is_snowflake = dialect == Dialect::Snowflake;
    Some(match word.to_lowercase().as_str() {
        "year" | "years" | "y" | "yr" | "yrs" | "yy" | "yyyy" => "year",
        "isoyear" | "yearofweekiso" => "isoyear",
        "quarter" | "quarters" | "qtr" | "qtrs" => "quarter",
        "q" if is_snowflake => "quarter",
        "month" | "months" | "mon" | "mons" => "month",
        "mm" if is_snowflake || dialect.is_spark() => "month",
        "week" if dialect == Dialect::Bigquery => "sunday_week",
        "week" | "weeks" if dialect == Dialect::Common => return None,
        "week" | "weeks" | "w" | "isoweek" | "week(monday)" => "week",
        "wk" | "weekofyear" | "woy" | "weekiso" if is_snowflake => "week",
        "week(sunday)" | "sunday_week" => "sunday_week",
        "day" | "days" | "d" | "dd" | "dayofmonth" => "day",
        "dayofweek" if dialect == Dialect::Postgres => return None,
        "dow" | "dayofweek" => "dow",
        "isodow" | "dayofweekiso" | "dayofweek_iso" | "dow_iso" => "isodow",
        "doy" | "dayofyear" => "doy",
        "hour" | "hours" | "h" | "hh" | "hr" | "hrs" => "hour",
        "minute" | "minutes" | "m" | "mi" | "min" | "mins" => "minute",
        "second" | "seconds" | "s" | "sec" | "secs" => "second",
        "millisecond" | "milliseconds" | "ms" | "msec" => "millisecond",
        "microsecond" | "microseconds" | "us" | "usec" => "microsecond",
        "epoch" | "epoch_second" | "epoch_seconds" => "epoch",
        "epoch_millisecond" | "epoch_milliseconds" => "epoch_millisecond",
        "date" if dialect == Dialect::Bigquery => "date",
        _ => return None,
    })
}

pub fn is_calendar_unit(part: &str) -> bool {
    ["year", "quarter", "month", "week", "sunday_week", "day"].contains(&part)
}

pub fn is_clock_unit(part: &str) -> bool {
    ["hour", "minute", "second", "millisecond", "microsecond"].contains(&part)
}
