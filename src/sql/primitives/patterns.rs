//! Regular expressions: POSIX's in Snowflake, Postgres and Redshift, Java's in Spark, and RE2's in BigQuery and DuckDB.

use std::sync::Arc;

use arrow::array::BooleanArray;
use regex::{Captures, Regex};
use regex_automata::{Anchored, Input, MatchKind, meta};

use super::{Arguments, Last, Outcome, failed};
use crate::model::{Dialect, Error, Result};
use crate::sql::dialect::unsure;

struct Pattern {
    written: String,
    regex: Regex,
    /// POSIX takes the longest match where the others take the first. This one finds the longest.
    longest: Option<meta::Regex>,
    dialect: Dialect,
}

impl Pattern {
    fn new(written: &str, dialect: Dialect) -> Result<Self> {
        let unknown = || unsure(dialect, format!("the regular expression `{written}`")).quoting(written);
        let translated = translate(written, dialect).ok_or_else(unknown)?;
        let regex = Regex::new(&translated).map_err(|_| unknown())?;
        let is_posix = matches!(dialect, Dialect::Snowflake | Dialect::Postgres | Dialect::Redshift);
        let longest = || {
            let config = meta::Config::new().match_kind(MatchKind::All);
            meta::Regex::builder().configure(config).build(&translated).map_err(|_| unknown())
        };
        let longest = is_posix.then(longest).transpose()?;
        Ok(Self { written: written.to_owned(), regex, longest, dialect })
    }

    fn unsure_of(&self, text: &str) -> Error {
        unsure(self.dialect, format!("the match of `{}` in `{text}`", self.written)).quoting(text)
    }

    /// In Java, `$` also matches before a last line end, and `.` matches no carriage return.
    fn check_line_ends(&self, text: &str) -> Result<()> {
        let at_end = self.written.contains('$') && text.ends_with(['\n', '\r']);
        let within = self.written.contains('.') && text.contains('\r');
        if self.dialect.is_spark() && (at_end || within) { Err(self.unsure_of(text)) } else { Ok(()) }
    }

    fn check(&self, text: &str, found: &Captures) -> Result<()> {
        let found = found.get_match();
        let from_there = Input::new(text).range(found.start()..).anchored(Anchored::Yes);
        match self.longest.as_ref().and_then(|longest| longest.search_half(&from_there)) {
            Some(longest) if longest.offset() != found.end() => Err(self.unsure_of(text)),
            _ => Ok(()),
        }
    }
}

/// The pattern in the syntax of the `regex` crate, or `None` if it holds something whose meaning is not the same there.
fn translate(pattern: &str, dialect: Dialect) -> Option<String> {
    let is_postgres = dialect == Dialect::Postgres;
    let mut out = String::from(if is_postgres { "(?s)" } else { "" });
    let mut in_class = false;
    let mut rest = pattern;
    let next = |rest: &mut &str| rest.chars().next().inspect(|letter| *rest = &rest[letter.len_utf8()..]);
    while let Some(letter) = next(&mut rest) {
        match letter {
            // POSIX gives a backslash no meaning between brackets.
            '\\' if in_class && dialect == Dialect::Redshift => return None,
            '\\' => match next(&mut rest)? {
                'd' => out.push_str("[0-9]"),
                'D' => out.push_str("[^0-9]"),
                class @ ('w' | 'W' | 's' | 'S') if is_postgres => out.extend(['\\', class]),
                'w' => out.push_str("[[:word:]]"),
                'W' => out.push_str("[[:^word:]]"),
                's' => out.push_str("[[:space:]]"),
                'S' => out.push_str("[[:^space:]]"),
                'b' if !is_postgres && !in_class => out.push_str(if dialect.is_spark() { r"\b" } else { r"(?-u:\b)" }),
                control @ ('n' | 'r' | 't' | 'f' | 'x') => out.extend(['\\', control]),
                class @ ('p' | 'P') if matches!(dialect, Dialect::Duckdb | Dialect::Bigquery) => {
                    out.extend(['\\', class])
                }
                other if other.is_alphanumeric() => return None,
                other => out.push_str(&regex::escape(&other.to_string())),
            },
            '[' if !in_class => {
                in_class = true;
                let opening =
                    ["^]", "^", "]"].into_iter().find(|opening| rest.starts_with(opening)).unwrap_or_default();
                rest = &rest[opening.len()..];
                out.extend(["[", opening]);
            }
            '[' | '&' if in_class && dialect.is_spark() && (letter == '[' || rest.starts_with('&')) => return None,
            '[' if rest.starts_with(':') => {
                let (name, after) = rest[1..].split_once(":]")?;
                rest = after;
                out.push_str(&match name {
                    "alpha" if is_postgres => r"\p{Alphabetic}".to_owned(),
                    "alnum" if is_postgres => r"\p{Alphabetic}0-9".to_owned(),
                    "upper" | "lower" if is_postgres => format!(r"\p{{{name}}}"),
                    _ => format!("[:{name}:]"),
                });
            }
            '-' if in_class && rest.starts_with('-') => return None,
            '[' | '&' | '~' if in_class => out.extend(['\\', letter]),
            _ => {
                in_class &= letter != ']';
                out.push(letter);
            }
        }
    }
    Some(out)
}

/// `_matches(text, pattern)`, anywhere in the text.
pub fn matches(arguments: &Arguments) -> Outcome {
    let texts = arguments.text(0)?;
    let patterns = arguments.text(1)?;
    let mut last = Last(None);
    Ok(Arc::new(arguments.each::<_, BooleanArray>(|row| {
        let pattern = last.get(patterns.value(row), |written| Pattern::new(written, arguments.dialect))?;
        pattern.check_line_ends(texts.value(row))?;
        Ok(Some(pattern.regex.is_match(texts.value(row))))
    })?))
}

/// `_extract(text, pattern, group, occurrence)`. Group -1 is the first if there is one, and else the whole match.
pub fn extract(arguments: &Arguments) -> Outcome {
    let texts = arguments.text(0)?;
    let patterns = arguments.text(1)?;
    let groups = arguments.integers(2)?;
    let occurrences = arguments.integers(3)?;
    let dialect = arguments.dialect;
    let nothing = (dialect.is_spark() || matches!(dialect, Dialect::Duckdb | Dialect::Redshift)).then_some("");
    let mut last = Last(None);
    arguments.each_text(|row| {
        let text = texts.value(row);
        let pattern = last.get(patterns.value(row), |written| Pattern::new(written, dialect))?;
        pattern.check_line_ends(text)?;
        let count = pattern.regex.captures_len();
        let group = usize::try_from(groups.value(row)).unwrap_or(usize::from(count > 1));
        let occurrence = usize::try_from(occurrences.value(row)).unwrap_or(0);
        if group >= count || occurrence == 0 {
            return Err(failed(format!("`{}` has no such group or occurrence", pattern.written)));
        }
        for (number, found) in (1..).zip(pattern.regex.captures_iter(text)) {
            pattern.check(text, &found)?;
            if number == occurrence {
                return Ok(found.get(group).map(|found| found.as_str()).or(nothing));
            }
            if found.get_match().is_empty() {
                return Err(pattern.unsure_of(text));
            }
        }
        Ok(nothing)
    })
}

/// `_replace(text, pattern, replacement, count)`, where a count of 0 is all.
pub fn replace(arguments: &Arguments) -> Outcome {
    let texts = arguments.text(0)?;
    let patterns = arguments.text(1)?;
    let replacements = arguments.text(2)?;
    let count = arguments.constant(3)?.parse().ok().filter(|count| *count > 0).unwrap_or(usize::MAX);
    let dialect = arguments.dialect;
    let mut last_pattern = Last(None);
    let mut last_replacement = Last(None);
    arguments.each_text(|row| {
        let text = texts.value(row);
        let pattern = last_pattern.get(patterns.value(row), |written| Pattern::new(written, dialect))?;
        let (replacement, highest_group) = last_replacement.get(replacements.value(row), |written| {
            replacement(written, dialect).ok_or_else(|| unsure(dialect, format!("the replacement `{written}`")))
        })?;
        pattern.check_line_ends(text)?;
        if *highest_group >= pattern.regex.captures_len() {
            return Err(failed(format!("`{}` has no group {highest_group}", pattern.written)));
        }
        let mut replaced = String::new();
        let mut end = 0;
        for found in pattern.regex.captures_iter(text).take(count) {
            pattern.check(text, &found)?;
            replaced.push_str(&text[end..found.get_match().start()]);
            found.expand(replacement, &mut replaced);
            end = found.get_match().end();
            // RE2 passes over an empty match that follows another match, and the others do not.
            let is_followed = || pattern.regex.find_at(text, end).is_some_and(|next| next.range() == (end..end));
            let is_re2 = matches!(dialect, Dialect::Duckdb | Dialect::Bigquery);
            if count > 1 && !is_re2 && !found.get_match().is_empty() && is_followed() {
                if dialect != Dialect::Postgres && !dialect.is_spark() && !replacement.is_empty() {
                    return Err(pattern.unsure_of(text));
                }
                pattern.regex.captures_at(text, end).inspect(|empty| empty.expand(replacement, &mut replaced));
            }
        }
        Ok(Some(replaced + &text[end..]))
    })
}

/// A replacement in the syntax of the `regex` crate, and the highest group that it names.
fn replacement(written: &str, dialect: Dialect) -> Option<(String, usize)> {
    let mut out = String::new();
    let mut highest = 0;
    let mut letters = written.chars().peekable();
    let mark = if dialect.is_spark() { '$' } else { '\\' };
    while let Some(mut letter) = letters.next() {
        if letter == mark
            && let Some(group) = letters.next_if(char::is_ascii_digit).and_then(|digit| digit.to_digit(10))
        {
            if group == 0 && dialect == Dialect::Postgres {
                return None;
            }
            highest = highest.max(group as usize);
            out.push_str(&format!("${{{group}}}"));
            continue;
        }
        match letter {
            '\\' => letter = letters.next().filter(|next| dialect.is_spark() || *next == '\\')?,
            '$' if dialect.is_spark() || dialect == Dialect::Redshift => return None,
            _ => {}
        }
        out.extend(std::iter::repeat_n(letter, if letter == '$' { 2 } else { 1 }));
    }
    Some((out, highest))
}
