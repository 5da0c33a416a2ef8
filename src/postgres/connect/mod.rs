//! Reaching PostgreSQL as libpq does.
//!
//! Every connection starts as a [`Wire`], which dials, encrypts and authenticates. A [`Sql`] is a wire handed over
//! to `tokio-postgres`, so both kinds obey the same rules.

mod address;
mod authentication;
mod certificate;
mod errors;
mod parameters;
mod password;
mod server;
mod settings;
mod socket;
mod sql;
mod syntax;
mod tls;
mod wire;

pub use address::Address;
pub use errors::{server_failure, timely};
pub use server::Server;
pub use sql::Sql;
pub use wire::Wire;
