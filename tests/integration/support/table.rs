//! Reading a whole Delta table with the Delta kernel, which shares no code with lakesnap's own reader.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use delta_kernel::Snapshot;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use deltalake::logstore::{StorageConfig, default_logstore};
use object_store::ObjectStore;

use super::RUNTIME;

/// A table as text.
#[derive(Debug, PartialEq)]
pub struct Table {
    pub version: u64,
    pub columns: Vec<String>,
    /// Delta's names for the columns' types.
    pub types: Vec<String>,
    pub properties: HashMap<String, String>,
    /// Sorted. Times read `2024-01-01 09:30:00.12`.
    pub rows: Vec<Vec<Option<String>>>,
}

impl Table {
    pub(super) fn read(store: Arc<dyn ObjectStore>, url: &str) -> Self {
        let log = default_logstore(store.clone(), store, &url.parse().unwrap(), &StorageConfig::default());
        let engine = RUNTIME.block_on(async { log.engine(None) });
        let snapshot = Snapshot::builder_for(url).build(engine.as_ref()).unwrap();
        let mut rows = Vec::new();
        for data in snapshot.clone().scan_builder().build().unwrap().execute(engine).unwrap() {
            let batch = data.try_into_record_batch().unwrap();
            let columns: Vec<_> = batch.columns().iter().map(texts).collect();
            rows.extend((0..batch.num_rows()).map(|row| columns.iter().map(|c| c[row].clone()).collect::<Vec<_>>()));
        }
        rows.sort();
        Self {
            version: snapshot.version(),
            columns: snapshot.schema().fields().map(|field| field.name().clone()).collect(),
            types: snapshot.schema().fields().map(|field| field.data_type().to_string()).collect(),
            properties: snapshot.table_configuration().metadata().configuration().clone(),
            rows,
        }
    }

    /// The columns named in `a,b,c`, as sorted lines of values joined by commas, with NULL as empty.
    #[track_caller]
    pub fn lines(&self, columns: &str) -> Vec<String> {
        let position = |name| self.columns.iter().position(|column| column == name);
        let chosen: Option<Vec<_>> = columns.split(',').map(position).collect();
        let chosen = chosen.unwrap_or_else(|| panic!("{:?} lacks some of {columns}", self.columns));
        let line = |row: &Vec<Option<String>>| {
            chosen.iter().map(|column| row[*column].as_deref().unwrap_or_default()).collect::<Vec<_>>().join(",")
        };
        let mut lines: Vec<_> = self.rows.iter().map(line).collect();
        lines.sort();
        lines
    }
}

fn texts(column: &ArrayRef) -> Vec<Option<String>> {
    let layout = Some("%Y-%m-%d %H:%M:%S%.6f");
    let options = FormatOptions::new().with_timestamp_format(layout).with_timestamp_tz_format(layout);
    let formatter = ArrayFormatter::try_new(column, &options).unwrap();
    let text = |row| {
        let text = formatter.value(row).to_string();
        match column.data_type() {
            arrow::datatypes::DataType::Timestamp(..) => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
            _ => text,
        }
    };
    (0..column.len()).map(|row| column.is_valid(row).then(|| text(row))).collect()
}
