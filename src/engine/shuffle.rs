//! One task's output, sorted into buckets for the tasks of the next stage.

use bytes::Bytes;

use crate::model::Result;
use crate::storage::{Kept, Scratch};

pub struct Buckets(pub Vec<Vec<u8>>);

impl Buckets {
    pub fn new(count: usize, expected_bytes: usize) -> Self {
        let each = expected_bytes / count.max(1);
        Self((0..count).map(|_| Vec::with_capacity(each + each / 4)).collect())
    }

    /// The bucket of a key. It takes bits of the hash that a hash table within the bucket does not use.
    #[inline]
    pub fn of_hash(&mut self, hash: u64) -> &mut Vec<u8> {
        let bucket = (u64::from((hash >> 24) as u32) * self.0.len() as u64) >> 32;
        &mut self.0[bucket as usize]
    }

    pub fn finish(self, scratch: &Scratch) -> Result<ShuffleBlock> {
        let mut end = 0;
        let ends = std::iter::once(0).chain(self.0.iter().map(Vec::len)).map(|length| {
            end += length;
            end
        });
        Ok(ShuffleBlock { bounds: ends.collect(), bytes: scratch.keep(self.0.concat().into())? })
    }
}

pub struct ShuffleBlock {
    bytes: Kept,
    bounds: Vec<usize>,
}

impl ShuffleBlock {
    pub fn buckets(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn size(&self, bucket: usize) -> usize {
        self.bounds[bucket + 1] - self.bounds[bucket]
    }

    pub fn read(&self, bucket: usize) -> Result<Bytes> {
        if self.size(bucket) == 0 {
            Ok(Bytes::new())
        } else {
            self.bytes.read(self.bounds[bucket]..self.bounds[bucket + 1])
        }
    }
}
