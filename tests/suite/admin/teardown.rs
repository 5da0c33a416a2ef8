//! `teardown` removes what is ours, and only that.

use super::*;
use crate::topologies::servers::Servers;

#[test]
fn teardown_waits_for_the_daemon_and_for_consent_then_leaves_nothing() {
    let (pg, [cache], app) = fixture();
    let daemon = app.start();
    cache.seed(&["item:1", "item:2", "pgsqueal:someone-elses"]);
    pg.sql("INSERT INTO item VALUES (1)");
    until("there is a marker", || cache.count("pgsqueal:*") == 2 && !cache.exists("item:1"));
    app.run(&["teardown", "--yes"]).fails(1, "a daemon is running");
    daemon.stop();
    app.run(&["teardown"]).fails(2, "--yes");
    assert_eq!(installed(&pg), ALL_THREE);

    app.write("journal/notes.txt", "not ours");
    let journal = || std::fs::read_dir(app.path("journal")).unwrap().count();
    assert!(journal() > 1);
    assert_eq!(
        changes(&app, &["teardown", "--yes"]),
        ["slot", "publication", "checkpoint", "schema", "marker", "journal"]
    );
    assert_eq!(installed(&pg), NOTHING);
    assert_eq!((journal(), cache.count("pgsqueal:*"), cache.keys()), (1, 1, vec!["item:2".to_owned()]));
    assert_eq!(writes_nothing(&pg, || changes(&app, &["teardown", "--yes"])), NOTHING);

    assert_eq!(changes(&app, &["setup"]), ["schema", "publication", "checkpoint", "slot"]);
    assert_eq!(changes(&app, &["setup"]), NOTHING);
    for refusal in ["", "n", "yikes"] {
        assert!(teardown_on_a_terminal(&app, refusal).fails(1, "nothing was dropped").contains("[y/N]"));
        assert_eq!(installed(&pg), ALL_THREE);
    }
    teardown_on_a_terminal(&app, "Y").ok();
    assert_eq!(installed(&pg), NOTHING);
}

/// `script` lends the terminal, and shows both of the command's streams as one.
fn teardown_on_a_terminal(app: &App, answer: &str) -> process::Output {
    let typing = r#"echo "$ANSWER" | script --quiet --return --command '"$BINARY" teardown' /dev/null >&2"#;
    let mut shell = app.command("sh");
    shell.args(["-c", typing]).env("ANSWER", answer).env("BINARY", env!("CARGO_BIN_EXE_pgsqueal"));
    app.spawn_command(&mut shell).wait()
}

#[test]
fn what_others_use_stays_until_the_last_of_them_goes() {
    let (pg, [_cache], app) = fixture();
    let second = app.twin();
    second.configure("postgres.slot = 'second'");
    second.setup();
    let said = app.run(&["teardown", "--yes"]).ok();
    assert!(said.contains("Left the publication") && said.contains("Left the schema"), "{said}");
    assert_eq!(installed(&pg), ["publication pgsqueal", "schema pgsqueal", "slot second"]);
    assert_eq!(pg.column("SELECT slot FROM pgsqueal.checkpoint UNION ALL TABLE pgsqueal.uptime"), ["second"; 2]);
    second.run(&["teardown", "--yes"]).ok();
    assert_eq!(installed(&pg), NOTHING);

    // A DBA's publication, and the function that a trigger calls.
    pg.sql("CREATE PUBLICATION pgsqueal FOR ALL TABLES");
    app.setup();
    pg.sql(
        "CREATE FUNCTION outbox() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pgsqueal.invalidate('k'); RETURN NEW; END $$;
         CREATE TRIGGER outbox AFTER INSERT ON item FOR EACH ROW EXECUTE FUNCTION outbox()",
    );
    let said = app.run(&["teardown", "--yes"]).ok();
    assert!(said.contains("DROP PUBLICATION \"pgsqueal\";") && said.contains("Left pgsqueal.invalidate()"), "{said}");
    assert_eq!(installed(&pg), ALL_THREE[..2]);
    pg.sql("INSERT INTO item VALUES (1)");
    app.setup();
    assert_eq!(installed(&pg), ALL_THREE);
}

#[test]
fn the_slot_goes_even_when_the_rest_cannot() {
    let (pg, [cache], app) = fixture_with(&format!("{ITEM_TABLE} CREATE ROLE daemon LOGIN REPLICATION"), ITEM_RULE);
    app.set_postgres(&pg.url_as("daemon"));
    app.run(&["setup", "--owner", &pg.url()]).ok();
    cache.kill();
    let left = app.run(&["teardown", "--yes"]).fails(1, "nothing holds WAL any more");
    assert!(["DROP PUBLICATION", "DROP TABLE", "--owner", "region a"].iter().all(|part| left.contains(part)), "{left}");
    assert_eq!(installed(&pg), ALL_THREE[..2]);

    cache.restart();
    app.run(&["teardown", "--yes", "--owner", &pg.url()]).ok();
    assert_eq!(installed(&pg), NOTHING);
}

#[test]
fn on_a_cluster_the_documented_acl_passes_check_and_every_shards_marker_goes() {
    let servers = Servers::cluster(0);
    let (_pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    app.configure_region("a", &servers.toml());
    app.setup();
    servers.fill(1..=30);
    let said = app.run(&["check"]).ok();
    assert!(
        said.contains("cluster of 3 shards") && said.contains("owns 30 of 30") && !said.contains("marker"),
        "{said}"
    );
    servers.assert_nothing_was_denied();

    let markers = || servers.nodes.iter().map(|node| node.call::<Vec<String>>(&["KEYS", "pgsqueal:*"]).len());
    let daemon = app.start();
    until("each shard has a marker", || markers().all(|count| count > 0));
    daemon.stop();
    app.run(&["teardown", "--yes"]).ok();
    assert_eq!((markers().sum::<usize>(), servers.keys().len()), (0, 30));
}
