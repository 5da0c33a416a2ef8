//! What the tasks of one term share. They all run on one thread.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::feed::Feed;
use super::watermarks::Visibility;
use crate::config::Config;
use crate::lsn::Lsn;
use crate::observe::{Board, Sample};
use crate::postgres::catalog::Fingerprints;
use crate::postgres::connect::Sql;
use crate::postgres::server::Facts;

/// What the server is to be told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Feedback {
    pub confirmed: Lsn,
    /// `synchronous_standby_names` matches us, so the stream must report no flush position.
    pub synchronous: bool,
}

pub struct Shared {
    pub config: Arc<Config>,
    pub board: Arc<Board>,
    pub facts: Facts,
    /// The connection that holds the lock. The lanes outlive it, to finish their work while PostgreSQL is away.
    pub control: Weak<Sql>,

    pub feed: RefCell<Feed>,
    pub visibility: RefCell<Visibility>,
    /// Changes whenever the feed has grown or a readable position has moved.
    pub progress: watch::Sender<()>,
    /// The feed is no longer full.
    pub room: Notify,
    /// A commit waits for the fence.
    pub unseen: Notify,

    pub sample: watch::Sender<Option<Sample>>,
    pub feedback: watch::Sender<Feedback>,

    pub fingerprints: RefCell<Fingerprints>,
    /// The counter of the last checkpoint written.
    pub counter: Cell<u64>,
    /// Counts changes to what the checkpoint stores beside positions.
    pub revision: Cell<u64>,
    /// The revision that the last checkpoint holds.
    pub recorded_revision: Cell<u64>,
    pub revised: Notify,
    /// A marker has shown that the database was restored.
    pub restored: Notify,
}

impl Shared {
    /// Zero where there is no sweep: each delete is then its own.
    pub fn sweep_after(&self) -> Duration {
        self.config.delivery.sweep_after.unwrap_or_default()
    }

    pub fn control(&self) -> Option<Rc<Sql>> {
        self.control.upgrade()
    }

    /// Asks for a checkpoint, and returns the revision that it must reach.
    pub fn revise(&self) -> u64 {
        self.revision.set(self.revision.get() + 1);
        self.revised.notify_one();
        self.revision.get()
    }

    /// Changes how far a reader of the feed has got.
    pub fn consume(&self, change: impl FnOnce(&mut Feed)) {
        let mut feed = self.feed.borrow_mut();
        change(&mut feed);
        if !feed.is_full() {
            self.room.notify_waiters();
        }
    }
}
