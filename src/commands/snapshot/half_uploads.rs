//! Evidence that an extract is only half uploaded, judged against how the last applied one arrived.
//!
//! Waiting on the clock would hold up jobs that export and then run at once, so nothing here depends on a file's age
//! until there is evidence.

use itertools::Itertools;

use super::definition::leaves;
use super::pending_extracts::Pending;
use crate::context::Context;
use crate::extract::{self, Extract, Listed};
use crate::model::{Error, ExtractKind, Micros, Result, Snapshot, Source, counted, time};
use crate::table::{Applied, Counts, Delivery, SourceDelivery};

/// An extract that looks incomplete is refused once its newest file is this old.
const PATIENCE: Micros = 3600 * time::SECOND;
/// How many extracts show what number of missing keys is usual.
const RECENT_EXTRACTS: usize = 7;
/// Missing keys are unusually many when they are over this number or one in `MANY_DIVISOR`, and this many times the usual.
const MANY_KEYS: u64 = 100;
const MANY_DIVISOR: u64 = 5;
const UNUSUAL_FACTOR: u64 = 5;

/// How one source's extract arrived. `opened` is the extract, once it has been read.
pub fn delivery_of(listed: &Listed, opened: Option<&Extract>) -> SourceDelivery {
    SourceDelivery {
        files: listed.files.len(),
        is_empty: is_empty(listed),
        has_success_file: listed.has_success_file,
        lacks_stated_parts: listed.missing_parts.is_some(),
        unterminated_files: opened.map_or(0, |extract| extract.unterminated().len()),
    }
}

fn is_empty(listed: &Listed) -> bool {
    !listed.files.is_empty() && listed.files.iter().all(|file| file.size() == 0)
}

/// How the last extract arrived, as far as the ledger shows it, and for format 1 the sources.
pub fn from_ledger(snapshot: &Snapshot, ledger: &[Applied], ctx: &Context) -> Result<Delivery> {
    let follow = |before: Delivery, applied: &Applied| after(&before, Vec::new(), &applied.counts);
    let mut delivery = ledger.iter().fold(Delivery::default(), follow);
    let Some(last) = ledger.last() else { return Ok(delivery) };
    if !last.provenance.sources.is_empty() {
        return Ok(Delivery { sources: last.provenance.sources.clone(), ..delivery });
    }
    let (sources, _) = leaves(&snapshot.input);
    for source in &sources {
        let listed = extract::discover(source, &ctx.stores)?;
        let applied = listed.iter().rfind(|listed| listed.as_of.is_some_and(|as_of| as_of <= last.as_of));
        let found = applied.map(|listed| delivery_of(listed, None)).unwrap_or_default();
        // The ledger outlasts the extract, but counts all the sources' files together, and its first entries none.
        let files = if sources.len() == 1 && last.files > 0 { last.files } else { found.files };
        delivery.sources.push(SourceDelivery { files, ..found });
    }
    Ok(delivery)
}

/// The pattern that an applied extract sets.
pub fn after(before: &Delivery, sources: Vec<SourceDelivery>, counts: &Counts) -> Delivery {
    let recent = before.lacked.iter().copied().chain((before.keys > 0).then(|| lacked(before, counts)));
    Delivery { sources, keys: keys(counts), lacked: recent.tail(RECENT_EXTRACTS).collect() }
}

fn keys(counts: &Counts) -> u64 {
    counts.new + counts.changed + counts.unchanged
}

/// How many keys of the extract before this one lacks. Where deletes are ignored, a key that returns hides one.
fn lacked(before: &Delivery, counts: &Counts) -> u64 {
    (before.keys + counts.new).saturating_sub(keys(counts))
}

/// Each source's extract, beside how its last one arrived. One that its writer vouches for needs no evidence.
fn compared<'a>(
    pending: &'a Pending,
    before: &'a [SourceDelivery],
) -> impl Iterator<Item = (usize, &'a Source, &'a Listed, SourceDelivery)> {
    let sources = pending.pick.extracts.iter().enumerate().filter(|(_, (_, listed))| !listed.is_vouched_for);
    sources.map(move |(index, (source, listed))| {
        let last = before.get(index).filter(|_| before.len() == pending.pick.extracts.len());
        (index, source, listed, last.cloned().unwrap_or_default())
    })
}

/// The evidence that a listing gives.
pub fn in_listing(pending: &Pending, before: &[SourceDelivery], kind: ExtractKind) -> Option<String> {
    // A log is never whole, and a file that comes late is applied then.
    if kind == ExtractKind::Changes {
        return None;
    }
    compared(pending, before).find_map(|(_, source, listed, last)| {
        let is_as_last = last.lacks_stated_parts && listed.files.len() >= last.files;
        if last.has_success_file && !listed.has_success_file && source.options.ready_marker.is_none() {
            Some("it has no `_SUCCESS`, and the last extract had one".to_owned())
        } else if let Some(missing) = listed.missing_parts.as_ref().filter(|_| !is_as_last) {
            Some(missing.clone())
        } else {
            (kind == ExtractKind::Full && is_empty(listed) && !last.is_empty).then(|| "it is 0 bytes long".to_owned())
        }
    })
}

/// The evidence that a full extract's counts give, together with how its `sources` arrived.
pub fn in_counts(pending: &Pending, sources: &[SourceDelivery], before: &Delivery, counts: &Counts) -> Option<String> {
    let lacked = lacked(before, counts);
    let usual = before.lacked.iter().sorted().nth(before.lacked.len() / 2).copied().unwrap_or(0);
    let is_many = lacked > MANY_KEYS || lacked * MANY_DIVISOR > before.keys;
    if !is_many || lacked < UNUSUAL_FACTOR * usual {
        return None;
    }
    let sign = compared(pending, &before.sources).find_map(|(index, _, listed, last)| {
        if listed.files.len() < last.files {
            Some(format!("has {} where the last had {}", counted(listed.files.len(), "file"), last.files))
        } else if let Some(file) = listed.files.iter().find(|file| file.size() == 0) {
            Some(format!("`{}` is 0 bytes long", listed.name_of(file)))
        } else {
            has_lost_line_end(&last, &sources[index]).then(|| "a file lacks its final line end".to_owned())
        }
    })?;
    Some(format!("it lacks {lacked} of the last extract's {}, and {sign}", counted(before.keys, "key")))
}

/// Some writers never end a file with a line end.
fn has_lost_line_end(last: &SourceDelivery, now: &SourceDelivery) -> bool {
    now.unterminated_files > last.unterminated_files && last.unterminated_files < last.files
}

/// The sources whose text ended with a line end last time, and does not now.
pub fn without_line_ends<'a>(
    pending: &'a Pending,
    sources: &'a [SourceDelivery],
    before: &'a [SourceDelivery],
) -> impl Iterator<Item = usize> {
    let lost = compared(pending, before).filter(|(index, .., last)| has_lost_line_end(last, &sources[*index]));
    lost.map(|(index, ..)| index)
}

/// Why waiting would not help an extract that looks incomplete.
pub fn why_overdue(pending: &Pending, now: Micros) -> Option<&'static str> {
    if !pending.is_newest {
        return Some("a newer extract has come");
    }
    (now.saturating_sub(pending.last_written) >= PATIENCE).then_some("its files are over an hour old")
}

/// Gives the words in which the extract waits, or refuses it if waiting has not helped.
pub fn hold(pending: &Pending, reason: &str, now: Micros) -> Result<String> {
    let cause = format!("{} looks incomplete: {reason}", pending.label);
    let Some(why) = why_overdue(pending, now) else { return Ok(cause) };
    let skip = if pending.is_dated() { ", or list its date under `skip`" } else { "" };
    Err(Error::refused(cause).details([format!("{why}, so its writer seems to have stopped")]).hint(format_args!(
        "nothing was written; if it is whole, run once with `--allow-incomplete`; if not, write it again{skip}"
    )))
}
