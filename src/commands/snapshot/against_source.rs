//! `verify --against-source`: comparing the live rows with the last extract that was applied.

use indexmap::IndexMap;
use serde::Serialize;

use super::merge::Merge;
use super::pending_extracts::{self, Pending};
use super::{Options, definition};
use crate::context::Context;
use crate::model::{Error, ExtractKind, HardDeletes, Result, Snapshot, counted};
use crate::storage::StorePath;
use crate::table::{State, Table, Transaction};

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub extract: String,
    /// Live rows that have another value than the extract in some column.
    pub differing: u64,
    /// How many do in each column, where any do.
    pub columns: IndexMap<String, u64>,
    /// Keys of the extract that are not live.
    pub missing: u64,
    /// Live keys that the extract lacks, where that should have ended them.
    pub extra: u64,
}

impl Comparison {
    /// Empty if the table equals the extract.
    pub fn problems(&self) -> Vec<String> {
        let columns =
            self.columns.iter().map(|(name, count)| format!("`{name}` differs in {}", counted(*count, "live row")));
        let keys = [(self.missing, "only in the extract"), (self.extra, "live, and not in the extract")];
        let keys = keys.into_iter().filter(|(count, _)| *count > 0);
        columns.chain(keys.map(|(count, place)| format!("{} {place}", counted(count, "key")))).collect()
    }
}

pub fn against_source(snapshot: &Snapshot, place: &StorePath, ctx: &Context) -> Result<Comparison> {
    let rules = &snapshot.rules;
    if rules.extract == ExtractKind::Changes {
        return Err(Error::config("a change log has no extract of the whole table to compare with"));
    }
    let table = Table::require(place)?;
    let last = last_applied(snapshot, &table.contents.state, place, ctx)?.ok_or_else(|| {
        Error::refused("the last extract that was applied is gone, or has changed since")
            .hint("apply the present one with `lakesnap snapshot`, and verify then")
    })?;
    let (_folder, scratch) = ctx.temporary_folder()?;
    let options = Options { dry_run: true, ..Options::default() };
    let merge = Merge::new(snapshot, &options, ctx, Transaction::update(table, ctx.now)?.writing_to(&scratch), None)?;
    let (totals, columns) = merge.compare(&merge.open(&last, None)?)?;
    let ends_absent_keys = rules.extract == ExtractKind::Full && rules.hard_deletes != HardDeletes::Ignore;
    Ok(Comparison {
        extract: last.label.clone(),
        differing: totals.differing,
        columns: columns.into_iter().collect(),
        missing: totals.only_in_extract,
        extra: if ends_absent_keys { totals.only_in_table } else { 0 },
    })
}

/// The last extract that a table in this `state` took in, if it is still there as it was.
pub(super) fn last_applied(
    snapshot: &Snapshot,
    state: &State,
    place: &StorePath,
    ctx: &Context,
) -> Result<Option<Pending>> {
    let is_series = definition::leaves(&snapshot.input).0.iter().any(|source| source.is_series());
    let options = Options { as_of: state.as_of, from: state.as_of.filter(|_| is_series), ..Options::default() };
    let queue = match pending_extracts::list(snapshot, ctx)
        .and_then(|found| pending_extracts::find(snapshot, found, &options, ctx, place, None))
    {
        Err(error) if error.kind == crate::model::ErrorKind::Refused => return Ok(None),
        queue => queue?,
    };
    let is_it =
        |pending: &Pending| is_series && Some(pending.as_of) == state.as_of || pending.etag_hash == state.etag_hash;
    Ok(queue.extracts.into_iter().rfind(is_it).filter(|pending| pending.problem.is_none()))
}
