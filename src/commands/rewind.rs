//! Taking a table back to an earlier extract, or a change log to an earlier event, from the table alone.
//!
//! `rollback` commits the result. `replay` goes on to apply extracts to it.

use itertools::Itertools;

use crate::context::Context;
use crate::engine::{CompiledRules, EditNote, EditNotes, HiddenEvents, NOTE_BYTES, RestorePoint, Undo};
use crate::model::time::SECOND;
use crate::model::{Error, ErrorKind, ExtractKind, Micros, Result, Rules, time};
use crate::scd::CLOCK_TOLERANCE;
use crate::table::{Applied, Contents, FileEntry, FileStatistics, Layout, Shape, State, Table, Transaction};

/// No edit lies further past its extract's time.
pub const MOST_AHEAD: Micros = CLOCK_TOLERANCE + SECOND;

/// Undoes all but the first `kept` entries of the `ledger`, of which at least one stays.
pub fn to_extract(transaction: &mut Transaction, ledger: &[Applied], kept: usize, ctx: &Context) -> Result<()> {
    let (earlier, undone) = ledger.split_at(kept);
    let (Some(last), false) = (earlier.last(), undone.is_empty()) else { return Ok(()) };
    let contents = &transaction.contents;
    let state = &contents.state;
    let is_noted = undone.iter().all(|applied| applied.provenance.notes.is_some());
    let unnoted = (!is_noted).then(|| Unnoted::derive(transaction, last, undone)).transpose()?;
    let time =
        unnoted.as_ref().map_or(last.as_of.max(state.noted_after.unwrap_or(Micros::MIN)), |unnoted| unnoted.time);
    check_not_expired(state, time + 1)?;
    let point = RestorePoint {
        time,
        exceptions: exceptions(transaction, ledger, kept, time, ctx)?,
        opened_at_updates_to: None,
    };
    let undo = Undo::find(&compile(contents, &state.rules)?, &contents.files, &point, &ctx.scratch())?;
    if !is_noted || state.has_cut_times {
        let is_erased_since = state.erased_in > Some(last.version);
        check_counts(&undo, last, undone, is_erased_since, is_noted)?;
    }

    let recorded = undone.iter().find_map(|applied| applied.provenance.before.as_deref());
    let shape = unnoted.and_then(|unnoted| unnoted.shape).or(recorded.cloned());
    write(transaction, &undo, shape, ctx)?;
    let place = transaction.place().clone();
    let state = &mut transaction.contents.state;
    state.replace_ledger(earlier)?;
    state.edit_notes.truncate(note_bytes(earlier), &place)?;
    state.noted_after.take_if(|_| !is_noted);
    state.as_of = Some(last.as_of);
    state.etag_hash.clone_from(&last.provenance.etag_hash);
    state.listing_hash.clone_from(&last.listing_hash);
    state.definition.clone_from(&last.definition);
    state.written = earlier.iter().filter(|applied| applied.files > 0).map(|applied| applied.written).max();
    state.delivery = None;
    Ok(())
}

/// Undoes a change log's events from `from` on, which the next run then reads again. Gives the time that it went back to,
/// which is earlier if events of one key tie across `from`, and later if extracts or an import came before the log.
pub fn to_event(transaction: &mut Transaction, from: Micros, ctx: &Context) -> Result<Micros> {
    let place = transaction.place().clone();
    let contents = &transaction.contents;
    let mut ledger = contents.state.applied(&place)?;
    let compiled = compile(contents, &contents.state.rules)?;
    let floor = start_of_log(&ledger);
    let mut from = from.max(floor);
    let undo = loop {
        check_not_expired(&contents.state, from)?;
        let opened_at_updates_to = contents.state.has_early_starts.then_some(ctx.now + crate::scd::CLOCK_TOLERANCE);
        let point = RestorePoint { time: from.saturating_sub(1), exceptions: Vec::new(), opened_at_updates_to };
        let undo = Undo::find(&compiled, &contents.files, &point, &ctx.scratch())?;
        match undo.pushed_event.filter(|_| from > floor) {
            Some(event) => from = event.max(floor),
            None => break undo,
        }
    };
    write(transaction, &undo, None, ctx)?;
    let hidden = HiddenEvents::forget_from(from, &transaction.contents.state, &place, transaction.output()?)?;
    // The first entry stays, since it names the log's columns.
    while ledger.len() > 1 && ledger.pop_if(|applied| applied.provenance.earliest_event >= Some(from)).is_some() {}
    let state = &mut transaction.contents.state;
    [state.hidden_events, state.hidden_sequences] = hidden;
    state.replace_ledger(&ledger)?;
    state.as_of = ledger.last().map(|last| last.as_of).or(state.as_of);
    state.events_from = Some(state.events_from.map_or(from, |pending| pending.min(from)));
    state.late_events_from.take_if(|late| *late >= from);
    Ok(from)
}

/// Refuses to undo an edit of this time, if `keep_history` may have removed the version that it closed.
fn check_not_expired(state: &State, time: Micros) -> Result<()> {
    if state.expired_to < Some(time) {
        return Ok(());
    }
    Err(Error::refused("`keep_history` has removed versions that the extracts to undo had closed")
        .hint("nothing was written; choose a later time"))
}

/// Only what a change log did can be done again from it.
pub fn start_of_log(ledger: &[Applied]) -> Micros {
    let end_of = |applied: &Applied| match applied.is_import() || applied.provenance.notes == Some(0) {
        true => applied.as_of + 1,
        false => applied.as_of + MOST_AHEAD,
    };
    ledger.iter().filter(|applied| !applied.is_log).map(end_of).max().unwrap_or(Micros::MIN)
}

fn compile(contents: &Contents, rules: &Rules) -> Result<CompiledRules> {
    let mut compiled = CompiledRules::for_stored(&contents.layout()?, rules)?;
    compiled.zone = contents.state.timezone.unwrap_or(chrono_tz::UTC);
    compiled.cuts_times = contents.state.has_cut_times;
    Ok(compiled)
}

fn note_bytes(entries: &[Applied]) -> usize {
    entries.iter().filter_map(|applied| applied.provenance.notes).sum::<usize>() * NOTE_BYTES
}

/// The edits that lie on the wrong side of `time`: up to it though they are undone, or after it though they stay.
fn exceptions(
    transaction: &Transaction,
    ledger: &[Applied],
    kept: usize,
    time: Micros,
    ctx: &Context,
) -> Result<Vec<(CompiledRules, EditNotes)>> {
    let contents = &transaction.contents;
    let first = ledger[..kept].partition_point(|applied| applied.as_of < ledger[kept - 1].as_of - 2 * MOST_AHEAD);
    // Newest first: each entry's rules are those from before the next one that changed them.
    let mut rules = &contents.state.rules;
    let mut owners = Vec::new();
    for (position, applied) in ledger.iter().enumerate().skip(first).rev() {
        owners.push((applied.provenance.notes.unwrap_or(0), position >= kept, &rules.unique_key));
        rules = applied.provenance.before.as_ref().map_or(rules, |before| &before.rules);
    }
    let mut owners =
        owners.into_iter().rev().flat_map(|(count, is_undone, key)| std::iter::repeat_n((is_undone, key), count));
    let mut by_key: Vec<(&Vec<String>, Vec<EditNote>)> = Vec::new();
    let mut held = 0;
    contents.state.edit_notes.read_from(note_bytes(&ledger[..first]), transaction.place(), |block| {
        for (note, (is_undone, key)) in EditNote::read_all(&block).zip(owners.by_ref()) {
            if is_undone == (note.time <= time) && !note.is_blank() {
                if is_undone && note.closes() {
                    check_not_expired(&contents.state, note.time)?;
                }
                held += 2 * NOTE_BYTES;
                match by_key.last_mut().filter(|(known, _)| *known == key) {
                    Some((_, notes)) => notes.push(note),
                    None => by_key.push((key, vec![note])),
                }
            }
        }
        if held > ctx.budget.for_work() {
            return Err(Error::refused(
                "the extracts to undo changed more rows out of order than the memory limit holds",
            )
            .hint("nothing was written; raise `--memory-limit`"));
        }
        Ok(())
    })?;
    let with_rules = |(key, notes): (&Vec<String>, _)| {
        let rules = Rules { unique_key: key.clone(), ..contents.state.rules.clone() };
        // A column that an alias has joined into another has kept its values under that one's name.
        let compiled = compile(contents, &rules).or_else(|_| compile(contents, &contents.state.rules))?;
        Ok((compiled, EditNotes::new(notes, contents.state.has_cut_times)))
    };
    by_key.into_iter().map(with_rules).try_collect()
}

/// Writes the files, in the columns that the table had then if those can hold what stays.
fn write(transaction: &mut Transaction, undo: &Undo, shape: Option<Shape>, ctx: &Context) -> Result<()> {
    let now = &transaction.contents;
    let rows = now.files.iter().filter(|file| now.layout().is_ok_and(|layout| file.may_hold_open(&layout)));
    let file_rows =
        ctx.tuning.file_rows(rows.filter_map(FileEntry::statistics).map(|known| known.num_records as usize).sum());
    let write_as = |mut next: Contents| {
        let compiled = compile(&next, &next.state.rules).or_else(|_| compile(&next, &now.state.rules))?;
        let has_other_columns = next.schema != now.schema;
        next.files =
            undo.write(&compiled, has_other_columns, &now.files, file_rows, transaction.output()?, &ctx.scratch())?;
        Ok::<_, Error>(next)
    };
    let mut next = now.clone();
    shape.map(|shape| shape.restore(&mut next)).transpose()?;
    transaction.contents = match write_as(next.clone()) {
        Err(error) if error.kind == ErrorKind::Refused && next.schema != now.schema => {
            write_as(Contents { schema: now.schema.clone(), ..next })?
        }
        written => written?,
    };
    transaction.prune();
    Ok(())
}

/// What can be derived of extracts that left no notes, as those of format 1 did.
struct Unnoted {
    /// No edit of the extracts that stay is later.
    time: Micros,
    shape: Option<Shape>,
}

impl Unnoted {
    fn derive(transaction: &Transaction, last: &Applied, undone: &[Applied]) -> Result<Self> {
        let state = &transaction.contents.state;
        if undone.iter().any(|applied| applied.is_log) || state.repaired_to > Some(last.as_of) {
            return Err(not_derivable(last));
        }
        let then = match Table::open_at(transaction.place(), last.version) {
            Err(error) if error.kind == ErrorKind::Refused => None,
            then => Some(then?.contents).filter(|then| then.state.as_of == Some(last.as_of)),
        };
        let shape = then.as_ref().map(Shape::of).transpose()?;
        // Without `updated_at`, every edit has its extract's time.
        let has_own_times = state.rules.updated_at.is_some() || state.has_mixed_times;
        if !has_own_times && state.rules.extract == ExtractKind::Full {
            return Ok(Self { time: last.as_of, shape });
        }
        // After an erasure, the ledger's counts no longer show whether every later edit was found.
        let latest = then.as_ref().filter(|_| state.erased_in <= Some(last.version)).and_then(latest_edit);
        Ok(Self { time: latest.ok_or_else(|| not_derivable(last))?.max(last.as_of), shape })
    }
}

/// From the statistics in the log, which outlast the files.
fn latest_edit(contents: &Contents) -> Option<Micros> {
    let layout: Layout = contents.layout().ok()?;
    // The mark of an open version hides the latest end, but an end is a later start or else a delete.
    if layout.valid_to_current.is_some() && contents.state.rules.deleted_when.is_some() {
        return None;
    }
    let of_file = |file: &FileEntry| {
        let statistics = FileStatistics::parse(file.add.stats.as_deref().filter(|_| file.is_own())?)?;
        let latest =
            |column: usize| statistics.time_bounds(layout.schema.field(column).name()).map(|(_, latest)| latest);
        Some(latest(layout.valid_from)?).max(layout.end(latest(layout.valid_to)))
    };
    contents.files.iter().map(of_file).try_fold(Micros::MIN, |latest, more| Some(latest.max(more?)))
}

/// Where times alone had to tell the extracts apart, they must account for just the edits that the ledger counted.
fn check_counts(undo: &Undo, last: &Applied, undone: &[Applied], is_erased_since: bool, is_noted: bool) -> Result<()> {
    let opened: u64 = undone.iter().map(|applied| applied.counts.new + applied.counts.changed).sum();
    let closed: u64 = undone.iter().map(|applied| applied.counts.changed + applied.counts.deleted).sum();
    let is_explained = is_erased_since && undo.opened <= opened && undo.closed <= closed;
    if (undo.opened, undo.closed) == (opened, closed) || is_explained {
        return Ok(());
    }
    let found = format!("{} later versions by their times, and {opened} by the ledger", undo.opened);
    Err(not_derivable(last)
        .details([found])
        .details(is_noted.then(|| "another engine has cut the times to milliseconds".to_owned())))
}

fn not_derivable(last: &Applied) -> Error {
    Error::refused(format!(
        "the table does not show which versions came after its extract of {}, as format 1 did not record it or `repair` gave it up",
        time::text(last.as_of)
    ))
    .hint(
        "nothing was written; choose a later time, return to a commit that still has its files with `rollback --to-version`, \
         or apply every extract again with `backfill --rebuild`",
    )
}
