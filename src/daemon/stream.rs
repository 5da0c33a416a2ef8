//! Reads the slot into the feed, and tells the server what is confirmed.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::time::{Interval, MissedTickBehavior, interval, timeout};

use super::backlog::{FULL_READ, Traffic};
use super::decode::{Decoder, Next};
use super::lane::Lane;
use super::shared::{Feedback, Shared};
use super::watch::Watch;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::observe::{Role, Sample};
use crate::postgres::connect::timely;
use crate::postgres::replication::{self, Changes, Event};
use crate::postgres::slot::{self, Slot};

const TICK: Duration = Duration::from_secs(1);
/// Silence is counted in ticks, so that a pause of this process is not taken for one of the server.
const PING_AFTER_TICKS: u32 = 2;
const GIVE_UP_AFTER_TICKS: u32 = 10;
/// The stream is behind once a commit is this old when it is sent.
const BEHIND: Duration = Duration::from_millis(25);
/// Beyond the sweep's delay, how long a reader that is stuck may hold up a full feed.
const ROOM_PATIENCE: Duration = Duration::from_secs(2);
/// While the slot cannot be told through the stream, it is moved by SQL this often, or sooner if this far behind.
const ADVANCE_EVERY: Duration = Duration::from_secs(15);
const ADVANCE_BYTES: u64 = 64 << 20;
const FETCH_AGAIN_AFTER: Duration = Duration::from_secs(600);

/// Why reading from a connection has stopped.
enum Pause {
    /// There is a backlog to fetch, up to here.
    Backlog(Lsn),
    /// The slot has to be moved by SQL.
    Advance,
    Fetched,
}

pub struct Stream {
    shared: Rc<Shared>,
    watch: Rc<Watch>,
    decoder: Decoder,
    traffic: Traffic,
    samples: tokio::sync::watch::Receiver<Option<Sample>>,
    /// Bytes put in the feed since the journal was last hurried.
    unrecorded: usize,
    fetch_failed_at: Option<Instant>,
}

/// One connection's reading.
struct Reading<'a> {
    changes: &'a mut Changes,
    streaming: bool,
    began: Instant,
    ticks: Interval,
    silent_ticks: u32,
    behind: bool,
}

impl Stream {
    pub fn new(shared: Rc<Shared>, watch: Rc<Watch>, start: Lsn) -> Self {
        let decoder = Decoder::new(shared.config.clone(), shared.board.clone(), watch.catalog.borrow().clone(), start);
        Self {
            samples: shared.sample.subscribe(),
            shared,
            watch,
            decoder,
            traffic: Traffic::default(),
            unrecorded: 0,
            fetch_failed_at: None,
        }
    }

    /// Reads until something fails. The streaming connection stays in `attached`, for a last confirmation.
    /// `undecodable` is set if the server fails on the WAL itself.
    pub async fn run(&mut self, attached: &mut Option<Changes>, undecodable: &Cell<bool>) -> Result<()> {
        let (shared, watch) = (self.shared.clone(), self.watch.clone());
        let (postgres, sql) = (&shared.config.postgres, &watch.sql);
        // The first sample shows whether there is a backlog to fetch.
        let _ = shared.sample.subscribe().wait_for(Option::is_some).await;
        loop {
            let changes = match attached {
                Some(changes) => changes,
                None => {
                    attached.insert(Changes::for_streaming(sql.server(), &shared.facts, &postgres.publication).await?)
                }
            };
            changes.stream(&postgres.slot, self.decoder.received()).await?;
            // Someone could have moved the slot while no one was attached, and the server would not say.
            let confirmed = Slot::read(sql, &postgres.slot).await?.and_then(|slot| slot.confirmed);
            if confirmed > Some(shared.feedback.borrow().confirmed) {
                return Err(Failure::passing("something else has moved the slot"));
            }
            shared.board.set_role(Role::Active);
            let pause = self.read(changes, true).await.inspect_err(|failure| {
                let class = failure.code.as_deref().and_then(|code| code.get(..2));
                undecodable.set(matches!(class, Some("0A" | "22" | "42" | "54" | "XX")) || failure.has_code("58P01"));
            })?;
            *attached = None;
            slot::release(sql, &postgres.slot).await?;
            match pause {
                Pause::Backlog(end) => {
                    if let Err(failure) = self.fetch_backlog(end).await {
                        self.give_up_fetching(&failure);
                    }
                }
                Pause::Advance | Pause::Fetched => advance_slot(&shared, &watch).await?,
            }
        }
    }

    async fn fetch_backlog(&mut self, mut end: Lsn) -> Result<()> {
        let (shared, watch) = (self.shared.clone(), self.watch.clone());
        let postgres = &shared.config.postgres;
        let mut changes = Changes::for_fetching(watch.sql.server(), &shared.facts, &postgres.publication).await?;
        let copy = slot::copy_name(&postgres.slot);
        slot::release(&watch.sql, &copy).await?;
        changes.copy_slot(&postgres.slot, &copy).await?;
        loop {
            tracing::debug!("fetching the backlog from {} to {end}", self.decoder.received());
            changes.fetch(&copy, end).await?;
            // The slot itself follows meanwhile, so that a long backlog frees its WAL as it goes.
            let (fetched, advanced) = tokio::join!(self.read(&mut changes, false), async {
                if unconfirmed(&shared) > ADVANCE_BYTES { advance_slot(&shared, &watch).await } else { Ok(()) }
            });
            fetched.and(advanced)?;
            let positions = Slot::read(&watch.sql, &copy).await?.and_then(|copy| copy.restart.zip(copy.confirmed));
            let (restart, reached) = positions.ok_or_else(|| Failure::passing("the copy of the slot was lost"))?;
            self.decoder.reach(reached);
            self.publish();
            let flushed = shared.sample.borrow().as_ref().map_or(reached, |sample| sample.flushed);
            match self.traffic.next_stretch(restart, reached, flushed) {
                Some(next) => end = next,
                None => return Ok(()),
            }
        }
    }

    async fn read(&mut self, changes: &mut Changes, streaming: bool) -> Result<Pause> {
        let shared = self.shared.clone();
        let mut feedback = shared.feedback.subscribe();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let reading =
            &mut Reading { changes, streaming, began: Instant::now(), ticks, silent_ticks: 0, behind: !streaming };
        self.decoder.interrupt();
        let mut last_read = FULL_READ;
        loop {
            if self.drain(reading).await? {
                return Ok(Pause::Fetched);
            }
            if reading.behind && last_read < FULL_READ {
                reading.changes.rest(self.traffic.pause()).await;
            }
            tokio::select! {
                biased;
                _ = self.samples.changed(), if streaming => {
                    if let Some(pause) = self.reason_to_pause(reading) {
                        return Ok(pause);
                    }
                }
                _ = feedback.changed(), if streaming => self.report(reading).await?,
                _ = reading.ticks.tick() => {
                    reading.silent_ticks += 1;
                    self.report(reading).await?;
                    self.check_silence(reading).await?;
                }
                read = reading.changes.fill() => (last_read, reading.silent_ticks) = (read?, 0),
            }
        }
    }

    /// Decodes what has arrived. Returns whether that was the end of a fetch.
    async fn drain(&mut self, reading: &mut Reading<'_>) -> Result<bool> {
        self.decoder.set_catalog(&self.watch.catalog.borrow());
        let mut ended = false;
        while let Some(event) = reading.changes.event()? {
            match event {
                Event::Message(bytes, sent_at) => {
                    self.traffic.note(bytes);
                    let next = self.decoder.decode(bytes)?;
                    if let Some((sent_at, commit)) = sent_at.zip(self.decoder.open_commit()) {
                        reading.behind = sent_at.since(commit.time) > BEHIND;
                    }
                    match next {
                        Next::Continue => {}
                        Next::Take => self.hand_over(reading).await?,
                        Next::Altered => self.watch.hurry.notify_one(),
                        Next::Identify(relation) => {
                            self.publish();
                            if self.decoder.identify(&self.watch.sql, relation).await? {
                                self.watch.look().await?;
                                self.decoder.set_catalog(&self.watch.catalog.borrow());
                            }
                        }
                    }
                }
                Event::Keepalive { position, wants_reply } => {
                    self.decoder.reach(position);
                    reading.behind = false;
                    if wants_reply {
                        reading.changes.acknowledge(position, false).await?;
                    }
                }
                Event::End => ended = true,
                Event::Nothing => {}
            }
        }
        self.hand_over(reading).await.map(|()| ended)
    }

    fn publish(&mut self) {
        let (shared, now) = (&self.shared, Instant::now());
        let mut decoded = self.decoder.take();
        let mut feed = shared.feed.borrow_mut();
        if decoded.batch.is_empty() && decoded.received == feed.received() {
            return;
        }
        let mut visibility = shared.visibility.borrow_mut();
        visibility.admit(decoded.transactions, decoded.received.max(decoded.batch.horizon()), now);
        if visibility.is_waiting() {
            shared.unseen.notify_one();
        }
        self.unrecorded += decoded.batch.size();
        if self.unrecorded >= self.watch.journal.group_size() {
            self.unrecorded = 0;
            self.watch.journal.hurry.notify_one();
        }
        decoded.batch.shrink_to_fit();
        feed.push(decoded.batch, decoded.received, now);
        shared.board.set_received(decoded.received);
        shared.progress.send_replace(());
    }

    /// Publishes, and waits until the feed has room for more.
    async fn hand_over(&mut self, reading: &mut Reading<'_>) -> Result<()> {
        self.publish();
        let (shared, began) = (self.shared.clone(), Instant::now());
        while shared.feed.borrow().is_full() {
            if began.elapsed() > shared.sweep_after().min(ROOM_PATIENCE) + ROOM_PATIENCE || !self.is_worth_waiting() {
                shared.feed.borrow_mut().leave_behind();
            } else if timeout(TICK / 2, shared.room.notified()).await.is_err() {
                self.report(reading).await?;
            }
        }
        if reading.behind {
            // With bytes always ready, this task would otherwise keep the thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Without a journal, waiting spares a region a purge. One that is down or owed a purge must delay no other.
    fn is_worth_waiting(&self) -> bool {
        let feed = self.shared.feed.borrow();
        let is_sound = |lane: &Rc<Lane>| feed.is_held_by(lane.index) && lane.is_delivering() && !lane.owes_purge();
        feed.recorded().position.is_some() || self.watch.lanes.iter().any(is_sound)
    }

    async fn report(&self, reading: &mut Reading<'_>) -> Result<()> {
        let Feedback { confirmed, synchronous } = *self.shared.feedback.borrow();
        let ping = reading.silent_ticks >= PING_AFTER_TICKS;
        match reading.streaming {
            false => Ok(()),
            true if synchronous => reading.changes.acknowledge(self.decoder.received(), ping).await,
            true => reading.changes.confirm(confirmed, ping).await,
        }
    }

    /// A server that decodes a large transaction is silent too, and connecting again would only start it over.
    async fn check_silence(&self, reading: &mut Reading<'_>) -> Result<()> {
        if reading.silent_ticks < GIVE_UP_AFTER_TICKS {
            return Ok(());
        }
        let busy = "SELECT FROM pg_stat_activity WHERE pid = $1 AND coalesce(wait_event_type, '') NOT IN ('Client', 'Activity')";
        if timely(self.watch.sql.query_opt(busy, &[&reading.changes.backend_pid()])).await?.is_none() {
            return Err(Failure::passing("PostgreSQL has gone silent on the replication connection"));
        }
        reading.silent_ticks = GIVE_UP_AFTER_TICKS / 2;
        Ok(())
    }

    fn give_up_fetching(&mut self, failure: &Failure) {
        tracing::info!(
            fix = failure.fix,
            "a backlog is streamed, which is slower, since it cannot be fetched: {}",
            failure.cause
        );
        self.fetch_failed_at = Some(Instant::now());
    }

    fn reason_to_pause(&mut self, reading: &Reading<'_>) -> Option<Pause> {
        let (restart, flushed) = self.shared.sample.borrow().as_ref().map(|sample| (sample.restart, sample.flushed))?;
        let may_fetch = self.fetch_failed_at.is_none_or(|at| at.elapsed() > FETCH_AGAIN_AFTER);
        if let Some(end) = self.traffic.next_stretch(restart, self.decoder.received(), flushed).filter(|_| may_fetch) {
            match replication::may_fetch(&self.shared.facts) {
                Ok(()) => return Some(Pause::Backlog(end)),
                Err(failure) => self.give_up_fetching(&failure),
            }
        }
        let held = unconfirmed(&self.shared);
        let due = held > ADVANCE_BYTES || held > 0 && reading.began.elapsed() > ADVANCE_EVERY;
        (due && self.shared.feedback.borrow().synchronous && self.decoder.open_commit().is_none())
            .then_some(Pause::Advance)
    }
}

/// The WAL that the checkpoint has let go of and the slot has not.
fn unconfirmed(shared: &Shared) -> u64 {
    shared.sample.borrow().as_ref().map_or(0, |sample| shared.feedback.borrow().confirmed.since(sample.confirmed))
}

async fn advance_slot(shared: &Shared, watch: &Watch) -> Result<()> {
    let sql = watch.sql.server().sql().await?;
    let confirmed = shared.feedback.borrow().confirmed;
    slot::advance(&sql, &shared.config.postgres.slot, confirmed).await
}
