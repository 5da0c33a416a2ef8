//! What an operator sees: the HTTP paths, the commands that look, and the files in deploy/.

mod clients;
mod commands;
mod deploy;
mod metrics;
mod page;
mod probes;
mod tail;
mod waiting;

use serde_json::Value;

use crate::support::product::Running;

#[track_caller]
fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

#[track_caller]
fn assert_answers(daemon: &Running, path: &str, status: u16, text: &str) {
    let answer = daemon.get(path);
    assert!(answer.0 == status && answer.1.contains(text), "{path}: wanted {status} and {text:?}, got {answer:?}");
}

#[track_caller]
fn until_answers(daemon: &Running, path: &str, status: u16, text: &str) {
    daemon.until(&format!("{path} answers {status} and {text:?}"), || {
        let answer = daemon.get(path);
        answer.0 == status && answer.1.contains(text)
    });
}

#[track_caller]
fn until_fresh(daemon: &Running) {
    until_answers(daemon, "/fresh", 200, "fresh");
}

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "{phrase:?} is not in:\n{output}");
    }
}
