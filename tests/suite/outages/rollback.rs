//! Redis goes back in time, and deleted keys return.

use std::fs;

use crate::scenario::*;
use crate::support::*;

#[test]
fn keys_that_return_with_a_snapshot_are_deleted_again() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    let roll_back_over = |daemon: &product::Running, change: &str, while_down: &dyn Fn()| {
        settle(&pg, daemon, "a");
        a.seed(&["item:1", UNCHANGED]);
        a.save();
        pg.sql(change);
        a.until_gone(&["item:1"]);
        settle(&pg, daemon, "a");
        while_down();
        a.restart();
    };
    roll_back_over(&daemon, "INSERT INTO item VALUES (1)", &|| {});
    a.until_gone(&["item:1"]);
    assert_no_purge(&pg, &daemon, &a, "a");

    // A purge that no row event stands for is made again too.
    roll_back_over(&daemon, "ALTER TABLE item ALTER n TYPE int USING n + 1", &|| {});
    a.until_gone(&["item:1", UNCHANGED]);

    roll_back_over(&daemon, "UPDATE item SET n = 5", &|| daemon.kill());
    let daemon = app.start();
    a.until_gone(&["item:1"]);
    assert_no_purge(&pg, &daemon, &a, "a");

    roll_back_over(&daemon, "UPDATE item SET n = 6", &|| daemon.kill());
    fs::remove_dir_all(app.path("journal")).unwrap();
    assert_gap(&pg, &app.start(), &a, "behind what the slot and the journal still hold");
}

#[test]
fn a_lagging_replica_that_is_promoted_is_caught_up() {
    let (pg, [a], app) = quick();
    let (address, link) = (Proxy::to(&a.port), Proxy::to(&a.port));
    let replica = Redis::start_with(&["--replicaof", "127.0.0.1", &link.port.to_string()]);
    app.configure_region("a", &format!("url = '{}'", address.redis_url()));
    let daemon = app.start();
    settle(&pg, &daemon, "a");
    a.seed(&["item:1"]);
    until("the replica has the key", || replica.try_call::<bool>(&["EXISTS", "item:1"]).is_ok_and(|found| found));
    link.cut();
    flows(&pg, &a, 1);
    settle(&pg, &daemon, "a");

    replica.call::<()>(&["REPLICAOF", "NO", "ONE"]);
    assert!(replica.exists("item:1"));
    address.retarget(&replica.port);
    a.kill();
    replica.until_gone(&["item:1"]);
    assert_no_purge(&pg, &daemon, &replica, "a");
}

#[test]
fn keys_without_a_marker_are_purged_and_an_empty_server_is_not() {
    let (pg, [a], app) = quick();
    a.save();
    let daemon = app.start();
    settle(&pg, &daemon, "a");
    a.restart();
    assert_gap(&pg, &daemon, &a, "keys but no marker");

    a.restart_empty();
    until("the marker is back", || a.count("pgsqueal:*") == 1);
    a.seed(&[UNCHANGED]);
    assert_no_purge(&pg, &daemon, &a, "a");
}
