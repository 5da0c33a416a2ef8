//! The start of a term: finds gaps, records the purges that they call for, and gets a working slot.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::time::timeout;

use super::gaps::Evidence;
use super::watch;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::journal;
use crate::lsn::Lsn;
use crate::observe::{Board, Incident, Role};
use crate::ownership;
use crate::postgres::catalog::Catalog;
use crate::postgres::checkpoint::{self, Checkpoint, OwedPurge, TargetRecord};
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server::Facts;
use crate::postgres::slot::{self, Slot};

pub struct Recovered {
    pub facts: Facts,
    /// As the table holds it. The stream starts at its `confirmed`.
    pub checkpoint: Checkpoint,
    /// The journal's record is this database's history up to here.
    pub trusted: Lsn,
    pub catalog: Catalog,
    /// The tables with rules that are new, whose keys the journal's earlier record lacks, each with the cause.
    pub new_rules: BTreeMap<String, String>,
}

/// A gap that the last term came upon.
pub enum Finding {
    /// The stream is stuck on this failure.
    Undecodable(Failure),
    /// A marker has seen a later checkpoint than the table holds.
    Restored,
}

/// `sql` holds the lock.
pub async fn recover(sql: &Sql, config: &Config, board: &Board, finding: Option<&Finding>) -> Result<Recovered> {
    let name = &config.postgres.slot;
    let stored = &mut Checkpoint::require(sql, name).await?;
    slot::release(sql, name).await?;
    slot::release(sql, &slot::copy_name(name)).await?;
    let slot = Slot::read(sql, name).await?;
    let facts = Facts::read(sql).await?;
    facts.require_logical_decoding()?;
    board.set_system_id(facts.system_id);
    let catalog = Catalog::load(sql, config).await?;
    if catalog.publication_oid().is_none() {
        board.set_uncovered(watch::uncovered(config, &catalog));
        // No stream can get past this point of the WAL, so the slot would hold it for nothing.
        if slot.is_some_and(|slot| !slot.invalidated) {
            slot::advance(sql, name, facts.flushed).await?;
        }
        let cause = format!("the publication {} does not exist", config.postgres.publication);
        return Err(Failure::passing(cause).fix("run `pgsqueal setup`"));
    }

    let same_history = stored.system_id == facts.system_id && stored.confirmed <= facts.inserted;
    let trusted = if same_history { stored.confirmed } else { Lsn::ZERO };
    let republished = stored.fingerprints.publication_oid().is_some_and(|oid| Some(oid) != catalog.publication_oid());
    let unusable = match (&slot, finding) {
        (None, _) => Some(format!("the slot {name} is missing")),
        (Some(slot), _) if slot.invalidated => Some(format!("the slot {name} was invalidated")),
        _ if republished && same_history => Some("the publication was dropped and made again".to_owned()),
        (_, Some(Finding::Undecodable(failure))) => {
            Some(format!("PostgreSQL cannot decode its WAL: {}", failure.cause))
        }
        _ => None,
    };
    let mut start = slot.as_ref().and_then(|slot| slot.confirmed).unwrap_or_default();
    let journal = journal_state(config, &facts).await;
    let evidence = Evidence {
        stored,
        facts: &facts,
        same_history,
        slot_position: start,
        unusable: unusable.as_deref(),
        journal,
        marker_is_ahead: matches!(finding, Some(Finding::Restored)),
        crashed: checkpoint::has_crashed(sql, name).await?,
        on_failover: &config.postgres.on_failover,
    };
    let (gap, continues) = (evidence.gap(), evidence.continues_after_failover());

    let journal_trusted = match journal {
        Some((counter, _)) if counter < stored.gap_counter => Lsn::ZERO,
        // Falling short by one byte leaves a hole, which no replay crosses.
        _ if gap.is_some() => Lsn(trusted.0.saturating_sub(1)),
        _ => trusted,
    };

    let mut next = stored.clone();
    let new_rules = reconcile(&mut next, config, board, trusted);
    if let Some(cause) = &gap {
        // A retry finds the same gap again, until there is a working slot.
        let reported = stored.regions.values().any(|region| region.owed().is_some_and(|owed| owed.cause == *cause));
        if !reported || slot.is_some() {
            board.incident(Incident::Gap, None, cause);
        }
        owe_everything(&mut next, cause, trusted);
        next.gap_counter = checkpoint::next_counter(stored.counter);
    }
    if unusable.is_some() {
        save(&mut next, stored, sql, name).await?;
        if slot.is_some() {
            slot::drop(sql, name).await?;
        }
        start = create_slot(sql, name, &facts, board).await?;
    }
    (next.system_id, next.timeline, next.confirmed) = (facts.system_id, facts.timeline, start.max(trusted));
    if gap.is_some() {
        next.swept.values_mut().for_each(|swept| *swept = next.confirmed);
        // The purge covers whatever has changed in the catalog.
        next.fingerprints.advance(sql, config, &catalog).await?;
    }
    save(&mut next, stored, sql, name).await?;
    checkpoint::note_uptime(sql, name).await?;
    if gap.is_none() && !continues {
        next.regions.values_mut().for_each(|region| _ = region.unverified_since.get_or_insert(stored.counter));
    }
    Ok(Recovered { facts, checkpoint: next, trusted: journal_trusted, catalog, new_rules })
}

async fn save(next: &mut Checkpoint, stored: &mut Checkpoint, sql: &Sql, slot: &str) -> Result<()> {
    if next != stored {
        // A marker that a restore left ahead must still be seen as ahead after this write.
        for region in
            next.regions.values_mut().filter(|region| !region.servers.is_empty() && next.timeline == stored.timeline)
        {
            region.unverified_since.get_or_insert(stored.counter);
        }
        next.replace(stored, sql, slot).await?;
        stored.clone_from(next);
    }
    Ok(())
}

/// The counter that the journal saw last and the end of its record, if it is this slot's and can be read.
async fn journal_state(config: &Config, facts: &Facts) -> Option<(u64, Lsn)> {
    let (folder, slot, system_id) = (config.journal.path.clone(), config.postgres.slot.clone(), facts.system_id);
    let read = tokio::task::spawn_blocking(move || {
        let journal = journal::Reader::open_for(&folder, &slot, Some(system_id)).ok()??;
        Some((journal.counter().ok()?, journal.ranges().ok()?.pop().map_or(Lsn::ZERO, |range| range.end)))
    });
    timeout(Duration::from_secs(3), read).await.ok()?.ok()?
}

/// Brings the regions and their targets in line with the configuration. What is new is owed a purge, since no one
/// has deleted its keys so far. Returns the tables with new rules.
fn reconcile(checkpoint: &mut Checkpoint, config: &Config, board: &Board, position: Lsn) -> BTreeMap<String, String> {
    let mut new_rules = BTreeMap::new();
    let (mut records, swept) = (std::mem::take(&mut checkpoint.regions), std::mem::take(&mut checkpoint.swept));
    for region in &config.regions {
        let swept = swept.get(&region.name).copied().unwrap_or(position);
        let known = records.remove(&region.name);
        let is_new = known.is_none();
        let mut record = known.unwrap_or_default();
        let mut known: HashMap<_, _> = record.targets.drain(..).map(|record| (record.target.clone(), record)).collect();
        let mut causes = Vec::new();
        for target in ownership::targets(config, region) {
            record.targets.push(known.remove(&target).unwrap_or_else(|| {
                let cause = match is_new {
                    true => "the region is new".to_owned(),
                    false => format!("rule \"{}\" of {} is new or changed", target.rule, target.table),
                };
                causes.push(cause.clone());
                new_rules.extend((!is_new).then(|| (target.table.clone(), cause.clone())));
                TargetRecord { owed: Some(OwedPurge { cause, since: swept }), ..target.into() }
            }));
        }
        causes.dedup();
        causes.iter().for_each(|cause| board.incident(Incident::Gap, Some(&region.name), cause));
        checkpoint.regions.insert(region.name.clone(), record);
        checkpoint.swept.insert(region.name.clone(), swept);
    }
    new_rules
}

fn owe_everything(checkpoint: &mut Checkpoint, cause: &str, trusted: Lsn) {
    for (name, region) in &mut checkpoint.regions {
        let swept = checkpoint.swept.get(name).map_or(trusted, |&swept| swept.min(trusted));
        // The markers have nothing to add to a purge of everything.
        (region.servers, region.unverified_since) = (Vec::new(), None);
        for target in &mut region.targets {
            let since = target.owed.as_ref().map_or(swept, |owed| owed.since.min(swept));
            (target.owed, target.purged_at) = (Some(OwedPurge { cause: cause.to_owned(), since }), 0);
        }
    }
}

/// Creates the slot on a connection of its own, since that can take long and the lock's must not fall idle.
async fn create_slot(control: &Sql, name: &str, facts: &Facts, board: &Board) -> Result<Lsn> {
    let sql = control.server().sql().await?;
    let pid = timely(sql.query_one("SELECT pg_backend_pid()", &[])).await?.get(0);
    let statement = slot::create_sql(name, facts.version);
    let mut creating = std::pin::pin!(sql.batch_execute(&statement));
    loop {
        match timeout(Duration::from_secs(1), &mut creating).await {
            Ok(created) => break created?,
            Err(_) => board.set_role(Role::Connecting(slot::blockers(control, pid).await?)),
        }
    }
    let confirmed = Slot::read(control, name).await?.and_then(|slot| slot.confirmed);
    confirmed.ok_or_else(|| Failure::passing(format!("the new slot {name} has gone again")))
}
