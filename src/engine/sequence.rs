//! A change log's `sequence_by` and `deduplicate_by` as bytes that are greater for a later event.
//!
//! Tables store these, so the encoding must never change. It goes by a value's digits, and so outlasts a change of its type.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::CompiledRules;
use crate::model::Result;
use crate::values::{calendar, types};

/// Only this much of a sequence counts.
pub const MOST_BYTES: usize = u8::MAX as usize;
const NEGATIVE: u8 = 0x40;
const POSITIVE: u8 = 0x60;
const TEXT: u8 = 0x80;

/// The sequences of one batch.
#[derive(Default)]
pub struct Sequences {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Sequences {
    pub fn of(compiled: &CompiledRules, batch: &RecordBatch) -> Result<Self> {
        let terms =
            compiled.order.iter().map(|(term, options)| Ok((comparable(term.evaluate(batch)?, compiled)?, *options)));
        Self::encode(&terms.collect::<Result<Vec<_>>>()?)
    }

    fn encode(terms: &[(ArrayRef, SortOptions)]) -> Result<Self> {
        use std::fmt::Write;
        let format = FormatOptions::new();
        let formatters = terms.iter().map(|(values, _)| ArrayFormatter::try_new(values, &format));
        let formatters = formatters.collect::<Result<Vec<_>, _>>()?;
        let mut all = Self::default();
        let mut text = String::new();
        for row in 0..terms.first().map_or(0, |(values, _)| values.len()) {
            let out = &mut all.bytes;
            let start = out.len();
            for ((values, options), formatter) in terms.iter().zip(&formatters) {
                if values.is_null(row) {
                    out.push(if options.nulls_first { u8::MAX } else { 0 });
                    continue;
                }
                text.clear();
                match values.data_type() {
                    // Arrow would print an exponent.
                    DataType::Float64 => _ = write!(text, "{}", values.as_primitive::<Float64Type>().value(row) + 0.0),
                    _ => formatter.value(row).write(&mut text)?,
                }
                let term = out.len();
                match postgres_lsn(&text) {
                    _ if values.data_type().is_numeric() => write_number(&text, out),
                    Some(lsn) => write_number(&lsn.to_string(), out),
                    None => out.extend([TEXT].into_iter().chain(text.bytes()).chain([0])),
                }
                if !options.descending {
                    invert(&mut out[term..]);
                }
            }
            // An empty string says that the event has no place in the sequence.
            out.truncate(if out[start..] == [TEXT, 0] { start } else { start + MOST_BYTES });
            all.ends.push(out.len());
        }
        Ok(all)
    }

    /// Empty if the rules have no such terms.
    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        let start = || row.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.ends.get(row).map_or(&[], |end| &self.bytes[start()..*end])
    }
}

/// Times and truth values count as numbers.
fn comparable(values: ArrayRef, compiled: &CompiledRules) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        time if calendar::is_time(time) => {
            let instants = crate::values::cast::lossless(&values, &types::instant(), compiled.zone).unwrap_or(values);
            cast(&instants, &DataType::Int64)?
        }
        DataType::Boolean => cast(&values, &DataType::Int64)?,
        DataType::Float32 => cast(&values, &DataType::Float64)?,
        _ => values,
    })
}

/// Postgres prints a position in its log as `16/B374D848`, without leading zeros.
fn postgres_lsn(text: &str) -> Option<u64> {
    let (high, low) = text.split_once('/')?;
    let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
    Some(half(high)? << 32 | half(low)?)
}

fn write_number(text: &str, out: &mut Vec<u8>) {
    let digits = text.trim_start_matches('-');
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let is_negative = digits.len() < text.len();
    out.push(if is_negative { NEGATIVE } else { POSITIVE });
    let start = out.len();
    out.push(whole.len().min(MOST_BYTES) as u8);
    out.extend(whole.bytes().chain(fraction.trim_end_matches('0').bytes()).chain([0]));
    if is_negative {
        invert(&mut out[start..]);
    }
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringArray;

    use super::*;

    fn encoded(value: &str, data_type: &str, descending: bool) -> Vec<u8> {
        let text: ArrayRef = Arc::new(StringArray::from(vec![value]));
        let values =
            crate::values::cast::lossless(&text, &types::parse_type(data_type).unwrap(), chrono_tz::UTC).unwrap();
        Sequences::encode(&[(values, SortOptions { descending, nulls_first: false })]).unwrap().get(0).to_vec()
    }

    #[test]
    fn values_keep_their_order_across_types() {
        let ascending = [
            ("-10", "int"),
            ("-9.5", "double"),
            ("-9", "decimal(5,2)"),
            ("0", "bigint"),
            ("0.25", "decimal(5,2)"),
            ("9", "int"),
            ("10", "decimal(38,0)"),
            ("0/FFFFFFF", "string"),
            ("0/10000000", "string"),
            ("1e20", "double"),
            ("a", "string"),
            ("ab", "string"),
        ];
        let all = |descending| ascending.map(|(value, data_type)| encoded(value, data_type, descending));
        assert!(all(true).is_sorted_by(|a, b| a < b) && all(false).is_sorted_by(|a, b| a > b));
        assert!(encoded("", "int", true) < all(true)[0]);
        assert_eq!(encoded("7", "int", true), encoded("7", "decimal(9,2)", true));
    }

    #[test]
    fn the_encoding_is_pinned() {
        assert_eq!(encoded("12.5", "double", true), b"\x60\x02125\0");
        assert_eq!([encoded("a", "string", true), encoded("", "string", true)], [&b"\x80a\0"[..], b""]);
    }
}
