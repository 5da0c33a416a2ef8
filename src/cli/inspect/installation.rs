//! The state of an installation: the daemon's word where it has one, else the checkpoint, the markers and the journal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::daemon::Daemon;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::journal::Reader;
use crate::observe::JournalState;
use crate::observe::markers::Markers;
use crate::observe::status::{Journal, Phase, Status};
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::server::Facts;
use crate::postgres::slot::Slot;

/// A standby takes up to two seconds over a region that is silent.
const PATIENCE: Duration = Duration::from_secs(3);
/// A few of the daemon's group writes.
const JOURNAL_DELAY: Duration = Duration::from_secs(2);

pub struct Installation {
    pub status: Status,
    /// `None` if only the daemon answered.
    pub checkpoint: Option<Checkpoint>,
}

struct Primary {
    facts: Facts,
    slot: Option<Slot>,
    checkpoint: Checkpoint,
}

impl Installation {
    pub async fn read(config: &Arc<Config>) -> Result<Self> {
        let primary = Primary::read(config).await;
        let system_id = primary.as_ref().ok().map(|primary| primary.facts.system_id);
        let reported = Daemon::find(config, system_id, PATIENCE).await.map(|daemon| daemon.status);
        let (primary, reported) = match (primary, reported) {
            (Ok(primary), reported) => (primary, reported),
            (Err(_), Some(status)) => return Ok(Self { status, checkpoint: None }),
            (Err(failure), None) => return Err(failure),
        };
        let mut status = match reported {
            Some(status) => status,
            None => {
                let mut status = Status::outline(config, Phase::Absent, system_id, JournalState::default());
                Markers::new(config.clone(), primary.facts.system_id).describe(None, &mut status).await;
                status
            }
        };
        if status.role != Phase::Active {
            primary.describe(&mut status);
            let journal = journal_state(config, &status);
            let state = journal.unwrap_or_else(|failure| JournalState { trouble: Some(failure), ..Default::default() });
            status.journal = Journal::new(config, state);
            status.conclude();
        }
        Ok(Self { status, checkpoint: Some(primary.checkpoint) })
    }
}

impl Primary {
    async fn read(config: &Config) -> Result<Self> {
        let sql = config.postgres.address.primary().await?;
        let name = &config.postgres.slot;
        let checkpoint = Checkpoint::require(&sql, name).await?;
        Ok(Self { slot: Slot::read(&sql, name).await?, facts: Facts::read(&sql).await?, checkpoint })
    }

    fn describe(&self, status: &mut Status) {
        let slot = self.slot.as_ref();
        let postgres = &mut status.postgres;
        postgres.flushed = Some(self.facts.flushed);
        postgres.confirmed = slot.and_then(|slot| slot.confirmed);
        postgres.retained_wal_bytes = slot.and_then(|slot| slot.restart).map(|start| self.facts.flushed.since(start));
        if status.causes.is_empty() {
            status.causes.extend(slot_trouble(&postgres.slot, slot));
        }
        for region in &mut status.regions {
            let owed = self.checkpoint.regions.get(&region.name).and_then(|record| record.owed());
            if let Some(owed) = owed.filter(|_| !region.purge_owed) {
                region.owe_purge(&owed.cause);
            }
            let swept = self.checkpoint.swept.get(&region.name).copied();
            region.swept = region.swept.or(swept);
            region.deleted = region.deleted.or(swept.map(|swept| owed.map_or(swept, |owed| owed.since.min(swept))));
        }
    }
}

fn slot_trouble(name: &str, slot: Option<&Slot>) -> Option<Failure> {
    let replace = "`pgsqueal run` makes a new slot and purges";
    let (cause, fix) = match slot {
        None => (format!("the slot {name} is missing"), replace),
        Some(slot) if slot.invalidated => (format!("PostgreSQL has invalidated the slot {name}"), replace),
        Some(slot) if slot.active_pid.is_none() => (
            format!("no daemon streams from the slot {name}, which holds WAL meanwhile"),
            "start `pgsqueal run`, or remove the slot with `pgsqueal teardown`",
        ),
        Some(_) => return None,
    };
    Some(Failure::passing(cause).fix(fix))
}

/// This host's journal, if it has recorded anything.
pub fn open_journal(config: &Config, status: &Status) -> Result<Option<Reader>> {
    let system_id = status.postgres.system_id.as_ref().and_then(|id| id.parse().ok());
    Reader::open_for(&config.journal.path, &config.postgres.slot, system_id)
}

/// Whether this host's journal has all that the daemon had read. It is written after the deletes, so this waits a little.
pub async fn journal_catches_up(config: &Config, status: &Status) -> bool {
    if status.role != Phase::Active || status.journal.trouble.is_some() {
        return false;
    }
    let read = status.regions.iter().map(|region| region.deleted).fold(status.postgres.received, Ord::max);
    let started = Instant::now();
    while let Ok(JournalState { covers, .. }) = journal_state(config, status)
        && started.elapsed() < JOURNAL_DELAY
    {
        if covers.map(|(_, end)| end) >= read {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    false
}

fn journal_state(config: &Config, status: &Status) -> Result<JournalState> {
    let Some(reader) = open_journal(config, status)? else { return Ok(JournalState::default()) };
    // A replay cannot cross a hole, so only the last range counts.
    let range = reader.ranges()?.pop();
    Ok(JournalState {
        bytes: reader.bytes(),
        covers: range.map(|range| (range.start, range.end)),
        oldest: range.map(|range| range.since.into()),
        trouble: None,
    })
}
