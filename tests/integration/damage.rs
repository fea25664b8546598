//! Damage to a table's files, log and journals is never believed, and each refusal has a way out.

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const LOG: &str = "warehouse/t/_delta_log";

/// A table of `days` extracts, each with one more key.
fn table(config: &str, days: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", config);
    (1..=days).for_each(|day| put_day(&sandbox, day));
    sandbox.ok("snapshot");
    sandbox
}

fn put_day(sandbox: &Sandbox, day: usize) {
    let rows: String = (1..=day).map(|id| format!("key-{id},value-{id}\n")).collect();
    sandbox.put(&format!("d/2026-01-{day:02}.csv"), format!("id,v\n{rows}"));
}

fn files(sandbox: &Sandbox, ending: &str) -> Vec<String> {
    sandbox.list("warehouse").into_iter().filter(|name| name.ends_with(ending)).collect()
}

fn commit(version: u64) -> String {
    format!("{LOG}/{version:020}.json")
}

#[test]
fn a_flipped_bit_in_a_scanned_column_is_refused_by_runs_and_readers() {
    let readers = ["show t", "history t key-1", "diff t --from 2025-01-01", "query 'select * from t'", "erase t key-1"];
    for (text, commands) in [("key-1", [&readers[..], &["snapshot"]].concat()), ("value-1", readers.to_vec())] {
        let sandbox = table(CHECK, 1);
        let name = &files(&sandbox, ".parquet")[0];
        let whole = sandbox.get(name);
        let mut bytes = whole.clone();
        bytes[memchr::memmem::find(&whole, text.as_bytes()).unwrap()] ^= 1;
        put_day(sandbox.put(name, bytes), 2);
        for command in commands {
            sandbox.run(command).exits(1).reports("fails its checksum");
        }
        sandbox.put(name, whole).ok("snapshot").prints("1 new, 0 changed, 0 deleted, 1 unchanged");
    }
}

#[test]
fn a_folder_that_has_lost_its_log_is_refused_by_every_command() {
    for loses_folder in [true, false] {
        let sandbox = table(CHECK, 2);
        files(&sandbox, ".json").iter().for_each(|name| sandbox.delete(name));
        if loses_folder {
            std::fs::remove_dir_all(sandbox.path(LOG)).unwrap();
        }
        let before = sandbox.list("warehouse");
        let commands =
            ["snapshot", "backfill --rebuild", "vacuum --retain 0s", "verify", "show t", "erase t 1", "repair"];
        for command in commands.into_iter().chain(["rollback t --to-version 0"]) {
            sandbox.run(command).exits(1).reports("the commits in its `_delta_log` are gone");
        }
        assert_eq!(sandbox.list("warehouse"), before);
    }
}

#[test]
fn a_commit_that_has_lost_its_last_line_is_found_and_can_be_undone() {
    let sandbox = table(CHECK, 3);
    let text = sandbox.read(&commit(2));
    sandbox.write(&commit(2), &text[..=text.trim_end().rfind('\n').unwrap()]);
    sandbox.run("verify").exits(1).reports("has 2 live keys, and its ledger says 3");
    put_day(&sandbox, 4);
    for command in ["snapshot", "vacuum --retain 0s", "show t"] {
        sandbox.run(command).exits(1).reports("fails its checksum");
    }
    sandbox.ok("rollback t --to-version 1");
    sandbox.ok("snapshot");
    sandbox.ok("verify").prints("4 versions of 4 keys");
}

#[test]
fn false_statistics_and_state_in_the_log_are_not_believed() {
    let sandbox = table(CHECK, 1);
    let text = sandbox.read(&commit(0));
    put_day(&sandbox, 2);
    sandbox.write(&commit(0), text.replace(r#"unique_key\":[\"id"#, r#"unique_key\":[\"v"#));
    sandbox.run("snapshot").exits(1).reports("they fail their checksum");

    sandbox.write(&commit(0), text.replace("key-1", "key-9"));
    sandbox.ok("history t key-1").prints("value-1");
    sandbox.ok("snapshot");
    sandbox.ok("history t key-1").prints("value-1");
    sandbox.run("verify").exits(1).reports("are wrong for the column `id`");
}

#[test]
fn a_damaged_or_missing_checkpoint_has_a_hint_that_works() {
    for is_missing in [false, true] {
        let sandbox = table(&format!("{CHECK}, table_properties: {{delta.checkpointInterval: '2'}}"), 3);
        let checkpoint = format!("{LOG}/{:020}.checkpoint.parquet", 2);
        sandbox.put(&checkpoint, &sandbox.get(&checkpoint)[..100]);
        if is_missing {
            sandbox.delete(&checkpoint);
        }
        sandbox.run("show t").exits(1).reports("deleting it and `_last_checkpoint`");
        if !is_missing {
            sandbox.delete(&checkpoint);
        }
        sandbox.delete(&format!("{LOG}/_last_checkpoint"));
        sandbox.ok("verify").prints("3 versions");
    }
}

#[test]
fn a_lost_or_damaged_ledger_is_repaired_with_every_row() {
    for is_lost in [true, false] {
        let sandbox = table(CHECK, 3);
        sandbox.ok("vacuum --retain 0s");
        let rows = sandbox.table("t").rows;
        for name in files(&sandbox, ".journal") {
            if is_lost {
                sandbox.delete(&name)
            } else {
                _ = sandbox.put(&name, sandbox.get(&name).to_ascii_uppercase())
            }
        }
        put_day(&sandbox, 4);
        assert_eq!(sandbox.run("verify").exits(1).advice(), "repair t");
        sandbox.ok("repair --dry-run").prints("would keep every row");
        sandbox.ok(sandbox.run("snapshot").exits(1).advice()).prints("entries of the ledger");
        assert_eq!(sandbox.table("t").rows, rows);
        assert_eq!(sandbox.ok("snapshot").prints("1 new, 0 changed, 0 deleted, 3 unchanged").stderr, "");
        sandbox.ok("repair").prints("every journal is whole");
        sandbox.ok("verify");

        sandbox.delete("d/2026-01-01.csv");
        sandbox.run("backfill --rebuild").exits(1).reports("would lose history");
        put_day(&sandbox, 1);
        sandbox.ok("backfill --rebuild");
    }
}

#[test]
fn a_repaired_log_applies_no_file_twice() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", &format!("{CHECK}, extract: changes, updated_at: u, deleted_when: v = 'D'"));
    sandbox.put("d/1.csv", "id,u,v\n1,2026-01-01,a\n1,,D\n1,2026-01-02,b\n").age("d/1.csv", 60).ok("snapshot");
    files(&sandbox, ".journal").iter().for_each(|name| sandbox.delete(name));
    sandbox.put("d/2.csv", "id,u,v\n2,2026-01-03,c\n");
    sandbox.ok(sandbox.run("snapshot").exits(1).advice());
    sandbox.ok("snapshot").prints("1 new, 0 changed, 0 deleted, 0 unchanged");
    sandbox.ok("snapshot").prints("up to date");
}

#[test]
fn vacuum_spares_the_files_of_a_commit_that_was_lost() {
    let sandbox = table(CHECK, 2);
    sandbox.delete(&commit(1));
    sandbox.ok("vacuum").prints("deleted 0 files");
}

#[test]
fn a_commit_that_is_cut_short_is_found_under_later_commits_too() {
    for (lines, has_later_commit) in [(0, false), (1, false), (1, true), (2, true)] {
        let sandbox = table(CHECK, 3);
        sandbox.write(&commit(2), sandbox.read(&commit(2)).split_inclusive('\n').take(lines).collect::<String>());
        if has_later_commit {
            sandbox.write(&commit(3), r#"{"commitInfo":{"operation":"OPTIMIZE","engineInfo":"another"}}"#);
        }
        put_day(&sandbox, 4);
        for command in ["snapshot", "verify", "vacuum"] {
            sandbox.run(command).exits(1).reports("is damaged at or before commit 2");
        }
    }
}
