//! A batch takes little memory, however well its file compresses.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;

use super::{Folder, file};

const ROWS: usize = 400;
const VALUE_BYTES: usize = 100_000;

fn documents() -> RecordBatch {
    let values = StringArray::from_iter_values(std::iter::repeat_n("x".repeat(VALUE_BYTES), ROWS));
    RecordBatch::try_from_iter([("v", Arc::new(values) as ArrayRef)]).unwrap()
}

fn parquet(batch: &RecordBatch, properties: WriterProperties) -> Folder {
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(batch).unwrap();
    file("a.parquet", writer.into_inner().unwrap())
}

/// Reads everything, and gives the largest batch's `size`.
fn largest(folder: &Folder, rows: usize, size: impl Fn(&RecordBatch) -> usize) -> usize {
    let extract = folder.open().unwrap();
    let columns: Vec<_> = (0..extract.schema().fields().len()).collect();
    let batches = (0..extract.parts().len()).flat_map(|part| extract.read(part, &columns, None).unwrap());
    let sizes: Vec<_> = batches.map(Result::unwrap).map(|batch| (batch.num_rows(), size(&batch))).collect();
    assert_eq!(sizes.iter().map(|(rows, _)| rows).sum::<usize>(), rows);
    sizes.iter().map(|(_, size)| *size).max().unwrap()
}

#[test]
fn long_values_come_in_small_batches() {
    let batch = documents();
    let delta = WriterProperties::builder().set_dictionary_enabled(false).set_encoding(Encoding::DELTA_BYTE_ARRAY);
    let mut avro = arrow_avro::writer::AvroWriter::new(Vec::new(), batch.schema().as_ref().clone()).unwrap();
    avro.write(&batch).unwrap();
    avro.finish().unwrap();
    let folders =
        [parquet(&batch, WriterProperties::new()), parquet(&batch, delta.build()), file("a.avro", avro.into_inner())];
    for folder in &folders {
        let bytes = largest(folder, ROWS, |batch| batch.column(0).as_string_view().total_buffer_bytes_used());
        assert!(bytes <= 16 << 20, "{bytes}");
    }
}

#[test]
fn many_empty_columns_come_in_small_batches() {
    let rows = 8000;
    let empty = Arc::new(StringArray::new_null(rows)) as ArrayRef;
    let batch = RecordBatch::try_from_iter((0..500).map(|column| (format!("c{column}"), empty.clone()))).unwrap();
    let bytes = largest(&parquet(&batch, WriterProperties::new()), rows, RecordBatch::get_array_memory_size);
    assert!(bytes <= 16 << 20, "{bytes}");
}
