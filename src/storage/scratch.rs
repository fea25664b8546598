//! Working data that stays in memory while the budget allows, and goes to a temporary file past it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Budget, Reservation};
use crate::model::{Error, Result};

/// Keeps byte strings. Its temporary file goes away when it and all that it kept are dropped.
#[derive(Clone, Debug)]
pub struct Scratch {
    budget: Budget,
    spill: Arc<Mutex<Option<Spill>>>,
}

/// The temporary file and its length.
type Spill = (Arc<File>, u64);

impl Scratch {
    pub fn new(budget: &Budget) -> Self {
        Self { budget: budget.clone(), spill: Arc::default() }
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Only the length is charged, so `bytes` should not be a slice of a much larger buffer.
    pub fn keep(&self, bytes: Bytes) -> Result<Kept> {
        let len = bytes.len();
        if let Some(_memory) = self.budget.reserve(len) {
            return Ok(Kept { len, home: Home::Memory { bytes, _memory } });
        }
        let (file, offset) = {
            let mut spill = self.spill.lock();
            let (file, end) = match &mut *spill {
                Some(open) => open,
                none => none.insert((Arc::new(tempfile::tempfile().map_err(spill_failed)?), 0)),
            };
            *end += len as u64;
            (file.clone(), *end - len as u64)
        };
        file.write_all_at(&bytes, offset).map_err(spill_failed)?;
        Ok(Kept { len, home: Home::File(file, offset) })
    }
}

fn spill_failed(error: std::io::Error) -> Error {
    Error::storage(format!("cannot use a temporary file in {}: {error}", std::env::temp_dir().display()))
        .hint("point `TMPDIR` at a disk with room, or raise `--memory-limit`")
}

/// A byte string in [`Scratch`].
#[derive(Debug)]
pub struct Kept {
    len: usize,
    home: Home,
}

#[derive(Debug)]
enum Home {
    Memory { bytes: Bytes, _memory: Reservation },
    File(Arc<File>, u64),
}

impl Kept {
    pub fn size(&self) -> usize {
        self.len
    }

    pub fn read(&self, range: Range<usize>) -> Result<Bytes> {
        match &self.home {
            Home::Memory { bytes, .. } => Ok(bytes.slice(range)),
            Home::File(file, offset) => {
                let mut bytes = vec![0; range.len()];
                file.read_exact_at(&mut bytes, offset + range.start as u64).map_err(spill_failed)?;
                Ok(bytes.into())
            }
        }
    }
}
