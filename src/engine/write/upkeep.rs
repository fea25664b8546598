//! What happens to each stored file, so that a run's cost follows the extract's size and not the table's age.
//!
//! Splicing leaves closed versions among open ones, and each run adds a small file. So a run also takes a few files
//! apart: their open versions join the new ones, and their closed ones go to history files that later runs skip.

use std::collections::HashSet;

use itertools::Itertools;

use crate::engine::Job;
use crate::engine::changes::Changes;
use crate::engine::scan::StoredNotes;
use crate::table::{DataFile, FileEntry};

/// A file is split once this share of its rows is closed.
const SPLIT_SHARE: f64 = 0.3;
/// Masked rows cost a run far less than closed ones, which it copies.
const MASKED_SPLIT_SHARE: f64 = 0.5;
/// Small files are merged once there are this many of a kind.
const SMALL_FILES: usize = 8;

/// The rows of a full file. A run rewrites about one file's worth, which must be a small share of the table.
pub fn file_rows(keys: usize) -> usize {
    (keys / 16).clamp(if cfg!(test) { 8 } else { 1 << 16 }, 1 << 21)
}

/// A stored file, and what the scan saw in it.
pub struct Stored {
    pub file: DataFile,
    /// The number of its first part in the job. A file that was not scanned has no changes.
    pub first_part: Option<usize>,
    closed: u64,
    lacked_fingerprints: bool,
}

impl Stored {
    pub fn new(file: DataFile, first_part: usize, notes: &[StoredNotes]) -> Self {
        let closed = notes.iter().map(|notes| notes.closed).sum();
        Self {
            file,
            first_part: Some(first_part),
            closed,
            lacked_fingerprints: notes.iter().any(|n| n.lacked_fingerprints),
        }
    }

    pub fn unscanned(file: DataFile) -> Self {
        Self { file, first_part: None, closed: 0, lacked_fingerprints: false }
    }

    fn holds_open(&self) -> bool {
        self.closed + self.file.masked.len() < self.file.rows()
    }

    /// How far it is on the way to being split: 1 when it is due.
    fn wear(&self) -> f64 {
        let share = |rows: u64| rows as f64 / self.file.rows().max(1) as f64;
        share(self.closed) / SPLIT_SHARE + share(self.file.masked.len()) / MASKED_SPLIT_SHARE
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Splice,
    Mask,
    Rewrite,
}

/// The files that do not stay as they are.
pub struct Treatments<'a> {
    pub scanned: Vec<(&'a Stored, Treatment)>,
    /// History files, to be rewritten.
    pub unscanned: Vec<&'a FileEntry>,
}

pub fn choose<'a>(job: &Job<'a>, scanned: &'a [Stored], changes: &Changes, file_rows: usize) -> Treatments<'a> {
    let due = due_for_rewrite(job, scanned, file_rows as u64);
    let is_due = |file: &FileEntry| job.rewrites_all || due.contains(file.add.path.as_str());
    let treat = |stored: &'a Stored| {
        let file = &stored.file;
        let is_touched =
            stored.first_part.is_some_and(|first| (first..first + file.spans.len()).any(|part| changes.touch(part)));
        let wants_fingerprints = stored.lacked_fingerprints && job.plan.stores_fingerprints && stored.holds_open();
        let can_splice = file.entry.is_own() && file.masked.is_empty() && file.stored_schema().is_some();
        let treatment = match () {
            () if is_due(&file.entry) => Treatment::Rewrite,
            () if !is_touched && !wants_fingerprints => return None,
            () if job.uses_deletion_vectors && !wants_fingerprints => Treatment::Mask,
            () if can_splice => Treatment::Splice,
            () => Treatment::Rewrite,
        };
        Some((stored, treatment))
    };
    let was_scanned: HashSet<_> = scanned.iter().map(|stored| &stored.file.entry.add.path).collect();
    Treatments {
        scanned: scanned.iter().filter_map(treat).collect(),
        unscanned: job.files.iter().filter(|file| is_due(file) && !was_scanned.contains(&file.add.path)).collect(),
    }
}

/// Even churn brings every file to the threshold on the same day, so a run does only the most pressing work.
fn due_for_rewrite<'a>(job: &Job<'a>, scanned: &'a [Stored], file_rows: u64) -> HashSet<&'a str> {
    let mut due = HashSet::new();
    let (mut spent, allowance) = (0, file_rows * job.steps.len() as u64);
    let worn = scanned.iter().filter(|stored| stored.holds_open() && stored.wear() >= 1.0);
    for stored in worn.sorted_by(|a, b| b.wear().total_cmp(&a.wear())) {
        // Files that are far gone cost more to keep than to split.
        if spent < allowance || stored.wear() >= 2.0 {
            spent += stored.file.rows();
            due.insert(stored.file.entry.add.path.as_str());
        }
    }

    let sized = job.files.iter().filter_map(|file| Some((file.statistics()?.num_records, file)));
    let small = sized.filter(|(rows, file)| *rows < file_rows / 2 && file.size() < super::sink::FILE_BYTES as u64 / 4);
    let by_kind = small.into_group_map_by(|(_, file)| file.may_hold_open(job.stored_layout));
    for files in by_kind
        .into_values()
        .filter(|files| files.len() >= if spent < allowance { SMALL_FILES } else { 2 * SMALL_FILES })
    {
        let mut merged = 0;
        for (rows, file) in files.into_iter().sorted_by_key(|(rows, _)| *rows) {
            if merged < file_rows * 3 / 4 {
                merged += rows;
                due.insert(file.add.path.as_str());
            }
        }
    }
    due
}
