//! The journal and the commands, at size.

use std::fs;
use std::time::Duration;

use crate::rig::{Figures, Rig, mebibytes, seconds, until_drained};
use crate::support::{Proxy, Redis, until_within};

const PATIENCE: Duration = Duration::from_secs(600);

fn fill(redis: &Redis, prefix: &str, count: u64) {
    (1..=count).step_by(500_000).for_each(|first| redis.fill(prefix, first..=count.min(first + 499_999)));
}

/// Each of the rows has ten keys, of which one is cached.
pub fn outage(rows: u64) -> Figures {
    let (rig, down) = (Rig::new(rows, 32), Redis::start());
    let link = Proxy::to(&down.port);
    rig.app.configure_region("b", &format!("url = '{}'", link.redis_url()));
    rig.app.configure(
        "postgres.max_held_wal = '16MiB'\n[[table]]\nname = 'operational_records'\nkeys = ['record:{0..9}:{id}']",
    );
    rig.app.setup();
    let daemon = rig.app.start();
    daemon.until("both regions are fresh", || daemon.get("/fresh").0 == 200);
    link.cut();
    fill(&down, "record:9:", rows);
    let from = rig.pg.one("SELECT pg_current_wal_lsn()");
    rig.repeat(
        rows / 1000,
        "UPDATE operational_records SET updated_at = now() WHERE id BETWEEN i * 1000 - 999 AND i * 1000",
    );
    let released = format!(
        "SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots",
        rig.pg.one("SELECT pg_current_wal_lsn()")
    );
    until_within(PATIENCE, "the slot has moved on", || rig.pg.column(&released) == ["t"]);

    let command = |arguments: &[&str]| {
        let running = rig.app.spawn(arguments);
        let took = seconds(|| until_within(PATIENCE, "the command ends", || !running.is_running()));
        running.wait().ok();
        took
    };
    let journal: u64 =
        fs::read_dir(rig.app.path("journal")).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    let (status, why) = (command(&["status"]), command(&["why", "record:0:1"]));
    let catch_up = seconds(|| {
        link.heal();
        until_drained(&[&down]);
    });
    fill(&rig.redis, "record:9:", rows);
    let replay = command(&["replay", "--from-lsn", &from, "--region", "a"]);
    until_drained(&[&rig.redis]);
    vec![
        ("peak_mib", mebibytes(&daemon, "VmHWM")),
        ("journal_mib", journal as f64 / f64::from(1 << 20)),
        ("status_s", status),
        ("why_oldest_s", why),
        ("catch_up_keys_per_s", rows as f64 * 10.0 / catch_up),
        ("replay_keys_per_s", rows as f64 * 10.0 / replay),
    ]
}

/// Nine other keys stand beside each of ours. The pace is lifted, to show what the scan itself can do.
pub fn purge(keys: u64) -> Figures {
    let rig = Rig::new(1, 32);
    rig.app.configure("delivery.purge_rate = 100000000");
    rig.app.setup();
    fill(&rig.redis, "record:", keys);
    fill(&rig.redis, "other:", keys * 9);
    let running = rig.app.spawn(&["purge", "--all"]);
    let took = seconds(|| until_within(PATIENCE, "the purge ends", || !running.is_running()));
    assert_eq!(rig.redis.call::<u64>(&["DBSIZE"]), keys * 9);
    vec![("seconds", took), ("scanned_keys_per_s", keys as f64 * 10.0 / took)]
}
