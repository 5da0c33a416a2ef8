//! Pays a region's purges, beside its ordinary deletes.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::debts::Stage;
use super::state::{Lane, Work};
use crate::lsn::Lsn;
use crate::ownership;
use crate::postgres::checkpoint;
use crate::postgres::server::{self, Facts};
use crate::purge;
use crate::retry::Retry;
use crate::rules::Owned;

/// A purge that has to wait for longer than this is also made at once.
const SETTLING_PATIENCE: Duration = Duration::from_secs(2);
/// Purges that single rows cause keep a region scanning for a tenth of the time at most.
const REST_FOR_EACH_SCAN: u32 = 9;
const SHORTEST_REST: Duration = Duration::from_secs(3);

/// Makes purges due once no change that they stand for can still be hidden from the region's readers.
pub async fn settle(lane: Rc<Lane>) {
    let mut debts = lane.debts.subscribe();
    while debts.wait_for(|debts| debts.has(Stage::Unsettled)).await.is_ok() {
        lane.change_debts(|debts| debts.shift(Stage::Unsettled, Stage::Settling));
        let mut settled = std::pin::pin!(async {
            while wait_for_open_work(&lane).await.is_none() {
                sleep(Duration::from_secs(1)).await;
            }
        });
        if timeout(SETTLING_PATIENCE, &mut settled).await.is_err() {
            tracing::warn!(
                region = lane.region().name,
                "purging now, and again once open transactions and replicas allow"
            );
            lane.change_debts(|debts| {
                debts.copy(Stage::Settling, Stage::Due);
                debts.shift(Stage::Settling, Stage::Overdue);
            });
            // What becomes owed during a long wait needs its early purge too, so the wait starts again for both.
            let newcomers = async { debts.wait_for(|debts| debts.has(Stage::Unsettled)).await.map(drop) };
            tokio::select! {
                () = settled => {}
                _ = newcomers => continue,
            }
        }
        lane.change_debts(|debts| {
            [Stage::Settling, Stage::Overdue].into_iter().for_each(|stage| debts.shift(stage, Stage::Due))
        });
    }
}

/// Waits for the transactions that are writing now, then for the replicas. `None` if PostgreSQL cannot be asked.
async fn wait_for_open_work(lane: &Lane) -> Option<()> {
    let mut open = server::open_writers(&*lane.shared.control()?).await.ok()?;
    while !open.is_empty() {
        sleep(Duration::from_millis(100)).await;
        let still_open = server::open_writers(&*lane.shared.control()?).await.ok()?;
        open.retain(|xid| still_open.contains(xid));
    }
    if !lane.region().postgres_replicas.is_empty() {
        lane.awaited.set(flushed_end(lane).await?);
        lane.shared.progress.send_replace(());
        let mut progress = lane.shared.progress.subscribe();
        let replayed = |(): &()| lane.replayed.borrow().iter().all(|replayed| replayed.position >= lane.awaited.get());
        progress.wait_for(replayed).await.ok()?;
    }
    Some(())
}

async fn flushed_end(lane: &Lane) -> Option<Lsn> {
    let sql = lane.shared.control()?;
    let end = Facts::read(&sql).await.ok()?.inserted;
    server::flush_up_to(&sql, end).await.ok().map(|()| end)
}

pub async fn run(lane: Rc<Lane>) {
    let mut debts = lane.debts.subscribe();
    let mut rested_at = Instant::now();
    loop {
        let rested = Instant::now() >= rested_at;
        let work = async {
            debts.wait_for(|debts| debts.has(Stage::Due) || rested && debts.has(Stage::Resting)).await.map(drop)
        };
        tokio::select! {
            _ = work => {}
            () = sleep_until(rested_at), if !rested => continue,
        }
        let rests_after = rested && lane.debts.borrow().has(Stage::Resting);
        lane.change_debts(|debts| {
            debts.shift(Stage::Due, Stage::Scanning);
            if rested {
                debts.shift(Stage::Resting, Stage::Scanning);
            }
        });
        let took = purge(&lane).await;
        if rests_after {
            rested_at = Instant::now() + (took * REST_FOR_EACH_SCAN).max(SHORTEST_REST);
        }
    }
}

/// Purges and sweeps the targets that are `Scanning`. Returns the time that a whole pass took.
async fn purge(lane: &Lane) -> Duration {
    let shared = &lane.shared;
    let targets: Vec<_> = lane.debts.borrow().targets(Stage::Scanning).collect();
    let owned = {
        let (record, fingerprints) = (lane.record.borrow(), shared.fingerprints.borrow());
        let targets = targets.iter().map(|&index| &record.targets[index].target);
        ownership::owned(&shared.config, lane.region(), targets, |table, column| fingerprints.types(table, column))
    };
    let only_late_fills_left = |_| lane.change_debts(|debts| debts.shift(Stage::Scanning, Stage::Sweeping));
    let took =
        purge::with_sweep(shared.config.delivery.sweep_after, async || pass(lane, &owned).await, only_late_fills_left)
            .await;
    for index in targets {
        lane.record.borrow_mut().targets[index].purged_at = checkpoint::next_counter(shared.counter.get());
    }
    lane.change_debts(|debts| [Stage::Scanning, Stage::Sweeping].into_iter().for_each(|stage| debts.clear(stage)));
    shared.revise();
    lane.board.purge_finished();
    tracing::info!(region = lane.region().name, "purge finished");
    took
}

async fn pass(lane: &Lane, owned: &Owned) -> Duration {
    let (board, mut retry) = (&lane.board, Retry::default());
    loop {
        let began = Instant::now();
        let outcome =
            purge::pass(&lane.shared.config, lane.region(), owned, false, &|step| board.purged(step.removed)).await;
        let failed = outcome.is_err();
        lane.set_trouble(Work::Purging, outcome.err());
        if !failed {
            return began.elapsed();
        }
        retry.wait().await;
    }
}
