//! One connection to one server. Once it has failed it stays failed.

use std::path::Path;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, FromRedisValue, IntoConnectionInfo, Pipeline,
    ProtocolVersion, PushInfo, RedisConnectionInfo, RedisResult, TlsCertificates, Value,
};
use secrecy::ExposeSecret;
use socket2::TcpKeepalive;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout, timeout_at};

use super::address::{Login, Place, Tls};
use super::diagnosis::{explain, unanswered_greeting};
use crate::failure::{Failure, Result};

/// A greeting takes several round trips, so a short patience does not apply to it.
const SHORTEST_GREETING: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Requests that may queue for the socket before their callers have to take turns.
const QUEUE: usize = 1024;

/// Hears a connection's invalidations and its end, in order with its replies.
pub(crate) type Tracker = Arc<dyn Fn(PushInfo) + Send + Sync>;

/// What it takes to connect, apart from the place.
pub(super) struct Dialer {
    pub login: Login,
    pub tls: Option<Tls>,
    /// How long a server may be silent while a reply is due.
    pub patience: Duration,
    pub tracker: Option<Tracker>,
}

/// Connects on first use.
pub(super) struct Node {
    pub place: Place,
    dialer: Arc<Dialer>,
    connection: OnceCell<Result<MultiplexedConnection>>,
    broken: OnceLock<Failure>,
    made: Instant,
    /// Microseconds from `made` to the latest reply.
    last_heard: AtomicU64,
}

impl Node {
    pub fn new(place: Place, dialer: Arc<Dialer>) -> Arc<Self> {
        let (connection, broken, last_heard) = Default::default();
        Arc::new(Self { place, dialer, connection, broken, made: Instant::now(), last_heard })
    }

    /// Another connection to the same place.
    pub fn anew(&self) -> Arc<Self> {
        Self::new(self.place.clone(), self.dialer.clone())
    }

    /// The reply, which may be an error.
    pub async fn send(&self, command: &Cmd) -> Result<Value> {
        let mut connection = self.connection().await?;
        self.hear(connection.send_packed_command(command)).await
    }

    /// A reply for each command; some may be errors.
    pub async fn send_all(&self, commands: &Pipeline) -> Result<Vec<Value>> {
        let mut connection = self.connection().await?;
        self.hear(connection.send_packed_commands(commands, 0, commands.len())).await
    }

    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.read(self.send(command).await?)
    }

    pub async fn ask_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<Vec<T>> {
        self.send_all(commands).await?.into_iter().map(|reply| self.read(reply)).collect()
    }

    pub fn read<T: FromRedisValue>(&self, reply: Value) -> Result<T> {
        match reply {
            Value::ServerError(error) => Err(self.blame(explain(&error.into()))),
            // The parser's own message would quote the reply.
            reply => T::from_redis_value(reply).map_err(|_| self.unintelligible()),
        }
    }

    pub fn unintelligible(&self) -> Failure {
        self.blame(Failure::passing("its reply has an unexpected form"))
    }

    pub fn blame(&self, failure: Failure) -> Failure {
        failure.about(format_args!("Redis at {}", self.place))
    }

    async fn connection(&self) -> Result<MultiplexedConnection> {
        if let Some(failure) = self.broken.get() {
            return Err(failure.clone());
        }
        match self.connection.get() {
            Some(connection) => connection.clone(),
            // Boxed, or the handshake's state would be part of every request's future.
            None => Box::pin(self.connection.get_or_init(|| self.dial())).await.clone(),
        }
    }

    async fn dial(&self) -> Result<MultiplexedConnection> {
        self.dialer.connect(&self.place).await.map_err(|failure| self.blame(failure))
    }

    /// Waits for as long as the server keeps answering what was sent earlier: a long queue is not an outage.
    async fn hear<T>(&self, reply: impl Future<Output = RedisResult<T>>) -> Result<T> {
        let (mut reply, patience) = (pin!(reply), self.dialer.patience);
        let mut quiet_since = Instant::now();
        let failure = loop {
            match timeout_at(quiet_since + patience, &mut reply).await {
                Ok(Ok(reply)) => {
                    self.last_heard.store(self.made.elapsed().as_micros() as u64, Relaxed);
                    return Ok(reply);
                }
                Ok(Err(error)) => break explain(&error),
                Err(_) => match self.made + Duration::from_micros(self.last_heard.load(Relaxed)) {
                    heard if heard > quiet_since => quiet_since = heard,
                    _ => break silence(patience),
                },
            }
        };
        Err(self.broken.get_or_init(|| self.blame(failure)).clone())
    }
}

impl Dialer {
    async fn connect(&self, place: &Place) -> Result<MultiplexedConnection> {
        let client = self.client(place)?;
        let patience = self.patience.max(SHORTEST_GREETING);
        let failure = match timeout(patience, self.greet(&client)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) if error.is_connection_refusal() || !error.is_connection_dropped() => {
                return Err(explain(&error));
            }
            Ok(Err(error)) => explain(&error),
            Err(_) => silence(patience),
        };
        Err(unanswered_greeting(failure, self.login.encrypted))
    }

    async fn greet(&self, client: &Client) -> RedisResult<MultiplexedConnection> {
        let mut config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(QUEUE);
        if let Some(tracker) = self.tracker.clone() {
            config = config.set_push_sender(move |push| {
                tracker(push);
                Ok::<(), ()>(())
            });
        }
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        if self.tracker.is_some() {
            redis::cmd("CLIENT").arg("TRACKING").arg("ON").exec_async(&mut connection).await?;
        } else {
            // Any reply shows that the peer speaks this protocol, and has accepted our certificate.
            connection.send_packed_command(&redis::cmd("PING")).await?;
        }
        Ok(connection)
    }

    fn client(&self, place: &Place) -> Result<Client> {
        let addr = match place.clone() {
            Place::Tcp { host, port } if self.login.encrypted => {
                // This fails only if the application has chosen a provider, and then that one serves.
                #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and quick to build")]
                let _ = rustls::crypto::ring::default_provider().install_default();
                ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
            }
            Place::Tcp { host, port } => ConnectionAddr::Tcp(host, port),
            Place::Unix(path) => ConnectionAddr::Unix(path),
        };
        let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(TcpKeepalive::new().with_time(KEEPALIVE));
        let info = addr.into_connection_info().map_err(|error| explain(&error))?;
        let info = info.set_tcp_settings(tcp).set_redis_settings(self.settings()?);
        match self.tls.as_ref().filter(|_| self.login.encrypted) {
            Some(tls) => Client::build_with_tls(info, certificates(tls)?),
            None => Client::open(info),
        }
        .map_err(|error| explain(&error))
    }

    fn settings(&self) -> Result<RedisConnectionInfo> {
        let credentials = &self.login.credentials;
        let mut settings = RedisConnectionInfo::default().set_db(self.login.db).set_skip_set_lib_name();
        if self.tracker.is_some() {
            settings = settings.set_protocol(ProtocolVersion::RESP3);
        }
        if let Some(username) = &credentials.username {
            // Without a password the client would skip AUTH and act as `default`.
            settings = settings.set_username(username).set_password("");
        }
        Ok(match (&credentials.password, &credentials.password_file) {
            (Some(password), _) => settings.set_password(password.expose_secret()),
            (_, Some(path)) => settings.set_password(read("password_file", path)?.trim_end_matches(['\r', '\n'])),
            _ => settings,
        })
    }
}

fn certificates(tls: &Tls) -> Result<TlsCertificates> {
    let pem = |setting: &str, path: &Path| match read(setting, path)? {
        text if text.contains("-----BEGIN ") => Ok(text.into_bytes()),
        _ => Err(Failure::passing(format!("`{setting}` {} is not a PEM file", path.display()))),
    };
    let client_tls = match (&tls.cert, &tls.key) {
        (Some(cert), Some(key)) => {
            Some(ClientTlsConfig { client_cert: pem("tls.cert", cert)?, client_key: pem("tls.key", key)? })
        }
        _ => None,
    };
    Ok(TlsCertificates { client_tls, root_cert: tls.ca.as_deref().map(|ca| pem("tls.ca", ca)).transpose()? })
}

fn read(setting: &str, path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .map_err(|error| Failure::passing(format!("cannot read `{setting}` {}: {error}", path.display())))
}

fn silence(patience: Duration) -> Failure {
    Failure::passing(format!("no answer for {patience:?}"))
}
