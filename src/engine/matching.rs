//! The second stage: within one partition of the keys, fold each extract's records into the stored heads.

use std::collections::HashSet;

use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use itertools::{Either, Itertools};

use super::log_events::{self, Event};
use super::match_result::{MatchResult, Position, StepResult};
use super::scan::RECORD_BYTES;
use super::shuffle::Buckets;
use super::shuffle_record::{Change, Record};
use super::{EditNote, Job, Step, key};
use crate::model::{Micros, Result};
use crate::scd::change_log::{KeyState, LogFold};
use crate::scd::{Edit, Head, Observation};

/// Lists of records, each with the number of its part.
type Lists = [(u32, Bytes)];

/// One partition's records.
pub struct Partition<'a> {
    pub stored: &'a Lists,
    pub steps: Vec<Observed<'a>>,
}

/// What one extract says about a partition's keys.
pub struct Observed<'a> {
    records: &'a Lists,
    scopes: &'a HashSet<u64>,
    /// The live keys that it lacks, where a prefilter has found them. Otherwise they are those without a record.
    pub absent: Option<Vec<Bytes>>,
}

impl<'a> Partition<'a> {
    /// `lists` are in the order of their parts, and `scopes` in that of the extracts.
    pub fn of(job: &Job, mut lists: &'a Lists, scopes: impl Iterator<Item = &'a HashSet<u64>>) -> Self {
        let mut end = 0;
        let steps = job.steps.iter().zip(scopes).map(|(step, scopes)| {
            end += step.extract.parts().len() as u32;
            let records = lists.split_off(..lists.partition_point(|(part, _)| *part < end)).unwrap_or_default();
            Observed { records, scopes, absent: None }
        });
        Self { steps: steps.collect(), stored: lists }
    }

    fn expected_keys(&self) -> usize {
        let bytes = |lists: &Lists| lists.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        self.steps.iter().map(|step| bytes(step.records)).fold(bytes(self.stored), usize::max) / RECORD_BYTES * 4 / 3
    }
}

struct Slot<'a> {
    key: &'a [u8],
    head: Head,
    /// The row that holds the head's values.
    row: Position,
    /// The head's place in `Matcher::opened`, or [`STORED`].
    opened: u32,
    /// The last extract that held the key, from 1.
    seen: u32,
}

const STORED: u32 = u32::MAX;

struct Matcher<'a> {
    job: &'a Job<'a>,
    index: HashTable<u32>,
    slots: Vec<Slot<'a>>,
    /// Each slot's scope, under `delete_scope`.
    scopes: Vec<u64>,
    /// In a change log, the sequence of each slot's stored row.
    sequences: Vec<&'a [u8]>,
    /// Held back until the end, since a later step may close them.
    opened: Vec<(Position, Change)>,
    changes: Buckets,
    next: usize,
    live: u64,
    step_result: StepResult,
    match_result: MatchResult,
}

/// Gives the changes, in one bucket for each of the job's `parts`.
pub fn partition(job: &Job, input: &Partition, parts: usize) -> Result<(Buckets, MatchResult)> {
    let expected_keys = input.expected_keys();
    let mut matcher = Matcher {
        job,
        index: HashTable::with_capacity(expected_keys * 2),
        slots: Vec::with_capacity(expected_keys),
        scopes: Vec::new(),
        sequences: Vec::new(),
        opened: Vec::with_capacity(if input.stored.is_empty() { expected_keys } else { 0 }),
        changes: Buckets::new(parts, if input.stored.is_empty() { expected_keys * 16 } else { 0 }),
        next: 0,
        live: 0,
        step_result: StepResult::default(),
        match_result: MatchResult::default(),
    };
    for (part, bytes) in input.stored {
        Record::read_all(bytes).for_each(|record| matcher.load(*part, &record));
    }
    for (index, observed) in input.steps.iter().enumerate() {
        let number = index as u32 + 1;
        let now = job.steps[index].as_of;
        matcher.step_result.live_before = matcher.live;
        if job.policy.is_log {
            matcher.fold_log(observed.records, index)?;
        } else {
            matcher.fold_extract(observed.records, number, now);
            matcher.fold_absences(observed, number, now);
        }
        matcher.step_result.counts.live = matcher.live;
        matcher.match_result.steps.push(std::mem::take(&mut matcher.step_result));
    }
    for ((part, row), change) in matcher.opened {
        change.write(row, &mut matcher.changes.0[part as usize]);
    }
    Ok((matcher.changes, matcher.match_result))
}

fn records(lists: &Lists) -> impl Iterator<Item = (u32, Record<'_>)> {
    lists.iter().flat_map(|(part, bytes)| Record::read_all(bytes).map(|record| (*part, record)))
}

impl<'a> Matcher<'a> {
    /// Keys are compared by value, never by their hash alone.
    #[inline(always)]
    fn slot_of(&mut self, key: &'a [u8]) -> usize {
        let slots = &mut self.slots;
        let rehash = |slot: &u32| key::hash(slots[*slot as usize].key);
        match self.index.entry(key::hash(key), |slot| key::is_same(slots[*slot as usize].key, key), rehash) {
            Entry::Occupied(entry) => *entry.get() as usize,
            Entry::Vacant(entry) => {
                entry.insert(slots.len() as u32);
                slots.push(Slot { key, head: Head::None, row: (0, 0), opened: STORED, seen: 0 });
                slots.len() - 1
            }
        }
    }

    #[inline(always)]
    fn set_scope(&mut self, slot: usize, record: &Record) {
        if let Some(scope) = record.scope {
            self.scopes.resize(self.slots.len(), 0);
            self.scopes[slot] = scope;
        }
    }

    #[inline(always)]
    fn load(&mut self, part: u32, record: &Record<'a>) {
        let index = self.slot_of(record.key);
        let slot = &mut self.slots[index];
        match (slot.head, record.end) {
            (Head::None, Some(end)) => slot.head = Head::Ended { end },
            (Head::Ended { end: known }, Some(end)) => slot.head = Head::Ended { end: end.max(known) },
            (_, Some(_)) => {}
            (Head::None | Head::Ended { .. }, None) => {
                let start = record.start.unwrap_or(Micros::MIN);
                let fingerprint = record.fingerprint.unwrap_or(0);
                slot.head = match record.is_deleted {
                    true => Head::Tombstone { start },
                    false => Head::Live { updated_at: record.updated_at.unwrap_or(start), start, fingerprint },
                };
                slot.row = (part, record.row);
                self.live += u64::from(!record.is_deleted);
                self.set_scope(index, record);
                if !record.order.is_empty() {
                    self.sequences.resize(self.slots.len(), &[]);
                    self.sequences[index] = record.order;
                }
            }
            (_, None) => self.match_result.doubly_open.add_least(record.key.to_vec()),
        }
    }

    fn fold_extract(&mut self, lists: &'a Lists, number: u32, now: Micros) {
        let mut repeated = HashSet::new();
        if self.job.compiled.order.is_empty() {
            for (part, bytes) in lists {
                Record::read_all(bytes).for_each(|record| self.fold_row(*part, &record, number, now, &mut repeated));
            }
            for key in itertools::sorted(repeated) {
                let copies =
                    || records(lists).filter(|(_, record)| record.key == key).map(|(part, record)| (part, record.row));
                self.step_result.duplicates.add(|| (key.to_vec(), copies().take(4).collect()));
            }
        } else {
            let mut preferred: Vec<Option<(u32, Record)>> = Vec::new();
            for (part, record) in records(lists) {
                let index = self.slot_of(record.key);
                preferred.resize(self.slots.len(), None);
                // Among equals the first in file order is kept.
                if preferred[index].is_none_or(|(_, best)| record.order < best.order) {
                    preferred[index] = Some((part, record));
                }
            }
            for (part, record) in preferred.iter().flatten() {
                self.fold_row(*part, record, number, now, &mut repeated);
            }
        }
    }

    #[inline(always)]
    fn fold_row(&mut self, part: u32, record: &Record<'a>, number: u32, now: Micros, repeated: &mut HashSet<&'a [u8]>) {
        // Extracts tend to keep their order, so the slot after the last one is tried before the index.
        let is_next = self.slots.get(self.next).is_some_and(|slot| key::is_same(slot.key, record.key));
        let index = if is_next { self.next } else { self.slot_of(record.key) };
        self.next = index + 1;
        let slot = &mut self.slots[index];
        if std::mem::replace(&mut slot.seen, number) == number {
            repeated.insert(record.key);
            return;
        }
        let head = slot.head;
        // The match may not have heard of a key's closed versions, so they must make no difference here.
        let is_void =
            matches!(head, Head::None | Head::Ended { .. }) && self.is_erased(record.key, number as usize - 1);
        let (next, edit) =
            if is_void { (head, Edit::Nothing) } else { self.job.policy.step(head, record.observation(), now) };
        if matches!(edit, Edit::Nothing) {
            self.step_result.counts.unchanged += 1;
            return;
        }
        self.apply(index, next, edit, Some((part, record)));
        if head.is_live() && !next.is_live() {
            self.step_result.lost.add_least(record.key.to_vec());
        } else if head.is_live() && head != next {
            self.step_result.changed.add(|| record.key.to_vec());
        }
    }

    fn fold_absences(&mut self, Observed { scopes, absent, .. }: &'a Observed, number: u32, now: Micros) {
        let is_scoped = !self.job.compiled.scope.is_empty();
        if !self.job.deletes_absent_keys() {
            return;
        }
        let candidates = match absent {
            Some(keys) => Either::Left(
                keys.iter()
                    .flat_map(|keys| Record::read_all(keys))
                    .map(|record| self.slot_of(record.key))
                    .collect_vec(),
            ),
            None => Either::Right(0..self.slots.len()),
        };
        for index in candidates.into_iter() {
            let Slot { key, head, seen, .. } = self.slots[index];
            if seen != number && head.is_live() && (!is_scoped || scopes.contains(&self.scopes[index])) {
                let (next, edit) = self.job.policy.step(head, Observation::Absence, now);
                self.apply(index, next, edit, None);
                self.step_result.lost.add_least(key.to_vec());
            }
        }
    }

    fn fold_log(&mut self, lists: &'a Lists, number: usize) -> Result<()> {
        let job = self.job;
        let step = &job.steps[number];
        let Step { markers, dates, .. } = *step;
        let first_part = job.steps[..number].iter().map(|step| step.extract.parts().len() as u32).sum::<u32>();
        let event = |(part, record): (u32, Record<'a>)| {
            (self.slot_of(record.key), Event::new(part - first_part, record, markers, dates))
        };
        let mut all = records(lists).map(event).collect_vec();
        all.sort_by_key(|(index, _)| *index);
        let mut fold = LogFold::new(job.policy, markers.order(job.rules), step.as_of, step.events_from);
        let mut all = all.into_iter().peekable();
        let mut events = Vec::new();
        for index in 0..self.slots.len() {
            events.clear();
            events.extend(all.peeking_take_while(|(slot, _)| *slot == index).map(|(_, event)| event));
            if markers.reach_every_key() && (self.slots[index].head.is_live() || !events.is_empty()) {
                log_events::add_implied(&mut events, markers, dates);
            }
            if !events.is_empty() {
                self.fold_events(index, &events, &mut fold, step.written, first_part)?;
            }
        }
        Ok(())
    }

    /// Applies the `events` of one slot, from files that were `written` then.
    fn fold_events(
        &mut self,
        index: usize,
        events: &[Event],
        fold: &mut LogFold,
        written: Micros,
        first_part: u32,
    ) -> Result<()> {
        let job = self.job;
        let Slot { key, head, .. } = self.slots[index];
        let first = job.policy.without_early_start(head, job.steps[self.match_result.steps.len()].as_of);
        self.slots[index].head = first;
        let digest = job.compiled.key_digest(key);
        let sequence_digest = digest ^ job.compiled.order_digest;
        let hidden_sequence = job.hidden_events.sequence(sequence_digest)?;
        let state = KeyState {
            head: first,
            sequence: self.sequences.get(index).copied().unwrap_or_default(),
            hidden: job.hidden_events.event(digest)?,
            hidden_sequence: hidden_sequence.as_ref().map(|(time, sequence)| (*time, sequence.as_ref())),
            erased_until: job.erased_keys.until(job.compiled, key, written),
        };
        let hidden = fold.apply(state, events, |applied| {
            if applied.event.is_implied() && matches!(applied.edit, Edit::Nothing | Edit::Stale) {
                return;
            }
            let part = first_part + applied.event.part;
            self.match_result.events.add(part as usize, applied.time, applied.edit == Edit::Stale);
            self.note_return(index, self.slots[index].head, applied.time);
            self.apply(index, applied.head, applied.edit, Some((part, &applied.event.record)));
        });
        self.match_result.hidden_events.add(hidden, digest, sequence_digest);
        let last = self.slots[index].head;
        if first.is_live() && !last.is_live() {
            self.step_result.lost.add_least(key.to_vec());
        } else if first.is_live() && first != last {
            self.step_result.changed.add(|| key.to_vec());
        }
        Ok(())
    }

    fn is_erased(&self, key: &[u8], step: usize) -> bool {
        let Step { as_of, written, .. } = self.job.steps[step];
        Some(as_of) <= self.job.erased_keys.until(self.job.compiled, key, written)
    }

    #[inline]
    fn count_if_erased(&mut self, index: usize, head: Head) {
        let Job { erased_keys, compiled, .. } = self.job;
        if matches!(head, Head::None | Head::Ended { .. }) && !erased_keys.is_empty() {
            let is_erased = erased_keys.of(compiled, self.slots[index].key).iter().any(|(_, is_lasting)| *is_lasting);
            self.step_result.returned_keys += u64::from(is_erased);
        }
    }

    fn note_return(&mut self, index: usize, head: Head, time: Micros) {
        if matches!(head, Head::None | Head::Ended { .. }) {
            self.match_result.returning_keys.add(time, self.slots[index].key);
        }
    }

    /// Makes the edit, for the record that caused it if there is one.
    fn apply(&mut self, index: usize, mut head: Head, mut edit: Edit, cause: Option<(u32, &Record)>) {
        if let (Head::Live { start, .. }, Edit::Open { updated_at, .. }) = (&mut head, edit)
            && let Some(early) = cause.and_then(|(_, record)| record.start).filter(|early| early < start)
            && self.slots[index].head == Head::None
        {
            // Any closed version of the key shows that this is not its first.
            self.note_return(index, Head::None, Micros::MIN);
            *start = early;
            edit = Edit::Open { updated_at, start: early };
        }
        let before = std::mem::replace(&mut self.slots[index].head, head);
        self.live = self.live + u64::from(head.is_live()) - u64::from(before.is_live());
        if let Edit::Open { start: time, .. } | Edit::Close { end: time } | Edit::Tombstone { end: time } = edit {
            self.match_result.latest_time = self.match_result.latest_time.max(Some(time));
            if self.job.steps[self.match_result.steps.len()].needs_note(time) {
                let digest = self.job.compiled.key_digest(self.slots[index].key);
                let opens = !matches!(edit, Edit::Close { .. });
                let closes = matches!(before, Head::Live { .. } | Head::Tombstone { .. });
                self.step_result.edit_notes.push(EditNote::new(digest, time, opens, closes));
            }
        }
        let counts = &mut self.step_result.counts;
        match (edit, cause) {
            (Edit::Open { updated_at, start }, Some((part, record))) => {
                *(if before.is_live() { &mut counts.changed } else { &mut counts.new }) += 1;
                self.note_return(index, before, start);
                self.count_if_erased(index, before);
                self.close(index, before, start);
                self.open(index, (part, record.row), Change::Version { updated_at, start, end: None });
                self.set_scope(index, record);
            }
            (Edit::Close { end } | Edit::Tombstone { end }, _) => {
                counts.deleted += 1;
                self.close(index, before, end);
                if let (Edit::Tombstone { .. }, Head::Live { start: follows, .. }) = (edit, before) {
                    // A change log's fold does not hear of an early start.
                    let follows = match self.opened.get(self.slots[index].opened as usize) {
                        Some((_, Change::Version { start, .. })) => *start,
                        _ => follows,
                    };
                    self.open(index, self.slots[index].row, Change::Tombstone { follows, start: end, end: None });
                }
            }
            _ => {
                counts.unchanged += 1;
                counts.stale += u64::from(edit == Edit::Stale);
            }
        }
    }

    fn open(&mut self, index: usize, row: Position, change: Change) {
        self.slots[index].row = row;
        self.slots[index].opened = self.opened.len() as u32;
        self.opened.push((row, change));
    }

    fn close(&mut self, index: usize, head: Head, time: Micros) {
        if matches!(head, Head::None | Head::Ended { .. }) {
            return;
        }
        let Slot { row: (part, row), opened, .. } = self.slots[index];
        match self.opened.get_mut(opened as usize) {
            Some((_, Change::Version { end, .. } | Change::Tombstone { end, .. })) => *end = Some(time),
            _ => Change::Close { end: time }.write(row, &mut self.changes.0[part as usize]),
        }
    }
}
