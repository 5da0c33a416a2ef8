//! The regions as their markers show them, for a standby and for commands that no daemon answers.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::status::Status;
use super::wait::Unmet;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::marker::{self, Marker};
use crate::region::{Address, Link};

/// Callers share one reading for this long, so Redis sees the same load from one client as from many.
pub const POLL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(2);
/// Connecting again finds the new primary after a failover that left the old one running.
const LINK_LIFE: Duration = Duration::from_secs(10);
/// A healthy marker's time is this old at most: it is written each second, from a sample of the last half second.
const USUAL_AGE: Duration = Duration::from_millis(1500);

pub struct Markers {
    pub(super) config: Arc<Config>,
    pub(super) system_id: u64,
    /// In the order of `config.regions`.
    readers: Vec<Arc<Mutex<Reader>>>,
}

struct Reader {
    address: Address,
    name: String,
    link: Option<(Instant, Link)>,
    last: Option<(Instant, Result<Marker>)>,
}

impl Markers {
    pub fn new(config: Arc<Config>, system_id: u64) -> Self {
        let readers = config.regions.iter().map(|region| {
            let name = marker::name(system_id, &config.postgres.slot, &region.name);
            Arc::new(Mutex::new(Reader { address: region.address.clone(), name, link: None, last: None }))
        });
        Self { readers: readers.collect(), config, system_id }
    }

    /// The markers of one region or of all, by name.
    async fn read(&self, only: Option<&str>) -> Vec<(&str, Result<Marker>)> {
        let names = self.config.regions.iter().map(|region| region.name.as_str());
        let chosen = names.zip(&self.readers).filter(|(name, _)| only.is_none_or(|only| only == *name));
        join_all(chosen.map(|(name, reader)| async move {
            let reading = tokio::time::timeout(PATIENCE, shared_reading(reader.clone())).await;
            (name, reading.unwrap_or_else(|_| Err(silent())))
        }))
        .await
    }

    /// Fills in the position, lag and causes of one region or of all.
    pub async fn describe(&self, only: Option<&str>, status: &mut Status) {
        for (name, reading) in self.read(only).await {
            let Some(region) = status.regions.iter_mut().find(|region| region.name == name) else { continue };
            let marker = match reading {
                Ok(marker) => marker,
                Err(failure) => {
                    region.causes.push(failure);
                    continue;
                }
            };
            (region.deleted, region.swept) = (Some(marker.deleted), Some(marker.swept));
            region.causes.extend(marker.uncovered.map(Failure::passing));
            if marker.fresh_at_ms == 0 {
                region.causes.push(Failure::passing("catching up"));
            } else {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                region.set_lag(now.saturating_sub(Duration::from_millis(marker.fresh_at_ms)).saturating_sub(USUAL_AGE));
            }
        }
        status.conclude();
    }

    /// One look: the lowest `deleted`, if each has passed `lsn`.
    pub async fn passed(&self, only: Option<&str>, lsn: Lsn) -> Result<Lsn, Unmet> {
        let mut lowest = (Lsn::MAX, "");
        for (name, reading) in self.read(only).await {
            let marker = reading.map_err(|failure| Unmet::Behind(failure.about(format_args!("region {name}"))))?;
            if let Some(cause) = marker.uncovered {
                return Err(Unmet::Blind(Failure::passing(cause)));
            }
            lowest = lowest.min((marker.deleted, name));
        }
        let (deleted, name) = lowest;
        if deleted < lsn { Err(Unmet::behind(name, deleted, lsn, None)) } else { Ok(deleted) }
    }
}

async fn shared_reading(reader: Arc<Mutex<Reader>>) -> Result<Marker> {
    let mut reader = reader.lock_owned().await;
    if let Some((_, reading)) = reader.last.as_ref().filter(|(at, _)| at.elapsed() < POLL) {
        return reading.clone();
    }
    // A task of its own, so that a client that hangs up wastes neither the reading nor the connection.
    let task = tokio::spawn(async move {
        let reading = reader.fetch().await;
        reader.last = Some((Instant::now(), reading.clone()));
        reading
    });
    task.await.unwrap_or_else(|_| Err(silent()))
}

fn silent() -> Failure {
    Failure::passing("Redis did not answer")
}

impl Reader {
    async fn fetch(&mut self) -> Result<Marker> {
        let (opened, link) = match self.link.take().filter(|(opened, _)| opened.elapsed() < LINK_LIFE) {
            Some(open) => open,
            None => (Instant::now(), Link::connect(&self.address).await?),
        };
        let value = link.get(&self.name).await?;
        self.link = Some((opened, link));
        let Some(value) = value else {
            return Err(Failure::passing(format!("there is no marker {}", self.name))
                .fix("the active daemon writes it each second, unless Redis is full or its ACL forbids SET"));
        };
        serde_json::from_slice(&value).map_err(|_| Failure::passing(format!("{} is not a marker", self.name)))
    }
}
