//! Writers and plain cache-aside readers run against two regions while faults strike at random.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` set the length and the order of the faults.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use redis::Commands;

use crate::scenario::*;
use crate::support::product::Running;
use crate::support::{App, Postgres, Proxy, Redis, until};

/// Many rows and few writes to each, so that a lost delete is not hidden by a later one.
const ROWS: u32 = 3000;
const FAULTS_BETWEEN_AUDITS: u64 = 4;
/// The promise covers readers that are late by up to `sweep_after`. Ours give up on a fill well before.
const SWEEP_AFTER: &str = "600ms";
const LATEST_FILL_MICROS: u64 = 300_000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillDaemon,
    LoseJournal,
    RestartPostgres,
    CrashPostgres,
    DropSlot,
    FreezeRedis,
    RestartRedisEmpty,
    RollRedisBack,
    CutLink,
    SilenceLink,
    KillDaemonWhileCut,
}

const FAULTS: [Fault; 11] = {
    use Fault::*;
    [
        KillDaemon,
        LoseJournal,
        RestartPostgres,
        CrashPostgres,
        DropSlot,
        FreezeRedis,
        RestartRedisEmpty,
        RollRedisBack,
        CutLink,
        SilenceLink,
        KillDaemonWhileCut,
    ]
};

struct World {
    pg: Postgres,
    regions: [Redis; 2],
    /// The daemon's links: to each region, then to PostgreSQL.
    links: [Proxy; 3],
    app: App,
    /// The row that is being written. Readers crowd around it.
    focus: AtomicU32,
    paused: AtomicBool,
}

fn pause(chance: &mut Rng, milliseconds: std::ops::Range<u64>) {
    thread::sleep(Duration::from_millis(chance.u64(milliseconds)));
}

impl World {
    /// Repeats `work`, which connects by itself and returns at the first error.
    fn until_paused(&self, mut work: impl FnMut(&dyn Fn() -> bool) -> Option<()>) {
        let going = || !self.paused.load(Ordering::Relaxed);
        while going() {
            if work(&going).is_none() {
                thread::sleep(Duration::from_millis(20));
            }
        }
    }

    fn write(&self, mut chance: Rng) {
        self.until_paused(|going| {
            let mut sql = self.pg.connect_to("postgres").ok()?;
            while going() {
                let id = self.focus.fetch_add(1, Ordering::Relaxed) % ROWS + 1;
                let end = if chance.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" };
                sql.batch_execute(&format!("BEGIN; UPDATE item SET n = n + 1 WHERE id = {id}; {end}")).ok()?;
                pause(&mut chance, 2..12);
            }
            Some(())
        });
    }

    fn read(&self, region: &Redis, mut chance: Rng) {
        // A plain SET, which the server drops if a freeze or the scheduler has made it later than the promise covers.
        let fill = "local now = redis.call('TIME')
                    if now[1] * 1e6 + now[2] < tonumber(ARGV[2]) then redis.call('SET', KEYS[1], ARGV[1]) end";
        self.until_paused(|going| {
            let mut sql = self.pg.connect_to("postgres").ok()?;
            let mut cache = redis::Client::open(region.url()).ok()?.get_connection().ok()?;
            while going() {
                // Rows that are being written, that soon will be, and any other.
                let reach = [3, 100, ROWS][chance.usize(..3)];
                let ahead = chance.u32(..reach);
                let id = (self.focus.load(Ordering::Relaxed) + ahead) % ROWS + 1;
                let key = format!("item:{id}");
                if !cache.exists::<_, bool>(&key).ok()? {
                    let deadline = std::time::UNIX_EPOCH.elapsed().ok()?.as_micros() as u64 + LATEST_FILL_MICROS;
                    let value: i32 = sql.query_one("SELECT n FROM item WHERE id = $1", &[&(id as i32)]).ok()?.get(0);
                    pause(&mut chance, 0..15);
                    redis::cmd("EVAL").arg(fill).arg(1).arg(&key).arg(value).arg(deadline).exec(&mut cache).ok()?;
                }
                pause(&mut chance, 1..3);
            }
            Some(())
        });
    }

    fn strike(&self, fault: Fault, daemon: &mut Running, chance: &mut Rng) {
        let (region, link) = (&self.regions[chance.usize(..2)], &self.links[chance.usize(..3)]);
        let lasts = chance.u64(50..900);
        let meanwhile = || thread::sleep(Duration::from_millis(lasts));
        let mut restart = |while_down: &dyn Fn()| {
            daemon.kill();
            while_down();
            *daemon = self.app.spawn(&["run"]);
        };
        match fault {
            Fault::KillDaemon => restart(&meanwhile),
            Fault::LoseJournal => restart(&|| drop(fs::remove_dir_all(self.app.path("journal")))),
            Fault::RestartPostgres => self.pg.restart(),
            Fault::CrashPostgres => self.pg.crash(),
            Fault::DropSlot => until("the slot is dropped", || {
                let ours = "FROM pg_replication_slots WHERE slot_name = 'pgsqueal'";
                let statement = format!(
                    "SELECT pg_terminate_backend(active_pid, 1000), pg_drop_replication_slot(slot_name) {ours}"
                );
                self.pg.try_sql(&statement).is_ok()
            }),
            Fault::FreezeRedis => {
                region.freeze();
                meanwhile();
                region.thaw();
            }
            Fault::RestartRedisEmpty => {
                region.restart_empty();
                region.seed(&[FOREIGN]);
            }
            Fault::RollRedisBack => {
                region.save();
                meanwhile();
                region.restart();
            }
            Fault::CutLink => {
                link.cut();
                meanwhile();
            }
            Fault::SilenceLink => {
                link.silence();
                meanwhile();
            }
            Fault::KillDaemonWhileCut => {
                self.links[chance.usize(..2)].cut();
                thread::sleep(Duration::from_millis(1000 + lasts));
                restart(&|| {});
            }
        }
        self.links.iter().for_each(Proxy::heal);
        pause(chance, 0..400);
    }

    /// Once the daemon says that all is swept, compares every cached value with its row. Returns how many there were.
    fn audit(&self, daemon: &Running, story: &str) -> usize {
        ["a", "b"].iter().for_each(|region| settle(&self.pg, daemon, region));
        let rows = self.pg.column("SELECT n FROM item WHERE id > 0 ORDER BY id");
        let keys: Vec<_> = (1..=ROWS).map(|id| format!("item:{id}")).collect();
        let check = |region: &Redis| {
            let cached: Vec<Option<String>> = region.connect().mget(&keys).unwrap();
            let stale = keys
                .iter()
                .zip(&rows)
                .zip(&cached)
                .filter(|((_, row), value)| value.as_ref().is_some_and(|value| value != *row));
            let stale: Vec<_> = stale.map(|((key, _), _)| key).collect();
            assert!(stale.is_empty(), "stale after {story}: {stale:?}");
            assert!(region.exists(FOREIGN), "a key that no rule owns is gone after {story}");
            cached.iter().flatten().count()
        };
        self.regions.iter().map(check).sum()
    }
}

/// Lets the threads end also when the test fails.
struct PauseOnDrop<'a>(&'a AtomicBool);

impl Drop for PauseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn random_faults_leave_no_stale_key() {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let (count, seed): (u64, u64) = (setting("CHAOS_FAULTS", 2 * FAULTS.len() as u64), setting("CHAOS_SEED", 1));
    let (pg, regions, app) = quick();
    let links = [Proxy::to(&regions[0].port), Proxy::to(&regions[1].port), Proxy::to(&pg.port)];
    app.configure_region("a", &format!("url = '{}'", links[0].redis_url()));
    app.configure_region("b", &format!("url = '{}'", links[1].redis_url()));
    app.set_postgres(&pg.url_at(&links[2].port));
    app.configure(&format!("delivery.sweep_after = '{SWEEP_AFTER}'"));
    pg.sql(&format!("INSERT INTO item SELECT generate_series(1, {ROWS}), 's', 0"));
    let mut daemon = app.start();
    let world = &World { pg, regions, links, app, focus: AtomicU32::new(0), paused: AtomicBool::new(false) };

    // Each kind comes up once in each shuffled deck.
    let mut chance = Rng::with_seed(seed);
    let decks = std::iter::repeat_with(|| {
        let mut deck = FAULTS;
        chance.shuffle(&mut deck);
        deck
    });
    let faults: Vec<_> = decks.flatten().take(count as usize).collect();
    let (began, mut compared) = (Instant::now(), 0);
    for (round, faults) in faults.chunks(FAULTS_BETWEEN_AUDITS as usize).enumerate() {
        world.paused.store(false, Ordering::Relaxed);
        thread::scope(|threads| {
            let _pause = PauseOnDrop(&world.paused);
            for region in &world.regions {
                let [writer, first, second] = std::array::from_fn(|_| chance.fork());
                threads.spawn(move || world.write(writer));
                threads.spawn(move || world.read(region, first));
                threads.spawn(move || world.read(region, second));
            }
            faults.iter().for_each(|&fault| world.strike(fault, &mut daemon, &mut chance));
        });
        compared += world.audit(&daemon, &format!("round {round} of seed {seed}, {faults:?}"));
    }
    println!("{count} faults in {:.0?}; {compared} cached values equalled their rows", began.elapsed());
    assert!(compared > 100, "the readers cached too little to show anything");
}
