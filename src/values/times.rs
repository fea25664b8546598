//! Dates and times written as text, and wall-clock times in a zone.

use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, Month, NaiveDate, Offset, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::text_format::TextFormat;
use crate::model::Micros;
use crate::model::time::{DAY, SECOND};

/// Which comes first in `03/04/2026`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// A date or a time as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// What the clock on the wall showed.
    pub wall: Micros,
    /// How far that clock was ahead of UTC, if it says.
    pub offset: Option<Micros>,
    pub has_time: bool,
}

impl Moment {
    #[inline]
    pub fn parse(text: &[u8], text_format: &TextFormat) -> Option<Self> {
        if text_format.date_format.is_some() || text_format.timestamp_format.is_some() {
            let mut formats = text_format.timestamp_format.iter().chain(&text_format.date_format);
            if let Some(moment) = formats.find_map(|format| Self::formatted(text, format)) {
                return Some(moment);
            }
        }
        let mut rest = Cursor(text);
        let date = rest.iso_date().or_else(|| rest.spelled_date(text_format.date_order))?;
        rest.time_on(date)
    }

    /// Reads by a `strftime` layout. One that holds only a date may be followed by a time in the usual form.
    fn formatted(text: &[u8], format: &str) -> Option<Self> {
        let mut parsed = Parsed::new();
        let items = StrftimeItems::new(format);
        let rest = chrono::format::parse_and_remainder(&mut parsed, str::from_utf8(text).ok()?, items).ok()?;
        // `%Y` takes any number of digits, and would read `03/04/26` as the year 26.
        if parsed.year().is_some_and(|year| year < 1000 && memchr::memmem::find(text, b"00").is_none()) {
            return None;
        }
        if parsed.hour_mod_12().is_none() && parsed.timestamp().is_none() {
            return Cursor(rest.as_bytes()).time_on(parsed.to_naive_date().ok()?);
        }
        let offset = parsed.offset().or(parsed.timestamp().map(|_| 0));
        let wall = parsed.to_naive_datetime_with_offset(offset.unwrap_or(0)).ok()?.and_utc().timestamp_micros();
        rest.is_empty().then_some(Self { wall, offset: offset.map(|s| i64::from(s) * SECOND), has_time: true })
    }

    #[inline]
    pub fn instant(self, zone: Tz) -> Option<Micros> {
        self.offset.map_or_else(|| instant_of(self.wall, zone), |offset| Some(self.wall - offset))
    }

    /// The time on the clocks of `zone`.
    pub fn wall_in(self, zone: Tz) -> Option<Micros> {
        self.offset.map_or(Some(self.wall), |offset| wall_of(self.wall - offset, zone))
    }
}

/// An hour that the clocks repeat is its first pass. One that they skip is read as if they had not moved yet.
#[inline]
pub fn instant_of(wall: Micros, zone: Tz) -> Option<Micros> {
    if zone == Tz::UTC {
        return Some(wall);
    }
    let offset_at =
        |wall| zone.offset_from_local_datetime(&DateTime::from_timestamp_micros(wall)?.naive_utc()).earliest();
    let offset = offset_at(wall).or_else(|| offset_at(wall.checked_sub(DAY)?))?;
    Some(wall - i64::from(offset.fix().local_minus_utc()) * SECOND)
}

pub fn wall_of(instant: Micros, zone: Tz) -> Option<Micros> {
    let offset = zone.offset_from_utc_datetime(&DateTime::from_timestamp_micros(instant)?.naive_utc());
    Some(instant + i64::from(offset.fix().local_minus_utc()) * SECOND)
}

/// The day of a wall-clock time that is a midnight.
pub fn day_of(wall: Micros) -> Option<i32> {
    (wall % DAY == 0).then_some((wall / DAY) as i32)
}

/// The text that is still to be read.
struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    #[inline]
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| any_of.iter().any(|byte| byte == *first))?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    fn number(&mut self, least: usize, most: usize) -> Option<u32> {
        let mut count = 0;
        let mut value = 0;
        while let Some(digit @ b'0'..=b'9') = self.0.get(count).filter(|_| count < most) {
            count += 1;
            value = value * 10 + u32::from(digit - b'0');
        }
        (count >= least).then(|| self.0 = &self.0[count..])?;
        Some(value)
    }

    fn word(&mut self, word: &str) -> bool {
        let split = self.0.trim_ascii_start().split_at_checked(word.len());
        split.filter(|(start, _)| start.eq_ignore_ascii_case(word.as_bytes())).map(|(_, rest)| self.0 = rest).is_some()
    }

    fn month_name(&mut self) -> Option<u32> {
        let (name, rest) = self.0.split_at(self.0.iter().take_while(|byte| byte.is_ascii_alphabetic()).count());
        let month: Month = str::from_utf8(name).ok()?.parse().ok()?;
        self.0 = rest;
        Some(month.number_from_month())
    }

    #[inline]
    fn iso_date(&mut self) -> Option<NaiveDate> {
        let (&[a, b, c, d, b'-', e, f, b'-', g, h], rest) = self.0.split_first_chunk()? else { return None };
        let digits = [a, b, c, d, e, f, g, h].map(|digit| u32::from(digit.wrapping_sub(b'0')));
        let [a, b, c, d, e, f, g, h] = Some(digits).filter(|digits| digits.iter().all(|digit| *digit < 10))?;
        let date = NaiveDate::from_ymd_opt((a * 1000 + b * 100 + c * 10 + d) as i32, e * 10 + f, g * 10 + h)?;
        self.0 = rest;
        Some(date)
    }

    /// `2026/1/31`, `20260131`, `Jan 31, 2026`, `31-Jan-2026`, `31.01.2026`, and `31/01/2026` given its order.
    fn spelled_date(&mut self, order: Option<DateOrder>) -> Option<NaiveDate> {
        let (year, month, day);
        if let Some(first) = self.number(4, 4) {
            year = first;
            (month, day) = match self.take(b"-/") {
                Some(mark) => (self.number(1, 2)?, self.take(&[mark]).and_then(|_| self.number(1, 2))?),
                None => (self.number(2, 2)?, self.number(2, 2)?),
            };
        } else if let Some(name) = self.month_name() {
            month = name;
            day = self.take(b" ").and_then(|_| self.number(1, 2))?;
            self.take(b",");
            year = self.take(b" ").and_then(|_| self.number(4, 4))?;
        } else {
            let first = self.number(1, 2)?;
            let mark = self.take(b"-/. ")?;
            (day, month) = match (self.month_name(), mark, order) {
                (Some(name), ..) => (first, name),
                (_, b'.', _) | (_, b'-' | b'/', Some(DateOrder::DayFirst)) => (first, self.number(1, 2)?),
                (_, b'-' | b'/', Some(DateOrder::MonthFirst)) => (self.number(1, 2)?, first),
                _ => return None,
            };
            year = self.take(&[mark]).and_then(|_| self.number(4, 4))?;
        }
        NaiveDate::from_ymd_opt(year as i32, month, day)
    }

    /// Reads to the end: nothing, or a time of day with perhaps an offset.
    #[inline]
    fn time_on(mut self, date: NaiveDate) -> Option<Moment> {
        let midnight = i64::from(date.to_epoch_days()) * DAY;
        if self.0.is_empty() {
            return Some(Moment { wall: midnight, offset: None, has_time: false });
        }
        self.take(b",");
        let mark = self.take(b"T t")?;
        let mut hour = self.number(1, 2)?;
        let extended = self.take(b":").is_some();
        let minute = self.number(2, 2).filter(|_| extended || mark == b'T')?;
        let second = if self.take(b":").is_some() {
            self.number(2, 2)?
        } else if extended {
            0
        } else {
            self.number(2, 2)?
        };
        let mut micros = 0;
        if self.take(b".,").is_some() {
            let before = self.0.len();
            micros = self.number(1, 6)? * [0, 100_000, 10_000, 1000, 100, 10, 1][before - self.0.len()];
            self.number(0, 3);
        }
        let mut offset = None;
        if !self.0.is_empty() {
            if let Some(half) = [("am", 0), ("pm", 12)].into_iter().find(|(word, _)| self.word(word)) {
                hour = (1..=12).contains(&hour).then_some(hour % 12 + half.1)?;
            }
            offset = if self.0.is_empty() { None } else { Some(self.offset()?) };
        }
        let wall = midnight + i64::from(hour * 3600 + minute * 60 + second) * SECOND + i64::from(micros);
        (self.0.is_empty() && hour < 24 && minute < 60 && second < 60).then_some(Moment {
            wall,
            offset,
            has_time: true,
        })
    }

    fn offset(&mut self) -> Option<Micros> {
        if (self.word("z") || self.word("utc") || self.word("gmt")) && self.0.is_empty() {
            return Some(0);
        }
        self.take(b" ");
        let sign = if self.take(b"+-")? == b'-' { -1 } else { 1 };
        let mut seconds = self.number(2, 2).filter(|hours| *hours < 24)? * 3600;
        for unit in [60, 1] {
            if !self.0.is_empty() {
                self.take(b":");
                seconds += self.number(2, 2).filter(|count| *count < 60)? * unit;
            }
        }
        Some(sign * i64::from(seconds) * SECOND)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{garble, pick, seeds};
    use crate::model::time;

    fn read(text: &str, text_format: &TextFormat) -> Option<String> {
        Moment::parse(text.as_bytes(), text_format)?.instant(text_format.zone).map(time::text)
    }

    #[test]
    fn usual_spellings_agree() {
        let plain = TextFormat::default();
        for text in ["2026-01-31", "2026/1/31", "20260131", "31.01.2026", "31-JAN-2026", "January 31, 2026"] {
            assert_eq!(read(text, &plain).as_deref(), Some("2026-01-31 00:00:00"), "{text}");
        }
        for text in [
            "2026-01-31 21:25:00",
            "2026-01-31T21:25:00.000000000Z",
            "2026-01-31 23:25:00+02",
            "2026-01-31 13:25:00.000 -0800",
            "2026-02-01T02:55+05:30",
            "2026-01-31 21:25:00 UTC",
            "20260131T212500",
            "Jan 31, 2026 9:25 PM",
        ] {
            assert_eq!(read(text, &plain).as_deref(), Some("2026-01-31 21:25:00"), "{text}");
        }
        for text in ["03/04/2026", "2026-02-30", "2026-01-31 24:00", "2026-01-31 10:00 EST", "2026-01-311", "1.2.26"] {
            assert_eq!(read(text, &plain), None, "{text}");
        }
    }

    #[test]
    fn a_date_format_also_serves_times() {
        let british = TextFormat { date_format: Some("%d/%m/%Y".into()), ..TextFormat::default() };
        assert_eq!(read("03/04/2026 09:30", &british).as_deref(), Some("2026-04-03 09:30:00"));
        assert_eq!(read("03/04/26", &british), None);
    }

    #[test]
    fn clock_changes_have_one_reading() {
        let berlin = TextFormat::in_zone(Tz::Europe__Berlin);
        assert_eq!(read("2026-03-29 02:30:00", &berlin).as_deref(), Some("2026-03-29 01:30:00"));
        assert_eq!(read("2026-10-25 02:30:00", &berlin).as_deref(), Some("2026-10-25 00:30:00"));
    }

    #[test]
    fn fuzz_every_spelling_reads_back_and_garbled_ones_do_not_panic() {
        let dates = ["%Y-%m-%d", "%Y/%-m/%-d", "%Y%m%d", "%d.%m.%Y", "%d-%b-%Y", "%B %-d, %Y", "%m/%d/%Y"];
        let times = [" %H:%M:%S%.f", "T%H%M%S%.6f", " %-I:%M:%S%.f %p", "T%H:%M:%S%.9f"];
        for seed in seeds(5000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let instant = rng.i64(-300_000 * DAY..2_900_000 * DAY);
            let offset = chrono::FixedOffset::east_opt(rng.i32(-48..56) * 900).unwrap();
            let layout = [pick(rng, &dates), pick(rng, &times), pick(rng, &["%z", "%:z", " %z"])].concat();
            let text = offset.timestamp_micros(instant).unwrap().format(&layout).to_string();
            let zone = pick(rng, &chrono_tz::TZ_VARIANTS);
            let mut text_format = TextFormat { date_order: Some(DateOrder::MonthFirst), ..TextFormat::in_zone(zone) };
            assert_eq!(read(&text, &text_format), Some(time::text(instant)), "seed {seed}: {text}");

            // A repeated hour is read as its first pass, which shows the same time.
            let wall = wall_of(instant, zone).unwrap();
            let first = instant_of(wall, zone).unwrap();
            assert!(first <= instant && wall_of(first, zone) == Some(wall), "seed {seed}: {text} in {zone}");

            text_format.timestamp_format =
                [None, Some("%s".into()), Some(garble(rng, &layout))][rng.usize(..3)].clone();
            let number = (rng.i64(..) >> rng.u32(..40)).to_string();
            for near in [garble(rng, &text), garble(rng, &text[..10]), garble(rng, &number)] {
                if let Some(moment) = Moment::parse(near.as_bytes(), &text_format) {
                    assert!(moment.has_time || day_of(moment.wall).is_some(), "seed {seed}: {near:?}");
                    _ = (moment.instant(zone), moment.wall_in(zone));
                }
            }
        }
    }
}
