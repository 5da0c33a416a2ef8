//! The library's settings.

use std::time::Duration;

use tokio::sync::Semaphore;

use crate::failure::{Failure, Result};
use crate::marker;

/// Settings for [`Cache::connect`](super::Cache::connect). Start from `..Options::default()`.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long a value is fresh. Default: 5 minutes.
    pub ttl: Duration,
    /// The same for a value that serializes to `null`, if that is shorter. Default: 10 seconds.
    pub miss_ttl: Duration,
    /// Each TTL is cut by a random share up to this, so that keys filled together do not expire together.
    /// Default: 0.1.
    pub jitter: f64,
    /// How eagerly a value is refreshed before it expires; 0 is never. Default: 1.
    pub beta: f64,
    /// How long past its expiry a value is still served while it refreshes. A deleted value never is.
    /// Default: zero.
    pub serve_stale: Duration,
    /// How long a lease outlives a holder that died. A live holder renews it. Default: 1 second.
    pub lease: Duration,
    /// How long to wait for another process's lease before loading without filling. Default: 2 seconds.
    pub lease_wait: Duration,
    /// Loads that may run at once; the rest queue. A loader does not count while its own read of another key
    /// waits for a load. Default: 32.
    pub max_loads: usize,
    /// How long a load may take, its time in the queue included. Default: 30 seconds.
    pub load_timeout: Duration,
    /// How long Redis may be silent before reads go to the loader. Default: 500 milliseconds.
    pub redis_timeout: Duration,
    /// The size of the in-process cache, which Redis's client tracking keeps right. Default: 0, which is off.
    pub local_bytes: u64,
    /// Bypasses the cache while the daemon is behind. Default: none.
    pub staleness: Option<Staleness>,
}

/// A bound on how far behind the daemon may be for cached values to be served.
#[derive(Clone, Debug)]
pub struct Staleness {
    /// This region's marker, as `pgsqueal status` shows it.
    pub marker: String,
    /// The marker is written and read about once a second, and judged by this host's clock: allow a few seconds.
    pub bound: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(300),
            miss_ttl: Duration::from_secs(10),
            jitter: 0.1,
            beta: 1.0,
            serve_stale: Duration::ZERO,
            lease: Duration::from_secs(1),
            lease_wait: Duration::from_secs(2),
            max_loads: 32,
            load_timeout: Duration::from_secs(30),
            redis_timeout: Duration::from_millis(500),
            local_bytes: 0,
            staleness: None,
        }
    }
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        const DAY: Duration = Duration::from_secs(86_400);
        let sane = |time| (Duration::from_millis(1)..=DAY).contains(&time);
        let staleness = self.staleness.as_ref();
        let demands = [
            (!self.ttl.is_zero() && !self.miss_ttl.is_zero(), "`ttl` and `miss_ttl` must not be zero"),
            ((0.0..1.0).contains(&self.jitter), "`jitter` must be at least 0 and below 1"),
            (self.beta.is_finite() && self.beta >= 0.0, "`beta` must be 0 or more"),
            (sane(self.lease), "`lease` must be between a millisecond and a day"),
            (sane(self.redis_timeout), "`redis_timeout` must be between a millisecond and a day"),
            (!self.load_timeout.is_zero(), "`load_timeout` must not be zero"),
            ((1..=Semaphore::MAX_PERMITS).contains(&self.max_loads), "`max_loads` must be a count of at least 1"),
            (staleness.is_none_or(|it| !it.bound.is_zero()), "`staleness.bound` must not be zero"),
            (
                staleness.is_none_or(|it| it.marker.starts_with(marker::PREFIX)),
                "`staleness.marker` must be the name that `pgsqueal status` shows for this region",
            ),
        ];
        demands.into_iter().find(|(met, _)| !met).map_or(Ok(()), |(_, demand)| Err(Failure::usage(demand)))
    }
}
