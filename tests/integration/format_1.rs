//! A table that an earlier build wrote. It pins what is stored: properties, journals, checksums and fingerprints.

use serde_json::json;

use crate::support::{Sandbox, copy_folder, repository};

const COLUMNS: &str = "id,name,dbt_valid_from,dbt_valid_to,dbt_is_deleted";
const HISTORY: [&str; 10] = [
    "1,bolt,2026-01-01 00:00:00,2026-01-02 00:00:00,False",
    "1,hex bolt,2026-01-02 00:00:00,,False",
    "2,a name of over twelve bytes,2026-01-01 00:00:00,,False",
    "3,écrou,2026-01-01 00:00:00,,False",
    "4,,2026-01-01 00:00:00,,False",
    "6,,2026-01-01 00:00:00,,False",
    "7,pin,2026-01-01 00:00:00,,False",
    "8,nail,2026-01-01 00:00:00,,False",
    "9,clip,2026-01-01 00:00:00,2026-01-03 00:00:00,False",
    "9,clip,2026-01-03 00:00:00,,True",
];

fn fixture() -> Sandbox {
    let sandbox = Sandbox::new();
    copy_folder(&repository().join("tests/fixtures/format-1"), &sandbox.path(""));
    sandbox
}

#[test]
fn an_earlier_builds_table_verifies_and_reads_whole() {
    let sandbox = fixture();
    sandbox.ok("verify items --deep").prints("sound, with 10 versions of 8 keys (7 live)");
    assert_eq!(sandbox.table("items").lines(COLUMNS), HISTORY);
    let log = sandbox.ok("log items --json").json();
    assert_eq!(log.as_array().unwrap().len(), 4);
    assert_eq!(log[2]["erasure"], "erased the versions of 1 key");

    let rows = sandbox.ok("query 'select * from items order by id, dbt_valid_from' --json").json();
    assert_eq!(rows.as_array().unwrap().len(), HISTORY.len());
    let second = json!({
        "id": 2, "name": "a name of over twelve bytes", "price": 2.25, "weight": 0.25, "sold": true,
        "since": "2025-03-02", "seen": "2025-03-02T09:30:00.12Z", "size": {"w": 2, "unit": "mm"}, "tags": ["a", "a"],
        "dbt_scd_id": "7dd44d76bed60acec6c3e3b8be6d56cd", "dbt_updated_at": "2026-01-01T00:00:00Z",
        "dbt_valid_from": "2026-01-01T00:00:00Z", "dbt_valid_to": null, "dbt_is_deleted": "False",
    });
    assert_eq!(rows[2], second);
}

#[test]
fn an_earlier_builds_table_takes_another_extract() {
    let sandbox = fixture();
    // Key 7 changes and 9 returns. Key 5 is still in the extract, and must stay erased.
    sandbox.write("in/2026-01-04.jsonl", sandbox.read("in/2026-01-02.jsonl").replace("pin", "peg"));
    let run = sandbox.ok("snapshot").prints("1 new, 1 changed, 0 deleted, 7 unchanged  commit 5");
    assert_eq!(run.stdout.lines().count(), 1, "{run}");

    let changes = [
        "7,peg,2026-01-04 00:00:00,,False",
        "7,pin,2026-01-01 00:00:00,2026-01-04 00:00:00,False",
        HISTORY[7],
        HISTORY[8],
        "9,clip,2026-01-03 00:00:00,2026-01-04 00:00:00,True",
        "9,clip,2026-01-04 00:00:00,,False",
    ];
    assert_eq!(sandbox.table("items").lines(COLUMNS), [&HISTORY[..6], &changes].concat());
    sandbox.ok("verify items --deep");
}

#[test]
fn the_next_commit_upgrades_the_table_and_earlier_versions_stay_within_reach() {
    let sandbox = fixture();
    let format = || sandbox.table("items").properties["lakesnap.format"].clone();
    sandbox.ok("snapshot --dry-run");
    assert_eq!(format(), "1");
    sandbox.write("in/2026-01-04.jsonl", sandbox.read("in/2026-01-02.jsonl").replace("pin", "peg")).ok("snapshot");
    assert_eq!(format(), "2");
    let extended = sandbox.table("items").lines(COLUMNS);

    sandbox.ok("rollback items --to-version 4");
    assert_eq!(sandbox.table("items").lines(COLUMNS), HISTORY);
    assert_eq!(format(), "2");

    // Trino's vacuum deletes this folder. Key 5 must stay erased without it.
    std::fs::remove_dir_all(sandbox.path("warehouse/items/_lakesnap")).unwrap();
    for command in ["snapshot", "backfill --rebuild", "vacuum --retain 0s", "verify --deep"] {
        sandbox.ok(command);
        assert_eq!(sandbox.table("items").lines(COLUMNS), extended, "{command}");
    }
    assert_eq!(sandbox.ok("log items --json").json().as_array().unwrap().len(), 5);
}

#[test]
fn erasing_a_key_again_takes_out_what_an_earlier_build_left_in_the_log() {
    let sandbox = fixture();
    let first_commit = || sandbox.read("warehouse/items/_delta_log/00000000000000000000.json");
    assert!(first_commit().contains("écrou"));
    sandbox.ok("erase items 5");
    assert!(!first_commit().contains("écrou"), "the bounds of a file that is gone may be an erased key's");
    assert!(
        !sandbox.list("warehouse/items/_lakesnap").iter().any(|name| sandbox.get(name).len() == 32),
        "its unsalted hash"
    );
    assert_eq!(sandbox.table("items").lines(COLUMNS), HISTORY);
    sandbox.ok("verify items --deep");
}

#[test]
fn a_table_whose_journals_were_vacuumed_away_is_repaired() {
    let sandbox = fixture();
    std::fs::remove_dir_all(sandbox.path("warehouse/items/_lakesnap")).unwrap();
    sandbox.write("in/2026-01-04.jsonl", sandbox.read("in/2026-01-03.jsonl"));
    sandbox.ok(sandbox.run("snapshot").exits(1).advice()).prints("erase them again");
    assert_eq!(sandbox.table("items").lines(COLUMNS), HISTORY);
    sandbox.ok("erase items 5");
    sandbox.ok("snapshot").prints("0 new, 0 changed, 0 deleted");
}

#[test]
fn damage_to_an_earlier_builds_file_is_found_by_reading() {
    let sandbox = fixture();
    for name in sandbox.list("warehouse/items").iter().filter(|name| name.ends_with(".parquet")) {
        let mut bytes = sandbox.get(name);
        bytes[30] ^= 1;
        sandbox.put(name, bytes);
    }
    sandbox.run("show items").exits(1).reports("fails its checksum");
}

#[test]
fn the_first_run_after_an_upgrade_notices_a_half_upload() {
    let sandbox = fixture();
    sandbox.write("in/2026-01-04.jsonl", sandbox.read("in/2026-01-03.jsonl").lines().next().unwrap());
    sandbox.ok("snapshot").reports("lacks its final line end");
}

#[test]
fn an_earlier_builds_extracts_are_undone_and_replayed_without_its_old_files() {
    let sandbox = fixture();
    sandbox.ok("vacuum --retain 0s");
    sandbox.ok("rollback items --to 2026-01-01");
    let first_day =
        ["1,bolt,", "2,a name of over twelve bytes,", "3,écrou,", "4,,", "6,,", "7,pin,", "8,nail,", "9,clip,"];
    assert_eq!(sandbox.table("items").lines("id,name,dbt_valid_to"), first_day);
    for command in ["snapshot", "replay --from 2026-01-02"] {
        sandbox.ok(command);
        assert_eq!(sandbox.table("items").lines(COLUMNS), HISTORY, "{command}");
    }
}

#[test]
fn an_upgraded_table_keeps_its_old_files_until_a_retention_is_set() {
    let sandbox = fixture();
    let old_files = sandbox.list("warehouse/items");
    let gone = || old_files.iter().filter(|file| !sandbox.path(file).exists()).count();
    sandbox.write("in/2026-01-04.jsonl", sandbox.read("in/2026-01-02.jsonl"));
    let hint = sandbox.ok("snapshot").reports("delta.deletedFileRetentionDuration");
    assert_eq!(gone(), 0, "{hint}");

    let property = "table_properties: {delta.deletedFileRetentionDuration: interval 0 seconds}, unique_key";
    sandbox.write("snapshots.yml", sandbox.read("snapshots.yml").replace("unique_key", property));
    sandbox.write("in/2026-01-05.jsonl", sandbox.read("in/2026-01-03.jsonl"));
    assert_eq!(sandbox.ok("snapshot").stderr, "");
    assert!(gone() > 0);
    sandbox.ok("verify --deep");
}

#[test]
fn a_night_that_came_late_for_an_earlier_build_is_taken_in() {
    let sandbox = fixture();
    sandbox.write("in/2026-01-02T120000.jsonl", sandbox.read("in/2026-01-02.jsonl").replace("pin", "peg"));
    sandbox.ok(sandbox.ok("snapshot").reports("1 older extract").advice()).prints("added: 2, retimed: 1");
    sandbox.ok("verify --deep");
}
