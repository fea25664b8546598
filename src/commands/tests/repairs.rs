//! Random mishaps and their repairs, which must always end in the table of a run that never went wrong.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use serde_json::json;

use super::consumers::{Copy, batches_of};
use super::fixture::{BUCKET, Fixture, day, random_row, random_rules, random_series, with_random_options};
use super::model::{DELETED_WHEN, Model, OVERWRITTEN, Row, Version};
use super::seeds;
use crate::commands::snapshot::Options;
use crate::commands::{import, rollback, vacuum};
use crate::model::{
    ExtractKind, HardDeletes, Input, KeyLimit, Location, Micros, OnLateData, OverwriteCols, Rules, Strategy, time,
};

const KEYS: i64 = 14;
const DAYS: usize = 12;

/// As another engine's OPTIMIZE does: all rows go to one file that lakesnap did not write.
fn optimize(fixture: &Fixture) {
    let table = fixture.table().unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), table.contents.schema.clone(), None).unwrap();
    batches_of(fixture, &table).iter().rev().for_each(|batch| writer.write(batch).unwrap());
    let bytes = writer.into_inner().unwrap();
    let path = format!("part-{}.parquet", uuid::Uuid::new_v4());
    let add = json!({"add": {"path": path, "size": bytes.len(), "partitionValues": {}, "modificationTime": 0, "dataChange": false}});
    let removes = table.contents.files.iter().map(|file| {
        json!({"remove": {"path": file.add.path, "deletionVector": file.add.deletion_vector, "dataChange": false}})
    });
    fixture.put(&format!("table/{path}"), bytes);
    let commit = removes.chain([add]).join("\n");
    fixture.put(&format!("table/_delta_log/{:020}.json", table.version + 1), commit.into_bytes());
}

/// A snapshot, its consumers, and what should become of them.
struct Story {
    fixture: Fixture,
    erased: BTreeSet<i64>,
    /// Follows every step.
    prompt: Copy,
    /// Follows only some, and so crosses many commits at once.
    lagging: Copy,
    is_vacuumed_since: bool,
    by_feed: Option<Copy>,
}

impl Story {
    fn fixture(rules: Rules, location: &str, rng: &mut Rng) -> Fixture {
        let mut fixture = Fixture::new(rules, location);
        fixture.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
        fixture.snapshot.deletion_vectors = rng.u8(..3) == 0;
        fixture.tuning.distributed = rng.u8(..6) == 0;
        let feed = ("delta.enableChangeDataFeed".to_owned(), "true".to_owned());
        fixture.snapshot.table_properties.extend(rng.bool().then_some(feed));
        fixture
    }

    /// The fixture must have a table.
    fn new(fixture: Fixture) -> Self {
        Self {
            erased: BTreeSet::new(),
            prompt: Copy::of(&fixture),
            lagging: Copy::of(&fixture),
            is_vacuumed_since: false,
            by_feed: (!fixture.snapshot.table_properties.is_empty()).then(|| Copy::of(&fixture)),
            fixture,
        }
    }

    fn upkeep(&mut self, rng: &mut Rng) {
        let ctx = self.fixture.context();
        match rng.u8(..3) {
            0 => {
                vacuum::run(&self.fixture.place(&ctx), Some(0), None, false, &ctx).unwrap();
                self.is_vacuumed_since = true;
            }
            1 => {
                let id = rng.i64(1..KEYS);
                self.fixture.erase(&ctx, id).unwrap();
                self.erased.insert(id);
            }
            _ => optimize(&self.fixture),
        }
    }

    fn roll_back(&self, to: Micros) {
        let ctx = self.fixture.context();
        rollback::run(&self.fixture.place(&ctx), rollback::Target::Time(to), false, &ctx).unwrap();
    }

    fn delete(&self, name: &str) {
        let ctx = self.fixture.context();
        ctx.stores.place(&Location::new(format!("{BUCKET}raw/{name}"))).unwrap().delete().unwrap();
    }

    fn skip(&mut self, entry: String) {
        let Input::Source(source) = &mut self.fixture.snapshot.input else { unreachable!() };
        source.options.skip.push(entry);
    }

    fn check(&mut self, mut expected: Vec<Version>, rng: &mut Rng) {
        expected.retain(|version| !self.erased.contains(&version.id));
        let mut found = self.fixture.versions();
        // Overwritten values are not history, so a rollback leaves later ones behind.
        if self.fixture.snapshot.rules.overwrite_cols.is_some() {
            found.iter_mut().chain(&mut expected).for_each(|version| version.row.tier = None);
        }
        assert_eq!(found, expected);
        self.check_copies(rng);
    }

    fn check_copies(&mut self, rng: &mut Rng) {
        let table = Copy::of(&self.fixture);
        self.prompt.follow_changes(&self.fixture).unwrap();
        assert_eq!(self.prompt, table);
        if let Some(copy) = &mut self.by_feed {
            copy.follow_feed(&self.fixture);
            assert_eq!(*copy, table);
        }
        if rng.u8(..3) == 0 {
            if let Err(error) = self.lagging.follow_changes(&self.fixture) {
                assert!(self.is_vacuumed_since && error.message.contains("too old"), "{error}");
                self.lagging = Copy::of(&self.fixture);
            }
            assert_eq!(self.lagging, table);
            self.is_vacuumed_since = false;
        }
    }
}

fn date(number: usize) -> String {
    time::text(day(number))[..10].to_owned()
}

fn history<'a>(rules: &Rules, extracts: impl IntoIterator<Item = (&'a usize, &'a Vec<Row>)>) -> Vec<Version> {
    let mut model = Model::new(rules);
    extracts.into_iter().for_each(|(number, rows)| model.apply(rows, day(*number)));
    model.versions()
}

fn mend_a_series(seed: u64, has_options: bool) {
    let rng = &mut Rng::with_seed(seed);
    let strategy = [Strategy::Timestamp, Strategy::Check][seed as usize % 2];
    let rules = Rules {
        strategy,
        updated_at: (strategy == Strategy::Timestamp || rng.bool()).then(|| "updated_at".into()),
        hard_deletes: [HardDeletes::Ignore, HardDeletes::Invalidate, HardDeletes::NewRecord][seed as usize % 3],
        deleted_when: (rng.u8(..4) == 0).then(|| DELETED_WHEN.into()),
        ..random_rules(rng)
    };
    let rules = if has_options { with_random_options(rules, rng) } else { rules };
    let right = random_series(rng, KEYS, DAYS);
    let wrong = random_series(rng, KEYS, DAYS);
    let fixture = Story::fixture(rules.clone(), "{as_of}/", rng);
    // It keeps every extract, for a clean run at the end.
    let archive = fixture.fork();
    let file = |number: usize| format!("{}/0.parquet", date(number));
    let put = |story: &Fixture, number: usize, rows: &[Row], rng: &mut Rng| {
        archive.put_rows(&file(number), rows, &mut rng.clone());
        story.put_rows(&file(number), rows, rng);
    };
    put(&fixture, 0, &right[0], rng);
    fixture.run(Options::default());
    let mut story = Story::new(fixture);
    let mut delivered = BTreeMap::from([(0, right[0].clone())]);
    // The late and the wrong nights that have not been mended, and the first extract that has not been deleted.
    let mut faulty = BTreeSet::new();
    let mut first_present = 0;
    for today in 1..DAYS {
        let fate = rng.u8(..5);
        faulty.extend((fate < 2).then_some(today));
        if fate > 0 {
            let rows = if fate == 1 { &wrong[today] } else { &right[today] };
            put(&story.fixture, today, rows, rng);
            delivered.insert(today, rows.clone());
        }
        if today + 1 < DAYS && rng.u8(..4) == 0 {
            continue;
        }
        story.fixture.run(Options { backfill: rng.bool(), ..Options::default() });
        story.check(history(&rules, &delivered), rng);

        if rng.bool() {
            story.upkeep(rng);
            story.check(history(&rules, &delivered), rng);
        }
        if rng.u8(..3) == 0 {
            let to = rng.usize(first_present.max(1) - 1..=today);
            println!("day {today}: rollback to {to}");
            story.roll_back(day(to));
            story.check(history(&rules, delivered.range(..=to)), rng);
            story.fixture.run(Options { backfill: rng.bool(), ..Options::default() });
            story.check(history(&rules, &delivered), rng);
        }
        while let Some(&night) = rng.choice(&faulty).filter(|_| today + 1 == DAYS || rng.bool()) {
            faulty.remove(&night);
            let rows_before = delivered.get(&night).map_or(0, Vec::len);
            let is_skipped = rows_before > 0 && rng.u8(..3) == 0;
            println!("day {today}: replay from {night}, skipped: {is_skipped}");
            if is_skipped {
                story.skip(date(night));
                delivered.remove(&night);
            } else {
                put(&story.fixture, night, &right[night], rng);
                delivered.insert(night, right[night].clone());
            }
            let allow_deletes = !is_skipped && right[night].len() < rows_before;
            story.fixture.run(Options { replay_from: Some(day(night)), allow_deletes, ..Options::default() });
            story.check(history(&rules, &delivered), rng);
        }
        let settled = faulty.first().copied().unwrap_or(today).min(rng.usize(..=today));
        (first_present..settled).for_each(|number| story.delete(&file(number)));
        first_present = first_present.max(settled);
    }
    let clean = Fixture { snapshot: story.fixture.snapshot.clone(), ..archive };
    clean.run(Options::default());
    assert_eq!(story.fixture.table().unwrap().contents.schema, clean.table().unwrap().contents.schema);
}

#[test]
fn a_mended_series_has_the_table_of_a_clean_run() {
    for seed in seeds(18) {
        println!("seed {seed}");
        mend_a_series(seed, false);
    }
}

#[test]
fn a_mended_series_has_the_table_of_a_clean_run_under_the_options_of_a_dimension() {
    for seed in seeds(8) {
        println!("seed {seed}");
        mend_a_series(seed, true);
    }
}

#[test]
fn a_replay_restores_overwritten_values_and_a_rollback_leaves_them() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = Rules {
            strategy: Strategy::Check,
            hard_deletes: [HardDeletes::Invalidate, HardDeletes::NewRecord][rng.usize(..2)],
            overwrite_cols: Some(OverwriteCols::Listed(vec![OVERWRITTEN.into()])),
            ..with_random_options(random_rules(rng), rng)
        };
        let mut series = random_series(rng, KEYS, 6);
        series.iter_mut().flatten().for_each(|row| row.tier = Some(rng.i64(0..3)));
        let right: BTreeMap<_, _> = series.into_iter().enumerate().collect();
        let fixture = Story::fixture(rules.clone(), "{as_of}/", rng);
        let file = |number: usize| format!("{}/0.parquet", date(number));
        right.iter().for_each(|(number, rows)| fixture.put_rows(&file(*number), rows, rng));
        let spoilt = right[&3].iter().map(|row| Row { tier: Some(99), status: None, ..row.clone() }).collect_vec();
        fixture.put_rows(&file(3), &spoilt, rng);
        fixture.run(Options { backfill: rng.bool(), ..Options::default() });
        let mut story = Story::new(fixture);
        story.upkeep(rng);

        story.fixture.put_rows(&file(3), &right[&3], rng);
        story.fixture.run(Options { replay_from: Some(day(3)), ..Options::default() });
        let mut expected = history(&rules, &right);
        expected.retain(|version| !story.erased.contains(&version.id));
        itertools::assert_equal(story.fixture.versions(), expected.clone());
        story.check_copies(rng);

        story.roll_back(day(2));
        let tier = |version: &Version| (version.scd_id.clone(), version.row.tier);
        let before: BTreeSet<_> = expected.iter().map(tier).collect();
        assert!(story.fixture.versions().iter().all(|version| before.contains(&tier(version))));
        story.check(history(&rules, right.range(..=2)), rng);
    }
}

#[test]
fn a_replayed_log_has_the_table_of_one_that_came_in_order() {
    for seed in seeds(18) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let rules = Rules {
            extract: ExtractKind::Changes,
            updated_at: Some("updated_at".into()),
            deleted_when: Some(DELETED_WHEN.into()),
            hard_deletes: [HardDeletes::Invalidate, HardDeletes::NewRecord][rng.usize(..2)],
            ..random_rules(rng)
        };
        let rules = if seed % 3 == 0 { with_random_options(rules, rng) } else { rules };
        let mut fixture = Story::fixture(rules.clone(), "log/", rng);
        let is_automatic = rng.bool();
        fixture.snapshot.on_late_data = if is_automatic { OnLateData::Replay } else { OnLateData::Warn };
        // Some events tie, just before a whole second, and so are pushed across it.
        let mut events_of = |hour: i64, count: usize| {
            let times = (0..count)
                .map(|_| day(0) + (hour * 3600 + rng.i64(0..3)) * time::SECOND - rng.i64(0..3))
                .sorted()
                .collect_vec();
            times
                .into_iter()
                .map(|time| {
                    let id = rng.i64(0..KEYS / 2);
                    random_row(rng, id, time, true)
                })
                .collect_vec()
        };
        let files = (0..8).map(|hour| events_of(hour, 12)).collect_vec();
        let mut all = files[0].clone();
        fixture.put_rows("log/00.parquet", &all, rng);
        let options = Options { as_of: Some(day(1)), ..Options::default() };
        fixture.run(options.clone());
        let mut story = Story::new(fixture);
        let in_order = |events: &Vec<Row>| history(&rules, [(&1, events)]);
        let mut held_back: Vec<Row> = Vec::new();
        for (number, file) in files.iter().enumerate().skip(1) {
            let mut rows = std::mem::take(&mut held_back);
            let earliest = rows.iter().map(|row| row.updated_at).min();
            let (late, prompt): (Vec<_>, Vec<_>) = file.iter().cloned().partition(|_| number < 7 && rng.u8(..8) == 0);
            held_back = late;
            rows.extend(prompt);
            story.fixture.put_rows(&format!("log/{number:02}.parquet"), &rows, rng);
            all.extend(rows);
            if is_automatic || earliest.is_none() || rng.bool() {
                story.fixture.run(options.clone());
            }
            if let Some(from) = earliest.filter(|_| !is_automatic) {
                story.fixture.run(Options { replay_from: Some(from), ..options.clone() });
            }
            story.check(in_order(&all), rng);
            if rng.bool() {
                story.upkeep(rng);
                story.check(in_order(&all), rng);
            }
            if rng.u8(..3) == 0 {
                let to = day(0) + (number as i64 * 3600 - 1800) * time::SECOND;
                story.roll_back(to);
                story.check(in_order(&all.iter().filter(|row| row.updated_at <= to).cloned().collect()), rng);
                story.fixture.run(options.clone());
                story.check(in_order(&all), rng);
            }
            if number >= 3 {
                story.delete(&format!("log/{:02}.parquet", number - 3));
            }
        }
        let refusal = story
            .fixture
            .run_in(&story.fixture.context(), &Options { replay_from: Some(day(0)), ..options })
            .unwrap_err();
        assert!(refusal.message.contains("the log has lost 5 applied files"), "{refusal}");
    }
}

#[test]
fn an_imported_table_goes_back_as_far_as_its_import() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let fixture = Fixture::with_series(random_rules(rng), &random_series(rng, KEYS, 9), rng);
        let mut old = fixture.clone();
        old.snapshot.table = Location::new(format!("{BUCKET}dbt"));
        old.run_until(2);
        let ctx = fixture.context();
        let latest =
            import::run(&fixture.snapshot, &format!("{BUCKET}dbt"), Default::default(), &ctx).unwrap().latest.unwrap();
        let imported = fixture.versions();
        fixture.run(Options { backfill: true, ..Options::default() });
        let whole = fixture.versions();
        vacuum::run(&fixture.place(&ctx), Some(0), None, false, &ctx).unwrap();
        let story = Story::new(fixture);
        (0..3).for_each(|number| story.delete(&format!("{}/0.parquet", date(number))));

        story.fixture.run(Options { backfill: true, rebuild: true, ..Options::default() });
        assert_eq!(story.fixture.versions(), whole);
        story.roll_back(latest);
        assert_eq!(story.fixture.versions(), imported);
        assert_ne!(imported, whole);
    }
}
