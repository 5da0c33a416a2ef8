use super::{Rig, settle};
use crate::support::*;

#[test]
fn a_prefix_is_plain_text_and_never_purge_spares_keys_from_purges_only() {
    let (pg, regions, app) =
        fixture_with("CREATE TABLE users (name text PRIMARY KEY)", "[[table]]\nname = 'users'\nkeys = ['user:{name}']");
    app.env("STAGE", "[ab]");
    app.configure_region("a", r"prefix = ['${STAGE}:', 'x*\:']");
    app.configure_region("a", "never_purge = ['user:*:session']");
    let rig: Rig = Rig::run((pg, regions, app));
    let foreign = ["user:ann", "a:user:ann", "xy:user:ann", r"xy\:user:ann", "x*:user:ann"];
    let (ann, bo) = (["[ab]:user:ann", r"x*\:user:ann"], ["[ab]:user:bo", r"x*\:user:bo"]);
    let sessions = ["[ab]:user:ann:session", r"x*\:user:ann:session"];

    rig.deletes("INSERT INTO users VALUES ('ann'), ('*')", &ann, &[&foreign[..], &bo, &sessions].concat());
    rig.deletes("INSERT INTO users VALUES ('ann:session')", &sessions, &ann);
    rig.deletes("TRUNCATE users", &[ann, bo].concat(), &[&foreign[..], &sessions].concat());
}

#[test]
fn a_rule_with_regions_deletes_and_purges_only_there() {
    let rig: Rig<2> = Rig::start(
        ITEM_TABLE,
        "[[table]]\nname = 'item'\nkeys = ['item:{id}', { key = 'page:{id}', regions = ['b'] }]",
    );
    for sql in ["INSERT INTO item VALUES (1)", "TRUNCATE item"] {
        rig.regions.iter().for_each(|region| region.seed(&["item:1", "page:1", "other"]));
        rig.pg.sql(sql);
        settle(&rig.app);
        assert_eq!(rig.regions.each_ref().map(Redis::keys), [&["other", "page:1"][..], &["other"]], "{sql}");
    }
}
