//! An address, and the choice among its hosts.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::parameters::Parameters;
use super::server::{Server, Session};
use super::settings::{Host, Settings, Wanted};
use super::socket::Endpoint;
use super::sql::Sql;
use super::syntax;
use crate::failure::{Failure, Kind, Result};

/// What psql takes as its database argument. It shows no secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(Arc<Source>);

#[derive(PartialEq, Eq)]
struct Source {
    given: Parameters,
    password_file: Option<PathBuf>,
    shown: String,
}

impl Address {
    /// `password_file` wins over a password in the environment, which other programs may need.
    pub fn parse(text: &str, password_file: Option<PathBuf>) -> Result<Self> {
        let given = syntax::parse(text)?;
        if given.get("password").is_some() && password_file.is_some() {
            return Err(Failure::usage("there is both a password and a `password_file`").fix("keep one of them"));
        }
        let settings = Settings::new(&given.completed()?)?;
        let hosts: Vec<_> = settings.hosts.iter().map(Host::to_string).collect();
        let shown = format!("postgres://{}@{}/{}", settings.user, hosts.join(","), settings.dbname);
        Ok(Self(Arc::new(Source { given, password_file, shown })))
    }

    /// Connects to the first host that is a primary.
    pub async fn primary(&self) -> Result<Sql> {
        let settings = self.settings()?;
        match settings.wanted {
            Wanted::Any | Wanted::Primary => self.first(&settings, Wanted::Primary).await,
            Wanted::ReadWrite => self.first(&settings, Wanted::ReadWrite).await,
            _ => Err(Failure::usage("target_session_attrs asks for a replica, and pgsqueal follows the primary")
                .fix("take target_session_attrs out of the address")),
        }
    }

    /// Connects to the first host that suits `target_session_attrs`.
    pub async fn any(&self) -> Result<Sql> {
        let settings = self.settings()?;
        match self.first(&settings, settings.wanted).await {
            Err(_) if settings.wanted == Wanted::PreferStandby => self.first(&settings, Wanted::Any).await,
            outcome => outcome,
        }
    }

    /// Made anew for each connection, since a service file can change. A mistake in it may be mended in time.
    pub(super) fn settings(&self) -> Result<Settings> {
        let settings = self.0.given.completed().and_then(|all| Settings::new(&all));
        settings.map_err(|failure| Failure { kind: Kind::Passing, ..failure })
    }

    pub(super) fn password_file(&self) -> Option<&Path> {
        self.0.password_file.as_deref()
    }

    async fn first(&self, settings: &Settings, wanted: Wanted) -> Result<Sql> {
        let mut hosts = settings.hosts.clone();
        if settings.shuffle {
            fastrand::shuffle(&mut hosts);
        }
        let mut failures = Vec::new();
        for host in &hosts {
            match self.on_host(host, settings, wanted).await {
                Ok(sql) => return Ok(sql),
                Err(failure) => failures.push(failure.about(format_args!("PostgreSQL at {host}"))),
            }
        }
        let causes: Vec<_> = failures.iter().map(|failure| failure.cause.as_str()).collect();
        Err(Failure { cause: causes.join("; "), ..most_telling(failures) })
    }

    async fn on_host(&self, host: &Host, settings: &Settings, wanted: Wanted) -> Result<Sql> {
        let mut endpoints = Endpoint::resolve(host, settings).await?;
        if settings.shuffle {
            fastrand::shuffle(&mut endpoints);
        }
        let mut failures = Vec::new();
        for endpoint in endpoints {
            let application_name = settings.application_name.clone();
            let server = Server { address: self.clone(), host: host.clone(), endpoint, application_name };
            match server.open(settings, &[]).await.and_then(|session| suiting(session, wanted)) {
                Ok(session) => return Sql::over(session.wire, server).await,
                Err(failure) => failures.push(failure),
            }
        }
        Err(most_telling(failures))
    }
}

fn suiting(session: Session, wanted: Wanted) -> Result<Session> {
    let misfit = match wanted {
        Wanted::Primary | Wanted::ReadWrite if session.in_recovery => {
            return Err(Failure::passing("this is a replica, not the primary")
                .fix("give the primary's address, or list every host that can become the primary"));
        }
        Wanted::ReadWrite if session.read_only => "read-only",
        Wanted::ReadOnly if !session.read_only => "writable",
        Wanted::Standby | Wanted::PreferStandby if !session.in_recovery => "a primary",
        _ => return Ok(session),
    };
    Err(Failure::passing(format!("the server is {misfit}, which target_session_attrs rules out")))
}

/// What a server said outweighs an address at which nothing listens.
fn most_telling(failures: Vec<Failure>) -> Failure {
    let telling = failures.into_iter().rev().max_by_key(|failure| (failure.code.is_some(), failure.fix.is_some()));
    telling.unwrap_or_else(|| Failure::passing("the host name has no address"))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.shown)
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

    #[test]
    fn an_address_shows_no_password() {
        let address = Address::parse("postgres://ann:hunter@[::1]:1,db:2/app?password=hunter", None).unwrap();
        assert_eq!(format!("{address:?}"), "postgres://ann@[::1]:1,db:2/app");
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for parameters in [
            "gssencmode=require",
            "sslpassword=hunter",
            "sslmode=hunter",
            "sslcertmode=require",
            "ssl_max_protocol_version=TLSv1.1",
            "require_auth=gss",
            "require_auth=md5,!password",
            "sslrootcert=system sslmode=require",
            "sslnegotiation=direct sslmode=prefer",
            "connect_timeout=hunter",
            "port=1,2,3 host=a,b",
            "port=65536",
            "hostaddr=hunter",
            "pgbouncer=true",
        ] {
            let failure = Address::parse(parameters, None).expect_err(parameters);
            assert_eq!(failure.kind, Kind::Usage);
            assert!(failure.cause.contains(parameters.split('=').next().unwrap()), "{failure}");
            assert!(!failure.to_string().contains("hunter"), "{failure}");
        }
    }
}
