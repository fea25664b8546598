//! `source freshness`: when a source table was last loaded, and whether that is too long ago.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Schema, TimeUnit, TimestampMicrosecondType};
use parquet::file::statistics::Statistics;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::artifacts;
use super::data_tests::first_rows;
use super::runner::{Finished, Outcome, Verdict};
use crate::context::Context;
use crate::extract::{self, Extract, Reading};
use crate::history::relations::{Opener, Pick};
use crate::model::{Error, Event, Micros, Result, Source, SqlSettings, same_name, time};
use crate::project::{Freshness, LoadedAt, Node, Project, Threshold};
use crate::sql::{Select, Table};

/// The start of year 1, which dbt takes for the load time of a table with no rows.
const NEVER: Micros = -719_162 * time::DAY;

/// A measured source table, in the words of `sources.json`.
#[derive(Serialize)]
pub struct Measured {
    max_loaded_at: String,
    snapshotted_at: String,
    max_loaded_at_time_ago_in_s: f64,
    criteria: Freshness,
}

pub fn run(project: &Project, node: &Node, criteria: Freshness, ctx: &Context) -> Result<Outcome<Measured>> {
    let source = project.source(node)?;
    let pick = Pick::default();
    let loaded_at = match project.loaded_at(node)? {
        LoadedAt::Query(query) => one_time(&Opener::new(ctx, &pick).select(&query)?, "`loaded_at_query`", ctx)?,
        LoadedAt::Field(field) => latest(&source, &field, criteria.filter.as_deref(), project.sql_settings(), ctx)?,
        LoadedAt::Modified => {
            criteria.filter.iter().for_each(|_| ctx.warn("`filter` has no effect without `loaded_at_field`"));
            pick.listed(&source, ctx)?.modified()
        }
    };
    let age = ctx.now.saturating_sub(loaded_at.unwrap_or(NEVER)) as f64 / 1e6;
    let is_past =
        |limit: &Option<Threshold>| limit.as_ref().and_then(Threshold::seconds).is_some_and(|s| age > s as f64);
    let verdict = match (is_past(&criteria.error_after), is_past(&criteria.warn_after)) {
        (true, _) => Verdict::Error,
        (_, true) => Verdict::Warn,
        _ => Verdict::Pass,
    };
    let message = match loaded_at {
        Some(time) if age < 0.0 => format!("loaded at {}, which is in the future", time::text(time)),
        Some(time) => format!("loaded {} ago, at {}", roughly(age as u64), time::text(time - time % time::SECOND)),
        None => "no row has a load time".to_owned(),
    };
    let measured = Measured {
        max_loaded_at: artifacts::stamp(loaded_at.unwrap_or(NEVER), false).replace(".000000", ""),
        snapshotted_at: artifacts::stamp(ctx.now, false),
        max_loaded_at_time_ago_in_s: age,
        criteria,
    };
    Ok(Outcome::new(verdict, message, measured))
}

/// One entry of `sources.json`.
pub fn result(finished: &Finished<Measured>) -> Json {
    match &finished.outcome.value {
        Some(measured) => artifacts::result(finished, json!(measured)),
        None => {
            json!({"unique_id": finished.node.id, "error": finished.outcome.message, "status": Verdict::RuntimeError})
        }
    }
}

fn latest(
    source: &Source,
    field: &str,
    filter: Option<&str>,
    settings: &SqlSettings,
    ctx: &Context,
) -> Result<Option<Micros>> {
    let known = Schema::empty();
    let scratch = ctx.scratch();
    let reading = Reading::new(&known, &scratch, &ctx.observer);
    let extract = extract::open(source, &Pick::default().listed(source, ctx)?, &reading)?;
    let column = extract.schema().fields().iter().position(|column| same_name(column.name(), field));
    if let Some(time) = column.filter(|_| filter.is_none()).and_then(|column| latest_in_statistics(&extract, column)) {
        (ctx.observer)(Event::Note("the load time is from Parquet statistics".into()));
        return Ok(time);
    }
    let expression = column.map_or(field.to_owned(), |_| settings.dialect.quote(field));
    let sql = format!("select max({expression}\n) from extracted where {}", filter.unwrap_or("true"));
    let tables = [("extracted".to_owned(), Table::Scan(Arc::new(extract)))].into();
    one_time(&Select { sql, settings: settings.clone(), tables }, &format!("`loaded_at_field` (`{field}`)"), ctx)
}

/// `None` unless the footers give the answer exactly.
fn latest_in_statistics(extract: &Extract, column: usize) -> Option<Option<Micros>> {
    let DataType::Timestamp(TimeUnit::Microsecond, _) = extract.schema().field(column).data_type() else { return None };
    (0..extract.parts().len()).try_fold(None, |latest: Option<Micros>, part| {
        let (file, row_group, column) = extract.verbatim(part, column)?;
        let Statistics::Int64(statistics) = file.chunks(row_group, column).next()?.statistics()? else { return None };
        match statistics.max_opt() {
            Some(max) => statistics.max_is_exact().then_some(latest.max(Some(*max))),
            None => (statistics.null_count_opt()? == extract.parts()[part].rows as u64).then_some(latest),
        }
    })
}

/// The time that a query gives, if it gives any. A date counts as its midnight.
fn one_time(select: &Select, origin: &str, ctx: &Context) -> Result<Option<Micros>> {
    let rows = first_rows(select, 2, ctx.now, ctx)?;
    let ([values], 0..=1) = (rows.columns(), rows.num_rows()) else {
        return Err(
            Error::refused(format!("{origin} must give one value")).hint("write `select max(...) from {{ this }}`")
        );
    };
    match values.data_type() {
        _ if values.logical_null_count() == values.len() => Ok(None),
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => {
            let times = arrow::compute::cast(values, &DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())))?;
            Ok(times.as_primitive::<TimestampMicrosecondType>().iter().next().flatten())
        }
        _ => {
            let value = arrow::util::display::array_value_to_string(values, 0)?;
            Err(Error::refused(format!("{origin} gives `{value}`, which is not a time"))
                .hint("convert it with `to_timestamp(...)`, or set the source's `timestamp_format`"))
        }
    }
}

/// The two largest units: `2d 3h`, `12h 5m`, `40s`.
fn roughly(seconds: u64) -> String {
    let days = seconds / 86_400;
    let hours = seconds / 3600 % 24;
    let minutes = seconds / 60 % 60;
    match (days, hours, minutes) {
        (0, 0, 0) => format!("{seconds}s"),
        (0, 0, _) => format!("{minutes}m {}s", seconds % 60),
        (0, ..) => format!("{hours}h {minutes}m"),
        _ => format!("{days}d {hours}h"),
    }
}
