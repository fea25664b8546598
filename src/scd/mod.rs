//! The rules of a key's history, with no I/O and no clock.
//!
//! A history is a fold: [`Policy::step`] takes a key's [`Head`] and one [`Observation`], and gives the [`Edit`]
//! to make. One extract is one step. A change log and a backfill are many.

pub mod change_log;
pub mod change_token;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::model::time::{self, DAY};
use crate::model::{HardDeletes, Micros};

/// How far past its extract a time may lie and still be believed.
pub const CLOCK_TOLERANCE: Micros = 2 * DAY;

/// A key's latest version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    None,
    Live { updated_at: Micros, start: Micros, fingerprint: u64 },
    Tombstone { start: Micros },
    Ended { end: Micros },
}

/// What an extract says about a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Observation {
    /// Where stored times may be in milliseconds, `fingerprint` cuts the row's times to them and the other rounds them.
    Row {
        updated_at: Option<Micros>,
        fingerprint: u64,
        rounded_fingerprint: Option<u64>,
    },
    Delete {
        updated_at: Option<Micros>,
    },
    Absence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Nothing,
    /// Nothing, because the row is older than what is already known.
    Stale,
    /// Opens a version. An open one ends where it starts.
    Open {
        updated_at: Micros,
        start: Micros,
    },
    /// Ends the live version.
    Close {
        end: Micros,
    },
    /// Ends the live version and opens a tombstone.
    Tombstone {
        end: Micros,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// Whether a change is a different fingerprint, rather than a later `updated_at`.
    pub compares_values: bool,
    pub hard_deletes: HardDeletes,
    /// In a change log, times come from the events alone, so that it does not matter when they were read.
    pub is_log: bool,
    /// Another engine may have cut a stored `updated_at` to milliseconds.
    pub has_cut_times: bool,
    /// A first version may start before its `updated_at`.
    pub has_early_starts: bool,
    /// Where times without a zone were read.
    pub zone: chrono_tz::Tz,
}

impl Head {
    pub fn is_live(self) -> bool {
        matches!(self, Self::Live { .. })
    }

    /// The time of the key's latest event, as far as its versions show it.
    pub fn shown_event(self) -> Micros {
        match self {
            Self::None => Micros::MIN,
            Self::Live { updated_at, start, .. } => updated_at.min(start),
            Self::Tombstone { start: time } | Self::Ended { end: time } => time,
        }
    }

    /// The earliest time at which the next version may start.
    fn floor(self) -> Micros {
        match self {
            Self::None => Micros::MIN,
            Self::Live { start, .. } | Self::Tombstone { start } => start.saturating_add(1),
            Self::Ended { end } => end,
        }
    }

    fn is_from_the_future(self) -> bool {
        matches!(self, Self::Live { updated_at, start, .. } if updated_at > start)
    }
}

impl Observation {
    /// Its own time, unless that is too far past the moment `now` to be believed.
    fn believable_time(self, now: Micros) -> Option<Micros> {
        match self {
            Self::Row { updated_at, .. } | Self::Delete { updated_at } => {
                updated_at.filter(|time| *time <= now.saturating_add(CLOCK_TOLERANCE))
            }
            Self::Absence => None,
        }
    }

    fn at(mut self, time: Micros) -> Self {
        if let Self::Row { updated_at, .. } | Self::Delete { updated_at } = &mut self {
            *updated_at = Some(time);
        }
        self
    }

    /// When it took effect, in an extract that describes the moment `now`.
    fn time(self, now: Micros) -> Micros {
        self.believable_time(now).unwrap_or(now)
    }
}

/// Whether `stored` is `time` with its microseconds dropped or rounded away.
pub fn could_be_cut_to(time: Micros, stored: Micros) -> bool {
    stored % 1000 == 0 && (-500..1000).contains(&time.saturating_sub(stored))
}

impl Policy {
    /// A time in an hour that the clocks repeat is read as its first pass. It is the second if only that is in order.
    #[inline]
    fn no_earlier_than(&self, time: Micros, earliest: Micros) -> Micros {
        if time >= earliest || self.zone == chrono_tz::UTC {
            return time;
        }
        time::second_pass(time, self.zone).filter(|second| *second >= earliest).unwrap_or(time)
    }

    /// The head as it would be had its start not been moved back, which must make no difference to later versions.
    #[inline(always)]
    pub fn without_early_start(&self, head: Head, now: Micros) -> Head {
        match head {
            Head::Live { updated_at, start, fingerprint }
                if self.has_early_starts && updated_at <= now + CLOCK_TOLERANCE =>
            {
                Head::Live { updated_at, start: start.max(updated_at), fingerprint }
            }
            _ => head,
        }
    }

    /// Applies one observation from an extract that describes the moment `now`.
    #[inline(always)]
    pub fn step(&self, head: Head, seen: Observation, now: Micros) -> (Head, Edit) {
        let as_stored = head;
        let head = self.without_early_start(as_stored, now);
        let when = || match self.no_earlier_than(seen.time(now), head.floor()) {
            time if time >= head.floor() => time,
            _ if self.is_log => head.floor(),
            _ => now.max(head.floor()),
        };
        let Observation::Row { updated_at, fingerprint, rounded_fingerprint } = seen else {
            return match self.hard_deletes {
                HardDeletes::Invalidate if head.is_live() => (Head::Ended { end: when() }, Edit::Close { end: when() }),
                HardDeletes::NewRecord if head.is_live() => {
                    (Head::Tombstone { start: when() }, Edit::Tombstone { end: when() })
                }
                _ => (as_stored, Edit::Nothing),
            };
        };
        let updated_at = updated_at.unwrap_or(now);
        if let Head::Live { updated_at: known, fingerprint: stored, .. } = head {
            let is_same_time = updated_at == known || self.has_cut_times && could_be_cut_to(updated_at, known);
            if self.compares_values || (self.is_log && is_same_time) {
                if fingerprint == stored || rounded_fingerprint == Some(stored) {
                    return (as_stored, Edit::Nothing);
                }
            } else if is_same_time {
                return (as_stored, Edit::Nothing);
            } else if self.no_earlier_than(updated_at, known) < known && !head.is_from_the_future() {
                return (as_stored, Edit::Stale);
            }
        }
        let start = when();
        (Head::Live { updated_at, start, fingerprint }, Edit::Open { updated_at, start })
    }
}
