//! The change-log recipes of docs/sources.md, run as they are printed there.

use crate::formats::gzip;
use crate::support::{Sandbox, repository};

/// A project made of the first YAML block under a heading.
fn recipe(heading: &str) -> Sandbox {
    let page = std::fs::read_to_string(repository().join("docs/sources.md")).unwrap();
    let section = page.split_once(&format!("### {heading}\n")).unwrap().1;
    let yaml = section.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
    let sandbox = Sandbox::new();
    sandbox.write("snapshots.yml", yaml.replace("s3://raw", "$LAKE/raw"));
    sandbox
}

/// Key 1 is paid on the 2nd, and key 2 is deleted on the 3rd.
#[track_caller]
fn assert_history(sandbox: &Sandbox, columns: &str) {
    sandbox.ok("snapshot");
    assert_eq!(
        sandbox.table("orders_history").lines(&format!("{columns},dbt_valid_from,dbt_valid_to")),
        [
            "1,new,2026-01-01 00:00:00,2026-01-02 00:00:00",
            "1,paid,2026-01-02 00:00:00,",
            "2,new,2026-01-01 00:00:00,2026-01-03 00:00:00"
        ]
    );
}

#[test]
fn dms() {
    let sandbox = recipe("AWS DMS");
    sandbox
        .put(
            "raw/dms/shop/orders/LOAD00000001.csv",
            "2026-01-01 00:00:00.000000,1,new\n2026-01-01 00:00:00.000000,2,new\n",
        )
        .put("raw/dms/shop/orders/20260102-000000000.csv", "U,2026-01-02 00:00:00.000000,1,paid\n")
        .ok("snapshot");
    sandbox.put("raw/dms/shop/orders/20260103-000000000.csv.gz", gzip("D,2026-01-03 00:00:00.000000,2,\n"));
    assert_history(&sandbox, "id,status");
}

#[test]
fn airbyte() {
    let record = |sync: u8, id: u8, status: &str, day: u8, deleted: &str| {
        let airbyte = format!(
            r#""_airbyte_raw_id":"r{sync}{id}","_airbyte_extracted_at":{sync},"_airbyte_meta":{{"changes":[]}}"#
        );
        let cdc = format!(r#""_ab_cdc_updated_at":"2026-01-0{day}T00:00:00Z","_ab_cdc_deleted_at":{deleted}"#);
        format!("{{{airbyte},\"id\":{id},\"status\":{status},{cdc}}}\n")
    };
    let sandbox = recipe("Airbyte");
    let first = record(1, 1, "\"new\"", 1, "null") + &record(1, 2, "\"new\"", 1, "null");
    sandbox.put("raw/airbyte/orders/2026_01_01_1_0.jsonl.gz", gzip(&first)).ok("snapshot");
    // Airbyte may deliver an event again, with other `_airbyte_*` values.
    let again = record(2, 1, "\"new\"", 1, "null");
    let second = again + &record(2, 1, "\"paid\"", 2, "null") + &record(2, 2, "null", 3, "\"2026-01-03T00:00:00Z\"");
    sandbox.put("raw/airbyte/orders/2026_01_03_2_0.jsonl.gz", gzip(&second));
    assert_history(&sandbox, "id,status");
}

#[test]
fn airbyte_as_csv_with_and_without_flattening() {
    let events = [(1, "new", 1, ""), (2, "new", 1, ""), (1, "paid", 2, ""), (2, "", 3, "2026-01-03T00:00:00Z")];
    for is_flat in [true, false] {
        let sandbox = recipe("Airbyte");
        let header = if is_flat { "id,status,_ab_cdc_updated_at,_ab_cdc_deleted_at" } else { "_airbyte_data" };
        if !is_flat {
            sandbox.write("snapshots.yml", sandbox.read("snapshots.yml") + "external: {records_path: _airbyte_data}\n");
        }
        for (number, (id, status, day, deleted)) in events.into_iter().enumerate() {
            let time = format!("2026-01-0{day}T00:00:00Z");
            let mut data = serde_json::json!({"id": id, "status": status, "_ab_cdc_updated_at": time});
            if !deleted.is_empty() {
                data["_ab_cdc_deleted_at"] = deleted.into();
            }
            let fields = if is_flat {
                format!(r#"{id}","{status}","{time}","{deleted}"#)
            } else {
                data.to_string().replace('"', "\"\"")
            };
            sandbox.put(
                &format!("raw/airbyte/orders/1_{number}.csv"),
                format!("_airbyte_raw_id,{header}\n\"r{number}\",\"{fields}\"\n"),
            );
            sandbox.ok("snapshot");
        }
        assert_history(&sandbox, "id,status");
    }
}

#[test]
fn debezium() {
    let record = |id: u8, status: &str, op: &str, day: i64| {
        let millis = 1_767_225_600_000 + (day - 1) * 86_400_000;
        let deleted = op == "d";
        format!(
            "{{\"id\":{id},\"status\":{status},\"__op\":\"{op}\",\"__source_ts_ms\":{millis},\"__deleted\":\"{deleted}\"}}\n"
        )
    };
    let sandbox = recipe("Debezium");
    let first = record(1, "\"new\"", "r", 1) + &record(2, "\"new\"", "r", 1);
    sandbox.put("raw/topics/orders/partition=0/orders+0+0000000000.json", first).ok("snapshot");
    let second = record(1, "\"paid\"", "u", 2) + &record(2, "null", "d", 3);
    sandbox.put("raw/topics/orders/partition=0/orders+0+0000000002.json", second);
    assert_history(&sandbox, "id,status");
}
