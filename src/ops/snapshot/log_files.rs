//! Applying each file of a change log exactly once, at 24 bytes of state for each file.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::columnar::in_parallel;
use crate::extract::Listed;
use crate::model::{Error, Result, counted};
use crate::storage::{Object, Place};
use crate::table::State;

/// Hashes of an applied file.
#[derive(Clone, Copy)]
struct Record {
    path: u64,
    /// Of the path, size and ETag, so that an untouched file need not be read.
    version: u64,
    /// Of the file's name, Hive folders and bytes, so that a log which was copied or moved is still known.
    content: u64,
}

impl Record {
    fn unread(file: &Object) -> Self {
        let path = file.place.to_string();
        let version = xxh3_64(format!("{path}\n{}\n{}", file.size(), file.version.etag).as_bytes());
        Self { path: xxh3_64(path.as_bytes()), version, content: 0 }
    }

    fn read(file: &Object) -> Result<Self> {
        let (mut hasher, mut stream) = (Xxh3Default::new(), file.stream());
        let path = file.place.to_string();
        let columns = path.split('/').filter(|segment| segment.contains('='));
        columns.chain([file.place.name()]).for_each(|segment| hasher.update(segment.as_bytes()));
        loop {
            let block = stream
                .fill_buf()
                .map_err(|error| Error::wrapped_in(&error).unwrap_or_else(|| Error::storage(error)))?;
            if block.is_empty() {
                return Ok(Self { content: hasher.digest(), ..Self::unread(file) });
            }
            hasher.update(block);
            let length = block.len();
            stream.consume(length);
        }
    }
}

/// The latest record of each path.
#[derive(Default)]
pub struct AppliedFiles(HashMap<u64, Record>);

impl AppliedFiles {
    pub fn read(state: Option<&State>, table: &Place) -> Result<Self> {
        let bytes = state.map(|state| state.applied_files.read(table)).transpose()?.unwrap_or_default();
        let records = bytes.as_chunks::<8>().0.as_chunks::<3>().0.iter().map(|numbers| numbers.map(u64::from_le_bytes));
        Ok(Self(records.map(|[path, version, content]| (path, Record { path, version, content })).collect()))
    }

    /// The record of each file, which is read only if it is new or has been touched.
    fn identify(&self, files: &[Object]) -> Result<Vec<Record>> {
        in_parallel(files, |file| {
            let unread = Record::unread(file);
            self.0
                .get(&unread.path)
                .filter(|known| known.version == unread.version)
                .map_or_else(|| Record::read(file), |known| Ok(*known))
        })
    }

    /// The files that are yet to be applied, and what to add to the journal once they are.
    pub fn unapplied(&self, log: &Listed) -> Result<(Listed, Vec<u8>)> {
        let records = self.identify(&log.files)?;
        let present: HashSet<_> = records.iter().map(|record| record.path).collect();
        let moved: HashSet<_> =
            self.0.values().filter(|known| !present.contains(&known.path)).map(|known| known.content).collect();
        let (mut fresh, mut changed, mut journal) = (HashSet::new(), Vec::new(), Vec::new());
        for (file, record) in log.files.iter().zip(records) {
            match self.0.get(&record.path) {
                Some(known) if known.version == record.version => continue,
                Some(known) if known.content != record.content => changed.push(file.place.to_string()),
                None if !moved.contains(&record.content) => _ = fresh.insert(record.path),
                _ => {}
            }
            journal.extend([record.path, record.version, record.content].map(u64::to_le_bytes).as_flattened());
        }
        if !changed.is_empty() {
            return Err(Error::refused(format!("{} of the change log changed after being applied", counted(changed.len(), "file")))
                .details(changed.into_iter().take(5))
                .hint("nothing was written; put the old content back and write new events to new files, or run `lakesnap backfill --rebuild`"));
        }
        Ok((log.retain_files(|file| fresh.contains(&Record::unread(file).path)), journal))
    }

    /// How many applied files are not among `files`, under their own path or another.
    pub fn count_missing_from(&self, files: &[Object]) -> Result<usize> {
        let (paths, mut contents): (HashSet<_>, HashSet<_>) =
            self.identify(files)?.iter().map(|r| (r.path, r.content)).unzip();
        let (here, elsewhere): (Vec<&Record>, Vec<_>) = self.0.values().partition(|known| paths.contains(&known.path));
        contents.extend(here.iter().map(|known| known.content));
        Ok(elsewhere.iter().filter(|known| !contents.contains(&known.content)).count())
    }
}
