//! The rules of a change log: the order of a key's events, when each happens, and which of them are too late.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Edit, Head, Observation, Policy};
use crate::model::Micros;
use crate::model::time::DAY;

/// One row of a change log.
pub trait LogEvent {
    fn observation(&self) -> Observation;
    /// Its `sequence_by` and `deduplicate_by` as bytes, which are greater for a later event. Empty if it has none.
    fn sequence(&self) -> &[u8];
    /// When it happens if it has no time of its own, unless that is now.
    fn file_date(&self) -> Option<Micros>;
    fn kind(&self) -> EventKind;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Change,
    /// A row of the full load that a log begins with.
    FirstLoad,
    /// A delete that is implied for every key.
    Truncate,
    /// A delete that is implied for a key which a later full load lacks.
    NotReloaded,
}

/// What decides the order of a log's events.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogOrder {
    /// The events' sequences decide, where otherwise they only break a tie in time.
    pub by_sequence: bool,
    /// When the last row of a full load was copied. Such a row bears that time and not the earlier one that it describes,
    /// so up to then only the order of the files can be believed.
    pub loaded_until: Micros,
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
pub struct KeyState<'a> {
    pub head: Head,
    /// That of the live version's row.
    pub sequence: &'a [u8],
    pub hidden: Option<HiddenEvent>,
    /// The time and the sequence of the last event whose sequence no version shows.
    pub hidden_sequence: Option<(Micros, &'a [u8])>,
    /// Events up to this time are void, because the key was erased.
    pub erased_until: Option<Micros>,
}

/// A key's latest event, which may have left no version.
#[derive(Clone, Copy, PartialEq)]
struct Latest<'a> {
    time: Micros,
    sequence: &'a [u8],
}

impl<'a> KeyState<'a> {
    /// The key's latest event, as a run would find it if no event of this one were hidden.
    fn latest(&self, order: LogOrder) -> Latest<'a> {
        let shown = self.head.shown_event();
        let time = match self.hidden {
            Some(hidden) if hidden.shown == shown => hidden.time,
            // A closed version is read only where it could matter, so one run may see it and another not.
            Some(hidden) if matches!(self.head, Head::None | Head::Ended { .. }) => hidden.time.max(shown),
            _ => shown,
        };
        let has_sequence = self.head.is_live() && (order.by_sequence || !self.head.is_from_the_future());
        let known = has_sequence.then_some((shown, self.sequence)).into_iter().chain(self.hidden_sequence);
        let sequence = known.filter(|(at, _)| order.by_sequence || *at >= time).map(|(_, sequence)| sequence).max();
        Latest { time, sequence: sequence.unwrap_or_default() }
    }
}

/// What one event does.
pub struct Applied<'a, E> {
    pub event: &'a E,
    /// When it happened. If it is too late, a replay from this time puts it in its place.
    pub time: Micros,
    /// The key's latest version afterwards.
    pub head: Head,
    pub edit: Edit,
}

/// What a later run must be told about a key, since its versions do not show it.
#[derive(Debug, PartialEq)]
pub struct Hidden<'a> {
    pub event: Option<HiddenEvent>,
    pub sequence: Option<(Micros, &'a [u8])>,
}

/// Applies the events of one key after another.
pub struct LogFold {
    policy: Policy,
    order: LogOrder,
    /// The moment of the run.
    now: Micros,
    /// Earlier events have been applied before.
    from: Micros,
    /// The current key's events, in order once they are sorted.
    places: Vec<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    /// Among the key's events, in the order of their files.
    position: usize,
    /// The time by which it sorts.
    time: Micros,
    /// The position of the event whose sequence it sorts by.
    sequence_of: usize,
    /// The same event comes again.
    is_repeated: bool,
}

impl LogFold {
    pub fn new(policy: Policy, order: LogOrder, now: Micros, from: Micros) -> Self {
        Self { policy, order, now, from, places: Vec::new() }
    }

    /// Applies a key's `events`, given in the order of their files.
    pub fn apply<'a, E: LogEvent>(
        &mut self,
        mut key: KeyState<'a>,
        events: &'a [E],
        mut visit: impl FnMut(Applied<E>),
    ) -> Hidden<'a> {
        self.sort(events);
        self.mark_repeats(events);
        let time_at = |index: usize| events[self.places[index].position].observation().believable_time(self.now);
        let mut latest = key.latest(self.order);
        let mut next_timed = 0;
        for (index, place) in self.places.iter().enumerate() {
            let event = &events[place.position];
            next_timed = next_timed.max(index);
            while next_timed < events.len() && time_at(next_timed).is_none() {
                next_timed += 1;
            }
            let next = (next_timed < events.len()).then(|| time_at(next_timed)).flatten();
            let own_time = time_at(index).map(|time| self.policy.no_earlier_than(time, latest.time));
            // An event with no believable time happens at its file's date or else now, unless a later one says that it
            // was before.
            let now = match (own_time, event.file_date(), next) {
                (Some(_), ..) | (None, None, None) => self.now,
                (None, None, Some(next)) => (next - 1).max(latest.time),
                (None, Some(date), next) => next.map_or(date, |next| (next - 1).min(date)).max(latest.time),
            };
            let time = own_time.unwrap_or(now);
            // Only events that have a time can tie in it.
            let sequence = if self.order.by_sequence || own_time.is_some() { event.sequence() } else { &[] };
            let is_late = self.is_late(sequence, time, latest, key.head);
            // An event that is in order takes effect no earlier than the one before it, whatever the clocks said.
            let time = if is_late || key.head.is_from_the_future() { time } else { time.max(latest.time) };
            if time < self.from {
                continue;
            }
            // With no time of its own, a key's first event may be of any age.
            let age = own_time.unwrap_or(if key.head == Head::None { Micros::MIN } else { now });
            let is_outdated = match event.kind() {
                EventKind::FirstLoad => latest.time >= age.saturating_sub(DAY),
                EventKind::NotReloaded => latest.time >= age,
                _ => false,
            };
            let edit = if place.is_repeated || is_outdated || Some(age) <= key.erased_until {
                Edit::Nothing
            } else if is_late {
                Edit::Stale
            } else {
                let has_place = self.order.by_sequence && sequence.is_empty();
                latest = Latest { time, sequence: if has_place { latest.sequence } else { sequence } };
                let seen = own_time.map_or(event.observation(), |_| event.observation().at(time));
                let (head, edit) = self.policy.step(key.head, seen, now);
                key.head = head;
                if let Edit::Open { .. } = edit {
                    key.sequence = event.sequence();
                }
                edit
            };
            let time = if edit == Edit::Stale { time.min(latest.time) } else { time };
            visit(Applied { event, time, head: key.head, edit });
        }
        let event = HiddenEvent { time: latest.time, shown: key.head.shown_event() };
        let event = (latest.time != key.latest(self.order).time).then_some(event);
        key.hidden = event.or(key.hidden);
        let is_shown = latest.sequence.is_empty() || latest.sequence == key.latest(self.order).sequence;
        Hidden { event, sequence: (!is_shown).then_some((latest.time, latest.sequence)) }
    }

    fn is_late(&self, sequence: &[u8], time: Micros, latest: Latest, head: Head) -> bool {
        let is_earlier = time < latest.time && latest.time > self.order.loaded_until && !head.is_from_the_future();
        match (self.order.by_sequence, sequence, latest.sequence) {
            (true, _, []) => is_earlier,
            (true, [], _) => time <= latest.time,
            (true, ..) => sequence < latest.sequence,
            (false, [], _) => is_earlier,
            (false, ..) => is_earlier || time == latest.time && sequence < latest.sequence,
        }
    }

    /// The positions of a key's `events`, in the order in which they are applied.
    pub fn sorted<E: LogEvent>(&mut self, events: &[E]) -> Vec<usize> {
        self.sort(events);
        self.places.iter().map(|place| place.position).collect()
    }

    fn sort<E: LogEvent>(&mut self, events: &[E]) {
        self.places.clear();
        // An event with no believable time, or no sequence, keeps its place after those that precede it in the files.
        let mut so_far = Micros::MIN;
        let mut greatest = 0;
        for (position, event) in events.iter().enumerate() {
            let own_time = event.observation().believable_time(self.now);
            let time = own_time.map_or(so_far, |time| self.policy.no_earlier_than(time, so_far));
            so_far = so_far.max(time);
            if event.sequence() > events[greatest].sequence() {
                greatest = position;
            }
            let sequence_of = if event.sequence().is_empty() { greatest } else { position };
            self.places.push(Place {
                position,
                time: time.max(self.order.loaded_until),
                sequence_of,
                is_repeated: false,
            });
        }
        let sequence = |place: &Place| events[place.sequence_of].sequence();
        match self.order.by_sequence {
            true => self.places.sort_unstable_by_key(|place| (sequence(place), place.time, place.position)),
            false => self.places.sort_unstable_by_key(|place| (place.time, sequence(place), place.position)),
        }
    }

    /// Events may share a sequence, as those of one transaction do. If they come twice, only the last copy of each counts.
    fn mark_repeats<E: LogEvent>(&mut self, events: &[E]) {
        let is_tie = |a: &Place, b: &Place| {
            let sequence = events[a.position].sequence();
            self.order.by_sequence && !sequence.is_empty() && sequence == events[b.position].sequence()
        };
        for tie in self.places.chunk_by_mut(is_tie).filter(|tie| tie.len() > 2) {
            let mut seen = HashSet::new();
            tie.iter_mut()
                .rev()
                .for_each(|place| place.is_repeated = !seen.insert(events[place.position].observation()));
        }
    }
}
