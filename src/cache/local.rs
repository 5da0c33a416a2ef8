//! The in-process copies of what one set of tracked connections has read.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use redis::{PushInfo, PushKind, Value};

const STRIPES: usize = 1024;
/// What an entry costs beside its key and value, roughly.
const OVERHEAD: usize = 256;

pub(super) struct Local {
    entries: moka::sync::Cache<Box<[u8]>, Bytes>,
    /// Counts the invalidations of the keys that hash to each. A reply and its invalidation may be handled in either
    /// order, so a reply is kept only if its stripe has not moved since before the request.
    stripes: Vec<Mutex<u64>>,
    hasher: RandomState,
    closed: AtomicBool,
}

/// A stripe's count before a request.
pub(super) struct Ticket(u64);

impl Local {
    pub fn new(bytes: u64) -> Self {
        let entries = moka::sync::Cache::<Box<[u8]>, Bytes>::builder()
            .max_capacity(bytes)
            .weigher(|key, stored| (key.len() + stored.len() + OVERHEAD).try_into().unwrap_or(u32::MAX))
            .build();
        let stripes = (0..STRIPES).map(|_| Mutex::new(0)).collect();
        Self { entries, stripes, hasher: RandomState::new(), closed: AtomicBool::new(false) }
    }

    pub fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.entries.get(key).filter(|_| !self.is_closed())
    }

    pub fn ticket(&self, key: &[u8]) -> Ticket {
        Ticket(*self.stripe(key).lock().unwrap())
    }

    pub fn keep(&self, key: &[u8], stored: Bytes, ticket: Ticket) {
        let count = self.stripe(key).lock().unwrap();
        if *count == ticket.0 && !self.is_closed() {
            self.entries.insert(key.into(), stored);
        }
    }

    pub fn forget(&self, key: &[u8]) {
        let mut count = self.stripe(key).lock().unwrap();
        *count += 1;
        self.entries.invalidate(key);
    }

    pub fn forget_all(&self) {
        self.stripes.iter().for_each(|stripe| *stripe.lock().unwrap() += 1);
        self.entries.invalidate_all();
    }

    /// For good: invalidations may have been lost, and Redis no longer tracks what we hold.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn hear(&self, push: &PushInfo) {
        match (&push.kind, push.data.first()) {
            (PushKind::Invalidate, Some(Value::Array(keys))) => {
                for key in keys {
                    match key {
                        Value::BulkString(key) => self.forget(key),
                        _ => self.forget_all(),
                    }
                }
            }
            // A null in place of the keys follows a flush.
            (PushKind::Invalidate, _) => self.forget_all(),
            (PushKind::Disconnection, _) => self.close(),
            _ => {}
        }
    }

    fn stripe(&self, key: &[u8]) -> &Mutex<u64> {
        &self.stripes[self.hasher.hash_one(key) as usize % STRIPES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_was_invalidated_in_flight_is_not_kept() {
        let local = Local::new(1 << 20);
        for invalidate in [|local: &Local| local.forget(b"key"), Local::forget_all] {
            let ticket = local.ticket(b"key");
            invalidate(&local);
            local.keep(b"key", "old".into(), ticket);
            assert_eq!(local.get(b"key"), None);
        }
        local.keep(b"key", "new".into(), local.ticket(b"key"));
        assert_eq!(local.get(b"key"), Some("new".into()));
    }

    #[test]
    fn the_copies_stay_within_their_size() {
        let local = Local::new(100_000);
        for key in (0..2_000_u32).map(u32::to_be_bytes) {
            local.keep(&key, vec![0; 1_000].into(), local.ticket(&key));
        }
        local.entries.run_pending_tasks();
        assert!((1..=100).contains(&local.entries.entry_count()));
    }
}
