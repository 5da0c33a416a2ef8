//! The board, read into a [`Status`].

use std::time::Instant;

use prometheus_client::metrics::counter::Counter;

use super::board::View;
use super::status::{self, Counts, Phase, Status};
use super::{Board, Pass, RegionBoard};
use crate::failure::Failure;
use crate::lsn::Lsn;

/// A standby knows nothing of the regions: the caller adds that from the markers.
pub(super) fn status(board: &Board, view: &View) -> Status {
    let mut status = Status::outline(&view.config, view.phase, view.system_id, view.journal.clone());
    status.started_at = Some(status::timestamp(board.started));
    status.incidents = board.incidents.newest_first();
    if view.phase == Phase::Standby {
        return status;
    }
    status.causes.extend(not_ready(view));
    for fault in view.uncovered.iter() {
        status.causes.push(fault.failure.clone().about(format_args!("{} is not covered", fault.table)));
    }
    let postgres = &mut status.postgres;
    postgres.received = known(board.received());
    // The stream is often ahead of the last sample.
    postgres.flushed = view.sample.map(|sample| sample.flushed).max(postgres.received);
    postgres.confirmed = view.sample.map(|sample| sample.confirmed);
    postgres.retained_wal_bytes = view.sample.map(|sample| sample.flushed.since(sample.restart));
    postgres.counted_as_synchronous = view.synchronous;
    for region in &mut status.regions {
        describe(&view.regions[&region.name], view.phase, region);
    }
    for table in &mut status.tables {
        let counters = &view.tables[&table.name];
        (table.rows, table.keys) = (Some(counters.rows.get()), Some(counters.keys.get()));
        table.uncovered = view.uncovered.iter().any(|fault| fault.table == table.name);
    }
    status.conclude();
    status
}

/// Why the daemon neither streams nor stands by.
pub(super) fn not_ready(view: &View) -> Option<Failure> {
    let trouble = view.postgres_trouble.clone().filter(|_| view.phase == Phase::Connecting);
    let failure = || trouble.unwrap_or_else(|| Failure::passing(view.phase.describe())).about("not streaming");
    (!view.phase.is_ready()).then(failure)
}

fn describe(board: &RegionBoard, phase: Phase, region: &mut status::Region) {
    let state = board.settled();
    region.causes.extend(state.redis.failure().into_iter().chain(state.replicas.failure()).cloned());
    if let Some(cause) = &state.purge_owed {
        region.owe_purge(cause);
    }
    region.set_lag(state.lag.at(Instant::now()));
    if phase == Phase::Active && region.causes.is_empty() && !state.lag.has_caught_up() {
        region.causes.push(Failure::passing("catching up"));
    }
    region.history = state.history.iter().copied().collect();
    drop(state);
    (region.deleted, region.swept) = (known(board.deleted()), known(board.swept()));
    let counters = &board.counters;
    region.counts = Some(Counts {
        keys_sent: counters.sent[Pass::First as usize].get(),
        keys_removed: counters.removed.iter().map(Counter::get).sum(),
        keys_removed_by_sweep: counters.removed[Pass::Sweep as usize].get(),
        keys_purged: counters.purged_keys.get(),
        purges: counters.purges.get(),
        errors: counters.redis_errors.get() + counters.replica_errors.get(),
    });
}

fn known(lsn: Lsn) -> Option<Lsn> {
    (lsn > Lsn::ZERO).then_some(lsn)
}
