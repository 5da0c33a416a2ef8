//! Writes checkpoints, and only then lets the slot be told.

use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::lane::Lane;
use super::shared::Shared;
use super::watermarks::Progress;
use crate::failure::Result;
use crate::lsn::Lsn;
use crate::observe::Incident;
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::connect::Sql;

const CONSIDER_EVERY: Duration = Duration::from_millis(500);
const REPORT_EVERY: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// WAL that holds no keys is given back in steps, so that our own writes do not keep an idle database busy.
const LARGE_STEP: u64 = 16 << 20;
const SMALL_STEP: u64 = 256 << 10;
const SMALL_STEP_EVERY: Duration = Duration::from_secs(3);

pub struct Ledger {
    shared: Rc<Shared>,
    lanes: Vec<Rc<Lane>>,
    sql: Rc<Sql>,
    /// What the table holds, and since when.
    stored: Mutex<(Checkpoint, Instant)>,
}

impl Ledger {
    pub fn new(shared: Rc<Shared>, lanes: Vec<Rc<Lane>>, sql: Rc<Sql>, stored: Checkpoint) -> Self {
        Self { shared, lanes, sql, stored: Mutex::new((stored, Instant::now())) }
    }

    pub async fn run(self: Rc<Self>) -> Result<()> {
        let mut reported_at: Option<Instant> = None;
        loop {
            let _ = timeout(CONSIDER_EVERY, self.shared.revised.notified()).await;
            match self.checkpoint().await {
                // The server refused the statement and keeps the session, so the deletes can go on.
                Err(failure) if failure.code.is_some() && !self.sql.is_closed() => {
                    if reported_at.is_none_or(|at| at.elapsed() > REPORT_EVERY) {
                        reported_at = Some(Instant::now());
                        let cause =
                            format!("the checkpoint cannot be written, so the slot stands still: {}", failure.cause);
                        self.shared.board.incident(Incident::Notice, None, &cause);
                    }
                }
                outcome => reported_at = outcome.map(|()| None)?,
            }
            sleep(SHORTEST_PAUSE).await;
        }
    }

    /// Writes a checkpoint if there is reason to.
    pub async fn checkpoint(&self) -> Result<()> {
        let (stored, written_at) = &mut *self.stored.lock().await;
        let shared = &self.shared;
        let swept: Vec<_> = self.lanes.iter().map(|lane| lane.swept()).collect();
        let confirmed = self.confirmable(&swept).max(stored.confirmed);
        let revision = shared.revision.get();
        if revision == shared.recorded_revision.get() && !self.moved_enough(stored, *written_at, confirmed) {
            return Ok(());
        }
        let name = |lane: &Lane| lane.region().name.clone();
        let mut next = Checkpoint {
            confirmed,
            swept: self.lanes.iter().map(|lane| name(lane)).zip(swept).collect(),
            regions: self.lanes.iter().map(|lane| (name(lane), lane.to_record())).collect(),
            fingerprints: shared.fingerprints.borrow().clone(),
            ..*stored
        };
        next.replace(stored, &self.sql, &shared.config.postgres.slot).await?;
        shared.counter.set(next.counter);
        shared.recorded_revision.set(revision);
        shared.feedback.send_modify(|feedback| feedback.confirmed = confirmed);
        (*stored, *written_at) = (next, Instant::now());
        Ok(())
    }

    fn confirmable(&self, swept: &[Lsn]) -> Lsn {
        let feed = self.shared.feed.borrow();
        let progress = Progress {
            received: feed.received(),
            visible: self.shared.visibility.borrow().visible().position,
            journaled: feed.recorded().position,
            swept,
            max_held_wal: self.shared.config.postgres.max_held_wal,
        };
        progress.confirmable()
    }

    fn moved_enough(&self, stored: &Checkpoint, written_at: Instant, confirmed: Lsn) -> bool {
        let frontier = self.shared.feed.borrow().frontier();
        let passed_keys = |before: Lsn, now: Lsn| before < frontier && before < now;
        let swept_keys = |lane: &Rc<Lane>| {
            stored.swept.get(&lane.region().name).is_none_or(|&before| passed_keys(before, lane.swept()))
        };
        let step = confirmed.since(stored.confirmed);
        // The server frees WAL only when a confirmation passes one of its own periodic records.
        let retained = self.shared.sample.borrow().as_ref().map_or(0, |sample| sample.flushed.since(sample.restart));
        let small_step = step >= SMALL_STEP || step > 0 && retained > LARGE_STEP;
        passed_keys(stored.confirmed, confirmed)
            || self.lanes.iter().any(swept_keys)
            || step >= LARGE_STEP.min(self.shared.config.postgres.max_held_wal)
            || small_step && written_at.elapsed() >= SMALL_STEP_EVERY
    }
}
