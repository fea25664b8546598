//! The keys that open a version while they have none open. History files, which a run skips, may forbid the start.

use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::model::Micros;

/// With more returns than this before the end of the history, all of it is read.
const MOST_KEPT: usize = 1024;

/// The earliest returns, each a time and a key.
#[derive(Default, Serialize, Deserialize)]
pub struct ReturningKeys(BinaryHeap<(Micros, Vec<u8>)>);

/// What a job must read of the history files.
pub struct NeededHistory {
    /// Versions that ended no later than this do not matter.
    pub earliest: Micros,
    /// The only keys that matter, if they are few.
    pub keys: Option<Vec<Vec<u8>>>,
}

impl ReturningKeys {
    #[inline]
    pub fn add(&mut self, time: Micros, key: &[u8]) {
        if self.0.len() < MOST_KEPT {
            self.0.push((time, key.to_vec()));
        } else if let Some(mut latest) = self.0.peek_mut().filter(|latest| time < latest.0) {
            *latest = (time, key.to_vec());
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(time, key)| self.add(*time, key));
    }

    /// `None` unless a version that was not scanned may have ended after some key's return.
    pub fn needed_history(&self, end_of_history: Micros) -> Option<NeededHistory> {
        let early: Vec<_> = self.0.iter().filter(|(time, _)| *time < end_of_history).collect();
        Some(NeededHistory {
            earliest: early.iter().map(|(time, _)| *time).min()?,
            keys: (early.len() < MOST_KEPT).then(|| early.iter().map(|(_, key)| key.clone()).collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_early_keys_are_named_only_if_none_can_have_been_dropped() {
        let mut halves = [ReturningKeys::default(), ReturningKeys::default()];
        (0..5000).rev().for_each(|time| halves[time % 2].add(time as Micros, &time.to_le_bytes()));
        let [mut all, other] = halves;
        all.merge(&other);
        let needed = |end| all.needed_history(end).map(|needed| (needed.earliest, needed.keys.map(|keys| keys.len())));
        assert_eq!(
            [0, 3, 1023, 1024, 4000].map(needed),
            [None, Some((0, Some(3))), Some((0, Some(1023))), Some((0, None)), Some((0, None))]
        );
    }
}
