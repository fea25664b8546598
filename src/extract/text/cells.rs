//! One column of a parsed block, as positions in its text.

use arrow::array::{NullBufferBuilder, StringArray, UInt32Array};
use arrow::buffer::OffsetBuffer;

use crate::extract::part::Numbering;
use crate::extract::staged_array::Staged;
use crate::model::Result;
use crate::storage::Scratch;

/// Where a value is in its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    start: u32,
    end: u32,
}

impl Cell {
    /// No text has this range.
    pub const NULL: Self = Self { start: u32::MAX, end: u32::MAX };

    #[inline]
    pub fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    #[inline]
    pub fn of(self, text: &[u8]) -> Option<&[u8]> {
        text.get(self.start as usize..self.end as usize)
    }

    #[inline]
    pub fn size(self) -> usize {
        (self.end - self.start) as usize
    }
}

#[derive(Clone, Copy)]
pub struct Cells<'a> {
    pub text: &'a [u8],
    pub cells: &'a [Cell],
    /// Whether some are JSON objects or arrays.
    pub json: bool,
    /// Whether some are JSON strings such as `"3.10"`.
    pub has_quoted_fraction: bool,
}

impl<'a> Cells<'a> {
    pub fn iter(self) -> impl Iterator<Item = Option<&'a [u8]>> {
        self.cells.iter().map(|cell| cell.of(self.text))
    }

    pub fn to_array(self) -> Result<StringArray> {
        // A copy of a fixed length is two instructions, where one of any length is a call.
        const STRIDE: usize = 32;
        let offsets = OffsetBuffer::<i32>::from_lengths(self.cells.iter().map(|cell| cell.size()));
        let total = offsets[self.cells.len()] as usize;
        let mut bytes = Vec::with_capacity(total + STRIDE);
        let mut valid = NullBufferBuilder::new(self.cells.len());
        for cell in self.cells {
            valid.append(*cell != Cell::NULL);
            match self.text.get(cell.start as usize..).and_then(<[u8]>::first_chunk::<STRIDE>) {
                Some(stride) if cell.size() <= STRIDE => {
                    bytes.extend_from_slice(stride);
                    bytes.truncate(bytes.len() - STRIDE + cell.size());
                }
                _ => bytes.extend_from_slice(cell.of(self.text).unwrap_or_default()),
            }
        }
        Ok(StringArray::try_new(offsets, bytes.into(), valid.finish())?)
    }
}

/// The numbering of rows that start these many lines after `base`.
pub fn numbering(noun: &'static str, base: u64, lines: Vec<u32>, scratch: &Scratch) -> Result<Numbering> {
    Ok(if lines.is_sorted_by(|a, b| a + 1 == *b) {
        Numbering::Consecutive(noun, base + u64::from(lines.first().copied().unwrap_or(0)))
    } else {
        Numbering::Listed(noun, base, Staged::new(&UInt32Array::from(lines), scratch)?)
    })
}
