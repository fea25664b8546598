//! The result of a command that prints rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::columnar::Batches;
use crate::context::Context;
use crate::sql::Scan;

/// Rows that are produced as they are read.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: Batches<'static>,
    /// The columns that a person would sort by, where the rows come in no useful order.
    pub order_by: Vec<usize>,
    /// A column of lists that names, for each row, the columns whose values changed.
    pub changed_columns: Option<usize>,
}

impl Rows {
    pub fn new(schema: SchemaRef, batches: Batches<'static>) -> Self {
        Self { schema, batches, order_by: Vec::new(), changed_columns: None }
    }

    /// Stops reading after `count` rows.
    pub fn first(self, count: usize) -> Self {
        let mut batches = self.batches;
        let mut left = count;
        let limited = std::iter::from_fn(move || {
            let batch = (left > 0).then(|| batches.next())??;
            Some(batch.map(|batch| {
                let rows = batch.num_rows().min(left);
                left -= rows;
                batch.slice(0, rows)
            }))
        });
        Self { batches: Box::new(limited), ..self }
    }

    pub fn all_of(scan: Arc<dyn Scan>, ctx: &Context) -> Self {
        let schema = scan.schema().clone();
        Self::new(schema.clone(), scan.stream((0..schema.fields().len()).collect(), &ctx.budget))
    }
}

impl From<RecordBatch> for Rows {
    fn from(batch: RecordBatch) -> Self {
        Self::new(batch.schema(), Box::new(std::iter::once(Ok(batch))))
    }
}
