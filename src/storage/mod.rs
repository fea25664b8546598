//! Bytes on disk and in clouds, behind one blocking interface.
//!
//! [`Stores`] turns a location into a [`StorePath`], which is a key in a store. Listing a place gives [`Object`]s,
//! each pinned to the version that was listed. [`Scratch`] holds working data in memory up to a [`Budget`], and
//! in a temporary file past it.

mod cloud;
mod concurrency_limit;
mod connect;
mod disk;
mod errors;
mod http;
mod library_store;
mod memory_budget;
mod ranged_copy;
mod retry;
mod scratch;
mod single_delete;
mod store_path;
mod upload;
mod window;

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::ObjectStore;
use serde::{Deserialize, Serialize};

pub use connect::{Stores, aws_account};
use errors::changed_while_read;
pub use errors::without_secrets;
pub use http::LazyClient;
pub use library_store::LibraryStore;
pub use memory_budget::{Budget, Reservation};
pub use scratch::{Kept, Scratch};
pub use store_path::{Object, StorePath};
pub use window::{Need, Slot, Unused};

use crate::model::{Micros, Result};

/// What a listing says about an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectVersion {
    pub size: u64,
    /// Differs whenever the content may.
    pub etag: String,
    pub modified: Micros,
}

impl ObjectVersion {
    /// For a file that is never overwritten, so that its size pins it.
    pub fn of_size(size: u64) -> Self {
        Self { size, etag: String::new(), modified: 0 }
    }
}

/// The direct children of a folder, by name.
#[derive(Default)]
struct Children {
    folders: Vec<String>,
    files: Vec<(String, ObjectVersion)>,
}

/// A file being written, which readers must not be told about until its [`SyncHandle`] is done.
pub trait Upload: Write + Send {
    /// Of the next `length` bytes, which `source` holds, how many must be written before the rest can be copied.
    fn bytes_before_copy(&self, source: &Object, length: u64) -> u64;
    /// Adds bytes of another file, without passing them through this process.
    fn copy(&mut self, source: &Object, range: Range<u64>) -> Result<()>;
    /// Starts to make what has been written so far durable.
    fn sync(&mut self) -> Result<SyncHandle>;
    /// Ends the file. Making it durable, and in an object store making it readable, goes on in the background.
    fn finish(&mut self) -> Result<SyncHandle>;
}

/// Waits until a finished file is durable.
pub type SyncHandle = Box<dyn FnOnce() -> Result<()> + Send>;

/// Some bytes of an object, and the version that they are from.
type Fetched = (Bytes, ObjectVersion);

/// One bucket, or the local file system. Keys are `/`-separated, with no trailing slash.
trait Store: Send + Sync {
    /// What comes before a key in its URL.
    fn prefix(&self) -> &str;
    fn is_local(&self) -> bool;
    /// `None` only when the store says that there is no such object.
    fn head(&self, key: &str) -> Result<Option<ObjectVersion>>;
    fn children(&self, key: &str) -> Result<Children>;
    /// Every file below `key`, by its relative name.
    fn descendants(&self, key: &str) -> Result<Vec<(String, ObjectVersion)>>;
    fn read(&self, key: &str, version: &ObjectVersion, range: Range<u64>, slot: Option<Slot>) -> Result<Fetched>;
    fn read_all(&self, key: &str) -> Result<Option<Bytes>>;
    fn create(&self, key: &str, budget: &Budget) -> Result<Box<dyn Upload>>;
    /// Writes the whole object atomically and durably, or returns false if the key is taken.
    fn put_new(&self, key: &str, bytes: Bytes) -> Result<bool>;
    /// Gives an object other bytes, atomically and durably.
    fn replace(&self, key: &str, bytes: Bytes) -> Result<()>;
    /// Deleting what is not there succeeds.
    fn delete(&self, key: &str) -> Result<()>;
    /// Says that a file will not be read again soon.
    fn forget(&self, _key: &str) {}
    /// Makes a folder's entries durable.
    fn sync_folder(&self, key: &str) -> Result<()>;
    /// The same store as an `object_store`, and the URL by which they know `key`.
    fn for_library(&self, key: &str) -> Result<(Arc<dyn ObjectStore>, url::Url)>;
}
