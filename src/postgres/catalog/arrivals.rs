//! Tells a new member that brought rows with it from one that was born empty and published.

use std::collections::HashSet;

use super::Catalog;
use super::survey::{Oid, ask, ask_after, oid_array};
use crate::failure::Result;
use crate::postgres::connect::Sql;

const LOCK_NOT_AVAILABLE: &str = "55P03";

impl Catalog {
    /// Those of these new members that may hold rows which were never sent.
    pub(super) async fn bringing_rows(&self, sql: &Sql, arrivals: &[Oid]) -> Result<HashSet<Oid>> {
        if arrivals.is_empty() {
            return Ok(HashSet::new());
        }
        // A system column's catalog row dates from the table's creation. ATTACH and INHERIT write the other columns'
        // rows in the same command as the link, which gives them away even in the transaction that made the table.
        // A new file means that the leaf may have been unlogged for a while.
        let query = format!(
            "SELECT coalesce(json_agg(i.inhrelid::int8), '[]')
             FROM pg_inherits i
             JOIN pg_class c ON c.oid = i.inhrelid
             JOIN pg_attribute ctid ON ctid.attrelid = i.inhrelid AND ctid.attnum = -1
             WHERE i.inhrelid = ANY ({})
               AND (NOT i.xmin = ctid.xmin OR c.relfilenode NOT IN (0, c.oid) OR EXISTS (
                   SELECT FROM pg_attribute a
                   WHERE a.attrelid = i.inhrelid AND a.attnum > 0 AND a.xmin = i.xmin AND a.cmin = i.cmin))",
            oid_array(arrivals.iter().copied())
        );
        let attached: Vec<Oid> = ask(sql, &query).await?;
        if attached.is_empty() {
            return Ok(HashSet::new());
        }
        let leaves = |member: Oid| self.leaves_under(member).into_iter();
        // Many tools add a partition by attaching an empty table. Only its size shows that, and it needs a lock.
        let query = format!(
            "SELECT coalesce(json_agg(leaf::int8), '[]') FROM unnest({}) leaf WHERE pg_relation_size(leaf) = 0",
            oid_array(attached.iter().copied().flat_map(leaves))
        );
        let empty: HashSet<Oid> = match ask_after(sql, "SET LOCAL lock_timeout = '50ms'", &query).await {
            Err(failure) if failure.has_code(LOCK_NOT_AVAILABLE) => HashSet::new(),
            answer => answer?,
        };
        Ok(attached.into_iter().filter(|member| leaves(*member).any(|leaf| !empty.contains(&leaf))).collect())
    }
}
