//! The lease protocol: claim, load, and store only if no delete came in between.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::entry::{self, Entry};
use super::flights::{Flight, Outcome, Tick};
use super::place::occupy;
use super::store::Store;
use super::{Cache, Error};

const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(20);
/// Every hit on a key that is due asks for a refresh, so one that did not land is not repeated at once.
const REFRESH_REST: Duration = Duration::from_millis(250);

/// The work on one key, in a task of its own so that no caller's cancellation ends it.
pub(super) struct Fill {
    cache: Cache,
    flight: Flight,
}

enum Claim<T> {
    Held(Vec<u8>),
    /// Another process has filled the key.
    Filled(T, Outcome),
    /// Redis failed, or the holder is taking too long.
    Unheld,
}

struct Loaded<T> {
    value: T,
    began: Tick,
    took: Duration,
}

impl Fill {
    pub fn new(cache: Cache, flight: Flight) -> Self {
        Self { cache, flight }
    }

    pub async fn lead<T, E, Fut>(self, trusted: bool, load: impl FnOnce() -> Fut) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned,
        E: Send + Sync + 'static,
        Fut: Future<Output = Result<T, E>>,
    {
        let lease = match if trusted { self.claim().await } else { Claim::Unheld } {
            Claim::Held(lease) => Some(lease),
            Claim::Unheld => None,
            Claim::Filled(value, outcome) => {
                self.flight.conclude(outcome);
                return Ok(value);
            }
        };
        let loaded = tokio::select! {
            biased;
            loaded = AssertUnwindSafe(self.load(None, load)).catch_unwind() => loaded,
            never = self.renew(lease.as_deref()) => match never {},
        };
        let concluded = match loaded {
            Ok(loaded) => Ok(self.conclude(lease.as_deref(), loaded).await),
            Err(panic) => Err(panic),
        };
        if let Some(lease) = lease.filter(|_| !matches!(concluded, Ok((_, true)))) {
            // Lets the next in line try at once. If this fails, the lease runs out.
            let _ = self.store().swap(&self.flight.key, &lease, &lease, Duration::ZERO).await;
        }
        concluded.unwrap_or_else(|panic| resume_unwind(panic)).0
    }

    /// Lands only on the entry that was read before the load, so it cannot undo a delete.
    pub async fn refresh<T, E, Fut>(self, stamp: Vec<u8>, load: impl FnOnce() -> Fut)
    where
        T: Serialize,
        E: Send + Sync + 'static,
        Fut: Future<Output = Result<T, E>>,
    {
        // A reader that is waiting has the better claim to a place.
        let landed = match self.cache.shared.loads.clone().try_acquire_owned() {
            Ok(place) if self.still_holds(&stamp).await => {
                let loaded = self.load(Some(place), load).await;
                self.conclude(Some(&stamp), loaded).await.1
            }
            _ => {
                self.flight.conclude(Outcome::Void);
                false
            }
        };
        if !landed {
            sleep(REFRESH_REST).await;
        }
    }

    /// The hit that asked for the refresh may be older than another refresh.
    async fn still_holds(&self, stamp: &[u8]) -> bool {
        let Some(session) = self.store().session() else { return false };
        self.store().read(&session, &self.flight.key).await.is_some_and(|stored| stored.starts_with(stamp))
    }

    async fn claim<T: DeserializeOwned>(&self) -> Claim<T> {
        let (key, lease) = (&self.flight.key, entry::lease());
        let (began, mut pause) = (Instant::now(), FIRST_POLL);
        loop {
            let asked = Tick::now();
            let stored = match self.store().claim(key, &lease).await {
                Ok(None) => return Claim::Held(lease),
                Ok(Some(stored)) => Bytes::from(stored),
                Err(failure) if failure.has_code("WRONGTYPE") => break,
                Err(_) => return Claim::Unheld,
            };
            match Entry::parse(&stored) {
                Some(Entry::Lease) if began.elapsed() >= self.cache.shared.options.lease_wait => return Claim::Unheld,
                Some(Entry::Lease) => sleep(pause).await,
                Some(Entry::Value(entry)) => {
                    let Ok(value) = serde_json::from_slice(entry.json) else { break };
                    let json = stored.slice_ref(entry.json);
                    return Claim::Filled(value, Outcome::Value { json, loaded: None, confirmed: Some(asked) });
                }
                None => break,
            }
            pause = SLOWEST_POLL.min(pause * 2);
        }
        // The key holds garbage, which might never expire.
        self.store().seize(key, &lease).await.map_or(Claim::Unheld, |()| Claim::Held(lease))
    }

    async fn renew(&self, lease: Option<&[u8]>) -> std::convert::Infallible {
        let ttl = self.cache.shared.options.lease;
        if let Some(lease) = lease {
            sleep(ttl / 3).await;
            while self.store().swap(&self.flight.key, lease, lease, ttl).await != Ok(false) {
                sleep(ttl / 3).await;
            }
        }
        std::future::pending().await
    }

    async fn load<T, E, Fut>(
        &self,
        place: Option<OwnedSemaphorePermit>,
        load: impl FnOnce() -> Fut,
    ) -> Result<Loaded<T>, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        let shared = &self.cache.shared;
        let loading = async {
            let place = match place {
                Some(place) => place,
                None => shared.loads.clone().acquire_owned().await.expect("the semaphore is never closed"),
            };
            shared.counters.loads.add();
            let (began, started) = (Tick::now(), Instant::now());
            let value = occupy(place, load()).await.map_err(|error| Error::Load(Arc::new(error)))?;
            Ok(Loaded { value, began, took: started.elapsed() })
        };
        timeout(shared.options.load_timeout, loading).await.unwrap_or(Err(Error::TimedOut))
    }

    /// Stores the value if the key still starts with `stamp`, tells the followers, and says whether it landed.
    async fn conclude<T: Serialize, E: Send + Sync + 'static>(
        &self,
        stamp: Option<&[u8]>,
        loaded: Result<Loaded<T>, Error<E>>,
    ) -> (Result<T, Error<E>>, bool) {
        let outcome = match loaded.as_ref().map(|it| (encode(&it.value), it.began, it.took)).map_err(Outcome::from) {
            Ok((Some(json), began, took)) => {
                Outcome::Value { confirmed: self.land(stamp, &json, took).await, loaded: Some(began), json }
            }
            Ok((None, ..)) => Outcome::Void,
            Err(outcome) => outcome,
        };
        let landed = matches!(outcome, Outcome::Value { confirmed: Some(_), .. });
        self.flight.conclude(outcome);
        (loaded.map(|loaded| loaded.value), landed)
    }

    /// A moment before the fill was sent, if it landed.
    async fn land(&self, stamp: Option<&[u8]>, json: &[u8], took: Duration) -> Option<Tick> {
        let (stamp, (fresh_for, stale_for)) = (stamp?, self.lifetime(json));
        let (entry, asked) = (entry::value(json, fresh_for, took), Tick::now());
        let landed = self.store().swap(&self.flight.key, stamp, &entry, fresh_for.saturating_add(stale_for)).await;
        (landed == Ok(true)).then(|| {
            self.cache.shared.counters.fills.add();
            asked
        })
    }

    fn lifetime(&self, json: &[u8]) -> (Duration, Duration) {
        let options = &self.cache.shared.options;
        let (ttl, stale_for) = match json {
            b"null" => (self.cache.ttl.min(options.miss_ttl), Duration::ZERO),
            _ => (self.cache.ttl, options.serve_stale),
        };
        (ttl.saturating_sub(ttl.mul_f64(options.jitter * fastrand::f64())), stale_for)
    }

    fn store(&self) -> &Store {
        &self.cache.shared.store
    }
}

fn encode<T: Serialize>(value: &T) -> Option<Bytes> {
    let json = serde_json::to_vec(value);
    // The error's own text could quote the value.
    json.inspect_err(|_| tracing::warn!("a {} has no JSON form, so it is not cached", std::any::type_name::<T>()))
        .ok()
        .map(Bytes::from)
}
