//! An address's parameters, checked and typed.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use secrecy::SecretString;
use socket2::TcpKeepalive;

use super::parameters::{Parameters, in_home};
use crate::failure::{Failure, Result};

/// Where distributions' and upstream's builds of libpq look for the socket.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// Parameters that we cannot honour, except with these values.
const REFUSED: &[(&str, &[&str], &str)] = &[
    ("gssdelegation", &["0"], "use a password or a client certificate"),
    ("gssencmode", &["disable", "prefer"], "encrypt with sslmode=verify-full"),
    ("gsslib", &[], "use a password or a client certificate"),
    ("krbsrvname", &[], "use a password or a client certificate"),
    ("min_protocol_version", &["3.0"], "take it out: pgsqueal speaks protocol 3.0"),
    ("oauth_client_id", &[], "use a password or a client certificate"),
    ("oauth_client_secret", &[], "use a password or a client certificate"),
    ("oauth_issuer", &[], "use a password or a client certificate"),
    ("oauth_scope", &[], "use a password or a client certificate"),
    ("replication", &["database", "0", "false", "off", "no"], "take it out: pgsqueal sets it where it is needed"),
    ("requirepeer", &[], "take it out, and keep the socket in a folder that only the server can write"),
    ("requiressl", &["0"], "use sslmode=require"),
    ("scram_client_key", &[], "give the password"),
    ("scram_server_key", &[], "give the password"),
    ("sslcompression", &["0"], "take it out: no supported server compresses"),
    ("sslkeylogfile", &[], "take it out"),
    ("sslpassword", &[], "decrypt the key: openssl pkey -in encrypted.key -out client.key"),
];

pub struct Settings {
    pub hosts: Vec<Host>,
    pub shuffle: bool,
    pub wanted: Wanted,
    pub user: String,
    pub dbname: String,
    pub password: Option<SecretString>,
    pub passfile: Option<PathBuf>,
    pub methods: Vec<Method>,
    pub channel_binding: Demand,
    pub application_name: String,
    pub options: String,
    pub connect_timeout: Duration,
    pub keepalive: Option<TcpKeepalive>,
    pub user_timeout: Option<Duration>,
    pub tls: Tls,
}

#[derive(Clone)]
pub struct Host {
    /// A name, an IP address, a socket's folder, or `@` and an abstract socket's name.
    pub name: String,
    /// `hostaddr`, which saves the lookup.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

/// `target_session_attrs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Any,
    Primary,
    ReadWrite,
    Standby,
    ReadOnly,
    PreferStandby,
}

/// A way for the server to authenticate us, as in `require_auth`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    None,
    Password,
    Md5,
    Scram,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    Disable,
    Prefer,
    Require,
}

/// From the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsVersion {
    Older,
    V12,
    V13,
}

pub enum Roots {
    /// The certificate is not checked.
    None,
    File(PathBuf),
    System,
}

pub struct Tls {
    pub mode: SslMode,
    pub direct: bool,
    pub sni: bool,
    pub versions: std::ops::RangeInclusive<TlsVersion>,
    pub roots: Roots,
    pub crl: Option<PathBuf>,
    pub crl_folder: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Settings {
    pub fn new(given: &Parameters) -> Result<Self> {
        for (name, harmless, mend) in REFUSED {
            if given.get(name).is_some_and(|value| !harmless.contains(&value)) {
                return Err(Failure::usage(format!("pgsqueal cannot honour the parameter {name}")).fix(*mend));
            }
        }
        let user = match given.get("user") {
            Some(user) => user.to_owned(),
            None => whoami::username().map_err(|_| Failure::usage("the PostgreSQL address names no user"))?,
        };
        let wanted = [
            ("any", Wanted::Any),
            ("primary", Wanted::Primary),
            ("read-write", Wanted::ReadWrite),
            ("standby", Wanted::Standby),
            ("read-only", Wanted::ReadOnly),
            ("prefer-standby", Wanted::PreferStandby),
        ];
        let binding = [("disable", Demand::Disable), ("prefer", Demand::Prefer), ("require", Demand::Require)];
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(positive(given, "keepalives_idle")?.unwrap_or(10).into()))
            .with_interval(Duration::from_secs(positive(given, "keepalives_interval")?.unwrap_or(5).into()))
            .with_retries(positive(given, "keepalives_count")?.unwrap_or(3));
        Ok(Self {
            hosts: hosts(given)?,
            shuffle: choice(given, "load_balance_hosts", &[("disable", false), ("random", true)])?.unwrap_or(false),
            wanted: choice(given, "target_session_attrs", &wanted)?.unwrap_or(Wanted::Any),
            dbname: given.get("dbname").unwrap_or(&user).to_owned(),
            user,
            password: given.get("password").map(SecretString::from),
            passfile: file(given, "passfile", ".pgpass"),
            methods: methods(given)?,
            channel_binding: choice(given, "channel_binding", &binding)?.unwrap_or(Demand::Prefer),
            application_name: (given.get("application_name").or(given.get("fallback_application_name")))
                .unwrap_or("pgsqueal")
                .to_owned(),
            options: given.get("options").unwrap_or_default().to_owned(),
            // Unlike libpq we never wait for ever: a daemon has nobody to interrupt it.
            connect_timeout: Duration::from_secs(positive(given, "connect_timeout")?.unwrap_or(10).into()),
            keepalive: (number::<i32>(given, "keepalives")? != Some(0)).then_some(keepalive),
            user_timeout: positive(given, "tcp_user_timeout")?.map(|ms| Duration::from_millis(ms.into())),
            tls: Tls::new(given)?,
        })
    }
}

impl Tls {
    fn new(given: &Parameters) -> Result<Self> {
        use SslMode::*;
        let modes = [
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        let system = given.get("sslrootcert") == Some("system");
        let mode = choice(given, "sslmode", &modes)?.unwrap_or(if system { VerifyFull } else { Prefer });
        let roots = match file(given, "sslrootcert", ".postgresql/root.crt") {
            _ if system && mode == VerifyFull => Roots::System,
            _ if system => return Err(Failure::usage("sslrootcert=system needs sslmode=verify-full")),
            Some(path) => Roots::File(path),
            None if mode < VerifyCa => Roots::None,
            None => {
                return Err(Failure::usage("sslmode asks to verify the server, but there is no CA to verify it with")
                    .fix("add sslrootcert=FILE, or sslrootcert=system with sslmode=verify-full"));
            }
        };
        let direct = choice(given, "sslnegotiation", &[("postgres", false), ("direct", true)])?.unwrap_or(false);
        if direct && mode < Require {
            return Err(Failure::usage("sslnegotiation=direct needs sslmode=require, verify-ca or verify-full"));
        }
        let versions = [
            ("TLSv1", TlsVersion::Older),
            ("TLSv1.1", TlsVersion::Older),
            ("TLSv1.2", TlsVersion::V12),
            ("TLSv1.3", TlsVersion::V13),
        ];
        let oldest = choice(given, "ssl_min_protocol_version", &versions)?.unwrap_or(TlsVersion::V12);
        let newest = choice(given, "ssl_max_protocol_version", &versions[2..])?.unwrap_or(TlsVersion::V13);
        if oldest > newest {
            return Err(Failure::usage("ssl_min_protocol_version is above ssl_max_protocol_version"));
        }
        let offer_cert = choice(given, "sslcertmode", &[("disable", false), ("allow", true)])?.unwrap_or(true);
        Ok(Self {
            mode,
            direct,
            sni: number::<i32>(given, "sslsni")? != Some(0),
            versions: oldest..=newest,
            roots,
            crl: file(given, "sslcrl", ".postgresql/root.crl"),
            crl_folder: given.get("sslcrldir").map(PathBuf::from),
            cert: file(given, "sslcert", ".postgresql/postgresql.crt").filter(|_| offer_cert),
            key: file(given, "sslkey", ".postgresql/postgresql.key"),
        })
    }
}

impl Host {
    pub fn socket(&self) -> Option<PathBuf> {
        let local = self.ip.is_none() && self.name.starts_with(['/', '@']);
        local.then(|| socket_in(&self.name, self.port))
    }

    /// The name under which `.pgpass` lists it.
    pub fn name_in_passfile(&self) -> &str {
        if SOCKET_FOLDERS.contains(&self.name.as_str()) { "localhost" } else { &self.name }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]:{}", self.name, self.port)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}

fn socket_in(folder: &str, port: u16) -> PathBuf {
    let folder = folder.strip_prefix('@').map_or(folder.to_owned(), |name| format!("\0{name}"));
    Path::new(&folder).join(format!(".s.PGSQL.{port}"))
}

fn hosts(given: &Parameters) -> Result<Vec<Host>> {
    let list = |name| given.get(name).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
    let (names, ips, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(ips.len()).max(1);
    if ![0, count].contains(&names.len()) || ![0, count].contains(&ips.len()) || ![0, 1, count].contains(&ports.len()) {
        return Err(Failure::usage("the lists in host, hostaddr and port differ in length"));
    }
    let host = |index: usize| {
        let [name, ip, port] = [names.get(index), ips.get(index), ports.get(index).or(ports.first())]
            .map(|item| item.copied().filter(|item| !item.is_empty()));
        let port = port.map_or(Some(5432), |port| port.parse().ok().filter(|port| *port > 0));
        let port = port.ok_or_else(|| Failure::usage("a PostgreSQL port is a number from 1 to 65535"))?;
        let default = || SOCKET_FOLDERS.into_iter().find(|folder| socket_in(folder, port).exists());
        Ok(Host {
            name: name.or(ip).or_else(default).unwrap_or(SOCKET_FOLDERS[0]).to_owned(),
            ip: ip.map(str::parse).transpose().map_err(|_| Failure::usage("hostaddr takes IP addresses"))?,
            port,
        })
    };
    (0..count).map(host).collect()
}

fn methods(given: &Parameters) -> Result<Vec<Method>> {
    let ours = [
        ("none", Method::None),
        ("password", Method::Password),
        ("md5", Method::Md5),
        ("scram-sha-256", Method::Scram),
    ];
    let listed: Vec<_> = given.get("require_auth").map_or(Vec::new(), |list| list.split(',').collect());
    let negated = listed.iter().all(|item| item.starts_with('!'));
    let listed: Vec<_> = listed.iter().map(|item| &item[usize::from(negated)..]).collect();
    let known = |item: &&str| ours.iter().any(|(name, _)| name == item) || ["gss", "sspi", "oauth"].contains(item);
    let methods: Vec<_> = ours.iter().filter(|(name, _)| listed.contains(name) != negated).map(|way| way.1).collect();
    if !listed.iter().all(known) || methods.is_empty() {
        return Err(Failure::usage("pgsqueal cannot honour this require_auth")
            .fix("list some of none, password, md5 and scram-sha-256, all with ! in front or all without"));
    }
    Ok(methods)
}

/// The file that is named, or else libpq's default if it exists.
fn file(given: &Parameters, name: &str, default: &str) -> Option<PathBuf> {
    given.get(name).map(PathBuf::from).or_else(|| in_home(default).filter(|path| path.exists()))
}

fn choice<T: Copy>(given: &Parameters, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = given.get(name) else { return Ok(None) };
    let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value)).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        Failure::usage(format!("pgsqueal cannot honour this {name}")).fix(format!("use one of {}", words.join(", ")))
    })?;
    Ok(Some(chosen.1))
}

fn number<T: FromStr>(given: &Parameters, name: &str) -> Result<Option<T>> {
    let parsed = given.get(name).map(|value| value.trim().parse()).transpose();
    parsed.map_err(|_| Failure::usage(format!("{name} takes a whole number")))
}

/// Zero or less asks for the default.
fn positive(given: &Parameters, name: &str) -> Result<Option<u32>> {
    Ok(number::<i32>(given, name)?.filter(|number| *number > 0).map(i32::unsigned_abs))
}
