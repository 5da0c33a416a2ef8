//! The daemon: one term after another, until it is told to stop.
//!
//! ```text
//! stream -> decode -> feed -+-> recorder -> journal
//!             |             +-> a lane for each region: delete, sweep, purge
//!           fence
//! slot confirmation <- ledger <- the lanes' positions
//! ```

mod admission;
mod backlog;
pub mod decode;
mod feed;
mod fence;
mod gaps;
mod lane;
mod ledger;
mod lock;
mod monitor;
mod recorder;
mod recovery;
mod shared;
mod stream;
mod term;
mod watch;
mod watermarks;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::LocalSet;

use self::lock::{Lock, Session};
use self::recovery::Finding;
use self::term::{End, Lanes, Term};
use crate::config::Config;
use crate::failure::{Failure, Kind, Result};
use crate::lsn::Lsn;
use crate::observe::{self, Board, Incident, Role};
use crate::postgres::server::Facts;
use crate::retry::Retry;

/// A term that lasted this long was healthy, so the next is tried at once.
const STEADY: Duration = Duration::from_secs(5);
/// After so many failures at one place in the WAL, the only way on is a new slot and a purge.
const DECODING_ATTEMPTS: u32 = 3;

pub async fn run(config: Config) -> Result<()> {
    let listen = |kind| signal(kind).map_err(|error| Failure::refused(format!("cannot receive signals: {error}")));
    let (mut hangup, mut stop) =
        (listen(SignalKind::hangup())?, [listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]);
    let mut instance = Instance::new(config)?;
    let tasks = LocalSet::new();
    tasks.spawn_local(beat(instance.board.clone()));
    let serve = async {
        loop {
            let reload = tokio::select! {
                () = stopped(&mut stop) => break,
                _ = hangup.recv() => true,
                stepped = instance.step() => stepped.map(|()| false)?,
            };
            if reload {
                tokio::select! {
                    () = stopped(&mut stop) => break,
                    () = instance.reload() => {}
                }
            }
        }
        instance.board.set_role(Role::Stopping);
        if let Some(term) = instance.term.take() {
            term.stop(true).await;
        }
        Ok(())
    };
    tasks.run_until(serve).await
}

async fn stopped([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

async fn beat(board: Arc<Board>) {
    loop {
        board.beat();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

struct Instance {
    config: Arc<Config>,
    board: Arc<Board>,
    /// The database has accepted the configuration. From then on, no failure ends the process.
    admitted: bool,
    lock: Option<Lock>,
    lost_session: Option<Session>,
    term: Option<Term>,
    began: Instant,
    /// Those of the last term.
    lanes: Option<Lanes>,
    /// Where decoding last failed, and how many times.
    stuck: (Lsn, u32),
    finding: Option<Finding>,
    retry: Retry,
}

impl Instance {
    fn new(config: Config) -> Result<Self> {
        admission::refuse_newer_journal(&config)?;
        let config = Arc::new(config);
        let board = Board::new(config.clone());
        if let Some(listen) = config.http.listen {
            observe::serve(board.clone(), listen)?;
        }
        let (began, retry) = (Instant::now(), Retry::default());
        Ok(Self {
            config,
            board,
            admitted: false,
            lock: None,
            lost_session: None,
            term: None,
            began,
            lanes: None,
            stuck: (Lsn::ZERO, 0),
            finding: None,
            retry,
        })
    }

    /// Begins a term, or waits for the present one to fail. Safe to cancel.
    async fn step(&mut self) -> Result<()> {
        let end = match &mut self.term {
            Some(term) => term.end().await,
            None => match self.begin_term().await {
                Ok(()) => return Ok(()),
                Err(failure) if !self.admitted && failure.kind != Kind::Passing => return Err(failure),
                Err(failure) => End::Failed(failure),
            },
        };
        if let Some(term) = self.term.take() {
            self.lanes = Some(term.into_lanes());
            if self.began.elapsed() > STEADY {
                self.retry.reset();
            }
        }
        let failure = match end {
            End::Failed(failure) => failure,
            End::Undecodable(failure, at) => {
                self.stuck = (at, if self.stuck.0 == at { self.stuck.1 + 1 } else { 1 });
                self.finding = (self.stuck.1 >= DECODING_ATTEMPTS).then(|| Finding::Undecodable(failure.clone()));
                failure
            }
            End::Restored => {
                self.finding = Some(Finding::Restored);
                self.board.set_role(Role::Connecting(None));
                // The lock is kept, since no other instance knows of this.
                return Ok(());
            }
        };
        self.board.set_role(Role::Connecting(Some(failure)));
        self.lost_session = self.lock.take().map(|lock| lock.session).or(self.lost_session);
        self.retry.wait().await;
        Ok(())
    }

    async fn begin_term(&mut self) -> Result<()> {
        let (config, board) = (self.config.clone(), self.board.clone());
        let control = match &self.lock {
            Some(lock) => lock.sql.clone(),
            None => {
                let sql = config.postgres.address.primary().await?;
                if !self.admitted {
                    admission::admit(&sql, &config).await?;
                    self.admitted = true;
                }
                board.set_system_id(Facts::read(&sql).await?.system_id);
                // The other instance finds the same gaps for itself.
                let stand_by = || (self.lanes, self.finding) = (None, None);
                let lock = Lock::acquire(sql, &config.postgres.slot, self.lost_session, &board, stand_by).await?;
                self.lock.insert(lock).sql.clone()
            }
        };
        let recovered = recovery::recover(&control, &config, &board, self.finding.as_ref()).await?;
        self.finding = None;
        self.term = Some(Term::begin(config, board, control, recovered, &mut self.lanes).await?);
        self.began = Instant::now();
        Ok(())
    }

    /// Takes up the file's new contents in a new term. The lock is kept, so no standby takes over meanwhile.
    async fn reload(&mut self) {
        match self.load_again().await {
            Ok(config) => {
                if let Some(term) = self.term.take() {
                    term.stop(false).await;
                }
                self.config = Arc::new(config);
                self.board.reconfigure(self.config.clone());
                self.board.incident(Incident::Reload, None, "the configuration was reloaded");
            }
            Err(failure) => {
                let cause = format!("the configuration was not reloaded, and the old one stays in force: {failure}");
                self.board.incident(Incident::Reload, None, &cause);
            }
        }
    }

    async fn load_again(&self) -> Result<Config> {
        let config = Config::load(&self.config.path)?;
        let fixed =
            |config: &Config| (config.postgres.address.to_string(), config.postgres.slot.clone(), config.http.listen);
        if fixed(&config) != fixed(&self.config) {
            return Err(Failure::usage(
                "postgres.url, postgres.slot and http.listen cannot change while pgsqueal runs",
            )
            .fix("restart it"));
        }
        admission::refuse_newer_journal(&config)?;
        admission::admit(&config.postgres.address.primary().await?, &config).await?;
        Ok(config)
    }
}
