//! The situations that dbt's own snapshot tests cover, each checked against the whole table.

use std::cell::Cell;
use std::ops::RangeInclusive;

use itertools::Itertools;
use md5::{Digest, Md5};

use crate::support::Sandbox;

const OLD: &str = "2020-01-01 00:00:00";
const NEW: &str = "2020-01-02 00:00:00";
/// The times of the runs, from the first.
const T: [&str; 6] = [
    "2024-01-01 00:00:00",
    "2024-01-02 00:00:00",
    "2024-01-03 00:00:00",
    "2024-01-04 00:00:00",
    "2024-01-05 00:00:00",
    "2024-01-06 00:00:00",
];
const PEOPLE: &str = "id,name,email,u";
const TIMESTAMP: &str = "unique_key='id', strategy='timestamp', updated_at='u'";
const CHECK_ALL: &str = "unique_key='id', strategy='check', check_cols='all'";

/// A `{% snapshot %}` block over one CSV file.
struct Scenario {
    sandbox: Sandbox,
    runs: Cell<usize>,
}

impl Scenario {
    fn new(config: &str) -> Self {
        let scenario = Self { sandbox: Sandbox::new(), runs: Cell::new(0) };
        let sources = "sources: [{name: raw, tables: [{name: seed, external: {location: seed.csv}}]}]";
        scenario.sandbox.write("snapshots.yml", sources);
        scenario.define(config, "*");
        scenario
    }

    fn define(&self, config: &str, columns: &str) -> &Self {
        let select = format!("select {columns} from {{{{ source('raw', 'seed') }}}}");
        let block = format!("{{% snapshot s %}}{{{{ config({config}) }}}}{select}{{% endsnapshot %}}");
        self.sandbox.write("snapshots/s.sql", block);
        self
    }

    /// Applies an extract, and checks that applying a fresh copy of it changes no row.
    #[track_caller]
    fn run(&self, header: &str, rows: &[Vec<String>]) -> &Self {
        let time = T[self.runs.replace(self.runs.get() + 1)];
        let mut tables = Vec::new();
        for (lines, time) in
            [(rows.concat(), time.to_owned()), (rows.concat().into_iter().rev().collect(), format!("{time}.5"))]
        {
            self.sandbox.write("seed.csv", format!("{header}\n{}\n", lines.join("\n")));
            self.sandbox.ok(&format!("snapshot --as-of '{time}'"));
            tables.push(self.sandbox.table("s").rows);
        }
        assert_eq!(tables[0], tables[1]);
        self.sandbox.ok("verify s");
        self
    }

    /// `rows` have every column but the id, which is checked to be that of the `key` columns where they are given.
    #[track_caller]
    fn expect(&self, key: &str, rows: &[Vec<String>]) -> &Self {
        let table = self.sandbox.table("s");
        let named = |ending| table.columns.iter().find(|name| name.to_lowercase().ends_with(ending)).unwrap();
        let id = named("scd_id");
        let from = named("valid_from");
        let others = table.columns.iter().filter(|name| *name != id).join(",");
        assert_eq!(table.lines(&others), rows.concat().into_iter().sorted().collect_vec());
        assert!(table.lines(id).iter().all_unique());
        for line in if key.is_empty() { Vec::new() } else { table.lines(&format!("{id},{key},{from}")) } {
            let (id, parts) = line.split_once(',').unwrap();
            assert_eq!(id, format!("{:02x}", Md5::digest(parts.replace(',', "|")).iter().format("")), "{parts}");
        }
        self
    }
}

/// One line for each id, with `#` standing for it.
fn rows(ids: RangeInclusive<u32>, line: &str) -> Vec<String> {
    ids.map(|id| format!("{id},{}", line.replace('#', &id.to_string()))).collect()
}

fn people(ids: RangeInclusive<u32>, updated_at: &str) -> Vec<String> {
    rows(ids, &format!("n#,e#,{updated_at}"))
}

/// `rows` as versions whose effective time is their start. `end` may be followed by `,False` or `,True`.
fn valid(rows: Vec<String>, start: &str, end: &str) -> Vec<String> {
    with(rows, &format!("{start},{start},{end}"))
}

fn with(rows: Vec<String>, more: &str) -> Vec<String> {
    rows.into_iter().map(|row| format!("{row},{more}")).collect()
}

fn twenty_people(config: &str) -> Scenario {
    let scenario = Scenario::new(config);
    scenario.run(PEOPLE, &[people(1..=20, OLD)]);
    scenario
}

#[test]
fn updates_and_inserts_are_captured() {
    let scenario = twenty_people(&format!("{TIMESTAMP}, invalidate_hard_deletes=True"));
    let mut history = vec![
        valid(people(1..=15, OLD), OLD, ""),
        valid(people(16..=20, OLD), OLD, NEW),
        valid(people(16..=20, NEW), NEW, ""),
    ];
    scenario.run(PEOPLE, &[people(1..=15, OLD), people(16..=20, NEW)]).expect("id", &history);
    history.push(valid(people(21..=30, OLD), OLD, ""));
    scenario.run(PEOPLE, &[people(1..=15, OLD), people(16..=20, NEW), people(21..=30, OLD)]).expect("id", &history);
}

#[test]
fn deletes_and_revivals_are_captured() {
    let scenario = twenty_people(&format!("{TIMESTAMP}, invalidate_hard_deletes=True"));
    let mut history = vec![valid(people(1..=15, OLD), OLD, ""), valid(people(16..=20, OLD), OLD, T[1])];
    scenario.run(PEOPLE, &[people(1..=15, OLD)]).expect("id", &history);
    let fresh = "2024-01-02 12:00:00";
    history.push(with(people(16..=18, OLD), &format!("{OLD},{},", T[2])));
    history.push(valid(people(19..=19, fresh), fresh, ""));
    scenario.run(PEOPLE, &[people(1..=18, OLD), people(19..=19, fresh)]).expect("id", &history);
}

#[test]
fn a_new_column_is_captured() {
    let empty = |ids| with(people(ids, OLD), "");
    let filled = with(people(11..=20, NEW), "x");
    twenty_people(TIMESTAMP)
        .run("id,name,email,u,extra", &[empty(1..=10), filled.clone()])
        .expect("id", &[valid(empty(1..=10), OLD, ""), valid(empty(11..=20), OLD, NEW), valid(filled, NEW, "")]);
}

#[test]
fn only_listed_columns_are_compared() {
    let edited = [rows(6..=10, &format!("renamed,moved,{OLD}")), rows(11..=15, &format!("n#,moved,{OLD}"))].concat();
    twenty_people("unique_key='id', strategy='check', check_cols=['email']")
        .run(PEOPLE, &[rows(1..=5, &format!("renamed,e#,{OLD}")), edited.clone(), people(16..=20, OLD)])
        .expect(
            "id",
            &[
                valid(people(1..=5, OLD), T[0], ""),
                valid(people(6..=15, OLD), T[0], T[1]),
                valid(edited, T[1], ""),
                valid(people(16..=20, OLD), T[0], ""),
            ],
        );
}

#[test]
fn each_strategy_sees_its_own_changes() {
    let first = people(1..=10, OLD);
    let added = people(11..=20, OLD);
    let moved = people(1..=10, NEW);
    let renamed = rows(1..=10, &format!("renamed,e#,{NEW}"));
    let version = |rows: &Vec<String>, start, end| valid(rows.clone(), start, end);
    let check = |columns| format!("unique_key='id', strategy='check', check_cols={columns}");
    let kept = version(&added, T[1], "");
    for (config, history) in [
        (TIMESTAMP.to_owned(), vec![version(&added, OLD, ""), version(&first, OLD, NEW), version(&moved, NEW, "")]),
        (check("['name']"), vec![kept.clone(), version(&first, T[0], T[3]), version(&renamed, T[3], "")]),
        (check("['u']"), vec![kept.clone(), version(&first, T[0], T[2]), version(&moved, T[2], "")]),
        (
            check("'all'"),
            vec![kept, version(&first, T[0], T[2]), version(&moved, T[2], T[3]), version(&renamed, T[3], "")],
        ),
    ] {
        let scenario = Scenario::new(&config);
        scenario.run(PEOPLE, std::slice::from_ref(&first));
        for state in [&first, &moved, &renamed] {
            scenario.run(PEOPLE, &[state.clone(), added.clone()]);
        }
        scenario.expect("id", &history);
    }
}

/// Eleven of twenty people change their email, one of them from NULL. Open versions end at `open`.
fn change_emails(scenario: &Scenario, key: &str, open: &str) {
    let before = [rows(10..=10, &format!("n#,,{OLD}")), people(11..=20, OLD)].concat();
    let after = rows(10..=20, &format!("n#,moved,{NEW}"));
    scenario.run(PEOPLE, &[people(1..=9, OLD), before.clone()]).run(PEOPLE, &[people(1..=9, OLD), after.clone()]);
    scenario.expect(key, &[valid(people(1..=9, OLD), OLD, open), valid(before, OLD, NEW), valid(after, NEW, open)]);
}

#[test]
fn meta_columns_are_renamed_in_the_block_or_the_project() {
    // This key's text is that of its two columns, joined as in an id.
    let config = "unique_key=\"id || '|' || name\", strategy='timestamp', updated_at='u'";
    let names = "{'dbt_valid_to': 'test_valid_to', 'dbt_valid_from': 'TEST_VALID_FROM', 'dbt_scd_id': 'test_scd_id', \
                 'dbt_updated_at': 'test_updated_at'}";
    let in_block = Scenario::new(&format!("{config}, snapshot_meta_column_names={names}"));
    let in_project = Scenario::new(config);
    let defaults = format!("name: p\nsnapshots: {{p: {{+snapshot_meta_column_names: {names}}}}}");
    in_project.sandbox.write("dbt_project.yml", defaults);
    for scenario in [in_block, in_project] {
        change_emails(&scenario, "id,name", "");
        let before = scenario.sandbox.table("s");
        assert_eq!(before.columns[4..], ["test_scd_id", "test_updated_at", "TEST_VALID_FROM", "test_valid_to"]);
        scenario.define(&format!("{config}, snapshot_meta_column_names={{'dbt_valid_to': 'test_valid_to'}}"), "*");
        scenario.sandbox.run("snapshot").exits(1).reports("dbt_scd_id");
        assert_eq!(scenario.sandbox.table("s"), before);
    }
}

#[test]
fn open_versions_hold_the_sentinel() {
    for sentinel in ["date('2099-12-31')", "to_date('2099-12-31')", "cast('2099-12-31' as timestamp)"] {
        let scenario = Scenario::new(&format!("{TIMESTAMP}, dbt_valid_to_current=\"{sentinel}\""));
        change_emails(&scenario, "id", "2099-12-31 00:00:00");
    }
}

#[test]
fn a_yaml_snapshot_has_a_key_of_two_columns() {
    let scenario = Scenario::new("");
    scenario.sandbox.write("snapshots/s.sql", "").write(
        "snapshots/s.yml",
        "snapshots:
  - name: s
    relation: source('raw', 'seed')
    config: {unique_key: [id, name], strategy: timestamp, updated_at: u}",
    );
    change_emails(&scenario, "id,name", "");
}

#[test]
fn a_key_is_deleted_restored_and_deleted_again() {
    let key = "unique_key=\"id || '-' || name\", hard_deletes='new_record'";
    for (strategy, start, effective) in
        [("strategy='timestamp', updated_at='u'", OLD, OLD), ("strategy='check', check_cols='all'", T[0], T[2])]
    {
        let scenario = twenty_people(&format!("{key}, {strategy}"));
        let one = || people(1..=1, OLD);
        let rest = [people(2..=20, OLD)];
        let mut history = vec![
            valid(rest.concat(), start, ",False"),
            valid(one(), start, &format!("{},False", T[1])),
            valid(one(), T[1], ",True"),
        ];
        scenario.run(PEOPLE, &rest).expect("", &history);
        history[2] = valid(one(), T[1], &format!("{},True", T[2]));
        history.push(with(one(), &format!("{effective},{},,False", T[2])));
        scenario.run(PEOPLE, &[people(1..=20, OLD)]).expect("", &history);
        history[3] = with(one(), &format!("{effective},{},{},False", T[2], T[3]));
        history.push(valid(one(), T[3], ",True"));
        scenario.run(PEOPLE, &rest).expect("", &history);
    }
}

#[test]
fn a_tombstone_under_a_sentinel_is_made_once() {
    let scenario =
        Scenario::new(&format!("{CHECK_ALL}, hard_deletes='new_record', dbt_valid_to_current=\"'9999-12-31'\""));
    scenario.run("id,v", &[rows(1..=2, "a")]).run("id,v", &[rows(1..=1, "a")]).expect(
        "",
        &[
            valid(rows(1..=1, "a"), T[0], "9999-12-31 00:00:00,False"),
            valid(rows(2..=2, "a"), T[0], &format!("{},False", T[1])),
            valid(rows(2..=2, "a"), T[1], "9999-12-31 00:00:00,True"),
        ],
    );
}

#[test]
fn a_column_arrives_with_a_delete_through_sql() {
    let before = |ids| with(people(ids, OLD), "");
    let after = with(people(1..=2, OLD), "x");
    let ended = format!("{},False", T[1]);
    let unchanged = |start| vec![valid(before(1..=2), start, ",False"), valid(before(3..=3), start, &ended)];
    for (config, mut history) in [
        (CHECK_ALL, vec![valid(before(1..=3), T[0], &ended), valid(after.clone(), T[1], ",False")]),
        (TIMESTAMP, unchanged(OLD)),
        ("unique_key='id', strategy='check', check_cols=['name']", unchanged(T[0])),
    ] {
        let scenario = Scenario::new("");
        let config = format!("{config}, hard_deletes='new_record'");
        scenario.define(&config, PEOPLE).run(PEOPLE, &[people(1..=3, OLD)]);
        scenario.define(&config, "*, 'x' as extra").run(PEOPLE, &[people(1..=2, OLD)]);
        history.push(valid(before(3..=3), T[1], ",True"));
        scenario.expect("", &history);
    }
}

#[test]
fn structs_and_arrays_are_updated_deleted_and_revived() {
    let scenario = Scenario::new("");
    let config = format!("{TIMESTAMP}, hard_deletes='new_record'");
    let nested = "id, u, named_struct('name', name) as who, make_array(email) as mail";
    scenario.define(&config, nested).run(PEOPLE, &[people(1..=2, OLD)]);
    scenario.define(&config, &format!("{nested}, named_struct('n', id) as more"));
    let changed = rows(1..=1, &format!("x,y,{NEW}"));
    scenario.run(PEOPLE, std::slice::from_ref(&changed)).run(PEOPLE, &[changed, people(2..=3, OLD)]);
    let first = |ids, more: &str| rows(ids, &format!("{OLD},{{name: n#}},[e#],{more}"));
    scenario.expect(
        "",
        &[
            valid(first(1..=1, ""), OLD, &format!("{NEW},False")),
            valid(rows(1..=1, &format!("{NEW},{{name: x}},[y],{{n: 1}}")), NEW, ",False"),
            valid(first(2..=2, ""), OLD, &format!("{},False", T[1])),
            valid(first(2..=2, ""), T[1], &format!("{},True", T[2])),
            with(first(2..=2, "{n: #}"), &format!("{OLD},{},,False", T[2])),
            valid(first(3..=3, "{n: #}"), OLD, ",False"),
        ],
    );
}

#[test]
fn days_are_replayed_with_a_literal_updated_at() {
    let scenario = Scenario::new("");
    let days = ["2016-07-01 00:00:00", "2016-07-02 00:00:00", "2016-07-03 00:00:00"];
    let extracts = [vec![rows(1..=1, "a")], vec![rows(1..=1, "b"), rows(2..=2, "a")], vec![rows(2..=2, "b")]];
    for (day, extract) in days.iter().zip(extracts) {
        scenario.define(&format!("{CHECK_ALL}, updated_at=\"'{day}'::timestamp\""), "*").run("id,v", &extract);
    }
    scenario.expect(
        "id",
        &[
            valid(rows(1..=1, "a"), days[0], days[1]),
            valid(rows(1..=1, "b"), days[1], ""),
            valid(rows(2..=2, "a"), days[1], days[2]),
            valid(rows(2..=2, "b"), days[2], ""),
        ],
    );
}

#[test]
fn a_column_joins_check_cols_in_any_letter_case() {
    for columns in ["['v', 'w']", "['V', 'W']"] {
        let scenario = Scenario::new("");
        let config = |list| format!("unique_key='id', strategy='check', check_cols={list}");
        scenario.define(&config("['v']"), "*").run("id,v", &[rows(1..=1, "a")]);
        scenario.define(&config(columns), "*").run("id,v,w", &[rows(1..=1, "a,b")]);
        scenario.expect("id", &[valid(rows(1..=1, "a,"), T[0], T[1]), valid(rows(1..=1, "a,b"), T[1], "")]);
    }
}

#[test]
fn a_value_goes_away_and_comes_back() {
    let scenario = Scenario::new(CHECK_ALL);
    let long = "x".repeat(500);
    scenario.run("id,v", &[rows(1..=2, "a")]).run("id,v", &[rows(1..=2, &long)]);
    scenario.run("id,v", &[rows(1..=1, "a"), rows(2..=2, &long)]).expect(
        "id",
        &[
            valid(rows(1..=2, "a"), T[0], T[1]),
            valid(rows(1..=1, &long), T[1], T[2]),
            valid(rows(1..=1, "a"), T[2], ""),
            valid(rows(2..=2, &long), T[1], ""),
        ],
    );
}

#[test]
fn the_strategy_changes_from_check_to_timestamp() {
    let scenario = Scenario::new(CHECK_ALL);
    let soon = "2024-01-04 00:00:00";
    scenario.run("id,v", &[rows(1..=2, "a")]).run("id,v,u", &[rows(1..=2, &format!("a,{OLD}"))]);
    scenario.define(TIMESTAMP, "*").run("id,v,u", &[rows(1..=2, &format!("a,{soon}"))]).expect(
        "id",
        &[
            valid(rows(1..=2, "a,"), T[0], T[1]),
            valid(rows(1..=2, &format!("a,{OLD}")), T[1], soon),
            valid(rows(1..=2, &format!("a,{soon}")), soon, ""),
        ],
    );
}

#[test]
fn a_zoned_updated_at_is_its_instant() {
    let scenario = Scenario::new(TIMESTAMP);
    scenario
        .run(PEOPLE, &[people(1..=1, "2020-01-01 02:00:00+02:00")])
        .expect("id", &[valid(people(1..=1, OLD), OLD, "")]);
}
