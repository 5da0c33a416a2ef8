//! One paced pass over a region that removes every key which the caller owns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep_until};

use super::address::Place;
use super::keys::Keys;
use super::layout::Layout;
use super::link::Link;
use super::primary::{Primary, SCAN_STEP};
use super::routes::{SLOTS, Slot};
use crate::failure::{Failure, Result};
use crate::retry::Retry;

/// Slots that are listed between two looks at the layout.
const SLOTS_PER_STEP: usize = 64;
/// Steps in a row that may settle no slot before the pass gives up.
const MAX_STALLS: usize = 10;
/// The pace is kept in this many steps a second, at least.
const STEPS_PER_SECOND: usize = 10;
/// How much unused time may be caught up. Timers are too coarse to keep a high rate without that.
const CATCH_UP: Duration = Duration::from_millis(20);

/// What the last step did.
#[derive(Clone, Copy, Debug)]
pub struct PurgeProgress {
    /// An estimate: Redis does not say how many keys it passed over.
    pub scanned: u64,
    pub removed: u64,
}

struct Pass<'a> {
    link: &'a Link,
    owns: &'a (dyn Fn(&[u8]) -> bool + Sync),
    progress: &'a (dyn Fn(PurgeProgress) + Sync),
    rate: u32,
    dry_run: bool,
    next_turn: Mutex<Instant>,
    removed: AtomicU64,
}

impl Link {
    /// Removes the keys that match `glob` and `owns`, at most `rate` a second, and returns their number. `owns` alone
    /// must be right, since moving slots are listed whole. It succeeds only if no key that was there throughout can
    /// have been missed, and it is safe to cancel.
    pub async fn purge(
        &self,
        glob: &[u8],
        owns: &(dyn Fn(&[u8]) -> bool + Sync),
        rate: u32,
        dry_run: bool,
        progress: &(dyn Fn(PurgeProgress) + Sync),
    ) -> Result<u64> {
        let (next_turn, removed) = (Mutex::new(Instant::now()), AtomicU64::new(0));
        let pass = Pass { link: self, owns, progress, rate: rate.max(1), dry_run, next_turn, removed };
        // A dry run would count a moving key twice.
        let before = if self.is_cluster() && !dry_run { Some(self.layout().await?) } else { None };
        let scanned = self.primaries().await?;
        try_join_all(scanned.iter().map(|primary| pass.scan(primary, glob))).await?;
        if let Some(before) = before {
            let after = self.layout().await?;
            let undisturbed = before == after && after.places().eq(scanned.iter().map(|primary| &primary.node.place));
            let doubtful = (0..SLOTS).filter(|&slot| !undisturbed || after.holders(slot).len() != 1).collect();
            pass.list_slots(doubtful, after).await?;
        } else if !dry_run && self.primaries().await?[0].identity != scanned[0].identity {
            return Err(scanned[0].node.blame(Failure::passing("it changed its role during the purge")));
        }
        Ok(pass.removed.into_inner())
    }
}

impl Pass<'_> {
    async fn scan(&self, primary: &Primary, glob: &[u8]) -> Result<()> {
        let (mut step, mut unscanned) = (primary.scan(0, glob).await?, primary.keys);
        loop {
            let (cursor, found) = step;
            if cursor == 0 {
                return self.remove(found, unscanned).await;
            }
            let scanned = unscanned.min(SCAN_STEP as u64);
            unscanned -= scanned;
            // Together, so that a distant region costs one round trip a step.
            (step, ()) = tokio::try_join!(primary.scan(cursor, glob), self.remove(found, scanned))?;
        }
    }

    /// A key that moves to a node whose scan has passed escapes SCAN. Listing a slot is atomic, so a key cannot
    /// escape a listing of its source and then its target. A slot that changed hands meanwhile is listed again,
    /// which lets the pass end while a resharding goes on.
    async fn list_slots(&self, mut doubtful: VecDeque<Slot>, mut before: Layout) -> Result<()> {
        let (mut stalls, mut retry) = (0, Retry::default());
        while !doubtful.is_empty() {
            let slots: Vec<Slot> = doubtful.drain(..doubtful.len().min(SLOTS_PER_STEP)).collect();
            let found = self.list(&slots, &before).await?;
            let after = self.link.layout().await?;
            self.remove(found, 0).await?;
            let unsettled =
                |&slot: &Slot| after.holders(slot).is_empty() || after.holders(slot) != before.holders(slot);
            let again: Vec<Slot> = slots.iter().copied().filter(unsettled).collect();
            stalls = if again.len() == slots.len() { stalls + 1 } else { 0 };
            match stalls {
                0 => retry.reset(),
                MAX_STALLS => {
                    let failure = Failure::passing(format!("slot {} of the cluster has no steady owner", again[0]));
                    return Err(failure.fix("see what redis-cli --cluster check says"));
                }
                _ => retry.wait().await,
            }
            doubtful.extend(again);
            before = after;
        }
        Ok(())
    }

    async fn list(&self, slots: &[Slot], layout: &Layout) -> Result<Vec<Vec<u8>>> {
        // Ordered by stage, so that each slot's source is listed before its target.
        let mut listings: BTreeMap<(usize, &Place), redis::Pipeline> = BTreeMap::new();
        for &slot in slots {
            for stop in layout.holders(slot).into_iter().enumerate() {
                listings.entry(stop).or_default().cmd("CLUSTER").arg("GETKEYSINSLOT").arg(slot).arg(i32::MAX);
            }
        }
        let mut found = Vec::new();
        for ((_, place), listing) in listings {
            let node = self.link.reroute(|routes| routes.node_at(place));
            found.extend(node.ask_all::<Vec<Vec<u8>>>(&listing).await?.into_iter().flatten());
        }
        Ok(found)
    }

    async fn remove(&self, mut found: Vec<Vec<u8>>, scanned: u64) -> Result<()> {
        found.retain(|key| (self.owns)(key));
        (self.progress)(PurgeProgress { scanned, removed: 0 });
        for step in found.chunks((self.rate as usize).div_ceil(STEPS_PER_SECOND)) {
            let removed = if self.dry_run { step.len() as u64 } else { self.delete_in_turn(step).await? };
            self.removed.fetch_add(removed, Relaxed);
            (self.progress)(PurgeProgress { scanned: 0, removed });
        }
        Ok(())
    }

    async fn delete_in_turn(&self, step: &[Vec<u8>]) -> Result<u64> {
        let now = Instant::now();
        let turn = {
            let mut next = self.next_turn.lock().unwrap();
            let turn = (*next).max(now - CATCH_UP);
            *next = turn + Duration::from_secs(step.len() as u64) / self.rate;
            turn
        };
        if turn > now {
            sleep_until(turn).await;
        }
        let mut keys = Keys::default();
        step.iter().for_each(|key| keys.push(b"", key));
        self.link.delete(keys).await
    }
}
