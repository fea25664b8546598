//! The rows of a model that several others read, kept in scratch space.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::logical_expr::LogicalPlan;

use super::scan::Scan;
use super::session::execute;
use crate::columnar::Batches;
use crate::model::{Micros, Result};
use crate::storage::{Budget, Kept, Scratch};

pub struct StoredRows {
    schema: SchemaRef,
    /// Each is an Arrow stream of one batch.
    batches: Vec<Kept>,
}

impl StoredRows {
    pub fn compute(plan: &LogicalPlan, now: Micros, budget: &Budget) -> Result<Self> {
        let scratch = Scratch::new(budget);
        let (schema, batches) = execute(plan, now, budget)?;
        let keep = |batch: Result<RecordBatch>| {
            // A view of a few strings holds on to all that were read with them.
            let compact =
                |column: &ArrayRef| column.as_string_view_opt().map_or(column.clone(), |text| Arc::new(text.gc()));
            let batch = batch?;
            let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
            writer.write(&RecordBatch::try_new(batch.schema(), batch.columns().iter().map(compact).collect())?)?;
            scratch.keep(writer.into_inner()?.into())
        };
        Ok(Self { schema, batches: batches.map(keep).collect::<Result<_>>()? })
    }
}

impl Scan for StoredRows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn parts(&self) -> usize {
        self.batches.len()
    }

    fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>> {
        let kept = &self.batches[part];
        let reader = StreamReader::try_new(Cursor::new(kept.read(0..kept.size())?), Some(columns.to_vec()))?;
        Ok(Box::new(reader.map(|batch| Ok(batch?))))
    }
}
