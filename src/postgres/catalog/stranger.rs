//! Tells what a relation is that the stream names and the catalog does not know.

use serde::Deserialize;

use super::Catalog;
use super::survey::{RelationKind, ask};
use crate::failure::Result;
use crate::postgres::connect::Sql;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stranger {
    /// It is, or is under, a configured table: load the catalog again.
    Ours,
    Unrelated,
    /// It is gone or was detached, and looks like a leaf of these tables: purge them.
    Departed(Vec<usize>),
}

#[derive(Deserialize)]
struct Whereabouts {
    /// Schema and name of the relation and of everything above it.
    lineage: Vec<(String, String)>,
    /// It is someone else's partition, or has never been anyone's: joining or leaving a parent writes the catalog
    /// rows of all its columns.
    accounted_for: bool,
}

impl Catalog {
    /// `columns` are those of its Relation message. A relation whose transaction is not visible yet counts as gone.
    pub async fn identify(&self, sql: &Sql, relation: u32, columns: &[&str]) -> Result<Stranger> {
        let query = format!(
            "WITH RECURSIVE above AS (
                 SELECT {relation}::oid
                 UNION
                 SELECT i.inhparent FROM above a JOIN pg_inherits i ON i.inhrelid = a.oid WHERE NOT i.inhdetachpending
             )
             SELECT json_build_object(
                 'lineage', ARRAY(SELECT json_build_array(n.nspname, c.relname)
                                  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                                  WHERE c.oid = ANY (ARRAY(SELECT oid FROM above))),
                 'accounted_for', (SELECT count(*) > 1 FROM above) OR EXISTS (
                     SELECT FROM pg_attribute a JOIN pg_attribute ctid ON ctid.attrelid = a.attrelid AND ctid.attnum = -1
                     WHERE a.attrelid = {relation} AND a.attnum > 0 AND a.xmin = ctid.xmin AND a.cmin = ctid.cmin))"
        );
        let found: Whereabouts = ask(sql, &query).await?;
        let configured = |(schema, name): &(String, String)| {
            self.tables.iter().any(|tree| tree.name.table == *name && tree.name.schema == *schema)
        };
        if found.lineage.iter().any(configured) {
            return Ok(Stranger::Ours);
        }
        let resembled: Vec<_> = (0..self.tables.len()).filter(|table| self.resembles_leaf(*table, columns)).collect();
        Ok(if found.accounted_for || resembled.is_empty() {
            Stranger::Unrelated
        } else {
            Stranger::Departed(resembled)
        })
    }

    /// Not all columns have to agree, since the table may have been migrated after the leaf left it.
    fn resembles_leaf(&self, table: usize, columns: &[&str]) -> bool {
        self.root(table).is_some_and(|root| {
            let shared = columns.iter().filter(|name| root.column(name).is_some()).count();
            (root.kind == RelationKind::Partitioned || root.had_children)
                && self.tables[table].columns.iter().all(|name| columns.contains(&name.as_str()))
                && 2 * shared > columns.len().min(root.columns.len())
        })
    }
}
