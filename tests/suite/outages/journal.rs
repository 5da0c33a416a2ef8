//! The journal carries a region that is down, and its own faults lose nothing.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::scenario::*;
use crate::support::product::Running;
use crate::support::*;

/// Region `b` is behind a proxy, and the slot is held for at most 1 MiB.
fn with_proxy() -> (Postgres, [Redis; 2], App, Proxy) {
    let (pg, [a, b], app) = quick();
    let proxy = Proxy::to(&b.port);
    app.configure_region("b", &format!("url = '{}'", proxy.redis_url()));
    app.configure("postgres.max_held_wal = '1MiB'");
    (pg, [a, b], app, proxy)
}

/// Changes rows while `b` is cut off, until the slot has let go of them.
#[track_caller]
fn leave_behind(pg: &Postgres, daemon: &Running, [a, b]: [&Redis; 2], proxy: &Proxy, rows: u64) {
    settle(pg, daemon, "b");
    proxy.cut();
    [a, b].iter().for_each(|redis| redis.fill("item:", 1..=rows));
    pg.sql(&format!("INSERT INTO item SELECT generate_series(1, {rows}) ON CONFLICT (id) DO UPDATE SET n = 1"));
    let written = position(pg);
    make_noise(pg, 2);
    until("the slot moves on", || confirmed(pg) >= written);
    settle(pg, daemon, "a");
    assert_eq!(a.keys(), [UNCHANGED, FOREIGN]);
    assert_eq!(daemon.get("/fresh?region=b").0, 503);
}

fn journal_bytes(app: &App) -> u64 {
    fs::read_dir(app.path("journal")).unwrap().filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
}

#[test]
fn a_region_catches_up_from_the_journal_also_after_a_crash() {
    let (pg, [a, b], app, proxy) = with_proxy();
    let mut daemon = app.start();
    for crashes in [false, true] {
        leave_behind(&pg, &daemon, [&a, &b], &proxy, 20_000);
        if crashes {
            daemon.kill();
            daemon = app.start();
        }
        proxy.heal();
        settle(&pg, &daemon, "b");
        assert_eq!(b.keys(), [UNCHANGED, FOREIGN]);
    }
    for path in fs::read_dir(app.path("journal")).unwrap().map(|file| file.unwrap().path()).chain([app.path("journal")])
    {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?} is not private");
    }

    // Another host has no journal, so it purges the region that lags, and only that one.
    leave_behind(&pg, &daemon, [&a, &b], &proxy, 10);
    daemon.kill();
    let twin = app.twin();
    let daemon = twin.start();
    proxy.heal();
    settle(&pg, &daemon, "b");
    assert_eq!(b.keys(), [FOREIGN]);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn a_region_that_falls_off_the_journal_is_purged() {
    let (pg, [a, b], app, proxy) = with_proxy();
    app.configure("journal.max_size = '1MiB'");
    let daemon = app.start();
    leave_behind(&pg, &daemon, [&a, &b], &proxy, 100_000);
    assert!(journal_bytes(&app) <= 1 << 20, "{} bytes", journal_bytes(&app));
    daemon.kill();
    let daemon = app.start();
    daemon.until_logged("behind what the slot and the journal still hold");
    proxy.heal();
    settle(&pg, &daemon, "b");
    assert_eq!(b.keys(), [FOREIGN]);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn retention_drops_old_batches() {
    let (pg, [a], app) = quick();
    app.configure("journal.retention = '1s'");
    let _daemon = app.start();
    let before = position(&pg).to_string();
    flows(&pg, &a, 1);
    until("the commit can no longer be replayed", || {
        write(&pg, 2);
        app.run(&["replay", "--from-lsn", &before, "--dry-run"]).stderr.contains("does not cover")
    });
}

#[test]
fn a_corrupt_journal_is_reported_and_costs_only_a_lagging_region_a_purge() {
    let (pg, [a, b], app, proxy) = with_proxy();
    let mut daemon = app.start();
    // The file's header, then a key inside a batch, which SQLite itself does not check.
    for place in [&b"SQLite format"[..], b"item:777"] {
        b.seed(&[UNCHANGED]);
        leave_behind(&pg, &daemon, [&a, &b], &proxy, 1000);
        daemon.stop();
        let path = app.path("journal/journal.sqlite");
        rusqlite::Connection::open(&path).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
        let offsets: Vec<_> = memchr::memmem::find_iter(&fs::read(&path).unwrap(), place).collect();
        assert!(!offsets.is_empty());
        offsets.iter().for_each(|&offset| file.write_all_at(b"XXXX", offset as u64).unwrap());

        daemon = app.start();
        proxy.heal();
        daemon.until_logged("the journal is corrupt");
        settle(&pg, &daemon, "b");
        assert_eq!(b.keys(), [FOREIGN]);
        assert_no_purge(&pg, &daemon, &a, "a");
    }
}

#[test]
fn a_full_disk_is_reported_and_stops_no_delete() {
    let (pg, [a, b], app, proxy) = with_proxy();
    // A limit on the size of files fails writes as a full disk does, and needs no privilege.
    let limited = format!("trap '' XFSZ; ulimit -f 400; exec '{}' run", env!("CARGO_BIN_EXE_pgsqueal"));
    let daemon = app.spawn_command(app.command("bash").args(["-c", &limited]));
    daemon.until_ready();
    leave_behind(&pg, &daemon, [&a, &b], &proxy, 50_000);
    daemon.until_logged("the journal cannot");
    daemon.kill();

    let daemon = app.start();
    proxy.heal();
    settle(&pg, &daemon, "b");
    assert_eq!(b.keys(), [FOREIGN]);
    assert_no_purge(&pg, &daemon, &a, "a");
}

#[test]
fn a_journal_that_cannot_be_made_stops_no_delete_and_starts_once_it_can() {
    let (pg, [a], app) = quick();
    app.write("journal", "a file in the folder's place");
    let daemon = app.start();
    daemon.until_logged("the journal cannot use");
    flows(&pg, &a, 1);
    assert_no_purge(&pg, &daemon, &a, "a");
    fs::remove_file(app.path("journal")).unwrap();
    until("new commits can be replayed", || {
        let before = position(&pg).to_string();
        write(&pg, 2);
        app.run(&["replay", "--from-lsn", &before]).status == 0
    });
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (pg, [a], app) = quick();
    app.start().stop();
    pg.sql("UPDATE pgsqueal.checkpoint SET format = 2");
    let row = || pg.one("SELECT checkpoint::text FROM pgsqueal.checkpoint");
    let before = row();
    for command in ["run", "setup", "status"] {
        app.run(&[command]).fails(1, "format 2");
    }
    assert_eq!(row(), before);
    pg.sql("UPDATE pgsqueal.checkpoint SET format = 1");

    let path = app.path("journal/journal.sqlite");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 2).unwrap();
    let before = fs::read(&path).unwrap();
    app.run(&["run"]).fails(1, "format 2");
    app.run(&["replay", "--since", "1s"]).fails(1, "format 2");
    assert!(fs::read(&path).unwrap() == before && a.exists(UNCHANGED));
}

#[test]
fn without_a_journal_a_burst_purges_only_the_region_that_is_down() {
    let (pg, [a, b], app, proxy) = with_proxy();
    app.write("journal", "a file in the folder's place");
    // More keys than memory holds.
    app.configure(&format!("[[table]]\nname = 'item'\nkeys = ['item:{{id}}', '{}:{{id}}']", "x".repeat(400)));
    let daemon = app.start();
    leave_behind(&pg, &daemon, [&a, &b], &proxy, 30_000);
    proxy.heal();
    settle(&pg, &daemon, "b");
    assert_eq!(b.keys(), [FOREIGN]);
    assert_no_purge(&pg, &daemon, &a, "a");
}
