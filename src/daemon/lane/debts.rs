//! The purges that a region is owed, and how far each has got. No I/O.

use std::collections::BTreeMap;

use crate::lsn::Lsn;
use crate::postgres::checkpoint::OwedPurge;

/// A target can be at several stages at once, when it is owed again during its purge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Transactions that are open now may still change its rows unseen.
    Unsettled,
    /// It waits for those transactions, and then for the region's replicas.
    Settling,
    /// It still waits for them, and has had an early purge meanwhile.
    Overdue,
    /// It waits for the pause between purges that single rows cause.
    Resting,
    Due,
    Scanning,
    /// Its keys have been removed once, and only late fills are left.
    Sweeping,
}

/// Targets are named by their index in the region's record.
#[derive(Default)]
pub struct Debts([BTreeMap<usize, OwedPurge>; Stage::Sweeping as usize + 1]);

impl Debts {
    /// Returns whether the target is new at that stage.
    pub fn add(&mut self, stage: Stage, target: usize, owed: &OwedPurge) -> bool {
        let stage = &mut self.0[stage as usize];
        let known = stage.get(&target).map(|known| known.since);
        if known.is_none_or(|since| owed.since < since) {
            stage.insert(target, owed.clone());
        }
        known.is_none()
    }

    pub fn has(&self, stage: Stage) -> bool {
        !self.0[stage as usize].is_empty()
    }

    pub fn targets(&self, stage: Stage) -> impl Iterator<Item = usize> {
        self.0[stage as usize].keys().copied()
    }

    pub fn copy(&mut self, from: Stage, to: Stage) {
        for (target, owed) in self.0[from as usize].clone() {
            self.add(to, target, &owed);
        }
    }

    pub fn shift(&mut self, from: Stage, to: Stage) {
        self.copy(from, to);
        self.clear(from);
    }

    pub fn clear(&mut self, stage: Stage) {
        self.0[stage as usize].clear();
    }

    /// The oldest debt of one target.
    pub fn of(&self, target: usize) -> Option<&OwedPurge> {
        self.0.iter().filter_map(|stage| stage.get(&target)).min_by_key(|owed| owed.since)
    }

    /// The oldest debt whose keys have not been removed even once.
    pub fn unpaid(&self) -> Option<&OwedPurge> {
        self.0[..Stage::Sweeping as usize].iter().flat_map(BTreeMap::values).min_by_key(|owed| owed.since)
    }

    /// The position from which something is owed, sweeps included.
    pub fn since(&self) -> Option<Lsn> {
        self.0.iter().flat_map(BTreeMap::values).map(|owed| owed.since).min()
    }
}
