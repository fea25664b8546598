//! Every kind of extract gives the model's table under every execution plan, and under a cluster's stages.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::fixture::{Fixture, day, random_row, random_rules, random_series, with_random_options};
use super::model::{DEDUPLICATE_BY, DELETE_SCOPE, DELETED_WHEN, Model, Row};
use super::seeds;
use crate::columnar::BATCH_ROWS;
use crate::commands::snapshot::Options;
use crate::model::time::{self, DAY};
use crate::model::{ExtractKind, HardDeletes, KeyLimit, Rules, Strategy};
use crate::runtime::Runtime;

const PLANS: [&str; 7] =
    ["chosen", "first_load", "full_scan", "key_set", "skip_unchanged", "key_ranges", "distributed"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Full,
    Partial,
    Scoped,
    Deduplicated,
    Log,
}

impl Kind {
    fn rules(self, rng: &mut Rng) -> Rules {
        let mut rules = random_rules(rng);
        rules.deleted_when = (rng.u8(..3) == 0).then(|| DELETED_WHEN.into());
        match self {
            Self::Full => {}
            Self::Partial => rules.extract = ExtractKind::Partial,
            Self::Scoped => {
                rules.extract = ExtractKind::Partial;
                rules.delete_scope = vec![DELETE_SCOPE.into()];
            }
            Self::Deduplicated => rules.deduplicate_by = Some(DEDUPLICATE_BY.into()),
            Self::Log => {
                rules.extract = ExtractKind::Changes;
                rules.updated_at = Some("updated_at".into());
                rules.deleted_when = (rng.u8(..4) > 0).then(|| DELETED_WHEN.into());
                rules.deduplicate_by = rng.bool().then(|| DEDUPLICATE_BY.into());
                // Events that differ only in their time then leave no version.
                if rules.strategy == Strategy::Check && rng.bool() {
                    rules.check_exclude_cols = vec!["updated_at".into()];
                }
            }
        }
        let finds_deletes = rules.deleted_when.is_some() || self == Self::Scoped;
        if finds_deletes && rules.hard_deletes == HardDeletes::Ignore {
            rules.hard_deletes = HardDeletes::Invalidate;
        }
        rules
    }

    fn series(self, rng: &mut Rng, keys: i64, days: usize) -> Vec<Vec<Row>> {
        let mut series = random_series(rng, keys, days);
        let is_ordered = rng.u8(..3) > 0;
        for (number, rows) in series.iter_mut().enumerate() {
            if number > 0 && matches!(self, Self::Partial | Self::Scoped) {
                let scope = rows[0].status.clone();
                rows.retain(|row| row.status == scope || self == Self::Partial && rng.bool());
            }
            if matches!(self, Self::Deduplicated | Self::Log) {
                // Times that tie, follow closely, come late and lie far ahead.
                let offsets = [0, 0, 1, 1000, -DAY / 2, -DAY - 5, -2 * DAY - 7, 900 * DAY];
                let has_tier = rows.iter().any(|row| row.tier.is_some());
                let more = (0..keys).map(|_| {
                    let id = rng.i64(0..keys);
                    let time = day(number) + offsets[rng.usize(..offsets.len())];
                    random_row(rng, id, time, has_tier)
                });
                rows.extend(more);
                rng.shuffle(rows);
            }
            if is_ordered {
                rows.sort_by_key(|row| row.id);
            }
        }
        series
    }
}

/// Applies a random series under each plan, and gives the plans that some job took to its end.
fn check(kind: Kind, seed: u64, keys: i64, days: usize) -> BTreeSet<String> {
    let rng = &mut Rng::with_seed(seed);
    check_under(kind.rules(rng), kind, seed, keys, days, rng)
}

fn check_under(rules: Rules, kind: Kind, seed: u64, keys: i64, days: usize, rng: &mut Rng) -> BTreeSet<String> {
    let series = kind.series(rng, keys, days);
    let mut start = Fixture::new(rules.clone(), if kind == Kind::Log { "log/" } else { "{as_of}/" });
    start.snapshot.max_deletes = KeyLimit::Count(u64::MAX);
    start.snapshot.deletion_vectors = rng.u8(..3) == 0;
    start.tuning.least_file_rows = keys as usize / 6;
    start.tuning.key_range_rows = 22;
    let fixtures = PLANS.map(|plan| start.fork().forcing(plan));
    let mut model = Model::new(&rules);
    let mut completed = BTreeSet::new();
    for (number, rows) in series.iter().enumerate() {
        model.apply(rows, day(number));
        let name = match kind {
            Kind::Log => format!("log/{number}.parquet"),
            _ => format!("{}/0.parquet", &time::text(day(number))[..10]),
        };
        let mut all_counts = Vec::new();
        for (fixture, plan) in fixtures.iter().zip(PLANS) {
            fixture.put_rows(&name, rows, &mut rng.clone());
            let (summary, plans) = fixture.run_with_plans(&Options { as_of: Some(day(number)), ..Options::default() });
            let case = format!("{kind:?}, seed {seed}, day {number}, {plan} took {plans:?} under {rules:?}");
            let counts = summary.unwrap_or_else(|error| panic!("{case}: {error}")).extracts[0].applied.counts;
            all_counts.push(counts);
            assert_eq!(counts.live, model.live_keys(), "{case}");
            assert_eq!(counts, all_counts[0], "{case}");
            completed.extend(plans.last().cloned());
        }
        rng.u64(..);
    }
    let expected = model.versions();
    for (fixture, plan) in fixtures.iter().zip(PLANS) {
        let found = fixture.versions();
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert_eq!(difference, None, "{kind:?}, seed {seed}, {plan} under {rules:?}");
        assert_eq!(found.len(), expected.len(), "{kind:?}, seed {seed}, {plan}");
    }
    completed
}

/// `plans` are all those that suit this kind of extract.
fn check_small(kind: Kind, plans: &[&str]) {
    // The size of a key range goes by the number of threads.
    let completed: BTreeSet<_> =
        Runtime::new(2).enter(|| seeds(6).flat_map(|seed| check(kind, seed, 120, 4)).collect());
    assert_eq!(completed, plans.iter().map(|plan| (*plan).to_owned()).collect());
}

#[test]
fn full_extracts_agree_with_the_model() {
    check_small(Kind::Full, &PLANS[1..]);
}

#[test]
fn partial_extracts_agree_with_the_model() {
    check_small(Kind::Partial, &PLANS[1..]);
}

#[test]
fn scoped_extracts_agree_with_the_model() {
    check_small(Kind::Scoped, &["full_scan", "distributed"]);
}

#[test]
fn deduplicated_extracts_agree_with_the_model() {
    check_small(Kind::Deduplicated, &["full_scan", "key_set", "distributed"]);
}

#[test]
fn change_logs_agree_with_the_model() {
    check_small(Kind::Log, &["full_scan", "key_set", "distributed"]);
}

#[test]
fn the_options_of_a_dimension_agree_with_the_model() {
    let kinds = [Kind::Full, Kind::Partial, Kind::Scoped, Kind::Deduplicated, Kind::Log];
    let under_options = |seed: u64| {
        let rng = &mut Rng::with_seed(seed);
        let kind = kinds[seed as usize % kinds.len()];
        check_under(with_random_options(kind.rules(rng), rng), kind, seed, 120, 5, rng)
    };
    let completed: BTreeSet<_> = Runtime::new(2).enter(|| seeds(20).flat_map(under_options).collect());
    assert_eq!(completed.len(), PLANS.len() - 1, "{completed:?}");
}

#[test]
fn extracts_that_span_batches_agree_with_the_model() {
    for kind in [Kind::Full, Kind::Partial, Kind::Scoped, Kind::Deduplicated, Kind::Log] {
        seeds(1).for_each(|seed| _ = check(kind, seed, BATCH_ROWS as i64 * 5 / 4, 2));
    }
}
