use super::pages::{read, rows};
use super::{Rig, settle};
use crate::support::*;

const HOSTILE: &str = "
    ALTER DATABASE postgres SET DateStyle = 'SQL, DMY';
    ALTER DATABASE postgres SET IntervalStyle = 'sql_standard';
    ALTER DATABASE postgres SET bytea_output = 'escape';
    ALTER ROLE postgres SET TimeZone = 'Asia/Kathmandu';
    ALTER ROLE postgres SET extra_float_digits = -10;
    ALTER ROLE postgres SET client_encoding = 'LATIN1';";

#[test]
fn values_are_spelled_as_documented_whatever_the_settings() {
    let page = read("docs/templates.md");
    let mut cases: Vec<[&str; 3]> =
        rows(&page, "| Type | Value | In a key |").iter().map(|row| [row[0][0], row[1][0], row[2][0]]).collect();
    assert!(cases.len() > 20);
    cases.extend([
        ["mood", "'Très calme'", "Très calme"],
        ["nested_flag", "false", "false"],
        ["code", "'x'", "x"],
        ["regclass", "'mood_log'", "public.mood_log"],
        ["date", "'0044-03-15 BC'", "0044-03-15 BC"],
        ["timestamptz", "'-infinity'", "-infinity"],
        ["numeric", "'NaN'", "NaN"],
        ["float8", "'-0'", "-0"],
        ["cidr", "'10.1/16'", "10.1.0.0/16"],
        ["oid", "4294967295", "4294967295"],
    ]);
    let each = |piece: &dyn Fn(usize, [&str; 3]) -> String| -> Vec<String> {
        cases.iter().enumerate().map(|(n, case)| piece(n, *case)).collect()
    };
    // PostgreSQL would take an array of arrays as one with more dimensions.
    let element = |ty: &str| if ty.ends_with("[]") { "" } else { "[]" };
    let columns = each(&|n, [ty, ..]| format!("c{n} {ty}, a{n} {ty}{}", element(ty))).join(", ");
    let values = each(&|_, [ty, value, _]| match element(ty) {
        "" => format!("{value}, {value}"),
        _ => format!("({value})::{ty}, ARRAY[({value})::{ty}]"),
    });
    let rules = each(&|n, [ty, ..]| format!("'c{n}:{{c{n}}}', 'a{n}:{{a{n}{}}}'", element(ty))).join(", ");
    let keys = [each(&|n, [.., key]| format!("c{n}:{key}")), each(&|n, [.., key]| format!("a{n}:{key}"))].concat();

    let rig: Rig = Rig::start(
        &format!(
            "CREATE TYPE mood AS ENUM ('Très calme'); CREATE TABLE mood_log ();
             CREATE DOMAIN flag AS bool; CREATE DOMAIN nested_flag AS flag; CREATE DOMAIN code AS char(3);
             CREATE TABLE t ({columns}); ALTER TABLE t REPLICA IDENTITY FULL; {HOSTILE}"
        ),
        &format!("[[table]]\nname = 't'\nkeys = [{rules}]"),
    );
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    // The first stays only if nothing was purged.
    rig.deletes(&format!("INSERT INTO t VALUES ({})", values.join(", ")), &keys, &["c0:1"]);
    rig.pg.set("TimeZone", "America/Lima");
    rig.pg.set("DateStyle", "German");
    rig.deletes("DELETE FROM t", &keys, &["c0:1"]);
    rig.deletes("TRUNCATE t", &keys, &["c0:lock"]);
}

fn encoded(encoding: &str, schema: &str, toml: &str) -> Rig {
    Rig::run(fixture_in(Postgres::start_encoded(encoding), schema, toml))
}

#[test]
fn keys_from_a_latin1_database_are_utf8() {
    let rig = encoded(
        "LATIN1",
        "CREATE TABLE café (clé text PRIMARY KEY)",
        // LATIN1 has no euro sign.
        "outbox.prefixes = ['r:']\n[[table]]\nname = 'café'\nkeys = ['€:{clé}', 'upper:{clé|upper}']",
    );
    rig.deletes(
        "INSERT INTO café VALUES ('été'); SELECT pgsqueal.invalidate('r:é')",
        &["€:été", "upper:ÉTÉ", "r:é"],
        &["€:x"],
    );
    rig.deletes("TRUNCATE café", &["€:x"], &["r:é"]);
}

#[test]
fn keys_from_a_sql_ascii_database_are_its_bytes() {
    let rig = encoded(
        "SQL_ASCII",
        // Names can be any bytes there too.
        r"CREATE TABLE t (k text PRIMARY KEY, unused text) PARTITION BY LIST (k);
          DO $$ BEGIN EXECUTE format('CREATE TABLE %1$I PARTITION OF t DEFAULT; ALTER TABLE t RENAME unused TO %1$I',
                                     E'caf\xe9'); END $$",
        "outbox.prefixes = ['r:']\n[[table]]\nname = 't'\nkeys = ['k:{k|lower}']",
    );
    let mut redis = rig.regions[0].connect();
    for key in [&b"k:a\xe9"[..], b"r:\xe9", "k:é".as_bytes(), b"k:other"] {
        ::redis::cmd("SET").arg(key).arg("cached").exec(&mut redis).unwrap();
    }
    rig.pg.sql(r"INSERT INTO t VALUES (E'A\xe9', NULL), ('É', E'\xff'); SELECT pgsqueal.invalidate(E'r:\xe9')");
    settle(&rig.app);
    assert_eq!(rig.regions[0].keys(), ["k:other"]);
    rig.app.run(&["check"]).ok();
}
