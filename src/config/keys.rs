//! The keys that the file can have.

/// The keys of one kind of TOML table.
#[derive(Clone, Copy)]
pub struct Keys {
    /// As a message calls that table.
    pub place: &'static str,
    pub names: &'static [&'static str],
}

const fn keys(place: &'static str, names: &'static [&'static str]) -> Keys {
    Keys { place, names }
}

pub const FILE: Keys = keys("the file", &["postgres", "region", "table", "delivery", "journal", "http", "outbox"]);
pub const POSTGRES: Keys = keys(
    "[postgres]",
    &["url", "password_file", "slot", "publication", "max_held_wal", "key_columns_only", "on_failover"],
);
pub const REGION: Keys = keys(
    "[[region]]",
    &[
        "name",
        "url",
        "cluster",
        "sentinel",
        "username",
        "password",
        "password_file",
        "tls",
        "postgres_replicas",
        "prefix",
        "never_purge",
    ],
);
pub const SENTINEL: Keys = keys("`sentinel`", &["master", "nodes", "db", "username", "password", "password_file"]);
pub const TLS: Keys = keys("`tls`", &["ca", "cert", "key"]);
pub const TABLE: Keys = keys("[[table]]", &["name", "keys"]);
pub const RULE: Keys = keys("a rule, as in keys = [{ key = ... }]", &["key", "on", "changed", "when", "regions"]);
pub const NULL_TEST: Keys = keys("a test for NULL", &["null"]);
pub const DELIVERY: Keys = keys("[delivery]", &["sweep_after", "purge_rate"]);
pub const JOURNAL: Keys = keys("[journal]", &["path", "retention", "max_size"]);
pub const HTTP: Keys = keys("[http]", &["listen"]);
pub const OUTBOX: Keys = keys("[outbox]", &["prefixes"]);

/// The keys whose values can hold a secret.
const CONFIDENTIAL: &[&str] =
    &["url", "cluster", "sentinel", "nodes", "postgres_replicas", "username", "password", "password_file", "tls"];

/// The tables in which a key is valid.
pub fn places(name: &str) -> impl Iterator<Item = &'static str> {
    [FILE, POSTGRES, REGION, SENTINEL, TABLE, RULE, TLS, NULL_TEST, DELIVERY, JOURNAL, HTTP, OUTBOX]
        .into_iter()
        .filter(move |keys| keys.names.contains(&name))
        .map(|keys| keys.place)
}

/// Whether a message may show this key's value. An unknown key may be a misspelled `password`.
pub fn is_public(name: &str) -> bool {
    places(name).next().is_some() && !CONFIDENTIAL.contains(&name)
}
