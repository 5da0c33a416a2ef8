//! What the primary says of itself.

use std::time::Duration;

use tokio_postgres::Statement;

use super::connect::{Server, Sql, timely};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

#[derive(Clone, Debug)]
pub struct Facts {
    pub system_id: u64,
    pub timeline: u32,
    /// As `server_version_num`.
    pub version: i32,
    pub database: String,
    pub encoding: String,
    /// Tells this running server from any other with its system identifier.
    pub started: std::time::SystemTime,
    pub flushed: Lsn,
    pub inserted: Lsn,
    pub wal_level: String,
    pub synchronous_standby_names: String,
    /// `synchronous_commit` is off for the server, this database or some role.
    pub commits_asynchronously: bool,
    /// This role's `temp_file_limit` in bytes, if it has one.
    pub temp_file_limit: Option<u64>,
    pub is_superuser: bool,
}

/// An SQL expression for the primary's timeline.
pub(super) const TIMELINE: &str = "('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint";
/// An SQL expression for the system identifier, which PostgreSQL shows as a signed number.
pub(super) const SYSTEM_ID: &str =
    "(SELECT (system_identifier + 18446744073709551616) % 18446744073709551616 FROM pg_control_system())";

impl Facts {
    pub async fn read(sql: &Sql) -> Result<Self> {
        let query = format!(
            "SELECT {SYSTEM_ID}::text, {TIMELINE}, current_setting('server_version_num')::int, current_database()::text,
                    current_setting('server_encoding'), pg_postmaster_start_time(), pg_current_wal_flush_lsn(),
                    pg_current_wal_insert_lsn(), current_setting('wal_level'),
                    current_setting('synchronous_standby_names'),
                    (SELECT reset_val = 'off' FROM pg_settings WHERE name = 'synchronous_commit') OR EXISTS (
                        SELECT FROM pg_db_role_setting, unnest(setconfig) AS setting
                        WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
                          AND setting ~* '^synchronous_commit=(off|false|no|0)$'),
                    pg_size_bytes(current_setting('temp_file_limit')), current_setting('is_superuser')::boolean"
        );
        let row = timely(sql.query_one(&query, &[])).await?;
        Ok(Self {
            system_id: parse_system_id(row.get(0))?,
            timeline: row.get::<_, i64>(1) as u32,
            version: row.get(2),
            database: row.get(3),
            encoding: row.get(4),
            started: row.get(5),
            flushed: row.get(6),
            inserted: row.get(7),
            wal_level: row.get(8),
            synchronous_standby_names: row.get(9),
            commits_asynchronously: row.get(10),
            temp_file_limit: row.get::<_, i64>(11).try_into().ok(),
            is_superuser: row.get(12),
        })
    }

    /// Refuses a server that cannot stream to us.
    pub fn require_logical_decoding(&self) -> Result<()> {
        if self.version < 14_00_00 {
            let cause = format!("PostgreSQL {} is too old", self.version / 1_00_00);
            return Err(Failure::refused(cause).fix("upgrade to PostgreSQL 14 or later"));
        }
        if self.wal_level != "logical" {
            return Err(Failure::refused(format!("wal_level is {}, and pgsqueal needs logical", self.wal_level))
                .fix("ALTER SYSTEM SET wal_level = logical;  -- then restart PostgreSQL"));
        }
        Ok(())
    }
}

pub(super) fn parse_system_id(text: &str) -> Result<u64> {
    text.parse().map_err(|_| Failure::refused(format!("{text} is no system identifier")))
}

/// Whether `synchronous_standby_names` would take a client of this name for a synchronous standby.
pub fn counts_as_synchronous(setting: &str, application_name: &str) -> bool {
    // Splitting at quotes leaves the quoted names at the odd places.
    let unescaped = setting.replace("\"\"", "\0");
    let mut names = unescaped.split('"').enumerate().flat_map(|(place, part)| {
        part.split(move |letter: char| place % 2 == 0 && (letter.is_whitespace() || "(),".contains(letter)))
    });
    names.any(|name| name == "*" || !name.is_empty() && name.replace('\0', "\"").eq_ignore_ascii_case(application_name))
}

/// Has the primary flush its WAL up to `position`, or as far as it has written, since only flushed WAL is streamed.
pub async fn flush_up_to(sql: &Sql, position: Lsn) -> Result<()> {
    // The message's commit does the flushing. It must not wait for a synchronous standby.
    let query =
        "SELECT set_config('synchronous_commit', 'local', true), pg_logical_emit_message(true, 'pgsqueal.flush', '')
                 WHERE pg_current_wal_flush_lsn() < least($1, pg_current_wal_insert_lsn())";
    timely(sql.execute(query, &[&position])).await.map(drop)
}

/// The transactions in this database that have written and not yet ended.
pub async fn open_writers(sql: &Sql) -> Result<Vec<String>> {
    let query = "SELECT backend_xid::text FROM pg_stat_activity
                 WHERE datname = current_database() AND backend_xid IS NOT NULL AND pid <> pg_backend_pid()
                 UNION SELECT transaction::text FROM pg_prepared_xacts WHERE database = current_database()";
    Ok(timely(sql.query(query, &[])).await?.iter().map(|row| row.get(0)).collect())
}

/// Resolves once the server is shutting down. A smart shutdown tells its sessions nothing and waits for them all, so
/// the only sign is that it turns a new one away.
pub async fn shutdown_begun(server: &Server) -> Failure {
    loop {
        tokio::time::sleep(Duration::from_secs(4)).await;
        match server.sql().await {
            Err(failure) if failure.has_code("57P03") => return failure,
            _ => {}
        }
    }
}

/// Asks a server that readers fill from how much of the primary's WAL they can see.
pub struct Replay<'a> {
    sql: &'a Sql,
    query: Statement,
    is_the_primary: bool,
}

impl<'a> Replay<'a> {
    pub async fn prepare(sql: &'a Sql, primary: &Facts) -> Result<Self> {
        let row = timely(sql.query_one(&format!("SELECT {SYSTEM_ID}::text, pg_postmaster_start_time()"), &[])).await?;
        if parse_system_id(row.get(0))? != primary.system_id {
            return Err(Failure::passing("it is not a physical standby of our primary")
                .fix("list only streaming replicas of postgres.url in postgres_replicas"));
        }
        let query = timely(sql.prepare("SELECT pg_last_wal_replay_lsn() WHERE pg_is_in_recovery()")).await?;
        Ok(Self { sql, query, is_the_primary: primary.started == row.get(1) })
    }

    pub async fn position(&self) -> Result<Lsn> {
        match timely(self.sql.query_opt(&self.query, &[])).await? {
            Some(row) => Ok(row.get::<_, Option<Lsn>>(0).unwrap_or_default()),
            // After a failover the fence covers it.
            None if self.is_the_primary => Ok(Lsn::MAX),
            None => Err(Failure::passing("it has been promoted and no longer follows our primary")
                .fix("make it a standby again, or take it out of postgres_replicas")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::counts_as_synchronous;

    #[test]
    fn synchronous_standby_names_are_matched_as_the_server_does() {
        for setting in ["*", "\"*\"", "a, PgSqueal", "ANY 1 (a,pgsqueal)", "FIRST 2(\"a b\", *)", "1 (\"pgsqueal\")"] {
            assert!(counts_as_synchronous(setting, "pgsqueal"), "{setting}");
        }
        for setting in ["", "a", "ANY 1 (a, pgsqueal2)", "\"a, *\"", "\"x pgsqueal\"", "\"a\"\"*\""] {
            assert!(!counts_as_synchronous(setting, "pgsqueal"), "{setting}");
        }
    }
}
