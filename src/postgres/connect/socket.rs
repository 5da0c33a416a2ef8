//! Name lookup, and TCP and Unix sockets.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::settings::{Host, Settings};
use crate::failure::{Failure, Result};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// Until the next read or write, arriving bytes need not wake this thread.
    fn mute(&mut self) {}
}

pub type Socket = Box<dyn Duplex>;

impl Duplex for UnixStream {}

/// The runtime wakes for each packet on a socket that it watches, even if no task is reading, and the sender pays.
enum Tcp {
    Watched(TcpStream),
    Muted(std::net::TcpStream),
    Lost,
}

impl Tcp {
    fn watched(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Muted(stream) => Self::Watched(TcpStream::from_std(stream)?),
            unchanged => unchanged,
        };
        match self {
            Self::Watched(stream) => Ok(Pin::new(stream)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl Duplex for Tcp {
    fn mute(&mut self) {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Watched(stream) => stream.into_std().map_or(Self::Lost, Self::Muted),
            unchanged => unchanged,
        };
    }
}

impl AsyncRead for Tcp {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.watched()?.poll_read(cx, into)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.watched()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.watched()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.watched()?.poll_shutdown(cx)
    }
}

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
        Ok(Box::new(Tcp::Watched(stream)))
    }
}
