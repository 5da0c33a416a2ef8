use std::thread::sleep;
use std::time::Duration;

use super::{commit, stalls, until_deleted};
use crate::support::postgres::Stop;
use crate::support::{Proxy, fixture, until, until_within};

#[test]
fn a_silent_network_is_noticed_and_left_behind() {
    let (pg, [redis], app) = fixture();
    let network = Proxy::to(&pg.port);
    app.set_postgres(&pg.url_at(&network.port));
    let daemon = app.start();
    commit(&pg, &redis, 1);
    until_deleted(&redis, 1);

    // The server is told nothing either, so it still holds the old sessions, their lock and the slot.
    let connections = network.connections();
    network.abandon();
    commit(&pg, &redis, 2);
    until_within(Duration::from_secs(15), "it connects again", || network.connections() > connections);
    until_deleted(&redis, 2);
    assert!(daemon.is_running());
}

#[test]
fn silence_in_the_middle_of_a_handshake_is_noticed() {
    let (pg, [redis], app) = fixture();
    pg.sql("ALTER ROLE postgres PASSWORD 'secret'");
    pg.hba("host all all 127.0.0.1/32 scram-sha-256");
    let network = Proxy::to(&pg.port);
    app.set_postgres(&format!("{}?password=secret&connect_timeout=2", pg.url_at(&network.port)));

    // In the first SQL connection's authentication, and in the replication connection's first message.
    for (id, text) in [(1, "SCRAM-SHA-256"), (2, "replication\0database")] {
        commit(&pg, &redis, id);
        network.hold_within(text);
        let daemon = app.spawn(&["run"]);
        daemon.until_logged("did not answer within 2 s");
        until_deleted(&redis, id);
        daemon.stop();
        network.heal();
    }
}

#[test]
fn a_message_that_arrives_in_two_halves_is_read_whole() {
    let (pg, [redis], app) = fixture();
    let network = Proxy::to(&pg.port);
    app.set_postgres(&pg.url_at(&network.port));
    let _daemon = app.start();
    commit(&pg, &redis, 1);
    until_deleted(&redis, 1);
    let sender = pg.one("SELECT active_pid FROM pg_replication_slots WHERE NOT temporary");

    network.hold_within("1234567890");
    commit(&pg, &redis, 1_234_567_890);
    until("half of the row has passed", || network.is_holding());
    // Long enough for each of the daemon's timers to fire.
    sleep(Duration::from_secs(3));
    assert!(redis.exists("item:1234567890"));
    network.heal();
    until_deleted(&redis, 1_234_567_890);
    assert_eq!(pg.one("SELECT active_pid FROM pg_replication_slots WHERE NOT temporary"), sender);
}

#[test]
fn servers_that_are_down_at_the_start_are_waited_for() {
    let (pg, [redis], app) = fixture();
    commit(&pg, &redis, 1);
    redis.save();
    redis.kill();
    pg.stop(Stop::Fast);

    let daemon = app.spawn(&["run"]);
    daemon.until_logged("Connection refused");
    assert_eq!((daemon.get("/healthz").0, daemon.get("/readyz").0), (200, 503));
    pg.start_again();
    daemon.until_ready();
    redis.restart();
    until_deleted(&redis, 1);
}

#[test]
fn another_kind_of_server_at_the_address_is_named() {
    let (pg, [redis], app) = fixture();
    let web = app.twin();
    let server = web.start();
    app.set_postgres(&pg.url_at(&web.port));
    app.run(&["check"]).fails(1, "not in PostgreSQL's protocol");
    server.stop();
    app.set_postgres(&format!("{}?connect_timeout=1", pg.url_at(&redis.port)));
    stalls(&app.spawn(&["run"]), "did not answer", &pg, &redis, 1);
}
