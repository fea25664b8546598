//! A column that the source renames, where a row that does not change would never be read again.

use crate::support::Sandbox;

const TIMESTAMP: &str = "unique_key: id, strategy: timestamp, updated_at: u";
const FIRST: &str = "id,u,phone\n1,2025-01-01,x1\n2,2025-01-01,x2\n3,2025-01-01,\n";
const RENAMED: &str = "id,u,tel\n1,2026-01-02,new\n2,2025-01-01,x2\n3,2025-01-01,\n";

fn project(sandbox: &Sandbox, config: &str, columns: &str) {
    let snapshot =
        format!("  - name: t\n    relation: d/{{as_of}}.csv\n    config: {{{config}}}\n    columns:\n      {columns}");
    sandbox.write("snapshots.yml", format!("snapshots:\n{snapshot}\n"));
}

fn series(config: &str, extracts: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    project(&sandbox, config, "[]");
    for (text, day) in extracts.iter().zip(1..) {
        sandbox.put(&format!("d/2026-01-0{day}.csv"), text);
    }
    sandbox
}

#[test]
fn a_rename_is_refused_until_the_printed_line_is_added() {
    for config in [TIMESTAMP, "unique_key: id, strategy: check, check_cols: [u], updated_at: u"] {
        let sandbox = series(config, &[FIRST, RENAMED]);
        let run = sandbox.run("backfill").exits(1).reports("renames `phone` to `tel`");
        assert_eq!(sandbox.commits("t"), 1);
        project(&sandbox, config, run.stderr.lines().find(|line| line.contains("aliases: [")).unwrap().trim());
        sandbox.ok("snapshot").prints("1 changed");
        assert_eq!(sandbox.table("t").lines("id,phone"), ["1,new", "1,x1", "2,x2", "3,"]);
    }
}

#[test]
fn a_rename_in_two_steps_is_refused_at_the_second() {
    let both = "id,u,phone,tel\n1,2025-01-01,x1,x1\n2,2025-01-01,x2,x2\n";
    for between in [both, "id,u\n1,2025-01-01\n2,2025-01-01\n"] {
        let sandbox = series(TIMESTAMP, &[FIRST, between, RENAMED]);
        sandbox.run("backfill").exits(1).reports("2026-01-03.csv: it renames `phone` to `tel`");
    }
}

#[test]
fn columns_that_merely_come_and_go_together_are_applied() {
    let sandbox = series(TIMESTAMP, &[FIRST, "id,u,city\n1,2025-01-01,Graz\n2,2025-01-01,Lyon\n"]);
    sandbox.ok("snapshot").prints("added `city`");
    let sandbox = series(TIMESTAMP, &[FIRST, RENAMED]);
    project(&sandbox, TIMESTAMP, "[{name: phone}, {name: tel}]");
    sandbox.ok("snapshot").prints("added `tel`");
}

#[test]
fn an_alias_that_is_added_afterwards_joins_the_two_columns() {
    for (kept, gone) in [("phone", "tel"), ("tel", "phone")] {
        let sandbox = series(TIMESTAMP, &[FIRST, RENAMED]);
        project(&sandbox, TIMESTAMP, "[{name: phone}, {name: tel}]");
        sandbox.ok("snapshot");
        project(&sandbox, TIMESTAMP, &format!("[{{name: {kept}, aliases: [{gone}]}}]"));
        for command in ["snapshot --dry-run", "snapshot"] {
            sandbox.ok(command).prints(&format!("joined `{gone}` into `{kept}`")).prints("3 unchanged");
        }
        for command in ["verify --deep", "backfill --rebuild"] {
            sandbox.ok(command);
            assert_eq!(sandbox.table("t").lines(&format!("id,{kept}")), ["1,new", "1,x1", "2,x2", "3,"]);
            assert!(!sandbox.table("t").columns.contains(&gone.to_owned()));
            sandbox.ok("show t --as-of 2026-01-01").prints("x1");
            sandbox.ok("show t").prints("x2");
        }
    }
}

#[test]
fn an_alias_cannot_join_columns_that_hold_different_values() {
    let sandbox = series(TIMESTAMP, &["id,u,phone,tel\n1,2025-01-01,a,b\n", "id,u,tel\n1,2025-01-01,b\n"]);
    sandbox.ok("snapshot");
    let before = sandbox.table("t");
    project(&sandbox, TIMESTAMP, "[{name: phone, aliases: [tel]}]");
    sandbox.run("snapshot").exits(1).reports("other values in each");
    assert_eq!(sandbox.table("t"), before);
}

#[test]
fn a_rename_is_refused_by_the_first_extract_that_shows_it() {
    let first = "id,u,qty\n1,2025-01-01,1\n2,2025-01-01,2\n3,2025-01-01,3\n4,2025-01-01,4\n";
    let renamed = format!("{}5,2025-01-01,1.5\n", first.replace("qty", "quantity"));
    for between in ["id,u,quantity\n", "id,u,quantity\n1,2025-01-01,\n", "id,u,quantity\n9,2025-01-01,9\n"] {
        let sandbox = series(TIMESTAMP, &[first, between, &renamed]);
        sandbox.run("backfill").exits(1).reports("2026-01-03.csv: it renames `qty` to `quantity`");
    }
}

#[test]
fn two_flags_that_are_mostly_false_are_not_one() {
    let rows = |name: &str, step: usize| {
        let lines = (1..=100).map(|id| format!("{id},2025-01-01,{}\n", id % step == 0));
        format!("id,u,{name}\n{}", lines.collect::<String>())
    };
    series(TIMESTAMP, &[&rows("legacy", 13), &rows("vip", 17)]).ok("snapshot").prints("added `vip`");
    series(TIMESTAMP, &[&rows("legacy", 13), &rows("vip", 13)]).run("snapshot").exits(1).reports("renames");
}
