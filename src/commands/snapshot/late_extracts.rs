//! The extracts of a series that the table should have and has not: those that came late, grew, or were rewritten.

use std::collections::HashMap;

use itertools::Itertools;

use super::definition::leaves;
use super::half_uploads;
use super::pending_extracts::{Pending, Queue};
use super::rebuild_guard::Inputs;
use crate::context::Context;
use crate::model::secrets::scrub;
use crate::model::{Error, ExtractKind, Micros, OnLateData, Result, Snapshot, counted, time};
use crate::storage::StorePath;
use crate::table::{Applied, State};

const EXAMPLES: usize = 3;

/// How the extracts up to the table's time compare with its ledger.
#[derive(Default)]
pub struct LateExtracts {
    /// Each one's time, and what happened to it in words. Oldest first.
    missed: Vec<(Micros, String)>,
    /// The last applied extract, if it is read again and differs.
    last: Option<Last>,
    /// The time of the last extract that cannot be read now.
    unreadable_to: Option<Micros>,
    /// The times and listing hashes of those that were only touched or moved.
    touched: Vec<(Micros, String)>,
}

#[derive(Clone, Copy)]
struct Last {
    as_of: Micros,
    has_only_grown: bool,
}

/// The command that takes in whatever happened from a time on.
pub fn replay_command(snapshot: &Snapshot, from: Micros) -> String {
    format!("`lakesnap replay --from {} --select {}`", time::argument(from), snapshot.name)
}

impl LateExtracts {
    pub fn find(snapshot: &Snapshot, state: &State, table: &StorePath, queue: &Queue) -> Result<Self> {
        let reread = queue.extracts.first().filter(|first| first.is_dated() && Some(first.as_of) == state.as_of);
        let reread = reread.filter(|pending| {
            pending.listing_hash != state.listing_hash && snapshot.rules.extract != ExtractKind::Changes
        });
        let mut found = Self::default();
        if queue.older.is_empty() && reread.is_none() {
            return Ok(found);
        }
        let ledger = state.applied(table)?;
        let ledger: HashMap<_, _> = ledger.iter().map(|applied| (applied.as_of, applied)).collect();
        let is_expected = |as_of| Some(as_of) >= state.skipped_before && Some(as_of) > state.repaired_to;
        for pending in queue.older.iter().chain(reread) {
            let label = &pending.label;
            let Some(applied) = ledger.get(&pending.as_of) else {
                found
                    .missed
                    .extend(is_expected(pending.as_of).then(|| (pending.as_of, format!("{label} arrived late"))));
                continue;
            };
            // Retention rules delete an extract file by file. A rewrite, on the other hand, leaves a newer file.
            let has_shrunk =
                pending.files == 0 || (pending.files < applied.files && pending.written <= applied.written);
            if applied.listing_hash == pending.listing_hash || has_shrunk {
                continue;
            }
            if has_same_bytes(applied, pending) {
                found.touched.push((pending.as_of, pending.listing_hash.clone()));
                continue;
            }
            let has_only_grown = has_only_grown(applied, pending);
            if Some(pending.as_of) == state.as_of {
                found.last = Some(Last { as_of: pending.as_of, has_only_grown });
            }
            // The engine finds whether an extract that is read again has other rows.
            if has_only_grown || reread.is_none_or(|reread| reread.as_of != pending.as_of) {
                let fate = if has_only_grown { "has gained files" } else { "was rewritten" };
                found.missed.push((pending.as_of, format!("{label} {fate}")));
            }
        }
        let looks_whole = |pending| half_uploads::in_listing(pending, &[], snapshot.rules.extract).is_none();
        let from = found.missed.first().map_or(Micros::MAX, |(as_of, _)| *as_of);
        let mut needed = queue.older.iter().filter(|pending| pending.as_of >= from);
        found.unreadable_to =
            needed.rfind(|pending| pending.problem.is_some() || !looks_whole(pending)).map(|pending| pending.as_of);
        Ok(found)
    }

    /// The earliest of the missed extracts that a replay can start from. One that is beyond repair must not hold up later ones.
    fn first_replayable(
        &self,
        snapshot: &Snapshot,
        state: &State,
        table: &StorePath,
        ctx: &Context,
    ) -> Result<Option<Micros>> {
        let mut failure = None;
        let barred = self.missed.partition_point(|(from, _)| {
            if Some(*from) <= self.unreadable_to {
                return true;
            }
            let inputs = Inputs::since(snapshot, state, table, *from, ctx).map_err(|error| failure = Some(error));
            inputs.is_ok_and(|inputs| !inputs.can_be_replayed())
        });
        failure.map_or(Ok(self.missed.get(barred).map(|(from, _)| *from)), Err)
    }

    /// The time to replay from, if the snapshot does so by itself.
    pub fn replay_from(
        &self,
        snapshot: &Snapshot,
        state: &State,
        table: &StorePath,
        ctx: &Context,
    ) -> Result<Option<Micros>> {
        Ok(match snapshot.on_late_data {
            OnLateData::Replay => {
                let missed = self.missed.first().map(|(as_of, _)| *as_of);
                self.first_replayable(snapshot, state, table, ctx)?.or(missed).or(self.last.map(|last| last.as_of))
            }
            OnLateData::Warn => self.last.filter(|last| last.has_only_grown).map(|last| last.as_of),
            OnLateData::Fail => None,
        })
    }

    /// Updates the ledger, so that the extracts which were only touched need not be read again by every run.
    pub fn note_touched(&self, state: &mut State, table: &StorePath) -> Result<()> {
        if self.touched.is_empty() {
            return Ok(());
        }
        let touched: HashMap<_, _> = self.touched.iter().cloned().collect();
        let mut ledger = state.applied(table)?;
        for applied in &mut ledger {
            touched.get(&applied.as_of).into_iter().for_each(|hash| applied.listing_hash.clone_from(hash));
        }
        state.replace_ledger(&ledger)
    }

    /// Warns of the missed extracts, or refuses to go on without them.
    pub fn report(&self, snapshot: &Snapshot, state: &State, table: &StorePath, ctx: &Context) -> Result<()> {
        let Some((from, _)) = self.missed.first() else { return Ok(()) };
        let name = &snapshot.name;
        let count = counted(self.missed.len(), "older extract");
        let examples = self.missed.iter().take(EXAMPLES).map(|(_, words)| words).join("; ");
        let start = self.first_replayable(snapshot, state, table, ctx)?;
        let advice = match start {
            Some(start) if start == *from => format!("{} does", replay_command(snapshot, start)),
            Some(start) => format!("{} takes in those that it can", replay_command(snapshot, start)),
            None => format!("the table keeps what it read up to {}", time::text(state.as_of.unwrap_or_default())),
        };
        if snapshot.on_late_data == OnLateData::Fail {
            let other = if start.is_some() { "" } else { ", so list those dates under `skip` to go on" };
            return Err(Error::refused(format!(
                "the table has not taken in {count} ({examples}), and `on_late_data` is `fail`"
            ))
            .hint(format_args!("nothing was written; {advice}{other}")));
        }
        ctx.warn(format!("snapshot `{name}` has not taken in {count} ({examples}); {advice}"));
        Ok(())
    }
}

/// The warning, if `skip` leaves out extracts that the table has already applied.
pub fn skipped_too_late(
    snapshot: &Snapshot,
    state: &State,
    table: &StorePath,
    ctx: &Context,
) -> Result<Option<String>> {
    let skips = leaves(&snapshot.input).0.iter().any(|source| source.is_series() && !source.options.skip.is_empty());
    if !skips || snapshot.rules.extract == ExtractKind::Changes {
        return Ok(None);
    }
    let skipped = Inputs::since(snapshot, state, table, Micros::MIN + 1, ctx)?.skipped();
    let Some(first) = skipped.first() else { return Ok(None) };
    Ok(Some(format!(
        "snapshot `{}` has already applied {} that `skip` lists ({}); {} takes that back",
        snapshot.name,
        counted(skipped.len(), "extract"),
        skipped.iter().take(EXAMPLES).map(|as_of| time::text(*as_of)).join(", "),
        replay_command(snapshot, *first),
    )))
}

/// In another place, nothing but names and sizes can be compared, since each store makes its ETags in its own way.
fn has_same_bytes(applied: &Applied, now: &Pending) -> bool {
    let known = &applied.provenance;
    let is_moved = scrub(&applied.extract) != scrub(&now.label);
    // Format 1 recorded no names.
    if known.names_hash.is_empty() {
        return is_moved;
    }
    known.names_hash == now.names_hash()
        && (is_moved || now.content_hash().is_some_and(|hash| hash == known.content_hash))
}

/// Whether every file that was applied is still there as it was. A new file may bear any time, or sort anywhere.
fn has_only_grown(applied: &Applied, now: &Pending) -> bool {
    let files = now.dated().flat_map(|listed| &listed.files).collect_vec();
    let last_by_name = applied.files.checked_sub(1).and_then(|last| files.get(last)).map(|file| file.place.to_string());
    let by_time = || now.listing_hash_of(|file| file.version.modified <= applied.written);
    let by_name = || now.listing_hash_of(|file| Some(file.place.to_string()) <= last_by_name);
    now.files > applied.files && (by_time() == applied.listing_hash || by_name() == applied.listing_hash)
}
