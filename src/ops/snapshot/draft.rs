//! A table's next contents, as extracts are applied to them.

use std::sync::Arc;

use arrow::datatypes::Schema;
use itertools::Itertools;
use parking_lot::Mutex;

use super::columns::Evolution;
use super::pending::Pending;
use super::rebuild::{Guard, Inputs};
use super::{Options, cut_times, definition, incomplete, key_change, limits, renames};
use crate::engine::{Effect, ErasedKeys, HiddenEvents, Job, Outcome, Plan, Step};
use crate::extract::{self, Extract, Reading};
use crate::model::{
    Error, ErrorKind, ExtractKind, HardDeletes, Input, OnSchemaChange, Result, Rules, Snapshot, Strategy, counted,
    normal_name, time,
};
use crate::ops::relations::Opener;
use crate::ops::{Context, cluster};
use crate::scd::Policy;
use crate::table::{
    Applied, Contents, Counts, Delivery, Layout, Operation, Output, SourceDelivery, SourceTypes, State, Table,
    Transaction,
};

pub struct Draft<'a> {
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
}

/// An extract that is ready for the engine.
pub struct Opened<'p> {
    pending: &'p Pending,
    pub extract: Arc<Extract>,
    /// The table's columns once it is applied.
    pub layout: Layout,
    evolution: Evolution,
    source_types: SourceTypes,
    /// How each source's extract arrived.
    sources: Vec<SourceDelivery>,
    /// The sources' extracts that have lost their final line end.
    unterminated: Vec<Arc<Extract>>,
    /// Pairs of an old and a new column that may be one.
    possible_renames: Vec<(String, String)>,
    /// No other extract can follow it in its job.
    pub stands_alone: bool,
}

impl Opened<'_> {
    /// Whether it is checked against stored values, so that the extracts before it must have been applied.
    pub fn must_lead(&self) -> bool {
        !self.unterminated.is_empty() || !self.possible_renames.is_empty()
    }
}

/// What became of a group of extracts.
pub enum Verdict {
    Applied(Vec<Applied>),
    /// None was applied, because one looks half uploaded for this reason.
    Incomplete(String),
}

impl<'a> Draft<'a> {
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
        contents.state.has_cut_times = contents.state.has_cut_times || cut_times::are_in(contents, &ctx.scratch())?;
        let delivery = match &contents.state.delivery {
            Some(delivery) => delivery.clone(),
            None => incomplete::from_ledger(&contents.state.applied(&place)?),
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
        })
    }

    pub fn contents(&self) -> &Contents {
        &self.transaction.contents
    }

    /// The committed contents that this draft replaces.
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

    /// Opens an extract as the next one to apply, or as the one after `previous`.
    pub fn open<'p>(&self, pending: &'p Pending, previous: Option<&Opened>) -> Result<Opened<'p>> {
        let rules = &self.rules;
        let state = &self.contents().state;
        let before = previous.map_or_else(|| self.layout(), |previous| Ok(Some(previous.layout.clone())))?;
        let known = before.as_ref().map_or_else(Schema::empty, Layout::data_schema);
        let reading = Reading { known: &known, scratch: &self.ctx.scratch(), observer: &self.ctx.observer };
        let mut opener = Opener::new(self.ctx, &pending.pick);
        opener.types = previous.map_or(&state.source_types, |previous| &previous.source_types).clone();
        let extract = match &self.snapshot.input {
            Input::Source(source) => {
                let extract = Arc::new(extract::open(source, &pending.pick.listed(source, self.ctx)?, &reading)?);
                opener.extracts.push((source.as_ref().clone(), extract.clone()));
                extract
            }
            Input::Query(query) => {
                let (schema, batches) = opener.run(query)?;
                Arc::new(extract::stage(&pending.label, schema, batches, &reading)?)
            }
        };

        let absent_before = previous.map_or(&state.absent_columns, |previous| &previous.evolution.absent);
        // An extract with no columns, such as an empty JSON file, says nothing about them.
        let has_columns = !extract.schema().fields().is_empty();
        let evolution = Evolution::new(&known, absent_before, if has_columns { extract.schema() } else { &known });
        let layout =
            Layout::around(&evolution.fields, rules, before.is_some_and(|before| before.is_deleted.is_some()))?;
        let is_empty_first = known.fields().is_empty() && extract.parts().is_empty();
        let plan = Plan::new(&layout, rules, self.zone, pending.as_of).map_err(|error| match is_empty_first {
            true => Error::refused(format!("{} has no rows to start a table from, and {}", pending.label, error.message))
                .hint("nothing was written; list it under `skip`, or give the columns' `data_type` under the source's `columns`"),
            false => error.within(&pending.label),
        })?;
        if has_columns {
            plan.check_extract(extract.schema()).map_err(|error| error.within(&pending.label))?;
        }
        if self.snapshot.on_schema_change == OnSchemaChange::Fail && !evolution.in_words().is_empty() {
            return Err(Error::refused(format!(
                "{} changes the columns, and `on_schema_change` is `fail`",
                pending.label
            ))
            .details(evolution.in_words())
            .hint("nothing was written; to accept the change, run once with `on_schema_change: append_new_columns`"));
        }
        let is_special = self.changes_comparison() || state.as_of == Some(pending.as_of);
        let stands_alone = is_special || plan.on_extract().any(|expression| expression.reads_clock);
        let ledger = if evolution.dropped.is_empty() { Vec::new() } else { state.applied(self.transaction.place())? };
        let original = ledger.first().map_or(&[][..], |first| &first.columns);
        let possible_renames = renames::suspects(self.snapshot, &plan, &evolution, original);

        let opened = |source| opener.extracts.iter().find(|(opened, _)| opened == source).map(|(_, extract)| extract);
        let picked = &pending.pick.extracts;
        let sources =
            picked.iter().map(|(source, listed)| incomplete::delivery_of(listed, opened(source).map(AsRef::as_ref)));
        let sources = sources.collect_vec();
        let lost = incomplete::without_line_ends(pending, &sources, self.sources_before(previous));
        let unterminated = lost.filter_map(|index| opened(&picked[index].0)).cloned().collect();
        let source_types = opener.types;
        Ok(Opened {
            pending,
            extract,
            layout,
            evolution,
            source_types,
            sources,
            unterminated,
            possible_renames,
            stands_alone,
        })
    }

    fn sources_before<'s>(&'s self, previous: Option<&'s Opened>) -> &'s [SourceDelivery] {
        previous.map_or(&self.delivery.sources, |previous| &previous.sources)
    }

    /// Whether a rebuild replays an extract that the table had accepted. The rebuild's own guard judges those.
    fn is_replayed(&self, pending: &Pending) -> bool {
        self.guard.is_some_and(|guard| guard.covers(pending.as_of))
    }

    fn may_be_incomplete(&self, pending: &Pending) -> bool {
        let is_reread = self.contents().state.identity == pending.identity;
        !self.options.allow_incomplete && !is_reread && !self.is_replayed(pending)
    }

    /// Why an extract's listing makes it look half uploaded, as the next one or as the one after `previous`.
    pub fn doubt_listing(&self, pending: &Pending, previous: Option<&Opened>) -> Option<String> {
        let reason = incomplete::in_listing(pending, self.sources_before(previous), self.rules.extract);
        reason.filter(|_| self.may_be_incomplete(pending))
    }

    fn doubt_counts(&self, opened: &Opened, before: &Delivery, counts: &Counts) -> Option<String> {
        let reason = incomplete::in_counts(opened.pending, &opened.sources, before, counts);
        reason.filter(|_| self.rules.extract == ExtractKind::Full && self.may_be_incomplete(opened.pending))
    }

    /// Refuses an extract that looks half uploaded for this `reason` if it would also delete too much.
    pub fn check_deletes(&self, pending: &Pending, reason: &str) -> Result<()> {
        if self.options.allow_deletes
            || self.rules.hard_deletes == HardDeletes::Ignore
            || self.contents().files.is_empty()
        {
            return Ok(());
        }
        let verdict = Mutex::new(Ok(()));
        let judge = |effect: &Effect| {
            *verdict.lock() = limits::check_deletes(self.snapshot, effect, || Some(reason.to_owned()));
            Ok(())
        };
        let counted =
            self.open(pending, None).and_then(|opened| self.run(&[opened], &self.hidden_events()?, None, &judge));
        match counted {
            // Half a file is refused for many reasons, and is still worth waiting for.
            Err(error) if error.kind != ErrorKind::Refused => Err(error),
            _ => verdict.into_inner(),
        }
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
        if let Some(reason) = self.check_against_stored(first)? {
            self.check_deletes(first.pending, &reason)?;
            return Ok(Verdict::Incomplete(reason));
        }
        let check_limits = |effect: &Effect| {
            let opened = &group[effect.index];
            if !self.options.allow_deletes && !self.is_replayed(opened.pending) {
                limits::check_deletes(self.snapshot, effect, || {
                    self.doubt_counts(opened, &self.delivery, &effect.counts)
                })?;
            }
            if !self.options.allow_changes && !self.is_replayed(opened.pending) {
                limits::check_changes(self.snapshot, effect)?;
            }
            Ok(())
        };
        let hidden_events = self.hidden_events()?;
        let output = writes.then(|| self.transaction.output()).transpose()?;
        let outcome = self.run(group, &hidden_events, output, &check_limits)?;
        let mut delivery = self.delivery.clone();
        for (opened, counts) in group.iter().zip(&outcome.counts) {
            if let Some(reason) = self.doubt_counts(opened, &delivery, counts) {
                self.transaction.prune();
                return Ok(Verdict::Incomplete(reason));
            }
            delivery = incomplete::after(&delivery, opened.sources.clone(), counts);
        }
        self.check_same_time(first.pending, &outcome.counts[0])?;

        if let Some(output) = output.filter(|_| self.rules.extract == ExtractKind::Changes) {
            let journal = hidden_events.extended(&outcome.hidden_events, output, &self.ctx.scratch())?;
            self.transaction.contents.state.hidden_events = journal;
        }
        let changes_comparison = self.changes_comparison();
        let contents = &mut self.transaction.contents;
        contents.state.has_mixed_times |= changes_comparison;
        contents.state.delivery = Some(delivery.clone());
        contents.schema = first.layout.schema.clone();
        contents.files = outcome.files;
        self.delivery = delivery;
        self.transaction.prune();
        let applied = group.iter().zip(outcome.counts).map(|(opened, counts)| self.record(opened, counts));
        applied.collect::<Result<_>>().map(Verdict::Applied)
    }

    /// Refuses a rename, and says why the extract looks cut short if it does.
    fn check_against_stored(&self, opened: &Opened) -> Result<Option<String>> {
        if !opened.must_lead() || self.contents().files.is_empty() {
            return Ok(None);
        }
        let mut stored = Contents { schema: opened.layout.schema.clone(), ..self.contents().clone() };
        stored.state.rules = Rules { valid_to_current: stored.state.rules.valid_to_current, ..self.rules.clone() };
        let stored = Arc::new(stored);
        for extract in opened.unterminated.iter().filter(|_| self.may_be_incomplete(opened.pending)) {
            if let Some(reason) = incomplete::in_last_field(extract, &stored, self.ctx)? {
                return Ok(Some(reason));
            }
        }
        if !opened.possible_renames.is_empty() {
            let checked = renames::check(&opened.possible_renames, &opened.extract, &stored, self.ctx);
            checked.map_err(|error| error.within(&opened.pending.label))?;
        }
        Ok(None)
    }

    fn hidden_events(&self) -> Result<HiddenEvents> {
        if self.rules.extract != ExtractKind::Changes {
            return Ok(HiddenEvents::default());
        }
        HiddenEvents::read(&self.contents().state.hidden_events, self.transaction.place(), &self.ctx.scratch())
    }

    /// Runs the engine's job for a group of extracts.
    fn run(
        &self,
        group: &[Opened],
        hidden_events: &HiddenEvents,
        output: Option<&Output>,
        check_effect: &(dyn Fn(&Effect) -> Result<()> + Sync),
    ) -> Result<Outcome> {
        let rules = &self.rules;
        let contents = self.contents();
        let first = &group[0];
        let mut plan = Plan::new(&first.layout, rules, self.zone, first.pending.as_of)?;
        plan.cuts_times = contents.state.has_cut_times;
        let before = self.layout()?;
        let valid_to_current = before.as_ref().map_or(rules.valid_to_current, |before| before.valid_to_current);
        let stored_layout = Layout { valid_to_current, ..first.layout.clone() };
        let scratch = self.ctx.scratch();
        let is_retyped = |old: &arrow::datatypes::FieldRef| {
            first.layout.schema.field_with_name(old.name()).is_ok_and(|new| new.data_type() != old.data_type())
        };
        let retypes = contents.schema.fields().iter().any(is_retyped);
        if before.is_some() && (key_change::differs(&contents.state.rules, rules) || retypes) {
            let respellings = |can_rebuild| {
                key_change::respellings(&self.snapshot.name, &contents.schema, &first.layout.schema, can_rebuild)
            };
            let is_respelt = respellings(false).next().is_some();
            let can_rebuild = is_respelt && self.rebuild_inputs()?.is_some_and(|inputs| inputs.are_all_there());
            key_change::check_history(contents, &plan, &stored_layout, can_rebuild, &scratch)?;
            respellings(can_rebuild).for_each(|warning| self.ctx.warn(warning));
        }

        let is_log = rules.extract == ExtractKind::Changes;
        let dates = |Opened { extract, pending, .. }: &Opened| {
            let dates = (0..extract.parts().len()).map(|part| pending.dates.get(extract.file_of(part)).copied());
            dates.collect::<Option<Vec<_>>>().unwrap_or_default()
        };
        let dates = group.iter().map(dates).collect_vec();
        let steps = group.iter().zip(&dates).map(|(Opened { extract, pending, .. }, dates)| {
            // A log's folder may be named after the start of a month, which says nothing about what lies in the future.
            let as_of = if is_log && pending.is_dated() { pending.as_of.max(self.ctx.now) } else { pending.as_of };
            Step { extract, label: &pending.label, as_of, written: pending.written, dates }
        });
        let job = Job {
            rules,
            policy: Policy {
                compares_values: rules.strategy == Strategy::Check || self.changes_comparison(),
                hard_deletes: rules.hard_deletes,
                is_log,
                has_cut_times: contents.state.has_cut_times,
            },
            plan: &plan,
            has_mixed_times: contents.state.has_mixed_times,
            steps: &steps.collect_vec(),
            files: &contents.files,
            stored_layout: &stored_layout,
            rewrites_all: retypes
                || valid_to_current != rules.valid_to_current
                || before.is_some_and(|before| before.is_deleted.is_some() != first.layout.is_deleted.is_some()),
            rewrites_masked: !contents.allows_deletion_vectors(),
            uses_deletion_vectors: self.snapshot.deletion_vectors && !self.options.dry_run && !self.options.rebuild,
            check_effect,
            erased_keys: &self.erased_keys,
            hidden_events,
            scratch: &scratch,
            observer: &self.ctx.observer,
        };
        if self.options.cluster.is_some() {
            // Executors read the job from the table's folder, even if it writes nothing.
            self.transaction.output()?;
        }
        cluster::run(self.options.cluster.as_ref(), &job, output, self.transaction.place())
    }

    fn check_same_time(&self, pending: &Pending, counts: &Counts) -> Result<()> {
        let state = &self.contents().state;
        // A new definition may read the same files differently. It does not excuse other files.
        let is_reread = state.definition != self.definition && state.outline == pending.outline;
        let repeats = state.as_of == Some(pending.as_of) && !is_reread;
        let differing = counts.new + counts.changed + counts.deleted;
        if !repeats || differing == 0 || self.rules.extract != ExtractKind::Full {
            return Ok(());
        }
        let label = &pending.label;
        let as_of = time::text(pending.as_of);
        let keys = counted(differing, "key");
        Err(Error::refused(format!(
            "{label} is out of order: an extract of {as_of} is already applied, and this one differs in {keys}"
        ))
        .hint(
            "nothing was written; give it a later time, or undo the applied one with `lakesnap rollback` and run again",
        ))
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
            outline: pending.outline.clone(),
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
        state.outline.clone_from(&pending.outline);
        state.applied_files.append(&pending.file_records);
        state.applied_files_lost_to = None;
        state.rules.clone_from(&self.rules);
        state.timezone = definition::timezone(self.snapshot);
        state.definition.clone_from(&self.definition);
        state.identity.clone_from(&pending.identity);
        state.as_of = Some(pending.as_of);
        state.written = state.written.max((pending.files > 0).then_some(pending.written));
        state.absent_columns.clone_from(&evolution.absent);
        Ok(applied)
    }

    pub fn commit(&mut self) -> Result<&Table> {
        self.transaction.commit(if self.options.backfill { Operation::Backfill } else { Operation::Snapshot })
    }
}
