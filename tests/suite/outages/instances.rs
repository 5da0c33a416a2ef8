//! Two instances: one is active, and the other takes over.

use std::time::Duration;

use crate::scenario::*;
use crate::support::process::Signal;
use crate::support::*;

#[test]
fn a_standby_takes_over_after_an_exit_or_a_kill() {
    let (pg, [a], app) = quick();
    let twin = app.twin();
    let first = app.start();
    let second = twin.start();
    assert!(second.get("/status").1.contains("standby"));
    flows(&pg, &a, 1);
    first.stop();
    flows(&pg, &a, 2);

    let third = app.start();
    second.kill();
    flows(&pg, &a, 3);
    assert_no_purge(&pg, &third, &a, "a");

    // Two that share one configuration share its journal and its port too.
    let fourth = app.spawn(&["run"]);
    fourth.until_logged("another instance is active");
    third.stop();
    flows(&pg, &a, 4);
    assert_no_purge(&pg, &fourth, &a, "a");
}

#[test]
fn an_instance_that_is_cut_off_is_replaced() {
    let (pg, [a], app) = quick();
    let (twin, link) = (app.twin(), Proxy::to(&pg.port));
    app.set_postgres(&pg.url_at(&link.port));
    let (_first, second) = (app.start(), twin.start());
    flows(&pg, &a, 1);
    link.silence();
    flows(&pg, &a, 2);
    assert_no_purge(&pg, &second, &a, "a");
}

#[test]
fn a_frozen_instance_is_replaced_and_writes_no_more_checkpoints() {
    let (pg, [a], app) = quick();
    let twin = app.twin();
    let (first, second) = (app.start(), twin.start());
    flows(&pg, &a, 1);
    first.signal(Signal::SIGSTOP);
    a.seed(&["item:2"]);
    write(&pg, 2);
    until_within(Duration::from_secs(30), "the standby takes over", || !a.exists("item:2"));
    assert_no_purge(&pg, &second, &a, "a");

    pg.sql(
        "CREATE TABLE writer (pid int);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO public.writer VALUES (pg_backend_pid()); RETURN NULL; END';
         CREATE TRIGGER note AFTER UPDATE ON pgsqueal.checkpoint EXECUTE FUNCTION note()",
    );
    first.signal(Signal::SIGCONT);
    first.until("the first stands by", || first.get("/status").1.contains("standby"));
    assert_no_purge(&pg, &second, &a, "a");
    assert_eq!(pg.one("SELECT count(DISTINCT pid) FROM writer"), "1");
}
