//! Tables and publications that are replaced or edited under the daemon.

use super::*;

#[test]
fn a_replaced_table_is_purged_and_not_fresh_until_setup_has_published_it() {
    let tables = ["remade", "swapped", "dropped"];
    let schema = tables.map(|table| PLAIN.replace('@', table)).concat();
    let watched = Watched::new(Postgres::start(), &schema, &tables.map(by_id).concat());
    let daemon = watched.run();
    let stale = ["remade:1", "swapped:1", "dropped:1"];
    watched.cache.seed(&["remade:lock", "dropped:lock", "canary:999"]);

    watched.cache.seed(&stale);
    watched.pg.sql(&format!(
        "DROP TABLE remade, dropped; {} {} ALTER TABLE swapped RENAME TO retired; ALTER TABLE shadow RENAME TO swapped",
        PLAIN.replace('@', "remade"),
        PLAIN.replace('@', "shadow"),
    ));
    watched.cache.until_gone(&stale);
    watched.until_not_fresh(&daemon, "does not include remade");
    watched.deletes("INSERT INTO canary VALUES (1)", &["canary:1"]);

    // The daemon starts again on what it knew, although a table is missing.
    daemon.stop();
    let daemon = watched.app.start();
    watched.purges("dropped:1", || watched.pg.sql(&PLAIN.replace('@', "dropped")));
    watched.until_not_fresh(&daemon, "pgsqueal setup");

    watched.cache.seed(&stale);
    watched.app.setup();
    watched.cache.until_gone(&stale);
    daemon.until_fresh();
    watched.deletes("INSERT INTO retired VALUES (2); INSERT INTO swapped VALUES (3)", &["swapped:3"]);
    assert_eq!(watched.cache.keys(), ["canary:999", "dropped:lock", "remade:lock"]);
}

fn survives_edits_of_the_publication(pg: Postgres) {
    let watched = Watched::new(pg, &PLAIN.replace('@', "item"), &by_id("item"));
    let daemon = watched.run();
    watched.cache.seed(&["item:lock"]);

    watched.pg.sql("ALTER PUBLICATION pgsqueal SET (publish = 'insert')");
    watched.until_not_fresh(&daemon, "does not send every INSERT, UPDATE, DELETE and TRUNCATE");
    watched.purges("item:1", || watched.app.setup());
    daemon.until_fresh();

    // Version 18 goes on streaming without the publication, and earlier ones fail at this point for ever.
    watched.purges("item:1", || {
        watched.pg.sql("DROP PUBLICATION pgsqueal");
        watched.pg.sql("INSERT INTO item VALUES (1)");
        watched.pg.sql("CREATE PUBLICATION pgsqueal FOR TABLE item, canary");
    });
    watched.settle(&daemon);
    watched.deletes("UPDATE item SET n = 1", &["item:1"]);

    daemon.stop();
    watched.cache.seed(&["item:2"]);
    watched.pg.sql("DROP PUBLICATION pgsqueal");
    watched.pg.sql("INSERT INTO item VALUES (2)");
    watched.app.setup();
    let daemon = watched.app.start();
    watched.cache.until_gone(&["item:2"]);
    daemon.until_fresh();
    watched.deletes("DELETE FROM item", &["item:1", "item:2"]);
    assert_eq!(watched.cache.keys(), ["item:lock"]);
}

#[test]
fn an_edited_or_recreated_publication_ends_in_a_purge() {
    survives_edits_of_the_publication(Postgres::start());
}

#[test]
fn an_edited_or_recreated_publication_ends_in_a_purge_on_18() {
    survives_edits_of_the_publication(Postgres::start_18(&[]));
}

#[test]
fn a_dbas_publication_of_all_tables_covers_later_ones_and_ignores_lookalikes() {
    let schema = PARTITIONED.replace('@', "item") + "CREATE PUBLICATION pgsqueal FOR ALL TABLES;";
    let watched = Watched::new(Postgres::start(), &schema, &by_id("item"));
    let daemon = watched.run();
    watched.cache.seed(&["item:7"]);
    watched.pg.sql("CREATE TABLE archive (LIKE item INCLUDING ALL); CREATE TABLE item_3 PARTITION OF item DEFAULT");
    watched.deletes("INSERT INTO archive VALUES (7); INSERT INTO item VALUES (200)", &["item:200"]);
    watched.settle(&daemon);
    assert_eq!(watched.cache.keys(), ["item:7"]);
}

#[test]
fn a_renamed_key_column_is_reported_and_its_rule_purged() {
    let watched = Watched::new(Postgres::start(), &PLAIN.replace('@', "item"), &by_id("item"));
    let daemon = watched.run();
    watched.cache.seed(&["item:lock"]);
    watched.pg.sql("ALTER TABLE item RENAME id TO item_id");
    watched.purges("item:1", || watched.pg.sql("INSERT INTO item VALUES (1)"));
    watched.until_not_fresh(&daemon, "has no column");

    watched.purges("item:999", || watched.pg.sql("ALTER TABLE item RENAME item_id TO id"));
    daemon.until_fresh();
    watched.deletes("DELETE FROM item", &["item:1"]);
    assert_eq!(watched.cache.keys(), ["item:lock"]);
}

#[test]
fn a_label_that_when_names_is_missed_after_a_rename_and_refused_by_setup() {
    let schema = "CREATE TYPE state AS ENUM ('draft', 'live'); CREATE TABLE post (id int PRIMARY KEY, state state);";
    let rule = "[[table]]\nname = 'post'\nkeys = [{ key = 'post:{id}', when = { state = 'Live' } }]";
    let watched = Watched::new(Postgres::start(), schema, rule);
    let daemon = watched.run();
    watched.cache.seed(&["post:lock"]);
    watched.pg.sql("ALTER TYPE state RENAME VALUE 'live' TO 'alive'");
    watched.until_not_fresh(&daemon, "has no label \"Live\"");
    watched.app.run(&["setup"]).fails(2, "did you mean `alive`?");

    watched.purges("post:1", || watched.pg.sql("ALTER TYPE state RENAME VALUE 'alive' TO 'live'"));
    daemon.until_fresh();
    watched.deletes("INSERT INTO post VALUES (2, 'live')", &["post:2"]);
    assert_eq!(watched.cache.keys(), ["post:lock"]);
}
