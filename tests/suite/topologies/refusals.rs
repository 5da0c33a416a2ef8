//! A Redis that answers, but will not or should not take deletes.

use super::servers::{SENTINEL_PASSWORD, Servers, grant, until_in_step};
use super::*;

#[test]
fn check_names_a_wrong_mode_a_replica_and_a_wrong_login() {
    let (_pg, [primary], app) = fixture();
    let replica = Redis::start_with(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    let locked = Redis::start_with(&["--requirepass", "secret"]);
    let bus = process::Port::reserve();
    let clustered = Redis::start_with(&["--cluster-enabled", "yes", "--cluster-port", &bus.to_string()]);
    let sentinel = Redis::launch(&format!("sentinel monitor cache 127.0.0.1 {} 1", primary.port), &["--sentinel"]);
    grant(&sentinel, "watcher", 1, SENTINEL_PASSWORD);
    let url = |redis: &Redis| format!("url = '{}'", redis.url());
    let through = |redis: &Redis, more: &str| format!("sentinel = {{ nodes = ['{}'], {more} }}", redis.url());
    let cases = [
        (url(&clustered), "use `cluster = [...]`"),
        (url(&sentinel), "it is a Sentinel"),
        (url(&replica), "a replica, not a primary"),
        (url(&locked), "requires a password"),
        (format!("url = '{}/99'", primary.url()), "DB index is out of range"),
        (url(&primary) + "\npassword_file = 'absent'", "cannot read `password_file`"),
        (format!("cluster = ['{}']", primary.url()), "use `url` in place of `cluster`"),
        (format!("cluster = ['{}']", sentinel.url()), "it is a Sentinel or a proxy"),
        (format!("cluster = ['{}']", clustered.url()), "no owner for any slot"),
        (through(&primary, "master = 'cache'"), "it is not a Sentinel"),
        (through(&sentinel, "master = 'other'"), "no master named"),
        (through(&sentinel, "master = 'cache', username = 'watcher', password = 'x'"), "the Sentinels' own login"),
    ];
    for (region, cause) in cases {
        app.configure(&format!("[[region]]\nname = 'a'\n{region}"));
        app.run(&["check"]).fails(1, cause);
    }
    let closed = format!("[[region]]\nname = 'a'\nurl = 'redis://127.0.0.1:{}'", process::Port::reserve());
    app.configure(&closed);
    app.run(&["check"]).fails(1, "cannot connect");
}

#[test]
fn an_address_that_moves_on_is_followed_although_the_old_server_still_takes_deletes() {
    let ((pg, [old], app), new) = (fixture(), Redis::start());
    let address = Proxy::to(&old.port);
    app.configure_region("a", &format!("url = '{}'", address.redis_url()));
    let daemon = app.start();
    settle(&pg, &daemon, "a");

    new.seed(&["item:1", FOREIGN]);
    address.retarget(&new.port);
    write(&pg, 1);
    daemon.until_logged("now leads to another server");
    new.until_gone(&["item:1"]);
    settle(&pg, &daemon, "a");
    assert_eq!(new.keys(), [FOREIGN]);
}

#[test]
fn a_demoted_primary_that_keeps_its_sockets_is_left_for_the_new_one() {
    let (pg, [old], app) = fixture();
    let new = Redis::start_with(&["--replicaof", "127.0.0.1", &old.port.to_string()]);
    let address = Proxy::to(&old.port);
    app.configure_region("a", &format!("url = '{}'", address.redis_url()));
    old.seed(&["item:1", UNCHANGED]);
    let daemon = app.start();
    until_in_step(&new);
    until("the replica has the marker", || new.count("pgsqueal:*") > 0);

    new.call::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.call::<()>(&["REPLICAOF", "127.0.0.1", &new.port.to_string()]);
    write(&pg, 1);
    daemon.until_answers("/fresh?region=a", 503, "READONLY");
    assert!(new.exists("item:1"));

    address.retarget(&new.port);
    new.until_gone(&["item:1"]);
    settle(&pg, &daemon, "a");
    assert_eq!(new.keys(), [UNCHANGED]);
}

#[test]
fn a_refused_delete_is_retried_while_the_checkpoint_waits_and_a_full_redis_refuses_none() {
    let servers = Servers::single();
    let redis = &servers.nodes[0];
    let (pg, [], app) = fixture_with(ITEM_TABLE, "[[table]]\nname = 'item'\nkeys = ['item:{id}', 'page:{id}']");
    app.configure_region("a", &servers.toml());
    app.configure(NO_SWEEP);
    app.setup();
    redis.seed(&["item:31337", "page:31337", "item:2", UNCHANGED]);
    let daemon = app.start();

    write(&pg, 31337);
    let commit = position(&pg);
    daemon.until_answers("/fresh?region=a", 503, "ACL does not cover");
    holds_for(Duration::from_millis(1500), "the slot keeps the commit", || confirmed(&pg) < commit);
    assert!(!daemon.log().contains(":31337"));
    redis.call::<()>(&["ACL", "SETUSER", "pgsqueal", "~page:*"]);
    redis.until_gone(&["item:31337", "page:31337"]);

    redis.call::<()>(&["CONFIG", "SET", "maxmemory", "1", "maxmemory-policy", "noeviction"]);
    until("a marker is refused", || servers::info(redis, "errorstats").contains("errorstat_OOM"));
    write(&pg, 2);
    redis.until_gone(&["item:2"]);
    settle(&pg, &daemon, "a");
    until("the slot lets go", || confirmed(&pg) >= commit);
    assert_eq!(redis.keys(), [UNCHANGED]);
}

#[test]
fn a_redis_that_is_loading_gets_its_deletes_afterwards() {
    let (pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    let redis = Redis::start_with(&["--key-load-delay", "5000", "--loading-process-events-interval-bytes", "1024"]);
    app.configure_region("a", &format!("url = '{}'", redis.url()));
    app.setup();
    redis.fill("session:", 1..=10_000);
    redis.seed(&["item:1", UNCHANGED]);
    let daemon = app.start();
    until("the marker is written", || redis.count("pgsqueal:*") > 0);
    redis.save();
    redis.kill();
    write(&pg, 1);

    thread::scope(|scope| {
        scope.spawn(|| redis.restart());
        daemon.until_answers("/fresh?region=a", 503, "LOADING");
        redis.call::<()>(&["CONFIG", "SET", "key-load-delay", "0"]);
    });
    redis.until_gone(&["item:1"]);
    settle(&pg, &daemon, "a");
    assert!(redis.exists(UNCHANGED) && redis.count("session:*") == 10_000);
}
