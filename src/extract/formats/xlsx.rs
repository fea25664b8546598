//! One sheet of an Excel workbook. It is written out as delimited text, so that titles, headers and types follow
//! the same rules as in the CSV that Excel would save.

use std::io::Write;

use calamine::{DataRef, Reader, SheetVisible, Xlsx};

use super::csv::{self, Dialect};
use super::damaged;
use super::input::Input;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::extract::text::Blocks;
use crate::model::{Error, Result, same_name};
use crate::storage::Kept;

/// Excel's own limits.
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;

pub fn read(input: &Input, context: &ReadContext) -> Result<Vec<Part>> {
    let name = input.name;
    let failed = |error| damaged(input.name, &error);
    input.seekable()?;
    let mut workbook = Xlsx::new(input.stored()).map_err(failed)?;
    let sheets = workbook.sheets_metadata();
    let wanted = context.options.sheet.as_deref();
    let sheet = sheets
        .iter()
        .find(|sheet| wanted.map_or(sheet.visible == SheetVisible::Visible, |name| same_name(name, &sheet.name)));
    let sheet = sheet.map(|sheet| sheet.name.clone()).ok_or_else(|| {
        Error::refused(format!("{name} has no sheet `{}`", wanted.unwrap_or("that is visible")))
            .hint(format!("set `sheet` to one of `{}`", workbook.sheet_names().join("`, `")))
    })?;

    let mut cells = workbook.worksheet_cells_reader(&sheet).map_err(failed)?;
    let mut blocks = Vec::new();
    let mut text = Vec::new();
    let mut row = 0;
    let mut column = 0;
    let mut keep =
        |text: &mut Vec<u8>| context.reading.scratch.keep(std::mem::take(text).into()).map(|kept| blocks.push(kept));
    while let Some(cell) = cells.next_cell().map_err(failed)? {
        let position = cell.get_position();
        let value = cell.get_value();
        if matches!(value, DataRef::Empty) {
            continue;
        }
        if position < (row, column) || position.0 >= MAX_ROWS || position.1 >= MAX_COLUMNS {
            return Err(super::cut_off(name, "its cells are out of order or out of range"));
        }
        if position.0 > row {
            text.extend(std::iter::repeat_n(b'\n', (position.0 - row) as usize));
            column = 0;
        }
        text.extend(std::iter::repeat_n(b'\t', (position.1 - column) as usize));
        (row, column) = position;
        write_cell(&mut text, value, context.options.decimal_separator.unwrap_or('.'));
        if text.len() >= context.block_bytes() {
            keep(&mut text)?;
        }
    }
    keep(&mut text)?;

    let mut nulls = vec![Vec::new()];
    nulls.extend(context.options.null_values.iter().flatten().map(|null| null.replace('\\', "\\\\").into_bytes()));
    let dialect = Dialect { delimiter: vec![b'\t'], quote: None, escape: Some(b'\\'), nulls, line_end: b'\n' };
    let size = blocks.iter().map(Kept::size).sum::<usize>() as u64;
    let text = Joined { blocks: blocks.into_iter(), block: bytes::Bytes::new() };
    csv::read_as(name, csv::TextKind::Sheet, Blocks::new(name, text, size, None, context)?, vec![dialect], context)
}

fn write_cell(out: &mut Vec<u8>, value: &DataRef, decimal_separator: char) {
    let text = match value {
        DataRef::Empty => return,
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text,
        DataRef::SharedString(text) => *text,
        DataRef::Int(number) => &number.to_string(),
        DataRef::Bool(truth) => &truth.to_string(),
        DataRef::Error(error) => &error.to_string(),
        DataRef::Float(number) => &number.to_string().replace('.', decimal_separator.encode_utf8(&mut [0; 4])),
        DataRef::DateTime(time) => &match time.as_datetime().filter(|_| time.is_datetime()) {
            Some(moment) if time.as_f64() < 1.0 => moment.time().to_string(),
            Some(moment) if moment.time() == chrono::NaiveTime::MIN => moment.date().to_string(),
            Some(moment) => moment.to_string(),
            None => time.as_duration().map_or(time.as_f64().to_string(), |duration| duration.to_string()),
        },
    };
    for byte in text.bytes() {
        match b"\\\t\n\r".iter().position(|special| *special == byte) {
            Some(index) => _ = out.write_all(&[b'\\', b"\\tnr"[index]]),
            None => out.push(byte),
        }
    }
}

/// Reads kept blocks one after another, letting go of each.
struct Joined {
    blocks: std::vec::IntoIter<Kept>,
    block: bytes::Bytes,
}

impl std::io::Read for Joined {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        while self.block.is_empty() {
            let Some(kept) = self.blocks.next() else { return Ok(0) };
            self.block = kept.read(0..kept.size())?;
        }
        bytes::Buf::reader(&mut self.block).read(out)
    }
}
