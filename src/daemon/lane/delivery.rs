//! A lane's three passes over the batches: the early delete, the delete, and the sweep.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::debts::Stage;
use super::state::{Lane, Work};
use super::window::Window;
use crate::batch::{Commit, Entry, Purge, Seq, Timestamp};
use crate::daemon::recorder::Recorder;
use crate::daemon::watermarks::Ripening;
use crate::failure::Result;
use crate::lsn::Lsn;
use crate::observe::{Incident, Pass};
use crate::region::{Keys, Link};

/// A commit that is not readable by then gets a delete that does not count, so that later ones are not held up.
const EARLY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct Cursor {
    sent: Seq,
    done: Seq,
    position: Lsn,
    /// The entry last read from the journal.
    loaded: Option<Arc<Entry>>,
}

impl Cursor {
    fn pass(&mut self, seq: Seq, position: Lsn) {
        self.sent = self.sent.max(seq);
        self.done = self.done.max(seq);
        self.position = self.position.max(position);
    }
}

/// What one call to Redis stands for.
#[derive(Default)]
struct Round {
    /// Whether it is the first delete that counts, and whether it is the sweep. An early one is neither.
    first: bool,
    sweep: bool,
    last: Seq,
    upto: Lsn,
    keys: u64,
    bytes: usize,
    /// Those whose delay is measured.
    commits: Vec<Commit>,
    purges: Vec<Purge>,
}

pub struct Delivery {
    lane: Rc<Lane>,
    journal: Rc<Recorder>,
    early: Cursor,
    delete: Cursor,
    sweep: Cursor,
    ripening: Ripening,
    window: Window,
    /// The latest commit to have had a delete, with that delete's delay. More of its keys may come.
    timed: Option<(Lsn, Duration)>,
}

impl Delivery {
    /// Starts at the lane's checkpoint, which lies in the journal if the slot has moved on to `start`.
    pub async fn new(lane: Rc<Lane>, journal: Rc<Recorder>, start: Lsn) -> Self {
        let cursor = Cursor { position: lane.swept(), ..Cursor::default() };
        let ripening = Ripening::new(lane.shared.sweep_after());
        let mut delivery = Self {
            early: cursor.clone(),
            delete: cursor.clone(),
            sweep: cursor,
            ripening,
            window: Window::default(),
            timed: None,
            lane,
            journal,
        };
        if delivery.sweep.position < start {
            delivery.seek(delivery.sweep.position).await;
        }
        delivery
    }

    /// Forgets what was sent and not acknowledged.
    pub fn interrupt(&mut self) {
        for cursor in [&mut self.early, &mut self.delete, &mut self.sweep] {
            (cursor.sent, cursor.loaded) = (cursor.done, None);
        }
        self.publish();
    }

    /// Deletes again everything from `position` on, and whatever has not been swept.
    pub async fn rewind(&mut self, position: Lsn) {
        if position < self.sweep.position {
            self.seek(position).await;
        }
        (self.early, self.delete) = (self.sweep.clone(), self.sweep.clone());
        self.publish();
    }

    async fn seek(&mut self, position: Lsn) {
        let found = self.journal.locate(position).await;
        let seq = found.map_or(self.sweep.done, |seq| seq.min(self.sweep.done));
        self.sweep = Cursor { sent: seq, done: seq, position, loaded: None };
        (self.early, self.delete) = (self.sweep.clone(), self.sweep.clone());
        if found.is_none() {
            self.fall_off();
        }
    }

    /// Gives up on the batches that neither memory nor the journal has.
    fn fall_off(&mut self) {
        self.lane.set_positions(self.delete.position, self.sweep.position);
        let cause =
            format!("the region is at {}, behind what the slot and the journal still hold", self.sweep.position);
        self.lane.shared.board.incident(Incident::Gap, Some(&self.lane.region().name), &cause);
        self.lane.owe(Stage::Unsettled, &cause, |_, _| true);
        let feed = self.lane.shared.feed.borrow();
        for cursor in [&mut self.early, &mut self.delete, &mut self.sweep] {
            cursor.pass(feed.head(), feed.received());
        }
    }

    fn publish(&mut self) {
        let done = [&mut self.early, &mut self.delete, &mut self.sweep].map(|cursor| {
            let feed = self.lane.shared.feed.borrow();
            if cursor.done == feed.head() {
                cursor.pass(feed.head(), feed.received());
                cursor.loaded = None;
            }
            cursor.done
        });
        self.count_delay_before(self.delete.position);
        self.lane.set_positions(self.delete.position, self.sweep.position);
        self.lane.shared.consume(|feed| feed.set_done(self.lane.index, done));
    }

    fn count_delay_before(&mut self, position: Lsn) {
        if let Some((_, delay)) = self.timed.take_if(|(commit, _)| *commit < position) {
            self.lane.board.delay(delay);
        }
    }

    /// Delivers until Redis fails. Safe to cancel, if `interrupt` follows.
    pub async fn run(&mut self, link: &Link) -> Result<Infallible> {
        let mut progress = self.lane.shared.progress.subscribe();
        let mut in_flight = FuturesOrdered::new();
        self.window = Window::default();
        loop {
            progress.mark_unchanged();
            let readable = self.lane.readable();
            let ripe = self.ripening.ripe(readable, Instant::now());
            let mut wake_at = self.ripening.next_due();
            while self.window.has_room() {
                let Some((round, keys)) = self.next_round(readable.position, ripe, &mut wake_at).await else { break };
                self.window.open(round.bytes);
                in_flight.push_back(async move {
                    let (sent_at, sends) = (Instant::now(), !keys.is_empty());
                    let removed = if sends { link.delete(keys).await } else { Ok(0) };
                    removed.map(|removed| (round, removed, sends.then(|| sent_at.elapsed())))
                });
            }
            if in_flight.is_empty() {
                self.lane.set_trouble(Work::Deleting, None);
            }
            self.publish();
            tokio::select! {
                biased;
                Some(done) = in_flight.next() => {
                    let (round, removed, took) = done?;
                    self.window.close(round.bytes, took);
                    self.complete(&round, removed);
                }
                _ = progress.changed() => {}
                () = async { tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now).into()).await }, if wake_at.is_some() => {}
            }
        }
    }

    async fn next_round(&mut self, readable: Lsn, ripe: Lsn, wake_at: &mut Option<Instant>) -> Option<(Round, Keys)> {
        // What is already ripe is left to the sweep, so that a backlog is sent once.
        if let Some(round) =
            self.gather(Pass::First, |entry| (ripe.next()..=readable).contains(&entry.batch.horizon())).await
        {
            return Some(round);
        }
        // A round is either the first for all its entries or for none.
        let (caught_up, deleted) = (self.sweep.sent >= self.delete.sent, self.delete.sent);
        let due = |entry: &Entry| entry.batch.horizon() <= ripe && (caught_up || entry.first <= deleted);
        if let Some(round) = self.gather(Pass::Sweep, due).await {
            return Some(round);
        }
        let (tail, early_at) = {
            let feed = self.lane.shared.feed.borrow();
            if self.delete.sent == feed.head() {
                return None;
            }
            (feed.tail(), feed.get(self.delete.sent + 1).map(|held| held.arrived + EARLY_AFTER))
        };
        if let Some(early_at) = early_at.filter(|&at| at > Instant::now()) {
            *wake_at = Some(wake_at.map_or(early_at, |at| at.min(early_at)));
            return None;
        }
        self.early.sent = self.early.sent.max(self.delete.sent).max(tail);
        self.gather(Pass::Early, |entry| entry.batch.horizon() > readable).await
    }

    fn cursor(&mut self, pass: Pass) -> &mut Cursor {
        match pass {
            Pass::Early => &mut self.early,
            Pass::First => &mut self.delete,
            Pass::Sweep => &mut self.sweep,
        }
    }

    /// Takes a pass's next entries for as long as they are `due`.
    async fn gather(&mut self, pass: Pass, due: impl Fn(&Entry) -> bool) -> Option<(Round, Keys)> {
        let mut gathered: Option<(Round, Keys)> = None;
        while let Some(entry) = self.peek(pass, gathered.is_none()).await.filter(|entry| due(entry)) {
            let (round, keys) = gathered.get_or_insert_default();
            round.sweep = matches!(pass, Pass::Sweep);
            round.first |= !matches!(pass, Pass::Early) && entry.last > self.delete.sent;
            let floor = self.cursor(pass).position;
            self.add(&entry, floor, round, keys);
            self.cursor(pass).sent = entry.last;
            self.delete.sent = self.delete.sent.max(self.sweep.sent);
            if round.bytes >= self.window.round_bytes() {
                break;
            }
        }
        gathered
    }

    /// A pass's next entry, from memory or else from the journal.
    async fn peek(&mut self, pass: Pass, may_read_journal: bool) -> Option<Arc<Entry>> {
        let sent = self.cursor(pass).sent;
        {
            let feed = self.lane.shared.feed.borrow();
            if sent >= feed.tail() {
                return feed.get(sent + 1).map(|held| held.entry.clone());
            }
        }
        let is_next = |entry: &&Arc<Entry>| (entry.first..=entry.last).contains(&(sent + 1));
        if let Some(entry) = self.delete.loaded.iter().chain(&self.sweep.loaded).find(is_next) {
            return Some(entry.clone());
        }
        if !may_read_journal {
            return None;
        }
        let entry = self.journal.after(sent).await.map(Arc::new);
        if entry.is_none() {
            self.fall_off();
        }
        self.cursor(pass).loaded.clone_from(&entry);
        entry
    }

    /// Adds this region's part of the commits from `floor` on.
    fn add(&self, entry: &Entry, floor: Lsn, round: &mut Round, keys: &mut Keys) {
        let region = self.lane.region();
        let mut previous = None;
        for key in entry.batch.keys().filter(|key| key.commit.lsn >= floor && key.source.applies_to(&region.name)) {
            if round.first && round.commits.last() != Some(&key.commit) {
                round.commits.push(key.commit);
            }
            // A hot row repeats its key.
            if previous.replace(key.bytes) != Some(key.bytes) {
                region.prefixes.iter().for_each(|prefix| keys.push(prefix.as_bytes(), key.bytes));
            }
        }
        // A purge has a sweep of its own.
        if round.first || !round.sweep {
            round.purges.extend(entry.batch.purges().iter().filter(|purge| purge.commit.lsn >= floor).cloned());
        }
        (round.last, round.upto, round.keys) = (entry.last, entry.upto, keys.len() as u64);
        round.bytes = Window::bytes_of(keys) + size_of_val(&*round.commits) + size_of_val(&*round.purges);
    }

    fn complete(&mut self, round: &Round, removed: u64) {
        let now = Timestamp::now();
        for commit in &round.commits {
            self.count_delay_before(commit.lsn);
            self.timed = Some((commit.lsn, now.since(commit.time)));
        }
        let lane = &self.lane;
        for purge in &round.purges {
            let stage = if purge.odd_row { Stage::Resting } else { Stage::Due };
            let cause = format!("rule \"{}\" of {}: {}", purge.rule, purge.table, purge.cause);
            if lane.owe(stage, &cause, |target, _| target.table == purge.table && target.rule == purge.rule) {
                lane.shared.board.incident(Incident::Purge, Some(&lane.region().name), &cause);
            }
        }
        self.early.pass(round.last, round.upto);
        if round.first || round.sweep {
            self.delete.pass(round.last, round.upto);
        }
        if round.sweep {
            self.sweep.pass(round.last, round.upto);
        }
        if round.keys > 0 {
            let pass = if round.first {
                Pass::First
            } else if round.sweep {
                Pass::Sweep
            } else {
                Pass::Early
            };
            lane.board.sent(pass, round.keys, removed);
            lane.set_trouble(Work::Deleting, None);
        }
    }
}
