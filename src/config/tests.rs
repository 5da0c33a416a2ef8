use super::*;
use crate::failure::Kind;
use crate::rules::{Events, Wanted};

const POSTGRES: &str = "[postgres]\nurl = 'postgres://app@db/app'\n";
const REGION: &str = "[[region]]\nname = 'us'\nurl = 'redis://cache'\n";
const TABLE: &str = "[[table]]\nname = 'users'\nkeys = ['user:{id}']\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("/etc/app/config.toml"))
}

/// The smallest file, with more lines at the end of each of its sections.
fn file(postgres: &str, region: &str, end: &str) -> String {
    format!("{POSTGRES}{postgres}\n{REGION}{region}\n{TABLE}{end}\n")
}

fn with_rule(rule: &str) -> String {
    file("", "", &format!("[[table]]\nname = 'posts'\nkeys = [\n  {rule},\n]"))
}

#[track_caller]
fn mistake(text: &str) -> String {
    let failure = parse(text).expect_err(text);
    assert_eq!(failure.kind, Kind::Usage);
    failure.to_string()
}

#[test]
fn the_smallest_file_gets_the_defaults() {
    let config = parse(&file("", "", "")).unwrap();
    let Postgres { slot, publication, max_held_wal, key_columns_only, on_failover, .. } = config.postgres;
    assert_eq!((&*slot, &*publication, max_held_wal), ("pgsqueal", "pgsqueal", 256 << 20));
    assert_eq!((key_columns_only, on_failover), (false, OnFailover::Purge));
    assert_eq!(config.regions[0].prefixes, [""]);
    assert_eq!(config.delivery, Delivery { sweep_after: Some(Duration::from_secs(1)), purge_rate: 50_000 });
    let day = Duration::from_secs(86_400);
    assert_eq!(config.journal, Journal { path: "/etc/app/journal".into(), retention: day, max_size: 4 << 30 });
    assert_eq!(config.http.listen, Some("127.0.0.1:9470".parse().unwrap()));
    assert!(config.outbox.prefixes.is_empty());
}

#[test]
fn every_setting_is_read() {
    let config = parse(&file(
        "slot = 's_1'\npublication = 'My Pub'\nmax_held_wal = '1 GiB'\nkey_columns_only = true\non_failover = 'continue'",
        "prefix = ['a:', 'b:', 'a:']\nnever_purge = 'user:*:session'\npostgres_replicas = ['host=replica user=app']
        [[region]]\nname = 'eu'\nsentinel = { master = 'cache', nodes = ['redis://s1:26379'], db = 3 }",
        "[[table]]\nname = 'PUBLIC.Users'
        keys = [{ key = 'staff', on = 'update', changed = ['role'], regions = ['eu'], when = { n = [0x10, { null = true }] } }]
        [delivery]\nsweep_after = 'off'\npurge_rate = 1_000
        [journal]\npath = 'state/log'\nretention = '1h 30m'\nmax_size = '2MB'
        [http]\nlisten = 'off'\n[outbox]\nprefixes = ['report:']",
    ))
    .unwrap();
    let Postgres { slot, publication, max_held_wal, key_columns_only, on_failover, .. } = &config.postgres;
    assert_eq!((&**slot, &**publication, *max_held_wal), ("s_1", "My Pub", 1 << 30));
    assert_eq!((*key_columns_only, *on_failover), (true, OnFailover::Continue));
    let us = config.region("us").unwrap();
    assert_eq!(us.prefixes, ["a:", "b:"]);
    assert_eq!((&*us.never_purge[0], us.postgres_replicas.len()), ("user:*:session", 1));
    assert_eq!(config.region("eu").unwrap().address.to_string(), "cache through Sentinel s1:26379 db 3");
    let [_, staff] = &config.table("users").unwrap().rules[..] else { panic!("the entries were not merged") };
    assert_eq!(staff.on, Events { insert: false, update: true, delete: false });
    assert_eq!(staff.columns(), ["role", "n"]);
    assert_eq!(staff.when[0].any_of, [Wanted::Value("16".into()), Wanted::Null]);
    assert!(staff.applies_to("eu") && !staff.applies_to("us"));
    assert_eq!(config.delivery, Delivery { sweep_after: None, purge_rate: 1000 });
    let retention = Duration::from_secs(5400);
    assert_eq!(config.journal, Journal { path: "/etc/app/state/log".into(), retention, max_size: 2_000_000 });
    assert_eq!((config.http.listen, &*config.outbox.prefixes[0]), (None, "report:"));
}

#[test]
fn a_mistake_shows_its_place_also_behind_a_byte_order_mark_and_with_crlf() {
    let text = with_rule("\"é:{email|lowr}\"");
    let expected = "/etc/app/config.toml:14:13: unknown filter `lowr`
   |
14 |   \"é:{email|lowr}\",
   |             ^^^^
  fix: did you mean `lower`?";
    assert_eq!(mistake(&text), expected);
    assert_eq!(mistake(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), expected);
}

#[test]
fn a_column_is_blamed_where_the_rule_names_it() {
    let config = parse(&with_rule("{ key = 'p:{id}:{slug|md5}', changed = ['n'], when = { state = 1 } }")).unwrap();
    let rule = &config.table("posts").unwrap().rules[0];
    for (column, place) in [("id", ":14:15: "), ("slug", ":14:20: "), ("n", ":14:43: "), ("state", ":14:58: ")] {
        let failure = config.mistake_in_column(rule, column, "unknown");
        assert!(failure.cause.contains(place), "{failure}");
    }
}

#[test]
fn each_mistake_names_its_cause() {
    for (text, cause) in [
        (String::new(), "`url` is missing from [postgres]"),
        (format!("{POSTGRES}{TABLE}"), "there is no [[region]]"),
        (format!("{POSTGRES}{REGION}"), "there is no [[table]]"),
        (file("", "", "[[tables]]"), "did you mean `table`?"),
        (file("slot =\u{a0}'s'", "", ""), "no-break"),
        (file("slot = “s”", "", ""), "curly quotes"),
        (format!("```toml\n{POSTGRES}```"), "code fence"),
        (file("slott = 'x'", "", ""), "did you mean `slot`?"),
        (file("sweep_after = '2s'", "", ""), "`sweep_after` is a key of [delivery]"),
        (file("slot = 'My-Slot'", "", ""), "lower-case letters"),
        (file("publication = ''", "", ""), "1 to 63 bytes"),
        (file("max_held_wal = 256", "", ""), "a size with its unit"),
        (file("max_held_wal = '1,5GB'", "", ""), "a size with its unit"),
        (file("key_columns_only = 'yes'", "", ""), "true or false"),
        (file("on_failover = 'contine'", "", ""), "did you mean `continue`?"),
        (file("password_file = '~/secret'", "", ""), "${HOME}"),
        (file("password_file = '${PGSQUEAL_NEVER_SET}'", "", ""), "PGSQUEAL_NEVER_SET is not set"),
        (file("", REGION, ""), "two regions named \"us\""),
        (file("", "[[region]]\nname = 'us east'", ""), "letters, digits"),
        (file("", "[[region]]\nname = 'eu'", ""), "needs one of `url`"),
        (file("", "[[region]]\nname = 'eu'\nurl = 'cache:6379'", ""), "redis://"),
        (file("", "[[region]]\nname = 'eu'\nsentinel = { master = 'm' }", ""), "`nodes` is missing"),
        (file("", "cluster = ['redis://a']", ""), "not both"),
        (file("", "tls = true", ""), "rediss://"),
        (file("", "prefix = []", ""), "empty list"),
        (file("", "prefix = 'pgsqueal:app:'", ""), "markers"),
        (file("", "never_purge = ['']", ""), "a pattern"),
        (file("", "", "[[table]]\nname = 'order-lines'\nkeys = 'a'"), "double quotes"),
        (file("", "", "[[table]]\nname = 'pgsqueal.checkpoint'\nkeys = 'a'"), "own state"),
        (file("", "", "[[table]]\nname = 'posts'\nkeys = []"), "empty list"),
        (file("", "", "when = { a = 1 }"), "is a key of a rule"),
        (with_rule("7"), "a list of templates"),
        (with_rule("'{id}'"), "needs literal text"),
        (with_rule("'post:{id} '"), "white space"),
        (with_rule("'pgsqueal:{id}'"), "markers"),
        (with_rule("{ on = 'insert' }"), "`key` is missing"),
        (with_rule("{ key = 'a', regions = ['US'] }"), "did you mean `us`?"),
        (with_rule("{ key = 'a', on = ['INSERT'] }"), "did you mean `insert`?"),
        (with_rule("{ key = 'a', on = ['truncate'] }"), "always purges"),
        (with_rule("{ key = 'a', on = [] }"), "empty list"),
        (with_rule("{ key = 'a', on = 'insert', changed = 'n' }"), "only concerns updates"),
        (with_rule("{ key = 'a', when = 'n = 1' }"), "columns and values"),
        (with_rule("{ key = 'a', when = { n = { nul = true } } }"), "did you mean `null`?"),
        (with_rule("{ key = 'a', when = { at = 2024-01-01T00:00:00Z } }"), "as PostgreSQL prints it"),
        (file("", "", "[delivery]\nsweep_after = 1"), "a time with its unit"),
        (file("", "", "[delivery]\nsweep_after = '0s'"), "\"off\""),
        (file("", "", "[delivery]\npurge_rate = 0"), "from 1"),
        (file("", "", "[journal]\nmax_size = '4KiB'"), "from 1.0 MiB"),
        (file("", "", "[http]\nlisten = ':9470'"), "an IP address and a port"),
        (file("", "", "[outbox]\nprefixes = ['']"), "any database user"),
        (file("", "", "[outbox]\nprefixes = ['report:*']"), "not a pattern"),
        (file("", "", "[outbox]\nprefixes = ['pg']"), "markers"),
        (file("", "", "[[table]]\nname = posts"), "12 | name = posts"),
        (with_rule("'post:{id}' 'slug:{slug}'"), "14 |   'post:{id}' 'slug:{slug}',"),
    ] {
        let message = mistake(&text);
        assert!(message.starts_with("/etc/app/config.toml:") && message.contains(cause), "{text}\n{message}");
    }
}

#[test]
fn no_slip_of_one_character_shows_a_secret() {
    let text = "[postgres]\nurl = \"host=db user=app password=hunter2\" # was hunter2\nslot = \"s\" # hunter2
[[region]]\nname = \"a\"\nurl = \"redis://:hunter2@a\"
[[region]]\nname = \"b\"\npassword = \"hunter2\"\nprefix = \"p\"
sentinel = { master = \"m\", password = \"hunter2\", nodes = [\"redis://s\"] }
[[region]]\nname = \"c\"\ncluster = [\n  \"redis://:hunter2@a\",\n]\npassword_file = '''\nhunter2'''
[[table]]\nname = \"t\"\nkeys = [\"t:{id}\"]\n";
    let valid = text.replace("password_file", "username");
    assert!(!format!("{:?}", parse(&valid.replace("'''\nhunter2", "'''\napp")).unwrap()).contains("hunter2"));
    for at in 0..text.len() {
        for slip in ["", "\n", "\r", "\"", "'", "\\", "#", "=", "x", "[", "${"] {
            for rest in [at, at + 1] {
                let text = format!("{}{slip}{}", &text[..at], &text[rest..]);
                let message = parse(&text).err().map(|failure| failure.to_string()).unwrap_or_default();
                assert!(!message.contains("nter2") && !message.contains("hunte"), "{text}\n{message}");
            }
        }
    }
    assert!(!mistake(&file("", "", "pasword = 'hunter2'")).contains("hunter2"));
    assert!(!mistake(&file("", "password = 271828", "")).contains("271828"));
}

#[test]
fn variables_are_expanded_once() {
    let expand = |text| {
        variables::expand(text, |name| match name {
            "A" => Some("${B}".into()),
            "EMPTY" => Some(String::new()),
            _ => None,
        })
    };
    assert_eq!(expand("x${A}y${EMPTY}$A $$ $${A}").unwrap(), "x${B}y$A $$ ${A}");
    assert_eq!(expand("${B:-one}${EMPTY:-two}${A:-three}${B:-}").unwrap(), "onetwo${B}");
    for bad in ["${B}", "${A", "${}", "${A B}", "${B:-${A}}"] {
        assert_eq!(expand(bad).unwrap_err().kind, Kind::Usage);
    }
}

#[test]
fn table_names_follow_sql() {
    for (typed, shown, quoted) in [
        ("Users", "users", r#""public"."users""#),
        (" shop . orders ", "shop.orders", r#""shop"."orders""#),
        (r#""Shop"."Order""#, r#""Shop"."Order""#, r#""Shop"."Order""#),
        (r#"public."a.""b""#, r#""a.""b""#, r#""public"."a.""b""#),
        ("École", r#""École""#, r#""public"."École""#),
    ] {
        let name: TableName = typed.parse().unwrap();
        assert_eq!((&*name.to_string(), &*name.quoted()), (shown, quoted));
        assert_eq!(shown.parse::<TableName>().unwrap(), name);
    }
    for bad in ["", "a.", "a.b.c", "\"a", "\"\"", "a b", "a;b", &"n".repeat(64)] {
        assert!(bad.parse::<TableName>().is_err(), "{bad}");
    }
}

#[test]
fn an_unknown_name_on_the_command_line_gets_the_nearest() {
    let config = parse(&file("", "", "")).unwrap();
    assert_eq!(config.table("user").unwrap_err().fix.unwrap(), "did you mean `users`?");
    assert_eq!(config.region("asia").unwrap_err().fix.unwrap(), "use one of: us");
}
