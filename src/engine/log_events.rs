//! The events of one key of a change log: its own rows, and the deletes that a truncate or a reload implies.

use super::log_markers::LogMarkers;
use super::shuffle_record::Record;
use crate::model::Micros;
use crate::scd::Observation;
use crate::scd::change_log::{EventKind, LogEvent};

#[derive(Clone, Copy)]
pub struct Event<'a> {
    /// Counted within its extract.
    pub part: u32,
    pub kind: EventKind,
    pub file_date: Option<&'a Micros>,
    pub record: Record<'a>,
}

impl LogEvent for Event<'_> {
    fn observation(&self) -> Observation {
        self.record.observation()
    }

    fn sequence(&self) -> &[u8] {
        self.record.order
    }

    fn file_date(&self) -> Option<Micros> {
        self.file_date.copied()
    }

    fn kind(&self) -> EventKind {
        self.kind
    }
}

impl<'a> Event<'a> {
    /// `dates` are those of the parts' files.
    pub fn new(part: u32, record: Record<'a>, markers: &LogMarkers, dates: &'a [Micros]) -> Self {
        let is_first_load = !markers.is_reload && markers.load_parts.binary_search(&part).is_ok();
        let kind = if is_first_load { EventKind::FirstLoad } else { EventKind::Change };
        Self { part, kind, file_date: dates.get(part as usize), record }
    }

    pub fn is_implied(&self) -> bool {
        matches!(self.kind, EventKind::Truncate | EventKind::NotReloaded)
    }
}

/// Puts the implied deletes among a key's `events`, which are in the order of their files.
pub fn add_implied<'a>(events: &mut Vec<Event<'a>>, markers: &'a LogMarkers, dates: &'a [Micros]) {
    let delete = |kind, (part, row), updated_at, order| {
        let record = Record { row, is_deleted: true, updated_at, order, ..Record::default() };
        Event { part, kind, file_date: dates.get(part as usize), record }
    };
    let is_reloaded = events.iter().any(|event| markers.load_parts.binary_search(&event.part).is_ok());
    if let Some((part, (start, _))) = markers.load_parts.first().zip(markers.load_times)
        && markers.deletes_absent_keys
        && !is_reloaded
    {
        events.push(delete(EventKind::NotReloaded, (*part, 0), Some(start), &[]));
    }
    let truncates = markers.truncates.iter();
    events.extend(truncates.map(|at| delete(EventKind::Truncate, at.position, at.time, at.sequence.as_slice())));
    events.sort_by_key(|event| (event.part, event.record.row));
}
