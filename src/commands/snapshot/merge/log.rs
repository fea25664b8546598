//! What a change log needs before the engine applies it: its full loads placed, and its unchanged values filled in.

use super::Merge;
use crate::commands::snapshot::pending_extracts::Pending;
use crate::engine::{CompiledRules, LogMarkers, UnchangedValues};
use crate::extract::Extract;
use crate::model::time::DAY;
use crate::model::{Micros, Result, counted};
use crate::scd::change_log::LogFold;
use crate::table::Layout;

impl Merge<'_> {
    /// The moment of the run. A log's folder may be named after the start of a month, which says nothing about what lies ahead.
    pub(super) fn log_time(&self, pending: &Pending) -> Micros {
        if pending.is_dated() { pending.as_of.max(self.ctx.now) } else { pending.as_of }
    }

    pub(super) fn prepare_log(
        &self,
        pending: &Pending,
        extract: &mut Extract,
        compiled: &CompiledRules,
    ) -> Result<LogMarkers> {
        let state = &self.contents().state;
        let now = self.log_time(pending);
        let is_load = |file: &str| pending.loads.names.contains(file);
        let mut markers = LogMarkers::find(compiled, extract, is_load, now)?;
        let load_times = markers.load_times.filter(|_| !markers.load_parts.is_empty());
        // The files of one parallel load can come in several runs.
        let is_much_later = load_times.zip(state.loaded_until).is_some_and(|((first, _), last)| first > last + DAY);
        markers.is_reload = pending.loads.replace_others || is_much_later || state.reloaded_after.is_some();
        markers.deletes_absent_keys = markers.is_reload && load_times.is_some() && pending.loads.are_all;
        markers.loaded_until = state.loaded_until.max(markers.load_times.map(|(_, last)| last));

        let stored_layout = Layout { valid_to_current: state.rules.valid_to_current, ..compiled.layout.clone() };
        let values = UnchangedValues {
            compiled,
            files: &self.contents().files,
            stored_layout: &stored_layout,
            truncates: &markers.truncates,
            scratch: &self.ctx.scratch(),
        };
        let order = markers.order(&self.rules);
        for (column, rows) in values.fill(extract, LogFold::new(self.policy(), order, now, Micros::MIN))? {
            self.ctx.warn(format!(
                "snapshot `{}`: in {} of {}, `{column}` is NULL, since the log leaves its unchanged value out and the table has no \
                 earlier one; `REPLICA IDENTITY FULL` on the source table makes every event whole",
                self.snapshot.name,
                counted(rows, "row"),
                pending.label
            ));
        }
        Ok(markers)
    }
}
