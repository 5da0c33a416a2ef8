//! How much a lane may have on its way to Redis. No I/O.

use std::time::Duration;

use crate::region::Keys;

const ROUNDS: usize = 64;
/// What a key takes in the client's buffers beside its own bytes.
const KEY_OVERHEAD: usize = 64;
/// About a million keys a second.
const BYTES_PER_MICROSECOND: usize = 80;
const SMALLEST: usize = 512 << 10;
const LARGEST: usize = 4 << 20;

/// It grows with the distance to the region, so that a far one is kept busy and a near one costs little memory.
#[derive(Default)]
pub struct Window {
    rounds: usize,
    bytes: usize,
    quickest: Option<Duration>,
}

impl Window {
    pub fn bytes_of(keys: &Keys) -> usize {
        keys.bytes() + keys.len() * KEY_OVERHEAD
    }

    fn size(&self) -> usize {
        (self.quickest.unwrap_or_default().as_micros() as usize * BYTES_PER_MICROSECOND).clamp(SMALLEST, LARGEST)
    }

    /// A round takes no more entries once it has this size.
    pub fn round_bytes(&self) -> usize {
        self.size() / 2
    }

    pub fn has_room(&self) -> bool {
        self.rounds < ROUNDS && self.bytes < self.size()
    }

    pub fn open(&mut self, bytes: usize) {
        (self.rounds, self.bytes) = (self.rounds + 1, self.bytes + bytes);
    }

    /// `took` is the round trip, if the round had keys to send.
    pub fn close(&mut self, bytes: usize, took: Option<Duration>) {
        (self.rounds, self.bytes) = (self.rounds - 1, self.bytes - bytes);
        self.quickest = self.quickest.into_iter().chain(took).min();
    }
}
