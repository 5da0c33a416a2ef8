//! Where a region is and how to log in, checked without touching the network or the files named.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use redis::{ConnectionAddr, IntoConnectionInfo};
use secrecy::SecretString;

use crate::failure::{Failure, Result};

/// How a region's servers are found. Each address is a `redis://`, `rediss://` or `unix://` URL.
pub enum Topology {
    /// One primary.
    Single(String),
    /// Any nodes of a Redis Cluster; the others are found through them.
    Cluster(Vec<String>),
    /// The primary that Sentinel names.
    Sentinel {
        /// The name under which the Sentinels monitor it.
        master: String,
        /// The Sentinels.
        nodes: Vec<String>,
        /// For the Sentinels themselves, not for the primary.
        credentials: Credentials,
    },
}

/// A login, as an alternative to one in the URL.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// An ACL user; `default` if there is none.
    pub username: Option<String>,
    /// Read again for each connection, so the password can be rotated. A final line break is dropped.
    pub password_file: Option<PathBuf>,
    /// The password itself.
    pub password: Option<SecretString>,
}

/// PEM files, read again for each connection.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    /// The authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// A client certificate.
    pub cert: Option<PathBuf>,
    /// The client certificate's private key.
    pub key: Option<PathBuf>,
}

/// A region's Redis. It parses from a URL, and prints without its secrets.
#[derive(Clone)]
pub struct Address {
    pub(super) mode: Mode,
    /// Never empty: the server, the cluster's seeds or the Sentinels.
    pub(super) seeds: Vec<Seed>,
    /// How to log in to the servers that the seeds name.
    pub(super) login: Login,
    pub(super) tls: Option<Tls>,
    pub(super) last_seen: Arc<Mutex<Members>>,
}

/// A cluster's primaries, by node ID.
pub(super) type Members = BTreeMap<String, Place>;

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Mode {
    Single,
    Cluster,
    Sentinel { master: String },
}

#[derive(Clone)]
pub(super) struct Seed {
    pub place: Place,
    pub login: Login,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

#[derive(Clone)]
pub(super) struct Login {
    pub credentials: Credentials,
    pub db: i64,
    pub encrypted: bool,
}

impl Address {
    /// Checks the URLs and that nothing is given twice. `credentials` are for the servers that hold the data.
    /// Behind Sentinel those are reached over TLS if `tls` is given or the Sentinels' URLs are `rediss://`.
    pub fn new(topology: Topology, credentials: Credentials, tls: Option<Tls>) -> Result<Self> {
        if tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) {
            return Err(Failure::usage("a client certificate needs both `tls.cert` and `tls.key`"));
        }
        credentials.check()?;
        let (mode, urls, for_seeds) = match topology {
            Topology::Single(url) => (Mode::Single, vec![url], credentials.clone()),
            Topology::Cluster(urls) => (Mode::Cluster, urls, credentials.clone()),
            Topology::Sentinel { master, .. } if master.is_empty() => {
                return Err(Failure::usage("`sentinel.master` is empty"));
            }
            Topology::Sentinel { master, nodes, credentials } => (Mode::Sentinel { master }, nodes, credentials),
        };
        let seeds = urls.iter().map(|url| Seed::parse(url, &for_seeds)).collect::<Result<Vec<_>>>()?;
        let first = &seeds.first().ok_or_else(|| Failure::usage("the list of Redis nodes is empty"))?.login;
        if seeds.iter().any(|seed| (seed.login.encrypted, seed.login.db) != (first.encrypted, first.db)) {
            return Err(Failure::usage("the nodes' URLs differ in their scheme or database number"));
        }
        let login = match mode {
            Mode::Sentinel { .. } if first.db != 0 => {
                return Err(Failure::usage("a Sentinel has no databases").fix("give the number as `sentinel.db`"));
            }
            Mode::Sentinel { .. } => Login { credentials, db: 0, encrypted: first.encrypted || tls.is_some() },
            _ if tls.is_some() && !first.encrypted => {
                return Err(Failure::usage("`tls` is set, but the URL does not use TLS").fix("start it with rediss://"));
            }
            Mode::Single | Mode::Cluster => first.clone(),
        };
        Ok(Self { mode, seeds, login, tls, last_seen: Arc::default() })
    }

    /// Selects a database. Behind Sentinel no URL can do that.
    #[must_use]
    pub fn with_db(mut self, db: u32) -> Self {
        self.login.db = db.into();
        self
    }
}

impl Credentials {
    fn check(&self) -> Result<()> {
        if self.password.is_some() && self.password_file.is_some() {
            return Err(Failure::usage("there is both a password and a `password_file`").fix("keep one of them"));
        }
        Ok(())
    }
}

impl Seed {
    /// No failure quotes the URL: in one that does not parse there is no telling where the password ends.
    fn parse(text: &str, beside: &Credentials) -> Result<Self> {
        let malformed = |cause: &str| {
            Failure::usage(format!("the Redis URL {cause}")).fix(
                "write redis://[user:password@]host[:port][/db], rediss://... for TLS, or unix:///path[?db=N]\n\
                 percent-encode any of @ : / ? # % in a password",
            )
        };
        let url = redis::parse_redis_url(text).ok_or_else(|| malformed("does not parse"))?;
        let known: &[&str] = if url.scheme().ends_with("unix") { &["db", "user", "pass"] } else { &[] };
        if url.fragment().is_some() || url.query_pairs().any(|(name, _)| !known.contains(&&*name)) {
            return Err(malformed("has a parameter or fragment that is not supported"));
        }
        let info = url.into_connection_info().map_err(|_| malformed("has no valid host, path or database number"))?;
        let (place, encrypted) = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => (Place::Tcp { host, port }, false),
            ConnectionAddr::TcpTls { host, port, .. } => (Place::Tcp { host, port }, true),
            ConnectionAddr::Unix(path) => (Place::Unix(path), false),
            _ => return Err(malformed("has a scheme that is not supported")),
        };
        let in_url = info.redis_settings();
        if in_url.db() < 0 {
            return Err(malformed("has a negative database number"));
        }
        let credentials = Credentials {
            username: only_once("user name", in_url.username().map(String::from), beside.username.clone())?,
            password: only_once("password", in_url.password().map(SecretString::from), beside.password.clone())?,
            password_file: beside.password_file.clone(),
        };
        credentials.check()?;
        Ok(Self { place, login: Login { credentials, db: in_url.db(), encrypted } })
    }
}

fn only_once<T>(what: &str, in_url: Option<T>, beside: Option<T>) -> Result<Option<T>> {
    match (in_url, beside) {
        (Some(_), Some(_)) => {
            Err(Failure::usage(format!("the {what} is given both in the URL and beside it")).fix("keep one of them"))
        }
        (in_url, beside) => Ok(in_url.or(beside)),
    }
}

impl Place {
    /// A node that this one has named. An empty host means "where you reached me".
    pub fn neighbour(&self, host: &str, port: u16) -> Self {
        let host = match self {
            Self::Tcp { host: own, .. } if host.is_empty() => own,
            _ => host,
        };
        Self::Tcp { host: host.into(), port }
    }

    /// The same from `host:port`, where an IPv6 address has no brackets.
    pub fn neighbour_at(&self, endpoint: &str) -> Option<Self> {
        let (host, port) = endpoint.rsplit_once(':')?;
        Some(self.neighbour(host, port.parse().ok()?))
    }
}

impl FromStr for Address {
    type Err = Failure;

    fn from_str(url: &str) -> Result<Self> {
        Self::new(Topology::Single(url.into()), Credentials::default(), None)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = self.seeds.iter().map(|seed| seed.place.to_string()).collect::<Vec<_>>().join(", ");
        match &self.mode {
            Mode::Single => f.write_str(&places)?,
            Mode::Cluster => write!(f, "cluster {places}")?,
            Mode::Sentinel { master } => write!(f, "{master} through Sentinel {places}")?,
        }
        match self.login.db {
            0 => Ok(()),
            db => write!(f, " db {db}"),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::failure::Kind;

    #[test]
    fn an_address_prints_without_its_secrets() {
        for (url, shown) in [
            ("redis://user:hunter2@cache:6380/3", "cache:6380 db 3"),
            ("rediss://:hunter2@[::1]", "[::1]:6379"),
            ("unix:///run/redis.sock?pass=hunter2&db=1", "/run/redis.sock db 1"),
        ] {
            assert_eq!(format!("{:?}", url.parse::<Address>().unwrap()), shown);
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for url in [
            "cache:6379",
            "http://hunter2@cache",
            "redis://user:12#hunter2@cache",
            "redis://user:12?hunter2@cache",
            "redis://user:12/hunter2@cache",
            "redis://:hunter2@cache?db=3",
            "redis://:hunter2@cache/-1",
            "rediss://:hunter2@cache#insecure",
        ] {
            let failure = url.parse::<Address>().unwrap_err();
            assert_eq!(failure.kind, Kind::Usage);
            assert!(!failure.to_string().contains("hunter2"), "{failure}");
        }
    }

    #[test]
    fn settings_that_contradict_each_other_are_refused() {
        let single = |url: &str| Topology::Single(url.into());
        let from_file = Credentials { password_file: Some("secret".into()), ..Credentials::default() };
        let mixed = Topology::Cluster(vec!["rediss://a".into(), "redis://b".into()]);
        let half = Tls { cert: Some("cert.pem".into()), ..Tls::default() };
        for (topology, credentials, tls, cause) in [
            (single("redis://a"), Credentials::default(), Some(Tls::default()), "does not use TLS"),
            (single("rediss://a"), Credentials::default(), Some(half), "tls.key"),
            (single("redis://:x@a"), from_file, None, "password_file"),
            (mixed, Credentials::default(), None, "differ"),
            (Topology::Cluster(vec![]), Credentials::default(), None, "empty"),
        ] {
            let failure = Address::new(topology, credentials, tls).unwrap_err();
            assert!(failure.cause.contains(cause), "{failure}");
        }
    }
}
