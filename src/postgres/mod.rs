//! The PostgreSQL side.

pub mod catalog;
pub mod checkpoint;
pub mod connect;
pub mod pgoutput;
pub mod replication;
pub mod server;
pub mod slot;
pub mod snapshot;
