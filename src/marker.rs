//! The small record that a lane keeps in its region. It travels with the data, so a Redis that went back in time
//! shows how far.

use serde::{Deserialize, Serialize};

use crate::lsn::Lsn;

/// Every marker's name starts with this, and no purge touches such a key.
pub const PREFIX: &str = "pgsqueal:";

/// Stored as JSON in a string key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub deleted: Lsn,
    pub swept: Lsn,
    /// The checkpoint's counter when this was written.
    pub counter: u64,
    /// Unix time in milliseconds up to which every commit has had its keys deleted here; 0 if unknown.
    pub fresh_at_ms: u64,
    /// Why `deleted` cannot be relied on, while the changes of some table are not seen.
    pub uncovered: Option<String>,
}

/// The name that readers and other instances look up. On a cluster each primary also has a copy under this name
/// and a hash tag.
pub fn name(system_id: u64, slot: &str, region: &str) -> String {
    format!("{PREFIX}{system_id}:{slot}:{region}")
}
