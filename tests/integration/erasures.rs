//! `erase` as requests come, and `keep_history`.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Run, Sandbox};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate, max_deletes: 100%";
const PEOPLE: &str = "id,name,email\n1,Ann,ann@x.org\n3,Zed,zed@x.org\n";
const MARIA: &str = "2,Maria Secret,maria@secret.org\n";

fn day(sandbox: &Sandbox, day: u32, rows: &str) -> Run {
    sandbox.put(&format!("d/2026-01-{day:02}.csv"), rows).ok("snapshot")
}

/// An extract of a time after the erasure, in a file that was written after it.
fn later(sandbox: &Sandbox, hours: i64, rows: &str) -> Run {
    let time = chrono::Utc::now() + chrono::TimeDelta::hours(hours);
    sandbox.put(&format!("d/{}.csv", time.format("%Y-%m-%dT%H%M%S")), rows).ok("snapshot")
}

fn people(config: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", &format!("{CHECK}, {config}"));
    day(&sandbox, 1, PEOPLE);
    day(&sandbox, 2, &format!("{PEOPLE}{MARIA}"));
    sandbox
}

#[test]
fn no_commit_checkpoint_or_feed_file_keeps_an_erased_row() {
    let sandbox = people("table_properties: {delta.enableChangeDataFeed: true}");
    for number in 3..13 {
        day(&sandbox, number, &format!("{PEOPLE}{MARIA}").replace("Zed", &format!("Zed {number}")));
    }
    let log = |sandbox: &Sandbox| {
        let names = sandbox.list("warehouse/t/_delta_log").into_iter().filter(|name| !name.contains("_lakesnap"));
        names
            .map(|name| (sandbox.get(&name).len(), std::fs::metadata(sandbox.path(&name)).unwrap().modified().unwrap()))
            .collect::<Vec<_>>()
    };
    let before = log(&sandbox);
    assert!(sandbox.files_holding("secret").iter().any(|name| name.ends_with(".json")));

    sandbox.ok("erase t 2");
    assert_eq!(sandbox.files_holding("ecret"), [""; 0]);
    assert!(
        before.iter().all(|file| log(&sandbox).contains(file)),
        "engines go by the sizes and times of the log's files"
    );
    assert_eq!(sandbox.table("t").rows.len(), 12);
    sandbox.ok("verify --deep");
    let changes = sandbox.ok("changes t --since 10 --json").json();
    let deletes: Vec<_> = changes.as_array().unwrap().iter().filter(|row| row["_change_type"] == "delete").collect();
    assert_eq!(deletes.len(), 1);
    assert_eq!([&deletes[0]["id"], &deletes[0]["dbt_valid_from"]], [&json!(null); 2]);
    assert_eq!(changes.as_array().unwrap().len(), 4, "one delete, one update and one insert");
}

#[test]
fn other_engines_files_go_whatever_their_names_and_other_files_are_named() {
    let sandbox = people("");
    let holder = sandbox.files_holding("Maria").into_iter().find(|name| name.ends_with(".parquet")).unwrap();
    let bytes = sandbox.get(&holder);
    sandbox.put("warehouse/t/20260101_000000_00001_abcde_1", &bytes).put("warehouse/t/Xy/part-0.parquet", &bytes);
    sandbox.put("warehouse/t/part-1.parquet", &bytes[..bytes.len() - 9]).put("warehouse/t/_delta_log/.1.tmp", "Maria");
    sandbox.put("warehouse/t/notes.txt", "ours");
    let commit = json!({"commitInfo": {"operation": "DELETE", "operationParameters": {"predicate": "name = 'Maria'"}}});
    sandbox.put("warehouse/t/_delta_log/00000000000000000002.json", commit.to_string());

    let receipt = sandbox.ok("erase t 2 --json").reports("notes.txt").json();
    assert_eq!(receipt["not_searched"], json!(["notes.txt"]));
    assert_eq!(sandbox.files_holding("Maria"), [""; 0]);
    assert_eq!(sandbox.get("warehouse/t/notes.txt"), b"ours");
}

#[test]
fn a_key_that_was_never_there_changes_nothing_else() {
    let sandbox = people("");
    let files: Vec<_> = sandbox.list("warehouse/t").into_iter().map(|name| (sandbox.get(&name), name)).collect();
    sandbox.ok("erase t 99").reports("no version of any");
    assert!(files.iter().all(|(bytes, name)| sandbox.get(name) == *bytes));
    sandbox.ok("rollback t --to-version 0");
    sandbox.snapshot("t", "d/{as_of}.csv", &CHECK.replace("unique_key: id", "unique_key: email")).ok("snapshot");
    assert_eq!(sandbox.table("t").lines("id"), ["1", "2", "3"]);
}

#[test]
fn a_key_that_only_an_undone_extract_had_is_erased() {
    let sandbox = people("");
    sandbox.ok("rollback t --to-version 0");
    sandbox.ok("erase t 2");
    assert_eq!(sandbox.files_holding("Maria"), [""; 0]);
    sandbox.ok("snapshot").prints("0 new");
}

#[test]
fn an_erased_key_stays_erased_under_another_type() {
    let typed = [("1.50", "2.25", "decimal(9,2)"), ("007", "8", "bigint"), ("31/01/2026", "30/01/2026", "date")];
    for (key, other, data_type) in typed {
        for [first, then] in [[data_type, "string"], ["string", data_type]] {
            let sandbox = Sandbox::new();
            let configure = |data_type: &str| {
                let columns = format!("columns: [{{name: id, data_type: '{data_type}'}}]");
                sandbox.write(
                    "snapshots.yml",
                    format!("snapshots: [{{name: t, relation: 'd/{{as_of}}.csv', {columns}, config: {{{CHECK}}}}}]"),
                );
            };
            configure(first);
            day(&sandbox, 1, &format!("id,v\n{key},secret\n{other},kept\n"));
            let spelt = if first == "bigint" { "7" } else { key };
            sandbox.ok(&format!("erase t {spelt}")).prints("erased 1 version");
            configure(then);
            // The other key is now spelt otherwise too.
            sandbox.ok("backfill --rebuild --allow-deletes");
            assert_eq!(sandbox.table("t").lines("v"), ["kept"], "{key} from {first} to {then}");
        }
    }
}

#[test]
fn keys_come_from_files_as_people_save_them_and_from_stdin() {
    let files =
        ["id\n2\n3\n", "\u{feff} ID ;ticket\r\n\r\n2;01/02/2026\r\n;\r\n3;x\r\n", "email\nmaria@secret.org\nzed@x.org"];
    for text in files {
        let sandbox = people("");
        let receipt = sandbox.write("keys.csv", text).ok("erase t --keys-from keys.csv --json");
        assert!(!receipt.stdout.contains('@'));
        assert_eq!(["keys", "keys_found", "versions"].map(|name| receipt.json()[name].clone()), [2, 2, 2], "{text}");
        assert_eq!(sandbox.table("t").lines("id"), ["1"]);
    }

    let sandbox = people("");
    for (text, code, cause) in
        [("2\n3\n", 2, "first line `id`"), ("id,x\n,1\n", 1, "1 row with no `id`"), ("id\nx\n", 2, "`x`")]
    {
        sandbox.write("keys.csv", text).run("erase t --keys-from keys.csv").exits(code).reports(cause);
    }
    assert_eq!(sandbox.commits("t"), 2);
    let mut child = sandbox.command("erase t --keys-from - --quiet").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"id\n1\n").unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(sandbox.table("t").lines("id"), ["2", "3"]);
}

#[test]
fn a_condition_picks_whole_keys_in_many_tables() {
    let sandbox = Sandbox::new();
    let snapshot = |name: &str, key: &str| {
        format!("{{name: {name}, relation: '{name}/{{as_of}}.csv', config: {{{}}}}}", CHECK.replace("key: id", key))
    };
    sandbox.write(
        "snapshots.yml",
        format!("snapshots: [{}, {}]", snapshot("people", "key: person"), snapshot("orders", "key: id")),
    );
    sandbox
        .put("people/2026-01-01.csv", "person,v\n1,a\n2,a\n")
        .put("orders/2026-01-01.csv", "id,person\n1,2\n2,1\n3,\n");
    sandbox.put("orders/2026-01-02.csv", "id,person\n1,1\n2,1\n3,\n").ok("snapshot");

    sandbox.run("erase 2 --select people orders").exits(2).reports("different keys");
    sandbox.run("erase --select nothing --where true").exits(2).reports("matches no snapshot");
    sandbox.run("erase people --where v").exits(2).reports("must be a condition");
    let results = sandbox.ok("erase --select people orders --where 'person = 2' --json").json();
    assert_eq!(results["results"].as_array().unwrap().len(), 2);
    assert_eq!(sandbox.table("people").lines("person"), ["1"]);
    assert_eq!(sandbox.table("orders").lines("id"), ["2", "3"]);
    sandbox.ok("erase orders --where 'person = 2'").reports("no key is erased");
    sandbox.ok("log orders").prints("erased 2 versions of 1 key");
}

#[test]
fn erased_columns_stay_null_and_open_no_version() {
    for config in ["", "deletion_vectors: true"] {
        let sandbox = people(config);
        day(&sandbox, 3, &format!("{PEOPLE}2,Maria,maria@secret.org\n"));
        sandbox.run("erase t 2 --columns id").exits(2).reports("`unique_key` reads it");
        sandbox.run("erase t 2 --columns emial").exits(2).reports("no column `emial`");
        sandbox.ok("erase t 2 --columns EMAIL").prints("erased email in 2 versions");
        assert_eq!(sandbox.files_holding("@secret"), [""; 0]);

        later(&sandbox, 1, &format!("{PEOPLE}2,Maria,new@secret.org\n")).prints("0 changed");
        later(&sandbox, 2, &format!("{PEOPLE}2,Mary,new@secret.org\n")).prints("1 changed");
        let expected = ["Ann,ann@x.org", "Maria Secret,", "Maria,", "Mary,", "Zed,zed@x.org"];
        assert_eq!(sandbox.table("t").lines("name,email"), expected);
        sandbox.ok("backfill --rebuild");
        assert_eq!(sandbox.table("t").lines("name,email"), expected);
        assert_eq!(sandbox.files_holding("@secret"), [""; 0]);
    }
}

#[test]
fn an_erased_key_returns_with_a_warning_unless_it_was_erased_forever() {
    let sandbox = people("");
    sandbox.ok("erase t 1");
    sandbox.ok("erase t 2 --forever");
    sandbox.ok("rollback t --to 2026-01-01");
    later(&sandbox, 1, &format!("{PEOPLE}{MARIA}")).reports("brings back 1 erased key");
    assert_eq!(later(&sandbox, 2, &format!("{PEOPLE}{MARIA}")).stderr, "");
    assert_eq!(sandbox.table("t").lines("id"), ["1", "3"]);
    assert_eq!(sandbox.files_holding("Maria"), [""; 0]);
}

#[test]
fn keep_history_removes_ended_versions_and_refuses_earlier_times() {
    let sandbox = people("table_properties: {delta.enableChangeDataFeed: true}");
    day(&sandbox, 3, &format!("{PEOPLE}2,Mary,mary@x.org\n"));
    let recent = chrono::Utc::now().date_naive() - chrono::Days::new(2);
    sandbox.put(&format!("d/{recent}.csv"), PEOPLE).ok("snapshot");
    let keep = |text: &str| sandbox.snapshot("t", "d/{as_of}.csv", &format!("{CHECK}, keep_history: {text}"));
    keep("6m").run("vacuum").exits(2).reports("18months");
    keep("30d").ok("vacuum --dry-run").prints("would remove 1 version");
    sandbox.ok("show t --as-of 2026-01-02").prints("Maria");

    sandbox.ok("vacuum").prints("removed 1 version");
    assert_eq!(sandbox.table("t").lines("name"), ["Ann", "Mary", "Zed"]);
    assert_eq!(sandbox.files_holding("Maria"), [""; 0]);
    for command in [
        "show t --as-of 2026-01-02",
        "diff t --from 2026-01-02",
        "query \"select * from as_of(t, '2026-01-02')\"",
        "rollback t --to 2026-01-02",
        "rollback t --to-version 1",
        "backfill --rebuild",
    ] {
        assert_eq!(sandbox.run(command).exits(1).reports("keep_history").stdout, "");
    }
    sandbox.ok(sandbox.run("replay --from 2026-01-02").exits(1).advice());
    sandbox.ok(&format!("rollback t --to {}", recent - chrono::Days::new(1)));
    sandbox.ok("show t").prints("Mary");
    sandbox.ok("verify --deep");
    sandbox.ok("log t").prints("expired 1 version");
}

#[test]
fn a_rollback_is_refused_if_it_needs_an_expired_version() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", "unique_key: id, strategy: timestamp, updated_at: u, keep_history: 30d");
    let ago = |days| chrono::Utc::now().date_naive() - chrono::Days::new(days);
    sandbox
        .put(&format!("d/{}.csv", ago(5)), "id,u\n1,2020-01-01\n")
        .put(&format!("d/{}.csv", ago(3)), "id,u\n1,2020-01-02\n");
    sandbox.ok("snapshot");
    sandbox.ok("vacuum").prints("removed 1 version");
    sandbox.run(&format!("rollback t --to {}", ago(4))).exits(1).reports("keep_history");
}
