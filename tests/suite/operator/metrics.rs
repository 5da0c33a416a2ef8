//! `/metrics`, and what names its series.

use std::collections::BTreeSet;
use std::process::Command;

use super::{assert_says, until_fresh};
use crate::support::process::Process;
use crate::support::*;

const MONITORING: &str = include_str!("../../../docs/monitoring.md");

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("pgsqueal_")).collect()
}

#[test]
fn metrics_count_keys_sent_against_keys_removed() {
    let (pg, [a, b], app) = fixture();
    app.configure("delivery.sweep_after = '2s'");
    let daemon = app.start();
    until_fresh(&daemon);
    let count = |name: &str, labels: &str| daemon.metric(&format!("pgsqueal_{name}{{{labels}"));
    a.fill("item:", 1..=3);
    // The application's keys have a prefix here that the configuration does not know.
    b.fill("prod:item:", 1..=3);

    pg.sql("INSERT INTO item SELECT generate_series(1, 5)");
    a.until_gone(&["item:1", "item:2", "item:3"]);
    a.seed(&["item:4", "item:99"]);
    daemon.until("both regions are swept", || {
        ["a", "b"].map(|name| count("region_keys_sent_total", &format!("region=\"{name}\",pass=\"sweep\""))) == [5.0; 2]
    });
    assert_eq!(count("region_keys_sent_total", "region=\"a\",pass=\"first\""), 5.0);
    assert_eq!(count("region_keys_removed_total", "region=\"a\""), 4.0);
    assert_eq!(count("region_keys_removed_total", "region=\"a\",pass=\"sweep\""), 1.0);
    assert_eq!(count("region_keys_removed_total", "region=\"b\""), 0.0);
    assert_eq!(count("region_delete_delay_seconds_count", "region=\"a\""), 1.0);
    assert_eq!((count("table_rows_total", "table=\"item\""), count("table_keys_total", "table=\"item\"")), (5.0, 5.0));
    assert_says(&app.run(&["status"]).ok(), &["5 sent, 4 removed (1 by the sweep)", "5 sent, 0 removed"]);

    pg.sql("TRUNCATE item");
    daemon.until("the purge is counted", || count("region_purges_total", "region=\"a\"") >= 1.0);
    assert_eq!(count("region_keys_purged_total", "region=\"a\""), 1.0);
    assert_eq!((a.keys().len(), b.keys().len()), (0, 3));
    assert!(daemon.metric("pgsqueal_journal_size_bytes") > 0.0 && daemon.metric("pgsqueal_retained_wal_bytes") > 0.0);
    assert_eq!(daemon.metric("pgsqueal_gaps_total"), 0.0);

    daemon.stop();
    until("the slot is free to drop", || pg.try_sql("SELECT pg_drop_replication_slot('pgsqueal')").is_ok());
    assert!(app.start().metric("pgsqueal_gaps_total") >= 1.0);
}

#[test]
fn a_commit_that_spans_batches_counts_once_in_the_delay_histogram() {
    let (pg, [_a], app) = fixture();
    let daemon = app.start();
    until_fresh(&daemon);
    pg.sql("INSERT INTO item SELECT generate_series(1, 50000)");
    daemon.until("every key is sent", || {
        daemon.metric("pgsqueal_region_keys_sent_total{region=\"a\",pass=\"first\"") == 5e4
    });
    daemon.until("it is timed", || daemon.metric("pgsqueal_region_delete_delay_seconds_count") > 0.0);
    assert_eq!(daemon.metric("pgsqueal_region_delete_delay_seconds_count"), 1.0);
}

#[test]
fn metrics_pass_promtool_and_are_those_that_deploy_and_the_docs_name() {
    let table = "\"odd \"\"\\ name\"";
    let rules = format!("[[table]]\nname = '{table}'\nkeys = ['odd:{{id}}']");
    let (_pg, [_a], app) = fixture_with(&format!("CREATE TABLE {table} (id int PRIMARY KEY)"), &rules);
    app.setup();
    let daemon = app.start();
    until_fresh(&daemon);
    let page = daemon.get("/metrics").1;
    let file = app.write("metrics", &page);
    Process::run(Command::new("sh").args(["-c", "promtool check metrics < \"$0\"", &file])).ok();
    assert_says(&page, &[r#"{table="\"odd \"\"\\ name\""}"#]);

    let families: BTreeSet<_> = page.lines().filter(|line| line.starts_with("# TYPE")).flat_map(metric_names).collect();
    let series: BTreeSet<_> = page.lines().filter(|line| !line.starts_with('#')).flat_map(metric_names).collect();
    assert_eq!(metric_names(MONITORING), families);
    for text in [super::deploy::ALERTS, super::deploy::DASHBOARD, super::deploy::RUNBOOK] {
        let named = metric_names(text);
        assert!(!named.is_empty() && named.is_subset(&series), "not served: {:?}", named.difference(&series));
    }
}
