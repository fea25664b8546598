//! Taking erased keys out of the files that tell consumers what changed, while their rows keep their ids and places.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::nullif;
use arrow::datatypes::Schema;
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::context::Context;
use crate::engine::KeyFilter;
use crate::model::{ErrorKind, Result, same_name};
use crate::parallel::in_parallel;
use crate::table::{self, CHANGE_TYPE, DataFile, Table, Transaction, scrubbed_copies};

/// Each commit has its own copy of a spliced file, so scrubbing them all could cost many times the erasure itself.
const MOST_COMMITS: u64 = 32;
/// A file of changes is scrubbed in memory. lakesnap's own are a quarter of this.
const MOST_CHANGE_FILE_BYTES: u64 = 64 << 20;
const GROUP_BYTES: usize = 16 << 20;

pub struct Scrubber<'a> {
    pub filter: &'a KeyFilter<'a>,
    /// The name of the column of ids.
    pub id: &'a str,
}

impl Scrubber<'_> {
    /// Writes a scrubbed copy of each of the `doomed` data files and older copies that a recent commit needs.
    pub fn write_copies(
        &self,
        table: &Table,
        doomed: &[DataFile],
        transaction: &Transaction,
        ctx: &Context,
    ) -> Result<()> {
        let oldest = table::versions(&table.place)?.first().map_or(table.version, |(version, _)| *version);
        let recent = table.version.saturating_sub(MOST_COMMITS).max(table.contents.state.vacuumed_before.unwrap_or(0));
        let needed = match table::references_since(table, recent.max(oldest)) {
            // An erasure must not wait for a damaged log to be mended.
            Err(error) if error.kind == ErrorKind::Refused => return Ok(()),
            needed => needed?,
        };
        let needed: HashSet<_> = needed.iter().map(|path| scrubbed_copies::stem_for(path)).collect();
        let output = transaction.output()?;
        in_parallel(doomed, |file| {
            let stem = scrubbed_copies::stem_of(&file.entry.object()).map(str::to_owned);
            let stem = stem.unwrap_or_else(|| scrubbed_copies::stem_for(&file.entry.add.path));
            if !needed.contains(&stem) {
                return Ok(());
            }
            let path = scrubbed_copies::new_path(&stem, transaction.version());
            match output.write(&path, &ctx.budget, |out| self.scrub(file, Compression::SNAPPY, out)) {
                Err(error) if error.kind == ErrorKind::Refused => Ok(()),
                written => written,
            }
        })?;
        Ok(())
    }

    /// Scrubs a file of the change data feed where it is. The log has its size, so it is padded to that, or else deleted.
    pub fn scrub_in_place(&self, file: &DataFile) -> Result<()> {
        let size = file.entry.size() as usize;
        let mut bytes = Vec::new();
        let is_scrubbed = match file.entry.size() <= MOST_CHANGE_FILE_BYTES {
            false => false,
            true => match self.scrub(file, Compression::ZSTD(ZstdLevel::default()), &mut bytes) {
                Err(error) if error.kind == ErrorKind::Refused => false,
                scrubbed => scrubbed.map(|()| true)?,
            },
        };
        if !is_scrubbed || bytes.len() > size {
            return file.entry.place().delete();
        }
        // A Parquet file ends with its footer, the footer's length, and a magic number. Nothing points past its pages.
        let footer_bytes = u32::from_le_bytes(bytes[bytes.len() - 8..].as_chunks().0[0]) as usize + 8;
        let footer = bytes.split_off(bytes.len() - footer_bytes);
        bytes.resize(size - footer_bytes, 0);
        file.entry.place().replace([bytes, footer].concat().into())
    }

    /// Writes all the file's rows in its own columns, with NULL for every value of an erased key but the id.
    fn scrub(&self, file: &DataFile, codec: Compression, out: &mut (dyn Write + Send)) -> Result<()> {
        let stored = file.parquet.schema().fields();
        let schema =
            Arc::new(Schema::new(stored.iter().map(|field| field.as_ref().clone().with_nullable(true)).collect_vec()));
        let is_kept =
            stored.iter().map(|field| same_name(field.name(), self.id) || field.name() == CHANGE_TYPE).collect_vec();
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true);
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let mut writer = ArrowWriter::try_new_with_options(out, schema.clone(), options)?;
        for span in &file.spans {
            let erased = self.filter.rows(file, span)?;
            file.check(span)?;
            let mut first = 0;
            for batch in file.parquet.read(span, &(0..stored.len()).collect_vec(), None)? {
                let batch = batch?;
                let rows = first..first + batch.num_rows() as u32;
                first = rows.end;
                let is_erased: BooleanArray = rows.map(|row| Some(erased.binary_search(&row).is_ok())).collect();
                let columns = batch.columns().iter().zip(&is_kept).map(|(values, is_kept)| match is_kept {
                    true => Ok(values.clone()),
                    false => nullif(values, &is_erased),
                });
                writer.write(&RecordBatch::try_new(schema.clone(), columns.try_collect()?)?)?;
                if writer.in_progress_size() >= GROUP_BYTES {
                    writer.flush()?;
                }
            }
        }
        writer.close()?;
        Ok(())
    }
}
