//! How many bytes may be in flight to or from a store: enough to keep the link full, within the memory limit.
//!
//! A window grows by what the link moves in a little more than a round trip. Requests start in
//! order as bytes arrive, not as whole requests end, which spreads out their waits for a first byte.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Each takes a connection.
const MOST_REQUESTS: usize = 64;
/// A longer wait shows a slow link, which a larger window would not help.
const MOST_LATENCY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Window(Arc<Shared>);

#[derive(Clone, Copy)]
pub struct Limits {
    /// The size of the window before the link has shown its speed.
    pub least: usize,
    pub in_flight: usize,
    /// Of what has been read ahead, and not used yet.
    pub unused: usize,
    /// For how long, beyond its latency, the window should be able to keep the link busy.
    pub margin: Duration,
}

/// When the bytes of a request are needed.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Now,
    /// It waits behind those that are needed now, and while too much lies unused.
    Later,
}

struct Shared {
    limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    needed_now: VecDeque<Request>,
    needed_later: VecDeque<Request>,
    requests: usize,
    in_flight: usize,
    unused: usize,
    /// What the link has moved, and how long it was busy before `busy_since`.
    moved: usize,
    busy: Duration,
    busy_since: Option<Instant>,
    /// The shortest time that a request took to show progress.
    latency: Option<Duration>,
    /// Whether some thread is in [`Window::start_requests`].
    is_starting: bool,
}

struct Request {
    bytes: usize,
    start: Box<dyn FnOnce(Slot, Unused) + Send>,
}

impl Window {
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Shared { limits, state: Mutex::default() }))
    }

    /// Calls `start`, which must not block, once there is room for a request.
    pub fn enqueue(&self, bytes: usize, need: Need, start: impl FnOnce(Slot, Unused) + Send + 'static) {
        let request = Request { bytes, start: Box::new(start) };
        self.update(|state| match need {
            Need::Now => state.needed_now.push_back(request),
            Need::Later => state.needed_later.push_back(request),
        });
    }

    /// Waits until there is room for a request.
    pub async fn admit(&self, bytes: usize) -> Slot {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.enqueue(bytes, Need::Now, |slot, _| _ = sender.send(slot));
        receiver.await.expect("a window starts every request, and this one is borrowed")
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        change(&mut state);
        if !std::mem::replace(&mut state.is_starting, true) {
            drop(state);
            self.start_requests();
        }
    }

    fn start_requests(&self) {
        loop {
            let mut state = self.0.state.lock();
            let Some((Request { bytes, start }, unused)) = state.next(&self.0.limits) else {
                state.is_starting = false;
                return;
            };
            drop(state);
            let slot = Slot(Arc::new(Flight { window: self.clone(), left: bytes.into(), started: Instant::now() }));
            start(slot, Unused { window: self.clone(), bytes: unused });
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Window")
    }
}

impl State {
    fn size(&self, limits: &Limits) -> usize {
        let busy = self.busy + self.busy_since.map_or(Duration::ZERO, |since| since.elapsed());
        let horizon = limits.margin + self.latency.unwrap_or_default() * 3 / 2;
        let in_horizon = self.moved as f64 * horizon.div_duration_f64(busy.max(horizon));
        (limits.least + in_horizon as usize).min(limits.in_flight)
    }

    /// Takes the request that can start now, and says how much of it counts as unused.
    fn next(&mut self, limits: &Limits) -> Option<(Request, usize)> {
        let room = self.size(limits).saturating_sub(self.in_flight);
        let fits = |request: &mut Request| self.requests == 0 || request.bytes <= room && self.requests < MOST_REQUESTS;
        let (request, unused) = match self.needed_now.is_empty() {
            false => (self.needed_now.pop_front_if(fits)?, 0),
            true if self.unused >= limits.unused => return None,
            true => {
                let request = self.needed_later.pop_front_if(fits)?;
                let bytes = request.bytes;
                (request, bytes)
            }
        };
        self.requests += 1;
        self.in_flight += request.bytes;
        self.unused += unused;
        self.busy_since.get_or_insert_with(Instant::now);
        Some((request, unused))
    }
}

/// A request's place in its window, which ends when the last clone is dropped.
#[derive(Clone)]
pub struct Slot(Arc<Flight>);

struct Flight {
    window: Window,
    left: AtomicUsize,
    started: Instant,
}

impl Slot {
    /// Says that some of its bytes have crossed the link.
    pub fn advance(&self, bytes: usize) {
        let left = self.0.left.update(Relaxed, Relaxed, |left| left.saturating_sub(bytes));
        self.0.window.update(|state| {
            state.in_flight -= bytes.min(left);
            state.moved += bytes;
            state.latency = Some(state.latency.unwrap_or(MOST_LATENCY).min(self.0.started.elapsed()));
        });
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let left = *self.left.get_mut();
        self.window.update(|state| {
            state.in_flight -= left;
            state.requests -= 1;
            if let Some(since) = state.busy_since.take_if(|_| state.requests == 0) {
                state.busy += since.elapsed();
            }
        });
    }
}

/// Counts bytes that were read ahead, until it is dropped.
pub struct Unused {
    window: Window,
    bytes: usize,
}

impl Drop for Unused {
    fn drop(&mut self) {
        self.window.update(|state| state.unused -= self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    const MIB: usize = 1 << 20;

    fn window(in_flight: usize, unused: usize) -> Window {
        Window::new(Limits { least: 16 * MIB, in_flight, unused, margin: Duration::from_secs(3600) })
    }

    /// Enqueues requests of these sizes in MiB, and tells of each one that starts by its position.
    fn enqueue(window: &Window, requests: &[(usize, Need)]) -> Receiver<(usize, Slot, Unused)> {
        let (sender, started) = channel();
        for (position, (size, need)) in requests.iter().enumerate() {
            let sender = sender.clone();
            window.enqueue(size * MIB, *need, move |slot, unused| _ = sender.send((position, slot, unused)));
        }
        started
    }

    #[test]
    fn a_request_starts_once_enough_bytes_have_arrived_and_what_is_needed_now_goes_first() {
        let started = enqueue(&window(8 * MIB, usize::MAX), &[(8, Need::Later), (4, Need::Later), (4, Need::Now)]);
        let (_, first, _) = started.try_recv().unwrap();
        first.advance(3 * MIB);
        assert!(started.try_recv().is_err());
        first.advance(MIB);
        let (position, _second, _) = started.try_recv().unwrap();
        assert_eq!(position, 2);
        assert!(started.try_recv().is_err());
        drop(first);
        assert_eq!(started.try_recv().unwrap().0, 1);
    }

    #[test]
    fn a_request_larger_than_the_window_goes_alone() {
        let started = enqueue(&window(MIB, usize::MAX), &[(8, Need::Now), (8, Need::Now)]);
        let first: Vec<_> = started.try_iter().collect();
        assert_eq!(first.len(), 1);
        drop(first);
        assert_eq!(started.try_iter().count(), 1);
    }

    #[test]
    fn reading_ahead_waits_until_what_it_has_read_is_used() {
        let window = window(usize::MAX, 4 * MIB);
        let started = enqueue(&window, &[(4, Need::Later), (4, Need::Later), (4, Need::Now)]);
        let (_, _, unused) = started.try_recv().unwrap();
        assert_eq!(started.try_iter().map(|(position, ..)| position).collect::<Vec<_>>(), [2]);
        drop(unused);
        assert_eq!(started.try_recv().unwrap().0, 1);
    }

    #[test]
    fn a_window_grows_with_what_the_link_moves_up_to_its_limit() {
        let started = enqueue(&window(100 * MIB, usize::MAX), &[(4, Need::Now); 200]);
        let mut sizes = Vec::new();
        for _ in 0..5 {
            let in_flight: Vec<_> = started.try_iter().collect();
            sizes.push(in_flight.len() * 4);
            in_flight.iter().for_each(|(_, slot, _)| slot.advance(4 * MIB));
        }
        assert_eq!(sizes, [16, 32, 64, 100, 100]);
    }
}
