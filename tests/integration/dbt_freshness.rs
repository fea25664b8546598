//! `source freshness`: how load times are measured, how thresholds are inherited, and `sources.json`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, TimestampMicrosecondArray};
use chrono::{DateTime, TimeDelta, Timelike, Utc};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde_json::json;

use crate::dbt_project::{artifact, statuses};
use crate::support::Sandbox;

const LIMITS: &str = "warn_after: {count: 10, period: hour}, error_after: {count: 18, period: hour}";

fn hours_ago(hours: i64) -> DateTime<Utc> {
    (Utc::now() - TimeDelta::hours(hours)).with_nanosecond(0).unwrap()
}

/// Rows with ids from 1, each so many hours old.
fn csv(ages: &[i64]) -> String {
    let line = |(index, hours): (usize, &i64)| format!("{},{}\n", index + 1, hours_ago(*hours).format("%F %T"));
    format!("id,at\n{}", ages.iter().enumerate().map(line).collect::<String>())
}

/// One source, whose tables all read `rows.csv` unless they say otherwise.
fn project(source_keys: &str, tables: &[&str]) -> Sandbox {
    let tables: String = tables.iter().map(|table| format!("      - {{{table}}}\n")).collect();
    let source = format!(
        "sources:\n  - name: s\n    config: {{{}}}\n    tables:\n{tables}",
        source_keys.replace("$LIMITS", LIMITS)
    );
    let sandbox = Sandbox::new();
    sandbox.write("snapshots.yml", format!("external: {{location: rows.csv}}\n{source}"));
    sandbox
}

#[test]
fn age_decides_the_status_and_the_exit_code() {
    let sandbox = project("loaded_at_field: at, freshness: {$LIMITS}", &["name: t"]);
    for (ages, status, code) in
        [(&[99, 19][..], "error", 1), (&[], "error", 1), (&[12, 99], "warn", 0), (&[2], "pass", 0), (&[-5], "pass", 0)]
    {
        sandbox.write("rows.csv", csv(ages)).run("source freshness").exits(code);
        assert_eq!(statuses(&sandbox, "sources"), [format!("t {status}")], "{ages:?}");
    }
    sandbox.write("rows.csv", csv(&[12])).ok("source snapshot-freshness").prints("s.t: warn");
    sandbox.run("source freshness --warn-error").exits(1);
}

#[test]
fn sources_json_has_dbts_shape_and_lists_what_could_not_be_read() {
    let tables = ["name: t", "name: gone, external: {location: gone.csv}", "name: ids, config: {loaded_at_field: id}"];
    let sandbox = project("loaded_at_field: at, freshness: {warn_after: {count: 1, period: day}}", &tables);
    sandbox.write("rows.csv", "id,at\n1,2016-09-19 14:45:51\n").run("source freshness").exits(1).reports("not a time");
    assert_eq!(statuses(&sandbox, "sources"), ["gone runtime error", "ids runtime error", "t warn"]);
    let artifact = artifact(&sandbox, "sources");
    assert_eq!(artifact["metadata"]["dbt_schema_version"], "https://schemas.getdbt.com/dbt/sources/v3.json");
    let read = &artifact["results"][0];
    let unread = &artifact["results"][1];
    assert_eq!(read["unique_id"], "source.lakesnap.s.t");
    assert_eq!(read["max_loaded_at"], "2016-09-19T14:45:51+00:00");
    let criteria = json!({"warn_after": {"count": 1, "period": "day"}, "error_after": {"count": null, "period": null}, "filter": null});
    assert_eq!(read["criteria"], criteria);
    let time = |key: &str| DateTime::parse_from_rfc3339(read[key].as_str().unwrap()).unwrap();
    let age = (time("snapshotted_at") - time("max_loaded_at")).as_seconds_f64();
    assert!((read["max_loaded_at_time_ago_in_s"].as_f64().unwrap() - age).abs() < 1e-3);
    assert_eq!(unread.as_object().unwrap().keys().collect::<Vec<_>>(), ["unique_id", "error", "status"]);
}

#[test]
fn a_table_overrides_its_source_one_threshold_at_a_time() {
    let warn = "warn_after: {count: 6, period: hour}";
    let tables = [
        format!("name: a_omitted, freshness: {{{warn}}}"),
        format!("name: b_empty, freshness: {{{warn}, error_after: {{}}}}"),
        format!("name: c_half, config: {{freshness: {{{warn}, error_after: {{count: 99}}}}}}"),
        format!("name: d_null, freshness: {{{warn}, error_after: null}}"),
        format!("name: e_later, config: {{freshness: {{{warn}, error_after: {{count: 72, period: hour}}}}}}"),
        "name: f_off, freshness: null".to_owned(),
        "name: g_by_file, loaded_at_field: null".to_owned(),
        "name: h_still_by_field, config: {loaded_at_field: null}".to_owned(),
    ];
    let sandbox = project("loaded_at_field: at, freshness: {$LIMITS}", &tables.each_ref().map(String::as_str));
    sandbox.write("rows.csv", csv(&[30])).run("source freshness").exits(1);
    let expected = "a_omitted error, b_empty error, c_half error, d_null warn, e_later warn, g_by_file pass, h_still_by_field error";
    assert_eq!(statuses(&sandbox, "sources").join(", "), expected);
}

#[test]
fn dbt_project_yml_applies_only_where_nothing_else_speaks() {
    let tables = ["name: a", "name: b, freshness: {warn_after: {count: 1, period: hour}}", "name: c, freshness: null"];
    let sandbox = project("", &tables);
    sandbox.write(
        "dbt_project.yml",
        format!("name: p\nsources: {{p: {{+loaded_at_field: at, +freshness: {{{LIMITS}}}}}}}"),
    );
    sandbox.write("rows.csv", csv(&[30])).run("source freshness").exits(1);
    assert_eq!(statuses(&sandbox, "sources"), ["a error", "b warn"]);
}

#[test]
fn a_filter_a_query_or_an_expression_measures() {
    let tables = [
        "name: a_filtered, freshness: {filter: id > 1}, loaded_at_field: at",
        "name: b_nothing, freshness: {filter: id > 9}, loaded_at_field: at",
        "name: c_query, freshness: {filter: id > 9}, loaded_at_query: 'select min(at) from {{ this }} where id < 3'",
        "name: d_expression, loaded_at_field: \"at - interval '10 hours'\"",
        "name: e_bad_query, loaded_at_query: 'select at from {{ this }}'",
        "name: f_both, loaded_at_field: at, loaded_at_query: 'select now()'",
    ];
    let sandbox = project("freshness: {$LIMITS}", &tables);
    let run = sandbox.write("rows.csv", csv(&[1, 12, 30])).run("source freshness").exits(2);
    run.reports("must give one value").reports("`loaded_at_field` and `loaded_at_query` are both set");
    let expected = "a_filtered warn, b_nothing error, c_query warn, d_expression warn, e_bad_query runtime error, f_both runtime error";
    assert_eq!(statuses(&sandbox, "sources").join(", "), expected);
}

#[test]
fn a_series_is_as_fresh_as_its_newest_complete_extract() {
    let table = "name: t, external: {location: 'dt={as_of}/', ready_marker: _SUCCESS}";
    let sandbox = project("loaded_at_field: at, freshness: {$LIMITS}", &[table]);
    sandbox.write("dt=2024-01-01/a.csv", csv(&[1])).write("dt=2024-01-01/_SUCCESS", "");
    sandbox.write("dt=2024-01-02/a.csv", csv(&[12])).write("dt=2024-01-02/_SUCCESS", "");
    sandbox.write("dt=2024-01-03/a.csv", csv(&[1])).ok("source freshness");
    assert_eq!(statuses(&sandbox, "sources"), ["t warn"]);
}

#[test]
fn parquet_statistics_give_the_same_time_as_the_rows() {
    let micros = [Some(1_700_000_000_123_000), None, Some(1_700_000_999_456_000), Some(5), None, None];
    let batch =
        RecordBatch::try_from_iter([("At", Arc::new(TimestampMicrosecondArray::from(micros.to_vec())) as ArrayRef)]);
    let batch = batch.unwrap();
    for (zone, expected) in
        [("UTC", "2023-11-14T22:29:59.456000+00:00"), ("Asia/Tokyo", "2023-11-14T13:29:59.456000+00:00")]
    {
        for statistics in [EnabledStatistics::Chunk, EnabledStatistics::None] {
            let properties =
                WriterProperties::builder().set_max_row_group_row_count(Some(2)).set_statistics_enabled(statistics);
            let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
            writer.write(&batch).unwrap();
            let table = format!("name: t, external: {{location: t.parquet, timezone: {zone}}}");
            let sandbox = project("loaded_at_field: at, freshness: {$LIMITS}", &[&table]);
            let run = sandbox.put("t.parquet", writer.into_inner().unwrap()).run("source freshness --verbose").exits(1);
            assert_eq!(artifact(&sandbox, "sources")["results"][0]["max_loaded_at"], expected);
            let used_statistics = run.stderr.contains("from Parquet statistics");
            assert_eq!(used_statistics, statistics == EnabledStatistics::Chunk && zone == "UTC", "{run}");
        }
    }
}

#[test]
fn sources_are_selected_by_name_by_graph_and_by_having_advanced() {
    let sandbox =
        project("loaded_at_field: at, freshness: {$LIMITS}", &["name: a", "name: b, external: {location: b.csv}"]);
    sandbox.write("rows.csv", csv(&[1])).write("b.csv", csv(&[14]));
    sandbox.write("models/of_a.sql", "select * from {{ source('s', 'a') }}");
    sandbox.write("models/of_b.sql", "select * from {{ source('s', 'b') }}");
    for (flags, expected) in
        [("-s source:s.b", "b warn"), ("--exclude source:s", ""), ("-s +of_a", "a pass"), ("", "a pass, b warn")]
    {
        sandbox.ok(&format!("source freshness {flags}"));
        assert_eq!(statuses(&sandbox, "sources").join(", "), expected);
    }
    let fresher = "list --output name -s source_status:fresher+ --state before";
    sandbox.run(fresher).exits(2).reports("before/sources.json cannot be read");
    sandbox.write("before/sources.json", sandbox.read("target/sources.json"));
    assert_eq!(sandbox.ok(fresher).stdout, "");
    sandbox.write("b.csv", csv(&[12])).ok("source freshness");
    assert_eq!(sandbox.ok(fresher).stdout, "of_b\ns.b\n");
}
