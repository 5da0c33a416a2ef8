//! What `setup` refuses before any DDL, and whether the fixes that it offers work.

use super::*;

const BY_ID: &str = "'t:{id}'";
const BY_SLUG: &str = "'t:{id}', 'slug:{slug}'";

/// Follows the fix for one refused table, and checks that the application can write before and after.
#[track_caller]
fn mend(pg: &Postgres, app: &App, schema: &str, keys: &str, cause: &str, remedy: &str) {
    pg.sql(&format!("DROP TABLE IF EXISTS t CASCADE; {schema}; INSERT INTO t (id, slug) VALUES (1, '\"a\"')"));
    app.configure(&rule("t", keys));
    let refusal = writes_nothing(pg, || app.run(&["setup"]).fails(1, cause));
    assert!(fix_in(&refusal).contains(remedy), "{schema}: {refusal}");
    psql(pg, app, &fix_in(&refusal).replace('\n', "\nUPDATE t SET slug = slug;\n"));
    app.setup();
    pg.sql("UPDATE t SET slug = '\"b\"'; DELETE FROM t");
}

#[test]
fn a_table_whose_old_values_are_not_sent_is_refused_with_the_cheapest_safe_identity() {
    let pg = Postgres::start();
    let app = without_redis(&pg, ITEM_RULE);
    let (old_slug, none) = ("needs the old value of t.slug", "has no replica identity");
    let table = |columns: &str| format!("CREATE TABLE t ({columns})");
    let plain = table("id int PRIMARY KEY, slug text NOT NULL");
    for (schema, keys, cause, remedy) in [
        (plain.clone(), BY_SLUG, old_slug, "ON public.t (id, slug);"),
        (table("id int PRIMARY KEY, slug text"), BY_SLUG, old_slug, "IDENTITY FULL"),
        (table("id int PRIMARY KEY, slug jsonb NOT NULL"), BY_SLUG, old_slug, "IDENTITY FULL"),
        (table("id int, slug text NOT NULL, PRIMARY KEY (id) INCLUDE (slug)"), BY_SLUG, old_slug, "(id, slug);"),
        (table("id int PRIMARY KEY, slug text NOT NULL UNIQUE"), "'slug:{slug}'", old_slug, "INDEX t_slug_key"),
        (table("id int, slug text"), BY_ID, none, "IDENTITY FULL"),
        (table("id int, slug text"), "{ key = 't:{id}', on = ['insert'] }", none, "IDENTITY FULL"),
        (table("id int NOT NULL UNIQUE, slug text"), BY_ID, none, "INDEX t_id_key"),
        (table("id int PRIMARY KEY DEFERRABLE, slug text NOT NULL"), BY_SLUG, none, "IDENTITY FULL"),
        (format!("{plain}; ALTER TABLE t REPLICA IDENTITY NOTHING"), BY_ID, "NOTHING", "IDENTITY DEFAULT"),
        (
            format!(
                "{plain}; CREATE UNIQUE INDEX i ON t (slug); ALTER TABLE t REPLICA IDENTITY USING INDEX i; DROP INDEX i"
            ),
            BY_ID,
            "index was dropped",
            "IDENTITY DEFAULT",
        ),
        (
            format!("{plain}; CREATE TABLE \"t 2\" () INHERITS (t)"),
            BY_ID,
            "(part of t)",
            "\"t 2\" REPLICA IDENTITY FULL",
        ),
        (
            format!(
                "{plain} PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
                 CREATE TABLE \"T2\" PARTITION OF t DEFAULT"
            ),
            BY_SLUG,
            "1 more like it",
            "ON public.\"T2\" (id, slug);",
        ),
        (plain.replace("TABLE", "UNLOGGED TABLE"), BY_ID, "UNLOGGED", "SET LOGGED"),
        // Another subscriber finds rows by the primary key, so that stays in the identity.
        (
            table("id int PRIMARY KEY, slug text NOT NULL UNIQUE") + "; CREATE PUBLICATION theirs FOR TABLE t",
            "'slug:{slug}'",
            old_slug,
            "(id, slug);",
        ),
    ] {
        mend(&pg, &app, &schema, keys, cause, remedy);
    }

    // A partition that is made later gets only the primary key.
    pg.sql("DROP TABLE t; CREATE TABLE t (id int NOT NULL, slug text) PARTITION BY LIST (id)");
    app.configure(&rule("t", BY_SLUG));
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "will fail in a new partition"));
    pg.sql("CREATE TABLE t1 PARTITION OF t DEFAULT; ALTER TABLE t1 REPLICA IDENTITY FULL");
    app.run(&["setup"]).fails(0, "will fail in a new partition");
    pg.sql("ALTER TABLE t ADD PRIMARY KEY (id)");
    assert!(app.run(&["check"]).stdout.contains("will cause purges in a new partition"));
    app.configure(&rule("t", BY_ID));
    assert!(!app.run(&["setup"]).text().contains("new partition"));

    // An insert has no old row.
    pg.sql(&format!("DROP TABLE t; {plain}"));
    app.configure(&rule("t", "{ key = 'slug:{slug}', on = ['insert'] }"));
    app.setup();
}

#[test]
fn what_no_rule_can_use_is_a_mistake_at_its_place_in_the_file() {
    let pg = Postgres::start();
    pg.sql(
        "CREATE TABLE t (id int PRIMARY KEY, email text, twice int GENERATED ALWAYS AS (id * 2) STORED);
         CREATE VIEW v AS TABLE t; CREATE MATERIALIZED VIEW m AS TABLE t; CREATE SEQUENCE s;
         CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER far FOREIGN DATA WRAPPER nothing;
         CREATE TABLE sharded (id int) PARTITION BY LIST (id); CREATE FOREIGN TABLE f PARTITION OF sharded DEFAULT SERVER far",
    );
    let app = without_redis(&pg, ITEM_RULE);
    let generated = (pg.version() < 18).then_some(("t", "'t:{twice}'", "only from version 18"));
    for (table, keys, advice) in generated.into_iter().chain([
        ("absent", BY_ID, "table absent does not exist"),
        ("v", BY_ID, "the tables that it reads"),
        ("m", BY_ID, "pgsqueal.invalidate"),
        ("f", BY_ID, "a foreign table"),
        ("s", BY_ID, "is not a table"),
        ("t", "'t:{emial}'", "did you mean `email`?"),
        ("t", "{ key = 't:{id}', changed = ['colour'] }", "id, email, twice"),
        ("t", "{ key = 't:{id[]}' }", "needs an array"),
    ]) {
        app.configure(&rule(table, keys));
        let mistake = writes_nothing(&pg, || app.run(&["setup"]).fails(2, advice));
        assert!(mistake.contains("config.toml:"), "{mistake}");
    }
    app.configure(&rule("sharded", BY_ID));
    app.run(&["setup"]).fails(1, "public.f (part of sharded) are not in this server's WAL");
    app.configure(&(rule("v", BY_ID) + &rule("absent", BY_ID)));
    app.run(&["setup", "--dry-run"]).fails(2, "for 2 reasons");
    assert_eq!(installed(&pg), NOTHING);
}

#[test]
fn generated_columns_and_column_lists_never_end_in_failed_writes() {
    let pg = Postgres::start_18(&[]);
    let app = without_redis(&pg, ITEM_RULE);
    let old_slug = "needs the old value of t.slug";
    let with = |more: &str| format!("CREATE TABLE t (id int PRIMARY KEY, slug text, {more})");
    let (stored, computed) = (with("g int GENERATED ALWAYS AS (id) STORED"), with("g int GENERATED ALWAYS AS (id)"));
    let full = "ALTER TABLE t REPLICA IDENTITY FULL";

    for (schema, keys, status, cause) in [
        (computed.clone(), "'g:{g}'", 2, "never sends"),
        (
            format!("{computed}; {full}"),
            BY_ID,
            1,
            "with the virtual generated column g, its UPDATE and DELETE would fail",
        ),
        (computed, BY_SLUG, 1, "No replica identity is safe for public.t while it has the virtual generated column g"),
        (
            format!("{stored}; CREATE PUBLICATION theirs FOR TABLE t"),
            BY_SLUG,
            1,
            "theirs leaves out its generated column g",
        ),
        (with("n int") + "; CREATE PUBLICATION theirs FOR TABLE t (id)", BY_SLUG, 1, "theirs has a column list"),
    ] {
        pg.sql(&schema);
        app.configure(&rule("t", keys));
        let refusal = writes_nothing(&pg, || app.run(&["setup"]).fails(status, cause));
        assert!(!refusal.contains("ALTER TABLE"), "{refusal}");
        pg.sql("DROP TABLE t; DROP PUBLICATION IF EXISTS theirs");
    }

    // `setup` publishes stored columns, when it makes a publication and when it finds one.
    app.configure(&rule("t", "'g:{g}'"));
    for found in ["", "CREATE PUBLICATION pgsqueal"] {
        pg.sql(&format!("{stored}; {full}; {found}"));
        app.setup();
        pg.sql("UPDATE t SET slug = ''; DROP TABLE t; DROP PUBLICATION pgsqueal");
    }

    // Our own publication has to give way before the identity can change.
    let ours = format!("{stored}; CREATE PUBLICATION pgsqueal FOR TABLE t");
    mend(&pg, &app, &ours, BY_SLUG, old_slug, "publish_generated_columns = stored");
    app.configure("postgres.key_columns_only = true");
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "set key_columns_only = false"));
    let listed = "CREATE TABLE t (id int PRIMARY KEY, slug text NOT NULL); ALTER PUBLICATION pgsqueal ADD TABLE t (id)";
    mend(&pg, &app, listed, BY_SLUG, old_slug, "DROP TABLE ONLY public.t;");
}
