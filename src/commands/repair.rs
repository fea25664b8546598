//! `repair`: give up the journals that are missing or damaged, so that runs can go on. No row changes.

use serde::Serialize;

use super::conflict_retry;
use crate::context::Context;
use crate::model::Result;
use crate::storage::StorePath;
use crate::table::{Applied, Journal, Operation, State, Transaction};

#[derive(Debug, Serialize)]
pub struct Repaired {
    /// What was given up, and what follows from that. Empty if every journal is whole.
    pub lost: Vec<&'static str>,
    /// The commit that was made. There is none in a dry run, or when nothing was lost.
    pub version: Option<u64>,
}

pub fn run(place: &StorePath, dry_run: bool, ctx: &Context) -> Result<Repaired> {
    conflict_retry::on_table(place, |table| {
        let mut transaction = Transaction::update(table, ctx.now)?;
        let lost = drop_damaged(&mut transaction.contents.state, place, ctx)?;
        let mut version = None;
        if !lost.is_empty() && !dry_run {
            version = Some(transaction.commit(Operation::Repair)?.version);
        }
        Ok(Repaired { lost, version })
    })
}

fn drop_damaged(state: &mut State, place: &StorePath, ctx: &Context) -> Result<Vec<&'static str>> {
    let mut lost = Vec::new();
    let has_lost_notes = state.edit_notes.drop_damaged(place)?;
    let has_lost_entries = state.ledger.drop_damaged(place)?;
    if has_lost_entries {
        // A file need not end where a line does.
        let text = state.ledger.read(place)?;
        let entries = text.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice);
        // An entry's columns hold until a later entry says otherwise, and that one may be lost.
        let entries: Vec<_> = entries.map(|applied| Applied { columns: Vec::new(), ..applied }).collect();
        state.replace_ledger(&entries)?;
        state.repaired_to = state.as_of;
        lost.push("entries of the ledger: `log` no longer lists those extracts, and a rebuild compares its result");
    }
    // Only the ledger says whose the notes are.
    if has_lost_notes || has_lost_entries {
        let mut entries = state.applied(place)?;
        entries.iter_mut().for_each(|applied| applied.provenance.notes = None);
        state.replace_ledger(&entries)?;
        state.edit_notes = Journal::default();
        state.noted_after = None;
    }
    if has_lost_notes {
        lost.push(
            "which extract made the changes that came out of order: a rollback or replay to before now may be refused",
        );
    }
    if state.applied_files.drop_damaged(place)? {
        let in_ledger = state.applied(place)?.last().map(|applied| applied.written);
        state.applied_files = Journal::default();
        state.applied_files_lost_to = Some(state.written.or(in_ledger).unwrap_or(ctx.now));
        state.repaired_to = state.as_of;
        lost.push(
            "the list of a change log's applied files: those no newer than the last applied one count as applied",
        );
    }
    if state.applied_file_times.drop_damaged(place)? {
        state.applied_file_times = Journal::default();
        state.repaired_to = state.as_of;
        lost.push("the times at which a change log's files were applied: a rebuild compares its result");
    }
    if state.hidden_events.drop_damaged(place)? | state.hidden_sequences.drop_damaged(place)? {
        lost.push("the times of events that changed no checked column: an older event that arrives late is applied");
    }
    if state.erased_keys.drop_damaged(place)? | state.erasures.drop_damaged(place)? {
        state.repaired_to = state.as_of;
        lost.push("the list of erased keys: erase them again, so that no older extract brings them back");
    }
    Ok(lost)
}
