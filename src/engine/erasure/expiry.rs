//! Removing the versions that ended up to some time.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::TimestampMicrosecondType;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::{Redaction, rows_where};
use crate::columnar::Span;
use crate::engine::CompiledRules;
use crate::model::{Micros, Result};
use crate::parallel::in_parallel;
use crate::storage::Scratch;
use crate::table::{DataFile, FileEntry, Layout};

pub struct Expiry<'a> {
    layout: &'a Layout,
    horizon: Micros,
    /// Sorted hashes of the versions' ids, by which their earlier, open copies are known.
    ids: Vec<u128>,
    pub versions: u64,
    pub latest_end: Option<Micros>,
    /// False if there were more versions than the memory limit holds.
    pub is_complete: bool,
}

impl<'a> Expiry<'a> {
    /// If it `only_counts`, it is always complete and cannot be used to remove anything.
    pub fn find(
        compiled: &'a CompiledRules,
        files: &[FileEntry],
        horizon: Micros,
        only_counts: bool,
        scratch: &Scratch,
    ) -> Result<Self> {
        let layout = &compiled.layout;
        let mut expiry = Self { layout, horizon, ids: Vec::new(), versions: 0, latest_end: None, is_complete: true };
        let has_none = |file: &FileEntry| {
            let statistics = file.statistics()?;
            let earliest_end = || Some(statistics.time_bounds(layout.schema.field(layout.valid_to).name())?.0);
            Some(file.null_ends(layout)? == statistics.num_records || earliest_end()? > horizon)
        };
        for entry in files.iter().filter(|file| has_none(file) != Some(true)) {
            if size_of_val(expiry.ids.as_slice()) > scratch.budget().for_tasks() / 4 {
                expiry.is_complete = false;
                break;
            }
            let file = compiled.open(entry, scratch)?;
            file.spans.iter().for_each(|span| file.prefetch(span, &expiry.columns(), false));
            for found in in_parallel(&file.spans, |span| expiry.of_span(&file, span))? {
                expiry.latest_end = found.iter().map(|(_, end)| *end).max().max(expiry.latest_end);
                expiry.versions += found.len() as u64;
                expiry.ids.extend(found.into_iter().filter(|_| !only_counts).map(|(id, _)| id));
            }
        }
        expiry.ids.sort_unstable();
        Ok(expiry)
    }

    fn of_span(&self, file: &DataFile, span: &Span) -> Result<Vec<(u128, Micros)>> {
        let mut found = Vec::new();
        for batch in file.read_remaining(span, &self.columns())? {
            let batch = batch?;
            found.extend(self.versions(&batch).filter_map(|(id, end)| Some((id, end?))));
        }
        Ok(found)
    }

    /// A hash of each row's id, and its end if that has expired.
    fn versions(&self, batch: &RecordBatch) -> impl Iterator<Item = (u128, Option<Micros>)> {
        let ids = batch.column(0).as_string_view().bytes_iter().map(xxhash_rust::xxh3::xxh3_128);
        let ends = batch.column(1).as_primitive::<TimestampMicrosecondType>().iter();
        ids.zip(ends.map(|end| self.layout.end(end).filter(|end| *end <= self.horizon)))
    }
}

impl Redaction for Expiry<'_> {
    fn columns(&self) -> Vec<usize> {
        vec![self.layout.scd_id, self.layout.valid_to]
    }

    fn rows(&self, file: &DataFile, span: &Span, is_live: bool) -> Result<RoaringTreemap> {
        let mut rows = span.first_row..;
        rows_where(file, span, &self.columns(), |batch| {
            // Two keys can have one id, so a version of the table must have expired itself.
            let is_affected = |((id, end), row): ((u128, Option<Micros>), u64)| {
                (end.is_some() || !is_live || file.removed_rows.contains(row)) && self.ids.binary_search(&id).is_ok()
            };
            Ok(self.versions(batch).zip(rows.by_ref()).positions(is_affected).collect())
        })
    }
}
