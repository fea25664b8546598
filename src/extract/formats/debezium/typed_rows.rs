//! Debezium's events in Avro or Parquet, written as the JSON that they would have been.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef};
use arrow::error::ArrowError;
use arrow::json::WriterBuilder;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::schema::Kind;
use crate::extract::part::{Numbering, Part};
use crate::extract::read_context::ReadContext;
use crate::extract::text::Block;
use crate::model::Result;

/// `avro_schema` is the one that the file was written with, as JSON.
pub fn read_batches(
    name: &str,
    avro_schema: Option<&str>,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    context: &ReadContext,
) -> Result<Vec<Part>> {
    let origin = context.origin(name);
    let schema = avro_schema.and_then(|schema| serde_json::from_str(schema).ok());
    let schema = schema.map(|schema| Kind::of_avro(&schema, &mut HashMap::new(), 0));
    let mut parts = Vec::new();
    let mut line = 1;
    for batch in batches {
        let batch = batch?;
        let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(AsConnectWrites));
        let mut writer = builder.build::<_, LineDelimited>(Vec::new());
        writer.write(&batch)?;
        writer.finish()?;
        parts.extend(super::parse_with(Block { text: writer.into_inner(), line }, schema.as_ref(), &origin, context)?);
        line += batch.num_rows() as u64;
    }
    for Part { numbering: Numbering::Consecutive(noun, ..) | Numbering::Listed(noun, ..), .. } in &mut parts {
        *noun = "row";
    }
    Ok(parts)
}

/// Arrow would write bytes in hex, and NaN as NULL.
#[derive(Debug)]
struct AsConnectWrites;

impl EncoderFactory for AsConnectWrites {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            float if float.is_floating() => Box::new(Floats(arrow::compute::cast(array, &DataType::Utf8)?)),
            bytes if bytes.is_binary() => Box::new(Base64(arrow::compute::cast(array, &DataType::Binary)?)),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

struct Floats(ArrayRef);

impl Encoder for Floats {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = self.0.as_string::<i32>().value(row);
        let quote = if text.ends_with(|last: char| last.is_ascii_digit()) { "" } else { "\"" };
        _ = write!(out, "{quote}{text}{quote}");
    }
}

struct Base64(ArrayRef);

impl Encoder for Base64 {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        _ = write!(out, "\"{}\"", BASE64_STANDARD.encode(self.0.as_binary::<i32>().value(row)));
    }
}
