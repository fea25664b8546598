//! What an extract must pass before it is applied: the limits, the signs of a half upload, renames and its order.

use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

use super::{Merge, Opened};
use crate::commands::snapshot::late_extracts::replay_command;
use crate::commands::snapshot::pending_extracts::Pending;
use crate::commands::snapshot::rebuild_guard::Guard;
use crate::commands::snapshot::truncated_field::TruncatedFieldCheck;
use crate::commands::snapshot::{change_limits, half_uploads, renames};
use crate::engine::{self, CompiledRules, Effect};
use crate::history::keys::KeyParts;
use crate::model::{Error, ErrorKind, ExtractKind, HardDeletes, Input, Result, Rules, counted, time};
use crate::sql::Expression;
use crate::table::{Contents, Counts, Delivery};
use crate::values::{millisecond_times, types};

impl Merge<'_> {
    /// Whether a rebuild replays an extract that the table had accepted. The rebuild's own guard judges those.
    pub(super) fn is_replayed(&self, pending: &Pending) -> bool {
        pending.events_from.is_some() || self.guard.is_some_and(|guard| guard.covers(pending.as_of))
    }

    /// Passes on a `reason` to think that an extract is half uploaded, unless the extract is excused.
    pub(super) fn doubt(&self, pending: &Pending, reason: Option<String>) -> Option<String> {
        let is_reread = self.contents().state.etag_hash == pending.etag_hash;
        let reason = reason.filter(|_| !is_reread && !self.is_replayed(pending))?;
        if !self.options.allow_incomplete {
            return Some(reason);
        }
        // The flag is meant for the extract that was reported. Behind that one, the newest may still be on its way.
        let mut accepted = self.accepted.lock();
        let is_first = accepted.first().is_none_or(|first| *first >= pending.as_of);
        if !is_first && half_uploads::why_overdue(pending, self.ctx.now).is_none() {
            return Some(reason);
        }
        if accepted.insert(pending.as_of) && !is_first {
            let name = &self.snapshot.name;
            self.ctx.warn(format!(
                "snapshot `{name}`: `--allow-incomplete` also accepts {}, though {reason}",
                pending.label
            ));
        }
        None
    }

    /// Why an extract's listing makes it look half uploaded, as the next one or as the one after `previous`.
    pub fn doubt_listing(&self, pending: &Pending, previous: Option<&Opened>) -> Option<String> {
        self.doubt(pending, half_uploads::in_listing(pending, self.sources_before(previous), self.rules.extract))
    }

    pub(super) fn doubt_counts(&self, opened: &Opened, before: &Delivery, counts: &Counts) -> Option<String> {
        let reason = half_uploads::in_counts(opened.pending, &opened.sources, before, counts);
        self.doubt(opened.pending, reason.filter(|_| self.rules.extract == ExtractKind::Full))
    }

    /// Holds one of a group's extracts to `max_deletes` and `max_changes`.
    pub(super) fn check_limits(&self, opened: &Opened, effect: &Effect) -> Result<()> {
        if self.is_replayed(opened.pending) {
            return Ok(());
        }
        if !self.options.allow_changes {
            change_limits::check_changes(self.snapshot, effect)?;
        }
        if self.options.allow_deletes {
            return Ok(());
        }
        let doubt = || self.doubt_counts(opened, &self.delivery, &effect.counts);
        let checked = change_limits::check_deletes(self.snapshot, effect, doubt);
        let checked = checked.or_else(|refusal| Err(self.with_respelt_key(refusal, opened, effect)?));
        let is_stored_time = self.base().is_some_and(|base| Some(opened.pending.as_of) <= base.state.as_of);
        if is_stored_time && self.guard.is_some_and(Guard::needs_comparison) {
            let mut deferred = self.deferred_refusal.lock();
            *deferred = deferred.take().or(checked.err());
            return Ok(());
        }
        checked
    }

    /// Accepting the deletes would cut every history in two if the keys are only spelt otherwise.
    fn with_respelt_key(&self, refusal: Error, opened: &Opened, effect: &Effect) -> Result<Error> {
        let compiled = CompiledRules::new(&opened.layout, &self.rules, self.zone, opened.pending.as_of)?;
        let is_text = |part: &&Expression| types::is_text(&part.data_type);
        if !compiled.key.iter().any(|part| is_text(&part)) {
            return Ok(refusal);
        }
        let Some((old, new)) = engine::find_respelt(&effect.lost.first, &compiled, &opened.extract)? else {
            return Ok(refusal);
        };
        let plain = |part: &Expression| {
            let is_word = part.name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            let sql = if part.is_column() && !is_word { format!("\"{}\"", part.name) } else { part.name.clone() };
            serde_json::json!(if is_text(&part) { format!("lower(trim({sql}))") } else { sql })
        };
        Ok(refusal.details([format!("the extract has {new} where the table has {old}")]).hint(format_args!(
            "nothing was written; the keys differ only in letter case or spaces, so set `unique_key: [{}]` to keep their histories",
            compiled.key.iter().map(plain).format(", ")
        )))
    }

    /// Refuses what a rebuild has put off refusing until its result was compared.
    pub fn check_deferred(&self) -> Result<()> {
        self.deferred_refusal.lock().take().map_or(Ok(()), Err)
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
            *verdict.lock() = change_limits::check_deletes(self.snapshot, effect, || Some(reason.to_owned()));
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

    /// The table as it is, in the columns and under the rules that it would have after an extract.
    pub(super) fn stored_as_after(&self, opened: &Opened) -> Arc<Contents> {
        let mut stored = Contents { schema: opened.layout.schema.clone(), ..self.contents().clone() };
        stored.state.rules = Rules { valid_to_current: stored.state.rules.valid_to_current, ..self.rules.clone() };
        Arc::new(stored)
    }

    /// Says why an extract looks cut short inside its last field, if it does.
    pub(super) fn find_cut_field(&self, opened: &Opened) -> Result<Option<String>> {
        if opened.unterminated.is_empty() || self.contents().files.is_empty() {
            return Ok(None);
        }
        let check =
            TruncatedFieldCheck { applied: &opened.extract, stored: &self.stored_as_after(opened), ctx: self.ctx };
        opened.unterminated.iter().map(|source| check.evidence(source)).find_map(Result::transpose).transpose()
    }

    /// Refuses a rename that would hide values. Gives the pairs of columns that a later extract must settle.
    pub(super) fn check_renames(&self, opened: &Opened) -> Result<Vec<(String, String)>> {
        if opened.possible_renames.is_empty() || self.contents().files.is_empty() {
            return Ok(Vec::new());
        }
        let is_sql = matches!(self.snapshot.input, Input::Query(_));
        renames::check(&opened.possible_renames, &opened.extract, &self.stored_as_after(opened), is_sql, self.ctx)
            .map_err(|error| error.within(&opened.pending.label))
    }

    /// Refuses the first extract after another engine has cut the times in keys, which would all seem to be new.
    pub(super) fn check_key_times(&self, opened: &Opened) -> Result<()> {
        let was_known = self.base().is_some_and(|base| base.state.has_cut_times);
        if was_known || !self.contents().state.has_cut_times {
            return Ok(());
        }
        let schema = opened.extract.schema();
        let key = KeyParts::new(&self.rules, schema)?;
        let times =
            key.columns().iter().copied().filter(|column| *schema.field(*column).data_type() == types::instant());
        let times = times.collect_vec();
        for part in (0..opened.extract.parts().len()).filter(|_| !times.is_empty()) {
            for batch in opened.extract.read(part, &times, None)? {
                let batch = batch?;
                if millisecond_times::cut(&batch)? != batch {
                    return Err(Error::refused("another engine has cut the times in the table's keys to milliseconds").hint(
                        "nothing was written; return to the commit before its OPTIMIZE, with `--to-version` of the `rollback` command",
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_same_time(&self, pending: &Pending, counts: &Counts) -> Result<()> {
        let state = &self.contents().state;
        // A new definition may read the same files differently. It does not excuse other files.
        let is_reread = state.definition != self.definition && state.listing_hash == pending.listing_hash;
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
        .hint(match pending.is_dated() {
            true => format!("nothing was written; if it is a correction, {} takes it in", replay_command(self.snapshot, pending.as_of)),
            false => "nothing was written; give it a later time, or undo the applied one with `lakesnap rollback` and run again".to_owned(),
        }))
    }
}
