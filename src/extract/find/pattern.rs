//! Locations with wildcards and `{as_of}`: where to start listing, and which names match at what time.

use chrono::format::{Fixed, Item, Numeric, Parsed, StrftimeItems};
use chrono::{NaiveDate, NaiveTime};
use regex::Regex;

use crate::model::{Error, Micros, Result};

/// An ISO date, or date and time. Names cannot always hold a `:`, so its usual stand-ins count too. Digits that may
/// be a part number are taken only where nothing else in the pattern can match them: a time that has no `T` or space
/// before it and is not spelled out as `02-00-00`, and a fraction that no zone follows.
const ISO: &str = concat!(
    "[0-9]{4}-?[0-9]{2}-?[0-9]{2}",
    "(?:(?:[T ]|%20)[0-9]{2}(?:(?:[:-]|%3A)?[0-9]{2}){0,2}|[_-][0-9]{2}(?:(?:[:-]|%3A)[0-9]{2}){2}",
    "|(?:[_-]?[0-9]{2}(?:(?:[:-]|%3A)?[0-9]{2}){1,2})??)",
    r"(?:(?:\.[0-9]{1,9})?(?:Z|\+[0-9]{2}(?::|%3A)?[0-9]{2}|-[0-9]{2}(?::|%3A)[0-9]{2})",
    r"|(?:\.[0-9]{1,9})??(?:-[0-9]{4})??)",
);

/// The part of a location below its last fixed folder.
pub struct Pattern {
    /// Matches a file, or a folder that it is in.
    whole: Regex,
    /// Matches the first segment alone.
    first: Regex,
    /// The layout of each `{as_of}`; `None` is ISO.
    layouts: Vec<Option<String>>,
    segments: Vec<String>,
}

/// A name that matched.
pub struct Match<'a> {
    /// The whole name, or the folder above it that the pattern names.
    pub matched: &'a str,
    /// What each `{as_of}` stood for.
    pub dates: Vec<&'a str>,
}

/// Splits a path at the slashes that are outside braces.
fn segments(path: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    path.split(move |c| {
        inside = c == '{' || (inside && c != '}');
        c == '/' && !inside
    })
}

fn is_fixed(segment: &str) -> bool {
    !segment.contains(['*', '?', '[', '{'])
}

/// Splits a location into its fixed folder and the pattern below, if it has one.
pub fn split(url: &str, is_there: impl Fn(&str) -> bool) -> (&str, Option<&str>) {
    let mut start = 0;
    for segment in segments(url) {
        // A folder may really be called `exports [old]`.
        if !is_fixed(segment) && (segment.contains("{as_of") || !is_there(&url[..start + segment.len()])) {
            return (if start == 0 { "." } else { &url[..start] }, Some(&url[start..]));
        }
        start += segment.len() + 1;
    }
    (url, None)
}

/// A glob for the first folder of any name that `segment` matches.
fn first_folder(segment: &str) -> String {
    // These reach into folders with no slash to show where. Two are layouts: `01/31/26`.
    let hides_slash = ["**", "%D", "%x"].iter().any(|token| segment.contains(token));
    match segment.split_once('/') {
        None if !hides_slash => segment.to_owned(),
        Some((start, _)) if !hides_slash && !segment.contains(',') => format!("{start}}}"),
        _ => "*".to_owned(),
    }
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self> {
        let segments: Vec<_> = segments(pattern).filter(|segment| !segment.is_empty()).map(str::to_owned).collect();
        let invalid = || {
            Error::config(format!("`{pattern}` is not a pattern of names"))
                .hint("a location may hold `*`, `**`, `?`, `[a-z]`, `{a,b}`, `{as_of}` and `{as_of:%Y/%m/%d}`")
        };
        let compile = |glob: &str, layouts: &mut Vec<_>| {
            Regex::new(&format!("(?s)^({})(?:/|$)", translate(glob, layouts).ok_or_else(invalid)?))
                .map_err(|_| invalid())
        };
        let mut layouts = Vec::new();
        let whole = compile(&segments.join("/"), &mut layouts)?;
        let first = first_folder(segments.first().map_or("", String::as_str));
        Ok(Self { whole, first: compile(&first, &mut Vec::new())?, layouts, segments })
    }

    pub fn may_start_with(&self, folder: &str) -> bool {
        self.first.is_match(folder)
    }

    pub fn matches<'a>(&self, name: &'a str) -> Option<Match<'a>> {
        let captures = self.whole.captures(name)?;
        let mut groups = captures.iter().skip(1).flatten().map(|group| group.as_str());
        Some(Match { matched: groups.next()?, dates: groups.collect() })
    }

    /// How many leading segments of a matching name are the same for a whole extract, and so are not Hive columns.
    pub fn shared_depth(&self) -> usize {
        let shared = self.segments.iter().take_while(|s| is_fixed(s) || s.contains("{as_of"));
        shared.map(|segment| 1 + segment.matches('/').count()).sum()
    }

    /// Whether the location itself spells out this start of a name, as in `_exports/{as_of}` or `dt={as_of}`.
    pub fn spells(&self, start: &str) -> bool {
        self.segments.iter().any(|segment| {
            segment == start
                || (segment.contains("{as_of")
                    && segment.split('/').any(|part| {
                        let fixed = part.split(['{', '%', '*']).next().unwrap_or_default();
                        !fixed.is_empty() && start.starts_with(fixed)
                    }))
        })
    }

    /// The pattern with the dates of one match filled in.
    pub fn filled(&self, dates: &[&str]) -> String {
        fill(&self.segments.join("/"), dates)
    }

    /// The moment that a match names, in UTC. `None` if it is no real date, or if its dates disagree.
    pub fn as_of(&self, dates: &[&str]) -> Option<Micros> {
        let mut parsed = Parsed::new();
        for (text, layout) in dates.iter().zip(&self.layouts) {
            match layout {
                Some(layout) => chrono::format::parse(&mut parsed, text, StrftimeItems::new(layout)).ok()?,
                None => parse_iso(&mut parsed, text)?,
            }
        }
        if let Some(seconds) = parsed.timestamp() {
            return seconds.checked_mul(crate::model::time::SECOND);
        }
        let first_of_month = || NaiveDate::from_ymd_opt(parsed.year()?, parsed.month().unwrap_or(1), 1);
        let is_coarse = parsed.day().is_none() && parsed.ordinal().is_none();
        let date = parsed.to_naive_date().ok().or_else(|| first_of_month().filter(|_| is_coarse))?;
        let hour = parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0);
        let [minute, second, nanos] = [parsed.minute(), parsed.second(), parsed.nanosecond()].map(|n| n.unwrap_or(0));
        let wall = date.and_time(NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)?).and_utc();
        Some(wall.timestamp_micros() - i64::from(parsed.offset().unwrap_or(0)) * crate::model::time::SECOND)
    }
}

/// Puts `dates` in the place of each `{as_of}`; the last one serves for any more.
pub fn fill(template: &str, dates: &[&str]) -> String {
    let mut pieces = template.split("{as_of");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for (index, piece) in pieces.enumerate() {
        filled.extend(dates.get(index).or(dates.last()).copied());
        filled.extend(piece.split_once('}').map(|(_, rest)| rest));
    }
    filled
}

fn parse_iso(parsed: &mut Parsed, text: &str) -> Option<()> {
    let text = text.replace("%3A", ":").replace("%20", " ");
    let mut rest = text.as_str();
    for field in ["%Y", "%m", "%d", "%H", "%M", "%S"] {
        let digits = rest.trim_start_matches(['-', 'T', ' ', '_', ':']);
        let is_offset =
            field == "%S" && rest.starts_with('-') && digits.len() > 2 && digits.replace(':', "").len() == 4;
        if !digits.starts_with(|c: char| c.is_ascii_digit()) || is_offset {
            break;
        }
        rest = chrono::format::parse_and_remainder(parsed, digits, StrftimeItems::new(field)).ok()?;
    }
    rest = chrono::format::parse_and_remainder(parsed, rest, StrftimeItems::new("%.f")).ok()?;
    if rest.is_empty() { Some(()) } else { chrono::format::parse(parsed, rest, StrftimeItems::new("%#z")).ok() }
}

/// A glob as a regular expression, with one group for each `{as_of}`.
fn translate(mut glob: &str, layouts: &mut Vec<Option<String>>) -> Option<String> {
    let mut regex = String::new();
    while let Some(first) = glob.chars().next() {
        let length = match first {
            '{' => glob.find('}')? + 1,
            '[' => glob.find(']')? + 1,
            '*' => ["**/", "**", "*"].into_iter().find(|stars| glob.starts_with(stars))?.len(),
            other => other.len_utf8(),
        };
        let (token, rest) = glob.split_at(length);
        let inner = token.get(1..length - 1).unwrap_or_default();
        regex += &match token {
            "**/" => "(?:[^/]+/)*?".to_owned(),
            "**" => ".+".to_owned(),
            // A date does not start in the middle of a number, nor end there.
            "*" if rest.starts_with("{as_of") => "(?:[^/]*?[^/0-9])??".to_owned(),
            "*" if regex.ends_with("(?:))") => "(?:[^/0-9][^/]*)?".to_owned(),
            "*" => "[^/]*".to_owned(),
            "?" => "[^/]".to_owned(),
            _ if first == '{' && (inner == "as_of" || inner.starts_with("as_of:")) => {
                let layout = inner.strip_prefix("as_of:");
                layouts.push(layout.map(str::to_owned));
                format!("({}(?:))", layout.map_or(Some(ISO.to_owned()), translate_layout)?)
            }
            _ if first == '{' && inner.contains(',') => {
                let choices: Option<Vec<_>> = inner.split(',').map(|choice| translate(choice, layouts)).collect();
                format!("(?:{})", choices?.join("|"))
            }
            _ if first == '{' => return None,
            _ if first == '[' => {
                let (not, members) = inner.strip_prefix(['!', '^']).map_or(("", inner), |members| ("^", members));
                let members = (!members.is_empty()).then(|| regex::escape(members).replace(r"\-", "-"))?;
                format!("[[{not}{members}]&&[^/]]")
            }
            _ => regex::escape(token),
        };
        glob = rest;
    }
    Some(regex)
}

fn translate_layout(layout: &str) -> Option<String> {
    let item = |item| {
        Some(match item {
            Item::Literal(text) | Item::Space(text) => regex::escape(text),
            Item::Numeric(Numeric::Year | Numeric::IsoYear, _) => "[0-9]{4}".to_owned(),
            Item::Numeric(Numeric::Timestamp | Numeric::Nanosecond, _) => "[0-9]+".to_owned(),
            Item::Numeric(Numeric::Ordinal, _) => "[0-9]{1,3}".to_owned(),
            Item::Numeric(..) => "[0-9]{1,2}".to_owned(),
            Item::Fixed(Fixed::TimezoneOffset | Fixed::TimezoneOffsetColon) => "[+-][0-9]{2}:?[0-9]{2}".to_owned(),
            Item::Fixed(Fixed::Nanosecond | Fixed::Nanosecond3 | Fixed::Nanosecond6 | Fixed::Nanosecond9) => {
                r"(?:\.[0-9]+)?".to_owned()
            }
            Item::Fixed(Fixed::Internal(_)) => "[0-9]+".to_owned(),
            Item::Fixed(_) => "[A-Za-z]+".to_owned(),
            _ => return None,
        })
    };
    StrftimeItems::new(layout).map(item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{garble, jumble, pick, seeds};
    use crate::model::time;

    fn as_of(pattern: &str, name: &str) -> Option<String> {
        let pattern = Pattern::new(pattern).unwrap();
        pattern.as_of(&pattern.matches(name)?.dates).map(time::text)
    }

    #[test]
    fn names_give_their_time() {
        for (pattern, name, expected) in [
            ("dt={as_of}/", "dt=2026-01-31/a/b.csv", "2026-01-31 00:00:00"),
            ("{as_of}.csv", "20260131T020000.csv", "2026-01-31 02:00:00"),
            ("{as_of}", "2026-01-31T04%3A00%3A00.5+02%3A00/x", "2026-01-31 02:00:00.5"),
            ("{as_of}", "2026-01-31_02-30-15/x", "2026-01-31 02:30:15"),
            ("{as_of}", "2026-01-31T02:00:00Z/x", "2026-01-31 02:00:00"),
            ("*{as_of}*.csv", "shop2_20260131_part1.csv", "2026-01-31 00:00:00"),
            ("{as_of:%Y/%m/%d}/*.{csv,tsv}", "2026/01/31/a.tsv", "2026-01-31 00:00:00"),
            ("y={as_of:%Y}/m={as_of:%m}", "y=2026/m=2/a", "2026-02-01 00:00:00"),
            ("{as_of}/o_{as_of:%Y%m%d%H}.csv", "2026-01-31/o_2026013109.csv", "2026-01-31 09:00:00"),
            // What follows a date is a part number unless it is plainly a time.
            ("o_{as_of}_*.csv", "o_2026-01-31_0001_part.csv", "2026-01-31 00:00:00"),
            ("o_{as_of}*.csv", "o_2026-01-31-01.csv", "2026-01-31 00:00:00"),
            ("o_{as_of}*.csv", "o_2026-01-31T01:30-a.csv", "2026-01-31 01:30:00"),
            ("o_{as_of}*.csv", "o_2026-01-31_12-32-42_part1.csv", "2026-01-31 12:32:42"),
            ("o_{as_of}*.csv", "o_2026-01-31T04:00:00.5+02:00_part1.csv", "2026-01-31 02:00:00.5"),
            ("o_{as_of}*.csv", "o_2026-01-31T04:00:00.001.csv", "2026-01-31 04:00:00"),
        ] {
            assert_eq!(as_of(pattern, name).as_deref(), Some(expected), "{name}");
        }
        assert_eq!(as_of("{as_of}.csv", "2026-02-30.csv"), None);
        assert_eq!(as_of("{as_of}.csv", "2026-01-31.csv.bak"), None);
    }

    #[test]
    fn wildcards_keep_to_their_folders() {
        for (pattern, folder) in [("**.csv", "2026"), ("{eu,us/east,asia}/*.csv", "asia"), ("{as_of:%D}", "01")] {
            assert!(Pattern::new(pattern).unwrap().may_start_with(folder), "{pattern}");
        }
        assert!(!Pattern::new("{as_of:%Y/%m}").unwrap().may_start_with("old"));
        for pattern in ["a[!x]b", "a[^x]b", "a[+-9]b"] {
            let pattern = Pattern::new(pattern).unwrap();
            assert!(pattern.matches("a1b").is_some() && pattern.matches("axb").or(pattern.matches("a/b")).is_none());
        }
    }

    #[test]
    fn fuzz_dated_names_give_back_their_time() {
        let layouts = [
            ("{as_of}", "%Y-%m-%d", time::DAY),
            ("{as_of}", "%Y%m%d", time::DAY),
            ("{as_of}", "%Y%m%dT%H%M%S", time::SECOND),
            ("{as_of}", "%Y-%m-%d_%H-%M-%S", time::SECOND),
            ("{as_of}", "%Y-%m-%dT%H%%3A%M%%3A%S%.6fZ", 1),
            ("{as_of:%Y/%m/%d/%H}", "%Y/%m/%d/%H", 3600 * time::SECOND),
            ("{as_of:%d%b%Y}", "%d%b%Y", time::DAY),
            ("{as_of:%Y}/day={as_of:%j}", "%Y/day=%j", time::DAY),
            ("{as_of:%s}", "%s", time::SECOND),
        ];
        let starts = [("", ""), ("dt=", "dt="), ("*_", "shop2_"), ("*", "é-"), ("**/", "a/b/")];
        let ends = [(".csv", ".csv"), ("/", "/part-0"), ("/*.{csv,tsv}", "/1.tsv"), ("*.csv", "_part1.csv")];
        for seed in seeds(150) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (glob, layout, unit) = pick(rng, &layouts);
            let start = pick(rng, &starts);
            let end = pick(rng, &ends);
            let pattern = Pattern::new(&[start.0, glob, end.0].concat()).unwrap();
            for _ in 0..20 {
                let moment = rng.i64(0..40_000 * time::DAY) / unit * unit;
                let date = chrono::DateTime::from_timestamp_micros(moment).unwrap().format(layout);
                let name = format!("{}{date}{}", start.1, end.1);
                let read = |name: &str| pattern.as_of(&pattern.matches(name)?.dates);
                assert_eq!(read(&name), Some(moment), "seed {seed}: {name}");
                read(&garble(rng, &name));
            }
        }
    }

    /// A folder that is wrongly passed over would make its rows look deleted.
    #[test]
    fn fuzz_no_folder_with_a_match_is_passed_over() {
        let pieces = "a b / / * ** ? [ab] [!a] [^a] [.-b] {a,b} {a,b/a,c} {as_of} {as_of:%Y/%m} {as_of:%D} { } [ ]";
        let mut matched = 0;
        for seed in seeds(600) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let glob = jumble(rng, pieces, 4);
            let glob = if rng.u8(..4) == 0 { garble(rng, &glob) } else { glob };
            let (fixed, below) = split(&glob, |_| false);
            assert!(fixed == "." || format!("{fixed}{}", below.unwrap_or_default()) == glob, "seed {seed}: {glob:?}");
            let Ok(pattern) = Pattern::new(&glob) else { continue };
            for _ in 0..60 {
                let name = jumble(rng, "a b c a/ b/ c/ 2026-01-31 2026/01 01/31/26", 4) + pick(rng, &["a", "/a"]);
                let Some(found) = pattern.matches(&name).filter(|_| !name.contains("//")) else { continue };
                _ = (pattern.as_of(&found.dates), pattern.filled(&found.dates), pattern.spells(found.matched));
                let folder = name.split_once('/').map(|(folder, _)| folder);
                assert!(folder.is_none_or(|it| pattern.may_start_with(it)), "seed {seed}: {glob:?} and {name}");
                matched += 1;
            }
        }
        assert!(matched > 500, "{matched}");
    }
}
