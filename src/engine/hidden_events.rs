//! The events of a change log that left no version, at one note for each key.
//!
//! A late event must not undo a delete, or a later event that changed no checked column. So the later one's time is kept in
//! one journal, and its sequence in another.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::CompiledRules;
use super::key_journal::{self, HEAD_BYTES, KeyJournal, NoteSize};
use super::key_notes::{KeyNote, NOTE_BYTES};
use crate::model::{Micros, Result};
use crate::scd::change_log::{Hidden, HiddenEvent};
use crate::storage::{Kept, Scratch, StorePath};
use crate::table::{Journal, State, UncommittedFiles};

const TIME_NOTE: NoteSize = |_| Some(NOTE_BYTES);
/// A byte gives the length of the sequence that follows it.
const SEQUENCE_NOTE: NoteSize = |note| Some(HEAD_BYTES + 1 + usize::from(*note.get(HEAD_BYTES)?));

pub struct HiddenEvents {
    times: KeyJournal,
    sequences: KeyJournal,
}

/// The notes that some keys add to each journal.
#[derive(Default, Serialize, Deserialize)]
pub struct NewNotes<T = Vec<u8>> {
    times: T,
    sequences: T,
}

impl Default for HiddenEvents {
    fn default() -> Self {
        Self { times: KeyJournal::empty(TIME_NOTE), sequences: KeyJournal::empty(SEQUENCE_NOTE) }
    }
}

impl HiddenEvents {
    pub fn read([times, sequences]: [&Journal; 2], table: &StorePath, scratch: &Scratch) -> Result<Self> {
        Ok(Self {
            times: KeyJournal::read(times, TIME_NOTE, table, scratch)?,
            sequences: KeyJournal::read(sequences, SEQUENCE_NOTE, table, scratch)?,
        })
    }

    /// What [`Self::read`] was given.
    pub(super) fn journals(&self) -> [Journal; 2] {
        [self.times.journal.clone(), self.sequences.journal.clone()]
    }

    /// Takes the events from `time` on out of a table's journals.
    pub fn forget_from(
        time: Micros,
        state: &State,
        table: &StorePath,
        output: &UncommittedFiles,
    ) -> Result<[Journal; 2]> {
        let fate = |digest, of_note| (of_note < time).then_some(digest);
        Ok([
            key_journal::rewritten(&state.hidden_events, TIME_NOTE, fate, table, output)?,
            key_journal::rewritten(&state.hidden_sequences, SEQUENCE_NOTE, fate, table, output)?,
        ])
    }

    /// Gives `visit` the digest of each note's key.
    pub(super) fn visit_keys(
        state: &State,
        compiled: &CompiledRules,
        table: &StorePath,
        mut visit: impl FnMut(u128),
    ) -> Result<()> {
        key_journal::visit_digests(&state.hidden_events, TIME_NOTE, table, &mut visit)?;
        key_journal::visit_digests(&state.hidden_sequences, SEQUENCE_NOTE, table, |digest| {
            visit(digest ^ compiled.order_digest)
        })
    }

    /// A table's journals, in which each key has the digest that `fate` gives for its own, or is left out.
    pub(super) fn with_keys(
        state: &State,
        compiled: &CompiledRules,
        fate: impl Fn(u128) -> Option<u128>,
        table: &StorePath,
        output: &UncommittedFiles,
    ) -> Result<[Journal; 2]> {
        let order = compiled.order_digest;
        let of_sequence = |digest: u128, _| fate(digest ^ order).map(|new| new ^ order);
        Ok([
            key_journal::rewritten(&state.hidden_events, TIME_NOTE, |digest, _| fate(digest), table, output)?,
            key_journal::rewritten(&state.hidden_sequences, SEQUENCE_NOTE, of_sequence, table, output)?,
        ])
    }

    pub(super) fn event(&self, digest: u128) -> Result<Option<HiddenEvent>> {
        let note = self.times.get(digest)?.and_then(|note| KeyNote::read_all(&note).next());
        Ok(note.map(|note| HiddenEvent { time: note.time, shown: note.shown }))
    }

    pub(super) fn sequence(&self, digest: u128) -> Result<Option<(Micros, Bytes)>> {
        Ok(self.sequences.get(digest)?.map(|note| (key_journal::time_of(&note), note.slice(HEAD_BYTES + 1..))))
    }

    /// The two journals, with `new` notes added.
    pub fn extended(
        &self,
        new: &[NewNotes<Kept>],
        output: &UncommittedFiles,
        scratch: &Scratch,
    ) -> Result<[Journal; 2]> {
        let (times, sequences): (Vec<_>, Vec<_>) = new.iter().map(|notes| (&notes.times, &notes.sequences)).unzip();
        Ok([self.times.extended(&times, output, scratch)?, self.sequences.extended(&sequences, output, scratch)?])
    }
}

impl NewNotes {
    /// A key has another digest for its sequence, which holds only while the rules for it do.
    pub(super) fn add(&mut self, hidden: Hidden, digest: u128, sequence_digest: u128) {
        if let Some(HiddenEvent { time, shown }) = hidden.event {
            self.times.extend(KeyNote { digest, time, shown }.to_bytes());
        }
        if let Some((time, sequence)) = hidden.sequence {
            self.sequences.extend(sequence_digest.to_le_bytes());
            self.sequences.extend(time.to_le_bytes());
            self.sequences.push(sequence.len() as u8);
            self.sequences.extend_from_slice(sequence);
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.times.extend(other.times);
        self.sequences.extend(other.sequences);
    }

    pub(super) fn keep(self, scratch: &Scratch) -> Result<NewNotes<Kept>> {
        Ok(NewNotes { times: scratch.keep(self.times.into())?, sequences: scratch.keep(self.sequences.into())? })
    }
}
