//! A 64-bit hash of each row's values. Tables store these, so the function must never change.
//!
//! A row's fingerprint is the sum of its columns' salted hashes, and NULL adds nothing. So the order of columns
//! does not matter, and a new column leaves stored fingerprints valid.

use arrow::array::{Array, AsArray, GenericByteViewArray, downcast_primitive_array};
use arrow::datatypes::{ByteViewType, DataType, Float32Type, Float64Type, ToByteSlice};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::model::{Error, Result, normal_name};

/// The salt of a column or expression.
pub fn salt(name: &str) -> u64 {
    xxh3_64(normal_name(name).as_bytes())
}

/// A bijection, so that two different numbers in one column never collide.
#[inline]
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[inline]
fn mix_wide(value: u128, salt: u64) -> u64 {
    mix(mix(value as u64 ^ salt) ^ (value >> 64) as u64)
}

/// Every NaN is one value, and so are the two zeros.
#[inline]
fn float_bits(value: f64) -> u64 {
    if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() }
}

#[inline]
fn add_each(sums: &mut [u64], array: &dyn Array, hashes: impl Iterator<Item = u64>) {
    match array.nulls().filter(|nulls| nulls.null_count() > 0) {
        None => sums.iter_mut().zip(hashes).for_each(|(sum, hash)| *sum = sum.wrapping_add(hash)),
        Some(nulls) => {
            let mut hashes = hashes;
            for (sums, valid) in sums.chunks_mut(64).zip(nulls.inner().bit_chunks().iter_padded()) {
                for (bit, (sum, hash)) in sums.iter_mut().zip(&mut hashes).enumerate() {
                    *sum = sum.wrapping_add(hash & (valid >> bit & 1).wrapping_neg());
                }
            }
        }
    }
}

fn add_views<T: ByteViewType>(sums: &mut [u64], array: &GenericByteViewArray<T>, salt: u64) {
    let buffers = array.data_buffers();
    // Arrow's format holds up to 12 bytes in the view itself, after their count and padded with zeros.
    let hashes = array.views().iter().map(|&view| match view as u32 as usize {
        0..=12 => mix_wide(view, salt),
        length => {
            let buffer = (view >> 64) as u32 as usize;
            let start = (view >> 96) as usize;
            let bytes = buffers.get(buffer).and_then(|buffer| buffer.get(start..start + length));
            mix(xxh3_64(bytes.unwrap_or_default()) ^ salt)
        }
    });
    add_each(sums, array, hashes);
}

fn hashes_of(array: &dyn Array, salt: u64) -> Result<Vec<u64>> {
    let mut hashes = vec![0; array.len()];
    add(&mut hashes, array, salt)?;
    Ok(hashes)
}

/// Adds one column to its rows' fingerprints.
pub fn add(sums: &mut [u64], array: &dyn Array, salt: u64) -> Result<()> {
    match array.data_type() {
        DataType::Null => {}
        DataType::Utf8View => add_views(sums, array.as_string_view(), salt),
        DataType::BinaryView => add_views(sums, array.as_binary_view(), salt),
        DataType::Utf8 => add(sums, &arrow::compute::cast(array, &DataType::Utf8View)?, salt)?,
        DataType::Binary => add(sums, &arrow::compute::cast(array, &DataType::BinaryView)?, salt)?,
        DataType::Boolean => {
            add_each(sums, array, array.as_boolean().values().iter().map(|v| mix(u64::from(v) ^ salt)))
        }
        DataType::Float32 => {
            let values = array.as_primitive::<Float32Type>().values();
            add_each(sums, array, values.iter().map(|v| mix(float_bits(f64::from(*v)) ^ salt)));
        }
        DataType::Float64 => {
            let values = array.as_primitive::<Float64Type>().values();
            add_each(sums, array, values.iter().map(|v| mix(float_bits(*v) ^ salt)));
        }
        DataType::Struct(fields) => {
            let mut inner = vec![0; array.len()];
            for (field, child) in fields.iter().zip(array.as_struct().columns()) {
                add(&mut inner, child, self::salt(field.name()))?;
            }
            add_each(sums, array, inner.into_iter().map(|hash| mix(hash ^ salt)));
        }
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let items = hashes_of(list.values(), salt)?;
            let rows = list.offsets().windows(2).map(|ends| &items[ends[0] as usize..ends[1] as usize]);
            add_each(sums, array, rows.map(|items| xxh3_64_with_seed(items.to_byte_slice(), salt)));
        }
        DataType::Map(..) => {
            // A sum of the entries, since their order means nothing.
            let map = array.as_map();
            let keys = hashes_of(map.keys(), salt)?;
            let values = hashes_of(map.values(), !salt)?;
            let rows = map.offsets().windows(2).map(|ends| ends[0] as usize..ends[1] as usize);
            let sum = |entries: std::ops::Range<usize>| {
                entries.fold(salt, |sum, entry| sum.wrapping_add(mix(keys[entry] ^ mix(values[entry]))))
            };
            add_each(sums, array, rows.map(|entries| mix(sum(entries))));
        }
        _ => downcast_primitive_array! {
            array => add_each(sums, array, array.values().iter().map(|value| {
                let bytes = value.to_byte_slice();
                let mut wide = [0; 16];
                let length = bytes.len().min(16);
                wide[..length].copy_from_slice(&bytes[..length]);
                let wide = u128::from_le_bytes(wide);
                if length <= 8 { mix(wide as u64 ^ salt) } else { mix_wide(wide, salt) }
            })),
            other => return Err(Error::internal(format!("no fingerprint for the type {other}"))),
        },
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use arrow::array::{Float64Array, Int64Array, Int64Builder, ListArray, MapBuilder, StringBuilder, StringViewArray};
    use arrow::datatypes::Int64Type;
    use itertools::Itertools;

    use super::*;

    fn hashes(array: &dyn Array) -> Vec<u64> {
        hashes_of(array, salt("a")).unwrap()
    }

    #[test]
    fn equal_values_agree_and_null_adds_nothing() {
        let floats = hashes(&Float64Array::from(vec![Some(0.0), Some(-0.0), Some(f64::NAN), Some(-f64::NAN), None]));
        assert_eq!((floats[0], floats[2], floats[4]), (floats[1], floats[3], 0));

        let mut maps = MapBuilder::new(None, StringBuilder::new(), Int64Builder::new());
        for entries in [[("a", 1), ("b", 2)], [("b", 2), ("a", 1)], [("a", 2), ("b", 1)]] {
            for (key, value) in entries {
                maps.keys().append_value(key);
                maps.values().append_value(value);
            }
            maps.append(true).unwrap();
        }
        let maps = hashes(&maps.finish());
        assert!(maps[0] == maps[1] && maps[0] != maps[2]);
    }

    #[test]
    fn lookalikes_differ() {
        let texts =
            StringViewArray::from(vec![None, Some(""), Some("\0"), Some("twelve bytes"), Some("twelve bytes ")]);
        assert!(hashes(&texts).iter().all_unique());
        let lists = [None, Some(vec![]), Some(vec![None]), Some(vec![Some(1), None]), Some(vec![None, Some(1)])];
        assert!(hashes(&ListArray::from_iter_primitive::<Int64Type, _, _>(lists)).iter().all_unique());
        let one = Int64Array::from(vec![1]);
        assert_ne!(hashes_of(&one, salt("a")).unwrap(), hashes_of(&one, salt("b")).unwrap());
    }
}
