//! A change log with `sequence_by`, whose clocks are wrong and whose events come twice or out of order.

use std::collections::BTreeMap;

use fastrand::Rng;
use itertools::Itertools;

use super::fixture::{Fixture, day, random_row, random_rules};
use super::model::{DELETED_WHEN, Row};
use super::seeds;
use crate::commands::snapshot::Options;
use crate::model::time::SECOND;
use crate::model::{ExtractKind, HardDeletes, KeyLimit, OnLateData, Rules, Strategy};

const KEYS: i64 = 6;

fn is_delete(row: &Row) -> bool {
    row.status.as_deref() == Some("a")
}

/// `tier` is the sequence.
fn log(rng: &mut Rng) -> (Fixture, Vec<Row>) {
    let rules = Rules {
        extract: ExtractKind::Changes,
        strategy: Strategy::Check,
        check_cols: Some(vec!["status".into()]),
        updated_at: Some("updated_at".into()),
        deleted_when: Some(DELETED_WHEN.into()),
        sequence_by: vec!["tier".into()],
        hard_deletes: [HardDeletes::Invalidate, HardDeletes::NewRecord][rng.usize(..2)],
        ..random_rules(rng)
    };
    let mut fixture = Fixture::new(rules, "log/");
    fixture.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
    fixture.snapshot.deletion_vectors = rng.u8(..4) == 0;
    fixture.tuning.distributed = rng.u8(..4) == 0;
    let events = (0..60).map(|sequence| {
        let id = rng.i64(0..KEYS);
        let time = day(0) + (sequence + rng.i64(-15..15)) * SECOND;
        Row { tier: Some(sequence * sequence), ..random_row(rng, id, time, true) }
    });
    (fixture, events.collect())
}

/// The statuses that each key's versions must have, in order.
fn statuses(events: &[Row]) -> BTreeMap<i64, Vec<Option<String>>> {
    let by_key = events.iter().into_group_map_by(|row| row.id).into_iter().map(|(id, rows)| {
        let changes = rows.into_iter().dedup_by(|a, b| a.status == b.status).filter(|row| !is_delete(row));
        (id, changes.map(|row| row.status.clone()).collect_vec())
    });
    by_key.filter(|(_, statuses)| !statuses.is_empty()).collect()
}

fn stored_statuses(fixture: &Fixture) -> BTreeMap<i64, Vec<Option<String>>> {
    let versions = fixture.versions().into_iter().filter(|version| !version.is_deleted);
    versions.map(|version| (version.id, version.row.status)).into_group_map().into_iter().collect()
}

#[test]
fn events_that_come_twice_give_the_history_of_the_source_however_they_fall_into_runs() {
    for seed in seeds(12) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (piecemeal, events) = log(rng);
        let at_once = piecemeal.fork();
        let mut sent = 0;
        for file in 0.. {
            let start = if rng.bool() { sent } else { rng.usize(..=sent) };
            sent = events.len().min(sent + rng.usize(1..12));
            let mut rows = events[start..sent].to_vec();
            rng.shuffle(&mut rows);
            [&piecemeal, &at_once]
                .iter()
                .for_each(|fixture| fixture.put_rows(&format!("log/{file}.parquet"), &rows, rng));
            piecemeal.run_until(1);
            assert_eq!(stored_statuses(&piecemeal), statuses(&events[..sent]));
            if sent == events.len() {
                break;
            }
        }
        at_once.run_until(1);
        assert_eq!(piecemeal.versions(), at_once.versions());
        let from = day(0) + rng.i64(0..60) * SECOND;
        piecemeal.run(Options { replay_from: Some(from), as_of: Some(day(1)), ..Options::default() });
        assert_eq!(piecemeal.versions(), at_once.versions());
    }
}

#[test]
fn files_in_any_order_leave_the_last_event_of_each_key_live() {
    for seed in seeds(12) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (mut fixture, events) = log(rng);
        fixture.snapshot.on_late_data = [OnLateData::Warn, OnLateData::Replay][rng.usize(..2)];
        let mut files = events.chunks(8).collect_vec();
        rng.shuffle(&mut files);
        for (number, rows) in files.into_iter().enumerate() {
            fixture.put_rows(&format!("log/{number}.parquet"), rows, rng);
            fixture.run_until(1);
        }
        let last: BTreeMap<_, _> = events.iter().map(|row| (row.id, row)).collect();
        let expected = last.into_values().filter(|row| !is_delete(row)).map(|row| (row.id, row.status.clone()));
        let live = fixture.versions().into_iter().filter(|version| version.end.is_none() && !version.is_deleted);
        assert_eq!(live.map(|version| (version.id, version.row.status)).collect_vec(), expected.collect_vec());
        fixture.run(Options { replay_from: Some(day(0) - 60 * SECOND), as_of: Some(day(1)), ..Options::default() });
        assert_eq!(stored_statuses(&fixture), statuses(&events));
    }
}
