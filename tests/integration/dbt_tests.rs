//! `test` and `build`: what each test counts, its verdict, and what a failure holds back.

use serde_json::{Value, json};

use crate::dbt_project::statuses;
use crate::support::Sandbox;

const ORDERS: &str = "id,Order Status,person\n1,new,7\n1,odd,9\n1,odd,9\n2,it's,\n2,,8\n,worse,7\n,new,7\n,new,5\n";

/// A source table `s.orders` with one test on one column.
fn tested(column: &str, test: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("orders.csv", ORDERS).write("people.csv", "id\n7\n8\n").write(
        "snapshots.yml",
        format!(
            "external: {{location: '{{table}}.csv'}}
sources:
  - name: s
    tables:
      - name: people
      - {{name: orders, columns: [{{name: {column}, data_tests: [{test}]}}]}}"
        ),
    );
    sandbox
}

#[test]
fn each_test_counts_and_judges_as_dbt_does() {
    let parent = "to: \"source('s', 'people')\", field: id";
    for (column, test, status, failures) in [
        ("id", "unique", "fail", 2),
        ("ID", "not_null", "fail", 3),
        ("order status", "{accepted_values: {values: [new, \"it's\"]}}", "fail", 2),
        ("id", "{accepted_values: {arguments: {values: [1, 2]}}}", "pass", 0),
        ("id", "{accepted_values: {values: [1], quote: false}}", "fail", 1),
        ("id", "{accepted_values: {values: [1, n/a]}}", "fail", 1),
        ("\"(id > 0)\"", "{accepted_values: {values: ['true']}}", "pass", 0),
        ("person", &format!("{{relationships: {{{parent}}}}}"), "fail", 3),
        ("person", &format!("{{relationships: {{arguments: {{{parent}}}, config: {{where: id = 2}}}}}}"), "pass", 0),
        ("\"id || '-' || person\"", "unique", "fail", 1),
        ("id", "{test_name: not_null, severity: WARN}", "warn", 3),
        ("id", "{not_null: {config: {error_if: '>10'}}}", "warn", 3),
        ("id", "{not_null: {config: {error_if: '>10', warn_if: '>5'}}}", "pass", 0),
        ("id", "{not_null: {config: {limit: 2}}}", "fail", 2),
        ("id", "{unique: {config: {fail_calc: sum(n_records)}}}", "fail", 5),
    ] {
        let sandbox = tested(column, test);
        let result = sandbox.run("test --json").exits((status == "fail").into()).json()["results"][0].clone();
        assert_eq!((&result["status"], &result["failures"]), (&json!(status), &json!(failures)), "{test}");
    }
}

#[test]
fn a_failure_shows_example_rows() {
    let sandbox = tested("person", "not_null");
    let run = sandbox.run("test").exits(1);
    assert_eq!(
        run.stdout,
        "source_not_null_s_orders_person: fail, 1 failure\n  id=2, Order Status=it's, person=NULL\n"
    );
    let examples = &sandbox.run("test --json").json()["results"][0]["examples"];
    assert_eq!(*examples, json!([{"id": "2", "Order Status": "it's", "person": Value::Null}]));
}

#[test]
fn warn_error_turns_a_warning_into_a_failure() {
    let sandbox = tested("id", "{unique: {name: one_each, config: {severity: warn}}}");
    sandbox.ok("test").prints("one_each: warn, 2 failures");
    sandbox.run("test --warn-error").exits(1);
    assert_eq!(statuses(&sandbox, "run_results"), ["one_each fail"]);
}

#[test]
fn a_test_that_cannot_run_says_why() {
    for (column, test, message) in [
        ("id", "uniqe", "snapshots.yml:6: there is no test `uniqe`\nhint: did you mean `unique`?"),
        ("id", "dbt_utils.at_least_one", "pass `--exclude test_name:at_least_one`"),
        ("id", "accepted_values", "`accepted_values` needs `values`"),
        ("id", "{unique: {severty: warn}}", "severty"),
        ("id", "{unique: {config: {severty: warn}}}", "did you mean `severity`?"),
    ] {
        tested(column, test).run("test").exits(2).reports(message);
    }
    tested("persn", "unique").run("test").exits(1).reports("persn");
}

#[test]
fn a_project_has_generic_and_singular_tests_of_its_own() {
    let sandbox = tested("person", "{below: {name: low, limit_value: 9}}");
    sandbox.write("dbt_project.yml", "name: p\ndata_tests: {+severity: warn}");
    sandbox.write("tests/two_people.sql", "select 1 from {{ source('s', 'people') }} having count(*) <> 2").write(
        "tests/generic/below.sql",
        "{% test below(model, column_name, limit_value) %}
         select * from {{ model }} where {{ column_name }} >= {{ limit_value }}
         {% endtest %}",
    );
    sandbox.ok("test").prints("low: warn, 2 failures");
    assert_eq!(statuses(&sandbox, "run_results"), ["low warn", "two_people pass"]);
}

fn guarded(location: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(
        "snapshots.yml",
        format!(
            "sources:
  - name: s
    tables:
      - name: t
        external: {{location: '{location}'}}
        columns: [{{name: v, data_tests: [{{not_null: {{name: has_v}}}}]}}]
snapshots:
  - name: history
    relation: source('s', 't')
    config: {{unique_key: id, strategy: check, check_cols: all}}
    columns:
      - name: id
        data_tests:
          - unique: {{name: one_open, config: {{where: dbt_valid_to is null}}}}
          - unique: {{name: one_ever, config: {{severity: warn}}}}"
        ),
    );
    sandbox
}

#[test]
fn build_skips_a_snapshot_whose_source_fails_a_test() {
    let sandbox = guarded("t.csv");
    sandbox.write("t.csv", "id,v\n1,a\n").ok("build --as-of 2024-01-01");
    sandbox.write("t.csv", "id,v\n1,b\n2,\n").run("build --as-of 2024-01-02").exits(1);
    assert_eq!(
        statuses(&sandbox, "run_results"),
        ["has_v fail", "history skipped", "one_ever skipped", "one_open skipped"]
    );
    assert_eq!(sandbox.commits("history"), 1);

    sandbox.write("t.csv", "id,v\n1,b\n").ok("build --as-of 2024-01-02");
    assert_eq!(statuses(&sandbox, "run_results"), ["has_v pass", "history success", "one_ever warn", "one_open pass"]);
    assert_eq!(sandbox.table("history").lines("v,dbt_valid_to"), ["a,2024-01-02 00:00:00", "b,"]);
}

#[test]
fn build_tests_each_extract_of_a_series_before_applying_it() {
    let sandbox = guarded("t/{as_of}.csv");
    for (day, rows) in [(1, "1,a\n"), (2, "1,b\n2,\n"), (3, "1,c\n")] {
        sandbox.write(&format!("t/2024-01-0{day}.csv"), format!("id,v\n{rows}"));
    }
    sandbox.ok("test --select has_v");
    sandbox.run("build").exits(1).reports("test `has_v`").reports("2024-01-02").reports("id=2, v=NULL");
    assert_eq!(sandbox.table("history").lines("v,dbt_valid_to"), ["a,"]);

    sandbox.write("t/2024-01-02.csv", "id,v\n1,b\n").write("t/2024-01-04.csv", "id,v\n1,d\n2,\n").run("build").exits(1);
    let versions = ["a,2024-01-02 00:00:00", "b,2024-01-03 00:00:00", "c,"];
    assert_eq!(sandbox.table("history").lines("v,dbt_valid_to"), versions);
}
