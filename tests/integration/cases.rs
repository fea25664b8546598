//! The scenarios in `tests/cases`: a config, a run per extract, and the table that must result.

use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;

use crate::support::{Sandbox, Storage, repository};

#[derive(Deserialize)]
struct Case {
    config: serde_json::Value,
    runs: Vec<Step>,
    /// The final table as CSV, in any row order, with NULL as empty.
    expect: String,
}

#[derive(Deserialize)]
struct Step {
    as_of: String,
    extract: String,
    /// Words of the refusal, if the extract must be refused.
    refused: Option<String>,
}

fn check(path: &Path, storage: Storage) {
    let case: Case = serde_yaml::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let sandbox = Sandbox::on(storage);
    let config = case.config.to_string();
    sandbox.snapshot("history", "source/", &config[1..config.len() - 1]);
    for (number, step) in case.runs.iter().enumerate() {
        if number > 0 && case.config["extract"] != "changes" {
            sandbox.delete(&format!("source/{}.csv", number - 1));
        }
        sandbox.put(&format!("source/{number}.csv"), &step.extract);
        let command = format!("snapshot --as-of {}", step.as_of);
        let commits = sandbox.commits("history");
        if let Some(words) = &step.refused {
            let run = sandbox.run(&command).exits(1).reports("hint:");
            let message = run.stderr.replace('`', "").to_lowercase();
            assert!(message.contains(&words.to_lowercase()), "no `{words}` in {run}");
            assert_eq!(sandbox.commits("history"), commits, "a refusal commits nothing");
        } else {
            sandbox.ok(&command);
            sandbox.ok(&command);
            assert_eq!(sandbox.commits("history"), commits + 1, "an extract is one commit, however often it is run");
        }
    }
    let (header, rows) = case.expect.split_once('\n').unwrap();
    let mut expected: Vec<_> = rows.lines().collect();
    expected.sort_unstable();
    let table = sandbox.table("history");
    assert_eq!(table.lines(header), expected);
    assert_eq!(table.columns.len(), header.split(',').count(), "{:?}", table.columns);
}

fn check_all(storage: Storage) {
    let cases: Vec<_> = repository().join("tests/cases").read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!cases.is_empty());
    let fails = |path: &&std::path::PathBuf| {
        std::panic::catch_unwind(|| check(path, storage)).inspect_err(|_| eprintln!("in {}\n", path.display())).is_err()
    };
    let failed: Vec<_> = cases.par_iter().filter(fails).map(|path| path.file_stem().unwrap()).collect();
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
}

#[test]
fn every_case_holds_on_disk() {
    check_all(Storage::Disk);
}

#[test]
fn every_case_holds_on_s3() {
    check_all(Storage::S3);
}
