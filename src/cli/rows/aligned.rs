//! Rows as a table of aligned columns. The first page of rows sets the widths.
//!
//! A table too wide for its terminal has its long text cut or, if that is not enough, becomes a record a row.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use console::{Alignment, Style, Term, measure_text_width, pad_str, truncate_str};
use itertools::Itertools;

use super::cells::{self, Times};
use super::{in_pieces, next_piece};
use crate::cli::output_file::Output;
use crate::cli::text::harmless;
use crate::columnar::Batches;
use crate::history::Rows;
use crate::model::{Result, counted};
use crate::storage::Budget;

const PAGE_ROWS: usize = 10_000;
const GAP: &str = "  ";
/// To fit a terminal, text is cut down to this width at the least.
const LEAST_CUT_WIDTH: usize = 16;
/// One very long value does not pad every other row.
const MOST_PADDED_WIDTH: usize = 200;

#[derive(Clone)]
struct Cell {
    text: String,
    style: Style,
}

struct Column {
    width: usize,
    is_number: bool,
    is_cut: bool,
}

pub fn write(rows: Rows, is_terminal: bool, budget: &Budget, output: &mut Output) -> Result<()> {
    let Rows { schema, batches, order_by, changed_columns } = rows;
    let mut batches: Batches<'_> = Box::new(batches.fuse());
    let mut page = next_piece(&mut batches, PAGE_ROWS, budget)?;
    match next_piece(&mut batches, 1, budget)? {
        more if !more.is_empty() => page.extend(more),
        _ if order_by.is_empty() => {}
        _ => page = vec![sorted(&concat_batches(&schema, &page)?, &order_by)?],
    }
    let heading = |name: &str| Cell { text: harmless(name).into_owned(), style: Style::new().bold() };
    let mut lines = vec![schema.fields().iter().map(|field| heading(field.name())).collect::<Vec<_>>()];
    lines.extend(cells_of(&page, changed_columns)?);

    let width = |column: usize| lines.iter().map(|line| measure_text_width(&line[column].text)).max().unwrap_or(0);
    let mut columns: Vec<_> = (schema.fields().iter().enumerate())
        .map(|(column, field)| Column {
            width: width(column).min(MOST_PADDED_WIDTH),
            is_number: field.data_type().is_numeric(),
            is_cut: false,
        })
        .collect();
    let is_too_wide = is_terminal && {
        let may_cut = schema.fields().iter().map(|field| !field.data_type().is_primitive()).collect::<Vec<_>>();
        !fit(&mut columns, &may_cut, Term::stdout().size().1.into())
    };
    let names = lines.remove(0);
    let count = AtomicUsize::new(lines.len());
    let render = |lines: &[Vec<Cell>]| match is_too_wide {
        true => as_records(lines, &names),
        false => as_lines(lines, &columns, is_terminal),
    };
    if !is_too_wide {
        let rule = columns.iter().map(|column| Cell { text: "-".repeat(column.width), style: Style::new().dim() });
        output.put(render(&[names.clone(), rule.collect()]).as_bytes())?;
    }
    output.put(render(&lines).as_bytes())?;

    let encode = |piece: Vec<RecordBatch>| {
        let lines = cells_of(&piece, changed_columns)?;
        count.fetch_add(lines.len(), Ordering::Relaxed);
        Ok(render(&lines))
    };
    in_pieces(batches, PAGE_ROWS, budget, encode, |text| output.put(text.as_bytes()))?;
    if is_terminal {
        let cut = if columns.iter().any(|column| column.is_cut) { "; `--format csv` shows values whole" } else { "" };
        let footer = format!("{}{cut}", counted(count.into_inner(), "row"));
        output.put(format!("{}\n", Style::new().dim().apply_to(footer)).as_bytes())?;
    }
    Ok(())
}

/// Rows that tie keep their order.
fn sorted(batch: &RecordBatch, order_by: &[usize]) -> Result<RecordBatch> {
    let positions: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..batch.num_rows() as u32));
    let keys = order_by.iter().map(|column| batch.column(*column).clone()).chain([positions]);
    let keys: Vec<_> = keys.map(|values| SortColumn { values, options: None }).collect();
    Ok(take_record_batch(batch, &lexsort_to_indices(&keys, None)?)?)
}

fn cells_of(batches: &[RecordBatch], changed_columns: Option<usize>) -> Result<Vec<Vec<Cell>>> {
    let mut lines = Vec::new();
    for batch in batches {
        let fields = batch.schema_ref().fields();
        let mut columns = Vec::new();
        for (field, column) in fields.iter().zip(batch.columns()) {
            columns.push((field.name(), cells::text(field, column, Times::Plain)?, column.logical_nulls()));
        }
        for row in 0..batch.num_rows() {
            let changed = changed_columns.map(|column| batch.column(column).as_list::<i32>().value(row));
            let changed: Vec<_> = changed.iter().flat_map(|names| names.as_string::<i32>().iter().flatten()).collect();
            let mut line = Vec::with_capacity(columns.len());
            for (position, (name, cells, nulls)) in columns.iter_mut().enumerate() {
                let mut text = Vec::new();
                let mut style = Style::new();
                match nulls {
                    _ if changed_columns == Some(position) => text = changed.join(", ").into_bytes(),
                    Some(nulls) if nulls.is_null(row) => {
                        text = b"NULL".to_vec();
                        style = style.dim();
                    }
                    _ => cells(row, &mut text),
                }
                if changed.contains(&name.as_str()) {
                    style = Style::new().yellow().bold();
                }
                line.push(Cell { text: harmless(&String::from_utf8_lossy(&text)).into_owned(), style });
            }
            lines.push(line);
        }
    }
    Ok(lines)
}

/// Narrows the widest text columns until the table fits, or says that it cannot.
fn fit(columns: &mut [Column], may_cut: &[bool], room: usize) -> bool {
    let capped =
        |column: &Column, may_cut: bool, cap: usize| if may_cut { column.width.min(cap) } else { column.width };
    let total = |cap| columns.iter().zip(may_cut).map(|(column, cut)| capped(column, *cut, cap) + GAP.len()).sum();
    let fits = |cap: &usize| room + GAP.len() >= total(*cap);
    let Some(cap) = (LEAST_CUT_WIDTH..=MOST_PADDED_WIDTH).rev().find(fits) else { return false };
    for (column, may_cut) in columns.iter_mut().zip(may_cut) {
        let width = capped(column, *may_cut, cap);
        column.is_cut = width < column.width;
        column.width = width;
    }
    true
}

fn as_records(lines: &[Vec<Cell>], names: &[Cell]) -> String {
    let width = names.iter().map(|name| measure_text_width(&name.text)).max().unwrap_or(0);
    let field = |(name, cell): (&Cell, &Cell)| {
        let name = name.style.apply_to(pad_str(&name.text, width, Alignment::Left, None));
        format!("{name}{GAP}{}\n", cell.style.apply_to(&cell.text))
    };
    lines.iter().map(|line| names.iter().zip(line).map(field).collect::<String>() + "\n").collect()
}

fn as_lines(lines: &[Vec<Cell>], columns: &[Column], is_terminal: bool) -> String {
    let shown = |(cell, column): (&Cell, &Column)| {
        let text =
            if column.is_cut { truncate_str(&cell.text, column.width, "…") } else { cell.text.as_str().into() };
        let padding = " ".repeat(column.width.saturating_sub(measure_text_width(&text)));
        let text = if is_terminal { cell.style.apply_to(text).to_string().into() } else { text };
        if column.is_number { padding + &text } else { text.into_owned() + &padding }
    };
    lines.iter().map(|line| line.iter().zip(columns).map(shown).join(GAP).trim_end().to_owned() + "\n").collect()
}
