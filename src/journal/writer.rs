//! The daemon's side of the journal: appending, trimming, and starting again after a failure.

use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};

use super::file::{self, CORRUPT, PAGE};
use super::{CatalogPurge, Range, Reader};
use crate::batch::{Entry, Seq, Timestamp};
use crate::config;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

/// Whose history a journal holds. Positions from another origin mean nothing.
pub struct Origin {
    pub system_id: u64,
    pub slot: String,
}

/// One write.
pub struct Group {
    /// Every commit from here on is whole in this group or in later ones.
    pub from: Lsn,
    /// With no batch in it, it only extends what the journal covers, and its `first` is `last + 1`.
    pub entry: Entry,
    pub counter: u64,
    pub catalog_purges: Vec<CatalogPurge>,
}

pub struct Writer {
    settings: config::Journal,
    origin: Origin,
    /// What an earlier run recorded from here on is streamed again, or belongs to a history that was undone.
    trusted: Lsn,
    token: i64,
    /// A row's id less its batch's number. Set once this run has claimed the file.
    offset: Option<i64>,
    /// The last batch of the range that is being extended, if there is one.
    last: Option<Seq>,
    file: Option<Reader>,
    damage: Option<Failure>,
}

impl Writer {
    /// Touches no file until the first `append`.
    pub fn new(settings: config::Journal, origin: Origin, trusted: Lsn) -> Self {
        Self { settings, origin, trusted, token: fastrand::i64(..), offset: None, last: None, file: None, damage: None }
    }

    /// The most bytes that a group should join.
    pub fn group_size(settings: &config::Journal) -> usize {
        (settings.max_size / 64).min(256 << 10) as usize
    }

    /// Records a group durably. Returns the range that now ends with it, and the bytes on disk.
    pub fn append(&mut self, group: &Group) -> Result<(Option<Range>, u64)> {
        let mut written = self.try_append(group);
        if self.discard_if_corrupt(&written) {
            written = self.try_append(group);
        }
        if written.is_err() {
            self.file = None;
        }
        written
    }

    /// The corruption for which the journal was begun anew since the last call.
    pub fn take_damage(&mut self) -> Option<Failure> {
        self.damage.take()
    }

    /// The number after which to read, to get every commit from `position` on. `None` if some are not here.
    pub fn locate(&mut self, position: Lsn) -> Option<Seq> {
        let last = self.last?;
        self.read(|file, offset| {
            let covered = file.ranges()?.last().is_some_and(|range| range.start <= position);
            Ok(covered.then_some(file.before(position)?.map_or(last, |id| id - offset)))
        })
    }

    /// The entry that holds batch `seq + 1`. `None` if it is not here.
    pub fn after(&mut self, seq: Seq) -> Option<Entry> {
        self.read(|file, offset| {
            let entry = file.after(seq + offset)?;
            let entry = entry.map(|entry| Entry { first: entry.first - offset, last: entry.last - offset, ..entry });
            Ok(entry.filter(|entry| entry.first <= seq + 1))
        })
    }

    fn read<T>(&mut self, read: impl FnOnce(&Reader, i64) -> Result<Option<T>>) -> Option<T> {
        let offset = self.offset?;
        let found = self.open().and_then(|file| {
            let found = read(&file, offset)?;
            // Another instance may have renumbered the rows since.
            let ours = writer(&file.connection)? == Some(self.token);
            self.file = Some(file);
            Ok(found.filter(|_| ours))
        });
        self.discard_if_corrupt(&found);
        found.ok().flatten()
    }

    fn discard_if_corrupt<T>(&mut self, outcome: &Result<T>) -> bool {
        let Some(damage) = outcome.as_ref().err().filter(|failure| failure.has_code(CORRUPT)) else { return false };
        (self.file, self.offset, self.last, self.damage) = (None, None, None, Some(damage.clone()));
        file::remove(&self.settings.path).is_ok()
    }

    /// Takes the open file, which the caller puts back if it still works.
    fn open(&mut self) -> Result<Reader> {
        let folder = &self.settings.path;
        if let Some(open) = self.file.take() {
            if file::database(folder).exists() {
                return Ok(open);
            }
            // SQLite would go on writing to a file that no one else can open.
            return Err(Failure::passing("the journal's file was removed").with_code(CORRUPT));
        }
        let connection = file::open_or_create(folder)?;
        let log = self.log_allowance() / 2;
        connection.execute_batch(&format!(
            "PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {log}",
            log / PAGE
        ))?;
        Ok(Reader { connection, folder: folder.clone() })
    }

    /// The part of `max_size` that is kept for SQLite's own log and index.
    fn log_allowance(&self) -> u64 {
        (self.settings.max_size / 2).min(16 << 20)
    }

    fn try_append(&mut self, group: &Group) -> Result<(Option<Range>, u64)> {
        let mut open = self.open()?;
        let transaction = open.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let entry = &group.entry;
        let (offset, continues) = match (self.offset, writer(&transaction)?) {
            (Some(offset), Some(token)) if token == self.token => (offset, self.last == Some(entry.first - 1)),
            (Some(_), Some(_)) => return Err(Failure::passing("another instance has taken over the journal")),
            _ => self.claim(&transaction, group)?,
        };
        let now = Timestamp::now();
        if !continues {
            transaction.execute(r#"DELETE FROM ranges WHERE start >= "end""#, [])?;
            let sql = r#"INSERT INTO ranges (start, "end", since) VALUES (?1, ?1, ?2)"#;
            transaction.execute(sql, params![group.from, now])?;
        }
        let first_commit = entry.batch.commits().next();
        let (data, checksum) = file::encode(&entry.batch)?;
        if let Some(first) = first_commit {
            let latest_time = entry.batch.commits().map(|commit| commit.time).max();
            self.trim(&transaction, data.len() as u64, now)?;
            transaction.prepare_cached("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
                entry.last + offset,
                entry.first + offset,
                first.lsn,
                entry.batch.horizon(),
                entry.upto,
                latest_time,
                now,
                checksum,
                data
            ])?;
        }
        // A backlog reaches back before the moment when its range was opened.
        let extend = r#"UPDATE ranges SET "end" = max("end", ?1), since = iif(?2 >= start, min(since, ?3), since)
                        WHERE id = (SELECT max(id) FROM ranges)"#;
        let (lsn, time) = first_commit.map(|commit| (commit.lsn, commit.time)).unzip();
        transaction.prepare_cached(extend)?.execute(params![entry.upto, lsn, time])?;
        transaction.prepare_cached("UPDATE origin SET counter = ?")?.execute([group.counter.cast_signed()])?;
        for CatalogPurge { noticed, table, cause } in &group.catalog_purges {
            let sql = "INSERT INTO catalog_purges VALUES (?, ?, ?, ?)";
            transaction.execute(sql, params![noticed.lsn, noticed.time, table, cause])?;
        }
        self.trim(&transaction, 0, now)?;
        transaction.commit()?;
        (self.offset, self.last) = (Some(offset), Some(entry.last));
        let state = (open.ranges()?.pop(), open.bytes());
        self.file = Some(open);
        Ok(state)
    }

    /// Makes this run the writer. Returns the offset of its ids, and whether the last range leads up to the group.
    fn claim(&self, transaction: &Transaction, group: &Group) -> Result<(i64, bool)> {
        let origin = params![self.origin.system_id.to_string(), self.origin.slot];
        if !transaction.prepare("SELECT 1 FROM origin WHERE system_id = ? AND slot = ?")?.exists(origin)? {
            transaction.execute_batch(
                "DELETE FROM origin; DELETE FROM ranges; DELETE FROM batches; DELETE FROM catalog_purges",
            )?;
            transaction.execute("INSERT INTO origin VALUES (?, ?, 0, 0)", origin)?;
        }
        transaction.execute("UPDATE origin SET writer = ?", [self.token])?;
        for cut in [
            "DELETE FROM batches WHERE horizon > ?1 AND first_commit >= ?1",
            "UPDATE batches SET horizon = ?1 WHERE horizon > ?1",
            "UPDATE batches SET upto = ?1 WHERE id = (SELECT max(id) FROM batches) AND upto > ?1",
            "DELETE FROM ranges WHERE start > ?1",
            r#"UPDATE ranges SET "end" = ?1 WHERE "end" > ?1"#,
        ] {
            transaction.execute(cut, [self.trusted])?;
        }
        let sql = r#"SELECT (SELECT coalesce(max(id), 0) FROM batches), (SELECT max("end") FROM ranges)"#;
        let (last_id, end): (i64, Option<Lsn>) =
            transaction.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let continues = group.entry.first == 1 && end == Some(group.from);
        // Where there is a hole, the ids show one too.
        Ok((last_id + i64::from(!continues) + 1 - group.entry.first, continues))
    }

    /// Drops the oldest batches that are past retention, or that stand in the way of `incoming` bytes.
    fn trim(&self, transaction: &Transaction, incoming: u64, now: Timestamp) -> Result<()> {
        let pages = |pragma| transaction.pragma_query_value(None, pragma, |row| row.get::<_, u32>(0).map(u64::from));
        let room = (self.settings.max_size - self.log_allowance()) / PAGE;
        let expired = now.minus(self.settings.retention);
        loop {
            let full = pages("page_count")? - pages("freelist_count")? + incoming.div_ceil(PAGE) > room;
            let mut oldest =
                transaction.prepare_cached("SELECT id, horizon, latest_time, written FROM batches ORDER BY id")?;
            let oldest: Option<(i64, Lsn, Timestamp, Timestamp)> =
                oldest.query_row([], |row| row.try_into()).optional()?;
            let Some((id, horizon, time, _)) = oldest.filter(|&(.., written)| full || written < expired) else { break };
            transaction.prepare_cached("DELETE FROM batches WHERE id = ?")?.execute([id])?;
            transaction.prepare_cached("DELETE FROM catalog_purges WHERE lsn < ?")?.execute([horizon])?;
            let finished = r#"DELETE FROM ranges WHERE "end" <= ? AND id < (SELECT max(id) FROM ranges)"#;
            transaction.prepare_cached(finished)?.execute([horizon])?;
            let shorten = "UPDATE ranges SET start = ?1, since = ?2 WHERE start < ?1";
            transaction.prepare_cached(shorten)?.execute(params![horizon, time])?;
        }
        // Free pages are soon used again, so give back only a surplus, and a little at a time.
        let (total, free) = (pages("page_count")?, pages("freelist_count")?);
        if free > 0 && (total > room || free > total / 4 + 128) {
            let step = self.log_allowance() / PAGE / 8;
            transaction.pragma(None, "incremental_vacuum", step.cast_signed(), |_| Ok(()))?;
        }
        Ok(())
    }
}

fn writer(connection: &Connection) -> Result<Option<i64>> {
    Ok(connection.prepare_cached("SELECT writer FROM origin")?.query_row([], |row| row.get(0)).optional()?)
}
