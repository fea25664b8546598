//! What Trino, Spark and their like do to a table, played by hand, and the properties that they share with lakesnap.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::TimestampMicrosecondType;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const SERIES: &str = "d/{as_of}.csv";
const CUT: fn(i64) -> i64 = |time| time / 1000 * 1000;
/// As Trino does.
const ROUND: fn(i64) -> i64 = |time| (time + 500) / 1000 * 1000;

fn commit(version: usize) -> String {
    format!("warehouse/t/_delta_log/{version:020}.json")
}

fn action(sandbox: &Sandbox, version: usize, kind: &str) -> Value {
    let text = sandbox.read(&commit(version));
    text.lines().find_map(|line| serde_json::from_str::<Value>(line).unwrap().get(kind).cloned()).unwrap()
}

fn append_commit(sandbox: &Sandbox, actions: &[Value]) {
    sandbox
        .write(&commit(sandbox.commits("t")), actions.iter().map(|action| format!("{action}\n")).collect::<String>());
}

fn apply(sandbox: &Sandbox, day: usize, text: &str) -> crate::support::Run {
    sandbox.put(&format!("d/2026-01-{day:02}.csv"), text).ok("snapshot")
}

/// Replaces the first commit's file with another engine's, in which times have passed through `convert`.
fn optimize(sandbox: &Sandbox, convert: fn(i64) -> i64) {
    let old = action(sandbox, 0, "add");
    let bytes = bytes::Bytes::from(sandbox.get(&format!("warehouse/t/{}", old["path"].as_str().unwrap())));
    let batch = ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap().next().unwrap().unwrap();
    let cut = |values: &ArrayRef| match values.as_primitive_opt::<TimestampMicrosecondType>() {
        Some(times) => {
            let times = times.unary::<_, TimestampMicrosecondType>(convert);
            Arc::new(times.with_data_type(values.data_type().clone())) as ArrayRef
        }
        None => values.clone(),
    };
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&RecordBatch::try_new(batch.schema(), batch.columns().iter().map(cut).collect()).unwrap()).unwrap();
    let bytes = writer.into_inner().unwrap();
    let add = json!({"path": "other.parquet", "size": bytes.len(), "partitionValues": {}, "modificationTime": 0, "dataChange": false});
    sandbox.put("warehouse/t/other.parquet", bytes);
    append_commit(sandbox, &[json!({"remove": {"path": old["path"], "dataChange": false}}), json!({ "add": add })]);
}

#[test]
fn times_that_were_cut_to_milliseconds_open_no_versions() {
    let rows = |second: &str| format!("id,u\n1,2025-01-01 10:00:00.123456\n2,2025-01-01 10:00:{second}\n");
    let configs = [CHECK, "unique_key: id, strategy: timestamp, updated_at: u"];
    for (config, convert) in itertools::iproduct!(configs, [CUT, ROUND]) {
        let sandbox = Sandbox::new();
        let open = "dbt_valid_to_current: '9999-12-31 23:59:59.999999'";
        apply(sandbox.snapshot("t", SERIES, &format!("{config}, {open}")), 1, &rows("00.999999"));
        optimize(&sandbox, convert);
        sandbox.ok("verify --deep").prints("(2 live)");
        assert_eq!(apply(&sandbox, 2, &rows("00.999999")).prints("2 unchanged").stderr, "");
        // This takes the cut times into a file of lakesnap's own.
        apply(&sandbox, 3, &rows("01.001001")).prints("1 changed");
        apply(&sandbox, 4, &rows("01.001001")).prints("2 unchanged");

        let sandbox = Sandbox::new();
        apply(sandbox.snapshot("t", SERIES, config), 1, &rows("00.000000"));
        optimize(&sandbox, |time| time);
        apply(&sandbox, 2, &rows("00.000001")).prints("1 changed");
    }
}

#[test]
fn a_vacuum_that_spares_only_the_log_and_its_files_loses_nothing() {
    let sandbox = Sandbox::new();
    apply(sandbox.snapshot("t", SERIES, CHECK), 1, "id\n1\n2\n");
    sandbox.ok("erase t 2");
    let names = sandbox.list("warehouse/t");
    assert!(names.iter().all(|name| name.contains("/_delta_log/") || name.ends_with(".parquet")), "{names:?}");
    assert!(names.iter().any(|name| name.ends_with(".journal")));
}

#[test]
fn turning_deletion_vectors_off_rewrites_the_masked_files() {
    let sandbox = Sandbox::new();
    apply(sandbox.snapshot("t", SERIES, &format!("{CHECK}, deletion_vectors: true")), 1, "id,v\n1,a\n2,a\n");
    apply(&sandbox, 2, "id,v\n1,b\n2,a\n");
    let masked = sandbox.table("t");
    sandbox.snapshot("t", SERIES, CHECK).ok("snapshot");
    sandbox.ok("vacuum --retain 0s");
    assert!(sandbox.list("warehouse").iter().all(|name| !name.contains("deletion_vector")));
    assert_eq!(sandbox.table("t").properties["delta.enableDeletionVectors"], "false");
    assert_eq!(sandbox.table("t").rows, masked.rows);
}

#[test]
fn properties_that_others_have_set_stay() {
    let sandbox = Sandbox::new();
    apply(sandbox.snapshot("t", SERIES, CHECK), 1, "id\n1\n");
    let mut metadata = action(&sandbox, 0, "metaData");
    metadata["configuration"]["delta.enableDeletionVectors"] = json!("true");
    metadata["configuration"]["delta.targetFileSize"] = json!("1000000");
    append_commit(&sandbox, &[json!({ "metaData": metadata })]);
    apply(&sandbox, 2, "id\n2\n");
    assert_eq!(sandbox.table("t").properties["delta.enableDeletionVectors"], "true");
    assert_eq!(sandbox.table("t").properties["delta.targetFileSize"], "1000000");
}

#[test]
fn descriptions_and_counts_are_where_other_engines_look() {
    let sandbox = Sandbox::new();
    let project = |description: &str| {
        let columns = "[{name: v, description: What it costs}]";
        let snapshot = format!("name: t, relation: '{SERIES}', description: {description}, columns: {columns}");
        sandbox.write("snapshots.yml", format!("snapshots: [{{{snapshot}, config: {{{CHECK}}}}}]"));
    };
    project("Prices");
    apply(&sandbox, 1, "id,v\n1,5\n2,6\n");
    let metadata = action(&sandbox, 0, "metaData");
    assert_eq!(metadata["description"], "Prices");
    assert!(metadata["schemaString"].as_str().unwrap().contains(r#""comment":"What it costs""#));
    project("List prices");
    apply(&sandbox, 2, "id,v\n1,5\n2,7\n");
    assert_eq!(action(&sandbox, 1, "metaData")["description"], "List prices");
    let info = action(&sandbox, 1, "commitInfo");
    assert!(info["operationParameters"].to_string().contains("d/2026-01-02.csv"), "{info}");
    assert_eq!(info["operationMetrics"]["changed"], "1", "{info}");
}

#[test]
fn in_commit_timestamps_are_kept_up_and_an_unknown_feature_is_refused_with_a_way_out() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", SERIES, CHECK);
    apply(&sandbox, 1, "id,v\n1,5\n");
    let mut metadata = action(&sandbox, 0, "metaData");
    metadata["configuration"]["delta.enableInCommitTimestamps"] = "true".into();
    let protocol = |features: &[&str]| json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": features}});
    // The other engine's clock is far ahead.
    let theirs = 4_000_000_000_000_i64;
    let info = json!({"commitInfo": {"inCommitTimestamp": theirs}});
    append_commit(&sandbox, &[info.clone(), protocol(&["inCommitTimestamp"]), json!({"metaData": metadata})]);
    apply(&sandbox, 2, "id,v\n1,6\n");
    assert!(sandbox.read(&commit(2)).starts_with(r#"{"commitInfo""#));
    assert_eq!(action(&sandbox, 2, "commitInfo")["inCommitTimestamp"], theirs + 1);

    append_commit(&sandbox, &[info, protocol(&["inCommitTimestamp", "rowTracking", "domainMetadata"])]);
    sandbox.put("d/2026-01-03.csv", "id,v\n1,7\n").run("snapshot").exits(1).reports("DROP FEATURE rowTracking");
}

#[test]
fn ddl_names_the_table_its_location_and_a_view_of_its_current_rows() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", SERIES, CHECK);
    sandbox.ok("ddl --dialect spark").reports("has no table yet");
    apply(&sandbox, 1, "id,v\n1,5\n");
    for (dialect, words) in [
        ("spark", "USING DELTA"),
        ("trino", "register_table"),
        ("athena", "'table_type' = 'DELTA'"),
        ("duckdb", "delta_scan"),
    ] {
        sandbox.ok(&format!("ddl --dialect {dialect}")).prints(words).prints("warehouse/t").prints("t_current");
    }
}

#[test]
fn a_property_that_would_be_ignored_is_refused_by_snapshot_and_import() {
    let properties = [
        "delta.enableChangeDataFeed: often",
        "delta.universalFormat.enabledFormats: iceberg",
        "delta.compatibility.symlinkFormatManifest.enabled: 'true'",
        "delta.checkpointPolicy: v2",
        "delta.minWriterVersion: 'false'",
        "delta.deletedFileRetentionDuration: interval 99999999999999 weeks",
        "delta.minReaderVersion: '3'",
        "delta.checkpointInterval: often",
        "delta.checkpointinterval: '5'",
        "delta.enableDeletionVectors: 'false'",
    ];
    let sandbox = Sandbox::new();
    sandbox
        .put("a.csv", "id\n1\n")
        .put("old.csv", "id,dbt_scd_id,dbt_updated_at,dbt_valid_from,dbt_valid_to\n1,x,2025-01-01,2025-01-01,\n");
    for property in properties {
        sandbox.snapshot("t", "a.csv", &format!("{CHECK}, table_properties: {{{property}}}"));
        for command in ["snapshot", "import t --from old.csv"] {
            sandbox.run(command).exits(2).reports(property.split(':').next().unwrap());
        }
    }
    assert_eq!(sandbox.commits("t"), 0);
}

#[test]
fn statistics_are_kept_only_for_the_columns_that_the_table_names() {
    for property in ["delta.dataSkippingStatsColumns: id", "delta.dataSkippingNumIndexedCols: '1'"] {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", SERIES, &format!("{CHECK}, table_properties: {{{property}}}"));
        apply(&sandbox, 1, "id,email\nfirst,a@example.com\n");
        apply(&sandbox, 2, "id,email\nfirst,b@example.com\n").prints("1 changed");
        let log = sandbox.read(&commit(0)) + &sandbox.read(&commit(1));
        assert!(log.contains("first") && !log.contains("@example.com"), "{log}");
        sandbox.ok("verify --deep");
    }
}

#[test]
fn vacuum_keeps_files_for_as_long_as_the_table_asks() {
    for (days, outcome) in [(30, "from 0 on"), (8, "from 1 on")] {
        let sandbox = Sandbox::new();
        let property = format!("delta.deletedFileRetentionDuration: interval {days} days");
        apply(sandbox.snapshot("t", SERIES, &format!("{CHECK}, table_properties: {{{property}}}")), 1, "id,v\n1,a\n");
        apply(&sandbox, 2, "id,v\n1,b\n");
        sandbox.list("warehouse").iter().for_each(|name| _ = sandbox.age(name, 10 * 86_400));
        sandbox.ok("vacuum").prints(outcome);
    }
}

#[test]
fn vacuum_works_on_a_log_that_was_cleaned_between_checkpoints() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", SERIES, &format!("{CHECK}, table_properties: {{delta.checkpointInterval: '3'}}"));
    (1..=5).for_each(|day| _ = apply(&sandbox, day, &format!("id,v\n1,{day}\n")));
    sandbox.delete(&commit(0));
    sandbox.ok("vacuum --retain 60d").prints("from 3 on");
    sandbox.ok("verify").prints("5 versions");
}

#[test]
fn keys_whose_times_were_cut_are_refused_and_not_taken_for_new() {
    let sandbox = Sandbox::new();
    let rows = "id,v\n2025-01-01 10:00:00.123456,a\n";
    apply(sandbox.snapshot("t", SERIES, CHECK), 1, rows);
    optimize(&sandbox, ROUND);
    sandbox.put("d/2026-01-02.csv", rows).run("snapshot").exits(1).reports("cut the times in the table's keys");
    sandbox.ok("rollback t --to-version 0");
    sandbox.ok("snapshot").prints("1 unchanged");
}
