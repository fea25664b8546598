//! `replay`, `rollback` by time and `on_late_data`, as their user sees them.

use serde_json::json;

use crate::support::{Sandbox, Storage, copy_folder};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate";
const LOG: &str = "unique_key: id, strategy: check, check_cols: all, extract: changes, updated_at: u";
const NIGHTS: [&str; 4] = ["1,a\n2,a\n", "1,b\n2,a\n3,a\n", "1,c\n3,a\n", "1,c\n2,d\n3,d\n"];

fn night(sandbox: &Sandbox, day: usize, rows: &str) {
    sandbox.put(&format!("d/2026-01-0{day}/0.csv"), format!("id,v\n{rows}"));
}

/// Has applied these of the [`NIGHTS`], which count from 1.
fn with_nights(storage: Storage, days: &[usize], more_config: &str) -> Sandbox {
    let sandbox = Sandbox::on(storage);
    sandbox.snapshot("t", "d/{as_of}/", &format!("{CHECK}, {more_config}"));
    days.iter().for_each(|day| night(&sandbox, *day, NIGHTS[day - 1]));
    sandbox.ok("snapshot");
    sandbox
}

#[track_caller]
fn assert_clean_run_of(sandbox: &Sandbox, days: &[usize]) {
    assert_eq!(sandbox.table("t").rows, with_nights(Storage::Disk, days, "").table("t").rows);
    sandbox.ok("verify");
}

#[test]
fn the_warning_of_a_late_night_gives_the_command_that_takes_it_in() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = with_nights(storage, &[1, 3, 4], "");
        sandbox.ok("vacuum --retain 0s");
        sandbox.delete("d/2026-01-01/0.csv");
        night(&sandbox, 2, NIGHTS[1]);
        let warned = sandbox.ok("snapshot").reports("arrived late");
        assert_eq!(warned.advice(), "replay --from 2026-01-02 --select t");

        let files = sandbox.list("warehouse");
        sandbox
            .ok(&format!("{} --dry-run", warned.advice()))
            .prints("would be added: 2, retimed: 1, corrected: 0, withdrawn: 1");
        assert_eq!(sandbox.list("warehouse"), files);

        let commits = sandbox.commits("t");
        let replayed = sandbox.ok(warned.advice()).prints("were added: 2, retimed: 1, corrected: 0, withdrawn: 1");
        assert_eq!(sandbox.commits("t"), commits + 1);
        assert_clean_run_of(&sandbox, &[1, 2, 3, 4]);
        sandbox.ok(&format!("{} --format csv", replayed.advice())).prints("delete");
        assert_eq!(sandbox.ok("snapshot").stderr, "");
        sandbox.ok(warned.advice()).prints("added: 0, retimed: 0, corrected: 0, withdrawn: 0");
    }
}

#[test]
fn on_late_data_replays_or_fails() {
    let replaying = with_nights(Storage::Disk, &[1, 3], "on_late_data: replay");
    let failing = with_nights(Storage::Disk, &[1, 3], "on_late_data: fail");
    for sandbox in [&replaying, &failing] {
        night(sandbox, 2, NIGHTS[1]);
        night(sandbox, 4, NIGHTS[3]);
    }
    let result = replaying.ok("snapshot --json").json();
    assert_eq!(result["results"][0]["replayed"]["withdrawn"], json!(1));
    assert_clean_run_of(&replaying, &[1, 2, 3, 4]);

    let refused = failing.run("snapshot").exits(1).reports("`on_late_data` is `fail`");
    assert_clean_run_of(&failing, &[1, 3]);
    failing.ok(refused.advice());
    assert_clean_run_of(&failing, &[1, 2, 3, 4]);
}

#[test]
fn a_corrected_night_is_taken_in() {
    let sandbox = with_nights(Storage::Disk, &[1], "");
    night(&sandbox, 2, "1,wrong\n2,wrong\n3,a\n");
    night(&sandbox, 3, NIGHTS[2]);
    sandbox.ok("snapshot");
    night(&sandbox, 2, NIGHTS[1]);
    let warned = sandbox.ok("snapshot").reports("was rewritten");
    sandbox.ok(warned.advice()).prints("added: 0, retimed: 1, corrected: 1, withdrawn: 1");
    assert_clean_run_of(&sandbox, &[1, 2, 3]);
}

#[test]
fn a_replay_is_refused_if_one_of_its_extracts_is_gone_or_shortened() {
    for is_gone in [true, false] {
        let sandbox = with_nights(Storage::Disk, &[1, 2, 3, 4], "");
        match is_gone {
            true => std::fs::remove_dir_all(sandbox.path("d/2026-01-02")).unwrap(),
            false => night(&sandbox, 2, "2,a\n"),
        }
        sandbox.run("replay --from 2026-01-02").exits(1).reports("would lose history").reports("2026-01-02");
        assert_clean_run_of(&sandbox, &[1, 2, 3, 4]);
        sandbox.ok("replay --from 2026-01-03");
        assert_clean_run_of(&sandbox, &[1, 2, 3, 4]);
    }
}

#[test]
fn a_night_that_is_beyond_repair_holds_up_no_later_one() {
    for setting in ["warn", "replay"] {
        let sandbox = with_nights(Storage::Disk, &[1, 2, 4], &format!("on_late_data: {setting}"));
        night(&sandbox, 1, "1,other\n2,a\n");
        std::fs::remove_dir_all(sandbox.path("d/2026-01-02")).unwrap();
        night(&sandbox, 3, NIGHTS[2]);
        let run = sandbox.ok("snapshot");
        if setting == "warn" {
            sandbox.ok(run.advice());
        }
        assert_clean_run_of(&sandbox, &[1, 2, 3, 4]);
    }
}

#[test]
fn a_last_extract_that_gains_a_file_is_replayed_unless_late_data_fails() {
    for (setting, code) in [("warn", 0), ("replay", 0), ("fail", 1)] {
        let sandbox = with_nights(Storage::Disk, &[1], &format!("on_late_data: {setting}"));
        night(&sandbox, 2, "1,b\n3,a\n");
        sandbox.ok("snapshot");
        sandbox.put("d/2026-01-02/1.csv", "id,v\n2,a\n");
        let run = sandbox.run("snapshot").exits(code);
        if code == 1 {
            sandbox.ok(run.reports("has gained files").advice());
        }
        assert_clean_run_of(&sandbox, &[1, 2]);
    }
}

#[test]
fn files_that_are_written_again_or_moved_are_not_rewritten() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = with_nights(storage, &[1, 2, 3], "on_late_data: fail");
        (1..=4).for_each(|day| night(&sandbox, day, NIGHTS[day - 1]));
        assert_eq!(sandbox.ok("snapshot").stderr, "");
        assert_clean_run_of(&sandbox, &[1, 2, 3, 4]);
    }
    let sandbox = with_nights(Storage::Disk, &[1, 2, 3], "");
    copy_folder(&sandbox.path("d"), &sandbox.path("elsewhere"));
    sandbox.snapshot("t", "elsewhere/{as_of}/", &format!("{CHECK}, on_late_data: fail"));
    assert_eq!(sandbox.ok("snapshot").stderr, "");
    assert_clean_run_of(&sandbox, &[1, 2, 3]);
}

#[test]
fn an_applied_date_under_skip_draws_a_warning_until_it_is_replayed() {
    let sandbox = with_nights(Storage::Disk, &[1, 2, 3, 4], "");
    sandbox.write("snapshots.yml", sandbox.read("snapshots.yml") + "external: {skip: ['2026-01-02']}\n");
    let warned = sandbox.ok("snapshot").reports("has already applied 1 extract that `skip` lists");
    sandbox.ok(warned.advice());
    assert_clean_run_of(&sandbox, &[1, 3, 4]);
    assert_eq!(sandbox.ok("snapshot").stderr, "");
}

#[test]
fn a_late_event_is_put_in_its_place_by_the_command_in_the_warning() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "log/", LOG).put("log/0.csv", "id,v,u\n1,a,2026-01-01\n").ok("snapshot");
    sandbox.put("log/1.csv", "id,v,u\n1,c,2026-01-03\n").ok("snapshot");
    sandbox.delete("log/0.csv");
    let warned = sandbox.put("log/2.csv", "id,v,u\n1,b,2026-01-02\n").ok("snapshot");
    assert_eq!(warned.advice(), "replay --from 2026-01-02 --select t");
    sandbox.ok(warned.advice());
    let days = ["a,2026-01-02 00:00:00", "b,2026-01-03 00:00:00", "c,"];
    assert_eq!(sandbox.table("t").lines("v,dbt_valid_to"), days);
    sandbox.run("replay --from 2026-01-01").exits(1).reports("the log has lost 1 applied file");
}

#[test]
fn rollback_takes_a_selection_and_needs_no_old_file() {
    let clean = Sandbox::sample();
    clean.ok("snapshot --as-of 2026-01-02");
    clean.ok("erase orders_snapshot 1041");
    let sandbox = Sandbox::sample();
    sandbox.ok("backfill");
    sandbox.ok("erase orders_snapshot 1041");
    sandbox.ok("vacuum --retain 0s");
    std::fs::remove_dir_all(sandbox.path("data")).unwrap();

    let results = sandbox.ok("rollback --select source:shop+ --to 2026-01-02 --json").json();
    assert_eq!(results["results"].as_array().unwrap().len(), 2);
    for name in ["customers_snapshot", "orders_snapshot"] {
        assert_eq!(sandbox.table(name).rows, clean.table(name).rows);
    }
    sandbox.ok("verify");
}

#[test]
fn changes_gives_the_net_rows_and_the_next_commit() {
    let sandbox = with_nights(Storage::Disk, &[1, 2, 3], "");
    let run = sandbox.ok("changes t --since 0 --format json --quiet").reports("--since 2");
    let row = |row: &serde_json::Value| {
        format!("{} {} {} {}", row["id"], row["v"], row["_change_type"], row["_commit_version"]).replace('"', "")
    };
    let mut rows: Vec<_> = run.json().as_array().unwrap().iter().map(row).collect();
    rows.sort();
    let expected = [
        "1 a update_postimage 1",
        "1 a update_preimage 1",
        "1 b insert 2",
        "1 c insert 2",
        "2 a update_postimage 2",
        "2 a update_preimage 2",
        "3 a insert 1",
    ];
    assert_eq!(rows, expected);
    assert_eq!(sandbox.ok("changes t --since 2 --format json").reports("--since 2").json(), json!([]));
    sandbox.run("changes t --since 3").exits(1).reports("its latest is 2");
    sandbox.ok("vacuum --retain 0s");
    sandbox.run("changes t --since 0").exits(1).reports("too old").reports("go on with `--since 3`");
}
