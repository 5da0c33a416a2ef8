//! `/healthz`, `/readyz`, `/fresh`, `/status` and the service manager's socket.

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use nix::sys::signal::kill;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};

use super::{assert_answers, json, until_answers, until_fresh};
use crate::support::postgres::Stop;
use crate::support::process::Signal;
use crate::support::*;

#[test]
fn probes_tell_a_dead_region_from_a_dead_database_and_show_no_secret() {
    let (pg, [a], app) = fixture();
    let b = Redis::start_with(&["--requirepass", "hunter2"]);
    app.configure_region("b", &format!("url = 'redis://:hunter2@127.0.0.1:{}'", b.port));
    app.set_postgres(&pg.url_as("postgres:hunter2"));
    let daemon = app.start();
    until_fresh(&daemon);
    assert_answers(&daemon, "/readyz", 200, "active");
    assert_answers(&daemon, "/fresh?region=c", 404, "c");
    assert_answers(&daemon, "/nothing", 404, "/metrics");

    b.kill();
    a.seed(&["item:77123"]);
    pg.sql("INSERT INTO item VALUES (77123)");
    a.until_gone(&["item:77123"]);
    until_answers(&daemon, "/fresh?region=b", 503, &format!("region b: Redis at 127.0.0.1:{}", b.port));
    assert_answers(&daemon, "/fresh", 503, "region b");
    until_answers(&daemon, "/fresh?region=a", 200, "fresh");
    assert_answers(&daemon, "/healthz", 200, "ok");
    assert_answers(&daemon, "/readyz", 200, "active");
    assert_eq!(daemon.metric("pgsqueal_region_up{region=\"b\""), 0.0);
    assert!(daemon.metric("pgsqueal_region_errors_total{region=\"b\",source=\"redis\"") > 0.0);
    assert_eq!(daemon.metric("pgsqueal_region_errors_total{region=\"a\""), 0.0);
    let status = json(&daemon.get("/status").1);
    assert_eq!((&status["fresh"], &status["regions"][1]["fresh"]), (&false.into(), &false.into()));
    assert!(status["regions"][1]["lag_bytes"].as_u64().is_some());
    let shown = ["/status", "/metrics", "/fresh"].map(|path| daemon.get(path).1).concat() + &daemon.log();
    assert!(!shown.contains("hunter2") && !shown.contains("item:77123"), "{shown}");

    b.restart();
    until_fresh(&daemon);
    let incidents = json(&daemon.get("/status").1)["incidents"].take();
    let in_b = |kind: &str| incidents.as_array().unwrap().iter().any(|it| it["kind"] == kind && it["region"] == "b");
    assert!(in_b("trouble") && in_b("recovery"), "{incidents}");

    pg.stop(Stop::Fast);
    until_answers(&daemon, "/readyz", 503, "not streaming");
    assert_answers(&daemon, "/fresh?region=a", 503, "not streaming");
    assert_answers(&daemon, "/wait?lsn=0/1&timeout=0", 504, "not streaming");
    assert_answers(&daemon, "/healthz", 200, "ok");
    daemon.until("lag grows with no sample", || daemon.metric("pgsqueal_region_lag_seconds{region=\"a\"") > 1.0);
    assert!(daemon.metric("pgsqueal_postgres_errors_total") > 0.0);
    assert_eq!(json(&app.run(&["status", "--json"]).ok())["role"], "connecting");
    pg.start_again();
    until_fresh(&daemon);
}

/// A process of the test's own PostgreSQL, stopped until this is dropped.
struct Stopped(Pid);

impl Drop for Stopped {
    fn drop(&mut self) {
        _ = kill(self.0, Signal::SIGCONT);
    }
}

#[test]
fn lag_grows_when_the_stream_stalls_although_no_commit_arrives() {
    let (pg, [_a], app) = fixture();
    let daemon = app.start();
    until_fresh(&daemon);
    let sender = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'pgsqueal'";
    let stalled = Stopped(Pid::from_raw(pg.one(sender).parse().unwrap()));
    kill(stalled.0, Signal::SIGSTOP).unwrap();

    pg.sql("INSERT INTO noise VALUES ('no key comes of this')");
    until_answers(&daemon, "/fresh", 503, "behind the primary");
    assert!(daemon.metric("pgsqueal_region_lag_seconds") >= 2.0);
    assert!(daemon.metric("pgsqueal_region_lag_bytes") > 0.0);
    assert_eq!((daemon.metric("pgsqueal_region_fresh"), daemon.metric("pgsqueal_region_up")), (0.0, 1.0));
    assert_eq!(daemon.metric("pgsqueal_table_rows_total"), 0.0);

    drop(stalled);
    daemon.until("lag is gone", || daemon.metric("pgsqueal_region_lag_seconds") == 0.0);
    until_fresh(&daemon);
}

#[test]
fn systemd_and_healthz_follow_the_thread_that_deletes_and_http_waits_for_its_port() {
    let (pg, [a], app) = fixture();
    let socket = UnixDatagram::bind(app.path("notify")).unwrap();
    socket.set_nonblocking(true).unwrap();
    app.env("NOTIFY_SOCKET", app.path("notify").to_str().unwrap());
    let mut heard = String::new();
    let mut until_heard = |state: &str, times: usize| {
        until(&format!("systemd hears {state}"), || {
            let mut datagram = [0; 256];
            while let Ok(length) = socket.recv(&mut datagram) {
                heard += str::from_utf8(&datagram[..length]).unwrap();
            }
            heard.matches(state).count() >= times
        });
        heard.clone()
    };
    let link = Proxy::to(&pg.port);
    link.cut();
    app.set_postgres(&pg.url_at(&link.port));
    let squatter = TcpListener::bind(("127.0.0.1", app.port.number)).unwrap();

    let daemon = app.spawn(&["run"]);
    assert!(!until_heard("WATCHDOG=1", 2).contains("READY=1"));
    link.heal();
    assert!(until_heard("READY=1", 1).contains("STATUS=active"));
    a.seed(&["item:1", "item:2"]);
    pg.sql("INSERT INTO item VALUES (1)");
    a.until_gone(&["item:1"]);
    assert_eq!(a.keys(), ["item:2"]);
    daemon.until_logged("is in use");

    drop(squatter);
    daemon.until_ready();

    // Reading a configuration that has become a pipe blocks the thread that deletes.
    let (config, path) = (app.config(), app.path("config.toml"));
    fs::remove_file(&path).unwrap();
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    let beats = until_heard("WATCHDOG=1", 0).matches("WATCHDOG=1").count();
    daemon.signal(Signal::SIGHUP);
    until_answers(&daemon, "/healthz", 503, "stuck");
    assert_answers(&daemon, "/fresh", 503, "behind the primary");
    assert!(until_heard("WATCHDOG=1", 0).matches("WATCHDOG=1").count() < beats + 5);
    fs::write(&path, config).unwrap();
    until_answers(&daemon, "/healthz", 200, "ok");
    until_heard("WATCHDOG=1", beats + 2);
    daemon.stop();
    until_heard("STOPPING=1", 1);
}
