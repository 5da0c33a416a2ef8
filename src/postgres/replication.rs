//! Reading a slot's changes: as a stream, or a stretch of backlog at a time through SQL.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::message::frontend;

use super::connect::{Server, Wire, server_failure, timely};
use super::pgoutput::{EPOCH, Input, Malformed};
use super::server::Facts;
use crate::batch::Timestamp;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

/// Whatever the role or the server say, values are printed in one way.
const PINNED: [(&str, &str); 12] = [
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("search_path", "pg_catalog"),
    ("quote_all_identifiers", "off"),
    ("standard_conforming_strings", "on"),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    // Bounds how long a frozen instance holds the slot, or holds up a shutdown.
    ("wal_sender_timeout", "25s"),
];

/// The server keeps a fetch in a temporary file with its values uncompressed, so the amount of WAL is no bound on it.
const FETCH_FILE_LIMIT: u64 = 1 << 30;

/// A transaction that outgrows the memory for decoding goes to disk and back, with system calls for each row. So a
/// fetch takes more, if the server is large and no one has chosen an amount.
const RAISE_DECODING_MEMORY: &str = "
    SELECT set_config(name, affordable || 'B', false)
    FROM pg_settings, least(pg_size_bytes(current_setting('shared_buffers')) / 4, pg_size_bytes('256MB')) AS affordable
    WHERE name = 'logical_decoding_work_mem' AND source = 'default'
      AND affordable > pg_size_bytes(current_setting('logical_decoding_work_mem'))";

/// Whether the server's temporary file for a fetch is limited, or this role may limit it.
pub fn may_fetch(facts: &Facts) -> Result<()> {
    if facts.is_superuser || limits_fetch(facts) {
        return Ok(());
    }
    Err(Failure::passing("nothing limits the temporary file that it would take on the server")
        .fix("ALTER ROLE <the daemon's role> SET temp_file_limit = '1GB';"))
}

fn limits_fetch(facts: &Facts) -> bool {
    facts.temp_file_limit.is_some_and(|limit| limit <= FETCH_FILE_LIMIT)
}

pub enum Event<'a> {
    /// A pgoutput message, and the server's time if it was streamed.
    Message(&'a [u8], Option<Timestamp>),
    /// The server has read its WAL up to `position`.
    Keepalive {
        position: Lsn,
        wants_reply: bool,
    },
    /// The stretch of backlog is through.
    End,
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Framing {
    Stream,
    /// Binary COPY, whose first row follows a header.
    Copy {
        in_header: bool,
    },
}

/// A connection on which pgoutput's messages arrive.
pub struct Changes {
    wire: Wire,
    framing: Framing,
    publication: String,
}

impl Changes {
    /// Opens a replication connection. Nothing arrives until `stream`.
    pub async fn for_streaming(server: &Server, facts: &Facts, publication: &str) -> Result<Self> {
        Self::open(server, facts, publication, Framing::Stream, &[("replication", "database")]).await
    }

    /// Opens an ordinary connection. Nothing arrives until `fetch`.
    pub async fn for_fetching(server: &Server, facts: &Facts, publication: &str) -> Result<Self> {
        // The server must not go on decoding, or keep a slot, for a client that has gone.
        let mut bounds = vec![("client_connection_check_interval", "1s"), ("idle_session_timeout", "20s")];
        let limit = format!("{FETCH_FILE_LIMIT}B");
        // A role that may not set this is refused here.
        bounds.extend((!limits_fetch(facts)).then_some(("temp_file_limit", limit.as_str())));
        let mut changes = Self::open(server, facts, publication, Framing::Copy { in_header: true }, &bounds).await?;
        timely(changes.wire.query(RAISE_DECODING_MEMORY)).await?;
        Ok(changes)
    }

    async fn open(
        server: &Server,
        facts: &Facts,
        publication: &str,
        framing: Framing,
        extra: &[(&str, &str)],
    ) -> Result<Self> {
        // Such a database holds any bytes, and converting them would end the stream at the same row for ever.
        let encoding = [("client_encoding", if facts.encoding == "SQL_ASCII" { "SQL_ASCII" } else { "UTF8" })];
        let wire = server.wire(&[&PINNED[..], &encoding, extra].concat()).await?;
        // The replication grammar has no E'' strings, so only quotes are escaped.
        let publication = format!("'{}'", escape_identifier(publication).replace('\'', "''"));
        Ok(Self { wire, framing, publication })
    }

    pub fn backend_pid(&self) -> i32 {
        self.wire.backend_pid()
    }

    /// Creates a slot that ends with this connection. It waits for the transactions that are writing.
    pub async fn create_temporary_slot(&mut self, name: &str) -> Result<()> {
        let command =
            format!("CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT", escape_identifier(name));
        self.wire.query(&command).await.map(drop)
    }

    /// Starts at `from`, or at the slot's own position if that is later.
    pub async fn stream(&mut self, slot: &str, from: Lsn) -> Result<()> {
        let options = format!("proto_version '1', publication_names {}, messages 'true'", self.publication);
        self.command(&format!("START_REPLICATION SLOT {} LOGICAL {from} ({options})", escape_identifier(slot))).await?;
        timely(async {
            loop {
                match self.wire.frame()? {
                    Some((b'W', _)) => return Ok(()),
                    Some((b'E', body)) => return Err(server_failure(body)),
                    Some(_) => {}
                    None => drop(self.wire.fill().await?),
                }
            }
        })
        .await
    }

    /// Copies `slot` to one that ends with this connection, since `fetch` confirms what it returns.
    pub async fn copy_slot(&mut self, slot: &str, copy: &str) -> Result<()> {
        let query = format!(
            "SELECT pg_copy_logical_replication_slot({}, {}, true)",
            escape_literal(slot),
            escape_literal(copy)
        );
        timely(self.wire.query(&query)).await.map(drop)
    }

    /// Asks for the commits in `slot` before `upto`. The server decodes them all before it sends the first.
    pub async fn fetch(&mut self, slot: &str, upto: Lsn) -> Result<()> {
        self.framing = Framing::Copy { in_header: true };
        self.command(&format!(
            "COPY (SELECT data FROM pg_logical_slot_get_binary_changes({}, '{upto}', NULL,
                   'proto_version', '1', 'publication_names', {}, 'messages', 'true')) TO STDOUT (FORMAT binary)",
            escape_literal(slot),
            self.publication
        ))
        .await
    }

    async fn command(&mut self, text: &str) -> Result<()> {
        let mut message = bytes::BytesMut::new();
        frontend::query(text, &mut message).map_err(|error| Failure::refused(error.to_string()))?;
        self.wire.send(&message).await
    }

    /// Reads from the socket once. Safe to cancel.
    pub async fn fill(&mut self) -> Result<usize> {
        self.wire.fill().await
    }

    pub async fn rest(&mut self, pause: Duration) {
        self.wire.rest(pause).await;
    }

    /// The next event that has arrived whole.
    pub fn event(&mut self) -> Result<Option<Event<'_>>> {
        let Some((tag, body)) = self.wire.frame()? else { return Ok(None) };
        Ok(Some(match (tag, &mut self.framing) {
            (b'd', Framing::Stream) => streamed(Input(body))?,
            (b'd', Framing::Copy { in_header }) => copied(Input(body), std::mem::take(in_header))?,
            (b'E', _) => return Err(server_failure(body)),
            (b'c' | b'C' | b'Z', Framing::Stream) => return Err(Failure::passing("PostgreSQL ended the stream")),
            (b'Z', _) => Event::End,
            _ => Event::Nothing,
        }))
    }

    /// Lets the slot forget what lies before `position`.
    pub async fn confirm(&mut self, position: Lsn, wants_reply: bool) -> Result<()> {
        self.status(position, position, wants_reply).await
    }

    /// Says that `position` has arrived and confirms nothing. The server then neither waits for us at a shutdown nor
    /// takes us for a synchronous standby.
    pub async fn acknowledge(&mut self, position: Lsn, wants_reply: bool) -> Result<()> {
        self.status(position, Lsn::ZERO, wants_reply).await
    }

    async fn status(&mut self, written: Lsn, flushed: Lsn, wants_reply: bool) -> Result<()> {
        let fields = [written.0, flushed.0, flushed.0, (Timestamp::now().0 - EPOCH).cast_unsigned()];
        let fields = fields.map(u64::to_be_bytes);
        self.wire.send(&[b"d\0\0\0\x26r", fields.as_flattened(), &[u8::from(wants_reply)]].concat()).await
    }

    /// Says goodbye, and returns once the server has read all that was sent before.
    pub async fn close(mut self) {
        if self.wire.send(b"X\0\0\0\x04").await.is_ok() {
            while self.wire.fill().await.is_ok() {
                while let Ok(Some(_)) = self.wire.frame() {}
            }
        }
    }
}

fn streamed(mut input: Input<'_>) -> Result<Event<'_>, Malformed> {
    match input.u8()? {
        b'w' => {
            let (_start, _end, sent) = (input.lsn()?, input.lsn()?, input.time()?);
            Ok(Event::Message(input.0, Some(sent)))
        }
        b'k' => {
            let (position, _sent, reply) = (input.lsn()?, input.time()?, input.u8()?);
            Ok(Event::Keepalive { position, wants_reply: reply == 1 })
        }
        _ => Err(Malformed),
    }
}

fn copied(mut input: Input<'_>, in_header: bool) -> Result<Event<'_>, Malformed> {
    if in_header {
        let (_signature_and_flags, _extension) = (input.take(15)?, input.counted()?);
    }
    match input.u16()? {
        1 => Ok(Event::Message(input.counted()?, None)),
        u16::MAX => Ok(Event::Nothing),
        _ => Err(Malformed),
    }
}
