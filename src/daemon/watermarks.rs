//! The rules by which positions move. No I/O and no clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::lsn::Lsn;
use crate::postgres::snapshot::{Snapshot, Xid};

/// Every commit before `position` could be read at the time `at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readable {
    pub position: Lsn,
    pub at: Instant,
}

impl Readable {
    /// What can be read on both of two servers.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { position: self.position.min(other.position), at: self.at.max(other.at) }
    }
}

/// Far fewer than 2^31 transactions fit in this time, so a kept snapshot cannot mistake a new one for an old one.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(60);

struct Unseen {
    xid: Xid,
    commit: Lsn,
    /// When a snapshot first failed to show it.
    missed_at: Option<Instant>,
}

/// The fence's state: which streamed commits no snapshot has shown yet.
pub struct Visibility {
    unseen: Vec<Unseen>,
    horizon: Lsn,
    snapshot: Option<Snapshot>,
    snapshot_at: Instant,
}

impl Visibility {
    pub fn new(start: Lsn, now: Instant) -> Self {
        Self { unseen: Vec::new(), horizon: start, snapshot: None, snapshot_at: now }
    }

    /// Takes the commits with keys that were streamed before `horizon`. One snapshot serves a whole backlog.
    pub fn admit(&mut self, commits: impl IntoIterator<Item = (Xid, Lsn)>, horizon: Lsn, now: Instant) {
        let snapshot = self.snapshot.as_ref().filter(|_| now - self.snapshot_at < SNAPSHOT_LIFE);
        for (xid, commit) in commits {
            // A large transaction comes in parts, and only the first needs the fence.
            if commit >= self.horizon && !snapshot.is_some_and(|snapshot| snapshot.shows(xid)) {
                self.unseen.push(Unseen { xid, commit, missed_at: None });
            }
        }
        self.horizon = self.horizon.max(horizon);
    }

    /// Takes a snapshot that arrived at `now`, and reports how long each commit that an earlier one missed waited.
    pub fn observe(&mut self, snapshot: Snapshot, now: Instant, mut waited: impl FnMut(Duration)) {
        self.unseen.retain_mut(|unseen| {
            let shown = snapshot.shows(unseen.xid);
            match unseen.missed_at {
                Some(missed_at) if shown => waited(now - missed_at),
                Some(_) => {}
                None => unseen.missed_at = Some(now),
            }
            !shown
        });
        (self.snapshot, self.snapshot_at) = (Some(snapshot), now);
    }

    pub fn is_waiting(&self) -> bool {
        !self.unseen.is_empty()
    }

    pub fn visible(&self) -> Readable {
        Readable { position: self.unseen.first().map_or(self.horizon, |unseen| unseen.commit), at: self.snapshot_at }
    }
}

/// Sweeps may be this much late, so that they leave in a few large commands.
const SWEEP_GRAIN: Duration = Duration::from_millis(40);

/// Follows a region's readable position at a distance of `sweep_after`. A delete sent behind it needs no sweep.
pub struct Ripening {
    sweep_after: Duration,
    ripe: Lsn,
    /// Ascending in both.
    due: VecDeque<(Lsn, Instant)>,
}

impl Ripening {
    pub fn new(sweep_after: Duration) -> Self {
        Self { sweep_after, ripe: Lsn::ZERO, due: VecDeque::new() }
    }

    /// The position that has been readable for `sweep_after` at the time `now`.
    pub fn ripe(&mut self, readable: Readable, now: Instant) -> Lsn {
        let due = readable.at + self.sweep_after;
        match self.due.back_mut() {
            _ if due <= now => self.ripe = self.ripe.max(readable.position),
            Some((position, at)) if due <= *at => *position = readable.position.max(*position),
            Some((position, _)) if readable.position <= *position => {}
            _ if readable.position <= self.ripe => {}
            _ => self.due.push_back((readable.position, due + SWEEP_GRAIN)),
        }
        while let Some((position, _)) = self.due.pop_front_if(|(_, at)| *at <= now) {
            self.ripe = self.ripe.max(position);
        }
        self.ripe.min(readable.position)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.front().map(|&(_, at)| at)
    }
}

/// What decides how far the slot may go.
pub struct Progress<'a> {
    pub received: Lsn,
    pub visible: Lsn,
    /// `None` while the journal does not work.
    pub journaled: Option<Lsn>,
    pub swept: &'a [Lsn],
    pub max_held_wal: u64,
}

impl Progress<'_> {
    /// The position that the slot may forget up to.
    pub fn confirmable(&self) -> Lsn {
        // A region too far behind is left to the journal, or failing that to a purge. The others keep their place in
        // the slot, so that an instance without this journal need not purge them.
        let held = self.swept.iter().copied().filter(|&swept| self.received.since(swept) <= self.max_held_wal);
        // An invisible commit must be fenced again after a restart, and the journal must have no hole.
        held.chain(self.journaled).fold(self.received.min(self.visible), Lsn::min)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

        /// Commit `n` has position `10 n` and is streamed at step `n`; it shows on the server some steps later.
        #[test]
        fn visible_stops_exactly_at_the_first_hidden_commit(
            first_xid in (1_u64 << 32) - 20..(1 << 32) + 20,
            steps in prop::collection::vec((0_u64..5, any::<bool>()), 1..40),
        ) {
            let start = Instant::now();
            let mut visibility = Visibility::new(Lsn::ZERO, start);
            for (step, &(_, looks)) in (0..).zip(&steps) {
                let now = start + millis(step);
                visibility.admit([(Xid((first_xid + step) as u32), Lsn(step * 10))], Lsn(step * 10 + 5), now);
                let hidden: Vec<u64> = (0..=step).filter(|&n| n + steps[n as usize].0 > step).collect();
                let truth = hidden.first().map_or(Lsn(step * 10 + 5), |n| Lsn(n * 10));
                if looks {
                    let running: Vec<_> = hidden.iter().map(|n| (first_xid + n).to_string()).collect();
                    let snapshot = format!("1:{}:{}", first_xid + step + 1, running.join(","));
                    visibility.observe(snapshot.parse().unwrap(), now, |_| {});
                    prop_assert_eq!(visibility.visible().position, truth);
                }
                prop_assert!(visibility.visible().position <= truth);
            }
        }

        #[test]
        fn a_position_ripens_neither_early_nor_much_late(
            sweep_after in 0_u64..300,
            steps in prop::collection::vec((0_u64..100, 0_u64..3), 1..60),
        ) {
            let start = Instant::now();
            let mut ripening = Ripening::new(millis(sweep_after));
            let mut history = vec![Readable { position: Lsn::ZERO, at: start }];
            for (pause, advance) in steps {
                let last = history[history.len() - 1];
                let readable = Readable { position: Lsn(last.position.0 + advance), at: last.at + millis(pause) };
                history.push(readable);
                let readable_for = |age| {
                    history.iter().filter(|past| past.at + age <= readable.at).map(|past| past.position).max().unwrap_or_default()
                };
                let ripe = ripening.ripe(readable, readable.at);
                prop_assert!(ripe <= readable_for(millis(sweep_after)));
                prop_assert!(ripe >= readable_for(millis(sweep_after) + SWEEP_GRAIN));
            }
        }

        #[test]
        fn the_slot_passes_only_regions_that_hold_too_much(
            visible in 0_u64..=100,
            journaled in prop::option::of(0_u64..=100),
            swept in prop::collection::vec((0_u64..=100).prop_map(Lsn), 1..4),
            max_held_wal in 0_u64..120,
        ) {
            let (visible, journaled) = (Lsn(visible), journaled.map(Lsn));
            let confirmable = Progress { received: Lsn(100), visible, journaled, swept: &swept, max_held_wal }.confirmable();
            let ceiling = visible.min(journaled.unwrap_or(Lsn::MAX));
            prop_assert!(confirmable <= ceiling);
            prop_assert!(swept.iter().all(|&swept| confirmable <= swept || 100 - swept.0 > max_held_wal));
            prop_assert!(confirmable == ceiling || 100 - confirmable.0 <= max_held_wal);
        }
    }
}
