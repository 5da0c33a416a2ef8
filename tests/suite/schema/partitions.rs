//! Rows that live in partitions and in inheritance children.

use super::*;

#[test]
fn every_leaf_answers_to_its_roots_rules() {
    let schema = PARTITIONED.replace('@', "item")
        + "CREATE TABLE item_odd (n int, gone int, slug text NOT NULL, id int PRIMARY KEY);
           ALTER TABLE item_odd DROP gone;
           ALTER TABLE item ATTACH PARTITION item_odd FOR VALUES FROM (200) TO (300);
           CREATE TABLE animal (id int PRIMARY KEY);
           CREATE TABLE \"Big.Cat\" (lives int, PRIMARY KEY (id)) INHERITS (animal);";
    let watched = Watched::new(Postgres::start(), &schema, &["item", "item_2", "animal"].map(by_id).concat());
    let daemon = watched.run();
    watched.cache.seed(&["item:999", "item:lock", "animal:999"]);

    watched.deletes("INSERT INTO item VALUES (1, 'a', 7), (200, 'b', 8)", &["item:1", "item:200"]);
    // A partition with rules of its own has both sets.
    watched.deletes("UPDATE item SET id = 100 WHERE id = 1", &["item:1", "item:100", "item_2:100"]);
    watched.deletes("INSERT INTO \"Big.Cat\" VALUES (5, 9)", &["animal:5"]);
    watched.deletes("DELETE FROM animal", &["animal:5"]);
    watched.pg.sql(
        "CREATE TABLE item_deep PARTITION OF item DEFAULT PARTITION BY HASH (id);
         CREATE TABLE item_deeper PARTITION OF item_deep FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    );
    watched.deletes("INSERT INTO item VALUES (300)", &["item:300"]);
    watched.settle(&daemon);
    assert_eq!(watched.cache.keys(), ["animal:999", "item:999", "item:lock"]);

    watched.purges("item:999", || watched.pg.sql("TRUNCATE item_odd"));
    daemon.until_fresh();
    assert_eq!(watched.cache.keys(), ["animal:999", "item:lock"]);
}

#[test]
fn an_unlogged_leaf_or_a_new_child_is_reported_until_its_repair_purges() {
    let schema = PARTITIONED.replace('@', "item") + &PLAIN.replace('@', "animal");
    let watched = Watched::new(Postgres::start(), &schema, &["item", "animal"].map(by_id).concat());
    let daemon = watched.run();
    watched.cache.seed(&["item:lock"]);

    watched.pg.sql("ALTER TABLE item_1 SET UNLOGGED");
    watched.until_not_fresh(&daemon, "ALTER TABLE public.item_1 SET LOGGED;");
    watched.pg.sql("CREATE TABLE cat (PRIMARY KEY (id)) INHERITS (animal)");
    watched.cache.seed(&["animal:1"]);
    watched.pg.sql("INSERT INTO item VALUES (1); INSERT INTO cat VALUES (1)");
    watched.purges("item:1", || watched.pg.sql("ALTER TABLE item_1 SET LOGGED"));

    watched.until_not_fresh(&daemon, "does not include public.cat (part of animal)");
    watched.deletes("INSERT INTO canary VALUES (1)", &["canary:1"]);
    assert!(watched.cache.exists("animal:1"));
    watched.app.setup();
    watched.cache.until_gone(&["animal:1"]);
    daemon.until_fresh();
    watched.deletes("UPDATE cat SET n = 1", &["animal:1"]);
    assert_eq!(watched.cache.keys(), ["item:lock"]);
}

#[test]
fn an_attached_table_too_busy_to_measure_is_taken_to_hold_rows() {
    let watched = Watched::new(Postgres::start(), &PARTITIONED.replace('@', "item"), &by_id("item"));
    watched.app.setup();
    watched.cache.seed(&["item:999", "item:lock"]);
    watched.pg.sql("CREATE TABLE item_3 (LIKE item INCLUDING ALL); ALTER TABLE item ATTACH PARTITION item_3 DEFAULT");
    let mut holder = watched.pg.connect();
    holder.batch_execute("BEGIN; LOCK item_3").unwrap();
    let daemon = watched.app.start();
    daemon.until_logged("item_3 was attached");
    holder.batch_execute("COMMIT").unwrap();
    watched.cache.until_gone(&["item:999"]);
    assert_eq!(watched.cache.keys(), ["item:lock"]);
}
