//! SQL has its warehouse's values or is refused. `scripts/interop/test_dialects.py` compares it with the real engines.

use crate::support::{Run, Sandbox};

const ROWS: &str = "id,n,name,at,zoned,day,nothing,payload
1,7,Ann,2026-01-04 08:30:15,2026-01-04T08:30:15Z,2026-01-04,,\"{\"\"userId\"\": \"\"u1\"\", \"\"tags\"\": [1.50]}\"
2,,,,,,,
";

/// A dbt project whose model `t` is those rows. `settings` goes into its project file.
fn project(settings: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .write("dbt_project.yml", "name: shop\nprofile: shop")
        .write("data/rows.csv", ROWS)
        .write("models/sources.yml", "sources: [{name: raw, tables: [{name: rows}]}]")
        .write("models/t.sql", "select * from {{ source('raw', 'rows') }}");
    configure(&sandbox, settings);
    sandbox
}

fn configure(sandbox: &Sandbox, settings: &str) {
    sandbox.write("snapshots.yml", format!("external: {{location: 'data/{{table}}.csv'}}\n{settings}"));
}

fn snapshot(sandbox: &Sandbox, key: &str, sql: &str) {
    let config = format!("unique_key=\"{key}\", strategy='check', check_cols='all'");
    sandbox.write("snapshots/s.sql", format!("{{% snapshot s %}}{{{{ config({config}) }}}}{sql}{{% endsnapshot %}}"));
}

fn query(sandbox: &Sandbox, sql: &str) -> Run {
    Run::of(sandbox.command("query --format csv").arg(sql))
}

#[track_caller]
fn rows(sandbox: &Sandbox, sql: &str) -> String {
    query(sandbox, sql).exits(0).stdout.lines().skip(1).collect::<Vec<_>>().join(" ")
}

/// Each line is an expression and, after `=>`, its value in the first row, or `!` and a part of its refusal.
#[track_caller]
fn check(dialect: &str, cases: &str) {
    let sandbox = project(&format!("dialect: {dialect}"));
    let mut wrong = Vec::new();
    for (sql, expected) in cases.lines().filter_map(|line| line.trim().split_once(" => ")) {
        let run = query(&sandbox, &format!("select 'is', {sql} as v from t where id = 1"));
        let found = run.stdout.lines().nth(1).and_then(|line| line.strip_prefix("is,"));
        let is_right = match expected.strip_prefix('!') {
            Some(refusal) => found.is_none() && run.stderr.contains(refusal),
            None => found == Some(expected.trim_start_matches("NULL")),
        };
        wrong.extend((!is_right).then(|| format!("{sql}: {found:?} {}", run.stderr)));
    }
    assert!(wrong.is_empty(), "{dialect}:\n{}", wrong.join("\n"));
}

#[test]
fn snowflake_goes_by_its_manual() {
    check(
        "snowflake",
        r"n / 2 => 3.500000
        10.25 / 12 => 0.85416667
        div0(n, 0) => 0.000000
        n / 0 => !division by zero
        1.50::varchar => 1.5
        cast(2.5 as int) => 3
        '2.5'::number => 3
        1234567.89::float => 1234567.89
        try_to_number('x') => NULL
        to_number('1.256', 10, 2) => 1.26
        at::varchar => 2026-01-04 08:30:15.000
        zoned::varchar => !cast it to `timestamp_ntz`
        zoned::timestamp_ntz::string => 2026-01-04 08:30:15.000
        concat('a', null) => NULL
        concat_ws('-', 'a', null) => NULL
        greatest(1, null) => NULL
        iff(n > 1, 'y', 'n') => y
        decode(n, 7, 'seven', 'other') => seven
        substr('abcdef', -2) => ef
        regexp_replace('a-b-c', '-', '') => abc
        regexp_substr('ab12', '\\d+') => 12
        regexp_like('abc', 'b') => false
        name ilike any ('x%', 'a%') => true
        dateadd(hour, 5, day)::varchar => 2026-01-04 05:00:00.000
        dateadd('mm', 1, day) => 2026-02-04
        datediff(year, '2025-12-31', at) => 1
        date_trunc(week, day) => 2025-12-29
        dayofweek(day) => 0
        to_char(at, 'YYYY-MM HH24') => 2026-01 08
        to_date('04/01/2026', 'DD/MM/YYYY') => 2026-01-04
        try_to_date('01/04/2026') => 2026-01-04
        try_to_date('4 Jan 26') => !a cast of `4 Jan 26` to date
        to_timestamp(1767515415)::varchar => 2026-01-04 08:30:15.000
        convert_timezone('Asia/Tokyo', zoned)::timestamp_ntz::varchar => 2026-01-04 17:30:15.000
        coalesce(nothing, 0) + 1 => 1
        payload:userId::string => u1
        payload:userid::string => NULL
        parse_json(payload):tags[0]::string => 1.5
        payload:userId = 'u1' => true
        split('a-b', '-')[0]::string => a
        hash(name) => !define it under `functions:`
        n::geography => !the type `geography`",
    );
    let sandbox = project("dialect: snowflake");
    assert_eq!(
        rows(&sandbox, "select last_value(id) over (order by id), array_size(array_agg(n) over ()) from t"),
        "2,1 2,1"
    );
    assert_eq!(rows(&sandbox, "select id + 1 as next, next * 2 from t where next = 2"), "2,4");
    assert_eq!(rows(&sandbox, "select id from t qualify row_number() over (order by n desc) = 1"), "2");
    assert_eq!(
        rows(&sandbox, "select listagg(id, '-') within group (order by id desc), avg(id) from t"),
        "2-1,1.500000"
    );
}

#[test]
fn bigquery_goes_by_its_manual() {
    check(
        "bigquery",
        r#"n / 2 => 3.5
        safe_divide(n, 0) => NULL
        cast(10.25 as numeric) / 12 => 0.854166667
        cast(cast(1.5 as numeric) as string) => 1.5
        cast(2.5 as int64) => 3
        safe_cast('2.5' as int64) => NULL
        cast(at as string) => 2026-01-04 08:30:15+00
        cast(datetime(at) as string) => 2026-01-04 08:30:15
        concat("a", null) => NULL
        if(`n` > 1, 'y', 'n') => y
        regexp_extract('ab12', r'[a-z](\d)') => 1
        regexp_replace('a-b-c', '-', '') => abc
        regexp_contains('a1', '\\d') => true
        split('a-b', '-')[offset(0)] => a
        split('a-b', '-')[safe_offset(2)] => NULL
        split('a-b', '-')[offset(2)] => !an index outside its list
        to_hex(md5('a')) => 0cc175b9c0f1b6a831c399e269772661
        date_trunc(day, week) => 2026-01-04
        date_trunc(day, week(monday)) => 2025-12-29
        extract(dayofweek from day) => 1
        date_add(day, interval n day) => 2026-01-11
        date_sub(day, interval 1 month) => 2025-12-04
        date_diff(day, date '2025-12-31', year) => 1
        timestamp_diff(at, timestamp '2026-01-03 09:00:00', day) => 0
        date(at, 'America/Anchorage') => 2026-01-03
        current_datetime('Asia/Tokyo') > datetime(at) => true
        format_date('%Y-%m', day) => 2026-01
        safe.parse_date('%Y%m%d', 'x') => NULL
        timestamp_seconds(0) => 1970-01-01T00:00:00Z
        json_value(payload, '$.userId') => u1
        farm_fingerprint(name) => !the function `farm_fingerprint`"#,
    );
    let sandbox = project("dialect: bigquery");
    assert_eq!(rows(&sandbox, "select id from t qualify row_number() over (order by n desc) = 1"), "1");
    assert_eq!(rows(&sandbox, "select id * 0 as id, count(*) from t group by id"), "0,2");
}

#[test]
fn redshift_and_databricks_go_by_their_manuals() {
    check(
        "redshift",
        r"n / 2 => 3
        1025 / 100.0 = 10.25 => true
        10.25 / 12 => !cast one side to `float`
        concat('a', null) => NULL
        regexp_replace('a-b-c', '-', '') => abc
        regexp_substr('ab', '\\d') = '' => true
        to_date('04/01/2026', 'DD/MM/YYYY') => 2026-01-04
        dateadd(day, 1, day)::varchar => 2026-01-05 00:00:00
        datediff(week, '2026-01-03', day) => 1
        name::varchar(2) => An",
    );
    check("databricks", "n / 2 => 3.5\ncast(2.7 as int) => 2\nconcat(\"a\", `name`) => aAnn\n'\\\\d' => \\d");
}

#[test]
fn datafusion_keeps_its_values_apart_from_its_faults() {
    check(
        "datafusion",
        "n / 2 => 3
        cast(at as text) => 2026-01-04T08:30:15Z
        coalesce(at, '1970-01-01') => 2026-01-04T08:30:15Z
        coalesce(day, '1970-01-01') => 2026-01-04
        cast(100000 as int) * cast(n * 100000 as int) => !overflow
        9223372036854775807 + n => !overflow
        day + interval '5 hours' => 2026-01-04T05:00:00
        day + interval '1 day' => 2026-01-05
        {{ dbt.dateadd('hour', 'n', 'day') }} => 2026-01-04T07:00:00Z
        {{ dbt.datediff('day', \"'2026-01-06'\", 'day') }} => 2
        n in (select id from t) => false
        (id = 1) is distinct from false and n = 0 => false",
    );
    let sandbox = project("dialect: datafusion");
    assert_eq!(rows(&sandbox, "select count(*) from (select distinct on (1) id, n from t)"), "2");
    query(&sandbox, "select sum(9223372036854775807) from t").exits(1).reports("a sum is too large");
    assert_eq!(rows(&sandbox, "select id, 7 / (id - 2), n from t where id = 1"), "1,-7,7");
    query(&sandbox, "select sum(id) from t").prints("sum(t.id)\n3");
    query(&sandbox, "select * from t tablesample (1 percent)").exits(2).reports("TABLESAMPLE");
}

#[test]
fn with_no_dialect_only_what_all_warehouses_agree_on_runs() {
    let sandbox = project("");
    assert_eq!(
        rows(&sandbox, "select upper(name) || cast(id as varchar), n + 1 from t where day > '2020-01-01'"),
        "ANN1,8"
    );
    for sql in
        ["n / 2", "concat(name, 'x')", "cast(at as text)", "row_number() over (order by n desc)", "cast(n as float)"]
    {
        query(&sandbox, &format!("select {sql} from t")).exits(2).reports("set `dialect:`");
    }
    sandbox.write(
        "profiles.yml",
        "shop: {target: dev, outputs: {dev: {type: duckdb, password: \"{{ env_var('UNSET') }}\"}}}",
    );
    assert_eq!(rows(&sandbox, "select 7 / 2, '{{ target.type }}'"), "3.5,duckdb");
}

#[test]
fn a_table_keeps_its_dialect_until_the_project_names_one() {
    let sandbox = project("dialect: datafusion");
    snapshot(&sandbox, "id", "select id, n / 2 as half, {{ dbt.hash('at') }} as hashed from {{ ref('t') }}");
    sandbox.ok("snapshot");
    let before = sandbox.table("s").lines("id,half,hashed");
    configure(&sandbox, "");
    for profile in ["", "shop: {outputs: {prod: {type: duckdb}}}"] {
        sandbox
            .write("profiles.yml", profile)
            .write("data/rows.csv", format!("{ROWS}\n{}", "\n".repeat(profile.len())));
        sandbox.ok("snapshot");
        assert_eq!(sandbox.table("s").lines("id,half,hashed"), before);
    }
    configure(&sandbox, "dialect: postgres");
    sandbox.ok("snapshot");
    // The hash is that of `2026-01-04 08:30:15`.
    assert!(sandbox.table("s").lines("hashed").iter().any(|hash| hash == "7dcef5a33bb9d38d492a84d54ea099f2"));
}

#[test]
fn the_config_is_in_the_dialect_too_and_may_call_the_projects_functions() {
    let functions = "functions:
      - {name: udf.seconds, arguments: [millis], expression: 'to_timestamp(floor(millis / 1000))'}
      - {name: label, arguments: [a, b], expression: \"a || '@' || udf.seconds(b)\"}
      - {name: forever, arguments: [], expression: forever()}";
    let sandbox = project(&format!("dialect: snowflake\n{functions}"));
    snapshot(
        &sandbox,
        "label(id, coalesce(n, 0) * 1000)",
        "select id, n, analytics.udf.seconds(n * 1000) as t from {{ ref('t') }}",
    );
    sandbox.ok("snapshot");
    assert_eq!(sandbox.table("s").lines("id,t"), ["1,1970-01-01 00:00:07", "2,"]);
    sandbox.ok("verify s");
    assert_eq!(rows(&sandbox, "select label('a', 1000 + 1000)"), "a@1970-01-01 00:00:02.000");
    query(&sandbox, "select label(1)").exits(2).reports("`label` is defined with 2 arguments, and called with 1");
    query(&sandbox, "select forever()").exits(2).reports("`forever` calls itself");
}

#[test]
fn a_model_with_an_external_location_is_read_and_not_computed() {
    let sandbox = project("dialect: snowflake");
    sandbox.write("models/deep.sql", "select hash(id) as id from {{ ref('t') }}").write("exports/deep.csv", "id\n99\n");
    snapshot(
        &sandbox,
        "id",
        "select d.id from {{ ref('deep') }} d join {{ ref('other', 'packaged') }} p on p.id = d.id",
    );
    sandbox.run("compile --select s").exits(2).reports("give it an `external` location");
    let export = "external: {location: exports/deep.csv}";
    configure(
        &sandbox,
        &format!("dialect: snowflake\nmodels: [{{name: deep, {export}}}, {{name: packaged, {export}}}]"),
    );
    sandbox.ok("build");
    assert_eq!(sandbox.table("s").lines("id"), ["99"]);
}

#[test]
fn compile_checks_syntax_functions_and_types_without_data() {
    for dialect in ["datafusion", "postgres"] {
        for (sql, fault) in [("(1", "does not parse"), ("uper('a')", "did you mean `upper`"), ("1::wibble", "wibble")] {
            let sandbox = project(&format!("dialect: {dialect}"));
            sandbox.write("models/t.sql", format!("select {sql} as id"));
            snapshot(&sandbox, "id", "select id from {{ ref('t') }}");
            sandbox.run("compile --select s").exits(2).reports("model `t`").reports(fault);
        }
    }
}

#[test]
fn a_model_is_planned_and_computed_once_however_often_it_is_read() {
    let sandbox = project("dialect: duckdb");
    sandbox.write("models/m0.sql", "select id, 1::bigint as ways from {{ ref('t') }}");
    for level in 1..=30 {
        let below = format!("select id, ways from {{{{ ref('m{}') }}}} where id > 0", level - 1);
        let both = format!("{{{{ ref('a{level}') }}}} a join {{{{ ref('b{level}') }}}} b using (id)");
        sandbox.write(&format!("models/a{level}.sql"), &below).write(&format!("models/b{level}.sql"), &below);
        sandbox.write(&format!("models/m{level}.sql"), format!("select id, a.ways + b.ways as ways from {both}"));
    }
    snapshot(&sandbox, "id", "select id, ways from {{ ref('m30') }}");
    sandbox.ok("snapshot");
    assert_eq!(sandbox.table("s").lines("id,ways"), ["1,1073741824", "2,1073741824"]);
}

#[test]
fn a_seed_has_the_types_that_dbt_gives_it() {
    let sandbox = project("dialect: duckdb");
    sandbox.write("seeds/codes.csv", "code,note,price,flag\n007,null,5.50,Y\n8,x,1,N\n");
    assert_eq!(rows(&sandbox, "select code, note is null, price::text, flag from codes"), "7,true,5.5,Y 8,false,1.0,N");
}

#[test]
fn a_template_asks_each_extract_for_its_own_columns_rows_and_time() {
    let sandbox = project("dialect: snowflake");
    sandbox
        .write("snapshots.yml", "dialect: snowflake\nexternal: {location: 'data/{as_of}.csv'}")
        .write("data/2026-01-01.csv", "id,n\n1,5\n2,6\n")
        .write("data/2026-01-02.csv", "id,n,more\n1,9,x\n2,6,y\n");
    snapshot(
        &sandbox,
        "id",
        "{% set found = run_query('select max(n) as most from ' ~ ref('t')) %}
         {% call statement('count', fetch_result=true) %}select count(*) from {{ ref('t') }}{% endcall %}
         select id, {{ found.columns[0].values()[0] + found.rows[0]['MOST'] if execute }} as twice,
           {{ load_result('count')['data'][0][0] if execute }} as total,
           '{{ adapter.get_columns_in_relation(ref('t')) | map(attribute='name') | join('+') }}' as names,
           '{{ (run_started_at - modules.datetime.timedelta(days=1)).strftime('%m/%d') }}' as before,
           {{ load_relation(this) is none }} as is_first
         from {{ ref('t') }} where id = 1",
    );
    sandbox.ok("snapshot --as-of 2026-01-01");
    sandbox.ok("snapshot");
    assert_eq!(
        sandbox.table("s").lines("twice,total,names,before,is_first"),
        ["12,2,ID+N,12/31,true", "18,2,ID+N+MORE,01/01,false"]
    );
    let commits = sandbox.commits("s");
    sandbox.ok("snapshot");
    assert_eq!(sandbox.commits("s"), commits);
    sandbox.ok("compile --select s").prints("'ID+N+MORE' as names");
    query(&sandbox, "{% do run_query('delete from t') %}select 1").exits(2).reports("must be one query");
}

#[test]
fn dispatch_follows_the_dialect_and_modules_work() {
    let sandbox = project("dialect: redshift");
    let macros = "{% macro f() %}{{ adapter.dispatch('f')() }}{% endmacro %}
        {% macro default__f() %}default{% endmacro %}{% macro postgres__f() %}postgres{% endmacro %}";
    sandbox.write("macros/f.sql", macros);
    let sql = r"select '{{ f() }}', '{{ modules.re.sub('(a)-', '\\1_', 'a-b') }}', '{{ modules.re.match('x(.)', 'xy').group(1) }}',
        '{{ modules.datetime.date(2026, 1, 31) + modules.datetime.timedelta(1) }}',
        '{{ adapter.get_relation(database=none, schema='raw', identifier='nope') is none }}'";
    assert_eq!(rows(&sandbox, sql).to_lowercase(), "postgres,a_b,y,2026-02-01,true");
}
