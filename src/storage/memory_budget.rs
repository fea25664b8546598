//! Dividing the memory limit among the program itself, scratch data, the tasks at work, and bytes in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::window::{Limits, Window};
use crate::runtime;

/// What the program's code, its threads and its allocator take before any work.
const PROGRAM_BYTES: usize = 56 << 20;
/// The shares of the rest. What they leave is for buffers that nothing counts.
const SCRATCH_PERCENT: usize = 40;
const TASKS_PERCENT: usize = 45;
const IN_FLIGHT_PERCENT: usize = 4;
/// For each direction, whatever the limit. The most fills a link of 10 Gbit/s.
const IN_FLIGHT_BYTES: std::ops::Range<usize> = 10 << 20..256 << 20;
/// What is read ahead is scratch data. It may take half of that share, or this much.
const LEAST_READ_AHEAD: usize = 32 << 20;

/// The process's memory limit, and how much of it scratch data holds.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    held: Arc<AtomicUsize>,
    /// Present in a budget that was set aside from another: all that its scratch data may hold.
    allotted: Option<Arc<Reservation>>,
    /// What the admitted tasks need, and a signal when one ends.
    admitted: Arc<(Mutex<usize>, Condvar)>,
    downloads: Window,
    uploads: Window,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let in_flight = share_of(limit, IN_FLIGHT_PERCENT).clamp(IN_FLIGHT_BYTES.start, IN_FLIGHT_BYTES.end);
        let unused = share_of(limit, SCRATCH_PERCENT / 2).max(LEAST_READ_AHEAD);
        let window = |least, margin| Window::new(Limits { least, in_flight, unused, margin });
        Self {
            limit,
            held: Arc::default(),
            allotted: None,
            admitted: Arc::default(),
            // The more downloads share the link, the later the first of them is whole.
            downloads: window(4 << 20, Duration::from_millis(50)),
            // An upload makes room only once the store has answered.
            uploads: window(26 << 20, Duration::from_millis(300)),
        }
    }

    fn share(&self, percent: usize) -> usize {
        share_of(self.limit, percent)
    }

    pub fn downloads(&self) -> &Window {
        &self.downloads
    }

    pub fn uploads(&self) -> &Window {
        &self.uploads
    }

    /// How many of `jobs` can run at once, each with a workable share, and that share in bytes.
    pub fn shared_by(&self, jobs: usize) -> (usize, usize) {
        const LEAST_SHARE: usize = 256 << 20;
        let jobs = jobs.min(self.limit / LEAST_SHARE).max(1);
        (jobs, self.limit / jobs)
    }

    /// What one task may use at a time, while every thread of the current pool runs one.
    pub fn per_task(&self) -> usize {
        self.for_tasks() / runtime::threads()
    }

    /// What all running tasks may use together.
    pub fn for_tasks(&self) -> usize {
        self.share(TASKS_PERCENT)
    }

    /// The longest that one record of text may be. Parsing one takes up to 30 times its length.
    pub fn longest_record(&self) -> usize {
        (self.limit / 60).clamp(4 << 20, 64 << 20)
    }

    /// What scratch data and the tasks at work may use together.
    pub fn for_work(&self) -> usize {
        self.share(SCRATCH_PERCENT + TASKS_PERCENT)
    }

    /// The memory limit under which one task may use this much.
    pub fn limit_for_task(&self, bytes: usize) -> usize {
        PROGRAM_BYTES + bytes.div_ceil(TASKS_PERCENT) * 100
    }

    /// Waits until there is room for a task that needs this much. One that needs more than there is runs alone.
    ///
    /// An admitted task must not wait for another task.
    pub fn admit(&self, bytes: usize) -> Admission<'_> {
        let bytes = bytes.min(self.for_tasks());
        let (admitted, signal) = &*self.admitted;
        let mut admitted = admitted.lock();
        signal.wait_while(&mut admitted, |admitted| *admitted + bytes > self.for_tasks());
        *admitted += bytes;
        Admission { budget: self, bytes }
    }

    /// What scratch data may hold beyond what it does.
    pub fn spare(&self) -> usize {
        self.for_scratch() - self.held.load(Ordering::Relaxed)
    }

    fn for_scratch(&self) -> usize {
        self.allotted.as_ref().map_or(self.share(SCRATCH_PERCENT), |allotted| allotted.bytes)
    }

    /// A budget whose scratch data has `bytes` of this one's to itself, if there is room.
    pub fn allot(&self, bytes: usize) -> Option<Self> {
        Some(Self { allotted: Some(self.reserve(bytes)?.into()), held: Arc::default(), ..self.clone() })
    }

    /// Sets aside some of the share of scratch data, if there is room.
    pub fn reserve(&self, bytes: usize) -> Option<Reservation> {
        let within = |held: usize| Some(held + bytes).filter(|total| *total <= self.for_scratch());
        self.held.try_update(Ordering::Relaxed, Ordering::Relaxed, within).ok()?;
        Some(Reservation { bytes, held: self.held.clone() })
    }
}

fn share_of(limit: usize, percent: usize) -> usize {
    (limit - PROGRAM_BYTES.min(limit / 4)) / 100 * percent
}

/// A task's admission, which ends when this is dropped.
pub struct Admission<'a> {
    budget: &'a Budget,
    bytes: usize,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let (admitted, signal) = &*self.budget.admitted;
        *admitted.lock() -= self.bytes;
        signal.notify_all();
    }
}

/// Memory that goes back to its [`Budget`] when this is dropped.
#[derive(Debug)]
pub struct Reservation {
    bytes: usize,
    held: Arc<AtomicUsize>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
