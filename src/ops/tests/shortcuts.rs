//! The engine's shortcuts rest on guesses. Right or wrong, a guess must not show in the table.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use object_store::ObjectStoreExt;

use super::model::{self, Row};
use super::seeds;
use super::world::{World, day, random_row, random_rules, random_series};
use crate::model::{Event, KeyLimit, Location, Result, time};
use crate::ops::snapshot::{Options, Summary};
use crate::storage::block_on;
use crate::table::FileEntry;

/// Holds the sieve of a few hundred keys only in turns, and at once.
const MEMORY_LIMITS: [usize; 2] = [60_000, 1 << 30];
const KEYS: i64 = 800;
/// An id whose bytes occur nowhere else.
const FAR_ID: i64 = 0x1122_3344_5566;

fn until(number: usize) -> Options {
    Options { as_of: Some(day(number)), ..Options::default() }
}

/// The outcome of a day's run, and how many times it began to scan.
fn run_counting_starts(world: &World, number: usize) -> (Result<Summary>, usize) {
    let starts = Arc::new(AtomicUsize::new(0));
    let counter = starts.clone();
    let count = move |event| _ = counter.fetch_add(matches!(event, Event::Started { .. }).into(), Relaxed);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let ctx = world.context().with_observer(Arc::new(count));
    (pool.install(|| world.run_in(&ctx, &until(number))), starts.load(Relaxed))
}

fn part_name(number: usize, part: usize) -> String {
    format!("{}/{part}.parquet", &time::text(day(number))[..10])
}

#[test]
fn ordered_extracts_agree_with_the_model() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = random_rules(rng);
        let mut series = random_series(rng, KEYS, 4);
        series.iter_mut().for_each(|rows| rows.sort());
        let mut world = World::with_series(rules.clone(), &series, rng);
        world.memory_limit = MEMORY_LIMITS[seed as usize % 2];
        world.snapshot.deletion_vectors = rng.u8(..3) == 0;
        world.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
        let mut expected = Vec::new();
        for (number, rows) in series.iter().enumerate() {
            model::apply(&mut expected, &rules, rows, day(number));
            let counts = run_counting_starts(&world, number).0.unwrap().extracts[0].applied.counts;
            let live = expected.iter().filter(|version| version.end.is_none() && !version.is_deleted).count();
            assert_eq!((counts.live, counts.new + counts.changed + counts.unchanged), (live as u64, rows.len() as u64));
        }
        assert_eq!(world.versions(), expected);
    }
}

#[test]
fn an_extract_with_false_statistics_is_scanned_again_without_them() {
    for (memory_limit, is_repeated) in itertools::iproduct!(MEMORY_LIMITS, [false, true]) {
        let rng = &mut Rng::with_seed(0);
        let rows: Vec<Row> = (0..KEYS).chain([FAR_ID]).map(|id| random_row(rng, id, day(0), false)).collect();
        let world = World { memory_limit, ..World::with_series(random_rules(rng), &[rows.clone(), rows.clone()], rng) };
        world.run_until(0);
        let before = world.versions();
        assert_eq!(run_counting_starts(&world, 1).1, 1);

        // The first file also has the last key, and its footer says that it has only early ones.
        world.put_rows(&part_name(2, 0), &[rows[0].clone(), rows[KEYS as usize].clone()], rng);
        world.put_rows(&part_name(2, 1), &rows[1..KEYS as usize + usize::from(is_repeated)], rng);
        let path = format!("raw/{}", part_name(2, 0));
        let mut bytes =
            block_on(async { world.store.get(&path.as_str().into()).await?.bytes().await }).unwrap().to_vec();
        let footer = bytes.len() - 8 - u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into().unwrap()) as usize;
        while let Some(at) = memchr::memmem::find(&bytes[footer..], &FAR_ID.to_le_bytes()) {
            bytes[footer + at..][..8].fill(0);
        }
        world.put(&path, bytes);

        let (outcome, starts) = run_counting_starts(&world, 2);
        assert_eq!(outcome.is_err_and(|error| error.message.contains("1 key appears more than once")), is_repeated);
        assert_eq!((starts, world.versions()), (2, before));
    }
}

#[test]
fn a_first_load_with_a_late_duplicate_is_refused_and_leaves_no_file() {
    let rng = &mut Rng::with_seed(0);
    let rows: Vec<Row> = (0..200).chain([0]).map(|id| random_row(rng, id, day(0), false)).collect();
    let world = World::with_series(random_rules(rng), &[rows], rng);
    let refusal = world.run_in(&world.context(), &until(0)).unwrap_err();
    assert!(
        refusal.message.contains("1 key appears more than once") && refusal.to_string().contains("id=0"),
        "{refusal}"
    );
    assert!(world.place(&world.context()).list().unwrap().is_empty());
}

#[test]
fn files_that_are_copied_ahead_agree_with_the_model_or_are_deleted() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = random_rules(rng);
        let mut series = random_series(rng, 300, 5);
        // Under `timestamp`, rows that only go back in time pass the sieve and change nothing, so every copy is in vain.
        let back = |row: &Row| Row { updated_at: row.updated_at - 1, ..row.clone() };
        let is_past = |row: &Row| row.updated_at < day(0);
        series.insert(1, series[0].iter().map(|row| if is_past(row) { back(row) } else { row.clone() }).collect());
        let mut world = World::with_series(rules.clone(), &series, rng);
        let folder = tempfile::tempdir().unwrap();
        world.snapshot.table = Location::new(folder.path().to_string_lossy());
        world.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
        let place = world.place(&world.context());
        let data_files = move || -> HashSet<String> {
            let names = place.children().unwrap().1.into_iter().map(|file| file.place.name().to_owned());
            names.filter(|name| FileEntry::is_own_name(name)).collect()
        };
        let mut expected = Vec::new();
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
            world.run_in(&world.context().with_observer(Arc::new(wait_for_a_copy)), &until(number)).unwrap();
            model::apply(&mut expected, &rules, rows, day(number));
            committed.extend(world.table().unwrap().contents.files.into_iter().map(|file| file.add.path));
            assert_eq!(data_files(), committed);
        }
        assert_eq!(world.versions(), expected);
    }
}
