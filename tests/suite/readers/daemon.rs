//! Readers of a real table, with the daemon deleting.

use std::process::Command;
use std::sync::atomic::AtomicI32;

use pgsqueal::cache::Staleness;
use redis::AsyncCommands;
use tokio::task::JoinSet;

use super::*;
use crate::support::process::{Folder, Process};

const SWEEP_AFTER: &str = "delivery.sweep_after = '50ms'";
const STALL: Duration = Duration::from_millis(150);
const KEYS: i32 = 4;

/// Readers of `item.n`, which every write raises in all rows.
struct Race {
    database: tokio_postgres::Client,
    /// The highest `n` for which `pgsqueal wait` has returned.
    floor: AtomicI32,
    stale_reads: AtomicUsize,
    stalls: AtomicUsize,
}

#[derive(Clone)]
enum Reader {
    Plain(redis::aio::MultiplexedConnection),
    Leased(Cache),
}

impl Race {
    async fn load(self: Arc<Self>, id: i32) -> Result<i32, tokio_postgres::Error> {
        let n = self.database.query_one("SELECT n FROM item WHERE id = $1", &[&id]).await?.get(0);
        if fastrand::u8(..3) == 0 {
            tokio::time::sleep(STALL).await;
            self.stalls.fetch_add(1, SeqCst);
        }
        Ok(n)
    }

    async fn keep_reading(self: Arc<Self>, mut reader: Reader, id: i32) {
        let key = format!("item:{id}");
        loop {
            let (floor, race) = (self.floor.load(SeqCst), self.clone());
            let n = match &mut reader {
                Reader::Leased(cache) => cache.get(&key, move || race.load(id)).await.unwrap(),
                Reader::Plain(redis) => match redis.get(&key).await.unwrap() {
                    Some(n) => n,
                    None => {
                        let n = race.load(id).await.unwrap();
                        let () = redis.set(&key, n).await.unwrap();
                        n
                    }
                },
            };
            self.stale_reads.fetch_add(usize::from(n < floor), SeqCst);
            // Often long enough to arrive after a whole write, while a stalled load is still under way.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..20).pow(2))).await;
        }
    }

    /// Writes and waits, over and over, until `enough`. Returns the number of stale reads.
    fn run(pg: &Postgres, app: &App, readers: &[Reader], enough: impl Fn(&Self) -> bool) -> usize {
        let (database, connection) =
            RUNTIME.block_on(tokio_postgres::connect(&pg.url(), tokio_postgres::NoTls)).unwrap();
        RUNTIME.spawn(connection);
        let (floor, stale_reads, stalls) = Default::default();
        let (race, mut tasks) = (Arc::new(Self { database, floor, stale_reads, stalls }), JoinSet::new());
        for (reader, id) in readers.iter().flat_map(|reader| (0..6 * KEYS).map(move |n| (reader, 1 + n % KEYS))) {
            tasks.spawn_on(race.clone().keep_reading(reader.clone(), id), RUNTIME.handle());
        }
        until("the race has run", || {
            let n = pg.one("UPDATE item SET n = n + 1 RETURNING n").parse().unwrap();
            app.run(&["wait"]).ok();
            race.floor.store(n, SeqCst);
            enough(&race)
        });
        assert!(tasks.try_join_next().is_none(), "a reader failed");
        RUNTIME.block_on(tasks.shutdown());
        race.stale_reads.load(SeqCst)
    }
}

#[test]
fn no_read_after_wait_is_stale_with_leases_but_some_are_with_plain_get_and_set() {
    let (pg, [redis], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    app.configure(SWEEP_AFTER);
    // A region of their own, since the two kinds of reader cannot share a key.
    let plain_url = format!("{}/1", redis.url());
    app.configure_region("b", &format!("url = '{plain_url}'"));
    app.setup();
    pg.sql(&format!("INSERT INTO item SELECT generate_series(1, {KEYS}), '', 0"));
    let _daemon = app.start();

    let caches = [(); 2].map(|()| connect(redis.url().parse().unwrap(), Options::default()));
    let hits = || caches.iter().map(|cache| cache.stats().redis_hits).sum::<u64>();
    let enough = |race: &Race| race.stalls.load(SeqCst) >= 60 && hits() >= 300;
    assert_eq!(Race::run(&pg, &app, &caches.clone().map(Reader::Leased), enough), 0);

    let client = redis::Client::open(plain_url).unwrap();
    let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let reader =
        Reader::Plain(RUNTIME.block_on(client.get_multiplexed_async_connection_with_config(&patient)).unwrap());
    assert!(Race::run(&pg, &app, &[reader.clone(), reader], |race| race.stale_reads.load(SeqCst) > 0) > 0);
}

#[test]
fn an_insert_clears_a_cached_miss_and_a_stopped_daemon_is_bypassed() {
    let (pg, [redis], app) = fixture();
    let daemon = app.start();
    let status = app.run(&["status"]).ok();
    let marker = status.split_whitespace().find(|word| word.starts_with("pgsqueal:")).expect(&status).into();
    let staleness = Some(Staleness { marker, bound: Duration::from_secs(3) });
    let cache = connect(redis.url().parse().unwrap(), Options { staleness, miss_ttl: LONG * 5, ..options() });
    let row = Row { key: "item:1".into(), ..Row::new() };
    row.set(None);
    until("the miss is cached", || row.start(&cache).result().is_ok() && cache.stats().redis_hits > 0);

    row.set(1);
    pg.sql("INSERT INTO item VALUES (1, '', 1)");
    app.run(&["wait"]).ok();
    assert_eq!(row.read(&cache), 1);

    daemon.kill();
    row.read(&cache);
    row.set(2);
    until("the cache is bypassed", || row.read(&cache) == 2);
    assert!(cache.trouble().unwrap().cause.contains("too old"));
}

#[test]
fn the_python_and_node_readers_follow_the_protocol() {
    let (pg, [redis], app) = fixture();
    app.configure(NO_SWEEP);
    let _daemon = app.start();
    let (root, cache) = (env!("CARGO_MANIFEST_DIR"), connect(redis.url().parse().unwrap(), options()));
    for (id, (program, script)) in (1..).zip([("python3", "python/reader.py"), ("node", "node/reader.mjs")]) {
        let row = Row { key: format!("item:{id}"), ..Row::new() };
        // The query takes its snapshot, and then stalls for as long as the test holds the lock.
        let query = format!("SELECT n FROM item, pg_advisory_xact_lock_shared(1) WHERE id = {id}");
        let start = || {
            let mut reader = Command::new(program);
            reader.arg(format!("{root}/examples/{script}")).args([&redis.url(), &row.key]);
            reader.arg(pg.program("psql")).args(["-XAtc", &query, &pg.url()]);
            Process::spawn(program, &Folder::new(), reader.env("PYTHONPATH", format!("{root}/target/python")))
        };
        let write = |sql: String| {
            pg.sql(&sql);
            app.run(&["wait"]).ok();
        };
        write(format!("INSERT INTO item VALUES ({id}, '', 10)"));

        let mut lock = pg.connect();
        lock.batch_execute("SELECT pg_advisory_lock(1)").unwrap();
        let stalled = start();
        stalled.until("the load stalls", || pg.one("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
        assert!(redis.call::<String>(&["GET", &row.key]).starts_with("lease:"));
        write(format!("UPDATE item SET n = 20 WHERE id = {id}"));
        drop(lock);
        assert_eq!((stalled.wait().ok().trim(), redis.exists(&row.key)), ("10", false));

        // Each side reads what the other stored.
        redis.set(&row.key, "garbage");
        assert_eq!(start().wait().ok().trim(), "20");
        assert_eq!((row.read(&cache), row.loads()), (20, 0));
        RUNTIME.block_on(cache.invalidate(&row.key)).unwrap();
        assert_eq!(row.read(&cache), 1);
        assert_eq!(start().wait().ok().trim(), "1");
    }
}
