//! Each promise of the library, on each topology.

use pgsqueal::cache::Staleness;
use pgsqueal::marker::Marker;

use super::*;
use crate::topologies::servers::info;

const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn the_promises_hold_on_one_server() {
    let servers = Servers::single();
    keep_the_promises(&servers);
    a_hit_is_one_command(&servers);
}

#[test]
fn the_promises_hold_behind_sentinel_and_readers_follow_a_failover() {
    let servers = Servers::behind_sentinel(1);
    keep_the_promises(&servers);

    let (cache, row) = (connect(servers.address(), Options { local_bytes: 1 << 20, ..options() }), Row::new());
    row.until_local(&cache);
    servers.force_failover();
    row.change(&servers, 2);
    until("the reader leaves the old primary", || row.read(&cache) == 2);
    row.until_local(&cache);
    assert!(row.stored(&servers).ends_with(":2"));
}

#[test]
fn the_promises_hold_on_a_cluster_and_readers_follow_slots_and_outlive_a_shard() {
    let servers = Servers::cluster(0);
    keep_the_promises(&servers);

    let cache = connect(servers.address(), Options { local_bytes: 1 << 20, ..options() });
    let row_on = |node: usize| {
        let owned = |row: &Row| servers.owner(&row.key).port.number == servers.nodes[node].port.number;
        std::iter::repeat_with(Row::new).find(owned).unwrap()
    };
    let (moving, stranded) = (row_on(0), row_on(2));
    moving.until_local(&cache);
    let (slot, mut migration) = (servers.slot(&moving.key), servers.migration(0, 1));
    migration.open(slot);
    migration.move_keys(slot, 100);
    moving.set(2);
    RUNTIME.block_on(cache.invalidate(&moving.key)).unwrap();
    assert_eq!((moving.read(&cache), moving.read(&cache), moving.loads()), (2, 2, 2));
    migration.finish(slot);
    moving.change(&servers, 3);
    until("the new owner's delete is heard", || moving.read(&cache) == 3);

    stranded.until_local(&cache);
    stranded.set(2);
    servers.nodes[2].kill();
    until("the lost shard's copy is dropped", || stranded.read(&cache) == 2 && cache.trouble().is_some());
    moving.until_cached(&cache);
}

fn keep_the_promises(servers: &Servers) {
    a_delete_voids_a_fill_and_a_late_caller_does_not_take_it(servers);
    processes_share_one_load_though_its_caller_is_cancelled(servers);
    a_slow_holder_keeps_its_lease_and_a_dead_one_blocks_no_one(servers);
    loads_are_capped(servers);
    loaders_that_read_through_the_cache_do_not_stall_on_the_cap(servers);
    a_refresh_is_in_the_background_and_never_undoes_a_delete(servers);
    an_expired_value_is_served_only_if_asked_for(servers);
    ttls_have_jitter_and_a_miss_has_a_short_one(servers);
    local_copies_follow_deletes_flushes_and_lost_connections(servers);
    an_old_marker_bypasses_the_cache(servers);
    garbage_is_replaced(servers);
    servers.assert_nothing_was_denied();
}

fn a_delete_voids_a_fill_and_a_late_caller_does_not_take_it(servers: &Servers) {
    let (cache, row) = (connect(servers.address(), options()), Row::held());
    assert_eq!(cache.trouble(), None);
    let early = row.start(&cache);
    row.until_loads(1);
    assert!(row.stored(servers).starts_with("lease:"));
    row.change(servers, 2);
    let late = row.start_many(&cache, 20);
    row.release();
    assert_eq!(early.value(), 1);
    assert_all(late, 2);
    assert_eq!((row.read(&cache), row.loads(), cache.stats().fills), (2, 2, 1));
}

fn processes_share_one_load_though_its_caller_is_cancelled(servers: &Servers) {
    let (caches, row) = ([(); 4].map(|()| connect(servers.address(), options())), Row::new());
    for round in 1..=3 {
        row.hold();
        row.change(servers, round as i64);
        let cancelled = row.start(&caches[0]);
        row.until_loads(round);
        let reads: Vec<Read> = caches.iter().flat_map(|cache| row.start_many(cache, 50)).collect();
        cancelled.0.abort();
        row.release();
        assert_all(reads, round as i64);
        assert_eq!(row.loads(), round);
    }
}

fn a_slow_holder_keeps_its_lease_and_a_dead_one_blocks_no_one(servers: &Servers) {
    let (cache, row) =
        (connect(servers.address(), Options { lease: Duration::from_secs(2), ..options() }), Row::held());
    let slow = row.start(&cache);
    row.until_loads(1);
    let expiry = || servers.call::<i64>(&["PEXPIRETIME", &row.key]);
    let first = expiry();
    until("the lease is renewed", || expiry() > first);
    row.release();
    assert_eq!((slow.value(), cache.stats().fills), (1, 1));

    servers.call::<()>(&["SET", &row.key, "lease:dead", "PX", "50"]);
    assert_eq!((row.read(&cache), cache.stats().fills), (1, 2));

    servers.call::<()>(&["SET", &row.key, "lease:stuck"]);
    let impatient = connect(servers.address(), Options { lease_wait: MOMENT, ..options() });
    assert_eq!((row.read(&impatient), row.stored(servers)), (1, "lease:stuck".into()));
}

fn loads_are_capped(servers: &Servers) {
    let cache = connect(servers.address(), Options { max_loads: 3, ..options() });
    let rows = [(); 10].map(|()| Row::held());
    let reads = rows.each_ref().map(|row| row.start(&cache));
    let loads = || rows.iter().map(Row::loads).sum::<usize>();
    until("each read has its lease", || rows.iter().all(|row| !row.stored(servers).is_empty()) && loads() >= 3);
    holds_for(MOMENT, "only three load", || loads() == 3);
    rows.iter().for_each(Row::release);
    assert_all(reads, 1);
}

fn loaders_that_read_through_the_cache_do_not_stall_on_the_cap(servers: &Servers) {
    let cache = connect(servers.address(), Options { max_loads: 1, ..options() });
    let [outer, queued, unasked, after] = [Row::held(), Row::new(), Row::new(), Row::held()];
    let loader = {
        let (cache, rows) = (cache.clone(), [&outer, &queued, &unasked, &after].map(Row::clone));
        async move || {
            let [outer, queued, unasked, after] = rows;
            outer.load().await?;
            let read = async |row: Row| cache.get(&row.key.clone(), || row.load()).await.unwrap();
            assert_eq!(tokio::join!(read(queued), read(unasked)), (Some(1), Some(1)));
            after.load().await
        }
    };
    let (key, reader) = (outer.key.clone(), cache.clone());
    let nested = Read(RUNTIME.spawn(async move { reader.get(&key, loader).await }));
    outer.until_loads(1);
    // One inner read joins a load that waits for the only place, and the other starts its own.
    let waiting = queued.start_many(&cache, 1);
    outer.release();
    after.until_loads(1);

    let behind = Row::new();
    let last = behind.start_many(&cache, 1);
    holds_for(MOMENT, "the loader has its place back", || behind.loads() == 0);
    after.release();
    assert_all(waiting.into_iter().chain(last).chain([nested]), 1);
}

fn a_refresh_is_in_the_background_and_never_undoes_a_delete(servers: &Servers) {
    let [calm, eager] = [1.0, 1e15].map(|beta| connect(servers.address(), Options { beta, ..options() }));
    let row = Row::new();
    assert_eq!((row.read(&calm), row.read(&calm), row.loads()), (1, 1, 1));
    row.set(2);
    assert_eq!(row.read(&eager), 1);
    until("the refresh lands", || row.read(&calm) == 2);

    // While the next refresh stalls on 2, the key is deleted and filled with 3.
    row.hold();
    until("a refresh has read the row", || row.read(&eager) == 2 && row.loads() == 3);
    row.change(servers, 3);
    let joined = row.start_many(&eager, 1);
    let unheld = Row { held: watch::Sender::new(false), ..row.clone() };
    assert_eq!(unheld.read(&calm), 3);
    row.release();
    assert_all(joined, 3);
    assert!(row.stored(servers).ends_with(":3"));
}

fn an_expired_value_is_served_only_if_asked_for(servers: &Servers) {
    let brief = Options { ttl: Duration::from_millis(20), beta: 0.0, ..options() };
    let (strict, row) = (connect(servers.address(), brief.clone()), Row::new());
    row.read(&strict);
    until("it expires", || row.stored(servers).is_empty());

    let (lenient, row) = (connect(servers.address(), Options { serve_stale: LONG, ..brief }), Row::new());
    row.read(&lenient);
    row.hold();
    until("it is served while it refreshes", || row.read(&lenient) == 1 && row.loads() == 2);
    row.change(servers, 2);
    let after_the_delete = row.start_many(&lenient, 1);
    row.release();
    assert_all(after_the_delete, 2);
}

fn ttls_have_jitter_and_a_miss_has_a_short_one(servers: &Servers) {
    let cache = connect(servers.address(), options()).with_ttl(Duration::from_secs(100_000));
    let ttl = |row: &Row| servers.call::<i64>(&["TTL", &row.key]);
    let ttls = [(); 12].map(|()| Row::new()).map(|row| row.read(&cache) * ttl(&row));
    assert!(ttls.iter().all(|ttl| (89_900..=100_000).contains(ttl)), "{ttls:?}");
    assert!(ttls.iter().any(|ttl| ttl.abs_diff(ttls[0]) > 100), "{ttls:?}");

    let row = Row::new();
    row.set(None);
    assert_eq!([(); 2].map(|()| row.start(&cache).result().unwrap()), [None; 2]);
    assert!(row.loads() == 1 && (1..=10).contains(&ttl(&row)));
}

fn local_copies_follow_deletes_flushes_and_lost_connections(servers: &Servers) {
    let (cache, row) = (connect(servers.address(), Options { local_bytes: 1 << 20, ..options() }), Row::new());
    let lose_the_connection = || {
        let mut commands = redis::pipe();
        commands.atomic().cmd("CLIENT").arg(&["KILL", "USER", "reader"]).cmd("DEL").arg(&row.key);
        commands.exec(&mut servers.owner(&row.key).connect()).unwrap();
    };
    let events: [&dyn Fn(); 3] =
        [&|| servers.call(&["DEL", &row.key]), &|| servers.owner(&row.key).call(&["FLUSHALL"]), &lose_the_connection];
    for (value, event) in (2..).zip(events) {
        row.until_local(&cache);
        row.set(value);
        event();
        until("the copy is dropped", || row.read(&cache) == value);
    }
    for value in 10..30 {
        row.until_local(&cache);
        row.set(value);
        RUNTIME.block_on(cache.invalidate(&row.key)).unwrap();
        assert_eq!(row.read(&cache), value);
    }
}

fn an_old_marker_bypasses_the_cache(servers: &Servers) {
    let name = "pgsqueal:1:pgsqueal:a";
    let staleness = Some(Staleness { marker: name.into(), bound: Duration::from_millis(200) });
    let (cache, row) = (connect(servers.address(), Options { staleness, ..options() }), Row::new());
    let mark = |marker: Marker| servers.call::<()>(&["SET", name, &serde_json::to_string(&marker).unwrap()]);
    let fresh = Marker { fresh_at_ms: u64::MAX, ..Marker::default() };
    assert!(cache.trouble().unwrap().cause.contains(name));
    for bad in
        [Marker { fresh_at_ms: 1, ..Marker::default() }, Marker { uncovered: Some("item".into()), ..fresh.clone() }]
    {
        row.set(1);
        mark(fresh.clone());
        row.until_cached(&cache);
        row.set(2);
        assert_eq!(row.read(&cache), 1);
        mark(bad);
        until("the cache is bypassed", || row.read(&cache) == 2);
    }
}

fn garbage_is_replaced(servers: &Servers) {
    let cache = connect(servers.address(), options());
    for [command, garbage] in [["SET", "{\"plain\": 7}"], ["SET", "value:ab:1:1:\"text\""], ["SET", ""], ["LPUSH", "7"]]
    {
        let row = Row::held();
        servers.call::<()>(&[command, &row.key, garbage]);
        let reads = row.start_many(&cache, 10);
        row.release();
        assert_all(reads, 1);
        assert_eq!((row.read(&cache), row.loads()), (1, 1));
    }
}

fn a_hit_is_one_command(servers: &Servers) {
    let (cache, row) = (connect(servers.address(), options()), Row::new());
    row.read(&cache);
    servers.nodes[0].call::<()>(&["CONFIG", "RESETSTAT"]);
    (0..50).for_each(|_| assert_eq!(row.read(&cache), 1));
    let statistics = info(&servers.nodes[0], "commandstats");
    let upkeep = |line: &&str| {
        ["#", "cmdstat_hello", "cmdstat_config", "cmdstat_client|setinfo"].iter().any(|it| line.starts_with(it))
    };
    let commands: Vec<&str> = statistics.lines().filter(|line| !upkeep(line)).collect();
    assert!(matches!(commands[..], [only] if only.starts_with("cmdstat_get:calls=50,")), "{statistics}");
}
