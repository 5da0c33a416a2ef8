//! Drives the built binary against real PostgreSQL and Redis servers, which each test starts for itself.

mod admin;
mod connections;
mod delivery;
mod keys;
mod operator;
mod outages;
mod readers;
mod scenario;
mod schema;
mod support;
mod topologies;
