//! Applying each file of a change log exactly once, and in a rebuild again as it was first applied.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use crate::engine::EventTimes;
use crate::extract::{Extract, Listed};
use crate::model::{Error, Micros, Result, counted};
use crate::parallel::in_parallel;
use crate::storage::{Object, StorePath};
use crate::table::{Applied, State};

/// Hashes of an applied file.
#[derive(Clone, Copy)]
struct FileRecord {
    path: u64,
    /// Of the path, size and ETag, so that an untouched file need not be read.
    version: u64,
    /// Of the file's name, Hive folders, numbered folders and bytes, so that a log which was copied or moved is still known.
    content: u64,
}

impl FileRecord {
    fn to_bytes(self) -> Vec<u8> {
        [self.path, self.version, self.content].map(u64::to_le_bytes).as_flattened().to_vec()
    }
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
    file.for_each_block(|block| hasher.update(block))?;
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
    /// One for each of the `files`.
    pub times: Vec<FileTimes>,
    /// How many files were taken as applied because their records are lost.
    pub assumed_applied: usize,
    /// Some have overwritten the applied files of a full load.
    pub is_reload: bool,
}

/// Both journals are made of lists of numbers.
fn records<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u64; N]> {
    bytes.as_chunks::<8>().0.as_chunks::<N>().0.iter().map(|numbers| numbers.map(u64::from_le_bytes))
}

/// When a file was first applied, and how far its events reach.
#[derive(Clone)]
pub struct FileTimes {
    /// Its name in the log. The journal leaves it out.
    pub name: String,
    path: u64,
    content: u64,
    /// `None` until it has been applied, and in format 1.
    pub applied_at: Option<Micros>,
    latest_event: Micros,
}

/// The journal's entries for the `files` of which an `extract` with these `events` was made.
pub fn time_records(files: &[FileTimes], extract: &Extract, events: &EventTimes) -> Vec<u8> {
    let mut latest: HashMap<_, _> = files.iter().map(|file| (file.name.as_str(), None)).collect();
    // SQL hides which file a row comes from.
    let mut of_any_file = None;
    for (part, time) in events.latest_by_part.iter().enumerate() {
        let known = latest.get_mut(extract.file_of(part)).unwrap_or(&mut of_any_file);
        *known = (*known).max(*time);
    }
    let numbers = files.iter().flat_map(|file| {
        let latest_event = latest[file.name.as_str()].max(of_any_file).unwrap_or(Micros::MIN).max(file.latest_event);
        [file.path, file.content, file.applied_at.unwrap_or_default() as u64, latest_event as u64]
    });
    numbers.flat_map(u64::to_le_bytes).collect()
}

/// The journal of [`FileTimes`], by the hashes of each file's path and content, with each file's place in it.
struct AppliedTimes {
    by_hash: HashMap<u64, (usize, FileTimes)>,
    /// No event is later in a file that has no entry, as those of format 1 have none.
    unrecorded_to: Micros,
}

impl AppliedTimes {
    fn read(state: &State, table: &StorePath) -> Result<Self> {
        let mut by_hash = HashMap::new();
        for (order, [path, content, applied_at, latest]) in records(&state.applied_file_times.read(table)?).enumerate()
        {
            let applied_at = Some(applied_at as Micros);
            let times = FileTimes { name: String::new(), path, content, applied_at, latest_event: latest as Micros };
            by_hash.extend([path, content].map(|hash| (hash, (order + 1, times.clone()))));
        }
        let ledger = state.applied(table)?;
        let unrecorded =
            ledger.iter().filter(|applied| applied.definition.is_empty() || Some(applied.as_of) <= state.repaired_to);
        Ok(Self { by_hash, unrecorded_to: unrecorded.map(Applied::latest_event).max().unwrap_or(Micros::MIN) })
    }

    /// A file without an entry comes first, since format 1 applied its files before any that has one.
    fn of<'a>(&self, record: &'a FileRecord, former_contents: &'a [u64]) -> (usize, FileTimes) {
        let mut hashes = [&record.path, &record.content].into_iter().chain(former_contents);
        let found = hashes.find_map(|hash| self.by_hash.get(hash)).cloned();
        let (order, known) =
            found.unwrap_or((0, FileTimes { latest_event: self.unrecorded_to, ..FileTimes::new(record) }));
        (order, FileTimes { path: record.path, content: record.content, ..known })
    }
}

impl FileTimes {
    fn new(record: &FileRecord) -> Self {
        Self {
            name: String::new(),
            path: record.path,
            content: record.content,
            applied_at: None,
            latest_event: Micros::MIN,
        }
    }
}

/// Sorts a log into the order in which its files were applied, with new ones last, and gives the time of each one's run.
pub fn sort_as_applied(log: &mut Listed, state: &State, table: &StorePath) -> Result<Vec<Option<Micros>>> {
    let known = AppliedFiles::read(Some(state), table)?;
    let times = AppliedTimes::read(state, table)?;
    let found =
        known.identify(log)?.into_iter().map(|present| match times.of(&present.record, &present.former_contents) {
            (0, _) if !known.records.contains_key(&present.record.path) => (usize::MAX, None),
            (order, times) => (order, times.applied_at),
        });
    let sorted = std::mem::take(&mut log.files).into_iter().zip(found).sorted_by_key(|(_, (order, _))| *order);
    let (files, applied_at) = sorted.map(|(file, (_, applied_at))| (file, applied_at)).unzip();
    log.files = files;
    Ok(applied_at)
}

/// The applied files that a replay from `from` reads again, as they are now, in the order in which they were applied.
///
/// Those are all from the first one on that has a later event or other bytes. An event with no time may need the next file.
pub fn to_read_again(log: &Listed, from: Micros, state: &State, table: &StorePath) -> Result<Unapplied> {
    let known = AppliedFiles::read(Some(state), table)?;
    let times = AppliedTimes::read(state, table)?;
    let contents: HashSet<_> = known.records.values().map(|record| record.content).collect();
    let mut applied = Vec::new();
    for (file, present) in log.files.iter().zip(known.identify(log)?) {
        let record = known.records.get(&present.record.path);
        let has_changed = record.is_some_and(|record| !present.has_content(record.content));
        let is_moved =
            present.former_contents.iter().chain([&present.record.content]).any(|content| contents.contains(content));
        if record.is_some() || is_moved && !known.is_twin(&present, log) {
            let (order, times) = times.of(&present.record, &present.former_contents);
            applied.push((
                order,
                has_changed,
                file,
                present.record,
                FileTimes { name: log.name_of(file).to_owned(), ..times },
            ));
        }
    }
    applied.sort_by_key(|(order, ..)| *order);
    let first = applied.iter().position(|(_, has_changed, .., times)| *has_changed || times.latest_event >= from);
    let applied = applied.split_off(first.unwrap_or(applied.len()));
    let mut files = log.retain_files(|_| false);
    files.files = applied.iter().map(|(_, _, file, ..)| (*file).clone()).collect();
    let records = applied.iter().flat_map(|(.., record, _)| record.to_bytes()).collect();
    Ok(Unapplied {
        files,
        records,
        times: applied.into_iter().map(|(.., times)| times).collect(),
        assumed_applied: 0,
        is_reload: false,
    })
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
        let numbers = records(&bytes);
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

    /// Whether a file has the content of an applied one that is still in its place, and so is a new file.
    fn is_twin(&self, present: &Present, log: &Listed) -> bool {
        let originals = log.files.iter().filter_map(|file| self.records.get(&path_hash(file)));
        originals.into_iter().any(|original| present.has_content(original.content))
    }

    /// A file that has changed since it was applied is refused, unless the run `reads_again` such files.
    pub fn unapplied(&self, log: &Listed, reads_again: bool) -> Result<Unapplied> {
        let found = self.identify(log)?;
        let paths: HashSet<_> = found.iter().map(|present| present.record.path).collect();
        let gone = self.records.values().filter(|known| !paths.contains(&known.path));
        let moved: HashSet<_> = gone.map(|known| known.content).collect();
        let mut fresh = HashSet::new();
        let mut times = Vec::new();
        let mut assumed_applied = 0;
        let mut is_reload = false;
        let mut changed = Vec::new();
        let mut journal = Vec::new();
        for (file, present) in log.files.iter().zip(found) {
            let mut record = present.record;
            let was =
                present.former_contents.iter().chain([&present.record.content]).find(|content| moved.contains(content));
            match (self.records.get(&record.path), was) {
                (Some(known), _) if known.version == record.version => continue,
                (Some(known), _) if !present.has_content(known.content) && log.is_load(file) => {
                    is_reload = true;
                    fresh.insert(record.path);
                    times.push(FileTimes { name: log.name_of(file).to_owned(), ..FileTimes::new(&record) });
                }
                (Some(known), _) if !present.has_content(known.content) && reads_again => continue,
                (Some(known), _) if !present.has_content(known.content) => changed.push(file.place.to_string()),
                // Its writer has yet to fill it.
                (None, _) if file.size() == 0 => continue,
                (Some(FileRecord { content, .. }), _) | (None, Some(content)) => record.content = *content,
                (None, None) if Some(file.version.modified) <= self.lost_to => assumed_applied += 1,
                (None, None) => {
                    fresh.insert(record.path);
                    times.push(FileTimes { name: log.name_of(file).to_owned(), ..FileTimes::new(&record) });
                }
            }
            journal.extend(record.to_bytes());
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
        let mut files = log.retain_files(|file| fresh.contains(&path_hash(file)));
        if let Some(reloaded) = files.load_files().map(|file| file.version.modified).min().filter(|_| is_reload) {
            // The changes that were written before a reload come before it.
            let pairs = std::mem::take(&mut files.files).into_iter().zip(times);
            (files.files, times) = pairs.sorted_by_key(|(file, _)| file.version.modified >= reloaded).unzip();
        }
        Ok(Unapplied { files, records: journal, times, assumed_applied, is_reload })
    }

    /// Describes the applied files that have changed, and counts those with events from `from` on that `logs` do not hold,
    /// under their own path or another.
    pub fn differences(
        &self,
        logs: &[Listed],
        from: Micros,
        state: &State,
        table: &StorePath,
    ) -> Result<(Vec<String>, usize)> {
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
        let mut gone = self.records.values().filter(is_gone).collect_vec();
        if from > Micros::MIN {
            let times = AppliedTimes::read(state, table)?;
            gone.retain(|record| times.of(record, &[]).1.latest_event >= from);
        }
        Ok((changed, gone.len()))
    }
}
