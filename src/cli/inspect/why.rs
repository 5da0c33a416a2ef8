//! `pgsqueal why`

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use serde::Serialize;

use super::installation::{Installation, journal_catches_up, open_journal};
use super::key::Key;
use super::print_json;
use super::status::{known, problems};
use crate::batch::{Batch, Commit, Timestamp};
use crate::cli::{ConfigPath, print};
use crate::config::{Config, Region};
use crate::failure::{Failure, Result};
use crate::journal::Reader;
use crate::lsn::Lsn;
use crate::observe::status::{self, Journal, Status};
use crate::ownership::{self, Target};
use crate::postgres::catalog::Fingerprints;
use crate::rules::Owned;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// The key as it is in Redis, with the region's prefix
    key: OsString,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    key: Key<'a>,
    regions: Vec<Finding<'a>>,
    journal: Journal,
    /// The journal lacks the latest commits, most often since no daemon on this host is writing it.
    journal_ended: bool,
}

#[derive(Serialize)]
struct Finding<'a> {
    name: &'a str,
    owners: Vec<Owner>,
    last: Option<Invalidation>,
    /// How far the region has got with `last`.
    progress: Option<Progress>,
    /// What keeps the region from being fresh.
    causes: Vec<Failure>,
}

#[derive(Serialize)]
struct Owner {
    table: String,
    rule: String,
    prefix: String,
    /// `never_purge` exempts the key, so only commits that name it delete it.
    never_purged: bool,
}

#[derive(Serialize)]
struct Invalidation {
    lsn: Lsn,
    at: String,
    table: String,
    /// The cause, if it was a purge.
    purge: Option<String>,
    #[serde(skip)]
    time: Timestamp,
    /// The watermark that covers it.
    #[serde(skip)]
    horizon: Lsn,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Progress {
    Pending,
    Deleted,
    Swept,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Arc::new(Config::load(&args.config.path)?);
    let key = args.key.as_bytes();
    let Installation { mut status, checkpoint } = Installation::read(&config).await?;
    let fingerprints = checkpoint.map(|checkpoint| checkpoint.fingerprints).unwrap_or_default();
    let findings = config.regions.iter().map(|region| {
        let owners = owners(&config, region, &fingerprints, key);
        Finding { name: &region.name, owners, last: None, progress: None, causes: Vec::new() }
    });
    let mut regions: Vec<_> = findings.collect();
    let journal_ended = !journal_catches_up(&config, &status).await;
    let searched = open_journal(&config, &status).and_then(|journal| match journal {
        Some(journal) => search(&journal, key, &mut regions),
        None => Ok(()),
    });
    status.journal.trouble = searched.err().or(status.journal.trouble.take());
    regions.iter_mut().for_each(|finding| finding.judge(&status));
    let answer = Answer { key: Key(key), regions, journal_ended, journal: status.journal };
    if args.json {
        return print_json(&answer);
    }
    if answer.regions.iter().any(|finding| !finding.owners.is_empty()) {
        return answer.print();
    }
    print(format_args!("no rule owns {}, so pgsqueal never deletes it", answer.key))?;
    for region in &config.regions {
        let mut prefixed = region.prefixes.iter().map(|prefix| [prefix.as_bytes(), key].concat());
        if let Some(key) = prefixed.find(|key| !owners(&config, region, &fingerprints, key).is_empty()) {
            print(format_args!("  with the prefix of region {}, a rule owns {}", region.name, Key(&key)))?;
        }
    }
    Ok(())
}

fn owners(config: &Config, region: &Region, fingerprints: &Fingerprints, key: &[u8]) -> Vec<Owner> {
    let targets = ownership::targets(config, region);
    let patterns = ownership::patterns(config, &targets, |table, column| fingerprints.types(table, column));
    let owning = patterns.into_iter().filter(|(_, pattern)| pattern.owns(key));
    let owners = owning.map(|(Target { table, rule, prefix, .. }, pattern)| Owner {
        table: table.clone(),
        rule: rule.clone(),
        prefix: prefix.clone(),
        never_purged: !Owned::new(vec![pattern], &region.never_purge).owns(key),
    });
    owners.collect()
}

/// Finds each region's last invalidation of the key, in one pass from the journal's end.
fn search(journal: &Reader, key: &[u8], findings: &mut [Finding]) -> Result<()> {
    let owners = findings.iter().flat_map(|finding| &finding.owners);
    let mut needles: Vec<_> =
        owners.flat_map(|owner| [owner.unprefixed(key).to_vec(), owner.rule.clone().into()]).collect();
    needles.sort();
    needles.dedup();
    if needles.is_empty() {
        return Ok(());
    }
    journal.search(&needles.iter().map(Vec::as_slice).collect::<Vec<_>>(), |entry| {
        for finding in findings.iter_mut().filter(|finding| finding.last.is_none()) {
            finding.last = finding.last_in(&entry.batch, key);
        }
        findings.iter().all(|finding| finding.last.is_some() || finding.owners.is_empty()).then_some(())
    })?;
    for purge in journal.catalog_purges()? {
        for finding in findings.iter_mut() {
            let later = finding.last.as_ref().is_none_or(|last| last.lsn < purge.noticed.lsn);
            if later && finding.purgers().any(|owner| owner.table == purge.table) {
                // No commit need follow the position at which it was noticed.
                let found = Invalidation::new(purge.noticed, &purge.table, Some(&purge.cause));
                finding.last = Some(Invalidation { horizon: purge.noticed.lsn, ..found });
            }
        }
    }
    Ok(())
}

impl Owner {
    fn unprefixed<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        &key[self.prefix.len()..]
    }
}

impl Invalidation {
    fn new(Commit { lsn, time }: Commit, table: &str, purge: Option<&str>) -> Self {
        let (table, purge) = (table.to_owned(), purge.map(str::to_owned));
        Self { lsn, at: status::timestamp(time.into()), table, purge, time, horizon: lsn.next() }
    }
}

impl Finding<'_> {
    fn purgers(&self) -> impl Iterator<Item = &Owner> {
        self.owners.iter().filter(|owner| !owner.never_purged)
    }

    fn last_in(&self, batch: &Batch, key: &[u8]) -> Option<Invalidation> {
        let ours = |bytes: &[u8]| self.owners.iter().any(|owner| owner.unprefixed(key) == bytes);
        let delete = batch.keys().filter(|found| ours(found.bytes) && found.source.applies_to(self.name)).last();
        let mut purges = batch.purges().iter();
        let purge = purges.rfind(|purge| self.purgers().any(|it| it.table == purge.table && it.rule == purge.rule));
        let delete = delete.map(|found| Invalidation::new(found.commit, &found.source.table, None));
        let purge = purge.map(|purge| Invalidation::new(purge.commit, &purge.table, Some(&purge.cause)));
        purge.into_iter().chain(delete).max_by_key(|found| found.lsn)
    }

    fn judge(&mut self, status: &Status) {
        self.causes.clone_from(&status.causes);
        let Some(region) = status.regions.iter().find(|region| region.name == self.name) else { return };
        self.causes.extend_from_slice(&region.causes);
        self.progress = self.last.as_ref().map(|last| {
            let passed = |position: Option<Lsn>| position >= Some(last.horizon);
            if last.purge.is_some() && region.purge_owed {
                Progress::Pending
            } else if passed(region.swept) {
                Progress::Swept
            } else if passed(region.deleted) {
                Progress::Deleted
            } else {
                Progress::Pending
            }
        });
    }
}

impl Answer<'_> {
    fn print(&self) -> Result<()> {
        print(&self.key)?;
        problems(self.journal.trouble.as_slice())?;
        if let Some(end) = self.journal.to.filter(|_| self.journal_ended) {
            print(format_args!("  note      this host's journal ends at {end}; later commits do not show"))?;
        }
        for finding in &self.regions {
            print(format_args!("\nregion {}", finding.name))?;
            if finding.owners.is_empty() {
                print("  no rule owns it here")?;
                continue;
            }
            for Owner { table, rule, never_purged, .. } in &finding.owners {
                let exempt = if *never_purged { " (never_purge exempts it from purges)" } else { "" };
                print(format_args!("  rule      {rule} of {table}{exempt}"))?;
            }
            print(format_args!("  last      {}", self.history(finding)))?;
            match finding.progress {
                Some(Progress::Pending) => print("  progress  NOT YET deleted here")?,
                Some(Progress::Deleted) => print("  progress  deleted; the sweep is still to come")?,
                Some(Progress::Swept) => print("  progress  deleted and swept")?,
                None => {}
            }
            problems(&finding.causes)?;
        }
        Ok(())
    }

    fn history(&self, finding: &Finding) -> String {
        match (&finding.last, self.journal.from) {
            (Some(Invalidation { lsn, at, table, purge, time, .. }), _) => {
                let what =
                    purge.as_ref().map_or_else(|| format!("a commit to {table}"), |cause| format!("a purge ({cause})"));
                format!("{what} at {lsn}, {at}, {} ago", status::rounded(Timestamp::now().since(*time)))
            }
            (None, _) if self.journal.trouble.is_some() => "unknown: the journal has a problem".to_owned(),
            (None, Some(from)) => {
                format!("no commit has named it since {from} ({})", known(self.journal.oldest_at.as_ref()))
            }
            (None, None) => "unknown: this host has no journal, so ask on the active instance's".to_owned(),
        }
    }
}
