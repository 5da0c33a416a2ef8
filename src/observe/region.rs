//! One region's part of the board. What a lane sets for every commit is atomic.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::Notify;

use super::incidents::Incidents;
use super::lag::Lag;
use super::status::Point;
use super::trouble::Trouble;
use super::{Sample, lock, metrics};
use crate::failure::Failure;
use crate::lsn::Lsn;

/// Seconds that the page's charts show.
const HISTORY: usize = 120;

/// Why a key is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Before its commit is readable.
    Early,
    First,
    Sweep,
}

pub struct RegionBoard {
    name: String,
    incidents: Arc<Incidents>,
    deleted: AtomicU64,
    swept: AtomicU64,
    /// The lowest position that a `/wait` needs, so that other commits wake nobody.
    awaited: AtomicU64,
    reached: Notify,
    state: Mutex<State>,
    pub(super) counters: Counters,
}

pub(super) struct Counters {
    /// By `Pass`.
    pub sent: [Counter; 3],
    pub removed: [Counter; 3],
    pub redis_errors: Counter,
    pub replica_errors: Counter,
    pub rollbacks: Counter,
    pub purges: Counter,
    pub purged_keys: Counter,
    pub delay: Histogram,
}

pub(super) struct State {
    pub lag: Lag,
    pub redis: Trouble,
    pub replicas: Trouble,
    pub purge_owed: Option<String>,
    pub blind: bool,
    pub history: VecDeque<Point>,
    sent_at_last_beat: u64,
}

impl RegionBoard {
    pub(super) fn new(name: &str, blind: bool, incidents: Arc<Incidents>) -> Self {
        Self {
            name: name.to_owned(),
            incidents,
            deleted: AtomicU64::new(0),
            swept: AtomicU64::new(0),
            awaited: AtomicU64::new(u64::MAX),
            reached: Notify::new(),
            state: Mutex::new(State {
                lag: Lag::new(Instant::now()),
                redis: Trouble::default(),
                replicas: Trouble::default(),
                purge_owed: None,
                blind,
                history: VecDeque::new(),
                sent_at_last_beat: 0,
            }),
            counters: Counters {
                sent: Default::default(),
                removed: Default::default(),
                redis_errors: Counter::default(),
                replica_errors: Counter::default(),
                rollbacks: Counter::default(),
                purges: Counter::default(),
                purged_keys: Counter::default(),
                delay: metrics::delay_histogram(),
            },
        }
    }

    /// Both can go back. `deleted` is held while a purge is owed.
    pub fn set_positions(&self, deleted: Lsn, swept: Lsn) {
        self.swept.store(swept.0, Ordering::Relaxed);
        self.deleted.store(deleted.0, Ordering::SeqCst);
        if deleted.0 >= self.awaited.load(Ordering::SeqCst) {
            self.awaited.store(u64::MAX, Ordering::SeqCst);
            self.reached.notify_waiters();
        }
    }

    pub fn set_trouble(&self, trouble: Option<Failure>) {
        self.counters.redis_errors.inc_by(trouble.is_some().into());
        let news = lock(&self.state).redis.update(trouble);
        news.tell("Redis", Some(&self.name), &self.incidents);
    }

    pub fn set_replica_trouble(&self, trouble: Option<Failure>) {
        self.counters.replica_errors.inc_by(trouble.is_some().into());
        let news = lock(&self.state).replicas.update(trouble);
        news.tell("a PostgreSQL replica", Some(&self.name), &self.incidents);
    }

    pub fn set_purge_owed(&self, cause: Option<String>) {
        self.settled().purge_owed = cause;
    }

    pub fn purged(&self, removed: u64) {
        self.counters.purged_keys.inc_by(removed);
    }

    pub fn purge_finished(&self) {
        self.counters.purges.inc();
    }

    pub fn sent(&self, pass: Pass, keys: u64, removed: u64) {
        self.counters.sent[pass as usize].inc_by(keys);
        self.counters.removed[pass as usize].inc_by(removed);
    }

    pub fn delay(&self, commit_to_delete: Duration) {
        self.counters.delay.observe(commit_to_delete.as_secs_f64());
    }

    /// The time of the latest sample that `deleted` has passed while nothing was blind or owed.
    pub fn fresh_at(&self) -> Option<SystemTime> {
        self.settled().lag.fresh_at()
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn deleted(&self) -> Lsn {
        Lsn(self.deleted.load(Ordering::SeqCst))
    }

    pub(super) fn swept(&self) -> Lsn {
        Lsn(self.swept.load(Ordering::Relaxed))
    }

    /// The state, with its samples held against the present `deleted`.
    pub(super) fn settled(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let sound = !state.blind && state.purge_owed.is_none();
        state.lag.settle(self.deleted(), sound);
        state
    }

    pub(super) fn sample(&self, sample: Sample) {
        self.settled().lag.sample(sample.flushed, sample.at, Instant::now());
    }

    /// Another instance has the region now, so what this one knew of it no longer holds.
    pub(super) fn stand_by(&self) {
        self.restart_lag();
        let mut state = lock(&self.state);
        (state.redis, state.replicas, state.purge_owed) = Default::default();
        state.history.clear();
        self.deleted.store(0, Ordering::SeqCst);
        self.swept.store(0, Ordering::Relaxed);
    }

    pub(super) fn restart_lag(&self) {
        lock(&self.state).lag = Lag::new(Instant::now());
    }

    pub(super) fn record_history(&self) {
        let sent = self.counters.sent[Pass::First as usize].get();
        let mut state = self.settled();
        let keys = sent - std::mem::replace(&mut state.sent_at_last_beat, sent);
        let point = Point { lag_seconds: super::status::seconds(state.lag.at(Instant::now())), keys };
        if state.history.len() == HISTORY {
            state.history.pop_front();
        }
        state.history.push_back(point);
    }

    pub(super) async fn reach(&self, lsn: Lsn) {
        loop {
            // Listen, then register, then look: a move in between is seen one way or the other.
            let woken = self.reached.notified();
            self.awaited.fetch_min(lsn.0, Ordering::SeqCst);
            if self.deleted() >= lsn {
                return;
            }
            woken.await;
        }
    }
}
