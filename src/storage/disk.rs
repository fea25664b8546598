//! The local file system. `object_store` never calls fsync, and a commit must not outlive its data files.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;

use super::{Budget, Children, Fetched, Object, ObjectVersion, Slot, Store, SyncHandle, Upload, changed_while_read};
use crate::model::time::SECOND;
use crate::model::{Error, Result};
use crate::runtime::spawn_io;

pub struct Disk;

fn failed(action: &str, key: &str) -> impl Fn(io::Error) -> Error {
    move |error| Error::storage(format!("cannot {action} {key}: {error}"))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

fn version_of(file: &Metadata) -> ObjectVersion {
    // Tools can put a modification time back, but not the change time.
    let etag = format!("{:x}.{:x}-{:x}.{:x}", file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec());
    ObjectVersion { size: file.len(), etag, modified: file.mtime() * SECOND + file.mtime_nsec() / 1000 }
}

/// Creates a folder and its parents, so that they survive a power cut.
fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

fn create_file(path: &Path) -> io::Result<File> {
    path.parent().map(create_folder).transpose()?;
    File::create_new(path)
}

/// Writes a durable temporary file in the folder of `path`. Its name is given even if that fails.
fn write_beside(path: &Path, bytes: &[u8]) -> (PathBuf, io::Result<()>) {
    let temporary = path.with_file_name(format!(".{}.tmp", uuid::Uuid::new_v4()));
    let written = create_file(&temporary).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    (temporary, written)
}

impl Store for Disk {
    fn prefix(&self) -> &str {
        ""
    }

    fn is_local(&self) -> bool {
        true
    }

    fn head(&self, key: &str) -> Result<Option<ObjectVersion>> {
        let file = unless_missing(fs::metadata(key)).map_err(failed("read", key))?;
        Ok(file.filter(|file| !file.is_dir()).as_ref().map(version_of))
    }

    fn children(&self, key: &str) -> Result<Children> {
        let list = || -> io::Result<Children> {
            let mut children = Children::default();
            for entry in unless_missing(fs::read_dir(key))?.into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                match unless_missing(fs::metadata(entry.path()))? {
                    Some(found) if found.is_dir() => children.folders.push(name),
                    Some(found) => children.files.push((name, version_of(&found))),
                    // A link to nothing may be a missing part of an extract, which must not pass as complete.
                    None if entry.file_type()?.is_symlink() && !name.starts_with(['.', '_']) => {
                        return Err(io::Error::other(format!("the link `{name}` leads nowhere")));
                    }
                    None => {}
                }
            }
            Ok(children)
        };
        list().map_err(failed("list", key))
    }

    fn descendants(&self, key: &str) -> Result<Vec<(String, ObjectVersion)>> {
        let Children { folders, mut files } = self.children(key)?;
        for folder in folders {
            let below = self.descendants(&format!("{key}/{folder}"))?;
            files.extend(below.into_iter().map(|(name, version)| (format!("{folder}/{name}"), version)));
        }
        Ok(files)
    }

    fn read(&self, key: &str, version: &ObjectVersion, range: Range<u64>, _: Option<Slot>) -> Result<Fetched> {
        let read = || -> io::Result<(Vec<u8>, ObjectVersion)> {
            let mut file = File::open(key)?;
            file.seek(SeekFrom::Start(range.start))?;
            let length = range.end.min(version.size).saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(length as usize);
            (&file).take(length).read_to_end(&mut bytes)?;
            Ok((bytes, version_of(&file.metadata()?)))
        };
        match unless_missing(read()).map_err(failed("read", key))? {
            Some((bytes, now)) if now.size == version.size && (version.etag.is_empty() || now.etag == version.etag) => {
                Ok((bytes.into(), now))
            }
            _ => Err(changed_while_read(key)),
        }
    }

    fn read_all(&self, key: &str) -> Result<Option<Bytes>> {
        Ok(unless_missing(fs::read(key)).map_err(failed("read", key))?.map(Bytes::from))
    }

    fn create(&self, key: &str, _: &Budget) -> Result<Box<dyn Upload>> {
        let file = create_file(Path::new(key)).map_err(failed("write", key))?;
        Ok(Box::new(DiskUpload { file, key: key.to_owned() }))
    }

    fn put_new(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let path = Path::new(key);
        let (temporary, written) = write_beside(path, &bytes);
        // Unlike a rename, a link fails when the name is taken.
        let linked = written.and_then(|()| fs::hard_link(&temporary, path));
        _ = fs::remove_file(&temporary);
        match linked {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_file() => Ok(false),
            linked => {
                linked.map_err(failed("write", key))?;
                self.sync_folder(&path.parent().unwrap_or(path).to_string_lossy()).map(|()| true)
            }
        }
    }

    fn replace(&self, key: &str, bytes: Bytes) -> Result<()> {
        let path = Path::new(key);
        let (temporary, written) = write_beside(path, &bytes);
        // Engines take a commit's time from its file.
        let keep_time = |()| File::open(&temporary)?.set_modified(fs::metadata(path)?.modified()?);
        let renamed = written.and_then(keep_time).and_then(|()| fs::rename(&temporary, path));
        renamed.inspect_err(|_| _ = fs::remove_file(&temporary)).map_err(failed("write", key))?;
        self.sync_folder(&path.parent().unwrap_or(path).to_string_lossy())
    }

    fn delete(&self, key: &str) -> Result<()> {
        unless_missing(fs::remove_file(key)).map(drop).map_err(failed("delete", key))
    }

    /// Its cached pages then serve the files being written, which would otherwise push out something useful.
    #[cfg(target_os = "linux")]
    fn forget(&self, key: &str) {
        _ = File::open(key).map(|file| rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed));
    }

    fn sync_folder(&self, key: &str) -> Result<()> {
        unless_missing(File::open(key).and_then(|folder| folder.sync_all())).map(drop).map_err(failed("sync", key))
    }

    fn for_library(&self, key: &str) -> Result<(Arc<dyn ObjectStore>, url::Url)> {
        let real = fs::canonicalize(key).map_err(failed("open", key))?;
        let url =
            url::Url::from_directory_path(real).map_err(|()| Error::config(format!("{key} is not a folder's path")))?;
        Ok((Arc::new(LocalFileSystem::new()), url))
    }
}

struct DiskUpload {
    file: File,
    key: String,
}

impl Write for DiskUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.file.write(bytes).map_err(failed("write", &self.key))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for DiskUpload {
    fn bytes_before_copy(&self, source: &Object, length: u64) -> u64 {
        if source.place.is_local() { 0 } else { length }
    }

    /// On Linux this is `copy_file_range`, for which some file systems only share the blocks.
    fn copy(&mut self, source: &Object, range: Range<u64>) -> Result<()> {
        let key = &source.place.key;
        let Some(mut file) = unless_missing(File::open(key)).map_err(failed("read", key))? else {
            return Err(changed_while_read(key));
        };
        let length = range.end - range.start;
        file.seek(SeekFrom::Start(range.start)).map_err(failed("read", key))?;
        let copied = io::copy(&mut (&file).take(length), &mut self.file).map_err(failed("write", &self.key))?;
        let size = file.metadata().map_err(failed("read", key))?.len();
        if copied == length && size == source.size() { Ok(()) } else { Err(changed_while_read(key)) }
    }

    fn finish(&mut self) -> Result<SyncHandle> {
        self.sync()
    }

    fn sync(&mut self) -> Result<SyncHandle> {
        let file = self.file.try_clone().map_err(failed("write", &self.key))?;
        let key = self.key.clone();
        let sync = spawn_io(move || file.sync_all().map_err(failed("write", &key)));
        Ok(Box::new(|| sync.wait()?))
    }
}
