//! A hash table of entry numbers that all cores fill and search at once.
//!
//! It is far larger than any cache. So callers work on a few keys at a time, and first ask memory for all their slots,
//! which lets the waits overlap.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use prefetch_index::prefetch_index;
use rayon::prelude::*;

use crate::runtime::on_cpu_pool;
use crate::storage::{Budget, Reservation};

/// How many keys are worked on together.
pub const FEW: usize = 16;
const EMPTY: u32 = 0;

/// A slot holds an entry's number plus one in its low bits, and part of the key's hash in the rest.
pub struct Index {
    slots: Vec<AtomicU32>,
    number_mask: u32,
    _memory: Reservation,
}

impl Index {
    /// For about `entries` entries, numbered below `numbers`. `None` if they are too many.
    pub fn new(entries: usize, numbers: usize, budget: &Budget) -> Option<Self> {
        let count = u32::try_from(entries * 2 + 16).ok()?;
        let number_mask = (numbers + 1).next_power_of_two() - 1;
        let _memory = budget.reserve(count as usize * size_of::<u32>())?;
        let slots =
            on_cpu_pool(|| (0..count).into_par_iter().with_min_len(1 << 20).map(|_| AtomicU32::new(EMPTY)).collect());
        Some(Self { slots, number_mask: number_mask.try_into().ok()?, _memory })
    }

    pub fn has_room_for(&self, entries: usize, numbers: usize) -> bool {
        entries * 3 <= self.slots.len() * 2 && numbers <= self.number_mask as usize
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (((hash >> 32) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, slot: usize) -> usize {
        if slot + 1 == self.slots.len() { 0 } else { slot + 1 }
    }

    /// The number in a slot, if the slot could be this hash's.
    #[inline(always)]
    fn number_in(&self, content: u32, hash: u64) -> Option<u32> {
        ((content ^ hash as u32) & !self.number_mask == 0).then(|| (content & self.number_mask) - 1)
    }

    #[inline(always)]
    pub fn prefetch(&self, hashes: &[u64]) {
        hashes.iter().for_each(|hash| prefetch_index(&self.slots, self.home(*hash)));
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        let mut slot = self.home(hash);
        loop {
            let content = Some(self.slots[slot].load(Relaxed)).filter(|content| *content != EMPTY)?;
            if let Some(number) = self.number_in(content, hash).filter(|number| is_it(*number)) {
                return Some(number);
            }
            slot = self.after(slot);
        }
    }

    /// False if an entry with the same key is already there.
    #[inline(always)]
    pub fn insert(&self, hash: u64, number: u32, is_same: impl Fn(u32) -> bool) -> bool {
        let mut slot = self.home(hash);
        let ours = hash as u32 & !self.number_mask | (number + 1);
        loop {
            let taken = match self.slots[slot].load(Relaxed) {
                EMPTY => self.slots[slot].compare_exchange(EMPTY, ours, Relaxed, Relaxed).err(),
                content => Some(content),
            };
            match taken {
                None => return true,
                Some(content) if self.number_in(content, hash).is_some_and(&is_same) => return false,
                Some(_) => slot = self.after(slot),
            }
        }
    }
}
