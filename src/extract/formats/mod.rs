//! One reader for each format, and the choice among them: by the option, then by first bytes, then by name.

mod avro;
mod csv;
pub mod delta;
pub mod dms;
mod input;
mod ipc;
mod json;
mod parquet;
mod xlsx;

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Listed;
use super::intake::Intake;
use super::part::Part;
use super::text::Blocks;
use crate::model::{Error, FileFormat, Result};
use crate::storage::Object;
use input::Input;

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

/// The parts of one file, with the columns that its Hive folders add.
pub fn read(file: &Object, listed: &Listed, intake: &Intake) -> Result<Vec<Part>> {
    let name = listed.name_of(file);
    let mut parts = read_file(name, file, intake).map_err(|error| listed.placed(error))?;
    parts.retain(|part| !part.columns.is_empty());
    for (column, value) in listed.partition_of(file) {
        intake.fill(&mut parts, &column, value.as_deref(), usize::MAX);
    }
    if intake.options.file_format == Some(FileFormat::Dms) {
        dms::complete(&mut parts, intake);
    }
    Ok(parts)
}

fn read_file(name: &str, file: &Object, intake: &Intake) -> Result<Vec<Part>> {
    use FileFormat::*;
    let chosen = intake.options.file_format.filter(|format| *format != Dms);
    let named = by_extension(name);
    // Looking at its first bytes would double the requests for a small file.
    if chosen.or(named) == Some(Parquet) && input::without_compression(name) == name {
        return parquet::read(name, file, intake);
    }
    let input = Input::open(name, file)?;
    let text = || Blocks::new(name, input.stream()?, file.size(), intake.options.encoding.as_deref(), intake);
    let format = match (by_content(name, input.start())?, chosen) {
        (Some(found), Some(chosen)) if found != chosen => {
            let found = format!("{found:?}").to_lowercase();
            return Err(Error::refused(format!("{name} holds `{found}`, not what `file_format` says"))
                .hint("correct or remove `file_format`, or narrow the location to the files that are meant"));
        }
        (found, _) => found.or(chosen).or(named),
    };
    match format {
        Some(Parquet) => parquet::read(name, input.seekable()?, intake),
        Some(Avro) => guarded(name, || avro::read(&input, intake)),
        Some(Arrow) => guarded(name, || ipc::read(&input, intake)),
        Some(Xlsx) => guarded(name, || xlsx::read(&input, intake)),
        Some(Json) => json::read(name, text()?, intake),
        Some(Tsv) => csv::read(name, text, "\t", intake),
        None if intake.options.delimiter.is_none() && json::starts(input.start()) => json::read(name, text()?, intake),
        Some(Csv | Delta | Dms) | None => csv::read(name, text, ",", intake),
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
            .hint("unpack or convert it, or list it under `skip`; the formats are Parquet, CSV, JSON, Avro, Arrow, xlsx and Delta")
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
