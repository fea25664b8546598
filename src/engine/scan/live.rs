//! Scanning one span of a data file for the sieve: its live keys, and which rows the match then needs.

use arrow::array::{Array, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;

use super::stored::{StoredNotes, Wanted, read};
use crate::columnar::Span;
use crate::engine::Job;
use crate::engine::key::Keys;
use crate::engine::plan::evaluate_all;
use crate::engine::sieve::{Entries, Segment, Sieve};
use crate::model::{Micros, Result};
use crate::table::DataFile;

/// What the match needs of a span, in two bits a row.
pub struct SiftedSpan {
    closed: BooleanBuffer,
    /// No closed version ends later.
    latest_end: Micros,
    /// The tombstones, and the live rows that the sieve has touched.
    needed: BooleanBufferBuilder,
    /// How many live rows it has not.
    bystanders: u64,
}

/// The rows of a span that went into the sieve, and how many segments they made.
pub struct Entered {
    rows: BooleanBuffer,
    segments: usize,
}

impl SiftedSpan {
    /// Takes its own segments' share of what the sieve says.
    pub fn add_touched(&mut self, entered: &Entered, of_all_segments: &mut impl Iterator<Item = Vec<bool>>) {
        let mut rows = entered.rows.set_indices();
        for touched in of_all_segments.take(entered.segments) {
            for (_, row) in touched.iter().zip(&mut rows).filter(|(touched, _)| **touched) {
                self.needed.set_bit(row, true);
                self.bystanders -= 1;
            }
        }
    }

    /// The rows that the match needs, if no version that it opens can start before `earliest`.
    pub fn needed(&self, earliest: Micros) -> Vec<u32> {
        let needed = self.needed.finish_cloned();
        if self.latest_end > earliest { &needed | &self.closed } else { needed }.set_indices_u32().collect()
    }

    /// Adds what a scan of only the needed rows cannot see.
    pub fn complete(&self, notes: StoredNotes) -> StoredNotes {
        StoredNotes { closed: self.closed.count_set_bits() as u64, bystanders: self.bystanders, ..notes }
    }
}

pub fn live_rows(
    job: &Job,
    file: &DataFile,
    span: &Span,
    sieve: &Sieve,
) -> Result<(Vec<Segment>, Entered, SiftedSpan)> {
    let plan = job.plan;
    let layout = job.stored_layout;
    let [mut unmasked, mut all_open, mut all_live, mut all_entered, mut needed] =
        [(); 5].map(|()| BooleanBufferBuilder::new(span.rows.len()));
    unmasked.append_n(span.rows.len(), true);
    file.masked_in(span).for_each(|row| unmasked.set_bit(row as usize, false));
    let unmasked = unmasked.finish();

    let mut segments = Vec::new();
    let mut keys = Keys::default();
    let mut latest_end = Micros::MIN;
    read(plan, layout, file, span, Wanted::by(job), false, |versions| {
        let rows = versions.batch.num_rows();
        let ends = versions.ends;
        let mut open = ends.nulls().map_or_else(|| BooleanBuffer::new_unset(rows), |nulls| !nulls.inner());
        if let Some(current) = layout.valid_to_current {
            open = &open | &BooleanBuffer::collect_bool(rows, |index| ends.value(index) == current);
        }
        latest_end = (!&open).set_indices().fold(latest_end, |latest, index| latest.max(ends.value(index)));
        let mut live = &open & &unmasked.slice(versions.first, rows);
        if layout.is_deleted.is_some() {
            live = &live & &BooleanBuffer::collect_bool(rows, |index| !versions.is_tombstone(index));
        }
        let entries =
            sieve.require(Entries::new(&evaluate_all(&plan.key, versions.batch)?, &versions.marks(), &mut keys)?);
        let others = entries.as_ref().and_then(|entries| sieve.out_of_turn(entries));
        let entered = others.map_or(live.clone(), |others| &live & &!&others);
        segments.extend(entries.and_then(|entries| sieve.segment(entries, Some(&entered))));
        all_open.append_buffer(&open);
        all_live.append_buffer(&live);
        all_entered.append_buffer(&entered);
        Ok(())
    })?;
    let open = &all_open.finish() & &unmasked;
    let live = all_live.finish();
    needed.append_buffer(&(&open ^ &live));
    let sifted = SiftedSpan { closed: &unmasked ^ &open, latest_end, needed, bystanders: live.count_set_bits() as u64 };
    let entered = Entered { rows: all_entered.finish(), segments: segments.len() };
    Ok((segments, entered, sifted))
}
