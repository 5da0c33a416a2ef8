//! Which keys the configuration owns in a region.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Region, TableName};
use crate::rules::{ColumnType, Owned, Pattern};

/// Stands for the table of the outbox's keys, whose rules are its prefixes.
pub const OUTBOX: &str = "pgsqueal.invalidate";

/// The unit of a purge: one rule under one of a region's prefixes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    pub table: String,
    /// The template, or an outbox prefix.
    pub rule: String,
    pub prefix: String,
    /// Differs when the rule's conditions do.
    pub digest: String,
}

pub fn targets(config: &Config, region: &Region) -> Vec<Target> {
    let rules = config.tables.iter().flat_map(|table| {
        let rules = table.rules.iter().filter(|rule| rule.applies_to(&region.name));
        rules.map(|rule| (table.name.to_string(), rule.text(), rule.digest()))
    });
    let outbox = config.outbox.prefixes.iter().map(|prefix| (OUTBOX.to_owned(), prefix.as_str(), String::new()));
    let under_prefixes = |(table, rule, digest): (String, &str, String)| {
        let target = Target { table, rule: rule.to_owned(), prefix: String::new(), digest };
        region.prefixes.iter().map(move |prefix| Target { prefix: prefix.clone(), ..target.clone() })
    };
    rules.chain(outbox).flat_map(under_prefixes).collect()
}

/// The keys that each of these targets can have produced, with columns of any of these types.
pub fn patterns<'a>(
    config: &Config,
    targets: impl IntoIterator<Item = &'a Target>,
    types: impl Fn(&TableName, &str) -> Vec<ColumnType>,
) -> Vec<(&'a Target, Pattern)> {
    let tables: HashMap<_, _> = config.tables.iter().map(|table| (table.name.to_string(), table)).collect();
    let pattern = |target: &Target| {
        if target.table == OUTBOX {
            return Some(Pattern::of_outbox(&target.prefix, &target.rule));
        }
        let table = tables.get(&target.table)?;
        let rule = table.rules.iter().find(|rule| rule.text() == target.rule)?;
        Some(Pattern::of_rule(rule, &target.prefix, &|column| types(&table.name, column)))
    };
    targets.into_iter().filter_map(|target| Some((target, pattern(target)?))).collect()
}

/// What a purge of these targets removes from the region.
pub fn owned<'a>(
    config: &Config,
    region: &Region,
    targets: impl IntoIterator<Item = &'a Target>,
    types: impl Fn(&TableName, &str) -> Vec<ColumnType>,
) -> Owned {
    Owned::new(patterns(config, targets, types).into_iter().map(|(_, pattern)| pattern).collect(), &region.never_purge)
}
