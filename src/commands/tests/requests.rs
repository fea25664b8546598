//! What a run asks of a remote store.

use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;
use object_store::GetRange;
use parking_lot::Mutex;

use super::faulty_store::{Call, Fate, FaultyStore};
use super::fixture::{Fixture, day};
use super::model::Row;
use crate::commands::snapshot::Options;
use crate::model::{HardDeletes, Rules};

fn calls_of_a_run(fixture: &Fixture) -> Vec<Call> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = calls.clone();
    let store = FaultyStore::new(&fixture.store, move |call| (log.lock().push(call), Fate::Succeed).1);
    fixture.run_in(&fixture.context_on(store), &Options::default()).unwrap();
    calls.lock().clone()
}

#[test]
fn no_byte_is_fetched_twice_and_an_unchanged_extract_reads_no_data() {
    let rng = &mut Rng::with_seed(0);
    let rules = Rules { unique_key: vec!["id".into()], hard_deletes: HardDeletes::NewRecord, ..Rules::default() };
    let mut row = |id| Row {
        id,
        status: Some((0..20_000).map(|_| rng.alphanumeric()).collect()),
        tier: None,
        updated_at: day(0),
    };
    let first = (0..80).map(&mut row).collect_vec();
    let second = first[1..].iter().map(|old| if old.id % 9 == 0 { row(old.id) } else { old.clone() }).collect_vec();
    let fixture = Fixture::with_series(rules, &[first, second], rng);
    fixture.run_until(0);

    let reads =
        calls_of_a_run(&fixture).into_iter().filter(|call| call.verb == "get" && call.path.ends_with(".parquet"));
    let ranges = reads.map(|call| match call.range {
        Some(GetRange::Bounded(range)) => (call.path, range.start, range.end),
        other => panic!("{other:?} of {}", call.path),
    });
    let ranges = ranges.sorted().collect_vec();
    assert!(
        ranges.iter().counts_by(|(path, ..)| path).values().any(|count| *count > 1),
        "the files are too small to show it"
    );
    assert!(ranges.iter().tuple_windows().all(|(a, b)| a.0 != b.0 || a.2 <= b.1), "{ranges:#?}");

    let idle = calls_of_a_run(&fixture);
    assert!(idle.iter().all(|call| call.verb != "put" && !call.path.ends_with(".parquet")), "{idle:#?}");
    assert!(idle.len() <= 6, "{idle:#?}");
}
