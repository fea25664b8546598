//! Merging extracts into a table's next contents, a group of them at a time, and recording each in the ledger.

mod checks;
mod job;
mod log;
mod open;
mod overwrite;
mod privacy;
mod record;

use std::collections::BTreeSet;

use arrow::datatypes::Schema;
use itertools::{Itertools, izip};
use parking_lot::Mutex;

pub use self::open::Opened;
use self::record::Outcome;
use super::rebuild_guard::{Guard, Inputs};
use super::{Options, definition, half_uploads, masks, renames};
use crate::commands::commit::commit;
use crate::commands::rewind;
use crate::context::Context;
use crate::engine::{self, Effect};
use crate::model::{Error, ExtractKind, Micros, Result, Rules, Snapshot, Strategy, normal_name};
use crate::parallel::alongside;
use crate::table::{self, Applied, Contents, Delivery, Erasure, Layout, Operation, Shape, Table, Transaction};
use crate::values::mask::MaskKey;

pub struct Merge<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    transaction: Transaction,
    rules: Rules,
    zone: chrono_tz::Tz,
    definition: String,
    erasures: Vec<Erasure>,
    mask_key: Option<MaskKey>,
    /// How the last applied extract arrived.
    delivery: Delivery,
    /// Present in a rebuild of a table that exists.
    guard: Option<&'a Guard>,
    /// What has been done to the columns ahead of the next extract, in words.
    schema_changes: Vec<String>,
    /// The times of the extracts that `--allow-incomplete` has let through.
    accepted: Mutex<BTreeSet<Micros>>,
    /// A limit that a rebuild has passed, which waits for the comparison: the flag that lifts it also accepts a loss.
    deferred_refusal: Mutex<Option<Error>>,
}

/// What became of a group of extracts.
pub enum Verdict {
    Applied(Vec<Applied>),
    /// None was applied, because one looks half uploaded for this reason.
    Incomplete(String),
}

impl<'a> Merge<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        options: &'a Options,
        ctx: &'a Context,
        mut transaction: Transaction,
        guard: Option<&'a Guard>,
    ) -> Result<Self> {
        let place = transaction.place().clone();
        // A rebuild starts from contents that have no columns.
        let stored = transaction.base().map_or(&transaction.contents, |table| &table.contents).clone();
        let mask_key = masks::check(snapshot, &stored)?;
        let contents = &mut transaction.contents;
        engine::upgrade_erased_keys(&mut contents.state, &stored, &place)?;
        contents.state.skipped_before = contents.state.skipped_before.max(options.from);
        contents.state.has_cut_times = table::has_cut_times(contents, &ctx.scratch())?;
        let delivery = match &contents.state.delivery {
            Some(delivery) => delivery.clone(),
            None => half_uploads::from_ledger(snapshot, &contents.state.applied(&place)?, ctx)?,
        };
        let state = &mut contents.state;
        let was_log = state.rules.extract == ExtractKind::Changes;
        let unnoted_to = state.as_of.map(|last| if was_log { last.max(ctx.now) } else { last } + rewind::MOST_AHEAD);
        state.noted_after = state.noted_after.or(unnoted_to).or(Some(Micros::MIN));
        transaction.configure(snapshot)?;
        transaction.clean_up();
        Ok(Self {
            snapshot,
            options,
            ctx,
            rules: definition::rules_for(snapshot, &transaction.contents.schema),
            zone: definition::timezone(snapshot).unwrap_or(chrono_tz::UTC),
            definition: definition::definition(snapshot),
            erasures: transaction.contents.state.erasures(&place)?,
            mask_key,
            transaction,
            delivery,
            guard,
            schema_changes: Vec::new(),
            accepted: Mutex::default(),
            deferred_refusal: Mutex::default(),
        })
    }

    pub fn contents(&self) -> &Contents {
        &self.transaction.contents
    }

    /// The committed contents that this merge replaces.
    pub fn base(&self) -> Option<&Contents> {
        self.transaction.base().map(|table| &table.contents)
    }

    /// Makes one column of the stored columns that an alias has since declared to be one.
    pub fn join_aliased_columns(&mut self) -> Result<()> {
        let groups = renames::split_columns(self.snapshot, self.contents());
        if !groups.is_empty() {
            let gone = groups.iter().flat_map(|group| &group[1..]).collect_vec();
            let kept = self.contents().schema.fields().iter().enumerate().filter(|(column, _)| !gone.contains(&column));
            self.rules =
                definition::rules_for(self.snapshot, &Schema::new(kept.map(|(_, field)| field.clone()).collect_vec()));
            self.schema_changes = renames::join(&mut self.transaction, &groups, &self.rules, self.ctx)?;
        }
        Ok(())
    }

    /// The stored layout, which must have the meta columns that the config names.
    fn layout(&self) -> Result<Option<Layout>> {
        if self.contents().schema.fields().is_empty() {
            return Ok(None);
        }
        let stored = self.contents().layout()?;
        let named = Layout::of(&self.contents().schema, &self.rules)?;
        let meta = |layout: &Layout| {
            (layout.scd_id, layout.updated_at, layout.valid_from, layout.valid_to, layout.is_deleted, layout.is_current)
        };
        if meta(&stored) != meta(&named) {
            let names = stored
                .all_columns()
                .into_iter()
                .filter(|c| !stored.data.contains(c))
                .map(|c| stored.schema.field(c).name());
            return Err(Error::refused(format!(
                "the table's meta columns are {}, and the config names others",
                names.format(", ")
            ))
            .hint(
                "nothing was written; `snapshot_meta_column_names` must give the names that the table was created with",
            ));
        }
        Ok(Some(stored))
    }

    /// How the inputs of the committed history stand, if it is of a kind that can be rebuilt.
    fn rebuild_inputs(&self) -> Result<Option<Inputs>> {
        let is_series = definition::leaves(&self.snapshot.input).0.iter().any(|source| source.is_series());
        let base = self.base().filter(|_| is_series || self.rules.extract == ExtractKind::Changes);
        base.map(|base| Inputs::check(self.snapshot, &base.state, self.transaction.place(), self.ctx)).transpose()
    }

    /// Stored times cannot be compared with ones that are now found another way.
    fn changes_comparison(&self) -> bool {
        let now = &self.rules;
        let state = &self.contents().state;
        let updated_at = |rules: &Rules| rules.updated_at.as_deref().map(normal_name);
        !self.contents().files.is_empty()
            && (now.strategy != state.rules.strategy
                || updated_at(now) != updated_at(&state.rules)
                || self.zone != state.timezone.unwrap_or(chrono_tz::UTC))
    }

    /// Applies extracts that share a layout, wholly or not at all. Unless it `writes`, it only counts.
    pub fn apply(&mut self, group: &[Opened], writes: bool) -> Result<Verdict> {
        let first = &group[0];
        if let Some(reason) = self.doubt(first.pending, self.find_cut_field(first)?) {
            self.check_deletes(first.pending, &reason)?;
            return Ok(Verdict::Incomplete(reason));
        }
        let possible_renames = self.check_renames(first)?;
        self.check_key_times(first)?;
        let check_limits = |effect: &Effect| self.check_limits(&group[effect.index], effect);
        let hidden_events = self.hidden_events()?;
        let output = writes.then(|| self.transaction.output()).transpose()?;
        let hash_contents =
            || group.iter().map(|opened| opened.pending.content_hash().filter(|_| writes)).collect_vec();
        let (content_hashes, outcome) =
            alongside(hash_contents, || self.run(group, &hidden_events, output, &check_limits));
        let mut outcome = outcome?;
        let mut delivery = self.delivery.clone();
        for (opened, counts) in group.iter().zip(&outcome.counts) {
            if let Some(reason) = self.doubt_counts(opened, &delivery, counts) {
                self.transaction.prune();
                return Ok(Verdict::Incomplete(reason));
            }
            delivery = half_uploads::after(&delivery, opened.sources.clone(), counts);
        }
        self.check_same_time(first.pending, &outcome.counts[0])?;
        self.check_late_events(first.pending, outcome.counts[0].stale, &outcome.events)?;

        // A first load of one row for each key has nothing to overwrite.
        if writes && (!self.contents().files.is_empty() || self.rules.extract == ExtractKind::Changes) {
            outcome.counts[0].overwritten = self.overwrite(first, &mut outcome.files, &hidden_events)?;
            let added = &first.evolution.added;
            if self.rules.strategy == Strategy::Timestamp
                && self.rules.extract != ExtractKind::Changes
                && !added.is_empty()
            {
                self.warn_of_filled_columns(added, &group[group.len() - 1], &outcome.files)?;
            }
        }
        if let Some(output) = output.filter(|_| self.rules.extract == ExtractKind::Changes) {
            let journals = hidden_events.extended(&outcome.hidden_events, output, &self.ctx.scratch())?;
            let state = &mut self.transaction.contents.state;
            [state.hidden_events, state.hidden_sequences] = journals;
        }
        let before = self.shape()?;
        let changes_comparison = self.changes_comparison();
        let contents = &mut self.transaction.contents;
        contents.state.has_mixed_times |= changes_comparison;
        contents.state.has_early_starts |= self.rules.first_valid_from.is_some();
        contents.state.possible_renames = possible_renames;
        contents.state.delivery = Some(delivery.clone());
        contents.schema = first.layout.schema.clone();
        contents.files = outcome.files;
        self.delivery = delivery;
        self.transaction.prune();
        let mut applied = Vec::new();
        let outcomes = izip!(group, outcome.counts, outcome.edit_notes, outcome.returned_keys, content_hashes);
        for (opened, counts, notes, returned_keys, content_hash) in outcomes {
            // The extracts of one job have the same columns and rules, but for those that they lack.
            let before = if applied.is_empty() { before.clone() } else { self.shape()? };
            let outcome = Outcome { counts, notes, returned_keys, events: &outcome.events, content_hash, before };
            applied.push(self.record(opened, outcome)?);
        }
        Ok(Verdict::Applied(applied))
    }

    /// `None` for a table that has no columns yet.
    fn shape(&self) -> Result<Option<Shape>> {
        (!self.contents().schema.fields().is_empty()).then(|| Shape::of(self.contents())).transpose()
    }

    pub fn into_transaction(self) -> Transaction {
        self.transaction
    }

    pub fn commit(&mut self) -> Result<&Table> {
        let operation = match self.options {
            Options { replay_from: Some(_), .. } => Operation::Replay,
            Options { backfill: true, .. } => Operation::Backfill,
            _ => Operation::Snapshot,
        };
        commit(&mut self.transaction, operation, self.ctx)
    }
}
