//! Delimited text: CSV, TSV and their dialects.

mod rows;
mod sniff;
mod tokenizer;

use std::sync::{Arc, OnceLock};

pub use tokenizer::Dialect;

use super::dms;
use crate::extract::part::{Origin, Part};
use crate::extract::read_context::ReadContext;
use crate::extract::text::{Blocks, not_text, quoted};
use crate::model::{Error, Event, FileFormat, RaggedRows, ReadOptions, Result, counted};
use rows::Rows;
use sniff::{Record, SAMPLE_RECORDS, Separators};

#[derive(Clone, Copy, PartialEq)]
pub enum TextKind {
    File,
    /// A spreadsheet, whose rows end at their last value, and so may be short.
    Sheet,
}

/// Reads a file whose likeliest delimiter is `usual`. `open` starts its text from the beginning.
pub fn read<'a>(
    name: &str,
    open: impl Fn() -> Result<Blocks<'a>>,
    usual: &str,
    context: &ReadContext,
) -> Result<Vec<Part>> {
    let options = context.options;
    let stray_quotes = OnceLock::new();
    let attempt = |dialects| read_noting(name, TextKind::File, open()?, dialects, &stray_quotes, context);
    match attempt(dialects(options, usual, options.escape.as_deref())?) {
        Err(_) if let Some(place) = stray_quotes.get() => {
            context.warn(format!(
                "{place}: a quote would make one value of several whole rows, so quotes are read as ordinary characters; \
                 set `quote` to `\"\"` to say so, or to `'\"'` if they do enclose values"
            ));
            let unquoted = |dialect| Dialect { quote: None, ..dialect };
            attempt(dialects(options, usual, options.escape.as_deref())?.into_iter().map(unquoted).collect())
        }
        // Spark writes a quote inside a field as `\"`, which never reads as well-formed CSV by the usual rule.
        Err(error) if error.is_about_quotes && options.escape.is_none() => {
            attempt(dialects(options, usual, Some("\\"))?).map_err(|_| error)
        }
        parts => parts,
    }
}

/// The dialects that the options allow, likeliest first.
fn dialects(options: &ReadOptions, usual: &str, escape: Option<&str>) -> Result<Vec<Dialect>> {
    let byte = |option: &str, value: &str| match value.as_bytes() {
        [] | b"none" => Ok(None),
        [byte] if !byte.is_ascii_whitespace() => Ok(Some(*byte)),
        _ => Err(Error::config(format!("`{option}` is one ASCII character, or empty for none, not {}", quoted(value)))),
    };
    let quote = byte("quote", options.quote.as_deref().unwrap_or("\""))?;
    let escape = byte("escape", escape.unwrap_or_default())?.filter(|escape| Some(*escape) != quote);
    let delimiters = match options.delimiter.as_deref() {
        Some("\\t" | "tab") => vec!["\t"],
        Some(given)
            if given.is_empty()
                || given.bytes().any(|b| [Some(b'\n'), Some(b'\r'), quote, escape].contains(&Some(b))) =>
        {
            return Err(Error::config(format!("{} cannot be a `delimiter`", quoted(given)))
                .hint("a delimiter is one or more characters other than line ends, the quote and the escape"));
        }
        Some(given) => vec![given],
        None => itertools::Itertools::unique([usual, ",", "\t", ";", "|", "\u{1}"].into_iter()).collect(),
    };
    let nulls = options
        .null_values
        .as_ref()
        .map_or(vec![b"\\N".to_vec()], |nulls| nulls.iter().map(|null| null.clone().into()).collect());
    let dialect =
        |delimiter: &str| Dialect { delimiter: delimiter.into(), quote, escape, nulls: nulls.clone(), line_end: b'\n' };
    Ok(delimiters.into_iter().map(dialect).collect())
}

/// Reads text in the best of `dialects`.
pub fn read_as(
    name: &str,
    kind: TextKind,
    blocks: Blocks,
    dialects: Vec<Dialect>,
    context: &ReadContext,
) -> Result<Vec<Part>> {
    read_noting(name, kind, blocks, dialects, &OnceLock::new(), context)
}

/// `stray_quotes` is given the place of a quote that has swallowed rows, if that is why this fails.
fn read_noting(
    name: &str,
    kind: TextKind,
    mut blocks: Blocks,
    mut dialects: Vec<Dialect>,
    stray_quotes: &OnceLock<String>,
    context: &ReadContext,
) -> Result<Vec<Part>> {
    let options = context.options;
    let noun = if kind == TextKind::Sheet { "row" } else { "line" };
    let is_dms = options.file_format == Some(FileFormat::Dms);
    let has_header = options.header.unwrap_or(!is_dms);
    let declared = context.source.columns.iter().map(|column| column.name.clone());
    if !has_header && context.source.columns.is_empty() {
        return Err(Error::config(format!("{name} has no header, and its source lists no `columns`"))
            .hint("list every column under the source's `columns`, in the file's order"));
    }
    dialects.iter_mut().for_each(|dialect| dialect.line_end = blocks.line_end());
    skip_lines(&mut blocks, options.skip_rows.unwrap_or(0))?;
    let (dialect, sample) = look(name, &mut blocks, dialects, (!has_header).then_some(declared.len()), context)?;

    let first_line = blocks.peek().0.line;
    let at = |line: u32| format!("{name} {noun} {}", first_line + u64::from(line));
    let mut names = declared.collect::<Vec<_>>();
    let mut data = sample.as_slice();
    if has_header {
        let position = if options.skip_rows.is_some() { 0 } else { sniff::header_position(&sample, &context.names) };
        names = sample.get(position).map_or(Vec::new(), |header| header.fields.clone());
        if let Some(header) = sample.get(position) {
            check_header(&at(header.line), header, context)?;
            if position > 0 {
                let title = counted(header.line, noun);
                (context.reading.observer)(Event::Note(format!("{name}: passed over {title} above the header")));
            }
            blocks.skip(header.end);
            data = &sample[position + 1..];
        }
    } else if is_dms {
        dms::name_the_operation(&mut names, name, sample.iter().map(|record| record.fields.as_slice()));
    }

    let mut origin = Origin::clone(&context.origin(name));
    let mut header = context.header(&origin, names.iter().map(String::as_str))?;
    if has_header && sniff::starts_with_row_numbers(&names, data) {
        header[0] = header[0].noting(|notes| notes.is_unchecked = true);
    }
    if options.decimal_separator.is_none() {
        let has_semicolons = dialect.delimiter.starts_with(b";");
        // In other files `1,2` is as likely a list as a number.
        let may_have_commas = |column: usize| match header.get(column)?.data_type() {
            Some(data_type) => data_type.is_numeric().then_some(has_semicolons || has_comma(data, column)),
            None => Some(has_semicolons),
        };
        let believable: Vec<_> = (0..header.len()).map(may_have_commas).collect();
        let learnt = header.iter().find_map(|column| column.notes.decimal_separator);
        let (decimal, grouped) = match (sniff::separators(data, |column| *believable.get(column)?), learnt) {
            (Separators::Settled { decimal, grouped }, _) => {
                origin.shows_separator = decimal == b',' || grouped || has_semicolons || learnt.is_some();
                (decimal, grouped)
            }
            (_, Some(learnt)) => (learnt as u8, true),
            (Separators::Unseen, None) => (b'.', false),
            (Separators::InDoubt(line, field), None) => {
                return Err(Error::refused(format!("{}: `{field}` could be a fraction or thousands", at(line))).quoting(&format!("`{field}`")).hint(
                    "nothing was written; set `decimal_separator` to `\",\"` or `\".\"` under the source's `external`",
                ));
            }
        };
        origin.text_format.decimal_separator = decimal;
        origin.text_format.grouped = grouped;
    }
    blocks.last_column = header.last().map(|column| column.name.clone());
    let pad = options.ragged_rows == RaggedRows::Pad || kind == TextKind::Sheet;
    let least_width = match pad {
        true => 0,
        false if is_dms && !has_header => dms::least_width(&header, name),
        false => header.len(),
    };
    let doubts_quotes = kind == TextKind::File && dialect.delimiter == b"\t" && options.quote.is_none();
    let origin = Arc::new(origin);
    let rows = Rows {
        origin,
        noun,
        dialect: &dialect,
        header,
        names,
        has_header,
        pad,
        least_width,
        doubts_quotes,
        stray_quotes,
        is_dms,
        context,
    };
    blocks.parse(|block, last| Ok(if last { 0 } else { dialect.whole_records(&block.text) }), |block| rows.parse(block))
}

fn has_comma(rows: &[Record], column: usize) -> bool {
    rows.iter().any(|row| row.fields.get(column).is_some_and(|field| field.contains(',')))
}

fn skip_lines(blocks: &mut Blocks, mut lines: usize) -> Result<()> {
    while lines > 0 {
        let (block, is_all) = blocks.peek();
        match memchr::memchr_iter(blocks.line_end(), &block.text).take(lines).enumerate().last() {
            Some((before, end)) => {
                lines -= before + 1;
                blocks.skip(end + 1);
            }
            None if is_all => {
                blocks.skip(block.text.len());
                break;
            }
            None => blocks.read_more()?,
        }
    }
    Ok(())
}

/// Chooses the dialect, and returns the first records in it.
fn look(
    name: &str,
    blocks: &mut Blocks,
    dialects: Vec<Dialect>,
    width: Option<usize>,
    context: &ReadContext,
) -> Result<(Dialect, Vec<Record>)> {
    let mut lines = SAMPLE_RECORDS;
    loop {
        let (block, is_all) = blocks.peek();
        let ends = memchr::memchr_iter(blocks.line_end(), &block.text).take(lines).enumerate().last();
        let (count, end) = ends.map_or((0, 0), |(before, end)| (before + 1, end + 1));
        let text = if count < lines && is_all { &block.text } else { &block.text[..end] };
        if let Some(at) = memchr::memchr(0, &text[..text.len().min(4)]) {
            return Err(not_text(name, "UTF-8", &quoted(&String::from_utf8_lossy(&text[..=at]))));
        }
        let (dialect, sample) = sniff::best_dialect(text, dialects.clone(), width, &context.names);
        if sample.len() > 1 || text.len() == block.text.len() && is_all {
            return Ok((dialect, sample));
        } else if count == lines {
            lines *= 16;
        } else if !sample.is_empty() && block.text.len() >= context.block_bytes() / 2 {
            return Ok((dialect, sample));
        } else {
            blocks.read_more()?;
        }
    }
}

fn check_header(place: &str, header: &Record, context: &ReadContext) -> Result<()> {
    if let Some(name) = header.fields.iter().find(|name| name.contains('\u{fffd}')) {
        return Err(not_text(place, context.options.encoding.as_deref().unwrap_or("UTF-8"), &quoted(name)));
    }
    let expects_names =
        !context.reading.known.fields().is_empty() || context.source.columns.len() == header.fields.len();
    if context.options.header.is_none()
        && expects_names
        && header.looks_like_data()
        && !header.names_a_column(&context.names)
    {
        let shown = quoted(&header.fields.join(","));
        return Err(Error::refused(format!("{place} looks like data, not like a header: {shown}"))
            .quoting(&shown)
            .hint(
                "nothing was written; set `header: false` and list the source's `columns` in order, or set `skip_rows`",
            ));
    }
    Ok(())
}
