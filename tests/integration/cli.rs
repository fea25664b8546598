//! What all commands share: help, global flags, streams and exit codes.

use std::io::Read;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{Run, Sandbox};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate";

#[test]
fn completions_name_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        Sandbox::new().ok(&format!("completions {shell}")).prints("memory-limit");
    }
}

#[test]
fn a_memory_limit_must_be_workable() {
    let sandbox = Sandbox::new();
    sandbox.run("completions bash --memory-limit 64MB").exits(2).reports("at least `256MB`");
    sandbox.run("completions bash --memory-limit lots").exits(2).reports("such as `512MB`");
}

#[test]
fn snapshot_prints_a_line_for_each_extract_and_then_has_nothing_to_do() {
    let sandbox = Sandbox::sample();
    let run = sandbox.ok("snapshot --select customers_snapshot");
    assert_eq!((run.stdout.lines().count(), run.stderr.as_str()), (4, ""), "{run}");
    run.prints("customers_snapshot  2026-01-03 00:00:00  0 new, 1 changed, 1 deleted, 3 unchanged  commit 2");
    assert_eq!((sandbox.commits("customers_snapshot"), sandbox.commits("orders_snapshot")), (4, 0));

    sandbox.ok("snapshot --select customers_snapshot").prints("up to date");
    sandbox.run("snapshot --select customers_snapshot --require-new").exits(1).reports("--require-new");
    assert_eq!(sandbox.commits("customers_snapshot"), 4);
}

#[test]
fn a_dry_run_counts_and_writes_no_table() {
    let sandbox = Sandbox::sample();
    sandbox.ok("snapshot --dry-run").prints("0 new, 1 changed, 1 deleted, 3 unchanged  dry run");
    assert!(!sandbox.path("warehouse").exists());
}

#[test]
fn a_refusal_stops_only_its_own_snapshot_and_json_says_so() {
    let sandbox = Sandbox::sample();
    sandbox.write("data/customers/2026-01-02.csv", "id,name,city,plan\n1,a,b,c\n1,a,b,c\n");
    let run = sandbox.run("snapshot --json").exits(1).reports("error: snapshot `customers_snapshot`").reports("hint: ");
    let results = &run.json()["results"];
    let summary = |result: &Value| json!([result["status"], result["extracts"].as_array().unwrap().len()]);
    assert_eq!([summary(&results[0]), summary(&results[1])], [json!(["error", 1]), json!(["success", 4])]);
    assert_eq!(results[0]["error"]["kind"], "refused");
    assert_eq!(results[1]["extracts"][1]["as_of"], "2026-01-02T00:00:00Z");
    assert_eq!(results[1]["extracts"][1]["changed"], 2);
}

#[test]
fn bad_usage_and_bad_config_exit_2() {
    let sandbox = Sandbox::new();
    sandbox.run("").exits(2).reports("Usage:");
    sandbox.run("snapshot --as-of yesterday").exits(2).reports("`2026-01-31`");
    let run = sandbox.run("snapshot --json").exits(2).reports("`lakesnap init LOCATION`");
    assert_eq!(run.json()["error"]["kind"], "config");
}

#[test]
fn quiet_prints_only_errors_and_verbose_prints_steps() {
    let run = Sandbox::sample().ok("snapshot --quiet");
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("", ""));
    Sandbox::new().run("snapshot --quiet").exits(2).reports("error: ");
    Sandbox::sample().ok("snapshot --verbose").reports("info: ");
}

#[test]
fn json_logs_are_one_record_a_line() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "a.csv", CHECK).put("a.csv", "id\n1\n1\n");
    let run = sandbox.run("snapshot --verbose --log-format json").exits(1);
    let records: Vec<Value> = run.stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let error = records.iter().find(|record| record["level"] == "error").unwrap();
    assert!(error["time"].is_string() && error["hint"].is_string() && error["details"][0].is_string(), "{error}");
}

#[test]
fn colour_is_only_for_those_who_want_it() {
    let sandbox = Sandbox::new();
    let is_coloured = |variables: &[(&str, &str)]| {
        Run::of(sandbox.command("snapshot").envs(variables.iter().copied())).stderr.contains('\x1b')
    };
    assert!(!is_coloured(&[("TERM", "xterm")]));
    assert!(is_coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!is_coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[test]
fn data_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "a.csv", CHECK).put("a.csv", "id,n\x1b[2J\n\x1b]0;x\x07,1\n\x1b]0;x\x07,2\n");
    let refusal = sandbox.run("snapshot").exits(1).reports(r"\u001b]0;x\u0007");
    sandbox.put("a.csv", "id,n\x1b[2J\n\x1b]0;x\x07,1\n").ok("snapshot");
    let table = sandbox.ok("show t").prints(r"n\u001b[2J");
    assert!(!refusal.stderr.contains('\x1b') && !table.stdout.contains('\x1b'));
    sandbox.ok("show t --format csv").prints("\x1b]0;x\x07,1");
}

#[test]
fn a_closed_pipe_is_no_error_and_stops_no_job() {
    let sandbox = Sandbox::sample();
    let endless = "query 'select * from generate_series(1, 1000000000000)' --format";
    for arguments in ["table", "csv", "json", "parquet"].map(|format| format!("{endless} {format}")) {
        let mut child = sandbox.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(0), &b""[..]), "{arguments}");
    }
    let (_, closed) = std::io::pipe().unwrap();
    Run::of(sandbox.command("snapshot").stdout(closed)).exits(0);
    assert_eq!(sandbox.commits("orders_snapshot"), 4);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_under_stdout_is_an_error() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    Run::of(Sandbox::sample().command("query 'select 1'").stdout(full)).exits(3).reports("cannot write to stdout");
}
