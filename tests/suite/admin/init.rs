//! `init` writes a file that works as it is.

use std::os::unix::fs::PermissionsExt;

use super::*;

const SHOP: &str = r#"
    CREATE TABLE users (id bigint PRIMARY KEY, email text UNIQUE);
    CREATE TABLE orders (id int, day date, user_id bigint REFERENCES users, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE orders_all PARTITION OF orders DEFAULT;
    CREATE SCHEMA "Shop"; CREATE TABLE "Shop"."O{d}""d" ("the id" int PRIMARY KEY);
    CREATE TABLE "log
lines" (line text);
    CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
    CREATE VIEW recent AS TABLE orders;"#;

#[test]
fn init_then_check_setup_and_run_invalidate_by_primary_key() {
    let (pg, cache, app) = (Postgres::start(), Redis::start(), App::blank());
    let (postgres, redis) = (pg.url_as("postgres:hunter2"), cache.url());
    let init = |more: &[&str]| app.run(&[&["init", "--postgres", &postgres, "--redis", &redis], more].concat());
    init(&[]).fails(1, "the database has no tables");
    pg.sql(SHOP);
    init(&["--table", "user"]).fails(2, "did you mean `users`?");
    app.run(&["init", "--postgres", &postgres, "--redis", "cache:6379"]).fails(2, "--redis");
    assert!(!app.path("config.toml").exists());

    let said = writes_nothing(&pg, || init(&[]).ok());
    assert!(said.contains("3 tables") && said.contains("leaves out 2 tables") && !said.contains("hunter2"), "{said}");
    assert_eq!(app.path("config.toml").metadata().unwrap().permissions().mode() & 0o077, 0);
    let written = app.config();
    for hint in ["# \"users:email:{email}\"", "# \"users:{user_id}:orders\"", "has no primary key", "UNLOGGED"] {
        assert!(written.contains(hint), "{hint} is not in {written}");
    }
    init(&["--table", "users"]).fails(2, "exists already");
    assert_eq!(app.config(), written);

    app.configure(&format!("http.listen = '127.0.0.1:{}'", app.port));
    app.run(&["check"]).ok();
    app.setup();
    let daemon = app.start();
    let stale = ["users:1", "orders:2:2030-01-02", "Shop.O{d}\"d:3"];
    cache.seed(&stale);
    cache.seed(&["users:2"]);
    pg.sql(r#"INSERT INTO users VALUES (1); INSERT INTO orders VALUES (2, '2030-01-02'); INSERT INTO "Shop"."O{d}""d" VALUES (3)"#);
    cache.until_gone(&stale);
    assert_eq!(cache.keys(), ["users:2"]);
    daemon.stop();

    init(&["--table", "users", "--redis", "redis://127.0.0.1:1", "--force"]).ok();
    let config: toml::Table = app.config().parse().unwrap();
    assert_eq!(["region", "table"].map(|list| config[list].as_array().unwrap().len()), [2, 1]);
}

#[test]
fn init_reads_a_database_with_a_name_that_is_not_utf8() {
    let (pg, cache, app) = (Postgres::start_encoded("SQL_ASCII"), Redis::start(), App::blank());
    pg.sql(
        r"CREATE TABLE users (id int PRIMARY KEY);
             DO $$ BEGIN EXECUTE format('CREATE TABLE %I (id int PRIMARY KEY)', E'caf\xe9'); END $$",
    );
    app.run(&["init", "--postgres", &pg.url(), "--redis", &cache.url()]).ok();
    assert!(app.config().contains("users:{id}"));
    app.setup();
}
