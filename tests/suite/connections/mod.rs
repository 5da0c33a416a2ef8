//! Reaching PostgreSQL: addresses, passwords, TLS, privileges and a bad network.

mod addresses;
mod network;
mod passwords;
mod role;
mod sessions;
mod tls;

use std::time::Duration;

use pgsqueal::lsn::Lsn;

use crate::scenario::{FOREIGN, confirmed, position};
use crate::support::process::Process;
use crate::support::product::Running;
use crate::support::{App, Postgres, Redis, holds_for};

/// Tries addresses with `check`, which opens both kinds of connection, and holds each outcome against psql's.
struct Comparison<'a> {
    pg: &'a Postgres,
    app: &'a App,
}

impl Comparison<'_> {
    #[track_caller]
    fn connects(&self, address: &str) {
        assert!(self.psql_connects(address), "psql refuses {address}");
        self.app.set_postgres(address);
        let output = self.app.run(&["check"]);
        assert_eq!(output.status, 0, "{address}\n{}", output.text());
    }

    #[track_caller]
    fn refuses(&self, address: &str, cause: &str) -> String {
        assert!(!self.psql_connects(address), "psql accepts {address}");
        self.app.set_postgres(address);
        let output = self.app.run(&["check"]);
        let text = output.text();
        assert!(output.status != 0 && text.matches(cause).count() == 1, "{address}: wanted {cause:?} once\n{text}");
        text
    }

    fn psql_connects(&self, address: &str) -> bool {
        let mut psql = self.app.command(self.pg.program("psql"));
        Process::run(psql.args(["--no-psqlrc", "--no-password", "--command", "SELECT", "--dbname", address])).status
            == 0
    }
}

/// Inserts a row whose key is cached, beside a key that must stay.
fn commit(pg: &Postgres, redis: &Redis, id: u32) {
    redis.seed(&[&format!("item:{id}"), FOREIGN]);
    pg.sql(&format!("INSERT INTO item VALUES ({id})"));
}

#[track_caller]
fn until_deleted(redis: &Redis, id: u32) {
    redis.until_gone(&[&format!("item:{id}")]);
    assert!(redis.exists(FOREIGN));
}

/// Checks that a daemon which cannot connect says why, stays up, and lets the slot keep a new commit.
#[track_caller]
fn stalls(daemon: &Running, cause: &str, pg: &Postgres, redis: &Redis, id: u32) {
    daemon.until_logged(cause);
    let before = position(pg);
    commit(pg, redis, id);
    holds_for(Duration::from_millis(500), "nothing is confirmed", || (Lsn(1)..=before).contains(&confirmed(pg)));
    assert_eq!(daemon.get("/readyz").0, 503);
    assert!(daemon.is_running());
}

/// Ends every connection but the test's own.
fn disconnect(pg: &Postgres) {
    pg.sql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name LIKE 'pgsqueal%'");
}
