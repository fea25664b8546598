//! A dbt project's files: blocks, models, macros, selection, and the order in which nodes run.

use serde_json::{Value, json};

use crate::support::Sandbox;

const SOURCES: &str = "
sources:
  - name: raw
    tags: [external]
    tables:
      - {name: orders, columns: [{name: id, data_tests: [unique]}]}
      - {name: people}
models:
  - {name: stg_orders, columns: [{name: id, tests: [not_null]}]}
";

/// raw.orders -> stg_orders -> orders_snap -> open_orders -> totals_snap, and raw.people -> people_snap.
fn shop() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .write("snapshots.yml", "external: {location: 'data/{table}.csv'}")
        .write(
            "dbt_project.yml",
            "name: shop
vars: {least: 0}
models: {shop: {+materialized: view, staging: {+tags: staging}}}
snapshots: {shop: {+strategy: check, +check_cols: all, +unique_key: id, +tags: [nightly]}}",
        )
        .write("models/sources.yml", SOURCES)
        .write(
            "models/staging/stg_orders.sql",
            "select id, person, total from {{ source('raw', 'orders') }} where total > {{ var('least') }}
             qualify row_number() over (partition by id order by seen desc nulls last) = 1;",
        )
        .write("models/open_orders.sql", "select * from {{ ref('orders_snap') }} where dbt_valid_to is null")
        .write("analyses/revenue.sql", "select sum(total) as revenue from {{ ref('open_orders') }}")
        .write("snapshots/people.yml", "snapshots:\n  - name: people_snap\n    relation: source('raw', 'people')")
        .write(
            "snapshots/blocks.sql",
            "{% snapshot totals_snap %}
{{ config(unique_key='person', tags=['money'], meta={'owner': 'finance'}) }}
select person, sum(total) as total from {{ ref('open_orders') }} group by person
{% endsnapshot %}
{# {% snapshot retired %} #}
{%- snapshot orders_snap -%} select * from {{ ref('stg_orders') }} {%- endsnapshot -%}",
        )
        .write("data/orders.csv", "id,person,total,seen\n1,7,10,1\n1,7,15,2\n2,7,5,1\n3,8,0,1\n")
        .write("data/people.csv", "id,name\n7,Ada\n8,Grace\n");
    sandbox
}

pub fn artifact(sandbox: &Sandbox, name: &str) -> Value {
    serde_json::from_str(&sandbox.read(&format!("target/{name}.json"))).unwrap()
}

/// `name status` for each result of an artifact, sorted.
pub fn statuses(sandbox: &Sandbox, name: &str) -> Vec<String> {
    let line = |result: &Value| {
        let id: Vec<_> = result["unique_id"].as_str().unwrap().split('.').collect();
        format!("{} {}", id[if id[0] == "source" { 3 } else { 2 }], result["status"].as_str().unwrap())
    };
    let mut lines: Vec<_> = artifact(sandbox, name)["results"].as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

#[test]
fn snapshots_run_through_models_and_after_one_another() {
    let sandbox = shop();
    sandbox.ok("snapshot --as-of 2024-01-01 --threads 3");
    sandbox.write("data/orders.csv", "id,person,total,seen\n1,7,15,2\n2,7,6,3\n3,8,1,3\n");
    sandbox.ok("snapshot --as-of 2024-01-02 --threads 3");
    let first = "2024-01-01 00:00:00";
    let second = "2024-01-02 00:00:00";
    assert_eq!(
        sandbox.table("orders_snap").lines("id,person,total,dbt_valid_from,dbt_valid_to"),
        [
            format!("1,7,15,{first},"),
            format!("2,7,5,{first},{second}"),
            format!("2,7,6,{second},"),
            format!("3,8,1,{second},")
        ]
    );
    assert_eq!(
        sandbox.table("totals_snap").lines("person,total,dbt_valid_from,dbt_valid_to"),
        [format!("7,20,{first},{second}"), format!("7,21,{second},"), format!("8,1,{second},")]
    );
    assert_eq!(sandbox.ok("show revenue --format csv").stdout, "revenue\n22\n");
    assert_eq!(
        statuses(&sandbox, "run_results"),
        ["orders_snap success", "people_snap success", "totals_snap success"]
    );
}

#[test]
fn a_failure_skips_what_is_below_it_and_can_be_retried() {
    let sandbox = shop();
    let orders = sandbox.read("data/orders.csv");
    sandbox.delete("data/orders.csv");
    sandbox.run("snapshot").exits(1).prints("totals_snap: skipped, since snapshot `orders_snap` failed");
    assert_eq!(statuses(&sandbox, "run_results"), ["orders_snap error", "people_snap success", "totals_snap skipped"]);

    sandbox.write("data/orders.csv", orders).write("before/run_results.json", sandbox.read("target/run_results.json"));
    sandbox.ok("snapshot --select result:error+ --state before");
    assert_eq!(statuses(&sandbox, "run_results"), ["orders_snap success", "totals_snap success"]);
    sandbox.run("snapshot --select result:error").exits(2).reports("pass `--state FOLDER`");
}

#[test]
fn a_broken_model_fails_only_what_needs_it() {
    let sandbox = shop();
    sandbox.write("models/open_orders.sql", "select *\nfrom {{ ref('order_snap') }}");
    sandbox.ok("snapshot --exclude totals_snap");
    sandbox.run("snapshot").exits(2).reports(
        "snapshot `totals_snap`: models/open_orders.sql:2: there is no model or snapshot `order_snap`\n\
         hint: did you mean `orders_snap`?",
    );
    assert_eq!(statuses(&sandbox, "run_results"), ["orders_snap success", "people_snap success", "totals_snap error"]);
}

#[test]
fn a_fault_in_a_template_is_told_with_its_line() {
    for (sql, message) in [
        (
            "\nselect * from {{ ref('totals_snap') }}",
            "open_orders.sql:2: `ref` goes round in a cycle: `open_orders` -> `totals_snap` -> `open_orders`",
        ),
        ("\nselect * from {{ source('raw', 'order') }}", "open_orders.sql:2: there is no source table `raw.order`"),
        ("\nselect {{ colum.name }}", "open_orders.sql:2: undefined value"),
        ("\n{% if %}", "open_orders.sql:2: syntax error"),
        ("{{ faill() }}", "open_orders.sql:1: there is no macro `faill`\nhint: did you mean `fail`?"),
        ("{{ fail() }}", "open_orders.sql:1: macros/m.sql:2: no way"),
        ("{{ fail(1, 2) }}", "open_orders.sql:1: the call of `fail` does not fit it"),
        ("{{ forever() }}", "more than 30 deep"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran out of fuel"),
        ("{% do run_query('drop table x') %}select 1", "the SQL must be one query"),
        ("select '{{ env_var('LAKESNAP_MASK_KEY', 'x') }}'", "cannot be used in a template"),
    ] {
        let sandbox = shop();
        sandbox.write("models/open_orders.sql", sql).write(
            "macros/m.sql",
            "{% macro fail() %}\n{{ exceptions.raise_compiler_error('no way') }}{% endmacro %}
             {% macro forever() %}{{ forever() }}{% endmacro %}",
        );
        sandbox.run("compile --select open_orders+").exits(2).reports(message);
    }
    let sandbox = shop();
    sandbox.write("snapshots/a.sql", "{% snapshot a %}\n{{ config(\n  uniq_key='id') }}\nselect 1\n{% endsnapshot %}");
    sandbox.ok("compile --select a").reports("snapshots/a.sql:3: unknown key `uniq_key`");
    sandbox.write("snapshots/a.sql", "\n{% snapshot a %}select 1");
    sandbox.run("compile --select a").exits(2).reports("snapshots/a.sql:2: snapshot `a` has no `{% endsnapshot %}`");
}

#[test]
fn macros_return_dispatch_and_come_from_packages() {
    let sandbox = shop();
    sandbox
        .write(
            "macros/lists.sql",
            "{% macro shouted(names) %}
               {% set out = [] %}{% for name in names %}{% do out.append(name.upper()) %}{% endfor %}{{ return(out) }}
             {% endmacro %}",
        )
        .write(
            "dbt_packages/keys/macros/key.sql",
            "{% macro of(names) %}{{ return(adapter.dispatch('of', 'keys')(names)) }}{% endmacro %}
             {% macro default__of(names) -%} {{ dbt.hash(dbt.concat(names)) }} {%- endmacro %}",
        )
        .write(
            "analyses/keyed.sql",
            "select {{ keys.of(shouted(['id', 'name'])) }} as {{ this.name }}_{{ target.name }}",
        );
    let sql = "select md5(cast(ID || NAME as text)) as keyed_prod";
    sandbox.ok("compile --select keyed").prints(sql);
    assert_eq!(sandbox.read("target/compiled/shop/analyses/keyed.sql"), format!("{sql}\n"));
}

#[test]
fn a_macro_takes_undeclared_arguments_only_if_it_asks() {
    let sandbox = shop();
    let sum = "{% macro sum(a, b=0) -%} {{ a + b }} {{ varargs }} {{ kwargs.get('c', 'none') }} {%- endmacro %}";
    sandbox.write("macros/sum.sql", sum).write("analyses/a.sql", "{{ sum(1, b=2, c=3) }}, {{ sum(1, 2, 3, 4) }}");
    sandbox.ok("compile --select a").prints("3 [] 3, 3 [3, 4] none").reports("`show` cannot run analysis `a`");
}

#[test]
fn schemas_follow_the_target_and_the_projects_macro() {
    let sandbox = shop();
    let place = |config: &str| {
        sandbox.write(
            "snapshots/a.sql",
            format!("{{% snapshot a %}}{{{{ config({config}) }}}}select 1{{% endsnapshot %}}"),
        );
        let location = sandbox.ok("list --json --select a").json()["nodes"][0]["location"].clone();
        location.as_str().unwrap().split_once("/warehouse/").unwrap().1.to_owned()
    };
    assert_eq!([place(""), place("schema='s'")], ["a", "s/a"]);
    sandbox.write("snapshots.yml", "target: {name: dev, schema: mine}");
    assert_eq!([place(""), place("schema='s'")], ["mine/a", "mine_s/a"]);
    sandbox.write(
        "macros/names.sql",
        "{% macro generate_schema_name(custom, node) %}
           {{ target.name }}_{{ node.resource_type if custom is none else custom }}
         {% endmacro %}",
    );
    assert_eq!([place(""), place("schema='s'"), place("target_schema='s'")], ["dev_snapshot/a", "dev_s/a", "s/a"]);
}

#[test]
fn the_project_file_adds_to_a_dbt_source_and_seeds_can_be_joined() {
    let sandbox = shop();
    let amended = "sources: [{name: raw, tables: [{name: people, external: {location: crm.txt, delimiter: '|'}}]}]";
    sandbox
        .write("snapshots.yml", amended)
        .write("crm.txt", "id|name\n7|Ada\n")
        .write("seeds/teams.csv", "id,team\n7,red\n");
    let sql = "select name, team from {{ source('raw', 'people') }} join teams on people.id = teams.id";
    assert_eq!(sandbox.ok(&format!("query --format csv \"{sql}\"")).stdout, "name,team\nAda,red\n");
    sandbox.run("compile --select orders_snap").exits(2).reports("source `raw.orders` has no location");
}

#[test]
fn a_table_cannot_lie_in_a_folder_that_its_sql_reads() {
    let sandbox = shop();
    sandbox.write("snapshots.yml", "warehouse: data/history\nexternal: {location: data/}");
    sandbox.run("snapshot --select orders_snap").exits(2).reports("is inside the location that it reads");
}

#[test]
fn sql_that_only_passes_a_source_on_is_the_same_definition() {
    let sandbox = shop();
    sandbox.ok("snapshot --select people_snap");
    sandbox.write("models/stg_people.sql", "with s as (select * from {{ source('raw', 'people') }})\nselect * from s");
    let block = "{% snapshot people_snap %}select * from {{ ref('stg_people') }}{% endsnapshot %}";
    sandbox.write("snapshots/people.yml", "").write("snapshots/people.sql", block).ok("snapshot --select people_snap");
    assert_eq!(sandbox.commits("people_snap"), 1);
}

#[test]
fn selectors_pick_what_dbt_picks() {
    let sandbox = shop();
    let unique = "source_unique_raw_orders_id";
    let not_null = "not_null_stg_orders_id";
    for (flags, expected) in [
        ("-s orders_snap", "orders_snap".to_owned()),
        ("-s '*_snap' --exclude people_snap", "orders_snap totals_snap".to_owned()),
        ("-s +orders_snap", format!("stg_orders orders_snap raw.orders {not_null} {unique}")),
        ("-s 1+totals_snap", "open_orders totals_snap".to_owned()),
        ("-s orders_snap+1", "open_orders orders_snap".to_owned()),
        ("-s @people_snap", "people_snap raw.people".to_owned()),
        ("-s source:raw", format!("raw.orders raw.people {unique}")),
        ("-s source:shop.raw.people+", "people_snap raw.people".to_owned()),
        ("-s source:raw+,tag:money people_snap", "people_snap totals_snap".to_owned()),
        ("-s 'tag:nightly tag:external' --resource-type snapshot", "orders_snap people_snap totals_snap".to_owned()),
        ("-s staging", format!("stg_orders {not_null}")),
        ("-s shop.staging.* --exclude resource_type:test", "stg_orders".to_owned()),
        ("-s models/staging/", format!("stg_orders {not_null}")),
        ("-s blocks.sql", "orders_snap totals_snap".to_owned()),
        ("-s config.meta.owner:finance", "totals_snap".to_owned()),
        ("-s test_name:unique", unique.to_owned()),
        ("-s raw", String::new()),
    ] {
        let listed = sandbox.ok(&format!("list --output name {flags}")).stdout;
        assert_eq!(listed.split_whitespace().collect::<Vec<_>>().join(" "), expected, "{flags}");
    }
    sandbox.ok("snapshot -s order_snap").prints("nothing to do").reports("did you mean `orders_snap`?");
    sandbox.run("snapshot -s order_snap --warn-error").exits(2);
    sandbox.run("list -s state:modified").exits(2).reports("cannot select by `state`");
    sandbox.run("list -s @orders_snap+").exits(2).reports("is not a selector");
}

#[test]
fn run_results_have_dbts_shape() {
    let sandbox = shop();
    sandbox.ok("snapshot --select people_snap");
    let artifact = artifact(&sandbox, "run_results");
    assert_eq!(artifact["metadata"]["dbt_schema_version"], "https://schemas.getdbt.com/dbt/run-results/v6.json");
    assert_eq!(artifact["args"], json!({"which": "snapshot", "select": ["people_snap"], "exclude": []}));
    let result = &artifact["results"][0];
    assert_eq!((&result["unique_id"], &result["thread_id"]), (&json!("snapshot.shop.people_snap"), &json!("Thread-1")));
    assert_eq!(result["adapter_response"]["rows_affected"], 2);
    assert_eq!(result["compiled_code"], r#"select * from "raw"."people""#);
}
