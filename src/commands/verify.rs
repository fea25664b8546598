//! `verify`: check a stored table against its promises.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Datum, Scalar, StringArray};
use arrow::compute::kernels::cmp::{gt, lt};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use arrow::error::ArrowError;
use itertools::Itertools;
use serde::Serialize;

use crate::columnar::Span;
use crate::context::Context;
use crate::engine::{self, CompiledRules};
use crate::model::{ErrorKind, Result, counted};
use crate::parallel::in_parallel;
use crate::storage::StorePath;
use crate::table::{self, DataFile, FileStatistics, Layout, State, Table};

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub version: u64,
    pub files: usize,
    pub versions: u64,
    pub keys: u64,
    pub live: u64,
    /// Empty for a sound table.
    pub problems: Vec<String>,
    /// One of the problems is one that `repair` deals with.
    #[serde(skip)]
    pub has_damaged_journal: bool,
}

/// With `deep`, every column is decoded to check its statistics; otherwise only those that lakesnap relies on are.
pub fn run(place: &StorePath, deep: bool, ctx: &Context) -> Result<Verdict> {
    let version = table::latest_version(place)?.ok_or_else(|| Table::missing(place))?;
    let (table, damage) = Table::open_unchecked(place, version)?;
    let contents = &table.contents;
    let scratch = ctx.scratch();
    let layout = contents.layout()?;
    let mut compiled = CompiledRules::for_stored(&layout, &contents.state.rules)?;
    compiled.cuts_times = or_problem(table::has_cut_times(contents, &scratch))?.unwrap_or(false);
    let mut problems = Vec::from_iter(damage.map(|damage| damage.message));

    let mut has_damaged_journal = false;
    for journal in contents.state.clone().journals() {
        let problem = or_problem(journal.read_blocks(place, |_| Ok(())))?.err();
        has_damaged_journal |= problem.is_some();
        problems.extend(problem);
    }
    let opened =
        table::open_each(&contents.files, |entry| or_problem(DataFile::open(entry, &contents.schema, &scratch)))?;
    for file in opened.iter().flatten() {
        file.spans.iter().for_each(|span| file.prefetch(span, &layout.all_columns(), false));
    }
    let checked = in_parallel(opened, |opened| match opened {
        Ok(file) => or_problem(check_file(&file, &layout, deep).map(|falsehoods| (falsehoods, file))),
        Err(problem) => Ok(Err(problem)),
    })?;
    let (readable, unreadable): (Vec<_>, Vec<_>) = checked.into_iter().partition_result();
    let (falsehoods, files): (Vec<_>, Vec<_>) = readable.into_iter().unzip();
    problems.extend(unreadable.into_iter().chain(falsehoods.into_iter().flatten()));

    let audit = engine::audit(&compiled, &layout, &files, &scratch)?;
    problems.extend(audit.problems());
    if files.len() == contents.files.len() && !has_damaged_journal {
        problems.extend(against_ledger(&contents.state, audit.live, place)?);
    }
    Ok(Verdict {
        version: table.version,
        files: contents.files.len(),
        versions: audit.versions,
        keys: audit.keys,
        live: audit.live,
        problems,
        has_damaged_journal,
    })
}

/// The ledger says how many keys the last extract left live. An erasure since can only have made them fewer.
fn against_ledger(state: &State, live: u64, place: &StorePath) -> Result<Option<String>> {
    let ledger = state.applied(place)?;
    let Some(last) = ledger.last().filter(|last| Some(last.as_of) == state.as_of && state.events_from.is_none()) else {
        return Ok(None);
    };
    let is_explained = live < last.counts.live && state.erased_in > Some(last.version);
    Ok((live != last.counts.live && !is_explained)
        .then(|| format!("the table has {}, and its ledger says {}", counted(live, "live key"), last.counts.live)))
}

/// Damage is a finding. A store that fails is an error.
fn or_problem<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if error.kind == ErrorKind::Refused => {
            Ok(Err(std::iter::once(error.message).chain(error.details).join(": ")))
        }
        other => other.map(Ok),
    }
}

/// What the log says of the file that is not true.
fn check_file(file: &DataFile, layout: &Layout, deep: bool) -> Result<Vec<String>> {
    for span in &file.spans {
        file.check(span)?;
    }
    let Some(claims) = file.entry.add.stats.as_deref().and_then(FileStatistics::parse) else { return Ok(Vec::new()) };
    let mut untrue = Vec::new();
    if claims.num_records != file.rows() {
        untrue.push(format!("say {} rows where it has {}", claims.num_records, file.rows()));
    }
    // The checksums vouch for a file of our own, so its claims need only follow from its footer.
    let derived = file.stored_schema().filter(|_| file.entry.is_own() && !deep);
    let derived = derived.map(|schema| FileStatistics::from_footer(file.parquet.footer(), &schema)).transpose()?;
    let follows =
        derived.is_some_and(|derived| FileStatistics { tight_bounds: claims.tight_bounds, ..derived } == claims);
    let columns = if follows { vec![layout.valid_to] } else { layout.all_columns() };

    let mut nulls = vec![0; columns.len()];
    let mut exceeds = vec![false; columns.len()];
    for span in &file.spans {
        observe(file, span, &columns, &claims, &mut nulls, &mut exceeds)?;
    }
    for ((column, nulls), exceeds) in columns.iter().zip(nulls).zip(exceeds) {
        let name = layout.schema.field(*column).name();
        if exceeds || (claims.tight_bounds != Some(false) && claims.nulls(name).is_some_and(|claimed| claimed != nulls))
        {
            untrue.push(format!("are wrong for the column `{name}`"));
        }
    }
    Ok(untrue.into_iter().map(|what| format!("the statistics of {} {what}", file.entry.place())).collect())
}

fn observe(
    file: &DataFile,
    span: &Span,
    columns: &[usize],
    claims: &FileStatistics,
    nulls: &mut [u64],
    exceeds: &mut [bool],
) -> Result<()> {
    for batch in file.read_remaining(span, columns)? {
        let batch = batch?;
        for (index, (field, values)) in batch.schema().fields().iter().zip(batch.columns()).enumerate() {
            nulls[index] += values.null_count() as u64;
            let bound = |bounds: &serde_json::Map<String, serde_json::Value>, slack| {
                bounds.get(field.name()).and_then(|b| typed(b, values.data_type(), slack))
            };
            let any = |compare: fn(&dyn Datum, &dyn Datum) -> Result<BooleanArray, ArrowError>,
                       bound: Option<ArrayRef>| {
                bound
                    .is_some_and(|bound| compare(values, &Scalar::new(bound)).is_ok_and(|found| found.true_count() > 0))
            };
            // Delta lets a writer cut times to milliseconds.
            exceeds[index] |= any(lt, bound(&claims.min_values, 0)) || any(gt, bound(&claims.max_values, 999));
        }
    }
    Ok(())
}

/// A bound from the log as a value of its column. Fractions are passed over, as JSON does not keep them exactly.
fn typed(bound: &serde_json::Value, data_type: &DataType, slack: i64) -> Option<ArrayRef> {
    let text = bound.as_str().map(str::to_owned).or_else(|| bound.as_i64().map(|number| number.to_string()))?;
    let value =
        arrow::compute::cast(&StringArray::from(vec![text]), data_type).ok().filter(|_| !data_type.is_floating())?;
    Some(match value.as_primitive_opt::<TimestampMicrosecondType>() {
        Some(time) => std::sync::Arc::new(
            time.unary::<_, TimestampMicrosecondType>(|t| t + slack).with_data_type(data_type.clone()),
        ),
        None => value,
    })
}
