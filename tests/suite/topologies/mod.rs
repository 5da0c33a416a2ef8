//! The ways to reach Redis, and what each of them can go through.

mod access;
mod cluster;
mod refusals;
mod sentinel;
pub mod servers;
mod tls;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use self::servers::Servers;
use crate::support::product::Running;
use crate::support::{
    App, ITEM_RULE, ITEM_TABLE, Postgres, Proxy, Redis, fixture, fixture_with, holds_for, process, until,
};

/// A key that the rule owns and that no test's rows touch: only a purge removes it.
const UNTOUCHED: &str = "item:999999";
/// A key that no rule owns.
const FOREIGN: &str = "session:1";

/// `item` with this many rows, set up for one region on these servers.
fn fixture_on(servers: &Servers, rows: u64) -> (Postgres, App) {
    let (pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    pg.sql(&format!("INSERT INTO item SELECT generate_series(1, {rows}), '', 0"));
    app.configure_region("a", &servers.toml());
    app.setup();
    (pg, app)
}

/// Changes the row `id`, whether it exists or not.
fn touch(pg: &Postgres, id: u64) {
    pg.sql(&format!("INSERT INTO item VALUES ({id}, '', 0) ON CONFLICT (id) DO UPDATE SET n = item.n + 1"));
}

/// Updates each row once, in small commits from before `event` until after it.
fn update_throughout(pg: &Postgres, rows: u64, event: impl FnOnce()) {
    let (next, mut client) = (AtomicU64::new(1), pg.connect());
    thread::scope(|scope| {
        let (running, ended) = std::sync::mpsc::channel::<()>();
        let next = &next;
        scope.spawn(move || {
            let pace = std::time::Duration::from_millis(10);
            while ended.recv_timeout(pace) == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
                && next.load(SeqCst) < rows
            {
                let first = next.fetch_add(5, SeqCst);
                client
                    .batch_execute(&format!("UPDATE item SET n = n + 1 WHERE id BETWEEN {first} AND {first} + 4"))
                    .unwrap();
            }
        });
        until("the updates have begun", || next.load(SeqCst) > 20);
        event();
        drop(running);
    });
    pg.sql(&format!("UPDATE item SET n = n + 1 WHERE id >= {}", next.into_inner()));
}

#[track_caller]
fn until_troubled(daemon: &Running, region: &str, cause: &str) {
    daemon.until(&format!("/fresh blames {cause:?}"), || {
        let (status, body) = daemon.get(&format!("/fresh?region={region}"));
        status == 503 && body.contains(cause)
    });
}

#[track_caller]
fn until_fresh(daemon: &Running) {
    daemon.until("every region is fresh", || daemon.get("/fresh").0 == 200);
}
