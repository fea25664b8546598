//! The project file: where things resolve to, and what a mistake in it is told.

use serde_json::Value;

use crate::support::{Run, Sandbox};

const RULES: &str = "unique_key: id, strategy: check, check_cols: all";

fn project(text: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("snapshots.yml", text.replace("$RULES", RULES));
    sandbox
}

/// `name=location` for each node that has one, with the working folder left out.
fn locations(sandbox: &Sandbox, run: Run) -> Vec<String> {
    let line = |node: &Value| Some(format!("{}={}", node["name"].as_str()?, node["location"].as_str()?));
    let lines: Vec<_> = run.exits(0).json()["nodes"].as_array().unwrap().iter().filter_map(line).collect();
    lines.iter().map(|line| line.replace(&format!("{}/", sandbox.lake()), "")).collect()
}

#[test]
fn a_table_lives_under_the_parts_that_are_set() {
    let sandbox = project(
        "snapshots:
  - {name: a, relation: a.csv, config: {$RULES}}
  - {name: b, relation: a.csv, config: {$RULES, database: d, schema: s, alias: other}}
  - {name: c, relation: a.csv, config: {$RULES, schema: s, target_schema: older}}
  - {name: d, relation: a.csv, config: {$RULES, schema: s, location: 's3://lake/d/'}}",
    );
    let expected = ["a=warehouse/a", "b=warehouse/d/s/other", "c=warehouse/older/c", "d=s3://lake/d"];
    assert_eq!(locations(&sandbox, sandbox.run("list --json")), expected);
}

#[test]
fn external_is_inherited_and_paths_follow_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "etc/lake.yml",
        "external: {location: './raw/{source}/{table}/'}
sources:
  - {name: crm, tables: [{name: people, identifier: PEOPLE_V2}]}
  - name: shop
    database: eu
    external: {location: 'gs://raw/{database}/{schema}/{table}/dt={as_of}/'}
    tables: [{name: orders}, {name: prices, external: {location: prices.csv}}]",
    );
    let expected = [
        "crm.people=etc/raw/crm/PEOPLE_V2/",
        "shop.orders=gs://raw/eu/shop/orders/dt={as_of}/",
        "shop.prices=etc/prices.csv",
    ];
    assert_eq!(locations(&sandbox, sandbox.run("list --json --config etc/lake.yml")), expected);
}

#[test]
fn vars_and_the_environment_reach_any_value() {
    let sandbox = project(
        r#"vars: {stage: dev, live: true}
warehouse: "{{ env_var('LAKE', 'local') }}/{{ var('stage') }}"
snapshots:
  - {name: a, relation: a.csv, config: {$RULES, alias: "v{{ var('release', 1) }}"}}
  - {name: b, relation: a.csv, config: {$RULES, enabled: "{{ var('live') }}"}}"#,
    );
    assert_eq!(locations(&sandbox, sandbox.run("list --json")), ["a=local/dev/v1", "b=local/dev/b"]);
    let mut command = sandbox.command("list --json --vars '{stage: prod, live: false, release: 007}'");
    assert_eq!(locations(&sandbox, Run::of(command.env("LAKE", "s3://lake"))), ["a=s3://lake/prod/v007"]);
    sandbox.run("list --vars '{stage:prod}'").exits(2).reports("write `{name: value}`, with the space");
}

#[test]
fn a_file_saved_on_windows_or_with_anchors_means_the_same() {
    let plain =
        "snapshots:\n  - name: a\n    relation: a.csv\n    config: {$RULES, schema: s}\n".replace("$RULES", RULES);
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let anchored = format!(
        "x-rules: &rules {{{RULES}, schema: t}}\nsnapshots: [{{name: a, relation: a.csv, config: {{<<: *rules, schema: s}}}}]"
    );
    let windows = format!("\u{feff}---\r\n{}", plain.replace('\n', "\r\n"));
    for saved in [plain.into_bytes(), windows.into_bytes(), utf16, anchored.into_bytes()] {
        let sandbox = Sandbox::new();
        sandbox.write("snapshots.yml", saved);
        assert_eq!(locations(&sandbox, sandbox.run("list --json")), ["a=warehouse/s/a"]);
    }
}

#[test]
fn a_mistake_in_the_file_is_told_with_its_line() {
    let snapshot = "snapshots:\n  - name: a\n    relation: a.csv\n";
    for (text, message) in [
        (
            "\nwarehose: x",
            "snapshots.yml:2: unknown key `warehose` in the project file\nhint: did you mean `warehouse`?",
        ),
        (
            "$S    config:\n      uniq_key: id",
            ":5: unknown key `uniq_key` in a snapshot's `config`\nhint: did you mean `unique_key`?",
        ),
        ("$S    unique_key: id", ":4: unknown key `unique_key` in a snapshot\nhint: it belongs under `config:`"),
        ("$S    config: {strategy: stamp}", ":4: `strategy` cannot be `stamp`\nhint: use one of `timestamp`, `check`"),
        ("$S    config: {enabled: maybe}", ":4: `enabled` must be `true` or `false`"),
        ("$S    relation: b.csv", ":4: `relation` is already set on line 3"),
        ("$S  - {name: a, relation: b.csv}", ":4: snapshot `a` has the same name as the snapshot at snapshots.yml:2"),
        ("snapshots:\n  name: a", ":1: `snapshots` must be a list"),
        ("snapshots:\n  - relation: a.csv", ":2: a snapshot needs a `name`"),
        ("snapshots:\n  - name: a", ":2: snapshot `a` needs a `relation`"),
        ("warehouse: {{ env_var('LAKE') }}", ":1: a key must be a name\nhint: put quotes around"),
        ("warehouse: \"{{ env_var('LAKE') }}\"", ":1: the environment variable `LAKE` is not set"),
        ("\nwarehouse: \"{{ var('lake') }}/x\"", ":2: var `lake` is not set"),
        ("name: a\nwarehouse:\u{a0}x\nvars: {}", "snapshots.yml:2 holds a no-break space"),
        ("sources:\n\t- name: a", ":2: invalid YAML"),
    ] {
        project(&text.replace("$S", snapshot)).run("list").exits(2).reports(message);
    }
    Sandbox::new().run("list").exits(2).reports("there is no project file at `snapshots.yml`");
}

#[test]
fn keys_that_contradict_one_another_are_refused() {
    for (config, message) in [
        ("strategy: check, check_cols: all", "`unique_key` is not set"),
        ("unique_key: id", "`strategy` is not set"),
        ("unique_key: id, strategy: timestamp", "`strategy: timestamp` needs `updated_at`"),
        ("unique_key: id, strategy: check", "`strategy: check` needs `check_cols`"),
        (
            "unique_key: id, strategy: check, check_cols: email",
            "`check_cols` must be `all` or a list\nhint: write `[email]`",
        ),
        ("unique_key: id, strategy: timestamp, updated_at: u, check_cols: all", "`check_cols` has no effect"),
        ("unique_key: id, strategy: check, check_cols: [a], check_exclude_cols: [b]", "is only for `check_cols: all`"),
        ("$RULES, hard_deletes: new_record, invalidate_hard_deletes: true", "contradicts `invalidate_hard_deletes`"),
        ("$RULES, deleted_when: gone, hard_deletes: ignore", "`deleted_when` finds deletes"),
        ("$RULES, delete_scope: [region]", "`delete_scope` is only for `extract: partial`"),
        ("$RULES, extract: changes", "`extract: changes` needs `updated_at`"),
        ("$RULES, max_deletes: 0.2", "`max_deletes` cannot be `0.2`"),
        ("$RULES, max_deletes: 120%", "`max_deletes` cannot be `120%`"),
        ("$RULES, dbt_valid_to_current: soon", "`dbt_valid_to_current`"),
        ("$RULES, snapshot_meta_column_names: {dbt_valid_to: DBT_VALID_FROM}", "two columns the name `dbt_valid_from`"),
        ("$RULES, table_properties: {lakesnap.format: 2}", "`lakesnap.format` is lakesnap's to set"),
        ("$RULES, alias: ../up", "`../up` cannot be the name of a folder"),
        ("$RULES, location: data/history", "is inside the location that it reads"),
    ] {
        let sandbox = project(&format!("snapshots:\n  - {{name: a, relation: data/, config: {{{config}}}}}"));
        sandbox.run("compile").exits(2).reports("error: snapshot `a`: snapshots.yml:2: ").reports(message);
    }
}

#[test]
fn two_snapshots_cannot_share_a_table() {
    let sandbox = project(
        "snapshots:
  - {name: a, relation: a.csv, config: {$RULES}}
  - {name: b, relation: b.csv, config: {$RULES, alias: a}}",
    );
    sandbox.run("compile --select b").exits(2).reports("overlaps that of snapshot `a` (snapshots.yml:2)");
}

#[test]
fn dbt_keys_without_meaning_pass_and_a_hook_warns() {
    let sandbox = project(
        r#"version: 2
snapshots:
  - name: a
    description: "{{ doc('a') }}"
    relation: a.csv
    config: {$RULES, grants: {select: [bi]}, meta: {owner: data}, post-hook: "analyze {{ this }}"}"#,
    );
    sandbox.put("a.csv", "id\n1\n").ok("snapshot").reports("snapshots.yml:6: `post-hook` is not run");
    assert_eq!(sandbox.table("a").lines("id"), ["1"]);
    sandbox.run("snapshot --warn-error").exits(1).reports("1 warning under `--warn-error`");
}

#[test]
fn a_snapshot_of_a_location_takes_read_options_and_columns() {
    let sandbox = project(
        "snapshots:
  - name: a
    relation: a.csv
    external: {header: no, delimiter: ';', null_values: [NULL, n/a], timezone: asia/tokyo}
    columns: [{name: id, data_type: text}, {name: note}, {name: at}, {name: dbt_scd_id, data_tests: [unique]}]
    config: {$RULES}",
    );
    sandbox.put("a.csv", "1;NULL;2024-01-01 09:00:00\n2;n/a;2024-01-02 09:00:00\n").ok("build");
    let table = sandbox.table("a");
    assert_eq!(table.lines("id,note,at"), ["1,,2024-01-01 00:00:00", "2,,2024-01-02 00:00:00"]);
    assert_eq!(table.types[0], "string");
}

#[test]
fn storage_options_are_never_repeated() {
    for options in
        ["{secret_access_key: [hunter2]}", "{secret_access_key:hunter2}", "hunter2", "{a: hunter2, a: hunter2}"]
    {
        let run = project(&format!("storage_options: {options}")).run("list --json").exits(2);
        assert!(!run.to_string().contains("hunter2"), "{run}");
    }
    let sandbox = project(
        "storage_options: {secret_access_key: \"{{ var('key') }}\"}
snapshots: [{name: a, relation: a.csv, config: {$RULES}}]",
    );
    sandbox.put("a.csv", "id\n1\n");
    for command in ["list", "compile", "build"] {
        let run = sandbox.ok(&format!("{command} --json --vars '{{key: hunter2}}'"));
        assert!(!(run.stdout + &run.stderr).contains("hunter2"));
    }
    for file in [sandbox.list("target"), sandbox.list("warehouse")].concat() {
        assert!(!String::from_utf8_lossy(&sandbox.get(&file)).contains("hunter2"), "{file}");
    }
}
