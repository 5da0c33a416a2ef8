//! `setup`: its order, its privileges, and what it leaves when it is stopped.

use super::*;
use crate::support::process::Signal;

const ODD_TABLE: &str = r#"CREATE SCHEMA "Sh'op"; CREATE TABLE "Sh'op"."Or.der""\" ("userId" int PRIMARY KEY);"#;
const ODD_RULE: &str = r#"[[table]]
name = '''"Sh'op"."Or.der""\"'''
keys = ['''it's\:{userId}''']
"#;

#[test]
fn the_dry_runs_script_sets_up_a_role_with_only_login_and_replication() {
    let (pg, [cache], app) = fixture_with(&format!("{ITEM_TABLE}{ODD_TABLE}"), &format!("{ITEM_RULE}{ODD_RULE}"));
    pg.sql(r#"CREATE ROLE "Daemon" LOGIN REPLICATION"#);
    app.set_postgres(&pg.url_as("Daemon"));

    let script = writes_nothing(&pg, || app.run(&["setup", "--dry-run"]).ok());
    psql(&pg, &app, &script);
    assert_eq!(installed(&pg), ALL_THREE);
    assert_eq!(app.run(&["setup", "--dry-run"]).ok(), "-- Everything is in place.\n");
    writes_nothing(&pg, || app.setup());

    let _daemon = app.start();
    cache.seed(&["item:1", "item:2", r"it's\:3"]);
    pg.sql(r#"INSERT INTO item VALUES (1); INSERT INTO "Sh'op"."Or.der""\" VALUES (3)"#);
    cache.until_gone(&["item:1", r"it's\:3"]);
    assert_eq!(cache.keys(), ["item:2"]);
}

#[test]
fn a_missing_privilege_gets_its_mend_and_an_owner_can_be_borrowed() {
    let pg = Postgres::start();
    pg.sql("CREATE ROLE daemon LOGIN; CREATE ROLE app LOGIN PASSWORD 'hunter2'");
    pg.sql("CREATE DATABASE elsewhere");
    pg.sql(&format!("{ITEM_TABLE} ALTER TABLE item OWNER TO app"));
    let app = without_redis(&pg, ITEM_RULE);
    app.set_postgres(&pg.url_as("daemon"));

    let both = writes_nothing(&pg, || app.run(&["setup"]).fails(1, "ALTER ROLE \"daemon\" REPLICATION;"));
    assert!(both.contains("only the owner of public.item") && both.contains("--owner"), "{both}");
    pg.sql("ALTER ROLE daemon REPLICATION");
    let owner = pg.url_as("app:hunter2");
    app.run(&["setup", "--owner", &(owner.clone() + "?dbname=elsewhere")]).fails(2, "another server or database");

    pg.hba("host all app 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust");
    app.env("PGPASSWORD", "the daemon's");
    app.run(&["setup", "--owner", &pg.url_as("app")]).fails(1, "the owner's own password");

    app.env("PGSQUEAL_OWNER", &owner);
    assert!(!app.run(&["setup", "--help"]).ok().contains("hunter2"));
    let refusal = writes_nothing(&pg, || app.run(&["setup"]).fails(1, "GRANT CREATE ON DATABASE"));
    psql(&pg, &app, fix_in(&refusal));
    let done = app.run(&["setup"]).ok();
    assert!(done.contains("GRANT SELECT, UPDATE ON pgsqueal.checkpoint TO \"daemon\";"), "{done}");
    assert_eq!(installed(&pg), ALL_THREE);
    assert_eq!(pg.one("SELECT catalog -> 'tables' -> 'item' IS NOT NULL FROM pgsqueal.checkpoint"), "t");

    pg.sql("REVOKE UPDATE ON pgsqueal.checkpoint FROM daemon");
    app.setup();
    assert_eq!(pg.one("SELECT has_table_privilege('daemon', 'pgsqueal.checkpoint', 'UPDATE')"), "t");
}

#[test]
fn a_server_that_cannot_stream_is_refused_with_the_setting() {
    let pg = Postgres::start_with(&["wal_level = replica", "max_replication_slots = 1"]);
    pg.sql(ITEM_TABLE);
    let app = without_redis(&pg, ITEM_RULE);
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "ALTER SYSTEM SET wal_level = logical;"));
    pg.sql("ALTER SYSTEM SET wal_level = logical");
    pg.restart();
    pg.sql("SELECT pg_create_physical_replication_slot('taken')");
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "ALTER SYSTEM SET max_replication_slots"));
    app.configure("postgres.slot = 'taken'");
    writes_nothing(&pg, || app.run(&["setup"]).fails(1, "not a pgoutput slot of this database"));
}

#[test]
fn an_open_transaction_is_named_and_an_interrupted_setup_leaves_no_slot() {
    let pg = Postgres::start();
    pg.sql(ITEM_TABLE);
    let app = without_redis(&pg, ITEM_RULE);
    let mut writer = pg.connect();
    let pid: i32 = writer.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    writer.batch_execute("BEGIN; INSERT INTO noise VALUES ('open')").unwrap();
    let blocked = || {
        let setup = app.spawn(&["setup"]);
        setup.until_logged(&format!("open transaction of process {pid}"));
        setup
    };

    let setup = blocked();
    setup.signal(Signal::SIGINT);
    setup.wait().fails(1, "no slot was left behind");
    assert_eq!(installed(&pg), ALL_THREE[..2]);
    blocked().kill();
    until("the server gives the slot up", || installed(&pg) == ALL_THREE[..2]);

    let (first, second) = (blocked(), app.spawn(&["setup"]));
    second.until_logged("waiting for another setup");
    writer.batch_execute("COMMIT").unwrap();
    assert!(first.wait().ok().contains("Created the slot"));
    assert!(second.wait().ok().contains("nothing was changed"));
    assert_eq!(installed(&pg), ALL_THREE);
}

#[test]
fn an_absent_synchronous_standby_holds_up_neither_setup_nor_teardown() {
    let (pg, [_cache], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    pg.set("synchronous_standby_names", "absent");
    app.setup();
    assert_eq!(installed(&pg), ALL_THREE);
    app.run(&["teardown", "--yes"]).ok();
    assert_eq!(installed(&pg), NOTHING);
}

#[test]
fn setup_gives_way_to_a_migrations_lock() {
    let pg = Postgres::start();
    pg.sql(ITEM_TABLE);
    let app = without_redis(&pg, ITEM_RULE);
    let mut migration = pg.connect();
    migration.batch_execute("BEGIN; ALTER TABLE item ADD m int").unwrap();
    app.run(&["setup"]).fails(1, "holds a lock");
    assert_eq!(installed(&pg), NOTHING);
}

#[test]
fn a_slot_older_than_the_publication_is_made_again() {
    let (pg, [cache], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    pg.sql("SELECT pg_create_logical_replication_slot('pgsqueal', 'pgoutput')");
    pg.sql("INSERT INTO item VALUES (1)");
    app.setup();
    let _daemon = app.start();
    cache.seed(&["item:1", "item:2"]);
    pg.sql("INSERT INTO item VALUES (2)");
    cache.until_gone(&["item:2"]);
    assert_eq!(cache.keys(), ["item:1"]);
}
