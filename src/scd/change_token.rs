//! Telling that a row is unchanged from one number, its *change token*: its fingerprint or its `updated_at`.
//!
//! If a row has the token of its key's live version, and that is not [`ALWAYS_CHECK`], then [`Policy::step`] would do
//! nothing. So a prefilter may skip the row. Of any other row a token says nothing.

use super::Policy;
use crate::model::Micros;

/// The token of a row that must never be skipped, and of a key whose rows must not.
pub const ALWAYS_CHECK: u64 = 1 << 63;
/// The token of a key that is no longer live. No row has it.
pub const DELETED: u64 = ALWAYS_CHECK + 1;

#[inline(always)]
fn token(value: u64) -> u64 {
    if value == DELETED { ALWAYS_CHECK } else { value }
}

impl Policy {
    /// The tokens of some rows or versions. The caller gives [`ALWAYS_CHECK`] to deletes, and to times that are NULL.
    pub fn change_tokens(&self, rows: usize, times: Option<&[Micros]>, fingerprints: &[u64]) -> Vec<u64> {
        match times {
            _ if self.compares_values => fingerprints.iter().map(|fingerprint| token(*fingerprint)).collect(),
            Some(times) => times.iter().map(|time| token(*time as u64)).collect(),
            None => vec![ALWAYS_CHECK; rows],
        }
    }

    /// The token of a live key that had `known`, once a row with another token, `seen`, has been applied.
    #[inline]
    pub fn token_after(&self, known: u64, seen: u64) -> u64 {
        // A row with an earlier time, or one that is the same to the millisecond, may leave the version as it was.
        let opens_version = !self.has_cut_times && (self.compares_values || seen as i64 > known as i64);
        if known != ALWAYS_CHECK && opens_version { seen } else { ALWAYS_CHECK }
    }
}
