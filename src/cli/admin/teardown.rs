//! `pgsqueal teardown`: removes what `setup` and the daemon made, and nothing that others use.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::time::{Instant, sleep};

use super::installation::{fellow_readers, recorded_slots};
use super::owner::{INSUFFICIENT_PRIVILEGE, Owner};
use super::steps::Steps;
use crate::cli::ConfigPath;
use crate::config::{Config, Region};
use crate::failure::{Failure, Result};
use crate::postgres::catalog::Catalog;
use crate::postgres::checkpoint::{self, Checkpoint};
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server::Facts;
use crate::postgres::slot::{self, Slot};
use crate::region::{Keys, Link};
use crate::{journal, marker};

const DEPENDENT_OBJECTS: &str = "2BP01";
/// The server takes a moment to end the sessions of a daemon that has just stopped.
const SESSIONS_LINGER: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Print what was done as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    owner: Owner,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config.path)?;
    let name = &config.postgres.slot;
    let daemon = config.postgres.address.primary().await?;
    let facts = Facts::read(&daemon).await?;
    let owner = args.owner.connect(&daemon, &facts).await?;

    let found = claim(&daemon, name).await?;
    if !args.yes {
        confirm(name, &facts)?;
    }
    // It only adds to the markers' names, and a damaged one must not stand in the way.
    let recorded = Checkpoint::read(&daemon, name).await.ok().flatten();

    let mut steps = Steps::new(args.json);
    // The slot goes first, since it is what can fill a disk. No later failure stops the other steps.
    if found.is_some() {
        slot::drop(&daemon, name).await?;
        steps.changed("slot", format!("Dropped the slot {name}."))?;
    }
    let mut failures = Vec::new();
    failures.extend(drop_publication(&owner, &config, &mut steps).await.err());
    failures.extend(drop_state(&owner, &config, &mut steps).await.err());
    for region in &config.regions {
        let marker = marker::name(facts.system_id, name, &region.name);
        let removal = remove_markers(region, &marker, recorded.as_ref(), &mut steps);
        failures.extend(removal.await.err().map(|failure| failure.about(format_args!("region {}", region.name))));
    }
    failures.extend(remove_journal(&config, &mut steps).err());

    if failures.is_empty() {
        return steps.conclude(Ok("Done. Nothing holds WAL, and cached keys are no longer invalidated."));
    }
    let left: Vec<_> = failures.iter().map(Failure::to_string).collect();
    let cause = format!("nothing holds WAL any more, but some things are left\n\n{}", left.join("\n\n"));
    steps.conclude(Err(Failure::refused(cause)))
}

/// Takes the daemons' lock, so that an instance that starts meanwhile cannot make the slot again, and reads the slot.
async fn claim(sql: &Sql, name: &str) -> Result<Option<Slot>> {
    let started = Instant::now();
    loop {
        let locked = checkpoint::try_lock(sql, name).await?;
        let found = Slot::read(sql, name).await?;
        let cause = match found.as_ref().and_then(|slot| slot.active_pid) {
            _ if !locked => format!("a daemon is running on the slot {name}"),
            Some(pid) => format!("process {pid} is using the slot {name}"),
            None => return Ok(found),
        };
        if started.elapsed() > SESSIONS_LINGER {
            return Err(Failure::refused(cause).fix("stop every instance, then run `pgsqueal teardown` again"));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

fn confirm(slot: &str, facts: &Facts) -> Result<()> {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::usage("teardown asks before it drops anything, and there is no terminal")
            .fix("pgsqueal teardown --yes"));
    }
    let database = &facts.database;
    let mut answer = String::new();
    write!(
        std::io::stderr(),
        "Drop the slot {slot} of the database {database}, with its publication, checkpoint and journal?\n\
         Cached keys will no longer be invalidated. [y/N] "
    )
    .and_then(|()| std::io::stdin().read_line(&mut answer))
    .map_err(|error| Failure::refused(format!("cannot ask: {error}")))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::refused("nothing was dropped")),
    }
}

/// Runs DDL in one transaction. A role that may not is given the statements to pass on.
async fn execute(sql: &Sql, statements: &str) -> Result<()> {
    timely(sql.batch_execute(statements)).await.map_err(|failure| match failure {
        _ if failure.has_code(INSUFFICIENT_PRIVILEGE) => {
            failure.fix(format!("pgsqueal teardown --owner URL\nor have its owner run: {statements}"))
        }
        _ => failure,
    })
}

async fn drop_publication(sql: &Sql, config: &Config, steps: &mut Steps) -> Result<()> {
    let name = &config.postgres.publication;
    let catalog = Catalog::load(sql, config).await?;
    let Some(tenure) = catalog.tenure(sql, config).await? else { return Ok(()) };
    let statement = format!("DROP PUBLICATION {};", escape_identifier(name));
    if tenure.made_for.is_none() {
        let text = format!("Left the publication {name}, which setup did not make. To drop it: {statement}");
        return steps.left("publication", text);
    }
    if let Some(slot) = fellow_readers(sql, config, &catalog).await?.first() {
        return steps.left("publication", format!("Left the publication {name}, which the slot {slot} may use."));
    }
    execute(sql, &statement).await?;
    steps.changed("publication", format!("Dropped the publication {name}."))
}

async fn drop_state(sql: &Sql, config: &Config, steps: &mut Steps) -> Result<()> {
    let (ours, others): (Vec<_>, Vec<_>) =
        recorded_slots(sql).await?.into_iter().partition(|slot| *slot == config.postgres.slot);
    if let Some(other) = others.first() {
        if let Some(slot) = ours.first().map(|slot| escape_literal(slot)) {
            let delete = |table| format!("DELETE FROM pgsqueal.{table} WHERE slot = {slot};");
            execute(sql, &format!("{} {}", delete("checkpoint"), delete("uptime"))).await?;
            steps.changed("checkpoint", "Deleted the checkpoint.")?;
        }
        return steps.left("schema", format!("Left the schema pgsqueal, which the slot {other} uses."));
    }
    // PostgreSQL does not know which functions call ours, and their callers' writes would fail without it.
    let query = "SELECT to_regnamespace('pgsqueal') IS NOT NULL,
                        EXISTS (SELECT FROM pg_proc WHERE prosrc ~* 'pgsqueal\"?\\s*\\.\\s*\"?invalidate')";
    let row = timely(sql.query_one(query, &[])).await?;
    if !row.get::<_, bool>(0) {
        return Ok(());
    }
    execute(sql, "DROP TABLE IF EXISTS pgsqueal.checkpoint, pgsqueal.uptime;").await?;
    if !ours.is_empty() {
        steps.changed("checkpoint", "Dropped the checkpoint.")?;
    }
    let rest = "DROP FUNCTION IF EXISTS pgsqueal.invalidate(text); DROP SCHEMA pgsqueal;";
    if row.get(1) || !config.outbox.prefixes.is_empty() {
        let text = format!("Left pgsqueal.invalidate(), which the application may call. Once it does not: {rest}");
        return steps.left("schema", text);
    }
    match execute(sql, rest).await {
        Err(failure) if failure.has_code(DEPENDENT_OBJECTS) => {
            steps.left("schema", "Left the schema pgsqueal, on which other objects depend.")
        }
        dropped => dropped.and_then(|()| steps.changed("schema", "Dropped the schema pgsqueal.")),
    }
}

async fn remove_markers(region: &Region, name: &str, recorded: Option<&Checkpoint>, steps: &mut Steps) -> Result<()> {
    let link = Link::connect(&region.address).await?;
    let primaries = link.primaries().await?;
    let known = recorded.and_then(|checkpoint| checkpoint.regions.get(&region.name));
    let former = known.into_iter().flat_map(|record| &record.servers).map(|server| server.hash_tag.as_str());
    let mut keys = Keys::default();
    for hash_tag in primaries.iter().map(|primary| primary.hash_tag.as_str()).chain(former).chain([""]) {
        keys.push(name.as_bytes(), hash_tag.as_bytes());
    }
    if link.delete(keys).await? > 0 {
        steps.changed("marker", format!("Removed the marker in region {}.", region.name))?;
    }
    Ok(())
}

fn remove_journal(config: &Config, steps: &mut Steps) -> Result<()> {
    let folder = &config.journal.path;
    let files = || std::fs::read_dir(folder).map(Iterator::count).ok();
    let before = files();
    if folder.exists() {
        journal::remove(folder)?;
    }
    if files() == before {
        return Ok(());
    }
    steps.changed("journal", format!("Removed the journal's files in {}.", folder.display()))
}
