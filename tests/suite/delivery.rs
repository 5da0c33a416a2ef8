//! A commit deletes its keys in every region, and the database comes to no harm.

use std::thread;
use std::time::Duration;

use crate::scenario::*;
use crate::support::postgres::Stop;
use crate::support::process::Signal;
use crate::support::*;

#[test]
fn each_kind_of_change_deletes_the_old_and_the_new_keys_in_every_region() {
    let rules = "[[table]]\nname = 'item'\nkeys = ['item:{id}', 'slug:{slug}']";
    let (pg, regions, app) = fixture_with::<2>(&format!("{ITEM_TABLE} ALTER TABLE item REPLICA IDENTITY FULL"), rules);
    app.configure(NO_SWEEP);
    app.setup();
    let daemon = app.start();
    let all = ["item:1", "item:2", "item:3", FOREIGN, "slug:new", "slug:old", "slug:other"];
    for (change, gone) in [
        ("INSERT INTO item VALUES (1, 'old', 0)", &["item:1", "slug:old"][..]),
        ("UPDATE item SET id = 2, slug = 'new'", &["item:1", "item:2", "slug:new", "slug:old"]),
        ("DELETE FROM item", &["item:2", "slug:new"]),
        ("TRUNCATE item", &["item:1", "item:2", "item:3", "slug:new", "slug:old", "slug:other"]),
    ] {
        regions.iter().for_each(|redis| redis.seed(&all));
        pg.sql(change);
        for redis in &regions {
            redis.until_gone(gone);
            assert_eq!(redis.keys(), all.into_iter().filter(|key| !gone.contains(key)).collect::<Vec<_>>(), "{change}");
        }
    }
    daemon.stop();
    assert!(!daemon.log().contains("slug:old"), "a row's value was logged");
}

#[test]
fn only_a_commit_deletes() {
    let (pg, [a], app) = quick_on(Postgres::start_with(&["max_prepared_transactions = 1"]));
    let daemon = app.start();
    a.seed(&["item:1", "item:2", "item:3", "item:4"]);
    let (mut open, mut other) = (pg.connect(), pg.connect());
    open.batch_execute("BEGIN; INSERT INTO item VALUES (1); SAVEPOINT s; INSERT INTO item VALUES (2); ROLLBACK TO s")
        .unwrap();
    other.batch_execute("BEGIN; INSERT INTO item VALUES (3); ROLLBACK").unwrap();
    other.batch_execute("BEGIN; INSERT INTO item VALUES (4); PREPARE TRANSACTION 'p'").unwrap();
    settle(&pg, &daemon, "a");
    assert_eq!(a.keys(), [UNCHANGED, "item:1", "item:2", "item:3", "item:4", FOREIGN]);

    open.batch_execute("COMMIT").unwrap();
    other.batch_execute("COMMIT PREPARED 'p'").unwrap();
    settle(&pg, &daemon, "a");
    assert_eq!(a.keys(), [UNCHANGED, "item:2", "item:3", FOREIGN]);
}

#[test]
fn kill_in_the_middle_of_a_large_transaction_loses_no_key() {
    let (pg, [a], app) = quick();
    let proxy = Proxy::to(&a.port);
    app.configure_region("a", &format!("url = '{}'", proxy.redis_url()));
    a.fill("item:", 1..=100_000);
    let daemon = app.start();
    proxy.hold_within("item:50000\r\n");
    pg.sql("INSERT INTO item SELECT generate_series(1, 100000)");
    until("half of the keys are deleted", || proxy.is_holding() && !a.exists("item:1"));
    daemon.kill();
    proxy.cut();
    proxy.heal();
    assert!(a.exists("item:100000"));

    let daemon = app.start();
    settle(&pg, &daemon, "a");
    assert_eq!(a.keys(), [UNCHANGED, FOREIGN]);
}

#[test]
fn a_commit_held_by_a_synchronous_standby_is_deleted_again_once_visible() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    pg.set("synchronous_standby_names", "absent");
    until("the setting is in force", || pg.one("SHOW synchronous_standby_names") == "absent");
    a.seed(&["item:1", "item:2"]);
    let mut writer = pg.connect();
    let before = position(&pg);
    let held = thread::spawn(move || writer.batch_execute("INSERT INTO item VALUES (1)").unwrap());
    a.until_gone(&["item:1"]);
    pg.sql("SET LOCAL synchronous_commit = local; INSERT INTO item VALUES (2)");
    a.until_gone(&["item:2"]);
    assert_eq!(pg.one("SELECT count(*) FROM item WHERE id = 1"), "0");

    // The reader still sees no row, and caches that. Neither time nor a restart may settle the commit.
    a.seed(&["item:1"]);
    holds_for(Duration::from_secs(1), "the commit is not counted as done", || a.exists("item:1"));
    daemon.stop();
    let daemon = app.start();
    a.until_gone(&["item:1"]);
    a.seed(&["item:1"]);
    assert_ne!(daemon.get(&format!("/wait?lsn={}&timeout=300ms", position(&pg))).0, 200);
    assert!(a.exists("item:1") && confirmed(&pg).since(before) < 1000);

    pg.set("synchronous_standby_names", "");
    held.join().unwrap();
    a.until_gone(&["item:1"]);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn the_sweep_removes_a_late_fill() {
    let (pg, [a], app) = fixture();
    let daemon = app.start();
    flows(&pg, &a, 1);
    thread::sleep(Duration::from_millis(300));
    a.seed(&["item:1", UNCHANGED]);
    a.until_gone(&["item:1"]);

    // SIGTERM waits for a sweep that is soon due, and leaves nothing to do again.
    flows(&pg, &a, 2);
    a.seed(&["item:2"]);
    daemon.stop();
    assert_eq!(a.keys(), [UNCHANGED]);
    a.seed(&["item:2"]);
    assert_no_purge(&pg, &app.start(), &a, "a");
    assert!(a.exists("item:2"));
}

#[test]
fn a_frozen_region_delays_no_other_and_holds_the_slot() {
    let (pg, [a, b], app) = quick();
    let daemon = app.start();
    settle(&pg, &daemon, "b");
    b.fill("item:", 1..=50);
    b.freeze();
    flows(&pg, &a, 1);
    let undelivered = position(&pg);
    // Were each of these to wait for one timeout, the region would be given up long before the last.
    (2..=50).for_each(|id| flows(&pg, &a, id));
    assert_no_purge(&pg, &daemon, &a, "a");
    assert!(confirmed(&pg) < undelivered);
    daemon.stop();

    b.thaw();
    b.fill("item:", 1..=50);
    settle(&pg, &app.start(), "b");
    assert_eq!(b.keys(), [UNCHANGED, FOREIGN]);
}

#[test]
fn the_slot_follows_an_idle_table_and_an_idle_database_stays_idle() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    pg.sql("CREATE DATABASE other");
    make_noise(&pg, 20);
    let mut other = pg.connect_to("other").unwrap();
    other.batch_execute("CREATE TABLE t AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)").unwrap();
    let written = position(&pg);
    until("the slot is confirmed", || confirmed(&pg) >= written);
    until("the WAL is released", || {
        pg.sql("CHECKPOINT");
        pg.one(&format!("SELECT '{written}' - restart_lsn < 16 * 2 ^ 20 FROM pg_replication_slots")) == "t"
    });

    assert_no_purge(&pg, &daemon, &a, "a");
    let counter = || pg.one("SELECT counter FROM pgsqueal.checkpoint");
    until("no more checkpoints are written", || {
        let before = counter();
        thread::sleep(Duration::from_secs(4));
        counter() == before
    });
}

#[test]
fn postgresql_stops_although_a_region_is_down() {
    let (pg, [a], app) = quick();
    let (daemon, _standby) = (app.start(), app.twin().start());
    a.seed(&["item:1"]);
    settle(&pg, &daemon, "a");
    a.save();
    a.kill();
    write(&pg, 1);
    for mode in [Stop::Fast, Stop::Smart] {
        daemon.until_ready();
        pg.stop(mode);
        daemon.until("the daemon notices", || daemon.get("/readyz").0 == 503);
        pg.start_again();
    }
    a.restart();
    a.until_gone(&["item:1"]);
    assert!(a.exists(FOREIGN));
}

#[test]
fn a_redis_that_stalls_under_more_keys_than_memory_holds_does_not_cost_the_stream() {
    let (pg, [a, b], app) = quick_on(Postgres::start_with(&["wal_sender_timeout = 1s"]));
    let padding = "x".repeat(400);
    app.configure(&format!("[[table]]\nname = 'item'\nkeys = ['item:{{id}}', '{padding}:{{id}}']"));
    let daemon = app.start();
    settle(&pg, &daemon, "b");
    [&a, &b].iter().for_each(|redis| redis.fill("item:", 1..=20_000));
    let walsender = || pg.one("SELECT pid FROM pg_stat_replication");
    let first = walsender();
    b.freeze();
    pg.sql("INSERT INTO item SELECT generate_series(1, 20000)");
    settle(&pg, &daemon, "a");
    daemon.until("the stall is shown", || daemon.get("/fresh").1.contains("Redis"));
    b.thaw();
    settle(&pg, &daemon, "b");
    assert_eq!([a.keys(), b.keys()], [[UNCHANGED, FOREIGN]; 2]);
    assert_eq!(walsender(), first);
}

#[test]
fn it_is_never_the_synchronous_standby() {
    let (pg, [a], app) = quick();
    let _standby = pg.standby(&[]);
    let daemon = app.start();
    settle(&pg, &daemon, "a");
    pg.set("synchronous_standby_names", "*");
    let ours = "SELECT sync_state FROM pg_stat_replication WHERE application_name = 'pgsqueal'";
    daemon.until_logged("synchronous_standby_names");
    until("it does not count", || pg.one(ours) == "async");
    flows(&pg, &a, 1);

    daemon.stop();
    let daemon = app.start();
    flows(&pg, &a, 2);
    assert_eq!(pg.one(ours), "async");
    let written = position(&pg);
    until("the slot is moved by SQL", || confirmed(&pg) >= written);
    flows(&pg, &a, 3);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn a_region_follows_the_replicas_that_its_readers_fill_from() {
    let (pg, [a, b], app) = quick();
    let replica = pg.standby(&[]);
    app.configure_region("b", &format!("postgres_replicas = ['{}']", replica.url()));
    let daemon = app.start();
    flows(&pg, &b, 1);

    replica.sql("SELECT pg_wal_replay_pause()");
    until("replay is paused", || replica.one("SELECT pg_get_wal_replay_pause_state()") == "paused");
    flows(&pg, &b, 2);
    b.seed(&["item:2"]);
    assert_no_purge(&pg, &daemon, &a, "a");
    assert!(b.exists("item:2"));
    assert_ne!(daemon.get(&format!("/wait?lsn={}&region=b&timeout=200ms", position(&pg))).0, 200);
    replica.sql("SELECT pg_wal_replay_resume()");
    b.until_gone(&["item:2"]);

    replica.stop(Stop::Fast);
    flows(&pg, &b, 3);
    b.seed(&["item:3"]);
    daemon.until("the replica is named", || daemon.get("/fresh?region=b").1.contains("replica"));
    assert_no_purge(&pg, &daemon, &a, "a");
    assert!(b.exists("item:3"));
    replica.start_again();
    b.until_gone(&["item:3"]);
    assert_no_purge(&pg, &daemon, &b, "b");
}

#[test]
fn a_backlog_is_fetched_whole_and_leaves_no_slot_behind() {
    let (pg, [a], app) = quick_on(Postgres::start_with(&["log_statement = all"]));
    let daemon = app.start();
    settle(&pg, &daemon, "a");
    a.fill("item:", 1..=30_001);
    let mut open = pg.connect();
    open.batch_execute("BEGIN; INSERT INTO item VALUES (30001)").unwrap();
    daemon.stop();
    pg.sql("INSERT INTO item SELECT g, repeat('x', 500) FROM generate_series(1, 30000) g");
    make_noise(&pg, 20);

    let daemon = app.start();
    settle(&pg, &daemon, "a");
    assert!(pg.log().contains("pg_logical_slot_get_binary_changes") && !daemon.log().contains("cannot be fetched"));
    assert_eq!(a.keys(), [UNCHANGED, "item:30001", FOREIGN]);
    open.batch_execute("COMMIT").unwrap();
    a.until_gone(&["item:30001"]);
    assert_eq!(pg.column("SELECT slot_name FROM pg_replication_slots"), ["pgsqueal"]);

    daemon.stop();

    // The backlog is streamed if the server's temporary file has no limit or reaches it, or if no slot is free.
    pg.sql("CREATE ROLE plain LOGIN REPLICATION; GRANT ALL ON ALL TABLES IN SCHEMA pgsqueal TO plain");
    app.set_postgres(&pg.url_as("plain"));
    let take_slots = "SELECT pg_create_physical_replication_slot('s' || n)
                      FROM generate_series(2, current_setting('max_replication_slots')::int) n";
    for (change, cause) in [
        ("SELECT", "SET temp_file_limit"),
        ("ALTER ROLE plain SET temp_file_limit = '1MB'", "exceeds"),
        (take_slots, "all replication slots are in use"),
    ] {
        pg.sql(change);
        a.fill("item:", 1..=30_000);
        pg.sql("UPDATE item SET n = 1");
        let daemon = app.start();
        settle(&pg, &daemon, "a");
        assert!(daemon.log().contains(cause), "{cause}");
        assert_eq!(a.keys(), [UNCHANGED, FOREIGN]);
        daemon.stop();
    }
}

#[test]
fn a_fetch_decodes_with_more_memory_only_on_a_large_server_where_no_amount_was_chosen() {
    for (settings, spills) in [
        (["shared_buffers = 512MB", ""], false),
        (["shared_buffers = 256MB", ""], true),
        (["shared_buffers = 512MB", "logical_decoding_work_mem = 64MB"], true),
    ] {
        let logging = ["log_statement = all", "log_min_messages = debug2", "log_line_prefix = '%p '"];
        let (pg, [a], app) = quick_on(Postgres::start_with(&[&logging[..], &settings].concat()));
        a.seed(&["item:1"]);
        // 75 MB of an unpublished table, which the server collects like any other.
        pg.sql(
            "INSERT INTO noise SELECT repeat('x', 1500) FROM generate_series(1, 50000); INSERT INTO item VALUES (1)",
        );
        let _daemon = app.start();
        a.until_gone(&["item:1"]);
        let log = pg.log();
        let fetch = log.lines().find(|line| line.contains("pg_logical_slot_get_binary_changes")).expect("no fetch");
        let pid = fetch.split(' ').next().unwrap();
        assert_eq!(log.contains(&format!("\n{pid} DEBUG:  spill ")), spills, "{settings:?}");
    }
}

#[test]
fn logs_can_be_json() {
    let (pg, [a], app) = quick();
    let daemon = app.spawn(&["run", "--log-format", "json"]);
    flows(&pg, &a, 1);
    daemon.signal(Signal::SIGINT);
    daemon.wait().ok();
    let lines: Vec<serde_json::Value> = daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!lines.is_empty() && lines.iter().all(|line| line["level"].is_string() && line["message"].is_string()));
}
