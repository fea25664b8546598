//! `max_deletes` and `max_changes`: how much of a table one extract may touch.

use crate::engine::Effect;
use crate::model::{Error, ExtractKind, KeyLimit, Result, Snapshot, counted};

/// Below this many keys a share says little: one of three keys is a third.
const FREE_KEYS: u64 = 100;

/// The limit in words, if `count` of the `live` keys is past it.
fn exceeded(limit: KeyLimit, count: u64, live: u64) -> Option<String> {
    match limit {
        KeyLimit::Count(most) => (count > most).then(|| most.to_string()),
        KeyLimit::Percent(most) => {
            (count > FREE_KEYS && count as f64 * 100.0 > most * live as f64).then(|| format!("{most}%"))
        }
    }
}

/// A single extract cannot be skipped, since that would leave none.
fn or_skip(snapshot: &Snapshot) -> &'static str {
    let is_series = super::definition::leaves(&snapshot.input).0.iter().any(|source| source.is_series());
    if is_series || snapshot.rules.extract == ExtractKind::Changes { " or list it under `skip`" } else { "" }
}

/// `doubt` says why the extract looks half uploaded, if it does.
pub fn check_deletes(snapshot: &Snapshot, effect: &Effect, doubt: impl FnOnce() -> Option<String>) -> Result<()> {
    let lost = effect.lost.count;
    let is_empty = snapshot.rules.extract == ExtractKind::Full && effect.step.extract.rows() == 0;
    let why = match exceeded(snapshot.max_deletes, lost, effect.live_before) {
        _ if is_empty && lost > 0 => "it has no rows".to_owned(),
        Some(limit) => format!("`max_deletes` is {limit}"),
        None => return Ok(()),
    };
    let label = effect.step.label;
    let live = counted(effect.live_before, "live key");
    let doubt = doubt().map(|reason| format!("it also looks incomplete: {reason}"));
    let skip = or_skip(snapshot);
    let flags = if doubt.is_some() { "--allow-deletes --allow-incomplete" } else { "--allow-deletes" };
    Err(Error::refused(format!("too many deletes: {label} would delete {lost} of {live}, and {why}"))
        .details(effect.lost.clone().lines().chain(doubt))
        .hint(format_args!(
            "nothing was written; if the extract is whole, run once with `{flags}`; if it is cut short, replace it{skip}"
        )))
}

pub fn check_changes(snapshot: &Snapshot, effect: &Effect) -> Result<()> {
    let changed = effect.changed.count;
    let Some(limit) = snapshot.max_changes.and_then(|limit| exceeded(limit, changed, effect.live_before)) else {
        return Ok(());
    };
    let label = effect.step.label;
    let live = counted(effect.live_before, "live key");
    Err(Error::refused(format!(
        "too many changes: {label} would change {changed} of {live}, and `max_changes` is {limit}"
    ))
    .details(effect.changed.clone().lines())
    .hint(format_args!(
        "nothing was written; if the changes are real, run once with `--allow-changes`; if not, replace the extract{}",
        or_skip(snapshot)
    )))
}
