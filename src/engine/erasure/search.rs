//! Finding the files that hold affected rows. The spliced copies of a file are searched once for all of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use itertools::Itertools;
use roaring::RoaringTreemap;

use super::Redaction;
use crate::columnar::Span;
use crate::engine::CompiledRules;
use crate::model::{ErrorKind, Result};
use crate::parallel::in_parallel;
use crate::table::DataFile;

/// A file that has to go.
pub struct Holder {
    pub file: DataFile,
    /// For each span, the offsets of the affected rows. `None` if the file cannot be searched.
    pub rows: Option<Vec<RoaringTreemap>>,
}

impl Holder {
    /// How many of the affected rows are not masked.
    pub fn versions(&self) -> u64 {
        self.row_numbers().difference_len(&self.file.removed_rows)
    }

    pub fn row_numbers(&self) -> RoaringTreemap {
        let spans = self.file.spans.iter().zip(self.rows.iter().flatten());
        spans.flat_map(|(span, rows)| rows.iter().map(|row| span.first_row + row)).collect()
    }
}

pub struct Search<'a> {
    compiled: &'a CompiledRules,
    redaction: &'a dyn Redaction,
    /// What was found in the spans so far, by their bodies.
    known: HashMap<u128, Option<RoaringTreemap>>,
    /// Whether a span of format 1 has unused dictionary entries, by the sizes of its chunks.
    dictionaries: HashMap<Vec<(i64, i64)>, bool>,
}

impl<'a> Search<'a> {
    pub fn new(compiled: &'a CompiledRules, redaction: &'a dyn Redaction) -> Self {
        Self { compiled, redaction, known: HashMap::new(), dictionaries: HashMap::new() }
    }

    /// Whether a file may keep a value that none of its rows has. Format 1 copied an extract's dictionaries unchecked.
    pub fn has_unused_entries(&mut self, file: &DataFile) -> Result<bool> {
        let fields = file.parquet.schema().fields();
        let ends = file.position(self.compiled.layout.valid_to);
        let columns =
            (0..fields.len()).filter(|column| Some(*column) != ends && !fields[*column].data_type().is_nested());
        for span in file.spans.iter().filter(|_| file.is_of_format_1()) {
            let chunks = columns.clone().flat_map(|column| file.parquet.chunks(span.row_group, column)).collect_vec();
            let sizes = chunks.iter().map(|chunk| (chunk.compressed_size(), chunk.uncompressed_size())).collect();
            let has_any = match self.dictionaries.entry(sizes) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    *new.insert(in_parallel(chunks, |chunk| file.parquet.has_unused_entries(chunk))?.contains(&true))
                }
            };
            if has_any {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives each file, with whether it has to go. The table's own files must come first.
    pub fn run(&mut self, files: Vec<DataFile>, is_live: bool) -> Result<Vec<(Holder, bool)>> {
        let body = |file: &DataFile, span: &Span| file.body_id(span, &self.compiled.layout.tail());
        let spans = files.iter().flat_map(|file| file.spans.iter().map(move |span| (body(file, span), file, span)));
        let spans = match is_live {
            true => spans.collect_vec(),
            false => spans.filter(|(body, ..)| !self.known.contains_key(body)).unique_by(|(body, ..)| *body).collect(),
        };
        let columns = self.redaction.columns();
        spans.iter().for_each(|(_, file, span)| file.prefetch(span, &columns, false));
        let found = in_parallel(&spans, |(_, file, span)| match self.redaction.rows(file, span, is_live) {
            Err(error) if error.kind == ErrorKind::Refused && !is_live => Ok(None),
            rows => rows.map(Some),
        })?;
        for ((body, ..), rows) in spans.iter().zip(&found) {
            // Only the ends can tell two spans with one body apart, and a copy may be of either.
            let known = self.known.entry(*body).or_insert_with(|| rows.clone());
            known.iter_mut().zip(rows).for_each(|(known, rows)| *known |= rows);
        }

        let mut found = found.into_iter();
        let holder = |file: DataFile| {
            let rows = match is_live {
                true => found.by_ref().take(file.spans.len()).collect::<Option<Vec<_>>>(),
                false => file.spans.iter().map(|span| self.known[&body(&file, span)].clone()).collect(),
            };
            let has_to_go = rows.as_ref().is_none_or(|rows| rows.iter().any(|rows| !rows.is_empty()));
            (Holder { file, rows }, has_to_go)
        };
        Ok(files.into_iter().map(holder).collect())
    }
}
