//! Opening a pending extract, and working out the columns that the table has once it is applied.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

use super::Merge;
use crate::commands::snapshot::pending_extracts::Pending;
use crate::commands::snapshot::schema_evolution::Evolution;
use crate::commands::snapshot::{half_uploads, renames};
use crate::engine::{CompiledRules, LogMarkers};
use crate::extract::{self, Arrays, Extract, Reading};
use crate::history::Rows;
use crate::history::relations::Opener;
use crate::history::version_scan::{Filter, Versions};
use crate::model::{Error, ExtractKind, Input, OnSchemaChange, Result, normal_name};
use crate::table::{Layout, SourceDelivery, SourceTypes};
use crate::values::types;

/// An extract that is ready for the engine.
pub struct Opened<'p> {
    pub(super) pending: &'p Pending,
    pub extract: Arc<Extract>,
    /// The table's columns once it is applied.
    pub layout: Layout,
    pub(super) evolution: Evolution,
    pub(super) markers: LogMarkers,
    pub(super) source_types: SourceTypes,
    /// How each source's extract arrived.
    pub(super) sources: Vec<SourceDelivery>,
    /// The sources' extracts that have lost their final line end.
    pub(super) unterminated: Vec<Arc<Extract>>,
    /// Pairs of an old and a new column that may be one.
    pub(super) possible_renames: Vec<(String, String)>,
    /// No other extract can follow it in its job.
    pub stands_alone: bool,
}

impl Opened<'_> {
    /// Whether it is checked against stored values, so that the extracts before it must have been applied.
    pub fn must_lead(&self) -> bool {
        !self.unterminated.is_empty() || !self.possible_renames.is_empty()
    }
}

impl Merge<'_> {
    /// Opens an extract as the next one to apply, or as the one after `previous`.
    pub fn open<'p>(&self, pending: &'p Pending, previous: Option<&Opened>) -> Result<Opened<'p>> {
        let rules = &self.rules;
        let state = &self.contents().state;
        let before = previous.map_or_else(|| self.layout(), |previous| Ok(Some(previous.layout.clone())))?;
        let known = before.as_ref().map_or_else(Schema::empty, Layout::data_schema);
        let stored = |name: &str| match previous {
            Some(_) => Err(Error::refused("the extracts before it must be applied first")),
            None => self.stored_values(name),
        };
        let scratch = self.ctx.scratch();
        let reading = Reading::new(&known, &scratch, &self.ctx.observer);
        let reading = Reading { keys: &rules.unique_key, stored: Some(&stored), masks: Some(&state.masks), ..reading };
        let mut opener = Opener::new(self.ctx, &pending.pick);
        opener.types = previous.map_or(&state.source_types, |previous| &previous.source_types).clone();
        opener.keys = reading.keys;
        opener.stored = reading.stored;
        opener.masks = reading.masks;
        opener.hides_values = !self.snapshot.masked_columns.is_empty();
        let mut extract = match &self.snapshot.input {
            Input::Source(source) => extract::open(source, &pending.pick.listed(source, self.ctx)?, &reading)?,
            Input::Query(query) => {
                let masked = &self.snapshot.masked_columns;
                let staged = opener.run(query).and_then(|(schema, batches)| {
                    extract::stage(&pending.label, with_notes_of_sources(&schema, &opener), batches, masked, &reading)
                });
                staged.map_err(|error| if masked.is_empty() { error } else { error.without_excerpt() })?
            }
        };
        // Only the first extract under a new mask has to show its column.
        if previous.is_none() {
            let own = if let Input::Source(source) = &self.snapshot.input { Some(source.as_ref()) } else { None };
            self.check_masked_columns(&extract, own, &reading)?;
            let untyped = Schema::empty();
            let reading = Reading { known: &untyped, stored: None, ..reading };
            opener
                .extracts
                .iter()
                .try_for_each(|(source, extract)| self.check_masked_columns(extract, Some(source), &reading))?;
        }

        let absent_before = previous.map_or(&state.absent_columns, |previous| &previous.evolution.absent);
        // An extract with no columns, such as an empty JSON file, says nothing about them.
        let has_columns = !extract.schema().fields().is_empty();
        let evolution = Evolution::new(&known, absent_before, if has_columns { extract.schema() } else { &known });
        let layout =
            Layout::around(&evolution.fields, rules, before.is_some_and(|before| before.is_deleted.is_some()))?;
        let is_empty_first = known.fields().is_empty() && extract.parts().is_empty();
        let compiled = CompiledRules::new(&layout, rules, self.zone, pending.as_of).map_err(|error| match is_empty_first {
            true => Error::refused(format!("{} has no rows to start a table from, and {}", pending.label, error.message))
                .hint("nothing was written; list it under `skip`, or give the columns' `data_type` under the source's `columns`"),
            false => error.within(&pending.label),
        })?;
        self.redact(&mut extract, &compiled)?;
        let markers = match rules.extract {
            ExtractKind::Changes => self.prepare_log(pending, &mut extract, &compiled)?,
            _ => LogMarkers::default(),
        };
        let extract = Arc::new(extract);
        if let Input::Source(source) = &self.snapshot.input {
            opener.extracts.push((source.as_ref().clone(), extract.clone()));
        }
        // A truncate has no key.
        if has_columns && (markers.truncates.is_empty() || markers.truncates.len() < extract.rows()) {
            compiled.check_extract(extract.schema()).map_err(|error| error.within(&pending.label))?;
        }
        if self.snapshot.on_schema_change == OnSchemaChange::Fail && !evolution.in_words().is_empty() {
            return Err(Error::refused(format!(
                "{} changes the columns, and `on_schema_change` is `fail`",
                pending.label
            ))
            .details(evolution.in_words())
            .hint("nothing was written; to accept the change, run once with `on_schema_change: append_new_columns`"));
        }
        let is_special =
            self.changes_comparison() || rules.extract == ExtractKind::Changes || state.as_of == Some(pending.as_of);
        // A version keeps the overwritten values that it had when it was closed.
        let is_special = is_special || rules.overwrite_cols.is_some();
        let stands_alone = is_special || compiled.on_extract().any(|expression| expression.reads_clock);
        let ledger = if evolution.dropped.is_empty() { Vec::new() } else { state.applied(self.transaction.place())? };
        let original = ledger.first().map_or(&[][..], |first| &first.columns);
        let unsettled = previous.map_or(&state.possible_renames, |previous| &previous.possible_renames);
        let possible_renames = renames::candidates(self.snapshot, &compiled, &evolution, original, unsettled);

        let opened = |source| opener.extracts.iter().find(|(opened, _)| opened == source).map(|(_, extract)| extract);
        let picked = &pending.pick.extracts;
        let sources =
            picked.iter().map(|(source, listed)| half_uploads::delivery_of(listed, opened(source).map(AsRef::as_ref)));
        let sources = sources.collect_vec();
        let lost = half_uploads::without_line_ends(pending, &sources, self.sources_before(previous));
        let unterminated = lost.filter_map(|index| opened(&picked[index].0)).cloned().collect();
        let source_types = opener.types;
        Ok(Opened {
            pending,
            extract,
            layout,
            evolution,
            markers,
            source_types,
            sources,
            unterminated,
            possible_renames,
            stands_alone,
        })
    }

    fn stored_values(&self, name: &str) -> Result<Arrays> {
        let contents = Arc::new(self.contents().clone());
        let Some(column) = types::find_field(contents.schema.fields(), name) else {
            return Ok(Box::new(std::iter::empty()));
        };
        let versions = Versions::scan(&contents, Filter::All, &[column], &self.ctx.scratch())?;
        Ok(Box::new(Rows::all_of(versions, self.ctx).batches.map_ok(|batch| batch.column(0).clone())))
    }

    pub(super) fn sources_before<'s>(&'s self, previous: Option<&'s Opened>) -> &'s [SourceDelivery] {
        previous.map_or(&self.delivery.sources, |previous| &previous.sources)
    }
}

/// A column of a SELECT means what a source's column of its name does.
fn with_notes_of_sources(schema: &Schema, opener: &Opener) -> SchemaRef {
    let of_sources = opener.extracts.iter().flat_map(|(_, extract)| extract.schema().fields());
    let noted: HashMap<_, _> = of_sources.map(|field| (normal_name(field.name()), field.metadata())).collect();
    let fields = schema.fields().iter().map(|field| match noted.get(&normal_name(field.name())) {
        Some(notes) => field.as_ref().clone().with_metadata((*notes).clone()),
        None => field.as_ref().clone(),
    });
    Schema::new(fields.collect_vec()).into()
}
