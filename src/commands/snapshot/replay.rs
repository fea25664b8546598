//! `replay` and `backfill --rebuild`: undo the extracts from some time on, and apply them as they are now, in one commit.

use serde::Serialize;

use super::against_source::last_applied;
use super::definition::leaves;
use super::late_extracts::replay_command;
use super::merge::Merge;
use super::pending_extracts::{self, Pending, Queue};
use super::rebuild_guard::{Guard, Inputs};
use super::{Options, Report, Run};
use crate::commands::rewind;
use crate::history::commit_diff::CommitDiff;
use crate::history::key_join::{Paired, differences};
use crate::model::{Error, ErrorKind, ExtractKind, Micros, Result};
use crate::table::{Contents, StandIns, Table, Transaction};

/// What a replay did to the table's versions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Replayed {
    /// Versions with a new id.
    pub added: u64,
    /// Versions that keep their id and values, and end at another time or no longer do.
    pub retimed: u64,
    /// Versions that keep their id, and have other values.
    pub corrected: u64,
    /// Versions that are gone. A fact that holds one of their ids no longer finds it.
    pub withdrawn: u64,
}

impl Run<'_> {
    pub(super) fn replay(&mut self, table: Table, version: &mut Option<u64>) -> Result<()> {
        let snapshot = self.snapshot;
        let is_log = snapshot.rules.extract == ExtractKind::Changes;
        if !is_log && !leaves(&snapshot.input).0.iter().any(|source| source.is_series()) {
            return Err(pending_extracts::not_replayable());
        }
        let stored = &table.contents;
        stored.state.check_horizon(self.options.replay_from.unwrap_or(Micros::MIN)).map_err(|error| {
            let from = stored.state.horizon.unwrap_or_default();
            error.hint(format_args!(
                "nothing was written; {} goes back as far as it can",
                replay_command(snapshot, from)
            ))
        })?;
        let ledger = stored.state.applied(self.place)?;
        let has_import = ledger.first().is_some_and(|first| first.is_import());
        // No extract can replace what was imported.
        let start = ledger.first().filter(|_| has_import).map_or(Micros::MIN, |import| import.as_of + 1);
        let from = self.options.replay_from.unwrap_or(Micros::MIN).max(start);
        let kept = ledger.partition_point(|applied| applied.as_of < from);
        let keeps_some = match self.options.replay_from {
            None => has_import && self.options.from.is_none(),
            Some(_) => is_log || kept > 0,
        };
        let (_folder, mut transaction) = Self::begin(Some(table.clone()), self.options, self.ctx, self.place)?;
        if self.options.dry_run && super::masks::try_new(snapshot, &mut transaction, self.ctx)?.is_some() {
            return Err(Error::refused(
                "the stored history is not under its new masks yet, so a replay cannot be tried on it",
            )
            .hint("run `lakesnap snapshot` first, which applies them"));
        }
        if is_log && keeps_some {
            return self.replay_events(transaction, from, version);
        }
        let keeps_some = keeps_some
            && match rewind::to_extract(&mut transaction, &ledger, kept, self.ctx) {
                // A rebuild can still start from nothing, if it loses nothing by that.
                Err(error) if error.kind == ErrorKind::Refused && self.options.replay_from.is_none() => false,
                rewound => rewound.map(|()| true)?,
            };

        let mut options = Options { rebuild: !keeps_some, backfill: true, ..self.options.clone() };
        options.replay_from = options.replay_from.or(keeps_some.then_some(from));
        let state = if keeps_some { &transaction.contents.state } else { &stored.state };
        let queue = self.find(&options, state)?;
        let inputs =
            Inputs::since(snapshot, &stored.state, self.place, if keeps_some { from } else { Micros::MIN }, self.ctx)?;
        let accepts_corrections = self.options.replay_from.is_some();
        let guard = Guard::new(inputs, &stored.state, &queue.extracts, is_log, queue.is_cut, accepts_corrections);
        if queue.extracts.is_empty() && !keeps_some {
            return Err(Error::refused("a rebuild would lose history: there is no extract to replay")
                .details(guard.differing_inputs())
                .hint("nothing was written; put the extracts back"));
        }
        if !keeps_some {
            transaction.contents = stored.emptied();
            let passed_over = stored.state.skipped_before.zip(self.options.replay_from);
            transaction.contents.state.skipped_before = passed_over.map(|(before, from)| before.min(from));
        }
        let mut merge = Merge::new(snapshot, &options, self.ctx, transaction, Some(&guard))?;
        merge.join_aliased_columns()?;
        if keeps_some && snapshot.rules.overwrite_cols.is_some() {
            self.restore_overwritten(&mut merge)?;
        }
        self.with_options(&options, |run| run.apply_guarded(merge, &guard, &queue.extracts, version))
    }

    /// The versions that are open again hold the values of the extracts that were undone.
    fn restore_overwritten(&self, merge: &mut Merge) -> Result<()> {
        let Some(before) = last_applied(self.snapshot, &merge.contents().state, self.place, self.ctx)? else {
            let name = &self.snapshot.name;
            self.ctx.warn(format!(
                "snapshot `{name}`: the extract before the replayed ones is gone, so a version that they close keeps its present `overwrite_cols`"
            ));
            return Ok(());
        };
        let opened = merge.open(&before, None)?;
        merge.restore_overwritten(&opened)
    }

    /// New files are applied first, so that the replay finds their events like any others.
    fn replay_events(&mut self, transaction: Transaction, from: Micros, version: &mut Option<u64>) -> Result<()> {
        let options = Options { rebuild: false, backfill: true, replay_from: Some(from), ..self.options.clone() };
        let stored = transaction.contents.state.clone();
        let new_files = self.find(&options, &stored)?.extracts;
        let mut merge = Merge::new(self.snapshot, &options, self.ctx, transaction, None)?;
        merge.join_aliased_columns()?;
        self.with_options(&options, |run| run.take_all(&mut merge, &new_files))?;

        let mut transaction = merge.into_transaction();
        let from = rewind::to_event(&mut transaction, from, self.ctx)?;
        let state = &transaction.contents.state;
        let queue = self.find(&options, state)?;
        let inputs = Inputs::since(self.snapshot, state, self.place, from, self.ctx)?.with_entries_of(
            self.snapshot,
            &stored,
            from,
            self.place,
        )?;
        if let Some(gone) = inputs.lost_files().filter(|_| !options.allow_deletes) {
            return Err(Error::refused(format!("a replay would lose history: {gone}")).hint(
                "nothing was written; put the files back, or replay from a later time; if those events are meant to go, pass `--allow-deletes`",
            ));
        }
        let guard = Guard::new(inputs, &stored, &queue.extracts, true, false, false);
        let merge = Merge::new(self.snapshot, &options, self.ctx, transaction, Some(&guard))?;
        self.with_options(&options, |run| run.apply_guarded(merge, &guard, &queue.extracts, version))
    }

    fn find(&mut self, options: &Options, state: &crate::table::State) -> Result<Queue> {
        let listings = pending_extracts::list(self.snapshot, self.ctx)?;
        let queue = pending_extracts::find(self.snapshot, listings, options, self.ctx, self.place, Some(state))?;
        self.summary.waiting.clone_from(&queue.waiting);
        Ok(queue)
    }

    /// Applies the stored history's extracts, compares the result with it if any input differs, and then goes on.
    fn apply_guarded(
        &mut self,
        mut merge: Merge,
        guard: &Guard,
        queue: &[Pending],
        version: &mut Option<u64>,
    ) -> Result<()> {
        let (replayed, newer) = queue.split_at(guard.replayed);
        let with_inputs = |error: Error| match error.kind {
            ErrorKind::Refused => error.details(guard.differing_inputs()),
            _ => error,
        };
        let mut reports = self.take_all(&mut merge, replayed).map_err(with_inputs)?;
        // An extract that the table holds is being written again, and must not be left out meanwhile.
        if reports.len() < replayed.len() {
            return Ok(());
        }
        reports.iter().for_each(|report| guard.observe(&report.applied));
        if let Some(stored) = merge.base().filter(|_| guard.needs_comparison()) {
            match guard.compare(self.snapshot, stored, merge.contents(), self.ctx) {
                Err(error) if error.kind == ErrorKind::Refused && self.options.allow_deletes => {
                    let name = &self.snapshot.name;
                    self.ctx.warn(format!("snapshot `{name}`: `--allow-deletes` accepts that {}", error.message));
                }
                compared => compared?,
            }
        }
        merge.check_deferred()?;
        reports.extend(self.take_all(&mut merge, newer)?);
        let Some(stored) = merge.base().filter(|stored| !stored.is_same_as(merge.contents())) else { return Ok(()) };
        let replayed = self.counts_versions.then(|| self.count(stored, merge.contents())).transpose()?;
        match self.options.dry_run {
            true => reports.into_iter().for_each(|report| self.report(report)),
            false => self.commit(&mut merge, reports, version)?,
        }
        self.summary.replayed = replayed;
        Ok(())
    }

    fn take_all(&mut self, merge: &mut Merge, mut queue: &[Pending]) -> Result<Vec<Report>> {
        let mut most = self.group_size();
        let mut reports = Vec::new();
        while !queue.is_empty() {
            reports.extend(self.take_group(merge, &mut queue, &mut most, true)?);
        }
        Ok(reports)
    }

    fn count(&self, stored: &Contents, replayed: &Contents) -> Result<Replayed> {
        let scratch = self.ctx.scratch();
        let diff = CommitDiff::open(stored, replayed, &StandIns::default(), &scratch)?;
        let mut counts = Replayed::default();
        let spliced = diff.count_retimed(&mut |paired| {
            let rows = paired.rows() as u64;
            match paired {
                Paired::OnlyBefore(_) => counts.withdrawn += rows,
                Paired::OnlyAfter(_) => counts.added += rows,
                Paired::Both(before, after) => {
                    let mut differs = differences(before.columns(), after.columns())?;
                    diff.layout().tail().into_iter().rev().for_each(|column| _ = differs.remove(column));
                    let corrected =
                        (0..after.num_rows()).filter(|row| differs.iter().any(|column| column[*row])).count() as u64;
                    counts.corrected += corrected;
                    counts.retimed += rows - corrected;
                }
            }
            Ok(())
        })?;
        Ok(Replayed { retimed: counts.retimed + spliced, ..counts })
    }
}
