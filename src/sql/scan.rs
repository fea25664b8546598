//! The tables that SQL reads, and how DataFusion is given their rows.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use itertools::Itertools;

use crate::columnar::Batches;
use crate::model::{Micros, Result};
use crate::parallel::{ITEM_BYTES, in_order};
use crate::runtime;
use crate::storage::Budget;

/// A reader may stop at any row, so only this many parts are fetched before it needs them.
const PARTS_AHEAD_PER_THREAD: usize = 8;

/// Rows that can be read a part at a time, from any thread, as often as needed.
pub trait Scan: Send + Sync + 'static {
    fn schema(&self) -> &SchemaRef;

    fn parts(&self) -> usize;

    /// `columns` may be empty, when only the number of rows counts.
    fn read(&self, part: usize, columns: &[usize]) -> Result<Batches<'_>>;

    /// Starts to fetch from an object store what [`Self::read`] will need.
    fn prefetch(&self, _part: usize, _columns: &[usize]) {}

    /// Frees what was fetched of a part.
    fn forget(&self, _part: usize) {}

    /// Whether a column of timestamps has a time zone in the warehouse, if that is known.
    fn has_zone(&self, _column: usize) -> Option<bool> {
        None
    }

    /// The source table as it was at `time`, if these rows are its history.
    fn as_of(&self, _time: Micros) -> Result<Option<Arc<dyn Scan>>> {
        Ok(None)
    }
}

impl dyn Scan {
    /// Every part in order, decoded on all cores.
    pub fn stream(self: Arc<Self>, columns: Vec<usize>, budget: &Budget) -> Batches<'static> {
        let parts = self.parts();
        let ahead = PARTS_AHEAD_PER_THREAD * runtime::threads();
        (0..ahead.min(parts)).for_each(|part| self.prefetch(part, &columns));
        // Batches travel in groups of one weight, so that workers can be whole parts ahead on narrow columns.
        let groups = in_order(parts, budget, move |part, emit| {
            if part + ahead < parts {
                self.prefetch(part + ahead, &columns);
            }
            let mut group = Vec::new();
            let mut bytes = 0;
            for batch in self.read(part, &columns)? {
                let batch = batch?;
                bytes += batch.get_array_memory_size();
                group.push(batch);
                if bytes >= ITEM_BYTES / 2 {
                    emit(std::mem::take(&mut group))?;
                    bytes = 0;
                }
            }
            self.forget(part);
            emit(group)
        });
        Box::new(groups.flatten_ok())
    }
}

/// Some columns of a [`Scan`], as one ordered stream.
#[derive(Clone)]
pub struct Provider {
    scan: Arc<dyn Scan>,
    columns: Vec<usize>,
    schema: SchemaRef,
    budget: Budget,
}

impl Provider {
    pub fn new(scan: Arc<dyn Scan>, budget: &Budget) -> Self {
        // DataFusion fails on some plans whose fields have metadata.
        let fields =
            scan.schema().fields().iter().map(|field| field.as_ref().clone().with_metadata(Default::default()));
        let schema = Arc::new(Schema::new(fields.collect_vec()));
        Self { scan, columns: (0..schema.fields().len()).collect(), schema, budget: budget.clone() }
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").field("schema", &self.schema).finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.unwrap_or(&self.columns).clone();
        let schema = Arc::new(self.schema.project(&columns)?);
        let stream = Arc::new(Self { columns, schema: schema.clone(), ..self.clone() });
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![stream], None, [], false, limit)?))
    }
}

impl PartitionStream for Provider {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.schema.clone(), 1);
        let sender = stream.tx();
        let Self { scan, columns, schema, budget } = self.clone();
        stream.spawn_blocking(move || {
            for batch in scan.stream(columns, &budget) {
                let batch = batch?;
                let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                let batch = RecordBatch::try_new_with_options(schema.clone(), batch.into_parts().1, &rows)?;
                if sender.blocking_send(Ok(batch)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        stream.build()
    }
}
