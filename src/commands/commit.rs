//! Committing a change to a table's rows, with its change data feed if the table has one.

use crate::context::Context;
use crate::history::change_rows;
use crate::history::commit_diff::CommitDiff;
use crate::model::{ErrorKind, Result};
use crate::table::{self, ChangeFile, ChangeWriter, Contents, Operation, StandIns, Table, Transaction};

pub fn commit<'a>(transaction: &'a mut Transaction, operation: Operation, ctx: &Context) -> Result<&'a Table> {
    if transaction.contents.has_change_feed() {
        table::check_change_columns(&transaction.contents.schema)?;
        // With no files of changes, readers take the added files for inserts and the removed ones for deletes.
        let base = transaction.base().map(|table| &table.contents).filter(|base| !base.files.is_empty());
        let files = match base.map(|base| write_changes(base, transaction, ctx)).transpose() {
            // Damage to the files that it leaves is one reason for a rollback.
            Err(error) if error.kind == ErrorKind::Refused && matches!(operation, Operation::Rollback) => None,
            files => files?,
        };
        transaction.set_change_files(files);
    }
    transaction.commit(operation)
}

fn write_changes(base: &Contents, transaction: &Transaction, ctx: &Context) -> Result<Vec<ChangeFile>> {
    let diff = CommitDiff::open(base, &transaction.contents, &StandIns::default(), &ctx.scratch())?;
    let mut writer = ChangeWriter::new(change_rows::schema(&diff.layout().schema), transaction.output()?);
    diff.run(&mut |paired| writer.push(&change_rows::labelled(paired)?))?;
    writer.finish()
}
