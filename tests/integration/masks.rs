//! `mask: drop` and `mask: hmac`, and secrets in the environment.

use crate::support::{Run, Sandbox};

const KEY: &str = "a long mask key";
/// As Python's `hmac` gives it for `ann@secret.org`.
const ANN: &str = "c5ffab785983e17e799d4241b9eb83a714c85fd31c5da51fbbe6ed3544420782";
const DAYS: [&str; 3] = [
    "email,pay,born,ssn,plan\nann@secret.org,9911.50,31/01/1990,secret-1,a\nbob@secret.org,9922,01/02/1990,secret-2,a\n",
    "email,pay,born,ssn,plan\nann@secret.org,9933.5,31/01/1990,secret-1,a\n",
    "email,pay,born,ssn,plan\nann@secret.org,9933.50,31/01/1990,secret-1,a\nbob@secret.org,9922,01/02/1990,secret-2,a\n",
];
const CHECK: &str = "unique_key: email, strategy: check, check_cols: all, hard_deletes: new_record, max_deletes: 100%";
const MASKS: &str = "{name: email, mask: hmac}, {name: ssn, mask: drop}";

fn configure<'a>(sandbox: &'a Sandbox, columns: &str) -> &'a Sandbox {
    let snapshot = format!("{{name: t, relation: 'd/{{as_of}}.csv', columns: [{columns}], config: {{{CHECK}}}}}");
    sandbox.write("snapshots.yml", format!("snapshots: [{snapshot}]"))
}

fn with_days(days: &[&str], columns: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    days.iter().zip(1..).for_each(|(rows, day)| _ = sandbox.put(&format!("d/2026-01-0{day}.csv"), rows));
    configure(&sandbox, columns);
    sandbox
}

/// No output may hold a masked value or the key.
fn run(sandbox: &Sandbox, arguments: &str) -> Run {
    let run = Run::of(sandbox.command(arguments).env("LAKESNAP_MASK_KEY", KEY));
    assert!(["secret", KEY].iter().all(|text| !run.stdout.contains(text) && !run.stderr.contains(text)), "{run}");
    run
}

#[test]
fn a_hashed_column_is_a_key_that_can_be_looked_up_and_erased() {
    let sandbox = with_days(&DAYS, MASKS);
    sandbox.run("snapshot").exits(1).reports("`LAKESNAP_MASK_KEY` is not set");
    run(&sandbox, "snapshot --verbose").exits(0);
    assert!(!sandbox.table("t").columns.contains(&"ssn".to_owned()));
    assert_eq!(sandbox.files_holding("secret"), [""; 0]);
    run(&sandbox, "history t ann@secret.org --format csv").prints(&format!("{ANN},9933.50"));
    sandbox.ok(&format!("history t {ANN}")).prints("9933.50");

    Run::of(sandbox.command("snapshot").env("LAKESNAP_MASK_KEY", "other")).exits(1).reports("is not the key");
    Run::of(sandbox.command("erase t bob@secret.org").env("LAKESNAP_MASK_KEY", "other"))
        .exits(1)
        .reports("is not the key");
    run(&sandbox, "erase t --where \"email = 'bob@secret.org'\"").exits(1).reports("--keys-from");
    run(&sandbox, "erase t bob@secret.org").exits(0).prints("erased 3 versions");
    run(configure(&sandbox, ""), "backfill --rebuild").exits(1).reports("put the mask back");
}

#[test]
fn a_later_mask_gives_the_table_that_it_would_have_from_the_start() {
    let clean = with_days(&DAYS, MASKS);
    run(&clean, "snapshot").exits(0);
    let sandbox = with_days(&DAYS, "");
    sandbox.ok("snapshot");
    run(configure(&sandbox, MASKS), "snapshot --dry-run").exits(0).prints("would mask email, ssn in 5 stored versions");
    assert_eq!(sandbox.commits("t"), 3);

    run(&sandbox, "snapshot").exits(0).prints("each with a new id");
    assert_eq!(sandbox.table("t").rows, clean.table("t").rows);
    assert_eq!(sandbox.files_holding("secret"), [""; 0]);
    assert_eq!(run(&sandbox, "snapshot").stdout, "t  up to date\n");
    for command in ["rollback t --to 2026-01-01", "snapshot", "backfill --rebuild", "verify --deep"] {
        run(&sandbox, command).exits(0);
    }
    assert_eq!(sandbox.table("t").rows, clean.table("t").rows);
}

#[test]
fn a_later_mask_on_a_typed_column_opens_no_version() {
    let sandbox = with_days(&DAYS[..2], "");
    sandbox.ok("snapshot");
    configure(&sandbox, "{name: pay, mask: hmac}, {name: born, mask: hmac}").put("d/2026-01-03.csv", DAYS[2]);
    run(&sandbox, "snapshot").exits(0).prints("1 new, 0 changed");
    assert_eq!([sandbox.files_holding("9933."), sandbox.files_holding("1990-0")], [[""; 0]; 2]);
    sandbox.put("d/2026-01-04.csv", DAYS[2].replace("9922", "secret"));
    run(&sandbox, "snapshot").exits(1).reports("line 3");
}

#[test]
fn no_refusal_quotes_a_masked_value() {
    let bad: [&[u8]; 4] = [
        b"email,ssn\nann@secret.org,secret-1,x\nbob@secret.org,secret-2\n",
        b"email,ssn\nann@secret.org,secret-1\nann@secret.org,secret-2\n",
        b"email,ssn\nann@secret.org,secret-\xff\n",
        b"{\"email\": \"a\", \"ssn\": \"b\"}\n{\"email\": secret, \"ssn\": \"secret\"}\n",
    ];
    for rows in bad {
        let sandbox = with_days(&[], MASKS);
        run(sandbox.put("d/2026-01-01.csv", rows), "snapshot --json").exits(1);
        assert_eq!(sandbox.files_holding("secret"), [""; 0]);
    }
}

#[test]
fn a_masked_column_does_not_get_in_under_another_name() {
    run(&with_days(&DAYS, "{name: emial, mask: hmac}"), "snapshot").exits(1).reports("`email` has none");
    run(&with_days(&DAYS, "{name: xyz, mask: drop}"), "snapshot").exits(2).reports("no such column");
    let renamed = DAYS[1].replace("ssn", "tax_id");
    let sandbox = with_days(&[DAYS[0], &renamed], MASKS);
    run(&sandbox, "snapshot").exits(1).reports("add `tax_id` to the `aliases` of `ssn`");
    run(configure(&sandbox, &MASKS.replace("drop", "drop, aliases: [tax_id]")), "snapshot").exits(0);
    assert_eq!(sandbox.files_holding("secret"), [""; 0]);

    let before_it = with_days(&["email\nann@secret.org\n", "email,ssn\nann@secret.org,secret-1\n"], MASKS);
    run(&before_it, "backfill").exits(0);
    assert_eq!(before_it.files_holding("secret"), [""; 0]);
}

#[test]
fn masks_apply_before_and_after_sql() {
    let project = |sandbox: &Sandbox, of_source: &str, of_snapshot: &str| {
        let table = format!("{{name: p, external: {{location: 'd/{{as_of}}.csv'}}, columns: [{of_source}]}}");
        let snapshot = format!("{{name: t, relation: \"ref('m')\", columns: [{of_snapshot}], config: {{{CHECK}}}}}");
        sandbox.write("snapshots.yml", format!("sources: [{{name: s, tables: [{table}]}}]\nsnapshots: [{snapshot}]"));
    };
    let sandbox = with_days(&DAYS[..2], "");
    sandbox.write("models/m.sql", "select email, upper(ssn) as code, pay from {{ source('s', 'p') }}");
    project(&sandbox, "", "");
    sandbox.ok("snapshot");
    project(&sandbox, "{name: ssn, mask: hmac}", "");
    run(&sandbox, "snapshot").exits(1).reports("move the mask to the snapshot's `columns`");
    project(&sandbox, "{name: email, mask: hmac}", "{name: code, mask: hmac}");
    run(sandbox.put("d/2026-01-03.csv", DAYS[2]), "snapshot").exits(0).prints("1 new, 0 changed");
    assert_eq!([sandbox.files_holding("secret"), sandbox.files_holding("SECRET")], [[""; 0]; 2]);
    assert!(sandbox.table("t").lines("email").contains(&ANN.to_owned()));
}

#[test]
fn a_debezium_placeholder_keeps_the_stored_hash() {
    let sandbox = Sandbox::new();
    let config = "unique_key: id, strategy: timestamp, updated_at: u, extract: changes";
    sandbox.write(
        "snapshots.yml",
        format!("snapshots: [{{name: t, relation: d/, columns: [{{name: v, mask: hmac}}], config: {{{config}}}}}]"),
    );
    run(sandbox.put("d/1.csv", "id,u,v\n1,2026-01-01,ann@secret.org\n"), "snapshot").exits(0);
    run(sandbox.put("d/2.csv", "id,u,v\n1,2026-01-02,__debezium_unavailable_value\n"), "snapshot").exits(0);
    assert_eq!(sandbox.table("t").lines("v"), [ANN, ANN]);
}

#[test]
fn a_secret_works_in_sql_and_is_scrubbed_from_all_output() {
    let sandbox = with_days(&["id\n1\n"], "");
    let table = "{name: p, external: {location: 'd/{as_of}.csv'}}";
    let project = |key: &str| {
        let config = format!("{{unique_key: \"{key}\", strategy: check, check_cols: all}}");
        let snapshot = format!("{{name: t, relation: \"ref('m')\", config: {config}}}");
        sandbox.write("snapshots.yml", format!("sources: [{{name: s, tables: [{table}]}}]\nsnapshots: [{snapshot}]"))
    };
    let run = |arguments: &str| {
        let run = Run::of(
            sandbox.command(arguments).env("DBT_ENV_SECRET_SALT", "pep\"per").env("DBT_ENV_SECRET_USER", "dbt"),
        );
        assert!(!format!("{run}").contains("pep"), "{run}");
        assert_eq!(sandbox.files_holding("pep"), [""; 0]);
        run
    };
    let sql = "select id, length('{{ env_var('DBT_ENV_SECRET_SALT') }}') as n from {{ source('s', 'p') }}";
    project("id").write("models/m.sql", sql);
    run("compile").exits(0).prints("length('*****')");
    run("snapshot --json").exits(0);
    assert_eq!(sandbox.table("t").lines("n"), ["7"]);
    sandbox
        .write("models/m.sql", sql.replace("length(", "cast(").replace("') as n", "' as int) as n"))
        .put("d/2026-01-02.csv", "id\n1\n");
    run("snapshot --log-format json").reports("*****");
    project("id || '{{ env_var('DBT_ENV_SECRET_SALT') }}'");
    run("snapshot").exits(2).reports("a setting that the table stores");
}
