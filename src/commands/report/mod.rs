//! `report`: one HTML page on how each snapshot has changed. It has no scripts and loads nothing.

mod chart;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value as Json, json};

use self::chart::Chart;
use crate::context::Context;
use crate::history::Rows;
use crate::history::key_join::{Paired, Pairing, differences};
use crate::history::keys::KeyParts;
use crate::history::version_scan::{Filter, Versions};
use crate::model::{Error, Location, Micros, Result, Rules, time};
use crate::project::{RUN_RESULTS_FILE, SOURCES_FILE};
use crate::table::{Applied, Contents, Counts, Table};

const MOST_COLUMNS_SHOWN: usize = 10;
const MOST_EXTRACTS_SHOWN: usize = 10;

/// What the page says of one snapshot.
#[derive(Serialize)]
struct Section {
    name: String,
    location: String,
    rules: Rules,
    version: u64,
    size: String,
    extracts: usize,
    /// Summed over the extracts after the first.
    totals: Counts,
    live: u64,
    changes: Chart,
    growth: Chart,
    /// How many updates changed each column, the most first.
    columns: Vec<(String, u64)>,
    schema_changes: Vec<(String, String)>,
    latest: Vec<Json>,
}

pub struct Report {
    pub html: String,
    /// The snapshots whose tables could not be read. The page names them too.
    pub failures: Vec<Error>,
}

/// Covers these named tables, and the freshness and test results in a project's `target` folder.
pub fn run(title: &str, tables: &[(String, Location)], target: Option<&Path>, ctx: &Context) -> Result<Report> {
    let mut sections = Vec::new();
    let mut missing = Vec::new();
    let mut failures = Vec::new();
    for (name, location) in tables {
        let table = ctx.stores.place(location).and_then(|place| Table::open(&place));
        match table.and_then(|table| table.map(|table| section(name, table, ctx)).transpose()) {
            Ok(Some(section)) => sections.push(section),
            Ok(None) => {
                ctx.warn(format!("there is no table at {location} yet"));
                missing.push((name, "has no table yet".to_owned()));
            }
            Err(error) => {
                missing.push((name, format!("cannot be read: {}", error.message)));
                failures.push(error.within(format_args!("snapshot `{name}`")));
            }
        }
    }
    let page = json!({
        "title": title,
        "generated": moment(ctx.now),
        "version": env!("CARGO_PKG_VERSION"),
        "sections": sections,
        "missing": missing,
        "freshness": target.and_then(|target| checks(&target.join(SOURCES_FILE), "source.", ctx)),
        "tests": target.and_then(|target| checks(&target.join(RUN_RESULTS_FILE), "test.", ctx)),
    });
    let mut templates = minijinja::Environment::new();
    templates.add_filter("grouped", grouped);
    // The name's extension turns HTML escaping on.
    let html = templates.render_named_str("page.html", include_str!("page.html"), minijinja::value::Serde(&page));
    Ok(Report { html: html.map_err(Error::internal)?, failures })
}

fn section(name: &str, table: Table, ctx: &Context) -> Result<Section> {
    let applied = table.contents.state.applied(&table.place)?;
    let contents = Arc::new(table.contents);
    let mut totals = Counts::default();
    applied.iter().skip(1).for_each(|entry| totals += entry.counts);
    let schema_changes =
        |entry: &Applied| entry.schema_changes.iter().map(|change| (moment(entry.as_of), change.clone())).collect_vec();
    let line = |entry: &Applied| json!({"as_of": moment(entry.as_of), "entry": entry});
    Ok(Section {
        name: name.to_owned(),
        location: table.place.to_string(),
        rules: contents.state.rules.clone(),
        version: table.version,
        size: bytesize::ByteSize(contents.files.iter().map(|file| file.size()).sum()).display().si().to_string(),
        extracts: applied.len(),
        totals,
        live: applied.last().map_or(0, |entry| entry.counts.live),
        changes: Chart::of_changes(&applied),
        growth: Chart::of_live_keys(&applied),
        columns: changes_by_column(&contents, ctx)?,
        schema_changes: applied.iter().rev().flat_map(schema_changes).collect(),
        latest: applied.iter().rev().take(MOST_EXTRACTS_SHOWN).map(line).collect(),
    })
}

/// Compares each closed version with the version of its key that starts where it ends.
fn changes_by_column(contents: &Arc<Contents>, ctx: &Context) -> Result<Vec<(String, u64)>> {
    let layout = contents.layout()?;
    let scratch = ctx.scratch();
    let read = |filter, time: usize| {
        let versions = Versions::scan(contents, filter, &[layout.data.as_slice(), &[time]].concat(), &scratch)?;
        Ok::<_, Error>(Rows::all_of(versions, ctx).batches)
    };
    let earliest_end = |file: &crate::table::FileEntry| {
        let known = file.statistics()?;
        let name = layout.schema.field(layout.valid_to).name();
        let is_all_open = known.nulls(name) == Some(known.num_records);
        if is_all_open { Some(Micros::MAX) } else { Some(known.time_bounds(name)?.0) }
    };
    let earliest_end = contents.files.iter().map(|file| earliest_end(file).unwrap_or(Micros::MIN)).min();
    let closed = read(Filter::Closed, layout.valid_to)?;
    let successors = read(Filter::StartedSince(earliest_end.unwrap_or(Micros::MAX)), layout.valid_from)?;

    let data = layout.data_schema();
    let width = layout.data.len();
    let key = KeyParts::new(&contents.state.rules, &data)?;
    let key_and_time = |batch: &RecordBatch| -> Result<Vec<ArrayRef>> {
        Ok([key.of(batch)?, vec![batch.column(width).clone()]].concat())
    };
    let count = |paired| -> Result<Vec<u64>> {
        let Paired::Both(before, after) = paired else { return Ok(Vec::new()) };
        let differs = differences(&before.columns()[..width], &after.columns()[..width])?;
        Ok(differs.iter().map(|rows| rows.iter().filter(|differs| **differs).count() as u64).collect())
    };
    let mut totals = vec![0; width];
    Pairing { key: &key_and_time, work: &count, scratch: &scratch }.run(closed, successors, &mut |counts| {
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        Ok(())
    })?;
    // `updated_at` changes with every update, which says nothing.
    let clock = contents.state.rules.updated_at.as_deref().unwrap_or_default();
    let columns = data.fields().iter().map(|field| field.name().clone()).zip(totals);
    let columns = columns.filter(|(name, count)| *count > 0 && !crate::model::same_name(name, clock));
    Ok(columns.sorted_by_key(|(_, count)| std::cmp::Reverse(*count)).take(MOST_COLUMNS_SHOWN).collect())
}

/// The results in one of dbt's artifacts for the nodes whose ids start with `prefix`, failures first.
fn checks(path: &Path, prefix: &str, ctx: &Context) -> Option<Json> {
    let artifact = serde_json::from_slice::<Json>(&std::fs::read(path).ok()?);
    let artifact = artifact.inspect_err(|error| ctx.warn(format!("{} is left out: {error}", path.display()))).ok()?;
    let check = |result: &Json| {
        let (_project, name) = result["unique_id"].as_str()?.strip_prefix(prefix)?.split_once('.')?;
        let status = result["status"].as_str()?;
        let level = ["warn", "skipped", "pass"].iter().position(|known| *known == status).map_or(0, |level| level + 1);
        let loaded = result["max_loaded_at"].as_str().and_then(time::parse);
        let detail = loaded.map(|time| format!("loaded at {}", moment(time)));
        let detail = detail.or_else(|| Some(result["message"].as_str().or(result["error"].as_str())?.to_owned()));
        // A generic test's id ends in a hash.
        let name = if prefix == "test." { name.split('.').next()? } else { name };
        Some((level, json!({"name": name, "status": status, "level": level, "detail": detail})))
    };
    let results = artifact["results"].as_array()?.iter().filter_map(check).sorted_by_key(|(level, _)| *level);
    let results = results.map(|(_, result)| result).collect_vec();
    let at = artifact["metadata"]["generated_at"].as_str().and_then(time::parse).map(moment);
    (!results.is_empty()).then(|| json!({"at": at, "results": results}))
}

/// To the minute, or only the date at midnight.
fn moment(time: Micros) -> String {
    let text = time::text(time - time.rem_euclid(60 * time::SECOND));
    text.strip_suffix(" 00:00:00").or(text.strip_suffix(":00")).unwrap_or(&text).to_owned()
}

/// `1,234,567`.
fn grouped(count: u64) -> String {
    count.to_string().as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}
