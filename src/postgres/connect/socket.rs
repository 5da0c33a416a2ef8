//! Name lookup, and TCP and Unix sockets.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::settings::{Host, Settings};
use crate::failure::{Failure, Result};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

pub type Socket = Box<dyn Duplex>;

#[derive(Clone)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Endpoint {
    pub async fn resolve(host: &Host, settings: &Settings) -> Result<Vec<Self>> {
        if let Some(path) = host.socket() {
            return Ok(vec![Self::Unix(path)]);
        }
        if let Some(ip) = host.ip {
            return Ok(vec![Self::Tcp((ip, host.port).into())]);
        }
        let found = tokio::time::timeout(settings.connect_timeout, lookup_host((host.name.as_str(), host.port))).await;
        match found.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(addresses) => Ok(addresses.map(Self::Tcp).collect()),
            Err(error) => Err(Failure::passing(format!("the host name does not resolve ({error})"))),
        }
    }

    pub async fn dial(&self, settings: &Settings) -> Result<Socket> {
        self.open(settings).await.map_err(|error| Failure::passing(format!("cannot connect: {error}")))
    }

    async fn open(&self, settings: &Settings) -> io::Result<Socket> {
        let stream = match self {
            Self::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp(address) => TcpStream::connect(address).await?,
        };
        stream.set_nodelay(true)?;
        let options = SockRef::from(&stream);
        if let Some(keepalive) = &settings.keepalive {
            options.set_tcp_keepalive(keepalive)?;
        }
        #[cfg(target_os = "linux")]
        options.set_tcp_user_timeout(settings.user_timeout)?;
        Ok(Box::new(stream))
    }
}
