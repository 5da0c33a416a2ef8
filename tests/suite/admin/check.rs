//! `check` lists every finding in one run, and changes nothing.

use ::redis::InfoDict;
use serde_json::Value;

use super::*;

const TIDY_REDIS: &[&str] = &["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"];

struct Findings(Vec<Value>);

impl Findings {
    #[track_caller]
    fn of(app: &App, status: i32) -> Self {
        let output = app.run(&["check", "--json"]);
        assert_eq!(output.status, status, "{}", output.text());
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(report["ok"], status == 0);
        Self(report["findings"].as_array().unwrap().clone())
    }

    /// Each as "subject: check".
    fn at(&self, level: &str) -> Vec<String> {
        let named =
            |found: &Value| format!("{}: {}", found["subject"].as_str().unwrap(), found["check"].as_str().unwrap());
        self.0.iter().filter(|found| found["level"] == level).map(named).collect()
    }

    #[track_caller]
    fn says(&self, check: &str, text: &str) {
        let mut texts =
            self.0.iter().filter(|found| found["check"] == check).flat_map(|found| [&found["cause"], &found["fix"]]);
        assert!(
            texts.any(|said| said.as_str().is_some_and(|said| said.contains(text))),
            "{text} is not in {:#?}",
            self.0
        );
    }
}

#[test]
fn a_sound_installation_passes_before_and_after_setup_and_a_broken_one_does_not() {
    let (pg, cache) = (Postgres::start_with(&["max_slot_wal_keep_size = 1GB"]), Redis::start_with(TIDY_REDIS));
    pg.sql(ITEM_TABLE);
    let app = App::new(&pg.url(), &[cache.url()], &rule("item", "'item:{id}', 'items'"));
    cache.call::<()>(&["SET", "item:1", "cached", "EX", "1000"]);
    cache.call::<()>(&["SET", "items", "cached", "EX", "1000"]);
    let changes = || cache.call::<InfoDict>(&["INFO"]).get::<u64>("rdb_changes_since_last_save").unwrap();
    let before = changes();

    let findings = writes_nothing(&pg, || Findings::of(&app, 0));
    assert_eq!(findings.at("todo"), ["postgres: slot", "postgres: checkpoint", "postgres: publication"]);
    assert_eq!(findings.at("warning"), NOTHING);
    findings.says("owned", "\"item:{id}\" owns 1 of 2 keys");
    assert_eq!(changes(), before);

    app.setup();
    let text = writes_nothing(&pg, || app.run(&["check"]).ok());
    assert!(text.ends_with("0 errors, 0 warnings.\n") && !text.contains("to do"), "{text}");

    pg.sql("ALTER PUBLICATION pgsqueal DROP TABLE item; SELECT pg_drop_replication_slot('pgsqueal')");
    pg.set("max_slot_wal_keep_size", "64MB");
    let findings = Findings::of(&app, 1);
    assert_eq!(findings.at("error"), ["table item: publication"]);
    assert_eq!(findings.at("warning"), ["postgres: wal_cap", "postgres: slot"]);
    app.configure(&rule("item", "'item:{di}'"));
    Findings::of(&app, 2).says("table", "did you mean `id`?");

    // With no column types to go by, these two would seem to overlap.
    app.configure(&rule("item", "'item:{id}', 'item:{id}:parts'"));
    pg.stop(crate::support::postgres::Stop::Immediate);
    let findings = Findings::of(&app, 1);
    assert_eq!(findings.at("error"), ["postgres: connection"]);
    assert_eq!(findings.at("warning"), NOTHING);
    assert!(findings.at("ok").contains(&"region a: connection".to_owned()));
}

#[test]
fn every_fault_of_the_database_is_listed_in_one_run() {
    let pg = Postgres::start_with(&["wal_level = replica", "max_replication_slots = 2"]);
    pg.sql(&format!("{ITEM_TABLE} CREATE ROLE daemon LOGIN; ALTER ROLE daemon SET synchronous_commit = off"));
    let (standby, cache) = (pg.standby(&[]), Redis::start_with(TIDY_REDIS));
    until("the standby streams", || {
        pg.one("SELECT count(*) FROM pg_stat_replication WHERE application_name = 'standby'") == "1"
    });
    pg.sql("SELECT pg_create_physical_replication_slot('slot_' || n) FROM generate_series(1, 2) n");
    pg.set("synchronous_standby_names", "*");
    let app = App::new(&pg.url_as("daemon"), &[cache.url()], &rule("item", "'slug:{slug}', 'n:{n|default:none}'"));

    let findings = Findings::of(&app, 1);
    let errors =
        ["wal_level", "replication", "synchronous_standby", "free_slots"].map(|check| format!("postgres: {check}"));
    assert_eq!(findings.at("error"), [&errors[..], &["table item: identity".to_owned()]].concat());
    let warnings = ["wal_cap", "synchronous_commit", "unnamed_standby", "privileges", "backlog"]
        .map(|check| format!("postgres: {check}"));
    assert_eq!(findings.at("warning"), [&warnings[..], &["table item: nullable_key".to_owned()]].concat());
    findings.says("replication", "REPLICATION;");
    findings.says("identity", "ALTER TABLE public.item REPLICA IDENTITY FULL;");
    findings.says("nullable_key", "{slug|default:TEXT}");

    let limit = "ALTER ROLE \"daemon\" SET temp_file_limit = '1GB';";
    findings.says("backlog", limit);
    pg.sql(&format!("SET synchronous_commit = local; {limit}"));

    app.configure_region("a", &format!("postgres_replicas = ['{}', '{}']", standby.url(), pg.url()));
    let findings = Findings::of(&app, 1);
    findings.says("replica", "is a standby of this server");
    findings.says("replica", "it is not a standby");
    assert!(!findings.at("warning").contains(&"postgres: unnamed_standby".to_owned()));
    assert!(findings.at("ok").contains(&"postgres: backlog".to_owned()));
}

#[test]
fn each_regions_reach_role_mode_and_acl_are_tried() {
    let (pg, guarded) = (Postgres::start(), Redis::start_with(TIDY_REDIS));
    pg.sql(ITEM_TABLE);
    let replica = Redis::start_with(&["--replicaof", "127.0.0.1", &guarded.port.to_string()]);
    let node =
        Redis::start_with(&["--cluster-enabled", "yes", "--cluster-port", &process::Port::reserve().to_string()]);
    guarded.call::<()>(&["ACL", "SETUSER", "narrow", "on", ">hunter2", "~item:*", "~pgsqueal:*", "+@all"]);
    guarded.call::<()>(&["ACL", "SETUSER", "blind", "on", ">hunter2", "~*", "+@all", "-scan", "-set"]);
    let as_user = |user: &str| guarded.url().replace("//", &format!("//{user}@"));
    let urls =
        [as_user("narrow:hunter2"), as_user("blind:hunter2"), as_user("narrow:hunter3"), replica.url(), node.url()];
    let app = App::new(&pg.url(), &urls, &rule("item", "'item:{id}', 'page:{id}', 'front-page'"));

    let findings = Findings::of(&app, 1);
    let errors = ["a: acl", "a: acl", "b: acl", "c: connection", "d: connection", "e: connection"];
    assert_eq!(findings.at("error"), errors.map(|error| format!("region {error}")));
    findings.says("acl", "cannot delete the keys of \"page:{id}\"");
    findings.says("acl", "cannot delete the keys of \"front-page\"");
    findings.says("acl", "no purge can run");
    findings.says("marker", "cannot keep a marker");
    for cause in ["wrong password", "it is a replica", "use `cluster"] {
        findings.says("connection", cause);
    }
    assert!(!format!("{:?}", findings.0).contains("hunter"));
}

#[test]
fn the_cache_is_sampled_for_what_each_rule_owns() {
    let rules = rule("item", "'item:{id}', 'page:{id}', 'user:{slug}', 'user:{id}:name'");
    let (_pg, [cache], app) = fixture_with(&format!("{ITEM_TABLE} ALTER TABLE item REPLICA IDENTITY FULL"), &rules);
    app.configure_region("a", "never_purge = ['item:3']");
    cache.seed(&["item:1", "item:3", "item:lock", "prod:page:1", "user:secret@example.com"]);
    cache.call::<()>(&["SET", "item:2", "cached", "EX", "1000"]);
    let used: u64 = cache.call::<InfoDict>(&["INFO"]).get("used_memory").unwrap();
    cache.call::<()>(&["CONFIG", "SET", "maxmemory", &(used + used / 4).to_string()]);

    let findings = Findings::of(&app, 0);
    findings.says("owned", "\"item:{id}\" owns 3 of 6 keys; never_purge exempts 1");
    findings.says("no_ttl", "\"item:{id}\" owns 1 key with no TTL");
    findings.says("no_match", "prefix = \"prod:\"");
    findings.says("overlap", "\"user:{slug}\" and \"user:{id}:name\"");
    findings.says("eviction", "no eviction policy");
    findings.says("memory", "under 25%");
    assert_eq!(findings.at("warning").iter().filter(|warning| warning.ends_with("overlap")).count(), 1);
    assert!(!format!("{:?}", findings.0).contains("secret"));

    // Freeing every other value leaves the allocator's pages half empty.
    cache.call::<()>(&["CONFIG", "SET", "maxmemory", "1gb"]);
    let holes = "for n = 1, 60000 do redis.call('SETRANGE', 'big:' .. n, 2000, 'x') end
                 for n = 1, 60000 do if n % 8 > 0 then redis.call('DEL', 'big:' .. n) end end";
    cache.call::<()>(&["EVAL", holes, "0"]);
    until("Redis has measured itself", || {
        cache.call::<InfoDict>(&["INFO"]).get::<i64>("mem_fragmentation_bytes").unwrap() > 80 << 20
    });
    Findings::of(&app, 0).says("fragmentation", "activedefrag");
}
