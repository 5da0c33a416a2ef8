//! Opening a session on one server.

use std::fmt;
use std::net::IpAddr;

use bytes::BytesMut;
use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::address::Address;
use super::authentication::log_in;
use super::errors::{broken, malformed, pooler, within};
use super::password::Password;
use super::settings::{Host, Settings, SslMode};
use super::socket::Endpoint;
use super::sql::Sql;
use super::tls::encrypt;
use super::wire::Wire;
use crate::failure::{Failure, Result};

/// These outrank the role's, the database's and the server's settings, also after a reload.
const PINNED: &[(&str, &str)] = &[
    ("search_path", "pg_catalog"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_isolation", "read committed"),
    ("jit", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
];

/// Start-up parameters that are not sent inside `options`, which is all that some providers' proxies pass on.
const TOP_LEVEL: [&str; 3] = ["replication", "client_encoding", "application_name"];

/// A pooler hands out sessions that began without our settings. `transaction_timeout` exists only from 17 on.
const FIRST_QUERY: &str = "
    SELECT (SELECT source = 'client' FROM pg_catalog.pg_settings WHERE name = 'idle_in_transaction_session_timeout'),
           pg_catalog.pg_is_in_recovery(),
           pg_catalog.current_setting('transaction_read_only') = 'on',
           CASE WHEN pg_catalog.current_setting('transaction_timeout', true) <> '0'
                THEN pg_catalog.set_config('transaction_timeout', '0', false) END";

/// The one host and IP address that was reached. Every connection made from it goes to the same place.
#[derive(Clone)]
pub struct Server {
    pub(super) address: Address,
    pub(super) host: Host,
    pub(super) endpoint: Endpoint,
    pub(super) application_name: String,
}

pub(super) struct Session {
    pub wire: Wire,
    pub in_recovery: bool,
    pub read_only: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encryption {
    Off,
    IfOffered,
    Required,
}

/// How an attempt failed, which decides whether `allow` and `prefer` try the other way.
enum Setback {
    Handshake(Failure),
    Rejected { failure: Failure, encrypted: bool },
    Other(Failure),
}

impl Server {
    pub async fn sql(&self) -> Result<Sql> {
        Sql::over(self.wire(&[]).await?, self.clone()).await
    }

    /// `parameters` are sent at start-up, and win over the address's `options`.
    pub async fn wire(&self, parameters: &[(&str, &str)]) -> Result<Wire> {
        let session = self.open(&self.address.settings()?, parameters).await;
        Ok(session.map_err(|failure| failure.about(self))?.wire)
    }

    pub fn application_name(&self) -> &str {
        &self.application_name
    }

    pub(super) async fn open(&self, settings: &Settings, parameters: &[(&str, &str)]) -> Result<Session> {
        let opening = async {
            let mut wire = self.negotiate(settings, &self.startup_message(settings, parameters)?).await?;
            let rows = wire.query(FIRST_QUERY).await?;
            let row = rows.first().ok_or_else(malformed)?;
            let holds = |column: usize| row.get(column).is_some_and(|value| value.as_deref() == Some("t"));
            if holds(0) { Ok(Session { wire, in_recovery: holds(1), read_only: holds(2) }) } else { Err(pooler()) }
        };
        within(settings.connect_timeout, opening).await.map_err(|failure| self.with_mend(failure, settings))
    }

    fn startup_message(&self, settings: &Settings, extra: &[(&str, &str)]) -> Result<BytesMut> {
        let (top_level, in_options): (Vec<_>, Vec<_>) = extra.iter().partition(|(name, _)| TOP_LEVEL.contains(name));
        let mut options = settings.options.clone();
        for (name, value) in PINNED.iter().chain(&in_options) {
            options += &format!(" -c {name}={}", value.replace('\\', r"\\").replace(' ', r"\ "));
        }
        let ours = [
            ("user", settings.user.as_str()),
            ("database", &settings.dbname),
            ("application_name", &self.application_name),
            ("client_encoding", "UTF8"),
            ("options", &options),
        ];
        let ours = ours.into_iter().filter(|(name, _)| extra.iter().all(|(given, _)| given != name));
        let mut message = BytesMut::new();
        frontend::startup_message(ours.chain(top_level), &mut message)
            .map_err(|error| Failure::passing(format!("cannot send the start-up parameters: {error}")))?;
        Ok(message)
    }

    /// Tries with and without TLS, in the order that `sslmode` gives.
    async fn negotiate(&self, settings: &Settings, startup: &[u8]) -> Result<Wire> {
        let mode = if matches!(self.endpoint, Endpoint::Unix(_)) { SslMode::Disable } else { settings.tls.mode };
        let first = match mode {
            SslMode::Disable | SslMode::Allow => Encryption::Off,
            SslMode::Prefer => Encryption::IfOffered,
            _ => Encryption::Required,
        };
        let setback = match self.attempt(settings, startup, first).await {
            Ok(wire) => return Ok(wire),
            Err(setback) => setback,
        };
        let second = match (mode, &setback) {
            (SslMode::Allow, Setback::Rejected { .. }) => Encryption::Required,
            (SslMode::Prefer, Setback::Handshake(_) | Setback::Rejected { encrypted: true, .. }) => Encryption::Off,
            _ => return Err(setback.into()),
        };
        match (self.attempt(settings, startup, second).await, setback) {
            (Ok(wire), Setback::Handshake(failure)) => {
                tracing::warn!("{self}: not encrypted, as sslmode=prefer allows, since {}", failure.cause);
                Ok(wire)
            }
            (Ok(wire), _) => Ok(wire),
            // The attempt that pg_hba.conf let through has the cause that matters.
            (Err(Setback::Other(failure)), _) if failure.code.is_some() => Err(failure),
            (Err(_), setback) => Err(setback.into()),
        }
    }

    async fn attempt(&self, settings: &Settings, startup: &[u8], encryption: Encryption) -> Result<Wire, Setback> {
        let mut socket = self.endpoint.dial(settings).await?;
        let mut encrypted = encryption != Encryption::Off;
        if encrypted && !settings.tls.direct {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            socket.write_all(&request).await.map_err(broken)?;
            // One byte and no more: what follows must not pass for encrypted.
            encrypted = match socket.read_u8().await.map_err(broken)? {
                b'S' => true,
                b'N' if encryption == Encryption::IfOffered => false,
                b'N' => {
                    let failure = Failure::passing("the server does not offer TLS, which sslmode demands");
                    return Err(failure.fix("set ssl = on in postgresql.conf").into());
                }
                _ => return Err(malformed().into()),
            };
        }
        let (socket, binding) = match encrypted {
            true => encrypt(socket, &settings.tls, &self.host.name).await.map_err(Setback::Handshake)?,
            false => (socket, None),
        };
        let mut wire = Wire::new(socket, encrypted);
        wire.send(startup).await?;
        let password = || Password::find(self.address.password_file(), settings, &self.host);
        match log_in(&mut wire, settings, binding, password).await {
            Ok(()) => Ok(wire),
            Err(failure) if failure.has_code("28000") => Err(Setback::Rejected { failure, encrypted }),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Matches on names that PostgreSQL does not translate.
    fn with_mend(&self, failure: Failure, settings: &Settings) -> Failure {
        let role = escape_identifier(&settings.user);
        let says = |name| failure.cause.contains(name);
        match failure.code.as_deref() {
            Some("08P01") if says("unsupported startup parameter") => pooler().with_code("08P01"),
            Some("28000") if says("pg_hba.conf") => {
                let line = self.hba_line(&failure.cause, settings);
                failure.fix(format!("add to pg_hba.conf: {line}\nthen: SELECT pg_reload_conf();"))
            }
            Some("42501") if says("walsender") || says("WAL sender") => {
                failure.fix(format!("ALTER ROLE {role} REPLICATION;"))
            }
            Some("53300") if says("max_wal_senders") => failure.fix("raise max_wal_senders and restart PostgreSQL"),
            Some("42704") if says("idle_session_timeout") => {
                Failure { cause: "pgsqueal needs PostgreSQL 14 or later".to_owned(), ..failure }
            }
            _ => failure,
        }
    }

    /// The refusal quotes our address as the server sees it. Logical replication goes by the database's name.
    fn hba_line(&self, refusal: &str, settings: &Settings) -> String {
        let who = format!("{} {}", escape_identifier(&settings.dbname), escape_identifier(&settings.user));
        let words = refusal.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.' && letter != ':');
        match (&self.endpoint, words.filter_map(|word| word.parse::<IpAddr>().ok()).next()) {
            (Endpoint::Unix(_), _) => format!("local {who} scram-sha-256"),
            (_, Some(ip)) => format!("host {who} {ip}/{} scram-sha-256", if ip.is_ipv4() { 32 } else { 128 }),
            (_, None) => format!("host {who} samenet scram-sha-256"),
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL at {}", self.host)
    }
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

impl From<Setback> for Failure {
    fn from(setback: Setback) -> Self {
        let (Setback::Handshake(failure) | Setback::Rejected { failure, .. } | Setback::Other(failure)) = setback;
        failure
    }
}
