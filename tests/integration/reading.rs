//! `show`, `history`, `diff`, `log`, `query` and `report`.

use std::fmt::Write;

use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use crate::support::{Sandbox, Storage};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";

/// Key 1 changes and changes back, 2 is deleted and returns, 3 never changes, and 4 comes late.
const DAYS: [&str; 4] = [
    "id,name,plan\n1,a,basic\n2,b,basic\n3,c,\n",
    "id,name,plan\n1,a,pro\n3,c,\n",
    "id,name,plan\n1,a,basic\n3,c,\n4,\"d, \"\"the\"\" 4th\",\"\"\n",
    "id,name,plan\n1,a,basic\n2,B,team\n3,c,\n4,\"d, \"\"the\"\" 4th\",\"\"\n",
];

/// A snapshot `t` of extracts dated from 2026-01-01 on.
fn history_of(storage: Storage, config: &str, extracts: &[impl AsRef<str>]) -> Sandbox {
    let sandbox = Sandbox::on(storage);
    sandbox.snapshot("t", "in/{as_of}.csv", config);
    for (day, extract) in extracts.iter().enumerate() {
        sandbox.put(&format!("in/2026-01-{:02}.csv", day + 1), extract.as_ref());
    }
    sandbox.ok("snapshot --allow-deletes");
    sandbox
}

/// Every way that a table can mark its open and deleted versions.
fn every_marking() -> impl Iterator<Item = Sandbox> {
    let renamed = "snapshot_meta_column_names: {dbt_valid_from: since, dbt_valid_to: until, dbt_is_deleted: gone}";
    let markings = [
        (Storage::Disk, "hard_deletes: invalidate".to_owned()),
        (Storage::S3, "hard_deletes: new_record, dbt_valid_to_current: '9999-12-31'".to_owned()),
        (Storage::Disk, format!("hard_deletes: new_record, deletion_vectors: true, {renamed}")),
    ];
    markings.into_iter().map(|(storage, marking)| history_of(storage, &format!("{CHECK}, {marking}"), &DAYS))
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn show_gives_back_each_extract() {
    for sandbox in every_marking() {
        for (day, extract) in DAYS.iter().enumerate() {
            for time in ["00:00:00", "23:59:59.999999"] {
                let shown = sandbox.ok(&format!("show t --as-of 2026-01-0{}T{time} --format csv", day + 1));
                assert_eq!(sorted(&shown.stdout), sorted(extract));
            }
        }
        assert_eq!(sandbox.ok("show t --as-of 2025-12-31 --json").json(), json!([]));
        std::fs::remove_file(sandbox.path("snapshots.yml")).unwrap();
        assert_eq!(sorted(&sandbox.ok("show $LAKE/warehouse/t --format csv").stdout), sorted(DAYS[3]));
    }
}

#[test]
fn show_has_the_columns_of_its_moment() {
    let days = ["id,old,flaky\n1,a,x\n", "id,new\n1,b\n", "id,flaky,new\n1,y,c\n"];
    let sandbox = history_of(Storage::Disk, CHECK, &days);
    let shown = |day| sandbox.ok(&format!("show t --as-of 2026-01-0{day} --format csv")).stdout;
    assert_eq!([1, 2, 3].map(shown), [days[0], "id,new\n1,b\n", days[2]]);
}

#[test]
fn diff_gives_the_net_change() {
    for sandbox in every_marking() {
        let diff = sandbox.ok("diff t --from 2026-01-01 --to 2026-01-02").stdout;
        let expected = "\
change   id  name  plan   changed_columns
-------  --  ----  -----  ---------------
before    1  a     basic  plan
after     1  a     pro    plan
deleted   2  b     basic
";
        assert_eq!(diff, expected);
        let diff = sandbox.ok("diff t --from 2026-01-01 --format csv").stdout;
        let expected = r#"change,id,name,plan,changed_columns
added,4,"d, ""the"" 4th","",[]
before,2,b,basic,"[""name"",""plan""]"
after,2,B,team,"[""name"",""plan""]""#;
        assert_eq!(sorted(&diff), sorted(expected));
        assert_eq!(sandbox.ok("diff t --from 2026-01-02 --to 2026-01-02 --json").json(), json!([]));
        sandbox.run("diff t --from 2026-01-02 --to 2026-01-01").exits(2).reports("swap them");
    }
}

#[test]
fn history_tells_why_each_version_began_and_ended() {
    let sandbox = history_of(Storage::Disk, &format!("{CHECK}, hard_deletes: invalidate"), &DAYS);
    let expected = "\
id  name  plan   dbt_valid_from       dbt_valid_to         opened_by  closed_by  changed_columns
--  ----  -----  -------------------  -------------------  ---------  ---------  ---------------
 1  a     basic  2026-01-01 00:00:00  2026-01-02 00:00:00  insert     update
 1  a     pro    2026-01-02 00:00:00  2026-01-03 00:00:00  update     update     plan
 1  a     basic  2026-01-03 00:00:00  NULL                 update     NULL       plan
 2  b     basic  2026-01-01 00:00:00  2026-01-02 00:00:00  insert     delete
 2  B     team   2026-01-04 00:00:00  NULL                 return     NULL       name, plan
";
    assert_eq!(sandbox.ok("history t 2 1 -7").reports("no version of the key `-7`").stdout, expected);
    sandbox.run("history t seven").exits(2).reports("`seven` cannot be a value of `id`");

    let sandbox = history_of(Storage::Disk, &format!("{CHECK}, hard_deletes: new_record"), &DAYS);
    let versions = sandbox.ok("history t 2 --json").json();
    let events: Vec<_> = versions.as_array().unwrap().iter().map(|v| json!([v["opened_by"], v["closed_by"]])).collect();
    assert_eq!(json!(events), json!([["insert", "delete"], ["delete", "return"], ["return", null]]));
}

#[test]
fn keys_may_be_composite_or_computed() {
    let days = ["sku,region,price\nA,\"Leeds, UK\",1\nA,,2\n", "sku,region,price\nA,\"Leeds, UK\",3\nA,,2\n"];
    let prices = |sandbox: &Sandbox, key: &str| {
        let versions = sandbox.ok(&format!("history t {key} --json")).json();
        json!(versions.as_array().unwrap().iter().map(|version| &version["price"]).collect::<Vec<_>>())
    };
    let sandbox = history_of(Storage::Disk, "unique_key: [sku, region], strategy: check, check_cols: all", &days);
    assert_eq!(prices(&sandbox, "'region=Leeds, UK,sku=A'"), json!([1, 3]));
    assert_eq!(prices(&sandbox, "sku=A,region=NULL"), json!([2]));
    sandbox.run("history t A").exits(2).reports("sku=VALUE,region=VALUE");

    let computed = "unique_key: \"concat(sku, '-', region)\", strategy: check, check_cols: all";
    let sandbox = history_of(Storage::Disk, computed, &days);
    assert_eq!(prices(&sandbox, "'A-Leeds, UK'"), json!([1, 3]));
    assert_eq!(sandbox.ok("diff t --from 2026-01-01 --json").json().as_array().unwrap().len(), 2);
}

#[test]
fn files_that_statistics_rule_out_are_not_opened() {
    let sandbox = history_of(Storage::Disk, CHECK, &["id,v\n1,a\n2,a\n"]);
    let data_files = || sandbox.list("warehouse/t").into_iter().filter(|file| file.ends_with(".parquet"));
    let first: Vec<_> = data_files().collect();
    sandbox.put("in/2026-01-02.csv", "id,v\n1,a\n2,a\n3,a\n").ok("snapshot");
    let second = data_files().find(|file| !first.contains(file)).unwrap();
    let bytes = sandbox.get(&second);

    sandbox.delete(&second);
    assert_eq!(sandbox.ok("show t --as-of 2026-01-01 --format csv").stdout, "id,v\n1,a\n2,a\n");
    assert_eq!(sandbox.ok("history t 2 --json").json()[0]["opened_by"], "insert");
    sandbox.run("history t 3").exits(1);

    sandbox.put(&second, bytes).delete(&first[0]);
    assert_eq!(sandbox.ok("diff t --from 2026-01-01 -f csv").stdout, "change,id,v,changed_columns\nadded,3,a,[]\n");
}

#[test]
fn log_lists_each_extract_with_its_counts() {
    let sandbox = history_of(Storage::Disk, &format!("{CHECK}, hard_deletes: invalidate"), &DAYS);
    let log = sandbox.ok("log t --format csv").stdout;
    let counts: Vec<_> = log.lines().map(|line| line.split(',').take(7).collect::<Vec<_>>().join(",")).collect();
    let expected = [
        "as_of,new,changed,deleted,unchanged,live,version",
        "2026-01-01T00:00:00Z,3,0,0,0,3,0",
        "2026-01-02T00:00:00Z,0,1,1,1,2,1",
        "2026-01-03T00:00:00Z,1,1,0,1,3,2",
        "2026-01-04T00:00:00Z,1,0,0,3,4,3",
    ];
    assert_eq!(counts, expected);
}

#[test]
fn query_reads_snapshots_at_any_moment() {
    for sandbox in every_marking() {
        let sql = "select a.id, b.PLAN from as_of(t, '2026-01-01') a join as_of(T, date '2026-01-02') b using (id) order by 1";
        assert_eq!(sandbox.ok(&format!("query \"{sql}\" --format csv")).stdout, "id,plan\n1,pro\n3,\n");
        let versions = sandbox.table("t").rows.len();
        std::fs::remove_file(sandbox.path("snapshots.yml")).unwrap();
        let count = sandbox.ok("query 'select count(*) as n from h' --table h=$LAKE/warehouse/t --json");
        assert_eq!(count.json(), json!([{"n": versions}]));
    }
}

#[test]
fn a_model_reads_a_snapshot_at_a_moment() {
    let sandbox = history_of(Storage::Disk, &format!("{CHECK}, hard_deletes: invalidate"), &DAYS);
    let sql = "select t.id, plan from as_of({{ ref('t') }}, '2026-01-02') order by 1";
    sandbox.write("models/second_day.sql", sql);
    for command in ["show second_day".to_owned(), format!("query \"{sql}\"")] {
        assert_eq!(sandbox.ok(&format!("{command} --format csv")).stdout, "id,plan\n1,pro\n3,\n");
    }
}

#[test]
fn query_and_show_read_sources_and_models() {
    let sandbox = Sandbox::sample();
    sandbox.write("models/plans.sql", "select plan, count(*) as n from {{ source('shop', 'customers') }} group by 1");
    let joined = "query \"select n from plans join shop.customers using (plan) where id = 2\" --format csv";
    assert_eq!(sandbox.ok(joined).stdout, "n\n2\n");
    assert_eq!(sorted(&sandbox.ok("show plans --as-of 2026-01-01 -f csv").stdout), ["basic,3", "plan,n", "pro,1"]);
    assert_eq!(
        sandbox.ok("show shop.customers --limit 1 -f csv").stdout,
        "id,name,city,plan\n1,Acme Tools,York,team\n"
    );

    sandbox.run("query 'select * from orders_snapshot'").exits(1).reports("`lakesnap snapshot` creates it");
    let twice = "query 'select a.id, b.id, map {1: 2} as m from shop.orders a, shop.customers b order by 1, 2 limit 1'";
    assert_eq!(sandbox.ok(&format!("{twice} --json")).json(), json!([{"id": 1041, "id_2": 1, "m": "{1: 2}"}]));
    sandbox
        .run("query 'select * from order_snapshot'")
        .exits(2)
        .reports("`order_snapshot`, and there is no such table");
    sandbox.run("query 'select citty from shop.customers'").exits(2).reports("city");
    sandbox.run("query \"copy shop.customers to 'copy.csv'\"").exits(2).reports("must be one query");
    assert!(!sandbox.path("copy.csv").exists());
    sandbox.run("log orders_snapsot").exits(2).reports("`orders_snapshot`");
}

#[test]
fn every_format_holds_the_same_values() {
    let sandbox = Sandbox::sample();
    let sql = "query \"select 1 as n, cast(2.50 as decimal(5,2)) as d, 'a\nb' as s, null as z, [1, 2] as l, \
               date '2026-01-31' as day, cast('2026-01-31 09:30:00.12' as timestamptz) as t\"";
    let csv = "n,d,s,z,l,day,t\n1,2.50,\"a\nb\",,\"[1,2]\",2026-01-31,2026-01-31T09:30:00.12Z\n";
    let object = r#"{"n":1,"d":2.50,"s":"a\nb","z":null,"l":[1,2],"day":"2026-01-31","t":"2026-01-31T09:30:00.12Z"}"#;
    assert_eq!(sandbox.ok(&format!("{sql} --format csv")).stdout, csv);
    assert_eq!(sandbox.ok(&format!("{sql} --format jsonl")).stdout, format!("{object}\n"));
    assert_eq!(sandbox.ok(&format!("{sql} --json")).stdout, format!("[\n{object}\n]\n"));
    sandbox.ok(sql).prints(r"1  2.50  a\nb  NULL  [1,2]  2026-01-31  2026-01-31 09:30:00.12");

    assert_eq!(sandbox.ok(&format!("{sql} --output rows.csv")).stdout, "");
    assert_eq!(sandbox.read("rows.csv"), csv);
    sandbox.run("query 'select 1 / 0' --output rows.csv").exits(1);
    assert_eq!(sandbox.read("rows.csv"), csv, "a failure leaves the old file alone");
    sandbox.run(&format!("{sql} --output nowhere/rows.csv")).exits(2).reports("cannot write `nowhere/rows.csv`");
}

#[test]
fn long_results_keep_every_row_in_order() {
    let sandbox = Sandbox::sample();
    let sql = "query 'select value from generate_series(1, 150000) order by 1'";
    assert_eq!(sandbox.ok(&format!("{sql} --json")).json()[149_999], json!({"value": 150_000}));
    assert_eq!(sandbox.ok(sql).stdout.lines().count(), 150_002);
    sandbox.ok(&format!("{sql} --output rows.parquet"));
    let file = ParquetRecordBatchReaderBuilder::try_new(std::fs::File::open(sandbox.path("rows.parquet")).unwrap());
    let values = file.unwrap().build().unwrap().flat_map(|batch| {
        arrow::array::AsArray::as_primitive::<arrow::datatypes::Int64Type>(batch.unwrap().column(0)).values().to_vec()
    });
    assert!(values.eq(1..=150_000));
}

#[test]
fn a_diff_past_the_memory_limit_pairs_every_key() {
    let extract = |ids: std::ops::Range<u32>, state: &str| {
        ids.fold("id,note\n".to_owned(), |mut text, id| {
            writeln!(text, "{id},{state} {id:0>300}").unwrap();
            text
        })
    };
    let days = [extract(0..60_000, "old"), extract(10..60_020, "new")];
    let sandbox = history_of(Storage::Disk, &format!("{CHECK}, hard_deletes: invalidate"), &days);
    let diff = sandbox.ok("diff t --from 2026-01-01 --format csv --memory-limit 256MB").stdout;
    let count = |change: &str| diff.lines().filter(|line| line.starts_with(change)).count();
    assert_eq!(["added", "deleted", "before", "after"].map(count), [20, 10, 59_990, 59_990]);
    let lines: Vec<_> = diff.lines().collect();
    for pair in lines.windows(2).filter(|pair| pair[0].starts_with("before")) {
        assert_eq!(pair[0].replace("before", "after").replace("old", "new"), pair[1]);
    }
}

#[test]
fn the_report_shows_changes_and_keeps_text_as_text() {
    let days = ["id,<b>x</b>\n1,a\n2,a\n", "id,<b>x</b>,<script>y\n1,b,\n2,b,c\n"];
    let sandbox = history_of(Storage::S3, CHECK, &days);
    let test = json!({"unique_id": "test.p.unique_<i>.abc", "status": "fail", "message": "Got 2 results"});
    sandbox.write("target/run_results.json", json!({"results": [test]}).to_string());
    sandbox.ok("report").prints("report.html");
    let page = sandbox.read("report.html").replace("&#x2f;", "/");
    for expected in [
        r#"&lt;b&gt;x&lt;/b&gt;</td><td class="count">2<"#,
        r#"&lt;script&gt;y</td><td class="count">1<"#,
        "2026-01-02: 0 new, 2 changed, 0 deleted",
        "unique_&lt;i&gt;",
        "Got 2 results",
    ] {
        assert!(page.contains(expected), "no {expected} in {page}");
    }
    assert!(!page.contains("<script") && !page.contains("<b>") && !page.contains("src="));
}
