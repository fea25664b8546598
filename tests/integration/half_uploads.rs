//! Extracts that are still on their way, with no `ready_marker` to say so.

use std::ops::Range;

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const HOUR: u64 = 3600;

fn rows(ids: Range<usize>) -> String {
    format!("id,v\n{}", ids.map(|id| format!("{id},a\n")).collect::<String>())
}

/// Writes some of a day's ten parts, of 200 keys each. `{}` in the name stands for the part's number.
fn put_parts(sandbox: &Sandbox, day: u32, name: &str, parts: Range<usize>) {
    for part in parts {
        let name = name.replace("{}", &format!("{part:05}"));
        sandbox.put(&format!("d/2026-01-{day:02}/{name}"), rows(part * 200..part * 200 + 200));
    }
}

fn after_a_whole_day(config: &str, name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    put_parts(sandbox.snapshot("t", "d/{as_of}/", config), 1, name, 0..10);
    sandbox.ok("snapshot");
    sandbox
}

#[track_caller]
fn waits(sandbox: &Sandbox, reason: &str) {
    let files = sandbox.list("warehouse");
    for command in ["snapshot", "backfill", "snapshot --dry-run"] {
        sandbox.ok(command).prints("waiting:").reports("warning").reports(reason);
    }
    assert_eq!(sandbox.list("warehouse"), files);
}

#[test]
fn nine_parts_of_ten_wait_for_the_tenth() {
    let reasons = [
        ("part-{}-of-00010.csv", "state 10 parts, and it has 9"),
        ("part-{}.csv", "lacks 200 of the last extract's 2000 keys"),
    ];
    for (name, reason) in reasons {
        for deletes in ["ignore", "invalidate", "new_record"] {
            let sandbox = after_a_whole_day(&format!("{CHECK}, hard_deletes: {deletes}"), name);
            put_parts(&sandbox, 2, name, 0..9);
            waits(&sandbox, reason);
            put_parts(&sandbox, 2, name, 9..10);
            sandbox.ok("snapshot").prints("0 deleted, 2000 unchanged");
        }
    }
}

#[test]
fn a_missing_success_file_waits_if_the_last_extract_had_one() {
    for location in ["d/{as_of}/", "d/{as_of}/*.csv"] {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", location, CHECK).put("d/2026-01-01/a.csv", rows(0..2)).put("d/2026-01-01/_SUCCESS", "");
        sandbox.ok("snapshot");
        waits(sandbox.put("d/2026-01-02/a.csv", rows(0..2)), "no `_SUCCESS`");
        sandbox.ok("snapshot --allow-incomplete").prints("2 unchanged");
        sandbox.put("d/2026-01-03/a.csv", rows(0..2)).ok("snapshot").prints("2 unchanged");
    }
}

#[test]
fn empty_files_and_lost_line_ends_wait_when_keys_are_missing() {
    let sandbox = after_a_whole_day(&format!("{CHECK}, hard_deletes: invalidate"), "{}.csv");
    put_parts(&sandbox, 2, "{}.csv", 0..9);
    waits(sandbox.put("d/2026-01-02/00009.csv", ""), "`00009.csv` is 0 bytes long");
    waits(sandbox.put("d/2026-01-02/00009.csv", "id,v\n1800,a"), "lacks its final line end");
}

#[test]
fn an_extract_of_0_bytes_does_not_take_the_real_ones_place() {
    for (location, name) in [("d/{as_of}.csv", "d/2026-01-02.csv"), ("d/2026-01-01.csv", "d/2026-01-01.csv")] {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", location, CHECK).put("d/2026-01-01.csv", "id,v\n1,a\n").ok("snapshot");
        waits(sandbox.put(name, ""), "0 bytes");
        sandbox.put(name, "id,v\n1,b\n").ok("snapshot").prints("1 changed");
    }
}

#[test]
fn a_last_field_that_is_cut_short_waits() {
    let cuts = [
        ("25000", "25"),
        ("25000", ""),
        ("12.55", "12.5"),
        ("a long text", "a lo"),
        ("2026-01-15", "2026-01-1"),
        ("2026-01-15 10:30:45+02", "2026-01-15 10:30"),
        ("2026-01-01 10:30:45", "2026-01-01 10:30"),
    ];
    for (whole, cut) in cuts {
        let sandbox = Sandbox::new();
        sandbox.snapshot("t", "d/{as_of}.csv", CHECK).put("d/2026-01-01.csv", format!("id,v\n1,{whole}\n2,{whole}\n"));
        // In one job with the extract that holds the whole value.
        sandbox.put("d/2026-01-02.csv", format!("id,v\n1,{whole}\n2,{cut}")).ok("backfill").prints("waiting:");
        waits(&sandbox, "line 3 has no line end, and its `v` is a shortened form");
        sandbox.put("d/2026-01-02.csv", format!("id,v\n1,{whole}\n2,{whole}")).ok("snapshot").prints("2 unchanged");
    }
}

#[test]
fn a_log_file_that_is_empty_or_cut_is_applied_once_it_is_whole() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", &format!("{CHECK}, extract: changes, updated_at: u"));
    sandbox.put("d/1.csv", "id,u,v\n1,2026-01-01,25000\n").put("d/2.csv", "").ok("snapshot");
    waits(sandbox.put("d/2.csv", "id,u,v\n1,2026-01-02,25"), "shortened");
    sandbox.put("d/2.csv", "id,u,v\n1,2026-01-02,25001\n").ok("snapshot");
    assert_eq!(sandbox.table("t").lines("v"), ["25000", "25001"]);
}

#[test]
fn nothing_waits_past_an_hour_or_behind_a_newer_extract() {
    let sandbox = after_a_whole_day(CHECK, "{}.csv");
    put_parts(&sandbox, 2, "{}.csv", 0..9);
    put_parts(&sandbox, 3, "{}.csv", 0..10);
    sandbox.run("backfill").exits(1).reports("a newer extract has come").reports("--allow-incomplete");
    std::fs::remove_dir_all(sandbox.path("d/2026-01-03")).unwrap();
    sandbox.list("d/2026-01-02").iter().for_each(|name| _ = sandbox.age(name, HOUR + 1));
    sandbox.run("snapshot").exits(1).reports("over an hour old");
    assert_eq!(sandbox.commits("t"), 1);

    sandbox.ok("snapshot --allow-incomplete");
    put_parts(&sandbox, 3, "{}.csv", 0..9);
    assert_eq!(sandbox.ok("snapshot").prints("1800 unchanged").stderr, "");
}

#[test]
fn too_many_deletes_are_still_refused_and_the_hint_works() {
    for name in ["{}.csv", "{}-of-00010.csv"] {
        let sandbox = after_a_whole_day(&format!("{CHECK}, hard_deletes: invalidate"), name);
        put_parts(&sandbox, 2, name, 0..5);
        sandbox.run("snapshot").exits(1).reports("too many deletes").reports("`--allow-deletes --allow-incomplete`");
        sandbox.run("snapshot --allow-incomplete").exits(1).reports("too many deletes");
        sandbox.ok("snapshot --allow-deletes --allow-incomplete").prints("1000 deleted");
    }
}

#[test]
fn honest_extracts_are_not_held_up() {
    let sandbox = after_a_whole_day(&format!("{CHECK}, hard_deletes: invalidate"), "{}.csv");
    let apply = |day: u32, files: &[String]| {
        for (part, text) in files.iter().enumerate() {
            sandbox.put(&format!("d/2026-01-{day:02}/{part}.csv"), text);
        }
        assert_eq!(sandbox.ok("snapshot").prints(&format!("2026-01-{day:02}")).stderr, "");
    };
    // Fewer files; many deletes alone; as many deletes as usual in fewer files; a last value that really changed.
    apply(2, &[rows(0..1000), rows(1000..2000)]);
    apply(3, &[rows(0..1000), rows(1000..1800)]);
    apply(4, &[rows(0..1600)]);
    apply(5, &[rows(0..1599) + "1599,b"]);
}

#[test]
fn settle_waits_for_the_newest_file_to_age() {
    let shapes = [
        ("d/{as_of}.csv", CHECK.to_owned()),
        ("d/", CHECK.to_owned()),
        ("d/", format!("{CHECK}, extract: changes, updated_at: u")),
    ];
    for (location, config) in shapes {
        let sandbox = Sandbox::new();
        let snapshot = format!("{{name: t, relation: '{location}', external: {{settle: 15m}}, config: {{{config}}}}}");
        sandbox
            .write("snapshots.yml", format!("snapshots: [{snapshot}]\n"))
            .put("d/2026-01-01.csv", "id,u\n1,2026-01-01\n");
        sandbox.age("d/2026-01-01.csv", 14 * 60).ok("snapshot").prints("less than 15m ago");
        assert_eq!(sandbox.commits("t"), 0);
        sandbox.age("d/2026-01-01.csv", 16 * 60).ok("snapshot").prints("1 new");
        sandbox
            .write("snapshots.yml", sandbox.read("snapshots.yml").replace("15m", "1m"))
            .ok("snapshot")
            .prints("up to date");
        sandbox.write("snapshots.yml", sandbox.read("snapshots.yml").replace("1m", "soon")).run("snapshot").exits(2);
    }
}

#[test]
fn max_changes_refuses_a_mass_update() {
    for (limit, is_refused) in [("30%", true), ("999", true), ("50%", false), ("1000", false)] {
        let sandbox = after_a_whole_day(&format!("{CHECK}, max_changes: {limit}"), "{}.csv");
        sandbox.put("d/2026-01-02/a.csv", rows(0..1000)).put("d/2026-01-02/b.csv", rows(1000..2000).replace('a', "b"));
        if is_refused {
            sandbox.run("snapshot").exits(1).reports("would change 1000 of 2000 live keys").reports("--allow-changes");
        }
        sandbox.ok(if is_refused { "snapshot --allow-changes" } else { "snapshot" }).prints("1000 changed");
    }
}

#[test]
fn a_cut_is_noticed_in_a_key_through_sql_and_beside_a_part_without_a_line_end() {
    let sandbox = Sandbox::new();
    sandbox
        .snapshot("t", "a.csv", CHECK)
        .put("a.csv", format!("v,id\n{}", (1000..1020).map(|id| format!("a,{id}\n")).collect::<String>()));
    let whole = sandbox.read("a.csv");
    sandbox.ok("snapshot");
    waits(sandbox.put("a.csv", &whole[..whole.len() - 2]), "its `id` is a shortened form");
    sandbox.put("a.csv", whole + "a,101").ok("snapshot").prints("1 new");

    let sandbox = Sandbox::new();
    let config = "{{ config(unique_key='cid', strategy='check', check_cols='all') }}";
    sandbox.write("snapshots.yml", "sources: [{name: s, tables: [{name: x, external: {location: d/}}]}]\n");
    let select = "select id as cid, v as amount from {{ source('s', 'x') }}";
    sandbox.write("snapshots/t.sql", format!("{{% snapshot t %}}{config}{select}{{% endsnapshot %}}"));
    sandbox.put("d/a.csv", "id,v\n1,7").put("d/b.csv", "id,v\n2,25000\n").ok("snapshot");
    waits(sandbox.put("d/b.csv", "id,v\n2,25"), "its `v` is a shortened form");
}

#[test]
fn the_flag_does_not_sweep_in_a_newer_extract_that_is_on_its_way() {
    let name = "{}-of-00010.csv";
    let sandbox = after_a_whole_day(CHECK, name);
    put_parts(&sandbox, 2, name, 0..9);
    put_parts(&sandbox, 3, name, 0..6);
    sandbox.ok("snapshot --allow-incomplete").prints("1800 unchanged").reports("and it has 6");
    assert_eq!(sandbox.commits("t"), 2);
}

#[test]
fn a_marker_vouches_for_the_files_that_came_before_it() {
    for (marker_age, outcome) in [(0, "1800 unchanged"), (60, "waiting")] {
        let sandbox = Sandbox::new();
        let snapshot =
            format!("{{name: t, relation: 'd/{{as_of}}/', external: {{ready_marker: _OK}}, config: {{{CHECK}}}}}");
        put_parts(sandbox.write("snapshots.yml", format!("snapshots: [{snapshot}]\n")), 1, "{}.csv", 0..10);
        sandbox.put("d/2026-01-01/_OK", "").ok("snapshot");
        put_parts(&sandbox, 2, "{}.csv", 0..9);
        sandbox.put("d/2026-01-02/_OK", "").age("d/2026-01-02/_OK", marker_age).ok("snapshot").prints(outcome);
    }
}

#[test]
fn a_year_is_not_a_number_of_parts() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", CHECK).put("d/week_01_of_2026.csv", rows(0..2)).ok("snapshot").prints("2 new");
}
