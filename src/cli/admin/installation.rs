//! What exists of an installation, and what `setup` would do about the rest. Nothing here writes.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::owner::INSUFFICIENT_PRIVILEGE;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::postgres::catalog::{Catalog, Plan};
use crate::postgres::checkpoint::{self, Checkpoint};
use crate::postgres::connect::{Sql, timely};
use crate::postgres::server::Facts;
use crate::postgres::slot::{self, Slot};

pub const AS_OWNER: &str = "run it as the tables' owner: pgsqueal setup --owner URL
or have a DBA run what `pgsqueal setup --dry-run` prints";
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '5s';";

pub struct Installation {
    /// The role that the daemon logs in as.
    pub role: String,
    pub catalog: Catalog,
    pub publication: Plan,
    pub slot: Option<Slot>,
    pub record: Record,
    pub has_schema: bool,
    pub has_grants: bool,
}

/// The slot's row in the checkpoint table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Record {
    Absent,
    Present,
    /// The role may not look.
    Hidden,
}

impl Installation {
    /// `owner` is the session that would run the DDL, and may be `daemon` itself.
    pub async fn read(daemon: &Sql, owner: &Sql, config: &Config) -> Result<Self> {
        let query = "WITH ours AS (SELECT to_regclass('pgsqueal.checkpoint') AS checkpoint,
                                          to_regclass('pgsqueal.uptime') AS uptime)
                     SELECT current_user::text,
                            checkpoint IS NOT NULL AND uptime IS NOT NULL
                                AND to_regprocedure('pgsqueal.invalidate(text)') IS NOT NULL,
                            coalesce(has_table_privilege(checkpoint, 'SELECT') AND has_table_privilege(checkpoint, 'UPDATE')
                                 AND has_table_privilege(uptime, 'SELECT') AND has_table_privilege(uptime, 'INSERT'), false)
                     FROM ours";
        let row = timely(daemon.query_one(query, &[])).await.map_err(|failure| match failure {
            _ if failure.has_code(INSUFFICIENT_PRIVILEGE) => failure.fix("GRANT USAGE ON SCHEMA pgsqueal TO PUBLIC;"),
            _ => failure,
        })?;
        let has_grants = row.get(2);
        let reader = if has_grants { daemon } else { owner };
        let record = match may_read_checkpoints(reader).await? {
            Some(false) => Record::Hidden,
            Some(true) if Checkpoint::read(reader, &config.postgres.slot).await?.is_some() => Record::Present,
            _ => Record::Absent,
        };
        let catalog = Catalog::load(daemon, config).await?;
        let shared = record == Record::Hidden || !fellow_readers(reader, config, &catalog).await?.is_empty();
        Ok(Self {
            role: row.get(0),
            publication: catalog.plan(daemon, config, shared).await?,
            catalog,
            slot: Slot::read(daemon, &config.postgres.slot).await?,
            record,
            has_schema: row.get(1),
            has_grants,
        })
    }

    /// A slot that no checkpoint vouches for, and that could never stream: it is lost, or older than the publication.
    /// With a checkpoint, the daemon replaces such a slot and purges.
    pub fn has_useless_slot(&self) -> bool {
        let useless = |slot: &Slot| slot.invalidated || self.catalog.publication_oid().is_none();
        self.record == Record::Absent && self.slot.as_ref().is_some_and(useless)
    }

    pub fn needs_slot(&self) -> bool {
        self.slot.is_none() || self.has_useless_slot()
    }

    /// The transaction that comes before the slot, if there is anything to do in it.
    pub fn ddl(&self) -> Option<String> {
        let grants = checkpoint::grants_sql(&self.role);
        let mut statements = Vec::new();
        statements.extend((!self.has_schema).then_some(checkpoint::SCHEMA_SQL.trim_end()));
        statements.extend((!self.has_grants).then_some(grants.as_str()));
        statements.extend(self.publication.statements.iter().map(String::as_str));
        (!statements.is_empty()).then(|| format!("BEGIN;\n{LOCK_TIMEOUT}\n\n{}\n\nCOMMIT;", statements.join("\n\n")))
    }

    /// All that is to do, for psql. If a statement fails and psql goes on, the later ones do nothing.
    pub fn script(&self, config: &Config, facts: &Facts) -> Vec<String> {
        let (slot, publication) = (escape_literal(&config.postgres.slot), escape_literal(&config.postgres.publication));
        let mut script = Vec::new();
        if self.has_useless_slot() {
            script.push(format!("SELECT pg_drop_replication_slot({slot});"));
        }
        script.extend(self.ddl());
        if self.needs_slot() {
            script.push(format!(
                "-- This waits for open transactions, and cannot run inside one that has written.\n{}\n\
                 FROM pg_publication\nWHERE pubname = {publication} AND to_regclass('pgsqueal.checkpoint') IS NOT NULL\n  \
                 AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {slot});",
                slot::create_sql(&config.postgres.slot, facts.version)
            ));
        }
        if self.record != Record::Present {
            script.push(format!("{};", checkpoint::first_row_sql(config)));
        }
        script
    }

    /// What this session's role lacks for the DDL, as far as can be told without trying it.
    pub async fn missing_privilege(&self, sql: &Sql, facts: &Facts) -> Result<Option<Failure>> {
        let query = "SELECT current_user::text, has_database_privilege(current_database(), 'CREATE'),
                            (SELECT min(oid::regclass::text) FROM pg_class
                             WHERE oid = ANY ($1) AND NOT pg_has_role(relowner, 'USAGE'))";
        let row = timely(sql.query_one(query, &[&self.publication.added])).await?;
        let (role, may_create, foreign_table): (String, bool, Option<String>) = (row.get(0), row.get(1), row.get(2));
        if let Some(table) = foreign_table {
            let cause = format!("only the owner of {table} can publish it, and that is not the role {role}");
            return Ok(Some(Failure::refused(cause).fix(AS_OWNER)));
        }
        let creates = !self.has_schema || self.catalog.publication_oid().is_none();
        Ok((creates && !may_create).then(|| {
            let (database, grantee) = (escape_identifier(&facts.database), escape_identifier(&role));
            Failure::refused(format!("the role {role} may not create a schema or a publication in this database"))
                .fix(format!("GRANT CREATE ON DATABASE {database} TO {grantee};"))
        }))
    }
}

/// `None` if there is no checkpoint table.
async fn may_read_checkpoints(sql: &Sql) -> Result<Option<bool>> {
    let query = "SELECT has_table_privilege(to_regclass('pgsqueal.checkpoint'), 'SELECT')";
    Ok(timely(sql.query_one(query, &[])).await?.get(0))
}

/// The other slots whose daemons read our publication, or have not yet said which they read.
pub async fn fellow_readers(sql: &Sql, config: &Config, catalog: &Catalog) -> Result<Vec<String>> {
    let mut fellows = Vec::new();
    for slot in recorded_slots(sql).await?.into_iter().filter(|slot| *slot != config.postgres.slot) {
        let theirs = Checkpoint::read(sql, &slot).await?.and_then(|found| found.fingerprints.publication_oid());
        if theirs.is_none() || theirs == catalog.publication_oid() {
            fellows.push(slot);
        }
    }
    Ok(fellows)
}

pub async fn recorded_slots(sql: &Sql) -> Result<Vec<String>> {
    if may_read_checkpoints(sql).await?.is_none() {
        return Ok(Vec::new());
    }
    let rows = timely(sql.query("SELECT slot FROM pgsqueal.checkpoint ORDER BY slot", &[])).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

/// Opens a replication connection, which is the only sure test: some providers grant it through a role.
pub async fn try_replication(sql: &Sql) -> Result<()> {
    let attempt =
        async { timely(sql.server().wire(&[("replication", "database")]).await?.query("IDENTIFY_SYSTEM")).await };
    attempt.await.map(drop).map_err(|failure| failure.about("cannot open a replication connection"))
}

/// How many more replication slots the server has room for. With none, the failure says how to make room.
pub async fn free_slots(sql: &Sql) -> Result<i64> {
    let query = "SELECT current_setting('max_replication_slots')::int8, count(*) FROM pg_replication_slots";
    let row = timely(sql.query_one(query, &[])).await?;
    let (limit, used): (i64, i64) = (row.get(0), row.get(1));
    if used >= limit {
        return Err(Failure::refused(format!("all {limit} replication slots are taken")).fix(format!(
            "ALTER SYSTEM SET max_replication_slots = {};  -- then restart PostgreSQL\n\
             or drop one that pg_replication_slots shows to be abandoned",
            used + 4
        )));
    }
    Ok(limit - used)
}
