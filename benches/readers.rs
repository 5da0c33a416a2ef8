//! Plain cache-aside against the readers' library, on a Redis of its own (`REDIS_SERVER`, or `redis-server`).
//!
//! `cargo bench --no-default-features --bench readers [-- paced | saturated | deletes | hit]`

use std::convert::Infallible;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgsqueal::cache::{Cache, Options};
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

const READERS: usize = 10_000;
const LOAD: Duration = Duration::from_millis(150);
const TTL: Duration = Duration::from_secs(3);
const SPAN: Duration = Duration::from_secs(15);
/// The mean pause of a paced reader.
const PAUSE: Duration = Duration::from_millis(200);
const PROCESSES: usize = 4;
const KEY: &str = "record:1";

#[derive(Serialize, Deserialize)]
struct Record {
    id: u64,
    content: String,
}

#[derive(Clone)]
struct Reader {
    redis: MultiplexedConnection,
    /// `None` is plain cache-aside: GET, and on a miss load and SET.
    cache: Option<Cache>,
    ttl: Duration,
    plain_misses: Arc<AtomicU64>,
}

/// Ends the process when it is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [role, url] = &arguments[..]
        && role == "--reader-of"
    {
        let reader = Reader::library(url, SPAN * 100, true).await;
        herd(&reader, READERS / PROCESSES, Some(PAUSE), SPAN).await;
        return;
    }
    let wanted = |part: &str| arguments.is_empty() || arguments.iter().any(|argument| argument == part);
    let (_server, url) = start_redis().await;
    for (part, pause) in [("paced", Some(PAUSE)), ("saturated", None)] {
        if wanted(part) {
            println!("\n{part}: {READERS} readers of one key, load {LOAD:?}, TTL {TTL:?}, mean pause {pause:?}");
            compare_herds(&url, pause).await;
        }
    }
    if wanted("deletes") {
        count_loads_per_delete(&url).await;
    }
    if wanted("hit") {
        compare_hits(&url).await;
    }
}

async fn start_redis() -> (Running, String) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--dbfilename", "pgsqueal-bench.rdb"]);
    let mut server = Running(command.stdout(Stdio::null()).spawn().expect("redis-server is installed"));
    while std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_err() {
        assert!(server.0.try_wait().unwrap().is_none(), "redis-server ended");
        sleep(Duration::from_millis(10)).await;
    }
    (server, format!("redis://127.0.0.1:{port}"))
}

impl Reader {
    async fn plain(url: &str, ttl: Duration) -> Self {
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(SPAN)).set_pipeline_buffer_size(1024);
        let client = redis::Client::open(url).unwrap();
        let redis = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
        Self { redis, cache: None, ttl, plain_misses: Arc::default() }
    }

    async fn library(url: &str, ttl: Duration, local: bool) -> Self {
        let options = Options { ttl, local_bytes: if local { 1 << 20 } else { 0 }, ..Options::default() };
        let cache = Cache::connect(url.parse().unwrap(), options).await.unwrap();
        Self { cache: Some(cache), ..Self::plain(url, ttl).await }
    }

    async fn read(&mut self, key: &str) -> Record {
        if let Some(cache) = &self.cache {
            let redis = self.redis.clone();
            return cache.get(key, || async { Ok::<_, Infallible>(load(redis).await) }).await.unwrap();
        }
        if let Some(json) = self.redis.get::<_, Option<Vec<u8>>>(key).await.unwrap() {
            return serde_json::from_slice(&json).unwrap();
        }
        self.plain_misses.fetch_add(1, Relaxed);
        let record = load(self.redis.clone()).await;
        let json = serde_json::to_vec(&record).unwrap();
        let () = self.redis.pset_ex(key, json, self.ttl.as_millis() as u64).await.unwrap();
        record
    }

    fn misses(&self) -> u64 {
        self.cache.as_ref().map_or(self.plain_misses.load(Relaxed), |cache| cache.stats().misses)
    }

    async fn delete(&mut self, key: &str) {
        let () = self.redis.del(key).await.unwrap();
    }

    /// The loads of all processes since the last call.
    async fn take_loads(&mut self) -> u64 {
        self.redis.get_del::<_, Option<u64>>("loads").await.unwrap().unwrap_or(0)
    }
}

/// A database that never slows down, however many loads it gets.
async fn load(mut redis: MultiplexedConnection) -> Record {
    let (counted, ()) = tokio::join!(redis.incr::<_, _, ()>("loads", 1), sleep(LOAD));
    counted.unwrap();
    Record { id: 1, content: "x".repeat(200) }
}

/// The time of every read in nanoseconds, sorted.
async fn herd(reader: &Reader, readers: usize, pause: Option<Duration>, span: Duration) -> Vec<u32> {
    let end = Instant::now() + span;
    let tasks = (0..readers).map(|_| reader.clone()).map(|mut reader| {
        tokio::spawn(async move {
            let mut times = Vec::new();
            loop {
                match pause {
                    Some(pause) => sleep(pause.mul_f64(2.0 * fastrand::f64())).await,
                    None => tokio::task::yield_now().await,
                }
                let start = Instant::now();
                if start >= end {
                    return times;
                }
                std::hint::black_box(reader.read(KEY).await);
                times.push(start.elapsed().as_nanos().try_into().unwrap_or(u32::MAX));
            }
        })
    });
    let mut times: Vec<u32> = join_all(tasks).await.into_iter().flat_map(Result::unwrap).collect();
    times.sort_unstable();
    times
}

async fn compare_herds(url: &str, pause: Option<Duration>) {
    println!("{:<22} {:>9} {:>10} {:>10} {:>10} {:>8}", "", "reads/s", "hit rate", "p50", "p99", "loads/s");
    for (name, mut reader) in [
        ("plain cache-aside", Reader::plain(url, TTL).await),
        ("library", Reader::library(url, TTL, false).await),
        ("library, in-process", Reader::library(url, TTL, true).await),
    ] {
        // Each starts with the key just filled.
        reader.delete(KEY).await;
        reader.read(KEY).await;
        reader.take_loads().await;
        let misses_before = reader.misses();
        let times = herd(&reader, READERS, pause, SPAN).await;
        let hit_rate = 100.0 * (1.0 - (reader.misses() - misses_before) as f64 / times.len() as f64);
        let [p50, p99] = [50, 99].map(|percent| Duration::from_nanos(times[times.len() * percent / 100].into()));
        let [reads, loads] = [times.len() as u64, reader.take_loads().await].map(|n| n as f64 / SPAN.as_secs_f64());
        println!("{name:<22} {reads:>9.0} {hit_rate:>9.4}% {p50:>10.1?} {p99:>10.1?} {loads:>8.2}");
        sleep(LOAD * 2).await;
    }
}

async fn count_loads_per_delete(url: &str) {
    let mut redis = Reader::plain(url, TTL).await;
    redis.delete(KEY).await;
    let start = |_| Running(Command::new(std::env::current_exe().unwrap()).args(["--reader-of", url]).spawn().unwrap());
    let _processes: Vec<Running> = (0..PROCESSES).map(start).collect();
    sleep(Duration::from_secs(2)).await;
    redis.take_loads().await;
    let mut loads = Vec::new();
    for _ in 0..20 {
        redis.delete(KEY).await;
        sleep(Duration::from_millis(500)).await;
        loads.push(redis.take_loads().await);
    }
    println!("\ndeletes: loads after each, {READERS} paced readers in {PROCESSES} processes: {loads:?}");
}

/// In short alternating rounds, so that the machine's drift affects both alike.
async fn compare_hits(url: &str) {
    const ROUNDS: usize = 101;
    const READS: usize = 2_000;
    let mut sides =
        [(Reader::plain(url, SPAN * 100).await, "bare:1"), (Reader::library(url, SPAN * 100, false).await, "cached:1")];
    for (reader, key) in &mut sides {
        reader.read(key).await;
    }
    println!("\nhit: median time a read, with the same decoding");
    for at_once in [1, 100] {
        let mut times = [Vec::new(), Vec::new()];
        for side in [0, 1].repeat(ROUNDS) {
            let (start, (reader, key)) = (Instant::now(), sides[side].clone());
            let tasks = (0..at_once).map(|_| reader.clone()).map(|mut reader| {
                tokio::spawn(async move {
                    for _ in 0..READS / at_once {
                        std::hint::black_box(reader.read(key).await);
                    }
                })
            });
            join_all(tasks).await.into_iter().for_each(Result::unwrap);
            times[side].push(start.elapsed() / READS as u32);
        }
        let [bare, library] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
        let ratio = library.div_duration_f64(bare);
        println!("{at_once:>3} at once: bare GET {bare:.2?}, library {library:.2?}, ratio {ratio:.2}");
    }
}
