//! `changes`: what a copy of a table from an earlier commit must apply to equal the table now.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::context::Context;
use crate::history::commit_diff::CommitDiff;
use crate::history::key_join::{self, Paired};
use crate::history::{Rows, change_rows};
use crate::model::{Error, ErrorKind, Location, Result};
use crate::parallel::in_order;
use crate::storage::Scratch;
use crate::table::{self, COMMIT_VERSION, Contents, StandIns, Table};

/// What remembering one row's commit costs.
const ROW_BYTES: usize = 40;

pub struct Changes {
    /// The net change of each row, deletes first where an id has both.
    pub rows: Rows,
    /// The commit that the copy then equals.
    pub version: u64,
}

pub fn run(table: &Location, since: u64, ctx: &Context) -> Result<Changes> {
    let table = Table::require(&ctx.stores.place(table)?)?;
    let version = table.version;
    if since > version {
        return Err(Error::refused(format!("the table has no commit {since}; its latest is {version}")));
    }
    table::check_change_columns(&table.contents.schema)?;
    let scratch = ctx.scratch();
    let stand_ins = StandIns::since(&table, since)?;
    let differ = |earlier: &Contents, later: &Contents| CommitDiff::open(earlier, later, &stand_ins, &scratch);
    let earlier = Table::open_at(&table.place, since);
    let diff =
        earlier.and_then(|earlier| differ(&earlier.contents, &table.contents)).map_err(|error| match error.kind {
            ErrorKind::Refused => too_old(since, version).details([error.message]),
            _ => error,
        })?;
    let commits = last_commits(&table, since, &differ, &scratch)?;

    let layout = diff.layout().clone();
    let numbered = Arc::new(Field::new(COMMIT_VERSION, DataType::Int64, false));
    let fields = change_rows::schema(&layout.schema).fields().iter().cloned().chain([numbered]).collect_vec();
    let schema: SchemaRef = Schema::new(fields).into();
    let output = schema.clone();
    let batches = in_order(1, &ctx.budget, move |_, emit| {
        let emit = |paired| {
            let rows = change_rows::labelled(paired)?;
            let commits = id_hashes(&rows, layout.scd_id).map(|id| *commits.get(&id).unwrap_or(&version) as i64);
            let commits: ArrayRef = Arc::new(Int64Array::from_iter_values(commits));
            emit(RecordBatch::try_new(output.clone(), [rows.columns(), &[commits]].concat())?)
        };
        let mut inserts = Vec::new();
        diff.run(&mut |paired| match paired {
            Paired::OnlyAfter(rows) => key_join::keep(&rows, &scratch).map(|kept| inserts.push(kept)),
            paired => emit(paired),
        })?;
        key_join::restored(inserts).try_for_each(|rows| emit(Paired::OnlyAfter(rows?)))
    });
    Ok(Changes { rows: Rows::new(schema, Box::new(batches)), version })
}

fn too_old(since: u64, latest: u64) -> Error {
    Error::refused(format!("commit {since} is too old to tell the changes since: its log entry or files are gone"))
        .hint(format_args!("copy the whole table as of commit {latest}, and go on with `--since {latest}`"))
}

fn id_hashes(rows: &RecordBatch, column: usize) -> impl Iterator<Item = u64> {
    rows.column(column).as_string_view().iter().map(|id| xxh3_64(id.unwrap_or_default().as_bytes()))
}

/// The last commit that changed each row, by a hash of its id. Where that cannot be told, a row counts as the latest commit's.
fn last_commits(
    table: &Table,
    since: u64,
    differ: &dyn Fn(&Contents, &Contents) -> Result<CommitDiff>,
    scratch: &Scratch,
) -> Result<HashMap<u64, u64>> {
    let mut commits = HashMap::new();
    let mut later = table.contents.clone();
    // Newest first, so that what is found before a commit that cannot be read still holds.
    for version in (since + 1..=table.version).rev().filter(|_| table.version > since + 1) {
        let step = Table::open_at(&table.place, version - 1).and_then(|earlier| {
            let diff = differ(&earlier.contents, &later)?;
            diff.run(&mut |paired| {
                let (Paired::OnlyBefore(rows) | Paired::OnlyAfter(rows) | Paired::Both(_, rows)) = paired;
                if commits.len() * ROW_BYTES < scratch.budget().for_tasks() / 4 {
                    id_hashes(&rows, diff.layout().scd_id).for_each(|id| _ = commits.entry(id).or_insert(version));
                }
                Ok(())
            })?;
            Ok(earlier.contents)
        });
        match step {
            Err(error) if error.kind == ErrorKind::Refused => break,
            earlier => later = earlier?,
        }
    }
    Ok(commits)
}
