//! The catalog watch, with a table for each kind of migration.

use super::*;

/// The table's name, which `@` stands for; its schema; and the migration, a transaction to a line.
type Case = (&'static str, &'static str, &'static str);

const WITH_ENUM: &str = "CREATE TYPE @_mood AS ENUM ('sad'); CREATE DOMAIN @_moods AS @_mood[];
                         CREATE TABLE @ (id int PRIMARY KEY, moods @_moods);";
const WITH_COMPOSITE: &str = "
    CREATE TYPE @_mood AS ENUM ('sad'); CREATE TYPE @_span AS RANGE (subtype = @_mood);
    CREATE TYPE @_inner AS (span @_span, n int); CREATE TYPE @_outer AS (parts @_inner[]);
    CREATE TABLE @ (id int PRIMARY KEY, whole @_outer);";
const WITH_NESTED_ARRAY: &str = "CREATE TYPE @_mood AS ENUM ('sad'); CREATE DOMAIN @_moods AS @_mood[];
                                 CREATE TABLE @ (id int PRIMARY KEY, days @_moods[]);";
const WITH_CHILD: &str =
    "CREATE TABLE @ (id int PRIMARY KEY, n int); CREATE TABLE @_1 (PRIMARY KEY (id)) INHERITS (@);";
const WITH_FAST_DEFAULT: &str = "CREATE TABLE @ (id int PRIMARY KEY); INSERT INTO @ VALUES (1);
                                 ALTER TABLE @ ADD n int NOT NULL DEFAULT 7;";
const WITH_TIME: &str = "CREATE TABLE @ (id int PRIMARY KEY, at timestamp);";

const CHANGE_ROWS: &[Case] = &[
    ("rewritten", PLAIN, "ALTER TABLE @ ALTER slug TYPE varchar(20) USING upper(slug)"),
    ("rewritten_parts", PARTITIONED, "ALTER TABLE @ ALTER slug TYPE text USING upper(slug)"),
    (
        "rewritten_default",
        WITH_FAST_DEFAULT,
        "ALTER TABLE @ ALTER n TYPE int USING -n; ALTER TABLE @ ALTER n DROP NOT NULL",
    ),
    ("renamed_and_rewritten", PLAIN, "ALTER TABLE @ RENAME n TO m; ALTER TABLE @ ALTER m TYPE int USING -m"),
    ("retyped", WITH_TIME, "ALTER TABLE @ ALTER at TYPE timestamptz"),
    // The cached key is a number, which only the column's former type owns.
    ("new_key_type", PLAIN, "ALTER TABLE @ ALTER id TYPE uuid USING md5(id::text)::uuid"),
    ("column_swapped", PLAIN, "ALTER TABLE @ ADD m int\nALTER TABLE @ DROP n\nALTER TABLE @ RENAME m TO n"),
    ("label_renamed", WITH_ENUM, "ALTER TYPE @_mood RENAME VALUE 'sad' TO 'blue'"),
    ("nested_label_renamed", WITH_NESTED_ARRAY, "ALTER TYPE @_mood RENAME VALUE 'sad' TO 'blue'"),
    ("inner_label_renamed", WITH_COMPOSITE, "ALTER TYPE @_mood RENAME VALUE 'sad' TO 'blue'"),
    ("attribute_added", WITH_COMPOSITE, "ALTER TYPE @_outer ADD ATTRIBUTE m int"),
    ("attribute_dropped", WITH_COMPOSITE, "ALTER TYPE @_inner DROP ATTRIBUTE n"),
    ("attribute_renamed", WITH_COMPOSITE, "ALTER TYPE @_inner RENAME ATTRIBUTE n TO m"),
    ("republished", PLAIN, "ALTER PUBLICATION pgsqueal DROP TABLE @; ALTER PUBLICATION pgsqueal ADD TABLE @"),
    ("detached", PARTITIONED, "ALTER TABLE @ DETACH PARTITION @_1"),
    ("detached_concurrently", PARTITIONED, "ALTER TABLE @ DETACH PARTITION @_1 CONCURRENTLY"),
    ("leaf_dropped", PARTITIONED, "DROP TABLE @_1"),
    ("disinherited", WITH_CHILD, "ALTER TABLE @_1 NO INHERIT @"),
    (
        "reattached",
        PARTITIONED,
        "ALTER TABLE @ DETACH PARTITION @_1; ALTER TABLE @ ATTACH PARTITION @_1 FOR VALUES FROM (0) TO (100)",
    ),
    (
        "attached",
        PARTITIONED,
        "CREATE TABLE @_3 (LIKE @ INCLUDING ALL); INSERT INTO @_3 VALUES (200)
         ALTER TABLE @ ATTACH PARTITION @_3 DEFAULT",
    ),
    (
        "attached_at_birth",
        PARTITIONED,
        "CREATE TABLE @_3 (LIKE @ INCLUDING ALL); INSERT INTO @_3 VALUES (200); ALTER TABLE @ ATTACH PARTITION @_3 DEFAULT",
    ),
    (
        "attached_tree",
        PARTITIONED,
        "CREATE TABLE @_3 (LIKE @ INCLUDING ALL) PARTITION BY RANGE (id); CREATE TABLE @_3_1 PARTITION OF @_3 DEFAULT
         INSERT INTO @_3 VALUES (200)
         ALTER TABLE @ ATTACH PARTITION @_3 DEFAULT",
    ),
    (
        "briefly_unlogged",
        PARTITIONED,
        "ALTER TABLE @_1 SET UNLOGGED\nINSERT INTO @ VALUES (1)\nALTER TABLE @_1 SET LOGGED",
    ),
];

const HARMLESS: &[Case] = &[
    ("column_added", PLAIN, "ALTER TABLE @ ADD m int DEFAULT 1, ADD body text"),
    ("column_filled", PARTITIONED, "ALTER TABLE @ ADD m float DEFAULT random()"),
    ("column_dropped", PLAIN, "ALTER TABLE @ DROP n"),
    ("column_renamed", PLAIN, "ALTER TABLE @ RENAME n TO m"),
    ("widened", PLAIN, "ALTER TABLE @ ALTER slug TYPE varchar(40)"),
    ("made_text", PLAIN, "ALTER TABLE @ ALTER slug TYPE text"),
    ("constrained", PLAIN, "ALTER TABLE @ ALTER n SET NOT NULL, ALTER n SET DEFAULT 1, ADD CHECK (n > 0)"),
    ("indexed", PLAIN, "CREATE INDEX CONCURRENTLY ON @ (n)\nREINDEX TABLE CONCURRENTLY @"),
    ("granted", PARTITIONED, "GRANT SELECT, UPDATE (n) ON @ TO PUBLIC; COMMENT ON TABLE @ IS 'x'"),
    ("full_identity", PLAIN, "ALTER TABLE @ REPLICA IDENTITY FULL"),
    ("vacuumed", PLAIN, "VACUUM (FULL, ANALYZE) @"),
    ("vacuumed_default", WITH_FAST_DEFAULT, "VACUUM FULL @"),
    ("filled_beside_default", WITH_FAST_DEFAULT, "ALTER TABLE @ ADD m float DEFAULT random()"),
    ("constrained_and_vacuumed", PARTITIONED, "ALTER TABLE @ ALTER n SET NOT NULL\nVACUUM FULL @"),
    ("vacuumed_parts", PARTITIONED, "VACUUM FULL @"),
    ("clustered", PLAIN, "CLUSTER @ USING @_pkey"),
    ("label_added", WITH_ENUM, "ALTER TYPE @_mood ADD VALUE 'glad' BEFORE 'sad'"),
    ("type_renamed", WITH_COMPOSITE, "ALTER TYPE @_inner RENAME TO @_part; ALTER TYPE @_mood ADD VALUE 'glad'"),
    ("leaf_renamed", PARTITIONED, "ALTER TABLE @_1 RENAME TO @_first"),
    ("leaf_created", PARTITIONED, "CREATE TABLE @_3 PARTITION OF @ DEFAULT\nINSERT INTO @ VALUES (200)"),
    (
        "empty_attached",
        PARTITIONED,
        "CREATE TABLE @_3 (LIKE @ INCLUDING ALL)\nALTER TABLE @ ATTACH PARTITION @_3 DEFAULT",
    ),
];

/// A partition that no look at the catalog ever sees.
const FLEETING: Case =
    ("fleeting", PARTITIONED, "CREATE TABLE @_3 PARTITION OF @ DEFAULT\nINSERT INTO @ VALUES (200)\nDROP TABLE @_3");

fn prepare(cases: &[Case]) -> Watched {
    let schema: String = cases.iter().map(|(name, schema, _)| schema.replace('@', name)).collect();
    Watched::new(Postgres::start(), &schema, &cases.iter().map(|(name, ..)| by_id(name)).collect::<String>())
}

fn migrate(watched: &Watched, cases: &[Case]) {
    for (name, _, migration) in cases {
        watched.cache.seed(&[&format!("{name}:999"), &format!("{name}:lock")]);
        migration.lines().for_each(|line| watched.pg.sql(&line.replace('@', name)));
    }
}

#[track_caller]
fn assert_only_changed_tables_were_purged(watched: &Watched) {
    let locks = CHANGE_ROWS.iter().chain(HARMLESS).map(|(name, ..)| format!("{name}:lock"));
    let mut expected: Vec<_> = locks.chain(HARMLESS.iter().map(|(name, ..)| format!("{name}:999"))).collect();
    expected.sort();
    assert_eq!(watched.cache.keys(), expected);
}

#[test]
fn migrations_that_change_rows_purge_their_table_and_harmless_ones_purge_nothing() {
    let cases = [CHANGE_ROWS, HARMLESS].concat();
    let watched = prepare(&cases);
    let daemon = watched.run();
    migrate(&watched, &cases);
    watched.settle(&daemon);
    assert_only_changed_tables_were_purged(&watched);

    // A column's name is remembered for longer than one look.
    watched.purges("column_dropped:999", || watched.pg.sql("ALTER TABLE column_dropped ADD n int"));
}

#[test]
fn migrations_made_while_the_daemon_was_down_are_judged_alike() {
    let cases = [CHANGE_ROWS, HARMLESS].concat();
    let watched = prepare(&cases);
    watched.run().stop();
    migrate(&watched, &cases);
    watched.ring();
    let daemon = watched.app.start();
    watched.cache.until_gone(&["canary:0"]);
    daemon.until_fresh();
    assert_only_changed_tables_were_purged(&watched);
}

#[test]
fn a_partition_that_came_and_went_before_the_first_run_purges_its_table() {
    let watched = prepare(&[
        FLEETING,
        ("bystander", "CREATE TABLE @ (id int PRIMARY KEY, a int, b int) PARTITION BY HASH (id);", ""),
    ]);
    watched.app.setup();
    watched.cache.seed(&["bystander:1", "canary:1"]);
    migrate(&watched, &[FLEETING]);
    let daemon = watched.app.start();
    watched.cache.until_gone(&["fleeting:999"]);
    daemon.until_fresh();
    assert_eq!(watched.cache.keys(), ["bystander:1", "canary:1", "fleeting:lock"]);
}

#[test]
fn a_migrations_lock_delays_neither_deletes_nor_the_watch_nor_a_start() {
    let watched = prepare(&[("locked", PARTITIONED, ""), ("item", PLAIN, "")]);
    let daemon = watched.run();
    watched.cache.seed(&["locked:1"]);
    let mut migration = watched.pg.connect();
    migration.batch_execute("BEGIN; ALTER TABLE locked ALTER n TYPE bigint").unwrap();

    watched.deletes("INSERT INTO item VALUES (1)", &["item:1"]);
    watched.ring();
    watched.cache.until_gone(&["canary:0"]);
    daemon.stop();
    watched.app.run(&["check"]).ok();
    let _daemon = watched.app.start();
    watched.deletes("INSERT INTO item VALUES (2)", &["item:2"]);

    assert_eq!(watched.cache.keys(), ["locked:1"]);
    migration.batch_execute("COMMIT").unwrap();
    watched.cache.until_gone(&["locked:1"]);
}
