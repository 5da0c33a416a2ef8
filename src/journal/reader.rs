//! Reading the journal, also from another process while the daemon writes it. No read holds a snapshot for longer
//! than one row, since that would make SQLite's log grow.

use std::path::{Path, PathBuf};

use memchr::memmem::Finder;
use rusqlite::{Connection, OptionalExtension, Params};

use super::file::{self, SELECT_ENTRY};
use crate::batch::{Commit, Entry, Seq, Timestamp};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

/// The journal holds every commit from `start` up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: Lsn,
    pub end: Lsn,
    /// The commits before `start` were made before this.
    pub since: Timestamp,
}

/// A table that was purged for a change with no row event.
#[derive(Clone, Debug)]
pub struct CatalogPurge {
    pub noticed: Commit,
    pub table: String,
    pub cause: String,
}

pub struct Reader {
    pub(super) connection: Connection,
    pub(super) folder: PathBuf,
}

impl Reader {
    /// `None` if nothing has been recorded in this folder.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        Ok(file::open_existing(folder)?.map(|connection| Self { connection, folder: folder.to_owned() }))
    }

    /// Like `open`, but refuses the history of another slot, or of another database system than the one given.
    pub fn open_for(folder: &Path, slot: &str, system_id: Option<u64>) -> Result<Option<Self>> {
        let Some(reader) = Self::open(folder)? else { return Ok(None) };
        let sql = "SELECT slot = ? AND system_id = coalesce(?, system_id) FROM origin";
        let origin = (slot, system_id.map(|id| id.to_string()));
        match reader.connection.query_row(sql, origin, |row| row.get(0)).optional()? {
            None => Ok(None),
            Some(true) => Ok(Some(reader)),
            Some(false) => {
                Err(Failure::refused(format!("the journal in {} is of another database or slot", folder.display())))
            }
        }
    }

    /// The last checkpoint counter that the journal has seen.
    pub fn counter(&self) -> Result<u64> {
        Ok(self.connection.query_row("SELECT counter FROM origin", [], |row| row.get(0).map(i64::cast_unsigned))?)
    }

    pub fn bytes(&self) -> u64 {
        file::bytes_on_disk(&self.folder)
    }

    /// Oldest first, with a hole between any two.
    pub fn ranges(&self) -> Result<Vec<Range>> {
        let mut query = self
            .connection
            .prepare_cached(r#"SELECT start, "end", since FROM ranges WHERE start <= "end" ORDER BY id"#)?;
        let ranges =
            query.query_map([], |row| Ok(Range { start: row.get(0)?, end: row.get(1)?, since: row.get(2)? }))?;
        Ok(ranges.collect::<Result<_, _>>()?)
    }

    /// The number just before the first entry that holds a commit at or after `position`.
    pub fn before(&self, position: Lsn) -> Result<Option<Seq>> {
        let sql = "SELECT first_id - 1 FROM batches WHERE horizon > ? ORDER BY horizon, id LIMIT 1";
        Ok(self.connection.query_row(sql, [position], |row| row.get(0)).optional()?)
    }

    /// The next entry. Its `first` is above `seq + 1` if entries in between are gone.
    pub fn after(&self, seq: Seq) -> Result<Option<Entry>> {
        self.one_row(&format!("{SELECT_ENTRY} WHERE id > ? ORDER BY id LIMIT 1"), [seq], file::entry)
    }

    /// The entries that hold the commits from `from` to `to`, which a range must cover. If the daemon trims them away
    /// meanwhile, that is an error and not a shorter list.
    pub fn entries(&self, from: Lsn, to: Lsn) -> Result<impl Iterator<Item = Result<Entry>>> {
        let still_covered = move || match self.ranges()?.iter().any(|range| range.start <= from && to <= range.end) {
            true => Ok(()),
            false => Err(Failure::refused("the journal has dropped a part of the range meanwhile").fix("run it again")),
        };
        let mut before = self.before(from)?;
        still_covered()?;
        Ok(std::iter::from_fn(move || {
            let seq = before.take()?;
            let entry = match self.after(seq).transpose()? {
                Ok(entry) => entry,
                failed => return Some(failed),
            };
            // A hole in the numbers is the end of the range, unless the range itself has been cut.
            if entry.first > seq + 1 {
                return still_covered().err().map(Err);
            }
            before = Some(entry.last).filter(|_| entry.upto <= to);
            Some(Ok(entry))
        }))
    }

    /// The position of the first commit made at or after `time`.
    pub fn first_commit_since(&self, time: Timestamp) -> Result<Option<Lsn>> {
        // Commit times rise with positions only roughly, so look at every entry that is late enough.
        let sql = format!(
            "{SELECT_ENTRY} WHERE id = (SELECT min(id) FROM batches INDEXED BY batches_by_time WHERE latest_time >= ?)"
        );
        let Some(Entry { batch, .. }) = self.one_row(&sql, [time], file::entry)? else { return Ok(None) };
        Ok(Some(batch.commits().find(|commit| commit.time >= time).map_or(batch.horizon(), |commit| commit.lsn)))
    }

    pub fn catalog_purges(&self) -> Result<Vec<CatalogPurge>> {
        let mut query =
            self.connection.prepare(r#"SELECT lsn, time, "table", cause FROM catalog_purges ORDER BY lsn"#)?;
        let purges = query.query_map([], |row| {
            let noticed = Commit { lsn: row.get(0)?, time: row.get(1)? };
            Ok(CatalogPurge { noticed, table: row.get(2)?, cause: row.get(3)? })
        })?;
        Ok(purges.collect::<Result<_, _>>()?)
    }

    /// Offers `pick` the entries that may hold one of `needles` as a key or a rule, newest first, until it answers.
    pub fn search<T>(&self, needles: &[&[u8]], mut pick: impl FnMut(&Entry) -> Option<T>) -> Result<Option<T>> {
        let finders: Vec<_> = needles.iter().map(Finder::new).collect();
        let sql = format!("{SELECT_ENTRY} WHERE id < ? ORDER BY id DESC LIMIT 1");
        let mut below = Seq::MAX;
        loop {
            let step = self.one_row(&sql, [below], |row| {
                below = row.get("id")?;
                let data = file::checked_data(row)?;
                let likely = finders.iter().any(|finder| finder.find(data).is_some());
                Ok(if likely { pick(&file::entry(row)?) } else { None })
            })?;
            match step {
                None => return Ok(None),
                Some(Some(found)) => return Ok(Some(found)),
                Some(None) => {}
            }
        }
    }

    fn one_row<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&rusqlite::Row) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut query = self.connection.prepare_cached(sql)?;
        let mut rows = query.query(params)?;
        rows.next()?.map(read).transpose()
    }
}
