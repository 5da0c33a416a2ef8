//! The replication slot.

use std::time::Duration;

use postgres_protocol::escape::escape_literal;

use super::connect::{Sql, timely};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

#[derive(Clone, Debug)]
pub struct Slot {
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    /// `None` once its WAL is gone.
    pub restart: Option<Lsn>,
    pub active_pid: Option<i32>,
    /// The server has given it up, and it can never stream again.
    pub invalidated: bool,
    /// PostgreSQL 17 and later keep it on the standbys.
    pub failover: bool,
}

impl Slot {
    /// `None` if there is none. A slot of this name that belongs to something else is refused.
    pub async fn read(sql: &Sql, name: &str) -> Result<Option<Self>> {
        // Going through JSON reads the columns that only some versions have.
        let query = "SELECT confirmed_flush_lsn, restart_lsn, active_pid,
                            coalesce(wal_status = 'lost', false) OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
                            coalesce((to_jsonb(s) ->> 'failover')::boolean, false),
                            coalesce(plugin = 'pgoutput' AND database = current_database(), false)
                     FROM pg_replication_slots s WHERE slot_name::text = $1";
        let Some(row) = timely(sql.query_opt(query, &[&name])).await? else { return Ok(None) };
        if !row.get::<_, bool>(5) {
            return Err(Failure::refused(format!("the slot {name} is not a pgoutput slot of this database"))
                .fix("give postgres.slot a name that nothing else on this server uses"));
        }
        let (confirmed, restart, active_pid) = (row.get(0), row.get(1), row.get(2));
        Ok(Some(Self { confirmed, restart, active_pid, invalidated: row.get(3), failover: row.get(4) }))
    }
}

/// The name of the temporary copy from which a backlog is fetched.
pub fn copy_name(name: &str) -> String {
    format!("{name:.55}_backlog")
}

/// The statement that creates the slot. It waits until the transactions that are writing have ended.
pub fn create_sql(name: &str, server_version: i32) -> String {
    let failover = if server_version >= 17_00_00 { ", failover => true" } else { "" };
    format!("SELECT pg_create_logical_replication_slot({}, 'pgoutput'{failover})", escape_literal(name))
}

/// Describes what the process `pid`, which is creating a slot, waits for.
pub async fn blockers(sql: &Sql, pid: i32) -> Result<Option<Failure>> {
    let pids: Vec<i32> = timely(sql.query_one("SELECT pg_blocking_pids($1)", &[&pid])).await?.get(0);
    Ok(pids.first().map(|&blocker| match blocker {
        0 => Failure::passing("creating the slot waits for a prepared transaction")
            .fix("finish it with COMMIT PREPARED or ROLLBACK PREPARED; pg_prepared_xacts lists it"),
        _ => Failure::passing(format!("creating the slot waits for the open transaction of process {blocker}"))
            .fix(format!("let it finish, or end it: SELECT pg_terminate_backend({blocker});")),
    }))
}

pub async fn drop(sql: &Sql, name: &str) -> Result<()> {
    timely(sql.execute("SELECT pg_drop_replication_slot($1::text)", &[&name])).await.map(|_| ())
}

/// Moves a slot that no one streams from. It reads the WAL in between, so it has no deadline of its own.
pub async fn advance(sql: &Sql, name: &str, position: Lsn) -> Result<()> {
    let query = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots
                 WHERE slot_name::text = $1 AND confirmed_flush_lsn < $2";
    sql.execute(query, &[&name, &position]).await?;
    Ok(())
}

/// Ends the session that a lost or deposed instance left on the slot. Only the holder of the lock may call this.
pub async fn release(sql: &Sql, name: &str) -> Result<()> {
    let end_ours =
        "SELECT pg_terminate_backend(pid) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
                    WHERE slot_name::text = $1 AND usename = session_user AND application_name = $2";
    let mut holder = None;
    for _ in 0..200 {
        holder = Slot::read(sql, name).await?.and_then(|slot| slot.active_pid);
        if holder.is_none() {
            break;
        }
        timely(sql.execute(end_ours, &[&name, &sql.server().application_name()])).await?;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    holder.map_or(Ok(()), |pid| {
        Err(Failure::passing(format!("process {pid} is using the slot {name}"))
            .fix("stop that client, or give postgres.slot a name that nothing else uses"))
    })
}
