//! Commands that prepare and remove an installation.

mod check;
mod init;
mod installation;
mod owner;
mod setup;
mod steps;
mod teardown;

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a commented configuration from the database's own tables
    #[command(after_help = "Examples:
  pgsqueal init --postgres postgres://pgsqueal@db/app --redis redis://cache
  pgsqueal init --postgres postgres://db/app --redis redis://us --redis redis://eu --table users --table shop.orders")]
    Init(init::Args),
    /// Try everything that the daemon needs, and change nothing
    #[command(after_help = "Examples:
  pgsqueal check
  pgsqueal check --json | jq '.findings[] | select(.level == \"error\")'

Exit status: 0 with no error (warnings are allowed), 1 with one, 2 if the configuration is at fault.")]
    Check(check::Args),
    /// Create or reconcile the schema, the publication and the slot
    #[command(after_help = "Examples:
  pgsqueal setup
  pgsqueal setup --json | jq .changed
  PGSQUEAL_OWNER=postgres://app_owner@db/app pgsqueal setup
  pgsqueal setup --dry-run | psql -v ON_ERROR_STOP=1 postgres://postgres@db/app")]
    Setup(setup::Args),
    /// Drop the slot, the publication and all state, so that nothing holds WAL
    #[command(after_help = "Examples:
  pgsqueal teardown
  PGSQUEAL_OWNER=postgres://app_owner@db/app pgsqueal teardown --yes")]
    Teardown(teardown::Args),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Init(args) => init::run(args).await,
            Self::Check(args) => check::run(args).await,
            Self::Setup(args) => setup::run(args).await,
            Self::Teardown(args) => teardown::run(args).await,
        }
    }
}
