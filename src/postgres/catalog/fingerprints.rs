//! The catalog watch: what each table looked like, to tell when DDL has changed its rows or hidden their changes.
//!
//! These types are stored as JSON in the checkpoint table. A new field needs a default.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::survey::{Column, Generated, Oid, Relation, RelationKind};
use super::{Catalog, FaultKind};
use crate::config::{Config, TableName};
use crate::failure::Result;
use crate::postgres::connect::Sql;
use crate::rules::ColumnType;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprints {
    publication: Option<Oid>,
    publication_version: Option<u32>,
    /// A hash of each label of the enums that the tables use.
    labels: BTreeMap<Oid, i64>,
    /// A hash of the attributes of each composite type that they use.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    composites: BTreeMap<Oid, i64>,
    tables: BTreeMap<String, TablePrint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct TablePrint {
    root: Option<Oid>,
    /// A name stays here after its column has gone, so that its return is noticed.
    columns: BTreeMap<String, ColumnPrint>,
    members: BTreeMap<Oid, MemberPrint>,
    /// The catalog rows through which its members are published.
    entries: BTreeSet<Oid>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    faults: BTreeSet<FaultKind>,
    /// Keys made under these types may still be in a cache.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    former_types: BTreeMap<String, BTreeSet<ColumnType>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct ColumnPrint {
    number: i16,
    version: u32,
    #[serde(rename = "type")]
    ty: ColumnType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expression: Option<Oid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct MemberPrint {
    file: Oid,
    /// 0 if it has no TOAST table.
    toast: Oid,
    /// Moves when it leaves a parent and comes back.
    link: u32,
}

impl Fingerprints {
    pub fn publication_oid(&self) -> Option<u32> {
        self.publication
    }

    /// Moves on to `now`, and returns the tables to purge, with causes. A table seen for the first time is adopted with
    /// no purge. If this fails or is cancelled, nothing has changed.
    pub async fn advance(&mut self, sql: &Sql, config: &Config, now: &Catalog) -> Result<Vec<(usize, String)>> {
        let mut next = Self {
            publication: now.publication_oid(),
            publication_version: now.publication().map(|publication| publication.version),
            labels: now.labels.iter().map(|label| (label.oid, label.hash)).collect(),
            composites: now.types.values().filter_map(|ty| Some((ty.oid, ty.attributes?))).collect(),
            tables: BTreeMap::new(),
        };
        let renamed =
            now.labels.iter().filter(|label| self.labels.get(&label.oid).is_some_and(|old| *old != label.hash));
        let altered =
            next.composites.iter().filter(|(oid, new)| self.composites.get(oid).is_some_and(|old| old != *new));
        let redefined: HashSet<_> = renamed.map(|label| label.type_oid).chain(altered.map(|(oid, _)| *oid)).collect();
        let edited = (self.publication, self.publication_version) != (next.publication, next.publication_version);

        let mut purges = Vec::new();
        let mut arrivals = Vec::new();
        for (index, table) in config.tables.iter().enumerate() {
            let name = table.name.to_string();
            let mut print = TablePrint::of(now, index);
            if let Some(old) = self.tables.get(&name) {
                let cause = old
                    .root_change(&print)
                    .or_else(|| old.column_change(&print, now, index, &redefined))
                    .or_else(|| old.member_change(&print, now, index))
                    .or_else(|| edited.then(|| "the publication was changed".to_owned()))
                    .or_else(|| old.coverage_change(&print, now, index));
                match cause {
                    Some(cause) => purges.push((index, format!("{name}: {cause}"))),
                    None => {
                        let new = print.members.keys().filter(|member| !old.members.contains_key(member));
                        arrivals.extend(new.map(|member| (index, *member)));
                    }
                }
                print.remember(old);
            }
            next.tables.insert(name, print);
        }

        let with_rows = now.bringing_rows(sql, &arrivals.iter().map(|(_, member)| *member).collect::<Vec<_>>()).await?;
        arrivals.retain(|(_, member)| with_rows.contains(member));
        arrivals.dedup_by_key(|(table, _)| *table);
        purges.extend(arrivals.into_iter().map(|(table, member)| {
            (
                table,
                format!(
                    "{}: {} was attached, and may hold rows",
                    config.tables[table].name, now.relations[&member].sql
                ),
            )
        }));
        *self = next;
        Ok(purges)
    }

    /// A column's present type and its former ones, also after the table was dropped.
    pub fn types(&self, table: &TableName, column: &str) -> Vec<ColumnType> {
        let Some(print) = self.tables.get(&table.to_string()) else { return Vec::new() };
        let mut types = print.former_types.get(column).cloned().unwrap_or_default();
        types.extend(print.columns.get(column).map(|column| column.ty));
        types.into_iter().collect()
    }

    /// For when no purge is owed.
    pub fn forget_former_types(&mut self) {
        self.tables.values_mut().for_each(|print| print.former_types.clear());
    }
}

impl TablePrint {
    fn of(catalog: &Catalog, table: usize) -> Self {
        let column = |column: &Column| {
            let Column { number, version, expression, .. } = *column;
            (column.name.clone(), ColumnPrint { number, version, expression, ty: catalog.column_type(column.type_oid) })
        };
        let member = |member: &Relation| {
            let link = member.parents.iter().fold(0u32, |sum, link| sum.wrapping_add(link.version));
            (member.oid, MemberPrint { file: member.file, toast: member.toast, link })
        };
        let entries = |member| catalog.publication().map(|ours| catalog.entries(ours, member)).unwrap_or_default();
        Self {
            root: catalog.tables[table].root,
            columns: catalog.root(table).into_iter().flat_map(|root| &root.columns).map(column).collect(),
            members: catalog.members(table).map(member).collect(),
            entries: catalog.members(table).flat_map(entries).collect(),
            faults: catalog.faults.iter().filter(|fault| fault.table == table).map(|fault| fault.kind).collect(),
            former_types: BTreeMap::new(),
        }
    }

    /// Carries over what has to outlast a change.
    fn remember(&mut self, old: &Self) {
        self.former_types.clone_from(&old.former_types);
        let replaced = self.root.is_some() && self.root != old.root;
        for (name, was) in &old.columns {
            if !replaced {
                self.columns.entry(name.clone()).or_insert(*was);
            }
            if self.columns.get(name).is_none_or(|column| column.ty != was.ty) {
                self.former_types.entry(name.clone()).or_default().insert(was.ty);
            }
        }
    }

    fn root_change(&self, new: &Self) -> Option<String> {
        let cause = match (self.root, new.root) {
            (old, new) if old == new => return None,
            (_, None) => "the table was dropped or renamed",
            (None, _) => "the table is back",
            _ => "another table has taken its name",
        };
        Some(cause.to_owned())
    }

    fn column_change(&self, new: &Self, now: &Catalog, table: usize, redefined: &HashSet<Oid>) -> Option<String> {
        let moved = self.moved(new, now).next().is_some();
        now.root(table)?.columns.iter().find_map(|column| {
            let renamed = || self.columns.values().find(|was| was.number == column.number);
            let (was, is) = (self.columns.get(&column.name).or_else(renamed)?, &new.columns[&column.name]);
            // Any rewrite touches a column that was added with a default, but only its own replaces that default.
            let kept_its_default = is.expression.is_some() && is.expression == was.expression;
            let change = if was.number != is.number {
                "was replaced by another of that name"
            } else if !print_alike(was.ty, is.ty) {
                "has another type"
            } else if moved && was.version != is.version && !kept_its_default {
                "was rewritten"
            } else if column.generated == Some(Generated::Virtual) && !kept_its_default {
                "has another expression"
            } else if now.type_holds(column.type_oid, redefined) {
                "had an enum label renamed or a composite type altered"
            } else {
                return None;
            };
            Some(format!("column \"{}\" {change}", column.name))
        })
    }

    fn member_change(&self, new: &Self, now: &Catalog, table: usize) -> Option<String> {
        if self.members.iter().any(|(oid, was)| new.members.get(oid).is_none_or(|member| member.link != was.link)) {
            return Some("a partition or child was detached or dropped".to_owned());
        }
        // SET UNLOGGED and back leaves no trace but a rewrite that no new column explains. PostgreSQL refuses it for
        // a table that a publication names.
        let last_column = |print: &Self| print.columns.values().map(|column| column.number).max();
        let ours = now.publication().filter(|_| last_column(new) <= last_column(self))?;
        let suspect = |leaf: &&Relation| leaf.toast != 0 && !ours.tables.contains_key(&leaf.oid);
        let leaf = self.moved(new, now).find(suspect)?;
        Some(format!("{} was rewritten, as when it is unlogged for a while", now.describe(table, &[leaf])))
    }

    fn coverage_change(&self, new: &Self, now: &Catalog, table: usize) -> Option<String> {
        if !self.faults.is_subset(&new.faults) {
            return Some("it is covered again, and changes may have been missed".to_owned());
        }
        let ours = now.publication()?;
        let leaf = now.leaves(table).find(|leaf| {
            let entries = now.entries(ours, leaf);
            !entries.is_empty() && !entries.iter().any(|entry| self.entries.contains(entry))
        })?;
        Some(format!("{} was added to the publication", leaf.sql))
    }

    /// The leaves that ALTER TABLE may have rewritten. VACUUM FULL, CLUSTER and TRUNCATE make a new file too, but they
    /// keep the TOAST table's oid.
    fn moved<'a>(&'a self, new: &'a Self, now: &'a Catalog) -> impl Iterator<Item = &'a Relation> {
        let rewritten =
            |was: &MemberPrint, is: &MemberPrint| was.file != is.file && (is.toast == 0 || was.toast != is.toast);
        new.members
            .iter()
            .filter(move |(oid, member)| self.members.get(oid).is_some_and(|was| rewritten(was, member)))
            .map(|(oid, _)| &now.relations[oid])
            .filter(|member| member.kind == RelationKind::Table)
    }
}

fn print_alike(old: ColumnType, new: ColumnType) -> bool {
    let is_string = |ty: ColumnType| ty.base == Type::TEXT.oid() || ty.base == Type::VARCHAR.oid();
    old == new || (old.array == new.array && is_string(old) && is_string(new))
}
