//! Asking the daemon on this host.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::Config;
use crate::failure::Failure;
use crate::lsn::Lsn;
use crate::observe::status::Status;
use crate::observe::wait::Unmet;

const MAX_ANSWER_BYTES: usize = 16 << 20;

pub struct Daemon {
    address: SocketAddr,
    pub status: Status,
}

impl Daemon {
    /// `None` unless a daemon answers in time for this slot of this database: another may have the same port.
    pub async fn find(config: &Config, system_id: Option<u64>, patience: Duration) -> Option<Self> {
        let mut address = config.http.listen?;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let (_, body) = get(address, "/status", patience).await?;
        let status: Status = serde_json::from_slice(&body).ok()?;
        let same_database = match system_id.zip(status.postgres.system_id.as_ref()) {
            Some((ours, theirs)) => ours.to_string() == *theirs,
            None => config.postgres.address.to_string() == status.postgres.address,
        };
        (same_database && status.postgres.slot == config.postgres.slot).then_some(Self { address, status })
    }

    /// `None` if the daemon has gone, or will not wait.
    pub async fn wait(&self, region: Option<&str>, lsn: Lsn, limit: Duration) -> Option<Result<(), Unmet>> {
        let path = format!("/wait?lsn={lsn}&region={}&timeout={}ms", region.unwrap_or_default(), limit.as_millis());
        let (code, body) = get(self.address, &path, limit + Duration::from_secs(1)).await?;
        let failure = Failure::passing(String::from_utf8_lossy(&body).trim_end());
        match code {
            StatusCode::OK => Some(Ok(())),
            StatusCode::SERVICE_UNAVAILABLE => Some(Err(Unmet::Blind(failure))),
            StatusCode::GATEWAY_TIMEOUT => Some(Err(Unmet::Behind(failure))),
            _ => None,
        }
    }
}

async fn get(address: SocketAddr, path: &str, patience: Duration) -> Option<(StatusCode, Bytes)> {
    let exchange = async {
        let stream = TcpStream::connect(address).await.ok()?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
        tokio::spawn(connection);
        let request = Request::get(path).header(header::HOST, address.to_string()).body(Empty::<Bytes>::new()).ok()?;
        let (head, body) = sender.send_request(request).await.ok()?.into_parts();
        Some((head.status, Limited::new(body, MAX_ANSWER_BYTES).collect().await.ok()?.to_bytes()))
    };
    timeout(patience, exchange).await.ok()?
}
