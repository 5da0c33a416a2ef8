use std::fs;

use super::{check_deletes, settle};
use crate::support::*;

#[test]
fn a_mistake_in_the_file_gets_its_place_its_cause_and_status_2() {
    let app = App::blank();
    app.run(&["run"]).fails(2, "pgsqueal init");
    // Nothing listens on this port, and none of these commands gets as far as trying it.
    let closed = &app.port;
    let good = format!(
        "[postgres]\nurl = \"postgres://app:hunter2@127.0.0.1:{closed}/app\"\n\n\
         [[region]]\nname = \"a\"\nurl = \"redis://127.0.0.1:{closed}\"\npassword = \"hunter2\"\n\n{ITEM_RULE}"
    );
    for (command, right, wrong, place, cause) in [
        ("run", "keys", "kyes", "config.toml:11:1", "did you mean `keys`?"),
        ("setup", "{id}", "{id|lowr}", "config.toml:11:19", "did you mean `lower`?"),
        ("check", "/app\"", "/app", "config.toml:2:", "url = ***"),
        ("status", "\"hunter2\"", "hunter2", "config.toml:7:12", "password = ***"),
        ("run", "password", "pasword", "config.toml:7:1", "did you mean `password`?"),
        ("run", "/app\"", "/app?sslmode=maybe\"", "config.toml:2:7", "sslmode"),
        ("run", "/app\"", "/app\"\npassword_file = 'secret'", "config.toml:2:7", "both a password and"),
        ("run", "app:", "${DB_USER}:", "config.toml:2:7", "DB_USER is not set"),
    ] {
        app.write("config.toml", good.replace(right, wrong));
        let message = app.run(&[command]).fails(2, cause);
        assert!(message.contains(place) && !message.contains("hunter2"), "{message}");
    }
    app.write("config.toml", good.encode_utf16().flat_map(u16::to_le_bytes).chain([0xff]).collect::<Vec<_>>());
    app.run(&["run"]).fails(2, "save the file as UTF-8");
}

#[test]
fn a_rule_that_does_not_fit_its_table_is_shown_in_the_file_before_any_ddl() {
    let (pg, [_redis], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    let good = app.config();
    let line = good.lines().position(|line| line.contains("item:{id}")).unwrap() + 1;
    for (rule, cause) in [
        ("'item:{idd}'", "did you mean"),
        ("{ key = 'item:{id}', changed = ['slgu'] }", "slug"),
        ("'item:{id[]}'", "needs an array"),
        ("'item:{id->name}'", "needs a json"),
        ("{ key = 'item:{id}', when = { n = 'many' } }", "can never match"),
    ] {
        app.write("config.toml", good.replace("\"item:{id}\"", rule));
        let message = app.run(&["setup"]).fails(2, cause);
        assert!(message.contains(&format!("config.toml:{line}:")), "{message}");
    }
    assert_eq!(pg.one("SELECT count(*) FROM pg_publication"), "0");
}

#[test]
fn a_file_from_windows_works_with_variables_and_paths_that_start_beside_it() {
    let (pg, redis, app) = (Postgres::start(), Redis::start_with(&["--requirepass", "p$ss"]), App::blank());
    pg.sql(ITEM_TABLE);
    fs::create_dir(app.path("etc")).unwrap();
    app.write("etc/secret", "p$ss\r\n");
    let text = format!(
        "\u{feff}[postgres]\nurl = '${{DATABASE_URL}}'\n[http]\nlisten = 'localhost:${{PORT:-{}}}'\n\
         [[region]]\nname = 'a'\nurl = '{}'\npassword_file = 'secret'\n\
         [[table]]\nname = 'item'\nkeys = [\n  '${{id}}:item', # no variable\n]\n",
        app.port,
        redis.url()
    );
    app.write("etc/app.toml", text.replace('\n', "\r\n"));
    app.env("PGSQUEAL_CONFIG", "etc/app.toml");
    app.env("DATABASE_URL", &pg.url());
    app.env("id", "7");
    app.setup();
    let _daemon = app.start();
    settle(&app);
    check_deletes(&app, &[redis], || pg.sql("INSERT INTO item VALUES (1)"), "an insert", &["$1:item"], &["7:item"]);
    assert!(app.path("etc/journal").is_dir() && !app.path("journal").exists());
}
