//! Migrations under a running or a stopped daemon: what they change is deleted or purged, and nothing else.

mod coverage;
mod identity;
mod migrations;
mod partitions;

use crate::support::product::Running;
use crate::support::*;

const PLAIN: &str = "CREATE TABLE @ (id int PRIMARY KEY, slug varchar(20) NOT NULL DEFAULT '', n int);";
const PARTITIONED: &str = "
    CREATE TABLE @ (id int PRIMARY KEY, slug text NOT NULL DEFAULT '', n int) PARTITION BY RANGE (id);
    CREATE TABLE @_1 PARTITION OF @ FOR VALUES FROM (0) TO (100);
    CREATE TABLE @_2 PARTITION OF @ FOR VALUES FROM (100) TO (200);";

/// A database with the table `canary`, which shows when the catalog watch has looked.
struct Watched {
    pg: Postgres,
    cache: Redis,
    app: App,
}

impl Watched {
    fn new(pg: Postgres, schema: &str, rules: &str) -> Self {
        let toml = format!("{NO_SWEEP}{}{rules}", by_id("canary"));
        let (pg, [cache], app) = fixture_in(pg, &(PLAIN.replace('@', "canary") + schema), &toml);
        Self { pg, cache, app }
    }

    fn run(&self) -> Running {
        self.app.setup();
        let daemon = self.app.start();
        daemon.until_fresh();
        daemon
    }

    /// Only a look at the catalog that comes after this can remove the canary's key.
    fn ring(&self) {
        self.cache.seed(&["canary:0"]);
        self.pg.sql("ALTER TABLE canary ALTER n TYPE int USING n + 1");
    }

    /// Saves waiting for the watch's timer: it looks at once when the stream describes a table in a new way.
    fn hurry(&self) {
        let insert = "INSERT INTO canary SELECT least(min(id), 0) - 1 FROM canary";
        let identity = "ALTER TABLE canary REPLICA IDENTITY";
        self.pg.sql(&format!("{identity} FULL; {insert}; {identity} DEFAULT; {insert}"));
    }

    #[track_caller]
    fn until_not_fresh(&self, daemon: &Running, cause: &str) {
        self.hurry();
        daemon.until_answers("/fresh", 503, cause);
    }

    /// Waits until all that earlier DDL can cause has been done.
    #[track_caller]
    fn settle(&self, daemon: &Running) {
        self.ring();
        self.hurry();
        self.cache.until_gone(&["canary:0"]);
        daemon.until_fresh();
    }

    /// Checks that a write deletes exactly these keys, and purges nothing.
    #[track_caller]
    fn deletes(&self, statement: &str, keys: &[&str]) {
        let before = self.cache.keys();
        self.cache.seed(keys);
        self.pg.sql(statement);
        self.cache.until_gone(keys);
        assert_eq!(self.cache.keys(), before, "{statement}");
    }

    /// Checks that a change removes a key that no row has.
    #[track_caller]
    fn purges(&self, key: &str, change: impl FnOnce()) {
        self.cache.seed(&[key]);
        change();
        self.hurry();
        self.cache.until_gone(&[key]);
    }
}

fn by_id(table: &str) -> String {
    format!("[[table]]\nname = '{table}'\nkeys = ['{table}:{{id}}']\n")
}
