use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::{Comparison, commit, disconnect, stalls, until_deleted};
use crate::support::fixture;

/// Each spelling of the password `hunter@:/#%' é\`.
const IN_SQL: &str = r"'hunter@:/#%'' é\'";
const IN_URL: &str = "hunter%40%3A%2F%23%25%27%20%C3%A9%5C";
const IN_KEYWORDS: &str = r"'hunter@:/#%\' é\\'";
const IN_PGPASS: &str = r"hunter@\:/#%' é\\";
const PLAIN: &str = r"hunter@:/#%' é\";

#[test]
fn an_odd_password_works_by_every_method_and_from_every_source() {
    let (pg, [_redis], app) = fixture();
    let psql = Comparison { pg: &pg, app: &app };
    pg.sql(&format!(
        "CREATE ROLE scram LOGIN SUPERUSER PASSWORD {IN_SQL}; CREATE ROLE clear LOGIN SUPERUSER PASSWORD {IN_SQL};
         SET password_encryption = md5; CREATE ROLE hashed LOGIN SUPERUSER PASSWORD {IN_SQL}"
    ));
    pg.hba("host all clear 127.0.0.1/32 password\nhost all all 127.0.0.1/32 md5");

    for (user, method) in [("scram", "scram-sha-256"), ("hashed", "md5"), ("clear", "password")] {
        let url = pg.url_as(&format!("{user}:{IN_URL}"));
        psql.connects(&url);
        let refusal = psql.refuses(&pg.url_as(&format!("{user}:hunter2")), "password authentication failed");
        assert!(!refusal.contains("hunter"), "{refusal}");
        app.set_postgres(&format!("{url}?require_auth=!{method}"));
        app.run(&["check"]).fails(1, "require_auth rules out");
    }
    psql.connects(&format!("host=127.0.0.1 port={} dbname=postgres user=scram password={IN_KEYWORDS}", pg.port));

    let bare = pg.url_as("scram");
    psql.refuses(&bare, "none is given");
    let pgpass = app.write("pgpass", format!("*:1:*:*:wrong\n127.0.0.1:{}:*:scram:{IN_PGPASS}\n", pg.port));
    psql.connects(&format!("{bare}?passfile={pgpass}"));
    fs::rename(pgpass, app.path(".pgpass")).unwrap();
    app.set_postgres(&bare);
    app.run(&["check"]).ok();
    fs::set_permissions(app.path(".pgpass"), Permissions::from_mode(0o644)).unwrap();
    app.run(&["check"]).fails(1, "chmod 600");

    app.env("PGPASSWORD", PLAIN);
    psql.connects(&bare);
    app.env("PGPASSWORD", "outranked");
    app.write("password", format!("\u{feff}{PLAIN}\r\n"));
    app.configure("postgres.password_file = 'password'");
    app.run(&["check"]).ok();
}

#[test]
fn a_rotated_password_is_read_again_and_never_shown() {
    let (pg, [redis], app) = fixture();
    pg.sql(&format!("ALTER ROLE postgres PASSWORD {IN_SQL}"));
    pg.hba("host all all 127.0.0.1/32 scram-sha-256");
    app.env("PGSQUEAL_LOG_LEVEL", "debug");
    app.set_postgres(&pg.url_as(&format!("postgres:{IN_URL}")));

    let daemon = app.start();
    let mut shown = String::new();
    for command in [&["check"][..], &["status"], &["status", "--json"], &["setup", "--dry-run"], &["why", "item:1"]] {
        shown += &app.run(command).text();
    }
    shown.extend(["/", "/status", "/metrics", "/fresh"].map(|path| daemon.get(path).1));
    shown += &fs::read_to_string(format!("/proc/{}/cmdline", daemon.pid())).unwrap();
    daemon.stop();
    shown += &daemon.log();

    let sound = app.config();
    for (right, wrong) in [("%40", "@"), ("%2F", "/"), ("%25", "%"), ("/postgres\"", "/postgres"), ("url", "uri")] {
        app.write("config.toml", sound.replacen(right, wrong, 1));
        shown += &app.run(&["run"]).fails(2, "config.toml");
    }
    app.write("config.toml", sound);

    app.set_postgres(&pg.url());
    app.write("password", PLAIN);
    app.configure("postgres.password_file = 'password'");
    let daemon = app.start();
    commit(&pg, &redis, 1);
    until_deleted(&redis, 1);
    pg.sql("ALTER ROLE postgres PASSWORD 'hunter, rotated'");
    disconnect(&pg);
    stalls(&daemon, "password authentication failed", &pg, &redis, 2);
    shown.extend(["/status", "/readyz", "/fresh"].map(|path| daemon.get(path).1));
    app.write("password", "hunter, rotated\n");
    until_deleted(&redis, 2);

    assert_eq!(daemon.log().matches("password authentication failed").count(), 1);
    shown += &daemon.log();
    assert_eq!(shown.lines().find(|line| line.contains("hunter")), None);
}
