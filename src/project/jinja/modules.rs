//! The parts of Python's `datetime`, `pytz` and `re` that templates use through `modules`.

use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, TimeDelta, Timelike};
use chrono_tz::{Tz, UTC};
use minijinja::value::{Kwargs, Object, ObjectRepr, from_args};
use minijinja::{Error, ErrorKind, State, Value, context};
use regex::{Regex, RegexBuilder};

use super::functions::{Outcome, function};
use super::scope::Frame;
use crate::model::time::DAY;
use crate::model::{Answer, Micros, Question};

const IGNORECASE: u32 = 2;

pub fn modules(frame: &Frame) -> Value {
    let class = |is_date| Value::from_object(Class { frame: frame.clone(), is_date });
    let pattern = |find: fn(&Regex, &str) -> Value, whole: &'static str| {
        function(frame, move |_, arguments| {
            let (pattern, text, flags): (&str, &str, Option<u32>) = from_args(arguments)?;
            Ok(find(&regex(&whole.replace("{}", pattern), flags)?, text))
        })
    };
    context! {
        datetime => context! { datetime => class(false), date => class(true), timezone => context! { utc => "UTC" } },
        pytz => context! {
            utc => "UTC",
            UTC => "UTC",
            timezone => function(frame, |_, arguments| Ok(zone(from_args::<(&str,)>(arguments)?.0)?.name().into())),
        },
        re => context! {
            IGNORECASE,
            I => IGNORECASE,
            search => pattern(first_match, "{}"),
            match => pattern(first_match, "^(?:{})"),
            fullmatch => pattern(first_match, "^(?:{})$"),
            split => pattern(|regex, text| regex.split(text).map(str::to_owned).collect(), "{}"),
            findall => pattern(all_matches, "{}"),
            sub => function(frame, substitute),
        },
    }
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn zone(name: &str) -> Result<Tz, Error> {
    name.parse().map_err(|_| invalid(format!("`{name}` is not a time zone")))
}

fn regex(pattern: &str, flags: Option<u32>) -> Result<Regex, Error> {
    if flags.is_some_and(|flags| flags & !IGNORECASE != 0) {
        return Err(invalid("of the flags of `re`, only IGNORECASE is supported"));
    }
    RegexBuilder::new(pattern).case_insensitive(flags == Some(IGNORECASE)).build().map_err(invalid)
}

fn groups(found: &regex::Captures) -> Vec<Value> {
    found.iter().map(|group| group.map(|group| group.as_str().to_owned()).into()).collect()
}

fn first_match(regex: &Regex, text: &str) -> Value {
    regex.captures(text).map(|found| Value::from_object(Match(groups(&found)))).into()
}

fn all_matches(regex: &Regex, text: &str) -> Value {
    let item = |found| match groups(&found).as_slice() {
        [only] | [_, only] => only.clone(),
        several => Value::from(&several[1..]),
    };
    regex.captures_iter(text).map(item).collect()
}

fn substitute(_: &Frame, arguments: &[Value]) -> Outcome {
    let (pattern, replacement, text, count): (&str, &str, &str, Option<usize>) = from_args(arguments)?;
    let replacement = regex(r"\\([0-9])", None)?.replace_all(&replacement.replace('$', "$$"), "$${$1}").into_owned();
    Ok(regex(pattern, None)?.replacen(text, count.unwrap_or(0), replacement).into_owned().into())
}

#[derive(Debug)]
struct Match(Vec<Value>);

impl Object for Match {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_usize()?).cloned()
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Outcome {
        match (method, from_args::<(Option<usize>,)>(arguments)?.0) {
            ("group", group) => {
                self.0.get(group.unwrap_or(0)).cloned().ok_or_else(|| invalid("there is no such group"))
            }
            ("groups", _) => Ok(Value::from(&self.0[1..])),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

/// `datetime.datetime` or `datetime.date`.
#[derive(Debug)]
struct Class {
    frame: Frame,
    is_date: bool,
}

impl Object for Class {
    fn call(self: &Arc<Self>, _: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        let fields: Vec<u32> = arguments.iter().cloned().map(u32::try_from).collect::<Result<_, _>>()?;
        let field = |position| fields.get(position).copied().unwrap_or(0);
        let date = NaiveDate::from_ymd_opt(field(0) as i32, field(1), field(2));
        let wall = date.and_then(|date| date.and_hms_micro_opt(field(3), field(4), field(5), field(6)));
        Ok(Moment { wall: wall.ok_or_else(|| invalid("there is no such date"))?, zone: None, is_date: self.is_date }
            .into())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Outcome {
        let (first, second): (Option<&str>, Option<&str>) = from_args(arguments)?;
        let text = first.unwrap_or_default();
        let wall = match (method, second) {
            ("now", _) if first.is_some() => return Ok(now(&self.frame)?.shown_in(zone(text)?)?.into()),
            ("now" | "utcnow" | "today", _) => Some(now(&self.frame)?.wall),
            ("strptime", Some(layout)) => NaiveDateTime::parse_from_str(text, layout)
                .or_else(|_| NaiveDate::parse_from_str(text, layout).map(NaiveDateTime::from))
                .ok(),
            ("fromisoformat", _) => {
                text.replacen(' ', "T", 1).parse().or_else(|_| text.parse::<NaiveDate>().map(Into::into)).ok()
            }
            _ => return Err(ErrorKind::UnknownMethod.into()),
        };
        Ok(Moment {
            wall: wall.ok_or_else(|| invalid(format!("`{text}` is not such a time")))?,
            zone: None,
            is_date: self.is_date,
        }
        .into())
    }
}

/// The time of the extract that the template is rendered for. A setting is rendered once for all of them.
pub fn now(frame: &Frame) -> Result<Moment, Error> {
    static STARTED: LazyLock<Micros> = LazyLock::new(|| chrono::Utc::now().timestamp_micros());
    if frame.scope.is_setting() {
        return Ok(Moment::at(*STARTED, true));
    }
    let time = if let Some(Answer::Now(time)) = frame.scope.ask(Question::Now)? { time } else { 0 };
    Ok(Moment::at(time, true))
}

/// A `datetime` or a `date`.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    wall: NaiveDateTime,
    zone: Option<Tz>,
    is_date: bool,
}

impl From<Moment> for Value {
    fn from(moment: Moment) -> Self {
        Self::from_object(moment)
    }
}

impl Moment {
    fn at(time: Micros, has_zone: bool) -> Self {
        let wall = DateTime::from_timestamp_micros(time).unwrap_or_default().naive_utc();
        Self { wall, zone: has_zone.then_some(UTC), is_date: false }
    }

    pub fn time(time: Micros, has_zone: bool) -> Value {
        Self::at(time, has_zone).into()
    }

    pub fn date(days: i64) -> Value {
        Self { is_date: true, ..Self::at(days * DAY, false) }.into()
    }

    fn instant(&self) -> Result<DateTime<Tz>, Error> {
        self.wall
            .and_local_timezone(self.zone.unwrap_or(UTC))
            .earliest()
            .ok_or_else(|| invalid("there is no such time"))
    }

    fn shown_in(&self, zone: Tz) -> Result<Self, Error> {
        Ok(Self { wall: self.instant()?.with_timezone(&zone).naive_local(), zone: Some(zone), is_date: false })
    }

    fn format(&self, layout: &str) -> Result<String, Error> {
        let mut text = String::new();
        write!(text, "{}", self.instant()?.format(&layout.replace("%f", "%6f")))
            .map_err(|_| invalid("the layout is not valid"))?;
        Ok(text)
    }

    fn iso(&self, separator: &str) -> Result<String, Error> {
        let fraction = if self.wall.nanosecond() == 0 { "" } else { ".%f" };
        let offset = if self.zone.is_some() { "%:z" } else { "" };
        let time = if self.is_date { String::new() } else { format!("{separator}%H:%M:%S{fraction}{offset}") };
        self.format(&format!("%Y-%m-%d{time}"))
    }
}

/// What `moment + modules.datetime.timedelta(...)` is rewritten to, since minijinja's operators take no objects.
pub fn shifted(moment: &Value, sign: i64, days: Option<f64>, named: Kwargs) -> Outcome {
    let moment =
        moment.downcast_object_ref::<Moment>().ok_or_else(|| invalid("a timedelta is added to a date or a time"))?;
    let mut seconds = days.unwrap_or(0.0) * 86_400.0;
    for (unit, length) in
        [("weeks", 604_800.0), ("days", 86_400.0), ("hours", 3600.0), ("minutes", 60.0), ("seconds", 1.0)]
    {
        seconds += named.get::<Option<f64>>(unit)?.unwrap_or(0.0) * length;
    }
    named.assert_all_used()?;
    let seconds = if moment.is_date { (seconds / 86_400.0).floor() * 86_400.0 } else { seconds };
    let wall = moment.wall.checked_add_signed(TimeDelta::microseconds((sign as f64 * seconds * 1e6) as i64));
    Ok(Moment { wall: wall.ok_or_else(|| invalid("the date is out of range"))?, ..*moment }.into())
}

impl Object for Moment {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let wall = self.wall;
        Some(Value::from(match key.as_str()? {
            "year" => wall.year() as u32,
            "month" => wall.month(),
            "day" => wall.day(),
            "hour" => wall.hour(),
            "minute" => wall.minute(),
            "second" => wall.second(),
            _ => return None,
        }))
    }

    fn custom_cmp(self: &Arc<Self>, other: &minijinja::value::DynObject) -> Option<std::cmp::Ordering> {
        Some(self.instant().ok()?.cmp(&other.downcast_ref::<Self>()?.instant().ok()?))
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Outcome {
        Ok(match (method, from_args::<(Option<&str>,)>(arguments)?.0) {
            ("strftime", Some(layout)) => self.format(layout)?.into(),
            ("isoformat", separator) => self.iso(separator.unwrap_or("T"))?.into(),
            ("astimezone", Some(name)) => self.shown_in(zone(name)?)?.into(),
            ("date", None) => Self { wall: self.wall.date().into(), zone: None, is_date: true }.into(),
            ("weekday", None) => self.wall.weekday().num_days_from_monday().into(),
            ("isoweekday", None) => self.wall.weekday().number_from_monday().into(),
            ("timestamp", None) => (self.instant()?.timestamp_micros() as f64 / 1e6).into(),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        })
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iso(" ").map_err(|_| fmt::Error)?)
    }
}
