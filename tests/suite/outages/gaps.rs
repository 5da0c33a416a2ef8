//! Each gap is found, named once and mended by a purge.

use std::fs;

use crate::scenario::*;
use crate::support::postgres::Stop;
use crate::support::*;

#[test]
fn restarts_and_crashes_of_either_side_cause_no_purge() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    flows(&pg, &a, 1);
    pg.restart();
    flows(&pg, &a, 2);
    pg.crash();
    flows(&pg, &a, 3);
    daemon.kill();
    a.seed(&["item:4"]);
    write(&pg, 4);
    pg.crash();
    fs::remove_dir_all(app.path("journal")).unwrap();
    let daemon = app.start();
    a.until_gone(&["item:4"]);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn a_slot_that_is_lost_moved_or_invalidated_is_a_gap() {
    let (pg, [a], app) = quick();
    let stop = |daemon: product::Running| {
        daemon.stop();
        until("the slot is free", || pg.one("SELECT active FROM pg_replication_slots") == "f");
    };
    stop(app.start());
    pg.sql("SELECT pg_drop_replication_slot('pgsqueal')");
    let mut open = pg.connect();
    open.batch_execute("BEGIN; INSERT INTO noise VALUES ('x')").unwrap();
    let daemon = app.spawn(&["run"]);
    daemon.until_logged("waits for the open transaction of process");
    open.batch_execute("COMMIT").unwrap();
    assert_gap(&pg, &daemon, &a, "the slot pgsqueal is missing");

    stop(daemon);
    write(&pg, 1);
    pg.sql("SELECT pg_replication_slot_advance('pgsqueal', pg_current_wal_lsn())");
    let daemon = app.start();
    assert_gap(&pg, &daemon, &a, "ahead of the checkpoint");

    stop(daemon);
    pg.set("max_slot_wal_keep_size", "1MB");
    until("the slot is invalidated", || {
        make_noise(&pg, 1);
        pg.sql("SELECT pg_switch_wal()");
        pg.sql("CHECKPOINT");
        pg.one("SELECT wal_status FROM pg_replication_slots") == "lost"
    });
    pg.set("max_slot_wal_keep_size", "-1");

    // A crash in the middle of the purge does not end it.
    a.fill("item:", 100..=20_000);
    app.configure("delivery.purge_rate = 2000");
    let daemon = app.start();
    daemon.until_logged("was invalidated");
    until("the purge has begun", || a.count("item:*") < 19_000);
    assert_eq!(daemon.get("/fresh").0, 503);
    flows(&pg, &a, 1);
    daemon.kill();
    assert!(a.count("item:*") > 100);
    app.configure("delivery.purge_rate = 100000");
    settle(&pg, &app.start(), "a");
    assert_eq!(a.keys(), [FOREIGN]);
}

#[test]
fn a_restored_database_is_a_gap_by_the_journal_or_by_any_marker() {
    let (pg, [a, b], app) = quick();
    for (loses_journal, cause) in [(false, "the journal has seen more"), (true, "has seen a later checkpoint")] {
        let daemon = app.start();
        let before = position(&pg).to_string();
        settle(&pg, &daemon, "a");
        daemon.stop();
        pg.stop(Stop::Fast);
        let backup = pg.copy_data();
        pg.start_again();
        let daemon = app.start();
        (0..3).for_each(|_| settle(&pg, &daemon, "a"));
        daemon.stop();
        a.save();
        b.call::<()>(&["FLUSHALL"]);
        b.seed(&[UNCHANGED]);
        pg.stop(Stop::Fast);
        pg.restore_data(&backup);
        pg.start_again();
        if loses_journal {
            fs::remove_dir_all(app.path("journal")).unwrap();
        }
        let daemon = app.start();
        assert_gap(&pg, &daemon, &a, cause);
        b.until_gone(&[UNCHANGED]);
        app.run(&["replay", "--from-lsn", &before]).fails(1, "does not cover");

        // The snapshot brings back the undone history, with a marker that is ahead of the new one.
        a.restart();
        a.until_gone(&[UNCHANGED]);
        settle(&pg, &daemon, "a");
        a.seed(&[UNCHANGED]);
        daemon.stop();
    }
    assert_no_purge(&pg, &app.start(), &a, "a");
}

#[test]
fn a_journal_that_missed_a_gap_is_not_replayed() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    let from = position(&pg).to_string();
    flows(&pg, &a, 1);
    let range = ["replay", "--from-lsn", &from, "--to-lsn", &position(&pg).to_string()];
    app.run(&range).ok();
    daemon.stop();
    until("the slot is dropped", || pg.try_sql("SELECT pg_drop_replication_slot('pgsqueal')").is_ok());
    let twin = app.twin();
    assert_gap(&pg, &twin.start(), &a, "is missing");
    assert_no_purge(&pg, &app.start(), &a, "a");
    app.run(&range).fails(1, "does not cover");
}

#[test]
fn a_dump_loaded_into_another_system_is_a_gap() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    make_noise(&pg, 30);
    pg.sql("TRUNCATE noise");
    settle(&pg, &daemon, "a");
    daemon.stop();
    let other = Postgres::start_encoded("LATIN1");
    let dump = app.write("dump.sql", process::Process::run(app.command(pg.program("pg_dump")).arg(pg.url())).ok());
    process::Process::run(app.command(pg.program("psql")).args(["-v", "ON_ERROR_STOP=1", "-f", &dump, &other.url()]))
        .ok();
    app.set_postgres(&other.url());
    assert_gap(&other, &app.start(), &a, "another database system");
}

#[test]
fn a_crash_with_asynchronous_commits_is_a_gap_and_a_restart_is_none() {
    let (pg, [a], app) = quick_on(Postgres::start_with(&["synchronous_commit = off"]));
    let daemon = app.start();
    pg.restart();
    assert_no_purge(&pg, &daemon, &a, "a");
    pg.crash();
    assert_gap(&pg, &daemon, &a, "synchronous_commit off");
}

#[test]
fn wal_that_cannot_be_decoded_is_a_gap_and_no_wedge() {
    let (pg, [a], app) = quick_on(Postgres::start_encoded("WIN1252"));
    let daemon = app.start();
    // This byte has no meaning in the encoding, so the server cannot convert it.
    pg.sql("INSERT INTO item VALUES (1, E'\\x81')");
    assert_gap(&pg, &daemon, &a, "cannot decode its WAL");
}

#[test]
fn a_new_rule_or_region_purges_its_own_keys_once_open_transactions_have_ended() {
    let (pg, [a], app) = quick();
    let tags = "[[table]]\nname = 'tag'\nkeys = ['tag:{id}']\n";
    pg.sql("CREATE TABLE tag (id int PRIMARY KEY, n int)");
    app.configure(&format!("{tags}{ITEM_RULE}"));
    app.setup();
    let daemon = app.start();
    let before = position(&pg).to_string();
    settle(&pg, &daemon, "a");
    daemon.stop();
    let b = Redis::start();
    app.configure(&format!("{tags}[[table]]\nname = 'item'\nkeys = ['item:{{id}}', 'page:{{id}}']"));
    app.configure_region("b", &format!("url = '{}'", b.url()));
    a.seed(&["page:5"]);
    b.seed(&["page:5", UNCHANGED, FOREIGN]);
    let mut open = pg.connect();
    open.batch_execute("BEGIN; INSERT INTO noise VALUES ('x')").unwrap();

    let daemon = app.start();
    a.until_gone(&["page:5"]);
    b.until_gone(&["page:5", UNCHANGED]);
    until("the early purge is swept", || daemon.log().matches("purge finished").count() == 2);
    a.seed(&["page:5", "tag:1"]);
    assert_eq!(daemon.get("/fresh?region=a").0, 503);
    // Another debt gets its own early purge, and repeats no other.
    pg.sql("ALTER TABLE tag ALTER n TYPE bigint");
    a.until_gone(&["tag:1"]);
    until("that purge is swept", || daemon.log().matches("purge finished").count() == 4);
    assert!(a.exists("page:5"));
    open.batch_execute("COMMIT").unwrap();
    a.until_gone(&["page:5"]);
    assert_no_purge(&pg, &daemon, &a, "a");
    assert_eq!(b.keys(), [FOREIGN]);

    // The journal has no keys of the new rule from before, so a replay from there purges them.
    a.seed(&["page:5"]);
    app.run(&["replay", "--from-lsn", &before]).ok();
    assert!(!a.exists("page:5"));
}

#[test]
fn promoting_a_standby_without_the_slot_is_a_gap() {
    let (pg, [a], app) = quick();
    let standby = pg.standby(&[]);
    app.set_postgres(&format!("host=127.0.0.1,127.0.0.1 port={},{} user=postgres", pg.port, standby.port));
    app.configure("postgres.on_failover = 'continue'");
    let daemon = app.start();
    flows(&pg, &a, 1);
    pg.stop(Stop::Fast);
    standby.promote();
    assert_gap(&standby, &daemon, &a, "the slot pgsqueal is missing");
}

#[test]
fn a_failover_slot_carries_on_if_allowed_to_and_is_a_gap_by_default() {
    for on_failover in ["continue", "purge"] {
        let (pg, [a], app) = quick_on(Postgres::start_18(&[]));
        pg.sql("SELECT pg_create_physical_replication_slot('standby')");
        let standby = pg.standby(&["primary_slot_name = 'standby'", "hot_standby_feedback = on"]);
        standby.set("primary_conninfo", &pg.url());
        app.set_postgres(&format!("host=127.0.0.1,127.0.0.1 port={},{} user=postgres", pg.port, standby.port));
        app.configure(&format!("postgres.on_failover = '{on_failover}'"));
        let daemon = app.start();
        standby.set("sync_replication_slots", "on");
        until("the standby has the slot", || {
            pg.sql("SELECT pg_log_standby_snapshot()");
            write(&pg, 1);
            standby.one("SELECT synced AND NOT temporary FROM pg_replication_slots") == "t"
        });
        daemon.stop();

        a.seed(&["item:2"]);
        write(&pg, 2);
        pg.stop(Stop::Fast);
        standby.promote();
        let daemon = app.start();
        a.until_gone(&["item:2"]);
        match on_failover {
            "continue" => assert_no_purge(&standby, &daemon, &a, "a"),
            _ => assert_gap(&standby, &daemon, &a, "has failed over"),
        }
    }
}
