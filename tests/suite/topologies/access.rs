//! Users, passwords, databases and sockets.

use super::servers::{PASSWORD, Servers};
use super::*;

#[test]
fn every_command_works_under_the_documented_acl() {
    let servers = Servers::single();
    let (pg, app) = fixture_on(&servers, 1);
    servers.seed(&["item:1", UNCHANGED, FOREIGN]);
    let daemon = app.start();
    let start = position(&pg).to_string();
    write(&pg, 1);
    servers.until_only(&[UNCHANGED, FOREIGN]);
    until("the marker is written", || servers.nodes[0].count("pgsqueal:*") > 0);
    for command in [&["wait"][..], &["check"], &["status"], &["why", "item:1"]] {
        assert!(!app.run(command).ok().contains(PASSWORD));
    }
    until("a replay deletes the key again", || {
        servers.seed(&["item:1"]);
        app.run(&["replay", "--from-lsn", &start]).status == 0 && !servers.nodes[0].exists("item:1")
    });
    pg.sql("TRUNCATE item");
    servers.until_only(&[FOREIGN]);
    daemon.stop();
    app.run(&["teardown", "--yes"]).ok();
    servers.assert_nothing_was_denied();
}

#[test]
fn regions_on_a_socket_and_in_a_database_lose_only_their_own_keys() {
    let (pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    let redis = Redis::start_with(&["--unixsocket", "redis.sock"]);
    app.configure_region("a", &format!("url = '{}/3'", redis.url()));
    app.configure_region("b", &format!("url = 'unix://{}/redis.sock?db=5'", redis.folder.path().display()));
    let in_db = |db: u8, command: &redis::Cmd| {
        let (reply,): (redis::Value,) = redis::pipe()
            .cmd("SELECT")
            .arg(db)
            .ignore()
            .add_command(command.clone())
            .query(&mut redis.connect())
            .unwrap();
        reply
    };
    let left = |key| [0, 3, 5].map(|db| in_db(db, redis::cmd("EXISTS").arg(key)) == redis::Value::Int(1));
    for db in [0, 3, 5] {
        in_db(db, redis::cmd("MSET").arg(&["item:1", "cached", UNCHANGED, "cached"]));
    }
    app.setup();
    let _daemon = app.start();

    write(&pg, 1);
    until("both databases lose the key", || left("item:1") == [true, false, false]);
    assert_eq!(left(UNCHANGED), [true; 3]);
    pg.sql("TRUNCATE item");
    until("both databases are purged", || left(UNCHANGED) == [true, false, false]);
}

#[test]
fn a_wrong_password_holds_up_only_its_region_and_a_rotated_one_is_read_again() {
    const AWKWARD: &str = "p@:/#%' é-first";
    let (pg, [a, b], app) = fixture();
    for redis in [&a, &b] {
        redis.call::<()>(&["ACL", "SETUSER", "app", "on", &format!(">{AWKWARD}"), "~*", "+@all"]);
        redis.seed(&["item:1", "item:2", UNCHANGED]);
    }
    app.env("SECRET", "p%40%3A%2F%23%25'%20%C3%A9-first");
    app.configure_region("a", &format!("url = 'redis://app:${{SECRET}}@127.0.0.1:{}'", a.port));
    app.configure_region("b", "username = 'app'\npassword_file = 'password'");
    app.write("password", "mistaken-first\n");
    let daemon = app.start();

    write(&pg, 1);
    a.until_gone(&["item:1"]);
    daemon.until_answers("/fresh?region=b", 503, "wrong password");
    daemon.until_answers("/fresh?region=a", 200, "fresh");
    let mut shown = app.run(&["check"]).fails(1, "wrong password") + &daemon.get("/status").1;
    let status = app.run(&["status"]).text();
    assert!(status.contains("wrong password") && b.exists("item:1"), "{status}");

    app.write("password", format!("{AWKWARD}\n"));
    b.until_gone(&["item:1"]);

    app.write("password", "rotated-second");
    b.call::<()>(&["ACL", "SETUSER", "app", "resetpass", ">rotated-second"]);
    b.call::<()>(&["CLIENT", "KILL", "USER", "app"]);
    write(&pg, 2);
    b.until_gone(&["item:2"]);
    assert_eq!(b.keys(), [UNCHANGED]);
    shown += &(status + &daemon.log() + &daemon.get("/").1);
    assert!(!shown.contains("-first") && !shown.contains("-second"), "{shown}");
}
