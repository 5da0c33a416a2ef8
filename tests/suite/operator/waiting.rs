//! `/wait` and `pgsqueal wait`.

use std::thread;
use std::time::Duration;

use super::{assert_answers, json, until_answers, until_fresh};
use crate::support::*;

const POSITION: &str = "SELECT pg_current_wal_insert_lsn()";

#[test]
fn a_writer_that_has_waited_finds_its_keys_gone_whoever_it_asks() {
    let (pg, [a, b], app) = fixture();
    // Without this distance, the delete would win the race even if nobody waited.
    let far = Proxy::to(&b.port);
    far.delay(Duration::from_millis(30));
    app.configure_region("b", &format!("url = '{}'", far.redis_url()));
    let twin = app.twin();
    twin.configure_region("b", &format!("url = '{}'", b.url()));
    let (active, standby) = (app.start(), twin.start());
    assert_answers(&standby, "/readyz", 200, "standby");
    b.seed(&["item:0"]);
    let mut id = 0;
    let mut check = |wait: &dyn Fn(&str)| {
        for _ in 0..4 {
            id += 1;
            let key = format!("item:{id}");
            for region in [&a, &b] {
                region.seed(&[&key]);
            }
            pg.sql(&format!("INSERT INTO item VALUES ({id})"));
            wait(&pg.one(POSITION));
            assert!(!b.exists(&key) && !a.exists(&key), "{key} is still cached");
        }
    };
    check(&|lsn| assert_answers(&active, &format!("/wait?lsn={lsn}&timeout=20s"), 200, lsn));
    check(&|lsn| assert_answers(&standby, &format!("/wait?lsn={}&timeout=20", lsn.replace('/', "%2F")), 200, lsn));
    check(&|_| drop(app.run(&["wait"]).ok()));
    check(&|lsn| assert_eq!(json(&twin.run(&["wait", "--lsn", lsn, "--json"]).ok())["lsn"], lsn));

    // An open transaction leaves records that PostgreSQL would not flush, and so not stream, within the timeout.
    let mut open = pg.connect();
    open.batch_execute("BEGIN").unwrap();
    let mut unflushed = || {
        open.batch_execute("INSERT INTO noise VALUES ('')").unwrap();
        pg.one(POSITION)
    };
    for _ in 0..3 {
        assert_answers(&active, &format!("/wait?lsn={}&timeout=4s", unflushed()), 200, "");
        assert_answers(&standby, &format!("/wait?lsn={}&timeout=4s", unflushed()), 200, "");
        twin.run(&["wait", "--timeout", "4s", "--lsn", &unflushed()]).ok();
    }
    assert_eq!(b.keys(), ["item:0"]);

    open.batch_execute("ROLLBACK").unwrap();
    b.seed(&["item:lock:1"]);
    pg.sql("ALTER TABLE item ALTER n TYPE bigint USING n + 1");
    app.run(&["wait"]).ok();
    assert_eq!(b.keys(), ["item:lock:1"]);
}

#[test]
fn waiting_never_succeeds_for_a_region_that_is_behind_or_a_table_that_is_not_seen() {
    let (pg, [a, b], app) = fixture();
    let link = Proxy::to(&b.port);
    let twin = app.twin();
    app.configure_region("b", &format!("url = '{}'", link.redis_url()));
    let (active, standby) = (app.start(), twin.start());
    until_fresh(&standby);
    assert_eq!(json(&standby.get("/status").1)["role"], "standby");
    assert_eq!(standby.metric("pgsqueal_standby"), 1.0);
    assert!(!standby.get("/metrics").1.contains("lag_seconds"));

    for (query, status, cause) in [
        ("", 400, "pg_current_wal_insert_lsn"),
        ("lsn=12", 400, "16/B374D848"),
        ("lsn=0/1&timeout=soon", 400, "500ms"),
        ("lsn=0/1&timeout=-1", 400, "500ms"),
        ("lsn=0/1&timeout=2h", 400, "longest"),
        ("lsn=0/1&region=c", 404, "c"),
        ("lsn=FFFF/0&timeout=20ms", 504, "not yet FFFF/0"),
    ] {
        assert_answers(&active, &format!("/wait?{query}"), status, cause);
    }
    app.run(&["wait", "--lsn", "12"]).fails(2, "16/B374D848");
    app.run(&["wait", "--region", "c"]).fails(2, "c");
    app.run(&["wait", "--lsn", "FFFF/0"]).fails(1, "in the future");

    link.cut();
    for region in [&a, &b] {
        region.seed(&["item:1", "item:2"]);
    }
    pg.sql("INSERT INTO item VALUES (1)");
    let lsn = pg.one(POSITION);
    for (instance, app) in [(&active, &app), (&standby, &twin)] {
        assert_answers(instance, &format!("/wait?lsn={lsn}&region=a&timeout=20s"), 200, "");
        assert_answers(instance, &format!("/wait?lsn={lsn}&timeout=100ms"), 504, "region b");
        app.run(&["wait", "--region", "a"]).ok();
        app.run(&["wait", "--timeout", "100ms"]).fails(1, "region b");
    }
    until_answers(&standby, "/fresh", 503, "region b");
    until_answers(&standby, "/fresh?region=a", 200, "fresh");
    thread::scope(|scope| {
        for instance in [&active, &standby] {
            scope.spawn(|| {
                assert_answers(instance, &format!("/wait?lsn={lsn}&timeout=20s"), 200, "");
                assert_eq!(b.keys(), ["item:2"]);
            });
        }
        link.heal();
    });

    pg.sql("ALTER PUBLICATION pgsqueal DROP TABLE item");
    app.run(&["wait"]).fails(1, "item");
    for (instance, app) in [(&active, &app), (&standby, &twin)] {
        until_answers(instance, &format!("/wait?lsn={lsn}&region=a"), 503, "item");
        assert_answers(instance, "/fresh?region=a", 503, "item");
        app.run(&["wait", "--lsn", &lsn, "--region", "a"]).fails(1, "item");
    }
    assert_answers(&active, "/fresh", 503, "fix: ");
    assert_eq!(active.metric("pgsqueal_table_covered"), 0.0);
    pg.sql("INSERT INTO item VALUES (2)");
    app.setup();
    until_fresh(&active);
    assert!(!a.exists("item:2") && !b.exists("item:2"));

    standby.stop();
    active.stop();
    app.run(&["wait", "--lsn", &lsn]).ok();
    pg.sql("INSERT INTO item VALUES (3)");
    app.run(&["wait", "--timeout", "100ms"]).fails(1, "pgsqueal status");

    // As after a restore from a backup.
    let name = json(&app.run(&["status", "--json"]).ok())["regions"][0]["marker"].take();
    let mut marker = json(&a.call::<String>(&["GET", name.as_str().unwrap()]));
    marker["deleted"] = "FFFF/0".into();
    a.set(name.as_str().unwrap(), &marker.to_string());
    app.run(&["wait", "--region", "a", "--timeout", "100ms"]).fails(1, "gone back in time");
}
