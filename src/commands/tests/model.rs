//! The rules of a history, written as plainly as possible and sharing no code with the engine.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::model::time::DAY;
use crate::model::{ExtractKind, HardDeletes, Micros, Rules, Strategy};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub status: Option<String>,
    /// A column that only some extracts have.
    pub tier: Option<i64>,
    pub updated_at: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub id: i64,
    pub start: Micros,
    pub end: Option<Micros>,
    pub updated_at: Micros,
    pub is_deleted: bool,
    pub row: Row,
    pub scd_id: String,
}

fn id_of(before: &str, start: Micros) -> String {
    use md5::Digest;
    let time = chrono::DateTime::from_timestamp_micros(start).unwrap().format("%Y-%m-%d %H:%M:%S%.6f").to_string();
    let text = format!("{before}|{}", time.trim_end_matches('0').trim_end_matches('.'));
    md5::Md5::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The rules that the model knows beyond the strategies, as a config spells them.
pub const DELETED_WHEN: &str = "status = 'a'";
pub const DELETE_SCOPE: &str = "status";
pub const DEDUPLICATE_BY: &str = "updated_at desc";
pub const FIRST_VALID_FROM: &str = "updated_at - interval '3 days'";
pub const OVERWRITTEN: &str = "tier";

pub struct Model {
    rules: Rules,
    /// Each key's versions, oldest first.
    keys: BTreeMap<i64, Vec<Version>>,
    /// In a change log, the time of each key's latest event.
    latest_events: BTreeMap<i64, Micros>,
}

fn live(versions: &[Version]) -> Option<&Version> {
    versions.last().filter(|last| last.end.is_none() && !last.is_deleted)
}

/// The earliest time at which a key's next version may start.
fn earliest(versions: &[Version]) -> Micros {
    versions.last().map_or(Micros::MIN, |last| last.end.unwrap_or(last.start + 1))
}

impl Model {
    pub fn new(rules: &Rules) -> Self {
        Self { rules: rules.clone(), keys: BTreeMap::new(), latest_events: BTreeMap::new() }
    }

    /// In order of key and start.
    pub fn versions(&self) -> Vec<Version> {
        let mut keys = self.keys.clone();
        for versions in
            keys.values_mut().filter(|versions| !versions.is_empty() && self.rules.first_valid_from.is_some())
        {
            let first = &mut versions[0];
            first.start = first.start.min(first.row.updated_at - 3 * DAY);
            first.scd_id = id_of(&first.id.to_string(), first.start);
            if let [first, tombstone, ..] = &mut versions[..]
                && tombstone.is_deleted
            {
                tombstone.scd_id = id_of(&first.scd_id, tombstone.start);
            }
        }
        keys.into_values().flatten().collect()
    }

    pub fn live_keys(&self) -> u64 {
        self.keys.values().filter(|versions| live(versions).is_some()).count() as u64
    }

    /// Applies an extract, or the new rows of a change log, that describes the moment `now`.
    pub fn apply(&mut self, rows: &[Row], now: Micros) {
        let mut by_key: BTreeMap<i64, Vec<&Row>> = BTreeMap::new();
        rows.iter().for_each(|row| by_key.entry(row.id).or_default().push(row));
        let has_tier = rows.iter().any(|row| row.tier.is_some());
        if self.rules.extract == ExtractKind::Changes {
            for events in by_key.into_values() {
                let last = self.apply_events(events, now);
                self.overwrite(last, has_tier, now);
            }
            return;
        }
        for copies in by_key.values() {
            let row = copies.iter().min_by_key(|row| Reverse(row.updated_at)).unwrap();
            let wanted =
                if self.rules.updated_at.is_some() && row.updated_at <= now + 2 * DAY { row.updated_at } else { now };
            let earliest = earliest(self.keys.entry(row.id).or_default());
            let time = [wanted, now, earliest].into_iter().find(|time| *time >= earliest).unwrap();
            self.apply_row(row, time, now);
            self.overwrite(row, has_tier, now);
        }
        let scopes: BTreeSet<_> = rows.iter().map(|row| &row.status).collect();
        let is_covered = |version: &Version| {
            self.rules.extract == ExtractKind::Full
                || !self.rules.delete_scope.is_empty() && scopes.contains(&version.row.status)
        };
        let live = self.keys.values().filter_map(|versions| live(versions));
        let absent: Vec<_> =
            live.filter(|version| !by_key.contains_key(&version.id) && is_covered(version)).cloned().collect();
        absent.iter().for_each(|version| self.delete(version.id, now.max(version.start + 1)));
    }

    /// Where time decides, a row that is older than the last that counted overwrites nothing.
    fn overwrite(&mut self, row: &Row, has_tier: bool, now: Micros) {
        let is_by_time = self.rules.strategy == Strategy::Timestamp || self.rules.extract == ExtractKind::Changes;
        let is_delete = self.rules.deleted_when.is_some() && row.status.as_deref() == Some("a");
        let latest_event = self.latest_events.get(&row.id).copied().unwrap_or(Micros::MIN);
        let versions = self.keys.entry(row.id).or_default();
        let Some(open) = live(versions).filter(|_| self.rules.overwrite_cols.is_some() && has_tier && !is_delete)
        else {
            return;
        };
        let is_older = open.updated_at <= now + 2 * DAY && row.updated_at < open.updated_at.max(latest_event);
        if !(is_by_time && is_older) {
            versions.last_mut().unwrap().row.tier = row.tier;
        }
    }

    /// `events` are one key's, in the order of the files. Gives the last in the log's order.
    fn apply_events<'a>(&mut self, events: Vec<&'a Row>, now: Micros) -> &'a Row {
        let id = events[0].id;
        let believed = |row: &Row| Some(row.updated_at).filter(|time| *time <= now + 2 * DAY);
        let place = |position: usize| {
            believed(events[position]).or(events[..position].iter().filter_map(|row| believed(row)).max())
        };
        let mut order: Vec<_> = (0..events.len()).collect();
        let preference = |position: usize| self.rules.deduplicate_by.as_ref().map(|_| events[position].updated_at);
        order.sort_by_key(|position| (place(*position), preference(*position)));
        for (index, position) in order.iter().enumerate() {
            let row = events[*position];
            let latest = *self.latest_events.get(&id).unwrap_or(&Micros::MIN);
            let next = order[index..].iter().find_map(|position| believed(events[*position]));
            let time = believed(row).unwrap_or(next.map_or(now, |next| (next - 1).max(latest)));
            let versions = self.keys.entry(id).or_default();
            let is_misdated = live(versions).is_some_and(|open| open.updated_at > open.start);
            if time >= latest || is_misdated {
                let start = time.max(earliest(versions));
                self.latest_events.insert(id, time);
                self.apply_row(row, start, now);
            }
        }
        events[order[order.len() - 1]]
    }

    /// `time` is when the row takes effect, if it changes anything.
    fn apply_row(&mut self, row: &Row, time: Micros, now: Micros) {
        if self.rules.deleted_when.is_some() && row.status.as_deref() == Some("a") {
            return self.delete(row.id, time);
        }
        let rules = &self.rules;
        let updated_at = if rules.updated_at.is_some() { row.updated_at } else { now };
        let versions = self.keys.entry(row.id).or_default();
        let has_changed = |open: &Version| {
            let unchecked = if rules.check_exclude_cols.is_empty() { row.updated_at } else { open.row.updated_at };
            let tier = if rules.overwrite_cols.is_none() { row.tier } else { open.row.tier };
            let differs = open.row != Row { updated_at: unchecked, tier, ..row.clone() };
            match rules.strategy {
                Strategy::Check => differs,
                Strategy::Timestamp if updated_at == open.updated_at => {
                    differs && rules.extract == ExtractKind::Changes
                }
                Strategy::Timestamp => updated_at > open.updated_at || open.updated_at > open.start,
            }
        };
        if live(versions).is_none_or(has_changed) {
            versions.last_mut().into_iter().for_each(|last| _ = last.end.get_or_insert(time));
            let scd_id = id_of(&row.id.to_string(), time);
            versions.push(Version {
                id: row.id,
                start: time,
                end: None,
                updated_at,
                is_deleted: false,
                row: row.clone(),
                scd_id,
            });
        }
    }

    fn delete(&mut self, id: i64, time: Micros) {
        let versions = self.keys.entry(id).or_default();
        let Some(open) = live(versions).filter(|_| self.rules.hard_deletes != HardDeletes::Ignore).cloned() else {
            return;
        };
        versions.last_mut().unwrap().end = Some(time);
        if self.rules.hard_deletes == HardDeletes::NewRecord {
            versions.push(Version {
                start: time,
                updated_at: time,
                is_deleted: true,
                scd_id: id_of(&open.scd_id, time),
                ..open
            });
        }
    }
}
