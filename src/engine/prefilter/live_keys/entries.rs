//! Rows as the live keys hold them: a change token and a key, in a few words each.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};

use crate::columnar::fingerprint::mix;
use crate::engine::key::EncodedKeys;
use crate::model::Result;

/// Ends a key's text, in which it never occurs. So two keys are equal if they agree in all the words that both have.
const END: u8 = 0xFD;
/// Every row of a batch takes the room of its longest key.
const LONGEST_KEY: usize = 255;

/// The rows of one batch.
#[derive(Default)]
pub struct Entries {
    /// The words of a row: its change token, then its key.
    pub(super) width: usize,
    pub(super) words: Vec<u64>,
    /// The key is one integer, which is held as it is.
    is_integer: bool,
}

impl Entries {
    /// `None` if some key cannot be held.
    pub fn new(key: &[ArrayRef], tokens: &[u64], buffer: &mut EncodedKeys) -> Result<Option<Self>> {
        if let [column] = key
            && column.data_type().is_signed_integer()
        {
            let values = arrow::compute::cast(column, &DataType::Int64)?;
            let pairs = tokens.iter().zip(values.as_primitive::<Int64Type>().values());
            let words = pairs.map(|(token, key)| [*token, *key as u64]).collect::<Vec<_>>().into_flattened();
            return Ok((column.null_count() == 0).then_some(Self { width: 2, words, is_integer: true }));
        }
        buffer.fill(key)?;
        let longest = (0..tokens.len()).map(|row| buffer.get(row).len()).max().unwrap_or(0);
        if longest > LONGEST_KEY {
            return Ok(None);
        }
        let width = longest / 8 + 2;
        let mut words = vec![0; tokens.len() * width];
        for (row, entry) in words.chunks_exact_mut(width).enumerate() {
            let (whole, rest) = buffer.get(row).as_chunks();
            entry[0] = tokens[row];
            entry[1..].iter_mut().zip(whole).for_each(|(word, bytes)| *word = u64::from_le_bytes(*bytes));
            entry[1 + whole.len()] = rest.iter().rfold(END.into(), |word, byte| word << 8 | u64::from(*byte));
        }
        Ok(Some(Self { width, words, is_integer: false }))
    }

    pub(super) fn len(&self) -> usize {
        self.words.len() / self.width
    }

    #[inline(always)]
    pub(super) fn get(&self, row: usize) -> &[u64] {
        &self.words[row * self.width..][..self.width]
    }

    pub(super) fn take(&self, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut words = Vec::with_capacity(rows.len() * self.width);
        rows.for_each(|row| words.extend(self.get(row).iter().copied()));
        Self { words, ..*self }
    }

    /// The key as [`EncodedKeys`] spells it.
    pub(super) fn key_text(&self, row: usize) -> Vec<u8> {
        let key = &self.get(row)[1..];
        match self.is_integer {
            true => itoa::Buffer::new().format(key[0] as i64).into(),
            false => key.iter().flat_map(|word| word.to_le_bytes()).take_while(|byte| *byte != END).collect(),
        }
    }
}

#[inline(always)]
pub(super) fn have_same_key(a: &[u64], b: &[u64]) -> bool {
    a[1] == b[1] && a[2..].iter().zip(&b[2..]).all(|(a, b)| a == b)
}

/// The zeros that pad a key do not count.
#[inline(always)]
pub(super) fn key_hash(entry: &[u64]) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let rest = &entry[2..];
    let used = rest.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
    mix(rest[..used].iter().fold(entry[1], |hash, word| hash.wrapping_mul(ODD).rotate_left(29) ^ word))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringViewArray;

    use super::*;

    fn entries(keys: &[&str]) -> Entries {
        let column = Arc::new(StringViewArray::from(keys.to_vec()));
        Entries::new(&[column], &vec![0; keys.len()], &mut EncodedKeys::default()).unwrap().unwrap()
    }

    #[test]
    fn keys_compare_by_value_whatever_their_batches_widths() {
        let keys = ["", "\0", "1234567", "12345678", "12345678\0", "12345678\0\0\0\0\0\0\0\0", "12345678é"];
        let together = entries(&keys);
        for (key, alone) in keys.map(|key| (key, entries(&[key]))) {
            assert_eq!(alone.key_text(0), key.as_bytes());
            for (row, other) in keys.iter().enumerate() {
                assert_eq!(have_same_key(alone.get(0), together.get(row)), key == *other);
                assert_eq!(key_hash(alone.get(0)) == key_hash(together.get(row)), key == *other);
            }
        }
    }
}
