//! `dbt_scd_id`: the MD5, in hex, of a key or an earlier id, a `|` and a time.

use arrow::array::{StringViewArray, make_view};

use super::md5;
use crate::engine::key;
use crate::model::{Micros, Result, time};

const ID_BYTES: usize = 32;

/// Each pair is a version's key and its start, or the id of the version that a tombstone follows and its own start.
pub fn ids<'a>(pairs: impl Iterator<Item = (&'a [u8], Micros)>) -> Result<StringViewArray> {
    let mut text = Vec::with_capacity(pairs.size_hint().0 * 2 * ID_BYTES);
    let mut bounds = vec![0];
    // Neighbours often start at the same time or on the same day, and spelling those is slow.
    let mut spelt = None;
    let mut ending = vec![b'|'];
    let mut date_end = 0;
    for (key, start) in pairs {
        if spelt != Some(start) {
            let days = start.div_euclid(time::DAY);
            if spelt.replace(start).is_none_or(|before| before.div_euclid(time::DAY) != days) {
                ending.truncate(1);
                time::write_date(&mut ending, days);
                date_end = ending.len();
            }
            ending.truncate(date_end);
            time::write_time_of_day(&mut ending, start);
        }
        key::write_for_id(&mut text, key);
        text.extend_from_slice(&ending);
        bounds.push(text.len());
    }
    let mut digits = Vec::with_capacity(bounds.len() * ID_BYTES);
    md5::hex_digests(&bounds.windows(2).map(|ends| &text[ends[0]..ends[1]]).collect::<Vec<_>>(), &mut digits);
    let views =
        digits.chunks(ID_BYTES).zip((0..).step_by(ID_BYTES)).map(|(id, offset)| make_view(id, 0, offset)).collect();
    Ok(StringViewArray::try_new(views, vec![digits.into()], None)?)
}
