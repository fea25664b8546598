//! State that grows: a byte string that is only appended to, kept in immutable files that a property names.
//!
//! Each save merges the newest files while they are no more than twice its size. So there are few files, and a byte is
//! rewritten only a logarithmic number of times.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::STATE_FOLDER;
use crate::model::{Error, Result};
use crate::storage::Place;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Journal {
    segments: Vec<Segment>,
    /// Appended since the last commit.
    #[serde(skip)]
    unsaved: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Segment {
    id: uuid::Uuid,
    size: usize,
    checksum: String,
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

impl Segment {
    fn path(&self) -> String {
        format!("{STATE_FOLDER}/{}.journal", self.id)
    }

    fn read(&self, table: &Place) -> Result<bytes::Bytes> {
        let place = table.join(&self.path());
        place.read()?.filter(|bytes| checksum(bytes) == self.checksum).ok_or_else(|| {
            Error::refused(format!("{place}, a part of the table's ledger, is missing or damaged")).hint(
                "nothing was written; restore the file from a backup, or `lakesnap rollback` to a version before it",
            )
        })
    }
}

impl Journal {
    pub fn read(&self, table: &Place) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for segment in &self.segments {
            bytes.extend_from_slice(&segment.read(table)?);
        }
        bytes.extend_from_slice(&self.unsaved);
        Ok(bytes)
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.unsaved.extend_from_slice(bytes);
    }

    pub(super) fn files(&self) -> Vec<String> {
        self.segments.iter().map(Segment::path).collect()
    }

    pub(super) fn save(&mut self, table: &Place) -> Result<()> {
        let mut bytes = std::mem::take(&mut self.unsaved);
        if bytes.is_empty() {
            return Ok(());
        }
        while let Some(last) = self.segments.pop_if(|last| last.size <= 2 * bytes.len()) {
            bytes = [&last.read(table)?, bytes.as_slice()].concat();
        }
        let segment = Segment { id: uuid::Uuid::new_v4(), size: bytes.len(), checksum: checksum(&bytes) };
        // The name is new, so "already there" can only be a retry meeting its own write.
        table.join(&segment.path()).put_new(bytes.into())?;
        self.segments.push(segment);
        Ok(())
    }
}
