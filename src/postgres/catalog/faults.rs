//! The ways in which a table can fall short of being covered, each with its mend.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Catalog;
use super::publication::Shortfall;
use super::survey::{Column, Generated, Relation, RelationKind};
use crate::config::{Config, advice};
use crate::failure::Failure;
use crate::rules::Rule;

const RUN_SETUP: &str = "pgsqueal setup";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// An index into `config.tables`.
    pub table: usize,
    pub kind: FaultKind,
    pub failure: Failure,
    /// It lies in the publication alone.
    pub setup_mends: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// No such table or column, or one that no rule can use.
    Missing,
    /// Changes are not sent.
    Unpublished,
    /// Old values are not sent.
    Identity,
}

impl Fault {
    /// Whether changes go unnoticed. A change that only lacks its old values is noticed, and its rule is purged.
    pub fn is_blind(&self) -> bool {
        self.kind != FaultKind::Identity
    }
}

impl Catalog {
    pub(super) fn find_faults(&self, config: &Config) -> Vec<Fault> {
        let mut faults = Vec::new();
        for (index, table) in config.tables.iter().enumerate() {
            let mut add = |kind, setup_mends, failures: Vec<Failure>| {
                faults.extend(failures.into_iter().map(|failure| Fault { table: index, kind, failure, setup_mends }));
            };
            match self.usable_root(index) {
                Err((cause, fix)) => {
                    add(FaultKind::Missing, false, vec![config.mistake_in_table(table, &cause).fix(fix)]);
                }
                Ok(root) => {
                    add(FaultKind::Missing, false, self.unusable_columns(config, index, root));
                    add(FaultKind::Unpublished, false, self.unpublishable_members(index));
                    add(FaultKind::Unpublished, true, self.publication_faults(config, index));
                    add(FaultKind::Identity, false, self.identity_fault(config, index).into_iter().collect());
                }
            }
        }
        faults
    }

    /// Otherwise the cause and the fix.
    fn usable_root(&self, table: usize) -> Result<&Relation, (String, &'static str)> {
        const USE_BASE_TABLES: &str = "write the rules on the tables that it reads";
        const USE_OUTBOX: &str = "call pgsqueal.invalidate(key) in the transaction that refreshes it, \
                                  and list the keys' prefix under [outbox]";
        let name = &self.tables[table].name;
        let Some(root) = self.root(table) else {
            let fix = "create it, or spell its name as SQL does: users, shop.orders, \"Shop\".\"Order\"";
            return Err((format!("table {name} does not exist"), fix));
        };
        let (what, fix) = match root.kind {
            RelationKind::Table | RelationKind::Partitioned => return Ok(root),
            RelationKind::View => ("a view, which has no changes of its own", USE_BASE_TABLES),
            RelationKind::MaterializedView => ("a materialized view, which cannot be published", USE_OUTBOX),
            RelationKind::Foreign => {
                ("a foreign table, whose changes are not in this server's WAL", "run pgsqueal where its rows are")
            }
            RelationKind::Other => ("not a table", "name the table that holds the rows"),
        };
        Err((format!("{name} is {what}"), fix))
    }

    fn unusable_columns(&self, config: &Config, table: usize, root: &Relation) -> Vec<Failure> {
        let table = &config.tables[table];
        let mut failures = Vec::new();
        for rule in &table.rules {
            for name in rule.columns() {
                let mistake = |cause: &str| config.mistake_in_column(rule, name, cause);
                let Some(column) = root.column(name) else {
                    let fix = advice(name, root.columns.iter().map(|column| column.name.as_str()));
                    failures.push(mistake(&format!("{} has no column \"{name}\"", table.name)).fix(fix));
                    continue;
                };
                if !self.can_send(column.generated) {
                    let why = match column.generated {
                        Some(Generated::Virtual) => "a virtual generated column, which PostgreSQL never sends",
                        _ => "a generated column, which PostgreSQL sends only from version 18",
                    };
                    let mistake = mistake(&format!("{}.{} is {why}", table.name, column.sql));
                    failures.push(mistake.fix("use the columns that it is computed from, as in {email|lower}"));
                } else if let Some(cause) = rule.misfit(name, self.column_type(column.type_oid)) {
                    failures.push(mistake(&cause));
                } else if let Some((value, fix)) = self.unknown_label(rule, column) {
                    let cause = format!("`when` can never match: the enum of column {name} has no label {value:?}");
                    failures.push(mistake(&cause).fix(fix));
                }
            }
        }
        failures
    }

    /// A value in `when` that is misspelled or was renamed, and the fix. Its rows would never have their keys deleted.
    fn unknown_label<'r>(&self, rule: &'r Rule, column: &Column) -> Option<(&'r str, String)> {
        let ty = self.column_type(column.type_oid);
        self.types.get(&ty.base).filter(|base| base.category == 'E' && !ty.array)?;
        let labels = || self.labels.iter().filter(|label| label.type_oid == ty.base).map(|label| label.text.as_str());
        let is_label = |value: &str| labels().any(|label| label.to_lowercase() == value.to_lowercase());
        let value = rule.wanted_values(&column.name).into_iter().find(|value| !is_label(value))?;
        Some((value, advice(value, labels())))
    }

    /// Members whose changes no publication can send.
    fn unpublishable_members(&self, table: usize) -> Vec<Failure> {
        let mut failures = Vec::new();
        let unlogged: Vec<_> = self.leaves(table).filter(|leaf| leaf.unlogged).collect();
        if !unlogged.is_empty() {
            let cause = format!("changes of {} are not in the WAL: it is UNLOGGED", self.describe(table, &unlogged));
            let mends: Vec<_> = unlogged.iter().map(|leaf| format!("ALTER TABLE {} SET LOGGED;", leaf.sql)).collect();
            failures.push(Failure::refused(cause).fix(mends.join("\n")));
        }
        let foreign: Vec<_> = self.members(table).filter(|member| member.kind == RelationKind::Foreign).collect();
        if !foreign.is_empty() {
            let members = self.describe(table, &foreign);
            let cause = format!("changes of {members} are not in this server's WAL: it is a foreign table");
            failures
                .push(Failure::refused(cause).fix("name the local partitions or children in place of their parent"));
        }
        failures
    }

    fn publication_faults(&self, config: &Config, table: usize) -> Vec<Failure> {
        let tree = &self.tables[table];
        let fault = |lack: String| {
            Failure::refused(format!("publication {} {lack}", config.postgres.publication)).fix(RUN_SETUP)
        };
        let Some(publication) = self.publication() else {
            return vec![fault(format!("does not exist, so no change of {} is sent", tree.name))];
        };
        let mut failures = Vec::new();
        if !publication.every_action {
            failures.push(fault(format!("does not send every INSERT, UPDATE, DELETE and TRUNCATE of {}", tree.name)));
        }
        if self.is_sent_via_root(publication, table) {
            failures.push(fault(format!(
                "has publish_via_partition_root on, which hides the TRUNCATE of a partition of {}",
                tree.name
            )));
        }
        let mut lacking = BTreeMap::<_, Vec<_>>::new();
        let mut note = |relation| {
            if let Some(shortfall) = self.shortfall(publication, relation, |column| tree.columns.contains(column)) {
                lacking.entry(shortfall).or_default().push(relation);
            }
        };
        self.leaves(table).filter(|leaf| !leaf.unlogged).for_each(&mut note);
        if self.leaves(table).next().is_none() {
            // Its first partition would not be sent.
            self.root(table).into_iter().for_each(&mut note);
        }
        failures.extend(lacking.into_iter().map(|(shortfall, leaves)| {
            let leaves = self.describe(table, &leaves);
            fault(match shortfall {
                Shortfall::Absent => format!("does not include {leaves}"),
                Shortfall::RowFilter => format!("has a row filter on {leaves}"),
                Shortfall::LeavesOut(column) => format!("has a column list without \"{column}\" on {leaves}"),
                Shortfall::Generated(column) => format!("does not send the generated column \"{column}\" of {leaves}"),
            })
        }));
        failures
    }

    /// Names some members of a table in a few words, however many they are.
    pub(super) fn describe(&self, table: usize, members: &[&Relation]) -> String {
        let tree = &self.tables[table];
        match members {
            [first, others @ ..] if Some(first.oid) != tree.root => match others.len() {
                0 => format!("{} (part of {})", first.sql, tree.name),
                more => format!("{} (part of {}, and {more} more like it)", first.sql, tree.name),
            },
            _ => tree.name.to_string(),
        }
    }
}
