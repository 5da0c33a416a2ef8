use std::fs;

use super::{Rig, settle};
use crate::support::*;

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, slug text, tags int[]); ALTER TABLE t REPLICA IDENTITY FULL";
const RULES: &str = "[[table]]\nname = 't'\nkeys = ['t:{id}', 'slug:{slug}', 'tag:{tags[]}']";

#[test]
fn a_row_past_a_limit_purges_only_its_template_and_names_the_cause() {
    let rig: Rig = Rig::start(SCHEMA, RULES);
    let at_the_limit = "INSERT INTO t VALUES (1, repeat('s', 16379), ARRAY(SELECT generate_series(1, 50000)))";
    rig.deletes(at_the_limit, &["t:1", "tag:50000", &format!("slug:{}", "s".repeat(16379))], &["tag:0", "slug:x"]);
    rig.deletes(
        "INSERT INTO t VALUES (2, repeat('secret', 3000), '{5}')",
        &["t:2", "tag:5", "slug:x"],
        &["t:1", "tag:0"],
    );
    rig.daemon.until_logged("longer than 16384 bytes");
    let many = "INSERT INTO t VALUES (3, 'three', ARRAY(SELECT generate_series(1, 50001)))";
    rig.deletes(many, &["t:3", "slug:three", "tag:0"], &["t:1", "slug:x", "tag:lock"]);
    rig.daemon.until_logged("more than 50000 keys");
    assert!(!rig.daemon.log().contains("secret"));
}

#[test]
fn an_odd_row_that_keeps_changing_does_not_keep_the_region_scanning() {
    let rig: Rig = Rig::start(SCHEMA, RULES);
    let [redis] = &rig.regions;
    redis.seed(&["t:2"]);
    rig.pg.sql("INSERT INTO t VALUES (1, repeat('s', 20000))");
    for n in 0..100 {
        redis.seed(&["t:1", "slug:x"]);
        rig.pg.sql(&format!("UPDATE t SET tags = '{{{n}}}'"));
        redis.until_gone(&["t:1"]);
    }
    settle(&rig.app);
    assert_eq!(redis.keys(), ["t:2"]);
    // With so few keys, a pass is one SCAN.
    let statistics: String = redis.call(&["INFO", "commandstats"]);
    let scans = statistics.split_once("cmdstat_scan:calls=").unwrap().1.split(',').next().unwrap();
    assert!(scans.parse::<u32>().unwrap() <= 20, "{scans} scans for 100 changes");
}

#[test]
fn a_huge_value_in_an_unused_column_has_its_key_deleted_and_its_memory_given_back() {
    let rig: Rig = Rig::start(ITEM_TABLE, ITEM_RULE);
    rig.deletes("INSERT INTO item VALUES (1, repeat(repeat('x', 1000), 100000))", &["item:1"], &["item:2"]);
    until("the daemon is back under 50 MiB", || {
        let status = fs::read_to_string(format!("/proc/{}/status", rig.daemon.pid())).unwrap();
        let kib = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
        kib.parse::<u64>().unwrap() < 50 << 10
    });
    rig.deletes("UPDATE item SET n = 1", &["item:1"], &["item:2"]);
}
