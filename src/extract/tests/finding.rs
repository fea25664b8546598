use super::*;
use crate::extract::Completeness;
use crate::model::time;

fn files(names: &str) -> Folder {
    names.split_whitespace().fold(file("_", ""), |folder, name| folder.file(name, "id\n1\n"))
}

/// Each extract's day, state and files.
fn found(folder: &Folder) -> Vec<String> {
    let describe = |listed: &Listed| {
        let state = match listed.completeness {
            Completeness::Complete => None,
            Completeness::Waiting(_) => Some("waiting"),
            Completeness::Incomplete(_) => Some("incomplete"),
        };
        let day = listed.as_of.map(|as_of| time::text(as_of)[8..10].to_owned());
        day.as_deref().into_iter().chain(state).chain(listed.files.iter().map(|file| listed.name_of(file))).join(" ")
    };
    folder.listed().unwrap().iter().map(describe).collect()
}

#[test]
fn plain_locations() {
    let names =
        "t/a.csv t/x/b.csv t/c.tsv t/_SUCCESS t/.a.csv.crc t/a.csv.md5 t/_temporary/0/d.csv t/~$e.xlsx [u]/_f.csv";
    for (location, expected) in [
        ("t", "a.csv c.tsv x/b.csv"),
        ("t/a.csv", "a.csv"),
        ("t/*.csv", "a.csv"),
        ("t/**/*.csv", "a.csv x/b.csv"),
        ("t/[a-c].{csv,tsv}", "a.csv c.tsv"),
        ("[u]/_f.csv", "_f.csv"),
        ("none", "incomplete"),
    ] {
        assert_eq!(found(&files(names).at(location)), [expected], "{location}");
    }
}

#[test]
fn a_series_is_oldest_first() {
    let folders =
        || files("dt=2026-01-02/b dt=2026-01-01/a dt=2026-01-01/_OK dt=2026-01-03/_OK dt=latest/c").at("dt={as_of}/");
    assert_eq!(found(&folders()), ["01 a", "02 b", "03 incomplete"]);
    assert_eq!(found(&folders().options("ready_marker: _OK, skip: [2026-01-03]")), ["01 a", "02 waiting b"]);
    assert_eq!(found(&folders().options("skip: [dt=2026-01-01/a, dt=2026-01-03/]")), ["02 b"]);
    let named = files("o_20260102.csv o_20260101.csv 20260101.ok p_20260103.csv").at("o_{as_of}.csv");
    assert_eq!(found(&named.options("ready_marker: '{as_of}.ok'")), ["01 o_20260101.csv", "02 waiting o_20260102.csv"]);
    assert_eq!(found(&files("2026/01/09/t/a 2026/01/09/u/b").at("{as_of:%Y/%m/%d}/t")), ["09 a"]);
    assert_eq!(found(&files("2026-01-01/a 2026-01-01/_temporary/b").at("{as_of}")), ["01 waiting a"]);
    files("2026-02-30.csv").at("{as_of}.csv").refuses(&["`2026-02-30`", "not a real date"]);
}

#[test]
fn a_manifest_names_the_files() {
    let with = |manifest: &str| files("p0 p1 stale").file("list", manifest).options("manifest: list");
    let redshift = r#"{"entries":[{"url":"s3://b/t/p0","meta":{"content_length":5}},{"url":"s3://b/t/p1"}]}"#;
    assert_eq!(found(&with(redshift)), ["p0 p1"]);
    assert_eq!(found(&with("p1\r\n")), ["p1"]);
    with(&redshift.replace("p1", "p2")).refuses(&["lacks 1 file", "s3://b/t/p2"]);
    with(&redshift.replace('5', "6")).refuses(&["p0 has 5 bytes, not 6"]);
    with(&redshift[..30]).refuses(&["not a manifest"]);
    assert_eq!(found(&files("p0").options("manifest: list")), ["waiting p0"]);
}

#[test]
fn hive_folders_below_the_extract_are_columns() {
    let names = "dt=2026-01-01/city=S%C3%A3o/n=1/a dt=2026-01-01/city=__HIVE_DEFAULT_PARTITION__/n=2/b";
    assert_eq!(files(names).at("dt={as_of}").table(), ["id bigint|city string|n bigint", "1|São|1", "1|~|2"]);
    assert_eq!(files("r=eu/dt=2026-01-01/a").at("r=*/dt={as_of}").table(), ["id bigint|r string", "1|eu"]);
}

#[test]
fn a_rewritten_file_is_another_extract() {
    let folder = files("a");
    let before = folder.listed().unwrap().remove(0);
    assert_eq!(before.etag_hash(), folder.listed().unwrap()[0].etag_hash());
    assert_ne!(before.etag_hash(), folder.file("a", "id\n22\n").listed().unwrap()[0].etag_hash());
}
