//! `init`, whose project file must run as it is.

use serde_json::json;

use crate::support::{Sandbox, Storage};

#[test]
fn dated_folders_become_a_series_with_a_key_and_an_update_time() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = Sandbox::on(storage);
        let header = "note,customer_id,order_id,password_changed_at,updated_at\n";
        let old = "2025-01-01 10:00:00";
        let new = "2026-01-01 10:00:00";
        sandbox.put("orders/dt=2026-01-01/a.csv", format!("{header}x,7,1,{old},{old}\ny,8,2,{old},{old}\n"));
        sandbox.put("orders/dt=2026-01-02/b.csv", format!("{header}z,7,1,{old},{new}\ny,8,2,{old},{old}\n"));
        let draft = sandbox.ok("init $LAKE/orders --json").json();
        assert_eq!(draft["location"], format!("{}/orders/dt={{as_of}}/", sandbox.lake()));
        assert_eq!([&draft["unique_key"], &draft["updated_at"]], [&json!(["order_id"]), &json!("updated_at")]);
        assert!(sandbox.read("snapshots.yml").contains("data_type: timestamp"));
        sandbox.ok("snapshot");
        assert_eq!(sandbox.ok("history orders 1 --json").json()[1]["note"], "z");
    }
}

#[test]
fn odd_names_and_a_composite_key_survive_the_project_file() {
    let sandbox = Sandbox::new();
    let rows = "SKU,\"null\",{{ x }}: #1,price,_airbyte_raw_id\nA,eu,a,1.5,r1\nA,us,a,2.5,r2\nB,eu,a,3.5,r3\n";
    sandbox.write("Price List.csv", rows);
    let draft = sandbox.ok("init 'Price List.csv' --json").json();
    assert_eq!(draft["unique_key"], json!(["SKU", "null"]));
    assert_eq!(draft["check_exclude_cols"], json!(["_airbyte_raw_id"]));
    sandbox.ok("snapshot");
    assert_eq!(sandbox.table("price_list").lines("SKU,null,{{ x }}: #1"), ["A,eu,a", "A,us,a", "B,eu,a"]);
}

#[test]
fn a_key_is_checked_against_every_row() {
    let sandbox = Sandbox::new();
    let rows: String = (0..70_000).map(|row| format!("{},c{row}\n", row % 69_999)).collect();
    sandbox.write("a.csv", format!("id,code\n{rows}"));
    assert_eq!(sandbox.ok("init a.csv --json").json()["unique_key"], json!(["code"]));
}

#[test]
fn nothing_is_written_over_a_file_or_without_a_key() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", "id,name\n1,a\n1,a\n");
    sandbox.run("init a.csv").exits(1).reports("--unique-key");
    sandbox.run("init a.csv --unique-key nme").exits(2).reports("did you mean `name`?");
    sandbox.run("init missing.csv").exits(1).reports("missing.csv");
    assert!(!sandbox.path("snapshots.yml").exists());

    sandbox.ok("init a.csv --unique-key ID").reports("deduplicate_by");
    let written = sandbox.read("snapshots.yml");
    sandbox.run("init a.csv --unique-key name").exits(2).reports("exists already");
    assert_eq!(sandbox.read("snapshots.yml"), written);
}
