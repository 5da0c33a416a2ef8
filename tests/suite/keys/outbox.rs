use super::{Rig, check_deletes, settle};
use crate::support::*;

#[test]
fn the_outbox_deletes_committed_keys_under_its_prefixes_for_any_user() {
    let (pg, regions, app) = fixture_with(&format!("{ITEM_TABLE} CREATE ROLE clerk"), ITEM_RULE);
    app.configure("outbox.prefixes = ['report:']");
    app.configure_region("a", "prefix = 'p:'");
    app.configure_region("b", "prefix = 'p:'");
    let rig: Rig<2> = Rig::run((pg, regions, app));
    let invalidate = |key: &str| format!("SELECT pgsqueal.invalidate({key});");
    let seven = invalidate("'report:7'");

    rig.deletes(&format!("SET ROLE clerk; {seven}"), &["p:report:7"], &["report:7", "p:report:70"]);
    rig.deletes(&["'report:*'", "NULL"].map(invalidate).concat(), &["p:report:*"], &["p:report:7"]);
    rig.deletes(&["'session:secret'", "'item:1'"].map(invalidate).concat(), &[], &["p:session:secret", "p:item:1"]);
    rig.daemon.until_logged("outbox.prefixes");
    assert!(!rig.daemon.log().contains("secret"));

    rig.deletes(&format!("BEGIN; {seven} ROLLBACK"), &[], &["p:report:7"]);
    let undone = format!("BEGIN; SAVEPOINT s; {seven} ROLLBACK TO s; {} COMMIT", invalidate("'report:8'"));
    rig.deletes(&undone, &["p:report:8"], &["p:report:7"]);
    let mut open = rig.pg.connect();
    let mut run = |sql: &str, stale, kept| {
        check_deletes(&rig.app, &rig.regions, || open.batch_execute(sql).unwrap(), sql, stale, kept);
    };
    run(&format!("BEGIN; {seven}"), &[], &["p:report:7"]);
    run("COMMIT", &["p:report:7"], &["p:report:8"]);

    rig.deletes(&invalidate("'report:' || repeat('x', 20000)"), &["p:report:8"], &["p:item:1", "report:7"]);
    let purge = || drop(rig.app.run(&["purge", "--table", "pgsqueal.invalidate"]).ok());
    check_deletes(&rig.app, &rig.regions, purge, "a purge", &["p:report:8"], &["p:item:1", "report:7"]);
}

#[test]
fn the_outbox_is_closed_by_default_and_keeps_what_came_while_the_daemon_was_down() {
    let rig: Rig = Rig::start(ITEM_TABLE, ITEM_RULE);
    rig.deletes("SELECT pgsqueal.invalidate('report:7'); INSERT INTO item VALUES (1)", &["item:1"], &["report:7"]);
    rig.daemon.stop();

    rig.app.configure("outbox.prefixes = ['report:']");
    let daemon = rig.app.start();
    settle(&rig.app);
    daemon.kill();
    rig.regions[0].seed(&["report:7", "other"]);
    rig.pg.sql("SELECT pgsqueal.invalidate('report:7')");
    let _daemon = rig.app.start();
    settle(&rig.app);
    assert_eq!(rig.regions[0].keys(), ["other"]);
}
