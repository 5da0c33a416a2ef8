//! The catalog watch: some DDL changes what readers see and sends no row event.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};

use super::lane::{Lane, Stage};
use super::recorder::Recorder;
use super::shared::Shared;
use crate::batch::{Commit, Timestamp};
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::journal::CatalogPurge;
use crate::observe::{Incident, Uncovered};
use crate::postgres::catalog::Catalog;
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server::Facts;
use crate::postgres::snapshot::Snapshot;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// However large the catalog, looking at it keeps the server busy for a twentieth of the time at most.
const REST_FOR_EACH_LOOK: u32 = 19;

pub struct Watch {
    pub shared: Rc<Shared>,
    pub lanes: Vec<Rc<Lane>>,
    pub journal: Rc<Recorder>,
    pub sql: Sql,
    pub catalog: RefCell<Arc<Catalog>>,
    /// Do not wait for the timer.
    pub hurry: Notify,
    /// Looks must be judged in the order in which they were taken.
    pub turn: Mutex<()>,
}

pub fn uncovered(config: &Config, catalog: &Catalog) -> Vec<Uncovered> {
    let faults = catalog.faults().iter().map(|fault| Uncovered {
        table: config.tables[fault.table].name.to_string(),
        failure: fault.failure.clone(),
        blind: fault.is_blind(),
    });
    faults.collect()
}

impl Watch {
    pub async fn run(self: Rc<Self>) -> Result<()> {
        let mut seen = String::new();
        loop {
            let _ = timeout(LOOK_EVERY, self.hurry.notified()).await;
            // While no transaction ends, no DDL does.
            let snapshot = timely(self.sql.query_one(Snapshot::QUERY, &[])).await?.get(0);
            if seen != snapshot {
                seen = snapshot;
                let began = Instant::now();
                self.look().await?;
                sleep(began.elapsed() * REST_FOR_EACH_LOOK).await;
            }
        }
    }

    pub async fn look(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        let catalog = Catalog::load(&self.sql, &self.shared.config).await?;
        self.judge(Arc::new(catalog)).await
    }

    /// Owes the purges that the step to this catalog calls for.
    pub async fn judge(&self, catalog: Arc<Catalog>) -> Result<()> {
        let (shared, config) = (&self.shared, &self.shared.config);
        if catalog.publication_oid() != self.catalog.borrow().publication_oid() {
            return Err(Failure::passing(format!("the publication {} was dropped", config.postgres.publication)));
        }
        let mut fingerprints = shared.fingerprints.borrow().clone();
        if !self.lanes.iter().any(|lane| lane.owes_purge()) {
            fingerprints.forget_former_types();
        }
        let purges = fingerprints.advance(&self.sql, config, &catalog).await?;
        let noticed = match purges.is_empty() {
            true => Commit::default(),
            false => Commit { lsn: Facts::read(&self.sql).await?.flushed, time: Timestamp::now() },
        };
        // From here on nothing waits, so a checkpoint holds the new fingerprints only together with their purges.
        for (table, cause) in purges {
            let table = config.tables[table].name.to_string();
            shared.board.incident(Incident::Purge, None, &cause);
            for lane in &self.lanes {
                lane.owe(Stage::Unsettled, &cause, |target, _| target.table == table);
            }
            self.journal.note(CatalogPurge { noticed, table, cause });
        }
        if fingerprints != *shared.fingerprints.borrow() {
            shared.fingerprints.replace(fingerprints);
            shared.revise();
        }
        shared.board.set_uncovered(uncovered(config, &catalog));
        self.catalog.replace(catalog);
        Ok(())
    }
}
