//! Redis, the loader or the options go wrong.

use pgsqueal::cache::Staleness;

use super::*;

#[test]
fn reads_go_to_the_loader_while_redis_is_down_full_or_silent() {
    let redis = Redis::start();
    let proxy = Proxy::to(&redis.port);
    proxy.cut();
    let hasty = Options { redis_timeout: Duration::from_millis(300), local_bytes: 1 << 20, ..options() };
    let cache = connect(proxy.redis_url().parse().unwrap(), hasty);
    assert!(cache.trouble().is_some());

    // Those that came after the first load began share a second one.
    let row = Row::held();
    let first = row.start(&cache);
    row.until_loads(1);
    row.set(2);
    let others = row.start_many(&cache, 100);
    assert_eq!(row.loads(), 1);
    row.release();
    assert_eq!(first.value(), 1);
    assert_all(others, 2);
    assert!(RUNTIME.block_on(cache.invalidate(&row.key)).is_err());

    proxy.heal();
    row.until_local(&cache);
    proxy.abandon();
    row.set(3);
    redis.call::<()>(&["DEL", &row.key]);
    until("the silence is noticed", || row.read(&cache) == 3);
    row.until_local(&cache);

    let row = Row::held();
    let unfilled = row.start(&cache);
    row.until_loads(1);
    redis.call::<()>(&["CONFIG", "SET", "maxmemory", "1", "maxmemory-policy", "noeviction"]);
    row.release();
    assert_eq!(unfilled.value(), 1);
    until("the cause is shown", || row.read(&cache) == 1 && cache.trouble().is_some_and(|it| it.has_code("OOM")));
}

#[test]
fn a_load_that_fails_panics_or_hangs_is_not_cached_and_frees_its_lease() {
    let servers = Servers::single();
    let (cache, row) = (connect(servers.address(), options()), Row::held());
    row.set(FAILS);
    let reads = row.start_many(&cache, 20);
    row.release();
    for read in reads {
        assert!(matches!(read.result(), Err(Error::Load(cause)) if *cause == "the database is down"));
    }
    row.set(1);
    assert_eq!(row.read(&cache), 1);

    let row = Row::held();
    row.set(PANICS);
    let doomed = row.start(&cache);
    row.until_loads(1);
    row.set(1);
    let others = row.start_many(&cache, 5);
    row.release();
    assert!(RUNTIME.block_on(doomed.0).unwrap_err().is_panic());
    assert_all(others, 1);

    let hasty = connect(servers.address(), Options { load_timeout: Duration::from_millis(20), ..options() });
    let row = Row::held();
    assert!(matches!(row.start(&hasty).result(), Err(Error::TimedOut)));
    row.release();
    assert_eq!(row.read(&cache), 1);
}

#[test]
fn bad_options_are_refused_by_name_and_a_wrong_password_is_shown() {
    let redis = Redis::start_with(&["--requirepass", "right"]);
    let address: Address = format!("redis://:mistaken@127.0.0.1:{}", redis.port).parse().unwrap();
    let staleness = Some(Staleness { marker: "us".into(), bound: LONG });
    for (options, name) in [
        (Options { ttl: Duration::ZERO, ..options() }, "`ttl`"),
        (Options { beta: f64::NAN, ..options() }, "`beta`"),
        (Options { jitter: 1.0, ..options() }, "`jitter`"),
        (Options { max_loads: 0, ..options() }, "`max_loads`"),
        (Options { staleness, ..options() }, "`staleness.marker`"),
    ] {
        let refusal = RUNTIME.block_on(Cache::connect(address.clone(), options)).err().unwrap();
        assert!(refusal.cause.contains(name), "{refusal}");
    }
    for local_bytes in [0, 1 << 20] {
        let cache = connect(address.clone(), Options { local_bytes, ..options() });
        let trouble = cache.trouble().unwrap().to_string();
        assert!(trouble.contains("wrong password") && !trouble.contains("mistaken"), "{trouble}");
        assert_eq!(Row::new().read(&cache), 1);
    }
}
