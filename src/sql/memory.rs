//! The memory that a query may use, and its temporary files past that.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};

/// The most sorted runs that are merged at once, which bounds what a merge holds.
const MERGE_FAN_IN: usize = 8;

pub fn runtime(bytes: usize) -> Result<Arc<RuntimeEnv>> {
    RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(Pool(FairSpillPool::new(bytes))))
        .with_max_temp_directory_size(u64::MAX)
        .with_max_spill_merge_fan_in(MERGE_FAN_IN)
        .build_arc()
}

/// A fair pool that never refuses a sort its first batch, nor the room to merge. In neither case has it anything to
/// spill, so a refusal would fail the query because its neighbours were quicker to fill the pool.
#[derive(Debug)]
struct Pool(FairSpillPool);

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.0.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.0.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.0.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.0.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let name = reservation.consumer().name();
        let is_sort = name.starts_with("ExternalSorter") || name.starts_with("SortPreservingMerge");
        if is_sort && (reservation.size() == 0 || name.contains("Merge")) {
            self.0.grow(reservation, additional);
            return Ok(());
        }
        self.0.try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
