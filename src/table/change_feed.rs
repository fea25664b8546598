//! The files of Delta's change data feed.

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde::{Deserialize, Serialize};

use super::{Contents, FileEntry, UncommittedFiles, protocol};
use crate::model::{Error, Result, same_name};

pub(super) const PROPERTY: &str = "delta.enableChangeDataFeed";
pub const CHANGE_FOLDER: &str = "_change_data";
pub const CHANGE_TYPE: &str = "_change_type";
pub const COMMIT_VERSION: &str = "_commit_version";
/// A file is made in memory, and an erasure reads it whole.
const FILE_BYTES: usize = 16 << 20;

/// What Delta's `cdc` action says of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeFile {
    pub path: String,
    pub size: u64,
}

impl Contents {
    pub fn has_change_feed(&self) -> bool {
        protocol::is_on(&self.properties, PROPERTY)
    }
}

/// Refuses a table that has a column with one of the names that the feed adds.
pub fn check_change_columns(schema: &Schema) -> Result<()> {
    let is_taken = |name: &&str| schema.fields().iter().any(|field| same_name(field.name(), name));
    match [CHANGE_TYPE, COMMIT_VERSION, "_commit_timestamp"].into_iter().find(is_taken) {
        Some(name) => {
            Err(Error::refused(format!("the table has a column `{name}`, which is a name that Delta gives to changes"))
                .hint("nothing was written; snapshot the source through SQL that renames the column"))
        }
        None => Ok(()),
    }
}

pub struct ChangeWriter<'a> {
    schema: SchemaRef,
    output: &'a UncommittedFiles,
    current: Option<ArrowWriter<Vec<u8>>>,
    files: Vec<ChangeFile>,
}

impl<'a> ChangeWriter<'a> {
    pub fn new(schema: SchemaRef, output: &'a UncommittedFiles) -> Self {
        Self { schema, output, current: None, files: Vec::new() }
    }

    pub fn push(&mut self, rows: &RecordBatch) -> Result<()> {
        let writer = match &mut self.current {
            Some(writer) => writer,
            none => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
                none.insert(ArrowWriter::try_new_with_options(Vec::new(), self.schema.clone(), options)?)
            }
        };
        writer.write(rows)?;
        if writer.bytes_written() + writer.in_progress_size() >= FILE_BYTES { self.end_file() } else { Ok(()) }
    }

    fn end_file(&mut self) -> Result<()> {
        let Some(writer) = self.current.take() else { return Ok(()) };
        let bytes = writer.into_inner()?;
        let file = ChangeFile { path: format!("{CHANGE_FOLDER}/{}", FileEntry::new_name()), size: bytes.len() as u64 };
        self.output.put(&file.path, bytes.into())?;
        self.files.push(file);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<ChangeFile>> {
        self.end_file().map(|()| self.files)
    }
}
