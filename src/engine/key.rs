//! Keys as bytes: the text of each part, so that equal values are equal bytes and ids can be made from them.
//!
//! The two marker bytes never occur in UTF-8.

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::{DataType, Date32Type, Int64Type, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

use crate::columnar::fingerprint::mix;
use crate::model::{Result, time};
use crate::values::mask::without_trailing_zeros;

const SEPARATOR: u8 = 0xFF;
const NULL: u8 = 0xFE;

/// The keys of one batch.
#[derive(Default)]
pub struct EncodedKeys {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

enum Part<'a> {
    Integer(&'a [i64]),
    Text(&'a StringViewArray),
    Time(&'a [i64]),
    Date(&'a [i32]),
    Other(ArrayFormatter<'a>),
}

impl EncodedKeys {
    /// Replaces the keys with those that these columns spell.
    pub fn fill(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let plain = columns.iter().map(|column| match column.data_type() {
            DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Timestamp(TimeUnit::Microsecond, _) => {
                arrow::compute::cast(column, &DataType::Int64)
            }
            // Adding zero makes the two zeros one.
            float if float.is_floating() => {
                let zero = arrow::compute::cast(&arrow::array::Int8Array::from(vec![0]), float)?;
                arrow::compute::kernels::numeric::add(column, &arrow::array::Scalar::new(zero))
            }
            _ => Ok(column.clone()),
        });
        let plain = plain.collect::<Result<Vec<_>, _>>()?;
        let options = FormatOptions::new();
        let parts = plain.iter().zip(columns).map(|(values, column)| {
            let part = match (column.data_type(), values.data_type()) {
                (DataType::Timestamp(..), DataType::Int64) => Part::Time(values.as_primitive::<Int64Type>().values()),
                (_, DataType::Int64) => Part::Integer(values.as_primitive::<Int64Type>().values()),
                (_, DataType::Utf8View) => Part::Text(values.as_string_view()),
                (_, DataType::Date32) => Part::Date(values.as_primitive::<Date32Type>().values()),
                _ => Part::Other(ArrayFormatter::try_new(values, &options)?),
            };
            Ok((part, values.nulls().filter(|nulls| nulls.null_count() > 0)))
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;

        let out = &mut self.bytes;
        let mut digits = itoa::Buffer::new();
        out.clear();
        self.ends.clear();
        for row in 0..columns.first().map_or(0, |column| column.len()) {
            for (index, (part, nulls)) in parts.iter().enumerate() {
                if index > 0 {
                    out.push(SEPARATOR);
                }
                match part {
                    _ if nulls.is_some_and(|nulls| nulls.is_null(row)) => out.push(NULL),
                    Part::Integer(values) => append(out, digits.format(values[row]).as_bytes()),
                    Part::Text(values) => append(out, values.value(row).as_bytes()),
                    Part::Time(values) => time::write(out, values[row]),
                    Part::Date(values) => time::write_date(out, values[row].into()),
                    Part::Other(values) => out.extend_from_slice(values.value(row).try_to_string()?.as_bytes()),
                }
            }
            self.ends.push(out.len());
        }
        Ok(())
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> &[u8] {
        &self.bytes[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }
}

/// Two words that hold every byte of a key of 4 to 16 bytes. Most keys are that short, and calls to copy, compare or
/// hash them would cost more than the work itself.
#[inline(always)]
fn words(key: &[u8]) -> Option<(u64, u64)> {
    match key.len() {
        4..8 => Some((u32::from_le_bytes(*key.first_chunk()?).into(), u32::from_le_bytes(*key.last_chunk()?).into())),
        8..=16 => Some((u64::from_le_bytes(*key.first_chunk()?), u64::from_le_bytes(*key.last_chunk()?))),
        _ => None,
    }
}

#[inline(always)]
pub fn hash(key: &[u8]) -> u64 {
    match words(key) {
        Some((first, last)) => mix(mix(first ^ (key.len() as u64) << 56) ^ last),
        None => xxhash_rust::xxh3::xxh3_64(key),
    }
}

#[inline(always)]
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && words(a).map_or_else(|| a == b, |known| Some(known) == words(b))
}

#[inline(always)]
pub fn append(out: &mut Vec<u8>, key: &[u8]) {
    let Some((first, last)) = words(key) else { return out.extend_from_slice(key) };
    let end = out.len() + key.len();
    out.extend_from_slice(&first.to_le_bytes());
    out.truncate(end - if key.len() < 8 { 4 } else { 8 });
    out.extend_from_slice(&last.to_le_bytes());
    out.truncate(end);
}

/// Stands for a key in the table's journals, which must not hold the key itself. It survives the widening of a part:
/// `1.50` counts as `1.5`, and a midnight as its date.
pub fn digest<'a>(key: &[u8], types: impl Iterator<Item = &'a DataType>) -> u128 {
    let parts = parts(key).zip(types).map(|(part, data_type)| in_digest(part, data_type));
    match parts.exactly_one() {
        Ok(part) => xxh3_128(part),
        Err(parts) => xxh3_128(&parts.collect::<Vec<_>>().join(&SEPARATOR)),
    }
}

pub fn in_digest<'a>(part: &'a [u8], data_type: &DataType) -> &'a [u8] {
    match data_type {
        _ if data_type.is_numeric() && !data_type.is_integer() => without_trailing_zeros(part),
        _ if data_type.is_temporal() => part.strip_suffix(b" 00:00:00").unwrap_or(part),
        _ => part,
    }
}

pub fn parts(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|byte| *byte == SEPARATOR)
}

pub fn joined(parts: &[Vec<u8>]) -> Vec<u8> {
    parts.join(&SEPARATOR)
}

/// Whether every part is NULL.
#[inline]
pub fn is_null(key: &[u8]) -> bool {
    key.first() == Some(&NULL) && parts(key).all(|part| part == [NULL])
}

/// Appends the parts as ids spell them: joined by `|`, with NULL as empty.
#[inline]
pub fn write_for_id(out: &mut Vec<u8>, key: &[u8]) {
    if key.is_ascii() {
        return append(out, key);
    }
    out.extend(key.iter().filter(|byte| **byte != NULL).map(|&byte| if byte == SEPARATOR { b'|' } else { byte }));
}

/// `region=eu, id=7`.
pub fn describe(key: &[u8], names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let parts = parts(key).zip(names).map(|(part, name)| match part {
        [NULL] => format!("{name}=NULL"),
        _ => format!("{name}={}", String::from_utf8_lossy(part).chars().take(200).collect::<String>()),
    });
    itertools::join(parts, ", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_a_key_of_any_length_counts() {
        for length in 0..20 {
            let key: Vec<u8> = (1..=length).collect();
            let mut copy = vec![0];
            append(&mut copy, &key);
            assert!(copy[0] == 0 && copy[1..] == key && is_same(&key, &copy[1..]) && !is_same(&key, &copy));
            for changed in 0..key.len() {
                let mut other = key.clone();
                other[changed] = 0;
                assert!(!is_same(&key, &other) && hash(&key) != hash(&other));
            }
        }
    }
}
