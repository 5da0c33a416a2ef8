//! Cache invalidation from PostgreSQL's write-ahead log.
//!
//! Applications use [`cache`], which builds with `default-features = false`. The other modules are the daemon and
//! no stable interface. Imports point down this list:
//!
//! | Module | Job |
//! |---|---|
//! | `cli` | a file for each command |
//! | `daemon` | the stream, the fence, the lanes and the checkpoints, wired together |
//! | `observe` | what the daemon shows of itself: status, metrics, HTTP |
//! | `postgres` | connecting, pgoutput, the catalog, the checkpoint table |
//! | `journal` | the local record of batches |
//! | `ownership`, `purge` | the keys that the configuration owns in a region, and their removal |
//! | `config` | the TOML file, checked |
//! | `rules` | templates: rows to keys, and the keys that a rule owns; no I/O |
//! | `cache` | the readers' library |
//! | `region` | Redis: standalone, Sentinel and Cluster |
//! | `batch`, `marker`, `lsn`, `failure`, `retry` | the types that all of them share |

pub mod cache;
pub mod failure;
pub mod lsn;
#[doc(hidden)]
pub mod marker;
pub mod region;
#[doc(hidden)]
pub mod retry;

#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod batch;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod config;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod daemon;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod journal;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod observe;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod ownership;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod postgres;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod purge;
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod rules;
