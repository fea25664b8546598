//! Committing a change to a table's rows, with its change data feed if the table has one.

use arrow::array::{RecordBatch, new_null_array};

use crate::context::Context;
use crate::history::change_rows;
use crate::history::commit_diff::CommitDiff;
use crate::history::key_join::Paired;
use crate::model::{ErrorKind, Result};
use crate::table::{self, ChangeFile, ChangeWriter, Contents, DataFile, Layout, Operation, Table, Transaction};

pub fn commit<'a>(transaction: &'a mut Transaction, operation: Operation, ctx: &Context) -> Result<&'a Table> {
    if transaction.contents.has_change_feed() {
        table::check_change_columns(&transaction.contents.schema)?;
        // With no files of changes, readers take the added files for inserts and the removed ones for deletes.
        let base = transaction.base().map(|table| &table.contents).filter(|base| !base.files.is_empty());
        let files = match base.map(|base| write_changes(base, transaction, operation, ctx)).transpose() {
            // Damage to the files that it leaves is one reason for a rollback.
            Err(error) if error.kind == ErrorKind::Refused && matches!(operation, Operation::Rollback) => None,
            files => files?,
        };
        transaction.set_change_files(files);
    }
    transaction.commit(operation)
}

fn write_changes(
    base: &Contents,
    transaction: &Transaction,
    operation: Operation,
    ctx: &Context,
) -> Result<Vec<ChangeFile>> {
    let scratch = ctx.scratch();
    let open = |file: &_, schema: &_| DataFile::open(file, schema, &scratch);
    let diff = CommitDiff::open(base, &transaction.contents, &open, &scratch)?;
    let mut writer = ChangeWriter::new(change_rows::schema(&diff.layout().schema), transaction.output()?);
    diff.run(&mut |paired| {
        let paired = match (paired, operation) {
            (Paired::OnlyBefore(rows), Operation::Erase) => Paired::OnlyBefore(only_ids(&rows, diff.layout())?),
            (paired, _) => paired,
        };
        writer.push(&change_rows::labelled(paired)?)
    })?;
    writer.finish()
}

fn only_ids(rows: &RecordBatch, layout: &Layout) -> Result<RecordBatch> {
    let columns = rows.columns().iter().enumerate().map(|(column, values)| match column == layout.scd_id {
        true => values.clone(),
        false => new_null_array(values.data_type(), values.len()),
    });
    Ok(RecordBatch::try_new(rows.schema(), columns.collect())?)
}
