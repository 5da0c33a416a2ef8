//! Keeps a marker on each primary, and reads from it whether Redis or the database went back in time.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::debts::Stage;
use super::delivery::Delivery;
use super::state::Lane;
use crate::batch::Timestamp;
use crate::failure::{Failure, Result};
use crate::marker::{self, Marker};
use crate::observe::Incident;
use crate::postgres::checkpoint::ServerRecord;
use crate::region::{Keys, Link, Primary};

const WRITE_EVERY: Duration = Duration::from_millis(100);
const ASK_SERVERS_EVERY: Duration = Duration::from_secs(1);

pub struct Markers {
    lane: Rc<Lane>,
    name: String,
    /// The markers are evidence until the checkpoint has reached this revision.
    judged_in: Cell<u64>,
    refused: Cell<bool>,
}

fn records(primaries: &[Primary]) -> Vec<ServerRecord> {
    let record =
        |primary: &Primary| ServerRecord { identity: primary.identity.clone(), hash_tag: primary.hash_tag.clone() };
    let mut servers: Vec<_> = primaries.iter().map(record).collect();
    servers.sort_by(|a, b| a.identity.cmp(&b.identity));
    servers
}

impl Markers {
    pub fn new(lane: Rc<Lane>) -> Self {
        let name = marker::name(lane.shared.facts.system_id, &lane.shared.config.postgres.slot, &lane.region().name);
        Self { lane, name, judged_in: Cell::new(0), refused: Cell::new(false) }
    }

    async fn read(&self, link: &Link, server: &ServerRecord) -> Result<Option<Marker>> {
        match link.get(&format!("{}{}", self.name, server.hash_tag)).await {
            Ok(value) => Ok(value.and_then(|value| serde_json::from_slice(&value).ok())),
            Err(failure) if failure.has_code("NOPERM") || failure.has_code("WRONGTYPE") => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Compares the region's servers with those on which its position holds, and arranges the repair.
    pub async fn judge(&self, link: &Link, primaries: &[Primary], delivery: &mut Delivery) -> Result<()> {
        let (lane, servers) = (&self.lane, records(primaries));
        let report = |incident, cause: &str| lane.shared.board.incident(incident, Some(&lane.region().name), cause);
        let (known, unverified_since) = {
            let record = lane.record.borrow();
            (record.servers.clone(), record.unverified_since)
        };
        if let Some(counter) = unverified_since {
            for server in &servers {
                if self.read(link, server).await?.is_some_and(|marker| marker.counter > counter) {
                    // That is a gap for every region, so it takes a new term.
                    lane.shared.restored.notify_one();
                    return Err(Failure::passing("its marker is ahead of the checkpoint"));
                }
            }
        }
        // Whichever server has taken the place of one that is gone has its marker too, as old as its data.
        // Servers that only join or only leave a cluster have had their keys moved, and lost no delete.
        let lacks =
            |list: &[ServerRecord], server: &ServerRecord| list.iter().all(|other| other.identity != server.identity);
        let has_newcomer = servers.iter().any(|server| lacks(&known, server));
        let mut inherited = Vec::new();
        for gone in known.iter().filter(|known| has_newcomer && lacks(&servers, known)) {
            inherited.push(self.read(link, gone).await?);
        }
        if inherited.contains(&None) && primaries.iter().any(|primary| primary.keys > 0) {
            let cause = "another Redis server answers, and it has keys but no marker";
            lane.owe(Stage::Unsettled, cause, |_, _| true);
            report(Incident::Gap, cause);
        } else if let Some(oldest) = inherited.iter().flatten().min_by_key(|marker| (marker.swept, marker.counter)) {
            report(
                Incident::Rollback,
                &format!("Redis has restarted or failed over; deleting again from {}", oldest.swept),
            );
            delivery.rewind(oldest.swept).await;
            let cause = "Redis went back to before a purge";
            if lane.owe(Stage::Unsettled, cause, |_, purged_at| purged_at > oldest.counter) {
                report(Incident::Purge, cause);
            }
        }
        lane.record.borrow_mut().unverified_since = None;
        if known != servers {
            lane.record.borrow_mut().servers.clone_from(&servers);
            self.remove_unused(link, &known, &servers).await;
        }
        if unverified_since.is_some() || known != servers {
            self.judged_in.set(lane.shared.revise());
        }
        Ok(())
    }

    /// Resharding gives a primary another hash tag.
    async fn remove_unused(&self, link: &Link, known: &[ServerRecord], servers: &[ServerRecord]) {
        let mut unused = Keys::default();
        for old in known.iter().filter(|old| servers.iter().any(|new| new.identity == old.identity)) {
            if servers.iter().all(|new| new.hash_tag != old.hash_tag) {
                unused.push(self.name.as_bytes(), old.hash_tag.as_bytes());
            }
        }
        if !unused.is_empty() {
            let _ = link.delete(unused).await;
        }
    }

    /// Keeps the markers current. Returns the region's primaries once they are no longer these.
    pub async fn maintain(&self, link: &Link, primaries: &[Primary]) -> Result<Vec<Primary>> {
        let (shared, servers) = (&self.lane.shared, records(primaries));
        let (mut asked_at, mut written) = (Instant::now(), None);
        loop {
            if asked_at.elapsed() >= ASK_SERVERS_EVERY {
                let current = link.primaries().await?;
                if records(&current) != servers {
                    return Ok(current);
                }
                (asked_at, written) = (Instant::now(), None);
            }
            let marker = self.current();
            // Without the lock, another instance may be the one whose word counts.
            let may_write = shared.control().is_some() && shared.recorded_revision.get() >= self.judged_in.get();
            if may_write && written.as_ref() != Some(&marker) {
                self.write(link, primaries, &marker).await?;
                written = Some(marker);
            }
            tokio::time::sleep(WRITE_EVERY).await;
        }
    }

    fn current(&self) -> Marker {
        let lane = &self.lane;
        Marker {
            deleted: lane.deleted(),
            swept: lane.swept(),
            counter: lane.shared.counter.get(),
            fresh_at_ms: lane.board.fresh_at().map_or(0, |at| Timestamp::from(at).unix_millis()),
            uncovered: lane.shared.board.blind(),
        }
    }

    async fn write(&self, link: &Link, primaries: &[Primary], marker: &Marker) -> Result<()> {
        let value = serde_json::json!(marker).to_string();
        let mut outcomes = Vec::new();
        for primary in primaries {
            outcomes.push(primary.set(&format!("{}{}", self.name, primary.hash_tag), value.as_bytes()).await);
        }
        if link.is_cluster() {
            outcomes.push(link.set(&self.name, value.as_bytes()).await);
        }
        let mut refusal = None;
        for failure in outcomes.into_iter().filter_map(Result::err) {
            match failure.code.as_deref() {
                None => return Err(failure),
                // Its slot is on the move, and the primary will soon have another hash tag.
                Some("MOVED" | "ASK") => {}
                // A full Redis refuses writes and still takes deletes.
                Some(_) => refusal = Some(failure.cause),
            }
        }
        if let (false, Some(cause)) = (self.refused.replace(refusal.is_some()), refusal) {
            tracing::warn!(region = self.lane.region().name, "the marker cannot be written: {cause}");
        }
        Ok(())
    }
}
