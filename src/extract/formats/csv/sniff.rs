//! Working out from its first lines what the options leave unsaid about a delimited file.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::tokenizer::{Dialect, Splitter};
use crate::extract::MAX_COLUMNS;
use crate::extract::column_names::Names;
use crate::values::numbers::Number;
use crate::values::text_format::TextFormat;
use crate::values::times::Moment;

/// How many records are looked at.
pub const SAMPLE_RECORDS: usize = 200;
/// How many records may stand above the header.
const MAX_TITLE_RECORDS: usize = 20;

/// A record that is not blank.
pub struct Record {
    pub fields: Vec<String>,
    /// How many lines come before it.
    pub line: u32,
    pub end: usize,
}

impl Record {
    fn filled(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.trim()).filter(|field| !field.is_empty())
    }

    /// Whether it holds a number or a date, as few headers do.
    pub fn looks_like_data(&self) -> bool {
        let plain = TextFormat::default();
        self.filled()
            .map(str::as_bytes)
            .any(|f| Number::parse(f, &plain).is_some() || Moment::parse(f, &plain).is_some())
    }

    pub fn names_a_column(&self, names: &Names) -> bool {
        self.filled().any(|field| names.get(field).is_some())
    }
}

/// The first records, up to any that cannot be split.
pub fn sample(text: &[u8], dialect: &Dialect) -> Vec<Record> {
    let mut text = text.to_vec();
    let mut cells = Vec::new();
    let mut records = Vec::new();
    // A column may be called `NA`.
    let dialect = Dialect { nulls: Vec::new(), ..dialect.clone() };
    let mut splitter = Splitter::new(&dialect, &mut text);
    while !splitter.is_done() && records.len() < SAMPLE_RECORDS {
        let line = splitter.line;
        if splitter.record(&mut cells, MAX_COLUMNS + 1).is_err() {
            break;
        }
        let field = |cell: &crate::extract::text::Cell| {
            String::from_utf8_lossy(cell.of(splitter.text).unwrap_or_default()).into()
        };
        let record = Record { fields: cells.iter().map(field).collect(), line, end: splitter.at };
        if record.filled().next().is_some() {
            records.push(record);
        }
    }
    records
}

/// The number of fields that most records have.
fn usual_width(records: &[Record]) -> usize {
    let counts = records.iter().map(|record| record.fields.len()).counts();
    counts.into_iter().max_by_key(|(width, count)| (*count, *width)).map_or(0, |(width, _)| width)
}

/// Of some dialects, best first, the one that splits the header and most rows alike, with its sample.
///
/// `width` is the number of columns of a file that has no header.
pub fn best_dialect(
    text: &[u8],
    dialects: Vec<Dialect>,
    width: Option<usize>,
    names: &Names,
) -> (Dialect, Vec<Record>) {
    let mut tried = Vec::new();
    let is_given = dialects.len() == 1;
    for (index, dialect) in dialects.into_iter().enumerate() {
        if index == 0 || memchr::memmem::find(text, &dialect.delimiter).is_some() {
            let records = sample(text, &dialect);
            tried.push((dialect, records));
        }
    }
    let score = |records: &[Record]| {
        let header = records.get(header_position(records, names));
        let named = header.iter().flat_map(|header| header.filled()).filter(|name| names.get(name).is_some()).count();
        let wanted = width.or(header.map(|header| header.fields.len())).unwrap_or(0);
        // A DMS change file has one more field than it has names.
        let fits =
            |record: &&Record| record.fields.len() == wanted || width.is_some_and(|w| record.fields.len() == w + 1);
        let alike = if wanted > 1 || width.is_some() { records.iter().filter(fits).count() } else { 0 };
        (if width.is_some() { 0 } else { named }, alike, wanted)
    };
    let best = tried.iter().rev().position_max_by_key(|(_, records)| score(records)).unwrap_or(0);
    let (dialect, records) = tried.swap_remove(tried.len() - 1 - best);

    // Where the header and most rows have a space after every delimiter, it is part of the delimiter.
    let spaced = Dialect { delimiter: [dialect.delimiter.as_slice(), b" "].concat(), ..dialect.clone() };
    let respaced = if is_given { Vec::new() } else { sample(text, &spaced) };
    let (.., columns) = score(&records);
    let (_, alike, spaced_columns) = score(&respaced);
    if columns > 1 && spaced_columns == columns && alike * 2 > respaced.len() {
        (spaced, respaced)
    } else {
        (dialect, records)
    }
}

/// Which record is the header: the first, unless it is plainly a title above one.
pub fn header_position(records: &[Record], names: &Names) -> usize {
    let names_two = |record: &Record| record.filled().filter(|field| names.get(field).is_some()).count() > 1;
    if let Some(position) = records.iter().take(MAX_TITLE_RECORDS).position(names_two).filter(|position| {
        !records[..*position].iter().any(|record| record.names_a_column(names) && record.filled().count() > 1)
    }) {
        return position;
    }
    // Spreadsheets pad titles with empty fields, and sometimes every row.
    let extent =
        |record: &Record| record.fields.iter().rposition(|field| !field.trim().is_empty()).map_or(0, |at| at + 1);
    let width = usual_width(records).min(records.iter().map(extent).max().unwrap_or(0));
    let is_title = |record: &Record| {
        let is_sparse = record.filled().count() * 2 <= width;
        let is_names = record.filled().all(|field| names.get(field).is_some());
        extent(record) < width
            && !is_names
            && (is_sparse || record.looks_like_data() || record.fields[0].starts_with('#'))
    };
    let position = records.iter().take(MAX_TITLE_RECORDS).take_while(|record| is_title(record)).count();
    let is_header = |record: &Record| record.names_a_column(names) || !record.looks_like_data();
    if records.get(position).is_some_and(is_header) { position } else { 0 }
}

/// Whether the first column has no name and counts upwards, as the index that pandas and R write does.
pub fn starts_with_row_numbers(names: &[String], rows: &[Record]) -> bool {
    let is_unnamed = names.len() > 1 && ["", "Unnamed: 0"].contains(&names[0].trim());
    let numbers: Option<Vec<u64>> = rows.iter().map(|row| row.fields.first()?.trim().parse().ok()).collect();
    let counts = |numbers: Vec<u64>| numbers.is_sorted_by(|a, b| a < b) && (numbers.len() > 1 || numbers == [0]);
    is_unnamed && numbers.is_some_and(counts)
}

/// What a sample's numbers say about their separators.
#[derive(Debug, PartialEq, Eq)]
pub enum Separators<'a> {
    Settled {
        decimal: u8,
        grouped: bool,
    },
    /// No field has either.
    Unseen,
    /// This field could be a fraction or thousands, and no other settles it.
    InDoubt(u32, &'a str),
}

/// `may_have_commas` says of a column whether a decimal comma is believable there; `None` if it is not numeric.
pub fn separators(rows: &[Record], may_have_commas: impl Fn(usize) -> Option<bool>) -> Separators<'_> {
    static SHAPES: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        let either = "[1-9][0-9]{0,2}[.,][0-9]{3}";
        let grouped_point = r"[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+";
        let comma = r"([1-9][0-9]{0,2}([.\s][0-9]{3})+|0|[1-9][0-9]*),[0-9]+";
        [either, grouped_point, comma, r"[0-9]*\.[0-9]+"]
            .map(|shape| Regex::new(&format!("^[-\u{2212}]?{shape}$")).expect("the pattern is valid"))
    });
    let mut doubt = None;
    let mut grouped = false;
    let mut commas = 0;
    let mut points = 0;
    for (row, (column, field)) in
        rows.iter().flat_map(|row| row.fields.iter().enumerate().map(move |field| (row, field)))
    {
        let field = field.trim();
        let is_numeric = field.contains([',', '.'])
            && field.chars().all(|c| c.is_ascii_digit() || "-,.\u{2212}\u{a0}\u{202f}".contains(c));
        let Some(believable) = may_have_commas(column).filter(|_| is_numeric) else { continue };
        if !believable && !field.contains(',') {
            points += 1;
            continue;
        }
        match SHAPES.iter().position(|shape| shape.is_match(field)) {
            Some(0) if believable => doubt = doubt.or(Some(Separators::InDoubt(row.line, field))),
            Some(1) => {
                grouped = true;
                points += 1;
            }
            Some(2) if believable => commas += 1,
            Some(3) => points += 1,
            _ => {}
        }
    }
    match doubt {
        _ if commas > points => Separators::Settled { decimal: b',', grouped: true },
        Some(doubt) if points == 0 => doubt,
        None if points == 0 => Separators::Unseen,
        _ => Separators::Settled { decimal: b'.', grouped },
    }
}
