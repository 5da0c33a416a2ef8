//! The connections to one region, and the routing of a command to the node that has its key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, FromRedisValue, Value};

use super::address::{Address, Mode, Place};
use super::node::{Dialer, Node, Tracker};
use super::routes::{Redirect, Routes, ask_spans, slot_of};
use super::sentinel::{Sentinels, most_telling};
use crate::failure::{Failure, Result};
use crate::retry::Retry;

const PATIENCE: Duration = Duration::from_secs(5);
/// A key in a moving slot takes two redirections. After that the nodes disagree, and gossip needs a moment.
const PROMPT_HOPS: usize = 3;
const MAX_HOPS: usize = 8;
const REDIAL_EVERY: Duration = Duration::from_secs(5);

/// It never reconnects: after a failure the caller drops it and connects again, which resolves names, asks Sentinel
/// and reads the secrets anew.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    address: Address,
    sentinels: Option<Sentinels>,
    routes: RwLock<Routes>,
    dialled: Mutex<Instant>,
}

impl Link {
    /// Connects to every primary. A replica or a server in another mode is refused.
    pub async fn connect(address: &Address) -> Result<Self> {
        let link = Self::open(address, PATIENCE, None).await?;
        link.describe().await?;
        Ok(link)
    }

    /// Finds the primaries, and leaves it to the first command to connect to each.
    pub(crate) async fn open(address: &Address, patience: Duration, tracker: Option<Tracker>) -> Result<Self> {
        let dialer = Arc::new(Dialer { login: address.login.clone(), tls: address.tls.clone(), patience, tracker });
        let (routes, sentinels) = match &address.mode {
            Mode::Single => (Routes::to(address.seeds[0].place.clone(), dialer), None),
            Mode::Cluster => (discover_cluster(address, dialer).await?, None),
            Mode::Sentinel { master } => {
                let sentinels = Sentinels::new(address, master);
                (Routes::to(sentinels.primary().await?, dialer), Some(sentinels))
            }
        };
        let (routes, dialled) = (RwLock::new(routes), Mutex::new(Instant::now()));
        Ok(Self(Arc::new(Shared { address: address.clone(), sentinels, routes, dialled })))
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.run(key.as_bytes(), redis::cmd("GET").arg(key)).await
    }

    pub async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.run(key.as_bytes(), redis::cmd("SET").arg(key).arg(value)).await
    }

    /// Runs a command on one key, wherever that key is.
    pub(crate) async fn run<T: FromRedisValue>(&self, key: &[u8], command: &Cmd) -> Result<T> {
        let slot = if self.is_cluster() { slot_of(key) } else { 0 };
        let node = self.routes(|routes| routes.owner(slot).clone());
        match node.send(command).await? {
            reply @ Value::ServerError(_) if self.is_cluster() => {
                Box::pin(self.follow(key, command, node, reply)).await
            }
            reply => node.read(reply),
        }
    }

    async fn follow<T: FromRedisValue>(
        &self,
        key: &[u8],
        command: &Cmd,
        mut node: Arc<Node>,
        mut reply: Value,
    ) -> Result<T> {
        let mut retry = Retry::default();
        for hop in 0..MAX_HOPS {
            let Some(redirect) = Redirect::of(&reply, &node.place) else { break };
            if hop >= PROMPT_HOPS {
                retry.wait().await;
            }
            reply = match redirect {
                Redirect::Moved(place) => {
                    node = self.reroute(|routes| {
                        routes.reassign(slot_of(key), &place);
                        routes.node_at(&place)
                    });
                    node.send(command).await?
                }
                Redirect::Ask(place) => {
                    node = self.reroute(|routes| routes.node_at(&place));
                    let mut replies = node.send_all(redis::pipe().cmd("ASKING").add_command(command.clone())).await?;
                    node.read::<()>(replies.remove(0))?;
                    replies.remove(0)
                }
                Redirect::TryAgain => node.send(command).await?,
            };
        }
        node.read(reply)
    }

    /// Like `primaries`, for readers: HELLO costs the server next to nothing, and no ACL can forbid it.
    /// The number changes whenever slots have moved.
    pub(crate) async fn verify(&self) -> Result<u64> {
        let refreshed = self.refresh_slots().await;
        let nodes = self.routes(Routes::primaries);
        // Not `try_join_all`: one dead shard must not keep the others from being connected.
        join_all(nodes.iter().map(|node| self.greet(node))).await.into_iter().collect::<Result<()>>()?;
        refreshed?;
        self.consult_sentinels(true).await?;
        Ok(self.routes(|routes| routes.moves))
    }

    async fn greet(&self, node: &Node) -> Result<()> {
        let hello: HashMap<String, Value> = node.ask(&redis::cmd("HELLO")).await?;
        let field = |name| hello.get(name).and_then(|value| String::from_redis_value_ref(value).ok());
        self.check_standing(node, field("mode").as_deref(), field("role").as_deref())
    }

    pub(super) fn check_standing(&self, node: &Node, mode: Option<&str>, role: Option<&str>) -> Result<()> {
        let failure = match (mode, role) {
            (Some("sentinel"), _) => Failure::passing("it is a Sentinel")
                .fix("use `sentinel = { master = \"...\", nodes = [...] }` in place of `url`"),
            (Some("cluster"), _) if !self.is_cluster() => {
                Failure::passing("it is a node of a Redis Cluster").fix("use `cluster = [...]` in place of `url`")
            }
            (_, Some("slave" | "replica")) => {
                let failure = Failure::passing("it is a replica, not a primary").with_code("READONLY");
                match self.0.address.mode {
                    Mode::Single => failure.fix("point `url` at the primary, or use `sentinel`"),
                    Mode::Cluster | Mode::Sentinel { .. } => failure,
                }
            }
            _ => return Ok(()),
        };
        Err(node.blame(failure))
    }

    /// A deposed primary goes on taking writes until Sentinel reaches it, so its own word is not enough.
    pub(super) async fn consult_sentinels(&self, bear_silence: bool) -> Result<()> {
        let Some(sentinels) = &self.0.sentinels else { return Ok(()) };
        let ours = self.routes(|routes| routes.owner(0).clone());
        match sentinels.primary().await {
            Ok(place) if place == ours.place => Ok(()),
            Ok(place) => Err(ours.blame(Failure::passing(format!("Sentinel now names {place} as the primary")))),
            Err(_) if bear_silence => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// Asks any one primary, so that a node which is cut off from the rest cannot mislead us for long.
    pub(super) async fn refresh_slots(&self) -> Result<()> {
        if self.is_cluster() {
            let nodes = self.routes(Routes::primaries);
            let node = &nodes[fastrand::usize(..nodes.len())];
            let spans = ask_spans(node).await?;
            self.reroute(|routes| routes.adopt(spans));
            *self.0.address.last_seen.lock().unwrap() = self.routes(Routes::members);
        }
        Ok(())
    }

    /// True now and then for a lone server, where nothing else can tell us that its address has moved on.
    pub(super) fn take_turn_to_redial(&self) -> bool {
        let mut dialled = self.0.dialled.lock().unwrap();
        let due = self.0.address.mode == Mode::Single && dialled.elapsed() >= REDIAL_EVERY;
        if due {
            *dialled = Instant::now();
        }
        due
    }

    pub fn is_cluster(&self) -> bool {
        self.0.address.mode == Mode::Cluster
    }

    pub(super) fn db(&self) -> i64 {
        self.0.address.login.db
    }

    pub(super) fn routes<T>(&self, look: impl FnOnce(&Routes) -> T) -> T {
        look(&self.0.routes.read().unwrap())
    }

    pub(super) fn reroute<T>(&self, change: impl FnOnce(&mut Routes) -> T) -> T {
        change(&mut self.0.routes.write().unwrap())
    }
}

/// Asks the seeds, or if they have all gone, the primaries that were last seen.
async fn discover_cluster(address: &Address, dialer: Arc<Dialer>) -> Result<Routes> {
    let ask = |place: &Place| learn_slots(Routes::to(place.clone(), dialer.clone()));
    let mut asked: FuturesUnordered<_> = address.seeds.iter().map(|seed| ask(&seed.place)).collect();
    let mut failures = Vec::new();
    while let Some(answer) = asked.next().await {
        match answer {
            Ok(routes) => return Ok(routes),
            Err(failure) => failures.push(failure),
        }
    }
    let last_seen = address.last_seen.lock().unwrap().clone();
    asked.extend(last_seen.values().map(ask));
    while let Some(answer) = asked.next().await {
        // By now such an address may belong to another cluster.
        if let Some(routes) = answer.ok().filter(|routes| routes.members().keys().any(|id| last_seen.contains_key(id)))
        {
            return Ok(routes);
        }
    }
    Err(most_telling(failures))
}

async fn learn_slots(mut routes: Routes) -> Result<Routes> {
    let seed = routes.owner(0).clone();
    routes.adopt(ask_spans(&seed).await.map_err(|failure| match &failure.cause {
        cause if cause.contains("cluster support disabled") => {
            seed.blame(Failure::passing("it is not part of a cluster").fix("use `url` in place of `cluster`"))
        }
        cause if cause.contains("unknown command") => seed.blame(
            Failure::passing("it does not know CLUSTER, so it is a Sentinel or a proxy").fix("use `sentinel` or `url`"),
        ),
        _ => failure,
    })?);
    Ok(routes)
}
