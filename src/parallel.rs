//! Working on parts in parallel, with their results in order: all at once, or as a reader takes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, sync_channel};

use parking_lot::Mutex;
use rayon::prelude::*;

use crate::model::{Error, Result};
use crate::runtime::{self, avoids_cpu_pool, on_cpu_pool};
use crate::storage::Budget;

/// The most that one item, such as a batch, is taken to weigh.
pub const ITEM_BYTES: usize = 4 << 20;
/// A store answers many small requests in the time of one.
pub const REQUESTS_AT_ONCE: usize = 48;

/// Runs tasks on all cores, starting them in order, and gives their results or the first failure in that order.
pub fn in_parallel<T: Send, R: Send>(
    tasks: impl IntoIterator<Item = T, IntoIter: Send>,
    run: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if avoids_cpu_pool() {
        return tasks.into_iter().map(run).collect();
    }
    let has_failed = AtomicBool::new(false);
    let tasks = tasks.into_iter().enumerate().take_while(|_| !has_failed.load(Relaxed));
    let run = |(index, task)| (index, run(task).inspect_err(|_| has_failed.store(true, Relaxed)));
    in_task_order(on_cpu_pool(|| tasks.par_bridge().map(run).collect()))
}

/// Like [`in_parallel`], for tasks that mostly wait for a store. They leave the CPU pool free, and run `at_once`.
pub fn while_waiting<T: Send, R: Send>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    at_once: usize,
    run: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let workers = at_once.min(tasks.len());
    let has_failed = AtomicBool::new(false);
    let tasks = Mutex::new(tasks.enumerate().take_while(|_| !has_failed.load(Relaxed)));
    let run = |(index, task)| (index, run(task).inspect_err(|_| has_failed.store(true, Relaxed)));
    let work = || std::iter::from_fn(|| tasks.lock().next()).map(run).collect::<Vec<_>>();
    in_task_order(std::thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| runtime::spawn_waiting(scope, work)).collect();
        workers.into_iter().flat_map(runtime::joined).collect()
    }))
}

/// Runs tasks that each make a request or two: many at a time if they wait for a remote store, and else on all cores.
pub fn for_each_request<T: Send, R: Send>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    is_remote: bool,
    run: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    match tasks.len() {
        0 | 1 => tasks.map(run).collect(),
        _ if is_remote => while_waiting(tasks, REQUESTS_AT_ONCE, run),
        _ => in_parallel(tasks, run),
    }
}

fn in_task_order<R>(mut results: Vec<(usize, Result<R>)>) -> Result<Vec<R>> {
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs two tasks, on two cores if they are free.
pub fn join<A: Send, B: Send>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B + Send) -> (A, B) {
    if avoids_cpu_pool() { (first(), second()) } else { on_cpu_pool(|| rayon::join(first, second)) }
}

/// Runs `waiting`, which mostly waits for a store, beside `work` on this thread.
pub fn alongside<A: Send, B>(waiting: impl FnOnce() -> A + Send, work: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let waiting = runtime::spawn_waiting(scope, waiting);
        let done = work();
        (runtime::joined(waiting), done)
    })
}

/// Hands over one item. It fails once nobody reads on, which ends the work.
pub type Emit<'a, T> = &'a dyn Fn(T) -> Result<()>;

/// What `work` emits for parts `0..parts`, in that order, up to the first error.
///
/// The workers run on the I/O pool, since they wait for the reader, who may need the CPU pool to make room.
pub fn in_order<T: Send + 'static>(
    parts: usize,
    budget: &Budget,
    work: impl Fn(usize, Emit<'_, T>) -> Result<()> + Send + Sync + 'static,
) -> impl Iterator<Item = Result<T>> + Send + 'static {
    let workers = runtime::threads().min(parts);
    let work = Arc::new(work);
    let items_ahead = (budget.per_task() / 4 / ITEM_BYTES).clamp(1, 16);
    // `None` ends a part.
    let start = |worker: usize| -> Receiver<Result<Option<T>>> {
        let (sender, receiver) = sync_channel(items_ahead);
        let work = work.clone();
        runtime::spawn_io(move || {
            let emit = |item| sender.send(Ok(Some(item))).map_err(|_| Error::internal("the reader has gone"));
            (worker..parts).step_by(workers).try_for_each(|part| sender.send(work(part, &emit).map(|()| None)).ok())
        });
        receiver
    };
    let receivers: Vec<_> = (0..workers).map(start).collect();
    let mut part = 0;
    std::iter::from_fn(move || {
        while part < parts {
            match receivers[part % workers].recv().unwrap_or_else(|_| Err(Error::internal("a reading thread panicked")))
            {
                Ok(Some(item)) => return Some(Ok(item)),
                Ok(None) => part += 1,
                Err(error) => {
                    part = parts;
                    return Some(Err(error));
                }
            }
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_order_and_stop_at_the_first_error() {
        let items: Vec<_> = in_order(9, &Budget::new(0), |part, emit| match part {
            7 => Err(Error::refused("bad part")),
            _ => (0..part).try_for_each(|item| emit((part, item))),
        })
        .collect();
        let before = (0..7).flat_map(|part| (0..part).map(move |item| Ok((part, item))));
        assert_eq!(items, before.chain([Err(Error::refused("bad part"))]).collect::<Vec<_>>());
    }
}
