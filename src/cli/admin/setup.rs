//! `pgsqueal setup`: creates or reconciles the schema, the publication and the slot, in that order.

use std::pin::pin;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::installation::{AS_OWNER, Installation, Record, free_slots, try_replication};
use super::owner::{INSUFFICIENT_PRIVILEGE, Owner};
use super::steps::Steps;
use crate::cli::{ConfigPath, print};
use crate::config::Config;
use crate::failure::{Failure, Kind, Result};
use crate::postgres::catalog::{Catalog, Fingerprints};
use crate::postgres::checkpoint;
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server::Facts;
use crate::postgres::slot;

const LOCK_NOT_AVAILABLE: &str = "55P03";
/// A slot holds WAL while it is being made, so its wait has an end.
const LONGEST_SLOT_WAIT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Print the SQL for a DBA to run, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print what was done as JSON
    #[arg(long, conflicts_with = "dry_run")]
    json: bool,
    #[command(flatten)]
    owner: Owner,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config.path)?;
    let daemon = config.postgres.address.primary().await?;
    let facts = Facts::read(&daemon).await?;
    facts.require_logical_decoding()?;
    let owner = args.owner.connect(&daemon, &facts).await?;
    if !args.dry_run {
        wait_for_other_setups(&daemon).await?;
    }

    let found = Installation::read(&daemon, &owner, &config).await?;
    let mut refusals = found.publication.refusals.clone();
    refusals.extend(try_replication(&daemon).await.err());
    if found.slot.is_none() {
        refusals.extend(free_slots(&daemon).await.err());
    }
    if !args.dry_run {
        refusals.extend(found.missing_privilege(&owner, &facts).await?);
    }
    refuse(refusals)?;
    for lack in (0..config.tables.len()).filter_map(|table| found.catalog.lack_of_later_partitions(table)) {
        tracing::warn!("{lack}");
    }

    let script = found.script(&config, &facts);
    let mut steps = Steps::new(args.json);
    match (script.is_empty(), args.dry_run) {
        (true, true) => print("-- Everything is in place."),
        (false, true) => print(script.join("\n\n")),
        (true, false) => steps.conclude(Ok("Everything is in place; nothing was changed.")),
        (false, false) => {
            let outcome = apply(&found, &daemon, &owner, &config, &facts, &mut steps).await;
            steps.conclude(outcome.map(|()| "Ready for `pgsqueal run`."))
        }
    }
}

/// Two instances that start together may both run `setup`. The lock ends with the session.
async fn wait_for_other_setups(sql: &Sql) -> Result<()> {
    let query = "SELECT pg_try_advisory_lock(hashtextextended('pgsqueal setup', 0))";
    let mut told = false;
    while !timely(sql.query_one(query, &[])).await?.get::<_, bool>(0) {
        if !std::mem::replace(&mut told, true) {
            tracing::info!("waiting for another setup of this database to end");
        }
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Gives every reason at once.
fn refuse(mut refusals: Vec<Failure>) -> Result<()> {
    if refusals.len() < 2 {
        return refusals.pop().map_or(Ok(()), Err);
    }
    let reasons: Vec<_> = refusals.iter().map(Failure::to_string).collect();
    let cause = format!("setup has changed nothing, for {} reasons\n\n{}", reasons.len(), reasons.join("\n\n"));
    let in_the_file = refusals.iter().any(|refusal| refusal.kind == Kind::Usage);
    Err(if in_the_file { Failure::usage(cause) } else { Failure::refused(cause) })
}

async fn apply(
    found: &Installation,
    daemon: &Sql,
    owner: &Sql,
    config: &Config,
    facts: &Facts,
    steps: &mut Steps,
) -> Result<()> {
    let name = &config.postgres.slot;
    if found.has_useless_slot() {
        slot::drop(daemon, name).await?;
        steps.changed("slot", format!("Dropped the slot {name}, which had no checkpoint and could not stream."))?;
    }
    if let Some(ddl) = found.ddl() {
        owner.batch_execute(&ddl).await.map_err(|error| with_mend(error.into()))?;
        if !found.has_schema {
            steps.changed("schema", "Created the schema pgsqueal.")?;
        }
        if !found.has_grants && owner_is_another(owner, &found.role).await? {
            steps.changed("grants", checkpoint::grants_sql(&found.role))?;
        }
        for statement in found.publication.statements.iter().filter(|statement| !statement.starts_with("COMMENT")) {
            steps.changed("publication", statement)?;
        }
    }
    // Taken before the slot starts, so that no DDL falls between the two unseen.
    let mut fingerprints = Fingerprints::default();
    fingerprints.advance(daemon, config, &Catalog::load(daemon, config).await?).await?;

    if found.needs_slot() {
        create_slot(daemon, name, facts).await?;
    }
    if found.record != Record::Present {
        if let Err(failure) = timely(owner.batch_execute(&checkpoint::first_row_sql(config))).await {
            if found.needs_slot() {
                slot::drop(daemon, name).await?;
            }
            return Err(with_mend(failure));
        }
        checkpoint::adopt_fingerprints(owner, name, &fingerprints).await?;
        steps.changed("checkpoint", "Wrote the first checkpoint.")?;
    }
    if found.needs_slot() {
        let text = format!("Created the slot {name}. It holds WAL until `pgsqueal run` or `pgsqueal teardown`.");
        steps.changed("slot", text)?;
    }
    Ok(())
}

async fn owner_is_another(owner: &Sql, role: &str) -> Result<bool> {
    Ok(timely(owner.query_one("SELECT current_user::text <> $1", &[&role])).await?.get(0))
}

fn with_mend(failure: Failure) -> Failure {
    if failure.has_code(INSUFFICIENT_PRIVILEGE) {
        failure.fix(AS_OWNER)
    } else if failure.has_code(LOCK_NOT_AVAILABLE) {
        Failure::passing("a migration or a vacuum holds a lock on one of the tables; nothing was changed")
            .fix("run `pgsqueal setup` again when it has ended")
    } else {
        failure
    }
}

/// Either the slot exists when this returns `Ok`, or the server has given it up.
async fn create_slot(watcher: &Sql, name: &str, facts: &Facts) -> Result<()> {
    let listen = |kind| signal(kind).map_err(|error| Failure::refused(format!("cannot handle signals: {error}")));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let creator = watcher.server().sql().await?;
    let pid: i32 = timely(creator.query_one("SELECT pg_backend_pid()", &[])).await?.get(0);
    // Should this process be killed, the server stops waiting and drops the half-made slot. Some platforms cannot.
    if let Err(failure) = timely(creator.batch_execute("SET client_connection_check_interval = '100ms'")).await {
        tracing::debug!(%failure, "the server will not notice if setup is killed");
    }

    let statement = slot::create_sql(name, facts.version);
    let mut creation = pin!(creator.batch_execute(&statement));
    let started = Instant::now();
    let mut blocker = None;
    let reason = loop {
        tokio::select! {
            created = &mut creation => return Ok(created?),
            _ = interrupt.recv() => break "interrupted",
            _ = terminate.recv() => break "interrupted",
            () = sleep(Duration::from_millis(500)) => {}
        }
        if started.elapsed() > LONGEST_SLOT_WAIT {
            break "gave up after 5 minutes";
        }
        if let Some(now) = slot::blockers(watcher, pid).await?.filter(|now| blocker.as_ref() != Some(now)) {
            tracing::warn!("{now}");
            blocker = Some(now);
        }
    };
    timely(watcher.execute("SELECT pg_cancel_backend($1)", &[&pid])).await?;
    // If the slot was finished first, so is the rest.
    if timely(creation).await.is_ok() {
        return Ok(());
    }
    // The server reports the cancellation before it drops the slot, and answers again only after.
    timely(creator.batch_execute("SELECT")).await?;
    let reason = format!("{reason}; no slot was left behind");
    Err(blocker.unwrap_or_else(|| Failure::passing("the slot was being created")).about(reason))
}
