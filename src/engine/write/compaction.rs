//! What happens to each stored file, so that a run's cost follows the extract's size and not the table's age.
//!
//! Splicing leaves closed versions among open ones, and each run adds a small file. So a run also takes a few files
//! apart: their open versions join the new ones, and their closed ones go to history files that later runs skip.
//! Small files are joined as they are spliced, which needs no decoding.

use std::collections::HashSet;

use itertools::Itertools;

use super::file_sink::FILE_BYTES;
use crate::engine::Job;
use crate::engine::row_changes::Changes;
use crate::engine::scan::StoredScanStats;
use crate::table::{DataFile, FileEntry};

/// A file is split once this share of its rows is closed.
const SPLIT_SHARE: f64 = 0.4;
/// Masked rows cost a run far less than closed ones, which it copies.
const REMOVED_SPLIT_SHARE: f64 = 0.5;
/// Small files are merged once there are this many of a kind.
const SMALL_FILES: usize = 8;
/// A full history file has the rows of this many full files. Joining one must stay a small part of a run.
const HISTORY_FACTOR: u64 = 8;
/// Row groups below this share of a full file are worth encoding again.
const TINY_DIVISOR: u64 = 16;

/// A stored file, and what the scan saw in it.
pub struct Stored {
    pub file: DataFile,
    /// The number of its first part in the job. A file that was not scanned has no changes.
    pub first_part: Option<usize>,
    closed: u64,
    lacked_fingerprints: bool,
}

impl Stored {
    pub fn new(file: DataFile, first_part: usize, scan_stats: &[StoredScanStats]) -> Self {
        let closed = scan_stats.iter().map(|scan_stats| scan_stats.closed).sum();
        Self {
            file,
            first_part: Some(first_part),
            closed,
            lacked_fingerprints: scan_stats.iter().any(|n| n.lacked_fingerprints),
        }
    }

    /// Only history files go unscanned.
    pub fn unscanned(file: DataFile) -> Self {
        Self { closed: file.rows() - file.removed_rows.len(), file, first_part: None, lacked_fingerprints: false }
    }

    /// The position of each span that was scanned, and its number as a part of the job.
    pub fn parts(&self) -> impl Iterator<Item = (usize, usize)> {
        self.first_part.into_iter().flat_map(|first| (first..first + self.file.spans.len()).enumerate())
    }

    pub fn holds_open(&self) -> bool {
        self.closed + self.file.removed_rows.len() < self.file.rows()
    }

    /// Whether it should get new blocks of fingerprints.
    pub fn wants_fingerprints(&self, job: &Job) -> bool {
        self.lacked_fingerprints && job.compiled.stores_fingerprints && self.holds_open()
    }

    /// How far it is on the way to being split: 1 when it is due.
    fn dead_ratio(&self) -> f64 {
        let share = |rows: u64| rows as f64 / self.file.rows().max(1) as f64;
        share(self.closed) / SPLIT_SHARE + share(self.file.removed_rows.len()) / REMOVED_SPLIT_SHARE
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileAction {
    Splice,
    DeletionVector,
    Rewrite,
}

/// The files, by path, that a run works on whether or not their rows change.
pub struct Compaction<'a> {
    rewritten: HashSet<&'a str>,
    joined: HashSet<&'a str>,
}

impl<'a> Compaction<'a> {
    pub fn new(job: &Job<'a>, scanned: &'a [Stored], file_rows: usize) -> Self {
        let mut rewritten: HashSet<_> = match job.rewrites_all {
            true => job.files.iter().map(|file| file.add.path.as_str()).collect(),
            false => due_for_rewrite(job, scanned, file_rows as u64),
        };
        let removed_rows = job.files.iter().filter(|file| job.drops_deletion_vectors && file.has_deletion_vector());
        rewritten.extend(removed_rows.map(|file| file.add.path.as_str()));
        Self { rewritten, joined: due_for_joining(job, file_rows as u64) }
    }

    /// Those of them that the scan has not opened.
    pub fn unscanned(&self, job: &Job<'a>, scanned: &[Stored]) -> Vec<&'a FileEntry> {
        let was_scanned: HashSet<_> = scanned.iter().map(|stored| stored.file.entry.add.path.as_str()).collect();
        let is_due =
            |path| (self.rewritten.contains(path) || self.joined.contains(path)) && !was_scanned.contains(path);
        job.files.iter().filter(|file| is_due(file.add.path.as_str())).collect()
    }

    /// `None` for a file that stays as it is.
    pub fn action_for(&self, job: &Job, stored: &Stored, changes: &Changes) -> Option<FileAction> {
        let file = &stored.file;
        let path = stored.file.entry.add.path.as_str();
        let is_touched = stored.parts().any(|(_, part)| changes.touch(part));
        let wants_fingerprints = stored.wants_fingerprints(job);
        let has_all_columns = file.parquet.schema().fields().len() == job.compiled.layout.schema.fields().len();
        Some(match () {
            () if self.rewritten.contains(path) => FileAction::Rewrite,
            () if self.joined.contains(path) && has_all_columns && file.can_be_copied() => FileAction::Splice,
            () if self.joined.contains(path) => FileAction::Rewrite,
            () if !is_touched && !wants_fingerprints => return None,
            () if job.uses_deletion_vectors && !wants_fingerprints => FileAction::DeletionVector,
            () if file.can_be_copied() => FileAction::Splice,
            () => FileAction::Rewrite,
        })
    }
}

/// Whether a file with a change will probably be spliced as it is, and not joined, split or masked.
pub fn is_worth_splicing_early(job: &Job, file: &DataFile, keys: usize) -> bool {
    let layout = &job.compiled.layout;
    let entry = &file.entry;
    let rows = file.rows();
    let is_large = rows * 2 > job.tuning.file_rows(keys) as u64 || entry.size() * 2 > FILE_BYTES as u64;
    // Statistics count the open versions only where their end is NULL.
    let open = entry.null_ends(layout).unwrap_or(0);
    let is_sparse = layout.valid_to_current.is_none() && (open as f64) < (1.0 - SPLIT_SHARE) * rows as f64;
    let splices = !job.rewrites_all && !job.uses_deletion_vectors;
    splices && is_large && !is_sparse && file.can_be_copied()
}

/// Groups the files that are spliced into those that become one: alike in their columns, and in how much of them is closed.
pub fn join(mut files: Vec<&Stored>, file_rows: usize) -> Vec<Vec<&Stored>> {
    files.sort_by(|a, b| a.dead_ratio().total_cmp(&b.dead_ratio()));
    let is_tiny = |stored: &Stored| stored.file.rows() * TINY_DIVISOR < (stored.file.spans.len() * file_rows) as u64;
    let mut groups: Vec<Vec<&Stored>> = Vec::new();
    for stored in files {
        let fits = |group: &&mut Vec<&Stored>| {
            let files = || group.iter().chain([&stored]);
            let rows = files().map(|stored| stored.file.rows()).sum::<u64>();
            let bytes = files().map(|stored| stored.file.entry.size()).sum::<u64>();
            let is_full = stored.holds_open() && (rows > file_rows as u64 || files().any(|stored| is_tiny(stored)));
            !is_full
                && bytes <= FILE_BYTES as u64
                && group[0].holds_open() == stored.holds_open()
                && group[0].file.stored_schema() == stored.file.stored_schema()
        };
        match groups.last_mut().filter(fits) {
            Some(group) => group.push(stored),
            None => groups.push(vec![stored]),
        }
    }
    groups
}

/// The files whose statistics give their rows, fewest first.
fn by_rows<'a>(job: &Job<'a>) -> impl Iterator<Item = (u64, &'a FileEntry)> {
    job.files.iter().filter_map(|file| Some((file.statistics()?.num_records, file))).sorted_by_key(|(rows, _)| *rows)
}

/// History files, once there are enough of them for a full one.
fn due_for_joining<'a>(job: &Job<'a>, file_rows: u64) -> HashSet<&'a str> {
    let full = HISTORY_FACTOR * file_rows;
    let sizes = file_rows / TINY_DIVISOR..HISTORY_FACTOR * file_rows / 2;
    let is_small = |file: &FileEntry| file.size() < FILE_BYTES as u64 / 2 && !file.may_hold_open(job.stored_layout);
    let mut due = HashSet::new();
    let mut rows = 0;
    let mut bytes = 0;
    for (more, file) in by_rows(job).filter(|(rows, file)| sizes.contains(rows) && is_small(file)) {
        rows += more;
        bytes += file.size();
        if bytes > FILE_BYTES as u64 || rows > full || due.len() == 2 * SMALL_FILES {
            return due;
        }
        due.insert(file.add.path.as_str());
    }
    HashSet::new()
}

/// Even churn brings every file to the threshold on the same day, so a run does only the most pressing work.
fn due_for_rewrite<'a>(job: &Job<'a>, scanned: &'a [Stored], file_rows: u64) -> HashSet<&'a str> {
    let mut due = HashSet::new();
    let mut spent = 0;
    let allowance = file_rows * job.steps.len() as u64;
    let sparse = scanned.iter().filter(|stored| stored.holds_open() && stored.dead_ratio() >= 1.0);
    for stored in sparse.sorted_by(|a, b| b.dead_ratio().total_cmp(&a.dead_ratio())) {
        // Files that are far gone cost more to keep than to split.
        if spent < allowance || stored.dead_ratio() >= 2.0 {
            spent += stored.file.rows();
            due.insert(stored.file.entry.add.path.as_str());
        }
    }

    let small = by_rows(job).filter(|(rows, file)| {
        let divisor = if file.may_hold_open(job.stored_layout) { 2 } else { TINY_DIVISOR };
        *rows < file_rows / divisor && file.size() < FILE_BYTES as u64 / 4
    });
    let by_kind = small.into_group_map_by(|(_, file)| file.may_hold_open(job.stored_layout));
    for files in by_kind
        .into_values()
        .filter(|files| files.len() >= if spent < allowance { SMALL_FILES } else { 2 * SMALL_FILES })
    {
        let mut merged = 0;
        for (rows, file) in files {
            if merged < file_rows * 3 / 4 {
                merged += rows;
                due.insert(file.add.path.as_str());
            }
        }
    }
    due
}
