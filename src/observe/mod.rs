//! What the daemon shows of itself. The daemon writes to a [`Board`]; HTTP reads it on a thread of its own.

mod board;
mod incidents;
mod lag;
mod listener;
pub mod markers;
mod metrics;
mod region;
mod report;
mod routes;
pub mod status;
mod systemd;
mod trouble;
pub mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use board::{Board, JournalState, Role, Sample, TableCounters, Uncovered};
pub use incidents::Incident;
pub use listener::serve;
pub use region::{Pass, RegionBoard};

/// A panic ends the process, so poison needs no handling.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
