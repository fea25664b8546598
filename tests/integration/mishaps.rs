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
fn a_rebuild_refuses_an_extract_that_has_been_cut_short() {
    let sandbox = daily("unique_key: id, strategy: check, check_cols: all");
    for (number, rows) in [(1, "id,v\n1,a\n"), (2, "id,v\n1,b\n2,only\n"), (3, "id,v\n1,c\n")] {
        day(&sandbox, number, rows).exits(0);
    }
    sandbox.put("d/2026-01-02.csv", "id,v\n1,b\n");
    sandbox.run("backfill --rebuild").exits(1).reports("had 2 rows when it was applied, and now has 1");
    assert_eq!(sandbox.table("t").lines("v"), ["a", "b", "c", "only"]);
    sandbox.ok("backfill --rebuild --allow-deletes");
    assert_eq!(sandbox.table("t").lines("v"), ["a", "b", "c"]);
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
