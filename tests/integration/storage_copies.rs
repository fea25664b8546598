//! Splices in an object store: what the store copies, and what happens where it will not or cannot be believed.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use object_store::multipart::MultipartStore;

use crate::support::{RUNTIME, Run, S3, Sandbox, Storage, proxy};

const CONFIG: &str = "unique_key: id, strategy: check, check_cols: [v], hard_deletes: ignore";
/// A hundred rows make a file that is too large for one part.
const NOTE_BYTES: usize = 110_000;

type Reply = Option<(u16, String)>;

fn large_rows(ids: std::ops::Range<usize>) -> String {
    let rng = &mut fastrand::Rng::with_seed(ids.start as u64);
    ids.map(|id| format!("{id},a,{}\n", (0..NOTE_BYTES).map(|_| rng.alphanumeric()).collect::<String>())).collect()
}

/// A table of one large file, and a small extract that changes one of its rows.
fn before_a_splice() -> Sandbox {
    let sandbox = Sandbox::on(Storage::S3);
    sandbox.snapshot("t", "d/{as_of}.csv", CONFIG);
    sandbox.put("d/2026-01-01.csv", format!("id,v,note\n{}", large_rows(0..100))).ok("snapshot");
    sandbox.put("d/2026-01-02.csv", "id,v,note\n7,b,short\n");
    sandbox
}

/// Runs `snapshot` through a proxy, and gives the head of each request too.
fn snapshot_through(sandbox: &Sandbox, answer: impl Fn(&str) -> Reply + Send + Sync + 'static) -> (Run, Vec<String>) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let log = requests.clone();
    let endpoint = proxy(move |request| {
        let head = request.split("\r\n\r\n").next()?;
        log.lock().unwrap().push(head.to_owned());
        answer(head)
    });
    let run = Run::of(sandbox.command("snapshot").env("AWS_ENDPOINT_URL", endpoint));
    (run, requests.lock().unwrap().clone())
}

fn is_copy(head: &str) -> bool {
    head.contains("x-amz-copy-source:")
}

fn uploaded_bytes(requests: &[String]) -> usize {
    let lengths =
        requests.iter().flat_map(|head| head.lines()).filter_map(|line| line.strip_prefix("content-length: "));
    lengths.map(|length| length.parse::<usize>().unwrap()).sum()
}

#[track_caller]
fn assert_spliced(sandbox: &Sandbox) {
    sandbox.ok("verify --deep");
    let table = sandbox.table("t");
    let mut expected: Vec<_> = large_rows(0..100).lines().chain(["7,b,short"]).map(str::to_owned).collect();
    expected.sort();
    assert!(table.lines("id,v,note") == expected);
    let closed = table.lines("id,v,dbt_valid_to").into_iter().filter(|line| line.contains("2026-01-02"));
    assert_eq!(closed.map(|line| line[..3].to_owned()).collect::<Vec<_>>(), ["7,a"]);
}

#[test]
fn the_store_copies_the_body_of_the_version_that_was_read() {
    let sandbox = before_a_splice();
    let (run, requests) = snapshot_through(&sandbox, |_| None);
    run.exits(0);
    assert_spliced(&sandbox);
    let copies: Vec<_> = requests.iter().filter(|head| is_copy(head)).collect();
    assert!(!copies.is_empty() && copies.iter().all(|head| head.contains("x-amz-copy-source-if-match: \"")));
    assert!(uploaded_bytes(&requests) < NOTE_BYTES);
}

#[test]
fn a_part_that_the_store_does_not_copy_is_uploaded() {
    let replies = [
        (501, "<Error><Code>NotImplemented</Code></Error>"),
        (503, "<Error><Code>SlowDown</Code></Error>"),
        (200, "<Error><Code>InternalError</Code></Error>"),
        (200, ""),
    ];
    for (status, body) in replies {
        let sandbox = before_a_splice();
        let (run, requests) = snapshot_through(&sandbox, move |head| is_copy(head).then(|| (status, body.into())));
        run.exits(0);
        assert_spliced(&sandbox);
        assert!(requests.iter().any(|head| is_copy(head)) && uploaded_bytes(&requests) > 100 * NOTE_BYTES);
    }
}

#[test]
fn a_wrong_copy_is_not_committed_and_the_hint_works() {
    let sandbox = before_a_splice();
    let files = sandbox.list("warehouse");
    let copy_something_else = |head: &str| {
        let target =
            url::Url::parse(&format!("http://store{}", head.split(' ').nth(1)?)).ok().filter(|_| is_copy(head))?;
        let value = |name: &str| Some(target.query_pairs().find(|(key, _)| key == name)?.1.into_owned());
        let path = target.path().splitn(3, '/').nth(2)?.into();
        let index = value("partNumber")?.parse::<usize>().ok()? - 1;
        let part = RUNTIME.block_on(S3.client().put_part(&path, &value("uploadId")?, index, vec![0; 6 << 20].into()));
        Some((200, format!("<CopyPartResult><ETag>{}</ETag></CopyPartResult>", part.ok()?.content_id)))
    };
    snapshot_through(&sandbox, copy_something_else).0.exits(3).reports("`ranged_copy: false`");
    assert_eq!(sandbox.list("warehouse"), files);

    sandbox
        .write("snapshots.yml", format!("storage_options: {{ranged_copy: false}}\n{}", sandbox.read("snapshots.yml")));
    snapshot_through(&sandbox, copy_something_else).0.exits(0);
    assert_spliced(&sandbox);
}

#[test]
fn an_upload_counts_if_only_the_reply_to_its_completion_is_lost() {
    let sandbox = before_a_splice();
    let is_completion = |request: &str| request.starts_with("POST") && request.contains("?uploadId=");
    let (run, requests) = snapshot_through(&sandbox, move |request| {
        let (head, body) = request.split_once("\r\n\r\n").filter(|_| is_completion(request))?;
        let mut server = TcpStream::connect(S3.endpoint.trim_start_matches("http://")).unwrap();
        write!(server, "{head}\r\nconnection: close\r\n\r\n{body}").unwrap();
        server.read_to_end(&mut Vec::new()).unwrap();
        Some((404, "<Error><Code>NoSuchUpload</Code></Error>".to_owned()))
    });
    run.exits(0);
    assert!(requests.iter().any(|request| is_completion(request)));
    assert_spliced(&sandbox);
}

#[test]
fn a_splice_whose_tail_is_refused_is_aborted() {
    let sandbox = before_a_splice();
    let files = sandbox.list("warehouse");
    let is_tail = |head: &str| head.contains("partNumber=") && !is_copy(head);
    let denied = move |head: &str| is_tail(head).then(|| (403, "<Error><Code>AccessDenied</Code></Error>".into()));
    let (run, requests) = snapshot_through(&sandbox, denied);
    run.exits(3).reports("AccessDenied");
    assert_eq!(requests.iter().filter(|head| head.starts_with("DELETE") && head.contains("uploadId=")).count(), 1);
    assert_eq!(sandbox.list("warehouse"), files);
}

#[test]
fn a_small_file_and_large_ones_are_joined_in_one_splice() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = Sandbox::on(storage);
        sandbox.snapshot("t", "d/{as_of}.csv", CONFIG);
        let extracts = [large_rows(0..30), large_rows(30..130), large_rows(130..230), "1,b,\n31,b,\n131,b,\n".into()];
        for (day, rows) in extracts.iter().enumerate() {
            sandbox.put(&format!("d/2026-01-0{}.csv", day + 1), format!("id,v,note\n{rows}"));
        }
        Run::of(sandbox.command("snapshot").env("LAKESNAP_TUNING", r#"{"least_file_rows": 400}"#)).exits(0);
        sandbox.ok("vacuum t --retain 0s");
        sandbox.ok("verify --deep");
        assert_eq!(sandbox.list("warehouse").iter().filter(|name| name.ends_with(".parquet")).count(), 2);
        let stored = sandbox.table("t").lines("id,v,note");
        assert_eq!(stored.len(), 233);
        assert!(extracts[..3].iter().flat_map(|rows| rows.lines()).all(|row| stored.iter().any(|line| line == row)));
    }
}
