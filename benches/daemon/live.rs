//! A stream that is caught up.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use redis::Commands;

use crate::rig::{Contender, Figures, Rig, cpu_seconds, mebibytes, quantile};

fn exponential(chance: &mut Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - chance.f64()).ln())
}

/// From a commit's timestamp to the first delete of its key, as Redis's MONITOR stamps it.
pub fn delay(contender: &Contender) -> Figures {
    const COMMITS: i64 = 8000;
    let rig = Rig::new(0, 32);
    let program = rig.start(contender);
    let mut monitor = rig.redis.connect();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    let deletes = thread::spawn(move || {
        let mut first: HashMap<i64, f64> = HashMap::new();
        while first.len() < COMMITS as usize {
            let line: String = redis::from_redis_value(monitor.recv_response().unwrap()).unwrap();
            for id in line.split("\"record:").skip(1).map(|rest| rest.split('"').next().unwrap().parse().unwrap()) {
                first.entry(id).or_insert_with(|| line.split(' ').next().unwrap().parse().unwrap());
            }
        }
        first
    });
    let (mut sql, mut chance, mut due, cpu_before) =
        (rig.pg.connect(), Rng::with_seed(1), Instant::now(), cpu_seconds(&program));
    let insert = sql.prepare("INSERT INTO operational_records (id, content) VALUES ($1, 'x')").unwrap();
    for id in 1..=COMMITS {
        due += exponential(&mut chance, Duration::from_millis(1));
        sleep(due.saturating_duration_since(Instant::now()));
        sql.execute(&insert, &[&id]).unwrap();
    }
    let deleted = deletes.join().unwrap();
    sleep(Duration::from_secs(2));
    let commits =
        "SELECT id, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM operational_records WHERE id <= $1";
    let commits = sql.query(commits, &[&COMMITS]).unwrap();
    let delays: Vec<_> = commits.iter().map(|row| (deleted[&row.get(0)] - row.get::<_, f64>(1)) * 1000.0).collect();
    vec![
        ("p50_ms", quantile(delays.clone(), 0.5)),
        ("p99_ms", quantile(delays, 0.99)),
        ("cpu_us_per_row", (cpu_seconds(&program) - cpu_before) * 1e6 / COMMITS as f64),
        ("peak_mib", mebibytes(&program, "VmHWM")),
    ]
}

/// Each row is written once, while four readers miss on it and take about 5 ms from their SELECT to their SET.
pub fn race(contender: &Contender) -> Figures {
    const ROWS: u64 = 2000;
    let rig = &Rig::new(ROWS, 32);
    let _program = rig.start(contender);
    let next = &AtomicU64::new(1);
    thread::scope(|threads| {
        for mut chance in (0..4).map(Rng::with_seed) {
            threads.spawn(move || {
                let (mut sql, mut cache) = (rig.pg.connect(), rig.redis.connect());
                while let row @ ..=ROWS = next.load(Relaxed) {
                    let id = ROWS.min(row + chance.u64(..4));
                    if !cache.exists::<_, bool>(format!("record:{id}")).unwrap() {
                        let row = sql
                            .query_one("SELECT content FROM operational_records WHERE id = $1", &[&id.cast_signed()]);
                        sleep(exponential(&mut chance, Duration::from_millis(5)));
                        cache.set::<_, _, ()>(format!("record:{id}"), row.unwrap().get::<_, &str>(0)).unwrap();
                    }
                    sleep(Duration::from_millis(1));
                }
            });
        }
        let mut sql = rig.pg.connect();
        while let id @ ..=ROWS = next.fetch_add(1, Relaxed) {
            sql.batch_execute(&format!("UPDATE operational_records SET content = 'new' WHERE id = {id}")).unwrap();
            sleep(Duration::from_millis(2));
        }
    });
    sleep(Duration::from_secs(3));
    let cached: Vec<Option<String>> =
        rig.redis.connect().mget((1..=ROWS).map(|id| format!("record:{id}")).collect::<Vec<_>>()).unwrap();
    vec![
        ("left_stale", cached.iter().flatten().filter(|value| *value != "new").count() as f64),
        ("writes", ROWS as f64),
    ]
}
