//! The findings about a region's servers: reach, role and mode, the ACL, and memory.

use bytesize::ByteSize;

use super::cache::{self, Claim};
use super::postgres::Database;
use super::report::{Report, counted};
use crate::config::{Config, Region};
use crate::failure::Result;
use crate::marker;
use crate::region::{Keys, Link, Primary};

const FRAGMENTED: f64 = 1.5;
/// A nearly empty Redis has a huge ratio, from the process's own size.
const FRAGMENTATION_THAT_MATTERS: u64 = 64 << 20;

pub async fn check(config: &Config, region: &Region, database: &Database) -> Report {
    let mut report = Report::default();
    report.turn_to(format!("region {}", region.name));
    let claims = cache::claims(config, region, database.fingerprints.as_ref());
    let mut sample = None;
    if let Some((link, primaries)) = report.attempt("connection", connect(region).await) {
        let version = primaries.first().map(Primary::version).unwrap_or_default();
        report.ok(
            "connection",
            match primaries.len() {
                _ if !link.is_cluster() => format!("{} is a {version} primary", region.address),
                shards => format!("{} is a {version} cluster of {}", region.address, counted(shards, "shard")),
            },
        );
        let marker = marker::name(database.system_id, &config.postgres.slot, &region.name);
        acl(&link, &marker, &claims, &mut report).await;
        primaries.iter().for_each(|primary| memory(primary, &mut report));
        let taken = cache::sample(&primaries, region, &claims).await;
        sample = report.attempt("acl", taken.map_err(|failure| failure.about("cannot scan, so no purge can run")));
    }
    if database.fingerprints.is_some() {
        cache::judge(&claims, sample.as_ref(), &mut report);
    }
    report
}

async fn connect(region: &Region) -> Result<(Link, Vec<Primary>)> {
    let link = Link::connect(&region.address).await?;
    let primaries = link.primaries().await?;
    Ok((link, primaries))
}

/// Sends the daemon's own commands, on made-up keys that cannot exist.
async fn acl(link: &Link, marker: &str, claims: &[Claim], report: &mut Report) {
    let made_up = format!("{marker}:{}", cache::made_up_value());
    let mut allowed = true;
    let may_read_ttls = link.run::<i64>(made_up.as_bytes(), redis::cmd("PTTL").arg(&made_up)).await.is_ok();
    for claim in claims {
        let attempt = match &claim.made_up_key {
            Some(key) => {
                let mut keys = Keys::default();
                keys.push(b"", key.as_bytes());
                link.delete(keys).await.map(drop)
            }
            // The rule's only key is a real one, so it is only looked at.
            None if may_read_ttls => {
                let key = claim.pattern.head();
                link.run::<i64>(key, redis::cmd("PTTL").arg(key)).await.map(drop)
            }
            None => Ok(()),
        };
        if let Err(failure) = attempt {
            allowed = false;
            let is_about_this_key = failure.has_code("NOPERM");
            report.error("acl", failure.about(format_args!("cannot delete the keys of {claim}")));
            if !is_about_this_key {
                return;
            }
        }
    }
    if allowed {
        report.ok("acl", "it takes deletes for every rule");
    }
    let written =
        link.run::<Option<String>>(made_up.as_bytes(), redis::cmd("SET").arg(&made_up).arg("").arg("XX")).await;
    if let Err(failure) = written.and(link.get(marker).await) {
        report.warn(
            "marker",
            format!("cannot keep a marker, so each restart or failover of Redis costs a purge: {}", failure.cause),
            format!("allow GET and SET on ~{}*, and leave Redis room to write", marker::PREFIX),
        );
    }
}

fn memory(primary: &Primary, report: &mut Report) {
    let place = primary.place();
    let bytes = |field| primary.info(field).and_then(|text| text.parse::<u64>().ok());
    let (Some(used), Some(limit)) = (bytes("used_memory"), bytes("maxmemory")) else { return };
    if primary.info("maxmemory_policy") == Some("noeviction") || limit == 0 {
        let (lack, outcome) = match limit {
            0 => ("no maxmemory, so it evicts nothing", "grows until the host runs out of memory"),
            _ => ("no eviction policy", "refuses writes once it is full"),
        };
        let fix = "if it holds only a cache: CONFIG SET maxmemory SIZE, and CONFIG SET maxmemory-policy allkeys-lru";
        report.warn("eviction", format!("{place} has {lack}, and {outcome}"), fix);
    }
    let room = if limit > 0 { Some(limit) } else { bytes("total_system_memory") };
    if let Some(room) = room.filter(|room| *room > 0 && used > room - room / 4) {
        let cause =
            format!("{place} has under 25% of its memory free: {} of {} is used", ByteSize(used), ByteSize(room));
        report.warn("memory", cause, "raise maxmemory, add a shard, or shorten the keys' TTLs");
    }
    let ratio = primary.info("mem_fragmentation_ratio").and_then(|text| text.parse::<f64>().ok());
    let wasted = bytes("mem_fragmentation_bytes").filter(|wasted| *wasted > FRAGMENTATION_THAT_MATTERS);
    if let Some((ratio, wasted)) = ratio.filter(|ratio| *ratio > FRAGMENTED).zip(wasted) {
        let cause = format!("{place} has a fragmentation ratio of {ratio}, which wastes {}", ByteSize(wasted));
        report.warn("fragmentation", cause, "CONFIG SET activedefrag yes, or MEMORY PURGE");
    }
}
