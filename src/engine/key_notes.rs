//! What the match needs to know about keys beyond their versions. Keys appear only as digests.

use crate::model::Micros;

pub(super) const NOTE_BYTES: usize = 32;

/// Two times about one key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyNote {
    pub digest: u128,
    /// When the key was erased, or when its latest event happened.
    pub time: Micros,
    /// For an event: the time that the key's versions showed. Once they show another, the note is out of date.
    /// For an erasure of format 1: the clock.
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
