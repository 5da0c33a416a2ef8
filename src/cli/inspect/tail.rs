//! `pgsqueal tail`

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::key::Key;
use super::print_json;
use crate::batch::{Batch, Commit};
use crate::cli::{ConfigPath, print};
use crate::config::Config;
use crate::daemon::decode::{Decoder, Next};
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::observe::Board;
use crate::observe::status::timestamp;
use crate::postgres::catalog::Catalog;
use crate::postgres::connect::Sql;
use crate::postgres::replication::{Changes, Event};
use crate::postgres::server::{self, Facts};
use crate::postgres::slot;

const TICK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Print only this table's keys
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Print only this region's keys
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// Print a line of JSON for each key
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Arc::new(Config::load(&args.config.path)?);
    let printer = Printer::new(&config, &args)?;
    let sql = config.postgres.address.primary().await?;
    let facts = Facts::read(&sql).await?;
    facts.require_logical_decoding()?;
    let catalog = Catalog::load(&sql, &config).await?;
    if catalog.publication_oid().is_none() {
        let cause = format!("there is no publication {}", config.postgres.publication);
        return Err(Failure::refused(cause).fix("run `pgsqueal setup`"));
    }
    for fault in catalog.faults() {
        tracing::warn!(fix = fault.failure.fix, "{}", fault.failure.cause);
    }
    let mut changes = open(&sql, &facts, &config).await?;
    tracing::info!("watching for commits; nothing is deleted");

    let mut decoder = Decoder::new(config.clone(), Board::new(config.clone()), Arc::new(catalog), Lsn::ZERO);
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut confirmed = facts.flushed;
    loop {
        while let Some(event) = changes.event()? {
            let mut catalog_is_old = false;
            match event {
                Event::Message(bytes, _) => match decoder.decode(bytes)? {
                    Next::Continue => {}
                    Next::Take => printer.print(&decoder.take().batch)?,
                    Next::Identify(relation) => catalog_is_old = decoder.identify(&sql, relation).await?,
                    Next::Altered => catalog_is_old = true,
                },
                Event::Keepalive { position, wants_reply } => {
                    decoder.reach(position);
                    if wants_reply {
                        changes.acknowledge(position, false).await?;
                    }
                }
                Event::End | Event::Nothing => {}
            }
            if catalog_is_old {
                decoder.set_catalog(&Arc::new(Catalog::load(&sql, &config).await?));
            }
        }
        printer.print(&decoder.take().batch)?;
        tokio::select! {
            read = changes.fill() => drop(read?),
            _ = ticks.tick() => release_wal(&mut changes, &sql, &config, decoder.received(), &mut confirmed).await?,
        }
    }
}

/// The slot is temporary, so it goes with the connection however this process ends.
async fn open(sql: &Sql, facts: &Facts, config: &Config) -> Result<Changes> {
    let mut changes = Changes::for_streaming(sql.server(), facts, &config.postgres.publication).await?;
    let pid = changes.backend_pid();
    let name = format!("pgsqueal_tail_{pid}");
    let explain_delay = async {
        sleep(TICK).await;
        if let Ok(Some(blocker)) = slot::blockers(sql, pid).await {
            tracing::warn!(fix = blocker.fix, "{}", blocker.cause);
        }
        std::future::pending().await
    };
    tokio::select! {
        created = changes.create_temporary_slot(&name) => created?,
        () = explain_delay => {}
    }
    changes.stream(&name, Lsn::ZERO).await?;
    Ok(changes)
}

/// Confirms what has been printed, unless that would make us a synchronous standby that commits wait for.
async fn release_wal(
    changes: &mut Changes,
    sql: &Sql,
    config: &Config,
    received: Lsn,
    confirmed: &mut Lsn,
) -> Result<()> {
    let facts = Facts::read(sql).await?;
    if !server::counts_as_synchronous(&facts.synchronous_standby_names, sql.server().application_name()) {
        *confirmed = received.max(*confirmed);
        return changes.confirm(received, false).await;
    }
    if facts.flushed.since(*confirmed) > config.postgres.max_held_wal {
        return Err(Failure::refused("tail holds more than max_held_wal, since synchronous_standby_names matches it")
            .fix("name the real standbys in that setting, or run tail again"));
    }
    changes.acknowledge(received, false).await
}

struct Printer<'a> {
    /// The regions that use each prefix.
    prefixes: BTreeMap<&'a str, Vec<&'a str>>,
    region_count: usize,
    table: Option<String>,
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    lsn: Lsn,
    at: String,
    table: &'a str,
    #[serde(flatten)]
    work: Work<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Work<'a> {
    Delete {
        #[serde(flatten)]
        key: Key<'a>,
        regions: Vec<&'a str>,
    },
    Purge {
        purge: &'a str,
        cause: &'a str,
    },
}

impl<'a> Printer<'a> {
    fn new(config: &'a Config, args: &Args) -> Result<Self> {
        let regions = match &args.region {
            Some(name) => std::slice::from_ref(config.region(name)?),
            None => &config.regions,
        };
        let mut prefixes = BTreeMap::<_, Vec<_>>::new();
        for region in regions {
            region.prefixes.iter().for_each(|prefix| prefixes.entry(&**prefix).or_default().push(&*region.name));
        }
        let table = args.table.as_ref().map(|name| config.table(name)).transpose()?;
        let table = table.map(|table| table.name.to_string());
        Ok(Self { prefixes, region_count: regions.len(), table, json: args.json })
    }

    fn print(&self, batch: &Batch) -> Result<()> {
        let mut purges = batch.purges().iter().peekable();
        let mut purges_before = |lsn| {
            std::iter::from_fn(|| purges.next_if(|purge| purge.commit.lsn < lsn))
                .try_for_each(|it| self.line(it.commit, &it.table, Work::Purge { purge: &it.rule, cause: &it.cause }))
        };
        for key in batch.keys() {
            purges_before(key.commit.lsn)?;
            for (prefix, regions) in &self.prefixes {
                let regions: Vec<_> = regions.iter().copied().filter(|name| key.source.applies_to(name)).collect();
                if !regions.is_empty() {
                    let name = [prefix.as_bytes(), key.bytes].concat();
                    self.line(key.commit, &key.source.table, Work::Delete { key: Key(&name), regions })?;
                }
            }
        }
        purges_before(Lsn::MAX)
    }

    fn line(&self, Commit { lsn, time }: Commit, table: &str, work: Work) -> Result<()> {
        if self.table.as_ref().is_some_and(|only| only != table) {
            return Ok(());
        }
        let at = timestamp(time.into());
        if self.json {
            return print_json(&Line { lsn, at, table, work });
        }
        let work = match work {
            Work::Delete { key, regions } if regions.len() == self.region_count => key.to_string(),
            Work::Delete { key, regions } => format!("{key}  (in {})", regions.join(", ")),
            Work::Purge { purge, cause } => format!("purge {purge}  ({cause})"),
        };
        print(format_args!("{at}  {lsn}  {table}  {work}"))
    }
}
