//! Instants, as microseconds since 1970 in UTC.

use std::io::Write;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime};

/// An instant, in microseconds since 1970-01-01 UTC.
pub type Micros = i64;

pub const SECOND: Micros = 1_000_000;
pub const DAY: Micros = 86_400 * SECOND;

/// The later of the two instants at which the clocks of a zone show the same, if `time` is one of two.
pub fn second_pass(time: Micros, zone: chrono_tz::Tz) -> Option<Micros> {
    let wall = DateTime::from_timestamp_micros(time)?.with_timezone(&zone).naive_local();
    Some(wall.and_local_timezone(zone).latest()?.timestamp_micros())
}

/// Appends the text that ids are made from: UTC, with no offset and no trailing zeros.
pub fn write(out: &mut Vec<u8>, time: Micros) {
    write_date(out, time.div_euclid(DAY));
    write_time_of_day(out, time);
}

/// Appends what follows the date in [`write`]'s text.
#[inline]
pub fn write_time_of_day(out: &mut Vec<u8>, time: Micros) {
    let of_day = time.rem_euclid(DAY) as u64;
    let seconds = (of_day / SECOND as u64) as u32;
    let fraction = (of_day % SECOND as u64) as u32;
    let [h1, h2] = pair(seconds / 3600);
    let [m1, m2] = pair(seconds / 60 % 60);
    let [s1, s2] = pair(seconds % 60);
    out.extend_from_slice(&[b' ', h1, h2, b':', m1, m2, b':', s1, s2]);
    if fraction != 0 {
        out.push(b'.');
        out.extend_from_slice(
            [pair(fraction / 10_000), pair(fraction / 100 % 100), pair(fraction % 100)].as_flattened(),
        );
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Appends a count of days since 1970 as `2026-01-31`.
pub fn write_date(out: &mut Vec<u8>, days: i64) {
    match i32::try_from(days).ok().and_then(NaiveDate::from_epoch_days) {
        Some(date) if (0..10_000).contains(&date.year()) => {
            let year = date.year().unsigned_abs();
            let [y1, y2] = pair(year / 100);
            let [y3, y4] = pair(year % 100);
            let [m1, m2] = pair(date.month());
            let [d1, d2] = pair(date.day());
            out.extend_from_slice(&[y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2]);
        }
        Some(date) => _ = write!(out, "{date}"),
        None => _ = write!(out, "day {days}"),
    }
}

#[inline]
fn pair(value: u32) -> [u8; 2] {
    [b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]
}

/// `2026-01-31 09:30:00.12`.
pub fn text(time: Micros) -> String {
    let mut out = Vec::new();
    write(&mut out, time);
    String::from_utf8_lossy(&out).into_owned()
}

/// `2026-01-31T09:30:00.12Z`.
pub fn iso(time: Micros) -> String {
    format!("{}Z", text(time).replacen(' ', "T", 1))
}

/// `2026-01-31`, or `2026-01-31T09:30:00Z`: as one word of a command.
pub fn argument(time: Micros) -> String {
    iso(time).trim_end_matches("T00:00:00Z").to_owned()
}

/// Reads an ISO date, or date and time, in basic or extended form. Without an offset it is UTC.
pub fn parse(text: &str) -> Option<Micros> {
    let text = text.trim();
    let basic = || {
        let bare = text.trim_end_matches('Z');
        let date =
            || NaiveDate::parse_from_str(bare, "%Y%m%d").ok().filter(|_| bare.len() == 8).map(NaiveDateTime::from);
        let layouts = ["%Y%m%dT%H%M%S", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M"];
        let time = layouts.iter().find_map(|layout| NaiveDateTime::parse_from_str(bare, layout).ok());
        time.or_else(date).map(|time| time.and_utc())
    };
    let instant: DateTime<_> =
        arrow::compute::kernels::cast_utils::string_to_datetime(&chrono::Utc, text).ok().or_else(basic)?;
    Some(instant.timestamp_micros())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{garble, pick, seeds};

    #[test]
    fn text_has_no_trailing_zeros() {
        for spelling in
            ["2024-01-01 09:30:00.12", "2024-01-10 00:00:00", "1969-12-31 23:59:59.000001", "9999-12-31 00:00:10"]
        {
            assert_eq!(text(parse(spelling).unwrap()), spelling);
        }
    }

    #[test]
    fn iso_spellings_agree() {
        let expected = parse("2026-01-31 02:00:00").unwrap();
        for spelling in ["20260131T020000", "2026-01-31T02:00:00Z", "2026-01-31T04:00:00+02:00", "2026-01-31T02:00"] {
            assert_eq!(parse(spelling), Some(expected), "{spelling}");
        }
        assert_eq!(parse("20260131"), parse("2026-01-31"));
        assert_eq!(parse("31/01/2026"), None);
    }

    #[test]
    fn fuzz_written_times_read_back_and_garbled_ones_do_not_panic() {
        let range = parse("0001-01-01").unwrap()..parse("9999-12-31").unwrap();
        for seed in seeds(5000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let unit = pick(rng, &[1, 1000, SECOND, DAY]);
            let time = rng.i64(range.clone()) / unit * unit;
            for written in [text(time), iso(time), format!("{}+00:00", text(time))] {
                assert_eq!(parse(&written), Some(time), "seed {seed}: {written}");
                for near in [garble(rng, &written), garble(rng, &written.replace(['-', ':'], ""))] {
                    if let Some(read) = parse(&near).filter(|read| range.contains(read)) {
                        assert_eq!(parse(&iso(read)), Some(read), "seed {seed}: {near:?}");
                    }
                }
            }
            assert!(!text(rng.i64(..)).is_empty());
        }
    }
}
