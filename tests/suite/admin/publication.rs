//! How `setup` reconciles a publication: its own fully, and a DBA's only where no one else is affected.

use super::*;

const TABLES: &str = "
    CREATE TABLE item (id int PRIMARY KEY, slug text, n int);
    CREATE TABLE child (PRIMARY KEY (id)) INHERITS (item);
    CREATE TABLE part (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
    CREATE TABLE part_1 PARTITION OF part DEFAULT;
    CREATE TABLE other (id int PRIMARY KEY);
    CREATE TABLE log (line text);
    INSERT INTO item VALUES (1); INSERT INTO child VALUES (2); INSERT INTO part VALUES (1); INSERT INTO log VALUES ('');";
const WRITES: &str = "UPDATE item SET n = 1; UPDATE part SET n = 1; UPDATE log SET line = line";

fn rules() -> String {
    rule("item", "{ key = 'item:{id}', changed = ['n'] }") + &rule("part", "'part:{id}'")
}

#[test]
fn setup_follows_the_rules_and_touches_only_what_differs() {
    let pg = Postgres::start();
    pg.sql(TABLES);
    let app = without_redis(&pg, &(rules() + &rule("other", "'other:{id}'")));
    app.setup();
    assert_eq!(published(&pg), ["child", "item", "other", "part"]);
    writes_nothing(&pg, || app.setup());

    let untouched = || {
        pg.column(
            "SELECT oid::text FROM pg_publication_rel WHERE prrelid = 'item'::regclass
             UNION ALL SELECT xmin::text FROM pg_publication UNION ALL SELECT xmin::text FROM pgsqueal.checkpoint",
        )
    };
    let before = untouched();
    pg.sql("ALTER PUBLICATION pgsqueal DROP TABLE child");
    app.configure(&rules());
    app.setup();
    assert_eq!(published(&pg), ["child", "item", "part"]);
    assert_eq!(untouched(), before);

    pg.sql("ALTER PUBLICATION pgsqueal SET (publish = 'insert', publish_via_partition_root = true)");
    psql(&pg, &app, &app.run(&["setup", "--dry-run"]).ok());
    assert_eq!(pg.one("SELECT pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot FROM pg_publication"), "t");

    // A second slot on the same publication keeps its tables.
    let second = without_redis(&pg, &format!("postgres.slot = 'second'\n{}", rule("other", "'other:{id}'")));
    second.setup();
    writes_nothing(&pg, || app.setup());
    assert_eq!(published(&pg), ["child", "item", "other", "part"]);

    if pg.version() == 14 {
        app.configure("postgres.key_columns_only = true");
        writes_nothing(&pg, || app.run(&["setup"]).fails(1, "needs PostgreSQL 15"));
    }
}

#[test]
fn a_dbas_publication_is_left_alone_when_it_suffices_or_serves_others() {
    let pg = Postgres::start_18(&[]);
    pg.sql(TABLES);
    let app = without_redis(&pg, &rules());
    app.setup();
    let replace = |with: &str| pg.sql(&format!("DROP PUBLICATION pgsqueal; CREATE PUBLICATION pgsqueal {with}"));

    for sufficient in [
        "FOR ALL TABLES",
        "FOR TABLES IN SCHEMA public",
        "FOR TABLE item, part, other",
        "FOR TABLE item (id, n), part_1",
        "FOR TABLES IN SCHEMA public, TABLE item WHERE (id > 5)",
    ] {
        replace(sufficient);
        writes_nothing(&pg, || app.setup());
    }
    for shared in [
        "FOR ALL TABLES WITH (publish = 'insert')",
        "FOR TABLE item, part, log WITH (publish = 'insert')",
        "FOR TABLE item, part, other WITH (publish_via_partition_root = true)",
        "FOR TABLE item WHERE (id > 5), part, other",
        "FOR TABLE item (id), part, other",
    ] {
        replace(shared);
        writes_nothing(&pg, || app.run(&["setup"]).fails(1, "also serves tables that no rule names"));
        pg.sql(WRITES);
    }
    // A partition's siblings are other tables too.
    replace("FOR TABLE part WITH (publish = 'insert')");
    app.configure(&rule("part_1", "'part:{id}'"));
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "also serves tables that no rule names"));
    app.configure(&rules());
    for mendable in [
        "",
        "FOR TABLE other",
        "FOR TABLE item WHERE (id > 5), part_1 WHERE (id > 5)",
        "FOR TABLE item (id), part (id) WITH (publish = 'update', publish_via_partition_root = true)",
    ] {
        replace(mendable);
        app.setup();
        let whole =
            "SELECT tablename FROM pg_publication_tables WHERE rowfilter IS NULL AND 'n' = ANY (attnames) ORDER BY 1";
        assert_eq!(pg.column(whole), ["child", "item", "part_1"], "{mendable}");
        writes_nothing(&pg, || app.setup());
        pg.sql(WRITES);
    }
}

#[test]
fn key_columns_only_lists_the_rules_and_the_identitys_columns_and_can_be_undone() {
    let pg = Postgres::start_18(&[]);
    pg.sql(TABLES);
    let app = without_redis(&pg, &rules());
    let sent = |narrow: bool| {
        app.configure(&format!("postgres.key_columns_only = {narrow}"));
        app.setup();
        writes_nothing(&pg, || app.setup());
        pg.sql(WRITES);
        pg.column("SELECT tablename || attnames::text FROM pg_publication_tables ORDER BY 1")
    };
    let everything = ["child{id,slug,n}", "item{id,slug,n}", "part_1{id,n}"];
    assert_eq!(sent(false), everything);
    assert_eq!(sent(true), ["child{id,n}", "item{id,n}", "part_1{id}"]);
    app.configure(&(rule("item", "{ key = 'slug:{slug}', on = ['insert'] }") + &rule("part", "'parts'")));
    assert_eq!(sent(true), ["child{id,slug}", "item{id,slug}", "part_1{id}"]);
    assert_eq!(sent(false), everything);
    assert_eq!(published(&pg), ["child", "item", "part"]);

    pg.sql("DROP PUBLICATION pgsqueal; CREATE PUBLICATION pgsqueal FOR ALL TABLES");
    app.configure("postgres.key_columns_only = true");
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "has whole schemas"));
}
