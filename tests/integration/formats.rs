//! Made-up extracts in the layout of each common writer, with the table that each must give.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::data_type::{Int64Type, Int96, Int96Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use crate::support::{Sandbox, Storage};

pub const CHECK: &str = "unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate";

/// A project whose snapshot `t` reads `location`. The rest are the insides of YAML flow collections.
pub fn configure(sandbox: &Sandbox, location: &str, external: &str, columns: &str, config: &str) {
    let table = format!("{{name: t, external: {{location: '$LAKE/{location}', {external}}}, columns: [{columns}]}}");
    let snapshot = format!("{{name: t, relation: \"source('s', 't')\", config: {{{config}}}}}");
    let yaml =
        format!("warehouse: $LAKE/warehouse\nsources: [{{name: s, tables: [{table}]}}]\nsnapshots: [{snapshot}]\n");
    sandbox.write("snapshots.yml", yaml);
}

/// A project over the series `raw/{as_of}/`.
pub fn series(external: &str, columns: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    configure(&sandbox, "raw/{as_of}/", external, columns, CHECK);
    sandbox
}

/// Applies what is pending, and returns the types of these columns and then every version of them.
#[track_caller]
pub fn applied(sandbox: &Sandbox, columns: &str) -> Vec<String> {
    sandbox.ok("snapshot");
    let table = sandbox.table("t");
    let lines = table.lines(columns);
    let type_of = |name| table.types[table.columns.iter().position(|column| column == name).unwrap()].as_str();
    std::iter::once(columns.split(',').map(type_of).collect::<Vec<_>>().join(" ")).chain(lines).collect()
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
}

/// A column of these values, with the empty string as NULL.
pub fn typed<const N: usize>(values: [&str; N], data_type: DataType) -> ArrayRef {
    let text = StringArray::from_iter(values.map(|value| (!value.is_empty()).then_some(value)));
    arrow::compute::cast(&text, &data_type).unwrap()
}

pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

pub fn parquet(batch: &RecordBatch, codec: Compression) -> Vec<u8> {
    let properties = WriterProperties::builder().set_compression(codec).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(batch).and_then(|()| writer.into_inner()).unwrap()
}

/// One row whose time is INT96: nanoseconds into a Julian day.
fn int96_parquet(id: i64, julian_day: u32) -> Vec<u8> {
    let schema = parquet::schema::parser::parse_message_type("message m { required int64 id; required int96 until; }");
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&[id], None, None).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int96Type>().write_batch(&[Int96::from(vec![1000, 0, julian_day])], None, None).unwrap();
    column.close().and_then(|()| group.close()).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn spark_parquet() {
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = Sandbox::on(storage);
        configure(&sandbox, "raw/dt={as_of}/", "ready_marker: _SUCCESS", "", CHECK);
        sandbox
            .put("raw/dt=2026-01-01/region=eu/part-00000.snappy.parquet", int96_parquet(1, 5_373_484))
            .put("raw/dt=2026-01-01/region=us/part-00001.snappy.parquet", int96_parquet(2, 2_440_588))
            .put("raw/dt=2026-01-01/region=us/.part-00001.snappy.parquet.crc", "crc")
            .put("raw/dt=2026-01-01/_temporary/0/part-00002.snappy.parquet", "PAR1")
            .put("raw/dt=2026-01-01/_SUCCESS", "")
            .put("raw/dt=2026-01-02/region=eu/part-00000.snappy.parquet", "PAR1");
        let expected = ["long timestamp string", "1,9999-12-31 00:00:00.000001,eu", "2,1970-01-01 00:00:00.000001,us"];
        assert_eq!(applied(&sandbox, "id,until,region"), expected);
    }
}

#[test]
fn spark_csv() {
    let sandbox = series("header: false", "{name: id}, {name: note}, {name: at}");
    sandbox
        .put("raw/2026-01-01/part-00000-c000.csv", "1,\"a 5\\\" disk, boxed\",2026-01-01T09:30:00.000Z\n")
        .put("raw/2026-01-01/part-00001-c000.csv", "2,,2026-01-01T10:30:00.000+01:00\n")
        .put("raw/2026-01-01/part-00002-c000.csv", "")
        .put("raw/2026-01-01/_SUCCESS", "");
    let expected = ["long string timestamp", "1,a 5\" disk, boxed,2026-01-01 09:30:00", "2,,2026-01-01 09:30:00"];
    assert_eq!(applied(&sandbox, "id,note,at"), expected);
}

#[test]
fn postgres_copy_in_both_formats() {
    let as_csv = series("", "");
    as_csv.put("raw/2026-01-01/t.csv", "id,note,ok,at\n1,\"\",t,2026-01-31 21:25:58.74+02\n2,,f,\n3,\"a\tb\\\nc\",,\n");
    let as_text = series(r"header: false, quote: '', escape: '\'", "{name: id}, {name: note}, {name: ok}, {name: at}");
    as_text.put("raw/2026-01-01/t", "1\t\tt\t2026-01-31 21:25:58.74+02\n2\t\\N\tf\t\\N\n3\ta\\tb\\\\\\nc\t\\N\t\\N\n");
    for sandbox in [as_csv, as_text] {
        let expected =
            ["long string boolean timestamp", "1,,true,2026-01-31 19:25:58.74", "2,,false,", "3,a\tb\\\nc,,"];
        assert_eq!(applied(&sandbox, "id,note,ok,at"), expected);
        let rows = sandbox.table("t").rows;
        assert_eq!([&rows[0][1], &rows[1][1]], [&Some(String::new()), &None]);
    }
}

#[test]
fn snowflake() {
    let sandbox = series("header: false", "{name: id}, {name: name}, {name: at}");
    let unloaded = |ids, precision| {
        let columns =
            [("ID", typed(ids, DataType::Decimal128(precision, 0))), ("NAME", typed(["Ada", ""], DataType::Utf8))];
        parquet(&batch(columns), Compression::SNAPPY)
    };
    sandbox
        .put("raw/2026-01-01/data_0_0_0.csv.gz", gzip("1,Ada,2026-01-01 01:30:00.000 -0800\n"))
        .put("raw/2026-01-01/data_0_1_0.csv.gz", gzip("2,\\N,\\N\n"));
    assert_eq!(applied(&sandbox, "id,name,at"), ["long string timestamp", "1,Ada,2026-01-01 09:30:00", "2,,"]);

    let sandbox = series("", "");
    sandbox
        .put("raw/2026-01-01/data_0_0_0.snappy.parquet", unloaded(["1", "2"], 1))
        .put("raw/2026-01-02/data_0_0_0.snappy.parquet", unloaded(["1", "300"], 3));
    let expected = ["decimal(3,0) string timestamp", "1,Ada,", "2,,2026-01-02 00:00:00", "300,,"];
    assert_eq!(applied(&sandbox, "ID,NAME,dbt_valid_to"), expected);
}

#[test]
fn redshift() {
    let sandbox = series("header: false, manifest: manifest", "{name: id}, {name: name}, {name: ok}");
    let manifest = r#"{"entries": [{"url": "s3://b/x/0000_part_00"}, {"url": "s3://b/x/0001_part_00"}]}"#;
    sandbox.put("raw/2026-01-01/0000_part_00", "1|Ng, Ada|t\n").put("raw/2026-01-01/manifest", manifest);
    sandbox.run("snapshot").exits(1).reports("0001_part_00");
    assert_eq!(sandbox.commits("t"), 0);
    sandbox.put("raw/2026-01-01/0001_part_00", "2||f\n").put("raw/2026-01-01/0002_part_00", "9|left over|f\n");
    assert_eq!(applied(&sandbox, "id,name,ok"), ["long string boolean", "1,Ng, Ada,true", "2,,false"]);
}

#[test]
fn snowflake_and_redshift_by_default_quote_nothing() {
    let columns = "{name: id}, {name: name}";
    let snowflake = series(r#"header: false, quote: "", escape: '\', null_values: ['\N', '\\N']"#, columns);
    snowflake.put("raw/2026-01-01/data_0_0_0.csv.gz", gzip("1,\"Ng\"\\, Ada\n2,\\\\N\n3,C:\\\\dir\n"));
    assert_eq!(applied(&snowflake, "id,name"), ["long string", "1,\"Ng\", Ada", "2,", "3,C:\\dir"]);
    let numbered = batch([("_COL_0", typed(["4"], DataType::Int64)), ("_COL_1", typed(["x"], DataType::Utf8))]);
    snowflake.put("raw/2026-01-02/data_0_0_0.snappy.parquet", parquet(&numbered, Compression::SNAPPY));
    assert_eq!(applied(&snowflake, "id,name")[4], "4,x");

    for (escape, rows) in [("", "1|\"Ng\", a,b\n2|C:\\dir\n"), (r"escape: '\'", "1|\"Ng\", a,b\n2|C:\\\\dir\n")] {
        let redshift = series(&format!(r#"header: false, delimiter: "|", quote: "", {escape}"#), columns);
        redshift.put("raw/2026-01-01/0000_part_00", rows);
        assert_eq!(applied(&redshift, "id,name"), ["long string", "1,\"Ng\", a,b", "2,C:\\dir"]);
    }
}

#[test]
fn bigquery() {
    let sandbox = series("", "");
    sandbox
        .put("raw/2026-01-01/000000000000.json", "{\"id\":\"2\"}\n")
        .put("raw/2026-01-01/000000000001.json", "")
        .put("raw/2026-01-01/000000000002.json", "{\"id\":\"1\",\"at\":\"2026-01-01 10:00:00 UTC\",\"n\":[\"3\"]}\n");
    assert_eq!(applied(&sandbox, "id,at,n"), ["long timestamp array<long>", "1,2026-01-01 10:00:00,[3]", "2,,"]);
}

#[test]
fn rds_export() {
    let sandbox = Sandbox::new();
    let config = "unique_key: id, strategy: timestamp, updated_at: at";
    configure(&sandbox, "raw/{as_of}/", "", "{name: total, data_type: 'decimal(12,2)'}", config);
    let text = |value| typed([value], DataType::Utf8);
    let row =
        batch([("id", typed(["1"], DataType::Int32)), ("total", text("9.5")), ("at", text("2026-01-01 09:30:00+02"))]);
    sandbox
        .put("raw/2026-01-02/1/part-00000.gz.parquet", parquet(&row, Compression::GZIP(Default::default())))
        .put("raw/2026-01-02/1/_SUCCESS", "");
    let expected = ["integer decimal(12,2) timestamp", "1,9.50,2026-01-01 07:30:00"];
    assert_eq!(applied(&sandbox, "id,total,dbt_valid_from"), expected);
}

#[test]
fn a_remote_file_of_many_requests_keeps_every_row() {
    let sandbox = Sandbox::on(Storage::S3);
    configure(&sandbox, "raw/", "", "", CHECK);
    let rows: String = (0..6000).map(|id| format!("{id},n{id:0>1500}\n")).collect();
    sandbox.put("raw/a.csv", format!("id,note\n{rows}")).ok("snapshot --memory-limit 256MB");
    let mut expected: Vec<_> = rows.lines().collect();
    expected.sort_unstable();
    assert!(sandbox.table("t").lines("id,note") == expected);
}

#[test]
fn a_stray_value_is_kept_and_reported() {
    let sandbox = series("", "");
    sandbox.put("raw/2026-01-01/a.csv", "id,zip,n\n1,10115,5\n2,80331,6\nTotal,01067,11\n");
    let run = sandbox.ok("snapshot").reports("column `id` is text only because of `Total` (a.csv line 4)");
    assert!(!run.stderr.contains("`zip`"), "{run}");
    assert_eq!(applied(&sandbox, "id,zip"), ["string string", "1,10115", "2,80331", "Total,01067"]);
}

#[test]
fn a_refused_file_commits_nothing() {
    let sandbox = series("", "");
    sandbox.put("raw/2026-01-01/a.csv", "id,n\n1,5\n").ok("snapshot");
    let whole = parquet(&batch([("id", typed(["1"], DataType::Int64))]), Compression::SNAPPY);
    for (name, content, cause) in [
        ("a.csv", &b"id,n\n1,5\n2\n"[..], "a.csv line 3 has 1 field"),
        ("a.csv", b"id,n\n1,five\n", "a.csv line 2: `five` does not fit column `n`"),
        ("a.csv", b"id,n\n1,\xe9\n", "a.csv line 2: the text is not valid UTF-8"),
        ("a.json", b"{\"id\":1", "cut off"),
        ("a.parquet", &whole[..whole.len() - 9], "cut off"),
        ("a.parquet", b"", "cut off"),
    ] {
        let path = format!("raw/2026-01-02/{name}");
        sandbox.put(&path, content).run("snapshot --allow-incomplete").exits(1).reports(cause);
        assert_eq!(sandbox.commits("t"), 1);
        sandbox.delete(&path);
    }
}
