//! What Debezium writes in place of a large value that an update left unchanged, since Postgres's log does not repeat it.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use itertools::Itertools;

pub const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// As text; as bytes in JSON without a schema; in an array of UUIDs; and in an `hstore`.
const SPELLINGS: [&str; 4] = [
    PLACEHOLDER,
    "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    "b68a35a7-17ad-35b3-af2a-ae46edb4545a",
    r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#,
];

pub fn may_hold_placeholder(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8View | DataType::BinaryView | DataType::List(_))
}

/// The rows of a column that hold the placeholder.
pub fn placeholders(values: &ArrayRef) -> Vec<usize> {
    match values.data_type() {
        DataType::Utf8View => {
            let texts = values.as_string_view();
            // A view holds its value's length and first four bytes, so nearly no value need be read.
            let start = |text: &str| {
                text.len() as u64
                    | u64::from(u32::from_le_bytes(*text.as_bytes().first_chunk().unwrap_or(&[0; 4]))) << 32
            };
            let starts = SPELLINGS.map(start);
            let alike = texts
                .views()
                .iter()
                .positions(|view| starts.iter().fold(false, |any, start| any | (*start == *view as u64)));
            alike.filter(|row| texts.is_valid(*row) && SPELLINGS.contains(&texts.value(*row))).collect()
        }
        DataType::BinaryView => {
            values.as_binary_view().iter().positions(|bytes| bytes == Some(PLACEHOLDER.as_bytes())).collect()
        }
        DataType::List(_) => {
            let lists = values.as_list::<i32>();
            let alike = lists.offsets().lengths().positions(|length| length == 1 || length == PLACEHOLDER.len());
            alike
                .filter(|row| {
                    lists.is_valid(*row)
                        && is_placeholder_list(
                            lists.values(),
                            lists.value_offsets()[*row] as usize,
                            lists.value_length(*row) as usize,
                        )
                })
                .collect()
        }
        _ => Vec::new(),
    }
}

/// An array of text holds it as its one item, and an array of integers as its bytes.
fn is_placeholder_list(items: &ArrayRef, start: usize, length: usize) -> bool {
    match items.data_type() {
        DataType::Utf8 => length == 1 && SPELLINGS.contains(&items.as_string::<i32>().value(start)),
        DataType::Binary => length == 1 && items.as_binary::<i32>().value(start) == PLACEHOLDER.as_bytes(),
        integer if integer.is_integer() && length > 1 => {
            let numbers = arrow::compute::cast(&items.slice(start, length), &DataType::Int64);
            let bytes = PLACEHOLDER.bytes().map(|byte| Some(byte.into()));
            numbers.is_ok_and(|numbers| numbers.as_primitive::<Int64Type>().iter().eq(bytes))
        }
        _ => false,
    }
}
