//! What the match needs to know about keys beyond their versions. Keys appear only as digests.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Plan;
use crate::model::{Micros, Result};
use crate::storage::Place;
use crate::table::Journal;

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
    pub fn append_to(&self, journal: &mut Journal) {
        journal.append(&self.digest.to_le_bytes());
        journal.append([self.time.to_le_bytes(), self.shown.to_le_bytes()].as_flattened());
    }
}

/// The latest note of each key in a journal.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KeyNotes(HashMap<u128, KeyNote>);

impl KeyNotes {
    pub fn read(journal: &Journal, table: &Place) -> Result<Self> {
        let bytes = journal.read(table)?;
        let notes = bytes.as_chunks::<16>().0.as_chunks::<2>().0.iter().map(|[digest, times]| {
            let (digest, times) = (u128::from_le_bytes(*digest), u128::from_le_bytes(*times));
            (digest, KeyNote { digest, time: times as Micros, shown: (times >> 64) as Micros })
        });
        Ok(Self(notes.collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn get(&self, plan: &Plan, key: &[u8]) -> Option<&KeyNote> {
        if self.0.is_empty() { None } else { self.0.get(&plan.key_digest(key)) }
    }
}
