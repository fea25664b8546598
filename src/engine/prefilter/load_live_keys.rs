//! Scanning one span of a data file for its live keys, and noting which rows the match then needs.

use arrow::array::{Array, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;

use super::live_keys::{Entries, LiveKeys, Segment};
use crate::columnar::Span;
use crate::engine::Job;
use crate::engine::compiled_rules::evaluate_all;
use crate::engine::key::EncodedKeys;
use crate::engine::scan::{StoredScan, StoredScanStats, read_versions};
use crate::model::{Micros, Result};
use crate::table::DataFile;

/// What the match needs of a span, in two bits a row.
pub struct FilteredSpan {
    closed: BooleanBuffer,
    /// No closed version ends later.
    latest_end: Micros,
    /// The tombstones, and the live rows whose keys an extract changes or lacks.
    needed: BooleanBufferBuilder,
    /// How many other live rows there are.
    skipped_live: u64,
}

/// The rows of a span that became live keys, and how many segments they made.
pub struct Entered {
    rows: BooleanBuffer,
    segments: usize,
}

impl FilteredSpan {
    /// Takes its own segments' share of what [`LiveKeys::into_touched`] gives.
    pub fn add_touched(&mut self, entered: &Entered, of_all_segments: &mut impl Iterator<Item = Vec<bool>>) {
        let mut rows = entered.rows.set_indices();
        for touched in of_all_segments.take(entered.segments) {
            for (_, row) in touched.iter().zip(&mut rows).filter(|(touched, _)| **touched) {
                self.needed.set_bit(row, true);
                self.skipped_live -= 1;
            }
        }
    }

    /// The rows that the match needs, if no version that it opens can start before `earliest`.
    pub fn needed(&self, earliest: Micros) -> Vec<u32> {
        let needed = self.needed.finish_cloned();
        if self.latest_end > earliest { &needed | &self.closed } else { needed }.set_indices_u32().collect()
    }

    /// Adds what a scan of only the needed rows cannot see.
    pub fn complete(&self, stats: StoredScanStats) -> StoredScanStats {
        StoredScanStats { closed: self.closed.count_set_bits() as u64, skipped_live: self.skipped_live, ..stats }
    }
}

pub fn live_rows(
    job: &Job,
    file: &DataFile,
    span: &Span,
    live_keys: &LiveKeys,
) -> Result<(Vec<Segment>, Entered, FilteredSpan)> {
    let compiled = job.compiled;
    let layout = job.stored_layout;
    let [mut remaining_rows, mut all_open, mut all_live, mut all_entered, mut needed] =
        [(); 5].map(|()| BooleanBufferBuilder::new(span.rows.len()));
    remaining_rows.append_n(span.rows.len(), true);
    file.removed_in(span).for_each(|row| remaining_rows.set_bit(row as usize, false));
    let remaining_rows = remaining_rows.finish();

    let mut segments = Vec::new();
    let mut keys = EncodedKeys::default();
    let mut latest_end = Micros::MIN;
    read_versions(compiled, layout, file, span, StoredScan::by(job), false, |versions| {
        let rows = versions.batch.num_rows();
        let ends = versions.ends;
        let mut open = ends.nulls().map_or_else(|| BooleanBuffer::new_unset(rows), |nulls| !nulls.inner());
        if layout.valid_to_current.is_some() {
            open = &open | &BooleanBuffer::collect_bool(rows, |index| layout.end(Some(ends.value(index))).is_none());
        }
        latest_end = (!&open).set_indices().fold(latest_end, |latest, index| latest.max(ends.value(index)));
        let mut live = &open & &remaining_rows.slice(versions.first, rows);
        if layout.is_deleted.is_some() {
            live = &live & &BooleanBuffer::collect_bool(rows, |index| !versions.is_tombstone(index));
        }
        let entries = live_keys.require(Entries::new(
            &evaluate_all(&compiled.key, versions.batch)?,
            &versions.change_tokens(&job.policy),
            &mut keys,
        )?);
        let others = entries.as_ref().and_then(|entries| live_keys.out_of_range(entries));
        let entered = others.map_or(live.clone(), |others| &live & &!&others);
        segments.extend(entries.and_then(|entries| live_keys.segment(entries, Some(&entered))));
        all_open.append_buffer(&open);
        all_live.append_buffer(&live);
        all_entered.append_buffer(&entered);
        Ok(())
    })?;
    let open = &all_open.finish() & &remaining_rows;
    let live = all_live.finish();
    needed.append_buffer(&(&open ^ &live));
    let filtered = FilteredSpan {
        closed: &remaining_rows ^ &open,
        latest_end,
        needed,
        skipped_live: live.count_set_bits() as u64,
    };
    let entered = Entered { rows: all_entered.finish(), segments: segments.len() };
    Ok((segments, entered, filtered))
}
