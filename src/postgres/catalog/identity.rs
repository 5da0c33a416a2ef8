//! Whether each leaf's replica identity supplies the old values that the rules need, and if not, the cheapest
//! identity that does so without making a write fail.

use std::collections::BTreeSet;

use tokio_postgres::types::Type;

use super::Catalog;
use super::publication::Publication;
use super::survey::{Column, Generated, Identity, Relation, RelationKind, UniqueIndex};
use crate::config::Config;
use crate::failure::Failure;

const LONGEST_NAME: usize = 63;

enum Remedy<'a> {
    Existing(&'a UniqueIndex),
    /// Over the columns of a unique index and more, so it rejects no row.
    NewIndex(Vec<&'a Column>),
    Full,
}

impl Catalog {
    pub(super) fn identity_fault(&self, config: &Config, table: usize) -> Option<Failure> {
        let (root, tree) = (self.root(table)?, &self.tables[table]);
        // A column that cannot be sent at all is another fault.
        let withholds = |leaf: &Relation, name: &str| {
            leaf.identity != Identity::Full
                && root.column(name).is_some_and(|column| self.can_send(column.generated))
                && !leaf.identity_index().is_some_and(|index| index.columns.iter().any(|column| column == name))
        };
        let lacks_identity = |leaf: &Relation| leaf.identity != Identity::Full && leaf.identity_index().is_none();
        let wanting: Vec<_> = self
            .leaves(table)
            .filter(|leaf| lacks_identity(leaf) || tree.old_columns.iter().any(|name| withholds(leaf, name)))
            .collect();
        let first = *wanting.first()?;
        let leaves = self.describe(table, &wanting);
        let mut rules = config.tables[table].rules.iter().filter(|rule| rule.needs_old_values());
        let needy = rules
            .find_map(|rule| Some((rule.text(), rule.key_columns().into_iter().find(|name| withholds(first, name))?)));
        let cause = match needy {
            Some((rule, column)) if !lacks_identity(first) => {
                let place = if Some(first.oid) == tree.root { String::new() } else { format!(" for {leaves}") };
                let name = &tree.name;
                format!("rule \"{rule}\" needs the old value of {name}.{column}, which PostgreSQL does not send{place}")
            }
            _ => {
                let why = match first.identity {
                    Identity::Nothing => "it is set to NOTHING",
                    Identity::Index => "its index was dropped",
                    _ => "no primary key, or a deferrable one",
                };
                format!("{leaves} has no replica identity ({why}), so its UPDATE and DELETE fail when it is published")
            }
        };
        let mut steps = Vec::new();
        let changes: Vec<_> = wanting.iter().filter_map(|leaf| self.mend(config, leaf, &mut steps)).collect();
        // While ALTER TABLE waits for its lock, every query on the table queues behind it.
        steps.extend((!changes.is_empty()).then(|| "SET lock_timeout = '2s';".to_owned()));
        steps.extend(changes);
        Some(Failure::refused(cause).fix(steps.join("\n")))
    }

    /// What a partition that is made later will lack: it inherits its root's primary key, but no other identity.
    pub fn lack_of_later_partitions(&self, table: usize) -> Option<Failure> {
        let (root, tree) =
            (self.root(table).filter(|root| root.kind == RelationKind::Partitioned)?, &self.tables[table]);
        let outcome = match root.indexes.iter().find(|index| index.is_primary) {
            None => "has no primary key, so UPDATE and DELETE will fail in a new partition",
            Some(key) if tree.old_columns.iter().all(|name| key.columns.contains(name)) => return None,
            Some(_) => "has rules beyond its primary key, so UPDATE and DELETE will cause purges in a new partition",
        };
        let cause = format!("{} {outcome} until that has a replica identity of its own", tree.name);
        Some(
            Failure::refused(cause).fix("set REPLICA IDENTITY on each new partition, in the transaction that makes it"),
        )
    }

    /// The statement that sets a leaf's identity, if any is safe. What has to come first, so that no write fails in
    /// between, is added to `steps`, with comments for what SQL cannot do.
    fn mend(&self, config: &Config, leaf: &Relation, steps: &mut Vec<String>) -> Option<String> {
        let table = &leaf.sql;
        let columns = self.columns_of(leaf);
        let needed: Vec<_> = columns
            .iter()
            .filter(|column| self.can_send(column.generated))
            .filter(|column| self.trees_of(leaf).any(|tree| tree.old_columns.contains(&column.name)))
            .collect();
        let remedy = self.remedy(leaf, &needed);
        let identity: Vec<_> = match &remedy {
            Remedy::Existing(index) => columns.iter().filter(|column| index.columns.contains(&column.name)).collect(),
            Remedy::NewIndex(columns) => columns.clone(),
            Remedy::Full => columns.iter().collect(),
        };
        let full = matches!(remedy, Remedy::Full);
        if let Some(obstacle) = self.obstacle(leaf, &identity, full) {
            steps.push(
                format!("-- No replica identity is safe for {table} while {obstacle}.").replace(['\n', '\r'], " "),
            );
            steps.push("-- Change that, or give the rules NOT NULL columns and the table a primary key.".to_owned());
            return None;
        }
        if let Some(ours) = self.publication().filter(|ours| self.conflict(ours, leaf, &identity, full).is_some()) {
            if self.column_list(ours, leaf).is_some() {
                let change = |verb| format!("ALTER PUBLICATION {} {verb} TABLE ONLY {table};", ours.sql);
                steps.push(format!("BEGIN; {} {} COMMIT;", change("DROP"), change("ADD")));
            }
            if !ours.stored_generated && self.guards_generated(&identity).is_some() {
                steps.push(format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored);", ours.sql));
            }
        }
        let clause = match remedy {
            Remedy::Existing(index) if index.is_primary => "DEFAULT".to_owned(),
            Remedy::Existing(index) => format!("USING INDEX {}", index.sql),
            Remedy::NewIndex(columns) => {
                let name = index_name(leaf, &columns);
                let list: Vec<_> = columns.iter().map(|column| column.sql.as_str()).collect();
                steps.push(format!("CREATE UNIQUE INDEX CONCURRENTLY {name} ON {table} ({});", list.join(", ")));
                format!("USING INDEX {name}")
            }
            Remedy::Full => "FULL".to_owned(),
        };
        if full && config.postgres.key_columns_only {
            steps.push("-- Also set key_columns_only = false, which REPLICA IDENTITY FULL rules out.".to_owned());
        }
        Some(format!("ALTER TABLE {table} REPLICA IDENTITY {clause};"))
    }

    fn remedy<'a>(&'a self, leaf: &'a Relation, needed: &[&'a Column]) -> Remedy<'a> {
        let present = leaf.identity_index();
        // Other subscribers find rows by the present identity, and their row filters may use only its columns.
        let kept = present.filter(|_| self.other_publications(leaf).next().is_some());
        let required: BTreeSet<_> =
            needed.iter().map(|column| &column.name).chain(kept.into_iter().flat_map(|index| &index.columns)).collect();
        let fitting = leaf.indexes.iter().filter(|index| required.iter().all(|name| index.columns.contains(name)));
        if let Some(index) = fitting.min_by_key(|index| (!index.is_primary, index.columns.len())) {
            return Remedy::Existing(index);
        }
        let base = present.or_else(|| leaf.indexes.iter().min_by_key(|index| (!index.is_primary, index.columns.len())));
        let Some(base) = base else { return Remedy::Full };
        let added: Vec<_> = needed.iter().copied().filter(|column| !base.columns.contains(&column.name)).collect();
        if !added.iter().all(|column| self.suits_an_index(column)) {
            return Remedy::Full;
        }
        let columns = self.columns_of(leaf);
        let base = base.columns.iter().filter_map(|name| columns.iter().find(|column| column.name == *name));
        Remedy::NewIndex(base.chain(added).collect())
    }

    /// Documents and arrays are left out: some have no B-tree ordering, and a large one would not fit an index entry.
    fn suits_an_index(&self, column: &Column) -> bool {
        let ty = self.column_type(column.type_oid);
        // Booleans, dates, enums, addresses, numbers, strings and intervals.
        let ordered = self.types.get(&ty.base).is_some_and(|base| "BDEINST".contains(base.category));
        column.not_null && !ty.array && (ordered || ty.base == Type::UUID.oid())
    }

    fn other_publications<'a>(&'a self, leaf: &'a Relation) -> impl Iterator<Item = &'a Publication> {
        self.publications.iter().filter(|other| !other.configured && other.checks_writes && self.publishes(other, leaf))
    }

    /// What would make writes fail under this identity, and is not ours to change.
    fn obstacle(&self, leaf: &Relation, identity: &[&Column], full: bool) -> Option<String> {
        let is_virtual = |column: &&&Column| column.generated == Some(Generated::Virtual);
        match identity.iter().find(is_virtual) {
            Some(column) => Some(format!("it has the virtual generated column {}", column.sql)),
            None => self.other_publications(leaf).find_map(|other| self.conflict(other, leaf, identity, full)),
        }
    }

    /// Why PostgreSQL would refuse UPDATE and DELETE of a leaf with this identity in this publication.
    pub(super) fn conflict(
        &self,
        publication: &Publication,
        leaf: &Relation,
        identity: &[&Column],
        full: bool,
    ) -> Option<String> {
        let name = &publication.sql;
        match self.column_list(publication, leaf) {
            Some(list) => (full || identity.iter().any(|column| !list.contains(&column.name)))
                .then(|| format!("publication {name} has a column list on it")),
            None => self
                .guards_generated(identity)
                .filter(|_| !publication.stored_generated)
                .map(|column| format!("publication {name} leaves out its generated column {}", column.sql)),
        }
    }

    /// From version 18, a generated column in the identity has to be published.
    pub(super) fn guards_generated<'a>(&self, identity: &[&'a Column]) -> Option<&'a Column> {
        identity.iter().copied().find(|column| column.generated.is_some() && self.major_version >= 18)
    }

    /// The columns of a leaf's present identity.
    pub(super) fn identity_columns<'a>(&'a self, leaf: &'a Relation) -> Vec<&'a Column> {
        let index = leaf.identity_index();
        let included = |column: &&Column| {
            leaf.identity == Identity::Full || index.is_some_and(|index| index.columns.contains(&column.name))
        };
        self.columns_of(leaf).iter().filter(included).collect()
    }
}

/// A name that needs no quotes, and that no other leaf gets.
fn index_name(leaf: &Relation, columns: &[&Column]) -> String {
    let parts: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
    let name = format!("{}_{}_identity", leaf.name, parts.join("_"));
    let plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if plain && name.len() <= LONGEST_NAME { name } else { format!("identity_{}_{}", leaf.oid, columns.len()) }
}
