use super::*;

fn json(text: impl AsRef<[u8]>) -> Folder {
    file("a.json", text)
}

#[test]
fn layouts_agree() {
    let a = r#"{"id":1,"name":"Zo\u00eb \"}\"","ok":true}"#;
    let b = r#"{ "OK" : null , "id": "2" }"#;
    let table = ["id bigint|name string|ok boolean", "1|Zoë \"}\"|true", "2|~|~"];
    for text in [
        format!("{a}\n{b}"),
        format!("\u{feff}\r\n{a}\r\n\r\n{b}\r\n"),
        format!("[{a},{b}]"),
        format!("[\n {},\n {b}\n]\n", a.replace(",\"", ",\n  \"")),
        format!("[{a}]\n[]\n[{b}]"),
    ] {
        assert_eq!(json(&text).table(), table, "{text}");
        assert_eq!(file("part-0", &text).table(), table, "{text}");
    }
    for text in [
        format!(r#"{{"n":2,"meta":{{"rows":[1]}},"data":{{"rows":[{a},{b}],"next":null}}}}"#),
        format!("{{\"data\":{{\"rows\":{a}}}}}\n{{\"data\":{{\"rows\":{b}}}}}"),
    ] {
        assert_eq!(json(&text).options("records_path: $.data.rows").table(), table, "{text}");
    }
    assert_eq!(json("[]").known("id int").table(), ["id int"]);
    assert_eq!(json(a).column("gone", Some("date"), &[]).table()[1], "1|Zoë \"}\"|true|~");
}

#[test]
fn nested_values_are_typed() {
    let text = r#"{"a":{"x":1,"tags":["p"]},"mixed":[1, 2]} {"a":{"tags":[],"x":2.5},"mixed":3}"#;
    let header = "a struct<x: decimal(18,1), tags: array<string>>|mixed string";
    assert_eq!(json(text).table(), [header, "{x: 1.0, tags: [p]}|[1,2]", "{x: 2.5, tags: []}|3"]);
    let wider = json(r#"{"a":{"new":true,"X":1}}"#).known("a struct<x: int, old: date>").table();
    assert_eq!(wider, ["a struct<x: int, old: date, new: boolean>", "{x: 1, old: ~, new: true}"]);
    assert_eq!(json(r#"{"a":{"k":1}}"#).column("a", Some("map<string, int>"), &[]).table()[1], "{k: 1}");
    json(r#"{"a":{"x":"one"}}"#).known("a struct<x: date>").refuses(&["line 1", "does not fit column `a`"]);
}

#[test]
fn faults_name_their_line() {
    json("{\"a\":1}\n{\"a\":2").refuses(&["a.json line 2", "cut off"]);
    json("{\"a\":1}\n{\"a\":\"x").refuses(&["a.json line 2", "cut off"]);
    json("[{\"a\":1},\n{\"a\":2}").refuses(&["line 2", "cut off"]);
    json("{\"a\":1}\n{\"a\":tru}\n").refuses(&["line 2: expected a value", "`tru}`"]);
    json("{\"a\":1}\n{'a':1}\n").refuses(&["line 2: expected a key"]);
    json("[{\"a\":1} {\"a\":2}]").refuses(&["expected `,`"]);
    json("[1,2]").refuses(&["expected a record"]);
    json(r#"{"a":1,"A":2}"#).refuses(&["has `a` twice"]);
    json(r#"{"rows":[]}"#).options("records_path: data").refuses(&["has no `data`"]);
    json(format!("{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000))).refuses(&["more than 32 levels"]);
    json(r#"[{"a":1},{"a":"x"}]"#).known("a int").refuses(&["a.json record 2: `x`"]);
}

#[test]
fn blocks_keep_order() {
    let records = || (0..30_000).map(|n| format!("{{\"id\":{n},\"note\":{{\n\"a\":\"}}\\n{{\"}}\n}}"));
    for (text, path) in [
        (records().join("\n"), ""),
        (records().join(""), ""),
        (format!("[{}]", records().join(",")), ""),
        (format!("{{\"rows\":[{}],\"n\":1}}", records().join(",\n")), "records_path: rows"),
    ] {
        let folder = json(text).options(path);
        assert!(folder.open().unwrap().parts().len() > 3);
        assert!(folder.table()[1..].iter().cloned().eq((0..30_000).map(|n| format!("{n}|{{a: }}\n{{}}"))));
    }
}

#[test]
fn sparse_records_make_more_parts() {
    let with_keys = |keys: usize| json((0..12_000).map(|n| format!("{{\"k{}\":{n}}}", n % keys)).join("\n"));
    let extract = with_keys(300).open().unwrap();
    assert!(extract.parts().len() > 20);
    let values = (0..extract.parts().len()).flat_map(|part| printed(&extract, part, &[7], None));
    assert!(values.filter(|value| value != "~").eq((7..12_000).step_by(300).map(|n| n.to_string())));
    with_keys(12_000).refuses(&["more than 10000 columns"]);
}
