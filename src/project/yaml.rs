//! YAML in which every value knows its line, and keeps its text until a key says what type it has.

use std::collections::HashMap;
use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::{Scanner, TScalarStyle};

use super::files::{At, Text};
use crate::model::{Error, Result};

const MAX_DEPTH: usize = 64;
/// Aliases of aliases can grow a small file without bound.
const MAX_VALUES: usize = 1_000_000;
/// A long text counts as one value for each of this many bytes.
const VALUE_BYTES: usize = 32;
const QUOTE_BRACES: &str = "put quotes around a value that holds `{`, `{{` or `: `";

#[derive(Clone, Debug)]
pub struct Yaml {
    /// For an entry of a map, the line of its key.
    pub at: At,
    pub data: Data,
}

#[derive(Clone, Debug)]
pub enum Data {
    /// Written without quotes, so it may stand for null, a number or a boolean.
    Plain(String),
    Quoted(String),
    List(Vec<Yaml>),
    Map(IndexMap<String, Yaml>),
}

impl Default for Yaml {
    fn default() -> Self {
        Self::empty(At::default())
    }
}

impl Yaml {
    pub fn empty(at: At) -> Self {
        Self { at, data: Data::Map(IndexMap::new()) }
    }

    pub fn parse(source: &Text) -> Result<Self> {
        Self::read(source, false).map_err(|error| with_hint_on_spaces(error, source))
    }

    /// Like [`Self::parse`], with what dbt's parser allows: a repeated key's last value counts, and the lines within quotes or
    /// brackets may have any indentation.
    pub fn parse_as_dbt(source: &Text) -> Result<Self> {
        let read = Self::read(source, true).or_else(|error| match indent_continued_lines(&source.text) {
            Some(text) => Self::read(&Text { at: source.at.clone(), text }, true),
            None => Err(error),
        });
        read.map_err(|error| with_hint_on_spaces(error, source))
    }

    fn read(source: &Text, allows_repeats: bool) -> Result<Self> {
        let parser = Parser::new_from_str(&source.text);
        let mut reader = Reader { parser, at: source.at.clone(), anchors: HashMap::new(), values: 0, allows_repeats };
        let mut document = None;
        loop {
            match reader.next()? {
                Event::StreamEnd => return Ok(document.unwrap_or_else(|| Self::empty(source.at.clone()))),
                Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {}
                event => match reader.value(event, 0)? {
                    value if value.is_null() => {}
                    value if document.is_none() => document = Some(value),
                    value => return Err(value.at.error("a second YAML document starts here").hint("remove the `---`")),
                },
            }
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.data, Data::Plain(text) if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn scalar(&self) -> Option<&str> {
        match &self.data {
            Data::Plain(text) | Data::Quoted(text) => Some(text),
            Data::List(_) | Data::Map(_) => None,
        }
    }

    /// dbt reads YAML 1.1, where `yes` and `off` are booleans too.
    pub fn boolean(&self) -> Option<bool> {
        match self.scalar()?.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    /// A list's items. Any other value is a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.data {
            Data::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.data, Data::Map(_))
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Self)> {
        let map = if let Data::Map(map) = &self.data { Some(map) } else { None };
        map.into_iter().flatten().map(|(key, value)| (key.as_str(), value))
    }

    /// The value of a key, even if it is null.
    pub fn entry(&self, key: &str) -> Option<&Self> {
        if let Data::Map(map) = &self.data { map.get(key) } else { None }
    }

    /// The value of a key, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.scalar()
    }

    pub fn string(&self, key: &str) -> Option<String> {
        self.text(key).map(str::to_owned)
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key)?.boolean()
    }

    pub fn count(&self, key: &str) -> Option<u64> {
        self.text(key)?.trim().parse().ok()
    }

    /// One of an enum's names.
    pub fn choice<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_value(self.text(key)?.into()).ok()
    }

    pub fn list(&self, key: &str) -> &[Self] {
        self.get(key).map_or(&[], Self::items)
    }

    pub fn strings(&self, key: &str) -> Vec<String> {
        self.list(key).iter().filter_map(Self::scalar).map(str::to_owned).collect()
    }

    /// A map of names to text.
    pub fn pairs(&self, key: &str) -> std::collections::BTreeMap<String, String> {
        let entries = self.get(key).into_iter().flat_map(Self::entries).filter(|(_, value)| !value.is_null());
        entries.filter_map(|(name, value)| Some((name.to_owned(), value.scalar()?.to_owned()))).collect()
    }

    /// The line of a key, or this map's own if it lacks the key.
    pub fn at_key(&self, key: &str) -> &At {
        &self.entry(key).unwrap_or(self).at
    }

    pub fn set(&mut self, key: &str, value: Self) {
        match &mut self.data {
            Data::Map(map) => _ = map.insert(key.to_owned(), value),
            data => *data = Data::Map(IndexMap::from([(key.to_owned(), value)])),
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Self> {
        let Data::Map(map) = &mut self.data else { return None };
        map.shift_remove(key).filter(|value| !value.is_null())
    }

    /// Lays a more specific map over this one, as dbt does: tags add up, a few maps merge, and the rest is replaced.
    pub fn overlay(&mut self, over: &Self) {
        for (key, value) in over.entries() {
            let mut merged = value.clone();
            match (key, self.get(key)) {
                ("tags" | "columns" | "data_tests" | "tests", Some(under)) => {
                    merged.data = Data::List([under.items(), over.list(key)].concat());
                }
                ("meta" | "table_properties" | "external" | "config", Some(under)) => {
                    merged.data = under.data.clone();
                    merged.overlay(value);
                }
                _ => {}
            }
            self.set(key, merged);
        }
    }
}

/// It comes with text pasted from a web page, and cannot be seen.
fn with_hint_on_spaces(error: Error, source: &Text) -> Error {
    match source.text.find('\u{a0}') {
        Some(offset) => error.hint(format!("{} holds a no-break space; use a plain one", source.at_offset(offset))),
        None => error,
    }
}

/// The text with more indentation wherever the parser finds too little within quotes or brackets, where it means nothing.
fn indent_continued_lines(text: &str) -> Option<String> {
    /// The text is scanned once for each.
    const MOST_PLACES: usize = 1000;
    let mut lines: Vec<_> = text.split('\n').map(str::to_owned).collect();
    for places in 0..MOST_PLACES {
        let text = lines.join("\n");
        let mut scanner = Scanner::new(text.chars());
        scanner.by_ref().for_each(drop);
        let Some(error) = scanner.get_error().filter(|error| error.info().starts_with("invalid indentation")) else {
            return (places > 0).then_some(text);
        };
        let line = error.marker().line();
        let continued = match error.info().ends_with("quoted scalar") {
            true => line..line + lines_within_quotes(&lines[line - 1..], error.marker().col())?,
            false => line - 1..line,
        };
        let depth = lines[..line].iter().rev().take(64).map(|line| line.len() - line.trim_start().len()).max()?;
        lines.get_mut(continued)?.iter_mut().for_each(|line| line.insert_str(0, &" ".repeat(depth + 4)));
    }
    None
}

/// How many lines after the first belong to the quoted text that starts in it at `column`.
fn lines_within_quotes(lines: &[String], column: usize) -> Option<usize> {
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)^(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"#).expect("the pattern is valid"));
    let text: String = lines.join("\n").chars().skip(column).collect();
    Some(QUOTED.find(&text)?.as_str().matches('\n').count())
}

/// Builds values from the parser's events.
struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// The line of the latest event.
    at: At,
    /// Each anchored value, with the number of values in it.
    anchors: HashMap<usize, (Yaml, usize)>,
    values: usize,
    allows_repeats: bool,
}

impl Reader<'_> {
    fn next(&mut self) -> Result<Event> {
        let (event, marker) = self.parser.next_token().map_err(|error| {
            let at = self.at.on_line(error.marker().line());
            at.error(format!("invalid YAML: {}", error.info())).hint(format!("indent with spaces, and {QUOTE_BRACES}"))
        })?;
        self.at.line = marker.line();
        Ok(event)
    }

    fn value(&mut self, event: Event, depth: usize) -> Result<Yaml> {
        let at = self.at.clone();
        let values_before = self.values;
        self.values += 1 + match &event {
            Event::Scalar(text, ..) => text.len() / VALUE_BYTES,
            Event::Alias(anchor) => self.anchors.get(anchor).map_or(0, |(_, size)| *size),
            _ => 0,
        };
        if depth > MAX_DEPTH || self.values > MAX_VALUES {
            return Err(at.error(format!(
                "the YAML has more than {MAX_DEPTH} levels, {MAX_VALUES} values or {} MB",
                MAX_VALUES * VALUE_BYTES / 1_000_000
            )));
        }
        let (data, anchor) = match event {
            Event::Scalar(text, TScalarStyle::Plain, anchor, None) => (Data::Plain(text), anchor),
            Event::Scalar(text, _, anchor, _) => (Data::Quoted(text), anchor),
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let (value, _) = self.anchors.get(&anchor).ok_or_else(|| at.error("this alias refers to itself"))?;
                (value.data.clone(), 0)
            }
            event => return Err(Error::internal(format!("{at}: the YAML parser gave {event:?} for a value"))),
        };
        let value = Yaml { at, data };
        if anchor != 0 {
            self.anchors.insert(anchor, (value.clone(), self.values - values_before));
        }
        Ok(value)
    }

    fn list(&mut self, depth: usize) -> Result<Data> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Data::List(items)),
                event => items.push(self.value(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Data> {
        let mut map = IndexMap::<String, Yaml>::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                event => self.value(event, depth)?,
            };
            let name = key.scalar().ok_or_else(|| key.at.error("a key must be a name").hint(QUOTE_BRACES))?;
            let event = self.next()?;
            let value = Yaml { at: key.at.clone(), data: self.value(event, depth)?.data };
            if let Some(first) = map.insert(name.to_owned(), value).filter(|_| !self.allows_repeats) {
                return Err(key.at.error(format!("`{name}` is already set on line {}", first.at.line)));
            }
        }
        let merged = map.shift_remove("<<");
        for (key, value) in merged.iter().flat_map(Yaml::items).flat_map(Yaml::entries) {
            map.entry(key.to_owned()).or_insert_with(|| value.clone());
        }
        Ok(Data::Map(map))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Yaml> {
        Yaml::parse(&Text { at: At { file: "a.yml".into(), line: 1 }, text: text.into() })
    }

    #[test]
    fn merged_keys_yield_to_the_maps_own_and_keep_their_lines() {
        let yaml = parse("base: &base\n  a: 1\n  b: 2\nown:\n  b: 007\n  <<: *base\n").unwrap();
        let own = yaml.get("own").unwrap();
        assert_eq!((own.text("a"), own.text("b")), (Some("1"), Some("007")));
        assert_eq!((own.at_key("a").line, own.at_key("b").line), (2, 5));
    }

    #[test]
    fn a_repeated_key_names_both_lines() {
        assert_eq!(parse("a: 1\nb: 2\na: 3").unwrap_err().message, "a.yml:3: `a` is already set on line 1");
    }

    #[test]
    fn dbts_files_may_repeat_keys_and_indent_loosely() {
        let text =
            "a:\n  - b: 1\n    b: \"x \\\"\n  y\n\nz\"\n    c: [\n  p,\n'q\nr'\n]\n    d: 'it''s\n    so'\ne: 2\n";
        let yaml = Yaml::parse_as_dbt(&Text { at: At::default(), text: text.into() }).unwrap();
        let entry = &yaml.list("a")[0];
        assert_eq!([entry.text("b"), entry.text("d")], [Some("x \" y\nz"), Some("it's so")]);
        assert_eq!(entry.strings("c"), ["p", "q r"]);
        assert_eq!(yaml.at_key("e").line, 14);
    }

    #[test]
    fn aliases_cannot_grow_without_bound() {
        let level = |n: usize| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(10));
        let text = format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>());
        assert!(parse(&text).unwrap_err().message.contains("1000000 values"));
    }
}
