//! The threads that a command runs on, and the flag that cancels it.
//!
//! A [`Context`](crate::Context) owns a [`Runtime`]: one pool for the CPU and one for I/O. As with rayon and tokio
//! themselves, code finds it through the thread that it runs on, so every thread is started here.

use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::thread::{Scope, ScopedJoinHandle};

use crate::model::{Error, ErrorKind, Result};

/// Planning SQL and rendering macros both recurse deeply.
const STACK_BYTES: usize = 16 << 20;
/// Readers wait for each other, so a task that queued for a thread could wait for ever.
const MOST_IO_THREADS: usize = 1 << 16;
const NO_THREADS: &str = "the operating system refused to start a thread";

thread_local! {
    static CURRENT: RefCell<Weak<Pools>> = const { RefCell::new(Weak::new()) };
    static AVOIDS_CPU_POOL: Cell<bool> = const { Cell::new(false) };
}

/// For threads that belong to no runtime, such as those that Ballista starts.
static DEFAULT: OnceLock<Runtime> = OnceLock::new();

#[derive(Clone)]
pub struct Runtime(Arc<Pools>);

/// Each pool starts when it is first used.
struct Pools {
    threads: usize,
    cpu: OnceLock<rayon::ThreadPool>,
    io: OnceLock<tokio::runtime::Runtime>,
    is_cancelled: AtomicBool,
}

impl Drop for Pools {
    fn drop(&mut self) {
        // The last owner may be one of its own threads, which must not wait for itself.
        if let Some(io) = self.io.take() {
            io.shutdown_background();
        }
    }
}

impl Default for Runtime {
    fn default() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
    }
}

impl Runtime {
    /// With this many `threads` for the CPU.
    pub fn new(threads: usize) -> Self {
        let pools = Pools { threads, cpu: OnceLock::new(), io: OnceLock::new(), is_cancelled: AtomicBool::new(false) };
        Self(Arc::new(pools))
    }

    fn current() -> Self {
        CURRENT.with_borrow(Weak::upgrade).map_or_else(|| DEFAULT.get_or_init(Self::default).clone(), Self)
    }

    /// Makes it the runtime of the whole process, unless another already is.
    pub fn make_default(&self) {
        _ = DEFAULT.set(self.clone());
    }

    /// Runs `work` on this thread, with these pools.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Weak<Pools>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(CURRENT.replace(Arc::downgrade(&self.0)));
        work()
    }

    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    fn cpu(&self) -> &rayon::ThreadPool {
        self.0.cpu.get_or_init(|| {
            let pools = Arc::downgrade(&self.0);
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.0.threads);
            builder.start_handler(move |_| CURRENT.set(pools.clone())).build().expect(NO_THREADS)
        })
    }

    fn io(&self) -> &tokio::runtime::Runtime {
        self.0.io.get_or_init(|| {
            let pools = Arc::downgrade(&self.0);
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder
                .enable_all()
                .max_blocking_threads(MOST_IO_THREADS)
                .on_thread_start(move || CURRENT.set(pools.clone()))
                .build()
                .expect(NO_THREADS)
        })
    }
}

/// The size of the CPU pool.
pub fn threads() -> usize {
    Runtime::current().0.threads
}

/// Fails once the command has been cancelled. Storage asks before each read, and a transaction before it commits.
pub fn check_cancelled() -> Result<()> {
    match Runtime::current().0.is_cancelled.load(Relaxed) {
        true => Err(Error::new(ErrorKind::Cancelled, "the command was cancelled")),
        false => Ok(()),
    }
}

/// Runs `work` where rayon's parallel iterators use the CPU pool.
pub fn on_cpu_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    Runtime::current().cpu().install(work)
}

/// Whether this thread was started by [`spawn_waiting`].
pub fn avoids_cpu_pool() -> bool {
    AVOIDS_CPU_POOL.get()
}

/// Waits for a future that runs on the I/O pool. Not for use inside async code.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    Runtime::current().io().block_on(future)
}

/// Blocking work that is under way on the I/O pool.
pub struct IoTask<T>(mpsc::Receiver<T>);

impl<T> IoTask<T> {
    pub fn wait(self) -> Result<T> {
        self.0.recv().map_err(|_| Error::internal("a task panicked"))
    }
}

/// Starts blocking work on the I/O pool, which grows rather than let it queue behind other work.
pub fn spawn_io<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> IoTask<T> {
    let (sender, receiver) = mpsc::channel();
    Runtime::current().io().spawn_blocking(move || _ = sender.send(work()));
    IoTask(receiver)
}

/// Starts `work` on a thread of this runtime. A pool cannot run it, since it borrows.
pub fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let runtime = Runtime::current();
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
    builder.spawn_scoped(scope, move || runtime.enter(work)).expect(NO_THREADS)
}

/// Like [`spawn_scoped`], for work that mostly waits for a store. It does its own computing: it may hold memory that
/// every thread of the CPU pool is waiting for.
pub fn spawn_waiting<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    spawn_scoped(scope, || {
        AVOIDS_CPU_POOL.set(true);
        work()
    })
}

/// Waits for a thread, and passes on its panic.
pub fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_thread_belongs_to_the_runtime_that_started_it() {
        let runtime = Runtime::new(77);
        let on_io_pool = || block_on(async { tokio::spawn(async { threads() }).await.unwrap() });
        let on_scoped_thread = || std::thread::scope(|scope| joined(spawn_waiting(scope, threads)));
        let seen = runtime
            .enter(|| [on_cpu_pool(threads), spawn_io(threads).wait().unwrap(), on_io_pool(), on_scoped_thread()]);
        assert_eq!(seen, [77; 4]);
        assert_ne!(threads(), 77);
    }
}
