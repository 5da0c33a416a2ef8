//! Cache-aside reads that a delete always beats, and that never stampede the database.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use pgsqueal::cache::{Cache, Options};
//!
//! # async fn load_name(id: u64) -> std::io::Result<Option<String>> { Ok(None) }
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let options = Options { ttl: Duration::from_secs(600), local_bytes: 64 << 20, ..Options::default() };
//! let cache = Cache::connect("redis://127.0.0.1:6379".parse()?, options).await?;
//!
//! let id = 42;
//! let name: Option<String> = cache.get(&format!("user:{id}"), move || load_name(id)).await?;
//!
//! // A writer that wants to read its own write, after the commit:
//! cache.invalidate(&format!("user:{id}")).await?;
//! # Ok(())
//! # }
//! ```
//!
//! A miss stores a lease under the key itself before it loads, and the fill lands only if the lease is still there.
//! So the daemon's DEL voids every fill that began before it, however slow. Values are stored as JSON behind a short
//! header, and all readers of a key must use that format; `docs/leases.md` describes it for other languages.

mod entry;
mod fill;
mod flights;
mod local;
mod options;
mod place;
mod stats;
mod store;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use self::entry::Entry;
use self::fill::Fill;
use self::flights::{Flights, Seat, Tick};
pub use self::options::{Options, Staleness};
use self::stats::Counters;
pub use self::stats::Stats;
use self::store::Store;
use crate::failure::Failure;
use crate::region::Address;

/// Why a read gave no value. Trouble with Redis is never one of the reasons.
#[derive(Debug, thiserror::Error)]
pub enum Error<E> {
    /// The loader's error, shared by all callers that waited for that load. It is not cached.
    #[error(transparent)]
    Load(Arc<E>),
    /// The load took longer than [`Options::load_timeout`], and was dropped.
    #[error("the load did not finish in time")]
    TimedOut,
}

/// A handle on one region's cache. Clones share their connections, loads and in-process cache.
#[derive(Clone)]
pub struct Cache {
    shared: Arc<Shared>,
    ttl: Duration,
}

struct Shared {
    options: Options,
    store: Arc<Store>,
    flights: Arc<Flights>,
    loads: Arc<Semaphore>,
    counters: Counters,
    upkeep: AbortHandle,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.upkeep.abort();
    }
}

/// A stored value, and the stamp to refresh it on if that is due.
struct Hit<T> {
    value: T,
    due: Option<Vec<u8>>,
}

impl Cache {
    /// Makes a first attempt to connect, and keeps connecting in the background for as long as the cache lives.
    ///
    /// Only bad `options` fail. An application can start while Redis is down; [`trouble`](Self::trouble) tells.
    pub async fn connect(address: Address, options: Options) -> Result<Self, Failure> {
        options.check()?;
        let store = Store::open(address, options.clone()).await;
        let upkeep = tokio::spawn(store.clone().keep_up()).abort_handle();
        let (loads, ttl) = (Arc::new(Semaphore::new(options.max_loads)), options.ttl);
        let shared = Shared { options, store, flights: Arc::default(), loads, counters: Counters::default(), upkeep };
        Ok(Self { shared: Arc::new(shared), ttl })
    }

    /// The same cache, filling with another time to live.
    #[must_use]
    pub fn with_ttl(&self, ttl: Duration) -> Self {
        Self { shared: self.shared.clone(), ttl }
    }

    /// The cached value, or else the one that `load` gives.
    ///
    /// `load` is called at most once, in a task of its own: it goes on if this call is cancelled, and after a hit it
    /// may run to refresh the key. It must read the database only once it is called, and not in a transaction that
    /// began earlier. A value that serializes to `null`, such as `None`, is kept for [`Options::miss_ttl`].
    ///
    /// # Panics
    ///
    /// If this call's own `load` panics. Callers that waited for it try again with theirs.
    pub async fn get<T, E, F, Fut>(&self, key: &str, load: F) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + Sync + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
    {
        // A local hit awaits nothing, and a loop of them would keep invalidations from being read.
        tokio::task::coop::consume_budget().await;
        let shared = &*self.shared;
        let mut arrived = None;
        loop {
            let trusted = shared.store.is_fresh();
            if trusted && let Some(hit) = self.look(key, arrived.is_none()).await {
                if let Some(stamp) = hit.due
                    && let Some(flight) = shared.flights.start_if_idle(key)
                {
                    tokio::spawn(Fill::new(self.clone(), flight).refresh(stamp, load));
                }
                return Ok(hit.value);
            }
            let arrived = *arrived.get_or_insert_with(|| {
                shared.counters.misses.add();
                Tick::now()
            });
            match shared.flights.join(key) {
                Seat::Leader(flight) => {
                    let fill = tokio::spawn(Fill::new(self.clone(), flight).lead(trusted, load));
                    return match place::step_aside(fill).await {
                        Ok(result) => result,
                        Err(ended) if ended.is_panic() => std::panic::resume_unwind(ended.into_panic()),
                        Err(_) => Err(Error::TimedOut),
                    };
                }
                Seat::Follower(follower) => {
                    if let Some(result) = place::step_aside(follower.result(arrived, trusted)).await {
                        return result;
                    }
                }
            }
        }
    }

    /// Deletes the key here and now, which also voids any fill under way. A writer calls it after its commit to read
    /// its own write. If it fails, the daemon still deletes the key.
    pub async fn invalidate(&self, key: &str) -> Result<(), Failure> {
        self.shared.store.delete(key).await
    }

    /// Why reads go to the loader, if they do: Redis is out of reach or refuses commands, or the daemon is behind.
    pub fn trouble(&self) -> Option<Failure> {
        self.shared.store.trouble()
    }

    /// Counts since [`connect`](Self::connect), over all clones.
    pub fn stats(&self) -> Stats {
        self.shared.counters.read()
    }

    /// A caller that looks again after waiting has been counted as a miss already.
    async fn look<T: DeserializeOwned>(&self, key: &str, first: bool) -> Option<Hit<T>> {
        let Shared { store, counters, .. } = &*self.shared;
        let session = store.session()?;
        let (hit, counter) = match session.recall(key).and_then(|stored| self.decode(&stored, true)) {
            Some(hit) => (hit, &counters.local_hits),
            None => (self.decode(&store.read(&session, key).await?, false)?, &counters.redis_hits),
        };
        if first {
            counter.add();
        }
        Some(hit)
    }

    fn decode<T: DeserializeOwned>(&self, stored: &[u8], local: bool) -> Option<Hit<T>> {
        let Entry::Value(entry) = Entry::parse(stored)? else { return None };
        let (options, now) = (&self.shared.options, entry::unix_ms());
        // Redis expires keys lazily, so its word that a copy has expired may come late.
        if local && now.saturating_sub(entry.fresh_until_ms) > entry::millis(options.serve_stale) {
            return None;
        }
        let value = serde_json::from_slice(entry.json).ok()?;
        Some(Hit { value, due: entry.is_due(now, options.beta, 1.0 - fastrand::f64()).then(|| entry.stamp.to_vec()) })
    }
}
