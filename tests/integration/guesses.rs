//! A guess about a type never changes a value, opens a version or stops a later night.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Date32Array, StructArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field};
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;

use crate::formats::{CHECK, applied, batch, configure, parquet, series, typed};
use crate::support::Sandbox;

/// Puts one extract a day from the first of January on. One that starts with `{` is JSON.
fn put_days(sandbox: &Sandbox, days: &[&str]) {
    for (text, day) in days.iter().zip(1..) {
        let ending = if text.starts_with('{') { "json" } else { "csv" };
        sandbox.put(&format!("raw/2026-01-0{day}/a.{ending}"), format!("{text}\n"));
    }
}

/// The type of `v`, and every version of it. A run a day and one backfill must agree.
#[track_caller]
fn history(days: &[&str]) -> Vec<String> {
    let [daily, at_once] = ["snapshot", "backfill"].map(|command| {
        let sandbox = series("", "");
        put_days(&sandbox, days);
        sandbox.ok(command);
        sandbox.ok("verify --deep");
        applied(&sandbox, "v")
    });
    assert_eq!(daily, at_once);
    daily
}

#[test]
fn a_code_with_a_point_is_no_number() {
    let sandbox = series("", "");
    put_days(&sandbox, &["id,v\n3,a", "id,v\n3,a\n3.1,b\n3.10,c"]);
    assert_eq!(applied(&sandbox, "id,v"), ["string string", "3,a", "3.1,b", "3.10,c"]);
    let days = [r#"{"id":1,"v":"3"}"#, r#"{"id":1,"v":"3.0"}"#, r#"{"id":1,"v":"3.1"}"#, r#"{"id":1,"v":"3.10"}"#];
    assert_eq!(history(&days), ["string", "3", "3.0", "3.1", "3.10"]);
    assert_eq!(history(&days[2..]), ["string", "3.1", "3.10"]);
    assert_eq!(history(&[r#"{"id":1,"v":["3.1"]}"#, r#"{"id":1,"v":["3.10"]}"#])[1..], ["[3.10]", "[3.1]"]);
    assert_eq!(history(&[r#"{"id":1,"v":3.1}"#, r#"{"id":1,"v":3.10}"#]), ["decimal(18,1)", "3.1"]);
}

#[test]
fn a_guessed_type_gives_way_without_false_versions() {
    assert_eq!(history(&["id,v\n1,94105", "id,v\n1,94105\n2,02134\n3,SW1A"]), ["string", "02134", "94105", "SW1A"]);
    assert_eq!(
        history(&["id,v\n1,0.50", "id,v\n1,0.5\n2,5.5e-17", "id,v\n1,.5\n2,5.5e-17"]),
        ["double", "0.5", "5.5e-17"]
    );
    assert_eq!(history(&["id,v\n1,7", "id,v\n1,7\n2,NaN"]), ["double", "7.0", "NaN"]);
    assert_eq!(history(&["id,v\n1,-2.97", "id,v\n1,-2.9700000000000002"]), ["double", "-2.97"]);
    let nested = [r#"{"id":1,"v":[{"a":5}]}"#, "{\"id\":1,\"v\":[{\"a\":5}]}\n{\"id\":2,\"v\":[{\"a\":\"n/a\"}]}"];
    assert_eq!(history(&nested), ["array<struct<a: string>>", "[{a: 5}]", "[{a: n/a}]"]);
}

#[test]
fn a_type_stays_if_a_stored_value_would_change_or_it_was_declared() {
    for (columns, days, value) in [
        ("", ["id,v\n1,9007199254740993", "id,v\n1,NaN"], "`NaN`"),
        ("", ["id,v\n1,7", "id,v\n1,n/a"], "`n/a`"),
        ("{name: v, data_type: 'decimal(9,2)'}", ["id,v\n1,0.5", "id,v\n1,5.5e-17"], "`5.5e-17`"),
    ] {
        let sandbox = series("", columns);
        put_days(&sandbox, &days);
        sandbox.run("snapshot").exits(1).reports(&format!("{value} does not fit column `v`"));
    }
    let sandbox = series("", "{name: pric, data_type: double}");
    put_days(&sandbox, &["id,price\n1,2"]);
    sandbox
        .run("snapshot")
        .exits(2)
        .reports("`pric` has a `data_type`, and there is no such column")
        .reports("`price`");
}

#[test]
fn what_has_only_been_null_or_empty_takes_the_type_of_its_first_value() {
    for (empty, full, data_type) in [
        ("[]", r#"[{"a":1}]"#, "array<struct<a: long>>"),
        ("{}", r#"{"a":1}"#, "struct<a: long>"),
        (r#"{"a":1,"b":null}"#, r#"{"a":1,"b":true}"#, "struct<a: long, b: boolean>"),
        (r#"{"a":{},"b":[]}"#, r#"{"a":{"c":1},"b":[2]}"#, "struct<a: struct<c: long>, b: array<long>>"),
    ] {
        let first = format!(r#"{{"id":1,"v":{empty}}}"#);
        let second = format!("{first}\n{{\"id\":2,\"v\":{full}}}");
        let found = history(&[&first, &first, &second, &second]);
        assert_eq!((found[0].as_str(), found.len()), (data_type, 3), "{found:?}");
    }
    let sandbox = series("", "");
    let days = [typed([""], DataType::Float64), typed([""], DataType::Int32), typed(["hi"], DataType::Utf8)];
    for ((values, day), data_type) in days.into_iter().zip(1..).zip(["double", "double", "string"]) {
        let rows = batch([("id", typed(["1"], DataType::Int64)), ("v", values)]);
        sandbox.put(&format!("raw/2026-01-0{day}/a.parquet"), parquet(&rows, Compression::SNAPPY));
        assert_eq!(applied(&sandbox, "v")[0], data_type);
    }
    assert_eq!(applied(&sandbox, "v"), ["string", "", "hi"]);
}

#[test]
fn the_order_of_dates_and_the_decimal_comma_are_remembered() {
    let settled = "id,v\n1,03/04/2025\n2,15/04/2025";
    assert_eq!(history(&[settled, "id,v\n1,03/04/2025"]), ["date", "2025-04-03", "2025-04-15"]);
    let sandbox = series("", "");
    put_days(&sandbox, &[settled, "id,v\n1,04/03/2025\n2,04/15/2025"]);
    sandbox.run("snapshot").exits(1).reports("whose dates have the day first").reports(r#"`"%m/%d/%Y"`"#);
    configure(&sandbox, "raw/{as_of}/", "date_format: '%m/%d/%Y'", "", CHECK);
    assert_eq!(applied(&sandbox, "v"), ["date", "2025-04-03", "2025-04-15"]);

    assert_eq!(history(&["id;v\n1;1.234\n2;0,5", "id;v\n1;1.234"]), ["decimal(18,1)", "0.5", "1234.0"]);
    assert_eq!(history(&["id;v\n1;1.234\n2;0.5", "id;v\n1;1.234"]), ["decimal(18,3)", "0.500", "1.234"]);
}

#[test]
fn json_with_its_keys_in_another_order_is_no_change() {
    let day = |object: &str| format!("{{\"id\":1,\"v\":{object}}}\n{{\"id\":2,\"v\":[1]}}");
    let days = [r#"{"a":1,"b":{"c":1.0,"d":2}}"#, r#"{"b":{"d":2,"c":1.0},"a":1}"#, r#"{"a":1,"b":{"c":1.00,"d":2}}"#]
        .map(day);
    assert_eq!(history(&days.each_ref().map(String::as_str)).len(), 4);
    let sandbox = series("", "{name: v, data_type: json}");
    put_days(&sandbox, &["id;v\n1;{\"a\":1,\"b\":2}", "id;v\n1;{\"b\": 2, \"a\": 1}"]);
    assert_eq!(applied(&sandbox, "v"), ["string", r#"{"a":1,"b":2}"#]);
}

#[test]
fn row_numbers_are_no_change() {
    assert_eq!(history(&[",id,v\n0,1,a\n1,2,b\n2,3,c", ",id,v\n0,2,b\n1,3,c"]), ["string", "a", "b", "c"]);
    assert_eq!(history(&[",id,v\n5,1,a\n2,2,b", ",id,v\n5,1,a\n3,2,b"]), ["string", "a", "b", "b"]);
    let sandbox = series("", "");
    for (ids, day) in [["1", "2"], ["2", "1"]].into_iter().zip(1..) {
        let rows =
            batch([("id", typed(ids, DataType::Int64)), ("__index_level_0__", typed(["0", "1"], DataType::Int64))]);
        sandbox.put(&format!("raw/2026-01-0{day}/a.parquet"), parquet(&rows, Compression::SNAPPY));
    }
    assert_eq!(applied(&sandbox, "id"), ["long", "1", "2"]);
}

#[test]
fn stored_codes_stay_text_when_a_typed_file_comes() {
    let sandbox = series("", "");
    put_days(&sandbox, &["id,v\n1,007.5"]);
    let rows = batch([("id", typed(["1"], DataType::Int64)), ("v", typed(["7.5"], DataType::Float64))]);
    sandbox.put("raw/2026-01-02/a.parquet", parquet(&rows, Compression::SNAPPY));
    sandbox.ok("snapshot").reports("stays text because the table holds `007.5`");
    assert_eq!(applied(&sandbox, "v"), ["string", "007.5", "7.5"]);
}

#[test]
fn no_time_is_stored_outside_the_years_1_to_9999() {
    let ends = ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"];
    assert_eq!(history(&["id,v\n1,infinity", "id,v\n1,-infinity"])[1..], ends);
    assert_eq!(history(&["id,v\n1,2026-01-31\n2,infinity"]), ["date", "2026-01-31", "9999-12-31"]);
    let sandbox = series("timezone: America/Chicago", "");
    put_days(&sandbox, &["id,v\n1,9999-12-31 23:59:59"]);
    assert_eq!(applied(&sandbox, "v")[1], ends[1]);

    let of_micros = |micros: Vec<i64>| {
        let sandbox = series("", "");
        let times: ArrayRef = Arc::new(TimestampMicrosecondArray::from(micros).with_timezone("UTC"));
        let rows = batch([("id", typed(["1", "2"], DataType::Int64)), ("v", times)]);
        sandbox.put("raw/2026-01-01/a.parquet", parquet(&rows, Compression::SNAPPY));
        sandbox
    };
    assert_eq!(applied(&of_micros(vec![-i64::MAX, i64::MAX]), "v")[1..], ends);
    of_micros(vec![0, 1_767_225_600_000_000_000])
        .run("snapshot")
        .exits(1)
        .reports("row 2: column `v` has a time outside");
}

#[test]
fn the_legacy_calendar_of_spark_is_rebased() {
    for (version, is_marked, first_day) in
        [("2.4.8", false, "0001-01-01"), ("3.5.1", true, "0001-01-01"), ("3.5.1", false, "0001-01-03")]
    {
        let days = if first_day == "0001-01-01" { -719_164 } else { -719_160 };
        let times = TimestampMicrosecondArray::from(vec![i64::from(days) * 86_400_000_000]).with_timezone("UTC");
        let rows = batch([
            ("id", typed(["1"], DataType::Int64)),
            ("d", Arc::new(Date32Array::from(vec![days]))),
            ("t", Arc::new(times)),
        ]);
        let mut footer = vec![KeyValue::new("org.apache.spark.version".into(), version.to_owned())];
        footer.extend(is_marked.then(|| KeyValue::new("org.apache.spark.legacyDateTime".into(), String::new())));
        let properties = WriterProperties::builder().set_key_value_metadata(Some(footer)).build();
        let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties)).unwrap();
        let sandbox = series("", "");
        sandbox.put("raw/2026-01-01/a.parquet", writer.write(&rows).and_then(|()| writer.into_inner()).unwrap());
        assert_eq!(applied(&sandbox, "d,t")[1], format!("{first_day},{first_day} 00:00:00"));
    }
}

#[test]
fn a_variant_reads_as_json() {
    let member = |name, bytes: &[u8]| {
        (Arc::new(Field::new(name, DataType::Binary, false)), Arc::new(BinaryArray::from(vec![bytes])) as ArrayRef)
    };
    // One key, `k`, and an object in which it has the byte 7.
    let variant =
        StructArray::from(vec![member("value", &[2, 1, 0, 0, 2, 12, 7]), member("metadata", &[1, 1, 0, 1, b'k'])]);
    let rows = batch([("id", typed(["1"], DataType::Int64)), ("v", Arc::new(variant))]);
    let sandbox = series("", "");
    sandbox.put("raw/2026-01-01/a.parquet", parquet(&rows, Compression::SNAPPY));
    assert_eq!(applied(&sandbox, "v"), ["string", r#"{"k":7}"#]);
}

#[test]
fn stray_quotes_swallow_no_rows_of_a_tsv() {
    assert_eq!(history(&["id\tv\n1\t\"big\n2\tb\n3\tnail 3\"\n4\td"]), ["string", "\"big", "b", "d", "nail 3\""]);
    assert_eq!(history(&["id\tv\n1\t\"two\nlines\"\n2\tb"]), ["string", "b", "two\nlines"]);
}

#[test]
fn a_change_in_the_hour_that_clocks_repeat_is_kept() {
    let rows = ["1,a,2025-11-02 01:50:00", "1,b,2025-11-02 01:10:00", "1,b,2025-11-02 01:10:00"];
    let expected = ["a,2025-11-02 06:50:00", "b,2025-11-02 07:10:00"];
    for extract in ["full", "changes"] {
        for command in ["snapshot --as-of 2026-01-01", "snapshot"] {
            let sandbox = Sandbox::new();
            let config = format!("unique_key: id, strategy: timestamp, updated_at: u, extract: {extract}");
            configure(&sandbox, "raw/{as_of}/", "timezone: America/Chicago", "", &config);
            put_days(&sandbox, &rows.map(|row| format!("id,v,u\n{row}")).each_ref().map(String::as_str));
            sandbox.ok(command);
            assert_eq!(sandbox.ok("snapshot").stderr, "");
            assert_eq!(sandbox.table("t").lines("v,dbt_valid_from"), expected, "{extract}");
        }
    }
}

#[test]
fn hints_give_the_right_history_when_they_are_followed() {
    let price = "{name: v, data_type: 'decimal(18,2)'}";
    for (days, hint, external, columns, command, expected) in [
        (
            ["1,1.5\n2,2.25", "1,$1.50\n2,$2.25"],
            "`data_type` `decimal(18,2)`",
            "",
            price,
            "snapshot",
            &["1.50", "2.25"][..],
        ),
        (["1,7", "1,7\n2,x"], "such as `string`", "", "{name: v, data_type: string}", "snapshot", &["7", "x"]),
        (
            ["1,1.5\n2,2.25", "1,1.5\n2,2.25\n3,x"],
            "run `lakesnap backfill --rebuild`",
            "",
            "{name: v, data_type: string}",
            "backfill --rebuild",
            &["1.5", "2.25", "x"],
        ),
        (["1,7", "1,7\n2,n/a"], "add `n/a` to `null_values`", "null_values: [n/a]", "", "snapshot", &["", "7"]),
        (
            ["1,2020-01-01", "1,2020-01-01\n2,0000-00-00 00:00:00"],
            "add `0000-00-00 00:00:00` to `null_values`",
            "null_values: ['0000-00-00 00:00:00']",
            "",
            "snapshot",
            &["", "2020-01-01"],
        ),
    ] {
        let sandbox = series("", "");
        put_days(&sandbox, &days.map(|rows| format!("id,v\n{rows}")).each_ref().map(String::as_str));
        sandbox.run("snapshot").exits(1).reports(hint);
        configure(&sandbox, "raw/{as_of}/", external, columns, CHECK);
        sandbox.ok(command);
        assert_eq!(applied(&sandbox, "v")[1..], *expected, "{hint}");
    }
}

#[test]
fn keys_in_another_letter_case_are_not_taken_for_deletes() {
    let sandbox = series("", "");
    let day = |ending: &str| format!("id,v\n{}", (0..101).map(|key| format!("{key}.{ending},a\n")).collect::<String>());
    put_days(&sandbox, &[&day("GOV"), &day("gov")]);
    let key = r#"unique_key: ["lower(trim(id))"]"#;
    sandbox.run("snapshot").exits(1).reports("the extract has id=0.gov where the table has id=0.GOV").reports(key);
    configure(&sandbox, "raw/{as_of}/", "", "", &CHECK.replace("unique_key: id", key));
    sandbox.ok("snapshot").prints("0 new, 101 changed, 0 deleted");
}

#[test]
fn hints_about_the_config_work() {
    let sandbox = Sandbox::new();
    sandbox.put("raw/a.json", r#"{"id":{"a":1,"b":2},"v":"x"}"#);
    let hinted = [
        ("id, check_cols: all", "`unique_key: [id.a, id.b]`"),
        ("[id.a, id.b], check_cols: [all]", "`check_cols: all`"),
    ];
    for (config, hint) in hinted {
        configure(&sandbox, "raw/", "", "", &format!("strategy: check, unique_key: {config}"));
        assert_ne!(sandbox.run("snapshot").reports(hint).code, 0);
    }
    configure(&sandbox, "raw/", "", "", "strategy: check, unique_key: [id.a, id.b], check_cols: all");
    sandbox.ok("snapshot");
    sandbox.ok("query 'select t.id.a + id.B as sum from t' --format csv").prints("sum\n3");
}
