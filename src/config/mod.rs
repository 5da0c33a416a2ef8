//! The TOML file, checked. Every mistake is a usage failure that shows its place in the file.

mod keys;
mod node;
mod regions;
mod sections;
mod source;
mod spelling;
mod table_name;
mod tables;
#[cfg(test)]
mod tests;
mod variables;

use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::failure::{Failure, Result};
use crate::postgres::connect;
use crate::region;
use crate::rules::Rule;
use node::Node;
use source::Source;
pub use spelling::{advice, nearest};
pub use table_name::TableName;

#[derive(Clone, Debug)]
pub struct Config {
    pub path: PathBuf,
    pub postgres: Postgres,
    pub regions: Vec<Region>,
    pub tables: Vec<Table>,
    pub delivery: Delivery,
    pub journal: Journal,
    pub http: Http,
    pub outbox: Outbox,
    source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Postgres {
    pub address: connect::Address,
    pub slot: String,
    /// The exact name, which SQL needs quoted.
    pub publication: String,
    pub max_held_wal: u64,
    pub key_columns_only: bool,
    pub on_failover: OnFailover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailover {
    Purge,
    Continue,
}

#[derive(Clone, Debug)]
pub struct Region {
    pub name: String,
    pub address: region::Address,
    pub postgres_replicas: Vec<connect::Address>,
    /// Never empty: a region without a prefix has `""`.
    pub prefixes: Vec<String>,
    pub never_purge: Vec<String>,
}

/// All the entries of one table.
#[derive(Clone, Debug)]
pub struct Table {
    pub name: TableName,
    pub rules: Vec<Rule>,
    span: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    pub sweep_after: Option<Duration>,
    pub purge_rate: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Journal {
    pub path: PathBuf,
    pub retention: Duration,
    pub max_size: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outbox {
    pub prefixes: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| {
            Failure::usage(format!("cannot read {}: {error}", path.display())).fix(match error.kind() {
                std::io::ErrorKind::InvalidData => "save the file as UTF-8",
                _ => "name the configuration file with --config PATH, or write one with `pgsqueal init`",
            })
        })?;
        Self::parse(&text, path)
    }

    /// Reads `text` as if it were the file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let source = Source::new(text, path)?;
        let document = source.document()?;
        let file = Node::root(&source, &document).section(keys::FILE)?;
        let postgres = sections::postgres(&file)?;
        let regions = regions::read(&file)?;
        Ok(Self {
            path: path.to_owned(),
            postgres,
            tables: tables::read(&file, &regions)?,
            delivery: sections::delivery(&file)?,
            journal: sections::journal(&file)?,
            http: sections::http(&file)?,
            outbox: sections::outbox(&file, &regions)?,
            regions,
            source: source.clone(),
        })
    }

    pub fn region(&self, name: &str) -> Result<&Region> {
        self.regions.iter().find(|region| region.name == name).ok_or_else(|| {
            Failure::usage(format!("{} has no region {name:?}", self.path.display()))
                .fix(spelling::advice(name, self.regions.iter().map(|region| region.name.as_str())))
        })
    }

    pub fn table(&self, as_typed: &str) -> Result<&Table> {
        let name: TableName = as_typed.parse()?;
        self.tables.iter().find(|table| table.name == name).ok_or_else(|| {
            let names: Vec<_> = self.tables.iter().map(|table| table.name.to_string()).collect();
            Failure::usage(format!("{} has no table {name}", self.path.display()))
                .fix(spelling::advice(as_typed, names.iter().map(String::as_str)))
        })
    }

    pub fn mistake_in_table(&self, table: &Table, cause: &str) -> Failure {
        self.source.mistake(table.span.clone(), cause)
    }

    /// Points at the rule's first mention of the column.
    pub fn mistake_in_column(&self, rule: &Rule, column: &str, cause: &str) -> Failure {
        let span = rule.column_spans.iter().find(|(name, _)| name == column).map_or(&rule.span, |(_, span)| span);
        self.source.mistake(span.clone(), cause)
    }
}
