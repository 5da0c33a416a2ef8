use super::{commit, stalls, until_deleted};
use crate::scenario::FOREIGN;
use crate::support::process::Process;
use crate::support::{ITEM_RULE, ITEM_TABLE, fixture, fixture_with};

#[test]
fn the_daemon_needs_only_login_replication_and_the_printed_grants() {
    let (pg, [redis], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    // Settings that a DBA might give to every role, and that would end our sessions or bend our SQL.
    pg.sql(
        "CREATE ROLE \"Night Owl\" LOGIN REPLICATION;
         ALTER ROLE \"Night Owl\" SET statement_timeout = 1; ALTER ROLE \"Night Owl\" SET idle_session_timeout = 1;
         ALTER ROLE \"Night Owl\" SET standard_conforming_strings = off",
    );
    app.set_postgres(&pg.url_as("Night%20Owl"));
    assert_eq!(app.run(&["setup"]).status, 1);

    let script = app.write("setup.sql", app.run(&["setup", "--dry-run"]).ok());
    let mut psql = app.command(pg.program("psql"));
    Process::run(psql.args(["--set=ON_ERROR_STOP=1", "--file", &script, &pg.url()])).ok();
    assert_eq!(pg.one("SELECT has_table_privilege('Night Owl', 'item', 'SELECT')"), "f");
    assert_eq!(pg.one("SELECT pubowner::regrole FROM pg_publication"), "postgres");

    app.run(&["check"]).ok();
    let daemon = app.start();
    commit(&pg, &redis, 1);
    app.run(&["wait"]).ok();
    assert_eq!(redis.keys(), [FOREIGN]);
    redis.seed(&["item:2"]);
    pg.sql("TRUNCATE item");
    until_deleted(&redis, 2);
    app.run(&["status"]).ok();
    daemon.stop();

    // It can also replace a lost slot.
    pg.sql("SELECT pg_drop_replication_slot('pgsqueal')");
    commit(&pg, &redis, 3);
    let _daemon = app.start();
    until_deleted(&redis, 3);
}

#[test]
fn a_missing_privilege_or_hba_line_gets_the_command_that_mends_it() {
    let (pg, [redis], app) = fixture();
    pg.sql("CREATE ROLE owl LOGIN; GRANT USAGE ON SCHEMA pgsqueal TO owl; GRANT ALL ON ALL TABLES IN SCHEMA pgsqueal TO owl");
    pg.hba("");
    app.set_postgres(&pg.url_as("owl"));
    let after = |start: &str| {
        let report = app.run(&["check"]).fails(1, start);
        report.split_once(start).unwrap().1.lines().next().unwrap().to_owned()
    };

    let line = after("add to pg_hba.conf: ");
    pg.hba(&line);
    pg.sql("ALTER ROLE owl PASSWORD 'secret'");
    app.env("PGPASSWORD", "secret");
    let command = format!("ALTER ROLE{}", after("ALTER ROLE"));
    let daemon = app.spawn(&["run"]);
    stalls(&daemon, "ALTER ROLE", &pg, &redis, 1);
    pg.sql(&command);
    until_deleted(&redis, 1);
}
