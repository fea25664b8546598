//! Stores as users meet them: mixed, in other accounts, unreachable, and with secrets to keep.

use crate::support::{Run, S3, Sandbox, Storage};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";

fn project(warehouse: &str, relation: &str, more: &str) -> String {
    format!("warehouse: {warehouse}\n{more}\nsnapshots: [{{name: t, relation: '{relation}', config: {{{CHECK}}}}}]\n")
}

#[test]
fn extracts_and_tables_may_be_in_different_stores() {
    let sandbox = Sandbox::on(Storage::S3);
    sandbox.write("local.csv", "id\n1\n").put("remote.csv", "id\n2\n");
    sandbox.write("snapshots.yml", project("$LAKE/warehouse", "local.csv", "")).ok("snapshot");
    assert_eq!(sandbox.table("t").lines("id"), ["1"]);
    sandbox.write("snapshots.yml", project("warehouse", "$LAKE/remote.csv", "")).ok("snapshot");
    assert_eq!(sandbox.ok("show ./warehouse/t --format csv").stdout, "id\n2\n");
}

#[test]
fn names_with_spaces_and_percent_signs_are_taken_literally() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = Sandbox::on(storage);
        sandbox.write("snapshots.yml", project("$LAKE/my 100%25 é", "$LAKE/a b%20c/{as_of}.csv", ""));
        sandbox.put("a b%20c/2026-01-01.csv", "id\n1\n").ok("snapshot");
        sandbox.put("a b%20c/2026-01-02.csv", "id\n2\n").ok("snapshot");
        assert_eq!(sandbox.ok("show t --as-of 2026-01-01 --format csv").stdout, "id\n1\n");
        assert!(sandbox.list("my 100%25 é/t/_delta_log").len() >= 2);
    }
}

#[test]
fn storage_options_win_over_the_environment_and_are_never_stored() {
    let sandbox = Sandbox::on(Storage::S3);
    let options = format!(
        "storage_options: {{aws_access_key_id: '{}', aws_secret_access_key: \"{{{{ env_var('SECRET') }}}}\"}}",
        S3.access_key
    );
    sandbox.put("a.csv", "id\n1\n").write("snapshots.yml", project("$LAKE/warehouse", "$LAKE/a.csv", &options));
    let mut written = Vec::new();
    for arguments in ["snapshot --verbose --json", "log t", "list --json", "report"] {
        let mut command = sandbox.command(arguments);
        let run = Run::of(command.env("SECRET", &S3.secret_key).env("AWS_SECRET_ACCESS_KEY", "another")).exits(0);
        written.extend([run.stdout, run.stderr]);
    }
    written.extend(["target/run_results.json", "report.html"].map(|file| sandbox.read(file)));
    written
        .extend(sandbox.list("warehouse").iter().map(|file| String::from_utf8_lossy(&sandbox.get(file)).into_owned()));
    assert!(written.iter().all(|text| !text.contains(&S3.secret_key)));
}

#[test]
fn a_store_that_refuses_or_is_down_creates_no_table() {
    let sandbox = Sandbox::on(Storage::S3);
    let retries = "storage_options: {max_retries: 0}";
    sandbox.write("a.csv", "id\n1\n").write("snapshots.yml", project("$LAKE/warehouse", "a.csv", retries));
    let refused = Run::of(sandbox.command("snapshot").env("AWS_SECRET_ACCESS_KEY", "wrong-secret")).exits(3);
    assert!(!refused.reports("s3://").stderr.contains("wrong-secret"));

    // This server hangs up on everyone.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    for arguments in ["snapshot", "show t"] {
        Run::of(sandbox.command(arguments).env("AWS_ENDPOINT_URL", &endpoint)).exits(3).reports("cannot list s3://");
    }
    assert_eq!(sandbox.list("warehouse"), [""; 0]);
}

#[test]
fn urls_that_cannot_be_used_are_refused_without_their_secrets() {
    let sandbox = Sandbox::on(Storage::S3);
    for url in ["s3://user:hunter2@lake/t", "s3://lake/t?X-Amz-Signature=hunter2"] {
        for command in ["show", "report", "init"] {
            let run = sandbox.run(&format!("{command} '{url}' --json")).exits(2).reports("holds credentials");
            assert!(!run.to_string().split_once("--- stdout").unwrap().1.contains("hunter2"), "{run}");
        }
    }
    sandbox.run("show ftp://lake/t").exits(2).reports("`ftp://` is not a kind of storage");
}
