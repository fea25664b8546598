//! Taking values out of the Delta log, in place: the bounds of the files that are gone, and other engines' predicates.
//!
//! Nothing that a reader can still use is lost, so this needs no knowledge of what was erased. Files keep their sizes, which
//! engines cache.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{LOG_FOLDER, STATE_FOLDER};
use crate::columnar::{ParquetFile, padded_file};
use crate::model::{Error, ErrorKind, Result};
use crate::parallel::{for_each_request, in_parallel};
use crate::storage::{Object, Scratch, StorePath};

struct Scrubber<'a> {
    /// The paths of the files that are still there.
    present: HashSet<&'a str>,
    kept_bounds: &'a [String],
}

pub fn run(table: &StorePath, kept_bounds: &[String], scratch: &Scratch) -> Result<()> {
    let files = table.list()?;
    let paths = files.iter().map(|file| file.place.relative_to(table));
    let scrubber = Scrubber { present: paths.clone().collect(), kept_bounds };
    let log = paths.filter(|path| path.starts_with(&format!("{LOG_FOLDER}/")) && !path.starts_with(STATE_FOLDER));
    let log = log.map(|path| table.join(path)).filter(|place| !place.name().starts_with('.'));
    let (checkpoints, texts): (Vec<_>, Vec<_>) = log.partition(|place| place.name().ends_with(".parquet"));
    // Spark's `.crc` files are JSON too, and list every data file.
    let texts = texts.iter().filter(|place| place.name().ends_with(".json") || place.name().ends_with(".crc"));
    for_each_request(texts.collect_vec().into_iter(), true, |place| place.edit(|file| scrubber.lines(file)))?;
    in_parallel(&checkpoints, |place| match place.edit(|file| scrubber.checkpoint(file, scratch)) {
        Err(error) if error.kind == ErrorKind::Refused => {
            Err(Error::refused(format!("the checkpoint {place} cannot be scrubbed; delete it"))
                .details([error.message]))
        }
        edited => edited,
    })?;
    Ok(())
}

impl Scrubber<'_> {
    /// `None` if there is nothing to take out.
    fn lines(&self, file: &Object) -> Result<Option<Vec<u8>>> {
        let mut bytes = file.read(0..file.size())?.to_vec();
        let mut has_changed = false;
        for line in bytes.split_mut(|byte| *byte == b'\n') {
            let Ok(mut action) = serde_json::from_slice::<Value>(line) else { continue };
            if self.action(&mut action) {
                let scrubbed = action.to_string();
                let room = line.get_mut(..scrubbed.len()).ok_or_else(|| Error::internal("a scrubbed action grew"))?;
                room.copy_from_slice(scrubbed.as_bytes());
                line[scrubbed.len()..].fill(b' ');
                has_changed = true;
            }
        }
        Ok(has_changed.then_some(bytes))
    }

    /// Says whether it changed anything.
    fn action(&self, value: &mut Value) -> bool {
        if let (Some(path), Some(text)) = (value["path"].as_str(), value["stats"].as_str()) {
            return self.statistics(path, text).map(|scrubbed| value["stats"] = scrubbed.into()).is_some();
        }
        if let Some(Value::Object(parameters)) = value.get_mut("operationParameters") {
            let count = parameters.len();
            let is_condition =
                |name: &str| ["predicate", "where"].iter().any(|word| name.to_lowercase().contains(word));
            parameters.retain(|name, condition| !is_condition(name) || condition == "[]");
            return parameters.len() < count;
        }
        match value {
            Value::Array(items) => items.iter_mut().fold(false, |changed, item| self.action(item) | changed),
            Value::Object(fields) => fields.values_mut().fold(false, |changed, field| self.action(field) | changed),
            _ => false,
        }
    }

    fn is_gone(&self, path: &str) -> bool {
        !self.present.contains(path) && !self.present.contains(percent_decode_str(path).decode_utf8_lossy().as_ref())
    }

    /// `None` if they can stay as they are.
    fn statistics(&self, path: &str, text: &str) -> Option<String> {
        let mut statistics: Value = serde_json::from_str(text).ok().filter(|_| self.is_gone(path))?;
        let mut has_changed = false;
        for name in ["minValues", "maxValues"] {
            if let Some(Value::Object(bounds)) = statistics.get_mut(name) {
                let count = bounds.len();
                bounds.retain(|column, _| self.kept_bounds.contains(column));
                has_changed |= bounds.len() < count;
            }
        }
        has_changed.then(|| statistics.to_string())
    }

    fn checkpoint(&self, object: &Object, scratch: &Scratch) -> Result<Option<Vec<u8>>> {
        let file = ParquetFile::open(object.clone(), scratch)?;
        let mut has_changed = false;
        let mut batches = Vec::new();
        for batch in file.read_all() {
            let batch = batch?;
            let mut fields = Vec::new();
            let mut columns = Vec::new();
            for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                let values = match values.as_struct_opt().filter(|_| ["add", "remove"].contains(&field.name().as_str()))
                {
                    Some(actions) => self.file_actions(actions, &mut has_changed)?,
                    None => values.clone(),
                };
                fields.push(Field::new(field.name(), values.data_type().clone(), field.is_nullable()));
                columns.push(values);
            }
            batches.push(RecordBatch::try_new(Schema::new(fields).into(), columns)?);
        }
        let Some(schema) = batches.first().map(RecordBatch::schema).filter(|_| has_changed) else { return Ok(None) };
        padded_file(schema, batches.into_iter().map(Ok), object.size() as usize).map(Some)
    }

    /// The typed copy of the statistics is optional, and is left out whole.
    fn file_actions(&self, actions: &StructArray, has_changed: &mut bool) -> Result<ArrayRef> {
        let Some(paths) = actions.column_by_name("path") else { return Ok(Arc::new(actions.clone())) };
        let paths = cast(paths, &DataType::Utf8)?;
        let path_at = |row: usize| actions.is_valid(row).then(|| paths.as_string::<i32>().value(row));
        let mut kept = Vec::new();
        for (field, values) in actions.fields().iter().zip(actions.columns()) {
            match field.name().as_str() {
                "stats_parsed" => *has_changed |= (0..actions.len()).filter_map(path_at).any(|path| self.is_gone(path)),
                "stats" => {
                    let texts = cast(values, &DataType::Utf8)?;
                    let scrubbed = texts.as_string::<i32>().iter().enumerate().map(|(row, text)| {
                        let scrubbed = self.statistics(path_at(row)?, text?);
                        *has_changed |= scrubbed.is_some();
                        scrubbed.or(text.map(str::to_owned))
                    });
                    kept.push((field.clone(), cast(&scrubbed.collect::<StringArray>(), field.data_type())?));
                }
                _ => kept.push((field.clone(), values.clone())),
            }
        }
        let (fields, columns): (Vec<_>, Vec<_>) = kept.into_iter().unzip();
        Ok(Arc::new(StructArray::try_new(fields.into(), columns, actions.nulls().cloned())?))
    }
}
