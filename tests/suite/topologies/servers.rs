//! A region in each topology. Its users have exactly the ACLs of docs/redis.md.

use std::ops::RangeInclusive;

use pgsqueal::region::{Address, Credentials, Topology};
use redis::FromRedisValue;

use crate::support::process::Port;
use crate::support::{Redis, until};

pub const PASSWORD: &str = "data-secret";
pub const SENTINEL_PASSWORD: &str = "sentinel-secret";

pub struct Servers {
    pub nodes: Vec<Redis>,
    pub sentinel: Option<Redis>,
    /// One for each node of a cluster.
    buses: Vec<Port>,
}

/// Runs the documented ACL lines for this user, the first `lines` of them.
pub fn grant(redis: &Redis, user: &str, lines: usize, password: &str) {
    let documented = include_str!("../../../docs/redis.md").lines();
    for line in documented.filter(|line| line.starts_with(&format!("ACL SETUSER {user} "))).take(lines) {
        redis.call::<()>(&line.replace("PASSWORD", password).split(' ').collect::<Vec<_>>());
    }
}

pub fn info(redis: &Redis, section: &str) -> String {
    redis.try_call(&["INFO", section]).unwrap_or_default()
}

pub fn until_in_step(replica: &Redis) {
    until("the replica is attached", || info(replica, "replication").contains("master_link_status:up"));
}

fn node(configuration: &str, acl_lines: usize) -> Redis {
    let redis = Redis::launch(&format!("save ''\nrepl-diskless-sync-delay 0\n{configuration}"), &[]);
    grant(&redis, "pgsqueal", acl_lines, PASSWORD);
    grant(&redis, "reader", 1, PASSWORD);
    redis
}

impl Servers {
    pub fn single() -> Self {
        Self { nodes: vec![node("", 1)], sentinel: None, buses: Vec::new() }
    }

    /// The first node is the primary, and the others follow in this order.
    pub fn behind_sentinel(replicas: usize) -> Self {
        let mut nodes = vec![node("", 1)];
        let port = nodes[0].port.number;
        nodes.extend(
            (1..=replicas).map(|rank| node(&format!("replicaof 127.0.0.1 {port}\nreplica-priority {rank}"), 1)),
        );
        nodes[1..].iter().for_each(until_in_step);
        let watch = format!("sentinel monitor cache 127.0.0.1 {port} 1\nsentinel down-after-milliseconds cache 2000");
        let sentinel = Redis::launch(&watch, &["--sentinel"]);
        grant(&sentinel, "watcher", 1, SENTINEL_PASSWORD);
        until("Sentinel knows the replicas", || info(&sentinel, "sentinel").contains(&format!("slaves={replicas}")));
        Self { nodes, sentinel: Some(sentinel), buses: Vec::new() }
    }

    /// Three shards, and then spare nodes that have joined but own nothing.
    pub fn cluster(spares: usize) -> Self {
        let buses: Vec<Port> = (0..3 + spares).map(|_| Port::reserve()).collect();
        let settings = "cluster-enabled yes\ncluster-node-timeout 4000\ncluster-allow-replica-migration no\n\
                        cluster-require-full-coverage no";
        let nodes: Vec<Redis> = buses.iter().map(|bus| node(&format!("{settings}\ncluster-port {bus}"), 2)).collect();
        for (index, node) in nodes.iter().enumerate() {
            node.call::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        for (node, [first, last]) in nodes.iter().zip([["0", "5460"], ["5461", "10921"], ["10922", "16383"]]) {
            node.call::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
        }
        for (index, node) in nodes.iter().enumerate() {
            for (other, bus) in nodes.iter().zip(&buses).take(index) {
                node.call::<()>(&["CLUSTER", "MEET", "127.0.0.1", &other.port.to_string(), &bus.to_string()]);
            }
        }
        until("the cluster has formed", || {
            nodes.iter().all(|node| {
                let [state, members] = ["INFO", "NODES"].map(|what| node.call::<String>(&["CLUSTER", what]));
                let formed = state.contains("cluster_state:ok") && state.contains("cluster_slots_ok:16384");
                formed && members.lines().count() == nodes.len() && !members.contains("handshake")
            })
        });
        Self { nodes, sentinel: None, buses }
    }

    /// For a region of the daemon's configuration.
    pub fn toml(&self) -> String {
        let place = match self.topology() {
            Topology::Single(url) => format!("url = '{url}'"),
            Topology::Cluster(urls) => format!("cluster = {urls:?}"),
            Topology::Sentinel { master, nodes, .. } => format!(
                "sentinel = {{ master = '{master}', nodes = {nodes:?}, username = 'watcher', password = '{SENTINEL_PASSWORD}' }}"
            ),
        };
        format!("{place}\nusername = 'pgsqueal'\npassword = '{PASSWORD}'")
    }

    /// For the readers' library.
    pub fn address(&self) -> Address {
        Address::new(self.topology(), login("reader", PASSWORD), None).unwrap()
    }

    fn topology(&self) -> Topology {
        match &self.sentinel {
            Some(sentinel) => Topology::Sentinel {
                master: "cache".into(),
                nodes: vec![sentinel.url()],
                credentials: login("watcher", SENTINEL_PASSWORD),
            },
            None if self.buses.is_empty() => Topology::Single(self.nodes[0].url()),
            None => Topology::Cluster(self.nodes[..2].iter().map(Redis::url).collect()),
        }
    }

    pub fn primaries(&self) -> Vec<&Redis> {
        let named = self
            .sentinel
            .as_ref()
            .map(|sentinel| sentinel.call::<(String, u16)>(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "cache"]).1);
        let leads = |node: &&Redis| match named {
            Some(port) => node.port.number == port,
            None => info(node, "replication").contains("role:master"),
        };
        self.nodes.iter().filter(leads).collect()
    }

    /// The primary that serves this key.
    #[track_caller]
    pub fn owner(&self, key: &str) -> &Redis {
        self.primaries().into_iter().find(|node| node.try_call::<()>(&["EXISTS", key]).is_ok()).unwrap()
    }

    /// A command whose second word is its key.
    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.owner(words[1]).call(words)
    }

    pub fn seed(&self, keys: &[&str]) {
        keys.iter().for_each(|key| self.owner(key).seed(&[key]));
    }

    /// Caches `item:N` for each number.
    pub fn fill(&self, numbers: RangeInclusive<u64>) {
        // Each primary refuses the keys of the others.
        let script = "for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do redis.pcall('SET', 'item:' .. n, 'cached') end";
        for node in self.primaries() {
            node.call::<()>(&["EVAL", script, "0", &numbers.start().to_string(), &numbers.end().to_string()]);
        }
        assert!(self.keys().len() >= numbers.count());
    }

    /// Every key but the markers, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.primaries().into_iter().flat_map(Redis::keys).collect();
        keys.sort();
        keys
    }

    #[track_caller]
    pub fn until_only(&self, keys: &[&str]) {
        let mut left = Vec::new();
        until("the stale keys are gone", || {
            left = self.keys();
            left.iter().all(|key| keys.contains(&key.as_str()))
        });
        assert_eq!(left, keys);
    }

    #[track_caller]
    pub fn assert_nothing_was_denied(&self) {
        for node in self.nodes.iter().chain(&self.sentinel).filter(|node| node.port.is_open()) {
            assert_eq!(node.call::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
        }
    }

    /// Has Sentinel promote the next replica while the primary lives on and takes writes.
    pub fn force_failover(&self) {
        let (old, sentinel) = (self.primaries()[0].port.number, self.sentinel.as_ref().unwrap());
        until("Sentinel starts a failover", || sentinel.try_call::<()>(&["SENTINEL", "FAILOVER", "cache"]).is_ok());
        until("Sentinel names another primary", || self.primaries()[0].port.number != old);
    }

    /// Makes a spare node of the cluster a replica.
    pub fn replicate(&self, replica: usize, primary: usize) {
        self.nodes[replica].call::<()>(&["CLUSTER", "REPLICATE", &self.id(primary)]);
        until_in_step(&self.nodes[replica]);
    }

    /// Promotes a replica of the cluster without its primary's help.
    pub fn take_over(&self, replica: usize) {
        self.nodes[replica].call::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    }

    pub fn slot(&self, key: &str) -> u16 {
        self.nodes[0].call(&["CLUSTER", "KEYSLOT", key])
    }

    pub fn migration(&self, from: usize, to: usize) -> Migration {
        let [source, target] = [from, to].map(|node| self.nodes[node].connect());
        Migration { source, target, from: self.id(from), to: self.id(to), port: self.nodes[to].port.number }
    }

    fn id(&self, node: usize) -> String {
        self.nodes[node].call(&["CLUSTER", "MYID"])
    }
}

fn login(username: &str, password: &str) -> Credentials {
    Credentials { username: Some(username.into()), password: Some(password.into()), password_file: None }
}

/// The steps by which `redis-cli --cluster reshard` moves a slot from one node to another.
pub struct Migration {
    source: redis::Connection,
    target: redis::Connection,
    from: String,
    to: String,
    port: u16,
}

impl Migration {
    pub fn open(&mut self, slot: u16) {
        set_slot(&mut self.target, slot, "IMPORTING", &self.from);
        set_slot(&mut self.source, slot, "MIGRATING", &self.to);
    }

    /// Returns whether there were any keys to move.
    pub fn move_keys(&mut self, slot: u16, most: usize) -> bool {
        let listing = redis::cmd("CLUSTER").arg("GETKEYSINSLOT").arg(slot).arg(most).take();
        let keys: Vec<Vec<u8>> = listing.query(&mut self.source).unwrap();
        if !keys.is_empty() {
            let mut migrate = redis::cmd("MIGRATE");
            migrate.arg(("127.0.0.1", self.port, "", 0, 20_000, "REPLACE", "KEYS")).arg(&keys);
            migrate.exec(&mut self.source).unwrap();
        }
        !keys.is_empty()
    }

    pub fn finish(&mut self, slot: u16) {
        while self.move_keys(slot, 1000) {}
        set_slot(&mut self.target, slot, "NODE", &self.to);
        set_slot(&mut self.source, slot, "NODE", &self.to);
    }

    pub fn move_slot(&mut self, slot: u16) {
        self.open(slot);
        self.finish(slot);
    }
}

fn set_slot(node: &mut redis::Connection, slot: u16, state: &str, id: &str) {
    redis::cmd("CLUSTER").arg("SETSLOT").arg(slot).arg(state).arg(id).exec(node).unwrap();
}
