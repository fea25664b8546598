//! Times as text: each warehouse's layouts, and what it reads without one.

use std::fmt::Write;
use std::sync::LazyLock;

use arrow::datatypes::{DataType, TimeUnit};
use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{NaiveDate, NaiveDateTime};
use regex::Regex;

use super::cast::Unread;
use super::times::{civil, typed};
use super::{Arguments, Last, Outcome, failed};
use crate::model::time::SECOND;
use crate::model::{Dialect, Micros, Result};
use crate::sql::dialect::unsure;

/// Each field of a layout with chrono's spelling of it, the longer ones first.
type Fields = &'static [(&'static str, &'static str)];

#[rustfmt::skip]
const SNOWFLAKE: Fields = &[
    ("YYYY", "%Y"), ("YY", "%y"), ("MMMM", "%B"), ("MON", "%b"), ("MM", "%m"), ("DD", "%d"), ("DY", "%a"),
    ("HH24", "%H"), ("HH12", "%I"), ("HH", "%H"), ("MI", "%M"), ("SS", "%S"), ("AM", "%p"), ("PM", "%p"),
    (".FF3", "%.3f"), (".FF6", "%.6f"), (".FF9", "%.9f"), (".FF", "%.f"), ("TZH:TZM", "%:z"), ("TZHTZM", "%z"), ("T", "T"),
];

#[rustfmt::skip]
const POSTGRES: Fields = &[
    ("YYYY", "%Y"), ("IYYY", "%G"), ("YY", "%y"), ("FMMonth", "%B"), ("FMDay", "%A"), ("Mon", "%b"), ("Dy", "%a"),
    ("FMMM", "%-m"), ("FMDD", "%-d"), ("MM", "%m"), ("DDD", "%j"), ("DD", "%d"), ("IW", "%V"), ("Q", "%q"),
    ("HH24", "%H"), ("HH12", "%I"), ("HH", "%I"), ("MI", "%M"), ("SSSS", "%!"), ("SS", "%S"), (".MS", "%.3f"),
    (".US", "%.6f"), ("AM", "%p"), ("PM", "%p"), ("am", "%P"), ("pm", "%P"),
];

#[rustfmt::skip]
const JAVA: Fields = &[
    ("yyyy", "%Y"), ("yy", "%y"), ("MMMM", "%B"), ("MMM", "%b"), ("MM", "%m"), ("M", "%-m"), ("dd", "%d"), ("d", "%-d"),
    ("EEEE", "%A"), ("EEE", "%a"), ("E", "%a"), ("HH", "%H"), ("H", "%-H"), ("hh", "%I"), ("h", "%-I"), ("mm", "%M"),
    ("ss", "%S"), (".SSSSSS", "%.6f"), (".SSS", "%.3f"), ("a", "%p"), ("Q", "%q"),
];

#[rustfmt::skip]
const STRFTIME: Fields = &[
    ("%Y", "%Y"), ("%y", "%y"), ("%G", "%G"), ("%m", "%m"), ("%b", "%b"), ("%B", "%B"), ("%d", "%d"), ("%j", "%j"),
    ("%a", "%a"), ("%A", "%A"), ("%u", "%u"), ("%w", "%w"), ("%V", "%V"), ("%U", "%U"), ("%H", "%H"), ("%I", "%I"),
    ("%M", "%M"), ("%S", "%S"), ("%p", "%p"), ("%%", "%%"),
];
const DUCKDB: Fields = &[("%-m", "%-m"), ("%-d", "%-d"), (".%f", "%.6f"), (".%g", "%.3f")];

#[rustfmt::skip]
const BIGQUERY: Fields = &[
    ("%F", "%Y-%m-%d"), ("%T", "%H:%M:%S"), ("%X", "%H:%M:%S"), ("%e", "%e"), ("%Q", "%q"), ("%E4Y", "%Y"),
    ("%E3S", "%S%.3f"), ("%E6S", "%S%.6f"), ("%E*S", "%S%.f"), ("%Ez", "%:z"), ("%z", "%z"),
];

/// The layout in chrono's spelling, or `None` if it has a field that is not known here.
fn translate(layout: &str, dialect: Dialect) -> Option<String> {
    let (fields, more, quote) = match dialect {
        Dialect::Snowflake => (SNOWFLAKE, &[][..], Some('"')),
        Dialect::Postgres | Dialect::Redshift => (POSTGRES, &[][..], Some('"')),
        Dialect::Spark | Dialect::Databricks => (JAVA, &[][..], Some('\'')),
        Dialect::Duckdb => (DUCKDB, STRFTIME, None),
        _ => (BIGQUERY, STRFTIME, None),
    };
    let mut out = String::new();
    let mut rest = layout;
    while let Some(first) = rest.chars().next() {
        // In Postgres the letter case of a field that gives a word is that of the word.
        let ignores_case = |spelling: &str| match quote {
            Some('"') => dialect == Dialect::Snowflake || !spelling.contains(['a', 'A', 'b', 'B', 'p', 'P']),
            _ => false,
        };
        let field = fields.iter().chain(more).find(|(field, spelling)| {
            rest.get(..field.len())
                .is_some_and(|start| start == *field || ignores_case(spelling) && start.eq_ignore_ascii_case(field))
        });
        if let Some((field, spelling)) = field {
            rest = &rest[field.len()..];
            // A longer run of one letter is another field in Java.
            if dialect.is_spark() && rest.chars().next() == field.chars().last() {
                return None;
            }
            out.push_str(spelling);
        } else if Some(first) == quote {
            let (text, after) = rest[1..].split_once(first).filter(|(text, _)| !text.is_empty())?;
            out.push_str(&text.replace('%', "%%"));
            rest = after;
        } else if first == '%' || quote.is_some() && (first.is_alphabetic() || "[]{}#\\".contains(first)) {
            return None;
        } else {
            out.push(first);
            rest = &rest[first.len_utf8()..];
        }
    }
    Some(out)
}

/// `unclear` lists the fields that warehouses print, or read, in ways of their own.
fn items(layout: &str, dialect: Dialect, unclear: &[&str]) -> Result<Vec<Item<'static>>> {
    let translated = translate(layout, dialect).filter(|text| !unclear.iter().any(|field| text.contains(field)));
    let items = translated.and_then(|text| StrftimeItems::new(&text).parse_to_owned().ok());
    items.ok_or_else(|| unsure(dialect, format!("the layout `{layout}`")))
}

fn print(time: NaiveDateTime, items: &[Item]) -> Option<String> {
    let mut text = String::new();
    write!(text, "{}", time.format_with_items(items.iter())).ok().map(|()| text)
}

/// `_format(timestamp, layout)`.
pub fn format(arguments: &Arguments) -> Outcome {
    let times = arguments.integers(0)?;
    let layouts = arguments.text(1)?;
    let mut last = Last(None);
    arguments.each_text(|row| {
        let items = last.get(layouts.value(row), |layout| items(layout, arguments.dialect, &["%.f", "%z", "%:z"]))?;
        Ok(print(civil(times.value(row))?, items))
    })
}

/// `_parse(text, layout, 'try' or 'cast', 'instant' or 'wall')` is a timestamp without a zone.
pub fn parse(arguments: &Arguments) -> Outcome {
    let dialect = arguments.dialect;
    let texts = arguments.text(0)?;
    let layouts = arguments.text(1)?;
    let is_try = arguments.constant(2)? == "try";
    let is_instant = arguments.constant(3)? == "instant";
    let mut last = Last(None);
    let times = arguments.each(|row| {
        let text = texts.value(row);
        let layout = layouts.value(row);
        let items = last.get(layout, |layout| items(layout, dialect, &["%y", "%G", "%V", "%U", "%q", "%u", "%w"]))?;
        // Java wants every field at its full width.
        let is_as_printed = |wall| print(wall, items).is_some_and(|printed| printed.eq_ignore_ascii_case(text));
        match read_with(text, items) {
            Some((wall, _)) if dialect.is_spark() && !is_as_printed(wall) => {}
            Some((wall, offset)) => {
                return Ok(Some(wall.and_utc().timestamp_micros() - i64::from(is_instant) * offset));
            }
            // The width of a fraction is only a limit to some.
            None if items.iter().any(|item| matches!(item, Item::Fixed(_))) && text.contains('.') => {}
            None if is_try => return Ok(None),
            None => return Err(failed(format!("`{text}` does not have the layout `{layout}`")).quoting(text)),
        }
        Err(unsure(dialect, format!("`{text}` under the layout `{layout}`")).quoting(text))
    })?;
    typed(times, &DataType::Timestamp(TimeUnit::Microsecond, None))
}

/// The time on the clock, and how far that is ahead of UTC.
fn read_with(text: &str, items: &[Item]) -> Option<(NaiveDateTime, Micros)> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text, items.iter()).ok()?;
    // Each of these fails, and changes nothing, where the text had the field.
    if parsed.ordinal().is_none() {
        _ = parsed.set_month(1);
        _ = parsed.set_day(1);
    }
    if parsed.hour_mod_12().is_none() {
        _ = parsed.set_hour(0);
    }
    _ = parsed.set_ampm(false);
    _ = parsed.set_minute(0);
    let wall = parsed.to_naive_datetime_with_offset(0).ok().filter(|_| parsed.second() != Some(60))?;
    Some((wall, i64::from(parsed.offset().unwrap_or(0)) * SECOND))
}

/// What a cast of text to a date or a timestamp gives.
pub fn read_time(text: &str, to: &DataType, dialect: Dialect) -> Result<Micros, Unread> {
    static ISO: LazyLock<Regex> = LazyLock::new(|| {
        let date = r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})";
        let time = r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:\.([0-9]{1,9}))?)?";
        let zone = r"Z| UTC| ?([-+])([0-9]{2})(?::?([0-9]{2}))?";
        Regex::new(&format!("^{date}(?:[ T]{time}({zone})?)?$")).expect("the pattern is valid")
    });
    let Some(found) = ISO.captures(text) else { return read_other(text, to, dialect) };
    let number = |group| found.get(group).and_then(|digits| digits.as_str().parse::<u32>().ok()).unwrap_or(0);
    let date = NaiveDate::from_ymd_opt(number(1) as i32, number(2), number(3)).ok_or(Unread::Invalid)?;
    let wall = date.and_hms_opt(number(4), number(5), number(6)).filter(|_| number(1) > 0).ok_or(Unread::Unsure)?;
    let nanos = found.get(7).and_then(|digits| format!("{:0<9}", digits.as_str()).parse::<i64>().ok()).unwrap_or(0);
    let sign = if found.get(9).is_some_and(|sign| sign.as_str() == "-") { -1 } else { 1 };
    let offset = sign * i64::from(number(10) * 3600 + number(11) * 60) * SECOND;
    let has_time = found.get(4).is_some();
    let is_instant = matches!(to, DataType::Timestamp(_, Some(_)));
    let is_refused = match to {
        DataType::Date32 => has_time,
        _ => found.get(8).is_some() && !is_instant || has_time && found.get(6).is_none() || nanos % 1000 != 0,
    };
    let rounds = matches!(dialect, Dialect::Postgres | Dialect::Redshift | Dialect::Common) && nanos % 1000 != 0;
    // Snowflake keeps an offset, which later decides the date.
    let keeps_offset = offset != 0 && (dialect == Dialect::Common || dialect == Dialect::Snowflake && is_instant);
    match dialect {
        Dialect::Bigquery if is_refused => Err(if *to == DataType::Date32 { Unread::Invalid } else { Unread::Unsure }),
        _ if rounds || keeps_offset => Err(Unread::Unsure),
        _ => Ok(wall.and_utc().timestamp_micros() + nanos / 1000 - if is_instant { offset } else { 0 }),
    }
}

fn read_other(text: &str, to: &DataType, dialect: Dialect) -> Result<Micros, Unread> {
    let layouts: &[&str] = match dialect {
        Dialect::Snowflake => &["%m/%d/%Y", "%m/%d/%Y %H:%M:%S", "%d-%b-%Y"],
        Dialect::Postgres | Dialect::Redshift => &["%Y/%m/%d", "%Y%m%d"],
        Dialect::Duckdb => &["%Y/%m/%d"],
        _ => &[],
    };
    let has_full_year = text.as_bytes().windows(4).any(|digits| digits.iter().all(u8::is_ascii_digit));
    let read = |layout: &&str| read_with(text, &StrftimeItems::new(layout).collect::<Vec<_>>());
    let found = layouts.iter().filter(|layout| layout.len() > 6 || text.len() == 8).find_map(read);
    if let Some((wall, _)) = found.filter(|(wall, _)| has_full_year && chrono::Datelike::year(wall) >= 1000) {
        return Ok(wall.and_utc().timestamp_micros());
    }
    let words = ["now", "today", "tomorrow", "yesterday", "epoch", "inf"];
    let is_word = words.iter().any(|word| text.to_lowercase().trim_start_matches(['-', '+']).starts_with(word));
    let starts_with_year = text.trim_start_matches(['-', '+']).bytes().take_while(u8::is_ascii_digit).count() >= 4;
    let may_be_read = match dialect {
        Dialect::Bigquery => starts_with_year && text.contains('-') && *to != DataType::Date32,
        Dialect::Spark | Dialect::Databricks => starts_with_year || text.contains(':') || is_word,
        _ => is_word || text.contains(|letter: char| letter.is_ascii_digit()),
    };
    Err(if may_be_read { Unread::Unsure } else { Unread::Invalid })
}
