//! How many like requests a store gets at once: more while that does not slow them, and fewer once they queue.
//!
//! A cloud makes any number of copies side by side. A small server that is given many serves its downloads late.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

const AT_ONCE: RangeInclusive<usize> = 4..=64;
/// A request that takes this many times as long as the quickest has queued.
const QUEUED: f64 = 1.5;

pub struct ConcurrencyLimit {
    permits: Semaphore,
    state: Mutex<State>,
}

struct State {
    limit: usize,
    quickest: Duration,
}

pub struct Turn<'a> {
    owner: &'a ConcurrencyLimit,
    permit: SemaphorePermit<'a>,
    started: Instant,
}

impl Default for ConcurrencyLimit {
    fn default() -> Self {
        let limit = *AT_ONCE.start();
        Self { permits: Semaphore::new(limit), state: State { limit, quickest: Duration::MAX }.into() }
    }
}

impl ConcurrencyLimit {
    pub async fn turn(&self) -> Turn<'_> {
        let permit = self.permits.acquire().await.expect("nothing closes the semaphore");
        Turn { owner: self, permit, started: Instant::now() }
    }
}

impl Turn<'_> {
    /// Ends the turn, and learns from how long it took.
    pub fn succeeded(self) {
        let took = self.started.elapsed();
        self.end_after(took);
    }

    fn end_after(self, took: Duration) {
        let mut state = self.owner.state.lock();
        state.quickest = state.quickest.min(took);
        let has_queued = took > state.quickest.mul_f64(QUEUED);
        if has_queued && state.limit > *AT_ONCE.start() {
            state.limit -= 1;
            self.permit.forget();
        } else if !has_queued && state.limit < *AT_ONCE.end() {
            state.limit += 1;
            self.owner.permits.add_permits(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::block_on;

    #[test]
    fn the_limit_rises_while_requests_are_quick_and_falls_while_they_queue() {
        let limit = ConcurrencyLimit::default();
        let after = |requests: usize, millis: u64| {
            (0..requests).for_each(|_| block_on(limit.turn()).end_after(Duration::from_millis(millis)));
            limit.permits.available_permits()
        };
        assert_eq!([after(10, 100), after(100, 140), after(10, 200), after(100, 200)], [14, 64, 54, 4]);
    }
}
