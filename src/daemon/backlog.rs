//! When to fetch a backlog through SQL instead of streaming it. No I/O.
//!
//! The walsender makes a system call for each message, and the SQL function does not. But the function reads the WAL
//! again from the slot's restart position, and holds all that it decodes before it sends any.

use crate::lsn::Lsn;

/// A smaller backlog does not pay for two new connections.
const SMALLEST: u64 = 8 << 20;
/// The new WAL that one call decodes.
const STRETCH: u64 = 512 << 20;
/// All the WAL that one call reads. No transaction that it returns can be larger, so this bounds its work.
const LIMIT: u64 = 1 << 30;
/// Reading WAL again is several times cheaper than sending it, so this much is worth it for each new byte.
const REREAD: u64 = 4;

/// The end of the next stretch to fetch, if that is quicker than streaming.
pub fn next_stretch(restart: Lsn, received: Lsn, flushed: Lsn) -> Option<Lsn> {
    let end = flushed.min(Lsn(received.0 + STRETCH)).min(Lsn(restart.0 + LIMIT));
    let (new, again) = (end.since(received), received.since(restart));
    (new >= SMALLEST && again <= REREAD * new).then_some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretch(restart: u64, received: u64, flushed: u64) -> Option<u64> {
        next_stretch(Lsn(restart << 20), Lsn(received << 20), Lsn(flushed << 20)).map(|end| end.0 >> 20)
    }

    #[test]
    fn a_backlog_is_fetched_in_bounded_stretches() {
        assert_eq!(stretch(0, 10, 12), None);
        assert_eq!(stretch(0, 10, 100), Some(100));
        assert_eq!(stretch(0, 10, 50_000), Some(522));
        assert_eq!(stretch(0, 600, 50_000), Some(1024));
    }

    #[test]
    fn a_long_transaction_leaves_the_backlog_to_the_stream() {
        assert_eq!(stretch(0, 500, 600), None);
        assert_eq!(stretch(0, 2000, 50_000), None);
    }
}
