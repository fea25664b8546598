//! Comparing the extracts that are there now with the ledger: what a rebuild would gain, and what it would lose.

use std::collections::HashMap;

use itertools::Itertools;

use super::pending::Pending;
use crate::model::{Error, Result, counted, time};
use crate::table::{Applied, Counts, State};

const EXAMPLES: usize = 5;

/// Retention rules delete an extract file by file. A rewrite, on the other hand, leaves a newer file.
pub fn has_shrunk(applied: &Applied, now: &Pending) -> bool {
    now.files < applied.files && now.written <= applied.written
}

/// The warning, if any of the extracts from before the last applied one arrived late or was rewritten.
pub fn missed(name: &str, state: &State, ledger: &[Applied], older: &[Pending]) -> Option<String> {
    let ledger: HashMap<_, _> = ledger.iter().map(|applied| (applied.as_of, applied)).collect();
    let missed = older.iter().filter_map(|pending| match ledger.get(&pending.as_of) {
        None if Some(pending.as_of) >= state.skipped_before => Some(format!("{} arrived late", pending.label)),
        Some(applied) if applied.outline != pending.outline && !has_shrunk(applied, pending) => {
            Some(format!("{} was rewritten", pending.label))
        }
        _ => None,
    });
    let missed = missed.collect_vec();
    let (count, first) = (counted(missed.len(), "older extract"), missed.iter().take(3).join("; "));
    (!missed.is_empty()).then(|| {
        format!(
            "snapshot `{name}` has not taken in {count} ({first}); `lakesnap backfill --rebuild --select {name}` does"
        )
    })
}

/// Refuses to rebuild from an extract that has been rewritten with fewer rows, which it applied with these `counts`.
pub fn refuse_shortened(ledger: &[Applied], pending: &Pending, counts: &Counts) -> Result<()> {
    let rows = |counts: &Counts| counts.new + counts.changed + counts.unchanged;
    let applied = ledger.iter().rfind(|applied| applied.as_of == pending.as_of && !applied.is_log);
    let rewritten = applied.filter(|applied| applied.outline != pending.outline && applied.written <= pending.written);
    match rewritten.map(|applied| rows(&applied.counts)).filter(|before| rows(counts) < *before) {
        None => Ok(()),
        Some(before) => Err(Error::refused(format!(
            "a rebuild would lose history: {} had {} when it was applied, and now has {}",
            pending.label,
            counted(before, "row"),
            rows(counts)
        ))
        .hint(
            "nothing was written; put the whole extract back, or if the rows are meant to go, pass `--allow-deletes`",
        )),
    }
}

/// Refuses a rebuild unless it replays every entry of the ledger, and nothing else is gone.
pub fn refuse_loss(
    ledger: &[Applied],
    is_replayed: impl Fn(&Applied) -> bool,
    also_gone: Option<String>,
) -> Result<()> {
    let gone = ledger.iter().filter(|applied| applied.outline.is_empty() || !is_replayed(applied)).map(|applied| {
        let what = if applied.outline.is_empty() { "the imported history of " } else { "" };
        format!("{}  {what}{}", time::text(applied.as_of), applied.extract)
    });
    let gone = gone.chain(also_gone).collect_vec();
    if gone.is_empty() {
        return Ok(());
    }
    let more = (gone.len() > EXAMPLES).then(|| format!("and {} more", gone.len() - EXAMPLES));
    Err(Error::refused("a rebuild would lose history that came from extracts which are gone, in whole or in part, or out of its range")
        .details(gone.into_iter().take(EXAMPLES).chain(more))
        .hint("nothing was written; put the extracts back, or backfill into a new table by giving the snapshot another `alias`"))
}
