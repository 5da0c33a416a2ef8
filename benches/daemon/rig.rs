//! The servers of one measurement, and the program between them.

use std::fs;
use std::time::{Duration, Instant};

use crate::support::process::Process;
use crate::support::product::Running;
use crate::support::{App, Postgres, Redis, until};

pub type Figures = Vec<(&'static str, f64)>;

pub struct Contender<'a> {
    pub name: &'a str,
    /// `None` is pgsqueal.
    pub command: Option<&'a str>,
}

pub const PGSQUEAL: Contender = Contender { name: "pgsqueal", command: None };
pub const RULE: &str = "[[table]]\nname = 'operational_records'\nkeys = ['record:{id}']\n";
/// Rows above this are for the warm-up.
const SPARE: u64 = 1 << 40;

pub struct Rig {
    pub pg: Postgres,
    pub redis: Redis,
    pub app: App,
    /// SQL for the content of row `n`.
    content: String,
}

impl Rig {
    /// The example table with rows 1 to `rows`, whose content has `width` bytes.
    pub fn new(rows: u64, width: u64) -> Self {
        let pg = Postgres::start_with(&[
            "shared_buffers = 1GB",
            "max_wal_size = 16GB",
            "full_page_writes = on",
            "max_locks_per_transaction = 512",
            "track_commit_timestamp = on",
            // The walsender is frozen while a backlog is written.
            "wal_sender_timeout = 0",
        ]);
        pg.sql(include_str!("../../migrations/example/operational_records.sql"));
        let content = format!("repeat(md5(n::text), {})", width / 32);
        pg.sql(&format!(
            "INSERT INTO operational_records (id, content) SELECT n, {content} FROM generate_series(1, {rows}) n"
        ));
        let redis = Redis::start();
        let app = App::new(&pg.url(), &[redis.url()], RULE);
        Self { pg, redis, app, content }
    }

    /// Starts the contender, and warms it up for a JIT's sake.
    pub fn start(&self, contender: &Contender) -> Running {
        self.pg.sql("CHECKPOINT");
        let program = match contender.command {
            None => {
                self.app.setup();
                self.app.start()
            }
            Some(command) => self.start_peer(command),
        };
        let content = &self.content;
        self.repeat(6000, &format!(
            "INSERT INTO operational_records (id, content) SELECT {SPARE} + i * 5 + n, {content} FROM generate_series(0, 4) n"
        ));
        std::thread::sleep(Duration::from_secs(3));
        program
    }

    pub fn start_peer(&self, command: &str) -> Running {
        self.pg.sql("CREATE PUBLICATION peer FOR TABLE operational_records");
        self.pg.sql("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')");
        let mut shell = self.app.command("bash");
        shell.args(["-c", &format!("exec {command}")]).envs(std::env::vars_os());
        shell.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres"), ("PGDATABASE", "postgres")]);
        shell.envs([("SLOT", "peer"), ("PUBLICATION", "peer")]);
        shell.envs([("PGPORT", self.pg.port.to_string()), ("REDIS_PORT", self.redis.port.to_string())]);
        let peer = self.app.spawn_command(&mut shell);
        until("the peer streams", || self.walsender().is_some());
        peer
    }

    pub fn walsender(&self) -> Option<i32> {
        self.pg.one("SELECT pid FROM pg_stat_replication WHERE state IN ('catchup', 'streaming')").parse().ok()
    }

    /// Commits `statement` for each `i` from 1 to `times`.
    pub fn repeat(&self, times: u64, statement: &str) {
        self.pg.sql(&format!("DO $$ BEGIN FOR i IN 1..{times} LOOP {statement}; COMMIT; END LOOP; END $$"));
    }
}

pub fn cpu_seconds(process: &Process) -> f64 {
    // The fields after the command's name; utime and stime are in hundredths of a second.
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// `field` is `VmHWM` for the peak, or `VmRSS`.
pub fn mebibytes(process: &Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// Waits until these servers hold no more than markers.
pub fn until_drained(caches: &[&Redis]) {
    let began = Instant::now();
    for cache in caches {
        let mut connection = cache.connect();
        while redis::cmd("DBSIZE").query::<u64>(&mut connection).unwrap() > 8 || cache.count("record:*") > 0 {
            assert!(began.elapsed() < Duration::from_secs(600), "keys were left");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
