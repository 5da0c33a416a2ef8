//! What each primary says of itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::link::Link;
use super::node::Node;
use super::routes::Routes;
use crate::failure::{Failure, Result};

/// Keys that one SCAN looks at: under a millisecond of the server's time.
pub(super) const SCAN_STEP: usize = 1000;
const REDIAL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Primary {
    /// Changes whenever the data may have gone back in time: on a restart and on a promotion.
    pub identity: String,
    /// Appended to a name without braces, it puts that key on this primary. Empty outside a cluster.
    pub hash_tag: String,
    pub keys: u64,
    info: HashMap<String, String>,
    pub(super) node: Arc<Node>,
}

impl Link {
    /// Asks afresh, and fails if one of our servers is no longer a primary.
    pub async fn primaries(&self) -> Result<Vec<Primary>> {
        self.refresh_slots().await?;
        let primaries = self.describe().await?;
        // With no Sentinel in reach, a primary that still has replicas has not been cut off along with us.
        self.consult_sentinels(primaries.iter().all(|primary| primary.info("connected_slaves") != Some("0"))).await?;
        if self.take_turn_to_redial() {
            self.check_address_leads_to(&primaries[0]).await?;
        }
        Ok(primaries)
    }

    /// A name or a load balancer can send readers to a new server while our connection to the old one lives on.
    /// If a second connection fails, the first is still the best that we have.
    async fn check_address_leads_to(&self, ours: &Primary) -> Result<()> {
        match timeout(REDIAL_PATIENCE, self.describe_one(ours.node.anew())).await {
            Ok(Ok(found)) if found.info("run_id") != ours.info("run_id") => {
                Err(ours.node.blame(Failure::passing("this address now leads to another server")))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn describe(&self) -> Result<Vec<Primary>> {
        try_join_all(self.routes(Routes::primaries).into_iter().map(|node| self.describe_one(node))).await
    }

    async fn describe_one(&self, node: Arc<Node>) -> Result<Primary> {
        let text: Vec<u8> = node.ask(&redis::cmd("INFO")).await?;
        let info: HashMap<String, String> = String::from_utf8_lossy(&text)
            .lines()
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let field = |name: &str| info.get(name).map(String::as_str);
        self.check_standing(&node, field("redis_mode").or(field("server_mode")), field("role"))?;
        if field("loading") == Some("1") {
            return Err(node.blame(Failure::passing("it is loading its data set (LOADING)").with_code("LOADING")));
        }
        let [run, history] = ["run_id", "master_replid"].map(|name| field(name).unwrap_or_default());
        let identity = format!("{run}/{history}/{}", self.db());
        let keyspace = field(&format!("db{}", self.db()));
        let keys = keyspace.and_then(|line| line.strip_prefix("keys=")?.split(',').next()?.parse().ok()).unwrap_or(0);
        let hash_tag = self.is_cluster().then(|| self.routes(|routes| routes.hash_tag(&node.place))).flatten();
        Ok(Primary { identity, hash_tag: hash_tag.unwrap_or_default(), keys, info, node })
    }
}

impl Primary {
    /// Writes on the very connection that gave `identity`, and follows no redirection.
    pub async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.node.ask(redis::cmd("SET").arg(key).arg(value)).await
    }

    /// `host:port`, or a socket's path.
    pub fn place(&self) -> String {
        self.node.place.to_string()
    }

    /// A field of INFO, such as `maxmemory_policy`.
    pub fn info(&self, field: &str) -> Option<&str> {
        self.info.get(field).map(String::as_str)
    }

    /// Such as "Redis 7.0.15" or "Valkey 9.0.0".
    pub fn version(&self) -> String {
        match self.info("valkey_version") {
            Some(version) => format!("Valkey {version}"),
            None => format!("Redis {}", self.info("redis_version").unwrap_or("of unknown version")),
        }
    }

    /// The keys that match among roughly the first `effort` of a scan, and whether that was all of them.
    pub async fn sample(&self, glob: &[u8], effort: usize) -> Result<(Vec<Vec<u8>>, bool)> {
        let (mut cursor, mut found) = (0, Vec::new());
        for _ in 0..effort.div_ceil(SCAN_STEP).max(1) {
            let (next, keys) = self.scan(cursor, glob).await?;
            found.extend(keys);
            cursor = next;
            if cursor == 0 {
                break;
            }
        }
        Ok((found, cursor == 0))
    }

    /// The time that each key has left, `None` if it never expires. A key that has gone has none left.
    pub async fn ttls(&self, keys: &[Vec<u8>]) -> Result<Vec<Option<Duration>>> {
        const NO_EXPIRY: i64 = -1;
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut questions = redis::pipe();
        for key in keys {
            questions.cmd("PTTL").arg(key);
        }
        let left: Vec<i64> = self.node.ask_all(&questions).await?;
        Ok(left.into_iter().map(|ms| (ms != NO_EXPIRY).then(|| Duration::from_millis(ms.max(0) as u64))).collect())
    }

    pub(super) async fn scan(&self, cursor: u64, glob: &[u8]) -> Result<(u64, Vec<Vec<u8>>)> {
        self.node.ask(redis::cmd("SCAN").arg(cursor).arg("MATCH").arg(glob).arg("COUNT").arg(SCAN_STEP)).await
    }
}
