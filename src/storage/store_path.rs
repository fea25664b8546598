//! Keys in a store, and the pinned objects found there.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{Budget, Fetched, ObjectVersion, Slot, Store, Upload};
use crate::model::{Error, Result};
use crate::runtime::check_cancelled;

/// How long to wait before each attempt at a write that the store turns away for the moment.
const PUT_PAUSES_MS: [u64; 5] = [0, 20, 100, 400, 1500];

/// Little enough to stay in cache.
const LOCAL_BLOCK_BYTES: u64 = 256 << 10;
const REMOTE_BLOCK_BYTES: u64 = 8 << 20;

/// A file or folder, which need not exist. It prints as its path or URL.
#[derive(Clone)]
pub struct StorePath {
    pub(super) store: Arc<dyn Store>,
    pub(super) key: String,
}

impl StorePath {
    pub fn join(&self, relative: &str) -> Self {
        let relative = relative.trim_matches('/');
        let separator = if self.key.is_empty() || self.key.ends_with('/') || relative.is_empty() { "" } else { "/" };
        Self { store: self.store.clone(), key: format!("{}{separator}{relative}", self.key) }
    }

    pub fn parent(&self) -> Self {
        let end = self.key.rfind('/').map_or(0, |slash| slash.max(1));
        Self { store: self.store.clone(), key: self.key[..end].to_owned() }
    }

    /// The last segment.
    pub fn name(&self) -> &str {
        self.key.rsplit('/').next().unwrap_or_default()
    }

    /// The way here from a folder above, or the whole key if it is not above.
    pub fn relative_to(&self, folder: &Self) -> &str {
        self.key.strip_prefix(&folder.key).unwrap_or(&self.key).trim_start_matches('/')
    }

    pub fn is_within(&self, folder: &Self) -> bool {
        std::path::Path::new(&self.key).starts_with(&folder.key)
    }

    pub fn is_local(&self) -> bool {
        self.store.is_local()
    }

    /// The file here. A folder is not one.
    pub fn head(&self) -> Result<Option<Object>> {
        Ok(self.store.head(&self.key)?.map(|version| self.clone().pinned(version)))
    }

    pub fn pinned(self, version: ObjectVersion) -> Object {
        Object { place: self, version }
    }

    /// The folders and the files directly below, each in name order. A missing folder is empty.
    pub fn children(&self) -> Result<(Vec<Self>, Vec<Object>)> {
        let mut children = self.store.children(&self.key)?;
        children.folders.sort_unstable();
        Ok((children.folders.iter().map(|name| self.join(name)).collect(), self.objects(children.files)))
    }

    /// Every file below, in name order. A missing folder is empty.
    pub fn list(&self) -> Result<Vec<Object>> {
        Ok(self.objects(self.store.descendants(&self.key)?))
    }

    fn objects(&self, mut files: Vec<(String, ObjectVersion)>) -> Vec<Object> {
        files.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        files.into_iter().map(|(name, version)| self.join(&name).pinned(version)).collect()
    }

    /// The whole of a small file, or `None` if the store says that it is not there.
    pub fn read(&self) -> Result<Option<Bytes>> {
        self.store.read_all(&self.key)
    }

    /// Starts a file under a name that nothing else uses.
    pub fn create(&self, budget: &Budget) -> Result<Box<dyn Upload>> {
        self.store.create(&self.key, budget)
    }

    /// Writes the whole file atomically and durably, or returns false if one is already here.
    pub fn put_new(&self, bytes: Bytes) -> Result<bool> {
        self.store.put_new(&self.key, bytes)
    }

    /// Like [`Self::put_new`], for bytes that no other writer has: returns false only if other bytes are here.
    ///
    /// A failure can follow a write that landed, and S3 answers "already there" to a write that it only wants retried.
    /// So anything but success is settled by reading the file back.
    pub fn put_once(&self, bytes: Bytes) -> Result<bool> {
        for pause in PUT_PAUSES_MS {
            std::thread::sleep(std::time::Duration::from_millis(pause));
            let put = self.put_new(bytes.clone());
            if put == Ok(true) {
                return Ok(true);
            }
            match self.read() {
                Ok(Some(found)) if found == bytes => return self.parent().sync_folder().map(|()| true),
                Ok(Some(_)) => return Ok(false),
                Ok(None) => _ = put?,
                Err(error) => return Err(put.err().unwrap_or(error)),
            }
        }
        Err(Error::storage(format!("the store would not take {self}")))
    }

    /// Gives the file the bytes that `change` makes of it, if any, atomically and durably. Only an erasure changes a file.
    pub fn edit(&self, change: impl Fn(&Object) -> Result<Option<Vec<u8>>>) -> Result<()> {
        let mut found = self.head()?;
        while let Some(file) = found {
            let changed = change(&file);
            if matches!(changed, Ok(None)) {
                break;
            }
            // Another erasure or a clean-up may have come in between, and must not be undone.
            found = self.head()?;
            if found.as_ref().is_some_and(|now| now.version == file.version) {
                if self.is_local() {
                    // Hadoop would find that its checksum of the file no longer fits.
                    self.parent().join(&format!(".{}.crc", self.name())).delete()?;
                }
                return changed?.map_or(Ok(()), |bytes| self.store.replace(&self.key, bytes.into()));
            }
        }
        Ok(())
    }

    pub fn delete(&self) -> Result<()> {
        self.store.delete(&self.key)
    }

    /// Says that this file will not be read again soon.
    pub fn forget(&self) {
        self.store.forget(&self.key);
    }

    /// Makes the names in this folder durable.
    pub fn sync_folder(&self) -> Result<()> {
        self.store.sync_folder(&self.key)
    }
}

impl fmt::Display for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.store.prefix(), self.key)
    }
}

impl fmt::Debug for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One version of a file. Reading it fails if the file has changed since.
#[derive(Clone, Debug)]
pub struct Object {
    pub place: StorePath,
    pub version: ObjectVersion,
}

impl Object {
    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.read_in(range, None)
    }

    /// Like [`Self::read`], for a request that has a place in a window.
    pub fn read_in(&self, range: Range<u64>, slot: Option<Slot>) -> Result<Bytes> {
        Ok(self.fetch(range, slot)?.0)
    }

    /// Like [`Self::read`], and pins the file by the ETag that the store then gives, if only its size was known.
    pub fn read_and_pin(&mut self, range: Range<u64>) -> Result<Bytes> {
        let (bytes, found) = self.fetch(range, None)?;
        if self.version.etag.is_empty() {
            self.version.etag = found.etag;
        }
        Ok(bytes)
    }

    fn fetch(&self, range: Range<u64>, slot: Option<Slot>) -> Result<Fetched> {
        if range.is_empty() {
            return Ok((Bytes::new(), self.version.clone()));
        }
        check_cancelled()?;
        self.place.store.read(&self.place.key, &self.version, range, slot)
    }

    /// Reads all of it, in order.
    pub fn for_each_block(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let step = if self.place.is_local() { LOCAL_BLOCK_BYTES } else { REMOTE_BLOCK_BYTES };
        for start in (0..self.size()).step_by(step as usize) {
            visit(&self.read(start..self.size().min(start + step))?);
        }
        Ok(())
    }
}
