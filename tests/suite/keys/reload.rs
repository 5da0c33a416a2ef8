use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::{Rig, settle};
use crate::support::process::Signal;
use crate::support::product::quote;
use crate::support::*;

const ROWS: u64 = 20_000;

/// Ends the writer also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn sighup_takes_a_good_file_and_refuses_a_bad_one_without_losing_a_commit() {
    let rig: Rig = Rig::start(ITEM_TABLE, ITEM_RULE);
    let (Rig { app, daemon, pg, regions: [a] }, b) = (&rig, Redis::start());
    a.fill("item:", 1..=ROWS);
    a.seed(&["page:0", "other"]);
    b.seed(&["item:0", "other"]);
    let (stop, written) = (AtomicBool::new(false), AtomicU64::new(0));
    let more_commits = || {
        let target = written.load(SeqCst) + 30;
        until("more rows are written", || written.load(SeqCst) >= target);
    };

    thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            let mut client = pg.connect();
            for id in (1..ROWS).take_while(|_| !stop.load(SeqCst)) {
                client.batch_execute(&format!("INSERT INTO item VALUES ({id})")).unwrap();
                written.store(id, SeqCst);
                thread::sleep(Duration::from_millis(2));
            }
        });
        let good = app.config();
        for (rule, cause) in [("gone:{id", "never closed"), ("gone:{idd}", "idd")] {
            more_commits();
            app.write("config.toml", good.replace("item:{id}", rule));
            daemon.signal(Signal::SIGHUP);
            daemon.until_logged(cause);
        }
        more_commits();
        app.write("config.toml", good);
        app.configure("[[table]]\nname = 'item'\nkeys = ['item:{id}', 'page:{id}']");
        app.configure_region("b", &format!("url = {}", quote(&b.url())));
        daemon.signal(Signal::SIGHUP);
        // What is new may be stale already.
        a.until_gone(&["page:0"]);
        b.until_gone(&["item:0"]);
        more_commits();
    });
    settle(app);
    // Every written row's key is gone, and the unchanged rule was not purged.
    let written = written.load(SeqCst);
    assert_eq!(a.count("item:*"), ROWS - written);
    assert!(a.exists(&format!("item:{}", written + 1)) && a.exists("other"));

    b.seed(&["item:1", "page:1"]);
    rig.deletes("UPDATE item SET n = 1 WHERE id = 1", &["item:1", "page:1"], &["page:2"]);
    assert_eq!(b.keys(), ["other"]);

    app.edit(|config| drop(config["region"].as_array_mut().unwrap().pop()));
    app.configure("[[table]]\nname = 'item'\nkeys = ['page:{id}', 'view:{id}']");
    a.seed(&["view:0"]);
    daemon.signal(Signal::SIGHUP);
    a.until_gone(&["view:0"]);
    settle(app);
    b.seed(&["page:1"]);
    rig.deletes("UPDATE item SET n = 2 WHERE id = 1", &["page:1", "view:1"], &["item:1"]);
    assert!(b.exists("page:1"));
}
