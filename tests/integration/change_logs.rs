//! A change log is applied in the order in which its source made the changes.

use serde_json::{Value, json};

use crate::formats::configure;
use crate::support::Sandbox;

const LOG: &str = "extract: changes, unique_key: id, strategy: check";

fn live(sandbox: &Sandbox, columns: &str) -> Vec<String> {
    let lines = sandbox.table("t").lines(&format!("{columns},dbt_valid_to"));
    lines.iter().filter_map(|line| line.strip_suffix(',')).map(str::to_owned).collect()
}

/// Gives `check` the table after the files have come one a run, and after they have come at once.
fn in_runs_and_at_once(define: fn() -> Sandbox, files: &[(&str, &str)], check: impl Fn(&Sandbox)) {
    for runs_each in [true, false] {
        let sandbox = define();
        for (name, text) in files {
            sandbox.put(&format!("log/{name}"), format!("{text}\n"));
            if runs_each {
                sandbox.ok("snapshot");
            }
        }
        sandbox.ok("snapshot");
        check(&sandbox);
        sandbox.ok("verify --deep");
    }
}

fn plain(more: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    configure(&sandbox, "log/", "", "", &format!("{LOG}, check_cols: [v], updated_at: u, {more}"));
    sandbox
}

fn dms() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = format!("{LOG}, check_cols: all, check_exclude_cols: [op, u], updated_at: u, deleted_when: op = 'D'");
    configure(&sandbox, "log/", "file_format: dms", "{name: u}, {name: id}, {name: v}, {name: tier}", &config);
    sandbox
}

fn debezium() -> Sandbox {
    let sandbox = Sandbox::new();
    configure(&sandbox, "log/", "file_format: debezium", "", &format!("{LOG}, check_cols: all"));
    sandbox
}

#[test]
fn ties_go_by_the_numbers_in_file_names() {
    let files = [("p_9.csv", "id,v,u\n1,old,2026-01-01"), ("p_10.csv", "id,v,u\n1,new,2026-01-01")];
    in_runs_and_at_once(|| plain(""), &files, |sandbox| assert_eq!(live(sandbox, "v"), ["new"]));
}

#[test]
fn deduplicate_by_breaks_a_tie_across_runs() {
    let files =
        [("0.csv", "id,v,u,lsn\n1,b,2026-01-01,2\n1,b,2026-01-01,4"), ("1.csv", "id,v,u,lsn\n1,a,2026-01-01,3")];
    in_runs_and_at_once(|| plain("deduplicate_by: lsn desc"), &files, |sandbox| assert_eq!(live(sandbox, "v"), ["b"]));
}

#[test]
fn sequence_by_takes_a_list_and_outlasts_a_change_of_type() {
    let files = [
        ("0.csv", "id,v,u,file,at\n1,a,2026-01-03,f9,99\n1,,2026-01-02,f9,100"),
        ("1.csv", "id,v,u,file,at\n1,stale,2026-01-04,f9,99.5"),
    ];
    let define = || plain("sequence_by: [file, at], deleted_when: v is null");
    in_runs_and_at_once(define, &files, |sandbox| assert_eq!(live(sandbox, "v"), [""; 0]));
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "a.csv", "unique_key: id, strategy: check, check_cols: all, sequence_by: lsn");
    sandbox.run("snapshot").exits(2).reports("`sequence_by` is only for `extract: changes`");
}

#[test]
fn dms_load_rows_come_before_the_changes_made_during_the_load() {
    let load = ("SEGMENT1_LOAD00000001.csv", "2026-01-01 01:10:00,1,a\n2026-01-01 01:10:00,2,a");
    let more = ("SEGMENT2_LOAD00000001.csv", "I,2026-01-01 01:11:00,3,a");
    let changes = ("20260101-012000000.csv", "U,2026-01-01 01:05:00,1,b,gold\nD,2026-01-01 01:06:00,2,a,");
    for files in [[load, more, changes], [changes, load, more]] {
        in_runs_and_at_once(dms, &files, |sandbox| {
            assert_eq!(live(sandbox, "id,v,tier"), ["1,b,gold", "3,a,"]);
            sandbox.ok("replay --from 2026-01-01T01:08:00");
            assert_eq!(live(sandbox, "id,v,tier"), ["1,b,gold", "3,a,"]);
        });
    }
}

#[test]
fn a_dms_change_file_that_has_lost_a_column_is_refused() {
    let sandbox = dms();
    sandbox.put("log/LOAD00000001.csv", "2026-01-01 01:00:00,1,a,gold\n").ok("snapshot");
    sandbox.put("log/20260102-000000000.csv", "U,2026-01-02 00:00:00,1,gold\n");
    sandbox.run("snapshot").exits(1).reports("has 4 fields, but `columns` gives 5");
}

#[test]
fn a_dms_reload_is_applied_and_the_history_before_it_is_kept() {
    let sandbox = dms();
    sandbox
        .put("log/LOAD00000001.csv", "2026-01-01 01:00:00,1,a\n2026-01-01 01:00:00,2,a\n2026-01-01 01:00:00,3,a\n")
        .ok("snapshot");
    sandbox.put("log/20260101-020000000.csv", "U,2026-01-01 02:00:00,1,b\n").age("log/20260101-020000000.csv", 60);
    sandbox.put("log/LOAD00000001.csv", "2026-01-01 05:00:00,1,c\n2026-01-01 05:00:00,3,a\n");
    sandbox.put("log/20260101-060000000.csv", "U,2026-01-01 04:59:00,3,d\n");
    for command in ["snapshot", "replay --from 2026-01-01T01:30:00"] {
        sandbox.ok(command);
        assert_eq!(sandbox.table("t").lines("id,v"), ["1,a", "1,b", "1,c", "2,a", "3,a", "3,d"], "{command}");
        assert_eq!(live(&sandbox, "id,v"), ["1,c", "3,d"], "{command}");
    }
    for command in ["backfill --rebuild", "replay --from 2026-01-01"] {
        sandbox.run(command).exits(1).reports("a reload has overwritten");
    }
}

/// An envelope at the second `second` of 2026.
fn event(operation: &str, lsn: u64, second: i64, row: Value) -> String {
    let side = if operation == "d" { "before" } else { "after" };
    let source = json!({"lsn": lsn, "ts_ms": 1_767_225_600_000 + second * 1000});
    json!({side: row, "source": source, "op": operation, "ts_ms": 1}).to_string()
}

#[test]
fn a_debezium_snapshot_comes_before_changes_and_a_later_one_after_them() {
    let first =
        [event("r", 50, 9, json!({"id": 1, "v": "a"})), event("r", 50, 9, json!({"id": 2, "v": "a"}))].join("\n");
    let changes =
        [event("u", 40, 5, json!({"id": 1, "v": "b"})), event("d", 60, 6, json!({"id": 2})), "null".into()].join("\n");
    let again = event("r", 90, 20, json!({"id": 1, "v": "c"}));
    let files =
        [("0.json", &*first), ("1.json", &changes), ("2.json", &first), ("3.json", &changes), ("4.json", &again)];
    in_runs_and_at_once(debezium, &files, |sandbox| {
        assert_eq!(sandbox.table("t").lines("id,v"), ["1,a", "1,b", "1,c", "2,a"]);
        assert_eq!(live(sandbox, "id,v"), ["1,c"]);
    });
}

#[test]
fn a_truncate_closes_every_key_within_max_deletes() {
    let row = |id, lsn| event("c", lsn, lsn as i64, json!({"id": id}));
    let rows = [row(1, 1), row(2, 2)].join("\n");
    let truncate = event("t", 3, 3, Value::Null);
    let files = [("0.json", &*rows), ("1.json", &truncate), ("2.json", &row(2, 4)), ("3.json", &rows)];
    in_runs_and_at_once(debezium, &files, |sandbox| {
        assert_eq!(
            sandbox.table("t").lines("id,dbt_valid_to"),
            ["1,2026-01-01 00:00:03", "2,", "2,2026-01-01 00:00:03"]
        );
    });
    let sandbox = debezium();
    sandbox.put("log/0.json", (1..=200).map(|id| row(id, id) + "\n").collect::<String>()).ok("snapshot");
    sandbox.put("log/1.json", event("t", 300, 300, Value::Null) + "\n");
    sandbox.run("snapshot").exits(1).reports("would delete 200 of 200");
    sandbox.ok("snapshot --allow-deletes").prints("200 deleted");
}

#[test]
fn an_unchanged_large_value_is_kept_even_through_an_update_of_the_key() {
    let row = |id, v, body| json!({"id": id, "v": v, "body": body});
    let left_out = "__debezium_unavailable_value";
    let files = [
        event("c", 1, 1, row(1, "a", "long")),
        event("u", 2, 2, row(1, "b", left_out)),
        [event("d", 3, 3, json!({"id": 1})), "null".into(), event("c", 3, 3, row(2, "b", left_out))].join("\n"),
        event("u", 4, 4, row(2, "c", left_out)),
    ];
    let files =
        ["0.json", "1.json", "2.json", "3.json"].into_iter().zip(files.iter().map(String::as_str)).collect::<Vec<_>>();
    in_runs_and_at_once(debezium, &files, |sandbox| {
        assert_eq!(sandbox.table("t").lines("id,v,body"), ["1,a,long", "1,b,long", "2,b,long", "2,c,long"]);
    });

    let after_truncate = [
        event("c", 1, 1, row(2, "a", "gone")),
        event("t", 2, 2, Value::Null),
        event("c", 3, 3, row(1, "a", "long")),
        event("d", 4, 4, json!({"id": 1})),
        event("c", 4, 4, row(2, "a", left_out)),
    ];
    let sandbox = debezium();
    sandbox.put("log/0.json", after_truncate.join("\n") + "\n").ok("snapshot");
    assert_eq!(live(&sandbox, "id,body"), ["2,long"]);

    let sandbox = debezium();
    sandbox.put("log/0.json", format!("{}\n", files[1].1)).ok("snapshot").reports("`body` is NULL");
    assert_eq!(live(&sandbox, "v,body"), ["b,"]);
    let sandbox = Sandbox::new();
    sandbox
        .snapshot("t", "a.csv", "unique_key: id, strategy: check, check_cols: all")
        .put("a.csv", format!("id,v\n1,{left_out}\n"));
    sandbox.run("snapshot").exits(1).reports("column `v` holds `__debezium_unavailable_value`");
}

#[test]
fn a_schema_decodes_decimals_dates_and_times() {
    let named =
        |field, name: &str| json!({"field": field, "type": "int64", "name": format!("io.debezium.time.{name}")});
    let price = json!({"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}});
    let zip = json!({"field": "zip", "type": "string"});
    let fields =
        json!([price, zip, named("born", "Date"), named("seen", "MicroTimestamp"), named("opens", "MicroTime")]);
    let payload = json!({
        "id": 1, "price": "+DA=", "zip": "94105", "born": 20454, "seen": 1_767_225_600_000_001_i64, "opens": 34_200_500_000_i64,
        "__op": "c", "__source_ts_ms": 1_767_225_600_000_i64,
    });
    let sandbox = debezium();
    sandbox.put(
        "log/partition=0/0.json",
        format!("{}\n", json!({"schema": {"type": "struct", "fields": fields}, "payload": payload})),
    );
    let rows = crate::formats::applied(&sandbox, "price,zip,born,seen,opens");
    assert_eq!(
        rows,
        ["decimal(38,2) string date timestamp string", "-20.00,94105,2026-01-01,2026-01-01 00:00:00.000001,09:30:00.5"]
    );
}

#[test]
fn what_is_no_debezium_event_is_refused_with_its_line() {
    for (line, cause) in [
        (r#"{"id": 1}"#, "neither `op` nor `__op`"),
        (r#"{"id": 1, "__op": "c"}"#, "no `source.ts_ms`"),
        (r#"{"id": "#, "cut off"),
    ] {
        let sandbox = debezium();
        sandbox.put("log/0.json", format!("{}\n\n{line}\n", event("c", 1, 1, json!({"id": 1}))));
        sandbox.run("snapshot").exits(1).reports("0.json line 3").reports(cause);
    }
}

#[test]
fn debezium_events_read_as_plain_json_need_no_folder_tombstone_or_before() {
    let flattened = || {
        let sandbox = Sandbox::new();
        let rules = "check_exclude_cols: [__op, ms, __deleted, partition], updated_at: to_timestamp_millis(ms), deleted_when: __op = 'd'";
        configure(&sandbox, "log/", "", "", &format!("{LOG}, check_cols: all, {rules}"));
        sandbox
    };
    let files = [
        (
            "0.json",
            "null\n{\"id\":1,\"v\":\"a\",\"__op\":\"r\",\"ms\":5}\n{\"id\":2,\"v\":\"a\",\"__op\":\"r\",\"ms\":5}\nnull",
        ),
        (
            "1.json",
            "{\"id\":1,\"v\":\"b\",\"__op\":\"u\",\"ms\":4}\n{\"__op\":\"t\",\"ms\":6}\n{\"id\":3,\"v\":\"c\",\"__op\":\"c\",\"ms\":7}",
        ),
    ];
    in_runs_and_at_once(flattened, &files, |sandbox| {
        assert_eq!(sandbox.table("t").lines("id,v"), ["1,a", "1,b", "2,a", "3,c"]);
        assert_eq!(live(sandbox, "id"), ["3"]);
    });

    let sandbox = Sandbox::new();
    let rules = "unique_key: 'coalesce(after.id, before.id)', updated_at: to_timestamp_millis(source.ts_ms), deleted_when: op = 'd'";
    configure(&sandbox, "log/", "", "", &format!("extract: changes, strategy: check, check_cols: [after], {rules}"));
    sandbox
        .put("log/0.json", event("c", 1, 1, json!({"id": 1})).replacen('{', r#"{"before":null,"#, 1) + "\n")
        .ok("snapshot")
        .prints("1 new");
    sandbox
        .put("log/1.json", event("d", 2, 2, json!({"id": 1})).replacen('{', r#"{"after":null,"#, 1) + "\n")
        .ok("snapshot")
        .prints("1 deleted");
}
