//! The PostgreSQL side.

pub mod catalog;
pub mod connect;
