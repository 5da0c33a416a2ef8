//! A purge and its sweep, for the daemon and for the commands.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use crate::config::{Config, Region};
use crate::failure::Result;
use crate::region::{Link, PurgeProgress};
use crate::rules::Owned;

/// One pass over a region, on a connection of its own.
pub async fn pass(
    config: &Config,
    region: &Region,
    owned: &Owned,
    dry_run: bool,
    progress: &(dyn Fn(PurgeProgress) + Sync),
) -> Result<u64> {
    let link = Link::connect(&region.address).await?;
    link.purge(&owned.glob(), &|key| owned.owns(key), config.delivery.purge_rate, dry_run, progress).await
}

/// Makes a `pass` now and one after `sweep_after`, and returns the outcome of the second. That one is its own sweep, so
/// a first that is not through by then is cut off; one that is goes to `first`.
pub async fn with_sweep<T>(sweep_after: Option<Duration>, pass: impl AsyncFn() -> T, first: impl FnOnce(T)) -> T {
    if let Some(sweep_after) = sweep_after {
        let ripe_at = Instant::now() + sweep_after;
        if let Ok(outcome) = timeout_at(ripe_at, pass()).await {
            first(outcome);
        }
        sleep_until(ripe_at).await;
    }
    pass().await
}
