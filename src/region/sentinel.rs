//! Asks the Sentinels where the primary is.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{Instant, timeout_at};

use super::address::{Address, Place};
use super::node::{Dialer, Node};
use crate::failure::{Failure, Result};

const PATIENCE: Duration = Duration::from_secs(2);
/// How long the others may take once one has answered.
const GRACE: Duration = Duration::from_millis(200);

pub(super) struct Sentinels {
    master: String,
    members: Vec<Member>,
}

struct Member {
    place: Place,
    dialer: Arc<Dialer>,
    /// Kept only after a good answer, so that a Sentinel which comes back is heard again.
    node: Mutex<Option<Arc<Node>>>,
}

/// Ordered by age: each failover has a higher epoch.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Opinion {
    epoch: u64,
    primary: Place,
}

impl Sentinels {
    pub fn new(address: &Address, master: &str) -> Self {
        let members = address.seeds.iter().map(|seed| {
            let dialer =
                Dialer { login: seed.login.clone(), tls: address.tls.clone(), patience: PATIENCE, tracker: None };
            Member { place: seed.place.clone(), dialer: Arc::new(dialer), node: Mutex::default() }
        });
        Self { master: master.into(), members: members.collect() }
    }

    /// The newest opinion, since a Sentinel that was cut off still names the old primary.
    pub async fn primary(&self) -> Result<Place> {
        let mut asked: FuturesUnordered<_> = self.members.iter().map(|member| member.ask(&self.master)).collect();
        let mut failures = Vec::new();
        let mut newest = loop {
            match asked.next().await {
                Some(Ok(opinion)) => break opinion,
                Some(Err(failure)) => failures.push(failure),
                None => return Err(most_telling(failures).about("no Sentinel names the primary")),
            }
        };
        let deadline = Instant::now() + GRACE;
        while let Ok(Some(answer)) = timeout_at(deadline, asked.next()).await {
            newest = answer.into_iter().fold(newest, Opinion::max);
        }
        Ok(newest.primary)
    }
}

/// One server's refusal says more than another's absence.
pub(super) fn most_telling(failures: Vec<Failure>) -> Failure {
    let telling = failures.into_iter().max_by_key(|failure| (failure.code.is_some(), failure.fix.is_some()));
    telling.expect("an address has at least one node")
}

impl Member {
    async fn ask(&self, master: &str) -> Result<Opinion> {
        let kept = self.node.lock().unwrap().take();
        let node = kept.unwrap_or_else(|| Node::new(self.place.clone(), self.dialer.clone()));
        // During a failover only the second of these has the new address.
        let mut questions = redis::pipe();
        questions.cmd("SENTINEL").arg("MASTER").arg(master);
        questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master);
        let replies = node.ask_all::<Value>(&questions).await.map_err(|failure| match &failure.cause {
            cause if cause.contains("unknown command") => node.blame(
                Failure::passing("it is not a Sentinel")
                    .fix("use `url` or `cluster`, or list the Sentinels' own ports"),
            ),
            cause if cause.contains("No such master") => node.blame(
                Failure::passing(format!("it monitors no master named {master:?}"))
                    .fix("set `sentinel.master` to a name that SENTINEL MASTERS lists"),
            ),
            _ if failure.has_code("WRONGPASS") || failure.has_code("NOAUTH") => {
                failure.fix("give the Sentinels' own login in `sentinel.username` and `sentinel.password_file`")
            }
            _ => failure,
        })?;
        let (state, (host, port)): (HashMap<String, String>, (String, u16)) = node.read(Value::Array(replies))?;
        let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or_default();
        *self.node.lock().unwrap() = Some(node);
        Ok(Opinion { epoch, primary: Place::Tcp { host, port } })
    }
}
