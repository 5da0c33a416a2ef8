//! The ways to reach Redis, and what each of them can go through.

mod access;
mod cluster;
mod refusals;
mod sentinel;
pub mod servers;
mod tls;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::Duration;

use self::servers::Servers;
use crate::scenario::{FOREIGN, UNCHANGED, confirmed, position, settle, write};
use crate::support::{
    App, ITEM_RULE, ITEM_TABLE, NO_SWEEP, Postgres, Proxy, Redis, SHORT_SWEEP, fixture, fixture_with, holds_for,
    process, until,
};

/// `item` with this many rows, set up for one region on these servers.
fn fixture_on(servers: &Servers, rows: u64) -> (Postgres, App) {
    let (pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    pg.sql(&format!("INSERT INTO item SELECT generate_series(1, {rows}), '', 0"));
    app.configure_region("a", &servers.toml());
    app.configure(SHORT_SWEEP);
    app.setup();
    (pg, app)
}

/// Updates each row once, in small commits from before `event` until after it.
fn update_throughout(pg: &Postgres, rows: u64, event: impl FnOnce()) {
    let (next, mut client) = (AtomicU64::new(1), pg.connect());
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let next = &next;
        scope.spawn(move || {
            let pace = Duration::from_millis(10);
            while ended.recv_timeout(pace) == Err(Timeout) && next.load(SeqCst) < rows {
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
