//! Mistakes that people and pipelines really make, none of which may pass into a history unremarked.

use crate::support::{Run, Sandbox};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate";

fn daily(config: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", config);
    sandbox
}

fn day(sandbox: &Sandbox, number: u32, rows: &str) -> Run {
    sandbox.put(&format!("d/2026-01-{number:02}.csv"), rows).run("snapshot")
}

#[test]
fn sql_reads_a_text_source_in_the_types_that_it_had_before() {
    for command in ["snapshot", "backfill"] {
        let sandbox = Sandbox::new();
        let source = "{name: s, tables: [{name: x, external: {location: '$LAKE/d/{as_of}.csv'}}]}";
        let config = "config(unique_key='id', strategy='check', check_cols='all', hard_deletes='invalidate')";
        let select = "select id, note, amount + 1 as more from {{ source('s', 'x') }}";
        sandbox
            .write("snapshots.yml", format!("warehouse: $LAKE/warehouse\nsources: [{source}]\n"))
            .write("snapshots/t.sql", format!("{{% snapshot t %}}{{{{ {config} }}}}{select}{{% endsnapshot %}}"))
            .put("d/2026-01-01.csv", "id,note,amount\n1.1,1.5,\n1.10,n/a,1\nx,a,2\n")
            .put("d/2026-01-02.csv", "id,note,amount\n1.1,1.5,\n1.25,2.25,\n");
        sandbox.ok(command).prints("1 new, 0 changed, 2 deleted, 1 unchanged");
        day(&sandbox, 3, "id,note,amount\n1.1,1.5,\n1.25,2.25,\n2,3.125,\n").prints("1 new, 0 changed, 0 deleted");
        assert_eq!(sandbox.table("t").lines("id,note"), ["1.1,1.5", "1.10,n/a", "1.25,2.25", "2,3.125", "x,a"]);
    }
}

#[test]
fn a_series_that_matches_nothing_is_not_up_to_date() {
    let sandbox = daily(CHECK);
    sandbox.put("d/01-02-2026.csv", "id\n1\n").run("snapshot").exits(1).reports("there is no extract at");
    day(&sandbox, 1, "id\n1\n").exits(0);
    sandbox.delete("d/2026-01-01.csv");
    sandbox.ok("snapshot").prints("waiting: there is no extract at");
}

#[test]
fn a_dated_name_that_nearly_fits_the_series_draws_a_warning() {
    for name in ["2026-01-02.CSV", "2026-01-02.csv.gz", "2026-1-2.csv", "2026_01_02.csv"] {
        let sandbox = daily(CHECK);
        sandbox.put(&format!("d/{name}"), "id\n1\n");
        day(&sandbox, 1, "id\n1\n").exits(0).reports(&format!("such as `{name}`"));
    }
    let sandbox = daily(CHECK);
    sandbox.put("d/2026-01-01.csv.gz", "an archived copy").put("d/2026-01-02.log", "");
    assert_eq!(day(&sandbox, 1, "id\n1\n").exits(0).stderr, "");
}

#[test]
fn a_file_that_is_still_being_copied_is_never_read() {
    let sandbox = Sandbox::new();
    sandbox.put("d/a.csv", "id,u,v\n1,2025-01-01,one\n").put("d/b.csv.part", "id,u,v\n2,2025-01-01,hel");
    sandbox.snapshot("t", "d/", CHECK).run("snapshot").exits(1).reports("`b.csv.part` is still being written");
    sandbox.snapshot("t", "d/", "unique_key: id, strategy: timestamp, updated_at: u, extract: changes").ok("snapshot");
    sandbox.put("d/b.csv", "id,u,v\n2,2025-01-01,hello\n").delete("d/b.csv.part");
    sandbox.ok("snapshot");
    assert_eq!(sandbox.table("t").lines("v"), ["hello", "one"]);
}

#[test]
fn spaced_delimiters_and_footers_change_nothing() {
    let sandbox = daily(CHECK);
    day(&sandbox, 1, "n,id,v\n1,A,\"x, y\"\n2,B,\n").exits(0);
    let saved = [
        "n, id, v\n1, A, \"x, y\"\n2, B, \n",
        "n; id; v\n1; A; x, y\n2; B; \n",
        "n, id, v\n1,A,\"x, y\"\n2,B,\n",
        "n|id|v\n1|A|x, y\n2|B|\n(2 rows)\n",
        "n,id,v\r\n1,A,\"x, y\"\r\n2,B,\r\n\x1a",
    ];
    for (rows, number) in saved.into_iter().zip(2..) {
        day(&sandbox, number, rows).exits(0).prints("0 new, 0 changed, 0 deleted, 2 unchanged");
    }
}

#[test]
fn a_column_of_only_f_is_a_code() {
    let sandbox = daily(CHECK);
    day(&sandbox, 1, "id,sex,paid\n1,f,t\n2,f,f\n").exits(0);
    day(&sandbox, 2, "id,sex,paid\n1,f,t\n2,f,f\n3,m,f\n").exits(0).prints("1 new, 0 changed");
    assert_eq!(sandbox.table("t").lines("sex,paid"), ["f,false", "f,true", "m,false"]);
}

#[test]
fn a_wider_type_cannot_bring_back_an_erased_expression_key() {
    let sandbox = daily("unique_key: \"sku || '-' || size\", strategy: check, check_cols: all");
    sandbox.put("d/2026-01-01.csv", "sku,size\na,9\nb,10\n").put("d/2026-01-02.csv", "sku,size\na,9\nb,10\nc,9.5\n");
    sandbox.ok("snapshot --as-of 2026-01-01");
    sandbox.ok("erase t a-9");
    sandbox.run("snapshot").exits(1).reports("keys have been erased");
    assert_eq!(sandbox.table("t").lines("sku"), ["b"]);
}

#[test]
fn a_first_extract_whose_scope_cannot_be_worked_out_is_refused() {
    let sandbox = daily(&format!("{CHECK}, extract: partial, delete_scope: ['cast(region as int)']"));
    day(&sandbox, 1, "id,region\n1,1\n2,x\n").exits(1).reports("Cannot cast");
    day(&sandbox, 1, "id,region\n1,1\n2,2\n").exits(0).prints("2 new");
}

#[test]
fn a_file_from_before_an_erasure_never_reopens_the_key_wherever_its_closed_versions_lie() {
    // With a second key, the closed version shares its file with an open one.
    for others in ["", "2\n"] {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", "a.csv", CHECK).put("old.csv", format!("id\n0\n1\n{others}"));
        let apply = |hours: i64| {
            let as_of = chrono::Utc::now() + chrono::Duration::hours(hours);
            sandbox.ok(&format!("snapshot --as-of {}", as_of.format("%FT%T")))
        };
        sandbox.put("a.csv", "id\n0\n1\n");
        apply(-1);
        sandbox.ok("erase t 1");
        for (hours, erased) in [(1, "1\n"), (2, "")] {
            std::thread::sleep(std::time::Duration::from_millis(20));
            sandbox.put("a.csv", format!("id\n0\n{erased}{others}"));
            apply(hours);
        }
        std::fs::rename(sandbox.path("old.csv"), sandbox.path("a.csv")).unwrap();
        apply(3).prints("0 new");
        assert_eq!(sandbox.table("t").lines("id").iter().filter(|id| *id == "1").count(), 1);
    }
}

#[test]
fn a_header_is_not_a_row_and_dumps_are_not_duplicates() {
    let sandbox = Sandbox::new();
    let source = "{name: x, external: {location: '$LAKE/d/', header: false}, columns: [{name: id}, {name: v}]}";
    let snapshot = format!("{{name: t, relation: \"source('s', 'x')\", config: {{{CHECK}}}}}");
    sandbox.write("snapshots.yml", format!("sources: [{{name: s, tables: [{source}]}}]\nsnapshots: [{snapshot}]\n"));
    sandbox.put("d/1.csv", "id,v\n1,a\n").run("snapshot").exits(1).reports("is a header");
    sandbox
        .put("d/1.csv", "1,a\n")
        .put("d/2.csv", "1,b\n")
        .run("snapshot")
        .exits(1)
        .reports("put `{as_of}` in the location");
}

#[test]
fn bad_settings_are_named_and_never_repeated() {
    let sandbox = Sandbox::sample();
    sandbox.ok("snapshot");
    let settings = [("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_ACCESS_KEY_ID", "SEKRET\n"), ("AWS_REGION", "eu west")];
    for (name, value) in settings {
        let mut command = sandbox.command("show s3://lake/x");
        command.envs([
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
            ("AWS_ACCESS_KEY_ID", "a"),
            ("AWS_SECRET_ACCESS_KEY", "b"),
        ]);
        assert!(!Run::of(command.env(name, value)).exits(2).reports("`aws_").stderr.contains("SEKRET"));
    }
    for command in
        ["show orders_snapshot --output s3://u:SEKRET@lake/x.csv", "query 'select 1' --table s3://u:SEKRET@lake/x"]
    {
        assert!(!sandbox.run(command).exits(2).stderr.contains("SEKRET"));
    }
    sandbox.run("show orders_snapshot --output rows.xlsx").exits(2).reports("cannot write a `.xlsx` file");
}

#[cfg(not(feature = "cluster"))]
#[test]
fn a_build_without_the_cluster_says_how_to_get_it() {
    for command in ["cluster scheduler", "cluster executor", "snapshot --cluster df://127.0.0.1:9"] {
        Sandbox::sample().run(command).exits(2).reports("--features cluster");
    }
}

const LOG: &str =
    "unique_key: id, strategy: check, check_cols: all, extract: changes, updated_at: u, deleted_when: op = 'D'";

#[test]
fn a_log_file_that_repeats_an_expired_one_is_new_and_a_moved_one_is_not() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", LOG);
    let files = [
        ("01/rows", "id,u,op\n7,2026-01-01,I\n"),
        ("02/deletes", "id,op\n7,D\n"),
        ("03/rows", "id,u,op\n7,2026-01-03,I\n"),
    ];
    for (name, text) in files {
        sandbox.put(&format!("d/2026-01-{name}.csv"), text).ok(&format!("snapshot --as-of 2026-01-{}", &name[..2]));
    }
    sandbox.put("d/archive/2026/2026-01-02/deletes.csv", files[1].1).delete("d/2026-01-02/deletes.csv");
    sandbox.ok("snapshot").prints("up to date");
    sandbox.put("d/2026-02-09/deletes.csv", files[1].1).delete("d/archive/2026/2026-01-02/deletes.csv");
    sandbox.ok("snapshot --as-of 2026-02-09").prints("1 deleted");
}

#[test]
fn a_log_that_was_touched_is_read_once_more() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", LOG).put("d/1.csv", "id,u,op\n7,2026-01-01,I\n").ok("snapshot");
    sandbox.age("d/1.csv", 60);
    for _ in 0..2 {
        sandbox.ok("snapshot").prints("up to date");
        assert_eq!(sandbox.commits("t"), 2, "one commit records the file's new version");
    }
    assert_eq!(sandbox.ok("log t --json").json().as_array().unwrap().len(), 1);
}

#[test]
fn a_delete_without_a_time_ends_at_its_files_date() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", LOG).put("d/2026-01-01.csv", "id,u,op\n1,2026-01-01,I\n2,2026-01-01,I\n");
    sandbox
        .put("d/2026-01-02.csv", "id,u,op\n1,,D\n")
        .put("d/2026-01-03.csv", "id,u,op\n2,2026-01-03 10:00:00,U\n2,,D\n");
    for command in ["snapshot", "backfill --rebuild"] {
        sandbox.ok(command);
        let ends = ["1,2026-01-02 00:00:00", "2,2026-01-03 10:00:00", "2,2026-01-03 10:00:00.000001"];
        assert_eq!(sandbox.table("t").lines("id,dbt_valid_to"), ends);
    }
}

#[test]
fn a_dry_run_refuses_what_the_run_would() {
    let sandbox = daily(&format!("{CHECK}, dbt_valid_to_current: '2026-01-02'"));
    day(&sandbox, 1, "id,v\n1,a\n").exits(0);
    sandbox.put("d/2026-01-03.csv", "id,v\n1,b\n");
    for command in ["snapshot --dry-run", "snapshot"] {
        sandbox.run(command).exits(1).reports("is at or past `dbt_valid_to_current`");
    }
}

#[test]
fn the_two_zeros_are_not_listed_as_a_change() {
    let sandbox = daily(CHECK);
    day(&sandbox, 1, "id,x,v\n1,0.0,a\n2,1e-9,a\n").exits(0);
    day(&sandbox, 2, "id,x,v\n1,-0.0,b\n2,1e-9,a\n").exits(0);
    for command in ["history t 1 --json", "diff t --from 2026-01-01 --json"] {
        assert_eq!(sandbox.ok(command).json()[1]["changed_columns"], serde_json::json!(["v"]));
    }
}

#[test]
fn an_import_keeps_the_mark_of_open_versions_in_any_zone() {
    for zone in ["Europe/Paris", "America/New_York"] {
        let sandbox = Sandbox::new();
        let config = format!("{CHECK}, dbt_valid_to_current: '9999-12-31'");
        let snapshot = format!("{{name: t, relation: a.csv, external: {{timezone: {zone}}}, config: {{{config}}}}}");
        sandbox.write("snapshots.yml", format!("snapshots: [{snapshot}]\n"));
        let header = "id,dbt_scd_id,dbt_updated_at,dbt_valid_from,dbt_valid_to";
        sandbox.put("old.csv", format!("{header}\n1,a,2026-01-01 12:00:00,2026-01-01 12:00:00,9999-12-31 00:00:00\n"));
        sandbox.ok("import t --from old.csv").prints("(1 live)");
        assert_eq!(sandbox.table("t").lines("dbt_valid_to"), ["9999-12-31 00:00:00"]);
    }
}

#[test]
fn an_erasure_leaves_no_dead_bytes_and_counts_only_the_files_of_its_keys() {
    let sandbox = daily(CHECK);
    day(&sandbox, 1, "id,v\n1,a\n2,a\n").exits(0);
    day(&sandbox, 2, "id,w\n1,a\n2,a\n").exits(0);
    sandbox.ok("rollback t --to 2026-01-01");
    sandbox.ok("erase t 99 --dry-run").prints("0 versions and the 0 files");
    sandbox.ok("erase t 1");
    assert_eq!(sandbox.table("t").properties["lakesnap.dead_bytes"], "0");
}

#[test]
fn sql_that_is_not_supported_says_so_briefly() {
    let sql = "select * from (select 1 a) x asof join (select 1 a) y match_condition (x.a >= y.a)";
    let run = Sandbox::sample().run(&format!("query '{sql}'")).exits(2).reports("not supported");
    assert!(run.stderr.len() < 200, "{run}");
}
