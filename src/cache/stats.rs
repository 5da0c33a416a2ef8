//! What the library counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each read is one of a local hit, a Redis hit and a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads served from the in-process cache.
    pub local_hits: u64,
    /// Reads served by one GET.
    pub redis_hits: u64,
    /// Reads that had to load, or to wait for a load.
    pub misses: u64,
    /// Calls of a loader, refreshes included.
    pub loads: u64,
    /// Loads whose value was stored.
    pub fills: u64,
}

#[derive(Default)]
pub(super) struct Counters {
    pub local_hits: Counter,
    pub redis_hits: Counter,
    pub misses: Counter,
    pub loads: Counter,
    pub fills: Counter,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Counters {
    pub fn read(&self) -> Stats {
        Stats {
            local_hits: self.local_hits.0.load(Relaxed),
            redis_hits: self.redis_hits.0.load(Relaxed),
            misses: self.misses.0.load(Relaxed),
            loads: self.loads.0.load(Relaxed),
            fills: self.fills.0.load(Relaxed),
        }
    }
}
