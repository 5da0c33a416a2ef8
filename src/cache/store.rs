//! Redis as the library sees it: the protocol's commands, on a link that is checked and replaced in the background.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, FromRedisValue};
use tokio::sync::Notify;

use super::entry::{Entry, millis, unix_ms};
use super::local::Local;
use super::options::Options;
use crate::failure::{Failure, Result};
use crate::marker::Marker;
use crate::region::{Address, Link};
use crate::retry::Retry;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Stores ARGV[2] for ARGV[3] ms if the key's value starts with ARGV[1].
const SWAP: &str = "if redis.call('GETRANGE', KEYS[1], 0, #ARGV[1] - 1) ~= ARGV[1] then return 0 end \
                    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1";

pub(super) struct Store {
    address: Address,
    options: Options,
    session: RwLock<Option<Arc<Session>>>,
    /// Asks for a check ahead of its time.
    doubt: Arc<Notify>,
    /// The latest failed command since the last check.
    refusal: Mutex<Option<Failure>>,
    trouble: Mutex<Option<Failure>>,
    fresh_at_ms: AtomicU64,
}

/// The in-process cache lives and dies with the connections that track it.
pub(super) struct Session {
    link: Link,
    local: Option<Arc<Local>>,
    slot_moves: AtomicU64,
}

impl Session {
    pub fn recall(&self, key: &str) -> Option<Bytes> {
        self.local.as_ref()?.get(key.as_bytes())
    }

    async fn verify(&self) -> Result<()> {
        let moves = self.link.verify().await?;
        match &self.local {
            Some(local) if local.is_closed() => return Err(Failure::passing("a connection to Redis was lost")),
            // A slot's new owner does not know what we have read.
            Some(local) if self.slot_moves.swap(moves, Relaxed) != moves => local.forget_all(),
            _ => {}
        }
        Ok(())
    }
}

impl Store {
    pub async fn open(address: Address, options: Options) -> Arc<Self> {
        let (session, doubt, refusal, trouble, fresh_at_ms) = Default::default();
        let store = Arc::new(Self { address, options, session, doubt, refusal, trouble, fresh_at_ms });
        store.check().await;
        store
    }

    pub fn session(&self) -> Option<Arc<Session>> {
        self.session.read().unwrap().clone()
    }

    pub fn is_fresh(&self) -> bool {
        let bound = self.options.staleness.as_ref().map(|staleness| millis(staleness.bound));
        bound.is_none_or(|bound| unix_ms().saturating_sub(self.fresh_at_ms.load(Relaxed)) <= bound)
    }

    pub fn trouble(&self) -> Option<Failure> {
        self.trouble.lock().unwrap().clone().or_else(|| {
            let marker = &self.options.staleness.as_ref().filter(|_| !self.is_fresh())?.marker;
            let failure = Failure::passing(format!("the marker {marker} is missing or too old"));
            Some(failure.fix("see `pgsqueal status` for the daemon's state and the marker's name"))
        })
    }

    /// `None` for a key that is missing or cannot be read.
    pub async fn read(&self, session: &Session, key: &str) -> Option<Bytes> {
        let local = session.local.as_ref().map(|local| (local, local.ticket(key.as_bytes())));
        let stored = Bytes::from(self.noting(session.link.get(key).await).ok()??);
        if let Some((local, ticket)) = local
            && let Some(Entry::Value(_)) = Entry::parse(&stored)
        {
            local.keep(key.as_bytes(), stored.clone(), ticket);
        }
        Some(stored)
    }

    /// Takes the lease if the key is empty; otherwise returns what it holds.
    pub async fn claim(&self, key: &str, lease: &[u8]) -> Result<Option<Vec<u8>>> {
        self.run(key, self.set_lease(key, lease).arg("NX").arg("GET")).await
    }

    /// Takes the lease whatever the key holds. That can void another's fill, but never lets a stale one land.
    pub async fn seize(&self, key: &str, lease: &[u8]) -> Result<()> {
        self.run(key, &self.set_lease(key, lease)).await
    }

    /// Replaces the entry that starts with `stamp`, and tells whether it was still there.
    pub async fn swap(&self, key: &str, stamp: &[u8], entry: &[u8], ttl: Duration) -> Result<bool> {
        let ttl = millis(ttl).max(1);
        self.run(key, redis::cmd("EVAL").arg(SWAP).arg(1).arg(key).arg(stamp).arg(entry).arg(ttl)).await
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let deleted = self.run(key, redis::cmd("DEL").arg(key)).await;
        // Redis's own invalidation may follow the reply, too late for the caller's next read.
        if let Some(local) = self.session().as_ref().and_then(|session| session.local.as_ref()) {
            local.forget(key.as_bytes());
        }
        deleted
    }

    fn set_lease(&self, key: &str, lease: &[u8]) -> Cmd {
        redis::cmd("SET").arg(key).arg(lease).arg("PX").arg(millis(self.options.lease)).take()
    }

    async fn run<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T> {
        let Some(session) = self.session() else {
            return Err(self.trouble().unwrap_or_else(|| Failure::passing("connecting to Redis again")));
        };
        self.noting(session.link.run(key.as_bytes(), command).await)
    }

    fn noting<T>(&self, result: Result<T>) -> Result<T> {
        match &result {
            Err(failure) if failure.code.is_none() || failure.has_code("READONLY") => self.doubt.notify_one(),
            Err(failure) if !failure.has_code("WRONGTYPE") => *self.refusal.lock().unwrap() = Some(failure.clone()),
            _ => {}
        }
        result
    }

    pub async fn keep_up(self: Arc<Self>) {
        let period = self.options.staleness.as_ref().map_or(CHECK_EVERY, |it| CHECK_EVERY.min(it.bound / 4));
        let mut retry = Retry::default();
        loop {
            retry.wait().await;
            if self.check().await {
                retry.reset();
                let _ = tokio::time::timeout(period, self.doubt.notified()).await;
            }
        }
    }

    /// Tells whether the link is sound.
    async fn check(&self) -> bool {
        let checked = match self.session() {
            Some(session) if session.verify().await.is_ok() => {
                self.read_marker(&session).await;
                Ok(())
            }
            old => self.replace(old).await,
        };
        let sound = checked.is_ok();
        let now = checked.err().or(self.refusal.lock().unwrap().take());
        match (std::mem::replace(&mut *self.trouble.lock().unwrap(), now.clone()), now) {
            (None, Some(failure)) => tracing::warn!("reads go to the loader: {failure}"),
            (Some(_), None) => tracing::info!("the cache at {} works again", self.address),
            _ => {}
        }
        sound
    }

    /// A deposed primary gets no deletes, so it must not be read a moment longer. A cluster's nodes redirect by
    /// themselves, and those that work go on serving while one does not.
    async fn replace(&self, old: Option<Arc<Session>>) -> Result<()> {
        if let Some(old) = old {
            old.local.iter().for_each(|local| local.close());
            self.install(old.link.is_cluster().then_some(old));
        }
        let session = self.open_session().await.inspect_err(|_| self.install(None))?;
        let verified = session.verify().await;
        if verified.is_ok() || session.link.is_cluster() {
            self.read_marker(&session).await;
            self.install(Some(Arc::new(session)));
        }
        verified
    }

    fn install(&self, session: Option<Arc<Session>>) {
        // The old one may hold a large cache, which is freed outside the lock.
        let _old = std::mem::replace(&mut *self.session.write().unwrap(), session);
    }

    async fn open_session(&self) -> Result<Session> {
        let local = (self.options.local_bytes > 0).then(|| Arc::new(Local::new(self.options.local_bytes)));
        let doubt = self.doubt.clone();
        let tracker = local.clone().map(|local| {
            Arc::new(move |push| {
                local.hear(&push);
                if local.is_closed() {
                    doubt.notify_one();
                }
            }) as _
        });
        let link = Link::open(&self.address, self.options.redis_timeout, tracker).await?;
        Ok(Session { link, local, slot_moves: AtomicU64::default() })
    }

    /// Off the readers' path, so that a hit stays one round trip. If it fails, the last reading ages.
    async fn read_marker(&self, session: &Session) {
        let Some(staleness) = &self.options.staleness else { return };
        if let Ok(stored) = self.noting(session.link.get(&staleness.marker).await) {
            let marker = stored.and_then(|json| serde_json::from_slice::<Marker>(&json).ok());
            let fresh_at = marker.filter(|marker| marker.uncovered.is_none()).map_or(0, |marker| marker.fresh_at_ms);
            self.fresh_at_ms.store(fresh_at, Relaxed);
        }
    }
}
