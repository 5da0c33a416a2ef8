//! Drives the built binary against real PostgreSQL and Redis servers, which each test starts for itself.

mod admin;
mod connections;
mod keys;
mod operator;
mod readers;
mod schema;
mod support;
mod topologies;
