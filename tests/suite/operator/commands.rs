//! `status` and `why`.

use std::fs;

use serde_json::Value;

use super::{assert_says, json, until_fresh};
use crate::support::*;

#[test]
fn status_reports_with_the_daemon_running_or_stopped_and_never_another_daemons_word() {
    let (pg, [a, b], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    let status = |app: &App| json(&app.run(&["status", "--json"]).ok());
    app.run(&["status"]).fails(1, "pgsqueal setup");
    app.setup();
    assert_says(&app.run(&["status"]).ok(), &["no daemon streams", "nothing is recorded", "region a: NOT FRESH"]);

    let daemon = app.start();
    let before = pg.one("SELECT pg_current_wal_lsn()");
    pg.sql("INSERT INTO item VALUES (1)");
    let after = pg.one("SELECT pg_current_wal_lsn()");
    let reached =
        |lsn: &Value| lsn.as_str().is_some_and(|lsn| pg.one(&format!("SELECT '{lsn}' >= pg_lsn '{after}'")) == "t");
    until("the commit is journaled", || reached(&status(&app)["journal"]["to"]));
    until_fresh(&daemon);
    let running = status(&app);
    assert_eq!((&running["role"], &running["fresh"]), (&"active".into(), &true.into()), "{running}");
    assert_eq!(pg.one(&format!("SELECT '{}' <= pg_lsn '{before}'", running["journal"]["from"].as_str().unwrap())), "t");
    let marker = running["regions"][0]["marker"].as_str().unwrap();
    assert!(a.exists(marker) && !b.exists(marker));
    assert_says(&app.run(&["status"]).ok(), &["active", "region a: fresh", "region b: fresh", "retains", marker]);

    // On another host: the markers speak for the daemon.
    let elsewhere = app.twin();
    until("the markers are fresh", || status(&elsewhere)["fresh"] == true);
    assert_eq!(status(&elsewhere)["role"], "absent");

    // Another slot, whose configuration has the same port.
    let neighbour = app.twin();
    neighbour.configure(&format!("postgres.slot = 'other'\nhttp.listen = '127.0.0.1:{}'", app.port));
    neighbour.setup();
    let theirs = status(&neighbour);
    assert_eq!((&theirs["role"], &theirs["fresh"]), (&"absent".into(), &false.into()));
    neighbour.run(&["wait", "--timeout", "50ms"]).fails(1, "no marker");

    daemon.stop();
    b.kill();
    pg.sql("INSERT INTO item VALUES (2)");
    let stopped = status(&app);
    assert_eq!((&stopped["role"], &stopped["fresh"]), (&"absent".into(), &false.into()));
    assert!(reached(&stopped["journal"]["to"]) && stopped["postgres"]["retained_wal_bytes"].as_u64() > Some(0));
    assert_eq!(stopped["journal"]["from"], running["journal"]["from"]);
    for region in stopped["regions"].as_array().unwrap() {
        assert!(reached(&region["deleted"]) && region["lag_bytes"].as_u64() > Some(0), "{region}");
    }

    pg.sql("SELECT pg_drop_replication_slot('pgsqueal')");
    fs::write(app.path("journal/journal.sqlite"), [b'x'; 9000]).unwrap();
    for side in ["wal", "shm"] {
        _ = fs::remove_file(app.path(&format!("journal/journal.sqlite-{side}")));
    }
    assert_says(&app.run(&["status"]).ok(), &["slot pgsqueal is missing", "corrupt", &format!("127.0.0.1:{}", b.port)]);
}

#[test]
fn why_names_the_rule_the_last_commit_and_each_regions_progress() {
    let rules = "[[table]]\nname = 'item'\nkeys = ['item:{id}', { key = 'only:{id}', regions = ['a'] }]";
    let (pg, [a, b], app) = fixture_with(ITEM_TABLE, rules);
    let link = Proxy::to(&b.port);
    app.configure_region("a", "prefix = ['', 'prod:']\nnever_purge = ['item:9']");
    app.configure_region("b", &format!("url = '{}'", link.redis_url()));
    app.configure("delivery.sweep_after = '100ms'");
    app.setup();
    let daemon = app.start();
    let why = |key: &str| app.run(&["why", key]).ok();
    let regions = |key: &str| json(&app.run(&["why", "--json", key]).ok())["regions"].take();
    let until_progress = |key: &str, wanted: [&str; 2]| {
        until(&format!("{key} is {wanted:?}"), || {
            let regions = regions(key);
            regions[0]["progress"] == wanted[0] && regions[1]["progress"] == wanted[1]
        });
        regions(key)
    };
    assert_says(&why("item:lock:1"), &["no rule owns item:lock:1"]);
    assert_says(&why("item:9"), &["item:{id} of item (never_purge"]);

    pg.sql("INSERT INTO item VALUES (1), (12)");
    // The delete comes before the journal's write, and `why` must not deny it meanwhile.
    app.run(&["wait"]).ok();
    assert_says(&why("item:12"), &["a commit to item"]);
    let first = until_progress("item:1", ["swept", "swept"]);
    assert_says(&why("item:1"), &["item:{id} of item", "a commit to item", "deleted and swept"]);
    assert_says(&why("item:2"), &["no commit has named it since"]);
    assert_says(&why("prod:only:1"), &["only:{id} of item", "a commit to item", "no rule owns it here"]);

    link.cut();
    for region in [&a, &b] {
        region.seed(&["item:1"]);
    }
    pg.sql("UPDATE item SET n = 1 WHERE id = 1");
    let second = until_progress("item:1", ["swept", "pending"]);
    assert!(!a.exists("item:1") && b.exists("item:1"));
    assert_ne!(second[0]["last"]["lsn"], first[0]["last"]["lsn"]);
    assert_eq!(regions("item:12")[1]["last"], first[1]["last"]);
    assert_says(&why("item:1"), &["NOT YET", &format!("Redis at 127.0.0.1:{}", link.port)]);

    pg.sql("TRUNCATE item");
    assert_says(until_progress("item:2", ["swept", "pending"])[0]["last"]["purge"].as_str().unwrap(), &["truncated"]);
    assert_eq!(regions("item:9")[0]["last"], Value::Null);
    link.heal();
    pg.sql("ALTER TABLE item ALTER n TYPE bigint");
    until("the rewrite is the last cause", || {
        why("item:2").contains("a purge") && !why("item:2").contains("truncated")
    });
    until_progress("item:2", ["swept", "swept"]);

    daemon.stop();
    assert_says(&why("item:1"), &["a purge", "deleted and swept", "no daemon streams", "journal ends at"]);
    assert_says(&app.twin().run(&["why", "item:1"]).ok(), &["this host has no journal"]);
    app.configure_region("a", "prefix = 'prod:'");
    assert_says(&why("only:1"), &["no rule owns only:1", "a rule owns prod:only:1"]);
}

#[test]
fn every_command_has_examples_in_its_help_and_a_place_in_the_docs() {
    let app = App::blank();
    let help = app.run(&["--help"]).ok();
    let listed = help.split_once("Commands:\n").unwrap().1.lines().map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert!(commands.contains(&"why"), "{help}");
    let manual = concat!(include_str!("../../../docs/commands.md"), include_str!("../../../docs/setup.md"));
    for command in commands {
        let help = app.run(&[command, "--help"]).ok();
        assert_says(help.split_once("Example").unwrap_or_default().1, &[&format!("pgsqueal {command}")]);
        let options = help.split_whitespace().filter(|word| word.starts_with("--") && word.len() > 2);
        assert_says(manual, &options.map(|option| option.trim_end_matches([',', '.', ';'])).collect::<Vec<_>>());
        assert_says(manual, &[&format!("`{command}")]);
    }
}
