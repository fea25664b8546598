//! Evidence that an extract is only half uploaded, judged against how the last applied one arrived.
//!
//! Waiting on the clock would hold up jobs that export and then run at once, so nothing here depends on a file's age
//! until there is evidence.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use itertools::Itertools;

use super::pending::Pending;
use crate::columnar::{cast, types};
use crate::extract::{Extract, Listed, Unterminated};
use crate::model::{Error, ExtractKind, Micros, Result, Source, counted, time};
use crate::ops::keys::Keys;
use crate::ops::versions::{Filter, Versions};
use crate::ops::{Context, Rows};
use crate::table::{Applied, Contents, Counts, Delivery, SourceDelivery};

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
        has_final_line_ends: opened.is_some_and(|extract| extract.unterminated().is_empty()),
    }
}

fn is_empty(listed: &Listed) -> bool {
    !listed.files.is_empty() && listed.files.iter().all(|file| file.size() == 0)
}

/// What the ledger of a format 1 table shows of its last extracts.
pub fn from_ledger(ledger: &[Applied]) -> Delivery {
    let follow = |before: Delivery, applied: &Applied| {
        let source = SourceDelivery { files: applied.files, ..SourceDelivery::default() };
        after(&before, vec![source], &applied.counts)
    };
    ledger.iter().fold(Delivery::default(), follow)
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

/// Each source's extract, beside how its last one arrived. A manifest says exactly what is whole, and needs no evidence.
fn compared<'a>(
    pending: &'a Pending,
    before: &'a [SourceDelivery],
) -> impl Iterator<Item = (usize, &'a Source, &'a Listed, SourceDelivery)> {
    let sources = pending.pick.extracts.iter().enumerate().filter(|(_, (source, _))| source.options.manifest.is_none());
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
            let is_lost = last.has_final_line_ends && !sources[index].has_final_line_ends;
            is_lost.then(|| "a file lacks its final line end".to_owned())
        }
    })?;
    Some(format!("it lacks {lacked} of the last extract's {}, and {sign}", counted(before.keys, "key")))
}

/// The sources whose text ended with a line end last time, and does not now.
pub fn without_line_ends<'a>(
    pending: &'a Pending,
    sources: &'a [SourceDelivery],
    before: &'a [SourceDelivery],
) -> impl Iterator<Item = usize> {
    let lost = compared(pending, before)
        .filter(|(index, .., last)| last.has_final_line_ends && !sources[*index].has_final_line_ends);
    lost.map(|(index, ..)| index)
}

/// The evidence that the last field of a file gives, if it is the start of the value that `stored` has for its key.
pub fn in_last_field(extract: &Extract, stored: &Arc<Contents>, ctx: &Context) -> Result<Option<String>> {
    let layout = stored.layout()?;
    for Unterminated { file, last_column } in extract.unterminated() {
        let part = (0..extract.parts().len()).rfind(|part| extract.file_of(*part) == file);
        let Some((part, name)) = part.zip(last_column.as_ref()) else { continue };
        let columns = (0..extract.schema().fields().len()).collect_vec();
        let last_row = extract.parts()[part].rows as u32 - 1;
        let Some(row) = extract.read(part, &columns, Some(&[last_row]))?.next().transpose()? else { continue };
        // A SQL snapshot's source need not have the table's key, nor the table its last column.
        let Some(key) = Keys::of_row(&row, stored) else { continue };
        let Some((value, column)) = row.column_by_name(name).zip(types::namesake(stored.schema.fields(), name)) else {
            continue;
        };
        let versions = Versions::scan(stored, Filter::Of(key.into()), &[column, layout.valid_to], &ctx.scratch())?;
        let versions: Vec<RecordBatch> = Rows::all_of(versions, ctx).batches.try_collect()?;
        let open = versions.iter().find_map(|batch| {
            let mut ends = batch.column(1).as_primitive::<TimestampMicrosecondType>().iter();
            Some(batch.column(0).slice(ends.position(|end| layout.end(end).is_none())?, 1))
        });
        let zone = stored.state.timezone.unwrap_or(chrono_tz::UTC);
        if open.is_some_and(|open| is_shortened(value, &open, zone)) {
            let place = extract.locate(part, last_row);
            return Ok(Some(format!(
                "{place} has no line end, and its `{name}` is a shortened form of the stored value"
            )));
        }
    }
    Ok(None)
}

/// Each holds one value.
fn is_shortened(value: &ArrayRef, stored: &ArrayRef, zone: chrono_tz::Tz) -> bool {
    let text = |values: &ArrayRef| {
        let text = match values.as_primitive_opt::<TimestampMicrosecondType>().filter(|times| times.is_valid(0)) {
            Some(times) => times.value_as_datetime(0)?.and_utc().with_timezone(&zone).naive_local().to_string(),
            None => cast::lossless(values, &DataType::Utf8View, zone)
                .ok()?
                .as_string_view()
                .iter()
                .next()?
                .unwrap_or("")
                .to_owned(),
        };
        // Parsing fills in the zeros of a fraction or a time that was cut.
        let is_filled = values.data_type().is_temporal() || values.data_type().is_numeric() && text.contains('.');
        Some(if is_filled { text.trim_end_matches(['0', ':', '.', ' ']).to_owned() } else { text })
    };
    let is_same = cast::lossless(value, stored.data_type(), zone).is_ok_and(|value| *value == **stored);
    !is_same
        && text(value).zip(text(stored)).is_some_and(|(value, stored)| !stored.is_empty() && stored.starts_with(&value))
}

/// Gives the words in which the extract waits, or refuses it if waiting has not helped.
pub fn hold(pending: &Pending, reason: &str, now: Micros) -> Result<String> {
    let cause = format!("{} looks incomplete: {reason}", pending.label);
    let why = if !pending.is_newest {
        "a newer extract has come"
    } else if now.saturating_sub(pending.last_written) >= PATIENCE {
        "its files are over an hour old"
    } else {
        return Ok(cause);
    };
    let skip = if pending.is_dated() { ", or list its date under `skip`" } else { "" };
    Err(Error::refused(cause).details([format!("{why}, so its writer seems to have stopped")]).hint(format_args!(
        "nothing was written; if it is whole, run once with `--allow-incomplete`; if not, write it again{skip}"
    )))
}
