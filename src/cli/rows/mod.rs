//! Printing rows: an aligned table for people, and CSV, JSON or Parquet for programs.
//!
//! Rows are streamed. They are cut into pieces, which all cores encode and one thread writes, in order.

mod aligned;
mod cells;
mod delimited;
mod parquet;

use std::io::IsTerminal;
use std::path::PathBuf;

use arrow::array::RecordBatch;
use clap::{Args, ValueEnum};

use super::Status;
use super::output_file::Output;
use super::session::Session;
use crate::columnar::Batches;
use crate::history::Rows;
use crate::model::{Error, Result};
use crate::parallel::in_parallel;
use crate::runtime;
use crate::storage::Budget;

#[derive(Args)]
pub struct RowFlags {
    /// How to write the rows [default: by the extension of --output, else table]
    #[arg(long, short, conflicts_with = "json")]
    format: Option<Format>,
    /// Write to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
    #[value(alias = "ndjson")]
    Jsonl,
    Parquet,
}

impl RowFlags {
    /// Checks the flags, and only then asks for the rows.
    pub fn print(&self, session: &Session, rows: impl FnOnce() -> Result<Rows>) -> Result<Status> {
        let by_extension = || match self.output.as_ref().and_then(|path| path.extension()?.to_str()) {
            None | Some("txt" | "log" | "out") => Ok(Format::Table),
            Some(extension) => Format::from_str(extension, true).map_err(|_| {
                Error::config(format!("lakesnap cannot write a `.{extension}` file"))
                    .hint("name it `.csv`, `.json`, `.jsonl`, `.parquet` or `.txt`, or pass `--format`")
            }),
        };
        let format = self.format.or(session.global.json.then_some(Format::Json)).map_or_else(by_extension, Ok)?;
        let is_terminal = self.output.is_none() && std::io::stdout().is_terminal();
        if is_terminal && format == Format::Parquet {
            return Err(Error::config("Parquet cannot be shown on a terminal").hint("add `--output FILE`, or a pipe"));
        }
        let mut output = Output::open(self.output.as_deref(), &session.console)?;
        let rows = rows()?;
        let budget = &session.context.budget;
        let written = match format {
            Format::Table => aligned::write(rows, is_terminal, budget, &mut output),
            Format::Csv => delimited::csv(rows, is_terminal, budget, &mut output),
            Format::Json | Format::Jsonl => {
                delimited::json(rows, format == Format::Json, is_terminal, budget, &mut output)
            }
            Format::Parquet => parquet::write(rows, budget, &mut output),
        };
        output.finish(written).map(|()| Status::Success)
    }
}

/// The next batches, up to about `rows` rows or a share of one task's memory. It is empty at the end.
fn next_piece(batches: &mut Batches<'_>, rows: usize, budget: &Budget) -> Result<Vec<RecordBatch>> {
    let mut piece = Vec::new();
    let mut held_rows = 0;
    let mut held_bytes = 0;
    while held_rows < rows
        && held_bytes < budget.per_task() / 4
        && let Some(batch) = batches.next().transpose()?
    {
        if batch.num_rows() > 0 {
            held_rows += batch.num_rows();
            held_bytes += batch.get_array_memory_size();
            piece.push(batch);
        }
    }
    Ok(piece)
}

/// Encodes pieces of about `rows` rows in parallel, and hands them to `write` in order.
fn in_pieces<T: Send>(
    batches: Batches<'_>,
    rows: usize,
    budget: &Budget,
    encode: impl Fn(Vec<RecordBatch>) -> Result<T> + Sync,
    mut write: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let mut batches: Batches<'_> = Box::new(batches.fuse());
    loop {
        let pieces = (0..runtime::threads()).map(|_| next_piece(&mut batches, rows, budget));
        let pieces = pieces.filter(|piece| !piece.as_ref().is_ok_and(Vec::is_empty)).collect::<Result<Vec<_>>>()?;
        if pieces.is_empty() {
            return Ok(());
        }
        in_parallel(pieces, &encode)?.into_iter().try_for_each(&mut write)?;
    }
}
