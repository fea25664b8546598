//! A table's next contents, as extracts are applied to them.

use arrow::datatypes::Schema;
use itertools::Itertools;

use super::columns::Evolution;
use super::pending::Pending;
use super::{Options, definition, key_change, replay};
use crate::engine::{Job, KeyNotes, Output, Plan, Step};
use crate::extract::{self, Extract, Reading};
use crate::model::{
    Error, ExtractKind, Input, OnSchemaChange, Result, Rules, Snapshot, Strategy, counted, normal_name, time,
};
use crate::ops::relations::Opener;
use crate::ops::{Context, cluster};
use crate::scd::Policy;
use crate::storage::Place;
use crate::table::{self, Applied, Contents, Counts, FileEntry, Journal, Layout, SourceTypes, State, Table};

pub struct Draft<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    place: &'a Place,
    /// The version that the next commit builds on.
    base: Option<Table>,
    /// Has no columns until the first extract.
    contents: Contents,
    rules: Rules,
    zone: chrono_tz::Tz,
    definition: String,
    erased_keys: KeyNotes,
    /// In a rebuild, the extracts that the table was made of.
    replayed: Vec<Applied>,
}

/// An extract that is ready for the engine.
pub struct Opened<'p> {
    pending: &'p Pending,
    pub extract: Extract,
    /// The table's columns once it is applied.
    pub layout: Layout,
    evolution: Evolution,
    source_types: SourceTypes,
    /// No other extract can share its job.
    pub stands_alone: bool,
}

impl<'a> Draft<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        options: &'a Options,
        ctx: &'a Context,
        place: &'a Place,
        base: Option<Table>,
    ) -> Result<Self> {
        let mut contents = base.as_ref().map_or_else(Contents::empty, |base| base.contents.clone());
        key_change::check_erasures(&contents.state, &definition::rules_for(snapshot, &contents.schema))?;
        let mut replayed = Vec::new();
        if options.rebuild {
            replayed = contents.state.applied(place)?;
            let State { erased_keys, erased_in, dead_bytes, vacuumed_before, .. } = contents.state;
            let state = State { erased_keys, erased_in, dead_bytes, vacuumed_before, ..State::default() };
            contents = Contents { state, properties: contents.properties, ..Contents::empty() };
        }
        contents.set_properties(snapshot);
        contents.state.skipped_before = contents.state.skipped_before.max(options.from);
        let erased_keys = KeyNotes::read(&contents.state.erased_keys, place)?;
        Ok(Self {
            snapshot,
            options,
            ctx,
            place,
            base,
            rules: definition::rules_for(snapshot, &contents.schema),
            zone: definition::timezone(snapshot).unwrap_or(chrono_tz::UTC),
            contents,
            definition: definition::definition(snapshot),
            erased_keys,
            replayed,
        })
    }

    pub fn files(&self) -> &[FileEntry] {
        &self.contents.files
    }

    /// The stored layout, which must have the meta columns that the config names.
    fn layout(&self) -> Result<Option<Layout>> {
        if self.contents.schema.fields().is_empty() {
            return Ok(None);
        }
        let (stored, named) = (self.contents.layout()?, Layout::of(&self.contents.schema, &self.rules)?);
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
        let (rules, state) = (&self.rules, &self.contents.state);
        let before = previous.map_or_else(|| self.layout(), |previous| Ok(Some(previous.layout.clone())))?;
        let known = before.as_ref().map_or_else(Schema::empty, Layout::data_schema);
        let reading = Reading { known: &known, scratch: &self.ctx.scratch(), observer: &self.ctx.observer };
        let mut opener = Opener::new(self.ctx, &pending.pick);
        opener.types = previous.map_or(&state.source_types, |previous| &previous.source_types).clone();
        let extract = match &self.snapshot.input {
            Input::Source(source) => extract::open(source, &pending.pick.listed(source, self.ctx)?, &reading)?,
            Input::Query(query) => {
                let (schema, batches) = opener.run(query)?;
                extract::stage(&pending.label, schema, batches, &reading)?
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
        Ok(Opened { pending, extract, layout, evolution, source_types: opener.types, stands_alone })
    }

    /// Stored times cannot be compared with ones that are now found another way.
    fn changes_comparison(&self) -> bool {
        let (now, state) = (&self.rules, &self.contents.state);
        let updated_at = |rules: &Rules| rules.updated_at.as_deref().map(normal_name);
        !self.files().is_empty()
            && (now.strategy != state.rules.strategy
                || updated_at(now) != updated_at(&state.rules)
                || self.zone != state.timezone.unwrap_or(chrono_tz::UTC))
    }

    /// Applies extracts that share a layout, wholly or not at all.
    pub fn apply(&mut self, group: &[Opened], output: Option<&Output>) -> Result<Vec<Applied>> {
        let (snapshot, rules, first) = (self.snapshot, &self.rules, &group[0]);
        let plan = Plan::new(&first.layout, rules, self.zone, first.pending.as_of)?;
        let before = self.layout()?;
        let valid_to_current = before.as_ref().map_or(rules.valid_to_current, |before| before.valid_to_current);
        let stored_layout = Layout { valid_to_current, ..first.layout.clone() };
        let scratch = self.ctx.scratch();
        let is_retyped = |old: &arrow::datatypes::FieldRef| {
            first.layout.schema.field_with_name(old.name()).is_ok_and(|new| new.data_type() != old.data_type())
        };
        let retypes = self.contents.schema.fields().iter().any(is_retyped);
        if before.is_some() && (key_change::differs(&self.contents.state.rules, rules) || retypes) {
            key_change::check_history(&self.contents, &plan, &stored_layout, &scratch)?;
            let warnings = key_change::respellings(&snapshot.name, &self.contents.schema, &first.layout.schema);
            warnings.for_each(|warning| self.ctx.warn(warning));
        }

        let is_log = rules.extract == ExtractKind::Changes;
        let no_events = Journal::default();
        let steps = group.iter().map(|Opened { extract, pending, .. }| {
            // A log's folder may be named after the start of a month, which says nothing about what lies in the future.
            let is_dated_log = is_log && pending.pick.extracts.iter().any(|(_, listed)| listed.as_of.is_some());
            let as_of = if is_dated_log { pending.as_of.max(self.ctx.now) } else { pending.as_of };
            Step { extract, label: &pending.label, as_of, written: pending.written }
        });
        let steps = steps.collect_vec();
        let job = Job {
            rules,
            policy: Policy {
                compares_values: rules.strategy == Strategy::Check || self.changes_comparison(),
                hard_deletes: rules.hard_deletes,
                is_log,
            },
            plan: &plan,
            has_mixed_times: self.contents.state.has_mixed_times,
            steps: &steps,
            files: self.files(),
            stored_layout: &stored_layout,
            rewrites_all: retypes
                || valid_to_current != rules.valid_to_current
                || before.is_some_and(|before| before.is_deleted.is_some() != first.layout.is_deleted.is_some()),
            uses_deletion_vectors: snapshot.deletion_vectors && !self.options.dry_run && !self.options.rebuild,
            max_deletes: (!self.options.allow_deletes).then_some(snapshot.max_deletes),
            erased_keys: &self.erased_keys,
            hidden_events: &KeyNotes::read(
                if is_log { &self.contents.state.hidden_events } else { &no_events },
                self.place,
            )?,
            scratch: &scratch,
            observer: &self.ctx.observer,
        };
        let outcome = cluster::run(self.options.cluster.as_ref(), &job, output, self.place)?;
        self.check_same_time(first.pending, &outcome.counts[0])?;
        for (opened, counts) in group.iter().zip(&outcome.counts).filter(|_| !self.options.allow_deletes) {
            replay::refuse_shortened(&self.replayed, opened.pending, counts)?;
        }

        self.contents.state.has_mixed_times |= self.changes_comparison();
        (self.contents.schema, self.contents.files) = (first.layout.schema.clone(), outcome.files);
        outcome.hidden_events.iter().for_each(|note| note.append_to(&mut self.contents.state.hidden_events));
        group.iter().zip(outcome.counts).map(|(opened, counts)| self.record(opened, counts)).collect()
    }

    fn check_same_time(&self, pending: &Pending, counts: &Counts) -> Result<()> {
        let state = &self.contents.state;
        // A new definition may read the same files differently. It does not excuse other files.
        let is_reread = state.definition != self.definition && state.outline == pending.outline;
        let repeats = state.as_of == Some(pending.as_of) && !is_reread;
        let differing = counts.new + counts.changed + counts.deleted;
        if !repeats || differing == 0 || self.rules.extract != ExtractKind::Full {
            return Ok(());
        }
        let (label, as_of, keys) = (&pending.label, time::text(pending.as_of), counted(differing, "key"));
        Err(Error::refused(format!(
            "{label} is out of order: an extract of {as_of} is already applied, and this one differs in {keys}"
        ))
        .hint(
            "nothing was written; give it a later time, or undo the applied one with `lakesnap rollback` and run again",
        ))
    }

    fn record(&mut self, opened: &Opened, counts: Counts) -> Result<Applied> {
        let (pending, evolution, name) = (opened.pending, &opened.evolution, &self.snapshot.name);
        let label = &pending.label;
        if counts.stale > 0 {
            let rows = counted(counts.stale, "row");
            self.ctx.warn(match self.rules.extract {
                ExtractKind::Changes => format!(
                    "snapshot `{name}`: {rows} of {label} came after a later event of the same key and changed nothing; \
                     `lakesnap backfill --rebuild --select {name}` puts late rows in their place"
                ),
                _ => format!("snapshot `{name}`: {rows} of {label} had an earlier `updated_at` than the stored one and changed nothing"),
            });
        }
        if !evolution.added.is_empty() && !evolution.dropped.is_empty() {
            let (dropped, added) = (evolution.dropped.join("`, `"), evolution.added.join("`, `"));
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
            version: self.base.as_ref().map_or(0, |base| base.version + 1),
            applied_at: self.ctx.now,
            counts,
            schema_changes: evolution.in_words(),
            columns: evolution.present.clone(),
        };
        let state = &mut self.contents.state;
        state.record(&applied)?;
        state.source_types.clone_from(&opened.source_types);
        state.outline.clone_from(&pending.outline);
        state.applied_files.append(&pending.file_records);
        (state.rules, state.timezone) = (self.rules.clone(), definition::timezone(self.snapshot));
        (state.definition, state.identity) = (self.definition.clone(), pending.identity.clone());
        (state.as_of, state.absent_columns) = (Some(pending.as_of), evolution.absent.clone());
        Ok(applied)
    }

    pub fn commit(&mut self) -> Result<&Table> {
        let operation = if self.options.backfill { "BACKFILL" } else { "SNAPSHOT" };
        let table = table::commit(self.place, self.base.as_ref(), self.contents.clone(), operation, self.ctx.now)?;
        self.contents = table.contents.clone();
        Ok(self.base.insert(table))
    }
}
