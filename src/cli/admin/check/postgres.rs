//! The findings about PostgreSQL: the server, the installation, the tables and the standbys.

use std::collections::{BTreeSet, HashSet};

use bytesize::ByteSize;
use postgres_protocol::escape::escape_identifier;

use super::super::installation::{Installation, Record, free_slots, try_replication};
use super::report::{Report, counted};
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::postgres::catalog::{FaultKind, Fingerprints};
use crate::postgres::checkpoint;
use crate::postgres::connect::{Address, Sql, timely};
use crate::postgres::replication;
use crate::postgres::server::{Facts, counts_as_synchronous};

/// What the checks of the regions need to know. It is empty if PostgreSQL could not be asked.
#[derive(Default)]
pub struct Database {
    pub system_id: u64,
    /// They hold the columns' types, without which a pattern seems to own more than it does.
    pub fingerprints: Option<Fingerprints>,
}

pub async fn check(config: &Config) -> (Report, Database) {
    let (mut report, mut database) = (Report::default(), Database::default());
    report.turn_to("postgres");
    let outcome = check_all(config, &mut report, &mut database).await;
    report.attempt("connection", outcome);
    (report, database)
}

async fn check_all(config: &Config, report: &mut Report, database: &mut Database) -> Result<()> {
    let sql = config.postgres.address.primary().await?;
    let facts = Facts::read(&sql).await?;
    database.system_id = facts.system_id;
    report.ok("connection", format!("{} is a PostgreSQL {} primary", config.postgres.address, facts.version / 1_00_00));
    if report.attempt("wal_level", facts.require_logical_decoding()).is_some() {
        report.ok("wal_level", "wal_level is logical");
    }
    if report.attempt("replication", try_replication(&sql).await).is_some() {
        report.ok("replication", "a replication connection works");
    }
    wal_cap(&sql, config, report).await?;
    commit_settings(&sql, &facts, report);
    standbys(&sql, config, &facts, report).await?;

    let Some(found) = report.attempt("installation", Installation::read(&sql, &sql, config).await) else {
        return Ok(());
    };
    slot(&sql, config, &facts, &found, report).await;
    installation(&sql, config, &facts, &found, report).await?;
    backlog(&facts, &found.role, report);
    database.fingerprints.insert(Fingerprints::default()).advance(&sql, config, &found.catalog).await?;
    tables(config, &found, report);
    Ok(())
}

async fn wal_cap(sql: &Sql, config: &Config, report: &mut Report) -> Result<()> {
    let query = "SELECT setting::int8 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'";
    let megabytes: i64 = timely(sql.query_one(query, &[])).await?.get(0);
    let held = ByteSize(config.postgres.max_held_wal);
    match u64::try_from(megabytes).map(ByteSize::mib) {
        Err(_) => report.warn(
            "wal_cap",
            "max_slot_wal_keep_size is unlimited: while the daemon is stopped, its slot can fill the disk",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';  -- or what the disk can spare\nSELECT pg_reload_conf();",
        ),
        Ok(cap) if cap <= held => report.warn(
            "wal_cap",
            format!(
                "max_slot_wal_keep_size ({cap}) is not above max_held_wal ({held}): a region's outage can cost the slot"
            ),
            "raise max_slot_wal_keep_size, or lower max_held_wal under [postgres]",
        ),
        Ok(cap) => report.ok("wal_cap", format!("a slot can hold at most {cap} of WAL")),
    }
    Ok(())
}

fn backlog(facts: &Facts, role: &str, report: &mut Report) {
    match replication::may_fetch(facts) {
        Ok(()) => report.ok("backlog", "a backlog can be fetched in bulk"),
        Err(_) => report.warn(
            "backlog",
            "this role has no temp_file_limit of 1GB or less, so a backlog is streamed, which is slower than fetching it",
            format!("ALTER ROLE {} SET temp_file_limit = '1GB';  -- as a superuser", escape_identifier(role)),
        ),
    }
}

fn commit_settings(sql: &Sql, facts: &Facts, report: &mut Report) {
    let (setting, us) = (&facts.synchronous_standby_names, sql.server().application_name());
    if counts_as_synchronous(setting, us) {
        let cause =
            format!("synchronous_standby_names = '{setting}' matches {us}, which could displace a real standby");
        let fix = "ALTER SYSTEM SET synchronous_standby_names = 'the, real, standbys';\nSELECT pg_reload_conf();";
        report.error("synchronous_standby", Failure::refused(cause).fix(fix));
    } else {
        report.ok("synchronous_standby", "pgsqueal does not count as a synchronous standby");
    }
    if facts.commits_asynchronously {
        report.warn(
            "synchronous_commit",
            "synchronous_commit is off for some sessions: their deletes wait for the WAL writer, and a crash costs a purge",
            "nothing, if that is acceptable; otherwise set synchronous_commit = on",
        );
    }
}

async fn standbys(sql: &Sql, config: &Config, facts: &Facts, report: &mut Report) -> Result<()> {
    let mut named = HashSet::new();
    for region in &config.regions {
        for address in &region.postgres_replicas {
            let subject = format!("{address}, a replica of region {}", region.name);
            let replica = identify_replica(address, facts).await.map_err(|failure| failure.about(&subject));
            if let Some(started) = report.attempt("replica", replica) {
                report.ok("replica", format!("{subject}, is a standby of this server"));
                named.insert(started);
            }
        }
    }
    // A role without privileges sees little more of a WAL sender than its name. A physical one has no database.
    let query = "SELECT r.application_name FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
                 WHERE a.datid IS NULL AND r.application_name NOT IN ('pg_basebackup', 'pg_receivewal') ORDER BY 1";
    let names: Vec<String> = timely(sql.query(query, &[])).await?.iter().map(|row| row.get(0)).collect();
    if names.len() > named.len() {
        report.warn(
            "unnamed_standby",
            format!(
                "the primary feeds {} ({}), and the regions name {}: a reader that fills from a lagging standby \
                 caches old rows after their delete",
                counted(names.len(), "standby"),
                names.join(", "),
                named.len()
            ),
            "list each standby that readers fill from under its region's postgres_replicas",
        );
    }
    Ok(())
}

/// The time at which it started, which tells it from the other standbys under any address.
async fn identify_replica(address: &Address, primary: &Facts) -> Result<std::time::SystemTime> {
    let sql = address.any().await?;
    let query = "SELECT pg_is_in_recovery(), system_identifier, pg_postmaster_start_time() FROM pg_control_system()";
    let row = timely(sql.query_one(query, &[])).await?;
    let cause = match (row.get(0), row.get::<_, i64>(1).cast_unsigned() == primary.system_id) {
        (true, true) => return Ok(row.get(2)),
        (true, false) => "it follows another server",
        (false, _) => "it is not a standby",
    };
    Err(Failure::refused(cause).fix("list only physical standbys of postgres.url under postgres_replicas"))
}

async fn slot(sql: &Sql, config: &Config, facts: &Facts, found: &Installation, report: &mut Report) {
    let name = &config.postgres.slot;
    let lost = "nothing: `pgsqueal run` makes a new one and purges";
    let Some(slot) = &found.slot else {
        if let Some(free) = report.attempt("free_slots", free_slots(sql).await) {
            report.ok(
                "free_slots",
                format!("the server has room for {}", counted(free as usize, "more replication slot")),
            );
        }
        return match found.record {
            Record::Present => report.warn("slot", format!("the slot {name} is gone"), lost),
            _ => report.todo("slot", format!("the slot {name} does not exist yet")),
        };
    };
    let held = ByteSize(slot.restart.map_or(0, |restart| facts.flushed.since(restart)));
    if found.has_useless_slot() {
        report.todo("slot", format!("the slot {name} cannot stream, and has to be made again"));
    } else if slot.invalidated {
        report.warn("slot", format!("the server has given up the slot {name}"), lost);
    } else if slot.active_pid.is_none() && held > ByteSize(config.postgres.max_held_wal) {
        let cause = format!("nothing reads the slot {name}, and it holds {held} of WAL");
        report.warn("slot", cause, "pgsqueal run, or pgsqueal teardown");
    } else {
        report.ok("slot", format!("the slot {name} holds {held} of WAL"));
    }
    if let Err(full) = free_slots(sql).await {
        let cause = format!("{}, and both `pgsqueal tail` and fetching a backlog need one", full.cause);
        report.warn("free_slots", cause, full.fix.unwrap_or_default());
    }
}

async fn installation(
    sql: &Sql,
    config: &Config,
    facts: &Facts,
    found: &Installation,
    report: &mut Report,
) -> Result<()> {
    match found.record {
        Record::Absent => report.todo("checkpoint", "there is no checkpoint yet"),
        _ if !found.has_grants => {
            let cause = format!("the role {} may not read and write the checkpoint", found.role);
            report.error("checkpoint", Failure::refused(cause).fix(checkpoint::grants_sql(&found.role)));
        }
        _ => report.ok("checkpoint", "the checkpoint can be read and written"),
    }
    let name = &config.postgres.publication;
    if found.publication.statements.is_empty() {
        report.ok("publication", format!("the publication {name} needs no change"));
    } else if found.catalog.publication_oid().is_none() {
        report.todo("publication", format!("the publication {name} does not exist"));
    } else {
        report.todo("publication", format!("the publication {name} is not as the configuration asks"));
    }
    if let Some(missing) = found.missing_privilege(sql, facts).await? {
        report.warn("privileges", format!("for setup: {}", missing.cause), missing.fix.unwrap_or_default());
    }
    let faults: Vec<_> = found.catalog.faults().iter().map(|fault| &fault.failure).collect();
    for refusal in found.publication.refusals.iter().filter(|refusal| !faults.contains(refusal)) {
        report.error("publication", refusal.clone());
    }
    Ok(())
}

fn tables(config: &Config, found: &Installation, report: &mut Report) {
    for (index, table) in config.tables.iter().enumerate() {
        report.turn_to(format!("table {}", table.name));
        let faults: Vec<_> = found.catalog.faults().iter().filter(|fault| fault.table == index).collect();
        // Before the first setup, an unpublished table is only to be expected.
        for fault in faults.iter().filter(|fault| !fault.setup_mends || found.record == Record::Present) {
            let check = match fault.kind {
                FaultKind::Missing => "table",
                FaultKind::Unpublished => "publication",
                FaultKind::Identity => "identity",
            };
            report.error(check, fault.failure.clone());
        }
        if faults.iter().all(|fault| fault.kind == FaultKind::Unpublished) {
            report.ok("identity", format!("its replica identity serves {}", counted(table.rules.len(), "rule")));
        }
        if let Some(lack) = found.catalog.lack_of_later_partitions(index) {
            report.warn("later_partitions", lack.cause, lack.fix.unwrap_or_default());
        }
        for rule in &table.rules {
            let nullable = rule.key_columns().into_iter().filter(|column| found.catalog.is_nullable(index, column));
            for column in nullable.filter(|column| !rule.has_default(column)).collect::<BTreeSet<_>>() {
                report.warn(
                    "nullable_key",
                    format!("rule \"{}\" yields no key for a row whose {column} is NULL", rule.text()),
                    format!("if the application caches such rows, say how it spells NULL: {{{column}|default:TEXT}}"),
                );
            }
        }
    }
}
