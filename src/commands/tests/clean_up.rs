//! What runs delete by themselves, as the days pass.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::faulty_store::{Fate, FaultyStore};
use super::fixture::{Fixture, day, random_rules, random_series};
use crate::commands::snapshot::Options;
use crate::commands::{rollback, vacuum};
use crate::context::Context;
use crate::model::time::DAY;
use crate::model::{KeyLimit, Micros};
use crate::table::{STATE_FOLDER, Table};

const DAYS: usize = 24;

fn fixture(properties: &[(&str, &str)]) -> Fixture {
    let rng = &mut Rng::with_seed(1);
    let mut fixture = Fixture::with_series(random_rules(rng), &random_series(rng, 10, DAYS), rng);
    fixture.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
    let properties = properties.iter().map(|(key, value)| (format!("delta.{key}"), (*value).to_owned()));
    fixture.snapshot.table_properties.extend(properties);
    fixture
}

/// The store dates its objects by the real clock, so the runs begin a year after that.
fn night(number: usize) -> Micros {
    chrono::Utc::now().timestamp_micros() / DAY * DAY + (365 + number as i64) * DAY
}

fn run_each_night(fixture: &Fixture, context: impl Fn() -> Context) {
    for number in 0..DAYS {
        let mut ctx = context();
        ctx.now = night(number);
        fixture.run_in(&ctx, &Options { as_of: Some(day(number)), ..Options::default() }).unwrap();
    }
}

fn names_in(fixture: &Fixture, folder: &str) -> BTreeSet<String> {
    let (_, files) = fixture.place(&fixture.context()).join(folder).children().unwrap();
    files.iter().map(|file| file.place.name().to_owned()).collect()
}

fn commits(fixture: &Fixture) -> Vec<u64> {
    names_in(fixture, "_delta_log").iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect()
}

#[test]
fn a_run_keeps_just_the_files_of_the_last_week_and_the_log_that_names_them() {
    let fixture = fixture(&[("enableChangeDataFeed", "true")]);
    run_each_night(&fixture, || fixture.context());
    let mut ctx = fixture.context();
    ctx.now = night(DAYS - 1);
    let place = fixture.place(&ctx);

    // Commit 16 is just a week old, so the files that it removed from commit 15 stay.
    let kept: Vec<_> = (15..DAYS as u64).map(|version| Table::open_at(&place, version).unwrap().contents).collect();
    let data_files = kept.iter().flat_map(|contents| &contents.files).map(|file| file.add.path.clone());
    assert_eq!(names_in(&fixture, ""), data_files.collect());
    let journals: BTreeSet<_> = kept.iter().flat_map(|contents| contents.state.journal_files()).collect();
    let own_files = names_in(&fixture, STATE_FOLDER);
    assert_eq!(own_files.iter().filter(|name| name.ends_with(".journal")).count(), journals.len());
    assert!((1..=9).contains(&names_in(&fixture, "_change_data").len()));
    assert_eq!(commits(&fixture), Vec::from_iter(10..DAYS as u64));

    let to_version = |version| rollback::run(&place, rollback::Target::Version(version), true, &ctx);
    to_version(15).unwrap();
    assert!(to_version(14).unwrap_err().message.contains("commit 14 is gone"));
    let clean = self::fixture(&[]);
    clean.run_until(2);
    rollback::run(&place, rollback::Target::Time(day(2)), false, &ctx).unwrap();
    assert_eq!(fixture.versions(), clean.versions());
}

#[test]
fn longer_retention_is_honoured() {
    for property in [
        ("logRetentionDuration", "interval 500 days"),
        ("enableExpiredLogCleanup", "false"),
        ("deletedFileRetentionDuration", "interval 30 days"),
    ] {
        let fixture = fixture(&[property]);
        run_each_night(&fixture, || fixture.context());
        assert_eq!(commits(&fixture).len(), DAYS, "{property:?}");
        let ctx = fixture.context();
        let first = rollback::run(&fixture.place(&ctx), rollback::Target::Version(0), true, &ctx);
        assert_eq!(first.is_ok(), property.0 == "deletedFileRetentionDuration");
    }
}

#[test]
fn a_failed_clean_up_fails_no_run_and_vacuum_finishes_it() {
    let refusing = fixture(&[]);
    let store =
        FaultyStore::new(&refusing.store, |call| if call.verb == "delete" { Fate::Fail } else { Fate::Succeed });
    run_each_night(&refusing, || refusing.context_on(store.clone()));
    let willing = fixture(&[]);
    run_each_night(&willing, || willing.context());
    assert_eq!(refusing.versions(), willing.versions());
    assert!(names_in(&refusing, "").len() > names_in(&willing, "").len());

    let mut ctx = refusing.context();
    ctx.now = night(DAYS);
    vacuum::run(&refusing.place(&ctx), Some(0), None, false, &ctx).unwrap();
    assert_eq!(names_in(&refusing, "").len(), refusing.table().unwrap().contents.files.len());
}
