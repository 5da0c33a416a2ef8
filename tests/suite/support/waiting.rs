//! Polling in place of sleeping.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Generous, since a passing test never waits it out.
pub const DEADLINE: Duration = Duration::from_secs(30);

#[track_caller]
pub fn until(what: &str, condition: impl FnMut() -> bool) {
    until_within(DEADLINE, what, condition);
}

#[track_caller]
pub fn until_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        pause(start);
    }
}

#[track_caller]
pub fn holds_for(span: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        assert!(condition(), "after {:?} it was no longer so that {what}", start.elapsed());
        if start.elapsed() >= span {
            return;
        }
        pause(start);
    }
}

/// Short waits end promptly, and long ones cost little.
fn pause(start: Instant) {
    sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
}
