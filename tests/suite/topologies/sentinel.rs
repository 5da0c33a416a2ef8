//! A primary that Sentinel replaces.

use super::servers::{SENTINEL_PASSWORD, Servers, until_in_step};
use super::*;

const ROWS: u64 = 6000;

#[test]
fn deletes_follow_sentinel_through_a_crash_and_a_forced_failover_under_load() {
    let servers = Servers::behind_sentinel(2);
    let (pg, app) = fixture_on(&servers, ROWS);
    let (absent, sentinel) = (process::Port::reserve(), servers.sentinel.as_ref().unwrap());
    app.configure_region("a", &format!("sentinel.nodes = ['redis://127.0.0.1:{absent}', '{}']", sentinel.url()));
    servers.seed(&[UNCHANGED, FOREIGN]);
    servers.fill(1..=ROWS);
    let daemon = app.start();
    until("the replicas have the marker", || servers.nodes.iter().all(|node| node.count("pgsqueal:*") > 0));

    update_throughout(&pg, ROWS, || {
        servers.nodes[0].kill();
        until("Sentinel names a replica", || servers.primaries()[0].port.number != servers.nodes[0].port.number);
    });
    servers.until_only(&[UNCHANGED, FOREIGN]);

    // This time the old primary goes on taking deletes, which the new one never hears of.
    servers.nodes[1..]
        .iter()
        .filter(|node| node.port.number != servers.primaries()[0].port.number)
        .for_each(until_in_step);
    settle(&pg, &daemon, "a");
    servers.fill(1..=ROWS);
    update_throughout(&pg, ROWS, || servers.force_failover());
    servers.until_only(&[UNCHANGED, FOREIGN]);
    settle(&pg, &daemon, "a");
    assert_eq!(servers.keys(), [UNCHANGED, FOREIGN]);
    servers.assert_nothing_was_denied();
    assert!(!daemon.log().contains(SENTINEL_PASSWORD));
}
