//! Input of an awkward shape is handled in little memory or refused at once, and never ends the process.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use serde_json::json;

use crate::support::Sandbox;

const CHECK: &str = "unique_key: id, strategy: check, check_cols: all";
const SMALL: &str = "snapshot --memory-limit 256MB";

fn parquet(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn numbers(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

#[test]
fn hidden_events_take_room_by_the_keys_and_not_by_the_runs() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "d/", "unique_key: id, strategy: check, check_cols: [v], extract: changes, updated_at: u");
    let events =
        |day: usize, value: &str| (0..1000).map(|id| format!("{id},2026-01-{day:02},{value}\n")).collect::<String>();
    for day in 1..=12 {
        sandbox.put(&format!("d/{day:02}.csv"), format!("id,u,v\n{}", events(day, "a"))).ok("snapshot");
    }
    sandbox.ok("vacuum --retain 0s");
    let journals = sandbox.list("warehouse").into_iter().filter(|name| name.ends_with(".journal"));
    let bytes: usize = journals.map(|name| sandbox.get(&name).len()).sum();
    assert!((32_000..56_000).contains(&bytes), "{bytes} bytes for 1000 notes of 32");
    // Each of these is older than the last event, which left no version.
    sandbox
        .put("d/late.csv", format!("id,u,v\n{}", events(11, "b")))
        .ok("snapshot")
        .prints("0 changed, 0 deleted, 1000 unchanged");
}

#[test]
fn objects_that_use_their_keys_as_data_stay_text_or_are_refused() {
    let sandbox = Sandbox::new();
    let nested = (0..1600)
        .map(|id| format!("{}\n", json!({"id": id, "m": {format!("u{}", id / 40): {format!("p{}", id % 40): 1}}})));
    sandbox.snapshot("t", "a.jsonl", CHECK).put("a.jsonl", nested.collect::<String>()).ok(SMALL);
    assert_eq!(sandbox.table("t").types[1], "string");

    let sandbox = Sandbox::new();
    let carts = |first: usize| {
        (0..600).map(move |id| format!("{}\n", json!({"id": id, "cart": {format!("sku{}", first + id): 1}})))
    };
    sandbox.snapshot("t", "a.jsonl", CHECK).put("a.jsonl", carts(0).collect::<String>()).ok(SMALL);
    sandbox.put("a.jsonl", carts(600).collect::<String>()).run(SMALL).exits(1).reports("more than 1000 distinct keys");
    let config =
        sandbox.read("snapshots.yml").replace("config:", "columns: [{name: cart, data_type: string}], config:");
    sandbox.write("snapshots.yml", config).ok(SMALL).prints("600 changed");
}

#[test]
fn a_record_past_the_limits_share_is_refused_until_the_limit_is_raised() {
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "a.csv", CHECK).put("a.csv", format!("id,v\n1,{}\n", "x".repeat(5 << 20)));
    sandbox.run(SMALL).exits(1).reports("longer than the limit of 4 MiB").reports("--memory-limit");
    sandbox.ok("snapshot --memory-limit 400MB");
}

/// Follows a hint to raise the memory limit.
fn raised(run: &crate::support::Run) -> String {
    let (_, rest) = run.stderr.split_once("`--memory-limit` to ").unwrap();
    format!("snapshot --memory-limit {}MB", rest.split("MB").next().unwrap())
}

#[test]
fn a_key_with_more_events_than_fit_is_refused_with_a_limit_that_holds_them() {
    let sandbox = Sandbox::new();
    let times = Arc::new(TimestampMicrosecondArray::from_iter_values(0..800_000).with_timezone("UTC")) as ArrayRef;
    let batch = RecordBatch::try_from_iter([("id", numbers(vec![1; 800_000])), ("u", times)]).unwrap();
    sandbox.snapshot(
        "t",
        "a.parquet",
        "unique_key: id, strategy: check, check_cols: [id], extract: changes, updated_at: u",
    );
    let run = sandbox.put("a.parquet", parquet(&batch)).run(SMALL).exits(1).reports("id=1 has 800000 rows");
    sandbox.ok(&raised(&run)).prints("1 new");
}

/// Work that grew with the square of their number would not end.
#[test]
fn a_key_may_have_very_many_events_without_a_believable_time() {
    const YEAR_2099: i64 = 4_070_908_800_000_000;
    let sandbox = Sandbox::new();
    let times = TimestampMicrosecondArray::from_iter_values(YEAR_2099..YEAR_2099 + 300_000).with_timezone("UTC");
    let columns = [("id", numbers(vec![1; 300_000])), ("u", Arc::new(times) as ArrayRef), ("v", numbers(0..300_000))];
    sandbox.snapshot("t", "a.parquet", &format!("{CHECK}, extract: changes, updated_at: u"));
    sandbox.put("a.parquet", parquet(&RecordBatch::try_from_iter(columns).unwrap())).ok("snapshot").prints("1 new");
    sandbox.ok("show t --format csv").prints(",299999");
}

#[test]
fn more_files_than_fit_are_refused() {
    let sandbox = Sandbox::new();
    let batch = RecordBatch::try_from_iter((0..500).map(|column| (format!("c{column}"), numbers([1])))).unwrap();
    let bytes = parquet(&batch);
    (0..400).for_each(|file| _ = sandbox.put(&format!("d/{file}.parquet"), &bytes));
    sandbox.snapshot("t", "d/", "unique_key: c0, strategy: check, check_cols: all");
    let run = sandbox.run(SMALL).exits(1).reports("has 400 files to read");
    sandbox.run(&raised(&run)).exits(1).reports("duplicate keys");
}

#[test]
fn a_false_length_is_damage() {
    let batch = RecordBatch::try_from_iter([("id", numbers(0..1234))]).unwrap();
    let mut stream = arrow::ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    stream.write(&batch).unwrap();
    let whole = stream.into_inner().unwrap();
    let sandbox = Sandbox::new();
    sandbox.snapshot("t", "a.arrows", CHECK);
    // The length of the message's body is a number of this size.
    let words = whole.array_windows::<8>().map(|word| u64::from_le_bytes(*word));
    let at = words.take(800).position(|word| (9_872..10_200).contains(&word)).unwrap();
    let mut bytes = whole.clone();
    bytes[at + 6] ^= 4;
    sandbox.put("a.arrows", bytes).run("snapshot").exits(1).reports("damaged or cut off");

    let whole = parquet(&batch);
    let footer_length = u32::from_le_bytes(whole[whole.len() - 8..][..4].try_into().unwrap()) as usize;
    let (pages, footer) = whole[..whole.len() - 8].split_at(whole.len() - 8 - footer_length);
    // In Thrift's encoding, 1234 becomes 2^62.
    let count = regex::bytes::Regex::new(r"(?-u)\xa4\x13").unwrap();
    let footer = count.replace_all(footer, &b"\x80\x80\x80\x80\x80\x80\x80\x80\x80\x01"[..]);
    sandbox
        .snapshot("t", "a.parquet", CHECK)
        .put("a.parquet", [pages, &footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat());
    sandbox.run("snapshot").exits(1).reports("a row group claims");
}

#[test]
fn jinja_and_yaml_cannot_grow_without_bound() {
    let sandbox = Sandbox::sample();
    let looped = |first: &str, next: &str| {
        format!(
            "{{% set n = namespace(s={first}) %}}{{% for a in range(99999) %}}{{% set n.s = {next} %}}{{% endfor %}}"
        )
    };
    let templates = [
        (looped("1", "n"), "hold itself"),
        (looped("[]", "[n.s]"), "nested more than"),
        (looped("'x'", "n.s ~ n.s"), "larger than the limit"),
        ("{% set n = [] %}{% do n.append([n]) %}".to_owned(), "hold itself"),
    ];
    for (template, cause) in templates {
        sandbox.run(&format!("query \"{template}select '{{{{ n }}}}'\"")).exits(2).reports(cause);
    }
    let levels = (1..6).map(|level| format!("x-{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(10)));
    sandbox.write("snapshots.yml", format!("x-0: &a0 [{}]\n{}", "a".repeat(100_000), levels.collect::<String>()));
    sandbox.run("compile").exits(2).reports("32 MB");
}
