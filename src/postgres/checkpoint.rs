//! The checkpoint table, and the lock that makes one instance its only writer.

use std::collections::BTreeMap;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_postgres::types::Json;

use super::catalog::Fingerprints;
use super::connect::{Sql, timely};
use super::server::{SYSTEM_ID, TIMELINE, parse_system_id};
use crate::batch::Timestamp;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::ownership::{self, Target};

const FORMAT: i32 = 1;
pub const SCHEMA_SQL: &str = include_str!("../../migrations/0001_checkpoint.sql");

#[derive(Clone, PartialEq)]
pub struct Checkpoint {
    pub system_id: u64,
    pub timeline: u32,
    /// The slot has been told no more than this.
    pub confirmed: Lsn,
    /// Rises with every write, so a restored database shows as one that went back.
    pub counter: u64,
    /// A journal that has seen no counter this high has missed a gap, and may hold a history that was undone.
    pub gap_counter: u64,
    /// By region: apart from the purges that it is owed, nothing is owed before this.
    pub swept: BTreeMap<String, Lsn>,
    pub regions: BTreeMap<String, RegionRecord>,
    pub fingerprints: Fingerprints,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionRecord {
    pub targets: Vec<TargetRecord>,
    /// The primaries on which the region's position holds. Empty until the first contact.
    pub servers: Vec<ServerRecord>,
    /// The counter when a run began that has not reached the region since. A marker above it shows a restore.
    pub unverified_since: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetRecord {
    #[serde(flatten)]
    pub target: Target,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owed: Option<OwedPurge>,
    /// A marker with a lower counter was written before this target's last purge had finished.
    pub purged_at: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwedPurge {
    pub cause: String,
    /// The region counts as deleted only up to here until the purge is done.
    pub since: Lsn,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerRecord {
    pub identity: String,
    pub hash_tag: String,
}

impl From<Target> for TargetRecord {
    fn from(target: Target) -> Self {
        Self { target, owed: None, purged_at: 0 }
    }
}

impl RegionRecord {
    /// The oldest of the purges owed.
    pub fn owed(&self) -> Option<&OwedPurge> {
        self.targets.iter().filter_map(|record| record.owed.as_ref()).min_by_key(|owed| owed.since)
    }
}

impl Checkpoint {
    /// `None` before `setup`.
    pub async fn read(sql: &Sql, slot: &str) -> Result<Option<Self>> {
        let format =
            match timely(sql.query_opt("SELECT format FROM pgsqueal.checkpoint WHERE slot = $1", &[&slot])).await {
                Err(failure) if failure.has_code("42P01") => None,
                Err(failure) if failure.has_code("42501") => {
                    let role: String = timely(sql.query_one("SELECT current_user::text", &[])).await?.get(0);
                    return Err(Failure::refused(failure.cause).fix(grants_sql(&role)));
                }
                row => row?.map(|row| row.get::<_, i32>(0)),
            };
        match format {
            None => return Ok(None),
            Some(FORMAT) => {}
            Some(other) => {
                return Err(Failure::refused(format!(
                    "the checkpoint has format {other}, and this pgsqueal knows {FORMAT}"
                ))
                .fix("run the newer pgsqueal that wrote it"));
            }
        }
        let query = "SELECT system_id::text, timeline, confirmed, counter, swept, regions, catalog, gap_counter
                     FROM pgsqueal.checkpoint WHERE slot = $1";
        let row = timely(sql.query_one(query, &[&slot])).await?;
        let damaged = |error: tokio_postgres::Error| {
            Failure::refused(format!("the checkpoint of slot {slot} is damaged: {}", Failure::from(error).cause))
                .fix("delete its row from pgsqueal.checkpoint, then run `pgsqueal setup` and `pgsqueal purge --all`")
        };
        Ok(Some(Self {
            system_id: parse_system_id(row.get(0))?,
            timeline: row.get::<_, i64>(1) as u32,
            confirmed: row.get(2),
            counter: row.get::<_, i64>(3).cast_unsigned(),
            gap_counter: row.get::<_, i64>(7).cast_unsigned(),
            swept: row.try_get::<_, Json<_>>(4).map_err(damaged)?.0,
            regions: row.try_get::<_, Json<_>>(5).map_err(damaged)?.0,
            fingerprints: row.try_get::<_, Json<_>>(6).map_err(damaged)?.0,
        }))
    }

    pub async fn require(sql: &Sql, slot: &str) -> Result<Self> {
        let missing = || Failure::refused(format!("this database has no checkpoint for the slot {slot}"));
        Self::read(sql, slot).await?.ok_or_else(|| missing().fix("run `pgsqueal setup`"))
    }

    /// Writes this over `stored` with the next counter, on the connection that holds the lock.
    pub async fn replace(&mut self, stored: &Self, sql: &Sql, slot: &str) -> Result<()> {
        let query = "UPDATE pgsqueal.checkpoint
                     SET system_id = $3::text::numeric, timeline = $4, confirmed = $5, swept = $6,
                         regions = coalesce($7::text::json, regions), catalog = coalesce($8::text::json, catalog),
                         counter = $9, gap_counter = $10, updated_at = now()
                     WHERE slot = $1 AND counter = $2";
        let regions = (self.regions != stored.regions).then(|| ascii_json(&self.regions));
        let fingerprints = (self.fingerprints != stored.fingerprints).then(|| ascii_json(&self.fingerprints));
        let (next, system_id) = (next_counter(stored.counter), self.system_id.to_string());
        let [before, counter, gap] = [stored.counter, next, self.gap_counter].map(u64::cast_signed);
        let (timeline, swept) = (i64::from(self.timeline), Json(&self.swept));
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 10] =
            [&slot, &before, &system_id, &timeline, &self.confirmed, &swept, &regions, &fingerprints, &counter, &gap];
        if timely(sql.execute(query, &values)).await? == 0 {
            return Err(Failure::passing("something else has changed the checkpoint table"));
        }
        self.counter = next;
        Ok(())
    }
}

/// The lowest counter that a checkpoint written from now on can have. It keeps up with the clock, so that after a
/// restore it is at once above every counter of the history that was undone.
pub fn next_counter(counter: u64) -> u64 {
    Timestamp::now().unix_millis().max(counter + 1)
}

/// JSON that a database of any encoding can hold.
fn ascii_json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("the checkpoint's maps have strings or numbers as keys");
    text.encode_utf16().fold(String::with_capacity(text.len()), |mut ascii, unit| {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
        ascii
    })
}

/// Records the present rules at the slot's position, unless there is a checkpoint already. The slot must exist.
pub fn first_row_sql(config: &Config) -> String {
    let records = config.regions.iter().map(|region| {
        let targets = ownership::targets(config, region).into_iter().map(TargetRecord::from).collect();
        (&region.name, RegionRecord { targets, ..RegionRecord::default() })
    });
    let regions = escape_literal(&ascii_json(&records.collect::<BTreeMap<_, _>>()));
    let names: Vec<_> = config.regions.iter().map(|region| escape_literal(&region.name)).collect();
    let names = names.join(", ");
    let fingerprints = escape_literal(&ascii_json(&Fingerprints::default()));
    let slot = escape_literal(&config.postgres.slot);
    format!(
        "WITH first AS (
    INSERT INTO pgsqueal.checkpoint (slot, format, system_id, timeline, confirmed, counter, swept, regions, catalog)
    SELECT slot_name, {FORMAT}, {SYSTEM_ID},
           {TIMELINE}, confirmed_flush_lsn, 0,
           (SELECT jsonb_object_agg(name, confirmed_flush_lsn) FROM unnest(ARRAY[{names}]) AS name),
           {regions},
           {fingerprints}
    FROM pg_replication_slots
    WHERE slot_name = {slot}
    ON CONFLICT DO NOTHING RETURNING slot)
INSERT INTO pgsqueal.uptime SELECT slot FROM first ON CONFLICT DO NOTHING"
    )
}

/// Gives a checkpoint that no daemon has written yet its first look at the catalog.
pub async fn adopt_fingerprints(sql: &Sql, slot: &str, fingerprints: &Fingerprints) -> Result<()> {
    let query = "UPDATE pgsqueal.checkpoint SET catalog = $2::text::json
                 WHERE slot = $1 AND counter = 0 AND catalog::text = $3";
    timely(sql.execute(query, &[&slot, &ascii_json(fingerprints), &ascii_json(&Fingerprints::default())]))
        .await
        .map(drop)
}

/// All that the daemon's role needs beside LOGIN and REPLICATION.
pub fn grants_sql(role: &str) -> String {
    let role = escape_identifier(role);
    format!(
        "GRANT SELECT, UPDATE ON pgsqueal.checkpoint TO {role};\nGRANT SELECT, INSERT ON pgsqueal.uptime TO {role};"
    )
}

/// Whether the server has crashed, or this is a promoted standby, since `note_uptime`.
pub async fn has_crashed(sql: &Sql, slot: &str) -> Result<bool> {
    Ok(timely(sql.query_opt("SELECT FROM pgsqueal.uptime WHERE slot = $1", &[&slot])).await?.is_none())
}

pub async fn note_uptime(sql: &Sql, slot: &str) -> Result<()> {
    timely(sql.execute("INSERT INTO pgsqueal.uptime VALUES ($1) ON CONFLICT DO NOTHING", &[&slot])).await.map(drop)
}

/// Takes the slot's advisory lock for as long as this session lasts, if no other session has it.
pub async fn try_lock(sql: &Sql, slot: &str) -> Result<bool> {
    let digest = Sha256::digest(format!("pgsqueal:{slot}"));
    let key = digest.iter().take(8).fold(0_i64, |key, &byte| key << 8 | i64::from(byte));
    Ok(timely(sql.query_one("SELECT pg_try_advisory_lock($1)", &[&key])).await?.get(0))
}
