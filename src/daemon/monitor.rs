//! Samples the primary, so that lag is measured against its WAL and not against what it chooses to send.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use super::shared::Shared;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::observe::{Board, Incident, Sample};
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server;

const SAMPLE_EVERY: Duration = Duration::from_millis(500);

/// Its queries also keep the session that holds the lock from timing out.
pub async fn run(shared: Rc<Shared>, sql: Rc<Sql>) -> Result<()> {
    let query = "SELECT pg_current_wal_flush_lsn(), pg_current_wal_insert_lsn(), restart_lsn, confirmed_flush_lsn,
                        current_setting('synchronous_standby_names')
                 FROM (SELECT) AS server LEFT JOIN pg_replication_slots ON slot_name::text = $1";
    let query = timely(sql.prepare(query)).await?;
    let (mut before, mut was_synchronous) = ((Lsn::ZERO, Lsn::ZERO), false);
    loop {
        let at = SystemTime::now();
        let row = timely(sql.query_one(&query, &[&shared.config.postgres.slot])).await?;
        let (flushed, inserted): (Lsn, Lsn) = (row.get(0), row.get(1));
        let position = |column| row.get::<_, Option<Lsn>>(column).unwrap_or(flushed);
        let sample = || Sample { flushed, restart: position(2), confirmed: position(3), at };
        shared.board.sample(sample());
        shared.sample.send_replace(Some(sample()));

        let synchronous = server::counts_as_synchronous(row.get(4), sql.server().application_name());
        shared
            .feedback
            .send_if_modified(|feedback| std::mem::replace(&mut feedback.synchronous, synchronous) != synchronous);
        shared.board.set_synchronous(synchronous);
        if !std::mem::replace(&mut was_synchronous, synchronous) && synchronous {
            let cause = "synchronous_standby_names matches pgsqueal, so it reports no flush position and moves its slot by \
                         SQL; list the real standbys by name";
            shared.board.incident(Incident::Notice, None, cause);
        }

        // A flush can end inside a record, which the stream then cannot reach until the rest follows.
        let received = shared.feed.borrow().received();
        if std::mem::replace(&mut before, (received, flushed)) == (received, flushed) && received < flushed {
            server::flush_up_to(&sql, inserted).await?;
        }
        tokio::time::sleep(SAMPLE_EVERY).await;
    }
}

/// Has the WAL flushed that a caller of `/wait` is waiting for.
async fn serve_waiters(board: &Board, sql: &Sql) -> Failure {
    loop {
        if let Err(failure) = server::flush_up_to(sql, board.wanted().await).await {
            return failure;
        }
    }
}

/// What both the active instance and a standby owe the server, for as long as they are connected to it.
pub async fn attend(board: &Board, sql: &Sql) -> Failure {
    tokio::select! {
        failure = serve_waiters(board, sql) => failure,
        failure = server::shutdown_begun(sql.server()) => failure,
    }
}
