//! What a lane's tasks share with each other and with the checkpoint.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::debts::{Debts, Stage};
use crate::config;
use crate::daemon::shared::Shared;
use crate::daemon::watermarks::Readable;
use crate::failure::Failure;
use crate::lsn::Lsn;
use crate::observe::RegionBoard;
use crate::ownership::Target;
use crate::postgres::checkpoint::{OwedPurge, RegionRecord};

/// Which of a lane's connections has trouble.
#[derive(Clone, Copy)]
pub enum Work {
    Deleting,
    Purging,
}

pub struct Lane {
    pub shared: Rc<Shared>,
    pub index: usize,
    pub board: Arc<RegionBoard>,
    /// Its targets' `owed` is kept in `debts` instead.
    pub record: RefCell<RegionRecord>,
    pub debts: watch::Sender<Debts>,
    /// How far the deletes and the sweeps have got, whatever purges are owed.
    deleted: Cell<Lsn>,
    swept: Cell<Lsn>,
    /// How far purges let the two be reported.
    ceilings: Cell<(Lsn, Lsn)>,
    /// For each of `postgres_replicas`.
    pub replayed: RefCell<Vec<Readable>>,
    /// The position that a purge waits for the replicas to reach.
    pub awaited: Cell<Lsn>,
    troubled: Cell<[bool; 2]>,
}

impl Lane {
    pub fn new(shared: Rc<Shared>, index: usize, mut record: RegionRecord, swept: Lsn) -> Self {
        let region = &shared.config.regions[index];
        let owed: Vec<_> = record.targets.iter_mut().map(|target| target.owed.take()).collect();
        let nothing = Readable { position: Lsn::ZERO, at: Instant::now() };
        let lane = Self {
            board: shared.board.region(&region.name),
            replayed: RefCell::new(vec![nothing; region.postgres_replicas.len()]),
            shared,
            index,
            record: RefCell::new(record),
            debts: watch::Sender::default(),
            deleted: Cell::new(swept),
            swept: Cell::new(swept),
            ceilings: Cell::new((Lsn::MAX, Lsn::MAX)),
            awaited: Cell::default(),
            troubled: Cell::new([true, false]),
        };
        lane.change_debts(|debts| {
            for (target, owed) in owed.iter().enumerate() {
                if let Some(owed) = owed {
                    debts.add(Stage::Unsettled, target, owed);
                }
            }
        });
        lane
    }

    pub fn region(&self) -> &config::Region {
        &self.shared.config.regions[self.index]
    }

    /// What this region's readers can see.
    pub fn readable(&self) -> Readable {
        self.replayed.borrow().iter().copied().fold(self.shared.visibility.borrow().visible(), Readable::and)
    }

    /// The position up to which readers find no stale key but late fills.
    pub fn deleted(&self) -> Lsn {
        self.deleted.get().min(self.ceilings.get().0)
    }

    /// The position for the checkpoint, which stores the purges owed beside it.
    pub fn swept(&self) -> Lsn {
        self.swept.get()
    }

    pub fn set_positions(&self, deleted: Lsn, swept: Lsn) {
        if (self.deleted.replace(deleted), self.swept.replace(swept)) != (deleted, swept) {
            self.show_positions();
        }
    }

    fn show_positions(&self) {
        self.board.set_positions(self.deleted(), self.swept().min(self.ceilings.get().1));
    }

    /// Owes a purge of the targets that `pick` accepts. Returns whether any was not at that stage already.
    pub fn owe(&self, stage: Stage, cause: &str, pick: impl Fn(&Target, u64) -> bool) -> bool {
        let owed = OwedPurge { cause: cause.to_owned(), since: self.deleted.get() };
        let record = self.record.borrow();
        let picked = record.targets.iter().enumerate().filter(|(_, record)| pick(&record.target, record.purged_at));
        let mut new = false;
        self.debts.send_if_modified(|debts| {
            picked.for_each(|(target, _)| new |= debts.add(stage, target, &owed));
            false
        });
        if new {
            self.change_debts(|_| {});
            self.shared.revise();
        }
        new
    }

    pub fn change_debts(&self, change: impl FnOnce(&mut Debts)) {
        self.debts.send_modify(change);
        let debts = self.debts.borrow();
        let unpaid = debts.unpaid();
        self.ceilings.set((unpaid.map_or(Lsn::MAX, |owed| owed.since), debts.since().unwrap_or(Lsn::MAX)));
        self.board.set_purge_owed(unpaid.map(|owed| owed.cause.clone()));
        self.show_positions();
    }

    pub fn owes_purge(&self) -> bool {
        self.debts.borrow().since().is_some()
    }

    /// The region's part of a checkpoint.
    pub fn to_record(&self) -> RegionRecord {
        let (mut record, debts) = (self.record.borrow().clone(), self.debts.borrow());
        for (index, target) in record.targets.iter_mut().enumerate() {
            target.owed = debts.of(index).cloned();
        }
        record
    }

    pub fn set_trouble(&self, work: Work, trouble: Option<Failure>) {
        let mut troubled = self.troubled.get();
        let before = std::mem::replace(&mut troubled[work as usize], trouble.is_some());
        self.troubled.set(troubled);
        if trouble.is_some() || before && troubled == [false; 2] {
            self.board.set_trouble(trouble);
        }
    }

    pub fn is_delivering(&self) -> bool {
        !self.troubled.get()[Work::Deleting as usize]
    }
}
