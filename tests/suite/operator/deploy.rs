//! The files in deploy/.

use std::process::Command;

use super::{assert_says, json};
use crate::support::process::{Folder, Process};
use crate::support::*;

pub const ALERTS: &str = include_str!("../../../deploy/alerts.yml");
pub const DASHBOARD: &str = include_str!("../../../deploy/grafana.json");
pub const RUNBOOK: &str = include_str!("../../../docs/runbook.md");
const ALERT_CASES: &str = include_str!("alerts.yml");
const MANIFESTS: &str = include_str!("../../../deploy/kubernetes.yaml");

#[test]
fn each_alert_fires_in_promtool_and_has_a_runbook_entry() {
    let alerts: Vec<_> = ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    let entries = RUNBOOK.lines().filter_map(|line| line.strip_prefix("### "));
    assert_eq!(alerts, entries.filter(|entry| entry.starts_with("Pgsqueal")).collect::<Vec<_>>());
    assert_says(ALERT_CASES, &alerts);
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/operator/alerts.yml");
    Process::run(Command::new("promtool").args(["test", "rules", cases])).ok();
}

#[test]
fn the_dashboards_queries_are_valid_promql() {
    let dashboard = json(&DASHBOARD.replace("$__rate_interval", "1m"));
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(index, target): (usize, &serde_json::Value)| serde_json::json!({ "record": format!("query{index}"), "expr": target["expr"] });
    let rules: Vec<_> = targets.enumerate().map(rule).collect();
    let folder = Folder::new();
    let file =
        folder.write("rules.yml", serde_json::json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string());
    let report = Process::run(Command::new("promtool").args(["check", "rules", &file])).ok();
    assert!(!rules.is_empty() && report.contains(&format!("{} rules found", rules.len())), "{report}");
}

#[test]
fn the_manifests_configuration_runs_and_answers_their_probes() {
    let (pg, [a], app) = fixture_with("CREATE TABLE operational_records (id bigint PRIMARY KEY)", ITEM_RULE);
    let (_, rest) = MANIFESTS.split_once("config.toml: |").unwrap();
    app.write("config.toml", rest.split_once("---").unwrap().0);
    app.configure(&format!("journal.path = 'journal'\nhttp.listen = '127.0.0.1:{}'", app.port));
    app.env("POSTGRES_URL", &pg.url());
    app.env("REDIS_URL", &a.url());
    app.setup();
    let daemon = app.start();
    let probes = MANIFESTS.split("httpGet: { path: ").skip(1).map(|probe| probe.split_once(',').unwrap().0);
    assert_eq!(probes.map(|path| daemon.get(path).0).collect::<Vec<_>>(), [200, 200]);
    a.seed(&["record:1", "record:2"]);
    pg.sql("INSERT INTO operational_records VALUES (1)");
    a.until_gone(&["record:1"]);
    assert_eq!(a.keys(), ["record:2"]);
}
