//! What the match needs to know about keys beyond their versions. Keys appear only as digests.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::CompiledRules;
use crate::model::{Micros, Result};
use crate::storage::StorePath;
use crate::table::Journal;

pub(super) const NOTE_BYTES: usize = 32;

/// Two times about one key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyNote {
    pub digest: u128,
    /// When the key was erased, or when its latest event happened.
    pub time: Micros,
    /// For an event: the time that the key's versions showed. Once they show another, the note is out of date.
    /// For an erasure: the clock.
    pub shown: Micros,
}

impl KeyNote {
    pub fn to_bytes(self) -> [u8; NOTE_BYTES] {
        let mut bytes = [0; NOTE_BYTES];
        bytes[..16].copy_from_slice(&self.digest.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.time.to_le_bytes());
        bytes[24..].copy_from_slice(&self.shown.to_le_bytes());
        bytes
    }

    pub(super) fn read_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks::<16>().0.as_chunks::<2>().0.iter().map(|[digest, times]| {
            let times = u128::from_le_bytes(*times);
            Self { digest: u128::from_le_bytes(*digest), time: times as Micros, shown: (times >> 64) as Micros }
        })
    }
}

/// The latest erasure of each erased key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ErasedKeys(HashMap<u128, KeyNote>);

impl ErasedKeys {
    pub fn read(journal: &Journal, table: &StorePath) -> Result<Self> {
        Ok(Self(KeyNote::read_all(&journal.read(table)?).map(|note| (note.digest, note)).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The time up to which a key's rows are void, in files that were `written` then. An erasure covers what describes an
    /// earlier moment, and whatever was written before it.
    #[inline]
    pub fn until(&self, compiled: &CompiledRules, key: &[u8], written: Micros) -> Option<Micros> {
        let erasure = if self.0.is_empty() { None } else { self.0.get(&compiled.key_digest(key)) }?;
        Some(if written <= erasure.shown { Micros::MAX } else { erasure.time })
    }
}
