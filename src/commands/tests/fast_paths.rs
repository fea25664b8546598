//! The engine's fast paths rest on guesses. Right or wrong, a guess must not show in the table.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use object_store::ObjectStoreExt;

use super::fixture::{Fixture, day, random_row, random_rules, random_series};
use super::model::{Model, Row};
use super::seeds;
use crate::commands::snapshot::Options;
use crate::model::{Event, KeyLimit, Location, Rules, time};
use crate::runtime::Runtime;
use crate::runtime::block_on;
use crate::table::FileEntry;

const KEYS: i64 = 800;
/// An id whose bytes occur nowhere else.
const FAR_ID: i64 = 0x1122_3344_5566;

fn until(number: usize) -> Options {
    Options { as_of: Some(day(number)), ..Options::default() }
}

fn part_name(number: usize, part: usize) -> String {
    format!("{}/{part}.parquet", &time::text(day(number))[..10])
}

#[test]
fn each_kind_of_job_gets_its_plan() {
    let rng = &mut Rng::with_seed(0);
    let rows: Vec<Row> = (0..KEYS).map(|id| random_row(rng, id, day(0), false)).collect();
    let mut shuffled = rows.clone();
    rng.shuffle(&mut shuffled);
    let rules = Rules { unique_key: vec!["id".into()], ..Rules::default() };
    let mut fixture = Fixture::new(rules, "{as_of}/");
    // One thread writes the table in the extract's order.
    let runtime = Runtime::new(1);
    fixture.tuning.key_range_rows = 200;
    let days = [
        (&rows[..], 1 << 30, "first_load"),
        (&rows[..], 1 << 30, "key_ranges"),
        (&rows[..], 60_000, "key_ranges"),
        (&shuffled[..], 1 << 30, "skip_unchanged"),
        (&shuffled[..], 60_000, "full_scan"),
        (&rows[..10], 1 << 30, "key_set"),
    ];
    for (number, (rows, memory_limit, plan)) in days.into_iter().enumerate() {
        fixture.put_rows(&part_name(number, 0), rows, rng);
        fixture.memory_limit = memory_limit;
        let (summary, plans) = runtime.enter(|| fixture.run_with_plans(&until(number)));
        assert_eq!(summary.unwrap().extracts.len(), 1);
        assert_eq!(plans, [plan], "day {number}");
    }
}

#[test]
fn an_extract_with_false_statistics_is_scanned_again_without_them() {
    for is_repeated in [false, true] {
        let rng = &mut Rng::with_seed(0);
        let rows: Vec<Row> = (0..KEYS).chain([FAR_ID]).map(|id| random_row(rng, id, day(0), false)).collect();
        let fixture = Fixture::with_series(random_rules(rng), &[rows.clone(), rows.clone()], rng).forcing("key_ranges");
        fixture.run_until(0);
        let before = fixture.versions();
        assert_eq!(fixture.run_with_plans(&until(1)).1, ["key_ranges"]);

        // The first file also has the last key, and its footer says that it has only early ones.
        fixture.put_rows(&part_name(2, 0), &[rows[0].clone(), rows[KEYS as usize].clone()], rng);
        fixture.put_rows(&part_name(2, 1), &rows[1..KEYS as usize + usize::from(is_repeated)], rng);
        let path = format!("raw/{}", part_name(2, 0));
        let mut bytes =
            block_on(async { fixture.store.get(&path.as_str().into()).await?.bytes().await }).unwrap().to_vec();
        let footer = bytes.len() - 8 - u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into().unwrap()) as usize;
        while let Some(at) = memchr::memmem::find(&bytes[footer..], &FAR_ID.to_le_bytes()) {
            bytes[footer + at..][..8].fill(0);
        }
        fixture.put(&path, bytes);

        let (outcome, plans) = fixture.run_with_plans(&until(2));
        assert_eq!(outcome.is_err_and(|error| error.message.contains("1 key appears more than once")), is_repeated);
        assert_eq!(plans, ["key_ranges", "full_scan"]);
        assert_eq!(fixture.versions(), before);
    }
}

#[test]
fn a_first_load_with_a_late_duplicate_is_refused_and_leaves_no_file() {
    let rng = &mut Rng::with_seed(0);
    let rows: Vec<Row> = (0..200).chain([0]).map(|id| random_row(rng, id, day(0), false)).collect();
    let fixture = Fixture::with_series(random_rules(rng), &[rows], rng);
    let refusal = fixture.run_in(&fixture.context(), &until(0)).unwrap_err();
    assert!(
        refusal.message.contains("1 key appears more than once") && refusal.to_string().contains("id=0"),
        "{refusal}"
    );
    assert!(fixture.place(&fixture.context()).list().unwrap().is_empty());
}

#[test]
fn files_that_are_copied_ahead_agree_with_the_model_or_are_deleted() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = random_rules(rng);
        let mut series = random_series(rng, 300, 5);
        // Under `timestamp`, rows that only go back in time pass the prefilter and change nothing, so every copy is in vain.
        let back = |row: &Row| Row { updated_at: row.updated_at - 1, ..row.clone() };
        let is_past = |row: &Row| row.updated_at < day(0);
        series.insert(1, series[0].iter().map(|row| if is_past(row) { back(row) } else { row.clone() }).collect());
        let mut fixture = Fixture::with_series(rules.clone(), &series, rng);
        let folder = tempfile::tempdir().unwrap();
        fixture.snapshot.table = Location::new(folder.path().to_string_lossy());
        fixture.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
        let place = fixture.place(&fixture.context());
        let data_files = move || -> HashSet<String> {
            let names = place.children().unwrap().1.into_iter().map(|file| file.place.name().to_owned());
            names.filter(|name| FileEntry::is_own_name(name)).collect()
        };
        let mut model = Model::new(&rules);
        let mut committed = HashSet::new();
        for (number, rows) in series.iter().enumerate() {
            let list = data_files.clone();
            let known = committed.len();
            let unread = AtomicUsize::new(rows.len());
            let wait_for_a_copy = move |event| {
                let Event::Advanced(read) = event else { return };
                let ends_scan = unread.fetch_sub(read as usize, Relaxed) == read as usize;
                let started = Instant::now();
                while ends_scan && (1..=2).contains(&number) && list().len() == known {
                    assert!(started.elapsed() < Duration::from_secs(60), "no file is copied during the scan");
                    std::thread::sleep(Duration::from_millis(5));
                }
            };
            fixture.run_in(&fixture.context().with_observer(Arc::new(wait_for_a_copy)), &until(number)).unwrap();
            model.apply(rows, day(number));
            committed.extend(fixture.table().unwrap().contents.files.into_iter().map(|file| file.add.path));
            assert_eq!(data_files(), committed);
        }
        assert_eq!(fixture.versions(), model.versions());
    }
}
