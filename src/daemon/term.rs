//! A term: the time for which this instance holds the lock on one server, under one configuration. Each starts from
//! the checkpoint and the journal alone, so a reconnect, a reload and a restart after a crash are the same thing.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::feed::Feed;
use super::lane::{self, Lane};
use super::ledger::Ledger;
use super::recorder::Recorder;
use super::recovery::Recovered;
use super::shared::{Feedback, Shared};
use super::stream::Stream;
use super::watch::Watch;
use super::watermarks::Visibility;
use super::{fence, monitor};
use crate::batch::{Commit, Timestamp};
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::journal::CatalogPurge;
use crate::lsn::Lsn;
use crate::observe::Board;
use crate::postgres::connect::Sql;
use crate::postgres::replication::Changes;
use crate::postgres::server;

/// The steps of a stop. Together they stay under 5 s.
const FINISH_DELETES: Duration = Duration::from_millis(2500);
const FINISH_JOURNAL: Duration = Duration::from_millis(500);
const FINISH_CHECKPOINT: Duration = Duration::from_millis(1000);
const FINISH_STREAM: Duration = Duration::from_millis(400);

/// The tasks that need no PostgreSQL. They finish their work while it is away, and end when this is dropped.
pub struct Lanes {
    _tasks: JoinSet<()>,
}

pub struct Term {
    shared: Rc<Shared>,
    lanes: Vec<Rc<Lane>>,
    journal: Rc<Recorder>,
    ledger: Rc<Ledger>,
    lane_tasks: Lanes,
    server_tasks: JoinSet<Result<()>>,
    /// Stops the stream, and later has it send its last confirmation.
    stop: Rc<Notify>,
    undecodable: Rc<Cell<bool>>,
}

/// Why a term has ended by itself.
pub enum End {
    Failed(Failure),
    /// The server could not decode its WAL from this position on.
    Undecodable(Failure, Lsn),
    Restored,
}

impl Term {
    /// The lanes of the last term go on until all the connections of this one are open.
    pub async fn begin(
        config: Arc<Config>,
        board: Arc<Board>,
        control: Rc<Sql>,
        recovered: Recovered,
        previous: &mut Option<Lanes>,
    ) -> Result<Self> {
        let Recovered { facts, mut checkpoint, trusted, catalog, new_rules } = recovered;
        let server = control.server().clone();
        let streaming = Changes::for_streaming(&server, &facts, &config.postgres.publication);
        let (changes, fence_sql, catalog_sql) = tokio::try_join!(streaming, server.sql(), server.sql())?;
        *previous = None;

        let start = checkpoint.confirmed;
        let synchronous = server::counts_as_synchronous(&facts.synchronous_standby_names, server.application_name());
        let shared = Rc::new(Shared {
            control: Rc::downgrade(&control),
            feed: RefCell::new(Feed::new(start, config.regions.len())),
            visibility: RefCell::new(Visibility::new(start, Instant::now())),
            progress: watch::Sender::default(),
            room: Notify::new(),
            unseen: Notify::new(),
            sample: watch::Sender::default(),
            feedback: watch::Sender::new(Feedback { confirmed: start, synchronous }),
            fingerprints: RefCell::new(checkpoint.fingerprints.clone()),
            counter: Cell::new(checkpoint.counter),
            revision: Cell::new(0),
            recorded_revision: Cell::new(0),
            revised: Notify::new(),
            restored: Notify::new(),
            config,
            board,
            facts,
        });
        shared.board.set_received(start);
        // The records move into the lanes, so the first checkpoint of the term writes them whatever the table holds.
        let lanes = shared.config.regions.iter().enumerate().map(|(index, region)| {
            let record = checkpoint.regions.remove(&region.name).unwrap_or_default();
            let swept = checkpoint.swept.get(&region.name).copied().unwrap_or_default();
            Rc::new(Lane::new(shared.clone(), index, record, swept))
        });
        let lanes: Vec<_> = lanes.collect();
        let (journal, catalog) = (Rc::new(Recorder::new(shared.clone(), trusted)), Arc::new(catalog));
        let watch = Rc::new(Watch {
            shared: shared.clone(),
            lanes: lanes.clone(),
            journal: journal.clone(),
            sql: catalog_sql,
            catalog: RefCell::new(catalog.clone()),
            hurry: Notify::new(),
            turn: Mutex::new(()),
        });
        watch.judge(catalog).await?;
        for (table, cause) in new_rules {
            journal.note(CatalogPurge { noticed: Commit { lsn: start, time: Timestamp::now() }, table, cause });
        }
        journal.write_group().await;

        let mut lane_tasks = JoinSet::new();
        lane_tasks.spawn_local(journal.clone().run());
        lanes.iter().for_each(|lane| lane::spawn(&mut lane_tasks, lane, &journal, start));

        let ledger = Rc::new(Ledger::new(shared.clone(), lanes.clone(), control.clone(), checkpoint));
        let (stop, undecodable) = (Rc::new(Notify::new()), Rc::new(Cell::new(false)));
        let stream = Stream::new(shared.clone(), watch.clone(), start);
        let mut server_tasks = JoinSet::new();
        server_tasks.spawn_local(read_until_stopped(
            stream,
            changes,
            shared.clone(),
            stop.clone(),
            undecodable.clone(),
        ));
        server_tasks.spawn_local(fence::run(shared.clone(), fence_sql));
        server_tasks.spawn_local(monitor::run(shared.clone(), control.clone()));
        server_tasks.spawn_local(ledger.clone().run());
        server_tasks.spawn_local(watch.run());
        let board = shared.board.clone();
        server_tasks.spawn_local(async move { Err(monitor::attend(&board, &control).await) });
        Ok(Self {
            shared,
            lanes,
            journal,
            ledger,
            lane_tasks: Lanes { _tasks: lane_tasks },
            server_tasks,
            stop,
            undecodable,
        })
    }

    /// Resolves when the term cannot go on. Safe to cancel.
    pub async fn end(&mut self) -> End {
        tokio::select! {
            () = self.shared.restored.notified() => End::Restored,
            ended = self.server_tasks.join_next() => match ended {
                Some(Ok(Err(failure))) if self.undecodable.get() => End::Undecodable(failure, self.shared.feed.borrow().received()),
                Some(Ok(Err(failure))) => End::Failed(failure),
                _ => End::Failed(Failure::passing("a task has ended")),
            },
        }
    }

    /// Closes the connections to PostgreSQL.
    pub fn into_lanes(self) -> Lanes {
        self.lane_tasks
    }

    /// Finishes what it can and writes a checkpoint. What is left is done again by the next term, so one that follows
    /// at once need not `wait_for_sweeps`.
    pub async fn stop(mut self, wait_for_sweeps: bool) {
        self.stop.notify_one();
        tokio::task::yield_now().await;
        let received = self.shared.feed.borrow().received();
        let sweeps = wait_for_sweeps && self.shared.sweep_after() < FINISH_DELETES;
        let finished = |lane: &Rc<Lane>| match sweeps {
            true => lane.swept() >= received && !lane.owes_purge(),
            false => lane.deleted() >= received,
        };
        let patience = if wait_for_sweeps { FINISH_DELETES } else { FINISH_JOURNAL };
        poll(patience, || self.lanes.iter().filter(|lane| lane.is_delivering()).all(finished)).await;
        self.flush_journal(received).await;
        match timeout(FINISH_CHECKPOINT, self.ledger.checkpoint()).await {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => tracing::warn!("the last checkpoint was not written: {}", failure.cause),
            Err(_) => tracing::warn!("the last checkpoint was not written: PostgreSQL did not answer"),
        }
        self.stop.notify_one();
        self.journal.hurry.notify_one();
        let _ = timeout(FINISH_STREAM, self.server_tasks.join_next()).await;
    }

    async fn flush_journal(&self, received: Lsn) {
        self.journal.hurry.notify_one();
        poll(FINISH_JOURNAL, || {
            self.shared.feed.borrow().recorded().position.is_none_or(|position| position >= received)
        })
        .await;
    }
}

async fn poll(patience: Duration, done: impl Fn() -> bool) {
    let began = Instant::now();
    while !done() && began.elapsed() < patience {
        sleep(Duration::from_millis(5)).await;
    }
}

async fn read_until_stopped(
    mut stream: Stream,
    changes: Changes,
    shared: Rc<Shared>,
    stop: Rc<Notify>,
    undecodable: Rc<Cell<bool>>,
) -> Result<()> {
    let mut attached = Some(changes);
    tokio::select! {
        biased;
        () = stop.notified() => {}
        failed = stream.run(&mut attached, &undecodable) => return failed,
    }
    stop.notified().await;
    let Feedback { confirmed, synchronous } = *shared.feedback.borrow();
    if let Some(mut changes) = attached.filter(|_| !synchronous) {
        changes.confirm(confirmed, false).await?;
        changes.close().await;
    }
    Ok(())
}
