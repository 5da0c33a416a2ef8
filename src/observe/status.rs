//! The document that `/status` serves and `status --json` prints. What its source cannot know is null.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::lag::FRESH_WITHIN;
use super::{Incident, JournalState};
use crate::config::Config;
use crate::failure::Failure;
use crate::lsn::Lsn;
use crate::marker;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub role: Phase,
    pub fresh: bool,
    /// What keeps every region from being fresh.
    pub causes: Vec<Failure>,
    pub started_at: Option<String>,
    pub postgres: Postgres,
    pub regions: Vec<Region>,
    pub journal: Journal,
    pub tables: Vec<Table>,
    /// Newest first.
    pub incidents: Vec<Event>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Connecting,
    Standby,
    Active,
    Stopping,
    /// No daemon answered the `status` command.
    Absent,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Postgres {
    pub address: String,
    /// Text, since JavaScript would round it.
    pub system_id: Option<String>,
    pub slot: String,
    pub flushed: Option<Lsn>,
    pub received: Option<Lsn>,
    pub confirmed: Option<Lsn>,
    pub retained_wal_bytes: Option<u64>,
    pub counted_as_synchronous: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Region {
    pub name: String,
    pub address: String,
    pub marker: Option<String>,
    pub fresh: bool,
    /// What keeps this region alone from being fresh.
    pub causes: Vec<Failure>,
    pub purge_owed: bool,
    pub deleted: Option<Lsn>,
    pub swept: Option<Lsn>,
    pub lag_seconds: Option<f64>,
    pub lag_bytes: Option<u64>,
    pub counts: Option<Counts>,
    /// A point for each second, oldest first; only for the page.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Point>,
}

/// Since the daemon started.
#[derive(Serialize, Deserialize)]
pub struct Counts {
    /// Each key once, although the sweep sends it again.
    pub keys_sent: u64,
    pub keys_removed: u64,
    pub keys_removed_by_sweep: u64,
    pub keys_purged: u64,
    pub purges: u64,
    pub errors: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Point {
    pub lag_seconds: f64,
    pub keys: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub bytes: u64,
    pub max_bytes: u64,
    /// The oldest LSN that can be replayed.
    pub from: Option<Lsn>,
    pub to: Option<Lsn>,
    pub oldest_at: Option<String>,
    pub trouble: Option<Failure>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    pub rules: Vec<String>,
    pub rows: Option<u64>,
    pub keys: Option<u64>,
    pub uncovered: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub at: String,
    pub kind: Incident,
    pub region: Option<String>,
    pub cause: String,
}

impl Status {
    /// What the configuration alone says, with nothing yet found fresh.
    pub fn outline(config: &Config, role: Phase, system_id: Option<u64>, journal: JournalState) -> Self {
        let slot = &config.postgres.slot;
        let regions = config.regions.iter().map(|region| Region {
            name: region.name.clone(),
            address: region.address.to_string(),
            marker: system_id.map(|id| marker::name(id, slot, &region.name)),
            ..Region::default()
        });
        let tables = config.tables.iter().map(|table| Table {
            name: table.name.to_string(),
            rules: table.rules.iter().map(|rule| rule.text().to_owned()).collect(),
            ..Table::default()
        });
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            role,
            fresh: false,
            causes: Vec::new(),
            started_at: None,
            postgres: Postgres {
                address: config.postgres.address.to_string(),
                system_id: system_id.map(|id| id.to_string()),
                slot: slot.clone(),
                ..Postgres::default()
            },
            regions: regions.collect(),
            journal: Journal::new(config, journal),
            tables: tables.collect(),
            incidents: Vec::new(),
        }
    }

    /// Works out the fields that follow from the others.
    pub fn conclude(&mut self) {
        for region in &mut self.regions {
            region.fresh = self.causes.is_empty() && region.causes.is_empty();
            region.lag_bytes = self.postgres.flushed.zip(region.deleted).map(|(end, deleted)| end.since(deleted));
        }
        self.fresh = self.regions.iter().all(|region| region.fresh);
    }
}

impl Journal {
    pub fn new(config: &Config, state: JournalState) -> Self {
        Self {
            bytes: state.bytes,
            max_bytes: config.journal.max_size,
            from: state.covers.map(|(from, _)| from),
            to: state.covers.map(|(_, to)| to),
            oldest_at: state.oldest.map(timestamp),
            trouble: state.trouble,
        }
    }
}

impl Region {
    pub(super) fn set_lag(&mut self, lag: Duration) {
        self.lag_seconds = Some(seconds(lag));
        if lag > FRESH_WITHIN {
            self.causes.push(Failure::passing(format!("{} behind the primary", rounded(lag))));
        }
    }

    pub fn owe_purge(&mut self, cause: &str) {
        self.purge_owed = true;
        self.causes.push(Failure::passing(format!("a purge is owed: {cause}")));
    }
}

impl Phase {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Active | Self::Standby)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Connecting => "connecting to PostgreSQL",
            Self::Standby => "standby: another instance is active",
            Self::Active => "active: streaming changes",
            Self::Stopping => "stopping",
            Self::Absent => "no daemon answers here",
        }
    }
}

/// RFC 3339, in UTC.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// To the second.
pub fn rounded(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(duration.as_secs()))
}

/// To the millisecond.
pub(super) fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}
