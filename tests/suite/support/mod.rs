//! Real servers, faults and the built binary, for the tests to drive.
//!
//! Everything stops when it is dropped, and prints its log if the test is failing.

pub mod certificates;
pub mod postgres;
pub mod process;
pub mod product;
pub mod proxy;
pub mod redis;
mod waiting;

pub use self::postgres::Postgres;
pub use self::product::App;
pub use self::proxy::Proxy;
pub use self::redis::Redis;
pub use self::waiting::{holds_for, until, until_within};

pub const ITEM_TABLE: &str = "CREATE TABLE item (id int PRIMARY KEY, slug text, n int); CREATE TABLE noise (t text);";
pub const ITEM_RULE: &str = "[[table]]\nname = 'item'\nkeys = ['item:{id}']\n";
/// Keys can then be cached again as soon as they are gone.
pub const NO_SWEEP: &str = "delivery.sweep_after = 'off'\n";
pub const SHORT_SWEEP: &str = "delivery.sweep_after = '100ms'\n";

/// The empty table `item` under the rule `item:{id}`, set up: `let (pg, [a, b], app) = fixture();`
pub fn fixture<const REGIONS: usize>() -> (Postgres, [Redis; REGIONS], App) {
    let (pg, regions, app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    app.setup();
    (pg, regions, app)
}

/// Servers and a configuration for this schema and these rules, not yet set up.
pub fn fixture_with<const REGIONS: usize>(schema: &str, toml: &str) -> (Postgres, [Redis; REGIONS], App) {
    fixture_in(Postgres::start(), schema, toml)
}

/// The same in a server that the caller has started.
pub fn fixture_in<const REGIONS: usize>(pg: Postgres, schema: &str, toml: &str) -> (Postgres, [Redis; REGIONS], App) {
    pg.sql(schema);
    let regions = std::array::from_fn(|_| Redis::start());
    let app = App::new(&pg.url(), &regions.each_ref().map(Redis::url), toml);
    (pg, regions, app)
}
