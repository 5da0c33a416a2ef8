//! One region's Redis, be it a single server, a primary watched by Sentinel or a cluster.
//!
//! An application needs only [`Address`], which it hands to [`Cache::connect`](crate::cache::Cache::connect):
//!
//! ```
//! use pgsqueal::region::{Address, Credentials, Topology};
//!
//! let local: Address = "redis://127.0.0.1:6379/2".parse()?;
//!
//! let seeds = vec!["rediss://cache-a:6379".into(), "rediss://cache-b:6379".into()];
//! let credentials = Credentials {
//!     username: Some("reader".into()),
//!     password_file: Some("/run/secrets/redis".into()),
//!     ..Credentials::default()
//! };
//! let cluster = Address::new(Topology::Cluster(seeds), credentials, None)?;
//! assert_eq!(cluster.to_string(), "cluster cache-a:6379, cache-b:6379");
//! # Ok::<(), pgsqueal::failure::Failure>(())
//! ```

mod address;
mod delete;
mod diagnosis;
mod keys;
mod layout;
mod link;
mod node;
mod primary;
mod purge;
mod routes;
mod sentinel;

pub use address::{Address, Credentials, Tls, Topology};
#[doc(hidden)]
pub use {keys::Keys, link::Link, primary::Primary, purge::PurgeProgress};
