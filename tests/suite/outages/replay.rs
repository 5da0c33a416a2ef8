//! `replay` and `purge`, with the daemon running and stopped.

use std::time::Instant;

use crate::scenario::*;
use crate::support::*;

#[test]
fn replay_deletes_exactly_the_range_and_never_skips() {
    let schema = format!("{ITEM_TABLE} CREATE TABLE tag (id int PRIMARY KEY)");
    let rules = format!("{ITEM_RULE}[[table]]\nname = 'tag'\nkeys = ['tag:{{id}}']");
    let (pg, [a, b], app) = fixture_with(&schema, &rules);
    app.configure(NO_SWEEP);
    app.setup();
    let daemon = app.start();
    write(&pg, 1);
    let from = position(&pg).to_string();
    write(&pg, 2);
    pg.sql("INSERT INTO tag VALUES (1)");
    let to = position(&pg).to_string();
    flows(&pg, &a, 9);
    std::thread::sleep(std::time::Duration::from_secs(2));
    let third = Instant::now();
    write(&pg, 3);
    settle(&pg, &daemon, "b");

    let all = ["item:1", "item:2", "item:3", FOREIGN, "tag:1"];
    let left_by = |arguments: &[&str]| {
        [&a, &b].iter().for_each(|redis| redis.seed(&all));
        let said = app.run(&[&["replay"], arguments].concat()).ok();
        ([&a, &b].map(|redis| redis.keys().join(" ").replace(FOREIGN, "x")), said)
    };
    let since = format!("{}ms", third.elapsed().as_millis() + 100);
    assert_eq!(left_by(&["--since", &since]).0, ["item:1 item:2 x tag:1"; 2]);
    for running in [true, false] {
        let (left, said) = left_by(&["--from-lsn", &from]);
        assert_eq!(left, ["item:1 x"; 2]);
        assert!(said.contains("b: deleted 5 keys, of which 3 were cached") && said.contains("slot holds"), "{said}");
        assert_eq!(left_by(&["--from-lsn", &from, "--to-lsn", &to]).0, ["item:1 item:3 x"; 2]);
        let (left, _) = left_by(&["--from-lsn", &from, "--table", "public.tag", "--region", "b"]);
        assert_eq!(left, ["item:1 item:2 item:3 x tag:1", "item:1 item:2 item:3 x"]);
        let (left, said) = left_by(&["--from-lsn", &from, "--dry-run", "--json"]);
        assert_eq!(left, ["item:1 item:2 item:3 x tag:1"; 2]);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&said).unwrap()["regions"][1]["sent"], 5);
        if running {
            daemon.stop();
        }
    }

    write(&pg, 4);
    let beyond = position(&pg).to_string();
    for (arguments, status, cause) in [
        (&["--from-lsn", "0/1"][..], 1, "it covers 0/"),
        (&["--since", "1h"], 1, "does not cover"),
        (&["--from-lsn", &from, "--to-lsn", &beyond], 1, "does not cover"),
        (&["--from-lsn", "FF/0", "--purge-gap"], 1, "lies in the future"),
        (&["--from-lsn", "0-16B3748"], 2, "such as 16/B374D848"),
        (&["--from-lsn", &to, "--to-lsn", &from], 2, "lies before"),
        (&["--from-lsn", &from, "--region", "c"], 2, "region"),
        (&[], 2, "--from-lsn"),
    ] {
        app.run(&[&["replay"], arguments].concat()).fails(status, cause);
    }
    assert_eq!(a.keys(), all);
    assert_eq!(left_by(&["--since", "1h", "--purge-gap"]).0, ["x"; 2]);

    // Another host delivers what follows this journal's end, while a dead region keeps the slot where it was.
    b.kill();
    let twin = app.twin();
    let other = twin.start();
    settle(&pg, &other, "a");
    app.run(&["replay", "--from-lsn", &from, "--region", "a"]).fails(1, "does not cover");

    pg.stop(postgres::Stop::Fast);
    app.run(&["replay", "--from-lsn", &from]).fails(1, "--to-lsn");
    a.seed(&all);
    app.run(&["replay", "--from-lsn", &from, "--to-lsn", &to]).fails(1, "region b");
    assert!(!a.exists("item:2"));
}

#[test]
fn replay_makes_the_purges_in_its_range_again() {
    let (pg, [a], app) = quick();
    let daemon = app.start();
    for change in ["TRUNCATE item", "ALTER TABLE item ALTER n TYPE int USING n + 1"] {
        a.seed(&[UNCHANGED]);
        let before = position(&pg).to_string();
        pg.sql(change);
        a.until_gone(&[UNCHANGED]);
        settle(&pg, &daemon, "a");
        a.seed(&[UNCHANGED]);
        app.run(&["replay", "--from-lsn", &position(&pg).to_string()]).ok();
        assert!(a.exists(UNCHANGED));
        app.run(&["replay", "--from-lsn", &before]).ok();
        assert_eq!(a.keys(), [FOREIGN]);
    }
}

#[test]
fn purge_removes_what_the_rules_own() {
    let (_pg, [a, b], app) = quick();
    a.fill("item:", 1..=3000);
    assert!(app.run(&["purge", "--all", "--dry-run"]).ok().contains("a: would purge 3001 keys"));
    assert_eq!(a.count("item:*"), 3002);
    assert!(app.run(&["purge", "--table", "item", "--region", "a"]).ok().contains("a: purged 3001 keys"));
    assert_eq!((a.keys(), b.count("item:*")), (vec![FOREIGN.to_owned()], 2));
    app.run(&["purge"]).fails(2, "--all");
    app.run(&["purge", "--table", "iten"]).fails(2, "item");

    // On a terminal there is a progress bar.
    b.fill("item:", 1..=3000);
    app.configure("delivery.purge_rate = 5000");
    let command = format!("'{}' purge --all", env!("CARGO_BIN_EXE_pgsqueal"));
    let mut terminal = app.command("script");
    terminal.env("TERM", "xterm").current_dir(app.folder.path()).args(["-qec", &command, "/dev/null"]);
    assert!(app.spawn_command(&mut terminal).wait().ok().contains("b: purging"));
    assert_eq!(b.keys(), [FOREIGN]);
}
