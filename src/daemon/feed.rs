//! The newest batches, in memory, between the stream and those who read it: the lanes and the journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::batch::{Batch, Entry, Seq};
use crate::lsn::Lsn;

/// Holds the sweep's second at 100,000 keys a second. Beyond that, sweeps are read back from the journal.
const BUDGET: usize = 4 << 20;
/// What an entry costs beside its batch's contents.
const OVERHEAD: usize = 320;

pub struct Held {
    pub entry: Arc<Entry>,
    /// Every commit from here on is whole in this entry or in later ones.
    pub from: Lsn,
    pub arrived: Instant,
}

/// How far the journal has got with the feed.
#[derive(Clone, Copy)]
pub struct Recorded {
    pub seq: Seq,
    /// `None` while the journal does not work.
    pub position: Option<Lsn>,
}

pub struct Feed {
    held: VecDeque<Held>,
    bytes: usize,
    head: Seq,
    received: Lsn,
    /// The `from` of the next entry.
    frontier: Lsn,
    recorded: Recorded,
    /// For each lane, the last batches that its passes are done with.
    done: Vec<[Seq; 3]>,
}

impl Feed {
    pub fn new(start: Lsn, lanes: usize) -> Self {
        let recorded = Recorded { seq: 0, position: None };
        Self {
            held: VecDeque::new(),
            bytes: 0,
            head: 0,
            received: start,
            frontier: start,
            recorded,
            done: vec![[0; 3]; lanes],
        }
    }

    /// The number of the last batch.
    pub fn head(&self) -> Seq {
        self.head
    }

    /// The number of the last batch that has left memory.
    pub fn tail(&self) -> Seq {
        self.head - self.held.len() as Seq
    }

    pub fn received(&self) -> Lsn {
        self.received
    }

    /// No commit from here on has had keys so far.
    pub fn frontier(&self) -> Lsn {
        self.frontier
    }

    pub fn recorded(&self) -> Recorded {
        self.recorded
    }

    /// The entries after `seq` that are still in memory.
    pub fn after(&self, seq: Seq) -> impl Iterator<Item = &Held> {
        self.held.range(((seq - self.tail()).max(0) as usize).min(self.held.len())..)
    }

    pub fn get(&self, seq: Seq) -> Option<&Held> {
        self.held.get(usize::try_from(seq - self.tail() - 1).ok()?)
    }

    pub fn push(&mut self, batch: Batch, received: Lsn, now: Instant) {
        self.received = self.received.max(received);
        if batch.is_empty() {
            return;
        }
        self.head += 1;
        self.bytes += batch.size() + OVERHEAD;
        let from = self.frontier;
        self.frontier = from.max(self.received).max(batch.horizon());
        let entry = Arc::new(Entry { first: self.head, last: self.head, upto: self.received, batch });
        self.held.push_back(Held { entry, from, arrived: now });
        self.trim();
    }

    pub fn set_recorded(&mut self, recorded: Recorded) {
        self.recorded = recorded;
        self.trim();
    }

    pub fn set_done(&mut self, lane: usize, done: [Seq; 3]) {
        self.done[lane] = done;
        self.trim();
    }

    pub fn is_full(&self) -> bool {
        self.bytes > BUDGET
    }

    /// Lets go of what is no longer needed, and of what the lanes can read from the journal if memory is short.
    fn trim(&mut self) {
        while !self.held.is_empty() {
            // A reader that is already behind the tail gains nothing from memory.
            let tail = self.tail();
            let journal_needs = self.recorded.position.is_some() && self.recorded.seq == tail;
            let lane_needs = self.done.as_flattened().contains(&tail);
            if journal_needs || lane_needs && !(self.is_full() && self.recorded.seq > tail) {
                break;
            }
            self.drop_oldest();
        }
    }

    /// Leaves behind whoever still needs the oldest entry.
    pub fn leave_behind(&mut self) {
        self.drop_oldest();
        self.trim();
    }

    /// Whether this lane still needs the oldest entry.
    pub fn is_held_by(&self, lane: usize) -> bool {
        self.done[lane].contains(&self.tail())
    }

    fn drop_oldest(&mut self) {
        self.bytes -= self.held.pop_front().map_or(0, |held| held.entry.batch.size() + OVERHEAD);
    }
}
