//! Three shards that reshard and fail over.

use super::servers::Servers;
use super::*;

const ROWS: u64 = 6000;
/// The third shard's lowest slot.
const THIRD: u16 = 10922;
const ROW_KEYS: &str = "item:[0-9]*";
const SPARE: usize = 3;

fn has_marker(node: &Redis) -> bool {
    node.count("pgsqueal:*{*}") > 0
}

#[test]
fn deletes_and_replays_follow_moving_slots_and_nothing_is_purged() {
    let servers = Servers::cluster(1);
    let (pg, app) = fixture_on(&servers, ROWS);
    servers.seed(&[UNCHANGED, FOREIGN]);
    servers.fill(1..=ROWS);
    let daemon = app.start();
    let start = position(&pg).to_string();
    until("each shard has a marker", || servers.nodes[..3].iter().all(has_marker));

    let (mut across, mut out) = (servers.migration(2, 0), servers.migration(2, SPARE));
    update_throughout(&pg, ROWS, || {
        (THIRD..THIRD + 100).for_each(|slot| across.move_slot(slot));
        (THIRD + 100..THIRD + 200).for_each(|slot| out.move_slot(slot));
        until("the new shard has a marker", || has_marker(&servers.nodes[SPARE]));
    });
    servers.until_only(&[UNCHANGED, FOREIGN]);

    // Two keys of one slot, with one on each side of a migration that stays open.
    let pair = ["item:100", "item:89230"];
    let slot = servers.slot(pair[0]);
    assert_eq!(slot, servers.slot(pair[1]));
    settle(&pg, &daemon, "a");
    servers.seed(&pair);
    let mut stuck = servers.migration(2, 1);
    stuck.open(slot);
    assert!(stuck.move_keys(slot, 1));
    pg.sql("INSERT INTO item VALUES (100, '', 0), (89230, '', 0) ON CONFLICT (id) DO UPDATE SET n = 0");
    servers.until_only(&[UNCHANGED, FOREIGN]);
    stuck.finish(slot);

    settle(&pg, &daemon, "a");
    daemon.stop();
    servers.fill(1..=ROWS);
    app.run(&["replay", "--from-lsn", &start]).ok();
    assert_eq!(servers.keys(), [UNCHANGED, FOREIGN]);
    servers.assert_nothing_was_denied();
}

#[test]
fn a_purge_catches_keys_that_move_to_a_node_which_it_has_scanned_or_does_not_know() {
    let servers = Servers::cluster(1);
    let (_pg, app) = fixture_on(&servers, 0);
    app.configure("delivery.purge_rate = 3000");
    // The highest, which the servers that scan slot by slot reach last.
    let slots = 16234..16384;
    let purge_while = |moving: &mut dyn FnMut()| {
        let full = servers.nodes[2].count(ROW_KEYS);
        let purge = app.spawn(&["purge", "--table", "item"]);
        purge.until("the purge has begun", || servers.nodes[2].count(ROW_KEYS) < full);
        // Held still, so that the keys move in mid-pass however slow this machine is.
        purge.signal(process::Signal::SIGSTOP);
        moving();
        assert!(servers.nodes[0].count(ROW_KEYS) + servers.nodes[SPARE].count(ROW_KEYS) > 0);
        purge.signal(process::Signal::SIGCONT);
        purge.wait().ok();
        assert_eq!(servers.keys(), [FOREIGN]);
    };
    let fill_the_third_shard = || {
        servers.fill(1..=12_000);
        servers.nodes[..2].iter().for_each(|node| node.call(&["FLUSHALL"]));
        servers.seed(&[FOREIGN]);
    };

    // No slot changes hands: the migrations were open before the purge, and stay open.
    fill_the_third_shard();
    let mut out = servers.migration(2, SPARE);
    slots.clone().for_each(|slot| out.open(slot));
    purge_while(&mut || slots.clone().for_each(|slot| _ = out.move_keys(slot, 100)));
    for (node, slot) in [2, SPARE].into_iter().flat_map(|node| slots.clone().map(move |slot| (node, slot))) {
        servers.nodes[node].call::<()>(&["CLUSTER", "SETSLOT", &slot.to_string(), "STABLE"]);
    }

    fill_the_third_shard();
    let mut across = servers.migration(2, 0);
    purge_while(&mut || slots.clone().for_each(|slot| across.move_slot(slot)));
    servers.assert_nothing_was_denied();
}

#[test]
fn a_shard_that_fails_over_during_updates_or_a_purge_loses_every_stale_key() {
    let servers = Servers::cluster(2);
    servers.replicate(3, 0);
    servers.replicate(4, 1);
    let (pg, app) = fixture_on(&servers, ROWS);
    app.configure("delivery.purge_rate = 4000");
    servers.seed(&[UNCHANGED, FOREIGN]);
    servers.fill(1..=ROWS);
    let daemon = app.start();
    until("the replicas have their markers", || servers.nodes[3..].iter().all(has_marker));

    // The replica lags: it can no longer log in, so it keeps keys that its primary goes on to delete.
    servers.nodes[3].call::<()>(&["CONFIG", "SET", "masteruser", "nobody", "masterauth", "none"]);
    servers.nodes[3].call::<()>(&["CLIENT", "KILL", "TYPE", "master"]);
    update_throughout(&pg, ROWS, || {
        until("the replica is behind", || servers.nodes[0].count(ROW_KEYS) + 50 < servers.nodes[3].count(ROW_KEYS));
        servers.nodes[0].kill();
        servers.take_over(3);
    });
    settle(&pg, &daemon, "a");
    servers.until_only(&[UNCHANGED, FOREIGN]);

    servers.fill(ROWS + 1..=2 * ROWS);
    let full = servers.nodes[1].count(ROW_KEYS);
    pg.sql("TRUNCATE item");
    until("the purge has begun", || servers.nodes[1].count(ROW_KEYS) < full);
    // With it goes the last node that the configuration lists.
    servers.nodes[1].kill();
    servers.take_over(4);
    servers.until_only(&[FOREIGN]);
    settle(&pg, &daemon, "a");
}
