//! The options that make a history a dimension to join to: overwritten columns, early starts and a current flag.

use crate::support::Sandbox;

const SERIES: &str = "d/{as_of}.csv";
const TIMESTAMP: &str = "unique_key: id, strategy: timestamp, updated_at: u";
const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";

fn series(config: &str, extracts: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", SERIES, config);
    for (text, day) in extracts.iter().zip(1..) {
        sandbox.put(&format!("d/2026-01-0{day}.csv"), text);
    }
    sandbox
}

#[test]
fn an_overwritten_column_changes_in_the_open_version_and_opens_none() {
    let extracts = ["id,v,seen\n1,a,1\n2,b,1\n", "id,v,seen\n1,a,2\n2,b,2\n", "id,v,seen\n1,a,3\n2,c,3\n"];
    for command in ["snapshot", "backfill"] {
        let sandbox = series(&format!("{CHECK}, overwrite_cols: [Seen]"), &extracts);
        sandbox.ok(command);
        assert_eq!(sandbox.table("t").lines("id,v,seen"), ["1,a,3", "2,b,2", "2,c,3"]);
        sandbox.ok("verify --against-source").prints("its live rows equal");
    }
}

#[test]
fn a_column_that_decides_a_change_or_is_misspelt_cannot_be_overwritten() {
    for (config, code, cause) in [
        (format!("{TIMESTAMP}, overwrite_cols: [u]"), 2, "`updated_at` reads it"),
        (format!("{TIMESTAMP}, overwrite_cols: [id]"), 2, "`unique_key` reads it"),
        (format!("{TIMESTAMP}, overwrite_cols: [last_logn]"), 1, "did you mean `last_login`"),
    ] {
        series(&config, &["id,u,last_login\n1,2025-01-01,5\n"]).run("snapshot").exits(code).reports(cause);
    }
}

#[test]
fn a_column_that_is_filled_in_bulk_is_warned_of_counted_and_then_overwritten() {
    let filled = "id,u,tier\n1,2025-01-01,gold\n2,2025-01-01,\n3,2026-01-02,lead\n";
    let sandbox = series(TIMESTAMP, &["id,u\n1,2025-01-01\n2,2025-01-01\n3,2025-01-01\n", filled]);
    sandbox.ok("snapshot").reports("`tier` has a value in 1 row").reports("`overwrite_cols`");
    sandbox.run("verify --against-source").exits(1).reports("`tier` differs in 1 live row");
    let report = sandbox.run("verify --against-source --json").exits(1).json().to_string();
    assert!(report.contains(r#""columns":{"tier":1}"#), "{report}");

    sandbox.snapshot("t", SERIES, &format!("{TIMESTAMP}, overwrite_cols: all"));
    sandbox.put("d/2026-01-03.csv", filled).ok("snapshot").prints("0 changed").prints("(1 overwritten)");
    assert_eq!(sandbox.table("t").lines("id,tier"), ["1,gold", "2,", "3,", "3,lead"]);
    sandbox.ok("verify --against-source");
    sandbox.delete("d/2026-01-03.csv");
    sandbox.run("verify --against-source").exits(1).reports("is gone");
}

#[test]
fn a_replay_warns_if_the_extract_before_it_is_gone() {
    let sandbox = series(&format!("{CHECK}, overwrite_cols: [n]"), &["id,v,n\n1,a,1\n", "id,v,n\n1,a,2\n"]);
    sandbox.ok("snapshot");
    sandbox.delete("d/2026-01-01.csv");
    sandbox.ok("replay --from 2026-01-02").reports("the extract before the replayed ones is gone");
    assert_eq!(sandbox.table("t").lines("v,n"), ["a,2"]);
}

#[test]
fn an_erased_column_is_not_overwritten_with_the_extracts_value() {
    let extracts = ["id,v,mail\n1,a,x@a\n2,b,y@a\n"];
    let sandbox = series(&format!("{CHECK}, overwrite_cols: [mail]"), &extracts);
    sandbox.ok("snapshot");
    sandbox.ok("erase t 1 --columns mail");
    sandbox.put("d/2026-01-02.csv", "id,v,mail\n1,a,secret@b\n2,b,y@b\n").ok("snapshot");
    assert_eq!(sandbox.table("t").lines("id,mail"), ["1,", "2,y@b"]);
    assert_eq!(sandbox.files_holding("secret@b"), [""; 0]);
    sandbox.ok("verify --against-source");
}

#[test]
fn only_a_keys_first_version_starts_early() {
    let extracts = [
        "id,v,born\n1,a,2020-05-01\n2,a,\n3,a,2030-01-01\n4,a,2020-05-01\n",
        "id,v,born\n1,b,2020-05-01\n2,a,\n3,a,2030-01-01\n",
        "id,v,born\n1,b,2020-05-01\n2,a,\n3,a,2030-01-01\n4,a,2020-05-01\n",
    ];
    let later = ["1,2026-01-02", "4,2026-01-03"];
    for (setting, firsts) in [
        ("born", ["1,2020-05-01", "2,2026-01-01", "3,2026-01-01", "4,2020-05-01"]),
        ("1900-01-01", ["1,1900-01-01", "2,1900-01-01", "3,1900-01-01", "4,1900-01-01"]),
    ] {
        let config = format!("{CHECK}, hard_deletes: invalidate, max_deletes: 5, first_valid_from: {setting}");
        let sandbox = series(&config, &extracts);
        sandbox.ok("snapshot");
        let mut expected = [&firsts[..], &later].concat();
        expected.sort_unstable();
        let lines = sandbox.table("t").lines("id,dbt_valid_from");
        assert_eq!(lines.iter().map(|line| &line[..12]).collect::<Vec<_>>(), expected);
        sandbox.ok("verify");
    }
}

#[test]
fn a_current_flag_can_be_added_to_a_table_and_is_false_in_a_tombstone() {
    let config = format!("{CHECK}, hard_deletes: new_record, max_deletes: 5");
    let sandbox = series(&config, &["id,v\n1,a\n2,a\n3,a\n", "id,v\n1,b\n2,a\n3,a\n"]);
    sandbox.ok("snapshot");
    sandbox.snapshot("t", SERIES, &format!("{config}, snapshot_meta_column_names: {{dbt_is_current: now}}"));
    sandbox.put("d/2026-01-03.csv", "id,v\n1,b\n2,a\n").ok("snapshot");
    assert_eq!(sandbox.table("t").lines("id,v,now"), ["1,a,false", "1,b,true", "2,a,true", "3,a,false", "3,a,false"]);
    sandbox.put("d/2026-01-04.csv", "id,v\n1,c\n2,a\n3,a\n").ok("snapshot");
    sandbox.ok("rollback t --to 2026-01-03");
    assert_eq!(sandbox.table("t").lines("id,v,now"), ["1,a,false", "1,b,true", "2,a,true", "3,a,false", "3,a,false"]);
}
