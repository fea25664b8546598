//! `dbt_scd_id`: the MD5, in hex, of a key or an earlier id, a `|` and a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewBuilder};
use md5::{Digest, Md5};

use crate::engine::key;
use crate::model::{Micros, time};

/// Collects the ids of one batch.
pub struct Ids {
    ids: StringViewBuilder,
    text: Vec<u8>,
}

impl Ids {
    pub fn with_capacity(rows: usize) -> Self {
        Self {
            ids: StringViewBuilder::with_capacity(rows).with_fixed_block_size(32 * rows.max(1) as u32),
            text: Vec::new(),
        }
    }

    /// The id of what starts at `start` and has this key, or follows the version with this id.
    pub fn make(&mut self, key: &[u8], start: Micros) -> [u8; 32] {
        self.text.clear();
        key::write_for_id(&mut self.text, key);
        self.text.push(b'|');
        time::write(&mut self.text, start);
        let digest = Md5::digest(&self.text);
        std::array::from_fn(|index| b"0123456789abcdef"[usize::from(digest[index / 2] >> (4 - index % 2 * 4) & 15)])
    }

    pub fn push(&mut self, key: &[u8], start: Micros) {
        let id = self.make(key, start);
        self.ids.append_value(str::from_utf8(&id).unwrap_or_default());
    }

    pub fn finish(mut self) -> ArrayRef {
        Arc::new(self.ids.finish())
    }
}
