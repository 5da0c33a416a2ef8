//! `pgsqueal tail`

use serde_json::json as document;

use super::{assert_says, json};
use crate::support::postgres::Stop;
use crate::support::*;

const SCHEMA: &str = "CREATE TABLE tag (name text PRIMARY KEY);
    CREATE TABLE part (id int PRIMARY KEY) PARTITION BY LIST (id);";
const RULES: &str = "[[table]]\nname = 'item'\nkeys = ['item:{id}']
    [[table]]\nname = 'tag'\nkeys = [{ key = 'tag:{name}', regions = ['a'] }]
    [[table]]\nname = 'part'\nkeys = ['part:{id}']";
const TAILS: &str = "pg_replication_slots WHERE temporary";

#[test]
fn tail_prints_committed_keys_deletes_nothing_and_leaves_no_slot() {
    let (pg, [a, _b], app) = fixture_with(&format!("{ITEM_TABLE}{SCHEMA}"), RULES);
    app.configure_region("b", "prefix = 'b:'");
    app.run(&["tail"]).fails(1, "pgsqueal setup");
    app.run(&["tail", "--table", "itme"]).fails(2, "item");
    app.setup();
    let mut writer = pg.connect();
    writer.batch_execute("BEGIN; INSERT INTO noise VALUES ('')").unwrap();
    let text = app.spawn(&["tail"]);
    text.until_logged("open transaction");
    writer.batch_execute("ROLLBACK").unwrap();
    let lines = app.spawn(&["tail", "--json", "--table", "item", "--region", "b"]);
    for tail in [&text, &lines] {
        tail.until_logged("watching for commits");
    }

    a.seed(&["item:1"]);
    writer.batch_execute("BEGIN; INSERT INTO item VALUES (404); ROLLBACK").unwrap();
    pg.sql("INSERT INTO item VALUES (1); INSERT INTO tag VALUES (E'two\\nlines\\x1b[2J')");
    pg.sql("CREATE TABLE part_7 PARTITION OF part FOR VALUES IN (7); INSERT INTO part VALUES (7)");
    pg.sql("TRUNCATE item");
    for tail in [&text, &lines] {
        tail.until("the purge is printed", || tail.stdout().ends_with('\n') && tail.stdout().contains("truncated"));
    }
    let printed = text.stdout();
    assert_eq!(
        printed.lines().map(|line| line.splitn(3, "  ").last().unwrap()).collect::<Vec<_>>(),
        [
            "item  item:1  (in a)",
            "item  b:item:1  (in b)",
            r"tag  tag:two\nlines\x1b[2J  (in a)",
            "part  part:7  (in a)",
            "part  b:part:7  (in b)",
            "item  purge item:{id}  (it was truncated)"
        ]
    );
    let [key, purge] = lines.stdout().lines().map(json).collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(
        (&key["key"], &key["regions"], &purge["purge"]),
        (&"b:item:1".into(), &document!(["b"]), &"item:{id}".into())
    );
    assert_says(&printed, &[key["lsn"].as_str().unwrap(), key["at"].as_str().unwrap()]);
    assert!(a.exists("item:1"));

    let end = pg.one("SELECT pg_current_wal_lsn()");
    until("the slots follow", || {
        pg.one(&format!("SELECT count(*) FROM {TAILS} AND confirmed_flush_lsn >= '{end}'")) == "2"
    });
    lines.kill();
    until("its slot goes", || pg.one(&format!("SELECT count(*) FROM {TAILS}")) == "1");

    pg.set("synchronous_standby_names", "*");
    until("tail is no synchronous standby", || {
        pg.one("SELECT sync_state FROM pg_stat_replication WHERE flush_lsn IS NULL") == "async"
    });
    pg.stop(Stop::Fast);
    assert_eq!(text.wait().status, 1);
}
