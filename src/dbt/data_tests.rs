//! `test`: counting the rows that a test's SQL finds, judging the count, and fetching a few of them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow::util::display::array_value_to_string;
use indexmap::IndexMap;
use itertools::Itertools;
use parking_lot::Mutex;
use serde::Serialize;

use super::runner::{Outcome, Verdict};
use crate::context::Context;
use crate::history::relations::{Opener, Pick};
use crate::model::{Error, ErrorKind, Micros, Query, Relation, Result, counted};
use crate::project::{DataTest, Node, Project};
use crate::sql::{self, Select, Table};

const EXAMPLE_ROWS: usize = 5;
const EXAMPLE_COLUMNS: usize = 12;
const EXAMPLE_CHARACTERS: usize = 60;
/// A table's tests run one after another, and each reads that table and at most one more.
const SOURCES_KEPT_OPEN: usize = 2;

#[derive(Serialize)]
pub struct Tested {
    pub failures: u64,
    /// The first few rows at fault, as text.
    pub examples: Vec<IndexMap<String, Option<String>>>,
}

impl Tested {
    /// `id=7, status=NULL` for each example.
    pub fn example_lines(&self) -> impl Iterator<Item = String> {
        let cell = |(name, value): (&String, &Option<String>)| {
            let value = value.as_deref().unwrap_or("NULL");
            let cut = value.char_indices().nth(EXAMPLE_CHARACTERS);
            cut.map_or_else(|| format!("{name}={value}"), |(end, _)| format!("{name}={}...", &value[..end]))
        };
        self.examples.iter().map(move |row| {
            let more = row.len().checked_sub(EXAMPLE_COLUMNS).filter(|count| *count > 0);
            row.iter().take(EXAMPLE_COLUMNS).map(cell).chain(more.map(|count| format!("and {count} more"))).join(", ")
        })
    }
}

type Opening = Arc<OnceLock<Result<Table>>>;

/// Runs tests on one choice of extracts. Tests of the same source share one reading of it.
pub struct Tester<'a> {
    project: &'a Project,
    pick: Pick,
    recent: Mutex<VecDeque<(Relation, Opening)>>,
}

impl<'a> Tester<'a> {
    pub fn new(project: &'a Project, pick: Pick) -> Self {
        Self { project, pick, recent: Mutex::default() }
    }

    pub fn run(&self, node: &Node, ctx: &Context) -> Result<Outcome<Tested>> {
        let DataTest { query, fail_calc, warn_if, error_if, limit } = self.project.test(node)?;
        let failing = Table::View(self.open(&query, ctx)?.into());
        let select = |sql: String| Select::over(sql, "failing", failing.clone());
        let now = self.pick.as_of.unwrap_or(ctx.now);

        let rows = limit.map_or("failing".to_owned(), |limit| format!("(select * from failing limit {limit})"));
        let fails = error_if.map_or("false".to_owned(), |comparison| format!("failures {comparison}"));
        let judging = format!(
            "select cast(failures as bigint), {fails} as fails, failures {warn_if} as warns
             from (select coalesce({fail_calc}, 0) as failures from {rows})"
        );
        let judged = first_rows(&select(judging), 1, now, ctx)?;
        let holds =
            |column| judged.column(column).as_boolean_opt().and_then(|flags| flags.iter().next()?) == Some(true);
        let verdict = match (holds(1), holds(2)) {
            (true, _) => Verdict::Fail,
            (_, true) => Verdict::Warn,
            _ => Verdict::Pass,
        };
        let mut tested = Tested { failures: 0, examples: Vec::new() };
        if verdict != Verdict::Pass {
            tested.failures = judged.column(0).as_primitive::<Int64Type>().value(0).unsigned_abs();
            let sample = select(format!("select * from failing limit {EXAMPLE_ROWS}"));
            tested.examples = as_text(&first_rows(&sample, EXAMPLE_ROWS, now, ctx)?)?;
        }
        let failures = tested.failures;
        Ok(Outcome { failures: Some(failures), ..Outcome::new(verdict, counted(failures, "failure"), tested) })
    }

    /// Gives back the memory of the sources that are being kept open.
    pub fn close_sources(&self) {
        self.recent.lock().clear();
    }

    fn open(&self, query: &Query, ctx: &Context) -> Result<Select> {
        let kept_open = |name: &str, source: &Relation| {
            self.opening(source).get_or_init(|| Opener::new(ctx, &self.pick).table(name, source)).clone()
        };
        let mut opener = Opener::new(ctx, &self.pick);
        opener.shared_sources = Some(&kept_open);
        opener.select(query)
    }

    fn opening(&self, source: &Relation) -> Opening {
        let mut recent = self.recent.lock();
        let kept = recent.iter().position(|(other, _)| other == source).and_then(|at| recent.remove(at));
        recent.push_front(kept.unwrap_or_else(|| (source.clone(), Opening::default())));
        recent.truncate(SOURCES_KEPT_OPEN);
        recent[0].1.clone()
    }
}

/// Up to `count` rows of a check's query. SQL that fails fails the check, since the data may be what changed.
pub(super) fn first_rows(select: &Select, count: usize, now: Micros, ctx: &Context) -> Result<RecordBatch> {
    let fetch = || {
        let (schema, mut batches) = sql::select(select, now, &ctx.budget)?;
        let mut rows = RecordBatch::new_empty(schema.clone());
        while rows.num_rows() < count
            && let Some(batch) = batches.next().transpose()?
        {
            let wanted = batch.slice(0, batch.num_rows().min(count - rows.num_rows()));
            rows = arrow::compute::concat_batches(&schema, [&rows, &wanted])?;
        }
        Ok(rows)
    };
    fetch().map_err(|error: Error| match error.kind {
        ErrorKind::Config => Error { kind: ErrorKind::Refused, ..error },
        _ => error,
    })
}

fn as_text(rows: &RecordBatch) -> Result<Vec<IndexMap<String, Option<String>>>> {
    let columns = || rows.schema_ref().fields().iter().zip(rows.columns());
    let row_text = |row| {
        let cells = columns().map(|(field, column)| {
            let is_null = column.logical_nulls().is_some_and(|nulls| nulls.is_null(row));
            Ok((field.name().clone(), (!is_null).then(|| array_value_to_string(column, row)).transpose()?))
        });
        cells.collect()
    };
    (0..rows.num_rows()).map(row_text).collect()
}
