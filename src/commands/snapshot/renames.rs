//! Columns that the source renames: noticing a rename that would hide values, and joining two columns that were one.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, make_comparator};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, is_not_null};
use arrow::datatypes::{DataType, Schema};
use itertools::Itertools;

use super::definition::leaves;
use super::schema_evolution::Evolution;
use crate::columnar::Batches;
use crate::context::Context;
use crate::engine::{self, CompiledRules};
use crate::extract::Extract;
use crate::history::Rows;
use crate::history::key_join::{Paired, Pairing, differences};
use crate::history::keys::KeyParts;
use crate::history::version_scan::{Filter, LATEST, Versions};
use crate::model::{ColumnSpec, Error, ExtractKind, Input, Result, Rules, Snapshot, Strategy, same_name};
use crate::table::{Contents, DataFile, Layout, Transaction, open_each};
use crate::values::column_notes;
use crate::values::{cast, types};

/// A column holds another's values if it differs from it this many times less often than it would by chance.
const AGREEMENT_FACTOR: u64 = 4;
/// So many pairs of columns are compared at most.
const MOST_PAIRS: usize = 10_000;

fn specs(snapshot: &Snapshot) -> impl Iterator<Item = &ColumnSpec> {
    leaves(&snapshot.input).0.into_iter().flat_map(|source| &source.columns)
}

/// A column's name, and then the others that `aliases` gives it.
pub fn spellings(snapshot: &Snapshot, name: &str) -> Vec<String> {
    let spec = specs(snapshot).find(|spec| spec.names().any(|other| same_name(other, name)));
    let others = spec.into_iter().flat_map(ColumnSpec::names).filter(|other| !same_name(other, name));
    std::iter::once(name.to_owned()).chain(others.cloned()).collect()
}

/// The pairs of a column that the extract lacks and one that may have taken its place unnoticed.
///
/// A column that decides a change is left out: every row with a value in it gets a new version, so none is hidden. So
/// are the `original` columns, those of the table's first extract.
pub fn candidates(
    snapshot: &Snapshot,
    compiled: &CompiledRules,
    evolution: &Evolution,
    original: &[String],
    unsettled: &[(String, String)],
) -> Vec<(String, String)> {
    let compares = snapshot.rules.strategy == Strategy::Check && snapshot.rules.extract == ExtractKind::Full;
    let is_checked = |name: &String| compares && compiled.checked.iter().any(|checked| checked.name == *name);
    let is_listed = |name: &String| specs(snapshot).any(|spec| same_name(&spec.name, name));
    let present = evolution.fields.iter().map(|field| field.name()).filter(|name| !evolution.absent.contains(name));
    let pairs =
        present.filter(|name| !is_checked(name) && !original.contains(name)).cartesian_product(&evolution.absent);
    // The new column may have come before the old one went, or after.
    let is_unsettled = |new: &String, old: &String| unsettled.iter().any(|pair| (&pair.0, &pair.1) == (old, new));
    let recent = pairs.filter(|(new, old)| {
        evolution.added.contains(new) || evolution.dropped.contains(old) || is_unsettled(new, old)
    });
    let unexplained = recent.filter(|(new, old)| !(is_listed(new) && is_listed(old)));
    let likeliest_first = unexplained.sorted_by_key(|(new, _)| !evolution.added.contains(new));
    likeliest_first.take(MOST_PAIRS).map(|(new, old)| (old.clone(), new.clone())).collect()
}

/// How often a pair of columns agrees, among the rows where either has a value.
#[derive(Clone, Copy, Default)]
struct Agreement {
    rows: u64,
    unequal: u64,
    /// How often they differ when the new column is taken from another row. Flags that are mostly false seldom do.
    unequal_by_chance: u64,
    /// In how many rows the new column has a value.
    filled: u64,
}

impl Agreement {
    fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.unequal += other.unequal;
        self.unequal_by_chance += other.unequal_by_chance;
        self.filled += other.filled;
    }

    fn shows_rename(self) -> bool {
        self.filled > 0 && self.unequal * AGREEMENT_FACTOR <= self.unequal_by_chance.min(self.rows)
    }
}

/// Refuses an extract in which a new column holds the values that the live versions have in an old one.
///
/// `stored` has the columns that the table would have after it. Gives the pairs of which the extract says nothing.
pub fn check(
    candidates: &[(String, String)],
    extract: &Extract,
    stored: &Arc<Contents>,
    is_sql: bool,
    ctx: &Context,
) -> Result<Vec<(String, String)>> {
    let scratch = ctx.scratch();
    let layout = stored.layout()?;
    let rules = &stored.state.rules;
    let key = KeyParts::new(rules, &stored.schema)?;
    let time = rules.updated_at.iter().filter_map(|text| types::find_field(extract.schema().fields(), text)).next();
    let time = time.map(|column| extract.schema().field(column).name());
    let key_names = key.columns().iter().map(|column| stored.schema.field(*column).name());
    let needed =
        candidates.iter().flat_map(|(old, new)| [old, new]).chain(key_names).chain(time).unique().collect_vec();
    let positions = |schema: &Schema| needed.iter().filter_map(|name| schema.index_of(name).ok()).collect_vec();

    let live = Versions::scan(stored, Filter::ValidAt(LATEST), &positions(&layout.schema), &scratch)?;
    let columns = positions(extract.schema());
    let extracted = (0..extract.parts().len()).map(|part| extract.read(part, &columns, None));
    let zone = stored.state.timezone.unwrap_or(chrono_tz::UTC);
    let count = |paired: Paired| match paired {
        Paired::Both(before, after) => agreements(candidates, time, &before, &after, zone),
        _ => Ok(Vec::new()),
    };
    let mut totals = vec![[Agreement::default(); 2]; candidates.len()];
    Pairing { key: &|batch| key.of(batch), work: &count, scratch: &scratch }.run(
        Rows::all_of(live, ctx).batches,
        Box::new(extracted.flatten_ok().map(|batch| batch?)),
        &mut |found| {
            totals.iter_mut().flatten().zip(found.into_iter().flatten()).for_each(|(total, more)| total.add(more));
            Ok(())
        },
    )?;

    // A row that has changed may have changed in this column, so the others say more.
    let telling = totals.iter().map(|[unchanged, changed]| if unchanged.filled > 0 { *unchanged } else { *changed });
    let renamed = candidates.iter().zip(telling.clone()).filter(|(_, found)| found.shows_rename());
    let best_first = renamed.sorted_by_key(|(_, found)| found.unequal).map(|(pair, _)| pair);
    let renamed = best_first.unique_by(|(old, _)| old).unique_by(|(_, new)| new).collect_vec();
    if renamed.is_empty() {
        let unsettled = candidates.iter().zip(telling).filter(|(_, found)| found.filled == 0);
        return Ok(unsettled.map(|(pair, _)| pair.clone()).collect());
    }
    let quoted = |name: &String| match name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
        true => name.clone(),
        false => serde_json::Value::from(name.as_str()).to_string(),
    };
    let lines = renamed.iter().map(|(old, new)| format!("- {{name: {}, aliases: [{}]}}", quoted(old), quoted(new)));
    let in_sql = if is_sql { ", or if the SELECT names the column, give it the old name with `as`" } else { "" };
    let renames = renamed.iter().map(|(old, new)| format!("`{old}` to `{new}`")).join(", ");
    Err(Error::refused(format!("it renames {renames}, which would hide the values of every row that does not change"))
        .details(lines)
        .hint(format_args!(
            "nothing was written; add that under the source's `columns`{in_sql}; if the columns are unrelated, list each \
             there as an entry of its own"
        )))
}

/// For each pair, its agreement in the rows whose `time` stands still, and in the others.
fn agreements(
    candidates: &[(String, String)],
    time: Option<&String>,
    before: &RecordBatch,
    after: &RecordBatch,
    zone: chrono_tz::Tz,
) -> Result<Vec<[Agreement; 2]>> {
    let times =
        |batch: &RecordBatch| time.and_then(|name| batch.column_by_name(name)).cloned().into_iter().collect_vec();
    let has_moved = differences(&times(before), &times(after))?.pop();
    let agreement = |(old, new): &(String, String)| {
        let mut found = [Agreement::default(); 2];
        let column = |batch: &RecordBatch, name| batch.schema().index_of(name).map(|at| batch.column(at).clone());
        let old_values = column(before, old)?;
        let already_stored = column(before, new)?;
        let new_values = column(after, new)?;
        let converted = cast::lossless_or_null(&new_values, old_values.data_type(), zone, drop)?;
        let compare = make_comparator(&old_values, &converted, SortOptions::default())?;
        let at_stake =
            |row: &usize| already_stored.is_null(*row) && (old_values.is_valid(*row) || new_values.is_valid(*row));
        let rows = before.num_rows();
        for row in (0..rows).filter(at_stake) {
            let has_changed = has_moved.as_ref().is_some_and(|moved| moved[row]);
            found[usize::from(has_changed)].add(Agreement {
                rows: 1,
                unequal: (old_values.is_null(row) || compare(row, row).is_ne()).into(),
                unequal_by_chance: compare(row, (row + ((rows / 2) | 1)) % rows).is_ne().into(),
                filled: new_values.is_valid(row).into(),
            });
        }
        Ok(found)
    };
    candidates.iter().map(agreement).collect()
}

/// The stored columns that `aliases` say are one. The first of each group is the one that stays.
pub fn split_columns(snapshot: &Snapshot, contents: &Contents) -> Vec<Vec<usize>> {
    let stored = |spec: &ColumnSpec| {
        spec.names().filter_map(|name| types::find_field(contents.schema.fields(), name)).unique().collect_vec()
    };
    // SQL may select both names from different sources, and then neither has gone.
    let has_one_gone = |group: &Vec<usize>| {
        matches!(snapshot.input, Input::Source(_))
            || group.iter().any(|column| contents.state.absent_columns.contains(contents.schema.field(*column).name()))
    };
    specs(snapshot).map(stored).filter(|group| group.len() > 1 && has_one_gone(group)).unique().collect()
}

/// Rewrites the table with each of the `groups` of columns as one, and describes that.
pub fn join(transaction: &mut Transaction, groups: &[Vec<usize>], rules: &Rules, ctx: &Context) -> Result<Vec<String>> {
    let scratch = ctx.scratch();
    let contents = &transaction.contents;
    let stored = &contents.schema;
    let name = |column: &usize| stored.field(*column).name();
    let gone = groups.iter().flat_map(|group| &group[1..]).collect_vec();
    let group_of =
        |column: usize| groups.iter().find(|group| group[0] == column).cloned().unwrap_or_else(|| vec![column]);
    let sources = (0..stored.fields().len()).filter(|column| !gone.contains(&column)).map(group_of).collect_vec();
    let fields = sources.iter().map(|group| {
        let typed = group.iter().map(|column| stored.field(*column)).filter(|field| !column_notes::is_untyped(field));
        let widest = typed.cloned().reduce(|field, other| {
            let wider = types::widen(field.data_type(), other.data_type());
            field.with_data_type(wider.unwrap_or(DataType::Utf8View))
        });
        widest.unwrap_or_else(|| stored.field(group[0]).clone()).with_name(name(&group[0]))
    });
    let schema = Arc::new(Schema::new(fields.collect_vec()));
    let layout = Layout::of(&schema, &contents.state.rules)?;
    let compiled = CompiledRules::for_stored(&layout, rules)?;
    let zone = contents.state.timezone.unwrap_or(chrono_tz::UTC);

    let join_rows = |batch: Result<RecordBatch>| {
        let batch = batch?;
        let columns = sources.iter().zip(schema.fields()).map(|(group, field)| {
            joined(&batch, group, field.data_type(), zone)?.ok_or_else(|| {
                let names = group.iter().map(name).join("` and `");
                Error::refused(format!(
                    "`aliases` makes one column of `{names}`, but the table has other values in each"
                ))
                .hint("nothing was written; take the alias out, and they stay two columns")
            })
        });
        Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
    };
    let files = open_each(&contents.files, |file| DataFile::open(file, stored, &scratch))?;
    let spans = files.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span))).collect();
    let rows = files.iter().map(|file| file.rows() as usize).sum();
    let all_columns = (0..stored.fields().len()).collect_vec();
    let written = engine::write_versions(
        &compiled,
        transaction.output()?,
        ctx.tuning.file_rows(rows),
        &ctx.budget,
        spans,
        |(file, span)| Ok(Box::new(file.read_remaining(span, &all_columns)?.map(join_rows)) as Batches),
    )?;

    let described = |group: &Vec<usize>| {
        format!("joined `{}` into `{}`", group[1..].iter().map(name).join("`, `"), name(&group[0]))
    };
    let words = groups.iter().map(described).collect();
    let joined_names = groups.iter().flatten().map(name).cloned().collect_vec();
    // `show` goes by the ledger's names for the columns that each extract had.
    let mut ledger = contents.state.applied(transaction.place())?;
    for known in ledger.iter_mut().flat_map(|applied| &mut applied.columns) {
        if let Some(group) = groups.iter().find(|group| group.iter().any(|column| name(column) == known)) {
            known.clone_from(name(&group[0]));
        }
    }
    let contents = &mut transaction.contents;
    contents.state.replace_ledger(&ledger)?;
    contents.state.absent_columns.retain(|absent| !joined_names.contains(absent));
    contents.schema = schema;
    contents.files = written;
    Ok(words)
}

/// The one value that each row has in a `group` of columns. `None` if a row has two, or one that the type cannot hold.
fn joined(batch: &RecordBatch, group: &[usize], to: &DataType, zone: chrono_tz::Tz) -> Result<Option<ArrayRef>> {
    let mut all: Option<ArrayRef> = None;
    for column in group {
        let Ok(values) = cast::lossless(batch.column(*column), to, zone) else { return Ok(None) };
        let Some(known) = all.replace(values.clone()) else { continue };
        let compare = make_comparator(&known, &values, SortOptions::default())?;
        if (0..values.len()).any(|row| known.is_valid(row) && values.is_valid(row) && compare(row, row).is_ne()) {
            return Ok(None);
        }
        all = Some(zip(&is_not_null(&known)?, &known, &values)?);
    }
    Ok(all)
}
