//! The status page, in headless Chromium.

use std::fs;
use std::process::Command;

use super::{assert_says, json, until_answers, until_fresh};
use crate::support::process::{Folder, Process};
use crate::support::*;

const MARKUP: &str = "<img src=x onerror=document.title=1>";

fn chromium(folder: &Folder, arguments: &[&str]) -> Process {
    let mut command = Command::new("chromium");
    command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"]);
    command.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    command.arg("--user-data-dir=profile").env("HOME", folder.path()).env("TMPDIR", folder.path());
    Process::spawn("chromium", folder, command.args(arguments))
}

/// The title of the open page, once Chromium has one.
fn title(folder: &Folder) -> Option<String> {
    let port = fs::read_to_string(folder.path().join("profile/DevToolsActivePort")).ok()?;
    let request = ureq::get(format!("http://127.0.0.1:{}/json/list", port.lines().next()?));
    let tabs = json(&request.config().proxy(None).build().call().ok()?.body_mut().read_to_string().ok()?);
    Some(tabs.as_array()?.iter().find(|tab| tab["type"] == "page")?["title"].as_str()?.to_owned())
}

#[test]
fn the_page_follows_the_regions_by_itself_and_shows_names_as_text() {
    let schema = format!("CREATE TABLE \"{MARKUP}\" (id int PRIMARY KEY)");
    let rules = format!("[[table]]\nname = '\"{MARKUP}\"'\nkeys = ['</script><h6>:{{id}}']");
    let (pg, [_a, b], app) = fixture_with(&schema, &rules);
    app.setup();
    let daemon = app.start();
    until_fresh(&daemon);
    let (address, folder) = (format!("http://127.0.0.1:{}/", app.port), Folder::new());
    let browser = chromium(&folder, &["--remote-debugging-port=0", &address]);
    let until_titled = |text| browser.until(text, || title(&folder).is_some_and(|title| title.starts_with(text)));
    until_titled("Every region is fresh");

    b.kill();
    pg.sql(&format!("INSERT INTO \"{MARKUP}\" SELECT generate_series(1, 1234)"));
    until_titled("Region b is not fresh");

    // The table's name also reaches the page inside causes and incidents.
    pg.sql(&format!("ALTER PUBLICATION pgsqueal DROP TABLE \"{MARKUP}\""));
    until_answers(&daemon, "/fresh", 503, "not covered");
    let dump = chromium(&Folder::new(), &["--virtual-time-budget=900", "--dump-dom", &address]).wait().ok();
    let shown = dump.split_once("<main>").unwrap().1.split_once("</main>").unwrap().0;
    let refused = format!("Redis at 127.0.0.1:{}", b.port);
    assert_says(shown, &["&lt;/script&gt;&lt;h6&gt;:{id}", "Not covered", "<td>1,234</td>", &refused]);
    assert!(shown.matches("&lt;img src=x").count() >= 3, "{shown}");
    assert!(!shown.contains("<img") && !shown.contains("<h6"), "{shown}");
    assert_eq!((shown.matches("<polyline points=").count(), shown.matches("points=\"\"").count()), (4, 0), "{shown}");

    daemon.kill();
    until_titled("The daemon does not answer");
}
