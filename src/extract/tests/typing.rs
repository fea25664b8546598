use super::*;

/// A column `v` of these values, beside an id.
fn values(values: &str) -> Folder {
    csv(format!("id,v\n{}", values.split('|').enumerate().map(|(id, value)| format!("{id},\"{value}\"\n")).join("")))
}

/// The type of `v`, then its values.
#[track_caller]
fn column(folder: Folder) -> String {
    let table = folder.table();
    table.iter().map(|row| row.split_once('|').unwrap().1).join("|")[2..].to_owned()
}

#[test]
fn first_sight_loses_nothing() {
    for (text, expected) in [
        ("1|-2|", "bigint|1|-2|~"),
        ("7|007", "string|7|007"),
        ("+4930|5", "string|+4930|5"),
        ("12E3|4", "string|12E3|4"),
        ("1,2|3", "string|1,2|3"),
        ("1.5|2", "decimal(18,1)|1.5|2.0"),
        ("9223372036854775808", "decimal(23,0)|9223372036854775808"),
        ("0.30000000000000004|1e-07|NaN", "double|0.30000000000000004|1e-7|NaN"),
        ("0.1234567890123456789012", "decimal(26,22)|0.1234567890123456789012"),
        ("t|FALSE", "boolean|true|false"),
        ("F|T", "string|F|T"),
        ("20260131", "bigint|20260131"),
        ("2026-01-31|31.01.2026", "date|2026-01-31|2026-01-31"),
        ("2026-01-31|9999-12-31 23:59:59.5+01", "timestamp|2026-01-31T00:00:00Z|9999-12-31T22:59:59.500Z"),
        ("03/04/2026|04/13/2026", "date|2026-03-04|2026-04-13"),
        ("03/04/2026|13/04/2026", "date|2026-04-03|2026-04-13"),
        ("13/04/2026|04/13/2026", "string|13/04/2026|04/13/2026"),
        ("|", "untyped||"),
    ] {
        assert_eq!(column(values(text)), expected);
    }
}

#[test]
fn the_table_governs_and_widens() {
    for (known, text, expected) in [
        ("string", "007|1.50", "string|007|1.50"),
        ("int", "3.0|4", "int|3|4"),
        ("int", "3000000000", "bigint|3000000000"),
        ("bigint", "1|1.25", "decimal(21,2)|1.00|1.25"),
        ("decimal(18,1)", "1234567.5|1.50", "decimal(18,1)|1234567.5|1.5"),
        ("decimal(18,1)", "1.25|0.0000001", "decimal(24,7)|1.2500000|0.0000001"),
        ("decimal(18,1)", "1.25|1e-07", "double|1.25|1e-7"),
        ("bigint", "1|007", "string|1|007"),
        ("double", "1|0.1", "double|1.0|0.1"),
        ("boolean", "Y|0", "boolean|true|false"),
        ("date", "2026-01-31 00:00:00|20260201", "date|2026-01-31|2026-02-01"),
        ("date", "31/01/2026 00:00", "date|2026-01-31"),
        ("date", "2026-01-31 09:00", "timestamp|2026-01-31T09:00:00Z"),
    ] {
        assert_eq!(column(values(text).known(&format!("v {known}"))), expected);
    }
    values("1.5|x")
        .known("v bigint")
        .refuses(&["a.csv line 3: `x` does not fit column `v`, which is `bigint`", "data_type"]);
    values("9007199254740993").known("v double").refuses(&["does not fit"]);
    values("1,234").known("v bigint").refuses(&["decimal_separator"]);
    values("N/A").known("v date").refuses(&["null_values"]);
}

#[test]
fn a_declared_type_is_final() {
    assert_eq!(column(values("007|+5").column("v", Some("int"), &[])), "int|7|5");
    assert_eq!(column(values("7").known("v bigint").column("v", Some("text"), &[])), "string|7");
    values("1.255").column("v", Some("decimal(9,2)"), &[]).refuses(&["`1.255` does not fit"]);
    let berlin = || values("2026-01-31 09:00").options("timezone: Europe/Berlin");
    assert_eq!(column(berlin()), "timestamp|2026-01-31T08:00:00Z");
    assert_eq!(column(berlin().column("v", Some("timestamp_ntz"), &[])), "timestamp_ntz|2026-01-31T09:00:00");
}

#[test]
fn dates_in_doubt_are_never_guessed() {
    values("01/01/2026|03/04/2026").refuses(&["line 3: `03/04/2026`", "date_format"]);
    values("03/04/2026").known("v date").refuses(&["date_format"]);
    assert_eq!(column(values("03/04/2026").options("date_format: '%d/%m/%Y'")), "date|2026-04-03");
    assert_eq!(csv("a,b\n03/04/2026,31/01/2026\n").table()[1], "2026-04-03|2026-01-31");
}

#[test]
fn an_untyped_column_takes_its_first_type() {
    let mut later = values("5");
    later.known = Schema::clone(values("").open().unwrap().schema());
    assert_eq!(column(later), "bigint|5");
}

#[test]
fn names_are_the_tables() {
    let renamed = || csv("ID ,Company\n1,x\n").column("Security", None, &["Name", "Company"]);
    assert_eq!(renamed().table()[0], "ID bigint|Security string");
    assert_eq!(renamed().known("id int|Name string").table()[0], "id int|Name string");
}

#[test]
fn parts_may_differ() {
    let folder = csv("id,v\n1,2\n").file("b.csv", "w,V,id\nx,2.5,2\n").file("c.json", r#"{"id":"03"}"#);
    assert_eq!(folder.table(), ["id string|v decimal(18,1)|w string", "1|2.0|~", "2|2.5|x", "03|~|~"]);
}
