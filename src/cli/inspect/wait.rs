//! `pgsqueal wait`

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::daemon::Daemon;
use super::print_json;
use crate::cli::{ConfigPath, print};
use crate::config::Config;
use crate::failure::{Failure, Kind, Result};
use crate::lsn::Lsn;
use crate::observe::markers::{self, Markers};
use crate::observe::status::Phase;
use crate::observe::wait::{Unmet, parse_timeout};
use crate::postgres::catalog::Catalog;
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::connect::Sql;
use crate::postgres::server::{self, Facts};

/// After this long the active instance is looked for again, since another can take over.
const ROUND: Duration = Duration::from_secs(1);
/// The markers will do if the daemon is slower than this.
const PATIENCE: Duration = Duration::from_millis(500);
const LOOK_AGAIN: Duration = Duration::from_millis(200);
const SEE_STATUS: &str = "see with `pgsqueal status` that a daemon is streaming";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// A WAL position taken after the commit [default: the primary's insert position]
    #[arg(long)]
    lsn: Option<Lsn>,
    /// Wait for this region only
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// Fail after this long
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_timeout)]
    timeout: Duration,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let config = Arc::new(Config::load(&args.config.path)?);
    let only = args.region.as_deref();
    only.map(|name| config.region(name)).transpose()?;
    let sql = config.postgres.address.primary().await?;
    let timed_out = format!("timed out after {}", humantime::format_duration(args.timeout));
    while args.lsn.is_none()
        && let Some(change) = unnoticed_change(&sql, &config).await?
    {
        if started.elapsed() >= args.timeout {
            return Err(change.about(timed_out).fix(SEE_STATUS));
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    // Taken after any purge was recorded, so `deleted` passes it only once that purge is done.
    let facts = Facts::read(&sql).await?;
    let lsn = args.lsn.unwrap_or(facts.inserted);
    if lsn > facts.inserted {
        return Err(Failure::refused(format!("{lsn} is in the future: the WAL ends at {}", facts.inserted))
            .fix("take the position from this primary, with SELECT pg_current_wal_insert_lsn()"));
    }
    server::flush_up_to(&sql, lsn).await?;

    let markers = Markers::new(config.clone(), facts.system_id);
    loop {
        let round = args.timeout.saturating_sub(started.elapsed()).min(ROUND);
        let daemon = Daemon::find(&config, Some(facts.system_id), PATIENCE).await;
        let answer = match daemon.filter(|daemon| daemon.status.role == Phase::Active) {
            Some(daemon) => daemon.wait(only, lsn, round).await,
            None => None,
        };
        let outcome = match answer {
            Some(outcome) => outcome,
            None => watch_markers(&markers, &sql, only, lsn, round).await,
        };
        match outcome {
            Ok(()) => break,
            Err(Unmet::Blind(failure)) => return Err(failure),
            Err(Unmet::Behind(failure)) if started.elapsed() >= args.timeout => return Err(failure.about(timed_out)),
            Err(Unmet::Behind(_)) => {}
        }
    }
    let waited = started.elapsed().as_millis();
    if args.json {
        return print_json(&serde_json::json!({ "lsn": lsn, "waited_seconds": waited as f64 / 1000.0 }));
    }
    print(format_args!("deleted up to {lsn} after {waited} ms"))
}

/// A migration that sends no row event has no position until the daemon's next look at the catalog.
async fn unnoticed_change(sql: &Sql, config: &Config) -> Result<Option<Failure>> {
    let mut fingerprints = Checkpoint::require(sql, &config.postgres.slot).await?.fingerprints;
    let catalog = Catalog::load(sql, config).await?;
    if let Some(fault) = catalog.faults().iter().find(|fault| fault.is_blind()) {
        return Err(Failure { kind: Kind::Refused, ..fault.failure.clone() });
    }
    let purges = fingerprints.advance(sql, config, &catalog).await?;
    Ok(purges.first().map(|(_, cause)| Failure::passing(cause).about("the daemon has yet to notice a change")))
}

async fn watch_markers(
    markers: &Markers,
    sql: &Sql,
    only: Option<&str>,
    lsn: Lsn,
    limit: Duration,
) -> Result<(), Unmet> {
    let started = Instant::now();
    let deleted = loop {
        match markers.passed(only, lsn).await {
            Err(Unmet::Behind(_)) if started.elapsed() < limit => tokio::time::sleep(markers::POLL).await,
            Err(Unmet::Behind(failure)) if failure.fix.is_none() => {
                return Err(Unmet::Behind(failure.fix(SEE_STATUS)));
            }
            outcome => break outcome?,
        }
    };
    // A marker beyond the end of the WAL is from before a restore, and says nothing of the new commits.
    let ahead = || Failure::passing("a marker is ahead of the database, which has gone back in time");
    let failure = match Facts::read(sql).await {
        Ok(facts) if deleted <= facts.inserted => return Ok(()),
        Ok(_) => ahead().fix("`pgsqueal run` notices that and purges"),
        Err(failure) => failure,
    };
    tokio::time::sleep(limit.saturating_sub(started.elapsed())).await;
    Err(Unmet::Behind(failure))
}
