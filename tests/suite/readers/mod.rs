//! The readers' library, on each topology and beside the daemon.

mod daemon;
mod faults;
mod protocol;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use pgsqueal::cache::{Cache, Error, Options};
use pgsqueal::region::Address;
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::support::{
    App, ITEM_RULE, ITEM_TABLE, NO_SWEEP, Postgres, Proxy, Redis, fixture, fixture_with, holds_for, until,
};
use crate::topologies::servers::Servers;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

const LONG: Duration = Duration::from_secs(60);
/// Values of a `Row` that make its load fail or panic.
const FAILS: i64 = -1;
const PANICS: i64 = -2;

/// With so much patience that a busy machine changes no outcome.
fn options() -> Options {
    Options { lease: LONG, lease_wait: LONG, redis_timeout: LONG, ..Options::default() }
}

/// Stands for one process of an application.
fn connect(address: Address, options: Options) -> Cache {
    RUNTIME.block_on(Cache::connect(address, options)).unwrap()
}

/// A stand-in for the database. A load reads the value, and then stalls while the row is held.
#[derive(Clone)]
struct Row {
    key: String,
    value: Arc<Mutex<Option<i64>>>,
    held: watch::Sender<bool>,
    loads: Arc<AtomicUsize>,
}

struct Read(JoinHandle<Result<Option<i64>, Error<String>>>);

impl Row {
    /// With the value 1, under a key of its own.
    fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let key = format!("item:{}", NEXT.fetch_add(1, SeqCst));
        Self { key, value: Arc::new(Mutex::new(Some(1))), held: watch::Sender::new(false), loads: Arc::default() }
    }

    fn held() -> Self {
        let row = Self::new();
        row.hold();
        row
    }

    fn set(&self, value: impl Into<Option<i64>>) {
        *self.value.lock().unwrap() = value.into();
    }

    /// A commit, and then the daemon's delete.
    fn change(&self, servers: &Servers, value: i64) {
        self.set(value);
        servers.call::<()>(&["DEL", &self.key]);
    }

    fn hold(&self) {
        self.held.send_replace(true);
    }

    fn release(&self) {
        self.held.send_replace(false);
    }

    fn loads(&self) -> usize {
        self.loads.load(SeqCst)
    }

    #[track_caller]
    fn until_loads(&self, count: usize) {
        until(&format!("load {count} has read the row"), || self.loads() >= count);
    }

    fn stored(&self, servers: &Servers) -> String {
        servers.call::<Option<String>>(&["GET", &self.key]).unwrap_or_default()
    }

    async fn load(self) -> Result<Option<i64>, String> {
        let value = *self.value.lock().unwrap();
        self.loads.fetch_add(1, SeqCst);
        self.held.subscribe().wait_for(|held| !held).await.unwrap();
        match value {
            Some(FAILS) => Err("the database is down".into()),
            Some(PANICS) => panic!("a loader's bug, on purpose"),
            value => Ok(value),
        }
    }

    fn start(&self, cache: &Cache) -> Read {
        let (row, cache) = (self.clone(), cache.clone());
        Read(RUNTIME.spawn(async move { cache.get(&row.key.clone(), || row.load()).await }))
    }

    /// Returns once all of them have missed.
    fn start_many(&self, cache: &Cache, count: u64) -> Vec<Read> {
        let before = cache.stats().misses;
        let reads = (0..count).map(|_| self.start(cache)).collect();
        until("they have all missed", || cache.stats().misses == before + count);
        reads
    }

    #[track_caller]
    fn read(&self, cache: &Cache) -> i64 {
        self.start(cache).value()
    }

    #[track_caller]
    fn until_cached(&self, cache: &Cache) {
        let before = cache.stats().redis_hits;
        until("Redis serves the key", || self.read(cache) > 0 && cache.stats().redis_hits > before);
    }

    #[track_caller]
    fn until_local(&self, cache: &Cache) {
        let before = cache.stats().local_hits;
        until("the process has a copy", || self.read(cache) > 0 && cache.stats().local_hits > before);
    }
}

impl Read {
    #[track_caller]
    fn result(self) -> Result<Option<i64>, Error<String>> {
        until("the read ends", || self.0.is_finished());
        RUNTIME.block_on(self.0).unwrap()
    }

    #[track_caller]
    fn value(self) -> i64 {
        self.result().unwrap().unwrap()
    }
}

#[track_caller]
fn assert_all(reads: impl IntoIterator<Item = Read>, value: i64) {
    reads.into_iter().for_each(|read| assert_eq!(read.value(), value));
}
