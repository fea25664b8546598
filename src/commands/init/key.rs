//! Finding the columns that identify an extract's rows.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use arrow::array::Array;
use arrow::datatypes::{DataType, Field};
use itertools::Itertools;
use regex::Regex;

use super::pattern;
use crate::columnar::fingerprint;
use crate::context::Context;
use crate::history::Rows;
use crate::model::{Error, Result, nearest, normal_name};
use crate::sql::{self, Scan, Select, Table};
use crate::values::types;

/// Most guesses fail within this many rows, which spares reading the rest.
const SAMPLE_ROWS: usize = 50_000;
const MOST_CANDIDATES: usize = 12;
const MOST_PARTS: usize = 3;
/// How many guesses that hold in the sample are checked against every row.
const MOST_CHECKS: usize = 8;

/// The number of rows, and how many of each column's values are not NULL.
pub fn count_values(extract: &Arc<dyn Scan>, ctx: &Context) -> Result<(u64, Vec<u64>)> {
    let mut rows = 0;
    let mut filled = vec![0; extract.schema().fields().len()];
    for batch in Rows::all_of(extract.clone(), ctx).batches {
        let batch = batch?;
        rows += batch.num_rows() as u64;
        for (count, column) in filled.iter_mut().zip(batch.columns()) {
            *count += (column.len() - column.null_count()) as u64;
        }
    }
    Ok((rows, filled))
}

/// The likeliest set of `candidates` whose values are unique.
pub fn find(extract: &Arc<dyn Scan>, candidates: &[usize], table: &str, ctx: &Context) -> Result<Vec<String>> {
    let fields = extract.schema().fields();
    let ranked =
        candidates.iter().filter_map(|column| Some((unlikeliness(&fields[*column], *column, table)?, *column)));
    let ranked = ranked.sorted().take(MOST_CANDIDATES).collect_vec();
    let sample = sample_hashes(extract, ranked.iter().map(|(_, column)| *column).collect(), ctx)?;
    let guesses = (1..=MOST_PARTS).flat_map(|parts| (0..ranked.len()).combinations(parts));
    let guesses = guesses.sorted_by_key(|guess| guess.iter().map(|part| ranked[*part].0).sum::<usize>());
    let holds_in_sample = |guess: &Vec<usize>| {
        let hash = |row: usize| guess.iter().fold(0u64, |sum, part| sum.wrapping_add(sample[*part][row]));
        let mut seen = HashSet::new();
        !sample[0].is_empty() && (0..sample[0].len()).all(|row| seen.insert(hash(row)))
    };
    for guess in guesses.filter(holds_in_sample).take(MOST_CHECKS) {
        let names = guess.iter().map(|part| ranked[*part].1).sorted().map(|column| fields[column].name().clone());
        let names = names.collect_vec();
        if is_unique(extract, &names, ctx)? {
            return Ok(names);
        }
    }
    Err(Error::refused(format!("no set of up to {MOST_PARTS} columns was found to tell its rows apart"))
        .hint("nothing was written; name the key with `--unique-key`"))
}

/// The columns that the user named. Duplicates draw a warning, since the project file can deal with them.
pub fn confirm(extract: &Arc<dyn Scan>, given: &[String], ctx: &Context) -> Result<Vec<String>> {
    let fields = extract.schema().fields();
    let column = |name: &String| {
        types::find_field(fields, name).map(|column| fields[column].name().clone()).ok_or_else(|| {
            let names = || fields.iter().map(|field| field.name().as_str());
            let listed = || format!("its columns are `{}`", names().join("`, `"));
            let hint = nearest(name, names()).map_or_else(listed, |near| format!("did you mean `{near}`?"));
            Error::config(format!("there is no column `{name}`")).hint(hint)
        })
    };
    let names: Vec<_> = given.iter().map(column).try_collect()?;
    if !is_unique(extract, &names, ctx)? {
        ctx.warn("some keys appear more than once; set `deduplicate_by` to say which row of each to keep");
    }
    Ok(names)
}

/// Lower for a column that is more likely to be part of a key, and `None` for one that cannot be.
fn unlikeliness(field: &Field, position: usize, table: &str) -> Option<usize> {
    static KEY_WORD: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?i:(^|[\W_])(id|key|uuid|guid|code|sku|symbol|number|no))$|[a-z](Id|ID)$"));
    let kind = field.data_type();
    if kind.is_floating() || kind.is_nested() || matches!(kind, DataType::Boolean | DataType::Decimal128(_, 1..)) {
        return None;
    }
    let name = normal_name(field.name());
    let owner = name.strip_suffix("id").map(|owner| owner.trim_end_matches(['_', ' ']));
    Some(match owner {
        Some(owner) if owner.is_empty() || table.strip_suffix('s').unwrap_or(table) == owner => 1,
        _ if KEY_WORD.is_match(field.name().trim()) => 2,
        _ if position < MOST_PARTS => 4,
        _ => 7,
    })
}

/// For each of `columns`, the hashes of its first values.
fn sample_hashes(extract: &Arc<dyn Scan>, columns: Vec<usize>, ctx: &Context) -> Result<Vec<Vec<u64>>> {
    let mut sample = vec![Vec::new(); columns.len()];
    for batch in extract.clone().stream(columns, &ctx.budget) {
        let batch = batch?;
        for ((hashes, column), field) in sample.iter_mut().zip(batch.columns()).zip(batch.schema_ref().fields()) {
            let start = hashes.len();
            hashes.resize(start + column.len(), 0);
            fingerprint::add(&mut hashes[start..], column, fingerprint::salt(field.name()))?;
        }
        if sample.first().is_none_or(|hashes| hashes.len() >= SAMPLE_ROWS) {
            break;
        }
    }
    Ok(sample)
}

fn is_unique(extract: &Arc<dyn Scan>, columns: &[String], ctx: &Context) -> Result<bool> {
    let key = columns.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).join(", ");
    let sql = format!("select 1 from extract_rows group by {key} having count(*) > 1 limit 1");
    let query = Select::over(sql, "extract_rows", Table::Scan(extract.clone()));
    sql::select(&query, ctx.now, &ctx.budget)?.1.process_results(|mut batches| batches.all(|rows| rows.num_rows() == 0))
}
