//! An open extract, described so that another machine reads the very same parts.
//!
//! Parquet is read there where it lies. Other parts exist only in this process, so they are first written as Parquet.

use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::datatypes::SchemaRef;
use itertools::Itertools;
use parquet::basic::Compression;
use serde::{Deserialize, Serialize};

use super::Extract;
use super::column_conversion::ColumnConversion;
use super::column_names::Expected;
use super::part::{Column, Numbering, Origin, Part, Values};
use crate::columnar::{Encoder, FileWriter, ParquetFile, RowGroup, Span};
use crate::model::{Error, Location, Result};
use crate::parallel::in_parallel;
use crate::storage::{Budget, Object, ObjectVersion, Scratch, StorePath, Stores};
use crate::values::text_format::TextFormat;
use crate::values::times::DateOrder;

/// How many parts are written to one file.
const STAGED_PARTS: usize = 16;

/// It holds names and places, and none of the rows.
#[derive(Serialize, Deserialize)]
pub struct ExtractSpec {
    /// For each column: its key, whether its type is declared, and the order of its dates.
    targets: Vec<(String, bool, Option<DateOrder>)>,
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
struct File {
    url: String,
    version: ObjectVersion,
    origin: Origin,
    /// In the order of their keys.
    columns: Vec<(String, Source)>,
    spans: Vec<Span>,
}

#[derive(Serialize, Deserialize)]
enum Source {
    Column(usize),
    /// The value of a Hive folder.
    Constant(Option<String>),
}

/// Where a part's columns come from, if that is nothing but its Parquet file and that file's path.
fn sources(part: &Part) -> Option<Vec<(String, Source)>> {
    let source = |column: &Column| match &column.values {
        Values::Parquet(index, _) => Some(Source::Column(*index)),
        Values::Constant(value) => Some(Source::Constant(value.as_string_opt::<i32>()?.iter().next()?.map(Into::into))),
        Values::Staged(_) => None,
    };
    part.parquet.as_ref()?;
    part.columns.iter().map(|column| Some((column.expected.key.clone(), source(column)?))).collect()
}

impl Extract {
    /// `is_shared` says whether other machines can read a place, and `new_file` gives one that they can.
    pub fn to_spec(
        &self,
        is_shared: impl Fn(&StorePath) -> bool + Sync,
        new_file: impl Fn() -> StorePath + Sync,
        budget: &Budget,
    ) -> Result<ExtractSpec> {
        let lies_in = |part: usize| {
            let part = &self.parts[part];
            let (file, _) = part.parquet.as_ref()?;
            // An executor gets neither the key of a mask, nor the rows of an erasure.
            let is_unaltered = self
                .targets
                .iter()
                .all(|target| part.column(&target.key).is_none() || part.unaltered(target).is_some());
            (is_shared(&file.object().place) && is_unaltered && sources(part).is_some())
                .then(|| file.object().place.to_string())
        };
        let runs = (0..self.parts.len()).chunk_by(|part| lies_in(*part));
        let runs = runs.into_iter().flat_map(|(url, parts)| {
            let parts = parts.collect_vec();
            let is_in_place = url.is_some();
            let most = if is_in_place { parts.len() } else { STAGED_PARTS };
            parts.chunks(most).map(|parts| (is_in_place, parts.to_vec())).collect_vec()
        });
        let files = in_parallel(runs.collect_vec(), |(is_in_place, parts)| {
            let first = &self.parts[parts[0]];
            let Some(((file, _), columns)) = first.parquet.as_ref().zip(sources(first)).filter(|_| is_in_place) else {
                return self.stage(&parts, &new_file(), budget);
            };
            let spans = parts.iter().filter_map(|part| Some(self.parts[*part].parquet.as_ref()?.1.clone())).collect();
            let Object { place, version } = file.object().clone();
            Ok(File { url: place.to_string(), version, origin: Origin::clone(&first.origin), columns, spans })
        })?;
        let targets = self.targets.iter().map(|target| (target.key.clone(), target.declared, target.date_order));
        Ok(ExtractSpec { targets: targets.collect(), files })
    }

    /// Writes each part as a row group, in the extract's own types.
    fn stage(&self, parts: &[usize], place: &StorePath, budget: &Budget) -> Result<File> {
        let mut writer = FileWriter::create(place, &self.schema, &[], budget)?;
        let mut spans = Vec::new();
        let columns = self.all_columns();
        for (row_group, part) in parts.iter().enumerate() {
            let fields = self.schema.fields().iter();
            let mut encoders = fields.map(|field| Encoder::new(field, Compression::SNAPPY)).collect_vec();
            for batch in self.read(*part, &columns, None)? {
                encoders.iter_mut().zip(batch?.columns()).try_for_each(|(encoder, values)| encoder.push(values))?;
            }
            let rows = self.parts[*part].rows;
            let chunks = encoders.into_iter().map(Encoder::finish).flatten_ok();
            spans.push(Span { row_group, rows: 0..rows, first_row: writer.rows() as u64 });
            writer.append(RowGroup { rows, chunks: chunks.collect::<Result<_>>()?, fingerprints: None })?;
        }
        let written = writer.finish()?;
        (written.durable)()?;
        let columns = self.targets.iter().zip(0..).map(|(target, index)| (target.key.clone(), Source::Column(index)));
        Ok(File {
            url: place.to_string(),
            version: ObjectVersion::of_size(written.size),
            origin: Origin::new(&place.to_string(), TextFormat::default()),
            columns: columns.sorted_by(|a, b| a.0.cmp(&b.0)).collect(),
            spans,
        })
    }
}

impl ExtractSpec {
    /// The extract again. Only the parts that are `wanted` can be read.
    pub fn open(
        &self,
        schema: SchemaRef,
        wanted: impl Fn(usize) -> bool,
        stores: &Stores,
        scratch: &Scratch,
    ) -> Result<Extract> {
        let mut parts = Vec::new();
        for file in &self.files {
            let open =
                || ParquetFile::open(stores.place(&Location::new(&file.url))?.pinned(file.version.clone()), scratch);
            let opened = (parts.len()..parts.len() + file.spans.len()).any(&wanted).then(open).transpose()?;
            let origin = Arc::new(file.origin.clone());
            for span in &file.spans {
                let columns = opened.iter().cartesian_product(&file.columns);
                parts.push(Part {
                    rows: span.rows.len(),
                    origin: origin.clone(),
                    numbering: Numbering::Consecutive("row", span.first_row + 1),
                    parquet: opened.clone().map(|opened| (opened, span.clone())),
                    columns: columns
                        .map(|(opened, (key, source))| column(opened, key, source))
                        .collect::<Result<_>>()?,
                });
            }
        }
        let targets = schema.fields().iter().zip(self.targets.clone()).map(|(field, (key, declared, date_order))| {
            ColumnConversion {
                name: field.name().clone(),
                key,
                data_type: field.data_type().clone(),
                declared,
                date_order,
                has_zone: None,
                mask_key: None,
                hides_values: false,
            }
        });
        Ok(Extract { targets: targets.collect(), schema, parts, unterminated: Vec::new(), absent_masks: Vec::new() })
    }
}

fn column(file: &ParquetFile, key: &str, source: &Source) -> Result<Column> {
    let values = match source {
        Source::Constant(value) => Values::Constant(Arc::new(StringArray::from(vec![value.clone()]))),
        Source::Column(index) => {
            let field =
                file.schema().fields().get(*index).ok_or_else(|| Error::internal("a file has lost a column"))?;
            Values::Parquet(*index, field.data_type().clone())
        }
    };
    Ok(Column::new(Arc::new(Expected { key: key.to_owned(), ..Expected::default() }), values))
}
