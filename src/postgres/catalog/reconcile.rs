//! The fewest statements that make the publication serve the rules. Each needless one would cost a purge.

use std::collections::HashSet;

use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use super::Catalog;
use super::publication::{Publication, Shortfall};
use super::survey::{Generated, Identity, Relation, RelationKind, ask, oid_array};
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::postgres::connect::Sql;

/// With the slot's name, the comment by which `setup` and `teardown` know their own publication.
const SIGNATURE: &str = "Made by pgsqueal setup for slot ";
const EVERY_ACTION: &str = "publish = 'insert, update, delete, truncate'";
const STORED_GENERATED: &str = "publish_generated_columns = stored";

#[derive(Default)]
pub struct Plan {
    /// For one transaction. They are safe only while there is no refusal.
    pub statements: Vec<String>,
    /// Every reason not to run them.
    pub refusals: Vec<Failure>,
    /// The tables that they add to the publication, which takes their owner.
    pub added: Vec<u32>,
}

/// Whose the configured publication is.
#[derive(Default, Deserialize)]
pub struct Tenure {
    /// The slot for which `setup` made it; `None` if it is someone else's.
    pub made_for: Option<String>,
    /// What it publishes besides the configured tables: the names that DROP takes.
    surplus: Vec<String>,
}

impl Catalog {
    /// `None` if the publication does not exist.
    pub async fn tenure(&self, sql: &Sql, config: &Config) -> Result<Option<Tenure>> {
        let query = format!(
            "SELECT json_build_object(
                 'made_for', substring(obj_description(p.oid, 'pg_publication') FROM '^{SIGNATURE}(.*)'),
                 'surplus', ARRAY(SELECT prrelid::regclass::text FROM pg_publication_rel
                                  WHERE prpubid = p.oid AND prrelid NOT IN (SELECT unnest({})) ORDER BY 1))
             FROM pg_publication p WHERE p.pubname = {}",
            oid_array(self.relations.keys().copied()),
            escape_literal(&config.postgres.publication),
        );
        ask(sql, &query).await
    }

    /// `shared` says that another slot is known to read the publication, so that its other tables have to stay.
    pub async fn plan(&self, sql: &Sql, config: &Config, shared: bool) -> Result<Plan> {
        let tenure = self.tenure(sql, config).await?.unwrap_or_default();
        let mut plan = Plan::default();
        plan.refusals.extend(self.faults.iter().filter(|fault| !fault.setup_mends).map(|fault| fault.failure.clone()));
        plan.refusals.extend((0..self.tables.len()).filter_map(|table| self.hazard(config, table)));
        if config.postgres.key_columns_only {
            plan.refusals.extend(self.column_lists_unavailable());
        }
        match self.publication() {
            None => self.create(config, &mut plan),
            Some(publication) => self.amend(config, publication, &tenure, shared, &mut plan),
        }
        Ok(plan)
    }

    /// What would make a table's UPDATE and DELETE fail once it is published, although no leaf lacks an identity.
    fn hazard(&self, config: &Config, table: usize) -> Option<Failure> {
        let root = self.root(table)?;
        let is_bare = root.kind == RelationKind::Partitioned && root.children.is_empty();
        if is_bare && !root.indexes.iter().any(|index| index.is_primary) {
            let fix = "add a primary key, or make a first partition with REPLICA IDENTITY FULL";
            return self.lack_of_later_partitions(table).map(|lack| lack.fix(fix));
        }
        let full: Vec<_> = self.leaves(table).filter(|leaf| leaf.identity == Identity::Full).collect();
        let virtual_column =
            |leaf| self.columns_of(leaf).iter().find(|column| column.generated == Some(Generated::Virtual));
        let (leaves, clash, or_else) = match full.iter().find_map(|leaf| Some((*leaf, virtual_column(leaf)?))) {
            Some((leaf, column)) => {
                (vec![leaf], format!("the virtual generated column {}", column.sql), "drop that column")
            }
            None if config.postgres.key_columns_only && !full.is_empty() => {
                (full, "the column list of key_columns_only".to_owned(), "set key_columns_only = false")
            }
            None => return None,
        };
        let leaves = self.describe(table, &leaves);
        let cause = format!("{leaves} has REPLICA IDENTITY FULL: with {clash}, its UPDATE and DELETE would fail");
        Some(Failure::refused(cause).fix(format!("{or_else}, or make a primary key or a unique index its identity")))
    }

    fn column_lists_unavailable(&self) -> Option<Failure> {
        let cause = match self.publication() {
            _ if self.major_version < 15 => "key_columns_only needs PostgreSQL 15 or later".to_owned(),
            Some(ours) if ours.all_tables || !ours.schemas.is_empty() => {
                format!("key_columns_only needs column lists, and publication {} has whole schemas", ours.sql)
            }
            _ => return None,
        };
        Some(Failure::refused(cause).fix("set key_columns_only = false"))
    }

    /// The relations that a publication of ours names. A partitioned root stands for its partitions, present and
    /// future, but only a leaf can have a column list.
    fn listed<'a>(&'a self, config: &Config) -> Vec<&'a Relation> {
        let mut seen = HashSet::new();
        let mut listed = Vec::new();
        for (table, tree) in self.tables.iter().enumerate() {
            listed.extend(self.members(table).filter(|member| {
                let is_root = Some(member.oid) == tree.root;
                let wanted = match member.kind {
                    RelationKind::Partitioned => is_root,
                    RelationKind::Table => is_root || !member.is_partition || config.postgres.key_columns_only,
                    _ => false,
                };
                wanted && seen.insert(member.oid)
            }));
        }
        listed
    }

    fn is_used(&self, relation: &Relation, column: &str) -> bool {
        self.trees_of(relation).any(|tree| tree.columns.contains(column))
    }

    /// A relation as CREATE and ALTER PUBLICATION take it.
    fn entry_sql(&self, config: &Config, relation: &Relation) -> String {
        if !config.postgres.key_columns_only || relation.kind != RelationKind::Table {
            return format!("ONLY {}", relation.sql);
        }
        let identity = relation.identity_index().map_or(&[][..], |index| &index.columns);
        let columns = self.columns_of(relation).iter();
        let list: Vec<_> = columns
            .filter(|column| identity.contains(&column.name) || self.is_used(relation, &column.name))
            .map(|column| column.sql.as_str())
            .collect();
        format!("ONLY {} ({})", relation.sql, list.join(", "))
    }

    fn create(&self, config: &Config, plan: &mut Plan) {
        let name = &self.publication_sql;
        let tables = self.add(config, self.listed(config), plan);
        // Without the option, a later migration that adds a generated column under FULL would break writes.
        let options = if self.major_version >= 18 { format!("\n    WITH ({STORED_GENERATED})") } else { String::new() };
        plan.statements = vec![
            format!("CREATE PUBLICATION {name} FOR TABLE\n    {}{options};", tables.join(",\n    ")),
            format!(
                "COMMENT ON PUBLICATION {name} IS {};",
                escape_literal(&format!("{SIGNATURE}{}", config.postgres.slot))
            ),
        ];
    }

    fn add(&self, config: &Config, relations: Vec<&Relation>, plan: &mut Plan) -> Vec<String> {
        plan.added.extend(relations.iter().map(|relation| relation.oid));
        relations.into_iter().map(|relation| self.entry_sql(config, relation)).collect()
    }

    fn amend(&self, config: &Config, publication: &Publication, tenure: &Tenure, shared: bool, plan: &mut Plan) {
        let narrow = config.postgres.key_columns_only;
        let ours_alone = tenure.made_for.as_ref() == Some(&config.postgres.slot) && !shared;
        let via_root = (0..self.tables.len()).any(|table| self.is_sent_via_root(publication, table));

        let mut unfit: Vec<_> = publication.tables.keys().map(|oid| &self.relations[oid]).collect();
        unfit.retain(|named| {
            let entry = &publication.tables[&named.oid];
            match named.kind {
                // PostgreSQL would refuse to turn via_root off beside these.
                RelationKind::Partitioned => via_root && (entry.filtered || entry.columns.is_some()),
                _ if self.tables_of(named.oid).is_empty() => false,
                _ if entry.columns.is_none() => narrow || !self.entry_serves(publication, named),
                _ => (ours_alone && !narrow) || !self.entry_serves(publication, named),
            }
        });
        unfit.sort_by_key(|named| named.oid);
        let surplus = tenure.surplus.iter().filter(|_| ours_alone);
        let dropped: Vec<_> =
            unfit.iter().map(|named| &named.sql).chain(surplus).map(|name| format!("ONLY {name}")).collect();

        let keeps_list = |leaf: &Relation| {
            let listed = publication.tables.get(&leaf.oid).is_some_and(|entry| entry.columns.is_some());
            listed && unfit.binary_search_by_key(&leaf.oid, |named| named.oid).is_err()
        };
        let mut leaves = (0..self.tables.len()).flat_map(|table| self.leaves(table));
        let needs_generated = !narrow && leaves.any(|leaf| self.needs_generated(leaf) && !keeps_list(leaf));
        let options = [
            (!publication.every_action, EVERY_ACTION),
            (via_root, "publish_via_partition_root = false"),
            (needs_generated && !publication.stored_generated, STORED_GENERATED),
        ];
        let options: Vec<_> = options.into_iter().filter_map(|(needed, option)| needed.then_some(option)).collect();

        // A partition that has no more need of a list is covered through its parent.
        let has_published_parent =
            |named: &Relation| self.lineage(named).nth(1).is_some_and(|parent| self.publishes(publication, parent));
        let again = unfit.iter().copied().filter(|named| narrow || !has_published_parent(named));
        let absent = self.listed(config).into_iter().filter(|relation| match relation.kind {
            RelationKind::Table if narrow => !publication.tables.contains_key(&relation.oid),
            // A DBA may have listed the partitions one by one.
            _ => {
                !self.publishes(publication, relation)
                    && (ours_alone || !self.publishes_every_leaf(publication, relation))
            }
        });
        let added = self.add(config, again.chain(absent).collect(), plan);

        let name = &publication.sql;
        if !dropped.is_empty() {
            plan.statements.push(format!("ALTER PUBLICATION {name} DROP TABLE\n    {};", dropped.join(",\n    ")));
        }
        if !options.is_empty() {
            plan.statements.push(format!("ALTER PUBLICATION {name} SET ({});", options.join(", ")));
        }
        if !added.is_empty() {
            plan.statements.push(format!("ALTER PUBLICATION {name} ADD TABLE\n    {};", added.join(",\n    ")));
        }

        // More actions can break the writes of tables that we have not looked at, and another filter or list changes
        // what their subscribers get.
        let serves_others = publication.all_tables
            || !publication.schemas.is_empty()
            || publication.tables.keys().any(|named| self.tables_of(*named).is_empty())
            || !(ours_alone || tenure.surplus.is_empty());
        if serves_others && (!options.is_empty() || (!unfit.is_empty() && tenure.made_for.is_none())) {
            let cause = format!("publication {name} has to change, but it also serves tables that no rule names");
            let statements = plan.statements.join("\n");
            plan.refusals.push(Failure::refused(cause).fix(format!(
                "give `publication` under [postgres] a new name, which setup then creates; \
                 or, if it suits those tables too:\n{statements}"
            )));
        }
    }

    /// Whether a leaf's own entry hides nothing from the rules, and its column list lets writes through.
    fn entry_serves(&self, publication: &Publication, leaf: &Relation) -> bool {
        let shortfall = self.shortfall(publication, leaf, |column| self.is_used(leaf, column));
        let list_breaks_writes = self.column_list(publication, leaf).is_some()
            && self
                .conflict(publication, leaf, &self.identity_columns(leaf), leaf.identity == Identity::Full)
                .is_some();
        !list_breaks_writes && !matches!(shortfall, Some(Shortfall::RowFilter | Shortfall::LeavesOut(_)))
    }

    /// Whether a rule or the identity has a generated column that PostgreSQL can send.
    fn needs_generated(&self, leaf: &Relation) -> bool {
        let mut used = self.columns_of(leaf).iter().filter(|column| self.is_used(leaf, &column.name));
        used.any(|column| column.generated.is_some() && self.can_send(column.generated))
            || self.guards_generated(&self.identity_columns(leaf)).is_some()
    }

    /// False if there is none.
    fn publishes_every_leaf(&self, publication: &Publication, top: &Relation) -> bool {
        let leaves = self.leaves_under(top.oid);
        !leaves.is_empty() && leaves.iter().all(|leaf| self.publishes(publication, &self.relations[leaf]))
    }
}
