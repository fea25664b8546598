//! Describing a group of opened extracts to the engine as one job, and running it.

use itertools::{Itertools, izip};

use super::{Merge, Opened};
use crate::commands::cluster;
use crate::commands::snapshot::key_change;
use crate::engine::{CompiledRules, Effect, HiddenEvents, Job, JobResult, Step};
use crate::model::{ExtractKind, Micros, Result, Strategy};
use crate::scd::Policy;
use crate::table::{ErasureKind, Layout, UncommittedFiles};
use crate::values::types;

impl Merge<'_> {
    pub(super) fn hidden_events(&self) -> Result<HiddenEvents> {
        if self.rules.extract != ExtractKind::Changes {
            return Ok(HiddenEvents::default());
        }
        let state = &self.contents().state;
        HiddenEvents::read(
            [&state.hidden_events, &state.hidden_sequences],
            self.transaction.place(),
            &self.ctx.scratch(),
        )
    }

    pub(super) fn policy(&self) -> Policy {
        Policy {
            compares_values: self.rules.strategy == Strategy::Check || self.changes_comparison(),
            hard_deletes: self.rules.hard_deletes,
            is_log: self.rules.extract == ExtractKind::Changes,
            has_cut_times: self.contents().state.has_cut_times,
            has_early_starts: self.contents().state.has_early_starts || self.rules.first_valid_from.is_some(),
            zone: self.zone,
        }
    }

    /// Runs the engine's job for a group of extracts.
    pub(super) fn run(
        &self,
        group: &[Opened],
        hidden_events: &HiddenEvents,
        output: Option<&UncommittedFiles>,
        check_effect: &(dyn Fn(&Effect) -> Result<()> + Sync),
    ) -> Result<JobResult> {
        let rules = &self.rules;
        let contents = self.contents();
        let first = &group[0];
        let mut compiled = CompiledRules::new(&first.layout, rules, self.zone, first.pending.as_of)?;
        compiled.cuts_times = contents.state.has_cut_times;
        let erased_keys = self.erased_keys(ErasureKind::Keys, &compiled)?;
        let before = self.layout()?;
        let valid_to_current = before.as_ref().map_or(rules.valid_to_current, |before| before.valid_to_current);
        let stored_layout = Layout { valid_to_current, ..first.layout.clone() };
        let scratch = self.ctx.scratch();
        let positions = types::positions(first.layout.schema.fields());
        let is_retyped = |old: &arrow::datatypes::FieldRef| {
            let new = positions.get(old.name().as_str()).map(|position| first.layout.schema.field(*position));
            new.is_some_and(|new| new.data_type() != old.data_type())
        };
        let retypes = contents.schema.fields().iter().any(is_retyped);
        if before.is_some() && (key_change::differs(&contents.state.rules, rules) || retypes) {
            let respellings = |can_rebuild| {
                key_change::respellings(&self.snapshot.name, &contents.schema, &first.layout.schema, can_rebuild)
            };
            let is_respelt = respellings(false).next().is_some();
            let can_rebuild = is_respelt && self.rebuild_inputs()?.is_some_and(|inputs| inputs.are_all_there());
            key_change::check_history(contents, &compiled, &stored_layout, can_rebuild, &scratch)?;
            respellings(can_rebuild).for_each(|warning| self.ctx.warn(warning));
        }

        let is_log = rules.extract == ExtractKind::Changes;
        let dates = |Opened { extract, pending, .. }: &Opened| {
            let dates = (0..extract.parts().len()).map(|part| pending.dates.get(extract.file_of(part)).copied());
            dates.collect::<Option<Vec<_>>>().unwrap_or_default()
        };
        let dates = group.iter().map(dates).collect_vec();
        let before_each =
            group.iter().scan(contents.state.as_of, |before, opened| Some(before.replace(opened.pending.as_of)));
        let steps =
            izip!(group, &dates, before_each).map(|(Opened { extract, pending, markers, .. }, dates, before)| {
                let as_of = if is_log { self.log_time(pending) } else { pending.as_of };
                Step {
                    extract,
                    label: &pending.label,
                    as_of,
                    written: pending.written,
                    dates,
                    markers,
                    previous: (!is_log).then(|| before.max(contents.state.noted_after).unwrap_or(Micros::MIN)),
                    events_from: pending.events_from.unwrap_or(Micros::MIN),
                }
            });
        let flags = |layout: &Layout| (layout.is_deleted.is_some(), layout.is_current.is_some());
        let job = Job {
            rules,
            policy: self.policy(),
            compiled: &compiled,
            has_mixed_times: contents.state.has_mixed_times,
            steps: &steps.collect_vec(),
            files: &contents.files,
            stored_layout: &stored_layout,
            rewrites_all: retypes
                || valid_to_current != rules.valid_to_current
                || before.is_some_and(|before| flags(&before) != flags(&first.layout)),
            drops_deletion_vectors: !contents.allows_deletion_vectors(),
            uses_deletion_vectors: self.snapshot.deletion_vectors && !self.options.dry_run && !self.options.rebuild,
            check_effect,
            erased_keys: &erased_keys,
            hidden_events,
            tuning: &self.ctx.tuning,
            scratch: &scratch,
            observer: &self.ctx.observer,
        };
        if cluster::is_distributed(self.options.cluster.as_ref(), self.ctx) {
            // Executors read the job from the table's folder, even if it writes nothing.
            self.transaction.output()?;
        }
        cluster::run(self.options.cluster.as_ref(), &job, output, self.transaction.place(), self.ctx)
    }
}
