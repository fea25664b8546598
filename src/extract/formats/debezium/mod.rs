//! Debezium's events, as envelopes or flattened, with or without schemas.
//!
//! Each is written again as one flat JSON record, of its row's columns and [three of our own](crate::model::debezium). The
//! JSON reader then types those, so that every format of an event gives the same row.

mod event;
mod schema;
mod typed_rows;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use serde_json::value::RawValue;

use self::event::Event;
use self::schema::Kind;
pub use self::typed_rows::read_batches;
use super::json::{self, invalid};
use crate::extract::part::{Origin, Part};
use crate::extract::read_context::ReadContext;
use crate::extract::text::Block;
use crate::model::{Result, debezium};
use crate::values::types::instant;

/// The text of a block is whole events.
pub fn parse(block: Block, origin: &Arc<Origin>, context: &ReadContext) -> Result<Vec<Part>> {
    parse_with(block, None, origin, context)
}

/// `file_schema` describes the events that bring no schema of their own.
fn parse_with(
    block: Block,
    file_schema: Option<&Kind>,
    origin: &Arc<Origin>,
    context: &ReadContext,
) -> Result<Vec<Part>> {
    let text = &block.text;
    let mut flat = Vec::with_capacity(text.len() / 2);
    let mut types = HashMap::new();
    let mut last_schema: Option<(&str, Kind)> = None;
    file_schema.into_iter().for_each(|schema| schema.add_column_types(&mut types));
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>();
    let mut line = block.line;
    let mut done = 0;
    while let Some(value) = values.next() {
        let start = done + text[done..].iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        let lines_in = |text: &[u8]| memchr::memchr_iter(b'\n', text).count();
        line += lines_in(&text[done..start]) as u64;
        let refusal = |fault: &str| invalid(&origin.name, line, &text[start..], fault);
        let value = value.map_err(|error| refusal(&json::fault_of(&error)))?;
        let mut members = event::members(value).map_err(refusal)?;
        let mut schema = file_schema;
        if let (Some(own), Some(payload)) = (members.get("schema").copied(), members.get("payload")) {
            members = event::members(payload).map_err(refusal)?;
            if last_schema.as_ref().is_none_or(|(last, _)| *last != own.get()) {
                let kind = Kind::of_connect(&serde_json::from_str(own.get()).unwrap_or_default());
                kind.add_column_types(&mut types);
                last_schema = Some((own.get(), kind));
            }
            schema = last_schema.as_ref().map(|(_, kind)| kind);
        }
        // Messages then name the file's own lines.
        flat.resize(flat.len() + lines_in(&text[done..start]), b'\n');
        let written = flat.len();
        if let Some(event) = Event::of(members, schema).map_err(refusal)? {
            event.write(&mut flat).map_err(|fault| refusal(&fault))?;
        }
        done = values.byte_offset();
        flat.resize(flat.len() + lines_in(&text[start..done]).saturating_sub(lines_in(&flat[written..])), b'\n');
        line += lines_in(&text[start..done]) as u64;
    }
    let expect = |name: &str| {
        let expected = context.names.expected(name, 0);
        let own = |data_type| expected.or_typed(data_type).noting(|notes| notes.is_unchecked = true);
        match (name, types.get(name)) {
            (debezium::OPERATION | debezium::POSITION, _) => own(DataType::Utf8View),
            (debezium::TIME, _) => own(instant()),
            (_, Some(data_type)) => expected.or_typed(data_type.clone()),
            _ => expected,
        }
    };
    json::parse_as(Block { text: flat, line: block.line }, &expect, origin, context)
}
