//! `erase`: remove every version of some keys, or some of their columns, from all that lies under a table.
//!
//! New masks and `keep_history` take values out in the same way, through an [`Eraser`].

mod chosen_keys;
mod eraser;
mod folder;

use arrow::array::RecordBatch;
use itertools::Itertools;
use serde::Serialize;

pub use self::chosen_keys::{read_key_file, read_key_stream};
pub use self::eraser::{Eraser, commit_and_purge};
use crate::context::Context;
use crate::engine::erasure::{ColumnErasure, KeyErasure, KeyNotes, Redaction};
use crate::engine::{self, CompiledRules, ErasedKeys};
use crate::model::{Error, Result, same_name};
use crate::sql::Expression;
use crate::storage::StorePath;
use crate::table::{Erasure, ErasureKind, Table, Transaction};
use crate::values::text_format::TextFormat;
use crate::values::types;

#[derive(Default)]
pub struct Request {
    /// As they are written on the command line.
    pub keys: Vec<String>,
    pub key_file: Option<RecordBatch>,
    /// SQL that picks the keys of which any version matches.
    pub condition: Option<String>,
    /// Only these are erased, unless there are none.
    pub columns: Vec<String>,
    pub is_forever: bool,
    pub dry_run: bool,
}

/// The receipt, which holds no value.
#[derive(Debug, Default, Serialize)]
pub struct Erased {
    /// How many keys were asked for or picked, and how many of them the table had.
    pub keys: usize,
    pub keys_found: usize,
    /// The versions that were removed, or that lost a value.
    pub versions: u64,
    pub columns: Vec<String>,
    pub forever: bool,
    /// The data files that held them, in the table or left from its earlier commits.
    pub files: Vec<String>,
    /// The commit that was made. There is none in a dry run, or if no key was picked.
    pub version: Option<u64>,
    /// The files in the table's folder that are no part of it, and were left alone.
    pub not_searched: Vec<String>,
    /// Copies that lakesnap cannot remove.
    pub remaining: Vec<&'static str>,
}

const REMAINING: [&str; 4] = [
    "the source's extracts, which lakesnap never changes",
    "backups, and a bucket's old object versions and unfinished uploads",
    "tables and files that were made from this one",
    "the table, as a salted hash of each key, and as the versions' ids until the commits that had them expire",
];

pub fn run(place: &StorePath, request: &Request, ctx: &Context) -> Result<Erased> {
    let (erased, version) =
        commit_and_purge(place, request.dry_run, ctx, |table, erasure| prepare(table, erasure, request, ctx))?;
    Ok(Erased { version, remaining: REMAINING.into(), ..erased })
}

fn prepare(
    table: &Table,
    mut erasure: Erasure,
    request: &Request,
    ctx: &Context,
) -> Result<(Erased, Option<Transaction>)> {
    let Table { place, contents, .. } = table;
    let mut transaction = Transaction::update(table.clone(), ctx.now)?;
    let compiled = CompiledRules::for_table(contents)?;
    let layout = &compiled.layout;
    let name = |column: &usize| layout.schema.field(*column).name().clone();
    let columns = erasable_columns(&request.columns, &compiled)?;
    let keys = chosen_keys::choose(request, contents, ctx)?;
    let mut erased =
        Erased { columns: columns.iter().map(name).collect(), forever: request.is_forever, ..Erased::default() };
    erased.keys = keys.iter().len();
    if erased.keys == 0 {
        return Ok((erased, None));
    }

    let mut state = contents.state.clone();
    engine::upgrade_erased_keys(&mut state, contents, place)?;
    let of_format_1 = state.erasures(place)?.into_iter().filter(|earlier| earlier.versions.is_none()).collect_vec();
    let of_format_1 = ErasedKeys::new(of_format_1.iter(), &compiled, &state, TextFormat::default())?;
    // Format 1 left values in the log and in dictionaries, which erasing such a key again takes out.
    let was_there = keys.iter().any(|key| !of_format_1.of(&compiled, key).is_empty());
    let of_keys = KeyErasure::new(&compiled, &keys);
    let of_columns = ColumnErasure { keys: &of_keys, columns: &columns };
    let redaction: &dyn Redaction = if columns.is_empty() { &of_keys } else { &of_columns };
    let eraser = Eraser::of_table(table, &compiled, redaction, was_there, ctx)?;
    erased.keys_found = of_keys.keys_found();
    erased.versions = eraser.versions();
    erased.files = eraser.files().iter().map(|file| file.place.relative_to(place).to_owned()).collect();
    erased.not_searched.clone_from(&eraser.not_searched);
    if request.dry_run {
        return Ok((erased, None));
    }

    erasure.kind = if columns.is_empty() { ErasureKind::Keys } else { ErasureKind::Columns };
    erasure.keys = erased.keys as u64;
    erasure.columns.clone_from(&erased.columns);
    erasure.is_forever = request.is_forever || !columns.is_empty();
    erasure.until = state.as_of.map_or(ctx.now, |last| last.max(ctx.now));
    erasure.hashes = engine::hash_keys(keys.iter(), &compiled, &mut state);
    if columns.is_empty() {
        let notes = KeyNotes::dropping(keys.iter().map(|key| compiled.key_digest(key)));
        notes.apply(&mut state, &compiled, place, transaction.output()?)?;
    }
    transaction.contents.state = state;
    eraser.replace_files(&mut transaction, &compiled, &erasure)?;
    let kept = layout.all_columns().into_iter().filter(|column| !columns.is_empty() && !columns.contains(column));
    eraser.conclude(&mut transaction, erasure, kept.map(|column| name(&column)).collect())?;
    Ok((erased, Some(transaction)))
}

/// Refuses a column that the history rests on.
fn erasable_columns(names: &[String], compiled: &CompiledRules) -> Result<Vec<usize>> {
    let layout = &compiled.layout;
    let column = |name: &String| {
        let column = types::find_field(layout.schema.fields(), name).ok_or_else(|| {
            Error::config(format!("the table has no column `{name}`")).hint(format_args!(
                "its columns are {}",
                layout.data.iter().map(|column| layout.schema.field(*column).name()).join(", ")
            ))
        })?;
        let reads = |part: &Expression| part.inputs.fields().iter().any(|field| same_name(field.name(), name));
        let setting = compiled.key.iter().any(reads).then_some("`unique_key`");
        let setting = setting.or(compiled.scope.iter().any(reads).then_some("`delete_scope`"));
        let cause = match setting.or(compiled.setting_that_reads(name)) {
            Some(setting) => format!("{setting} reads it"),
            None if !layout.data.contains(&column) => "it is a meta column".to_owned(),
            None => return Ok(column),
        };
        Err(Error::config(format!("`{name}` cannot be erased on its own, since {cause}"))
            .hint("leave it out of `--columns`, or erase the whole keys"))
    };
    names.iter().map(column).process_results(|columns| columns.unique().collect())
}
