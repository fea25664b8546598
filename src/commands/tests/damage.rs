//! Tables that something else has damaged or changed.

use fastrand::Rng;

use super::fixture::{Fixture, random_series};
use super::seeds;
use crate::commands::snapshot::{Options, Summary};
use crate::commands::verify;
use crate::model::{ErrorKind, HardDeletes, Rules};
use crate::storage::Object;

/// A table with one of two extracts applied, and the history that the second should give.
fn half_applied() -> (Fixture, Vec<super::model::Version>) {
    let rng = &mut Rng::with_seed(3);
    let rules = Rules { unique_key: vec!["id".into()], hard_deletes: HardDeletes::Invalidate, ..Rules::default() };
    let fixture = Fixture::with_series(rules, &random_series(rng, 12, 2), rng);
    fixture.run_until(0);
    let finished = fixture.fork();
    finished.run_until(1);
    (fixture, finished.versions())
}

fn files(fixture: &Fixture, suffix: &str) -> Vec<Object> {
    fixture
        .place(&fixture.context())
        .list()
        .unwrap()
        .into_iter()
        .filter(|file| file.place.name().ends_with(suffix))
        .collect()
}

fn edit(fixture: &Fixture, file: &Object, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = file.place.read().unwrap().unwrap().to_vec();
    change(&mut bytes);
    fixture.put(file.place.to_string().trim_start_matches(super::fixture::BUCKET), bytes);
}

fn refusal(fixture: &Fixture) -> String {
    let error = fixture.run_in(&fixture.context(), &Options::default()).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused, "{error}");
    assert_eq!(crate::table::latest_version(&fixture.place(&fixture.context())), Ok(Some(0)));
    error.to_string()
}

#[test]
fn a_damaged_fingerprint_block_is_ignored_and_rebuilt() {
    let (fixture, expected) = half_applied();
    for file in files(&fixture, ".parquet") {
        edit(&fixture, &file, |bytes| {
            let block = memchr::memmem::find(bytes, b"LSNAPFP1").unwrap();
            bytes[block + 16] ^= 1;
        });
    }
    let damaged = fixture.table().unwrap().contents.files;
    fixture.run_until(1);
    assert_eq!(fixture.versions(), expected);
    assert!(
        fixture
            .table()
            .unwrap()
            .contents
            .files
            .iter()
            .all(|file| damaged.iter().all(|old| old.add.path != file.add.path))
    );
}

#[test]
fn a_flipped_bit_in_a_data_file_or_ledger_is_refused_or_harmless_or_still_shows() {
    let (start, expected) = half_applied();
    let counts_of = |summary: Summary| summary.extracts[0].applied.counts;
    let clean = start.fork();
    let expected_counts = counts_of(clean.run_in(&clean.context(), &Options::default()).unwrap());
    let mut refused = 0;
    let mut copied = 0;
    for seed in seeds(150) {
        let rng = &mut Rng::with_seed(seed);
        let fixture = start.fork();
        let file = rng.choice([files(&fixture, ".parquet"), files(&fixture, ".journal")].concat()).unwrap();
        edit(&fixture, &file, |bytes| {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        });
        let ctx = fixture.context();
        let Ok(summary) = fixture.run_in(&ctx, &Options::default()) else {
            refused += usize::from(refusal(&fixture).contains("damaged"));
            continue;
        };
        assert_eq!(counts_of(summary), expected_counts, "seed {seed}");
        // A splice copies the columns that the run has no need of unread, along with their checksums.
        match verify::run(&fixture.place(&ctx), false, &ctx).unwrap().problems.as_slice() {
            [] => assert_eq!(fixture.versions(), expected, "seed {seed}"),
            [problem] if problem.contains("fails its checksum") => copied += 1,
            problems => panic!("seed {seed}: {problems:?}"),
        }
    }
    assert!(refused > 30 && copied > 0, "{refused} refused, {copied} copied");
}

#[test]
fn a_missing_data_file_is_refused() {
    let (fixture, _) = half_applied();
    files(&fixture, ".parquet")[0].place.delete().unwrap();
    assert!(refusal(&fixture).contains("is missing or damaged"));
}

#[test]
fn a_table_that_lakesnap_cannot_honour_is_refused() {
    let changes = [
        (r#""lakesnap.format":"2""#, r#""lakesnap.format":"3""#, "upgrade lakesnap"),
        (r#""lakesnap.format":"2""#, r#""owner":"other""#, "not made by lakesnap"),
        (r#""configuration":{"#, r#""configuration":{"delta.appendOnly":"true","#, "`delta.appendOnly`"),
        (
            r#""configuration":{"#,
            r#""configuration":{"delta.constraints.positive":"id > 0","#,
            "`delta.constraints.positive`",
        ),
        (
            r#""minWriterVersion":2"#,
            r#""minWriterVersion":7,"writerFeatures":["domainMetadata","rowTracking"]"#,
            "`rowTracking`",
        ),
    ];
    for (old, new, cause) in changes {
        let (fixture, _) = half_applied();
        edit(&fixture, &files(&fixture, ".json")[0], |bytes| {
            *bytes = String::from_utf8_lossy(bytes).replace(old, new).into_bytes()
        });
        let message = refusal(&fixture);
        assert!(message.contains(cause), "{message}");
    }
}
