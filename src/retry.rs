//! The schedule of delays between attempts. This is the only use of the `backoff` crate.

use std::time::Duration;

use backoff::backoff::Backoff;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};

const FIRST: Duration = Duration::from_millis(25);
const LONGEST: Duration = Duration::from_secs(1);

/// Growing, jittered delays that never run out.
pub struct Retry(ExponentialBackoff);

impl Default for Retry {
    fn default() -> Self {
        let mut schedule = ExponentialBackoffBuilder::new();
        schedule.with_initial_interval(FIRST).with_multiplier(2.0).with_max_interval(LONGEST);
        Self(schedule.with_max_elapsed_time(None).build())
    }
}

impl Retry {
    pub fn next_delay(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(LONGEST)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.0.reset();
    }
}
