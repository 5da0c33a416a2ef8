//! What a release has stored opens, whole, in every later one. The samples beside this file never change.

use pgsqueal::postgres::catalog::Fingerprints;
use serde_json::Value;

use crate::scenario::*;
use crate::support::*;

/// The configuration under which the samples were written.
const RULES: &str = "outbox.prefixes = ['report:']
[[table]]
name = 'item'
keys = ['item:{id}', { key = 'staff:{id}', when = { slug = 'admin' }, changed = ['n'], on = ['update'], regions = ['a'] }]";

/// It holds an insert and an update of row 1, the outbox key `report:7`, an insert of row 2, a TRUNCATE, and a rewrite.
#[test]
fn a_journal_of_format_1_is_replayed() {
    let [a, b] = [Redis::start(), Redis::start()];
    let no_database = process::Port::reserve();
    let app = App::new(&format!("postgres://postgres@127.0.0.1:{no_database}/postgres"), &[a.url(), b.url()], RULES);
    std::fs::create_dir(app.path("journal")).unwrap();
    let journal = rusqlite::Connection::open(app.path("journal/journal.sqlite")).unwrap();
    journal.execute_batch(include_str!("journal-1.sql")).unwrap();
    [&a, &b].iter().for_each(|redis| redis.seed(&["item:1", "item:2", "report:7", "staff:1"]));

    app.run(&["replay", "--from-lsn", "0/1546E60", "--to-lsn", "0/1547620"]).ok();
    assert_eq!(a.keys(), ["item:2"]);
    assert_eq!(b.keys(), ["item:2", "staff:1"]);

    let reader = pgsqueal::journal::Reader::open(&app.path("journal")).unwrap().unwrap();
    let range = reader.ranges().unwrap()[0];
    let entries = reader.entries(range.start, range.end).unwrap().map(Result::unwrap);
    let purged: Vec<_> = entries.flat_map(|entry| entry.batch.purges().to_vec()).map(|purge| purge.rule).collect();
    assert_eq!(purged, ["item:{id}", "staff:{id}"]);
    assert_eq!(reader.catalog_purges().unwrap()[0].table, "item");
}

/// It owes region `a` a purge of the outbox's keys, and nothing else.
#[test]
fn a_checkpoint_of_format_1_is_resumed() {
    let sample: Value = serde_json::from_str(include_str!("checkpoint-1.json")).unwrap();
    let fingerprints: Fingerprints = serde_json::from_value(sample["catalog"].clone()).unwrap();
    assert_eq!(serde_json::to_value(fingerprints).unwrap(), sample["catalog"]);

    let (pg, [a, b], app) = fixture_with(ITEM_TABLE, RULES);
    app.setup();
    pg.sql(&format!("UPDATE pgsqueal.checkpoint SET format = 1, regions = $json${}$json$", sample["regions"]));
    let daemon = app.start();
    // The sample's servers are gone, so the regions must be empty when they are first judged.
    settle(&pg, &daemon, "a");
    settle(&pg, &daemon, "b");
    let purges = |region| daemon.metric(&format!("pgsqueal_region_purges_total{{region=\"{region}\""));
    assert_eq!((purges("a"), purges("b"), daemon.metric("pgsqueal_gaps_total")), (1.0, 0.0, 0.0));
    [&a, &b].iter().for_each(|redis| flows(&pg, redis, 1));
}
