//! `[[region]]`

use super::node::{Node, Section};
use super::{Region, keys, sections};
use crate::failure::Result;
use crate::marker;
use crate::region::{Address, Credentials, Tls, Topology};

const MAX_NAME_BYTES: usize = 64;
const MAX_GLOB_BYTES: usize = 1024;

pub fn read(file: &Section) -> Result<Vec<Region>> {
    let Some(list) = file.get("region") else {
        return Err(file
            .source
            .lack("there is no [[region]]")
            .fix("[[region]]\nname = \"main\"\nurl = \"redis://...\""));
    };
    let mut names = Vec::new();
    list.some(|node| {
        let section = node.section(keys::REGION)?;
        Ok(Region {
            name: name(section.required("name")?, &mut names)?,
            address: address(&section)?,
            postgres_replicas: section.list("postgres_replicas", |node| sections::postgres_address(node, None))?,
            prefixes: prefixes(&section)?,
            never_purge: section.list("never_purge", glob)?,
        })
    })
}

/// The cause for something that reaches into the markers' keys.
pub fn reserved(subject: &str) -> String {
    format!("{subject} takes in keys that start with `{}`, which are pgsqueal's own markers", marker::PREFIX)
}

fn name<'a>(node: Node<'a>, taken: &mut Vec<&'a str>) -> Result<String> {
    let name = node.text()?;
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    {
        return Err(node.must_be(&format!("1 to {MAX_NAME_BYTES} ASCII letters, digits, `_`, `.` and `-`")));
    }
    if taken.contains(&name) {
        return Err(node.mistake(format!("there are two regions named {name:?}")).fix("give each its own name"));
    }
    taken.push(name);
    Ok(name.to_owned())
}

fn address(section: &Section) -> Result<Address> {
    let url = |node: Node| Ok(node.filled()?.trim().to_owned());
    let mut given = ["url", "cluster", "sentinel"].into_iter().filter_map(|key| section.get(key));
    let node = given.next().ok_or_else(|| section.mistake("a region needs one of `url`, `cluster` and `sentinel`"))?;
    if let Some(second) = given.next() {
        return Err(second.mistake(format!("a region has `{}` or `{}`, not both", node.key, second.key)));
    }
    let mut db = None;
    let topology = match node.key {
        "url" if node.value().is_array() => {
            return Err(node.must_be("one address").fix("list a cluster's nodes under `cluster`"));
        }
        "url" => Topology::Single(url(node)?),
        "cluster" => Topology::Cluster(node.some(url)?),
        _ => {
            let sentinel = node.section(keys::SENTINEL)?;
            db = sentinel.optional("db", |node| node.number_from(0))?;
            Topology::Sentinel {
                master: sentinel.required("master")?.filled()?,
                nodes: sentinel.required("nodes")?.some(url)?,
                credentials: credentials(&sentinel)?,
            }
        }
    };
    let address = Address::new(topology, credentials(section)?, section.optional("tls", tls)?);
    Ok(db.into_iter().fold(address.map_err(|failure| node.blame(failure))?, Address::with_db))
}

fn credentials(section: &Section) -> Result<Credentials> {
    Ok(Credentials {
        username: section.optional("username", Node::filled)?,
        password_file: section.optional("password_file", Node::path)?,
        password: section.optional("password", Node::filled)?.map(Into::into),
    })
}

fn tls(node: Node) -> Result<Tls> {
    if node.value().is_bool() {
        return Err(node.must_be("a table of files").fix("to turn on TLS, start the URL with rediss://"));
    }
    let section = node.section(keys::TLS)?;
    let file = |key| section.optional(key, Node::path);
    Ok(Tls { ca: file("ca")?, cert: file("cert")?, key: file("key")? })
}

fn prefixes(section: &Section) -> Result<Vec<String>> {
    let Some(list) = section.get("prefix") else { return Ok(vec![String::new()]) };
    let mut prefixes = Vec::new();
    list.some(|node| {
        let prefix = node.expanded()?;
        if prefix.starts_with(marker::PREFIX) {
            return Err(node.mistake(reserved("this prefix")));
        }
        if !prefixes.contains(&prefix) {
            prefixes.push(prefix);
        }
        Ok(())
    })?;
    Ok(prefixes)
}

fn glob(node: Node) -> Result<String> {
    match node.text()? {
        glob if (1..=MAX_GLOB_BYTES).contains(&glob.len()) => Ok(glob.to_owned()),
        _ => Err(node.must_be(&format!("a pattern such as \"user:*:session\", of at most {MAX_GLOB_BYTES} bytes"))),
    }
}
