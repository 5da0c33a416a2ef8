//! A connection for ordinary SQL.

use std::error::Error;
use std::io;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::{FromSql, IsNull, PgLsn, ToSql, Type, accepts, to_sql_checked};
use tokio_postgres::{Client, Config, NoTls};

use super::server::Server;
use super::socket::Socket;
use super::wire::Wire;
use crate::failure::Result;
use crate::lsn::Lsn;

/// AuthenticationOk and ReadyForQuery.
const GREETING: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// Dropping it closes the socket, even with a query in flight.
pub struct Sql {
    client: Client,
    server: Server,
    driver: AbortHandle,
}

impl Sql {
    pub(super) async fn over(wire: Wire, server: Server) -> Result<Self> {
        let socket = Handover { greeting: GREETING, socket: wire.socket };
        let (client, driver) = Config::new().user("").ssl_mode(SslMode::Disable).connect_raw(socket, NoTls).await?;
        Ok(Self { client, server, driver: tokio::spawn(driver).abort_handle() })
    }

    pub fn server(&self) -> &Server {
        &self.server
    }
}

impl Deref for Sql {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Sql {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// A socket that is already logged in. It answers the start-up message of `tokio-postgres` itself.
struct Handover {
    greeting: &'static [u8],
    socket: Socket,
}

impl AsyncRead for Handover {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.greeting.is_empty() {
            Pin::new(&mut self.socket).poll_read(cx, into)
        } else {
            Pin::new(&mut self.greeting).poll_read(cx, into)
        }
    }
}

impl AsyncWrite for Handover {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.greeting.is_empty() {
            Pin::new(&mut self.socket).poll_write(cx, bytes)
        } else {
            Poll::Ready(Ok(bytes.len()))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl ToSql for Lsn {
    fn to_sql(&self, ty: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Send + Sync>> {
        PgLsn::from(self.0).to_sql(ty, out)
    }

    accepts!(PG_LSN);
    to_sql_checked!();
}

impl FromSql<'_> for Lsn {
    fn from_sql(ty: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        PgLsn::from_sql(ty, raw).map(|lsn| Self(lsn.into()))
    }

    accepts!(PG_LSN);
}
