//! Starting a command again when another writer got in first.

use std::time::Duration;

use crate::model::{ErrorKind, Result};
use crate::storage::StorePath;
use crate::table::{Table, latest_in_log};

const ATTEMPTS: u32 = 40;

/// Calls `attempt` with the number of the table's latest commit, which it keeps up to date as it commits.
///
/// A lost commit is not the only sign of another writer: a vacuum can take away a file that the attempt was reading. So
/// any failure is tried again if the table has moved on. A commit whose reply was lost moves it on too, so an attempt must
/// notice its own earlier work.
pub fn on_conflict<T>(place: &StorePath, mut attempt: impl FnMut(&mut Option<u64>) -> Result<T>) -> Result<T> {
    let mut version = latest_in_log(place)?;
    for tries in 1.. {
        let error = match attempt(&mut version) {
            Err(error) if tries < ATTEMPTS && error.kind != ErrorKind::Config => error,
            outcome => return outcome,
        };
        if error.kind == ErrorKind::Conflict {
            // A random pause keeps the losers from colliding again.
            let jitter = uuid::Uuid::new_v4().as_bytes()[0];
            std::thread::sleep(Duration::from_micros(u64::from(jitter) * 40 * u64::from(tries)));
        }
        match latest_in_log(place) {
            Ok(latest) if latest != version => version = latest,
            _ => return Err(error),
        }
    }
    unreachable!("the last attempt returns")
}

/// Like [`on_conflict`], for a table that has to exist.
pub fn on_table<T>(place: &StorePath, mut attempt: impl FnMut(Table) -> Result<T>) -> Result<T> {
    on_conflict(place, |version| attempt(Table::open_at(place, version.ok_or_else(|| Table::missing(place))?)?))
}
