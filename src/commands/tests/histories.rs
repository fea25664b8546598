//! Random histories: every way of applying them must give the model's table.

use fastrand::Rng;

use super::fixture::{Fixture, day, random_row, random_rules, random_series};
use super::model::Model;
use super::seeds;
use crate::commands::snapshot::Options;
use crate::model::{ExtractKind, HardDeletes, Rules, Strategy};

fn backfill() -> Options {
    Options { backfill: true, ..Options::default() }
}

#[test]
fn snapshots_and_backfills_agree_with_the_model() {
    for seed in seeds(24) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = random_rules(rng);
        let keys = rng.i64(1..60);
        let days = rng.usize(2..12);
        let series = random_series(rng, keys, days);
        let mut daily = Fixture::with_series(rules.clone(), &series, rng);
        daily.snapshot.deletion_vectors = rng.u8(..3) == 0;
        // So little that everything spills, and the keys fall into many partitions.
        daily.memory_limit = if rng.bool() { 20_000 } else { 1 << 30 };
        let bulk = daily.fork();

        let counted = daily.run(Options { dry_run: true, ..Options::default() });
        assert!(daily.table().is_none());
        let mut model = Model::new(&rules);
        let mut counts = Vec::new();
        for (number, rows) in series.iter().enumerate() {
            model.apply(rows, day(number));
            counts.extend(daily.run_until(number).extracts.iter().map(|report| report.applied.counts));
            if rng.u8(..4) == 0 {
                bulk.run(Options { as_of: Some(day(number)), ..backfill() });
                assert_eq!(daily.versions(), model.versions());
            }
        }
        assert_eq!(daily.versions(), model.versions());
        assert_eq!(counted.extracts.iter().map(|report| report.applied.counts).collect::<Vec<_>>(), counts);
        assert!(daily.run(Options::default()).extracts.is_empty());
        bulk.run(backfill());
        assert_eq!(bulk.versions(), model.versions());
        let rebuilt = daily.run(Options { rebuild: true, ..backfill() });
        assert_eq!((daily.versions(), rebuilt.version), (model.versions(), Some(days as u64)));
    }
}

/// The model knows neither these keys nor erasure, so a full scan is the reference.
#[test]
fn skipping_unchanged_rows_changes_nothing_for_any_key() {
    for seed in seeds(12) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let keys = [vec!["id"], vec!["repeat('k', id % 20) || id"], vec!["nullif(id % 3, 0)", "id / 3"]];
        let rules = Rules {
            unique_key: keys[rng.usize(..3)].iter().map(|part| (*part).to_owned()).collect(),
            extract: if rng.u8(..4) == 0 { ExtractKind::Partial } else { ExtractKind::Full },
            deleted_when: (rng.u8(..3) == 0).then(|| "status = 'a'".into()),
            ..random_rules(rng)
        };
        let mut series = random_series(rng, 100, 8);
        for rows in &mut series {
            // Real extracts keep their order, or most of it.
            let sorted = rng.usize(..=rows.len());
            rows[..sorted].sort();
        }
        let erases = rules.unique_key == ["id"];
        let start = Fixture::with_series(rules, &series, rng);
        let [filtered, plain] = ["skip_unchanged", "full_scan"].map(|plan| {
            let fixture = start.fork().forcing(plan);
            let (summary, plans) = fixture.run_with_plans(&Options { as_of: Some(day(2)), ..backfill() });
            // A first extract that has other columns than the second is a job of its own, with nothing to compare with.
            let later = plans.strip_prefix(&["full_scan".to_owned()]).unwrap_or(&plans);
            assert!(later.iter().all(|taken| taken == plan) && plans.last().unwrap() == plan, "{plans:?}");
            let mut extracts = summary.unwrap().extracts;
            if erases {
                fixture.erase(&fixture.context(), 0).unwrap();
            }
            extracts.extend(fixture.run_until(3).extracts.into_iter().chain(fixture.run(backfill()).extracts));
            (extracts.iter().map(|report| report.applied.counts).collect::<Vec<_>>(), fixture.versions())
        });
        assert_eq!(filtered, plain);
    }
}

#[test]
fn a_backfill_keeps_what_came_before_a_refused_extract() {
    let rng = &mut Rng::with_seed(0);
    let rules = random_rules(rng);
    let mut series = random_series(rng, 20, 12);
    for bad in [5, 9] {
        let repeated = series[bad][0].clone();
        series[bad].push(repeated);
    }
    let fixture = Fixture::with_series(rules.clone(), &series, rng);
    let listed = fixture.run_in(&fixture.context(), &Options { dry_run: true, ..backfill() }).unwrap_err();
    assert!(listed.message.contains("2 extracts would be refused"), "{listed}");
    let refusal = fixture.run_in(&fixture.context(), &backfill()).unwrap_err();
    assert!(refusal.message.contains("1 key appears more than once"), "{refusal}");
    let mut model = Model::new(&rules);
    (0..5).for_each(|number| model.apply(&series[number], day(number)));
    assert_eq!(fixture.versions(), model.versions());
}

#[test]
fn an_ordered_log_gives_one_history_however_its_files_fall_into_runs() {
    for seed in seeds(16) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = Rules {
            extract: ExtractKind::Changes,
            updated_at: Some("updated_at".into()),
            deleted_when: Some("status = 'a'".into()),
            hard_deletes: [HardDeletes::Invalidate, HardDeletes::NewRecord][rng.usize(..2)],
            ..random_rules(rng)
        };
        let ignores_time = rules.strategy == Strategy::Check && rng.bool();
        let rules =
            Rules { check_exclude_cols: ignores_time.then(|| "updated_at".into()).into_iter().collect(), ..rules };
        let at_once = Fixture::new(rules.clone(), "log/");
        let piecemeal = Fixture::new(rules, "log/");
        let mut time = day(0);
        for file in 0..8 {
            let has_tier = file > 3 && rng.bool();
            let events = (0..rng.usize(1..12)).map(|_| {
                // Steps this small make ties, and versions that are pushed past later events.
                time += [0, 0, 1, 1000][rng.usize(..4)];
                let id = rng.i64(0..4);
                random_row(rng, id, time, has_tier)
            });
            let events: Vec<_> = events.collect();
            [&at_once, &piecemeal]
                .iter()
                .for_each(|fixture| fixture.put_rows(&format!("log/{file}.parquet"), &events, rng));
            if file == 7 || rng.bool() {
                assert_eq!(piecemeal.run_until(1).extracts[0].applied.counts.stale, 0);
            }
        }
        let live = at_once.run_until(1).extracts[0].applied.counts.live;
        let table = piecemeal.table().unwrap();
        assert_eq!(table.contents.state.applied(&table.place).unwrap().pop().unwrap().counts.live, live);
        assert_eq!(piecemeal.versions(), at_once.versions());
        assert!(!at_once.versions().is_empty() && piecemeal.run_until(2).extracts.is_empty());
    }
}

#[test]
fn the_number_of_files_that_a_run_reads_does_not_grow_with_age() {
    let rng = &mut Rng::with_seed(1);
    let rules = Rules { unique_key: vec!["id".into()], hard_deletes: HardDeletes::Invalidate, ..Rules::default() };
    let fixture = Fixture::with_series(rules, &random_series(rng, 64, 40), rng);
    fixture.run(Options::default());
    let contents = fixture.table().unwrap().contents;
    let layout = contents.layout().unwrap();
    let current = contents.files.iter().filter(|file| file.may_hold_open(&layout));
    let rows: u64 = current.clone().map(|file| file.statistics().unwrap().num_records).sum();
    assert!(current.count() <= 24 && rows <= 64 * 3, "{rows} rows");
    let history: Vec<_> = contents.files.iter().filter(|file| !file.may_hold_open(&layout)).collect();
    let closed: u64 = history.iter().map(|file| file.statistics().unwrap().num_records).sum();
    assert!(history.len() as u64 <= closed / 32 + 8, "{closed} closed versions in {} files", history.len());
}
