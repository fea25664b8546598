//! Comparing the open versions with an extract: to overwrite columns, to warn of one that needs it, or to verify them.

use itertools::Itertools;

use super::{Merge, Opened};
use crate::engine::{CompiledRules, Differences, HiddenEvents, Job, Step, Totals};
use crate::history::key_join::differences;
use crate::model::{Error, ExtractKind, Micros, Result, Strategy, counted};
use crate::scd::Policy;
use crate::sql::Expression;
use crate::table::{ErasureKind, FileEntry};

impl Merge<'_> {
    /// Runs `work` on the live versions in `files` that differ from the extract in the columns that `choose` gives.
    fn with_differences<T>(
        &self,
        opened: &Opened,
        files: &[FileEntry],
        hidden_events: Option<&HiddenEvents>,
        choose: impl Fn(&CompiledRules) -> Vec<String>,
        work: impl FnOnce(Differences, &CompiledRules, &[String]) -> Result<T>,
    ) -> Result<Option<T>> {
        let compile = || {
            let mut compiled = CompiledRules::new(&opened.layout, &self.rules, self.zone, opened.pending.as_of)?;
            compiled.cuts_times = self.contents().state.has_cut_times;
            Ok::<_, Error>(compiled)
        };
        let rules = compile()?;
        // A column that the extract lacks keeps its last values.
        let mut names = choose(&rules);
        names.retain(|name| opened.extract.schema().index_of(name).is_ok());
        if names.is_empty() || files.is_empty() {
            return Ok(None);
        }
        let schema = &opened.layout.schema;
        let mut compiled = compile()?;
        compiled.checked = names.iter().map(|name| Expression::column(schema, schema.index_of(name)?)).try_collect()?;
        let step = Step {
            extract: &opened.extract,
            label: &opened.pending.label,
            as_of: opened.pending.as_of,
            written: opened.pending.written,
            dates: &[],
            previous: None,
            events_from: Micros::MIN,
            markers: &opened.markers,
        };
        let has_order_in_time =
            self.rules.strategy == Strategy::Timestamp || self.rules.extract == ExtractKind::Changes;
        let job = Job {
            rules: &self.rules,
            policy: Policy { compares_values: true, ..self.policy() },
            compiled: &compiled,
            has_mixed_times: false,
            steps: &[step],
            files,
            stored_layout: &opened.layout,
            rewrites_all: false,
            drops_deletion_vectors: false,
            uses_deletion_vectors: false,
            check_effect: &|_| Ok(()),
            erased_keys: &self.erased_keys(ErasureKind::Keys, &compiled)?,
            hidden_events: hidden_events.unwrap_or(&NO_EVENTS),
            tuning: &self.ctx.tuning,
            scratch: &self.ctx.scratch(),
            observer: &self.ctx.observer,
        };
        work(Differences::find(&job, has_order_in_time && hidden_events.is_some())?, &rules, &names).map(Some)
    }

    /// Gives the versions in `files` the extract's `overwrite_cols`, and counts those that change.
    pub(super) fn overwrite(
        &self,
        opened: &Opened,
        files: &mut Vec<FileEntry>,
        hidden_events: &HiddenEvents,
    ) -> Result<u64> {
        if self.rules.overwrite_cols.is_none() {
            return Ok(0);
        }
        let write = |found: Differences, rules: &CompiledRules, _: &[String]| {
            Ok((found.totals.differing, found.overwrite(rules, self.transaction.output()?)?))
        };
        let written =
            self.with_differences(opened, files, Some(hidden_events), |rules| rules.overwritten.clone(), write)?;
        Ok(written.map_or(0, |(count, new)| {
            *files = new;
            count
        }))
    }

    /// Gives the open versions the overwritten values of the last extract that has been applied.
    pub fn restore_overwritten(&mut self, opened: &Opened) -> Result<()> {
        let mut files = self.contents().files.clone();
        self.overwrite(opened, &mut files, &NO_EVENTS)?;
        self.transaction.contents.schema = opened.layout.schema.clone();
        self.transaction.contents.files = files;
        Ok(())
    }

    /// Under `timestamp`, a column that is added and filled in bulk reaches no version.
    pub(super) fn warn_of_filled_columns(&self, added: &[String], opened: &Opened, files: &[FileEntry]) -> Result<()> {
        let left_out =
            |rules: &CompiledRules| added.iter().filter(|name| !rules.overwritten.contains(name)).cloned().collect();
        let counts = self.with_differences(opened, files, Some(&NO_EVENTS), left_out, by_column)?.unwrap_or_default();
        for (column, count) in counts {
            self.ctx.warn(format!(
                "snapshot `{}`: the new column `{column}` has a value in {} whose `updated_at` has not moved, and stays NULL there; \
                 list it under `overwrite_cols` to keep the open versions up to date",
                self.snapshot.name,
                counted(count, "row")
            ));
        }
        Ok(())
    }

    /// How the live versions differ from an extract: in all, and in each column in which some do.
    pub fn compare(&self, opened: &Opened) -> Result<(Totals, Vec<(String, u64)>)> {
        let all = |rules: &CompiledRules| {
            rules.layout.data_schema().fields().iter().map(|field| field.name().clone()).collect()
        };
        let count = |found: Differences, rules: &CompiledRules, names: &[String]| {
            Ok((found.totals, by_column(found, rules, names)?))
        };
        let nothing_stored =
            (Totals { only_in_extract: opened.extract.rows() as u64, ..Totals::default() }, Vec::new());
        Ok(self.with_differences(opened, &self.contents().files, None, all, count)?.unwrap_or(nothing_stored))
    }
}

static NO_EVENTS: std::sync::LazyLock<HiddenEvents> = std::sync::LazyLock::new(HiddenEvents::default);

fn by_column(found: Differences, rules: &CompiledRules, names: &[String]) -> Result<Vec<(String, u64)>> {
    let of_spans = found.compare(|before, after| {
        let [before, after] = [before, after].map(|columns| rules.as_compared(names, columns));
        let differs = differences(&before?, &after?)?;
        Ok(differs.iter().map(|rows| rows.iter().filter(|differs| **differs).count() as u64).collect_vec())
    })?;
    let totals = (0..names.len()).map(|column| of_spans.iter().map(|counts| counts[column]).sum());
    Ok(names.iter().cloned().zip(totals).filter(|(_, count)| *count > 0).collect())
}
