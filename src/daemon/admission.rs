//! What is checked before a configuration comes into force, at the start and on a reload.

use crate::config::Config;
use crate::failure::{Failure, Kind, Result};
use crate::journal;
use crate::postgres::catalog::{Catalog, FaultKind};
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::connect::Sql;
use crate::postgres::server::Facts;

/// Refuses a configuration that this database cannot serve. A table that broke under rules already in use is no
/// reason to stop: the other tables' keys would go stale too.
pub async fn admit(sql: &Sql, config: &Config) -> Result<()> {
    Facts::read(sql).await?.require_logical_decoding()?;
    let checkpoint = Checkpoint::read(sql, &config.postgres.slot).await?;
    let in_use = |table: &str, rule: &str| {
        let mut records =
            checkpoint.iter().flat_map(|checkpoint| checkpoint.regions.values()).flat_map(|region| &region.targets);
        records.any(|record| record.target.table == table && record.target.rule == rule)
    };
    let catalog = Catalog::load(sql, config).await?;
    let refused = catalog.faults().iter().find(|fault| {
        let table = &config.tables[fault.table];
        let is_new = || !table.rules.iter().all(|rule| in_use(&table.name.to_string(), rule.text()));
        match fault.kind {
            FaultKind::Identity => true,
            FaultKind::Missing => is_new(),
            FaultKind::Unpublished => checkpoint.is_some() && is_new(),
        }
    });
    match refused.map(|fault| fault.failure.clone()) {
        Some(failure) if failure.kind == Kind::Usage => Err(failure),
        Some(failure) => Err(Failure { kind: Kind::Refused, ..failure }),
        None => Checkpoint::require(sql, &config.postgres.slot).await.map(drop),
    }
}

/// Any other trouble with the journal is reported while the deletes go on.
pub fn refuse_newer_journal(config: &Config) -> Result<()> {
    match journal::Reader::open(&config.journal.path) {
        Err(failure) if failure.kind == Kind::Refused => Err(failure),
        _ => Ok(()),
    }
}
