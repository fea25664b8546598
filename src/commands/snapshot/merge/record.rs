//! Recording an applied extract in the table's state, and warning of what it could not do.

use arrow::datatypes::Schema;
use itertools::Itertools;

use super::{Merge, Opened};
use crate::commands::snapshot::late_extracts::replay_command;
use crate::commands::snapshot::pending_extracts::Pending;
use crate::commands::snapshot::rebuild_guard::Inputs;
use crate::commands::snapshot::{applied_files, definition, masks};
use crate::engine::{EventTimes, NOTE_BYTES};
use crate::model::time::SECOND;
use crate::model::{Error, ExtractKind, Micros, OnLateData, Result, counted};
use crate::storage::Kept;
use crate::table::{Applied, Counts, Provenance, Shape};

/// What applying one extract came to.
pub(super) struct Outcome<'a> {
    pub counts: Counts,
    pub notes: Vec<Kept>,
    /// How many erased keys it brought back.
    pub returned_keys: u64,
    pub events: &'a EventTimes,
    pub content_hash: Option<String>,
    /// The table before it.
    pub before: Option<Shape>,
}

impl Merge<'_> {
    /// Where a replay would have to start to take in the late events, unless this one does.
    fn late_from(&self, events: &EventTimes) -> Option<Micros> {
        let is_left_out = |time: &Micros| self.options.replay_from.is_none_or(|from| *time < from);
        events.earliest_late.filter(is_left_out).map(|time| time - time.rem_euclid(SECOND))
    }

    pub(super) fn check_late_events(&self, pending: &Pending, count: u64, events: &EventTimes) -> Result<()> {
        let Some(from) = self.late_from(events).filter(|_| self.snapshot.on_late_data == OnLateData::Fail) else {
            return Ok(());
        };
        let rows = counted(count, "row");
        Err(Error::refused(format!(
            "{rows} of {} came after a later event of the same key, and `on_late_data` is `fail`",
            pending.label
        ))
        .hint(format_args!(
            "nothing was written; {} puts late rows in their place",
            replay_command(self.snapshot, from)
        )))
    }

    fn warn_of_stale_rows(&self, label: &str, outcome: &Outcome) -> Result<()> {
        let name = &self.snapshot.name;
        let rows = counted(outcome.counts.stale, "row");
        if self.rules.extract != ExtractKind::Changes && outcome.counts.stale > 0 {
            self.ctx.warn(format!("snapshot `{name}`: {rows} of {label} had an earlier `updated_at` than the stored one and changed nothing"));
        }
        let replays = self.snapshot.on_late_data == OnLateData::Replay && !self.options.dry_run;
        if let Some(from) = self.late_from(outcome.events).filter(|_| !replays) {
            let inputs =
                Inputs::since(self.snapshot, &self.contents().state, self.transaction.place(), from, self.ctx)?;
            let advice = match inputs.can_be_replayed() {
                true => format!("; {} puts late rows in their place", replay_command(self.snapshot, from)),
                false => String::new(),
            };
            self.ctx.warn(format!("snapshot `{name}`: {rows} of {label} came after a later event of the same key and changed nothing{advice}"));
        }
        Ok(())
    }

    pub(super) fn record(&mut self, opened: &Opened, outcome: Outcome) -> Result<Applied> {
        let pending = opened.pending;
        let evolution = &opened.evolution;
        let name = &self.snapshot.name;
        let label = &pending.label;
        let is_log = self.rules.extract == ExtractKind::Changes;
        self.warn_of_stale_rows(label, &outcome)?;
        if outcome.returned_keys > 0 {
            self.ctx.warn(format!(
                "snapshot `{name}`: {label} brings back {}; remove such a key at the source, or erase it again with `--forever`",
                counted(outcome.returned_keys, "erased key")
            ));
        }
        if !evolution.added.is_empty() && !evolution.dropped.is_empty() {
            let dropped = evolution.dropped.join("`, `");
            let added = evolution.added.join("`, `");
            self.ctx.warn(format!(
                "snapshot `{name}`: {label} drops `{dropped}` and adds `{added}`; if that is a rename, list the other name \
                 under the column's `aliases`, so that it makes no false history"
            ));
        }
        if outcome.before.is_none() && self.base().is_none() {
            names_that_spark_refuses(&opened.layout.schema).inspect(|names| {
                self.ctx.warn(format!(
                    "snapshot `{name}`: Spark reads the table, but will not set its comments or properties, because of the \
                     characters in {names}; to rename such a column, list it under `columns` with its present name in `aliases`"
                ));
            });
        }
        let mut journal = std::mem::take(&mut self.transaction.contents.state.edit_notes);
        let size_before = journal.size();
        for notes in outcome.notes.iter().filter(|notes| notes.size() > 0) {
            journal.append_large(&notes.read(0..notes.size())?, self.transaction.output()?)?;
        }
        let notes = (journal.size() - size_before) / NOTE_BYTES;

        let late_from = self.late_from(outcome.events).filter(|_| self.snapshot.on_late_data == OnLateData::Replay);
        let state = &mut self.transaction.contents.state;
        state.edit_notes = journal;
        state.noted_after.take_if(|_| is_log);
        masks::record(self.snapshot, &opened.layout.schema, state, self.mask_key.as_ref());
        state.source_types.clone_from(&opened.source_types);
        state.listing_hash.clone_from(&pending.listing_hash);
        state.applied_files.append(&pending.file_records);
        state.applied_file_times.append(&applied_files::time_records(
            &pending.file_times,
            &opened.extract,
            outcome.events,
        ));
        state.applied_files_lost_to = None;
        if pending.loads.replace_others {
            state.reloaded_after = state.loaded_until.or(state.as_of);
        }
        state.loaded_until = opened.markers.loaded_until;
        state.events_from.take_if(|_| pending.events_from.is_some());
        state.late_events_from = state.late_events_from.into_iter().chain(late_from).min();
        state.rules.clone_from(&self.rules);
        state.timezone = definition::timezone(self.snapshot);
        state.definition.clone_from(&self.definition);
        state.etag_hash.clone_from(&pending.etag_hash);
        state.as_of = Some(pending.as_of);
        state.written = state.written.max((pending.files > 0).then_some(pending.written));
        state.absent_columns.clone_from(&evolution.absent);

        let after = self.shape()?;
        let applied = Applied {
            as_of: pending.as_of,
            extract: label.clone(),
            listing_hash: pending.listing_hash.clone(),
            files: pending.files,
            written: pending.written,
            is_log,
            definition: self.definition.clone(),
            inputs: pending.inputs.clone(),
            version: self.transaction.version(),
            applied_at: self.ctx.now,
            counts: outcome.counts,
            schema_changes: [std::mem::take(&mut self.schema_changes), evolution.in_words()].concat(),
            columns: evolution.present.clone(),
            provenance: Provenance {
                notes: (!is_log).then_some(notes),
                before: outcome.before.filter(|before| Some(before) != after.as_ref()).map(Box::new),
                rows: opened.extract.rows(),
                etag_hash: pending.etag_hash.clone(),
                names_hash: pending.names_hash(),
                content_hash: outcome.content_hash.unwrap_or_default(),
                sources: opened.sources.clone(),
                earliest_event: outcome.events.earliest,
                latest_event: outcome.events.latest(),
            },
        };
        self.transaction.record(&applied)?;
        Ok(applied)
    }
}

/// Spark allows these characters only under column mapping, which lakesnap does not write.
fn names_that_spark_refuses(schema: &Schema) -> Option<String> {
    let names = schema.flattened_fields().into_iter().map(|field| field.name());
    let refused = names.filter(|name| name.contains([' ', ',', ';', '{', '}', '(', ')', '=', '\n', '\t']));
    Some(refused.take(5).map(|name| format!("`{name}`")).join(", ")).filter(|names| !names.is_empty())
}
