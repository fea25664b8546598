//! Opening an extract's first Parquet files while the table is still being opened, which saves a round trip.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::is_taken_for_parquet;
use crate::columnar::ParquetFile;
use crate::extract::Listed;
use crate::model::{Result, Source};
use crate::parallel::{REQUESTS_AT_ONCE, for_each_request};
use crate::storage::Scratch;

/// Most runs need every byte of their extract, and the link has nothing else to carry yet.
const FIRST_BYTES: u64 = 8 << 20;

/// The files that were opened ahead, by name, until the extract is read.
#[derive(Clone, Default)]
pub struct Footers(Arc<Mutex<HashMap<String, Result<ParquetFile>>>>);

impl Footers {
    pub fn take(&self, name: &str) -> Option<Result<ParquetFile>> {
        self.0.lock().remove(name)
    }
}

impl fmt::Debug for Footers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Footers")
    }
}

/// A failure is left for the reading of the extract to report.
pub fn open_footers(source: &Source, listed: &Listed, scratch: &Scratch) {
    let files = listed.files.iter().take(REQUESTS_AT_ONCE).filter(|file| !file.place.is_local());
    let files: Vec<_> =
        files.filter(|file| is_taken_for_parquet(listed.name_of(file), source.options.file_format)).collect();
    _ = for_each_request(files.into_iter().enumerate(), true, |(number, file)| {
        let first_bytes = if number == 0 { FIRST_BYTES } else { 0 };
        let opened = ParquetFile::open_and_prefetch(file.clone(), first_bytes, scratch);
        listed.footers.0.lock().insert(listed.name_of(file).to_owned(), opened);
        Ok(())
    });
}
