//! A region's lag, measured against samples of the primary's WAL position. Commit times cannot measure it: a stalled
//! stream brings none.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use crate::lsn::Lsn;

/// A region that lags by more is not fresh.
pub const FRESH_WITHIN: Duration = Duration::from_secs(2);
/// Samples come twice a second; after this long, sampling has stopped.
const SILENCE: Duration = Duration::from_millis(1500);
const MAX_PENDING: usize = 256;

/// One sample, or several that were merged.
struct Pending {
    flushed: Lsn,
    first_seen: Instant,
    last_seen: SystemTime,
}

pub struct Lag {
    /// Samples that `deleted` has not passed, oldest first.
    pending: VecDeque<Pending>,
    /// The latest sample that `deleted` has passed.
    passed: Option<Lsn>,
    sampled: Instant,
    fresh_at: Option<SystemTime>,
}

impl Lag {
    pub fn new(now: Instant) -> Self {
        Self { pending: VecDeque::new(), passed: None, sampled: now, fresh_at: None }
    }

    pub fn sample(&mut self, flushed: Lsn, at: SystemTime, now: Instant) {
        // What was committed while nobody sampled can be as old as the last sample.
        let mut first_seen = if now - self.sampled > SILENCE { self.sampled } else { now };
        if self.pending.back().map(|last| last.flushed).max(self.passed) > Some(flushed) {
            // The database went back in time: older positions mean nothing, but what was owed is still late.
            first_seen = self.pending.front().map_or(first_seen, |oldest| oldest.first_seen);
            *self = Self::new(now);
        }
        self.sampled = now;
        match self.pending.back_mut() {
            Some(last) if last.flushed == flushed => last.last_seen = at,
            _ => self.pending.push_back(Pending { flushed, first_seen, last_seen: at }),
        }
        if self.pending.len() > MAX_PENDING {
            self.merge_closest();
        }
    }

    /// A merged sample has the earlier time and the later position, so lag can only be overstated.
    fn merge_closest(&mut self) {
        let span = |&index: &usize| self.pending[index + 2].first_seen - self.pending[index].first_seen;
        let Some(index) = (0..self.pending.len() - 2).min_by_key(span) else { return };
        if let Some(earlier) = self.pending.remove(index) {
            self.pending[index].first_seen = earlier.first_seen;
        }
    }

    /// Drops what `deleted` has passed. Unless it is `sound`, that says nothing about freshness.
    pub fn settle(&mut self, deleted: Lsn, sound: bool) {
        if self.passed > Some(deleted) {
            (self.passed, self.fresh_at) = (None, None);
        }
        while let Some(oldest) = self.pending.front().filter(|oldest| oldest.flushed <= deleted) {
            self.passed = Some(oldest.flushed);
            if sound {
                self.fresh_at = Some(oldest.last_seen);
            }
            self.pending.pop_front();
        }
    }

    pub fn at(&self, now: Instant) -> Duration {
        let silence = Some(now - self.sampled).filter(|silence| *silence > SILENCE);
        self.pending.front().map(|oldest| now - oldest.first_seen).or(silence).unwrap_or_default()
    }

    /// False after a start or a rollback, when the backlog can be far older than any sample.
    pub fn has_caught_up(&self) -> bool {
        self.passed.is_some()
    }

    pub fn fresh_at(&self) -> Option<SystemTime> {
        self.fresh_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Clock(Instant);

    impl Clock {
        fn at(&self, second: u64) -> Instant {
            self.0 + Duration::from_secs(second)
        }

        fn sample(&self, lag: &mut Lag, second: u64, flushed: u64) {
            lag.sample(Lsn(flushed), wall(second), self.at(second));
        }

        fn lag(&self, lag: &Lag, second: u64) -> u64 {
            lag.at(self.at(second)).as_secs()
        }
    }

    fn wall(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn caught_up_at_100() -> (Clock, Lag) {
        let clock = Clock(Instant::now());
        let mut lag = Lag::new(clock.0);
        clock.sample(&mut lag, 0, 100);
        assert!(!lag.has_caught_up());
        lag.settle(Lsn(100), true);
        assert!(lag.has_caught_up());
        (clock, lag)
    }

    #[test]
    fn lag_is_the_age_of_the_oldest_sample_not_passed() {
        let (clock, mut lag) = caught_up_at_100();
        assert_eq!(clock.lag(&lag, 1), 0);
        for (second, flushed) in [(1, 200), (2, 200), (3, 300), (4, 300)] {
            clock.sample(&mut lag, second, flushed);
        }
        lag.settle(Lsn(199), true);
        assert_eq!((clock.lag(&lag, 4), lag.fresh_at()), (3, Some(wall(0))));
        lag.settle(Lsn(200), true);
        assert_eq!((clock.lag(&lag, 4), lag.fresh_at()), (1, Some(wall(2))));
        lag.settle(Lsn(300), false);
        assert_eq!((clock.lag(&lag, 4), lag.fresh_at()), (0, Some(wall(2))));
    }

    #[test]
    fn time_without_samples_counts_until_the_next_one_is_passed() {
        let (clock, mut lag) = caught_up_at_100();
        assert_eq!(clock.lag(&lag, 60), 60);
        clock.sample(&mut lag, 60, 900);
        assert_eq!(clock.lag(&lag, 61), 61);
        lag.settle(Lsn(900), true);
        assert_eq!(clock.lag(&lag, 61), 0);
    }

    #[test]
    fn going_back_in_time_on_either_side_voids_freshness() {
        let (_, mut lag) = caught_up_at_100();
        lag.settle(Lsn(50), true);
        assert_eq!((lag.has_caught_up(), lag.fresh_at()), (false, None));

        let (clock, mut lag) = caught_up_at_100();
        clock.sample(&mut lag, 1, 900);
        clock.sample(&mut lag, 2, 40);
        assert_eq!((clock.lag(&lag, 3), lag.fresh_at()), (2, None));
        lag.settle(Lsn(40), true);
        assert_eq!((clock.lag(&lag, 3), lag.fresh_at()), (0, Some(wall(2))));
    }

    #[test]
    fn a_long_outage_keeps_few_samples_and_never_understates_lag() {
        let (clock, mut lag) = caught_up_at_100();
        let end = 5_000;
        for second in 1..=end {
            clock.sample(&mut lag, second, 100 + second);
        }
        assert_eq!((lag.pending.len(), clock.lag(&lag, end)), (MAX_PENDING, end - 1));
        for reached in (1..end).step_by(97) {
            lag.settle(Lsn(100 + reached), true);
            let exact = end - reached - 1;
            assert!((exact..exact + end / 100).contains(&clock.lag(&lag, end)), "at {reached}");
            assert!(lag.fresh_at() <= Some(wall(reached)));
        }
    }
}
