//! Copies of a table that are kept up to date by `changes`, and by Delta's change data feed.

use std::collections::BTreeMap;

use arrow::array::{Array, RecordBatch};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

use super::fixture::Fixture;
use crate::commands::changes;
use crate::model::Result;
use crate::table::{DataFile, Table};

/// The values that are not NULL, so that a column which comes or goes makes no difference.
type Row = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Copy {
    /// By id.
    rows: BTreeMap<String, Row>,
    version: u64,
}

fn rows_of(batch: &RecordBatch) -> Vec<Row> {
    let mut rows = vec![Row::new(); batch.num_rows()];
    let options = FormatOptions::new().with_timestamp_tz_format(Some("%s%.6f"));
    for (field, values) in batch.schema().fields().iter().zip(batch.columns()) {
        let text = ArrayFormatter::try_new(values, &options).unwrap();
        for (index, row) in rows.iter_mut().enumerate().filter(|(index, _)| values.is_valid(*index)) {
            row.insert(field.name().clone(), text.value(index).to_string());
        }
    }
    rows
}

pub fn batches_of(fixture: &Fixture, table: &Table) -> Vec<RecordBatch> {
    let layout = table.contents.layout().unwrap();
    let mut batches = Vec::new();
    for entry in &table.contents.files {
        let file = DataFile::open(entry, &layout.schema, &fixture.context().scratch()).unwrap();
        let spans = file.spans.iter().flat_map(|span| file.read_remaining(span, &layout.all_columns()).unwrap());
        batches.extend(spans.map(Result::unwrap));
    }
    batches
}

impl Copy {
    pub fn of(fixture: &Fixture) -> Self {
        let table = fixture.table().unwrap();
        let rows =
            batches_of(fixture, &table).iter().flat_map(rows_of).map(|row| (row["dbt_scd_id"].clone(), row)).collect();
        Self { rows, version: table.version }
    }

    /// An erased row holds only its id. Any other must be just as the copy has it.
    fn apply(&mut self, mut row: Row) {
        let kind = row.remove("_change_type").unwrap();
        let id = row["dbt_scd_id"].clone();
        match kind.as_str() {
            "insert" | "update_postimage" => assert_eq!(self.rows.insert(id, row), None, "{kind}"),
            _ => {
                let held = self.rows.remove(&id).expect("the copy has what is deleted or updated");
                assert!(
                    row.iter().all(|(column, value)| held.get(column) == Some(value)),
                    "{kind} of {row:?}, not {held:?}"
                );
            }
        }
    }

    pub fn follow_changes(&mut self, fixture: &Fixture) -> Result<()> {
        let changes = changes::run(&fixture.snapshot.table, self.version, &fixture.context())?;
        for batch in changes.rows.batches {
            for mut row in rows_of(&batch?) {
                let version: u64 = row.remove("_commit_version").unwrap().parse().unwrap();
                assert!(self.version < version && version <= changes.version);
                self.apply(row);
            }
        }
        self.version = changes.version;
        Ok(())
    }

    /// Reads the files that the log names, and none of lakesnap's own state.
    pub fn follow_feed(&mut self, fixture: &Fixture) {
        let table = fixture.table().unwrap();
        for version in self.version + 1..=table.version {
            let commit = table.place.join(&format!("_delta_log/{version:020}.json")).read().unwrap().unwrap();
            let actions: Vec<Value> =
                serde_json::Deserializer::from_slice(&commit).into_iter().map(Result::unwrap).collect();
            let files: Vec<_> = actions.iter().filter_map(|action| action.get("cdc")).collect();
            let changes_rows = actions
                .iter()
                .any(|action| action["add"]["dataChange"] == true || action["remove"]["dataChange"] == true);
            assert_eq!(changes_rows, !files.is_empty(), "commit {version}");
            for file in files {
                let bytes = table.place.join(file["path"].as_str().unwrap()).read().unwrap().unwrap();
                assert_eq!(file["size"], bytes.len());
                let batches = ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap();
                batches.flat_map(|batch| rows_of(&batch.unwrap())).for_each(|row| self.apply(row));
            }
        }
        self.version = table.version;
    }
}
