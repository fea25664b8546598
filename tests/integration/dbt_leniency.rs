//! dbt's files are read as leniently as dbt reads them, and a fault in one matters only to the nodes that need it.

use crate::support::Sandbox;

const SOURCES: &str = "sources:\n  - name: raw\n    tables:\n      - name: people\n      - name: orders\n";

fn block(name: &str, config: &str, sql: &str) -> String {
    let config = format!("unique_key='id', strategy='check', check_cols='all', {config}");
    format!("{{% snapshot {name} %}}{{{{ config({config}) }}}}\n{sql}\n{{% endsnapshot %}}")
}

/// The snapshot `t` reads the model `m`.
fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .write("snapshots.yml", "external: {location: 'data/{table}.csv'}")
        .write("dbt_project.yml", "name: shop\nprofile: shop_profile")
        .write("data/people.csv", "id,name\n1,Ann\n")
        .write("models/sources.yml", SOURCES)
        .write("models/m.sql", "select * from {{ source('raw', 'people') }}")
        .write("snapshots/t.sql", block("t", "", "select * from {{ ref('m') }}"));
    sandbox
}

fn rendered(sandbox: &Sandbox, template: &str) -> String {
    let run = sandbox.write("analyses/a.sql", template).ok("compile --select a --json");
    run.json()["results"][0]["compiled_code"].as_str().unwrap().to_owned()
}

#[test]
fn what_dbt_passes_over_stops_nothing_and_draws_no_warning() {
    let sandbox = project();
    let sources = "
sources:
  - name: raw
    catalog: main
    description: \"the first line
    and the second\"
    tables:
      - name: people
        description: one
        description: [two]
        external: {location: '@stage/people', file_format: '(type=csv)', options: {format: csv}}
        columns:
          - {name: id, comment: the key, type: int, tests: [{not_null: {config: {error_msg: none}}}]}
";
    sandbox.write("models/sources.yml", sources).write("models/old/m.sql", "select broken");
    sandbox.write(
        "dbt_project.yml",
        "name: shop\nvars: {'dbt_date:time_zone': UTC}\nmodels: {shop: {old: {+enabled: false}}}",
    );
    assert_eq!(sandbox.ok("build").stderr, "");
    assert_eq!(sandbox.table("t").lines("id,name"), ["1,Ann"]);
}

#[test]
fn a_fault_fails_only_the_nodes_that_need_it() {
    let faults = [
        ("models/x.yml", "models:\n  - name: other\n    columns: {{", "invalid YAML"),
        ("models/x.yml", "models:\n  - name: other\n    config: {enabled: \"{{ nope() }}\"}", "no macro `nope`"),
        ("models/twin/other.sql", "select 2", "has the same name as"),
    ];
    for (file, text, cause) in faults {
        let sandbox = project();
        sandbox.write("models/other.sql", "select 1").write("macros/m.sql", "{% macro open() %}").write(file, text);
        sandbox.ok("snapshot");
        sandbox.run("show other").exits(2).reports(cause);
    }
}

#[test]
fn no_snapshot_is_skipped_or_runs_unmasked_because_of_a_fault() {
    let faults = [
        ("snapshots/t.yml", "snapshots:\n  - name: t\n    columns: [{name: name, mask: drop}", "invalid YAML"),
        ("snapshots/t.yml", "snapshots:\n  - name: t\n    columns: [{name: name, maks: drop}]", "did you mean `mask`"),
        ("snapshots/t.yml", "snapshots:\n  - name: t\n    columns: [{name: name, config: {mask: drop}}]", "beside"),
        (
            "models/sources.yml",
            "sources: [{name: raw, tables: [{name: people, columns: [{name: name, Mask: drop}]}]}]",
            "`Mask`",
        ),
        ("snapshots/t.sql", "{% snapshot t %}", "has no `{% endsnapshot %}`"),
        ("snapshots/t.sql", &block("t", "max_delete='1%'", "select 1 as id"), "did you mean `max_deletes`"),
    ];
    for (file, text, cause) in faults {
        let sandbox = project();
        sandbox.write(file, text).run("snapshot").exits(2).reports(cause);
        assert_eq!(sandbox.commits("t"), 0);
    }
    let sandbox = project();
    sandbox.write("snapshots/u.yml", "snapshots:\n  - name: u\n    relation: [ref('m')");
    sandbox.run("snapshot").exits(2).reports("snapshots/u.yml");
    assert_eq!(sandbox.commits("t"), 1);
}

#[test]
fn a_misspelt_key_warns_in_a_block_and_is_refused_in_the_project_file() {
    let sandbox = project();
    sandbox.write("snapshots/t.sql", block("t", "invalidate_hard_delete=true", "select 1 as id"));
    sandbox.ok("snapshot").reports("which is ignored; did you mean `invalidate_hard_deletes`?");
    sandbox.write("snapshots.yml", "snapshots: [{name: t, config: {invalidate_hard_delete: true}}]");
    sandbox.run("list").exits(2).reports("unknown key");
    sandbox.write("snapshots.yml", "warehouse: 'lake/{{ nope }}'").run("list").exits(2).reports("undefined");
}

#[test]
fn ignored_files_versions_vars_and_packages_paths_are_honoured() {
    let sandbox = project();
    let versions =
        "models:\n  - name: m\n    latest_version: 2\n    versions: [{v: 1, defined_in: m}, {v: 2}, {v: 10}]";
    sandbox.write("models/m.yml", versions).write("models/m_v10.sql", "select 10 as id");
    sandbox
        .write("models/m_v2.sql", "select {{ var('n', 0) + helpers.one() }} as id")
        .write("vars.yml", "vars: {n: 4}");
    sandbox.write("dbt_packages/some-repo/dbt_project.yml", "name: helpers\nmacro-paths: [src]");
    sandbox.write("dbt_packages/some-repo/src/one.sql", "{% macro one() %}{{ return(1) }}{% endmacro %}");
    sandbox.write(".dbtignore", "# retired\nold/\n").write("snapshots/old/u.sql", block("u", "", "select 1 as id"));
    sandbox.ok("snapshot");
    assert_eq!((sandbox.table("t").lines("id"), sandbox.commits("u")), (vec!["5".to_owned()], 0));
    assert_eq!(rendered(&sandbox, "{{ ref('m', v=1).name }} {{ ref('m', version=10).name }}"), "m m_v10");
}

#[test]
fn selectors_pick_by_name_and_by_default() {
    let sandbox = project();
    let selectors = "
selectors:
  - name: upstream
    definition:
      union:
        - {method: fqn, value: t, parents: true}
        - exclude: [{resource_type: source}]
  - name: models
    default: \"{{ target.name == 'prod' }}\"
    definition:
      intersection: [{method: selector, value: upstream}, 'resource_type:model']
  - {name: endless, definition: {method: selector, value: endless}}
";
    sandbox.write("selectors.yml", selectors);
    let names = |flags: &str| sandbox.ok(&format!("list --output name {flags}")).stdout;
    assert_eq!([names("--selector upstream"), names(""), names("--select t")], ["m\nt\n", "m\n", "t\n"]);
    sandbox.run("list --selector upstrem").exits(2).reports("did you mean `upstream`");
    sandbox.run("list --selector endless").exits(2).reports("defined by itself");
}

#[test]
fn templates_have_dbts_names_and_can_change_dicts() {
    let sandbox = project();
    let names =
        "{{ target.profile_name }} {{ target.dataset }} {{ flags.FULL_REFRESH }} {{ model.unique_id }} [{{ nope }}]";
    assert_eq!(rendered(&sandbox, names), "shop_profile main False analysis.shop.a []");
    assert_eq!(rendered(&sandbox, "{{ invocation_id | length }} {{ fromjson('{\"a\": [7]}').a[0] }}"), "36 7");
    let changes = "{% set d = {'a': []} %}{% do d.update({'b': 1}, c=2) %}{% do d['a'].append(d.pop('b')) %}\
        {% do d.setdefault('e', []).insert(0, 3) %}{% for k, v in d.items() %}{{ k }}={{ v }} {% endfor %}";
    assert_eq!(rendered(&sandbox, changes), "a=[1] c=2 e=[3]");
    sandbox.write("analyses/a.sql", "{% set d = {} %}{% do d.update({'d': d}) %}");
    sandbox.run("compile --select a").exits(2).reports("would hold itself");
}
