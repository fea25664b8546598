//! The rules of a change log: the order of a key's events, when each happens, and which of them are too late.

use std::cmp::Reverse;

use super::{Edit, Head, Observation, Policy};
use crate::model::Micros;

/// One row of a change log.
pub trait LogEvent {
    fn observation(&self) -> Observation;
    /// Sorts as `deduplicate_by` does, with the preferred row first.
    fn preference(&self) -> &[u8];
    /// When it happens if it has no time of its own, unless that is now.
    fn file_date(&self) -> Option<Micros>;
}

/// A key's latest event, where its versions do not show that event's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HiddenEvent {
    pub time: Micros,
    /// The time that the versions showed. Once an open version shows another, this is out of date.
    pub shown: Micros,
}

/// What a run knows about a key before it reads the key's events.
#[derive(Clone, Copy)]
pub struct KeyState {
    pub head: Head,
    pub hidden: Option<HiddenEvent>,
    /// Events up to this time are void, because the key was erased.
    pub erased_until: Option<Micros>,
}

impl KeyState {
    /// The time of the key's latest event, if `head` is its latest version and no event of this run is hidden.
    fn latest_event(&self, head: Head) -> Micros {
        let shown = head.shown_event();
        match self.hidden {
            Some(hidden) if hidden.shown == shown => hidden.time,
            // A closed version is read only where it could matter, so one run may see it and another not.
            Some(hidden) if matches!(head, Head::None | Head::Ended { .. }) => hidden.time.max(shown),
            _ => shown,
        }
    }
}

/// What one event does.
pub struct Applied<'a, E> {
    pub event: &'a E,
    /// When it happened.
    pub time: Micros,
    /// The key's latest version afterwards.
    pub head: Head,
    pub edit: Edit,
}

/// Applies the events of one key after another.
pub struct LogFold {
    policy: Policy,
    /// The moment of the run.
    now: Micros,
    /// Earlier events have been applied before.
    from: Micros,
    /// For the current key: the time by which each event sorts, and its position in the files.
    order: Vec<(Micros, usize)>,
}

impl LogFold {
    pub fn new(policy: Policy, now: Micros, from: Micros) -> Self {
        Self { policy, now, from, order: Vec::new() }
    }

    /// Applies a key's `events`, given in the order of their files. Gives the hidden event to record, if there is a new one.
    pub fn apply<E: LogEvent>(
        &mut self,
        key: KeyState,
        events: &[E],
        mut visit: impl FnMut(Applied<E>),
    ) -> Option<HiddenEvent> {
        self.sort(events);
        let time_at = |position: usize| events[self.order[position].1].observation().believable_time(self.now);
        let mut head = key.head;
        let mut latest = key.latest_event(head);
        let mut next_timed = 0;
        for position in 0..events.len() {
            let event = &events[self.order[position].1];
            next_timed = next_timed.max(position);
            while next_timed < events.len() && time_at(next_timed).is_none() {
                next_timed += 1;
            }
            let next = (next_timed < events.len()).then(|| time_at(next_timed)).flatten();
            let own_time = time_at(position);
            // An event with no believable time happens at its file's date or else now, unless a later one says that it
            // was before.
            let now = match (own_time, event.file_date(), next) {
                (Some(_), ..) | (None, None, None) => self.now,
                (None, None, Some(next)) => (next - 1).max(latest),
                (None, Some(date), next) => next.map_or(date, |next| (next - 1).min(date)).max(latest),
            };
            if own_time.unwrap_or(now) < self.from {
                continue;
            }
            // With no time of its own, a key's first event may be of any age.
            let age = own_time.unwrap_or(if head == Head::None { Micros::MIN } else { now });
            let edit;
            (head, edit) = match Some(age) <= key.erased_until {
                true => (head, Edit::Nothing),
                false => self.policy.step_log(head, &mut latest, event.observation(), now),
            };
            visit(Applied { event, time: own_time.unwrap_or(now), head, edit });
        }
        (latest != key.latest_event(head)).then_some(HiddenEvent { time: latest, shown: head.shown_event() })
    }

    fn sort<E: LogEvent>(&mut self, events: &[E]) {
        self.order.clear();
        // An event with no believable time keeps its place after those that precede it in the files.
        let mut so_far = Micros::MIN;
        for (position, event) in events.iter().enumerate() {
            let time = event.observation().believable_time(self.now).unwrap_or(so_far);
            so_far = so_far.max(time);
            self.order.push((time, position));
        }
        // Of events that tie, the one that `deduplicate_by` prefers comes last, and so stays.
        self.order.sort_unstable_by_key(|(time, position)| (*time, Reverse(events[*position].preference()), *position));
    }
}

impl Policy {
    /// Applies one event. `latest` is the time of the key's latest event, which may have left no version.
    pub(super) fn step_log(&self, head: Head, latest: &mut Micros, seen: Observation, now: Micros) -> (Head, Edit) {
        if seen.time(now) < *latest && !head.is_from_the_future() {
            return (head, Edit::Stale);
        }
        *latest = seen.time(now);
        self.step(head, seen, now)
    }
}
