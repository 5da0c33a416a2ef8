//! Commands that look at an installation. They work with the daemon running or stopped.

mod daemon;
mod installation;
mod key;
mod status;
mod tail;
mod wait;
mod why;

use crate::failure::{Failure, Result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the slot, each region's position and lag, and what can be replayed
    #[command(after_help = "Examples:\n  pgsqueal status\n  pgsqueal status --json | jq -e .fresh")]
    Status(status::Args),
    /// Show which rule owns a key, when it was last invalidated, and whether each region has got that far
    #[command(after_help = "Examples:\n  pgsqueal why user:42\n  pgsqueal why --json prod:user:42")]
    Why(why::Args),
    /// Return once the keys of everything committed so far are deleted
    #[command(after_help = "Examples:
  psql -f backfill.sql && pgsqueal wait --timeout 5m
  pgsqueal wait --lsn 16/B374D848 --region eu")]
    Wait(wait::Args),
    /// Print keys as commits arrive, and delete nothing
    #[command(after_help = "Examples:\n  pgsqueal tail\n  pgsqueal tail --table users --region eu --json")]
    Tail(tail::Args),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Status(args) => status::run(args).await,
            Self::Why(args) => why::run(args).await,
            Self::Wait(args) => wait::run(args).await,
            Self::Tail(args) => tail::run(args).await,
        }
    }
}

/// One document on one line.
fn print_json(document: &impl serde::Serialize) -> Result<()> {
    let line = serde_json::to_string(document);
    super::print(line.map_err(|error| Failure::refused(format!("cannot write the result: {error}")))?)
}
