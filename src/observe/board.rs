//! The daemon's side of observation. No setter waits on I/O, and readers hold a lock only to copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use sd_notify::NotifyState;
use tokio::sync::Notify;

use super::incidents::{Incident, Incidents};
use super::status::Phase;
use super::systemd::Systemd;
use super::trouble::{News, Trouble};
use super::{RegionBoard, lock, metrics};
use crate::config::Config;
use crate::failure::Failure;
use crate::lsn::Lsn;

/// However many clients wait, PostgreSQL is asked to flush no more often.
const FLUSH_PACE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub enum Role {
    /// With the failure of the last attempt.
    Connecting(Option<Failure>),
    Standby,
    Active,
    Stopping,
}

/// The primary's WAL position and the slot's, at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub flushed: Lsn,
    pub restart: Lsn,
    pub confirmed: Lsn,
    pub at: SystemTime,
}

#[derive(Clone, Debug, Default)]
pub struct JournalState {
    pub bytes: u64,
    pub covers: Option<(Lsn, Lsn)>,
    pub oldest: Option<SystemTime>,
    pub trouble: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uncovered {
    pub table: String,
    pub failure: Failure,
    /// Changes are missed, so `/wait` fails too.
    pub blind: bool,
}

#[derive(Default)]
pub struct TableCounters {
    pub(super) rows: Counter,
    pub(super) keys: Counter,
}

impl TableCounters {
    pub fn add(&self, rows: u64, keys: u64) {
        self.rows.inc_by(rows);
        self.keys.inc_by(keys);
    }
}

pub struct Board {
    state: Mutex<State>,
    received: AtomicU64,
    /// The highest position that a `/wait` has asked for since `wanted` last resolved.
    wanted: AtomicU64,
    asked: Notify,
    systemd: Systemd,
    pub(super) started: SystemTime,
    pub(super) incidents: Arc<Incidents>,
    pub(super) gaps: Counter,
    pub(super) postgres_errors: Counter,
    pub(super) fence_waits: Histogram,
}

struct State {
    view: View,
    postgres: Trouble,
    journal: Trouble,
    next_flush: Instant,
}

/// What readers copy; its large parts are shared.
#[derive(Clone)]
pub(super) struct View {
    pub config: Arc<Config>,
    pub phase: Phase,
    pub postgres_trouble: Option<Failure>,
    pub system_id: Option<u64>,
    pub beat: Instant,
    pub sample: Option<Sample>,
    pub journal: JournalState,
    pub uncovered: Arc<[Uncovered]>,
    pub synchronous: bool,
    pub regions: Arc<BTreeMap<String, Arc<RegionBoard>>>,
    pub tables: Arc<BTreeMap<String, Arc<TableCounters>>>,
}

impl View {
    pub fn blind(&self) -> Option<&Failure> {
        self.uncovered.iter().find(|fault| fault.blind).map(|fault| &fault.failure)
    }
}

impl Board {
    pub fn new(config: Arc<Config>) -> Arc<Self> {
        let now = Instant::now();
        let view = View {
            config: config.clone(),
            phase: Phase::Connecting,
            postgres_trouble: None,
            system_id: None,
            beat: now,
            sample: None,
            journal: JournalState::default(),
            uncovered: Arc::default(),
            synchronous: false,
            regions: Arc::default(),
            tables: Arc::default(),
        };
        let board = Self {
            state: Mutex::new(State {
                view,
                postgres: Trouble::default(),
                journal: Trouble::default(),
                next_flush: now,
            }),
            received: AtomicU64::new(0),
            wanted: AtomicU64::new(0),
            asked: Notify::new(),
            systemd: Systemd::from_environment(),
            started: SystemTime::now(),
            incidents: Arc::default(),
            gaps: Counter::default(),
            postgres_errors: Counter::default(),
            fence_waits: metrics::delay_histogram(),
        };
        board.reconfigure(config);
        Arc::new(board)
    }

    /// Keeps the counters of the regions and tables that stay.
    pub fn reconfigure(&self, config: Arc<Config>) {
        let view = &mut lock(&self.state).view;
        let regions = config.regions.iter().map(|region| (region.name.clone(), self.region_in(view, &region.name)));
        view.regions = Arc::new(regions.collect());
        let mut tables = BTreeMap::clone(&view.tables);
        for former in &view.config.tables {
            tables.remove(&former.name.to_string());
        }
        for name in config.tables.iter().map(|table| table.name.to_string()) {
            let counters = view.tables.get(&name).cloned().unwrap_or_default();
            tables.insert(name, counters);
        }
        view.tables = Arc::new(tables);
        view.config = config;
    }

    pub fn set_role(&self, role: Role) {
        let (phase, failure) = match role {
            Role::Connecting(failure) => (Phase::Connecting, failure),
            Role::Standby => (Phase::Standby, None),
            Role::Active => (Phase::Active, None),
            Role::Stopping => (Phase::Stopping, None),
        };
        self.postgres_errors.inc_by(failure.is_some().into());
        let mut state = lock(&self.state);
        // Trouble lasts through further attempts, until one succeeds.
        let news = if failure.is_some() || phase.is_ready() { state.postgres.update(failure) } else { News::Nothing };
        state.view.postgres_trouble = state.postgres.failure().cloned();
        let former = std::mem::replace(&mut state.view.phase, phase);
        if phase == Phase::Standby && former != phase {
            state.view.regions.values().for_each(|region| region.stand_by());
            (state.view.sample, state.view.uncovered) = Default::default();
            self.set_received(Lsn::ZERO);
        }
        drop(state);
        news.tell("PostgreSQL", None, &self.incidents);
        if former != phase {
            tracing::info!("{}", phase.describe());
            self.systemd.tell(NotifyState::Status(phase.describe()));
            match phase {
                Phase::Active | Phase::Standby => self.systemd.tell(NotifyState::Ready),
                Phase::Stopping => self.systemd.tell(NotifyState::Stopping),
                Phase::Connecting | Phase::Absent => {}
            }
        }
    }

    pub fn set_system_id(&self, id: u64) {
        lock(&self.state).view.system_id = Some(id);
    }

    /// Each second, from the delete path's thread: `/healthz` and the watchdog follow it.
    pub fn beat(&self) {
        let view = &mut lock(&self.state).view;
        view.beat = Instant::now();
        for region in view.regions.values() {
            // A standby's time without samples is no lag.
            if view.phase == Phase::Standby { region.restart_lag() } else { region.record_history() }
        }
        self.systemd.tell(NotifyState::Watchdog);
    }

    /// About twice a second while active.
    pub fn sample(&self, sample: Sample) {
        let view = &mut lock(&self.state).view;
        view.sample = Some(sample);
        view.regions.values().for_each(|region| region.sample(sample));
    }

    pub fn set_received(&self, lsn: Lsn) {
        self.received.store(lsn.0, Ordering::Relaxed);
    }

    pub fn set_journal(&self, journal: JournalState) {
        let mut state = lock(&self.state);
        let news = state.journal.update(journal.trouble.clone());
        state.view.journal = journal;
        drop(state);
        news.tell("the journal", None, &self.incidents);
    }

    pub fn set_uncovered(&self, faults: Vec<Uncovered>) {
        let mut state = lock(&self.state);
        let former = std::mem::replace(&mut state.view.uncovered, faults.as_slice().into());
        let blind = state.view.blind().is_some();
        state.view.regions.values().for_each(|region| region.settled().blind = blind);
        drop(state);
        for Uncovered { table, failure, .. } in faults.iter().filter(|fault| !former.contains(fault)) {
            let news = format!("{table} is not covered: {}", failure.cause);
            tracing::warn!(fix = failure.fix, "{news}");
            self.incidents.keep(Incident::Trouble, None, news);
        }
        let mut mended: Vec<_> = former.iter().map(|fault| &fault.table).collect();
        mended.retain(|table| faults.iter().all(|fault| fault.table != **table));
        mended.dedup();
        for table in mended {
            let news = format!("{table} is covered again");
            tracing::info!("{news}");
            self.incidents.keep(Incident::Recovery, None, news);
        }
    }

    /// Why some table's changes are missed, if they are.
    pub fn blind(&self) -> Option<String> {
        lock(&self.state).view.blind().map(|failure| failure.cause.clone())
    }

    /// Whether `synchronous_standby_names` matches us.
    pub fn set_synchronous(&self, counted: bool) {
        lock(&self.state).view.synchronous = counted;
    }

    pub fn incident(&self, kind: Incident, region: Option<&str>, cause: &str) {
        tracing::warn!(region, "{}: {cause}", kind.name());
        self.incidents.keep(kind, region, cause.to_owned());
        match (kind, region) {
            (Incident::Gap, _) => _ = self.gaps.inc(),
            (Incident::Rollback, Some(region)) => _ = self.region(region).counters.rollbacks.inc(),
            _ => {}
        }
    }

    /// For a commit that the first snapshot did not show.
    pub fn fence_waited(&self, wait: Duration) {
        self.fence_waits.observe(wait.as_secs_f64());
    }

    pub fn table(&self, name: &str) -> Arc<TableCounters> {
        Arc::make_mut(&mut lock(&self.state).view.tables).entry(name.to_owned()).or_default().clone()
    }

    /// A region that the configuration does not name is shown nowhere, so `reconfigure` comes first.
    pub fn region(&self, name: &str) -> Arc<RegionBoard> {
        self.region_in(&lock(&self.state).view, name)
    }

    fn region_in(&self, view: &View, name: &str) -> Arc<RegionBoard> {
        let new = || Arc::new(RegionBoard::new(name, view.blind().is_some(), self.incidents.clone()));
        view.regions.get(name).cloned().unwrap_or_else(new)
    }

    /// Resolves when a `/wait` needs a position beyond `received`. It is any client's word, and can lie beyond the
    /// end of the WAL while hiding a lower one that does not. Safe to cancel.
    pub async fn wanted(&self) -> Lsn {
        while self.wanted.load(Ordering::Relaxed) <= self.received().0 {
            self.asked.notified().await;
        }
        let next_flush = lock(&self.state).next_flush;
        tokio::time::sleep_until(next_flush.into()).await;
        lock(&self.state).next_flush = Instant::now() + FLUSH_PACE;
        Lsn(self.wanted.swap(0, Ordering::Relaxed))
    }

    pub(super) fn want(&self, lsn: Lsn) {
        if lsn > self.received() && self.wanted.fetch_max(lsn.0, Ordering::Relaxed) < lsn.0 {
            self.asked.notify_one();
        }
    }

    pub(super) fn received(&self) -> Lsn {
        Lsn(self.received.load(Ordering::Relaxed))
    }

    pub(super) fn view(&self) -> View {
        lock(&self.state).view.clone()
    }
}
