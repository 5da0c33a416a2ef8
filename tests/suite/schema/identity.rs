//! Old values, generated columns and column lists, as the daemon meets them.

use super::*;

const SLUG_RULE: &str = "[[table]]\nname = 'item'\nkeys = ['item:{id}', 'slug:{slug}']\n";

#[test]
fn each_leaf_needs_its_own_identity_later_ones_too() {
    let schema = PARTITIONED.replace('@', "item")
        + "ALTER TABLE item REPLICA IDENTITY FULL; ALTER TABLE item_1 REPLICA IDENTITY FULL;";
    let watched = Watched::new(Postgres::start(), &schema, SLUG_RULE);
    watched.app.run(&["setup"]).fails(1, "does not send for public.item_2 (part of item)");
    watched.pg.sql("ALTER TABLE item_2 REPLICA IDENTITY FULL; INSERT INTO item VALUES (1, 'a')");
    let daemon = watched.run();
    watched.cache.seed(&["other:1"]);
    watched.deletes("UPDATE item SET slug = 'b'", &["item:1", "slug:a", "slug:b"]);

    watched.pg.sql("CREATE TABLE item_3 PARTITION OF item DEFAULT; INSERT INTO item VALUES (200, 'c')");
    watched.until_not_fresh(&daemon, "ALTER TABLE public.item_3 REPLICA IDENTITY");
    // The old slug is not sent, so only a purge can remove its key.
    watched.purges("slug:c", || watched.pg.sql("UPDATE item SET slug = 'd' WHERE id = 200"));
    daemon.stop();
    watched.app.run(&["run"]).fails(1, "ALTER TABLE public.item_3 REPLICA IDENTITY");

    watched.pg.sql("ALTER TABLE item_3 REPLICA IDENTITY FULL");
    let daemon = watched.app.start();
    watched.settle(&daemon);
    watched.cache.seed(&["slug:other"]);
    watched.deletes("DELETE FROM item WHERE id = 200", &["item:200", "slug:d"]);
    assert_eq!(watched.cache.keys(), ["other:1", "slug:other"]);
}

#[test]
fn a_stored_generated_column_makes_keys_on_18_and_a_new_expression_purges() {
    let schema =
        "CREATE TABLE item (id int PRIMARY KEY, name text, slug text GENERATED ALWAYS AS (lower(name)) STORED);
                  ALTER TABLE item REPLICA IDENTITY FULL;
                  CREATE TABLE total (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL);
                  CREATE PUBLICATION pgsqueal FOR TABLES IN SCHEMA public WITH (publish_generated_columns = stored);";
    let watched = Watched::new(Postgres::start_18(&[]), schema, &(by_id("total") + SLUG_RULE));
    let daemon = watched.run();
    watched.cache.seed(&["item:lock", "slug:other"]);
    watched.deletes("INSERT INTO item VALUES (1, 'Ada')", &["item:1", "slug:ada"]);
    watched.deletes("UPDATE item SET name = 'Bob'", &["item:1", "slug:ada", "slug:bob"]);

    watched.cache.seed(&["total:1"]);
    watched.pg.sql(
        "ALTER TABLE item ALTER slug SET EXPRESSION AS (upper(name)); ALTER TABLE total ALTER twice SET EXPRESSION AS (id * 3)",
    );
    watched.cache.until_gone(&["slug:other", "total:1"]);
    daemon.until_fresh();
    assert_eq!(watched.cache.keys(), ["item:lock"]);
}

#[test]
fn key_columns_only_keeps_every_delete_and_a_row_filter_is_a_fault() {
    let schema = PARTITIONED.replace('@', "part") + &PLAIN.replace('@', "item");
    let watched = Watched::new(Postgres::start_18(&[]), &schema, &["part", "item"].map(by_id).concat());
    watched.app.configure("postgres.key_columns_only = true");
    let daemon = watched.run();
    watched.cache.seed(&["part:999", "item:lock"]);
    watched.deletes("INSERT INTO item VALUES (1); INSERT INTO part VALUES (1)", &["item:1", "part:1"]);
    watched.deletes("UPDATE item SET n = 2; UPDATE part SET n = 2", &["item:1", "part:1"]);
    watched.pg.sql("CREATE TABLE part_3 PARTITION OF part DEFAULT");
    watched.deletes("INSERT INTO part VALUES (200)", &["part:200"]);

    watched
        .pg
        .sql("ALTER PUBLICATION pgsqueal DROP TABLE item; ALTER PUBLICATION pgsqueal ADD TABLE item WHERE (id > 5)");
    watched.until_not_fresh(&daemon, "has a row filter on item");
    watched.purges("item:1", || watched.app.setup());
    watched.settle(&daemon);
    assert_eq!(watched.cache.keys(), ["item:lock", "part:999"]);
}
