//! Merging extracts into a table's next contents, a group of them at a time, and recording each in the ledger.

mod checks;
mod job;
mod open;

use std::collections::BTreeSet;

use arrow::datatypes::Schema;
use itertools::Itertools;
use parking_lot::Mutex;

pub use self::open::Opened;
use super::rebuild_guard::{Guard, Inputs};
use super::{Options, definition, half_uploads, key_change, renames};
use crate::context::Context;
use crate::engine::{Effect, ErasedKeys};
use crate::model::{Error, ExtractKind, Micros, Result, Rules, Snapshot, counted, normal_name};
use crate::table::{self, Applied, Contents, Counts, Delivery, Layout, Operation, State, Table, Transaction};

pub struct Merge<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    transaction: Transaction,
    rules: Rules,
    zone: chrono_tz::Tz,
    definition: String,
    erased_keys: ErasedKeys,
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
        let contents = &mut transaction.contents;
        key_change::check_erasures(&contents.state, &definition::rules_for(snapshot, &contents.schema))?;
        if options.rebuild {
            let State { erased_keys, erased_in, dead_bytes, vacuumed_before, deletion_vectors, .. } =
                contents.state.clone();
            let state =
                State { erased_keys, erased_in, dead_bytes, vacuumed_before, deletion_vectors, ..State::default() };
            *contents = Contents { state, properties: contents.properties.clone(), ..Contents::empty() };
        }
        contents.state.skipped_before = contents.state.skipped_before.max(options.from);
        contents.state.has_cut_times = table::has_cut_times(contents, &ctx.scratch())?;
        let delivery = match &contents.state.delivery {
            Some(delivery) => delivery.clone(),
            None => half_uploads::of_format_1(snapshot, &contents.state.applied(&place)?, ctx)?,
        };
        transaction.configure(snapshot)?;
        Ok(Self {
            snapshot,
            options,
            ctx,
            rules: definition::rules_for(snapshot, &transaction.contents.schema),
            zone: definition::timezone(snapshot).unwrap_or(chrono_tz::UTC),
            definition: definition::definition(snapshot),
            erased_keys: ErasedKeys::read(&transaction.contents.state.erased_keys, &place)?,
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
        let meta =
            |layout: &Layout| (layout.scd_id, layout.updated_at, layout.valid_from, layout.valid_to, layout.is_deleted);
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
        let outcome = self.run(group, &hidden_events, output, &check_limits)?;
        let mut delivery = self.delivery.clone();
        for (opened, counts) in group.iter().zip(&outcome.counts) {
            if let Some(reason) = self.doubt_counts(opened, &delivery, counts) {
                self.transaction.prune();
                return Ok(Verdict::Incomplete(reason));
            }
            delivery = half_uploads::after(&delivery, opened.sources.clone(), counts);
        }
        self.check_same_time(first.pending, &outcome.counts[0])?;

        if let Some(output) = output.filter(|_| self.rules.extract == ExtractKind::Changes) {
            let journal = hidden_events.extended(&outcome.hidden_events, output, &self.ctx.scratch())?;
            self.transaction.contents.state.hidden_events = journal;
        }
        let changes_comparison = self.changes_comparison();
        let contents = &mut self.transaction.contents;
        contents.state.has_mixed_times |= changes_comparison;
        contents.state.possible_renames = possible_renames;
        contents.state.delivery = Some(delivery.clone());
        contents.schema = first.layout.schema.clone();
        contents.files = outcome.files;
        self.delivery = delivery;
        self.transaction.prune();
        let applied = group.iter().zip(outcome.counts).map(|(opened, counts)| self.record(opened, counts));
        applied.collect::<Result<_>>().map(Verdict::Applied)
    }

    fn record(&mut self, opened: &Opened, counts: Counts) -> Result<Applied> {
        let pending = opened.pending;
        let evolution = &opened.evolution;
        let name = &self.snapshot.name;
        let label = &pending.label;
        if counts.stale > 0 {
            let rows = counted(counts.stale, "row");
            self.ctx.warn(if self.rules.extract == ExtractKind::Changes {
                let advice = match self.rebuild_inputs()?.is_some_and(|inputs| inputs.are_unchanged()) {
                    true => format!("; `lakesnap backfill --rebuild --select {name}` puts late rows in their place"),
                    false => String::new(),
                };
                format!("snapshot `{name}`: {rows} of {label} came after a later event of the same key and changed nothing{advice}")
            } else {
                format!("snapshot `{name}`: {rows} of {label} had an earlier `updated_at` than the stored one and changed nothing")
            });
        }
        if !evolution.added.is_empty() && !evolution.dropped.is_empty() {
            let dropped = evolution.dropped.join("`, `");
            let added = evolution.added.join("`, `");
            self.ctx.warn(format!(
                "snapshot `{name}`: {label} drops `{dropped}` and adds `{added}`; if that is a rename, list the other name \
                 under the column's `aliases`, so that it makes no false history"
            ));
        }
        let applied = Applied {
            as_of: pending.as_of,
            extract: label.clone(),
            listing_hash: pending.listing_hash.clone(),
            files: pending.files,
            written: pending.written,
            is_log: self.rules.extract == ExtractKind::Changes,
            definition: self.definition.clone(),
            inputs: pending.inputs.clone(),
            version: self.transaction.version(),
            applied_at: self.ctx.now,
            counts,
            schema_changes: [std::mem::take(&mut self.schema_changes), evolution.in_words()].concat(),
            columns: evolution.present.clone(),
        };
        let state = &mut self.transaction.contents.state;
        state.record(&applied)?;
        state.source_types.clone_from(&opened.source_types);
        state.listing_hash.clone_from(&pending.listing_hash);
        state.applied_files.append(&pending.file_records);
        state.applied_file_times.append(&pending.file_times);
        state.applied_files_lost_to = None;
        state.rules.clone_from(&self.rules);
        state.timezone = definition::timezone(self.snapshot);
        state.definition.clone_from(&self.definition);
        state.etag_hash.clone_from(&pending.etag_hash);
        state.as_of = Some(pending.as_of);
        state.written = state.written.max((pending.files > 0).then_some(pending.written));
        state.absent_columns.clone_from(&evolution.absent);
        Ok(applied)
    }

    pub fn commit(&mut self) -> Result<&Table> {
        self.transaction.commit(if self.options.backfill { Operation::Backfill } else { Operation::Snapshot })
    }
}
