//! Stores that answer as real ones sometimes do, played by a proxy before the S3 server.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use crate::support::{Run, S3, Sandbox, Storage, proxy};

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";

fn through(sandbox: &Sandbox, endpoint: &str, arguments: &str) -> Run {
    Run::of(sandbox.command(arguments).env("AWS_ENDPOINT_URL", endpoint))
}

fn error(status: u16, code: &str) -> Option<(u16, String)> {
    Some((status, format!("<Error><Code>{code}</Code></Error>")))
}

#[test]
fn a_409_is_tried_again_and_never_taken_for_success() {
    let sandbox = Sandbox::on(Storage::S3);
    sandbox.snapshot("t", "d/{as_of}.csv", &format!("{CHECK}, deletion_vectors: true"));
    sandbox.put("d/2026-01-01.csv", "id,v\n1,a\n2,a\n").put("d/2026-01-02.csv", "id,v\n1,b\n2,a\n");
    let refused = Arc::new(Mutex::new(HashSet::new()));
    let seen = refused.clone();
    let endpoint = proxy(move |head| {
        let line = head.lines().next()?.to_owned();
        let is_conditional = line.starts_with("PUT") && head.contains("if-none-match");
        error(409, "ConditionalRequestConflict").filter(|_| is_conditional && seen.lock().unwrap().insert(line))
    });
    through(&sandbox, &endpoint, "snapshot").exits(0);
    for ending in [".journal ", ".bin ", ".json "] {
        assert!(refused.lock().unwrap().iter().any(|line| line.contains(ending)), "no 409 for {ending}");
    }
    sandbox.ok("verify --deep");
    assert_eq!(sandbox.table("t").lines("id,v"), ["1,a", "1,b", "2,a"]);

    sandbox.put("d/2026-01-03.csv", "id,v\n1,c\n2,a\n");
    let is_journal = |head: &str| head.starts_with("PUT") && head.contains(".journal ");
    let endpoint = proxy(move |head| error(409, "ConditionalRequestConflict").filter(|_| is_journal(head)));
    through(&sandbox, &endpoint, "snapshot").exits(3);
    assert_eq!(sandbox.commits("t"), 2);
}

#[test]
fn files_are_deleted_where_the_batch_api_is_missing_or_busy() {
    let missing: fn(&str) -> _ = |_| error(400, "NotImplemented");
    let busy: fn(&str) -> _ = |request| {
        let key = request.split_once("<Key>")?.1.split_once("</Key>")?.0;
        let error = format!("<Error><Key>{key}</Key><Code>SlowDown</Code><Message>-</Message></Error>");
        Some((200, format!("<DeleteResult>{error}</DeleteResult>")))
    };
    for reply in [missing, busy] {
        let sandbox = Sandbox::on(Storage::S3);
        sandbox.snapshot("t", "a.csv", CHECK).put("a.csv", "id\n1\n2\n").ok("snapshot");
        let data_files = || sandbox.list("warehouse").into_iter().filter(|name| name.ends_with(".parquet"));
        let before: HashSet<_> = data_files().collect();
        let endpoint = proxy(move |head| reply(head).filter(|_| head.starts_with("POST") && head.contains("?delete")));
        through(&sandbox, &endpoint, "erase t 1").exits(0);
        assert_eq!(data_files().map(|name| before.contains(&name)).collect::<Vec<_>>(), [false]);
    }
}

#[test]
fn an_upload_that_times_out_is_aborted_and_names_the_option() {
    let sandbox = Sandbox::on(Storage::S3);
    let rng = &mut fastrand::Rng::with_seed(1);
    let rows = (0..100).map(|id| format!("{id},{}\n", (0..100_000).map(|_| rng.alphanumeric()).collect::<String>()));
    sandbox.write("a.csv", format!("id,v\n{}", rows.collect::<String>()));
    let snapshots = format!("snapshots: [{{name: t, relation: a.csv, config: {{{CHECK}}}}}]");
    sandbox.write(
        "snapshots.yml",
        format!("warehouse: $LAKE/w\nstorage_options: {{timeout: 3s, max_retries: 0}}\n{snapshots}"),
    );
    let aborts = Arc::new(Mutex::new(0));
    let counter = aborts.clone();
    let endpoint = proxy(move |head| {
        *counter.lock().unwrap() += usize::from(head.starts_with("DELETE") && head.contains("uploadId"));
        if head.contains("partNumber") {
            std::thread::sleep(std::time::Duration::from_secs(30));
        }
        None
    });
    through(&sandbox, &endpoint, "snapshot").exits(3).reports("`timeout: 5m`");
    assert_eq!(*aborts.lock().unwrap(), 1);
}

#[test]
fn a_profile_may_assume_a_role() {
    let sandbox = Sandbox::on(Storage::S3);
    let credentials = format!(
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{}</AccessKeyId><SecretAccessKey>{}</SecretAccessKey>\
         <SessionToken></SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
        S3.access_key, S3.secret_key
    );
    let endpoint = proxy(move |head| head.contains("/sts/aws4_request").then(|| (200, credentials.clone())));
    let profiles = "[profile base]\naws_access_key_id = other\naws_secret_access_key = other\n\
                    [profile lake]\nrole_arn = arn:aws:iam::123456789012:role/lake\nsource_profile = base\n";
    let snapshots = format!("snapshots: [{{name: t, relation: a.csv, config: {{{CHECK}}}}}]");
    sandbox.write(".aws/config", profiles).write("a.csv", "id\n1\n");
    sandbox
        .write("snapshots.yml", format!("warehouse: $LAKE/warehouse\nstorage_options: {{profile: lake}}\n{snapshots}"));
    through(&sandbox, &endpoint, "snapshot").exits(0);
    assert_eq!(sandbox.table("t").lines("id"), ["1"]);
}
