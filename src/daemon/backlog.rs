//! How to read a backlog. No I/O.
//!
//! The walsender makes a system call for each message, and the SQL function does not. But the function reads the WAL
//! again from the slot's restart position, and writes all that it decodes to a file before it sends any.

use std::time::Duration;

use crate::lsn::Lsn;

/// A smaller backlog does not pay for two new connections.
const SMALLEST: u64 = 8 << 20;
/// The new WAL that one call decodes, unless it can finish the backlog.
const STRETCH: u64 = 512 << 20;
/// All the WAL that one call reads. No transaction that it returns can be larger, so this bounds its work.
const LIMIT: u64 = 1 << 30;
/// Reading WAL again is several times cheaper than sending it, so this much is worth it for each new byte.
const REREAD: u64 = 4;
/// For larger messages the file costs more than the system calls.
const WIDE: usize = 768;
/// About this many messages make the average.
const WINDOW: usize = 256;
/// A read of this size shows that the socket has more.
pub const FULL_READ: usize = 128 << 10;

/// What the latest messages were like.
#[derive(Default)]
pub struct Traffic {
    /// The moving average of their size, times `WINDOW`.
    weight: usize,
}

impl Traffic {
    pub fn note(&mut self, message: &[u8]) {
        self.weight = self.weight - self.weight / WINDOW + message.len();
    }

    fn is_wide(&self) -> bool {
        self.weight > WIDE * WINDOW
    }

    /// How long a reader that is behind rests once the socket is empty. An eager one makes the server pay for a
    /// wake-up with each message. Wide ones soon fill the receive window, and then cost it no packet each either.
    pub fn pause(&self) -> Duration {
        // Timers fire on the next whole millisecond.
        Duration::from_micros(if self.is_wide() { 3000 } else { 1 })
    }

    /// The end of the next stretch to fetch through SQL, if that is quicker than streaming.
    pub fn next_stretch(&self, restart: Lsn, received: Lsn, flushed: Lsn) -> Option<Lsn> {
        let limit = Lsn(restart.0 + LIMIT);
        let end = if flushed <= limit { flushed } else { limit.min(Lsn(received.0 + STRETCH)) };
        let (new, again) = (end.since(received), received.since(restart));
        (!self.is_wide() && new >= SMALLEST && again <= REREAD * new).then_some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretch(traffic: &Traffic, restart: u64, received: u64, flushed: u64) -> Option<u64> {
        traffic.next_stretch(Lsn(restart << 20), Lsn(received << 20), Lsn(flushed << 20)).map(|end| end.0 >> 20)
    }

    #[test]
    fn a_backlog_is_fetched_in_bounded_stretches() {
        let traffic = &Traffic::default();
        assert_eq!(stretch(traffic, 0, 10, 12), None);
        assert_eq!(stretch(traffic, 0, 10, 900), Some(900));
        assert_eq!(stretch(traffic, 0, 10, 50_000), Some(522));
        assert_eq!(stretch(traffic, 0, 600, 50_000), Some(1024));
    }

    #[test]
    fn a_long_transaction_or_wide_rows_leave_the_backlog_to_the_stream() {
        let traffic = &mut Traffic::default();
        assert_eq!(stretch(traffic, 0, 500, 600), None);
        assert_eq!(stretch(traffic, 0, 2000, 50_000), None);
        for (size, expected) in [(1600, None), (100, Some(100))] {
            (0..1000).for_each(|_| traffic.note(&vec![0; size]));
            assert_eq!(stretch(traffic, 0, 10, 100), expected);
        }
    }
}
