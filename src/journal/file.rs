//! The journal's files: opening, format version, errors and the encoding of a row.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, ToSql};

use crate::batch::{Batch, Entry, Timestamp};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

const FORMAT: i64 = 1;
pub const PAGE: u64 = 8192;
/// The code of a failure that only a new journal mends.
pub const CORRUPT: &str = "CORRUPT";
/// The start of a query whose rows `entry` reads.
pub const SELECT_ENTRY: &str = "SELECT first_id, id, upto, horizon, checksum, data FROM batches";

pub fn database(folder: &Path) -> PathBuf {
    folder.join("journal.sqlite")
}

fn files(folder: &Path) -> [PathBuf; 3] {
    ["journal.sqlite-wal", "journal.sqlite-shm", "journal.sqlite"].map(|name| folder.join(name))
}

pub fn bytes_on_disk(folder: &Path) -> u64 {
    files(folder).iter().filter_map(|file| fs::metadata(file).ok()).map(|file| file.len()).sum()
}

/// Removes the journal's files, and nothing else in its folder.
pub fn remove(folder: &Path) -> Result<()> {
    files(folder).iter().try_for_each(|file| match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(disk_failure(file, &error)),
        _ => Ok(()),
    })
}

/// `None` if nothing has been recorded in this folder.
pub fn open_existing(folder: &Path) -> Result<Option<Connection>> {
    let path = database(folder);
    if !path.try_exists().map_err(|error| disk_failure(&path, &error))? {
        return Ok(None);
    }
    let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    Ok((checked_format(&connection)? == FORMAT).then_some(connection))
}

pub fn open_or_create(folder: &Path) -> Result<Connection> {
    let path = database(folder);
    // Keys hold user data. SQLite gives its side files the mode of this one.
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| disk_failure(folder, &error))?;
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(disk_failure(&path, &error)),
        _ => {}
    }
    let connection = Connection::open(&path)?;
    if checked_format(&connection)? == 0 {
        connection.execute_batch(&format!(
            "PRAGMA page_size = {PAGE}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;
             BEGIN IMMEDIATE; {} PRAGMA user_version = {FORMAT}; COMMIT;",
            include_str!("schema.sql")
        ))?;
    }
    Ok(connection)
}

fn checked_format(connection: &Connection) -> Result<i64> {
    connection.busy_timeout(Duration::from_secs(1))?;
    let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if format > FORMAT {
        return Err(Failure::refused(format!("the journal has format {format}, and this pgsqueal knows {FORMAT}"))
            .fix("run the newer pgsqueal that wrote it, or point journal.path at an empty folder"));
    }
    connection.pragma_update(None, "cache_size", -512)?;
    Ok(format)
}

fn disk_failure(path: &Path, error: &io::Error) -> Failure {
    Failure::passing(format!("the journal cannot use {}: {error}", path.display()))
        .fix("point journal.path at a folder with free space that this user can write")
}

fn corrupt(detail: impl std::fmt::Display) -> Failure {
    Failure::passing(format!("the journal is corrupt: {detail}")).with_code(CORRUPT)
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // Our statements fit our schema, so a missing table or a value of the wrong type is damage too.
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => corrupt(error),
            Some(_) => Self::passing(format!("the journal cannot be used: {error}"))
                .fix("see that journal.path has free space and that this user can write there"),
        }
    }
}

/// The row's `data` and `checksum`. SQLite does not notice damage inside a value.
pub fn encode(batch: &Batch) -> Result<(Vec<u8>, u32)> {
    let data = postcard::to_extend(batch, Vec::with_capacity(batch.size())).map_err(corrupt)?;
    let checksum = crc32fast::hash(&data);
    Ok((data, checksum))
}

pub fn checked_data<'a>(row: &'a Row) -> Result<&'a [u8]> {
    let data = row.get_ref("data")?.as_blob().map_err(corrupt)?;
    if crc32fast::hash(data) != row.get::<_, u32>("checksum")? {
        return Err(corrupt("a batch does not match its checksum"));
    }
    Ok(data)
}

pub fn entry(row: &Row) -> Result<Entry> {
    let mut batch: Batch = postcard::from_bytes(checked_data(row)?).map_err(corrupt)?;
    let horizon: Lsn = row.get("horizon")?;
    if batch.horizon() > horizon {
        let whole = std::mem::take(&mut batch);
        batch.append(&whole, &(..horizon));
    }
    Ok(Entry { first: row.get("first_id")?, last: row.get("id")?, upto: row.get("upto")?, batch })
}

impl ToSql for Lsn {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        i64::try_from(self.0).unwrap_or(i64::MAX).to_sql(place)
    }
}

impl FromSql for Lsn {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        i64::column_result(value).map(|position| Self(position.cast_unsigned()))
    }
}

impl ToSql for Timestamp {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(place)
    }
}

impl FromSql for Timestamp {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        i64::column_result(value).map(Self)
    }
}
