use std::io::Write;

use super::*;

const PLAIN: &str = "id,name,price\n1,\"Ng, Zoë\",1.5\n2,,1234.25\n";
const TABLE: [&str; 3] = ["id bigint|name string|price decimal(18,2)", "1|Ng, Zoë|1.50", "2|~|1234.25"];

#[test]
fn ways_of_saving_agree() {
    let utf16: Vec<u8> = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(csv(utf16).table(), TABLE);
    for text in [
        PLAIN,
        PLAIN.trim_end(),
        &format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        &PLAIN.replace('\n', "\r"),
        &PLAIN.replace('\n', "\n\n,,\n  \n"),
        &PLAIN.replace('\n', ",\n"),
        &format!("Prices\nMade on Jan 5, 2026\n\n{PLAIN}"),
        &format!("Prices,,\n,,\n{PLAIN}"),
        &format!("Prices,,,,,,\n{}", PLAIN.replace('\n', ",,,,\n")),
        "sep=;\nid;name;price\n1;Ng, Zoë;1,5\n2;;1.234,25\n",
        "id;name;price\n1;Ng, Zoë;1,5\n2;;1\u{a0}234,25\n",
        "id\tname\tprice\n1\tNg, Zoë\t1.5\n2\t\\N\t1234.25\n",
        " id | name |price\n 1|Ng, Zoë|1.50 \n2||\"1,234.25\"\n",
    ] {
        assert_eq!(csv(text).table(), TABLE, "{text:?}");
    }
    assert_eq!(csv(format!("Prices, final\n{PLAIN}")).known("id bigint|name string").table(), TABLE);
    assert_eq!(csv("code,NA,,,\nx,NA,,,\n").options("null_values: [NA]").table(), ["code string|NA untyped", "x|~"]);
    let latin = b"a \"title\nid||name||price\n1||'Ng, Zo\xeb'||1.5\n2||NA||1234.25\n";
    let options = "encoding: latin-1, delimiter: '||', quote: \"'\", null_values: [NA], skip_rows: 1";
    assert_eq!(csv(latin).options(options).table(), TABLE);
}

#[test]
fn compressed_files_are_whole_or_refused() {
    let gzip = |text: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip2.write_all(PLAIN.as_bytes()).unwrap();
    for (name, bytes) in [
        ("a.csv.gz", [gzip(&PLAIN[..9]), gzip(&PLAIN[9..])].concat()),
        ("a.csv.zst", zstd::encode_all(PLAIN.as_bytes(), 1).unwrap()),
        ("part_00", bzip2.finish().unwrap()),
    ] {
        assert_eq!(file(name, &bytes).table(), TABLE, "{name}");
        file(name, &bytes[..bytes.len() - 3]).refuses(&[name, "cut off"]);
    }
    file("a.csv.gz", "").refuses(&["cut off"]);
}

#[test]
fn quotes_and_escapes_keep_text_as_written() {
    let rows = |folder: Folder| folder.table()[1..].to_vec();
    assert_eq!(rows(csv("a,b\n1,\"\"\n2,\n3,\"\\N\"\n4, 5\" disk \n")), ["1|", "2|~", "3|\\N", "4| 5\" disk "]);
    assert_eq!(rows(csv("a,b\n1,\"x\r\n\"\"y\"\"\"\n2,\"C:\\\"\n")), ["1|x\r\n\"y\"", "2|C:\\"]);
    assert_eq!(rows(csv("a,b\n1,\"say \\\"hi\\\", \\\\\"\n2,C:\\\\t\n")), ["1|say \"hi\", \\", "2|C:\\\\t"]);
    let text = csv("a\tb\n1\tx\\ty\\\\N\\n\n2\t\\N\n3\t\n").options(r"quote: '', escape: '\'");
    assert_eq!(rows(text), ["1|x\ty\\N\n", "2|~", "3|"]);
}

#[test]
fn faults_name_their_line() {
    csv("a,b\n\"x\ny\",1\n\n2\n").refuses(&["a.csv line 5 has 1 field, but the header has 2", "ragged_rows"]);
    csv("a,b\n1,2\n3,4,5\n6,7\n").options("ragged_rows: pad").refuses(&["line 3 has 3 fields"]);
    csv("a,b\n1,2\n3,\"x").refuses(&["line 3: a quote is never closed"]);
    csv("a,b\n1,\"x\"y\n").refuses(&["line 2: text follows a closing quote"]);
    csv("\"a,b\n1,2\n").refuses(&["line 1: a quote is never closed"]);
    csv(b"a,b\n1,caf\xe9\n").refuses(&["line 2", "UTF-8", "`encoding`"]);
    csv("a,b\n1,2\na,b\n").refuses(&["line 3 repeats the header"]);
    csv("a, A\n1,2\n").refuses(&["one column twice"]);
    csv("1,x\n2,y\n").known("id bigint|name string").refuses(&["line 1 looks like data", "header: false"]);
    csv("a;b\n1;1.234\n").refuses(&["line 2: `1.234`", "decimal_separator"]);
    csv((0..=10_000).map(|n| format!("c{n}")).join(",")).refuses(&["more than 10000 columns"]);
    assert_eq!(csv("a,b,c\n1,2,3\n4\n").options("ragged_rows: pad").table()[2], "4|~|~");
}

#[test]
fn empty_files_have_no_parts() {
    assert_eq!(csv("id,b\n").known("id int").table(), ["id int|b untyped"]);
    csv("").refuses(&["is empty"]);
    assert_eq!(csv("").known("id int").table(), ["id int"]);
    assert_eq!(csv(PLAIN).file("b.csv", "").file("c.csv", "id,name,price\n").table(), TABLE);
}

#[test]
fn blocks_keep_order_and_lines() {
    let rows = (0..40_000).map(|n| format!("{n},\"line\n\"\"{n}\"\",\",5\" disk\n")).join("");
    let folder = csv(format!("id,note,size\n{rows}"));
    let extract = folder.open().unwrap();
    assert!(extract.parts().len() > 3);
    assert!(folder.table()[1..].iter().enumerate().all(|(n, row)| *row == format!("{n}|line\n\"{n}\",|5\" disk")));
    let first = extract.parts()[0].rows;
    assert_eq!(printed(&extract, 1, &[2, 0], Some(&[0, 7])), [first, first + 7].map(|n| format!("5\" disk|{n}")));
    assert_eq!(printed(&extract, 1, &[], Some(&[3, 4])).len(), 2);
    assert_eq!(extract.locate(1, 7), format!("a.csv line {}", 2 + 2 * (first + 7)));
    csv(format!("id,note,size\n{rows}x,,\n")).known("id int").refuses(&["line 80002: `x` does not fit column `id`"]);
}

#[test]
fn dms_files_are_one_log() {
    let folder = file("LOAD00000001.csv", "1,a\n").file("20260131-1.csv", "U,1,b\nD,1\n").options("file_format: dms");
    let table = folder.column("id", None, &[]).column("name", None, &[]).table();
    assert_eq!(table, ["op string|id bigint|name string", "I|1|a", "U|1|b", "D|1|~"]);
    let with_headers = file("LOAD1.csv", "id\n1\n").file("2026.csv", "Op,id\nD,1\n");
    assert_eq!(with_headers.options("file_format: dms, header: true").table(), ["op string|id bigint", "I|1", "D|1"]);
}
