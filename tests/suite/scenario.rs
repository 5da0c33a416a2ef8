//! Steps that the tests on the `item` table share.

use pgsqueal::lsn::Lsn;

use crate::support::product::Running;
use crate::support::*;

/// The rule owns this key and no row ever changes it, so only a purge removes it.
pub const UNCHANGED: &str = "item:-1";
/// It looks like the rule's keys, but no integer spells it.
pub const FOREIGN: &str = "item:lock:1";

pub fn write(pg: &Postgres, id: u32) {
    pg.sql(&format!("INSERT INTO item VALUES ({id}, 's', 0) ON CONFLICT (id) DO UPDATE SET n = item.n + 1"));
}

/// Caches the row's key, changes the row, and waits for the key to go.
#[track_caller]
pub fn flows(pg: &Postgres, redis: &Redis, id: u32) {
    let key = format!("item:{id}");
    redis.seed(&[&key]);
    write(pg, id);
    redis.until_gone(&[&key]);
}

pub fn position(pg: &Postgres) -> Lsn {
    pg.one("SELECT pg_current_wal_lsn()").parse().unwrap()
}

pub fn confirmed(pg: &Postgres) -> Lsn {
    pg.one("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'pgsqueal'")
        .parse()
        .unwrap_or_default()
}

/// Writes a row, and waits until its sweep is in the checkpoint and nothing else is owed to this region.
#[track_caller]
pub fn settle(pg: &Postgres, daemon: &Running, region: &str) {
    let before = position(pg);
    write(pg, 0);
    let done = format!(
        "SELECT (swept ->> '{region}')::pg_lsn > '{before}' AND NOT (regions -> '{region}')::text ~ '\"owed\"' FROM pgsqueal.checkpoint"
    );
    daemon.until("the region is swept", || pg.one(&done) == "t");
    daemon.until_answers(&format!("/fresh?region={region}"), 200, "fresh");
}

/// Checks that all is done and no purge has run.
#[track_caller]
pub fn assert_no_purge(pg: &Postgres, daemon: &Running, redis: &Redis, region: &str) {
    settle(pg, daemon, region);
    assert!(redis.exists(UNCHANGED), "the region was purged");
}

/// Checks that the daemon names the cause once, purges what the rule owns and nothing else, and carries on.
#[track_caller]
pub fn assert_gap(pg: &Postgres, daemon: &Running, redis: &Redis, cause: &str) {
    daemon.until_logged(cause);
    redis.until_gone(&[UNCHANGED]);
    settle(pg, daemon, "a");
    assert!(redis.exists(FOREIGN));
    assert_eq!(daemon.log().matches(cause).count(), 1);
    redis.seed(&[UNCHANGED]);
    flows(pg, redis, 7);
}

/// About this many megabytes of WAL on a table that is not published.
pub fn make_noise(pg: &Postgres, megabytes: u32) {
    pg.sql(&format!("INSERT INTO noise SELECT repeat('x', 1000) FROM generate_series(1, {megabytes} * 1000)"));
}

/// The fixture with a short sweep, and with `UNCHANGED` and `FOREIGN` cached in each region.
pub fn quick<const REGIONS: usize>() -> (Postgres, [Redis; REGIONS], App) {
    quick_on(Postgres::start())
}

pub fn quick_on<const REGIONS: usize>(pg: Postgres) -> (Postgres, [Redis; REGIONS], App) {
    let (pg, regions, app) = fixture_in(pg, ITEM_TABLE, ITEM_RULE);
    app.configure(SHORT_SWEEP);
    app.setup();
    regions.iter().for_each(|redis| redis.seed(&[UNCHANGED, FOREIGN]));
    (pg, regions, app)
}
