//! Which extract opened or closed a version, where the time of that edit does not show it.
//!
//! An extract's edits nearly all lie after the time of the extract before it, and no later than its own. Each of the others
//! gets a note. A note names its version by key and time, so it holds wherever another engine moves the row.

use serde::{Deserialize, Serialize};

use crate::model::{Micros, Result};
use crate::scd::could_be_cut_to;
use crate::storage::{Kept, Scratch};

pub const NOTE_BYTES: usize = 16;
const OPENS: u64 = 1;
const CLOSES: u64 = 2;
const FLAGS: u64 = OPENS | CLOSES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EditNote {
    /// Some of the key's digest, with the [`FLAGS`] in its lowest bits.
    key: u64,
    pub time: Micros,
}

/// One end of a version.
#[derive(Clone, Copy)]
pub enum Bound {
    Start,
    End,
}

/// As much of a key's digest as a note has.
pub fn short_digest(digest: u128) -> u64 {
    digest as u64 & !FLAGS
}

impl EditNote {
    /// What an erasure leaves of a note.
    const BLANK: Self = Self { key: 0, time: 0 };

    pub fn new(digest: u128, time: Micros, opens: bool, closes: bool) -> Self {
        Self { key: short_digest(digest) | if opens { OPENS } else { 0 } | if closes { CLOSES } else { 0 }, time }
    }

    pub fn short_digest(self) -> u64 {
        self.key & !FLAGS
    }

    pub fn is_blank(self) -> bool {
        self == Self::BLANK
    }

    pub fn closes(self) -> bool {
        self.key & CLOSES != 0
    }

    /// The same edit of the key with this digest, or a blank for none.
    pub fn of_key(self, digest: Option<u128>) -> Self {
        digest.map_or(Self::BLANK, |digest| Self { key: short_digest(digest) | self.key & FLAGS, ..self })
    }

    pub fn write_all(notes: impl Iterator<Item = Self>) -> Vec<u8> {
        notes.flat_map(|note| [note.key.to_le_bytes(), note.time.to_le_bytes()]).collect::<Vec<_>>().into_flattened()
    }

    pub fn keep_all(notes: &[Self], scratch: &Scratch) -> Result<Kept> {
        scratch.keep(Self::write_all(notes.iter().copied()).into())
    }

    pub fn read_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        let notes = bytes.as_chunks::<8>().0.as_chunks::<2>().0.iter();
        notes.map(|[key, time]| Self { key: u64::from_le_bytes(*key), time: Micros::from_le_bytes(*time) })
    }
}

/// Notes that can be looked up by version.
pub struct EditNotes {
    /// In the order of their keys.
    notes: Vec<EditNote>,
    /// Ascending.
    times: Vec<Micros>,
    has_cut_times: bool,
}

impl EditNotes {
    /// With `has_cut_times`, the table may hold a note's time only to the millisecond.
    pub fn new(mut notes: Vec<EditNote>, has_cut_times: bool) -> Self {
        notes.sort_unstable_by_key(|note| note.key);
        let mut times: Vec<_> = notes.iter().map(|note| note.time).collect();
        times.sort_unstable();
        times.dedup();
        Self { notes, times, has_cut_times }
    }

    pub fn earliest(&self) -> Option<Micros> {
        self.times.first().copied()
    }

    fn fits(&self, noted: Micros, stored: Micros) -> bool {
        noted == stored || self.has_cut_times && could_be_cut_to(noted, stored)
    }

    /// False if no note has this time, which spares reading the version's key.
    pub fn has_time(&self, stored: Micros) -> bool {
        let least = if self.has_cut_times && stored % 1000 == 0 { stored.saturating_sub(500) } else { stored };
        let next = self.times.get(self.times.partition_point(|time| *time < least));
        next.is_some_and(|time| self.fits(*time, stored))
    }

    /// The exact time of the edit that gave a version one of its bounds, if that edit has a note.
    pub fn find(&self, digest: u128, bound: Bound, stored: Micros) -> Option<Micros> {
        let key = short_digest(digest);
        let flag = match bound {
            Bound::Start => OPENS,
            Bound::End => CLOSES,
        };
        let from_key = self.notes[self.notes.partition_point(|note| note.key < key)..].iter();
        let mut of_key = from_key.take_while(|note| note.short_digest() == key);
        of_key.find(|note| note.key & flag != 0 && self.fits(note.time, stored)).map(|note| note.time)
    }
}
