//! Which transactions a new connection can see.

use std::str::FromStr;

use crate::failure::{Failure, Result};

/// A transaction's id as the stream gives it: the low 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Xid(pub u32);

/// The value of `pg_current_snapshot()`.
#[derive(Clone, Debug)]
pub struct Snapshot {
    xmax: u64,
    /// Ascending.
    running: Vec<u64>,
}

impl Snapshot {
    pub const QUERY: &str = "SELECT pg_current_snapshot()::text";

    /// Whether this committed transaction is visible. It must be within 2^31 transactions of the snapshot.
    pub fn shows(&self, xid: Xid) -> bool {
        let distance = xid.0.wrapping_sub(self.xmax as u32).cast_signed();
        distance < 0 && self.running.binary_search(&self.xmax.wrapping_add_signed(distance.into())).is_err()
    }
}

impl FromStr for Snapshot {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (xmax, running) = text.split_once(':')?.1.split_once(':')?;
            let running = running.split_terminator(',').map(|xid| xid.parse().ok()).collect::<Option<_>>()?;
            Some(Self { xmax: xmax.parse().ok()?, running })
        };
        parse().ok_or_else(|| Failure::passing(format!("PostgreSQL sent a malformed snapshot: {text}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_compared_across_a_wraparound() {
        let epoch = 7_u64 << 32;
        let snapshot: Snapshot = format!("{}:{}:{},{}", epoch - 9, epoch + 6, epoch - 9, epoch + 4).parse().unwrap();
        let shown = |xid: u64| snapshot.shows(Xid(xid as u32));
        assert_eq!([epoch - 10, epoch - 8, epoch + 3, epoch + 5].map(shown), [true; 4]);
        assert_eq!([epoch - 9, epoch + 4, epoch + 6, epoch + 7].map(shown), [false; 4]);
    }
}
