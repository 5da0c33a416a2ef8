//! `pgsqueal status`

use std::fmt::Display;
use std::sync::Arc;

use bytesize::ByteSize;

use super::installation::Installation;
use super::print_json;
use crate::cli::{ConfigPath, print};
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::observe::status::{Region, Status};

const INCIDENTS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Print the document that /status serves
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Arc::new(Config::load(&args.config.path)?);
    let status = Installation::read(&config).await?.status;
    if args.json {
        return print_json(&status);
    }
    overview(&status)?;
    status.regions.iter().try_for_each(region)?;
    if !status.incidents.is_empty() {
        print("\nlatest incidents")?;
    }
    status.incidents.iter().take(INCIDENTS_SHOWN).try_for_each(|incident| {
        let place = incident.region.as_ref().map(|region| format!(" in {region}")).unwrap_or_default();
        print(format_args!("  {}  {}{place}: {}", incident.at, incident.kind.name(), incident.cause))
    })
}

fn overview(status: &Status) -> Result<()> {
    let (postgres, journal) = (&status.postgres, &status.journal);
    row("daemon", status.role.describe())?;
    problems(&status.causes)?;
    row("primary", format_args!("{}, WAL flushed to {}", postgres.address, known(postgres.flushed)))?;
    let (confirmed, retained) = (known(postgres.confirmed), known(postgres.retained_wal_bytes.map(ByteSize)));
    row("slot", format_args!("{}, confirmed to {confirmed}, retains {retained} of WAL", postgres.slot))?;
    if postgres.counted_as_synchronous {
        problems(&[Failure::passing("synchronous_standby_names matches the daemon").fix("run `pgsqueal check`")])?;
    }
    match journal.from.zip(journal.to) {
        Some((from, to)) => row("replay", format_args!("from {from} ({}) to {to}", known(journal.oldest_at.as_ref()))),
        None => row("replay", "nothing is recorded on this host"),
    }?;
    row("journal", format_args!("{} of {}", ByteSize(journal.bytes), ByteSize(journal.max_bytes)))?;
    problems(journal.trouble.as_slice())
}

fn region(region: &Region) -> Result<()> {
    print(format_args!("\nregion {}: {}", region.name, if region.fresh { "fresh" } else { "NOT FRESH" }))?;
    problems(&region.causes)?;
    row("  redis", &region.address)?;
    let lag = known(region.lag_seconds.map(|seconds| format!("{seconds:.1} s")));
    row("  lag", format_args!("{lag}, {} of WAL", known(region.lag_bytes.map(ByteSize))))?;
    row("  position", format_args!("deleted to {}, swept to {}", known(region.deleted), known(region.swept)))?;
    if let Some(counts) = &region.counts {
        let (sent, removed, swept) = (counts.keys_sent, counts.keys_removed, counts.keys_removed_by_sweep);
        let purged = counts.keys_purged;
        row("  keys", format_args!("{sent} sent, {removed} removed ({swept} by the sweep), {purged} purged"))?;
    }
    row("  marker", known(region.marker.as_ref()))
}

fn row(name: &str, value: impl Display) -> Result<()> {
    print(format_args!("{name:12}{value}"))
}

pub fn problems(failures: &[Failure]) -> Result<()> {
    failures.iter().try_for_each(|failure| row("  problem", failure.to_string().replace('\n', "\n          ")))
}

pub fn known(value: Option<impl Display>) -> String {
    value.map_or_else(|| "unknown".to_owned(), |value| value.to_string())
}
