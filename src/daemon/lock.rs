//! The lock that makes one instance the active one. It lives on the connection that writes checkpoints, so an
//! instance that has lost it can write none.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::monitor;
use crate::failure::{Failure, Result};
use crate::observe::{Board, Role};
use crate::postgres::checkpoint;
use crate::postgres::connect::{Sql, timely};

const TRY_EVERY: Duration = Duration::from_millis(200);
/// The idle timeout frees the lock of an instance that is frozen or cut off. A checkpoint never waits for a standby.
const SETTINGS: &str = "SET idle_session_timeout = '20s'; SET synchronous_commit = local; SET lock_timeout = '2s';
                        SET default_transaction_read_only = off; SET default_transaction_isolation = 'read committed'";

/// Names a session, although process ids are used again.
#[derive(Clone, Copy)]
pub struct Session {
    pid: i32,
    started: SystemTime,
}

pub struct Lock {
    pub sql: Rc<Sql>,
    pub session: Session,
}

impl Lock {
    /// Waits for the lock, and calls `stand_by` if another instance has it. `lost` is our own last holder, which the
    /// server may not know to be dead.
    pub async fn acquire(
        sql: Sql,
        slot: &str,
        lost: Option<Session>,
        board: &Board,
        stand_by: impl FnOnce(),
    ) -> Result<Self> {
        timely(sql.batch_execute(SETTINGS)).await?;
        if let Some(Session { pid, started }) = lost {
            let end =
                "SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity WHERE pid = $1 AND backend_start = $2";
            timely(sql.execute(end, &[&pid, &started])).await?;
        }
        let row =
            timely(sql.query_one("SELECT pid, backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()", &[]))
                .await?;
        let session = Session { pid: row.get(0), started: row.get(1) };
        if !checkpoint::try_lock(&sql, slot).await? {
            stand_by();
            board.set_role(Role::Standby);
            let wait = async {
                while !checkpoint::try_lock(&sql, slot).await? {
                    sleep(TRY_EVERY).await;
                }
                Ok::<_, Failure>(())
            };
            tokio::select! {
                locked = wait => locked?,
                failure = monitor::attend(board, &sql) => return Err(failure),
            }
        }
        Ok(Self { sql: Rc::new(sql), session })
    }
}
