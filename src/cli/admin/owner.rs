//! The privileged connection that `setup` and `teardown` can borrow for one run.

use crate::failure::{Failure, Result};
use crate::postgres::connect::{Address, Sql, timely};
use crate::postgres::server::Facts;

pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
const INVALID_PASSWORD: &str = "28P01";

#[derive(clap::Args)]
pub struct Owner {
    /// Run the DDL as the role that owns the tables, so that the daemon's role needs only LOGIN and REPLICATION
    #[arg(long = "owner", env = "PGSQUEAL_OWNER", hide_env_values = true, value_name = "URL")]
    url: Option<String>,
}

impl Owner {
    /// A new session for DDL: the owner's if one is given, or else the daemon's.
    pub async fn connect(&self, daemon: &Sql, facts: &Facts) -> Result<Sql> {
        let sql = match self.url.as_deref().filter(|url| !url.is_empty()) {
            None => daemon.server().sql().await?,
            Some(url) => same_database(url, facts).await.map_err(|failure| failure.about("--owner"))?,
        };
        // Other DDL would queue behind ours while it waits for a lock, and an absent standby would hold it for ever.
        timely(sql.batch_execute("SET lock_timeout = '5s'; SET synchronous_commit = local")).await?;
        Ok(sql)
    }
}

async fn same_database(url: &str, facts: &Facts) -> Result<Sql> {
    let sql = Address::parse(url, None)?.primary().await.map_err(|failure| match failure {
        _ if failure.has_code(INVALID_PASSWORD) => failure.fix(
            "give the owner's own password, since PGPASSWORD serves both roles: \
             PGSQUEAL_OWNER=postgres://OWNER:PASSWORD@HOST/DATABASE",
        ),
        _ => failure,
    })?;
    let found = Facts::read(&sql).await?;
    if (found.system_id, &found.database) != (facts.system_id, &facts.database) {
        return Err(Failure::usage("it reaches another server or database than postgres.url")
            .fix(format!("point it at the database {} on the same server", facts.database)));
    }
    Ok(sql)
}
