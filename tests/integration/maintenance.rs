//! `verify`, `rollback`, `erase`, `vacuum` and `import`, as their user and a script see them.

use serde_json::json;

use crate::support::Sandbox;

fn applied_sample() -> Sandbox {
    let sandbox = Sandbox::sample();
    sandbox.ok("snapshot");
    sandbox
}

#[test]
fn verify_fails_on_a_damaged_table_and_still_checks_the_others() {
    let sandbox = applied_sample();
    for file in sandbox.list("warehouse/customers_snapshot").iter().filter(|file| file.ends_with(".parquet")) {
        sandbox.delete(file);
    }
    let run = sandbox.run("verify --json").exits(1).reports("`customers_snapshot` is not sound");
    let results = &run.json()["results"];
    assert!(results[0]["problems"][0].as_str().unwrap().contains("missing or damaged"), "{run}");
    assert_eq!([&results[1]["problems"], &results[1]["versions"]], [&json!([]), &json!(10)]);
    sandbox.run("show customers_snapshot").exits(1).reports("missing or damaged");
}

#[test]
fn a_table_that_does_not_exist_fails_only_when_it_is_named() {
    let sandbox = Sandbox::sample();
    for command in ["verify", "vacuum"] {
        sandbox.ok(command).prints("orders_snapshot: no table yet");
        sandbox.run(&format!("{command} orders_snapshot")).exits(1).reports("there is no table");
    }
}

#[test]
fn dry_runs_say_what_they_would_do_and_change_nothing() {
    let sandbox = applied_sample();
    let before = sandbox.list("warehouse");
    sandbox.ok("rollback orders_snapshot --to-version 1 --dry-run").prints("would roll back to commit 1, undoing 2");
    sandbox.ok("erase orders_snapshot 1041 --dry-run").prints("would erase 3 versions");
    sandbox.ok("vacuum --retain 0s --dry-run").prints("orders_snapshot: would delete");
    assert_eq!(sandbox.list("warehouse"), before);
}

#[test]
fn rollback_and_erase_report_their_commits() {
    let sandbox = applied_sample();
    sandbox.run("rollback orders_snapshot").exits(2).reports("--to-version");
    sandbox.ok("rollback orders_snapshot --to 2026-02-01").prints("nothing to undo");
    let undone = sandbox.ok("rollback warehouse/orders_snapshot --to 2026-01-03 --json").json();
    assert_eq!([&undone["to_version"], &undone["version"]], [2, 4]);
    assert_eq!(undone["undone"][0]["as_of"], "2026-01-04T00:00:00Z");

    let erased = sandbox.ok("erase orders_snapshot 1041 1043 --json").json();
    assert_eq!([&erased["versions"], &erased["version"]], [3, 5]);
    assert_eq!(sandbox.table("orders_snapshot").lines("id"), ["1042", "1042", "1042", "1044", "1044"]);
    sandbox.ok("erase orders_snapshot 9").reports("no version of any");
}

#[test]
fn a_history_survives_export_and_import() {
    let original = applied_sample();
    for file in ["history.csv", "history.parquet"] {
        let sandbox = Sandbox::sample();
        original.ok(&format!("query 'select * from orders_snapshot' --output {}", sandbox.path(file).display()));
        sandbox.ok(&format!("import orders_snapshot --from {file}")).prints("imported 10 versions of 5 keys (4 live)");
        assert_eq!(sandbox.table("orders_snapshot").rows, original.table("orders_snapshot").rows);
        sandbox.run(&format!("import orders_snapshot --from {file}")).exits(1).reports("already a table");
    }
}

#[test]
fn a_rollback_is_refused_behind_an_erasure_or_a_vacuum() {
    for (command, cause) in
        [("erase orders_snapshot 1041", "keys were erased in commit 4"), ("vacuum --retain 0s", "commit 1 is gone")]
    {
        let sandbox = Sandbox::sample();
        sandbox.ok("snapshot");
        sandbox.ok(command);
        sandbox.run("rollback orders_snapshot --to-version 1").exits(1).reports(cause);
    }
}
