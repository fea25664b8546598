//! Applying each file of a change log exactly once, and in a rebuild again as it was first applied.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;

use itertools::Itertools;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use crate::extract::Listed;
use crate::model::{Error, Micros, Result, counted};
use crate::parallel::in_parallel;
use crate::storage::{Object, StorePath};
use crate::table::State;

/// Hashes of an applied file.
#[derive(Clone, Copy)]
struct FileRecord {
    path: u64,
    /// Of the path, size and ETag, so that an untouched file need not be read.
    version: u64,
    /// Of the file's name, Hive folders, numbered folders and bytes, so that a log which was copied or moved is still known.
    content: u64,
}

fn path_hash(file: &Object) -> u64 {
    xxh3_64(file.place.to_string().as_bytes())
}

/// A file that is in the log now.
struct Present {
    record: FileRecord,
    /// The `content` that it would have had before it was moved into further numbered folders, such as `archive/2026/`.
    former_contents: Vec<u64>,
}

impl Present {
    fn has_content(&self, content: u64) -> bool {
        self.record.content == content || self.former_contents.contains(&content)
    }
}

/// A new file can repeat an expired one's name and bytes, and then only the date or number in its folder tells them apart.
fn contents_of(log: &Listed, file: &Object) -> Result<Vec<u64>> {
    let mut hasher = Xxh3Default::new();
    let path = file.place.to_string();
    let columns = path.split('/').filter(|segment| segment.contains('='));
    columns.chain([file.place.name()]).for_each(|segment| hasher.update(segment.as_bytes()));
    let mut stream = file.stream();
    loop {
        let block =
            stream.fill_buf().map_err(|error| Error::wrapped_in(&error).unwrap_or_else(|| Error::storage(error)))?;
        if block.is_empty() {
            break;
        }
        hasher.update(block);
        let length = block.len();
        stream.consume(length);
    }
    let is_numbered = |folder: &&str| folder.contains(|letter: char| letter.is_ascii_digit()) && !folder.contains('=');
    let mut contents = vec![hasher.digest()];
    for folder in log.folders_of(file).filter(is_numbered).collect_vec().into_iter().rev() {
        contents.push(xxh3_64_with_seed(folder.as_bytes(), contents[contents.len() - 1]));
    }
    Ok(contents)
}

/// The files of a log that a run applies.
pub struct Unapplied {
    pub files: Listed,
    /// For the journal of applied files. It also covers files that were only touched or moved.
    pub records: Vec<u8>,
    /// The hashes of the path and the content of each of the `files`.
    pub hashes: Vec<[u64; 2]>,
    /// How many files were taken as applied because their records are lost.
    pub assumed_applied: usize,
}

/// Both journals are made of these.
fn triples(bytes: &[u8]) -> impl Iterator<Item = [u64; 3]> {
    bytes.as_chunks::<8>().0.as_chunks::<3>().0.iter().map(|numbers| numbers.map(u64::from_le_bytes))
}

/// An entry of the journal that says when each file was applied.
pub fn time_record([path, content]: [u64; 2], time: Micros) -> Vec<u8> {
    [path, content, time as u64].map(u64::to_le_bytes).as_flattened().to_vec()
}

/// Sorts a log into the order in which its files were applied, with new ones last, and gives the time of each one's run.
pub fn sort_as_applied(log: &mut Listed, state: &State, table: &StorePath) -> Result<Vec<Option<Micros>>> {
    let mut by_hash = HashMap::new();
    for (order, [path, content, time]) in triples(&state.applied_file_times.read(table)?).enumerate() {
        by_hash.insert(path, (order, time as Micros));
        by_hash.insert(content, (order, time as Micros));
    }
    let known = AppliedFiles::read(Some(state), table)?;
    let found = known.identify(log)?;
    let applied = found.iter().map(|present| {
        let hashes = [&present.record.path, &present.record.content].into_iter().chain(&present.former_contents);
        hashes.filter_map(|hash| by_hash.get(hash)).next().copied()
    });
    // Format 1 recorded no times, and applied its files before any that has one.
    let rank = |(file, applied): &(Object, Option<(usize, Micros)>)| match applied {
        Some((order, _)) => *order + 1,
        None if known.records.contains_key(&path_hash(file)) => 0,
        None => usize::MAX,
    };
    let sorted = std::mem::take(&mut log.files).into_iter().zip(applied).sorted_by_key(rank);
    let (files, applied): (_, Vec<_>) = sorted.unzip();
    log.files = files;
    Ok(applied.into_iter().map(|applied| applied.map(|(_, time)| time)).collect())
}

#[derive(Default)]
pub struct AppliedFiles {
    /// The latest record of each path.
    records: HashMap<u64, FileRecord>,
    /// The records of the files that were written up to this time have been lost.
    lost_to: Option<Micros>,
}

impl AppliedFiles {
    pub fn read(state: Option<&State>, table: &StorePath) -> Result<Self> {
        let bytes = state.map(|state| state.applied_files.read(table)).transpose()?.unwrap_or_default();
        let numbers = triples(&bytes);
        let records = numbers.map(|[path, version, content]| (path, FileRecord { path, version, content })).collect();
        Ok(Self { records, lost_to: state.and_then(|state| state.applied_files_lost_to) })
    }

    /// A file is read only if it is new or has been touched.
    fn identify(&self, log: &Listed) -> Result<Vec<Present>> {
        in_parallel(&log.files, |file| {
            let path = path_hash(file);
            let version = xxh3_64(format!("{}\n{}\n{}", file.place, file.size(), file.version.etag).as_bytes());
            if let Some(known) = self.records.get(&path).filter(|known| known.version == version) {
                return Ok(Present { record: *known, former_contents: Vec::new() });
            }
            let mut former_contents = contents_of(log, file)?;
            let content = former_contents.pop().unwrap_or_default();
            Ok(Present { record: FileRecord { path, version, content }, former_contents })
        })
    }

    pub fn unapplied(&self, log: &Listed) -> Result<Unapplied> {
        let found = self.identify(log)?;
        let paths: HashSet<_> = found.iter().map(|present| present.record.path).collect();
        let gone = self.records.values().filter(|known| !paths.contains(&known.path));
        let moved: HashSet<_> = gone.map(|known| known.content).collect();
        let mut fresh = HashSet::new();
        let mut hashes = Vec::new();
        let mut assumed_applied = 0;
        let mut changed = Vec::new();
        let mut journal = Vec::new();
        for (file, present) in log.files.iter().zip(found) {
            let mut record = present.record;
            let was =
                present.former_contents.iter().chain([&present.record.content]).find(|content| moved.contains(content));
            match (self.records.get(&record.path), was) {
                (Some(known), _) if known.version == record.version => continue,
                (Some(known), _) if !present.has_content(known.content) => changed.push(file.place.to_string()),
                // Its writer has yet to fill it.
                (None, _) if file.size() == 0 => continue,
                (Some(FileRecord { content, .. }), _) | (None, Some(content)) => record.content = *content,
                (None, None) if Some(file.version.modified) <= self.lost_to => assumed_applied += 1,
                (None, None) => {
                    fresh.insert(record.path);
                    hashes.push([record.path, record.content]);
                }
            }
            journal.extend([record.path, record.version, record.content].map(u64::to_le_bytes).as_flattened());
        }
        if !changed.is_empty() {
            return Err(Error::refused(format!(
                "{} of the change log changed after being applied",
                counted(changed.len(), "file")
            ))
            .details(changed.into_iter().take(5))
            .hint(
                "nothing was written; put the old content back, or list the file under `skip`; new events belong in \
                     new files",
            ));
        }
        let files = log.retain_files(|file| fresh.contains(&path_hash(file)));
        Ok(Unapplied { files, records: journal, hashes, assumed_applied })
    }

    /// Describes the applied files that `logs` do not hold as they were, under their own path or another.
    pub fn differences(&self, logs: &[Listed]) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        let mut paths = HashSet::new();
        let mut contents = HashSet::new();
        for log in logs {
            for (file, present) in log.files.iter().zip(self.identify(log)?) {
                if self.records.get(&present.record.path).is_some_and(|known| !present.has_content(known.content)) {
                    changed.push(format!("{} has changed", file.place));
                }
                paths.insert(present.record.path);
                contents.extend(present.former_contents.into_iter().chain([present.record.content]));
            }
        }
        let is_gone = |known: &&FileRecord| !paths.contains(&known.path) && !contents.contains(&known.content);
        let gone = self.records.values().filter(is_gone).count();
        changed.extend((gone > 0).then(|| format!("the log has lost {}", counted(gone, "applied file"))));
        Ok(changed)
    }
}
