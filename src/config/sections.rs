//! The sections that stand once in the file, with their defaults.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::node::{Node, Section};
use super::table_name::MAX_NAME_BYTES;
use super::{Delivery, Http, Journal, OnFailover, Outbox, Postgres, Region, keys};
use crate::failure::Result;
use crate::marker;
use crate::postgres::connect::Address;

const HOUR: Duration = Duration::from_secs(3600);

pub fn postgres(file: &Section) -> Result<Postgres> {
    let section = file.section("postgres", keys::POSTGRES)?;
    let name = |key, allowed: fn(char) -> bool, wanted| {
        let name = section.optional(key, |node| match node.text()? {
            name if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(allowed) => Ok(name),
            _ => Err(node.must_be(&format!("1 to {MAX_NAME_BYTES} {wanted}"))),
        });
        name.map(|name| name.unwrap_or("pgsqueal").to_owned())
    };
    let in_slot = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let choices = [("purge", OnFailover::Purge), ("continue", OnFailover::Continue)];
    Ok(Postgres {
        address: postgres_address(section.required("url")?, section.optional("password_file", Node::path)?)?,
        slot: name("slot", in_slot, "lower-case letters, digits and underscores")?,
        publication: name("publication", |c| !c.is_control(), "bytes of printable text")?,
        max_held_wal: section.optional("max_held_wal", |node| node.size_from(ByteSize::kib(16)))?.unwrap_or(256 << 20),
        key_columns_only: section.optional("key_columns_only", Node::flag)?.unwrap_or(false),
        on_failover: (section.optional("on_failover", |node| node.one_of("choice for `on_failover`", &choices))?)
            .unwrap_or(OnFailover::Purge),
    })
}

pub fn postgres_address(node: Node, password_file: Option<PathBuf>) -> Result<Address> {
    Address::parse(node.filled()?.trim(), password_file).map_err(|failure| node.blame(failure))
}

pub fn delivery(file: &Section) -> Result<Delivery> {
    let section = file.section("delivery", keys::DELIVERY)?;
    let wanted = r#""off", or a time with its unit from "1ms" to "1h""#;
    Ok(Delivery {
        sweep_after: match section.get("sweep_after") {
            None => Some(Duration::from_secs(1)),
            Some(node) if node.is_off() => None,
            Some(node) => Some(node.duration(Duration::from_millis(1)..=HOUR, wanted)?),
        },
        purge_rate: section.optional("purge_rate", |node| node.number_from(1))?.unwrap_or(50_000),
    })
}

pub fn journal(file: &Section) -> Result<Journal> {
    let section = file.section("journal", keys::JOURNAL)?;
    let retention = |node: Node| {
        node.duration(Duration::from_secs(1)..=3650 * 24 * HOUR, r#"a time with its unit from "1s" to "3650d""#)
    };
    Ok(Journal {
        path: section.optional("path", Node::path)?.unwrap_or_else(|| file.source.folder.join("journal")),
        retention: section.optional("retention", retention)?.unwrap_or(24 * HOUR),
        max_size: section.optional("max_size", |node| node.size_from(ByteSize::mib(1)))?.unwrap_or(4 << 30),
    })
}

pub fn http(file: &Section) -> Result<Http> {
    let Some(node) = file.section("http", keys::HTTP)?.get("listen") else {
        return Ok(Http { listen: Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 9470))) });
    };
    let wrong = || node.must_be(r#""off", or an IP address and a port, such as "127.0.0.1:9470" or "[::]:9470""#);
    let text = if node.value().is_str() { node.expanded()? } else { return Err(wrong()) };
    let listen = match text.trim().to_ascii_lowercase().as_str() {
        "off" => None,
        address => Some(address.replace("localhost:", "127.0.0.1:").parse().map_err(|_| wrong())?),
    };
    Ok(Http { listen })
}

pub fn outbox(file: &Section, regions: &[Region]) -> Result<Outbox> {
    let prefixes = file.section("outbox", keys::OUTBOX)?.list("prefixes", |node| {
        let prefix = node.text()?;
        if prefix.trim().is_empty() {
            return Err(node.mistake("an empty outbox prefix would let any database user delete any key"));
        }
        if prefix.ends_with('*') {
            return Err(node.mistake("an outbox prefix is plain text, not a pattern").fix("leave out the `*`"));
        }
        let mut heads = regions.iter().flat_map(|region| &region.prefixes).map(|first| format!("{first}{prefix}"));
        if heads.any(|head| head.starts_with(marker::PREFIX) || marker::PREFIX.starts_with(&head)) {
            return Err(node.mistake(super::regions::reserved("this outbox prefix")));
        }
        Ok(prefix.to_owned())
    })?;
    Ok(Outbox { prefixes })
}
