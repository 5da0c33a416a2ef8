//! `init`, `check`, `setup` and `teardown`.

mod check;
mod init;
mod publication;
mod refusals;
mod setup;
mod teardown;

use crate::support::process::Process;
use crate::support::*;

/// For commands that do not use Redis.
fn without_redis(pg: &Postgres, toml: &str) -> App {
    App::new(&pg.url(), &["redis://127.0.0.1:1"], toml)
}

fn rule(table: &str, keys: &str) -> String {
    format!("[[table]]\nname = '{table}'\nkeys = [{keys}]\n")
}

/// Runs a script as a DBA would.
#[track_caller]
fn psql(pg: &Postgres, app: &App, script: &str) {
    let file = app.write("script.sql", script);
    Process::run(app.command(pg.program("psql")).args(["-X", "-v", "ON_ERROR_STOP=1", "-f", &file, &pg.url()])).ok();
}

/// The lines of the one fix in an error.
#[track_caller]
fn fix_in(error: &str) -> &str {
    error.split_once("fix: ").unwrap_or_else(|| panic!("no fix in {error}")).1
}

/// Our schema, the publications and the slots, by name.
fn installed(pg: &Postgres) -> Vec<String> {
    pg.column(
        "SELECT 'schema ' || nspname FROM pg_namespace WHERE nspname = 'pgsqueal'
         UNION SELECT 'publication ' || pubname FROM pg_publication
         UNION SELECT 'slot ' || slot_name FROM pg_replication_slots ORDER BY 1",
    )
}

const ALL_THREE: [&str; 3] = ["publication pgsqueal", "schema pgsqueal", "slot pgsqueal"];
const NOTHING: [&str; 0] = [];

/// Checks that a command writes nothing to the database: any write would use up a transaction id.
#[track_caller]
fn writes_nothing<T>(pg: &Postgres, command: impl FnOnce() -> T) -> T {
    let state = || (pg.one("SELECT pg_snapshot_xmax(pg_current_snapshot())"), installed(pg));
    let before = state();
    let outcome = command();
    assert_eq!(state(), before);
    outcome
}

/// The subjects that `setup --json` or `teardown --json` says it has changed.
#[track_caller]
fn changes(app: &App, arguments: &[&str]) -> Vec<String> {
    let report: serde_json::Value = serde_json::from_str(&app.run(&[arguments, &["--json"]].concat()).ok()).unwrap();
    let steps = report["steps"].as_array().unwrap().iter().filter(|step| step["changed"] == true);
    let subjects: Vec<_> = steps.map(|step| step["subject"].as_str().unwrap().to_owned()).collect();
    assert_eq!((&report["ok"], &report["changed"]), (&true.into(), &(!subjects.is_empty()).into()));
    subjects
}

fn published(pg: &Postgres) -> Vec<String> {
    pg.column("SELECT prrelid::regclass::text FROM pg_publication_rel ORDER BY 1")
}
