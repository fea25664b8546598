//! What happens to a history when its config, its types or its old extracts change.

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate";
const LOG: &str = "unique_key: id, strategy: timestamp, updated_at: u, extract: changes, deleted_when: \"v = 'del'\"";

/// A snapshot `t` of a source with these `external:` options and `columns:`.
fn configure(sandbox: &Sandbox, external: &str, columns: &str, config: &str) {
    let source = format!("{{name: s, tables: [{{name: x, external: {{{external}}}, columns: [{columns}]}}]}}");
    let snapshot = format!("{{name: t, relation: \"source('s', 'x')\", config: {{{config}}}}}");
    sandbox
        .write("snapshots.yml", format!("warehouse: $LAKE/warehouse\nsources: [{source}]\nsnapshots: [{snapshot}]\n"));
}

const DAILY: &str = "location: '$LAKE/d/{as_of}.csv'";

fn day(sandbox: &Sandbox, number: u32, rows: &str) -> crate::support::Run {
    sandbox.put(&format!("d/2026-01-{number:02}.csv"), rows).run("snapshot")
}

#[test]
fn after_a_switch_to_timestamp_rows_are_compared_with_their_own_times() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "", CHECK);
    day(&sandbox, 10, "id,v,u\n1,a,2026-01-05\n2,a,2026-01-05\n").exits(0);
    configure(&sandbox, DAILY, "", "unique_key: id, strategy: timestamp, updated_at: u");
    sandbox.ok("snapshot").prints("0 changed");
    let run = day(&sandbox, 11, "id,v,u\n1,b,2026-01-09\n2,a,2026-01-05\n").exits(0).prints("1 changed");
    assert_eq!(run.stderr, "");
    assert_eq!(
        sandbox.table("t").lines("id,v,dbt_valid_from"),
        ["1,a,2026-01-10 00:00:00", "1,b,2026-01-11 00:00:00", "2,a,2026-01-10 00:00:00"]
    );
}

#[test]
fn spelling_out_the_default_zone_changes_nothing() {
    let sandbox = Sandbox::new();
    let config = "unique_key: id, strategy: timestamp, updated_at: u";
    configure(&sandbox, DAILY, "", config);
    day(&sandbox, 2, "id,v,u\n1,a,2026-01-01\n").exits(0);
    configure(&sandbox, &format!("{DAILY}, timezone: UTC"), "", config);
    day(&sandbox, 3, "id,v,u\n1,old,2025-01-01\n").exits(0).reports("earlier `updated_at`");
    assert_eq!(sandbox.table("t").lines("id,v"), ["1,a"]);
}

#[test]
fn stored_dates_and_times_made_in_sql_are_in_the_sources_zone() {
    let sandbox = Sandbox::new();
    let config = format!("{CHECK}, updated_at: \"cast('2026-01-01 ' || '09:00:00' as timestamp)\"");
    configure(&sandbox, &format!("{DAILY}, timezone: Asia/Tokyo"), "", &config);
    day(&sandbox, 1, "id,d\n1,2025-05-05\n").exits(0);
    day(&sandbox, 2, "id,d\n1,2025-05-05\n2,2025-05-05 10:00:00\n").exits(0).prints("1 new, 0 changed");
    assert_eq!(sandbox.table("t").lines("id,d,dbt_valid_from")[0], "1,2025-05-04 15:00:00,2026-01-01 00:00:00");
}

#[test]
fn a_wall_clock_column_stays_one() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "{name: u, data_type: timestamp_ntz}", &format!("{CHECK}, on_schema_change: fail"));
    day(&sandbox, 1, "id,u\n1,2025-05-05 10:00:00\n2,\n").exits(0);
    sandbox.ok("erase t 2");
    day(&sandbox, 2, "id,u\n1,2025-05-05 10:00:00\n").exits(0).prints("1 unchanged");
    let commit = sandbox.get("warehouse/t/_delta_log/00000000000000000001.json");
    assert!(String::from_utf8(commit).unwrap().contains("timestamp_ntz"));
}

#[test]
fn checked_expressions_survive_widening_and_keep_their_case() {
    let sandbox = Sandbox::new();
    let checked = "check_cols: [\"concat('n', n)\", \"v = 'A'\", \"v = 'a'\"]";
    configure(&sandbox, DAILY, "", &format!("unique_key: id, strategy: check, {checked}"));
    day(&sandbox, 1, "id,v,n\n1,a,1\n2,a,2\n3,a,3\n").exits(0);
    day(&sandbox, 2, "id,v,n\n1,a,1\n2,a,2.5\n3,A,3\n").exits(0).prints("2 changed, 0 deleted, 1 unchanged");
}

#[test]
fn a_key_can_be_renamed_but_not_respelt() {
    let sandbox = Sandbox::new();
    configure(
        &sandbox,
        DAILY,
        "{name: cid, data_type: 'decimal(9,2)'}",
        "unique_key: cid, strategy: check, check_cols: all",
    );
    day(&sandbox, 1, "cid,v\n1.1,a\n1.25,a\n").exits(0);
    configure(&sandbox, DAILY, "{name: id, aliases: [cid]}", CHECK);
    day(&sandbox, 2, "id,v\n1.1,a\n1.25,b\n").exits(0).prints("0 new, 1 changed");
    configure(&sandbox, DAILY, "{name: id, aliases: [cid], data_type: string}", CHECK);
    day(&sandbox, 3, "id,v\n1.1,a\n1.25,b\n1.2.3,c\n").exits(1).reports("backfill --rebuild");
    sandbox.ok("backfill --rebuild");
    assert_eq!(sandbox.table("t").lines("id,v"), ["1.1,a", "1.2.3,c", "1.25,a", "1.25,b"]);

    // The files from before the rebuild hold the key under its old name.
    sandbox.ok("erase t 1.25");
    let files = sandbox.list("warehouse/t").into_iter().filter(|name| name.ends_with(".parquet"));
    assert!(files.map(|name| sandbox.get(&name)).all(|bytes| memchr::memmem::find(&bytes, b"cid").is_none()));
    assert!(!sandbox.ok("vacuum --retain 0s --verbose").stderr.contains(".parquet"));
}

#[test]
fn a_config_change_does_not_excuse_a_rewritten_extract() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "", CHECK);
    day(&sandbox, 1, "id,v\n1,a\n2,b\n").exits(0);
    configure(&sandbox, DAILY, "", &format!("{CHECK}, table_properties: {{owner: finance}}"));
    day(&sandbox, 1, "id,v\n1,X\n").exits(1).reports("out of order");
}

#[test]
fn an_erased_key_stays_erased() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "", CHECK);
    day(&sandbox, 1, "id,v\n1,a\n2,a\n").exits(0);
    day(&sandbox, 2, "id,v\n1,a\n2,a\n2.5,a\n").exits(0);
    sandbox.ok("erase t 1");
    sandbox.ok("backfill --rebuild");
    assert_eq!(sandbox.table("t").lines("id"), ["2", "2.5"]);
    configure(&sandbox, "location: '$LAKE/d/2026-01-02.csv'", "", &CHECK.replace("invalidate", "new_record"));
    sandbox.ok("snapshot --as-of 2026-06-01").prints("0 new");
    configure(&sandbox, DAILY, "", &CHECK.replace("unique_key: id", "unique_key: [id, v]"));
    sandbox.put("d/2027-01-01.csv", "id,v\n2,a\n");
    sandbox.run("snapshot").exits(1).reports("could bring them back");
}

#[test]
fn a_rebuild_refuses_an_extract_that_has_lost_a_file_or_is_no_longer_read() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}/", CHECK);
    sandbox.put("d/2026-01-01/a.csv", "id,v,u\n1,a,2026-01-01\n").put("d/2026-01-01/b.csv", "id,v,u\n2,a,2026-01-01\n");
    sandbox.put("d/2026-01-02/a.csv", "id,v,u\n1,a,2026-01-01\n").ok("snapshot --allow-incomplete");
    sandbox.delete("d/2026-01-01/b.csv");
    assert_eq!(sandbox.ok("snapshot").stderr, "");
    sandbox.run("backfill --rebuild").exits(1).reports("would lose history");
    sandbox.snapshot("t", "log/", LOG).put("log/1.csv", "id,v,u\n1,b,2026-01-03\n").ok("snapshot");
    sandbox.run("backfill --rebuild").exits(1).reports("would lose history");
}

#[test]
fn a_rollback_finds_a_state_that_outlived_its_first_commit() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "", CHECK);
    day(&sandbox, 1, "id,v\n1,a\n").exits(0);
    day(&sandbox, 2, "id,v\n1,b\n").exits(0);
    for command in ["rollback t --to 2026-01-01", "vacuum --retain 0s", "snapshot", "rollback t --to 2026-01-01"] {
        sandbox.ok(command);
    }
    assert_eq!(sandbox.table("t").lines("id,v,dbt_valid_to"), ["1,a,"]);
}

#[test]
fn an_import_refuses_a_time_in_the_future() {
    let sandbox = Sandbox::new();
    configure(&sandbox, DAILY, "", CHECK);
    sandbox.write("dbt.csv", "id,dbt_scd_id,dbt_updated_at,dbt_valid_from,dbt_valid_to\n7,x,2999-01-01,2999-01-01,\n");
    sandbox.run("import t --from dbt.csv").exits(1).reports("in the future").reports("id=7");
}

#[test]
fn events_without_a_believable_time_keep_their_place_in_a_log() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "log/", LOG);
    sandbox.put("log/1.csv", "id,v,u\n1,a,2026-01-01\n1,del,\n2,a,2999-01-01\n");
    sandbox.put("log/2.csv", "id,v,u\n1,z,2026-01-04\n2,z,2026-01-04\n").ok("snapshot");
    let expected = ["1,a,2026-01-03 23:59:59.999999", "1,z,", "2,a,2026-01-04 00:00:00", "2,z,"];
    assert_eq!(sandbox.table("t").lines("id,v,dbt_valid_to"), expected);
}

#[test]
fn a_log_takes_tie_breaks_sparse_files_and_a_new_config() {
    let sandbox = Sandbox::new();
    let config = format!("{LOG}, deduplicate_by: seq desc");
    sandbox.snapshot("t", "log/{as_of:%Y-%m}/", &config);
    sandbox.put("log/2026-01/1.csv", "id,v,u,seq\n1,new,2026-01-20,2\n1,old,2026-01-20,1\n").ok("snapshot");
    sandbox.put("log/2026-01/2.jsonl", r#"{"id": 2, "u": "2026-01-21"}"#).ok("snapshot");
    sandbox.snapshot("t", "log/{as_of:%Y-%m}/", &format!("{config}, dbt_valid_to_current: 9999-12-31")).ok("snapshot");
    let expected = ["1,new,9999-12-31 00:00:00", "1,old,2026-01-20 00:00:00.000001", "2,,9999-12-31 00:00:00"];
    assert_eq!(sandbox.table("t").lines("id,v,dbt_valid_to"), expected);
}

#[test]
fn a_log_file_that_repeats_an_expired_one_in_another_partition_is_applied() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "log/", LOG);
    sandbox.put("log/u=2026-01-01/p.csv", "id,v\n1,on\n").put("log/u=2026-01-02/p.csv", "id,v\n1,off\n").ok("snapshot");
    sandbox.delete("log/u=2026-01-01/p.csv");
    sandbox.put("log/u=2026-01-03/p.csv", "id,v\n1,on\n").ok("snapshot").prints("1 changed");
    sandbox
        .put("log/u=2026-01-03/p.csv", "id,v\n1,no\n")
        .run("snapshot")
        .exits(1)
        .reports("changed after being applied");
}
