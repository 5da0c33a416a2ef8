//! What a key holds: `lease:NONCE` or `value:NONCE:FRESH_UNTIL_MS:LOAD_MS:JSON`.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

pub(super) enum Entry<'a> {
    Lease,
    Value(Value<'a>),
}

pub(super) struct Value<'a> {
    /// `value:NONCE:`, which no other entry starts with.
    pub stamp: &'a [u8],
    pub fresh_until_ms: u64,
    load_ms: u64,
    pub json: &'a [u8],
}

impl<'a> Entry<'a> {
    /// `None` is garbage.
    pub fn parse(stored: &'a [u8]) -> Option<Self> {
        let mut fields = stored.splitn(5, |&byte| byte == b':');
        let (kind, nonce) = (fields.next()?, fields.next()?);
        let mut number = || std::str::from_utf8(fields.next()?).ok()?.parse().ok();
        match kind {
            b"lease" => Some(Self::Lease),
            b"value" => {
                let (fresh_until_ms, load_ms) = (number()?, number()?);
                let stamp = &stored[..kind.len() + nonce.len() + 2];
                Some(Self::Value(Value { stamp, fresh_until_ms, load_ms, json: fields.next()? }))
            }
            _ => None,
        }
    }
}

impl Value<'_> {
    /// XFetch, with `chance` uniform in (0, 1]: the slower the load and the nearer the expiry, the likelier.
    pub fn is_due(&self, now_ms: u64, beta: f64, chance: f64) -> bool {
        -beta * self.load_ms as f64 * chance.ln() > self.fresh_until_ms as f64 - now_ms as f64
    }
}

pub(super) fn lease() -> Vec<u8> {
    format!("lease:{}", nonce()).into_bytes()
}

pub(super) fn value(json: &[u8], fresh_for: Duration, load: Duration) -> Vec<u8> {
    let fresh_until = unix_ms() + millis(fresh_for);
    [format!("value:{}:{fresh_until}:{}:", nonce(), millis(load).max(1)).as_bytes(), json].concat()
}

/// From the standard hasher's keys, which the system's entropy seeds: two hosts must never draw the same.
fn nonce() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

pub(super) fn unix_ms() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Capped so that sums of these stay within what Redis and JavaScript take.
pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis().min(1 << 50) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_is_due_when_the_scaled_load_time_exceeds_the_time_left() {
        let Some(Entry::Value(value)) = Entry::parse(br#"value:ab:10000:150:{"a":1}"#) else { panic!() };
        assert_eq!((value.stamp, value.json), (&b"value:ab:"[..], &br#"{"a":1}"#[..]));
        let chance = (-2.0_f64).exp();
        assert!(!value.is_due(9_699, 1.0, chance) && value.is_due(9_701, 1.0, chance));
        assert!(!value.is_due(9_399, 2.0, chance) && value.is_due(9_401, 2.0, chance));
        assert!(!value.is_due(10_000, 0.0, chance) && value.is_due(10_001, 0.0, 1.0));
    }

    #[test]
    fn a_cut_or_foreign_entry_is_garbage() {
        for stored in ["", "lease", "value:ab", "value:ab:1:2", "value:ab:x:2:3", r#"{"a":1}"#] {
            assert!(Entry::parse(stored.as_bytes()).is_none(), "{stored}");
        }
    }
}
