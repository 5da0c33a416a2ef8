//! What `replay` and `purge` share: the regions and tables that they work on, their purges, and their report.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::join_all;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use crate::cli::{ConfigPath, print};
use crate::config::{Config, Region};
use crate::failure::{Failure, Result};
use crate::ownership::{self, OUTBOX, Target};
use crate::postgres::catalog::Catalog;
use crate::postgres::checkpoint::Checkpoint;
use crate::purge;
use crate::region::{Link, PurgeProgress};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigPath,
    /// Only this table's keys; can be repeated
    #[arg(long = "table", id = "table", value_name = "TABLE")]
    tables: Vec<String>,
    /// Only this region; can be repeated
    #[arg(long = "region", value_name = "REGION")]
    regions: Vec<String>,
    /// Count the keys and delete nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
pub struct Counts {
    /// Keys from the journal.
    pub sent: u64,
    /// Those of them that were in the cache.
    pub removed: u64,
    pub purged: u64,
}

pub struct Scope {
    pub config: Config,
    pub dry_run: bool,
    json: bool,
    /// Empty is all.
    tables: Vec<String>,
    regions: Vec<String>,
    bars: MultiProgress,
}

impl Scope {
    pub fn new(Options { config, tables, regions, dry_run, json }: Options) -> Result<Self> {
        let config = Config::load(&config.path)?;
        let canonical = |name: String| Ok(if name == OUTBOX { name } else { config.table(&name)?.name.to_string() });
        let tables = tables.into_iter().map(canonical).collect::<Result<_>>()?;
        regions.iter().try_for_each(|name| config.region(name).map(drop))?;
        Ok(Self { config, dry_run, json, tables, regions, bars: MultiProgress::new() })
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.config.regions.iter().filter(|region| self.regions.is_empty() || self.regions.contains(&region.name))
    }

    pub fn has_table(&self, table: &str) -> bool {
        self.tables.is_empty() || self.tables.iter().any(|name| name == table)
    }

    /// Drawn only on a terminal.
    pub fn bar(&self, region: &Region, doing: &str, length: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {eta}");
        let bar = ProgressBar::new(length).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.bars.add(bar.with_prefix(format!("{}: {doing}", region.name)).with_finish(ProgressFinish::AndClear))
    }

    /// Purges those of the region's targets that `pick` accepts. Returns the number of keys.
    pub async fn purge(&self, region: &Region, pick: impl Fn(&Target) -> bool) -> Result<u64> {
        let config = &self.config;
        let mut targets = ownership::targets(config, region);
        targets.retain(|target| self.has_table(&target.table) && pick(target));
        if targets.is_empty() {
            return Ok(0);
        }
        // The columns' types decide which keys are ours, so a purge needs the database.
        let sql = config.postgres.address.primary().await?;
        let stored = Checkpoint::read(&sql, &config.postgres.slot).await?;
        let mut fingerprints = stored.map(|checkpoint| checkpoint.fingerprints).unwrap_or_default();
        fingerprints.advance(&sql, config, &Catalog::load(&sql, config).await?).await?;
        drop(sql);
        let owned = ownership::owned(config, region, &targets, |table, column| fingerprints.types(table, column));

        let keys = Link::connect(&region.address).await?.primaries().await?.iter().map(|primary| primary.keys).sum();
        let (bar, purged) = (self.bar(region, "purging", keys), AtomicU64::new(0));
        let progress = |step: PurgeProgress| {
            bar.inc(step.scanned);
            purged.fetch_add(step.removed, Ordering::Relaxed);
        };
        let pass = async || {
            bar.reset();
            purge::pass(config, region, &owned, self.dry_run, &progress).await
        };
        purge::with_sweep(config.delivery.sweep_after.filter(|_| !self.dry_run), pass, drop).await?;
        Ok(purged.into_inner())
    }

    /// Does `work` in all the regions at once, and prints their counts below `heading`. `facts` says the same in JSON.
    pub async fn in_each_region(
        &self,
        heading: &str,
        mut facts: serde_json::Value,
        work: impl AsyncFn(&Region) -> Result<Counts>,
    ) -> Result<()> {
        let outcomes = join_all(self.regions().map(async |region| (&region.name, work(region).await))).await;
        if self.json {
            let regions = outcomes.iter().map(|(name, outcome)| match outcome {
                Ok(Counts { sent, removed, purged }) => {
                    json!({ "name": name, "sent": sent, "removed": removed, "purged": purged })
                }
                Err(failure) => json!({ "name": name, "error": failure }),
            });
            (facts["dry_run"], facts["regions"]) = (self.dry_run.into(), regions.collect());
            print(facts)?;
        } else {
            print(heading)?;
            for (name, outcome) in &outcomes {
                print(format_args!(
                    "{name}: {}",
                    outcome.as_ref().map_or_else(|_| "failed".into(), |counts| self.describe(counts))
                ))?;
            }
        }
        let mut failures = outcomes
            .into_iter()
            .filter_map(|(name, outcome)| Some(outcome.err()?.about(format_args!("region {name}"))));
        let first = failures.next().map(|first| {
            failures.fold(first, |all, next| Failure { cause: format!("{}\n{}", all.cause, next.cause), ..all })
        });
        first.map_or(Ok(()), Err)
    }

    fn describe(&self, &Counts { sent, removed, purged }: &Counts) -> String {
        let (deleted, purged_keys) = match self.dry_run {
            true => (format!("would delete {sent} keys"), format!("would purge {purged} keys")),
            false => (format!("deleted {sent} keys, of which {removed} were cached"), format!("purged {purged} keys")),
        };
        match (sent, purged) {
            (0, 0) => "0 keys".to_owned(),
            (0, _) => purged_keys,
            (_, 0) => deleted,
            _ => format!("{deleted}; {purged_keys}"),
        }
    }
}
