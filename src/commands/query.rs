//! `query`, and `show` of a model: SQL over a project's snapshots, sources and models.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};

use crate::context::Context;
use crate::history::Rows;
use crate::history::relations::{Opener, Pick};
use crate::model::{Micros, Query, Result, normal_name};

/// With `as_of`, each series stands for its newest extract up to then, and `now()` is that moment.
pub fn run(query: &Query, as_of: Option<Micros>, ctx: &Context) -> Result<Rows> {
    let (schema, batches) = Opener::new(ctx, &Pick { as_of, ..Pick::default() }).run(query)?;
    let schema = Arc::new(with_distinct_names(&schema));
    let renamed = schema.clone();
    let rename = move |batch: Result<RecordBatch>| {
        let (_, columns, rows) = batch?.into_parts();
        let rows = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(renamed.clone(), columns, &rows)?)
    };
    Ok(Rows::new(schema, Box::new(batches.map(rename))))
}

/// A join can give two columns one name, of which a reader of JSON or Parquet would keep only one.
fn with_distinct_names(schema: &Schema) -> Schema {
    let mut taken = HashSet::new();
    let distinct = schema.fields().iter().map(|field| {
        let mut name = field.name().clone();
        let mut copies = 1;
        while !taken.insert(normal_name(&name)) {
            copies += 1;
            name = format!("{}_{copies}", field.name());
        }
        Field::new(name, field.data_type().clone(), true)
    });
    Schema::new(distinct.collect::<Vec<_>>())
}
