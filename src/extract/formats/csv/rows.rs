//! Turning a block of delimited records into a part, and refusing records that are not rows.

use std::sync::{Arc, OnceLock};

use itertools::Itertools;

use super::tokenizer::{Dialect, Fault, Splitter};
use crate::extract::column_names::Expected;
use crate::extract::part::{Column, Origin, Part};
use crate::extract::read_context::ReadContext;
use crate::extract::text::{Block, Cell, Cells, numbering, quoted};
use crate::model::{Error, Result, counted};

/// The refusal of a record that another rule for quotes might have avoided.
fn about_quotes(error: Error, fix: &str) -> Error {
    let error = error
        .hint(format!("nothing was written; {fix}; if quotes in this file are ordinary characters, set `quote: \"\"`"));
    Error { is_about_quotes: true, ..error }
}

/// Everything that has been settled about a file.
pub struct Rows<'a> {
    pub origin: Arc<Origin>,
    pub noun: &'static str,
    pub dialect: &'a Dialect,
    pub header: Vec<Arc<Expected>>,
    /// As the file writes them.
    pub names: Vec<String>,
    pub has_header: bool,
    pub pad: bool,
    /// Rows that have this many fields and lack the rest are filled with NULL.
    pub least_width: usize,
    /// Many writers of tab-separated text quote nothing.
    pub doubts_quotes: bool,
    pub stray_quotes: &'a OnceLock<String>,
    pub is_dms: bool,
    pub context: &'a ReadContext<'a>,
}

impl Rows<'_> {
    pub fn parse(&self, mut block: Block) -> Result<Vec<Part>> {
        let line_count = memchr::memchr_iter(self.dialect.line_end, &block.text).count() + 1;
        let most_rows = line_count.min(self.context.part_cells().div_ceil(self.header.len().max(1)));
        let mut splitter = Splitter::new(self.dialect, &mut block.text);
        let mut parts = vec![self.part(&mut splitter, block.line, most_rows)?];
        while !splitter.is_done() {
            parts.push(self.part(&mut splitter, block.line, most_rows)?);
        }
        Ok(parts)
    }

    fn part(&self, splitter: &mut Splitter, first_line: u64, most_rows: usize) -> Result<Part> {
        let width = self.header.len();
        let mut columns: Vec<_> = (0..width).map(|_| Vec::with_capacity(most_rows)).collect();
        let mut record = Vec::new();
        let mut lines = Vec::with_capacity(most_rows);
        while !splitter.is_done() && lines.len() < most_rows {
            let line = splitter.line;
            let start = splitter.at;
            let place = || format!("{} {} {}", self.origin.name, self.noun, first_line + u64::from(line));
            let count = splitter.record(&mut record, 2 * width + 8).map_err(|fault| malformed(&place(), fault))?;
            let text = &*splitter.text;
            if self.doubts_quotes
                && splitter.line + u32::from(splitter.is_done()) > line + 1
                && self.has_swallowed_rows(&record, text)
            {
                self.stray_quotes.get_or_init(place);
                return Err(about_quotes(
                    Error::refused(format!("{}: a value holds whole rows", place())),
                    "correct the file",
                ));
            }
            if count != width || record[0].size() == 0 || width == 1 {
                let is_blank = |cell: &Cell| cell.of(text).is_none_or(|text| text.trim_ascii().is_empty());
                // In a file of one column, `""` and `\N` are values.
                let is_row = width == 1 && count == 1 && !text[start..splitter.at].trim_ascii().is_empty();
                if count == record.len() && record.iter().all(is_blank) && !is_row {
                    continue;
                }
                if count == 1 && text[splitter.at..].trim_ascii().is_empty() && is_footer(text[start..].trim_ascii()) {
                    continue;
                }
                let is_key_only = self.is_dms && record[0].of(text) == Some(b"D");
                let only_trailing = count == record.len() && record.iter().skip(width).all(is_blank);
                if (count < self.least_width && !is_key_only) || (count > width && !(self.pad && only_trailing)) {
                    return Err(self.ragged(&place(), count, &record, text));
                }
                record.resize(width, Cell::NULL);
            }
            if width > 1 && self.is_header(&record, text) {
                return Err(match self.has_header {
                    true => Error::refused(format!("{} repeats the header", place())).hint(
                        "nothing was written; leave the files that were joined into this one side by side in a folder",
                    ),
                    false => Error::refused(format!("{} is a header, and the file is read as having none", place()))
                        .hint("nothing was written; set `header: true` under the source's `external`"),
                });
            }
            columns.iter_mut().zip(&record).for_each(|(column, cell)| column.push(*cell));
            lines.push(line);
        }
        let columns = columns.iter().zip(&self.header).zip(&self.names).map(|((cells, expected), name)| {
            let column = self.context.cells(
                expected,
                Cells { text: splitter.text, cells, json: false, has_quoted_fraction: false },
                &self.origin,
            )?;
            Ok::<_, Error>(Column { optional: name.trim().is_empty(), ..column })
        });
        let rows = lines.len();
        let columns = columns.try_collect()?;
        let numbering = numbering(self.noun, first_line, lines, self.context.reading.scratch)?;
        Ok(Part { rows, origin: self.origin.clone(), numbering, parquet: None, columns })
    }

    /// Whether a record spans lines that would each be a whole row if nothing were quoted.
    fn has_swallowed_rows(&self, record: &[Cell], text: &[u8]) -> bool {
        let joined = record.iter().map(|cell| cell.of(text).unwrap_or_default()).collect_vec().join(&b'\t');
        let is_row = |line: &[u8]| line.split(|byte| *byte == b'\t').count() == self.header.len();
        let line_end = self.dialect.line_end;
        self.header.len() > 1 && joined.contains(&line_end) && joined.split(|byte| *byte == line_end).all(is_row)
    }

    #[inline]
    fn is_header(&self, record: &[Cell], text: &[u8]) -> bool {
        let same = |(cell, name): (&Cell, &String)| {
            cell.size() == name.len() && cell.of(text).unwrap_or_default() == name.as_bytes()
        };
        record.iter().zip(&self.names).all(same)
    }

    fn ragged(&self, place: &str, count: usize, record: &[Cell], text: &[u8]) -> Error {
        let fields = record.iter().map(|cell| String::from_utf8_lossy(cell.of(text).unwrap_or_default()));
        let shown = fields.collect_vec().join(&String::from_utf8_lossy(&self.dialect.delimiter));
        let expected = if self.has_header { "the header has" } else { "`columns` gives" };
        let fix = if count < self.header.len() {
            "if the file is whole and the missing fields are empty, set `ragged_rows: pad`".to_owned()
        } else if self.is_dms && !self.has_header {
            "if the source table has gained a column, add it at the end of `columns`".to_owned()
        } else {
            format!(
                "a value that holds {} must be in quotes; check `delimiter` too",
                quoted(&String::from_utf8_lossy(&self.dialect.delimiter))
            )
        };
        let error =
            Error::refused(format!("{place} has {}, but {expected} {}", counted(count, "field"), self.header.len()))
                .details([quoted(&shown)])
                .quoting(&quoted(&shown));
        match shown.contains(['"', '\\']) {
            true => about_quotes(error, &fix),
            false => error.hint(format!("nothing was written; {fix}")),
        }
    }
}

/// The count that `psql` prints under a result, or the end-of-file mark of DOS.
fn is_footer(line: &[u8]) -> bool {
    let count = line.strip_prefix(b"(").and_then(|rest| rest.strip_suffix(b" rows)").or(rest.strip_suffix(b" row)")));
    line == b"\x1a" || count.is_some_and(|digits| digits.iter().all(u8::is_ascii_digit))
}

fn malformed(place: &str, fault: Fault) -> Error {
    let (cause, fix) = match fault {
        Fault::UnclosedQuote => ("a quote is never closed", "if the file is cut off, replace it with a whole copy"),
        Fault::TextAfterQuote => {
            ("text follows a closing quote", "a quote inside a value is written twice, or after the `escape`")
        }
    };
    about_quotes(Error::refused(format!("{place}: {cause}")), fix)
}
