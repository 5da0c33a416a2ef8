//! Which keys a change deletes, and the configuration file that says so.

mod configuration;
mod limits;
mod outbox;
mod pages;
mod regions;
mod reload;
mod spelling;
mod templates;

use crate::support::product::Running;
use crate::support::*;

/// A running daemon without the sweep, so that a key that is cached again stays until the next change.
struct Rig<const REGIONS: usize = 1> {
    daemon: Running,
    app: App,
    regions: [Redis; REGIONS],
    pg: Postgres,
}

impl<const REGIONS: usize> Rig<REGIONS> {
    fn start(schema: &str, toml: &str) -> Self {
        Self::run(fixture_with(schema, toml))
    }

    fn run((pg, regions, app): (Postgres, [Redis; REGIONS], App)) -> Self {
        Self { daemon: start_without_sweep(&app), app, regions, pg }
    }

    /// Caches all these keys in every region, runs the statements, and checks that just the `stale` ones go.
    #[track_caller]
    fn deletes(&self, sql: &str, stale: &[&str], kept: &[&str]) {
        check_deletes(&self.app, &self.regions, || self.pg.sql(sql), sql, stale, kept);
    }
}

fn start_without_sweep(app: &App) -> Running {
    app.configure(NO_SWEEP);
    app.setup();
    app.start()
}

/// Returns once everything that is committed has had its deletes and purges.
#[track_caller]
fn settle(app: &App) {
    app.run(&["wait", "--timeout", "25s"]).ok();
}

#[track_caller]
fn check_deletes(app: &App, regions: &[Redis], change: impl FnOnce(), what: &str, stale: &[&str], kept: &[&str]) {
    let keys = [stale, kept].concat();
    regions.iter().for_each(|region| region.seed(&keys));
    change();
    settle(app);
    for region in regions {
        let left: Vec<_> = keys.iter().copied().filter(|key| region.exists(key)).collect();
        assert_eq!(left, kept, "after {what}");
    }
}
