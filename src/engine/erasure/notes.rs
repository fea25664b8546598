//! Taking keys out of the journals that know them by an unsalted digest, or giving them another digest there.

use hashbrown::HashMap;

use crate::engine::edit_notes::short_digest;
use crate::engine::{CompiledRules, EditNote, HiddenEvents};
use crate::model::Result;
use crate::storage::StorePath;
use crate::table::{Journal, State, UncommittedFiles};

/// What becomes of the notes of some keys, by their short digests: another digest, or nothing.
#[derive(Default)]
pub struct KeyNotes(HashMap<u64, Option<u128>>);

impl KeyNotes {
    pub fn dropping(digests: impl Iterator<Item = u128>) -> Self {
        Self(digests.map(|digest| (short_digest(digest), None)).collect())
    }

    /// Drops every note of a table, but for those of the keys that are then [renamed](Self::rename).
    pub fn dropping_all(state: &State, compiled: &CompiledRules, table: &StorePath) -> Result<Self> {
        let mut notes = Self::default();
        state.edit_notes.read_blocks(table, |block| {
            notes.0.extend(EditNote::read_all(&block).map(|note| (note.short_digest(), None)));
            Ok(())
        })?;
        HiddenEvents::visit_keys(state, compiled, table, |digest| _ = notes.0.insert(short_digest(digest), None))?;
        Ok(notes)
    }

    pub fn rename(&mut self, digest: u128, new: impl FnOnce() -> u128) {
        self.0.get_mut(&short_digest(digest)).into_iter().zip([new]).for_each(|(fate, new)| *fate = Some(new()));
    }

    /// Gives the state new journals, where any has such a note.
    pub fn apply(
        &self,
        state: &mut State,
        compiled: &CompiledRules,
        table: &StorePath,
        output: &UncommittedFiles,
    ) -> Result<()> {
        let mut has_edits = false;
        state.edit_notes.read_blocks(table, |block| {
            has_edits |= EditNote::read_all(&block).any(|note| self.0.contains_key(&note.short_digest()));
            Ok(())
        })?;
        if has_edits {
            let mut journal = Journal::default();
            // The ledger counts the notes, so one that is dropped leaves a blank.
            let changed = |note: EditNote| self.0.get(&note.short_digest()).map_or(note, |fate| note.of_key(*fate));
            state.edit_notes.read_blocks(table, |block| {
                journal.append_large(&EditNote::write_all(EditNote::read_all(&block).map(changed)), output)
            })?;
            state.edit_notes = journal;
        }
        let mut has_events = false;
        HiddenEvents::visit_keys(state, compiled, table, |digest| {
            has_events |= self.0.contains_key(&short_digest(digest))
        })?;
        if has_events {
            let fate = |digest| self.0.get(&short_digest(digest)).copied().unwrap_or(Some(digest));
            [state.hidden_events, state.hidden_sequences] =
                HiddenEvents::with_keys(state, compiled, fate, table, output)?;
        }
        Ok(())
    }
}
