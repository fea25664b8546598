//! One reader for each format, and the choice among them: by the option, then by first bytes, then by name.

mod avro;
mod csv;
mod debezium;
pub mod delta;
pub mod dms;
mod footers;
mod input;
mod ipc;
mod json;
mod parquet;
mod xlsx;

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Listed;
use super::part::Part;
use super::read_context::ReadContext;
use super::text::Blocks;
use crate::columnar::ParquetFile;
use crate::model::{Error, FileFormat, Result};
use crate::parallel::{for_each_request, in_parallel};
use crate::runtime;
use crate::storage::Object;
pub use footers::{Footers, open_footers};
use input::Input;
pub use input::without_compression;

pub fn damaged(name: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::wrapped_in(cause).unwrap_or_else(|| cut_off(name, cause))
}

fn cut_off(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::refused(format!("{name} is damaged or cut off: {cause}"))
        .hint("nothing was written; replace the file with a whole copy")
}

/// Runs a decoder that may meet bad bytes with a panic.
fn guarded<T>(name: &str, decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(cut_off(name, "it does not decode")))
}

/// The parts of all of an extract's files, in order.
pub fn read(listed: &Listed, context: &ReadContext) -> Result<Vec<Part>> {
    let at_once = (context.reading.scratch.budget().for_tasks() / 8 / input::HEAD_BYTES as usize).clamp(2, 256);
    // Each file that is being read has requests of its own under way.
    let request_bytes = 2 * context.block_bytes() / listed.files.len().clamp(1, runtime::threads());
    let mut parts = Vec::new();
    let mut overhead = 0;
    let mut done = 0;
    for files in listed.files.chunks(at_once) {
        // A failure waits for its file's place in the order, so that the first is reported.
        let fetch = |file| Ok(Fetched::new(listed, file, request_bytes, context));
        let fetched = for_each_request(files.iter(), !listed.folder().is_local(), fetch)?;
        let read = |(file, fetched): (_, Result<_>)| read_file(file, fetched?, listed, context);
        for file in in_parallel(files.iter().zip(fetched), read).map_err(|error| listed.placed(error))? {
            overhead += file.first().map_or(0, Part::file_overhead);
            parts.extend(file);
        }
        done += files.len();
        check_file_count(listed, overhead / done, context)?;
    }
    Ok(parts)
}

/// Every file's footer and columns stay in memory, at about `each` bytes a file.
fn check_file_count(listed: &Listed, each: usize, context: &ReadContext) -> Result<()> {
    const LEAST_LIMIT: usize = 64 << 20;
    let budget = context.reading.scratch.budget();
    let count = listed.files.len();
    if each * count <= budget.for_work().max(LEAST_LIMIT) {
        return Ok(());
    }
    Err(Error::refused(format!(
        "{} has {count} files to read in one run, which is more than the memory limit holds",
        listed.label
    ))
    .hint(format_args!(
        "nothing was written; raise `--memory-limit` to {}MB, or write fewer and larger files",
        budget.limit_for_task(each * count).div_ceil(1_000_000)
    )))
}

/// A file after the one request that shows what it holds.
enum Fetched<'a> {
    Footer(ParquetFile),
    Start(Input<'a>),
}

impl<'a> Fetched<'a> {
    fn new(listed: &'a Listed, file: &'a Object, request_bytes: usize, context: &ReadContext) -> Result<Self> {
        let name = listed.name_of(file);
        if is_taken_for_parquet(name, chosen(context)) {
            let opened = listed.footers.take(name);
            return opened
                .unwrap_or_else(|| ParquetFile::open(file.clone(), context.reading.scratch))
                .map(Self::Footer);
        }
        Input::open(name, file, request_bytes as u64).map(Self::Start)
    }
}

fn is_taken_for_parquet(name: &str, chosen: Option<FileFormat>) -> bool {
    chosen.or(by_extension(name)) == Some(FileFormat::Parquet) && input::without_compression(name) == name
}

fn chosen(context: &ReadContext) -> Option<FileFormat> {
    context.options.file_format.filter(|format| ![FileFormat::Dms, FileFormat::Debezium].contains(format))
}

/// The parts of one file, with the columns that its Hive folders add.
fn read_file(file: &Object, fetched: Fetched, listed: &Listed, context: &ReadContext) -> Result<Vec<Part>> {
    let mut parts = match fetched {
        Fetched::Footer(footer) => parquet::read(listed.name_of(file), footer, context)?,
        Fetched::Start(input) => read_input(&input, file.size(), context)?,
    };
    parts.retain(|part| !part.columns.is_empty());
    // A sink's folders say where it put an event, and nothing of the row.
    for (column, value) in listed.partition_of(file).into_iter().filter(|_| !context.is_debezium()) {
        context.fill(&mut parts, &column, value.as_deref(), usize::MAX);
    }
    if context.options.file_format == Some(FileFormat::Dms) {
        dms::complete(&mut parts, context);
    }
    Ok(parts)
}

fn read_input(input: &Input, size: u64, context: &ReadContext) -> Result<Vec<Part>> {
    use FileFormat::*;
    let name = input.name;
    let chosen = chosen(context);
    let text = || Blocks::new(name, input.stream()?, size, context.options.encoding.as_deref(), context);
    let format = match (by_content(name, input.start())?, chosen) {
        (Some(found), Some(chosen)) if found != chosen => {
            let found = format!("{found:?}").to_lowercase();
            return Err(Error::refused(format!("{name} holds `{found}`, not what `file_format` says"))
                .hint("correct or remove `file_format`, or narrow the location to the files that are meant"));
        }
        (found, _) => found.or(chosen).or(by_extension(name)),
    };
    match format {
        Some(Parquet) => {
            parquet::read(name, ParquetFile::open(input.seekable()?.clone(), context.reading.scratch)?, context)
        }
        Some(Avro) => guarded(name, || avro::read(input, context)),
        Some(Arrow) => guarded(name, || ipc::read(input, context)),
        Some(Xlsx) => guarded(name, || xlsx::read(input, context)),
        Some(Json) => json::read(name, text()?, context),
        _ if context.is_debezium() => json::read(name, text()?, context),
        Some(Tsv) => json::within_column(csv::read(name, text, "\t", context)?, context),
        None if context.options.delimiter.is_none() && json::starts(input.start()) => {
            json::read(name, text()?, context)
        }
        Some(Csv | Delta | Dms | Debezium) | None => json::within_column(csv::read(name, text, ",", context)?, context),
    }
}

fn by_extension(name: &str) -> Option<FileFormat> {
    Some(match input::without_compression(name).rsplit_once('.')?.1.to_lowercase().as_str() {
        "parquet" | "parq" | "pq" => FileFormat::Parquet,
        "csv" | "psv" => FileFormat::Csv,
        "tsv" | "tab" => FileFormat::Tsv,
        "json" | "jsonl" | "ndjson" => FileFormat::Json,
        "avro" => FileFormat::Avro,
        "arrow" | "arrows" | "feather" | "ipc" => FileFormat::Arrow,
        "xlsx" | "xlsm" => FileFormat::Xlsx,
        _ => return None,
    })
}

fn by_content(name: &str, start: &[u8]) -> Result<Option<FileFormat>> {
    let unsupported = |what: &str| {
        Error::refused(format!("{name} is {what}, which lakesnap does not read"))
            .hint("unpack it, convert it to Parquet, CSV, JSON, Avro, Arrow or xlsx, or list it under `skip`")
    };
    Ok(Some(match start {
        [b'P', b'A', b'R', b'1', 0x15 | 0x19 | 0x00, ..] => FileFormat::Parquet,
        [b'O', b'b', b'j', 1, ..] => FileFormat::Avro,
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => FileFormat::Arrow,
        [b'P', b'K', 3, 4, ..] if name.to_lowercase().ends_with(".zip") => return Err(unsupported("a zip archive")),
        [b'P', b'K', 3, 4, ..] => FileFormat::Xlsx,
        [0xd0, 0xcf, 0x11, 0xe0, ..] => return Err(unsupported("an old or encrypted Excel file")),
        [b'O', b'R', b'C', control, ..] if *control < 0x20 && name.ends_with(".orc") => return Err(unsupported("ORC")),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => return Err(unsupported("compressed with xz")),
        _ if start.get(257..262) == Some(b"ustar") => return Err(unsupported("a tar archive")),
        _ => return Ok(None),
    }))
}
