//! Every storage call of every writing command fails in turn, or has other commands run just before it.

use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;
use parking_lot::Mutex;

use super::faulty_store::{Fate, FaultyStore};
use super::fixture::{BUCKET, Fixture, day, random_rules, random_series};
use super::model::Version;
use super::seeds;
use crate::commands::snapshot::{self, Options};
use crate::commands::{erase, import, rollback, vacuum};
use crate::context::Context;
use crate::model::time::DAY;
use crate::model::{ErrorKind, Event, Location, Result};
use crate::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Command {
    Snapshot,
    Backfill,
    Rebuild,
    Replay,
    Rollback,
    /// A rollback by time.
    Rewind,
    Erase,
    Vacuum,
    Import,
}
use Command::*;

impl Command {
    fn run(self, fixture: &Fixture, ctx: &Context) -> Result<()> {
        let place = fixture.place(ctx);
        match self {
            Snapshot | Backfill | Rebuild => fixture
                .run_in(ctx, &Options { backfill: self != Snapshot, rebuild: self == Rebuild, ..Options::default() })
                .map(drop),
            Replay => fixture.run_in(ctx, &Options { replay_from: Some(day(1)), ..Options::default() }).map(drop),
            Rewind => rollback::run(&place, rollback::Target::Time(day(0)), false, ctx).map(drop),
            Rollback => rollback::run(&place, rollback::Target::Version(0), false, ctx).map(drop),
            Erase => fixture.erase(ctx, 0).map(drop),
            Vacuum => vacuum::run(&place, Some(0), None, false, ctx).map(drop),
            Import => import::run(&fixture.snapshot, &format!("{BUCKET}dbt"), Default::default(), ctx).map(drop),
        }
    }
}

/// Three extracts, of which the table has `applied`.
fn fixture(rng: &mut Rng, applied: usize) -> Fixture {
    let rules = random_rules(rng);
    let series = random_series(rng, 5, 3);
    let mut fixture = Fixture::with_series(rules, &series, rng);
    fixture.snapshot.deletion_vectors = rng.u8(..3) == 0;
    fixture.snapshot.table_properties.extend(rng.bool().then(change_feed));
    if applied > 0 {
        fixture.run_until(applied - 1);
    }
    fixture
}

fn change_feed() -> (String, String) {
    ("delta.enableChangeDataFeed".to_owned(), "true".to_owned())
}

/// It writes a change feed, and all but its latest files have expired.
fn with_upkeep(mut fixture: Fixture) -> Fixture {
    fixture.snapshot.table_properties.extend([change_feed()]);
    fixture.now += 30 * DAY;
    fixture
}

fn vacuumed(fixture: Fixture) -> Fixture {
    Vacuum.run(&fixture, &fixture.context()).unwrap();
    fixture
}

fn with_history_to_import(fixture: Fixture) -> Fixture {
    let mut old = fixture.clone();
    old.snapshot.table = Location::new(format!("{BUCKET}dbt"));
    old.run_until(1);
    fixture
}

/// The files that still hold the erased key or a list of things to purge, and how many bounds of keys the log has.
fn leftovers(fixture: &Fixture) -> (Vec<String>, usize) {
    let ctx = fixture.context();
    let place = fixture.place(&ctx);
    let request = erase::Request { keys: vec!["0".to_owned()], dry_run: true, ..erase::Request::default() };
    let mut files = erase::run(&place, &request, &ctx).unwrap().files;
    let listed = place.list().unwrap();
    files.extend(listed.iter().map(|file| file.place.to_string()).filter(|name| name.ends_with(".purge")));
    let commits = listed.iter().filter(|file| file.place.name().ends_with(".json"));
    let bounds =
        commits.map(|file| memchr::memmem::find_iter(&file.place.read().unwrap().unwrap(), br#"{\"id\":0"#).count());
    (files, bounds.sum())
}

fn fail_every_call(command: Command, applied: usize) {
    fail_every_call_after(|fixture| fixture, command, applied);
}

fn fail_every_call_after(prepare: fn(Fixture) -> Fixture, command: Command, applied: usize) {
    let mut faults = 0;
    for seed in seeds(1) {
        let start = prepare(fixture(&mut Rng::with_seed(seed), applied));
        let clean = start.fork();
        let mut whole = vec![start.versions()];
        if matches!(command, Snapshot | Backfill) {
            let stepwise = start.fork();
            whole.extend((applied..3).map(|number| (stepwise.run_until(number), stepwise.versions()).1));
        }
        let counter = FaultyStore::new(&clean.store, |_| Fate::Succeed);
        command.run(&clean, &clean.context_on(counter.clone())).unwrap();
        let expected = clean.versions();
        whole.push(expected.clone());

        let fates = [
            (Fate::Fail, false),
            (Fate::Fail, true),
            (Fate::LoseReply, false),
            (Fate::LoseReply, true),
            (Fate::Repeat, false),
        ];
        for (at, (fate, lasts)) in (0..counter.calls()).cartesian_product(fates) {
            let fixture = start.fork();
            let struck = Arc::new(Mutex::new(None));
            let store = FaultyStore::new(&fixture.store, {
                let struck = struck.clone();
                move |call| match call.number.cmp(&at) {
                    // A read that takes effect is no different from one that does not.
                    std::cmp::Ordering::Equal if fate == Fate::Fail || ["put", "delete"].contains(&call.verb) => {
                        *struck.lock() = Some(call);
                        fate
                    }
                    std::cmp::Ordering::Greater if lasts && struck.lock().is_some() => Fate::Fail,
                    _ => Fate::Succeed,
                }
            });
            let outcome = command.run(&fixture, &fixture.context_on(store));
            let Some(call) = struck.lock().take() else { continue };
            let case = format!("seed {seed}, {command:?}, {fate:?} at {call:?}, lasting: {lasts}, gave {outcome:?}");
            faults += 1;
            let found = fixture.versions();
            assert!(if outcome.is_ok() { found == expected } else { whole.contains(&found) }, "{case}");
            assert!(outcome.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Storage), "{case}");
            if outcome.is_err() && !(command == Import && found == expected) {
                command.run(&fixture, &fixture.context()).unwrap_or_else(|error| panic!("{case}: {error}"));
                assert_eq!(fixture.versions(), expected, "{case}");
            }
            if command == Erase {
                assert_eq!(leftovers(&fixture), leftovers(&clean), "{case}");
            }
            let ledger = |fixture: &Fixture| {
                fixture.table().map(|table| table.contents.state.applied(&table.place).unwrap().len())
            };
            assert_eq!(ledger(&fixture), ledger(&clean), "{case}");
        }
    }
    assert!(faults > 10);
    println!("{faults} faults injected");
}

#[test]
fn a_first_snapshot_survives_every_fault() {
    fail_every_call(Snapshot, 0);
}

#[test]
fn a_first_backfill_survives_every_fault() {
    fail_every_call(Backfill, 0);
}

#[test]
fn a_snapshot_survives_every_fault() {
    fail_every_call(Snapshot, 1);
}

#[test]
fn a_rebuild_survives_every_fault() {
    fail_every_call(Rebuild, 2);
}

#[test]
fn a_rollback_survives_every_fault() {
    fail_every_call(Rollback, 2);
}

#[test]
fn a_rollback_by_time_survives_every_fault() {
    fail_every_call_after(vacuumed, Rewind, 3);
}

#[test]
fn a_replay_survives_every_fault() {
    fail_every_call_after(vacuumed, Replay, 2);
}

#[test]
fn a_snapshot_with_a_feed_and_a_clean_up_survives_every_fault() {
    fail_every_call_after(with_upkeep, Snapshot, 2);
}

#[test]
fn an_erase_survives_every_fault() {
    fail_every_call_after(with_upkeep, Erase, 2);
}

#[test]
fn a_vacuum_survives_every_fault() {
    fail_every_call(Vacuum, 3);
}

#[test]
fn an_import_survives_every_fault() {
    fail_every_call_after(with_history_to_import, Import, 0);
}

type Outcomes = Arc<Mutex<Vec<(Command, Result<()>)>>>;

/// Runs the first command, and the rest in the same way just before one of its storage calls.
fn interleave(fixture: &Fixture, commands: &[(Command, usize)], outcomes: &Outcomes) {
    let Some((&(command, at), rest)) = commands.split_first() else { return };
    let others = Arc::new(Mutex::new(Some((fixture.clone(), rest.to_vec(), outcomes.clone()))));
    let run_others = move || {
        others.lock().take().into_iter().for_each(|(fixture, rest, outcomes)| interleave(&fixture, &rest, &outcomes))
    };
    let interrupt = run_others.clone();
    let store = FaultyStore::new(&fixture.store, move |call| {
        if call.number == at {
            interrupt();
        }
        Fate::Succeed
    });
    // The interrupted command holds on to the threads of its pool.
    let outcome = Runtime::new(2).enter(|| command.run(fixture, &fixture.context_on(store)));
    outcomes.lock().push((command, outcome));
    run_others();
}

#[test]
fn a_cancelled_run_commits_nothing() {
    let rng = &mut Rng::with_seed(1);
    let series = random_series(rng, 40, 2);
    let fixture = Fixture::with_series(random_rules(rng), &series, rng);
    fixture.run_until(0);
    let before = fixture.versions();
    let ctx = fixture.context();
    let canceller = ctx.clone();
    let ctx = ctx.with_observer(Arc::new(move |event| {
        if let Event::Advanced(_) = event {
            canceller.cancel();
        }
    }));
    let run = || snapshot::run(&fixture.snapshot, &Options::default(), &ctx, &|_| Ok(()), &mut |_| {});
    assert_eq!(ctx.runtime.enter(run).unwrap_err().kind, ErrorKind::Cancelled);
    assert_eq!(fixture.versions(), before);
    assert_eq!(fixture.run(Options::default()).extracts.len(), 1);
}

#[test]
fn interleaved_commands_give_the_result_of_some_order() {
    for seed in seeds(60) {
        let rng = &mut Rng::with_seed(seed);
        let applied = [0, 2, 2, 2][rng.usize(..4)];
        let choices: &[_] = if applied == 0 {
            &[Snapshot, Backfill]
        } else {
            &[Snapshot, Backfill, Rebuild, Replay, Rollback, Rewind, Erase, Vacuum]
        };
        let start = fixture(rng, applied);
        let start = if rng.bool() { with_upkeep(start) } else { start };
        let commands =
            (0..rng.usize(2..4)).map(|_| (choices[rng.usize(..choices.len())], rng.usize(..32))).collect_vec();
        let fixture = start.fork();
        let outcomes = Arc::default();
        interleave(&fixture, &commands, &outcomes);

        let outcomes = outcomes.lock().clone();
        let case = format!("seed {seed}, {commands:?} gave {outcomes:?}");
        // Only a rollback to a commit can be too late, when its files have been deleted.
        assert!(outcomes.iter().all(|(command, outcome)| outcome.is_ok() || *command == Rollback), "{case}");
        let done = outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).map(|(command, _)| *command).collect_vec();
        let in_turn = |order: Vec<&Command>| -> Vec<Version> {
            let fixture = start.fork();
            order.into_iter().for_each(|command| drop(command.run(&fixture, &fixture.context())));
            fixture.versions()
        };
        let found = fixture.versions();
        assert!(done.iter().permutations(done.len()).any(|order| in_turn(order) == found), "{case}");
    }
}

#[test]
fn a_store_that_ignores_conditional_put_is_refused() {
    let fixture = fixture(&mut Rng::with_seed(0), 0);
    let error = Snapshot
        .run(&fixture, &fixture.context_on(FaultyStore::new(&fixture.store, |_| Fate::IgnoreCondition)))
        .unwrap_err();
    assert!(error.kind == ErrorKind::Refused && error.message.contains("ignores conditional PUT"), "{error}");
    assert!(fixture.table().is_none());
}

#[test]
fn an_extract_that_is_overwritten_while_it_is_read_is_refused() {
    let fixture = fixture(&mut Rng::with_seed(0), 1);
    let before = fixture.versions();
    let writer = fixture.clone();
    let store = FaultyStore::new(&fixture.store, move |call| {
        if call.verb == "get" && call.path.starts_with("raw/") {
            writer.put(&call.path, b"other bytes".repeat(999));
        }
        Fate::Succeed
    });
    let error = Snapshot.run(&fixture, &fixture.context_on(store)).unwrap_err();
    assert!(error.message.contains("changed or disappeared while it was being read"), "{error}");
    assert_eq!(fixture.versions(), before);
}
