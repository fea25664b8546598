//! `backfill --rebuild` loses no history unless it is told to, and no hint recommends one that would.

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const LOG: &str = "unique_key: id, strategy: check, check_cols: all, extract: changes, updated_at: u";

fn three_days(config: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", config).put("d/2026-01-01.csv", "id,v\n1,a\n");
    sandbox.put("d/2026-01-03.csv", "id,v\n1,b\n2,only\n").put("d/2026-01-05.csv", "id,v\n1,c\n").ok("snapshot");
    sandbox
}

/// The rebuild is refused with these words, and commits nothing.
#[track_caller]
fn refused(sandbox: &Sandbox, flags: &str, words: &[&str]) {
    let before = sandbox.table("t");
    for dry_run in ["--dry-run", ""] {
        let run = sandbox.run(&format!("backfill --rebuild {flags} {dry_run}")).exits(1);
        words.iter().fold(run.reports("a rebuild would lose history"), |run, words| run.reports(words));
    }
    assert_eq!(sandbox.table("t"), before);
}

fn joined(prices: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let tables = format!(
        "{{name: orders, external: {{location: 'o/{{as_of}}.csv'}}}}, {{name: prices, external: {{location: '{prices}'}}}}"
    );
    let select =
        "select o.id, p.price from {{ source('s', 'orders') }} o join {{ source('s', 'prices') }} p using (sku)";
    let config = "{{ config(unique_key='id', strategy='check', check_cols='all') }}";
    sandbox.write("snapshots.yml", format!("sources: [{{name: s, tables: [{tables}]}}]\n"));
    sandbox.write("snapshots/t.sql", format!("{{% snapshot t %}}{config}{select}{{% endsnapshot %}}"));
    for day in ["2026-01-01", "2026-01-02", "2026-01-03"] {
        sandbox.put(&format!("o/{day}.csv"), "id,sku\n1,A\n");
        sandbox.put(&prices.replace("{as_of}", day), format!("sku,price\nA,{}00\n", &day[9..])).ok("snapshot");
    }
    sandbox
}

#[test]
fn a_shortened_extract_is_refused_whatever_its_age() {
    for seconds in [0, 86_400] {
        let sandbox = three_days(CHECK);
        sandbox.put("d/2026-01-03.csv", "id,v\n1,b\n").age("d/2026-01-03.csv", seconds);
        refused(
            &sandbox,
            "",
            &[
                "1 stored version would be gone",
                "id=2  loses its version from 2026-01-03",
                "2026-01-03.csv has changed",
            ],
        );
        sandbox.ok("backfill --rebuild --allow-deletes").reports("1 stored version would be gone");
        assert_eq!(sandbox.table("t").lines("v"), ["a", "b", "c"]);
    }
}

#[test]
fn old_dumps_that_were_overwritten_are_refused_and_no_rebuild_is_recommended() {
    let sandbox = three_days(CHECK);
    sandbox.put("d/2026-01-01.csv", "id,v\n1,ccc\n");
    assert!(!sandbox.ok("snapshot").reports("was rewritten").stderr.contains("--rebuild"));
    refused(&sandbox, "", &["id=1  loses its version from 2026-01-01"]);
}

#[test]
fn a_history_that_keeps_every_value_may_still_read_differently() {
    let sandbox = three_days(CHECK);
    sandbox.put("d/2026-01-01.csv", "id,v\n1,a\n2,only\n");
    refused(&sandbox, "", &["id=2  reads differently as of 2026-01-01"]);
}

#[test]
fn an_undated_source_cannot_replace_its_past() {
    refused(&joined("prices.csv"), "", &["2 stored versions would be gone", "prices.csv has changed"]);
}

#[test]
fn a_second_series_cannot_lose_a_date() {
    let sandbox = joined("p/{as_of}.csv");
    sandbox.ok("backfill --rebuild");
    sandbox.delete("p/2026-01-02.csv");
    refused(&sandbox, "", &["1 stored version would be gone", "p/2026-01-02.csv is gone"]);
}

#[test]
fn a_log_file_that_was_emptied_or_reloaded_is_refused() {
    for replacement in ["", "id,u,v\n1,2026-01-09,reloaded\n"] {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", "d/", LOG).put("d/1.csv", "id,u,v\n1,2026-01-01,a\n2,2026-01-01,a\n");
        sandbox.put("d/2.csv", "id,u,v\n1,2026-01-02,b\n").ok("snapshot");
        let run = sandbox.put("d/1.csv", replacement).run("snapshot").exits(1).reports("changed after being applied");
        assert!(!run.stderr.contains("--rebuild"), "{run}");
        refused(&sandbox, "", &["2 stored versions would be gone", "1.csv has changed"]);
    }
}

#[test]
fn a_narrower_config_or_range_is_refused() {
    let sandbox = three_days(CHECK);
    refused(&sandbox, "--from 2026-01-02", &["2026-01-01.csv is out of range"]);
    refused(&sandbox, "--to 2026-01-04", &["2026-01-05.csv is out of range"]);
    sandbox.snapshot("t", "d/{as_of}.csv", "unique_key: id, strategy: check, check_cols: [id]");
    refused(&sandbox, "", &["2 stored versions would be gone", "the config or the SQL has changed"]);
}

#[test]
fn a_late_extract_is_taken_in_by_the_recommended_command() {
    let sandbox = three_days(CHECK);
    sandbox.put("d/2026-01-02.csv", "id,v\n1,late\n3,late\n");
    sandbox.ok(sandbox.ok("snapshot").reports("arrived late").advice());
    assert_eq!(sandbox.table("t").lines("v"), ["a", "b", "c", "late", "late", "only"]);

    sandbox.put("d/2026-01-04.csv", "id,v\n1,later\n").delete("d/2026-01-01.csv");
    assert!(!sandbox.ok("snapshot").reports("arrived late").stderr.contains("--rebuild"));
}

#[test]
fn an_extract_under_skip_is_left_out_provided_that_it_is_still_there() {
    for is_there in [true, false] {
        let sandbox = three_days(CHECK);
        let config = sandbox.read("snapshots.yml").replace("config:", "external: {skip: [2026-01-03]}, config:");
        sandbox.write("snapshots.yml", config);
        if is_there {
            sandbox.ok("backfill --rebuild");
            assert_eq!(sandbox.table("t").lines("v"), ["a", "c"]);
        } else {
            sandbox.delete("d/2026-01-03.csv");
            refused(&sandbox, "", &["2 stored versions would be gone"]);
        }
    }
}

#[test]
fn inputs_that_differ_but_give_the_same_history_are_accepted() {
    let sandbox = Sandbox::new();
    sandbox.snapshot(
        "t",
        "d/{as_of}.csv",
        "unique_key: id, strategy: timestamp, updated_at: u, hard_deletes: new_record",
    );
    sandbox.put("d/2026-01-02.csv", "id,u,v\n1,2026-01-01,1.5\n2,2026-01-01,2.25\n");
    sandbox.put("d/2026-01-03.csv", "id,u,v\n1,2026-01-01,1.5\n").ok("snapshot");
    // Saved again in another way, read as another type, and followed by a change that is dated before the last extract.
    sandbox.put("d/2026-01-02.csv", "v;id;u\r\n2.25;2;2026-01-01\r\n1.5;1;2026-01-01\r\n");
    sandbox.put("d/2026-01-04.csv", "id,u,v\n1,2026-01-02,7\n");
    let config = sandbox.read("snapshots.yml").replace("config:", "columns: [{name: v, data_type: string}], config:");
    assert_eq!(sandbox.write("snapshots.yml", config).ok("backfill --rebuild").stderr, "");
    assert_eq!(sandbox.table("t").lines("v"), ["1.5", "2.25", "2.25", "7"]);
}

#[test]
fn deletes_that_were_once_allowed_need_no_flag_again() {
    let sandbox = three_days(&format!("{CHECK}, hard_deletes: invalidate"));
    sandbox.put("d/2026-01-06.csv", "id,v\n").ok("snapshot --allow-deletes");
    let before = sandbox.table("t").rows;
    sandbox.ok("backfill --rebuild");
    assert_eq!(sandbox.table("t").rows, before);
}

#[test]
fn a_rebuild_keeps_an_imported_history() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/{as_of}.csv", CHECK);
    sandbox
        .put("old.csv", "id,v,dbt_scd_id,dbt_updated_at,dbt_valid_from,dbt_valid_to\n1,a,x,2025-01-01,2025-01-01,\n");
    sandbox.ok("import t --from old.csv");
    sandbox.put("d/2026-01-01.csv", "id,v\n1,a\n").put("d/2026-01-03.csv", "id,v\n1,b\n").ok("snapshot");
    sandbox.put("d/2026-01-02.csv", "id,v\n1,a\n");
    let before = sandbox.table("t").rows;
    sandbox.ok("backfill --rebuild").prints("2026-01-02");
    assert_eq!(sandbox.table("t").rows, before);
    refused(&sandbox, "--from 2026-01-01", &["id=1  reads differently as of 2025-01-01", "imported from"]);
}

#[test]
fn a_log_is_replayed_in_the_order_and_at_the_times_of_its_runs() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", &format!("{LOG}, deleted_when: v = 'D'"));
    // The names sort against the order of arrival.
    let files = [("z", "1,2026-01-01,a\n2,2026-01-01,old\n"), ("m", "1,,D\n"), ("a", "2,2026-01-01,new\n")];
    for ((name, rows), day) in files.into_iter().zip(1..) {
        sandbox
            .put(&format!("d/{name}.csv"), format!("id,u,v\n{rows}"))
            .ok(&format!("snapshot --as-of 2026-01-0{day}"));
    }
    let before = sandbox.table("t").rows;
    for _ in 0..2 {
        sandbox.ok("backfill --rebuild");
        assert_eq!(sandbox.table("t").rows, before);
    }
}

#[test]
fn sql_over_a_log_may_not_lose_what_separate_runs_kept() {
    let sandbox = Sandbox::new();
    let config = "{{ config(unique_key='id', strategy='timestamp', updated_at='u', extract='changes') }}";
    let select = "select * from {{ source('s', 'x') }} qualify row_number() over (partition by id order by u desc) = 1";
    sandbox.write("snapshots.yml", "sources: [{name: s, tables: [{name: x, external: {location: d/}}]}]\n");
    sandbox.write("snapshots/t.sql", format!("{{% snapshot t %}}{config}{select}{{% endsnapshot %}}"));
    (1..=3)
        .for_each(|day| _ = sandbox.put(&format!("d/{day}.csv"), format!("id,u\n1,2026-01-0{day}\n")).ok("snapshot"));
    refused(&sandbox, "", &["2 stored versions would be gone"]);
}

#[test]
fn a_loss_is_reported_before_any_other_hint_of_the_same_flag() {
    let sandbox = three_days(&format!("{CHECK}, hard_deletes: invalidate"));
    sandbox.put("d/2026-01-02.csv", "id,v\n").put("d/2026-01-03.csv", "id,v\n1,b\n");
    refused(&sandbox, "", &["id=2  loses its version"]);
    sandbox.put("d/2026-01-03.csv", "id,v\n1,b\n2,only\n");
    sandbox.run("backfill --rebuild").exits(1).reports("too many deletes");
}
