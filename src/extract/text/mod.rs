//! What the text formats share: blocks of whole records, parsed on all cores into cells.

mod blocks;
mod cells;

pub use blocks::{Block, Blocks, not_text};
pub use cells::{Cell, Cells, numbering};

/// A user's value in backticks, cut short, with nothing in it that a terminal would act on.
pub fn quoted(value: &str) -> String {
    const SHOWN: usize = 80;
    let plain = |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    let shown: String = value.chars().take(SHOWN).map(plain).collect();
    format!("`{shown}{}`", if value.chars().nth(SHOWN).is_some() { "..." } else { "" })
}

/// The position of the first of some bytes, at or after `from`, or the length of `text`.
///
/// Fields are a few bytes long, too short for `memchr` to earn its set-up, so this looks at a word at a time.
#[inline(always)]
pub fn find<const N: usize>(text: &[u8], mut from: usize, wanted: [u8; N]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(word) = text.get(from..).and_then(<[u8]>::first_chunk) {
        let zeros = wanted.iter().fold(0, |zeros, byte| {
            let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(*byte));
            zeros | (differences.wrapping_sub(ONES) & !differences & (ONES << 7))
        });
        if zeros != 0 {
            return from + zeros.trailing_zeros() as usize / 8;
        }
        from += 8;
    }
    (from..text.len()).find(|at| wanted.contains(&text[*at])).unwrap_or(text.len())
}
