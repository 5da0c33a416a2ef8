//! `/wait`: read-your-writes.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::board::View;
use super::routes::Site;
use super::status::Phase;
use super::{RegionBoard, markers, report};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;

/// The longest that one request waits.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(60);
/// A position that is already flushed arrives within this time, at no cost to PostgreSQL.
const BEFORE_ASKING: Duration = Duration::from_millis(2);
/// How soon a waiter notices a change of role or coverage, and asks for a flush again.
const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// Even with no time to wait, the markers get this long to be read once.
const ONE_LOOK: Duration = Duration::from_millis(500);

/// Why a position has not been reached.
pub enum Unmet {
    /// Some table's changes are missed, so no position means anything.
    Blind(Failure),
    Behind(Failure),
}

impl Unmet {
    pub(super) fn behind(region: &str, deleted: Lsn, lsn: Lsn, trouble: Option<Failure>) -> Self {
        let position = format!("region {region} has deleted up to {deleted}, not yet {lsn}");
        Self::Behind(trouble.map_or_else(|| Failure::passing(&position), |trouble| trouble.about(&position)))
    }
}

/// A duration such as `500ms`, or a number of seconds.
pub fn parse_timeout(text: &str) -> Result<Duration> {
    let plain = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    plain.or(humantime::parse_duration(text).ok()).ok_or_else(|| Failure::usage("a timeout looks like 500ms or 5s"))
}

/// Returns once the region, or every region, has deleted up to `lsn`.
pub(super) async fn until_deleted(site: &Site, only: Option<&str>, lsn: Lsn, timeout: Duration) -> Result<(), Unmet> {
    let started = Instant::now();
    let deadline = started + timeout;
    let mut ask_at = started + BEFORE_ASKING;
    let mut unmet = Unmet::Behind(Failure::passing("Redis did not answer"));
    loop {
        if Instant::now() >= ask_at {
            site.board.want(lsn);
            ask_at = Instant::now() + LOOK_AGAIN;
        }
        let view = site.board.view();
        let mut lagging = None;
        if let Some(markers) = site.markers(&view) {
            match timeout_at(deadline.max(started + ONE_LOOK), markers.passed(only, lsn)).await {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(cause)) => unmet = cause,
                Err(_) => {}
            }
        } else if let Some(failure) = view.blind() {
            unmet = Unmet::Blind(failure.clone());
        } else if view.phase != Phase::Active {
            // The database may come back with other positions than those we know.
            unmet = Unmet::Behind(report::not_ready(&view).unwrap_or_else(|| Failure::passing(view.phase.describe())));
        } else {
            let Some(region) = furthest_behind(&view, only, lsn)? else { return Ok(()) };
            unmet = Unmet::behind(region.name(), region.deleted(), lsn, obstacle(region));
            lagging = Some(region);
        }
        if matches!(unmet, Unmet::Blind(_)) || Instant::now() >= deadline {
            return Err(unmet);
        }
        match lagging {
            Some(region) => _ = timeout_at(deadline.min(ask_at), region.reach(lsn)).await,
            None => sleep(markers::POLL).await,
        }
    }
}

fn furthest_behind<'v>(view: &'v View, only: Option<&str>, lsn: Lsn) -> Result<Option<&'v RegionBoard>, Unmet> {
    if let Some(name) = only {
        // A reload can take the region away from under a waiter.
        view.config.region(name).map_err(Unmet::Behind)?;
    }
    let chosen = view.regions.values().filter(|region| only.is_none_or(|only| only == region.name()));
    Ok(chosen.min_by_key(|region| region.deleted()).filter(|region| region.deleted() < lsn).map(|region| &**region))
}

fn obstacle(region: &RegionBoard) -> Option<Failure> {
    let state = region.settled();
    let purge = || state.purge_owed.as_ref().map(|cause| Failure::passing(cause).about("a purge is owed"));
    state.redis.failure().or(state.replicas.failure()).cloned().or_else(purge)
}
