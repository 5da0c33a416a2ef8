//! libpq's parameters, and where they come from: the address, then a service file, then the environment.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use crate::failure::{Failure, Result};

/// Each parameter that libpq knows, and the variable that stands in for it.
const KNOWN: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("client_encoding", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssdelegation", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("gsslib", None),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("krbsrvname", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("max_protocol_version", None),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_issuer", None),
    ("oauth_scope", None),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("replication", None),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("requiressl", Some("PGREQUIRESSL")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("service", Some("PGSERVICE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslkeylogfile", None),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslpassword", None),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// Where Debian's and Red Hat's builds of libpq keep the system's service file.
const SYSTEM_FOLDERS: [&str; 2] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql"];

/// Holds the password, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub fn knows(name: &str) -> bool {
        KNOWN.iter().any(|(known, _)| *known == name)
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if !Self::knows(name) {
            return Err(Failure::usage(format!("PostgreSQL has no connection parameter {name:?}"))
                .fix("take it out; the parameters are those of psql"));
        }
        self.0.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    /// An empty value asks for the built-in default.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// With the gaps filled from the service file and the environment as they are now.
    pub fn completed(&self) -> Result<Self> {
        let mut all = Self::default();
        for (name, variable) in KNOWN {
            if let Some(value) = variable.and_then(|variable| env::var(variable).ok()) {
                all.set(name, &value)?;
            }
        }
        if let Some(service) = self.get("service").or(all.get("service")) {
            all.0.extend(Self::of_service(service)?.0);
        }
        all.0.extend(self.0.clone());
        Ok(all)
    }

    fn of_service(service: &str) -> Result<Self> {
        let own = env::var_os("PGSERVICEFILE").map(PathBuf::from).or_else(|| in_home(".pg_service.conf"));
        let folders =
            env::var_os("PGSYSCONFDIR").map_or(SYSTEM_FOLDERS.map(PathBuf::from).into(), |at| vec![at.into()]);
        for path in own.into_iter().chain(folders.iter().map(|folder| folder.join("pg_service.conf"))) {
            if !path.exists() {
                continue;
            }
            let section = fs::read_to_string(&path)
                .map_err(|error| Failure::usage(error.to_string()))
                .and_then(|text| Self::of_section(&text, service));
            if let Some(parameters) = section.map_err(|failure| failure.about(path.display()))? {
                return Ok(parameters);
            }
        }
        Err(Failure::usage(format!("no service file defines the PostgreSQL service {service:?}"))
            .fix(format!("add a section [{service}] to ~/.pg_service.conf, or to the file that PGSERVICEFILE names")))
    }

    fn of_section(text: &str, service: &str) -> Result<Option<Self>> {
        let heading = format!("[{service}]");
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
        if !lines.any(|(line, _)| line == heading) {
            return Ok(None);
        }
        let mut parameters = Self::default();
        for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
            match line.split_once('=') {
                _ if line.is_empty() || line.starts_with('#') => {}
                Some((name, value)) if name != "service" && Self::knows(name) => {
                    parameters.0.entry(name.to_owned()).or_insert_with(|| value.to_owned());
                }
                _ => return Err(Failure::usage(format!("line {number} is not a known parameter, = and a value"))),
            }
        }
        Ok(Some(parameters))
    }
}

pub fn in_home(name: &str) -> Option<PathBuf> {
    env::home_dir().map(|home| home.join(name))
}
