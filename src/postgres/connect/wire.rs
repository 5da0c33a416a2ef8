//! Messages on a raw connection.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::errors::{broken, malformed, server_failure, timely};
use super::socket::Socket;
use crate::failure::{Failure, Result};

/// The most that one `fill` reads.
const ROOM: usize = 256 << 10;

/// A tag, and a length that counts itself.
const HEADER: usize = 5;

/// An authenticated connection, encrypted or not.
pub struct Wire {
    pub(super) socket: Socket,
    pub(super) backend_pid: i32,
    encrypted: bool,
    buffer: Vec<u8>,
    /// How much of the buffer has been handed out.
    taken: usize,
}

impl Wire {
    pub(super) fn new(socket: Socket, encrypted: bool) -> Self {
        Self { socket, backend_pid: 0, encrypted, buffer: Vec::new(), taken: 0 }
    }

    pub fn backend_pid(&self) -> i32 {
        self.backend_pid
    }

    /// Waits for bytes, and buffers those that have arrived. Safe to cancel.
    pub async fn fill(&mut self) -> Result<usize> {
        self.buffer.drain(..self.taken);
        self.taken = 0;
        if self.buffer.len() < ROOM && self.buffer.capacity() > 4 * ROOM {
            self.buffer.shrink_to(2 * ROOM);
        }
        self.buffer.reserve(ROOM);
        let mut room = (&mut self.buffer).limit(ROOM);
        if self.socket.read_buf(&mut room).await.map_err(broken)? == 0 {
            return Err(broken(io::ErrorKind::UnexpectedEof.into()));
        }
        // TLS yields a record at a time. An error that this meets comes again at the next read.
        while self.encrypted && matches!(self.socket.read_buf(&mut room).now_or_never(), Some(Ok(1..))) {}
        Ok(ROOM - room.remaining_mut())
    }

    /// Lets bytes pile up for a while, at no cost to either side.
    pub async fn rest(&mut self, pause: Duration) {
        self.socket.mute();
        tokio::time::sleep(pause).await;
    }

    /// The tag and body of the next whole message in the buffer.
    #[inline]
    pub fn frame(&mut self) -> Result<Option<(u8, &[u8])>> {
        Ok(self.whole_length()?.map(|length| self.take(length)))
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        timely(async {
            self.socket.write_all(bytes).await.map_err(broken)?;
            self.socket.flush().await.map_err(broken)
        })
        .await
    }

    /// Runs statements in the simple protocol, for as long as they take.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        self.send_encoded(|message| frontend::query(sql, message)).await?;
        let mut rows = Vec::new();
        let mut refusal = None;
        loop {
            match self.receive().await {
                Ok((b'D', body)) => rows.push(row(body).ok_or_else(malformed)?),
                Ok((b'E', body)) => refusal = Some(server_failure(body)),
                Ok((b'Z', _)) => return refusal.map_or(Ok(rows), Err),
                Ok(_) => {}
                Err(failure) => return Err(refusal.unwrap_or(failure)),
            }
        }
    }

    pub(super) async fn send_encoded(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode(&mut message).map_err(|error| Failure::passing(format!("cannot send this to PostgreSQL: {error}")))?;
        self.send(&message).await
    }

    pub(super) async fn receive(&mut self) -> Result<(u8, &[u8])> {
        loop {
            if let Some(length) = self.whole_length()? {
                return Ok(self.take(length));
            }
            self.fill().await?;
        }
    }

    /// For the start-up, where messages are short and the peer may be no PostgreSQL at all.
    pub(super) async fn receive_short(&mut self) -> Result<(u8, &[u8])> {
        while self.announced_length().is_none() {
            self.fill().await?;
        }
        if self.announced_length() > Some(ROOM) {
            return Err(malformed());
        }
        self.receive().await
    }

    #[inline]
    fn announced_length(&self) -> Option<usize> {
        let [_, length @ ..] = *self.buffer[self.taken..].first_chunk::<HEADER>()?;
        Some((u32::from_be_bytes(length) as usize).saturating_add(1))
    }

    #[inline]
    fn whole_length(&self) -> Result<Option<usize>> {
        match self.announced_length() {
            Some(length) if length < HEADER || length > i32::MAX as usize => Err(malformed()),
            length => Ok(length.filter(|length| *length <= self.buffer.len() - self.taken)),
        }
    }

    #[inline]
    fn take(&mut self, length: usize) -> (u8, &[u8]) {
        let message = &self.buffer[self.taken..][..length];
        self.taken += length;
        (message[0], &message[HEADER..])
    }
}

fn row(mut body: &[u8]) -> Option<Vec<Option<String>>> {
    let columns = body.try_get_u16().ok()?;
    let mut column = || match usize::try_from(body.try_get_i32().ok()?) {
        Ok(length) => Some(Some(String::from_utf8_lossy(body.split_off(..length)?).into_owned())),
        Err(_) => Some(None),
    };
    (0..columns).map(|_| column()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    impl crate::postgres::connect::socket::Duplex for tokio::io::DuplexStream {}

    #[tokio::test]
    async fn memory_follows_the_bytes_that_arrived_and_is_given_back() {
        let (ours, mut theirs) = tokio::io::duplex(8 * ROOM);
        let mut wire = Wire::new(Box::new(ours), false);
        let body = vec![7; 6 * ROOM];
        theirs.write_all(&[&b"d"[..], &(body.len() as u32 + 4).to_be_bytes()].concat()).await.unwrap();
        wire.fill().await.unwrap();
        assert_eq!(wire.frame().unwrap(), None);
        assert!(wire.fill().now_or_never().is_none());
        assert!(wire.buffer.capacity() <= 2 * ROOM);

        theirs.write_all(&[&body[..], b"c\0\0\0\x04d\0\0\0\x03"].concat()).await.unwrap();
        assert_eq!(wire.receive().await.unwrap(), (b'd', &body[..]));
        assert_eq!(wire.receive().await.unwrap(), (b'c', &[][..]));
        assert!(wire.frame().is_err());
        drop(theirs);
        assert!(wire.fill().await.is_err());
        assert!(wire.buffer.capacity() <= 2 * ROOM);
    }
}
