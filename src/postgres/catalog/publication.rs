//! What a publication sends of a leaf.

use std::collections::HashMap;

use serde::Deserialize;

use super::Catalog;
use super::survey::{Generated, Oid, Relation, RelationKind};

#[derive(Deserialize)]
pub struct Publication {
    pub oid: Oid,
    pub sql: String,
    pub version: u32,
    /// It is the one that the configuration names.
    pub configured: bool,
    pub all_tables: bool,
    pub via_root: bool,
    pub every_action: bool,
    /// It publishes UPDATE or DELETE, so PostgreSQL refuses those that it could not send in full.
    pub checks_writes: bool,
    pub stored_generated: bool,
    /// The entry for each schema.
    pub schemas: HashMap<Oid, Oid>,
    /// Only the entries for relations that the catalog knows.
    pub tables: HashMap<Oid, Entry>,
}

#[derive(Deserialize)]
pub struct Entry {
    pub oid: Oid,
    pub filtered: bool,
    pub columns: Option<Vec<String>>,
}

/// Why a publication does not send all that the rules need of a leaf.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall<'a> {
    Absent,
    RowFilter,
    LeavesOut(&'a str),
    Generated(&'a str),
}

impl Catalog {
    /// The catalog rows through which a leaf is published. Any one of them is enough.
    pub(super) fn entries(&self, publication: &Publication, leaf: &Relation) -> Vec<Oid> {
        let through = |above: &Relation| {
            let named = publication.tables.get(&above.oid).map(|entry| entry.oid);
            named.into_iter().chain(publication.schemas.get(&above.schema).copied())
        };
        self.lineage(leaf).flat_map(through).chain(publication.all_tables.then_some(publication.oid)).collect()
    }

    pub(super) fn publishes(&self, publication: &Publication, leaf: &Relation) -> bool {
        !self.entries(publication, leaf).is_empty()
    }

    /// The entry whose row filter and column list apply to a leaf.
    pub(super) fn governing_entry<'a>(&self, publication: &'a Publication, leaf: &Relation) -> Option<&'a Entry> {
        let levels = if publication.via_root { usize::MAX } else { 1 };
        self.lineage(leaf).take(levels).filter_map(|above| publication.tables.get(&above.oid)).last()
    }

    pub(super) fn column_list<'a>(&self, publication: &'a Publication, leaf: &Relation) -> Option<&'a [String]> {
        self.governing_entry(publication, leaf)?.columns.as_deref()
    }

    /// What is lacking for rules that name these columns. Those that can never be sent are not its concern.
    pub(super) fn shortfall<'a>(
        &'a self,
        publication: &Publication,
        leaf: &'a Relation,
        used: impl Fn(&str) -> bool,
    ) -> Option<Shortfall<'a>> {
        if !self.publishes(publication, leaf) {
            return Some(Shortfall::Absent);
        }
        let filtered = self.governing_entry(publication, leaf).is_some_and(|entry| entry.filtered);
        if filtered && !publication.schemas.contains_key(&leaf.schema) {
            return Some(Shortfall::RowFilter);
        }
        let list = self.column_list(publication, leaf);
        let mut needed = self.columns_of(leaf).iter().filter(|column| used(&column.name));
        needed.find_map(|column| match list {
            _ if !self.can_send(column.generated) => None,
            Some(list) => (!list.contains(&column.name)).then_some(Shortfall::LeavesOut(&column.name)),
            None => (column.generated.is_some() && !publication.stored_generated)
                .then_some(Shortfall::Generated(&column.name)),
        })
    }

    pub(super) fn can_send(&self, generated: Option<Generated>) -> bool {
        generated.is_none_or(|generated| generated == Generated::Stored && self.major_version >= 18)
    }

    /// With `publish_via_partition_root`, truncating a partition sends nothing, and an old row can claim values that
    /// it lacks.
    pub(super) fn is_sent_via_root(&self, publication: &Publication, table: usize) -> bool {
        publication.via_root
            && self.root(table).is_some_and(|root| root.kind == RelationKind::Partitioned || root.is_partition)
    }
}
