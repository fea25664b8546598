//! The formats that carry their own types, and the promise that another spelling opens no new version.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeBinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use parquet::basic::Compression;
use serde_json::json;

use crate::formats::{CHECK, applied, batch, configure, gzip, parquet, series, typed};
use crate::support::{Sandbox, Storage};

fn orders() -> RecordBatch {
    batch([
        ("id", typed(["1", "2"], DataType::Int64)),
        ("name", typed(["Zoë\t\\", ""], DataType::Utf8)),
        ("total", typed(["1.5", "20"], DataType::Decimal128(9, 2))),
        ("day", typed(["2026-01-31", ""], DataType::Date32)),
    ])
}

fn avro(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = arrow_avro::writer::AvroWriter::new(Vec::new(), Schema::clone(&batch.schema())).unwrap();
    writer.write(batch).and_then(|()| writer.finish()).unwrap();
    writer.into_inner()
}

fn arrow_file(batch: &RecordBatch) -> Vec<u8> {
    let options = IpcWriteOptions::default().try_with_compression(Some(arrow::ipc::CompressionType::ZSTD)).unwrap();
    let mut writer = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    writer.write(batch).and_then(|()| writer.into_inner()).unwrap()
}

fn arrow_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(batch).and_then(|()| writer.into_inner()).unwrap()
}

/// [`orders`] under a title on the sheet `Orders`, followed by a sheet `Other`.
fn workbook() -> Vec<u8> {
    let text = |at: &str, text: &str| format!("<c r='{at}' t='inlineStr'><is><t>{text}</t></is></c>");
    let number = |at: &str, style: u8, value: &str| format!("<c r='{at}' s='{style}'><v>{value}</v></c>");
    let sheet = |rows: &[String]| {
        format!("<worksheet><sheetData><row>{}</row></sheetData></worksheet>", rows.join("</row><row>"))
    };
    let orders = sheet(&[
        text("A1", "Orders"),
        text("B3", "ID") + &text("C3", "Name") + &text("D3", "Total") + &text("E3", "Day"),
        number("B4", 0, "1") + &text("C4", "Zoë\t\\") + &number("D4", 0, "1.5") + &number("E4", 1, "46053"),
        number("B6", 0, "2") + &number("D6", 0, "20"),
    ]);
    let link = |id: &str, kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!("<Relationship Id='{id}' Type='{kind}' Target='{target}'/>")
    };
    let links = link("a", "worksheet", "worksheets/a.xml") + &link("b", "worksheet", "worksheets/b.xml");
    let sheets = "<sheet name='Orders' r:id='a'/><sheet name='Other' r:id='b'/>";
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, xml) in [
        ("_rels/.rels", format!("<Relationships>{}</Relationships>", link("w", "officeDocument", "xl/workbook.xml"))),
        ("xl/workbook.xml", format!("<workbook><sheets>{sheets}</sheets></workbook>")),
        ("xl/_rels/workbook.xml.rels", format!("<Relationships>{links}</Relationships>")),
        ("xl/styles.xml", "<styleSheet><cellXfs><xf numFmtId='0'/><xf numFmtId='14'/></cellXfs></styleSheet>".into()),
        ("xl/worksheets/a.xml", orders),
        ("xl/worksheets/b.xml", sheet(&[text("A1", "id"), number("A2", 0, "7")])),
    ] {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(xml.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[test]
fn another_format_opens_no_version() {
    let json = r#"[{"id": 2, "total": 2e1}, {"id": "1", "name": "Zo\u00eb\t\\", "total": 1.5, "day": "2026-01-31"}]"#;
    let mut files = vec![
        ("a.avro", avro(&orders())),
        ("a.feather", arrow_file(&orders())),
        ("no-extension", arrow_stream(&orders())),
        ("a.xlsx", workbook()),
        ("a.json.gz", gzip(json)),
        ("a.csv", "Day;ID;Total;Name\r\n31.01.2026;1;1,50;Zoë\t\\\r\n;2;20;\r\n".into()),
    ];
    let zstd = Compression::ZSTD(Default::default());
    let brotli = Compression::BROTLI(Default::default());
    let codecs = [Compression::UNCOMPRESSED, Compression::LZ4, Compression::LZ4_RAW, zstd, brotli];
    files.extend(codecs.map(|codec| ("part", parquet(&orders(), codec))));
    let sandbox = series("", "");
    for (day, (name, content)) in files.iter().enumerate() {
        sandbox.put(&format!("raw/2026-02-{:02}/{name}", day + 1), content);
    }
    let expected = ["long string decimal(9,2) date", "1,Zoë\t\\,1.50,2026-01-31", "2,,20.00,"];
    assert_eq!(applied(&sandbox, "id,name,total,day"), expected);
    assert_eq!((sandbox.commits("t"), sandbox.table("t").columns.len()), (files.len(), 8));
}

#[test]
fn a_cut_off_file_is_refused() {
    let cut = |mut bytes: Vec<u8>, by: usize| bytes.drain(..bytes.len() - by).collect::<Vec<_>>();
    let mut overstated = arrow_file(&batch([("id", typed(["1"; 1000], DataType::Int64))]));
    let zstd_frame = overstated.windows(4).position(|bytes| bytes == [0x28, 0xb5, 0x2f, 0xfd]).unwrap();
    overstated[zstd_frame - 2] = 0x7f;
    for (name, content) in [
        ("a.feather", overstated),
        ("a.avro", cut(avro(&orders()), 20)),
        ("a.arrow", cut(arrow_file(&orders()), 20)),
        ("a.arrows", cut(arrow_stream(&orders()), 8)),
        ("a.xlsx", cut(workbook(), 300)),
    ] {
        let sandbox = series("", "");
        sandbox
            .put(&format!("raw/2026-01-01/{name}"), content)
            .run("snapshot")
            .exits(1)
            .reports(name)
            .reports("cut off");
        assert_eq!(sandbox.commits("t"), 0);
    }
}

#[test]
fn a_sheet_is_chosen_by_name() {
    let sandbox = series("sheet: other", "");
    assert_eq!(applied(sandbox.put("raw/2026-01-01/a.xlsx", workbook()), "id"), ["long", "7"]);
    let sandbox = series("sheet: Sums", "");
    sandbox.put("raw/2026-01-01/a.xlsx", workbook()).run("snapshot").exits(1).reports("`Orders`, `Other`");
}

#[test]
fn types_that_delta_lacks_lose_nothing() {
    let uuid: ArrayRef = Arc::new(FixedSizeBinaryArray::try_from_iter([[0xab; 16]].into_iter()).unwrap());
    let row = batch([
        ("id", typed(["18446744073709551615"], DataType::UInt64)),
        ("at", typed(["2026-01-31T09:30:00.123456789"], DataType::Timestamp(TimeUnit::Nanosecond, None))),
        ("opens", typed(["09:30:00"], DataType::Time32(TimeUnit::Millisecond))),
        ("kind", typed(["a"], DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into()))),
        ("bytes", typed(["hi"], DataType::Binary)),
        ("uuid", uuid),
    ]);
    let mark = |field: &Arc<Field>| match field.name().as_str() {
        "uuid" => Field::clone(field).with_metadata([("ARROW:extension:name".into(), "arrow.uuid".into())].into()),
        _ => Field::clone(field),
    };
    let schema = Schema::new(row.schema().fields().iter().map(mark).collect::<Vec<_>>());
    let sandbox = series("timezone: Europe/Berlin", "");
    sandbox.put("raw/2026-02-01/a", arrow_file(&row.clone().with_schema(schema.into()).unwrap()));
    sandbox.put("raw/2026-02-02/a", parquet(&row, Compression::SNAPPY));
    let values = "18446744073709551615,2026-01-31 08:30:00.123456,09:30:00,a,6869,abababab-abab-abab-abab-abababababab";
    assert_eq!(
        applied(&sandbox, "id,at,opens,kind,bytes,uuid"),
        ["decimal(20,0) timestamp string string binary string", values]
    );
}

#[test]
fn widening_opens_no_version() {
    let sandbox = series("", "");
    sandbox
        .put("raw/2026-01-01/a.json", r#"{"id":1,"n":5,"at":"2026-01-01","s":{"a":1},"later":null}"#)
        .put("raw/2026-01-02/a.json", r#"{"id":1,"n":5,"at":"2026-01-01","s":{"a":1}}"#)
        .put("raw/2026-01-02/b.json", r#"{"id":2,"n":0.25,"at":"2026-01-01 09:30","s":{"b":true},"later":7}"#);
    let expected = [
        "decimal(21,2) timestamp struct<a: long, b: boolean> long",
        "0.25,2026-01-01 09:30:00,{a: , b: true},7",
        "5.00,2026-01-01 00:00:00,{a: 1, b: },",
    ];
    assert_eq!(applied(&sandbox, "n,at,s,later"), expected);
}

/// An inline deletion vector of one row.
fn deleting(row: u64) -> serde_json::Value {
    let mut bytes = 1_681_511_377_u32.to_le_bytes().to_vec();
    roaring::RoaringTreemap::from([row]).serialize_into(&mut bytes).unwrap();
    let size = bytes.len();
    bytes.resize(size.next_multiple_of(4), 0);
    json!({"storageType": "i", "pathOrInlineDv": z85::encode(bytes), "sizeInBytes": size, "cardinality": 1})
}

#[test]
fn a_delta_table_with_deletion_vectors_and_column_mapping() {
    let field = |id: u32, name: &str, kind: &str| {
        let mapping = json!({"delta.columnMapping.id": id, "delta.columnMapping.physicalName": format!("col-{id}")});
        json!({"name": name, "type": kind, "nullable": true, "metadata": mapping})
    };
    let schema = json!({"type": "struct", "fields": [field(1, "id", "long"), field(2, "the region", "string")]});
    let features = ["deletionVectors", "columnMapping"];
    let protocol =
        json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features});
    let metadata = json!({
        "id": "t", "format": {"provider": "parquet", "options": {}}, "schemaString": schema.to_string(),
        "partitionColumns": ["the region"],
        "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "2"},
    });
    let data = parquet(&batch([("col-1", typed(["1", "2", "3"], DataType::Int64))]), Compression::SNAPPY);
    let mut add = json!({
        "path": "x/a.parquet", "partitionValues": {"col-2": "eu"}, "size": data.len(), "modificationTime": 0, "dataChange": true,
    });
    let first =
        format!("{}\n{}\n{}", json!({"protocol": protocol}), json!({"metaData": metadata}), json!({"add": add}));
    add["deletionVector"] = deleting(1);
    let second = format!("{}\n{}", json!({"remove": {"path": "x/a.parquet", "dataChange": true}}), json!({"add": add}));
    for storage in [Storage::Disk, Storage::S3] {
        let sandbox = Sandbox::on(storage);
        configure(&sandbox, "raw", "", "", CHECK);
        sandbox.put("raw/x/a.parquet", &data).put("raw/_delta_log/00000000000000000000.json", &first);
        sandbox.ok("snapshot --as-of 2026-01-01");
        sandbox.put("raw/_delta_log/00000000000000000001.json", &second).ok("snapshot --as-of 2026-01-02");
        let expected = ["long string timestamp", "1,eu,", "2,eu,2026-01-02 00:00:00", "3,eu,"];
        assert_eq!(applied(&sandbox, "id,the region,dbt_valid_to"), expected);
        assert_eq!(sandbox.commits("t"), 2);
    }
}

#[test]
fn pages_too_large_for_the_memory_limit_give_the_same_rows() {
    let rows = 0..140_000_i64;
    let notes = rows.clone().map(|id| (id % 7 > 0).then(|| format!("{id:0>450}")));
    let extract = batch([
        ("id", Arc::new(arrow::array::Int64Array::from_iter_values(rows)) as ArrayRef),
        ("note", Arc::new(notes.collect::<arrow::array::StringArray>())),
    ]);
    let one_page = parquet::file::properties::WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_data_page_size_limit(1 << 30)
        .set_data_page_row_count_limit(usize::MAX);
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(Vec::new(), extract.schema(), Some(one_page.build())).unwrap();
    writer.write(&extract).unwrap();
    let sandbox = Sandbox::new();
    let bytes = writer.into_inner().unwrap();
    sandbox.snapshot("t", "{as_of}.parquet", "unique_key: id, strategy: check, check_cols: all");
    sandbox.put("2026-01-01.parquet", &bytes).ok("snapshot --memory-limit 256MB").prints("140000 new");
    sandbox.put("2026-01-02.parquet", &bytes).ok("snapshot --memory-limit 8GB").prints("0 new, 0 changed");
}

#[test]
fn a_footer_without_a_count_of_rows_or_with_a_dictionary_at_offset_0_is_read() {
    use parquet::file::metadata::{ParquetMetaDataReader, ParquetMetaDataWriter};
    let properties = parquet::file::properties::WriterProperties::builder().set_dictionary_enabled(false).build();
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), orders().schema(), Some(properties)).unwrap();
    let mut file = writer.write(&orders()).and_then(|()| writer.into_inner()).unwrap();
    let mut footer =
        ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(file.clone())).unwrap().into_builder();
    let mut groups = footer.take_row_groups();
    for chunk in groups[0].columns_mut() {
        *chunk = chunk.clone().into_builder().set_dictionary_page_offset(Some(0)).build().unwrap();
    }
    let body = file.len();
    ParquetMetaDataWriter::new(&mut file, &footer.set_row_groups(groups).build()).finish().unwrap();
    // In Thrift, the count is a field of type i64 that holds 2, just before a list of one row group.
    let count = file[body..].windows(4).position(|bytes| bytes == [0x16, 4, 0x19, 0x1c]).unwrap();
    file[body + count + 1] = 0;
    let sandbox = series("", "");
    sandbox.put("raw/2026-01-01/a.parquet", file);
    assert_eq!(applied(&sandbox, "id,total"), ["long decimal(9,2)", "1,1.50", "2,20.00"]);
}

#[test]
fn bigquerys_bignumeric_in_avro_is_text() {
    let rows = batch([("id", typed(["1"], DataType::Int64)), ("n", typed(["1.5"], DataType::Decimal256(76, 38)))]);
    let mut file = avro(&rows);
    let precision = file.windows(14).position(|bytes| bytes == br#""precision":76"#).unwrap();
    file[precision + 13] = b'7';
    let sandbox = series("", "");
    sandbox.put("raw/2026-01-01/000000000000.avro", file);
    assert_eq!(applied(&sandbox, "n"), ["string".to_owned(), format!("1.5{}", "0".repeat(37))]);
}
